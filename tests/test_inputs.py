"""Column types, column names and invalid rows. The cases that need no Spark are in core/test_fits.py."""

import numpy as np
import pytest
from frames import get_parameters, to_frame, to_sparse
from numpy.testing import assert_allclose
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F
from reference import Definition, simulate_data

from s2spark import InputError, S2NetClassifier, S2NetRegressor, S2NetSearch, S2SparkWarning

X, Y, U = simulate_data(0, classes=True)
X, U = (np.where(rows > 0, rows, 0).astype(np.float32).astype(float) for rows in (X + 1, U + 1))
ESTIMATOR = S2NetRegressor(gamma3=0.5)


@pytest.fixture(scope="module")
def rows(spark):
    return to_frame(spark, X, Y, U, id=range(140))


def assert_is_optimal(model, unlabeled=U):
    definition = Definition(X, Y, unlabeled, gamma3=0.5)
    assert definition.compute_violation(model.coefficients.toArray(), model.intercept) < 1e-8
    assert (model.summary.numLabeled, model.summary.numUnlabeled) == (60, len(unlabeled))


@pytest.mark.parametrize(
    ("features", "label"),
    [
        (lambda: vector_to_array("features", "float32"), "int(label)"),
        (lambda: vector_to_array("features").cast("array<decimal(38, 25)>"), "cast(label as decimal(5, 2))"),
        (lambda: F.col("features"), "boolean(label)"),
        (lambda: F.col("features"), "coalesce(label, double('nan'))"),
    ],
    ids=["float and int", "decimals", "boolean", "nan"],
)
@pytest.mark.portability
def test_column_types_give_the_same_model(rows, features, label):
    assert_is_optimal(ESTIMATOR.fit(rows.select(features().alias("features"), F.expr(label).alias("label"))))


@pytest.mark.portability
def test_one_column_may_have_dense_and_sparse_vectors(spark):
    vector = lambda row: to_sparse(row) if row[0] > 1 else Vectors.dense(row)  # noqa: E731
    assert_is_optimal(ESTIMATOR.fit(to_frame(spark, X, Y, U, vector)))


def test_unlabeled_col_masks_the_label(rows):
    flagged = rows.withColumn("is_unlabeled", F.when(F.col("id") >= 60, True)).fillna(float("inf"), "label")
    assert_is_optimal(ESTIMATOR.copy().setUnlabeledCol("is_unlabeled").fit(flagged))


@pytest.mark.parametrize("name", ["a.b c", "é`x"])
@pytest.mark.portability
def test_column_names_may_contain_special_characters(rows, name):
    estimator = ESTIMATOR.copy().setParams(
        featuresCol=name.upper(), labelCol="`the.label`", predictionCol=f"{name}!"
    )
    model = estimator.fit(renamed := rows.toDF(name, "the.label", "id"))
    assert_is_optimal(model)
    assert model.transform(renamed).first()[f"{name}!"] == pytest.approx(model.predict(X[0]))


def test_fit_is_optimal_with_one_unlabeled_row(rows):
    assert_is_optimal(ESTIMATOR.fit(rows.where("id <= 60")), U[:1])


def test_no_unlabeled_rows_warns_and_gives_the_elastic_net(rows):
    with pytest.warns(S2SparkWarning, match='handleInvalid="skip"'):
        model = ESTIMATOR.fit(rows.where("id < 60"))
    assert (
        Definition(X, Y, U, gamma1=0).compute_violation(model.coefficients.toArray(), model.intercept) < 1e-8
    )


def test_the_default_fit_and_search_scale_with_the_label(rows):
    small, large = (rows.withColumn("label", F.col("label") * scale) for scale in (1e-3, 1e9))
    assert_allclose(
        get_parameters(ESTIMATOR.fit(large)), 1e12 * get_parameters(ESTIMATOR.fit(small)), rtol=1e-6
    )
    search = S2NetSearch(estimator=S2NetRegressor())
    assert_allclose(
        get_parameters(search.fit(large).bestModel),
        1e12 * get_parameters(search.fit(small).bestModel),
        rtol=1e-5,
    )


def replace_features(features):
    """Return a function that replaces the features of two labeled rows and one unlabeled row."""
    condition = "id in (5, 6, 100)"
    return lambda rows: rows.withColumn(
        "features", F.when(F.expr(condition), features()).otherwise(F.col("features"))
    )


def replace_label(expression):
    return lambda rows: rows.withColumn("label", F.expr(expression))


@pytest.mark.parametrize(
    ("modify_frame", "params", "message"),
    [
        (replace_features(lambda: F.lit(None)), {}, "'features' is null on 3 rows"),
        (
            replace_features(lambda: array_to_vector(F.expr("array_repeat(double('nan'), 8)"))),
            {},
            "'features' has NaN.* on 3 rows",
        ),
        (
            replace_features(lambda: array_to_vector(F.expr("array(1.0)"))),
            {},
            "'features' does not have 8 values on 3 rows",
        ),
        (
            lambda rows: rows.withColumn("features", F.expr("array(id, label)")),
            {},
            "'features' has NaN, null.* on 80 rows",
        ),
        (lambda rows: rows.withColumn("features", F.col("id")), {}, "'features'.*VectorAssembler"),
        (lambda rows: rows.drop("features"), {}, "no column 'features'"),
        (replace_label("if(id = 3, double('inf'), label)"), {}, "'label' is infinite on 1 row\\."),
        (replace_label("string(label)"), {}, "'label'.*StringIndexer"),
        (replace_label("if(id < 4, 2.5, label)"), {}, "not a class number.*\\(such as 2.5\\) on 4 rows"),
        (replace_label("2 * label - 1"), {}, "such as -1"),
        (replace_label("0 * label"), {}, "All 60 labeled rows have class 0"),
        (replace_label("double(null)"), {}, "no labeled rows"),
        (lambda rows: rows.where("id < 0"), {}, "no rows"),
        (
            lambda rows: rows.withColumn("w", F.expr("id - 2")),
            {"weightCol": "w"},
            "'w' is negative.* on 2 rows",
        ),
        (lambda rows: rows, {"unlabeledCol": "id"}, "'id'.*boolean"),
    ],
)
def test_invalid_input_raises_a_one_line_error(rows, modify_frame, params, message):
    with pytest.raises(InputError, match=message) as error:
        S2NetClassifier(**params).fit(modify_frame(rows))
    assert "\n" not in str(error.value)
