"""The stages combined with Spark's own stages, with unlabeled rows present."""

import os

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import OneVsRest
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.feature import HashingTF, IndexToString, OneHotEncoder, StringIndexer, VectorAssembler
from pyspark.ml.functions import array_to_vector
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder, TrainValidationSplit
from pyspark.sql import functions as F

from s2spark import (
    HypothesisSequence,
    LabeledEvaluator,
    S2NetClassifier,
    S2NetRegressor,
    S2NetSearch,
    TriAdjEvaluator,
    TriAdjSelector,
)

LABELED, UNLABELED = 60, 30


@pytest.fixture(scope="module")
def rows(spark):
    i = F.col("id")
    a, b, is_labeled = F.sin(i), F.cos(3 * i) + i / 90, i < LABELED
    truth = 2 * a + (i % 3 == 0).cast("double") + F.sin(7 * i) / 10
    return spark.range(0, LABELED + UNLABELED, 1, numPartitions=1).select(
        "id",
        a.alias("a"),
        array_to_vector(F.array(a, b)).alias("features"),
        F.when(i % 3 == 0, "red").when(i % 3 == 1, "blue").otherwise("green").alias("color"),
        F.array((i % 3).cast("string"), F.concat(F.lit("w"), i % 5)).alias("tokens"),
        F.when(is_labeled, truth).alias("label"),
        F.when(is_labeled, F.when(truth > 0, "yes").otherwise("no")).alias("answer"),
        F.when(is_labeled, F.when(a > 0.5, 0.0).when(b > 0.3, 1.0).otherwise(2.0)).alias("grade"),
    )


def collect_column(frame, name):
    return np.array([row[name] for row in frame.select(name).collect()])


def test_pipeline_supports_spark_feature_stages_and_evaluators(rows):
    pipeline = Pipeline(
        stages=[
            StringIndexer(
                inputCols=["color", "answer"], outputCols=["color_index", "class"], handleInvalid="keep"
            ),
            OneHotEncoder(inputCol="color_index", outputCol="color_indicators"),
            HashingTF(inputCol="tokens", outputCol="counts", numFeatures=64),
            VectorAssembler(inputCols=["a", "color_indicators", "counts"], outputCol="all"),
            S2NetRegressor(featuresCol="all", predictionCol="estimate"),
            S2NetClassifier(featuresCol="all", labelCol="class"),
            IndexToString(inputCol="prediction", outputCol="decoded"),
        ]
    )
    model = pipeline.fit(rows)
    for stage in model.stages[4:6]:
        assert (stage.summary.numLabeled, stage.summary.numUnlabeled) == (LABELED, UNLABELED)

    scored = model.transform(rows)
    decoded, answers = np.array(scored.select("decoded", "answer").collect()).T
    assert set(decoded) == {"yes", "no"}
    accuracy = np.mean(decoded[:LABELED] == answers[:LABELED])
    evaluators = [
        MulticlassClassificationEvaluator(labelCol="class", metricName="accuracy"),
        BinaryClassificationEvaluator(labelCol="class"),
        RegressionEvaluator(predictionCol="estimate", metricName="r2"),
    ]
    metrics = [LabeledEvaluator(evaluator=evaluator).evaluate(scored) for evaluator in evaluators]
    assert metrics[0] == pytest.approx(accuracy) and min(metrics) > 0.9


@pytest.mark.caching
@pytest.mark.slow
def test_cross_validator_tunes_the_estimator_and_its_model_round_trips(rows, tmp_path):
    estimator = S2NetRegressor()
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.lambda2, [10, 0.001]).build(),
        evaluator=LabeledEvaluator(evaluator=RegressionEvaluator()),
        numFolds=2,
        parallelism=2,
        seed=0,
    )
    model = validator.fit(rows)
    assert model.avgMetrics[1] < model.avgMetrics[0] / 2
    assert (model.bestModel.getLambda2(), model.bestModel.summary.numUnlabeled) == (0.001, UNLABELED)

    model.save(str(tmp_path / "model"))
    loaded = CrossValidatorModel.load(str(tmp_path / "model"))
    assert loaded.bestModel.coefficients == model.bestModel.coefficients
    assert loaded.getEstimator().copy(loaded.getEstimatorParamMaps()[0]).getLambda2() == 10
    assert loaded.getEvaluator().getEvaluator().getMetricName() == "rmse"


