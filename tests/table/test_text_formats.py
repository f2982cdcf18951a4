"""CSV and JSON lines round-trip through a parser. tests/cli/test_score.py compares them with Spark's writers."""

import csv
import json
import random

import pyarrow as pa
import pytest

from s2spark.table.formulas import escape_text
from s2spark.table.text_formats import CsvFormat, format_json_rows


def generate_columns(seed):
    """Return columns of a few short strings. Small alphabets make some columns look like numbers."""
    generator = random.Random(seed)
    alphabets = ["12.", "12,", "1-", "1-+e", "1=@'-", 'a",;\t\r\n é']
    return [
        ["".join(generator.choices(alphabet, k=generator.randrange(4))) or None for _ in range(3)]
        for alphabet in alphabets * 20
    ]


@pytest.mark.parametrize(
    ("separator", "decimal"), [(",", "."), (",", ","), (";", ","), ("\t", "."), ("-", ".")]
)
def test_csv_fields_round_trip_with_formulas_escaped(separator, decimal):
    columns = generate_columns(separator + decimal)
    arrays = [pa.array(["skipped", *column], pa.string())[1:] for column in columns]
    lines = CsvFormat(separator, decimal).format_rows(arrays).to_pylist()
    expected = [[escape_text(cell or "") for cell in row] for row in zip(*columns, strict=True)]
    assert list(csv.reader(lines, delimiter=separator)) == expected


def test_json_objects_round_trip():
    table = pa.table(
        {
            'a "b"': generate_columns(0)[5],
            "real": [1e-7, 3.0, None],
            "lists": [[[1, None], []], None, [None]],
            "pair": [{"x": True, "y": "é\\"}, None, {"x": None, "y": None}],
            "category": pa.array(["u", None, "u"]).dictionary_encode(),
        }
    )
    (batch,) = table.to_batches()
    for rows in (batch, batch[1:]):
        assert (
            list(map(json.loads, format_json_rows(rows.schema.names, rows.columns).to_pylist()))
            == rows.to_pylist()
        )
