"""Wide sparse data with enough rows that the solvers use threads."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from s2spark.core.data.blocks import Block
from s2spark.core.data.training import TrainingData
from s2spark.core.fitting import fitter
from s2spark.core.fitting.plan import LBFGS, NEWTON, build_plan
from s2spark.core.fitting.problem import Problem
from s2spark.core.fitting.workload import Request, Shape
from s2spark.core.model_selection.search import run_search
from s2spark.core.objective.families import Binomial, Gaussian
from s2spark.core.objective.settings import Candidates, Penalties, Settings

ROW_COUNT, FEATURE_COUNT, TERMS_PER_ROW = 30_000, 6000, 40
GRID = Penalties.from_rows(
    [[lambda1, lambda2, 0, 0, 0] for lambda1, lambda2 in [(0, 0.1), (2e-3, 1e-2), (4e-3, 0)]]
)


@pytest.fixture(scope="module", params=[Gaussian(), Binomial()], ids=["linear", "logistic"])
def task(request):
    random = np.random.default_rng(0)
    term_indices = (FEATURE_COUNT * random.random(ROW_COUNT * TERMS_PER_ROW) ** 2).astype(int)
    x = sparse.csr_array(
        (np.ones(len(term_indices)), (np.arange(ROW_COUNT).repeat(TERMS_PER_ROW), term_indices)),
        (ROW_COUNT, FEATURE_COUNT),
    )
    y = x @ random.normal(size=FEATURE_COUNT) / 4 + random.normal(size=ROW_COUNT)
    return x, 1.0 * (y > np.median(y)) if request.param.has_classes else y, request.param


def compute_violation(x, y, family, fits, index):
    scale = np.sqrt(x.power(2).mean(0) - x.mean(0) ** 2)
    residuals = family.compute_mean(x @ fits.coefficients[index, 0] + fits.intercepts[index, 0]) - y
    beta, lambda1 = fits.coefficients[index, 0] * scale, GRID.lambda1[index]
    gradients = residuals @ x / ROW_COUNT / scale + 2 * GRID.lambda2[index] * beta
    violations = np.where(beta == 0, np.abs(gradients) - lambda1, np.abs(gradients + lambda1 * np.sign(beta)))
    return max(violations.max(), abs(residuals.mean()))


@pytest.mark.parametrize("threads", [1, 2])
def test_fits_are_optimal(task, threads):
    x, y, family = task
    data, candidates = TrainingData.from_arrays(x, y), Candidates.from_penalties(Settings(), GRID)
    (fits,) = fitter.Fitter.from_data(data, family, candidates, partial(Problem.solve, threads=threads)).fit(
        candidates
    )
    assert fits.converged.all()
    assert max(compute_violation(x, y, family, fits, index) for index in range(GRID.size)) < 1e-6


@pytest.mark.parametrize("solver", [LBFGS, NEWTON])
def test_either_solver_is_optimal_on_narrow_rows(task, solver):
    x, y, family = task[0][:, :300], task[1], task[2]
    data = TrainingData.from_arrays(x, y)
    data = replace(data, labeled=replace(data.labeled, block=Block.from_arrays(x, y)))
    candidates = Candidates.from_penalties(Settings(), GRID)
    plan = replace(
        build_plan(Shape.from_data(data), family, Request.from_candidates(candidates)), solver=solver
    )
    (fits,) = fitter.Fitter(data, family, plan).fit(candidates)
    assert fits.converged.all()
    assert max(compute_violation(x, y, family, fits, index) for index in range(GRID.size)) < 1e-6


def test_search_scores_low_precision_fits_accurately_and_refits_the_chosen_one(task):
    x, y, family = task
    data = TrainingData.from_arrays(x, y).assign_folds(4, 0, False)
    candidates = Candidates.from_penalties(Settings(), GRID)
    candidate_fits, choice = run_search(
        data, family, candidates, "cv", runner=partial(Problem.solve, threads=2)
    )
    assert compute_violation(x, y, family, candidate_fits.fits, choice.index) < 1e-6
    expected_losses = np.zeros(GRID.size)
    for fold, fits in enumerate(fitter.fit_candidates(data, family, candidates, range(4))):
        is_held_out = data.labeled.block.folds == fold
        expected_losses += (
            family.evaluate(
                y[is_held_out, None], x[is_held_out] @ fits.coefficients[:, 0].T + fits.intercepts[:, 0]
            )[0].sum(0)
            / ROW_COUNT
        )
    assert_allclose(choice.scores["cvLoss"], expected_losses, rtol=1e-3)
