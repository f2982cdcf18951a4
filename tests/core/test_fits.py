"""Linear and logistic fits, compared with the definition, scikit-learn and R."""

import json
from pathlib import Path

import numpy as np
import pytest
from core_data import sample_params, simulate_remote_rows
from numpy.testing import assert_allclose
from reference import PENALTIES, Definition, simulate_data
from scipy import sparse
from sklearn.linear_model import ElasticNet, lars_path

from s2spark.core.data.training import ROLES, TrainingData
from s2spark.core.fitting import fitter
from s2spark.core.fitting.plan import build_plan
from s2spark.core.fitting.workload import Request, Shape
from s2spark.core.limits import LIMITS, Limits
from s2spark.core.objective.families import Binomial, Gaussian
from s2spark.core.objective.settings import Candidates, Penalties, Settings
from s2spark.exceptions import InputError

R = json.loads((Path(__file__).parents[1] / "r_s2net.json").read_text())


def fit_model(data, classes=False, held_out=-1, maxIter=2000, limits=LIMITS, **params):
    def get_param(name):
        return params.get(name, getattr(Definition, name))

    settings = Settings(
        *map(get_param, ["frame", "projection", "fitIntercept", "standardization", "svdRank"]), maxIter
    )
    candidates = Candidates.from_penalties(settings, Penalties.from_rows([list(map(get_param, PENALTIES))]))
    family = Binomial() if classes else Gaussian()
    plan = build_plan(Shape.from_data(data), family, Request.from_candidates(candidates), limits)
    return fitter.Fitter(data, family, plan).fit(candidates, [held_out])[0]


def get_parameters(fits):
    return fits.coefficients[0, 0], fits.intercepts[0, 0]


