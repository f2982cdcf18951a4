"""ImportanceWeighter and its density ratio estimates."""

from collections import Counter

import numpy as np
import pytest
from frames import to_frame, to_sparse
from numpy.testing import assert_allclose
from pyspark.ml import Pipeline, PipelineModel
from scipy import sparse, stats

from s2spark import ImportanceWeighter, ImportanceWeighterModel, InputError, S2NetRegressor, S2SparkWarning
from s2spark.core.importance import ImportanceSample, estimate_importance_weights


def fit_weights(x, u, fraction=0.25):
    rng = np.random.default_rng(0)
    return estimate_importance_weights(
        ImportanceSample.from_features(x, rng), ImportanceSample.from_features(u, rng), fraction, 0
    )


def compute_effective_fraction(weights):
    return weights.sum() ** 2 / (weights @ weights) / len(weights)


def simulate_covariate_shift(seed, labeled=200, unlabeled=2000):
    rng = np.random.default_rng(seed)
    x, u = rng.normal(0, 1, labeled), rng.normal(1.5, 0.5, unlabeled)
    return x[:, None], x**2 + rng.normal(0, 0.3, labeled), u[:, None], u**2 + rng.normal(0, 0.3, unlabeled)


def collect_weights(frame):
    return np.array([row.weight for row in frame.select("weight").collect()])


@pytest.mark.portability
def test_weights_of_discrete_rows_equal_the_frequency_ratio(spark, tmp_path):
    rng = np.random.default_rng(0)
    x, u = rng.integers(2, size=(60, 2)) * 1.0, rng.choice(3, (300, 2), p=[0.2, 0.6, 0.2]) * 1.0
    source_counts, target_counts = Counter(map(tuple, x)), Counter(map(tuple, u))
    expected_ratios = np.array(
        [
            ((source_counts[row] + target_counts[row]) / 360) / (source_counts[row] / 60)
            for row in map(tuple, x)
        ]
    )

    ImportanceWeighter().fit(to_frame(spark, x, np.zeros(60), u)).save(str(tmp_path / "model"))
    model = ImportanceWeighterModel.load(str(tmp_path / "model"))
    weights = collect_weights(
        model.transform(to_frame(spark, [*x, np.full(2, 9.0)], np.zeros(61), u, to_sparse))
    )
    assert_allclose(weights, [*expected_ratios / expected_ratios.mean(), *np.ones(301)])
    assert (model.summary.method, model.summary.power, model.summary.numUnlabeled) == ("count", 1, 300)
    assert model.summary.effectiveRows == pytest.approx(60 * compute_effective_fraction(expected_ratios))


def test_saved_weighted_pipeline_reduces_the_target_error_of_a_misspecified_model(spark, tmp_path):
    x, y, u, truth = simulate_covariate_shift(0)
    rows, regressor = to_frame(spark, x, y, u), S2NetRegressor(gamma1=0, lambda2=0, weightCol="weight")
    Pipeline(stages=[ImportanceWeighter(), regressor]).fit(rows).save(str(tmp_path / "model"))
    scored = PipelineModel.load(str(tmp_path / "model")).transform(rows.where("label is null").drop("label"))
    predictions = np.array([row.prediction for row in scored.collect()])
    unweighted = np.polyval(np.polyfit(x[:, 0], y, 1), u[:, 0])
    assert np.linalg.norm(predictions - truth) < 0.7 * np.linalg.norm(unweighted - truth)


@pytest.mark.slow
def test_weights_have_mean_one_on_more_rows_than_the_sample(spark):
    rows = spark.range(45_000, numPartitions=2).selectExpr(
        "array(randn(1) + if(id % 3 = 0, 0, 0.5)) features", "1d label", "id % 3 > 0 is_unlabeled"
    )
    model = ImportanceWeighter(unlabeledCol="is_unlabeled").fit(rows)
    labeled = model.transform(rows).where("not is_unlabeled").selectExpr("features[0]", "weight").collect()
    x, weights = np.array(labeled).T
    assert weights.mean() == pytest.approx(1)
    assert model.summary.effectiveRows == pytest.approx(15_000 * compute_effective_fraction(weights))
    assert np.median(abs(weights / ((1 + 2 * np.exp(x / 2 - 1 / 8)) / 3) - 1)) < 0.03


