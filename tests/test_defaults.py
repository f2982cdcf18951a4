"""A default search on discrete, repeated and corrupt rows, collected on the driver or distributed."""

import numpy as np
import pytest
from frames import get_parameters, to_frame, to_parquet, to_sparse
from numpy.testing import assert_allclose
from pyspark.sql import functions as F

from s2spark import InputError, S2NetClassifier, S2NetRegressor, S2NetSearch, S2SparkWarning
from s2spark.core.limits import Limits
from s2spark.datasets import simulate_spectra

LIMITS_BY_MODE = {
    "collected": Limits(),
    "distributed": Limits(task_elements=0, fold_assignment_rows=0, dense_elements=0, collected_values=0),
}
parametrize_limits = pytest.mark.parametrize("limits", LIMITS_BY_MODE.values(), ids=list(LIMITS_BY_MODE))


def fit_search(
    rows, limits=LIMITS_BY_MODE["collected"], estimator_class=S2NetRegressor, fixed_params=None, **params
):
    estimator = estimator_class(**fixed_params or {})
    estimator._limits = limits
    return S2NetSearch(estimator=estimator, **params).fit(rows)


def compute_rmse(model, x, y):
    return np.sqrt(np.mean((x @ model.bestModel.coefficients.toArray() + model.bestModel.intercept - y) ** 2))


def get_cv_rmse(model):
    return np.sqrt(2 * model.results.agg(F.min("cvLoss")).first()[0])


@parametrize_limits
@pytest.mark.slow
def test_rows_of_one_category_are_split_across_folds(spark, tmp_path, limits):
    rng = np.random.default_rng(0)
    x = np.eye(8)[rng.integers(0, 8, 1000)]
    y = x @ rng.normal(0, 4, 8) + rng.normal(0, 0.5, 1000)
    rows = to_parquet(spark, tmp_path, x[:800], y[:800], x[800:])
    assert (
        compute_rmse(fit_search(rows, limits, fixed_params={"svdSolver": "local"}), x[800:], y[800:]) < 0.56
    )
    classes = rows.withColumn("label", F.expr(f"if(isnan(label), null, int(label > {np.median(y)}))"))
    classifier = fit_search(
        classes, limits, S2NetClassifier, {"lambda1": 0, "gamma1": 0}, numFolds=2
    ).bestModel
    assert np.mean([classifier.predict(row) for row in x[800:]] != (y[800:] > np.median(y))) < 0.1


def test_constant_features_give_the_mean_label(spark):
    model = fit_search(to_frame(spark, np.ones((30, 3)), np.arange(30), np.ones((5, 3))))
    assert_allclose(get_parameters(model.bestModel), [0, 0, 0, 14.5])


@pytest.fixture(scope="module")
def replicate_rows(spark):
    rng, sample = np.random.default_rng(0), np.arange(50).repeat(3)
    spectra = rng.normal(size=(50, 60))
    y = spectra @ rng.normal(0, 0.3, 60) + rng.normal(0, 2, 50)
    return to_frame(spark, spectra[sample] + rng.normal(0, 0.05, (150, 60)), y[sample], sample=sample)


@pytest.mark.slow
def test_replicates_do_not_leak_across_folds(replicate_rows):
    supervised_params = {"gamma1": 0, "lambda1": 0}
    default_rmse = get_cv_rmse(fit_search(replicate_rows, fixed_params=supervised_params))
    assert default_rmse > 2
    # The rows exceed `task_elements`, but the row-to-feature ratio is low, so a second pass collects them for
    # replicate detection.
    collected_model = fit_search(
        replicate_rows, Limits(task_elements=0, fold_assignment_rows=0), fixed_params=supervised_params
    )
    assert (get_cv_rmse(collected_model), collected_model.summary.passes) == (pytest.approx(default_rmse), 2)
    with_ids = replicate_rows.withColumn("id", F.expr("map('sample', array(string(sample)))"))
    assert get_cv_rmse(fit_search(with_ids, fixed_params=supervised_params, groupCol="id")) == pytest.approx(
        default_rmse
    )
    assert (
        get_cv_rmse(
            fit_search(with_ids, LIMITS_BY_MODE["distributed"], fixed_params=supervised_params, groupCol="id")
        )
        > 2
    )
    with pytest.raises(InputError, match="foldCol already says"):
        fit_search(replicate_rows, groupCol="sample", foldCol="sample")


@parametrize_limits
@pytest.mark.parametrize(
    ("corrupt_index", "corrupt_count"), [(np.s_[7, 4], 1), (np.s_[:12], 12)], ids=["one value", "3% of rows"]
)
@pytest.mark.slow
def test_search_excludes_corrupt_unlabeled_rows(
    spark, tmp_path_factory, limits, corrupt_index, corrupt_count
):
    spectra = simulate_spectra(wavelengths=21)
    x, y = spectra.filter(like="nm").to_numpy(), spectra.truth.to_numpy()
    corrupt = x[60:].copy()
    corrupt[corrupt_index] = -999
    valid = corrupt[(corrupt != -999).all(1)]
    clean_model, corrupt_model = (
        fit_search(to_parquet(spark, tmp_path_factory.mktemp("rows"), x[:60], y[:60], u), limits)
        for u in (valid, corrupt)
    )
    assert_allclose(
        get_parameters(corrupt_model.bestModel), get_parameters(clean_model.bestModel), rtol=1e-4, atol=1e-4
    )
    assert (clean_model.summary.numSetAside, corrupt_model.summary.numSetAside) == (0, corrupt_count)
    assert f"Excluded {corrupt_count} unlabeled row" in str(corrupt_model.summary) and "'feature 4'" in str(
        corrupt_model.summary
    )
    assert clean_model.summary.passes == 1


def test_sentinel_values_are_excluded_from_labeled_and_unlabeled_rows(spark):
    spectra = simulate_spectra(wavelengths=21, unlabeled=100)
    x, y = spectra.filter(like="nm").to_numpy(copy=True), spectra.truth.to_numpy(copy=True)
    clean_model = fit_search(to_frame(spark, x[2:60], y[2:60], x[61:]))
    x[0, 4], y[1], x[60, 4] = -999, -999, -999
    with pytest.warns(S2SparkWarning, match="in 'feature 4', 'label' affect 2 of the labeled rows"):
        corrupt_model = fit_search(to_frame(spark, x[:60], y[:60], x[60:]))
    assert_allclose(
        get_parameters(corrupt_model.bestModel), get_parameters(clean_model.bestModel), rtol=1e-4, atol=1e-4
    )


def test_estimator_keeps_corrupt_rows_and_warns(spark):
    rng = np.random.default_rng(0)
    x, u = (np.pad(rng.normal(size=(30, 3)), [(0, 0), (5000, 0)]) for _ in range(2))
    u[3, 5001] = 1e9
    with pytest.warns(S2SparkWarning, match="corrupt in 'feature 5001'"):
        assert S2NetRegressor().fit(to_frame(spark, x, x.sum(1), u, to_sparse)).summary.numUnlabeled == 30
