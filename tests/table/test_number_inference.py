"""Number formats, decimal marks and rows of units, inferred without Spark."""

from collections import Counter

import pytest

from s2spark import InputError
from s2spark.table.column_profile import ColumnProfile
from s2spark.table.csv_layout import Layout
from s2spark.table.formulas import escape_text, unescape_text
from s2spark.table.number_format import NumberFormat
from s2spark.table.number_inference import infer_number_format
from s2spark.table.parsing import Notation, get_sort_key

EMPTY_PROFILE, INTEGER_PROFILE = ColumnProfile(), ColumnProfile(numeric_count=5)
FRACTION_PROFILE = ColumnProfile(numeric_count=5, non_integer_count=5)


def parse_layout(text):
    return Layout.from_lines(text.splitlines(), ",;", ["y"], Notation())


@pytest.mark.parametrize(
    ("texts", "column_profile", "expected"),
    [
        (["10.8 CHF", "9 CHF", "-1,200.5 CHF"], EMPTY_PROFILE, NumberFormat(suffix="CHF")),
        (["10,8 €", "9 €"], EMPTY_PROFILE, NumberFormat(",", suffix="€")),
        (["$5", "-$1,200"], EMPTY_PROFILE, NumberFormat(prefix="$")),
        (["31 ppm", "29 ppm", "30 ppm"], EMPTY_PROFILE, NumberFormat(suffix="ppm")),
        (["1,291.3", "1,300"], FRACTION_PROFILE, NumberFormat()),
        (["1'291.3", "1\u202f291", "12,34,567"], FRACTION_PROFILE, NumberFormat()),
        (["1.291,3", "850,5"], INTEGER_PROFILE, NumberFormat(",")),
        (["1,291"], INTEGER_PROFILE, NumberFormat()),
        (["1,291"], FRACTION_PROFILE, None),
        (["1,2", "2,3"], INTEGER_PROFILE, None),
        (["10.8 CHF"], FRACTION_PROFILE, None),
        (["3G", "4G", "5G"], EMPTY_PROFILE, None),
        (["1st", "2nd", "3rd"], EMPTY_PROFILE, None),
        (["Q1", "Q2", "Q3"], EMPTY_PROFILE, None),
        ([f"{row}{seat}" for row in range(1, 9) for seat in "ABC"], EMPTY_PROFILE, None),
    ],
)
def test_infers_the_format_only_where_it_is_unambiguous(texts, column_profile, expected):
    assert (
        infer_number_format(Counter(texts), column_profile, ".", is_decimal_known=True, is_numeric=False)
        == expected
    )


def test_one_separator_is_ambiguous_until_the_decimal_mark_is_known():
    texts = Counter(["1,291", "2,400"])
    assert infer_number_format(texts, INTEGER_PROFILE, ".", is_decimal_known=False, is_numeric=True) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [("x;y\n1.291,3;1", ","), ('x,y\n"1.291,3",1', ","), ('x,y\n"1,291.3",1', "."), ('x,y\n"1,2",1', None)],
)
def test_thousands_separators_determine_the_decimal_mark(text, expected):
    assert parse_layout(text).infer_decimal_mark("the file") == expected


@pytest.mark.parametrize(
    ("rows", "expected_count"),
    [
        (",cm,g", 1),
        ("<chr>,<dbl>,<dbl>", 1),
        ("str,float,float\n,%,%", 2),
        ("a,NA,NA", 0),
        ("a,<LOD,n.d.", 0),
    ],
)
def test_rows_of_units_and_types_are_distinguished_from_data(rows, expected_count):
    assert len(parse_layout(f"id,x,y\n{rows}\nb,1,2\nc,3,4").annotations) == expected_count


def test_non_numeric_first_row_is_quoted_in_the_error():
    with pytest.raises(InputError, match="The row 'a', 'failed', 'failed' under the header"):
        parse_layout("id,x,y\na,failed,failed\nb,1,2")


def test_unescaping_inverts_escaping():
    texts = ["@home", "'@home", "+ve", "-1.5", "'-1.5", "'quoted'"]
    escaped = list(map(escape_text, texts))
    assert escaped == ["'@home", "''@home", "'+ve", *texts[3:]]
    assert list(map(unescape_text, escaped)) == texts


def test_numbers_in_names_sort_by_value():
    expected = ["1100", "Age", "nm900", "nm1100.25", "nm1100.5"]
    assert sorted(sorted(expected), key=get_sort_key) == expected
