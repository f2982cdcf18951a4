"""Spark's tasks give the same rows and profiles as the local reader, wherever a file is split."""

import datetime
import gzip
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_helpers import FIXED_PARAMS, expect_error, expect_success, make_table, write_csv
from pyspark.ml import PipelineModel
from pyspark.sql import functions as F

from s2spark.cli import inputs
from s2spark.cli.arguments import parse_arguments
from s2spark.cli.spark_csv import SparkTextFiles
from s2spark.cli.spark_sources import DecodedSource
from s2spark.report.row_numbers import ROW_NUMBER
from s2spark.table.csv_reader import read_head_lines
from s2spark.table.files import open_local_table
from s2spark.table.profiling import profile_table
from s2spark.table.source import ReadOptions

pytestmark = pytest.mark.portability

ROWS = "".join(f'{index:03d},"São {index}, upper",{index / 4}\r\n' for index in range(60))
CLEAN_CSV = f"id,site,mass\r\n{ROWS}"
CSV_WITH_LINE_BREAKS = CLEAN_CSV.replace(", upper", '\n\n""upper""') + "060,\u0a0d\u4e0a,1\r\n"


@pytest.fixture(autouse=True)
def split_files(spark, monkeypatch):
    """Make Spark's tasks read even the smallest file, in splits of 1,000 bytes."""
    monkeypatch.setattr(inputs, "MAX_DRIVER_BYTES", -1)
    spark.conf.set("spark.sql.files.maxPartitionBytes", 1000)
    yield
    spark.conf.unset("spark.sql.files.maxPartitionBytes")


def open_tables(spark, path, *options):
    args = parse_arguments(["score", "--model", "m", "--input", str(path), "--output", "o", *options])
    local_table = open_local_table(str(path), ["mass"], ReadOptions.from_arguments(args))
    return inputs.read_table(spark, str(path), ["mass"], args), local_table


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"\ufeffTitle,,\n,,\n{CLEAN_CSV},,\n", "utf-8"),
        (CLEAN_CSV, "windows-1252"),
        (CSV_WITH_LINE_BREAKS, "utf-8"),
        pytest.param(CSV_WITH_LINE_BREAKS, "utf-16", marks=pytest.mark.slow),
        pytest.param(CSV_WITH_LINE_BREAKS, "utf-16-be", marks=pytest.mark.slow),
    ],
    ids=["preamble", "windows-1252", "line breaks", "UTF-16", "UTF-16BE"],
)
def test_split_csv_files_give_the_local_rows(spark, tmp_path, text, encoding):
    for name in "a.csv", "b.csv":
        (tmp_path / name).write_bytes(text.encode(encoding))
    table, local_table = open_tables(spark, tmp_path, "--encoding", encoding)
    assert type(table.source) is DecodedSource
    actual, expected = table.frame.collect(), local_table.source.read_head(999, table.columns).to_pylist()
    assert sorted(str(row.asDict()) for row in actual) == sorted(map(str, expected))
    assert len(actual) == 2 * (60 + (text != CLEAN_CSV))
    assert spark.conf.get("spark.sql.legacy.javaCharsets", "false") == "false"


def test_head_is_read_from_the_file_start_for_any_split_order(spark, tmp_path):
    (path := tmp_path / "rows.csv").write_text(CLEAN_CSV + ROWS * 3)
    files = SparkTextFiles(spark, str(path), {})
    read_lines = files._read_lines
    # A cluster delivers the splits in any order. Here the last split comes first.
    files._read_lines = lambda *args, **kwargs: read_lines(*args, **kwargs).orderBy(F.desc("split_start"))
    assert "id,site,mass" in read_head_lines(files, "utf-8", "rows.csv")


def test_row_numbers_span_splits_and_a_numeric_header_is_skipped_once(spark, tmp_path):
    (path := tmp_path / "rows.csv").write_text("0,1\n" * 601)
    args = parse_arguments(["score", "--model", "m", "--input", str(path), "--output", "o"])
    source = inputs.read_table(spark, str(path), ["0", "1"], args).source.add_row_numbers()
    assert [row_number for (row_number,) in source.select([ROW_NUMBER]).collect()] == list(range(1, 601))


def test_read_options_are_passed_to_the_spark_csv_reader(spark, tmp_path):
    (path := tmp_path / "rows.csv.gz").write_bytes(gzip.compress("id,mass\n#note\n' é,a',1\n-,2\n".encode()))
    options = ["--read-option=quote='", "--read-option=comment=#", "--read-option=nullValue=-"]
    args = parse_arguments(["score", "--model", "m", "--input", str(path), "--output", "o", *options])
    rows = inputs.read_table(spark, str(path), ["mass"], args).frame.collect()
    assert list(map(tuple, rows)) == [(" é,a", "1"), (None, "2")]


def test_typed_columns_have_the_local_profile(spark, tmp_path):
    rng = random.Random(0)
    choices = {
        "mass": [1.5, 1e-4, 3e7, float("nan"), -999.0],
        "count": [1, 20],
        "price": [Decimal("0.30"), Decimal("12.00")],
        "valid": [True, False],
        "day": [datetime.date(2024, 1, 31)],
        "time": [datetime.datetime(2024, 1, 31, 1, 2, 3, 400_000)],
        "${text}": ["007", " 2.0", "NA", "1,291.5"],
    }
    columns = {name: rng.choices([*values, None], k=40) for name, values in choices.items()}
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    tables = open_tables(spark, tmp_path / "rows.parquet")
    actual, expected = (profile_table(table, list(columns), ["day", "time"], ["mass"]) for table in tables)
    assert (actual.labeled, actual.unlabeled) == (expected.labeled, expected.unlabeled)
    assert actual.label_counts == expected.label_counts
    assert tables[0].types | {"time": "timestamp"} == tables[1].types


def test_an_error_in_a_task_is_one_line(tmp_path):
    (path := tmp_path / "rows.csv").write_text(f"{CLEAN_CSV * 2}060,north\n", encoding="utf-8")
    message = expect_error("train", "--input", path, "--label", "mass", "--model", tmp_path / "model")
    assert message.startswith("s2spark: The row '060,north' of")


@pytest.mark.slow
def test_split_csv_parquet_and_workbook_train_the_same_model(tmp_path):
    table = make_table(60).assign(id=lambda table: table.index).reindex(range(61))
    table.loc[3, "width"] = None
    write_csv(table, tmp_path / "rows.csv")
    table.to_parquet(tmp_path / "rows.parquet")
    table.to_excel(tmp_path / "rows.xlsx", index=False)
    coefficients = []
    for suffix in "xlsx", "parquet", "csv":
        arguments = ["--input", tmp_path / f"rows.{suffix}", "--label", "cost", "--model", tmp_path / suffix]
        assert "Left out 'id'" in expect_success("train", *arguments, *FIXED_PARAMS)
        coefficients.append(
            PipelineModel.load(str(tmp_path / suffix)).stages[1].bestModel.coefficients.toArray()
        )
    assert coefficients[1] == pytest.approx(coefficients[0]) and coefficients[2] == pytest.approx(
        coefficients[0]
    )
