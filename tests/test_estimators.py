"""S2NetRegressor, S2NetClassifier and their models, on Spark."""

import doctest
import inspect
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from frames import get_parameters, to_frame, to_sparse
from numpy.testing import assert_allclose
from pyspark import cloudpickle
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.feature import IndexToString, StringIndexer
from pyspark.ml.functions import vector_to_array
from pyspark.sql import functions as F
from reference import PENALTIES, Definition, simulate_data

import s2spark
from s2spark import InputError, S2NetClassifier, S2NetRegressor, S2NetSearch, S2SparkWarning

pytestmark = pytest.mark.usefixtures("default_sql_settings")

PARAMS = {"lambda1": 0.02, "lambda2": 0.03, "gamma1": 0.5, "gamma2": 40.0, "gamma3": 0.6}
parametrize_estimators = pytest.mark.parametrize("estimator_class", [S2NetRegressor, S2NetClassifier])


@pytest.fixture(scope="module")
def classifier(spark):
    x, y, u = simulate_data(0, classes=True)
    rows = to_frame(spark, x, y, u)
    return S2NetClassifier(threshold=0.3).fit(rows), rows


@pytest.mark.parametrize(
    ("estimator_class", "loss"), [(S2NetRegressor, "linear"), (S2NetClassifier, "logistic")]
)
def test_matches_r_in_one_shared_pass(spark, estimator_class, loss):
    r_results = json.loads(Path(__file__).with_name("r_s2net.json").read_text())
    cases = [case for case in r_results["cases"] if case["loss"] == loss]
    estimator = estimator_class(fitIntercept=False, standardization=False)
    param_maps = [
        {estimator.getParam(name): case[name] for name in (*PENALTIES, "frame", "projection")}
        for case in cases
    ]
    models = estimator.fit(
        to_frame(spark, r_results["labeled"], r_results[f"{loss}_labels"], r_results["unlabeled"]), param_maps
    )
    for model, case in zip(models, cases, strict=True):
        assert_allclose(model.coefficients, case["coefficients"], atol=1e-4, rtol=0)
        assert (model.summary.passes, model.getLambda1()) == (1, case["lambda1"])


@parametrize_estimators
@pytest.mark.portability
def test_weighted_fit_is_the_optimum(spark, estimator_class):
    x, y, u = simulate_data(1, classes=estimator_class is S2NetClassifier)
    weights = np.arange(140) % 4 / 2
    params = PARAMS | {"frame": "jt", "projection": "always"}
    model = estimator_class(weightCol="w", **params).fit(to_frame(spark, x, y, u, w=weights))
    definition = Definition(x, y, u, estimator_class is S2NetClassifier, weights[:60], **params)
    assert definition.compute_violation(model.coefficients.toArray(), model.intercept) < 1e-5
    assert model.summary.objective == pytest.approx(
        definition.compute_objective(model.coefficients.toArray(), model.intercept)
    )
    assert (model.summary.numLabeled, model.summary.numUnlabeled, model.summary.svdSolver) == (
        45,
        80,
        "local",
    )


@pytest.mark.classic
@pytest.mark.parametrize("feature_count", [8, 100])
@pytest.mark.slow
def test_row_matrix_gives_the_local_model(spark, feature_count):
    x, y, u = simulate_data(2, feature_count=feature_count)
    x[:, 0], x[:, 1], u[:, 1] = 1.0, x[:, 1] * 1e-9, u[:, 1] * 1e-9
    rows = to_frame(spark, x, y, u).repartition(3)
    distributed, local = (
        S2NetRegressor(svdSolver=solver, **PARAMS).fit(rows) for solver in ("rowmatrix", "local")
    )
    assert (distributed.summary.svdSolver, local.summary.svdSolver) == ("rowmatrix", "local")
    assert_allclose(get_parameters(distributed), get_parameters(local), rtol=1e-5, atol=1e-6)