def test_invalid_input_raises_and_no_unlabeled_rows_warns(spark):
    rows = to_frame(spark, np.eye(3), [1, 2, 3], [np.full(3, np.nan)]).coalesce(1)
    with pytest.raises(InputError, match="has NaN, null or infinite values on 1 row"):
        ImportanceWeighter().fit(rows)
    with pytest.raises(InputError, match="'label' already exists"):
        ImportanceWeighter(outputCol="label").fit(rows)
    with pytest.raises(InputError, match="minEffectiveShare must be from 0 to 1"):
        ImportanceWeighter(minEffectiveShare=25)
    with pytest.warns(S2SparkWarning, match="every weight is 1"):
        model = ImportanceWeighter().fit(labeled := rows.dropna())
    assert_allclose(collect_weights(model.transform(labeled)), 1)


@pytest.mark.parametrize("seed", range(1, 4))
def test_weights_reduce_the_target_error_of_a_linear_fit_by_30_percent(seed):
    x, y, u, truth = simulate_covariate_shift(seed)
    weighted, unweighted = (
        np.linalg.norm(np.polyval(np.polyfit(x[:, 0], y, 1, w=np.sqrt(weights)), u[:, 0]) - truth)
        for weights in (fit_weights(x, u).compute_weights(x), np.ones(200))
    )
    assert weighted < 0.7 * unweighted


def test_variance_shift_is_detected_despite_a_corrupt_row():
    rng = np.random.default_rng(0)
    x, u = rng.normal(0, 1, (1000, 1)), rng.normal(0, 0.4, (3000, 1))
    exact = 1 + 3 * stats.norm.pdf(x[:, 0], 0, 0.4) / stats.norm.pdf(x[:, 0])
    assert_allclose(fit_weights(x, np.vstack([u, [-999]])).compute_weights(x), exact / exact.mean(), rtol=0.2)


@pytest.mark.parametrize("fraction", [0.25, 0.9, 1])
def test_tempering_uses_the_largest_power_that_meets_the_effective_fraction(fraction):
    x, u = np.repeat([0.0, 1], [95, 5])[:, None], np.ones((5000, 1))
    weights = fit_weights(x, u, fraction)
    assert (
        compute_effective_fraction(weights.compute_weights(x)) == pytest.approx(fraction)
        and weights.power < 1
    )
    assert_allclose(weights.compute_weights(x)[-1] / weights.compute_weights(x)[0], 1001**weights.power)


@pytest.mark.parametrize(("labeled", "unlabeled"), [(1, 1), (1, 50), (50, 1), (2, 2), (300, 300)])
def test_tiny_or_unshifted_data_gets_nearly_uniform_weights(labeled, unlabeled):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(labeled, 5))
    assert (
        compute_effective_fraction(fit_weights(x, rng.normal(size=(unlabeled, 5))).compute_weights(x)) > 0.95
    )


def test_hashed_rows_with_a_target_token_get_larger_weights():
    rng = np.random.default_rng(0)

    def make_documents(row_count, fraction):
        token_indices = np.c_[rng.random(row_count) < fraction, rng.integers(2, 300, (row_count, 4)) * 800]
        return sparse.csr_array(
            (np.ones(5 * row_count), (np.arange(row_count).repeat(5), token_indices.ravel())),
            (row_count, 2**18),
        )

    x = make_documents(300, 0.2)
    weights = fit_weights(x, make_documents(900, 0.8)).compute_weights(x)
    has_token = x[:, [1]].toarray().ravel() > 0
    assert weights[has_token].mean() > 2 * weights[~has_token].mean()
