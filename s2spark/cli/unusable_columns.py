"""Drop the columns that new rows cannot use: dates, and columns that only labeled rows have."""

from __future__ import annotations

import re
from collections.abc import Mapping

from s2spark.cli.features import FeatureColumns
from s2spark.exceptions import format_count
from s2spark.table.column_profile import ColumnProfile
from s2spark.table.profiling import TableProfile

_YEAR, _MONTH, _DAY = r"(19|20)\d\d", "(0?[1-9]|1[0-2])", r"(0?[1-9]|[12]\d|3[01])"
_MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE_FORMS = [
    rf"{_YEAR}[-/.年]{_MONTH}([-/.月]{_DAY}日?|月)?",
    rf"({_DAY}[-/.])?{_DAY}[-/.]{_YEAR}",
    rf"{_DAY}/{_DAY}/\d\d|[0-3]\d[-.][01]\d[-.]\d\d",
    rf"({_DAY}\.?[- ])?{_MONTH_NAME}[- ]({_DAY},? )?({_YEAR}|\d\d)",
]
_DATE = re.compile(rf"(?i)({'|'.join(_DATE_FORMS)})([ T]\d\d?:\d\d.*)?")
_COMPACT_DATE = re.compile(rf"(?=\d{{8}}$){_YEAR}(0[1-9]|1[0-2]){_DAY}")
_DATE_NAME = re.compile(r"(?i)(?<![a-z])(date|datum|datetime|timestamp)(?![a-z])")
_MIN_SERIAL_DATE, _MAX_SERIAL_DATE = 25_569, 73_050  # spreadsheet serial dates for 1970 to 2099
_MIN_TARGET_ROWS = 3  # minimum target row count for classifying a column as empty


def drop_date_columns(columns: FeatureColumns, source: TableProfile) -> None:
    """Remove the dates that are stored as text or as numbers from `columns`, unless an option sets their type."""
    names = [name for name in columns.untyped if _is_date_column(name, source)]
    columns.drop_columns(names, "a date, unless --categorical names it")


def drop_source_only_columns(columns: FeatureColumns, profiles: Mapping[str, TableProfile]) -> None:
    """Remove the columns that are empty in every target row, such as other laboratory values, unless named.

    The target rows are the unlabeled ones or, if there are none, those of --validation.
    """
    source, names, row_count = profiles["input"], [], 0
    for name in columns.scalar:
        if name in columns.explicit_names or not source.count_values(source.labeled[name]):
            continue
        role_profiles = {role: profile for role, profile in profiles.items() if name in profile.labeled}
        target = sum(
            (
                profile[name] if role == "unlabeled" else profile.unlabeled[name]
                for role, profile in role_profiles.items()
            ),
            ColumnProfile(),
        )
        if not target.row_count and "validation" in role_profiles:
            target = role_profiles["validation"][name]
        if target.row_count >= _MIN_TARGET_ROWS and not source.count_values(target):
            names.append(name)
            row_count = target.row_count
    columns.drop_columns(
        names, f"empty in all {format_count(row_count, 'target row')}, unless --features names it"
    )


def _is_date_column(name: str, source: TableProfile) -> bool:
    column_profile, string_counts = source[name], source.count_non_numeric(name)
    if string_counts:
        date_count = sum(count for text, count in string_counts.items() if _DATE.fullmatch(text))
        return date_count > 0.9 * (string_counts.total() + column_profile.numeric_count)
    extremes = (f"{value:.0f}" for value in (column_profile.min_with_sentinels, column_profile.max_value))
    is_serial_date = (
        _MIN_SERIAL_DATE <= column_profile.min_with_sentinels <= column_profile.max_value <= _MAX_SERIAL_DATE
    )
    if is_serial_date and _DATE_NAME.search(name):
        return True
    return not column_profile.non_integer_count and all(map(_COMPACT_DATE.fullmatch, extremes))