@pytest.mark.portability
def test_row_matrix_raises_on_connect(spark, request):
    if request.config.getoption("--spark") == "classic":
        pytest.skip("needs Spark Connect")
    with pytest.raises(InputError, match="no RowMatrix"):
        S2NetRegressor(svdSolver="rowmatrix").fit(to_frame(spark, *simulate_data(0)))


@pytest.mark.slow
def test_supervised_classifier_matches_mllib_logistic_regression(spark):
    x, y, _ = simulate_data(3, classes=True)
    rows = to_frame(spark, x, y)
    actual = S2NetClassifier(gamma1=0, lambda1=0.02, lambda2=0.04, standardization=False).fit(rows)
    expected = LogisticRegression(regParam=0.1, elasticNetParam=0.2, standardization=False, tol=1e-8).fit(
        rows
    )
    assert_allclose(get_parameters(actual), get_parameters(expected), atol=2e-3)


@pytest.mark.portability
def test_classifier_outputs_match_the_mllib_model(classifier, tmp_path):
    model, rows = classifier
    actual = model.transform(rows.select("features"))
    expected = model.toSparkModel(tmp_path / "mllib").transform(rows.select("features"))
    assert actual.dtypes == expected.dtypes
    for actual_row, expected_row in zip(actual.collect(), expected.collect(), strict=True):
        assert_allclose(
            [*actual_row.rawPrediction, *actual_row.probability],
            [*expected_row.rawPrediction, *expected_row.probability],
        )
        assert_allclose(model.predictProbability(actual_row.features), actual_row.probability)
        assert actual_row.prediction == expected_row.prediction == model.predict(actual_row.features)


@pytest.mark.portability
def test_regressor_predictions_on_vectors_and_arrays_match_the_mllib_model(spark, tmp_path):
    x, y, u = simulate_data(4)
    u[u < 0] = 0
    rows = to_frame(spark, x, y).union(to_frame(spark, [], [], u, to_sparse))
    model = S2NetRegressor().fit(rows)
    expected = np.vstack([x, u]) @ model.coefficients.toArray() + model.intercept
    arrays = rows.select(vector_to_array("features").alias("features"))
    for scorer, frame in [(model, rows), (model, arrays), (model.toSparkModel(tmp_path / "mllib"), rows)]:
        assert_allclose([row.prediction for row in scorer.transform(frame).collect()], expected)


@pytest.mark.portability
def test_invalid_rows_get_a_null_prediction(spark, classifier):
    features = [[1.0] * 8, None, [float("nan")] * 8, [None] + [1.0] * 7]
    scored = classifier[0].transform(
        spark.createDataFrame([(row,) for row in features], "features array<double>")
    )
    assert [(row.prediction is None, row.probability is None) for row in scored.collect()] == [
        (False, False)
    ] + [(True, True)] * 3
    null_features = classifier[1].select(F.when(F.col("label") > 5, F.col("features")).alias("features"))
    assert classifier[0].transform(null_features).first().prediction is None


def test_transform_rejects_a_wrong_feature_count_and_an_existing_column(spark, classifier):
    model, rows = classifier
    with pytest.raises(Exception, match="without the model's 8 features"):
        model.transform(spark.createDataFrame([([1.0],)], ["features"])).collect()
    with pytest.raises(InputError, match="has 3 features, but the model has 8"):
        model.transform(rows.withMetadata("features", {"ml_attr": {"num_attrs": 3}}))
    with pytest.raises(InputError, match="'prediction' already exists"):
        model.transform(rows.withColumn("prediction", F.lit(0)))


def test_string_indexer_unknown_class_is_unlabeled_and_predictions_decode(spark, classifier):
    model, rows = classifier
    named = rows.select(
        "features", F.expr("case label when 1 then 'yes' when 0 then 'no' end").alias("answer")
    )
    indexer = StringIndexer(
        inputCol="answer", outputCol="label", handleInvalid="keep", stringOrderType="alphabetAsc"
    )
    indexed = indexer.fit(named).transform(named)
    fitted = S2NetClassifier().fit(indexed)
    assert fitted.summary.numUnlabeled == 80
    assert_allclose(get_parameters(fitted), get_parameters(model), atol=1e-6)
    decoded = IndexToString(inputCol="prediction", outputCol="decoded").transform(fitted.transform(indexed))
    assert {(row.prediction, row.decoded) for row in decoded.collect()} == {(0.0, "no"), (1.0, "yes")}


