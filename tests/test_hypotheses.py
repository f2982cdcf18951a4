"""A search's `hypotheses` as a HypothesisSequence."""

import numpy as np
import pytest
from frames import to_frame
from numpy.testing import assert_allclose
from pyspark.ml.feature import HashingTF
from pyspark.ml.linalg import SparseVector
from pyspark.sql import functions as F

from s2spark import (
    HypothesisSequence,
    InputError,
    S2NetClassifier,
    S2NetRegressor,
    S2NetSearch,
    TriAdjEvaluator,
    TriAdjSelector,
)


def test_sparse_hypotheses_stay_sparse_in_a_saved_sequence(spark, tmp_path):
    tokens_sql = "transform(sequence(1, 8), i -> string(pmod(hash(id, i), 10 * i))) tokens"
    rows = spark.range(60, numPartitions=1).selectExpr(tokens_sql, "double(id % 7) label")
    rows = HashingTF(inputCol="tokens", outputCol="features").transform(rows)
    estimator = S2NetRegressor(gamma1=0)
    grid = [{estimator.lambda2: value} for value in (10.0, 1.0, 0.1)]
    hypotheses = S2NetSearch(estimator=estimator, estimatorParamMaps=grid, numFolds=2).fit(rows).hypotheses
    hypothesis_rows = sorted(hypotheses.collect(), key=lambda row: row["index"])
    assert all(
        isinstance(row.coefficients, SparseVector) and row.coefficients.size == 2**18
        for row in hypothesis_rows
    )

    HypothesisSequence.fromDataFrame(hypotheses).save(str(tmp_path / "saved"))
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 50_000
    nan_row = spark.createDataFrame([(SparseVector(2**18, {0: np.nan}),)], ["features"])
    sequence = HypothesisSequence.load(str(tmp_path / "saved"))
    *scored, last = sequence.transform(rows.select("features").union(nan_row)).collect()
    expected = [
        [row.features.dot(hypothesis.coefficients) + hypothesis.intercept for hypothesis in hypothesis_rows]
        for row in scored
    ]
    assert_allclose([row.predictions for row in scored], expected)
    assert np.isnan(np.array(last.predictions, float)).all()


def evaluate_hypotheses(estimator, rows):
    """Return a search's hypotheses, predictions and labeled distances, checked against models and a selector."""
    grid = [{estimator.lambda2: 3.0}, {estimator.lambda2: 0.01}]
    hypotheses = (
        S2NetSearch(estimator=estimator, estimatorParamMaps=grid, selector="cv", numFolds=2)
        .fit(rows)
        .hypotheses
    )
    selected = TriAdjSelector(estimator=estimator, estimatorParamMaps=grid, numFolds=0).fit(rows)
    scored = HypothesisSequence.fromDataFrame(hypotheses).transform(rows)
    from_models = HypothesisSequence.fromModels(estimator.fit(rows, grid)).transform(rows).collect()
    predictions = np.array([row.predictions for row in scored.collect()])
    assert_allclose([row.predictions for row in from_models], predictions, rtol=1e-4)
    assert [row[:-1] for row in from_models] == [tuple(row) for row in rows.collect()]
    scores = TriAdjEvaluator().scores(scored).collect()
    same_columns = selected.scores.select(*scores[0].asDict()).collect()
    assert_allclose(np.array(same_columns, float), np.array(scores, float), rtol=1e-3)
    return hypotheses, predictions, [row.labeledDistance for row in scores]


@pytest.mark.slow
def test_poisson_hypotheses_use_the_offset_or_its_mean_where_missing(spark):
    rng = np.random.default_rng(0)
    x, exposure = rng.normal(size=(90, 2)), rng.uniform(100, 300, 90)
    y = rng.poisson(0.05 * exposure * np.exp(x[:, 0] / 2))
    rows = to_frame(spark, x[:60], y[:60], x[60:], log=np.log(exposure)).coalesce(1)
    rows = rows.withColumn("log", F.when(F.col("label").isNotNull(), F.col("log")))
    hypotheses, predictions, errors = evaluate_hypotheses(
        S2NetRegressor(family="poisson", offsetCol="log"), rows
    )

    exposure[60:] = exposure[:60].mean()
    means = [
        exposure * np.exp(x @ hypothesis.coefficients + hypothesis.intercept)
        for hypothesis in hypotheses.sort("index").collect()
    ]
    assert_allclose(predictions.T, means)
    assert_allclose(errors, np.sqrt(np.mean((predictions[:60].T - y[:60]) ** 2, axis=1)))


@pytest.mark.slow
def test_multiclass_hypotheses_are_compared_by_disagreement(spark):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=90)
    x = np.eye(3, 4)[y] + rng.normal(0, 0.6, (90, 4))
    rows = to_frame(spark, x[:60], y[:60], x[60:]).coalesce(1)
    hypotheses, predictions, errors = evaluate_hypotheses(S2NetClassifier(), rows)

    hypothesis_rows = hypotheses.sort("index").collect()
    margins = [
        x @ np.reshape(hypothesis.coefficients, (3, 4)).T + hypothesis.intercept
        for hypothesis in hypothesis_rows
    ]
    assert_allclose(predictions.T, np.argmax(margins, axis=-1))
    assert_allclose(errors, np.mean(y[:60] != predictions[:60].T, axis=1))
    with pytest.raises(InputError, match="3 classes, so metric='rmse' does not apply"):
        TriAdjEvaluator(metric="rmse").select(HypothesisSequence.fromDataFrame(hypotheses).transform(rows))


def test_sparse_multinomial_coefficients_are_in_class_major_order(spark):
    hypotheses = spark.createDataFrame(
        [(0, SparseVector(6, {0: 1, 5: 1}), [0.0, 0.5, 0.0])], ["index", "coefficients", "intercept"]
    )
    scored = HypothesisSequence.fromDataFrame(hypotheses).transform(to_frame(spark, np.eye(3, 2), range(3)))
    assert [row.predictions for row in scored.collect()] == [[0], [2], [1]]
