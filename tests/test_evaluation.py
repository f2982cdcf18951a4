"""HypothesisSequence, TriAdjEvaluator and LabeledEvaluator on Spark."""

import numpy as np
import pytest
from pyspark.ml import PipelineModel
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import Binarizer, SQLTransformer, StringIndexer
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F
from scipy.special import expit

from s2spark import HypothesisSequence, InputError, LabeledEvaluator, S2SparkWarning, TriAdjEvaluator
from s2spark.core.model_selection import tri_adj
from s2spark.core.model_selection.distances import PairSums, split_errors_and_distances, sum_labeled_distances

RNG = np.random.default_rng(0)
TRUTH = RNG.integers(0, 2, 60).astype(float)
PREDICTIONS = expit(4 * TRUTH[:, None] - 2 + RNG.normal(size=(60, 4)) * [4, 2, 1.5, 1])
PREDICTIONS[20:, 3] = 1 - PREDICTIONS[20:, 3]  # the last hypothesis is accurate on the labeled rows only
LABELS = [*TRUTH[:20].tolist(), *[None, float("nan")] * 20]


@pytest.fixture(scope="module")
def rows(spark):
    data = list(zip(PREDICTIONS.tolist(), LABELS, TRUTH.tolist(), range(60), strict=True))
    return spark.createDataFrame(data, "predictions array<double>, label double, truth double, id int")


def compute_expected_distances(metric):
    errors, labeled = split_errors_and_distances(sum_labeled_distances(PREDICTIONS[:20], TRUTH[:20], metric))
    return errors, PairSums.from_predictions(PREDICTIONS[20:], metric).compute_distances(), labeled


@pytest.mark.parametrize(("metric", "partitions"), [("rmse", 1), ("mae", 3), ("disagreement", 2)])
@pytest.mark.portability
def test_scores_match_the_numpy_implementation(rows, metric, partitions):
    scores = TriAdjEvaluator(metric=metric).scores(rows.repartition(partitions, F.isnull("label"))).collect()
    index, errors, adjusted, admissible, selected = map(np.array, zip(*scores, strict=True))
    np.testing.assert_allclose(errors, compute_expected_distances(metric)[0])
    np.testing.assert_allclose(adjusted, tri_adj.adjust_errors(*compute_expected_distances(metric)))
    assert admissible.tolist() == tri_adj.find_admissible(*compute_expected_distances(metric)[:2]).tolist()
    assert index[selected].tolist() == [tri_adj.choose_hypothesis("adj", *compute_expected_distances(metric))]


def test_evaluate_returns_the_distance_of_the_selected_hypothesis(rows):
    evaluator = TriAdjEvaluator()
    assert not evaluator.isLargerBetter()
    assert evaluator.evaluate(rows) == pytest.approx(
        tri_adj.adjust_errors(*compute_expected_distances("rmse")).min()
    )
    assert evaluator.evaluate(rows, {evaluator.method: "tri"}) == pytest.approx(
        compute_expected_distances("rmse")[0][2]
    )


@pytest.mark.portability
def test_evaluate_accepts_special_column_names_other_types_and_masked_labels(rows):
    renamed = rows.select(
        array_to_vector("predictions").alias("p.é `x`"),
        F.when(F.col("id") < 20, F.col("truth")).otherwise(1e6).cast("decimal(9,1)").alias("the label"),
        (F.col("id") >= 20).alias("Is_Unlabeled"),
    )
    evaluator = TriAdjEvaluator(predictionsCol="p.é `x`", labelCol="THE LABEL", unlabeledCol="is_unlabeled")
    assert evaluator.evaluate(renamed) == pytest.approx(
        tri_adj.adjust_errors(*compute_expected_distances("rmse")).min()
    )


def test_a_hypothesis_with_one_null_prediction_is_not_chosen(rows):
    entries = [F.col("predictions")[0], F.when(F.col("id") != 59, F.col("truth"))]
    with_null = rows.withColumn("predictions", F.array(*entries).cast("array<float>"))
    assert TriAdjEvaluator(method="tri").select(with_null) == 0


def test_selecting_an_interpolating_hypothesis_warns(rows):
    with pytest.warns(S2SparkWarning, match="fits the labels exactly"):
        assert TriAdjEvaluator().select(rows.withColumn("predictions", F.array(F.lit(0.5), "truth"))) == 1


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("label", "null", "No row has a label in column 'label'"),
        ("label", "truth", "need unlabeled rows"),
        ("label", "if(id < 2, double('inf'), label)", "'label' is infinite in 2 rows"),
        ("label", "label + 0.5", "not a class number in 20 rows"),
        ("predictions", "if(id < 3, null, predictions)", "'predictions' is null or empty in 3 rows"),
        ("predictions", "if(id < 5, array(1.0), predictions)", "4 in 55 rows, 1 in 5 rows"),
        ("predictions", "truth", "not an array of numbers"),
    ],
)
def test_invalid_rows_raise_input_error(rows, column, value, message):
    with pytest.raises(InputError, match=message):
        TriAdjEvaluator(metric="disagreement").select(rows.withColumn(column, F.expr(value)))


