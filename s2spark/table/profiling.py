"""Profile a table's columns in one pass, and validate their values."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s2spark.core.arrays import Array
from s2spark.core.data.outliers import SENTINEL_GAP, SENTINEL_VALUES
from s2spark.exceptions import InputError, format_count, format_name_list
from s2spark.table.column_profile import ColumnProfile, count_strings, profile_numbers
from s2spark.table.number_format import NumberFormat
from s2spark.table.number_inference import infer_number_format, is_censored, match_quantity
from s2spark.table.parsing import Notation, normalize_name
from s2spark.table.source import Batches, Table
from s2spark.table.text import is_numeric_type, to_mask

_FORMATTED_NUMBER = re.compile(r"[-+−(]?[$€£¥]? ?\d+([.,' ]\d{3})*([.,]\d+)?([eE][-+]?\d+)? ?[%$€£)]?")
_ZERO_PADDED = "^ *0[0-9]+ *$"
_TOTALS_ROW = "(?i)^ *(grand )?(totals?|sum):? *$"


@dataclass(frozen=True)
class TableProfile:
    """The profile of each column of a table, separately for the labeled and the unlabeled rows."""

    table: Table
    labeled: dict[str, ColumnProfile]
    unlabeled: dict[str, ColumnProfile]
    label_profiles: dict[str, ColumnProfile]  # the non-missing values of each label column, as strings
    labeled_count: int  # the number of rows with at least one label
    row_count: int
    has_totals_row: bool  # whether exactly one row starts with "Total"; several such rows indicate a category

    def __getitem__(self, name: str) -> ColumnProfile:
        return self.labeled[name] + self.unlabeled[name]

    @property
    def label_counts(self) -> Counter[str]:
        """The count of each label value, as a string."""
        return sum(self.label_profiles.values(), ColumnProfile()).string_counts

    def count_labels(self, label: str) -> int:
        """Return the number of rows that have `label`, which is 0 if it was not profiled."""
        return self.label_profiles.get(label, ColumnProfile()).row_count

    def select_label(self, label: str) -> TableProfile:
        """Return a copy whose `label_counts` and `labeled_count` describe only `label`."""
        return replace(
            self, label_profiles={label: self.label_profiles[label]}, labeled_count=self.count_labels(label)
        )

    def count_non_numeric(self, name: str) -> Counter[str]:
        """Return the count of each value of column `name` that is neither numeric nor missing."""
        value_counts, is_missing_text = self[name].string_counts, self.table.notation.is_missing_text
        return Counter(
            {
                text: value_counts[text]
                for text in value_counts
                if not (is_missing_text(text, name) or re.match(_ZERO_PADDED, text))
            }
        )

    def count_values(self, column_profile: ColumnProfile) -> int:
        """Return the number of non-missing values in `column_profile`, which describes some rows of a column."""
        is_missing_text = self.table.notation.is_missing_text
        text_count = sum(
            count for text, count in column_profile.string_counts.items() if not is_missing_text(text)
        )
        return min(
            column_profile.numeric_count + column_profile.infinity_count + text_count,
            column_profile.row_count,
        )

    def has_missing_values(self, names: Iterable[str]) -> bool:
        """Return whether any of the numeric columns `names` has a missing value."""
        return any(self[name].numeric_count < self.row_count for name in names)

    def has_leading_zeros(self, name: str) -> bool:
        return any(re.match(_ZERO_PADDED, text) for text in self[name].string_counts)

    def has_numeric_values(self, name: str) -> bool:
        """Return whether column `name` has a numeric value, or mostly formatted numbers such as $1,200."""
        non_numeric = self.count_non_numeric(name)
        formatted_count = sum(
            count for text, count in non_numeric.items() if _FORMATTED_NUMBER.fullmatch(text)
        )
        return (
            self[name].numeric_count + self[name].infinity_count > 0
            or 2 * formatted_count > non_numeric.total()
        )

    def is_mostly_text(self, name: str) -> bool:
        """Return whether most non-missing values of column `name` are not numbers in any format."""
        non_numeric = self.count_non_numeric(name)
        text_count = sum(
            count for text, count in non_numeric.items() if not _FORMATTED_NUMBER.fullmatch(text)
        )
        return 2 * text_count > non_numeric.total() + self[name].numeric_count

    def require_numeric(self, name: str, extra_hint: str = "", *, finite: bool = True) -> None:
        """Raise unless every value of column `name` is numeric or missing. `extra_hint` is appended to the message."""
        column = f"Column {name!r} of {self.table}"
        if finite and (infinity_count := self[name].infinity_count):
            raise InputError(
                f"{column} has {format_count(infinity_count, 'infinite value')}. Correct or empty those cells."
            )
        if non_numeric := [text for text, _ in self.count_non_numeric(name).most_common()]:
            if censored := list(filter(is_censored, non_numeric)):
                raise InputError(
                    f"{column} has the censored value {format_name_list(censored, 3)} among its numbers. "
                    "Replace it with a number, such as half the detection limit, or write every value as a class, "
                    f"such as low or high. Emptying those cells would bias the model.{extra_hint}"
                )
            hint = f"Correct the cell, or pass --missing={non_numeric[0][:60]!r} to read it as empty"
            if (
                (quantity := match_quantity(non_numeric[0]))
                and (quantity["prefix"] or quantity["suffix"])
                and self[name].numeric_count
            ):
                hint = "Convert the column to one unit, and write it on every value or on none"
            elif quantity or _FORMATTED_NUMBER.fullmatch(non_numeric[0]):
                hint = (
                    "Write unformatted numbers, or set the file's separators with --decimal and --thousands"
                )
            raise InputError(
                f"{column} must be numeric, but has {format_name_list(non_numeric, 3)}. {hint}.{extra_hint}"
            )

    def require_non_negative(self, name: str, description: str, *, may_be_zero: bool = False) -> None:
        """Raise if column `name` is negative, is 0 without `may_be_zero`, or is missing on a labeled row."""
        self.require_numeric(name)
        column, min_value = f"Column {name!r} of {self.table}", self[name].min_with_sentinels
        if min_value < 0 or not (min_value or may_be_zero):
            rule = "cannot be negative" if may_be_zero else "must be above 0"
            raise InputError(
                f"{column} has {min_value:g}, but {description} {rule}. Correct or delete those rows."
            )
        if missing_count := self.labeled_count - self.labeled[name].numeric_count:
            raise InputError(
                f"{column} is empty on {format_count(missing_count, 'labeled row')}. Each needs {description}."
            )

    def require_same_units(self, names: Iterable[str], training_notation: Notation) -> None:
        """Raise if a column has another unit than in `training_notation`, or has % in only one of the two."""
        for name in names:
            unit, expected = (
                (notation.get_format(name) or NumberFormat()).unit
                for notation in (self.table.notation, training_notation)
            )
            if (
                unit != expected
                and ((unit and expected) or "%" in (unit, expected))
                and self[name].numeric_count
            ):
                raise InputError(
                    f"Column {name!r} of {self.table} has {f'the unit {unit!r}' if unit else 'no unit'}, but the "
                    f"training table has {repr(expected) if expected else 'none'}. Convert it to match."
                )

    def require_labels(self, requires_all: bool = True) -> None:
        """Raise if a label column is empty or, without `requires_all`, if all of them are."""
        empty_labels = [label for label in self.label_profiles if not self.count_labels(label)]
        if empty_labels and (requires_all or not self.labeled_count):
            raise InputError(
                f"Column {empty_labels[0]!r} is empty in every row of {self.table}. Add labeled rows."
            )

    def require_no_totals_row(self) -> None:
        if self.has_totals_row:
            raise InputError(f"{self.table} has a row of totals, which would count as a sample. Delete it.")


def profile_table(
    table: Table,
    columns: Sequence[str],
    categorical: Sequence[str] = (),
    labels: Sequence[str] = (),
    is_numeric: Mapping[str, bool] | None = None,
) -> TableProfile:
    """Return the profile of `columns`. Those in `categorical` are counted as strings even if they are numeric.

    The profile's `table` has the inferred number formats. `is_numeric` has the columns whose type is already known.
    A row is labeled if it has any of `labels`.
    """
    table_profile = _aggregate_profile(table, columns, categorical, labels)
    is_numeric, formats = is_numeric or {}, {}
    for name in table_profile.labeled:
        if name in categorical or not is_numeric.get(name, True) or table.notation.get_format(name):
            continue
        if number_format := infer_number_format(
            table_profile.count_non_numeric(name),
            table_profile[name],
            table.notation.decimal,
            is_decimal_known=table.is_decimal_known,
            is_numeric=name in is_numeric,
        ):
            formats[normalize_name(name)] = number_format
    if not formats:
        return table_profile
    notation = replace(table.notation, formats={**table.notation.formats, **formats})
    return _aggregate_profile(replace(table, notation=notation), columns, categorical, labels)


def _aggregate_profile(
    table: Table, columns: Sequence[str], categorical: Sequence[str], labels: Sequence[str]
) -> TableProfile:
    names = list(dict.fromkeys(columns))
    profiler = _BatchProfiler(
        table.notation,
        table.find_columns(names),
        frozenset(table.find_columns(set(categorical).intersection(names))),
        table.find_columns(labels),
        table.columns[0] if table.separator else None,
    )
    inputs = [*profiler.columns, *profiler.labels, *filter(None, [profiler.first_column])]
    unlabeled, labeled = table.source.aggregate(profiler.profile_partition, inputs).tolist()
    totals = labeled[-1] + unlabeled[-1]
    if not totals.row_count:
        raise InputError(f"{table} has no rows.")
    return TableProfile(
        table,
        dict(zip(names, labeled, strict=False)),
        dict(zip(names, unlabeled, strict=False)),
        label_profiles=dict(zip(labels, labeled[len(profiler.columns) : -1], strict=True)),
        labeled_count=labeled[-1].row_count,
        row_count=totals.row_count,
        has_totals_row=totals.string_counts.total() == 1,
    )


@dataclass(frozen=True)
class _BatchProfiler:
    notation: Notation
    columns: Sequence[str]
    categorical: frozenset[str]
    labels: Sequence[str]
    first_column: str | None  # the column that is checked for a cell such as "Total"

    def profile_partition(self, batches: Batches) -> Array:
        """Return profiles of shape (2, columns + labels + 1), for the unlabeled and the labeled rows.

        The last one counts the rows that start with a cell such as "Total".
        """
        column_count = len(self.columns) + len(self.labels) + 1
        # A NumPy object array, so that `+` merges the profiles elementwise.
        totals = np.full((2, column_count), ColumnProfile())
        for batch in batches:
            is_labeled = find_labeled_rows(batch, self.labels, self.notation)
            for index, mask in enumerate([~is_labeled, is_labeled]):
                if mask.any():
                    rows = batch if mask.all() else batch.filter(pa.array(mask))
                    totals[index] += np.array(self._profile_batch(rows))
        return totals

    def _profile_batch(self, batch: pa.RecordBatch) -> list[ColumnProfile]:
        columns = batch.select(self.columns).columns
        numbers = np.full((len(self.columns), len(batch)), np.nan)
        for index, name in enumerate(self.columns):
            if name not in self.categorical:
                numbers[index] = self.notation.parse_numbers(columns[index], name)
        profiles = profile_numbers(numbers)
        is_unparsed, is_integer = np.isnan(numbers), numbers == np.rint(numbers)
        for index in np.flatnonzero((is_unparsed | is_integer).any(axis=1)).tolist():
            name, values = self.columns[index], columns[index]
            if name not in self.categorical:
                if is_numeric_type(values.type):
                    continue
                # A zero-padded integer such as 01001 is counted both as a number and as a category.
                values = self.notation.to_unformatted_text(values, name)
                is_category, integers = is_unparsed[index], is_integer[index]
                is_category[integers] = to_mask(
                    pc.match_substring_regex(values.filter(pa.array(integers)), _ZERO_PADDED)
                )
                values = values.filter(pa.array(is_category))
            if values.null_count < len(values):
                profiles[index].string_counts.update(count_strings(values))

        totals = ColumnProfile(len(batch))
        if self.first_column:
            is_total = to_mask(pc.match_substring_regex(batch[self.first_column], _TOTALS_ROW))
            totals.string_counts["total"] = int(is_total.sum())
        return [*profiles, *(self._profile_label(batch[label], label) for label in self.labels), totals]

    def _profile_label(self, values: pa.Array, label: str) -> ColumnProfile:
        values = values.filter(pa.array(~self.notation.find_missing(values, label)))
        profile = ColumnProfile(len(values))
        profile.string_counts.update(
            count_strings(
                values if is_numeric_type(values.type) else self.notation.to_unformatted_text(values, label)
            )
        )
        return profile


def find_labeled_rows(batch: pa.RecordBatch, labels: Sequence[str], notation: Notation) -> Array:
    """Return the mask of the rows of `batch` that have a value in any of the columns `labels`."""
    is_labeled = np.zeros(len(batch), bool)
    for label in labels:
        is_labeled |= ~notation.find_missing(batch[label], label)
    return is_labeled


def get_target_profile(
    name: str, source: TableProfile, other_profiles: Sequence[TableProfile]
) -> ColumnProfile:
    """Return the profile of column `name` over all rows except the labeled rows of `source`."""
    return sum(
        (profile[name] for profile in other_profiles if name in profile.labeled), source.unlabeled[name]
    )


def compute_valid_range(column_profile: ColumnProfile) -> list[float]:
    """Return [low, high], outside which a value such as −999 is a sentinel. Non-negative columns have low ≥ 0."""
    low, high = column_profile.min_value, column_profile.max_value
    margin = SENTINEL_GAP * (high - low) if high > low else float(SENTINEL_VALUES.max())
    return (
        [max(low - margin, 0.0) if low >= 0 else low - margin, high + margin]
        if low <= high
        else [-margin, margin]
    )


def require_no_sentinel(name: str, column_profile: ColumnProfile, *, is_label: bool = False) -> None:
    """Raise `InputError` if column `name` has a sentinel, such as −999, outside `compute_valid_range`."""
    low, high = column_profile.min_value, column_profile.max_value
    min_valid, max_valid = compute_valid_range(column_profile)
    for sentinel in sorted(column_profile.sentinels):
        if not min_valid <= sentinel <= max_valid:
            option_value = f"{name}={sentinel:.0f}"
            hint = (
                f"--missing {option_value!r}"
                if is_label
                else f"--missing={sentinel:.0f}, which empties it in all columns"
            )
            raise InputError(
                f"Column {name!r} has {sentinel:.0f}, but its other numbers lie between {low:g} and {high:g}. "
                f"If it denotes a missing value, pass {hint}. If it is real, pass --numeric {name!r}."
            )