@pytest.mark.parametrize("case", R["cases"])
def test_matches_r(case):
    params = {name: case[name] for name in (*PENALTIES, "frame", "projection")}
    data = TrainingData.from_arrays(
        np.array(R["labeled"]), R[case["loss"] + "_labels"], np.array(R["unlabeled"])
    )
    fits = fit_model(data, case["loss"] == "logistic", fitIntercept=False, standardization=False, **params)
    assert_allclose(fits.coefficients[0, 0], case["coefficients"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(150))
def test_optimality_conditions_hold(seed):
    random = np.random.default_rng(seed)
    classes, params = seed % 2 == 1, sample_params(random)
    x, y, u = simulate_data(
        seed, random.choice([25, 90]), random.choice([12, 70]), random.choice([6, 50]), classes
    )
    weights = random.uniform(0.2, 3, len(y)) if seed % 3 else None
    fits = fit_model(TrainingData.from_arrays(x, y, u, weights=weights), classes, **params)
    definition = Definition(x, y, u, classes, weights, **params)
    assert fits.converged[0]
    assert definition.compute_violation(*get_parameters(fits)) < 2e-5
    assert fits.objectives[0] == pytest.approx(definition.compute_objective(*get_parameters(fits)), rel=1e-8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(40))
def test_optimality_conditions_hold_where_a_few_factors_dominate(seed):
    random = np.random.default_rng(seed)
    classes, params = seed % 2 == 1, sample_params(random) | {"lambda1": 10 ** random.uniform(-3, -1)}
    row_count, factors = random.choice([4, 30, 200]), random.choice([1, 3, 30])
    rows = random.normal(size=(row_count + 40, factors)) @ random.normal(size=(factors, 120))
    rows += random.choice([0, 1e-3, 0.5]) * random.normal(size=rows.shape)
    rows *= 10 ** (random.choice([0, 1.5]) * random.uniform(-1, 1, 120))
    x, u = rows[:row_count], rows[row_count:] + rows.std(0) * random.normal(size=120)
    y = x[:, 0] / x[:, 0].std() + random.normal(size=row_count)
    y = 1.0 * (y > np.median(y)) if classes else y
    fits = fit_model(TrainingData.from_arrays(x, y, u), classes, **params)
    assert fits.converged[0]
    assert Definition(x, y, u, classes, **params).compute_violation(*get_parameters(fits)) < 2e-5


@pytest.mark.parametrize("seed", range(12))
def test_linear_matches_scikit_learn_on_augmented_rows(seed):
    params = sample_params(np.random.default_rng(seed)) | {"gamma1": 0.7, "lambda1": 0.02}
    x, y, u = simulate_data(seed)
    definition = Definition(x, y, u, **params)
    rows, targets = definition.build_augmented_rows()
    alpha = params["lambda1"] + 2 * params["lambda2"]
    reference_model = ElasticNet(
        alpha=alpha / len(rows),
        l1_ratio=params["lambda1"] / alpha,
        fit_intercept=False,
        tol=1e-13,
        max_iter=10**6,
    )
    expected = definition.unscale_coefficients(reference_model.fit(rows, targets).coef_)
    assert_allclose(
        np.r_[get_parameters(fit_model(TrainingData.from_arrays(x, y, u), **params))],
        np.r_[expected],
        atol=2e-5,
    )


@pytest.mark.parametrize("gamma1", [0, 0.3])
@pytest.mark.parametrize(
    ("lambda1", "lambda2"), [(0, 1e-8), (1e-5, 0), (1e-3, 0), (1e-4, 1e-6), (1e-2, 1e-3)]
)
@pytest.mark.parametrize("labeled", [40, 200])
def test_objective_is_optimal_on_ill_conditioned_spectra(labeled, lambda1, lambda2, gamma1):
    x, y, u = simulate_data(1, labeled, 90, 120, smooth=True)
    params = {"lambda1": lambda1, "lambda2": lambda2, "gamma1": gamma1, "gamma3": 0.5}
    definition = Definition(x, y, u, **params)
    rows, targets = definition.build_augmented_rows()
    rows, targets = np.vstack([rows, np.sqrt(2 * lambda2) * np.eye(120)]), np.append(targets, np.zeros(120))
    if lambda1:  # LARS is exact here; scaling by 1e4 keeps the values above its absolute thresholds
        best = lars_path(
            rows * 1e4, targets * 1e4, alpha_min=1e8 * lambda1 / len(rows), method="lasso", max_iter=10**4
        )[2][:, -1]
    else:
        best = np.linalg.lstsq(rows, targets, rcond=None)[0]
    fits = fit_model(TrainingData.from_arrays(x, y, u), **params)
    assert fits.converged[0]
    assert definition.compute_objective(*get_parameters(fits)) <= definition.compute_objective(
        *definition.unscale_coefficients(best)
    ) * (1 + 1e-6)


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_a_fold_has_its_own_center_and_the_common_scale(seed, classes):
    params = sample_params(np.random.default_rng(seed)) | {"standardization": True, "gamma1": 0.5}
    x, y, u = simulate_data(seed, feature_count=8 if seed % 2 else 70, classes=classes)
    data = TrainingData.from_arrays(x, y, u).assign_folds(3, 0, classes)
    training = data.labeled.block.folds != 1
    definition = Definition(x[training], y[training], u, classes, scale=x.std(0), **params)
    assert (
        definition.compute_violation(*get_parameters(fit_model(data, classes, held_out=1, **params))) < 2e-5
    )


@pytest.mark.parametrize("roles", [["labeled"], ["unlabeled"], ["labeled", "unlabeled"]], ids="+".join)
@pytest.mark.parametrize("seed", range(8))
def test_logistic_fit_by_passes_matches_the_in_memory_fit(seed, roles):
    params = sample_params(np.random.default_rng(seed)) | {"gamma1": 0.4, "standardization": True}
    x, y, u = simulate_data(seed, 500, 400, classes=True)
    # Sparse binary indicators violate the Gaussian approximation.
    x[:, :3] = x[:, :3] > np.quantile(x[:, :3], 0.9, axis=0)
    data, passes = TrainingData.from_arrays(x, y, u), []
    remote = fit_model(simulate_remote_rows(data, roles, passes), True, **params)
    assert_allclose(
        np.r_[get_parameters(remote)],
        np.r_[get_parameters(fit_model(data, True, **params))],
        atol=1e-5,
        rtol=1e-5,
    )
    assert remote.converged[0]
    assert len(passes) <= 15
    assert bool(passes) == ("labeled" in roles or params["gamma2"] > 0)


def test_fold_fits_of_zero_padded_sparse_rows_match_the_dense_ones():
    x, y, _ = simulate_data(0)
    candidates = Candidates.from_penalties(Settings(), Penalties.from_rows([[0.01, 0.01, 0, 0, 0]]))
    folds = [-1, 0, 1, 2]
    narrow, wide = (
        fitter.fit_candidates(
            TrainingData.from_arrays(rows, y).assign_folds(3, 0, False), Gaussian(), candidates, folds
        )
        for rows in (x, sparse.csr_array(np.pad(x, [(0, 0), (0, 5000)])))
    )
    assert_allclose([fits.objectives for fits in wide], [fits.objectives for fits in narrow])


def test_the_mean_term_alone_needs_no_pass_over_the_unlabeled_rows():
    (x, y, u), passes = simulate_data(0, classes=True), []
    params = {"gamma1": 1.0, "gamma2": 0.0, "gamma3": 0.7}
    fits = fit_model(
        simulate_remote_rows(TrainingData.from_arrays(x, y, u), ["unlabeled"], passes), True, **params
    )
    assert Definition(x, y, u, True, **params).compute_violation(*get_parameters(fits)) < 2e-5
    assert not passes


def test_candidates_and_folds_share_their_passes():
    x, y, u = simulate_data(0, 2000, 1000, 10, classes=True)
    data, passes = TrainingData.from_arrays(x, y, u).assign_folds(5, 0, True), []
    grid = Penalties.from_rows(
        (l1, l2, g1, 300, 0.3) for l1 in (0, 0.01) for l2 in (1e-4, 1e-2, 1) for g1 in (0, 1)
    )
    local_and_remote = [
        fitter.fit_candidates(rows, Binomial(), Candidates.from_penalties(Settings(), grid), range(-1, 5))
        for rows in (data, simulate_remote_rows(data, ROLES, passes))
    ]
    for local, remote in zip(*local_and_remote, strict=True):
        assert_allclose(remote.coefficients * x.std(0), local.coefficients * x.std(0), atol=1e-5)
    assert len(passes) <= 10


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("lambda1", [0, 0.02])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_wide_rows_are_fitted_exactly(storage, lambda1, classes):
    x, y, u = simulate_data(3, 40, 30, 4200, classes)
    if storage is sparse.csr_array:
        x, u = (rows * ((np.arange(len(rows))[:, None] + np.arange(4200)) % 10 == 0) for rows in (x, u))
    params = {"lambda1": lambda1, "gamma1": 0.5, "gamma2": 2000, "gamma3": 0.3}
    fits = fit_model(TrainingData.from_arrays(storage(x), y, storage(u)), classes, **params)
    assert fits.converged[0]
    assert Definition(x, y, u, classes, **params).compute_violation(*get_parameters(fits)) < 2e-5


@pytest.mark.parametrize(("classes", "lambda1", "roles"), [(False, 0, []), (True, 0.01, ROLES)])
def test_svd_rank_gives_the_other_directions_their_mean_weight(classes, lambda1, roles):
    x, y, u = simulate_data(4, 50, 200, 4100, classes)
    params = {"lambda1": lambda1, "lambda2": 0.1, "gamma1": 1, "gamma2": 3000, "gamma3": 0.1, "svdRank": 2}
    data = simulate_remote_rows(TrainingData.from_arrays(x, y, u), roles, [])
    # kernel_rows=100 prevents an exact SVD.
    fits = fit_model(data, classes, limits=Limits(kernel_rows=100), **params)
    assert Definition(x, y, u, classes, **params).compute_violation(*get_parameters(fits)) < 2e-5


@pytest.mark.parametrize(("classes", "frame"), [(False, "extjt"), (True, "jt")])
def test_a_factored_svd_gives_the_exact_fit(classes, frame):
    x, y, u = simulate_data(3, 40, 30, 4200, classes)
    x, u = (rows * ((np.arange(len(rows))[:, None] + np.arange(4200)) % 10 == 0) for rows in (x, u))
    data = TrainingData.from_arrays(sparse.csr_array(x), y, sparse.csr_array(u))
    family = Binomial() if classes else Gaussian()
    candidates = Candidates.from_penalties(
        Settings(frame), Penalties.from_rows([[0.02, 0.01, 0.5, 2000, 0.3]])
    )
    plan = build_plan(
        Shape.from_data(data), family, Request.from_candidates(candidates), Limits(dense_elements=0)
    )
    (fits,) = fitter.Fitter(data, family, plan).fit(candidates)
    definition = Definition(x, y, u, classes, None, 0.02, 0.01, 0.5, 2000, 0.3, frame)
    assert plan.svd.method == "factored" and definition.compute_violation(*get_parameters(fits)) < 2e-5


def test_an_exact_svd_past_the_limit_raises():
    x, y, _ = simulate_data(0, 10, 0, 5000)
    with pytest.raises(InputError, match="svdRank"):
        fit_model(TrainingData.from_arrays(x, y, sparse.csr_array(sparse.eye(9000, 5000))))


@pytest.mark.parametrize("classes", [False, True])
class TestDegenerateFeatures:
    params = {"lambda1": 0.01, "gamma3": 0.5}  # noqa: RUF012

    def test_integer_weights_are_repeats(self, classes):
        x, y, u = simulate_data(0, classes=classes)
        weights = np.arange(len(y)) % 3 + 1
        weighted = fit_model(TrainingData.from_arrays(x, y, u, weights=weights), classes, **self.params)
        repeated = fit_model(
            TrainingData.from_arrays(x.repeat(weights, 0), y.repeat(weights), u), classes, **self.params
        )
        assert_allclose(np.r_[get_parameters(weighted)], np.r_[get_parameters(repeated)], atol=1e-5)

    @pytest.mark.parametrize("feature_count", [8, 70])
    def test_offset_and_scale_change_no_prediction(self, classes, feature_count):
        x, y, u = simulate_data(0, feature_count=feature_count, classes=classes)
        rescale = lambda rows: np.c_[rows[:, 0] / x[:, 0].std() + 1e9, rows[:, 1] * 1e-9, rows[:, 2:]]  # noqa: E731
        expected = get_parameters(fit_model(TrainingData.from_arrays(x, y, u), classes, **self.params))
        rescaled = get_parameters(
            fit_model(TrainingData.from_arrays(rescale(x), y, rescale(u)), classes, **self.params)
        )
        assert_allclose(rescale(u) @ rescaled[0] + rescaled[1], u @ expected[0] + expected[1], atol=1e-4)

    def test_a_feature_constant_up_to_rounding_has_a_zero_coefficient(self, classes):
        x, y, u = simulate_data(0, classes=classes)
        constant = np.where(np.arange(len(y)) % 2, 0.1, 0.3 - 0.2)
        padded = fit_model(
            TrainingData.from_arrays(np.c_[x, constant], y, np.c_[u, u[:, 0]]), classes, **self.params
        )
        expected = fit_model(TrainingData.from_arrays(x, y, u), classes, **self.params)
        assert padded.coefficients[0, 0, -1] == 0
        assert_allclose(padded.coefficients[0, 0, :-1], expected.coefficients[0, 0], atol=1e-9)

    def test_constant_features_give_the_intercept_only_model(self, classes):
        fits = fit_model(TrainingData.from_arrays(np.ones((4, 3)), [0, 1, 1, 1], np.eye(3)), classes)
        assert not fits.coefficients.any()
        assert fits.intercepts[0, 0] == pytest.approx(np.log(3) if classes else 0.75)

    def test_duplicated_features_get_equal_coefficients_without_a_penalty(self, classes):
        x, y, u = simulate_data(0, 200, classes=classes)
        fits = fit_model(TrainingData.from_arrays(np.c_[x, x], y, np.c_[u, u]), classes, lambda2=0, gamma1=0)
        expected = fit_model(TrainingData.from_arrays(x, y, u), classes, lambda2=0, gamma1=0)
        assert fits.converged[0]
        assert_allclose(fits.coefficients[0, 0], np.tile(expected.coefficients[0, 0] / 2, 2), atol=1e-3)

    @pytest.mark.parametrize("frame", ["extjt", "jt"])
    def test_fit_is_optimal_with_one_unlabeled_row(self, classes, frame):
        x, y, u = simulate_data(0, unlabeled=1, classes=classes)
        fits = fit_model(TrainingData.from_arrays(x, y, u), classes, frame=frame, **self.params)
        assert (
            Definition(x, y, u, classes, frame=frame, **self.params).compute_violation(*get_parameters(fits))
            < 2e-5
        )

    def test_one_iteration_does_not_converge(self, classes):
        x, y, u = simulate_data(0, classes=classes)
        assert not fit_model(TrainingData.from_arrays(x, y, u), classes, maxIter=1, **self.params).converged[
            0
        ]


@pytest.mark.parametrize("labeled", [10, 25])
def test_no_penalty_and_more_features_than_rows_gives_the_minimum_norm(labeled):
    x, y, _ = simulate_data(0, labeled, 0, 30)
    fits = fit_model(TrainingData.from_arrays(x, y), lambda2=0)
    assert fits.converged[0]
    assert_allclose(
        fits.coefficients[0, 0] * x.std(0), np.linalg.pinv((x - x.mean(0)) / x.std(0), 1e-10) @ y, atol=1e-7
    )


def test_fit_is_optimal_with_one_feature():
    x, y, u = simulate_data(0, feature_count=1)
    assert (
        Definition(x, y, u).compute_violation(*get_parameters(fit_model(TrainingData.from_arrays(x, y, u))))
        < 2e-5
    )


def test_a_constant_label_gives_the_intercept_only_model():
    x, y, u = simulate_data(0)
    fits = fit_model(TrainingData.from_arrays(x, np.full(len(y), 0.1), u), projection="always")
    assert (fits.converged[0], fits.coefficients.any(), fits.intercepts[0, 0]) == (True, False, 0.1)


@pytest.mark.parametrize("roles", [[], ROLES])
@pytest.mark.parametrize("is_complete_separation", [True, False])
def test_separable_classes_without_a_penalty_do_not_converge(is_complete_separation, roles):
    x, y, _ = simulate_data(0, 200, 0, 3, classes=True)
    x[:, 0] = y if is_complete_separation else y * (np.arange(200) % 10 == 0)
    fits = fit_model(simulate_remote_rows(TrainingData.from_arrays(x, y), roles, []), True, lambda2=0)
    assert np.isfinite(fits.coefficients).all()
    assert not fits.converged[0]
