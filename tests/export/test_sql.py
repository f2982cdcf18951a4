"""The exported SQL equals `predict`, in DuckDB and in Spark."""

from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from export_cases import (
    CASES,
    assert_same_outputs,
    build_model_step,
    build_table_model,
    make_binary_case,
    make_poisson_case,
    make_spectrum_case,
)
from pyspark.sql.pandas.types import from_arrow_schema

from s2spark import InputError
from s2spark.export.dialects import DIALECTS
from s2spark.inference import AssemblerStep, InferenceModel
from s2spark.table.encoder import EncoderStep

duckdb = pytest.importorskip("duckdb")

SPARK = pytest.param("spark", marks=[pytest.mark.spark, pytest.mark.portability])
# A Spark Connect server runs the same SQL text as classic Spark, so these cases can differ only by version.
SLOW_SPARK = pytest.param("spark", marks=[pytest.mark.spark, pytest.mark.spark3, pytest.mark.slow])


@pytest.fixture
def run_query(request, dialect):
    """A function that runs a model's SQL on a table, and returns the added columns in the order of its rows."""

    def run_in_engine(model, rows):
        table = rows if isinstance(rows, pa.Table) else pa.Table.from_pandas(rows, preserve_index=False)
        table = table.append_column("row_index", pa.array(range(len(table))))
        query = model.to_sql(table="`the rows`" if dialect == "duckdb" else "the_rows", dialect=dialect)
        if dialect == "duckdb":
            with duckdb.connect(config={"threads": 1}) as connection:
                connection.register("the rows", table)
                result = connection.sql(query).to_arrow_table()
                names, records = result.column_names, [list(row.values()) for row in result.to_pylist()]
        else:
            spark = request.getfixturevalue("spark")
            # Enable code generation, which handles some nulls differently from interpreted evaluation.
            request.getfixturevalue("default_sql_settings")
            values = [tuple(row.values()) for row in table.to_pylist()]
            spark.createDataFrame(values, from_arrow_schema(table.schema)).createOrReplaceTempView("the_rows")
            if spark.version.startswith("3."):  # the setting that docs/exports.md recommends for Spark 3
                spark.conf.set("spark.sql.analyzer.maxIterations", 1000)
                request.addfinalizer(lambda: spark.conf.unset("spark.sql.analyzer.maxIterations"))
            frame = spark.sql(query)
            names, records = frame.columns, list(map(tuple, frame.collect()))
        assert names[: table.num_columns] == table.column_names
        result = pd.DataFrame(records, columns=names).sort_values("row_index", ignore_index=True)
        return result.iloc[:, table.num_columns :]

    return run_in_engine


@pytest.mark.parametrize(
    ("dialect", "case"),
    [
        *(("duckdb", case) for case in CASES),
        *(
            pytest.param(
                "spark", case, marks=(SPARK if case in ("special-text", "snv-savgol") else SLOW_SPARK).marks
            )
            for case in CASES
            if case not in ("savgol", "smoothing-snv")
        ),
    ],
)
def test_query_equals_predict(run_query, case):
    model, rows = CASES[case]()
    actual, expected = run_query(model, rows), model.predict(rows)
    assert set(actual) == {name for name in expected if "prediction" in name or "probability" in name}
    assert_same_outputs(actual, expected)


@pytest.mark.parametrize("dialect", ["duckdb", SLOW_SPARK])
def test_700_columns_and_many_domains_stay_within_the_engine_limits(run_query):
    model, rows = make_spectrum_case(("savgol", "snv"), channel_count=700, domain_count=100)
    assert_same_outputs(run_query(model, rows), model.predict(rows))


@pytest.mark.parametrize("dialect", ["duckdb", SLOW_SPARK])
def test_many_categorical_columns_stay_within_the_engine_limits(run_query):
    frequencies = {f"c{index}": {"a": 0.25, "b": 0.75} for index in range(60)}
    model = build_table_model(EncoderStep(shares=frequencies))
    rows = pd.DataFrame(
        np.random.default_rng(0).choice(["a", "b", "new"], (5, 60)), columns=list(frequencies)
    )
    assert_same_outputs(run_query(model, rows), model.predict(rows))


@pytest.mark.parametrize("dialect", ["duckdb", SLOW_SPARK])
def test_rows_that_predict_rejects_get_null(run_query):
    model = build_table_model(EncoderStep(means={"a": 1.0}), keys=["north"])
    rows = pd.DataFrame(
        {"a": ["2", "12 mg", "1,234.5", "inf", "2", "2"], "instrument": [*["north"] * 4, "south", None]}
    )
    assert run_query(model, rows)["prediction"].isna().tolist() == [False, *[True] * 5]
    assert "a domain that the model has not seen" in model.to_sql(table="t").replace("\n--", "")

    model, _ = make_poisson_case()
    rows = pd.DataFrame({"a": 1.5, "b": ["1,5", "1.234", "1", "1"], "years": [1.0, 1.0, 0.0, -2.0]})
    assert run_query(model, rows)["prediction"].isna().tolist() == [False, True, True, True]


