"""TriAdjSelector on Spark's own estimators, against the same selection in NumPy."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from frames import to_frame
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import DecisionTreeClassifier
from pyspark.ml.feature import PolynomialExpansion, StandardScaler, StringIndexer, VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.regression import DecisionTreeRegressor, LinearRegression
from pyspark.ml.tuning import ParamGridBuilder
from pyspark.sql import functions as F

from s2spark import (
    HypothesisSequence,
    InputError,
    S2SparkWarning,
    TriAdjEvaluator,
    TriAdjSelector,
    TriAdjSelectorModel,
)
from s2spark.core.model_selection import tri_adj
from s2spark.core.model_selection.distances import PairSums, split_errors_and_distances, sum_labeled_distances
from s2spark.spark.row_folds import FOLD, IS_GROUPED, ROW_KEY, add_folds, add_row_keys
from s2spark.spark.session import is_cached

RNG = np.random.default_rng(1)
X = np.r_[RNG.uniform(-1, 1, 14), RNG.uniform(-1.5, 1.5, 46)]
Y = X**2 + 0.1 * RNG.normal(size=60)
DEGREES = [1, 2, 6]


@pytest.fixture(scope="module")
def rows(spark, tmp_path_factory):
    data = [(i, X[i].item(), Y[i].item() if i < 14 else None) for i in range(60)]
    path = str(tmp_path_factory.mktemp("selector") / "rows")
    spark.createDataFrame(data, "id int, x double, y double").coalesce(1).write.parquet(path)
    return VectorAssembler(inputCols=["x"], outputCol="vector").transform(spark.read.parquet(path))


def make_polynomial_selector(**params):
    expansion = PolynomialExpansion(inputCol="vector", outputCol="features")
    pipeline = Pipeline(stages=[expansion, LinearRegression(labelCol="y")])
    grid = ParamGridBuilder().addGrid(expansion.degree, DEGREES).build()
    return TriAdjSelector(estimator=pipeline, estimatorParamMaps=grid, **params)


def make_ridge_selector(**params):
    ridge = LinearRegression(featuresCol="vector", labelCol="y")
    return TriAdjSelector(
        estimator=ridge, estimatorParamMaps=[{ridge.regParam: 9}, {ridge.regParam: 0}], **params
    )


def predict_polynomials(train):
    return np.column_stack([np.polyval(np.polyfit(X[train], Y[train], degree), X) for degree in DEGREES])


def assign_folds(frame, count, columns=("vector",), classes=False, group=None, labeled_filter="true"):
    keyed = add_row_keys(frame, columns, group, seed=0)
    labeled = keyed.where(labeled_filter).select(
        ROW_KEY, IS_GROUPED, F.col("y").alias("label"), F.col("vector").alias("features")
    )
    return add_folds(keyed, labeled.dropna(), count, 0, classes)


def collect_folds(*args, **options):
    rows, count = assign_folds(*args, **options)
    return np.array(
        [row[FOLD] for row in sorted(rows.dropna(subset="y").select("id", FOLD).collect())]
    ), count


@pytest.mark.caching
@pytest.mark.slow
def test_cross_validated_scores_match_numpy(rows):
    model = make_polynomial_selector(numFolds=2, parallelism=2, rule="published").fit(rows)

    fold, predictions = collect_folds(rows, 2)[0], predict_polynomials(np.arange(14))
    held_out = np.where(fold[:, None], *(predict_polynomials(np.flatnonzero(fold == k))[:14] for k in (0, 1)))
    errors = np.sqrt(np.mean((held_out - Y[:14, None]) ** 2, axis=0))
    distances = [
        PairSums.from_predictions(block, "rmse").compute_distances()
        for block in (predictions[14:], predictions[:14])
    ]
    scores = model.scores.collect()
    np.testing.assert_allclose([row.labeledDistance for row in scores], errors, rtol=1e-3)
    np.testing.assert_allclose(
        [row.adjustedDistance for row in scores], tri_adj.adjust_errors(errors, *distances), rtol=1e-3
    )
    assert model.bestIndex == 1 and model.bestModel.stages[0].getDegree() == 2
    assert model.bestParams == {"degree": 2} and [row.degree for row in scores] == DEGREES
    np.testing.assert_allclose(
        [row.prediction for row in model.transform(rows.drop("y")).collect()], predictions[:, 1]
    )
    assert not is_cached(rows)


def test_zero_folds_applies_the_published_rule_and_ignores_masked_labels(rows):
    flagged = rows.withColumn("is_unlabeled", F.isnull("y")).fillna(1e6, "y")
    evaluator = TriAdjEvaluator(method="tri", metric="mae", unlabeledCol="is_unlabeled")
    model = make_polynomial_selector(numFolds=0, evaluator=evaluator).fit(flagged)

    predictions = predict_polynomials(np.arange(14))
    errors, labeled = split_errors_and_distances(sum_labeled_distances(predictions[:14], Y[:14], "mae"))
    np.testing.assert_allclose([row.labeledDistance for row in model.scores.collect()], errors, rtol=1e-6)
    assert model.bestIndex == tri_adj.choose_hypothesis(
        "tri", errors, PairSums.from_predictions(predictions[14:], "mae").compute_distances(), labeled
    )
    assert not evaluator.isSet("labelCol")


@pytest.mark.parametrize(("class_count", "fold_count"), [(2, 2), (3, 0)])
@pytest.mark.slow
def test_string_labels_are_indexed_by_pipeline_stages_fitted_on_all_rows(rows, class_count, fold_count):
    name = (
        F.when(F.col("y") > 0.3, "high")
        .when(F.col("x") > 0, "right" if class_count == 3 else "low")
        .otherwise("low")
    )
    data = rows.select("vector", F.when(F.col("y").isNotNull(), name).alias("answer"))
    tree = DecisionTreeClassifier()
    stages = [
        StringIndexer(inputCol="answer", outputCol="label", handleInvalid="keep"),
        StandardScaler(inputCol="vector", outputCol="features"),
        tree,
    ]
    grid = [{tree.maxDepth: 0}, {tree.maxDepth: 1}]
    model = TriAdjSelector(
        estimator=Pipeline(stages=stages), estimatorParamMaps=grid, numFolds=fold_count
    ).fit(data)

    assert model.bestModel.stages[1].mean[0] == pytest.approx(X.mean())
    assert model.bestModel.stages[2].numClasses == class_count
    if class_count == 3:  # the distance is the misclassification rate
        counts = data.dropna().groupBy("answer").count().collect()
        assert model.scores.first().labeledDistance == pytest.approx(1 - max(n for _, n in counts) / 14)


@pytest.mark.slow
def test_fully_labeled_rows_are_cross_validated_with_a_reduced_fold_count(rows):
    linear_rows = rows.where("id < 3").withColumn("y", F.col("x") + F.col("id") / 1000)
    with pytest.warns(S2SparkWarning, match="cross-validation alone"):
        assert make_ridge_selector(evaluator=TriAdjEvaluator(method="tri")).fit(linear_rows).bestIndex == 1


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("null", "No row has a label in column 'y'"),
        ("if(id = 0, y, null)", "two labeled rows"),
        ("if(id < 3, double('-inf'), y)", "'y' is infinite in 3 rows"),
        ("'text'", "not numeric"),
    ],
)
def test_invalid_labels_raise_input_error(rows, label, message):
    with pytest.raises(InputError, match=message):
        make_ridge_selector().fit(rows.withColumn("y", F.expr(label)))


@pytest.mark.slow
def test_corrupt_unlabeled_row_is_excluded_from_the_distances(spark):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(240, 3))
    y = x @ [2, -1, 1] + rng.normal(size=240) / 2
    x[-1, 0] = -999
    data = [(i, Vectors.dense(x[i]), y[i].item() if i < 40 else None) for i in range(240)]
    frame, ridge = spark.createDataFrame(data, ["id", "features", "label"]).coalesce(2), LinearRegression()
    param_maps = [{ridge.regParam: value} for value in (100, 3, 0.01)]
    selector = TriAdjSelector(estimator=ridge, estimatorParamMaps=param_maps, numFolds=0)
    with pytest.warns(S2SparkWarning, match="'feature 0' affect 1 of the unlabeled"):
        model = selector.fit(frame)
    expected = selector.fit(frame.where("id < 239"))
    assert model.bestIndex == 2
    assert np.array(model.scores.collect()) == pytest.approx(np.array(expected.scores.collect()))


def test_scores_list_params_that_share_a_name_or_are_absent_from_some_maps(spark):
    scaler, ridge, other = StandardScaler(), LinearRegression(regParam=0.5), LinearRegression()
    param_maps = [
        {ridge.regParam: 9, scaler.withMean: True, ridge.maxIter: np.int64(3), other.maxIter: 1},
        {ridge.solver: "normal"},
    ]
    model = TriAdjSelectorModel(scores=pd.DataFrame({"index": [0, 1], "selected": [False, True]}))
    model.setParams(estimator=Pipeline(stages=[scaler, ridge]), estimatorParamMaps=param_maps)
    qualified_params = {f"{ridge.uid}__maxIter": 100, f"{other.uid}__maxIter": None}
    assert model.bestParams == {"regParam": 0.5, "withMean": False, **qualified_params, "solver": "normal"}
    assert model.scores.first()[2:] == (9.0, True, 3, 1, "auto")
    saved = TriAdjSelectorModel.load(Path(__file__).parent / "saved" / "format-1" / "selector-model")
    assert saved.bestParams == {"regParam": 0} and [row.regParam for row in saved.scores.collect()] == [9, 0]


@pytest.mark.parametrize("has_assembler", [False, True], ids=["a vector", "scalar columns"])
@pytest.mark.slow
def test_evaluator_excludes_a_sentinel_value_but_no_other_outlier(spark, has_assembler):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(240, 3))
    y = x @ [2, -1, 1] + rng.normal(size=240) / 2
    x[-1, 0], x[-2, 1] = -999, 40
    data = [(*x[i].tolist(), y[i].item() if i < 40 else None) for i in range(240)]
    frame, assembler = spark.createDataFrame(data, [*"abc", "label"]), VectorAssembler(inputCols=[*"abc"])
    assembled = assembler.setOutputCol("features").transform(frame.coalesce(1))
    models = [LinearRegression(regParam=value).fit(assembled.dropna()) for value in (100, 0.01)]
    models = [PipelineModel([assembler, model] if has_assembler else [model]) for model in models]
    scored = HypothesisSequence.fromModels(models).transform(frame if has_assembler else assembled)
    with pytest.warns(S2SparkWarning, match="in 'a' affect 1 of the unlabeled"):
        scores = TriAdjEvaluator().scores(scored).collect()
    expected = TriAdjEvaluator().scores(scored.where("a > -999").select("predictions", "label")).collect()
    assert scores[1].selected and np.array(scores) == pytest.approx(np.array(expected))


def test_missing_params_raise_input_error(rows):
    with pytest.raises(InputError, match="has no estimator"):
        TriAdjSelector().fit(rows)
    with pytest.raises(InputError, match="estimatorParamMaps is empty"):
        make_ridge_selector().setEstimatorParamMaps([]).fit(rows)


@pytest.mark.portability
def test_folds_are_stratified_and_ignore_order_partitions_storage_and_repeats(spark):
    def make_frame(vector, ids):
        data = [(i, vector([0.0, i % 20 + 1.0, 0.0, 2.0]), float(i % 20 < 4), {"a": 1}) for i in ids]
        return spark.createDataFrame(data, ["id", "vector", "y", "tags"])

    def to_sparse_vector(values):
        return Vectors.sparse(4, {1: values[1], 2: 0.0, 3: values[3]})

    dense_folds, fold_count = collect_folds(
        make_frame(Vectors.dense, range(20)), 4, ["vector", "tags"], classes=True
    )
    assert fold_count == 4 and np.bincount(dense_folds).tolist() == [5] * 4 and len(set(dense_folds[:4])) == 4
    mixed = (
        make_frame(to_sparse_vector, range(39, 9, -1))
        .union(make_frame(Vectors.dense, range(10)))
        .repartition(7)
    )
    assert collect_folds(mixed, 4, ["vector", "tags"], classes=True)[0].tolist() == dense_folds.tolist() * 2


@pytest.mark.slow
def test_a_row_keeps_its_fold_when_the_frame_changes_between_passes(spark, monkeypatch):
    monkeypatch.setattr("s2spark.spark.row_folds._MAX_DRIVER_ROWS", 1000)
    all_rows = spark.range(12_000, numPartitions=2).selectExpr("id", "1d y", "array(double(id)) vector")
    for labeled_filter in ("id < 10", "true"):  # round-robin assignment, then assignment by hash
        rows, _ = assign_folds(all_rows, 3, ["id"], labeled_filter=labeled_filter)
        fold_sizes = rows.union(rows.repartition(3)).distinct().groupBy(FOLD).count().collect()
        assert sum(n for _, n in fold_sizes) == 12_000 and all(3800 < n < 4200 for _, n in fold_sizes)


@pytest.mark.parametrize("row_count", [800, 2000])
@pytest.mark.slow
def test_categories_are_split_across_folds_and_groups_are_not(spark, monkeypatch, row_count):
    monkeypatch.setattr("s2spark.spark.row_folds._MAX_DRIVER_ROWS", 1000)
    rows = spark.range(row_count, numPartitions=2).selectExpr(
        "transform(sequence(0, 7), k -> double(k = id % 8)) vector",
        "double(id % 2) y",
        "if(id % 8 < 3, named_struct('site', id % 8), null) site",
    )
    table = assign_folds(rows, 5, classes=True, group="site")[0].groupBy("vector", FOLD).count().collect()
    sizes = np.zeros((8, 5))
    for vector, fold, size in table:
        sizes[vector.index(1), fold] = size
    assert (sizes[3:] == row_count / 40).all()
    assert (np.count_nonzero(sizes[:3], axis=1) == 1).all() and len(set(sizes[:3].argmax(1))) == 3


def make_two_penalty_selector(**params):
    ridge = LinearRegression()
    grid = [{ridge.regParam: 30.0}, {ridge.regParam: 1e-3}]
    return TriAdjSelector(estimator=ridge, estimatorParamMaps=grid, **{"numFolds": 3} | params)


@pytest.mark.slow
def test_rows_of_a_one_hot_category_are_split_across_folds(spark):
    rng = np.random.default_rng(0)
    levels, effects = rng.integers(8, size=900), rng.normal(0, 4, 8)
    x, y = np.eye(8)[levels], effects[levels] + rng.normal(0, 0.5, 900)
    model = make_two_penalty_selector().fit(to_frame(spark, x[:800], y[:800], x[800:]).coalesce(1))
    assert model.bestIndex == 1 and model.scores.collect()[1].labeledDistance == pytest.approx(0.5, rel=0.1)

    tree = DecisionTreeClassifier()
    selector = TriAdjSelector(
        estimator=tree,
        estimatorParamMaps=[{tree.maxDepth: 0}, {tree.maxDepth: 4}],
        evaluator=TriAdjEvaluator(metric="disagreement"),
        numFolds=2,
    )
    model = selector.fit(to_frame(spark, x[:800], levels[:800] % 2, x[800:]).coalesce(1))
    assert model.bestIndex == 1 and model.scores.collect()[1].labeledDistance == 0


@pytest.mark.parametrize("has_group_col", [False, True], ids=["detected", "by groupCol"])
@pytest.mark.slow
def test_replicates_share_a_fold(spark, has_group_col):
    rng = np.random.default_rng(0)
    samples, ids = rng.normal(size=(100, 60)), np.r_[np.arange(50).repeat(3), np.arange(50, 100)]
    # With `has_group_col`, the noise prevents replicate detection, so only `ids` identifies the groups.
    x = samples[ids] + rng.normal(0, 0.6 if has_group_col else 0.01, (200, 60))
    y = (samples[:, 0] + rng.normal(0, 3, 100))[ids] + (rng.normal(0, 0.01, 200) if has_group_col else 0)
    rows = to_frame(spark, x[:150], y[:150], x[150:], sample=ids).coalesce(1)
    selector = make_two_penalty_selector(groupCol="sample" if has_group_col else None)
    model = selector.fit(rows.withColumn("sample", F.col("sample").cast("string")))
    assert model.bestIndex == 0 and model.scores.collect()[1].labeledDistance > y.std()


def test_tri_uses_training_errors_by_default(spark):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 220)
    y = (x >= 0) + rng.normal(0, 0.05, 220)
    rows = to_frame(spark, x[:20, None], y[:20], x[20:, None]).toDF("vector", "y").coalesce(1)
    selector = make_polynomial_selector(evaluator=TriAdjEvaluator(method="tri"))
    (degree,) = selector.getEstimatorParamMaps()[0]
    model = selector.setEstimatorParamMaps([{degree: value} for value in (1, 3, 12)]).fit(rows)
    training_errors = [
        np.std(np.polyval(np.polyfit(x[:20], y[:20], value), x[:20]) - y[:20]) for value in (1, 3)
    ]
    np.testing.assert_allclose([row.labeledDistance for row in model.scores.collect()[:2]], training_errors)
    assert (model.bestIndex, selector.getNumFolds(), make_polynomial_selector().getNumFolds()) == (1, 0, 5)


@pytest.mark.slow
def test_only_the_published_rules_depend_on_the_grid_order_and_warn(rows):
    ridge = LinearRegression(featuresCol="vector", labelCol="y")
    linear_rows = rows.withColumn("y", F.col("y") / 10 + F.col("x"))
    grid = [{ridge.regParam: 0}, {ridge.regParam: 9}]
    selector = TriAdjSelector(estimator=ridge, estimatorParamMaps=grid, numFolds=2)
    assert selector.fit(linear_rows).bestParams == {"regParam": 0}
    selector.setParams(numFolds=0, evaluator=TriAdjEvaluator(method="tri"))
    with pytest.warns(S2SparkWarning, match="depends on the order of estimatorParamMaps"):
        assert selector.fit(linear_rows.where("abs(x) < 0.3 or y is not null")).bestParams == {"regParam": 9}


def test_a_saved_selector_keeps_its_rule(spark, tmp_path):
    for name in ("format-1", "format-2"):
        assert (
            TriAdjSelector.load(Path(__file__).parent / "saved" / name / "selector").getRule() == "published"
        )
    TriAdjSelector().save(str(tmp_path / "selector"))
    assert TriAdjSelector.load(tmp_path / "selector").getRule() == "auto"


def test_a_selector_saved_in_format_1_keeps_its_five_folds(spark):
    saved = TriAdjSelector.load(Path(__file__).parent / "saved" / "format-1" / "selector")
    assert saved.setParams(numFolds=None, evaluator=TriAdjEvaluator(method="tri")).getNumFolds() == 5


@pytest.mark.slow
def test_tri_cross_validates_by_default_before_selecting_an_interpolating_fit(spark):
    x = np.arange(12.0)[:, None]
    rows = to_frame(spark, x, [5, -5, 0, 0] * 3, x[2::4] + 0.1).coalesce(1)
    tree = DecisionTreeRegressor()
    grid = [{tree.maxDepth: 0}, {tree.maxDepth: 11}]
    selector = TriAdjSelector(
        estimator=tree, estimatorParamMaps=grid, evaluator=TriAdjEvaluator(method="tri")
    )
    model = selector.fit(rows)
    assert model.bestIndex == 0 and all(row.admissible for row in model.scores.collect())
