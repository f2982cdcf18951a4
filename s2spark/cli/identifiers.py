"""Detect columns that identify rows or samples, from their values.

As a feature, such a column leaks the label in a sorted file or across replicates, and does not generalize.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from s2spark.cli.features import FeatureColumns
from s2spark.exceptions import format_name_list
from s2spark.table.column_profile import MAX_DISTINCT_STRINGS
from s2spark.table.parsing import normalize_categories
from s2spark.table.profiling import TableProfile
from s2spark.table.source import Table

# Matches the names of integer columns that are treated as identifiers regardless of their values.
_ID_NAME = re.compile(r"(?i:(.*[\W_])?id|id[\W_].*|index|row|key|_c0|unnamed: 0)|.*[a-z]I[dD]")
# Limits on the row count (minimum, maximum) and the value count of `collect_first_rows`.
_SAMPLE_ROW_BOUNDS, _MAX_SAMPLE_VALUES = (200, 5000), 500_000
_MIN_SAMPLES, _MAX_REPLICATES = 10, 10


def collect_first_rows(table: Table, columns: Sequence[str], labels: Sequence[str]) -> pd.DataFrame:
    """Return the first rows' `columns` and `labels` as normalized strings, with None for missing values."""
    names, notation = table.find_columns([*columns, *labels]), table.notation
    rows = table.source.read_head(
        int(np.clip(_MAX_SAMPLE_VALUES // len(columns), *_SAMPLE_ROW_BOUNDS)), names
    )

    def normalize_column(name: str) -> list[str | None]:
        texts = notation.to_unformatted_text(rows[name], name)
        return pc.if_else(
            notation.find_missing(texts, name), None, pc.utf8_lower(normalize_categories(texts))
        ).to_pylist()

    return pd.DataFrame(
        dict(zip([*columns, *labels], map(normalize_column, names), strict=True)), dtype=object
    )


def is_row_counter(integers: pd.Series) -> bool:
    """Return whether `integers` are unique, and either consecutive or too dense to be unique by chance."""
    row_count, span = len(integers), integers.max() - integers.min() + 1
    # Random integers are all distinct with a probability of about exp(−row_count² / (2 span)).
    return row_count >= 5 and integers.is_unique and (span == row_count or row_count**2 / (2 * span) > 7)


def is_long_identifier(values: pd.Series) -> bool:
    """Return whether the integer strings `values` all have 16 or more digits, or the same count of 10 or more."""
    lengths = values.str.len()
    is_long = lengths.min() >= 16 or lengths.min() == lengths.max() >= 10
    return is_long and values.str.isdigit().all()


def is_sample_identifier(values: pd.Series, labels: pd.Series, integers: pd.Series | None) -> bool:
    """Return whether each of `values` identifies one sample with several replicates.

    `integers` has the same values as integers, or is None if they are not integers.
    """
    group_sizes = values.value_counts()
    if not _MIN_SAMPLES <= len(group_sizes) <= len(values) / 1.5:
        return False
    if integers is None and len(group_sizes) >= 2 * _MIN_SAMPLES and group_sizes.max() <= _MAX_REPLICATES / 2:
        return True  # small groups indicate sample IDs rather than categories
    if integers is not None and (integers.diff() < 0).mean() > 0.1:
        return False  # numeric sample IDs must be mostly ascending
    labels = labels[values.index].dropna()
    label_counts = labels.groupby(values).nunique()
    expected_mismatches = (len(labels) - len(label_counts)) * (
        1 - (labels.value_counts(normalize=True) ** 2).sum()
    )
    is_fine_grained = group_sizes.median() <= _MAX_REPLICATES or labels.nunique() > len(label_counts) / 2
    return is_fine_grained and label_counts.max() == 1 and expected_mismatches >= 5


def detect_identifier_columns(
    columns: FeatureColumns, profiles: Sequence[TableProfile], labels: Sequence[str]
) -> None:
    """Remove row and sample IDs from `columns`, and record the integer columns that are categorical."""
    source = profiles[0]
    candidate_names = [name for name in columns.untyped if not source[name].non_integer_count]
    if not candidate_names:
        return
    rows = collect_first_rows(source.table, candidate_names, labels)
    row_ids = []
    for name in candidate_names:
        values, column_profile = rows[name].dropna(), source[name]
        is_integer = (
            column_profile.numeric_count
            and len(column_profile.string_counts) <= MAX_DISTINCT_STRINGS
            and not source.count_non_numeric(name)
        )
        integers = values.map(source.table.notation.parse_number) if is_integer and len(values) else None
        may_be_id = name not in columns.explicit_names and len(columns.scalar) > 1
        is_categorical_id = any(
            profile.has_leading_zeros(name) for profile in profiles if name in profile.labeled
        ) or (
            integers is not None
            and (is_long_identifier(values) or (may_be_id and bool(_ID_NAME.fullmatch(name))))
        )
        if (
            may_be_id
            and integers is not None
            and (is_row_counter(integers) or (is_categorical_id and values.is_unique))
        ):
            row_ids.append(name)
        elif may_be_id and any(
            is_sample_identifier(values, rows[label], None if is_categorical_id else integers)
            for label in labels
        ):
            columns.sample_ids.append(name)
        elif is_categorical_id:
            columns.categorical_ids.append(name)
    override_hint = "unless --numeric or --categorical names it"
    columns.drop_columns(row_ids, f"an id or a row counter, {override_hint}")
    columns.drop_columns(columns.sample_ids, f"an id of samples with several rows each, {override_hint}")
    if columns.categorical_ids:
        print(
            f"Read {format_name_list(columns.categorical_ids)} as categorical IDs, not as numeric, "
            "unless --numeric names it."
        )