@pytest.mark.slow
def test_train_validation_split_treats_nan_labels_as_unlabeled(rows):
    estimator = S2NetClassifier(labelCol="class")
    split = TrainValidationSplit(
        estimator=Pipeline(
            stages=[VectorAssembler(inputCols=["a"], outputCol="x"), estimator.setFeaturesCol("x")]
        ),
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.lambda1, [10, 0]).build(),
        evaluator=LabeledEvaluator(evaluator=BinaryClassificationEvaluator(labelCol="class")),
        seed=0,
    )
    model = split.fit(
        rows.withColumn("class", F.coalesce((F.col("label") > 0).cast("double"), F.lit(np.nan)))
    )
    assert model.validationMetrics[0] == 0.5 and model.validationMetrics[1] > 0.9
    assert model.bestModel.stages[1].summary.numUnlabeled == UNLABELED


@pytest.mark.caching
def test_one_vs_rest_equals_binary_fits(rows):
    model = OneVsRest(classifier=S2NetClassifier(), labelCol="grade").fit(rows)
    expected_model = S2NetClassifier().fit(rows.withColumn("label", F.col("grade") == 1))
    np.testing.assert_allclose(model.models[1].coefficients, expected_model.coefficients)
    assert [binary.summary.numUnlabeled for binary in model.models] == [UNLABELED] * 3
    if "SPARKML_TEMP_DFS_PATH" in os.environ:
        return  # `OneVsRestModel.transform` would delete its temporary files before the result is read
    scored = model.transform(rows.where(F.col("id") < LABELED))
    assert np.mean([a == b for a, b in scored.select("prediction", "grade").collect()]) > 0.8


@pytest.mark.slow
def test_one_vs_rest_never_predicts_the_string_indexer_class_for_nulls(rows):
    indexer = StringIndexer(inputCol="answer", outputCol="target", handleInvalid="keep").fit(rows)
    indexed = indexer.transform(rows)
    model = OneVsRest(classifier=S2NetClassifier(), labelCol="target").fit(indexed)
    assert [binary.summary.numUnlabeled for binary in model.models] == [UNLABELED, UNLABELED, 0]
    if "SPARKML_TEMP_DFS_PATH" not in os.environ:
        binary = S2NetClassifier(labelCol="target").fit(indexed)
        actual, expected = (
            fitted.transform(indexed).select("id", "prediction") for fitted in (model, binary)
        )
        assert sorted(actual.collect()) == sorted(expected.collect())


def test_selector_passes_unlabeled_rows_to_the_estimator_with_masked_labels(rows):
    estimator = S2NetRegressor()
    flagged = rows.withColumn("is_unlabeled", F.isnull("label")).fillna(1e6, "label")
    grid = [{estimator.lambda2: 10.0}, {estimator.lambda2: 0.01}]
    evaluator = TriAdjEvaluator(unlabeledCol="is_unlabeled")
    best = (
        TriAdjSelector(estimator=estimator, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2)
        .fit(flagged)
        .bestModel
    )
    np.testing.assert_allclose(best.coefficients, estimator.fit(rows).coefficients, rtol=1e-4)
    assert best.summary.numUnlabeled == UNLABELED


def test_search_hypotheses_match_the_fitted_classifiers(rows):
    data, estimator = rows.withColumn("label", F.col("label") > 0), S2NetClassifier()
    grid = ParamGridBuilder().addGrid(estimator.lambda2, [0.01, 1]).build()
    search = S2NetSearch(estimator=estimator, estimatorParamMaps=grid, selector="cv", numFolds=2).fit(data)
    from_rows = HypothesisSequence.fromDataFrame(search.hypotheses, output="probability")
    from_models = HypothesisSequence.fromModels(estimator.fit(data, grid[::-1]))
    predictions = [
        collect_column(sequence.transform(data), "predictions") for sequence in (from_rows, from_models)
    ]
    np.testing.assert_allclose(*predictions, atol=1e-3)


@pytest.mark.slow
@pytest.mark.classic
def test_mlflow_logs_and_reloads_a_pipeline(rows, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    mlflow = pytest.importorskip("mlflow")
    estimator = S2NetRegressor(featuresCol="x")
    search = S2NetSearch(estimator=estimator, numSamples=4, numFolds=2)
    model = Pipeline(stages=[VectorAssembler(inputCols=["a"], outputCol="x"), search]).fit(rows)

    temporary_directory = str(tmp_path / "scratch")
    with mlflow.start_run():
        logged = mlflow.spark.log_model(
            model, "model", dfs_tmpdir=temporary_directory, pip_requirements=["s2spark"]
        )
    loaded = mlflow.spark.load_model(logged.model_uri, dfs_tmpdir=temporary_directory)
    np.testing.assert_array_equal(
        *(collect_column(fitted.transform(rows), "prediction") for fitted in (loaded, model))
    )
    assert loaded.stages[1].bestParams == model.stages[1].bestParams
