"""Infer a column's number format from the values that do not parse as floats."""

from __future__ import annotations

import re
from collections import Counter

from s2spark.table.column_profile import ColumnProfile
from s2spark.table.number_format import NumberFormat, normalize_width

_CURRENCY = r"(?:[A-Z]{1,2})?[$€£¥₹₩￥]|CHF|EUR|USD|GBP|JPY|CNY|CAD|AUD|INR|SEK|NOK|DKK|PLN"
_QUANTITY = re.compile(
    rf"[-+]?(?P<prefix>{_CURRENCY}|) *[-+]?(?P<digits>[0-9](?:[0-9.,' ]*[0-9])?(?:[eE][-+]?[0-9]+)?)"
    r"(?P<space> *)(?P<suffix>(?:[^\W\d_]|[%‰°℃$€£¥₹])[^\s,;:]{0,11}|)"
)
_CENSORED = re.compile(r"(?i)[<>≤≥]=? *([-+.]?\d|l?lo[dq]|[mr]?dl).*|n\.?d\.?|bdl|bql|not detected")
_MAX_CATEGORIES = 10  # a column with at most this many distinct values, such as 3G and 4G, is categorical
_MAX_UNITS = 5  # a column with more distinct suffixes, such as street names, is treated as text


def match_quantity(text: str) -> re.Match[str] | None:
    """Return the match of a number in any format, with the groups prefix, digits, space and suffix, or None."""
    return _QUANTITY.fullmatch(normalize_width(text).strip())


def is_censored(text: str) -> bool:
    """Return whether `text` is a detection limit, such as <0.07, instead of a measurement."""
    return bool(_CENSORED.fullmatch(normalize_width(text).strip()))


def infer_number_format(
    texts: Counter[str],
    column_profile: ColumnProfile,
    decimal: str,
    *,
    is_decimal_known: bool,
    is_numeric: bool,
) -> NumberFormat | None:
    """Return the format of most `texts`, or None if they are categories or ambiguous.

    `column_profile` describes the column's unformatted numbers, which have the table's mark `decimal`.
    `is_numeric` is true if the column is known not to be categorical.
    """
    matches = {text: match for text in texts if (match := match_quantity(text))}
    numeric_count = sum(count for text, count in texts.items() if text in matches or is_censored(text))
    if not matches or 2 * numeric_count <= texts.total():
        return None
    units = Counter((match["prefix"], match["suffix"]) for match in matches.values())
    prefix, suffix = min(units, key=lambda unit: (-units[unit], unit))
    if (prefix or suffix) and column_profile.numeric_count:
        return None
    if suffix[:1].isalpha() and not is_numeric and _are_categories(list(matches.values()), len(units)):
        return None

    digits = [match["digits"] for match in matches.values()]
    table_format, other_format = (
        NumberFormat(mark, prefix, suffix) for mark in (decimal, "," if decimal == "." else ".")
    )
    table_count, other_count = (
        sum(bool(re.fullmatch(candidate.digits_pattern, text)) for text in digits)
        for candidate in (table_format, other_format)
    )
    if 2 * max(table_count, other_count) <= len(digits):
        return None
    if other_count > table_count:  # without a unit or a thousands separator, 1,2 may be a list
        is_formatted = prefix or suffix or set("".join(digits)) & set(other_format.group_separators)
        return other_format if is_formatted and not column_profile.non_integer_count else None
    # True if every value with a separator is valid in both formats, such as 1,291.
    is_ambiguous = table_count == other_count and set("".join(digits)) & set(".,")
    return (
        None if is_ambiguous and (column_profile.non_integer_count or not is_decimal_known) else table_format
    )


def _are_categories(matches: list[re.Match[str]], unit_count: int) -> bool:
    """Return whether `matches`, which have `unit_count` distinct units, are categories such as 3G or 1st."""
    if len(matches) <= 2 or unit_count > _MAX_UNITS:
        return True
    if not all(match["digits"].isdigit() for match in matches):
        return False
    is_attached, is_mixed = not any(match["space"] for match in matches), unit_count > 1
    return (is_attached or is_mixed) if len(matches) <= _MAX_CATEGORIES else (is_attached and is_mixed)
