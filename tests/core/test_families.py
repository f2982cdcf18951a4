"""Multinomial and Poisson fits of every solver, compared with the definition and with scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from core_data import sample_params, simulate_remote_rows
from numpy.testing import assert_allclose
from reference import PENALTIES, Definition, compute_family_optimality, simulate_family
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from s2spark.core.data.blocks import Block
from s2spark.core.data.quantization import QuantizedBlock, dequantize_blocks
from s2spark.core.data.training import ROLES, TrainingData
from s2spark.core.fitting.fitter import Fitter
from s2spark.core.fitting.plan import LBFGS, MOMENT_NEWTON, NEWTON, build_plan
from s2spark.core.fitting.workload import Request, Shape
from s2spark.core.model_selection.grid import build_default_grid
from s2spark.core.model_selection.search import run_search
from s2spark.core.objective.families import Multinomial, Poisson
from s2spark.core.objective.settings import Candidates, Penalties, Settings
from s2spark.core.solvers.coupled import CoupledHessian
from s2spark.exceptions import InputError


def build_family(family_key):
    return Poisson() if family_key == "poisson" else Multinomial(family_key)


def fit_model(data, family_key, solver=None, held_out=-1, **params):
    def get_param(name):
        return params.get(name, getattr(Definition, name))

    settings = Settings(
        *map(get_param, ["frame", "projection", "fitIntercept", "standardization", "svdRank"])
    )
    candidates = Candidates.from_penalties(settings, Penalties.from_rows([list(map(get_param, PENALTIES))]))
    plan = build_plan(Shape.from_data(data), build_family(family_key), Request.from_candidates(candidates))
    fitter = Fitter(data, build_family(family_key), replace(plan, solver=solver or plan.solver))
    return fitter.fit(candidates, [held_out])[0].take(0)


def assert_optimal(result, family_key, x, y, u, offsets, **params):
    value, violation = compute_family_optimality(
        family_key, x, y, u, offsets, result.coefficients, result.intercepts, **params
    )
    assert result.converged
    assert violation < 2e-5 * (np.sqrt(max(y.mean(), 1) * max(value, 1)) if family_key == "poisson" else 1)
    assert result.objectives == pytest.approx(value, rel=1e-8)
    assert family_key == "poisson" or abs(result.intercepts.sum()) < 1e-9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_optimality_conditions_hold(seed):
    random = np.random.default_rng(seed)
    family_key, params = ["poisson", 3, 6][seed % 3], sample_params(random)
    sizes = random.choice([25, 90]), random.choice([12, 70]), random.choice([6, 50])
    x, y, u, offsets = simulate_family(seed, family_key, *sizes, mean_count=random.choice([0.3, 3, 5000]))
    weights = random.uniform(0.2, 3, len(y)) if seed % 2 else None
    result = fit_model(
        TrainingData.from_arrays(x, y, u, weights=weights, offsets=offsets), family_key, **params
    )
    assert_optimal(result, family_key, x, y, u, offsets, weights=weights, **params)


@pytest.mark.parametrize("family_key", ["poisson", 4])
@pytest.mark.parametrize(
    ("solver", "roles"), [(NEWTON, ROLES), (NEWTON, ["unlabeled"]), (LBFGS, []), (LBFGS, ROLES)]
)
@pytest.mark.parametrize("seed", range(3))
def test_every_solver_is_optimal_on_a_fold(seed, solver, roles, family_key):
    params = sample_params(np.random.default_rng(seed)) | {
        "gamma1": 0.4,
        "standardization": True,
        "fitIntercept": True,
    }
    x, y, u, offsets = simulate_family(seed, family_key, 400, 300, mean_count=[3, 5000, 0.3][seed])
    data = TrainingData.from_arrays(x, y, u, offsets=offsets).assign_folds(3, 0, family_key != "poisson")
    passes = []
    result = fit_model(simulate_remote_rows(data, roles, passes), family_key, solver, 1, **params)
    is_training = data.labeled.block.folds != 1
    offsets = None if offsets is None else offsets[is_training]
    assert_optimal(result, family_key, x[is_training], y[is_training], u, offsets, scale=x.std(0), **params)
    assert solver == LBFGS or len(passes) <= 20


@pytest.mark.parametrize("seed", range(12))
def test_newton_from_moments_is_optimal_in_few_passes(seed):
    params = sample_params(np.random.default_rng(seed))
    x, y, u, _ = simulate_family(seed, 4, 400, 300)
    data, passes = TrainingData.from_arrays(x, y, u), []
    result = fit_model(simulate_remote_rows(data, ROLES, passes), 4, MOMENT_NEWTON, **params)
    assert_optimal(result, 4, x, y, u, None, **params)
    assert len(passes) <= 25


def build_quantized_data(data, passes):
    remote = simulate_remote_rows(data, ROLES, passes)
    quantized = {
        role: replace(
            remote.get_role_rows(role),
            quantized=tuple(map(QuantizedBlock.from_block, data.get_role_rows(role).block.split_by_rows(97))),
        )
        for role in ("labeled", "unlabeled")
    }
    return replace(remote, **quantized)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_quantized_warm_start_reaches_the_optimum_in_few_passes(seed):
    params = sample_params(np.random.default_rng(seed))
    x, y, u, _ = simulate_family(seed, 4, 400, 300)
    data, passes = TrainingData.from_arrays(x, y, u), []
    result = fit_model(build_quantized_data(data, passes), 4, MOMENT_NEWTON, **params)
    assert_optimal(result, 4, x, y, u, None, **params)
    assert len(passes) <= 4  # includes one pass for the label sums


@pytest.mark.parametrize("family_key", ["poisson", 3])
@pytest.mark.parametrize(("roles", "max_passes"), [(ROLES, 4), (["unlabeled"], 1)])
def test_a_weak_unlabeled_term_adds_no_pass(roles, max_passes, family_key):
    x, y, u, _ = simulate_family(0, family_key, 5000, 5000)
    params, passes = {"gamma1": 0.1, "gamma2": 1.0}, []
    data = simulate_remote_rows(TrainingData.from_arrays(x, y, u), roles, passes)
    assert_optimal(fit_model(data, family_key, NEWTON, **params), family_key, x, y, u, None, **params)
    assert len(passes) <= max_passes


@pytest.mark.parametrize("family_key", ["poisson", 4])
def test_early_passes_skip_the_unlabeled_rows_without_changing_the_optimum(family_key):
    x, y, u, _ = simulate_family(0, family_key, 400, 3000)
    u[0] *= 30  # a row with high leverage, whose loss is far from quadratic
    params, passes = {"gamma1": 1.0, "gamma2": 20.0}, []
    data = simulate_remote_rows(TrainingData.from_arrays(x, y, u), ROLES, passes)
    assert_optimal(fit_model(data, family_key, NEWTON, **params), family_key, x, y, u, None, **params)
    assert (passes[1], passes[-1]) == (["labeled"], ["labeled", "unlabeled"])  # pass 0 sums the labels


def test_pseudo_observations_replace_quantized_unlabeled_rows():
    x, y, u, _ = simulate_family(0, 4, 400, 3000)
    params, passes = {"gamma1": 0.1, "gamma2": 1.0}, []
    data = build_quantized_data(TrainingData.from_arrays(x, y, u), passes)
    data = replace(data, unlabeled=replace(data.unlabeled, quantized=()))
    assert_optimal(fit_model(data, 4, MOMENT_NEWTON, **params), 4, x, y, u, None, **params)
    assert len(passes) <= 3  # includes one pass for the label sums


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("defect", ["outlier", "large mean", "constant", "large scale"])
def test_large_quantization_errors_do_not_change_the_optimum(defect):
    x, y, u, _ = simulate_family(0, 4, 400, 300)
    x[7, 0] *= 1e7 if defect == "outlier" else 1
    for rows in x, u:
        rows[:, 1] = {"large mean": rows[:, 1] + 1e7, "constant": 3, "large scale": rows[:, 1] * 1e90}.get(
            defect, rows[:, 1]
        )
    data = TrainingData.from_arrays(x, y, u)
    result, expected = fit_model(build_quantized_data(data, []), 4, MOMENT_NEWTON), fit_model(data, 4)
    assert result.converged
    assert result.objectives == pytest.approx(expected.objectives, rel=1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("solver", [NEWTON, MOMENT_NEWTON, LBFGS])
@pytest.mark.parametrize("weight", [1e-50, 1e45])
def test_weights_beyond_single_precision_change_no_fit(solver, weight):
    x, y, u, _ = simulate_family(0, 4, 400, 300)
    data = TrainingData.from_arrays(x, y, u, weights=np.full(len(y), weight))
    block = replace(data.labeled.block, features=sparse.csr_array(x))
    data_by_solver = {
        NEWTON: simulate_remote_rows(data, ROLES, []),
        MOMENT_NEWTON: build_quantized_data(data, []),
        LBFGS: replace(data, labeled=replace(data.labeled, block=block)),
    }
    expected = fit_model(TrainingData.from_arrays(x, y, u), 4)
    assert fit_model(data_by_solver[solver], 4, solver).objectives == pytest.approx(
        expected.objectives, rel=1e-9
    )


@pytest.mark.parametrize("seed", range(5))
def test_quantization_error_is_at_most_half_a_step(seed):
    random = np.random.default_rng(seed)
    block = Block.from_arrays(
        random.standard_t(2, (50, 6)) * 10.0 ** random.integers(-9, 9, 6), random.random(50)
    )
    dequantized = dequantize_blocks([QuantizedBlock.from_block(chunk) for chunk in block.split_by_rows(20)])
    assert (abs(dequantized.features - block.features) <= 0.52 * np.ptp(block.features, axis=0) / 65535).all()
    assert np.array_equal(dequantized.labels, block.labels)


def test_newton_from_moments_returns_the_null_model_for_a_large_lambda1():
    x, y, u, _ = simulate_family(0, 4, 400, 300)
    data, passes = TrainingData.from_arrays(x, y, u), []
    result = fit_model(simulate_remote_rows(data, ROLES, passes), 4, MOMENT_NEWTON, lambda1=10)
    assert_optimal(result, 4, x, y, u, None, lambda1=10)
    assert len(passes) == 2  # includes one pass for the label sums


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("lambda1", [0, 0.003])
def test_gaussian_warm_start_saves_passes_for_imbalanced_classes(seed, lambda1):
    random, family_key = np.random.default_rng(seed), 3 + seed
    x = random.normal(size=(20_000, 8)) @ random.normal(size=(8, 8)) + 100
    scores = (x - 100) @ random.normal(size=(8, family_key)) / 8 + np.arange(family_key) / 2
    y, passes = (scores + random.gumbel(size=scores.shape)).argmax(1) * 1.0, []
    params = {"lambda1": lambda1, "lambda2": 0.001, "gamma1": 0}
    result = fit_model(
        simulate_remote_rows(TrainingData.from_arrays(x, y), ROLES, passes), family_key, NEWTON, **params
    )
    assert_optimal(result, family_key, x, y, x[:50], None, **params)
    assert len(passes) <= 5  # most fits require 6 or 7 passes without a warm start


@pytest.mark.parametrize("tail", [0, 60])
def test_poisson_warm_start_saves_passes_and_recovers_from_divergence(tail):
    random = np.random.default_rng(0)
    x = random.normal(size=(20_000, 5))
    y = random.poisson(np.exp(x[:, 0])).astype(float)
    x[0, 0], passes = tail or x[0, 0], []  # a nonzero `tail` is 60 standard deviations from the mean
    result = fit_model(
        simulate_remote_rows(TrainingData.from_arrays(x, y), ROLES, passes), "poisson", gamma1=0
    )
    assert_optimal(result, "poisson", x, y, x[:1], None, gamma1=0)
    assert len(passes) <= (20 if tail else 4)


@pytest.mark.parametrize("seed", range(10))
def test_newton_does_not_stop_where_its_model_falls_below_zero(seed):
    x, y, u, offsets = simulate_family(seed, "poisson", 90, 30, 5, mean_count=3000)
    data = simulate_remote_rows(TrainingData.from_arrays(x, y, u, offsets=offsets), ROLES, [])
    assert_optimal(fit_model(data, "poisson", lambda1=0.01), "poisson", x, y, u, offsets, lambda1=0.01)


@pytest.mark.parametrize("family_key", ["poisson", 3])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_wide_rows_are_fitted_exactly(storage, family_key):
    x, y, u, offsets = simulate_family(3, family_key, 40, 30, 4200)
    x, u = (rows * ((np.arange(len(rows))[:, None] + np.arange(4200)) % 10 == 0) for rows in (x, u))
    params = {"lambda1": 0.02, "gamma1": 0.5, "gamma2": 2000, "gamma3": 0.3}
    result = fit_model(
        TrainingData.from_arrays(storage(x), y, storage(u), offsets=offsets), family_key, **params
    )
    assert_optimal(result, family_key, x, y, u, offsets, **params)


@pytest.mark.parametrize(("lambda1", "lambda2"), [(0, 1e-5), (1e-3, 0)])
def test_multinomial_fit_is_optimal_on_ill_conditioned_spectra(lambda1, lambda2):
    x, y, u, _ = simulate_family(0, 8, 60, 20, 200, smooth=True)
    params = {"lambda1": lambda1, "lambda2": lambda2, "gamma1": 0}
    assert_optimal(fit_model(TrainingData.from_arrays(x, y, u), 8, **params), 8, x, y, u, None, **params)


@pytest.mark.parametrize("lambda1", [0, 0.02])
def test_many_classes_match_scikit_learn(lambda1):
    x, y, _, _ = simulate_family(0, 4, 120)
    result = fit_model(TrainingData.from_arrays(x, y), 4, lambda1=lambda1)
    z = (x - x.mean(0)) / x.std(0)
    alpha = lambda1 + 0.02
    penalty = {"penalty": "elasticnet"} if LogisticRegression().get_params().get("penalty") == "l2" else {}
    reference_model = LogisticRegression(
        C=1 / (120 * alpha), l1_ratio=lambda1 / alpha, solver="saga", tol=1e-10, max_iter=10**5, **penalty
    )
    assert_allclose(result.coefficients * x.std(0), reference_model.fit(z, y).coef_, atol=2e-5)


@pytest.mark.parametrize("mean_count", [0.5, 5000])
def test_counts_match_scikit_learn_in_any_unit_of_exposure(mean_count):
    x, y, u, offsets = simulate_family(0, "poisson", 120, mean_count=mean_count)
    result, exposures = fit_model(TrainingData.from_arrays(x, y, offsets=offsets), "poisson"), np.exp(offsets)
    reference_model = PoissonRegressor(alpha=0.02 / exposures.mean(), solver="newton-cholesky", tol=1e-12)
    reference_model.fit(x / x.std(0), y / exposures, exposures)
    assert_allclose(
        np.append(result.coefficients * x.std(0), result.intercepts),
        np.append(reference_model.coef_, reference_model.intercept_),
        atol=2e-5,
    )
    days, years = (
        fit_model(TrainingData.from_arrays(x, y, u, offsets=offsets + unit), "poisson", gamma3=1)
        for unit in (6, 0)
    )
    assert_allclose(
        np.append(days.coefficients, days.intercepts + 6),
        np.append(years.coefficients, years.intercepts),
        atol=1e-6,
    )


@pytest.mark.parametrize("roles", [[], ROLES])
def test_an_absent_class_gets_no_probability_and_changes_no_other(roles):
    x, y, u, _ = simulate_family(0, 3, 90)
    three, four = (
        fit_model(simulate_remote_rows(TrainingData.from_arrays(x, y, u), roles, []), family_key, gamma3=0.5)
        for family_key in (3, 4)
    )
    with_absent, without = (
        special.softmax(u @ fits.coefficients.T + fits.intercepts, axis=1) for fits in (four, three)
    )
    assert four.converged and abs(four.intercepts.sum()) < 1e-9
    assert_allclose(with_absent, np.pad(without, [(0, 0), (0, 1)]), atol=1e-5)


def test_separable_classes_converge_only_with_a_penalty():
    x, y, u, _ = simulate_family(0, 3, 90)
    x[:, :3] = np.eye(3)[y.astype(int)]
    unpenalized, penalized = (
        fit_model(TrainingData.from_arrays(x, y), 3, lambda2=ridge) for ridge in (0, 1e-6)
    )
    assert np.isfinite(unpenalized.coefficients).all() and not unpenalized.converged
    assert_optimal(penalized, 3, x, y, u, None, lambda2=1e-6, gamma1=0)


def test_coupled_hessian_matches_its_dense_matrix():
    random = np.random.default_rng(0)
    roots = np.sqrt(random.dirichlet(np.ones(4), 7).T)
    hessian = CoupledHessian(random.normal(size=(7, 30)), random.integers(0, 3, 30), roots)
    rhs = random.normal(size=30)
    assert_allclose(hessian.multiply(rhs), hessian.matrix @ rhs)
    assert_allclose(hessian.factorize(0.1)(rhs), np.linalg.solve(hessian.matrix + 0.1 * np.eye(30), rhs))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("selector", ["auto", "cv", "validation", "tri", "adj"])
@pytest.mark.parametrize("family_key", ["poisson", 4])
def test_every_selector_improves_on_the_null_model_even_with_a_class_of_two_rows(family_key, selector):
    x, y, _, offsets = simulate_family(1, 3 if family_key == 4 else family_key, 400, 0, 4, mean_count=2000)
    family, offsets = build_family(family_key), np.zeros(400) if offsets is None else offsets
    y[:2] = 3 if family_key == 4 else y[:2]
    data = TrainingData.from_arrays(x[:80], y[:80], x[200:], offsets=offsets[:80])
    validation = TrainingData.from_arrays(x[80:100], y[80:100], offsets=offsets[80:100]).labeled
    data = replace(data, validation=validation).assign_folds(3, 0, family.has_classes)
    grid = build_default_grid(data, family, Settings(), {"lambda1": 0})
    candidate_fits, choice = run_search(data, family, Candidates.from_penalties(Settings(), grid), selector)
    result, targets = candidate_fits.fits.take(choice.index), family.encode_targets(y[200:])
    predictors = (x[200:] @ result.coefficients.T + result.intercepts + choice.offsets).T + offsets[200:]
    null = (
        family.apply_link(family.encode_targets(y[:80]).mean(1, keepdims=True) / np.exp(offsets[:80]).mean())
        + offsets[200:]
    )
    assert candidate_fits.fits.converged.all() and np.isfinite(choice.scores["cvLoss"]).all()
    assert family.evaluate(targets, predictors)[0].sum() < 0.9 * family.evaluate(targets, null)[0].sum()


@pytest.mark.parametrize("rate", [3, 7, 5000])
def test_counts_that_the_null_model_fits_exactly_converge(rate):
    x, _, u, _ = simulate_family(0, "poisson")
    exposures = 1.0 + np.arange(60) % 4
    result = fit_model(TrainingData.from_arrays(x, rate * exposures, u, offsets=np.log(exposures)), "poisson")
    assert result.converged and result.intercepts == pytest.approx(np.log(rate))


def test_one_count_above_zero_cannot_be_cross_validated():
    data = TrainingData.from_arrays(np.arange(9.0)[:, None], np.arange(9) == 4).assign_folds(3, 0, False)
    with pytest.raises(InputError, match="rows with a count above 0 fall in one fold"):
        run_search(
            data,
            Poisson(),
            Candidates.from_penalties(Settings(), Penalties.from_rows([[0, 1, 0, 0, 0]])),
            "cv",
        )
