"""Numbers, missing values and categories on Arrow arrays."""

import datetime
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from s2spark import InputError
from s2spark.table.formulas import escape_text, escape_values, unescape_values
from s2spark.table.number_format import NumberFormat
from s2spark.table.parsing import Notation, find_category_indices
from s2spark.table.source import ReadOptions
from s2spark.table.text import to_text

NAN = np.nan


@pytest.mark.parametrize(
    ("notation", "cases"),
    [
        (Notation(), {"1.5": 1.5, " -2e3 ": -2000, "+.5": 0.5, "7.": 7, "007": 7, "-Inf": -np.inf}),
        (
            Notation(),
            dict.fromkeys([None, "", "NA", "nan", "12F", "1,5", "0x10", "1_0", "1e", "-", "."], NAN),
        ),
        (Notation(","), {"1,5": 1.5, "1.5": NAN}),
        (Notation(",", "."), {"1.234.567,5": 1234567.5, "1.25": NAN}),
        (Notation(".", " "), {"1 234\u00a0567": 1234567, "1 2345": NAN}),
        (Notation(missing=("-999",)), {"-999": NAN, "-999.0": NAN, "999": 999}),
        (
            Notation(formats={"x": NumberFormat(",", suffix="€")}),
            {"1.291,3 €": 1291.3, "－５€": -5, "2.5": 2.5},
        ),
        (Notation(",", formats={"x": NumberFormat(prefix="$")}), {"-$1,200.5": -1200.5, "5 kg": NAN}),
    ],
)
def test_a_parsed_value_is_independent_of_its_batch(notation, cases):
    assert_array_equal(notation.parse_numbers(pa.array(cases, pa.string()), "X"), list(cases.values()))
    for text, expected in cases.items():
        assert_array_equal(notation.parse_numbers(pa.array([text], pa.string()), "X"), [expected])


def test_typed_numbers_ignore_the_decimal_mark_but_not_sentinels():
    notation = Notation(",", missing=("-999",))
    for values in [0.3, None, -999], [Decimal("0.30"), None, Decimal(-999)]:
        assert_array_equal(notation.parse_numbers(pa.chunked_array([values]), "x"), [0.3, NAN, NAN])


def test_strict_parsing_rejects_only_non_missing_text():
    assert np.isnan(Notation().parse_numbers(pa.array([" N/A\u00a0", None, ""]), "x", strict=True)).all()
    with pytest.raises(InputError, match="Column 'x' holds '12F', which is not a number"):
        Notation().parse_numbers(pa.array(["1", "NA", "12F"]), "x", strict=True)


def test_missing_marker_of_a_label_applies_to_no_other_column():
    notation, values = (
        ReadOptions(missing=["Y=-1"], labels=["y"]).build_notation(),
        pa.array(["-1.0", "1", None]),
    )
    assert notation.find_missing(values, "y").tolist() == [True, False, True]
    assert notation.find_missing(values, "x").tolist() == [False, False, True]


def test_categories_match_in_any_spelling_and_the_primary_spelling_has_precedence():
    cases = {
        " SÃO\u00a0": 0,
        unicodedata.normalize("NFD", "São"): 0,
        "7.0": 2,
        "007": 1,
        "9": 3,
        "Ａ": 4,
        "b": -1,
        None: -1,
    }
    indices = find_category_indices(pa.array(cases, pa.string()), ["São", "007", "7", "09", "a"])
    assert indices.tolist() == list(cases.values())


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            [3.0, 0.25, 1e-4, 1.5e7, -0.0, NAN, -np.inf],
            ["3.0", "0.25", "1.0E-4", "1.5E7", "-0.0", "NaN", "-Infinity"],
        ),
        (pa.array([0.1, None], pa.float32()), ["0.1", None]),
        ([True, None], ["true", None]),
        ([datetime.date(2024, 1, 31)], ["2024-01-31"]),
        (
            [datetime.datetime(2024, 1, 30), datetime.datetime(2024, 1, 30, 1, 2, 3, 500_000)],
            ["2024-01-30 00:00:00", "2024-01-30 01:02:03.5"],
        ),
        ([datetime.datetime(2024, 1, 30).astimezone()], ["2024-01-30 00:00:00"]),
    ],
)
def test_typed_values_are_formatted_as_in_spark(values, expected):
    assert to_text(pa.array(values)).to_pylist() == expected


def test_arrays_are_escaped_as_single_values_are():
    texts = ["@home", "'@home", "+ve", "-1.5", "'-1.5", "-20°C", "=1+1", "-1+1", "a"]
    escaped = escape_values(pa.array([*texts, None]))
    assert escaped.to_pylist() == [*map(escape_text, texts), None]
    assert unescape_values(escaped).to_pylist() == [*texts, None]