@pytest.mark.parametrize("dialect", ["duckdb", SLOW_SPARK])
@pytest.mark.parametrize(
    ("keys", "values"),
    [
        (
            ["7.5", "0.0005", "007"],
            [Decimal("7.5000"), Decimal("0.0005"), Decimal("7.0000"), Decimal("8.0000")],
        ),
        (["7", " 7", "007", "1.0E7"], ["7", " 7", "7.0", "007", "07", "10000000"]),
        ([str(2**53), str(2**53 + 2)], [2**53, 2**53 + 1, 2**53 + 2]),
        (["2026-01-05", '["2026-01-06T00:00:00.000000"]'], [date(2026, 1, day) for day in (5, 6, 7)]),
        (
            ['["2026-01-05T08:30:00.000000Z"]'],
            [datetime(2026, 1, 5, hour, 30, tzinfo=UTC) for hour in (8, 9)],
        ),
    ],
    ids=["decimal", "text", "long", "date", "timestamp"],
)
def test_domain_values_match_their_keys_as_in_predict(run_query, keys, values):
    model = build_table_model(EncoderStep(means={"a": 1.0}), keys=keys, keeps_unknown_domains=True)
    rows = pa.table({"a": [1.0] * len(values), "instrument": values})
    assert_same_outputs(run_query(model, rows), model.predict(rows))


@pytest.mark.parametrize("dialect", ["duckdb"])
def test_train_pipeline_gets_a_probability_column_by_default(run_query):
    model, rows = make_binary_case(classes=(-1, 1))
    without_probability = InferenceModel((*model.steps[:-1], replace(model.steps[-1], probability_col=None)))
    actual = run_query(without_probability, rows)
    assert list(actual) == ["prediction", "probability"]
    assert_same_outputs(actual, model.predict(rows))


@pytest.mark.parametrize("dialect", ["duckdb", SLOW_SPARK])
def test_double_literals_round_trip_exactly(request, dialect):
    values = [0.1, -1 / 3, 1e22, 123456789.12345679, 5e-324, np.finfo(float).max]
    values += np.exp(np.random.default_rng(0).uniform(-300, 300, 50)).tolist()
    builder = DIALECTS[dialect]
    query = f"SELECT {builder.build_array(map(builder.build_double, values))}, {builder.build_double_array(values)}"
    row = (
        duckdb.sql(query).fetchall()[0]
        if dialect == "duckdb"
        else request.getfixturevalue("spark").sql(query).first()
    )
    assert list(row) == [values, values]


@pytest.mark.slow
@pytest.mark.spark3
def test_spark_query_is_independent_of_the_parser_settings(spark):
    model, rows = CASES["special-text"]()
    table = pa.Table.from_pandas(rows)
    values = [tuple(row.values()) for row in table.to_pylist()]
    spark.createDataFrame(values, from_arrow_schema(table.schema)).createOrReplaceTempView("the_rows")
    names = ["spark.sql.ansi.enabled", "spark.sql.parser.escapedStringLiterals"]
    original_settings = {name: spark.conf.get(name) for name in names}
    try:
        for name, value in original_settings.items():
            spark.conf.set(name, value != "true")
        records = spark.sql(model.to_sql(table="the_rows")).collect()
    finally:
        for name, value in original_settings.items():
            spark.conf.set(name, value)
    expected = model.predict(rows)
    assert_same_outputs(pd.DataFrame([row.asDict() for row in records])[list(expected)], expected)


@pytest.mark.parametrize(
    ("name", "spark_reference", "duckdb_reference"),
    [
        ("main.plant.readings", "`main`.`plant`.`readings`", '"main"."plant"."readings"'),
        ('`a.b``c`."d""e"', "IDENTIFIER('`a.b``c`.`d\"e`')", '"a.b`c"."d""e"'),
        ("t where 1 = 1 --", "`t where 1 = 1 --`", '"t where 1 = 1 --"'),
    ],
)
def test_table_name_is_quoted_as_an_identifier(name, spark_reference, duckdb_reference):
    assert DIALECTS["spark"].quote_table(name) == spark_reference
    assert DIALECTS["duckdb"].quote_table(name) == duckdb_reference


def test_unsupported_requests_raise_clear_errors():
    model, _ = make_binary_case()
    with pytest.raises(InputError, match="dialect must be one of 'spark', 'duckdb'"):
        model.to_sql(table="t", dialect="oracle")
    for name in ("", "a..b", "`a"):
        with pytest.raises(InputError, match="table must be a name"):
            model.to_sql(table=name)
    with pytest.raises(InputError, match=r"'probability_a', 'probability_A' collide"):
        build_table_model(EncoderStep(means={"x": 0.0}), classes=["a", "A", "b"]).to_sql(table="t")
    assembler, step = AssemblerStep(["vector", "x"], "features"), build_model_step(5, features_col="features")
    with pytest.raises(InputError, match="vectors of unknown size"):
        InferenceModel((assembler, step)).to_sql(table="t")
    with pytest.raises(InputError, match="exactly one s2net or search model among the stages; got 0"):
        InferenceModel((assembler,)).to_sql(table="t")
