"""Compare the solvers' times with scikit-learn's, on one thread each.

Each library runs at the loosest tolerance that brings all its objectives within 1e-6 of the optimum, and scikit-learn
with its fastest settings, found separately for the ridge candidates and for the others.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from scikit_learn_solvers import Task, solve_elastic_net_path, solve_ridge_path, solve_with_scikit_learn
from scipy import signal
from shapes import print_header, print_row, time_call
from threadpoolctl import threadpool_limits

from s2spark.core.arrays import Array
from s2spark.core.data.training import TrainingData
from s2spark.core.fitting import fitter
from s2spark.core.model_selection.grid import build_default_grid
from s2spark.core.objective.families import Gaussian
from s2spark.core.objective.settings import Candidates, Penalties, Settings

OBJECTIVE_TOLERANCE = 1e-6
BASELINE_TIME_LIMIT = 2  # seconds; the tolerance is not reduced after a slower scikit-learn run


def simulate_correlated(labeled_count: int, unlabeled_count: int, feature_count: int, seed: int = 0) -> Task:
    """Return a task with shifted unlabeled rows. Adjacent features correlate at 0.8, and 10% are informative."""
    random = np.random.default_rng(seed)
    rows = signal.lfilter(
        [0.6], [1, -0.8], random.normal(size=(labeled_count + unlabeled_count, feature_count))
    )
    effect = rows[:labeled_count] @ (random.normal(size=feature_count) * (random.random(feature_count) < 0.1))
    labels = effect / effect.std() + 0.5 * random.normal(size=labeled_count)
    return Task.from_arrays(
        rows[:labeled_count], labels, rows[labeled_count:] + 0.3 * random.normal(size=feature_count)
    )


def simulate_two_groups(seed: int = 0) -> Task:
    """Return the s2net paper's simulation: two groups of 100 features, one correlated in each domain."""
    random = np.random.default_rng(seed)

    def simulate_group(variance: float, covariance: float) -> Array:
        common, independent = random.normal(size=(100, 1)), random.normal(size=(100, 100))
        return np.sqrt(covariance) * common + np.sqrt(variance - covariance) * independent

    labeled = np.c_[simulate_group(1, 0.8), simulate_group(0.05, 0.01)]
    unlabeled = np.c_[simulate_group(0.1, 0.01), simulate_group(1, 0.5)]
    effect = labeled[:, np.r_[:5, 100:105]].sum(1)
    return Task.from_arrays(labeled, effect + effect.std() / 2 * random.normal(size=100), unlabeled)


def load_spectra(path: str | None) -> Task:
    """Return 135 + 500 Shootout spectra from two instruments, or simulated ones if `path` is None."""
    if path:
        import pandas as pd

        table = pd.read_csv(path)
        first, second = (table[table.domain == name].iloc[:, 1:].to_numpy() for name in ("inst1", "inst2"))
        order = np.random.default_rng(0).permutation(len(first))
        return Task.from_arrays(first[order[:135], 1:], first[order[:135], 0], second[order[135:635], 1:])
    random = np.random.default_rng(0)
    peaks = np.exp(-(((np.linspace(0, 1, 650) - random.random((20, 1))) / 0.1) ** 2))
    amounts = random.normal(size=(635, 20)) * 0.7 ** np.arange(20)
    rows = amounts @ peaks + 1e-3 * random.normal(size=(635, 650))
    return Task.from_arrays(
        rows[:135], amounts[:135, 3] + 0.05 * random.normal(size=135), rows[135:] * 1.05 + 0.1 * peaks[0]
    )


def draw_random_candidates(seed: int = 0) -> Penalties:
    random = np.random.default_rng(seed)
    return Penalties.from_rows(2 ** random.uniform(-8, 1, (200, 5)))._replace(
        gamma2=random.uniform(0, 1000, 200)
    )


def build_default_candidates(task: Task) -> Penalties:
    return build_default_grid(
        TrainingData.from_arrays(**_get_arrays(task)), Gaussian(), Settings(), {}, adapting=True
    )


