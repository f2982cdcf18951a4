"""Multinomial and Poisson models as Spark stages. Each solver's optimality is tested in core/test_families.py."""

import numpy as np
import pytest
from frames import get_parameters, to_frame, to_sparse
from numpy.testing import assert_allclose
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.feature import StringIndexer
from pyspark.ml.regression import GeneralizedLinearRegression
from pyspark.sql import functions as F
from reference import compute_family_optimality, simulate_family

from s2spark import InputError, S2NetClassifier, S2NetRegressor, S2NetSearch, S2SparkWarning
from s2spark.core.limits import Limits

X, CLASSES, U, _ = simulate_family(0, 4, 90, 30, 5)
_, COUNTS, _, OFFSETS = simulate_family(0, "poisson", 90, 30, 5, mean_count=3000)
PARAMS = {"lambda1": 0.01, "gamma1": 0.5, "gamma3": 0.5}


@pytest.fixture(scope="module")
def multiclass_rows(spark):
    return to_frame(spark, X, CLASSES, U, to_sparse)


@pytest.fixture(scope="module")
def count_rows(spark):
    return to_frame(spark, X, COUNTS, U, exposure=np.append(OFFSETS, np.zeros(30)))


def make_poisson_regressor(**params):
    return S2NetRegressor(family="poisson", offsetCol="exposure", **params)


def collect_outputs(model, rows, *names):
    return np.array([np.hstack(row) for row in model.transform(rows).select(*names).collect()])


@pytest.mark.parametrize(
    "limits", [Limits(), Limits(task_elements=0, collected_values=0)], ids=["collected", "distributed"]
)
def test_fits_are_optimal(multiclass_rows, count_rows, limits):
    classifier = S2NetClassifier(svdSolver="local", **PARAMS)
    regressor = make_poisson_regressor(svdSolver="local", **PARAMS)
    classifier._limits = regressor._limits = limits
    multinomial_model, poisson_model = classifier.fit(multiclass_rows), regressor.fit(count_rows)
    solution = multinomial_model.coefficientMatrix.toArray(), multinomial_model.interceptVector.toArray()
    assert compute_family_optimality(4, X, CLASSES, U, None, *solution, **PARAMS)[1] < 2e-5
    solution = poisson_model.coefficients.toArray()[None], poisson_model.intercept
    assert (
        compute_family_optimality("poisson", X, COUNTS, U, OFFSETS, *solution, **PARAMS)[1]
        < 2e-5 * COUNTS.mean()
    )
    assert (
        ("by passes" in multinomial_model.summary.plan)
        == ("by passes" in poisson_model.summary.plan)
        == (limits != Limits())
    )


def test_large_multinomial_fit_warm_starts_on_quantized_rows(spark):
    x, y, u, _ = simulate_family(0, 8, 600, 200, 70)
    classifier = S2NetClassifier(**PARAMS)
    classifier._limits = Limits(task_elements=0)
    model = classifier.fit(to_frame(spark, x, y, u))
    solution = model.coefficientMatrix.toArray(), model.interceptVector.toArray()
    assert compute_family_optimality(8, x, y, u, None, *solution, **PARAMS)[1] < 2e-5
    assert "a quantized copy of the labeled and unlabeled rows" in model.summary.plan
    assert model.summary.passes <= 6


def test_warning_is_attributed_to_the_calling_file(multiclass_rows):
    with pytest.warns(S2SparkWarning, match="unlabeled") as caught:
        Pipeline(stages=[S2NetClassifier(gamma1=0.5)]).fit(multiclass_rows.dropna())
    assert {warning.filename for warning in caught if warning.category is S2SparkWarning} == {__file__}


@pytest.mark.slow
def test_supervised_fits_match_mllib(multiclass_rows, count_rows):
    std_ratio = np.sqrt(90 / 89)  # MLlib scales by the sample standard deviation
    expected = LogisticRegression(regParam=0.02 / std_ratio**2, tol=1e-14, maxIter=500).fit(
        multiclass_rows.dropna()
    )
    actual = S2NetClassifier(gamma1=0).fit(multiclass_rows)
    assert_allclose(actual.coefficientMatrix.toArray(), expected.coefficientMatrix.toArray(), atol=1e-4)
    assert_allclose(actual.interceptVector, expected.interceptVector, atol=1e-4)
    expected = GeneralizedLinearRegression(family="poisson", offsetCol="exposure", tol=1e-10).fit(
        count_rows.dropna()
    )
    assert_allclose(
        get_parameters(make_poisson_regressor(gamma1=0, lambda2=0).fit(count_rows)),
        get_parameters(expected),
        atol=1e-6,
    )


