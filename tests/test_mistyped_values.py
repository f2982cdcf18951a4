"""A search, a selector and importance weights exclude a mistyped label or feature value, and report it."""

import numpy as np
import pytest
from frames import get_parameters, to_frame, to_sparse
from numpy.testing import assert_allclose
from pyspark.ml.regression import LinearRegression

from s2spark import ImportanceWeighter, S2NetRegressor, S2NetSearch, S2SparkWarning, TriAdjSelector
from s2spark.core.limits import Limits

RNG = np.random.default_rng(0)
X, UNLABELED = RNG.normal(size=(120, 4)), RNG.normal(0.5, 1, (120, 4))
Y = 13 + X @ [2, 1, 0, 0] + RNG.normal(0, 0.2, 120)
MISTYPED_LABELS = np.append(151.7, Y[1:])
DISTRIBUTED_LIMITS = Limits(task_elements=0, fold_assignment_rows=0, dense_elements=0, collected_values=0)


def fit_search(rows, limits, **params):
    estimator = S2NetRegressor(gamma1=0, lambda1=0)
    estimator._limits = limits
    return S2NetSearch(estimator=estimator, **params).fit(rows.coalesce(1))


@pytest.mark.parametrize("limits", [Limits(), DISTRIBUTED_LIMITS], ids=["on the driver", "on the cluster"])
def test_search_excludes_and_reports_a_mistyped_label(spark, limits):
    with pytest.warns(S2SparkWarning, match=r"mistyped in 1 labeled row, where it is 151\.7"):
        model = fit_search(to_frame(spark, X, MISTYPED_LABELS, UNLABELED), limits)
    clean_model = fit_search(to_frame(spark, X[1:], Y[1:], UNLABELED), limits)
    assert_allclose(get_parameters(model.bestModel), get_parameters(clean_model.bestModel), atol=1e-6)
    assert (model.summary.numLabeled, clean_model.summary.passes) == (119, 1)


def test_estimator_keeps_a_mistyped_label_and_warns(spark):
    rows = to_frame(spark, np.pad(X, [(0, 0), (5000, 0)]), MISTYPED_LABELS, vector=to_sparse).coalesce(1)
    with pytest.warns(S2SparkWarning, match=r"151\.7.*bias this fit"):
        model = S2NetRegressor(gamma1=0).fit(rows)
    assert model.intercept + X.mean(0) @ model.coefficients.toArray()[5000:] == pytest.approx(
        MISTYPED_LABELS.mean()
    )


def test_selector_excludes_a_mistyped_label(spark):
    ridge = LinearRegression()
    grid = [{ridge.regParam: 9}, {ridge.regParam: 0}]
    with pytest.warns(S2SparkWarning, match=r"151\.7.*selector excludes"):
        model = TriAdjSelector(estimator=ridge, estimatorParamMaps=grid, numFolds=0).fit(
            to_frame(spark, X, MISTYPED_LABELS, UNLABELED).coalesce(1)
        )
    expected = np.linalg.lstsq(np.c_[X[1:], np.ones(119)], Y[1:], rcond=None)[0]
    assert_allclose(get_parameters(model.bestModel), expected, atol=1e-6)


def test_importance_weights_ignore_a_corrupt_labeled_value(spark):
    corrupt = X.copy()
    corrupt[0, 1] = 1e6
    with pytest.warns(S2SparkWarning, match=r"1000000\.0 in 'feature 1'"):
        models = [
            ImportanceWeighter().fit(to_frame(spark, x, Y, UNLABELED).coalesce(1)) for x in (corrupt, X)
        ]
    weights, expected = (model._fitted.weights.compute_weights(X[1:]) for model in models)
    assert np.mean(abs(weights / expected - 1)) < 0.1


def test_drift_names_a_feature_that_is_stuck_at_its_mean(spark):
    model, rows = fit_search(to_frame(spark, X, Y, X + 0.01), Limits()), UNLABELED - 0.5
    rows[:, 0] = X[:, 0].mean()
    metrics = model.drift(to_frame(spark, [], [], rows).coalesce(1)).first()
    assert (metrics.drifted, metrics.stuckFeatures) == (True, "feature 0")