def solve_with_s2spark(task: Task, grid: Penalties, tol: float = Settings.tol) -> Array:
    data = TrainingData.from_arrays(**_get_arrays(task))
    (fits,) = fitter.fit_candidates(data, Gaussian(), Candidates.from_penalties(Settings(tol=tol), grid))
    assert fits.converged.all()
    return fits.coefficients[:, 0]


def time_scikit_learn(task: Task, grid: Penalties, best_objectives: Array) -> tuple[float, bool]:
    """Return scikit-learn's seconds, and whether it is within the tolerance of `best_objectives`."""
    seconds, svd = time_call(task.compute_svd, 3, 1)
    is_accurate = True
    ridges = [[partial(solve_ridge_path, solver=solver)] for solver in ("cholesky", "svd")]
    descents = [
        [partial(solve_elastic_net_path, tol=10.0**-n, gram=gram) for n in range(2, 9)]
        for gram in (True, False)
    ]
    for members, solver_sequences in [(grid.lambda1 == 0, ridges), (grid.lambda1 > 0, descents)]:
        subgrid, results = grid.take(members), []
        for solver_sequence in solver_sequences if subgrid.size else []:
            for solve in solver_sequence:
                elapsed, coefficients = time_call(
                    partial(solve_with_scikit_learn, task, svd, subgrid, solve), 3, 0.5
                )
                is_inaccurate = (
                    task.compute_objectives(subgrid, coefficients) / best_objectives[members]
                ).max() > 1 + OBJECTIVE_TOLERANCE
                if not is_inaccurate or elapsed > BASELINE_TIME_LIMIT:
                    break
            results.append((is_inaccurate, elapsed))
        is_inaccurate, elapsed = min(results, default=(False, 0.0))
        seconds, is_accurate = seconds + elapsed, is_accurate and not is_inaccurate
    return seconds, is_accurate


def compare_solvers(name: str, data: str, task: Task, grid: Penalties) -> None:
    default_seconds, coefficients = time_call(partial(solve_with_s2spark, task, grid), 3, 1)
    best_objectives = task.compute_objectives(grid, coefficients)
    tol = next(
        tol
        for tol in 10.0 ** -np.arange(3, 12)
        if (task.compute_objectives(grid, solve_with_s2spark(task, grid, tol)) / best_objectives).max()
        <= 1 + OBJECTIVE_TOLERANCE
    )
    (seconds, _) = time_call(partial(solve_with_s2spark, task, grid, tol), 3, 1)
    (baseline_seconds, is_accurate) = time_scikit_learn(task, grid, best_objectives)
    ratio = f"**{baseline_seconds / seconds:.1f}×**" + ("" if is_accurate else "‡")
    print_row(
        f"{grid.size} {name}",
        data,
        f"{seconds:.3f}",
        f"{default_seconds:.3f}",
        f"{baseline_seconds:.3f}",
        ratio,
    )


def _get_arrays(task: Task) -> dict[str, Array]:
    return {"features": task.labeled, "labels": task.labels, "unlabeled": task.unlabeled}


def benchmark_solvers(shootout: str | None) -> None:
    tablets = f"p = 650, {'Shootout' if shootout else 'simulated'} spectra", load_spectra(shootout)
    print_header("Candidates", "Data", "s2spark", "At its default `tol`", "scikit-learn", "Ratio")
    with threadpool_limits(1):
        for data, task in [
            ("p = 200, the s2net paper's two groups", simulate_two_groups()),
            ("p = 200, neighbors correlated", simulate_correlated(100, 200, 200)),
            tablets,
        ]:
            compare_solvers("random", data, task, draw_random_candidates())
        for data, task in [
            ("p = 50", simulate_correlated(200, 500, 50)),
            tablets,
            ("p = 2,000", simulate_correlated(300, 1000, 2000)),
        ]:
            grid = build_default_candidates(task)
            compare_solvers("default", data, task, grid)
            compare_solvers("of them, the ridges", data, task, grid.take(grid.lambda1 == 0))
