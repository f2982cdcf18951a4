"""The warm starts. They reduce the number of iterations or passes, and never change the optimum.

L-BFGS starts from a `SolutionCache`. The Newton solvers start from `compute_gaussian_start`, and then from
`refine_on_surrogate`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from s2spark.core.arrays import Array, group_indices
from s2spark.core.fitting.least_squares import build_labeled_term, solve_least_squares
from s2spark.core.fitting.newton import ProximalNewton
from s2spark.core.objective.families import Gaussian
from s2spark.core.objective.null_model import LabelSums
from s2spark.core.objective.row_loss import RowLoss
from s2spark.core.objective.settings import Penalties, Settings
from s2spark.core.solvers.line_search import run_descent
from s2spark.core.solvers.objective import Solution

_OUTER_ITERATIONS, _INNER_ITERATIONS = 3, 20
# With a larger predictor standard deviation, the warm start is inaccurate on non-Gaussian rows.
_MAX_PREDICTOR_DEVIATION = 4.0
_EIGENVALUE_CUTOFF = 1e-9  # eigenvalues below this fraction of the largest are treated as 0
_SURROGATE_GAP = 1e-10  # the approximate optimality gap that 16-bit quantization causes
# A surrogate that needs passes stops at this predicted gap, from which one exact pass usually converges.
_PASS_SURROGATE_GAP = 1e-4


class SolutionCache:
    """The low-precision solutions that a search has computed, by fold and by whether λ1 > 0.

    A solution from another fold was trained on the held-out rows, and a low-precision fit would leak that.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[int, bool], list[tuple[Array, Array]]] = {}

    def add_solutions(self, points: Array, penalties: Penalties, held_out: Array) -> None:
        for (key, log_penalties), point in zip(_build_cache_keys(penalties, held_out), points, strict=True):
            self._entries.setdefault(key, []).append((log_penalties, point))

    def fill_nearest(self, points: Array, penalties: Penalties, held_out: Array) -> None:
        """Overwrite each row of `points` with the cached solution of the nearest penalties, if there is one."""
        for (key, log_penalties), point in zip(_build_cache_keys(penalties, held_out), points, strict=True):
            if entries := self._entries.get(key):
                distances = [np.abs(other - log_penalties).sum() for other, _ in entries]
                point[:] = entries[np.argmin(distances)][1]


def _build_cache_keys(penalties: Penalties, held_out: Array) -> list[tuple[tuple[int, bool], Array]]:
    """Return ((fold, λ1 > 0), log penalties) for each fit."""
    values = np.column_stack(penalties._replace(lambda2=penalties.lambda1 + penalties.lambda2))
    keys = zip(held_out.tolist(), (penalties.lambda1 > 0).tolist(), strict=True)
    return list(zip(keys, np.log(np.clip(values, 1e-30, 1e30)), strict=True))


def compute_gaussian_start(loss: RowLoss, settings: Settings) -> Array:
    """Return a starting point for each fit from the labeled rows' moments. It is 0 if they do not suffice."""
    start = np.zeros_like(loss.scales)
    if settings.fit_intercept and loss.data.labeled.has_scatter:
        for fits in group_indices(loss.held_out):
            start[fits] = _fit_gaussian_approximation(loss.take(fits), settings)
    return start


def refine_on_surrogate(method: ProximalNewton, start: Solution, tol: float, max_iter: int) -> Solution:
    """Return the solution for `RowLoss.to_surrogate`, or `start` if there is no surrogate.

    `method` keeps the curvature estimates from these steps.
    """
    loss = method.smooth
    if not (surrogate := loss.to_surrogate()):
        return start
    method.smooth = surrogate
    gap = _PASS_SURROGATE_GAP if surrogate.data.labeled.block is None else _SURROGATE_GAP
    solution = run_descent(method, start, max(tol, gap), max_iter)
    method.smooth = loss
    return solution