def test_empty_frame_and_multiclass_rmse_raise_input_error(rows):
    with pytest.raises(InputError, match="No row has a label"):
        TriAdjEvaluator().select(rows.limit(0))
    with pytest.raises(InputError, match='metric="disagreement"'):
        TriAdjEvaluator().select(rows.withMetadata("label", {"ml_attr": {"vals": ["a", "b", "c"]}}))


def test_a_sequence_of_models_gives_their_probabilities_or_their_classes(rows):
    data = rows.select("truth", array_to_vector("predictions").alias("features"), F.lit(1).alias("a.b"))
    model = LogisticRegression(labelCol="truth", maxIter=2).fit(data)
    high_threshold = PipelineModel([model.copy({model.threshold: 1.0})])
    sequence = HypothesisSequence.fromModels([model, high_threshold])
    probabilities = expit(PREDICTIONS @ model.coefficients.toArray() + model.intercept)

    scored = sequence.transform(data)
    assert scored.columns == [*data.columns, "predictions"]
    np.testing.assert_allclose(
        [row.predictions for row in scored.collect()], np.c_[probabilities, probabilities]
    )
    classes = [row.predictions for row in sequence.setOutput("prediction").transform(data).collect()]
    assert classes == [[float(p > 0.5), 0.0] for p in probabilities]

    with pytest.raises(InputError, match="already exists"):
        sequence.transform(scored)
    column_dropper = SQLTransformer(statement="SELECT features FROM __THIS__")
    with pytest.raises(InputError, match="drops the column"):
        HypothesisSequence.fromModels([PipelineModel([column_dropper, model])]).transform(data)


def test_sequence_rejects_unfitted_and_non_predicting_stages(rows):
    with pytest.raises(InputError, match="not a fitted model"):
        HypothesisSequence.fromModels([LogisticRegression()])
    with pytest.raises(InputError, match="makes no predictions"):
        HypothesisSequence.fromModels([Binarizer()]).transform(rows.drop("predictions"))
    with pytest.raises(InputError, match="is empty"):
        HypothesisSequence().transform(rows)


@pytest.fixture(scope="module")
def hypotheses(spark):
    data = [(0, 7, [1.0, 0.0, 0.0, -1.0], 0.5), (0, 2, [0.0] * 4, 3.0), (1, 2, [1.0] * 3, 0.0)]
    return spark.createDataFrame(
        data, "sequence int, index int, coefficients array<double>, intercept double"
    )


@pytest.mark.portability
def test_sequence_of_coefficients_round_trips_through_parquet(spark, rows, hypotheses, tmp_path):
    hypotheses.where("sequence = 0").write.parquet(str(tmp_path / "path"))
    sequence = HypothesisSequence.fromDataFrame(spark.read.parquet(str(tmp_path / "path")), featuresCol="x")
    data = rows.select(F.col("predictions").alias("x"))
    margins = np.c_[np.full(60, 3.0), PREDICTIONS[:, 0] - PREDICTIONS[:, 3] + 0.5]
    for output, values in [("auto", margins), ("probability", expit(margins))]:
        scored = sequence.setOutput(output).transform(data).collect()
        np.testing.assert_allclose([row.predictions for row in scored], values)


@pytest.mark.parametrize(
    ("modify_frame", "message"),
    [
        (lambda frame: frame, "sequence = 0"),
        (lambda frame: frame.drop("sequence"), "'index' repeats"),
        (lambda frame: frame.drop("sequence").where("intercept < 1"), "of one size"),
        (lambda frame: frame.drop("intercept"), "no column 'intercept'"),
    ],
)
def test_invalid_hypotheses_raise_input_error(hypotheses, modify_frame, message):
    with pytest.raises(InputError, match=message):
        HypothesisSequence.fromDataFrame(modify_frame(hypotheses))


def test_labeled_evaluator_excludes_null_nan_and_flagged_rows(rows):
    scored = rows.withColumns({"prediction": F.col("predictions")[0], "is_unlabeled": F.col("id") < 5})
    inner = RegressionEvaluator()
    evaluator = LabeledEvaluator(evaluator=inner, unlabeledCol="is_unlabeled")
    mae = np.abs(PREDICTIONS[5:20, 0] - TRUTH[5:20]).mean()
    assert evaluator.evaluate(scored, {inner.metricName: "mae"}) == pytest.approx(mae)
    assert evaluator.getMetricName() == "rmse"
    assert not evaluator.isLargerBetter() and evaluator.copy({inner.metricName: "r2"}).isLargerBetter()
    with pytest.raises(InputError, match="No row to evaluate"):
        evaluator.evaluate(scored.where("id >= 20"))


def test_labeled_evaluator_excludes_the_string_indexer_class_for_nulls(rows):
    text = rows.select(F.when(F.col("id") < 20, "yes").alias("answer"), F.lit(0.0).alias("prediction"))
    indexed = (
        StringIndexer(inputCol="answer", outputCol="label", handleInvalid="keep").fit(text).transform(text)
    )
    accuracy = MulticlassClassificationEvaluator(metricName="accuracy")
    assert LabeledEvaluator(evaluator=accuracy).evaluate(indexed) == 1
