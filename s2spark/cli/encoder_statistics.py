"""Fit a `TableEncoder`, whose saved statistics are coarse enough to disclose no training row."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, floor, log2

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s2spark.cli.features import FeatureColumns, get_feature_types, print_dropped_columns
from s2spark.core.adaptation.anonymization import MIN_SAMPLES_FOR_MEAN
from s2spark.core.arrays import Array
from s2spark.core.data.outliers import SENTINEL_VALUES
from s2spark.exceptions import InputError
from s2spark.table import TableEncoder
from s2spark.table.categories import count_categories
from s2spark.table.column_profile import ColumnProfile
from s2spark.table.decoder import FEATURES
from s2spark.table.parsing import normalize_categories, normalize_text
from s2spark.table.profiling import (
    TableProfile,
    compute_valid_range,
    find_labeled_rows,
    get_target_profile,
    require_no_sentinel,
)
from s2spark.table.source import Batches
from s2spark.table.text import to_mask


def round_range(low: float, high: float) -> list[float]:
    """Return the widest integer range that contains the same sentinel values (±99, ±999, …) as [`low`, `high`].

    The encoder compares only sentinel values with the range, so the rounding changes no prediction.
    """
    sentinels = SENTINEL_VALUES.tolist()
    return [
        max((value + 1 for value in sentinels if value < low), default=min(sentinels)),
        min((value - 1 for value in sentinels if value > high), default=max(sentinels)),
    ]


def pool_profiles(labeled: ColumnProfile, target: ColumnProfile) -> ColumnProfile:
    """Return a column's profile over both row sets, or over `labeled` alone if `target` has too few values.

    The model saves the labeled mean, so a pooled mean would determine the sum of those few values.
    """
    value_count = max(target.numeric_count, target.string_counts.total())
    return labeled + target if value_count >= MIN_SAMPLES_FOR_MEAN else labeled


def compute_imputation_mean(column_profile: ColumnProfile) -> float:
    """Return the mean of a numeric column. The mean of too few values is rounded to about their range."""
    mean = column_profile.total / max(1, column_profile.numeric_count)
    if (
        column_profile.numeric_count >= MIN_SAMPLES_FOR_MEAN
        or column_profile.max_value <= column_profile.min_value
    ):
        return mean
    step = 2.0 ** ceil(log2(column_profile.max_value - column_profile.min_value) - 1)
    return (floor(mean / step) + 0.5) * step


def fit_encoder(
    columns: FeatureColumns, source: TableProfile, other_profiles: Sequence[TableProfile]
) -> TableEncoder:
    """Return an encoder with the categories of `source`'s labeled rows, and means and frequencies from all tables."""
    means, frequencies, ranges, profiles = {}, {}, {}, [source, *other_profiles]
    is_numeric, dropped = get_feature_types(columns, source, other_profiles)
    for name, is_numeric_column in is_numeric.items():
        for other_profile in other_profiles:
            if name not in other_profile.labeled:
                raise InputError(
                    f"{other_profile.table} has no column {name!r}. Add it, or pass --exclude {name!r}."
                )
        total_profile = sum((profile[name] for profile in profiles), ColumnProfile())
        pooled_profile = pool_profiles(source.labeled[name], get_target_profile(name, source, other_profiles))
        if is_numeric_column:
            for profile in profiles:
                profile.require_numeric(
                    name, " If the column is not numeric, name it in --categorical or --exclude."
                )
                profile.require_same_units([name], source.table.notation)
            if name not in columns.numeric:
                require_no_sentinel(name, total_profile)
            bounds = [*compute_valid_range(total_profile), *total_profile.sentinels]
            ranges[name] = round_range(min(bounds), max(bounds))
            means[name] = compute_imputation_mean(pooled_profile)
        else:
            pooled_counts = {
                normalize_text(text): count
                for text, count in count_categories(pooled_profile.string_counts).items()
            }
            category_counts = {
                text: pooled_counts.get(normalize_text(text), 1)
                for text in count_categories(source.labeled[name].string_counts)
            }
            total = sum(category_counts.values())
            frequencies[name] = {text: count / total for text, count in category_counts.items()}
    for reason, names in dropped.items():
        print_dropped_columns(names, reason)
    if not means and not frequencies:
        raise InputError(
            f"{source.table} has no column that can be a feature. Check --features and --separator."
        )
    return TableEncoder(means=means, shares=frequencies, ranges=ranges, featuresCol=FEATURES)


def compute_missing_count_threshold(encoder: TableEncoder, source: TableProfile) -> float:
    """Return the 99th percentile of the count of missing values per labeled row."""
    value_counts = [source.labeled[name].numeric_count for name in encoder.means]
    value_counts += [
        sum(count_categories(source.labeled[name].string_counts).values()) for name in encoder.shares
    ]
    if sum(source.labeled_count - count for count in value_counts) <= source.labeled_count / 100:
        return 0.0
    notation, labels = source.table.notation, source.table.find_columns(source.label_profiles)
    numeric, categorical = source.table.find_columns(encoder.means), source.table.find_columns(encoder.shares)

    def build_histogram(batches: Batches) -> Array:
        histogram = np.zeros(len(value_counts) + 1, np.int64)
        for batch in batches:
            rows = batch.filter(pa.array(find_labeled_rows(batch, labels, notation)))
            masks = [np.isnan(notation.parse_numbers(rows[name], name)) for name in numeric]
            masks += [~to_mask(pc.not_equal(normalize_categories(rows[name]), "")) for name in categorical]
            histogram += np.bincount(np.sum(masks, axis=0), minlength=len(histogram))
        return histogram[:-1]  # the last bin counts all-missing rows, which are not scored

    cumulative_counts = source.table.source.aggregate(
        build_histogram, [*labels, *numeric, *categorical]
    ).cumsum()
    return float(cumulative_counts.searchsorted(0.99 * cumulative_counts[-1]))
