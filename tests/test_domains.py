"""A model for each domain, on Spark. The adaptation method is tested in core/."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from frames import get_parameters, to_sparse
from numpy.testing import assert_allclose
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from s2spark import InputError, S2NetClassifier, S2NetRegressor, S2NetSearch, S2NetSearchModel
from s2spark.core.limits import MAX_DOMAINS, Limits
from s2spark.datasets import simulate_fleet
from s2spark.spark.domain_keys import decode_domain_key, get_domain_type, select_domain_key

SPECTRA = simulate_fleet(instruments=5, labeled=60, unlabeled=60, wavelengths=20, seed=1)
X, TRUTH = SPECTRA.filter(like="nm").to_numpy(copy=True), SPECTRA["truth"].to_numpy()
SITES = np.array(SPECTRA["instrument"].map({"A": "A", "B": "B", "C": None, "D": "<i>D", "E": "E"}), object)
SITES[pd.isna(SITES)] = None
SITES[-1], SITES[-6:-1], SITES[-12:-6] = "one row", "labels only", "outlying"
X[-12:-6] += 50
ROW_INDICES = np.arange(len(X))
IS_VALIDATION = (SITES == "labels only") | ((SITES == "E") & (ROW_INDICES % 5 == 0))
HAS_LABEL = (ROW_INDICES < 60) | IS_VALIDATION
CORRUPT_INDEX = np.flatnonzero(SITES == "<i>D")[3]


def make_frame(spark, row_mask=ROW_INDICES, x=X, y=TRUTH, vector=Vectors.dense):
    schema = StructType().add("features", VectorUDT()).add("label", "double").add("site", "string")
    rows = [
        (vector(x[i]), float(y[i]) if HAS_LABEL[i] else None, SITES[i], bool(IS_VALIDATION[i]), int(i))
        for i in ROW_INDICES[row_mask]
    ]
    return spark.createDataFrame(rows, schema.add("is_validation", "boolean").add("id", "long"))


def make_search(estimator=None, **params):
    estimator = estimator or S2NetRegressor()
    return S2NetSearch(
        estimator=estimator, validationIndicatorCol="is_validation", shift="measurement", **params
    )


def get_domain_rows(model):
    return {row.domain: row for row in model.domains.collect()}


def collect_predictions(model, rows, column="prediction"):
    return np.array([row[column] for row in sorted(model.transform(rows).collect(), key=lambda row: row.id)])


@pytest.fixture(scope="module")
def rows(spark):
    return make_frame(spark)


@pytest.fixture(scope="module")
def domain_model(spark):
    corrupt = X.copy()
    corrupt[CORRUPT_INDEX, 7] = -999
    return make_search(domainCol="site").fit(make_frame(spark, x=corrupt))


@pytest.mark.portability
def test_each_domain_has_a_model_and_a_summary_row(domain_model, rows):
    domains = get_domain_rows(domain_model)
    assert {name: (row.numLabeled, row.numUnlabeled, row.numSetAside) for name, row in domains.items()} == {
        "A": (60, 60, 0),
        "B": (0, 60, 0),
        None: (0, 60, 0),
        "<i>D": (0, 59, 1),
        "E": (10, 38, 0),
        "outlying": (0, 6, 0),
        "labels only": (5, 0, 0),
        "one row": (0, 1, 0),
    }
    assert (domains["A"].corrections, domains["labels only"].corrections) == ("", "labels")
    assert max(domains.values(), key=lambda row: row.distance).domain == "outlying"
    summary = domain_model.summary
    assert (summary.numDomains, summary.numValidation, summary.corruptFeatures) == (8, 15, ("feature 7",))
    assert "&lt;i&gt;D" in (page := domain_model.toHtml()) and "<i>" not in page and "8 domains" in page

    predicted = collect_predictions(domain_model, rows)
    unadapted = collect_predictions(domain_model.bestModel, rows)
    assert_allclose(
        predicted, [domain_model.modelFor(site).predict(row) for site, row in zip(SITES, X, strict=True)]
    )
    assert_allclose(predicted[SITES == "A"], unadapted[SITES == "A"])
    is_shifted = (SITES != "A") & (SITES != "outlying")
    assert np.mean((predicted - TRUTH)[is_shifted] ** 2) < np.mean((unadapted - TRUTH)[is_shifted] ** 2) / 2


def test_domain_model_equals_a_single_target_search_without_the_corrupt_row(spark, domain_model):
    single_target = make_search().fit(make_frame(spark, (ROW_INDICES < 60) | (SITES == "E")))
    assert_allclose(
        get_parameters(domain_model.modelFor("E")),
        get_parameters(single_target.bestModel),
        rtol=1e-5,
        atol=1e-6,
    )
    assert (single_target.summary.selector, list(get_domain_rows(single_target))) == ("auto", [None])
    adapted = single_target.adapt(
        make_frame(spark, (SITES == "<i>D") & (ROW_INDICES != CORRUPT_INDEX)).select("features")
    )
    assert_allclose(
        get_parameters(domain_model.modelFor("<i>D")),
        get_parameters(adapted.modelFor(None)),
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.filterwarnings("ignore:Corrupt values")
def test_adapt_recognizes_source_rows_after_a_corrupt_label_was_excluded(spark):
    rows = make_frame(spark, (ROW_INDICES < 60) | (SITES == "B"), y=np.where(ROW_INDICES == 3, -999, TRUTH))
    model = S2NetSearch(estimator=S2NetRegressor(), shift="measurement").fit(rows)
    assert_allclose(
        get_parameters(model.adapt(rows).bestModel), get_parameters(model.bestModel), rtol=1e-5, atol=1e-6
    )


def test_a_saved_model_adapts_as_if_the_rows_had_been_in_the_fit(spark, domain_model, rows, tmp_path):
    make_search(domainCol="site").fit(rows.where("site in ('A', 'labels only')")).save(tmp_path / "model")
    assert not any(
        repr(float(X[0, 3]))[:12] in file.read_text() for file in tmp_path.glob("model/metadata/part*")
    )
    partial_model, new_rows = S2NetSearchModel.load(tmp_path / "model"), rows.where("site is null")
    with pytest.raises(Exception, match=r"the domain null, which the model has not seen. Call model.adapt"):
        partial_model.transform(new_rows).collect()
    with pytest.raises(InputError, match=r"no domain 'B'.*adapt"):
        partial_model.modelFor("B")
    assert_allclose(
        collect_predictions(partial_model.copy().setHandleInvalid("keep"), new_rows),
        collect_predictions(domain_model.bestModel, new_rows),
    )

    # The input includes the source rows, whose labels must not be counted twice.
    extended_model = partial_model.adapt(
        rows.where("site is null or site in ('A', 'E')").drop("is_validation").repartition(3)
    )
    for site in ("A", "E", None, "labels only"):
        assert_allclose(
            get_parameters(extended_model.modelFor(site)),
            get_parameters(domain_model.modelFor(site)),
            rtol=1e-5,
            atol=1e-6,
        )
    assert (partial_model.summary.numDomains, extended_model.summary.numDomains) == (2, 4)


@pytest.mark.portability
def test_stream_is_scored_and_invalid_rows_get_nulls(spark, domain_model, tmp_path):
    cases = [
        (0, X[130].tolist(), "B"),
        (1, None, "B"),
        (2, [float("nan")] * 20, "A"),
        (3, X[190].tolist(), None),
    ]
    schema, directory = "id long, features array<double>, site string", str(tmp_path / "in")
    spark.createDataFrame(cases, schema).write.parquet(directory)
    writer = domain_model.transform(spark.readStream.schema(schema).parquet(directory)).writeStream.format(
        "memory"
    )
    writer.option("checkpointLocation", str(tmp_path / "log")).queryName("by_domain").trigger(
        availableNow=True
    ).start().awaitTermination()
    assert [row.prediction for row in spark.table("by_domain").orderBy("id").collect()] == pytest.approx(
        [domain_model.modelFor("B").predict(X[130]), None, None, domain_model.modelFor(None).predict(X[190])]
    )


@pytest.mark.parametrize("task", ["three classes", "counts"])
@pytest.mark.slow
def test_multinomial_and_poisson_adapt_by_domain_and_to_one_distributed_target(spark, task):
    x, limits = X * (np.quantile(X, 0.2) < X), Limits(task_elements=1300, collected_values=0)
    y = np.digitize(TRUTH, [28.5, 31.5])
    estimator, column = S2NetClassifier(lambda1=0), "probability"
    rows = make_frame(spark, (ROW_INDICES < 60) | (SITES == "B") | (SITES == "E"), x, y, to_sparse)
    if task == "counts":
        estimator, column = S2NetRegressor(lambda1=0, family="poisson", offsetCol="exposure"), "prediction"
        rows = rows.withColumns({"label": F.expr("label * 9 + id % 3"), "exposure": F.expr("id % 2 / 10")})
    domain_model = make_search(estimator, domainCol="site", numFolds=2).fit(rows)
    target = rows.where("site = 'E'")
    assert_allclose(
        collect_predictions(domain_model, target, column),
        collect_predictions(domain_model.modelFor("E"), target, column),
    )
    assert (
        get_domain_rows(domain_model)["B"].corrections
        and get_domain_rows(domain_model)["E"].corrections == "labels"
    )

    estimator._limits = limits
    pooled_model = make_search(estimator, numFolds=2).fit(rows)
    assert "holds the labeled and validation rows" in pooled_model.summary.plan
    readapted_model = pooled_model.adapt(rows)  # `adapt` must detect the source rows by fingerprint
    assert_allclose(
        collect_predictions(pooled_model, target, column),
        collect_predictions(readapted_model, target, column),
        atol=1e-4,
    )


def test_binary_domain_model_matches_model_for_on_wide_rows(spark):
    feature_indices, row_mask = 997 * np.arange(20), (ROW_INDICES < 60) | (SITES == "B")
    rows = make_frame(
        spark, row_mask, y=TRUTH > 30, vector=lambda row: Vectors.sparse(2**15, feature_indices, row)
    )
    model = (
        make_search(S2NetClassifier(lambda1=0), domainCol="site", numFolds=2)
        .setValidationIndicatorCol(None)
        .fit(rows)
    )
    target_model, target = model.modelFor("B"), rows.where("site = 'B'")
    assert (
        np.flatnonzero(target_model.coefficients).tolist() == feature_indices.tolist()
        and get_domain_rows(model)["B"].corrections
    )
    assert_allclose(
        collect_predictions(model, target, "probability"),
        collect_predictions(target_model, target, "probability"),
    )


def test_sentinel_label_in_a_small_domain_is_excluded(spark, domain_model):
    with_sentinel = make_frame(
        spark, SITES == "labels only", y=np.where(ROW_INDICES[-2] == ROW_INDICES, -999, TRUTH)
    )
    assert abs(domain_model.adapt(with_sentinel).modelFor("labels only").predict(X[-2]) - TRUTH[-2]) < 3


@pytest.mark.portability
def test_domain_keys_round_trip_for_every_type(spark):
    values = {
        "long": 2**60 + 1,
        "double": 0.1,
        "float": 1e10,
        "decimal(9,3)": Decimal("70.500"),
        "boolean": True,
        "date": datetime.date(2026, 1, 2),
        "timestamp": datetime.datetime(2026, 1, 2, 3, 4, 5, 678901),
        "binary": bytearray(b"\xff\0"),
        "array<string>": ["a, b", None],
        "struct<line:int,site:string>": (3, "x"),
    }
    schema = ", ".join(f"c{index} {data_type}" for index, data_type in enumerate(values))
    table = spark.createDataFrame([tuple(values.values()), (None,) * len(values)], schema)
    decoded = [
        decode_domain_key(select_domain_key(table, name), get_domain_type(table, name))
        for name in table.columns
    ]
    assert table.select(decoded).collect() == table.collect()
    equal_values = spark.sql("select 7, 7D, 7.00, '7', double('nan'), -0D, map(1, 2)").toDF(*"abcdefg")
    keys = equal_values.select(
        [select_domain_key(equal_values, name) for name in equal_values.columns]
    ).first()
    assert keys == ("7", "7", "7", "7", None, "0", "{1 -> 2}")


def test_a_domain_is_found_by_its_python_value(domain_model, rows):
    date_rows = rows.where("site = 'B'").selectExpr(
        "features", "named_struct('day', date'2026-01-02') as site"
    )
    assert (
        "B" in get_domain_rows(mixed_model := domain_model.adapt(date_rows))
        and mixed_model.summary.numDomains == 9
    )
    struct_model = make_search(domainCol="site").fit(
        rows.where("site in ('A', 'E')").withColumn("site", F.expr("struct(site = 'A' as old, 1.5D as gain)"))
    )
    assert_allclose(
        get_parameters(struct_model.modelFor((False, 1.5))),
        get_parameters(domain_model.modelFor("E")),
        rtol=1e-5,
        atol=1e-6,
    )


def test_invalid_input_raises_input_error(spark, domain_model, rows):
    too_many_domains = spark.range(MAX_DOMAINS + 1).selectExpr(
        "array(raise_error('read') + 0D) as features", "id as site", "1 as label"
    )
    for call, message in [
        (
            lambda: S2NetSearch(estimator=S2NetRegressor(), domainCol="site").fit(too_many_domains),
            "more than 10,000 domains",
        ),
        (lambda: make_search(domainCol="where").fit(rows), "no column 'where'. Set domainCol"),
        (lambda: make_search(domainCol="site", selector="cv").fit(rows), 'domainCol needs selector="auto"'),
        (lambda: make_search(selector="tri").fit(rows), "no use of shift"),
        (lambda: domain_model.transform(rows.drop("site")), "no column 'site'"),
        (lambda: domain_model.adapt(rows.where("id < 0")), "has no rows"),
        (
            lambda: domain_model.adapt(rows.selectExpr("site", "array(1D) as features")),
            "does not have 20 values on 360 rows",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            call()