@pytest.mark.parametrize("estimator_class", [S2NetRegressor, S2NetClassifier, S2NetSearch])
def test_every_param_has_a_keyword_a_getter_and_a_chainable_setter(estimator_class):
    stage = estimator_class()
    assert set(inspect.signature(estimator_class).parameters) == {param.name for param in stage.params}
    for param in stage.params:
        name = param.name[0].upper() + param.name[1:]
        value = getattr(stage, f"get{name}")()
        assert getattr(stage, f"set{name}")(value) is stage


@pytest.mark.parametrize(
    "params",
    [{"lambda1": -1}, {"gamma1": float("inf")}, {"lambda2": float("nan")}, {"frame": "x"}, {"threshold": 2}],
)
def test_invalid_param_error_names_the_param(params):
    with pytest.raises(InputError, match=next(iter(params))):
        S2NetClassifier(**params)


def test_unconverged_fit_warns(spark, classifier):
    with pytest.warns(S2SparkWarning, match="Raise maxIter"):
        assert not S2NetClassifier(maxIter=1).fit(classifier[1]).summary.converged
    separable = to_frame(spark, [[0.0], [1.0], [2.0], [3.0]], [0, 0, 1, 1])
    with pytest.warns(S2SparkWarning, match="separable"):
        model = S2NetClassifier(lambda2=0, gamma1=0).fit(separable)
    assert np.isfinite(get_parameters(model)).all() and not model.summary.converged


@pytest.mark.parametrize("estimator_class", [S2NetRegressor, S2NetClassifier, S2NetSearch])
def test_docstring_examples_pass(spark, estimator_class):
    example = doctest.DocTestParser().get_doctest(
        estimator_class.__doc__,
        {name: getattr(s2spark, name) for name in s2spark.__all__} | {"spark": spark},
        estimator_class.__name__,
        None,
        0,
    )
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


@pytest.mark.portability
def test_two_scored_frames_can_be_joined(spark):
    x, y, u = simulate_data(0)
    first, second = (to_frame(spark, rows, y, id=range(len(y))) for rows in (x, u[: len(y)]))
    model = S2NetRegressor(gamma1=0).fit(first)
    first_scored, second_scored = model.transform(first), model.transform(second)
    differences = (
        first_scored.join(second_scored, "id")
        .orderBy("id")
        .select(first_scored.prediction - second_scored.prediction)
        .collect()
    )
    assert_allclose(np.ravel(differences), (x - u[: len(y)]) @ model.coefficients.toArray(), atol=1e-9)


def test_transform_follows_changes_of_params_and_schema(spark):
    x, y, u = simulate_data(0, classes=True)
    rows = to_frame(spark, x, y, u)
    model = S2NetClassifier().fit(rows)
    assert 0 < model.transform(rows).where("prediction = 1").count() < len(x) + len(u)
    assert model.setThreshold(1.0).transform(rows).where("prediction = 1").count() == 0
    conflicting_names = rows.selectExpr("1 as `a.b`", "2 as `a.b`", "3 as s2spark_margin_2", "features")
    assert model.transform(conflicting_names).columns == [
        *conflicting_names.columns,
        "rawPrediction",
        "probability",
        "prediction",
    ]
    # Unpickle in a subprocess, because cloudpickle would overwrite class methods that other tests patch.
    script = "import pickle, sys; model, row = pickle.load(sys.stdin.buffer); print(model.predictRaw(row).tolist())"
    output = subprocess.check_output([sys.executable, "-c", script], input=cloudpickle.dumps((model, x[0])))
    assert json.loads(output) == model.predictRaw(x[0]).tolist()