def _fit_gaussian_approximation(loss: RowLoss, settings: Settings) -> Array:
    """Return one fold's optima, with intercepts, under the assumption that the features are Gaussian.

    The mean loss then has the gradient C B Σ − cov(y, z), where C is the mean curvature (Stein's lemma). So
    B = M L, for one linear fit L per output, and fixed-point iterations find C and the mixing matrix M.
    """
    family, penalties, held_out = loss.family, loss.penalties, int(loss.held_out[0])
    fold = loss.folds[held_out]
    labeled, means = build_labeled_term(loss.data.labeled, held_out, fold), fold.null.targets[:, None]
    null = LabelSums(Gaussian(), {}).build_null_model(fold.labeled, fit_intercept=True)
    output_folds = [replace(fold, null=replace(null, covariances=row[None])) for row in fold.null.covariances]
    nodes, node_weights = _build_normal_quadrature(family.outputs)
    null_intercepts = family.apply_link(means)
    curvatures = np.tile(family.compute_curvature(means)[..., 0], (penalties.size, 1, 1))
    intercepts, loose_settings = np.tile(null_intercepts, (penalties.size, 1, 1)), replace(settings, tol=1e-3)
    for _ in range(_OUTER_ITERATIONS):
        ridges = penalties.lambda2 / (np.einsum("fkk->f", curvatures) / max(family.outputs - 1, 1))
        scaled_penalties = penalties._replace(lambda2=ridges)
        linear = np.stack(
            [
                solve_least_squares(labeled, output_fold, scaled_penalties, loose_settings).points
                for output_fold in output_folds
            ],
            1,
        )
        inner_products = linear @ linear.swapaxes(1, 2)
        products = labeled.gram.multiply(np.concatenate(linear)).reshape(linear.shape)
        variances = products @ linear.swapaxes(1, 2)
        explained = variances + 2 * ridges[:, None, None] * inner_products
        values, vectors = np.linalg.eigh(variances)
        variance_factors = vectors * np.sqrt(np.maximum(values, 0))[:, None]
        for _ in range(_INNER_ITERATIONS):
            mixing = _solve_mixing_matrices(
                curvatures, variances, 2 * penalties.lambda2[:, None, None] * inner_products, explained
            )
            max_deviations = np.linalg.norm(mixing @ variance_factors, axis=2).max(1)
            mixing /= np.maximum(max_deviations / _MAX_PREDICTOR_DEVIATION, 1)[:, None, None]
            deviations = mixing @ variance_factors @ nodes
            intercepts += null_intercepts - family.apply_link(
                family.compute_mean(intercepts + deviations) @ node_weights[:, None]
            )
            curvatures = family.compute_curvature(family.compute_mean(intercepts + deviations)) @ node_weights
    return np.c_[(mixing @ linear).reshape(penalties.size, -1), (intercepts - null_intercepts)[..., 0]]


def _solve_mixing_matrices(curvatures: Array, variances: Array, ridges: Array, explained: Array) -> Array:
    """Return each fit's M with curvatures · M · variances + M · ridges = explained, solved in C's eigenbasis."""
    values, vectors = np.linalg.eigh(curvatures)
    inverses = np.linalg.pinv(
        values[..., None, None] * variances[:, None] + ridges[:, None], _EIGENVALUE_CUTOFF, True
    )
    rows = np.einsum("fkj,fkl,fjlm->fjm", vectors, explained, inverses, optimize=True)
    rows[values <= _EIGENVALUE_CUTOFF * values[:, -1:]] = 0
    return vectors @ rows


def _build_normal_quadrature(dimension: int) -> tuple[Array, Array]:
    """Return nodes, as columns, and weights that approximate the standard normal in `dimension` dimensions."""
    if dimension == 1:  # use Gauss–Hermite nodes, because the mean of e^η depends on the distribution's tail
        nodes, node_weights = np.polynomial.hermite_e.hermegauss(48)
        return nodes[None], node_weights / node_weights.sum()
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(max(256, dimension), dimension)))[0].T
    pair_count = directions.shape[1]
    nodes = np.hstack([directions, -directions]) * np.sqrt(pair_count)
    return nodes, np.full(2 * pair_count, 0.5 / pair_count)
