"""The mergeable summary of one column's values."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from s2spark.core.arrays import Array
from s2spark.core.data.outliers import SENTINEL_VALUES
from s2spark.table.parsing import normalize_categories
from s2spark.table.text import is_numeric_type

MAX_DISTINCT_STRINGS = 1000  # `string_counts` is incomplete above this number of distinct strings


@dataclass(frozen=True)
class ColumnProfile:
    """The profile of one column's values: finite numbers, infinities, strings and nulls."""

    row_count: int = 0
    numeric_count: int = 0
    total: float = 0.0
    non_integer_count: int = 0
    infinity_count: int = 0
    min_value: float = np.inf  # the minimum of the finite values other than sentinels
    max_value: float = -np.inf
    total_variation: float = 0.0  # the sum of absolute differences between successive rows
    # The total variation of the difference between this column and the previous column.
    relative_total_variation: float = 0.0
    sentinels: set[float] = field(default_factory=set)  # the sentinel values present in the column
    string_counts: Counter[str] = field(default_factory=Counter)

    @property
    def min_with_sentinels(self) -> float:
        """The minimum of the finite values, including sentinels."""
        return min([self.min_value, *self.sentinels])

    def __add__(self, other: ColumnProfile) -> ColumnProfile:
        if not (self.row_count and other.row_count):
            return self if self.row_count else other
        string_counts = self.string_counts + other.string_counts
        if len(string_counts) > MAX_DISTINCT_STRINGS:
            string_counts = Counter(dict(string_counts.most_common(MAX_DISTINCT_STRINGS + 1)))
        return ColumnProfile(
            self.row_count + other.row_count,
            self.numeric_count + other.numeric_count,
            self.total + other.total,
            self.non_integer_count + other.non_integer_count,
            self.infinity_count + other.infinity_count,
            min(self.min_value, other.min_value),
            max(self.max_value, other.max_value),
            self.total_variation + other.total_variation,
            self.relative_total_variation + other.relative_total_variation,
            self.sentinels | other.sentinels,
            string_counts,
        )


def profile_numbers(values: Array) -> list[ColumnProfile]:
    """Return the profile of each row of `values`, of shape (columns, rows), where NaN marks a non-numeric value."""
    is_finite, is_infinite = np.isfinite(values), np.isinf(values)
    is_sentinel = np.abs(values) >= np.abs(SENTINEL_VALUES).min()
    is_sentinel[is_sentinel] = np.isin(values[is_sentinel], SENTINEL_VALUES)
    valid_values = np.where(is_finite & ~is_sentinel, values, np.nan)
    lows = np.fmin.reduce(valid_values, 1, initial=np.inf)
    highs = np.fmax.reduce(valid_values, 1, initial=-np.inf)
    differences = np.diff(valid_values, axis=1)
    variations = [
        np.nansum(np.abs(terms), axis=1) for terms in (differences, np.diff(differences, axis=0, prepend=0))
    ]
    finite_values = np.where(is_finite, values, 0)
    sums = [
        terms.sum(axis=1)
        for terms in (is_finite, finite_values, finite_values != np.rint(finite_values), is_infinite)
    ]
    statistics = (statistic.tolist() for statistic in (*sums, lows, highs, *variations))
    profiles = [ColumnProfile(values.shape[1], *column) for column in zip(*statistics, strict=True)]
    for index in np.flatnonzero(is_sentinel.any(axis=1)):
        profiles[index].sentinels.update(values[index, is_sentinel[index]].tolist())
    return profiles


def count_strings(values: pa.Array) -> Counter[str]:
    """Return the count of each non-null value as a normalized category. It stops at `MAX_DISTINCT_STRINGS` + 1."""
    pairs = values.drop_null().value_counts()
    # Truncate numeric values before the slow string conversion, which preserves distinctness.
    if is_numeric_type(values.type):
        pairs = pairs[: MAX_DISTINCT_STRINGS + 1]
    distinct, counts = pairs.flatten()
    string_counts: Counter[str] = Counter()
    for text, count in zip(normalize_categories(distinct).to_pylist(), counts.to_pylist(), strict=True):
        string_counts[text] += count
        if len(string_counts) > MAX_DISTINCT_STRINGS:
            break
    return string_counts
