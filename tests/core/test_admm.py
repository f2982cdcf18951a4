"""A classifier's default search on few, wide rows ranks ADMM's fits, and refits the selected one exactly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from s2spark.core.data.folds import NO_FOLD
from s2spark.core.data.training import TrainingData
from s2spark.core.fitting.fitter import Fitter, fit_candidates
from s2spark.core.fitting.plan import ADMM, FISTA
from s2spark.core.model_selection.grid import build_default_grid
from s2spark.core.model_selection.search import Search
from s2spark.core.objective.families import Binomial
from s2spark.core.objective.settings import Candidates, Settings


def create_fitter(class_count, settings=None, fixed_penalties=None, is_weighted=False):
    """Return a default search's fitter and candidates. With over two classes, the last has only one row."""
    random, settings = np.random.default_rng(class_count), settings or Settings()
    labels = np.append(np.arange(23) % max(class_count - 1, 2), class_count - 1)
    features = 3 + random.normal(size=(24, 30)) + random.normal(size=(class_count, 30))[labels] / 2
    weights = random.uniform(0.2, 3, 24) if is_weighted else None
    data = TrainingData.from_arrays(features, labels.astype(float), weights=weights).assign_folds(2, 0, True)
    family = Binomial().resolve_classes(class_count)
    candidates = Candidates.from_penalties(
        settings, build_default_grid(data, family, settings, fixed_penalties or {}, adapting=True)
    )
    return Fitter.from_data(data, family, candidates, searches=True, is_default_grid=True), candidates


@pytest.mark.parametrize(
    ("class_count", "options"),
    [(2, {}), (4, {"is_weighted": True}), (3, {"fixed_penalties": {"lambda2": 1e-3}})],
)
def test_low_precision_fits_are_close_to_the_exact_ones(class_count, options):
    fitter, candidates = create_fitter(class_count, **options)
    assert fitter.plan.solver == ADMM
    folds, indices = [NO_FOLD, 1], np.arange(0, candidates.penalties.size, 5)
    features = fitter.data.labeled.block.features
    for fits, exact in zip(
        fitter.fit(candidates, folds, allow_low_precision=True),
        fit_candidates(fitter.data, fitter.family, candidates.take(indices), folds),
        strict=True,
    ):
        assert fits.converged.all()
        assert_allclose(fits.objectives[indices], exact.objectives, rtol=0.02)
        actual, expected = (
            fitter.family.compute_mean(item.coefficients @ features.T + item.intercepts[..., None])
            for item in (fits.take(indices), exact)
        )
        assert abs(actual - expected).mean((1, 2)).max() < 0.01


def test_a_fixed_penalty_keeps_the_warm_starts():
    fitter, candidates = create_fitter(3, fixed_penalties={"lambda1": 1e-3})
    (path,) = fitter.fit(candidates, allow_low_precision=True)
    weakest = candidates.penalties.lambda2.argmin(keepdims=True)
    (alone,) = fitter.fit(candidates.take(weakest), allow_low_precision=True)
    assert path.iterations[weakest] < alone.iterations


def test_the_selected_candidate_is_exact():
    fitter, candidates = create_fitter(3)
    search = Search(fitter, "auto")
    search.evaluate_candidates(candidates)
    candidate_fits, choice = search.finish()
    (exact,) = fit_candidates(fitter.data, fitter.family, candidates.take(np.array([choice.index])))
    assert_allclose(candidate_fits.fits.coefficients[choice.index], exact.coefficients[0], atol=1e-4)


@pytest.mark.parametrize("settings", [Settings(standardization=False), Settings(fit_intercept=False)])
def test_other_settings_use_the_exact_solver(settings):
    assert create_fitter(3, settings)[0].plan.solver == FISTA
