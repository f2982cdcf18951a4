"""Searches of many sparse features: low-precision fits that warm-start each other, and early stopping."""

import numpy as np
import pytest
from reference import Definition, compute_family_optimality
from scipy import sparse

from s2spark.core.data.training import TrainingData
from s2spark.core.fitting.fitter import Fitter
from s2spark.core.fitting.plan import build_plan
from s2spark.core.fitting.workload import COVARIANCE, Request, Shape
from s2spark.core.model_selection.grid import PenaltyScales, build_default_ratios
from s2spark.core.model_selection.search import Search, run_search
from s2spark.core.objective.families import Binomial, Gaussian, Multinomial, Poisson
from s2spark.core.objective.settings import Candidates, Penalties, Settings

LABELED = 150
DEFAULT = Request(is_search=True, is_default_grid=True, has_default_gammas=True, unlabeled=COVARIANCE)


def simulate_documents(seed, signal="dense"):
    """Return labeled term counts, labels and unlabeled term counts, for the terms that occur in labeled rows."""
    random = np.random.default_rng(seed)
    document_indices = np.arange(2 * LABELED).repeat(random.geometric(1 / 25, 2 * LABELED))
    term_indices = (20_000 ** random.random(len(document_indices))).astype(int)
    x = sparse.csr_array((np.ones(len(term_indices)), (document_indices, term_indices)))
    x = x[:, np.unique(x[:LABELED].indices)]
    effects = random.normal(size=x.shape[1]) * (np.arange(x.shape[1]) < (5 if signal == "sparse" else np.inf))
    y = x[:LABELED] @ effects
    return x[:LABELED], y / y.std() + 0.1 * random.normal(size=LABELED), x[LABELED:]


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("options", [{}, {"fitIntercept": False}, {"standardization": False}])
def test_low_precision_fits_have_small_penalty_errors_and_the_chosen_fit_is_exact(classes, options):
    x, y, u = simulate_documents(0)
    y, weights = (y > np.median(y)) * 1.0 if classes else y, np.arange(LABELED) % 3 + 1.0
    settings = Settings(
        fit_intercept=options.get("fitIntercept", True), standardization=options.get("standardization", True)
    )
    grid = Penalties.from_rows(
        [[0, 1, 0, 0, 0], [0, 0.1, 1, 0, 1], [0.03, 0.01, 0, 0, 0], [0.01, 1e-3, 0, 0, 0]]
    )
    data = TrainingData.from_arrays(x, y, u, weights=weights).assign_folds(2, 0, classes)
    candidate_fits, choice = run_search(
        data, Binomial() if classes else Gaussian(), Candidates.from_penalties(settings, grid), "cv"
    )
    assert candidate_fits.fits.converged.all()
    for index, (coefficients, intercept) in enumerate(
        zip(candidate_fits.fits.coefficients[:, 0], candidate_fits.fits.intercepts[:, 0], strict=True)
    ):
        penalties = {name: values[index] for name, values in grid._asdict().items()}
        model = Definition(x.toarray(), y, u.toarray(), classes, weights, **penalties, **options)
        penalty_gradient = (
            model.lambda1 * np.sign(coefficients) + 2 * model.lambda2 * coefficients * model.scale
        )
        tolerance = 1e-5 if index == choice.index else 0.02 * np.linalg.norm(penalty_gradient)
        assert model.compute_violation(coefficients, intercept) < tolerance


@pytest.mark.parametrize(("family", "name"), [(Poisson(), "poisson"), (Multinomial(3), 3)])
def test_poisson_and_multinomial_searches_reach_the_optimum(family, name):
    x, y, u = simulate_documents(1)
    y = np.digitize(y, np.quantile(y, [0.3, 0.6])) * 1.0
    grid = Penalties.from_rows([[0, 0.3, 0, 0, 0], [0.03, 0.01, 0, 0, 0]])
    data = TrainingData.from_arrays(x, y).assign_folds(2, 0, family.has_classes)
    candidate_fits, choice = run_search(data, family, Candidates.from_penalties(Settings(), grid), "cv")
    penalties = {key: values[choice.index] for key, values in grid._asdict().items()}
    fit = candidate_fits.fits.coefficients[choice.index], candidate_fits.fits.intercepts[choice.index]
    assert compute_family_optimality(name, x.toarray(), y, u.toarray(), None, *fit, **penalties)[1] < 1e-5


@pytest.mark.parametrize("signal", ["dense", "sparse", "sparse with an outlier"])
@pytest.mark.slow
def test_early_stopping_matches_the_full_grid_with_fewer_fits(signal):
    x, y, u = simulate_documents(2, "dense" if signal == "dense" else "sparse")
    if signal == "sparse with an outlier":
        y[0] += 30
    data = TrainingData.from_arrays(x, y, u).assign_folds(2, 0, False)
    plan = build_plan(Shape.from_data(data), Gaussian(), DEFAULT)
    ratios = build_default_ratios(Gaussian(), adapting=True, plan=plan)
    grid = Candidates.from_penalties(
        Settings(),
        PenaltyScales.from_data(data, Gaussian(), Settings()).scale_distinct_ratios(ratios, Settings(), {}),
    )
    early_stopping = Search(Fitter(data, Gaussian(), plan), "cv")
    early_stopping.evaluate_paths(grid)
    candidate_fits, choice = early_stopping.finish()
    assert candidate_fits.fits.converged.all() and candidate_fits.candidates.penalties.size < len(ratios)
    full_grid = Search(Fitter(data, Gaussian(), plan), "cv").evaluate_candidates(grid)
    assert np.sqrt(candidate_fits.held_out.errors[choice.index] / full_grid.held_out.errors.min()) <= 1.02
