"""Workbooks, JSON lines, Parquet and ORC, read without Spark."""

import datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from s2spark import InputError
from s2spark.table.files import find_local_format, open_local_table
from s2spark.table.source import ReadOptions


def read_columns(path, **options):
    table = open_local_table(str(path), ["mass"], ReadOptions(**options))
    return table.source.read_head(99, table.columns).to_pydict()


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_workbook_uses_csv_layout_inference_and_preserves_text(tmp_path):
    rows = [
        ["Lab results"],
        [],
        ["id", "mass", 1100, "day", "valid"],
        [None, "g", "AU"],
        ["007", 1.25, 1 / 3, datetime.date(2024, 1, 31), True],
        ['a, "b"\nc', 1250, None, None, False],
    ]
    path = write_workbook(tmp_path / "lab.xlsx", notes=[["Read me"]], results=rows)
    assert read_columns(path) == {
        "id": ["007", 'a, "b"\nc'],
        "mass": ["1.25", "1250"],
        "1100": [repr(1 / 3), None],
        "day": ["2024-01-31", None],
        "valid": ["TRUE", "FALSE"],
    }


def test_decimal_commas_in_text_cells_leave_numeric_cells_intact(tmp_path):
    rows = [["mass"], [1.251], *([f"{index},5"] for index in range(20))]
    table = open_local_table(
        str(write_workbook(tmp_path / "lab.xlsx", results=rows)), ["mass"], ReadOptions()
    )
    masses = table.notation.parse_numbers(table.source.read_head(3, ["mass"])["mass"], "mass")
    assert masses.tolist() == [1.251, 0.5, 1.5]


def test_several_matching_sheets_need_an_option(tmp_path):
    path = write_workbook(tmp_path / "lab.xlsx", May=[["mass"], [1]], June=[["mass"], [2]])
    with pytest.raises(InputError, match=r"'May', 'June'.*--read-option 'sheet=May'"):
        read_columns(path)
    assert read_columns(path, reader_options={"sheet": "June"}) == {"mass": ["2"]}
    with pytest.raises(InputError, match="no sheet 'July'"):
        read_columns(path, reader_options={"sheet": "July"})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.xlsx", "cannot be read as an .xlsx workbook"),
        ("a.parquet", "cannot be read as parquet"),
        ("a.jsonl", "is not a JSON object"),
        ("a.csv.gz", "cannot be read"),
        ("a.xls", "CSV, .xlsx or Parquet"),
        ("_a.csv", "Rename"),
    ],
)
def test_unreadable_file_error_names_the_cause(tmp_path, name, message):
    (tmp_path / name).write_text("mass\n1\n")
    with pytest.raises(InputError, match=message):
        read_columns(tmp_path / name)


def test_json_keys_are_sorted_and_mixed_types_are_strings(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(
        '{"mass": 1, "day": "2024-01-31", "x": 2}\n\n{"mass": 2.5, "x": "NA", "v": [1, 2.5], "n": null}'
    )
    assert list(read_columns(path).items()) == [
        ("day", ["2024-01-31", None]),
        ("mass", [1.0, 2.5]),
        ("n", [None, None]),
        ("v", [None, [1.0, 2.5]]),
        ("x", ["2", "NA"]),
    ]


@pytest.mark.parametrize(("suffix", "write_table"), [("parquet", pq.write_table), ("orc", orc.write_table)])
def test_partitioned_directory_has_its_partition_column(tmp_path, suffix, write_table):
    for day in 1, 2:
        (tmp_path / f"day={day}").mkdir()
        write_table(pa.table({"mass": [day / 2], "v": [[1.0]]}), tmp_path / f"day={day}" / f"part-0.{suffix}")
    (tmp_path / "_SUCCESS").touch()
    assert read_columns(tmp_path) == {"mass": [0.5, 1.0], "v": [[1.0], [1.0]], "day": [1, 2]}
    types = open_local_table(str(tmp_path), [], ReadOptions()).types
    assert types == {"mass": "number", "v": "vector", "day": "number"}


def test_local_format_is_none_for_inputs_that_require_spark(tmp_path):
    for name in "a.csv", "a.avro", "a.csv.snappy":
        (tmp_path / name).touch()
    assert find_local_format(str(tmp_path / "a.csv"), ReadOptions())
    assert not find_local_format(str(tmp_path / "a.csv"), ReadOptions(reader_options={"quote": "'"}))
    for location in "table:a", "s3a://bucket/a.csv", tmp_path / "a.avro", tmp_path / "a.csv.snappy":
        assert not find_local_format(str(location), ReadOptions())