@pytest.mark.portability
def test_multinomial_predictions_match_the_spark_model(spark, multiclass_rows, tmp_path):
    model = S2NetClassifier(thresholds=[1, 0.2, 1, 3]).fit(multiclass_rows)
    names = ("rawPrediction", "probability", "prediction")
    actual = collect_outputs(model, multiclass_rows, *names)
    assert_allclose(
        actual, collect_outputs(model.toSparkModel(tmp_path / "mllib"), multiclass_rows, *names), atol=1e-12
    )
    assert_allclose(
        actual[0], [*model.predictRaw(X[0]), *model.predictProbability(X[0]), model.predict(X[0])]
    )
    assert (actual[:, -1] != actual[:, 4:8].argmax(1)).any() and model.numClasses == 4
    edge_cases = spark.createDataFrame(
        [(None,), ([float("nan")] * 5,), ([1e4] * 5,)], "features array<double>"
    )
    *invalid, extreme = model.transform(edge_cases).select(*names).collect()
    assert list(map(tuple, invalid)) == [(None,) * 3] * 2 and sum(extreme.probability) == pytest.approx(1)
    with pytest.raises(InputError, match="Use coefficientMatrix"):
        model.coefficients  # noqa: B018
    with pytest.raises(InputError, match="2 values for 4 classes"):
        model.setThresholds([1, 1]).transform(multiclass_rows)


@pytest.mark.portability
def test_poisson_predictions_match_the_spark_model(count_rows, tmp_path):
    model = make_poisson_regressor().fit(count_rows)
    actual = collect_outputs(model, count_rows, "prediction")
    assert_allclose(actual, collect_outputs(model.toSparkModel(tmp_path / "mllib"), count_rows, "prediction"))
    assert actual[0] == pytest.approx(model.predict(X[0], offset=OFFSETS[0]))
    assert model.transform(count_rows.withColumn("exposure", F.lit(None))).first().prediction is None
    with pytest.raises(InputError, match="no column 'exposure'"):
        model.transform(count_rows.drop("exposure"))


@pytest.mark.slow
def test_searches_in_a_pipeline_are_saved_with_their_outputs(multiclass_rows, count_rows, tmp_path):
    with_names = multiclass_rows.withColumn("name", F.concat(F.lit("grade "), F.col("label"))).drop("label")
    indexer = StringIndexer(inputCol="name", outputCol="label", handleInvalid="keep")
    for rows, stages in [
        (
            with_names,
            [indexer, S2NetSearch(estimator=S2NetClassifier(), numSamples=9, numFolds=2, selector="adj")],
        ),
        (
            count_rows,
            [
                S2NetSearch(
                    estimator=make_poisson_regressor(),
                    sampler="bayes",
                    numSamples=14,
                    numFolds=2,
                    selector="cv",
                )
            ],
        ),
    ]:
        model = Pipeline(stages=stages).fit(rows)
        model.save(path := str(tmp_path / str(len(stages))))
        loaded = PipelineModel.load(path)
        assert_allclose(
            collect_outputs(loaded, rows, "prediction"), collect_outputs(model, rows, "prediction")
        )
        hypotheses, class_count = loaded.stages[-1].hypotheses.collect(), 4 if rows is with_names else 1
        assert (
            len(hypotheses) == stages[-1].getNumSamples()
            and len(hypotheses[0].coefficients) == 5 * class_count
        )
        assert (">grade 2.0</td>" in loaded.stages[-1].toHtml()) == (rows is with_names)


def test_classes_are_counted_from_the_labeled_rows(multiclass_rows):
    metadata = {"ml_attr": {"type": "nominal", "vals": ["a", "b", "?"]}}
    binary = multiclass_rows.withColumn("label", F.col("label") % 2).withMetadata("label", metadata)
    assert S2NetClassifier().fit(binary).numClasses == 2
    with pytest.warns(S2SparkWarning, match="has class 9, but no labeled row of class 3, 4, 5"):
        assert S2NetClassifier().fit(multiclass_rows.replace(3, 9, "label")).numClasses == 10


def test_invalid_input_raises_input_error(count_rows):
    for estimator, expressions, message in [
        (make_poisson_regressor(), {"label": "-label"}, "'label' is not a count of 0 or more"),
        (make_poisson_regressor(), {"label": "0 * label"}, "no labeled row with a count above 0"),
        (
            make_poisson_regressor(),
            {"exposure": "365"},
            "'exposure' is missing, or beyond ±50, on 90 rows.*logarithm",
        ),
        (S2NetRegressor(offsetCol="exposure"), {}, 'offsetCol is for family="poisson"'),
        (S2NetClassifier(), {"label": "label + 1000"}, "not a class number from 0 to 999"),
        (S2NetSearch(estimator=make_poisson_regressor(), sampler="bayes"), {}, "draws numSamples candidates"),
    ]:
        with pytest.raises(InputError, match=message):
            estimator.fit(
                count_rows.withColumns({name: F.expr(value) for name, value in expressions.items()})
                if expressions
                else count_rows
            )
