"""Profile the tables of `train` and `adapt`, and drop the rows and columns that cannot be used."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np
import pyarrow as pa

from s2spark.cli.features import FeatureColumns, get_feature_types
from s2spark.cli.identifiers import detect_identifier_columns
from s2spark.cli.unusable_columns import drop_date_columns, drop_source_only_columns
from s2spark.exceptions import InputError, format_count
from s2spark.table.parsing import Notation
from s2spark.table.profiling import TableProfile, profile_table
from s2spark.table.source import Table

GROUP = "s2spark_group"
# A row is empty if its count of non-missing values is below this fraction of the mean count per row.
_MIN_VALUE_FRACTION = 0.1


@dataclass
class ColumnRoles:
    """The columns that --label, --group, --exposure, --weight, --domain and --pair name. They are never features."""

    labels: list[str]
    group: str | None
    exposure: str | None
    weight: str | None
    domain: str | None
    pair: str | None = None  # the column name that `find_pair_column` returns

    @classmethod
    def from_arguments(cls, table: Table, args: Namespace) -> ColumnRoles:
        labels = [table.find_column(name) for name in args.labels]
        if duplicates := [label for label in labels if labels.count(label) > 1]:
            raise InputError(f"--label names {duplicates[0]!r} more than once. Remove the repetition.")
        names = args.group, args.exposure, args.weight, args.domain
        return cls(labels, *(name and table.find_column(name) for name in names))

    @property
    def names(self) -> list[str]:
        return [*self.labels, *filter(None, [self.group, self.exposure, self.weight, self.domain, self.pair])]

    @property
    def group_alias(self) -> str | None:
        """The model's `groupCol`: the column's own name, unless a label or the domain has it."""
        return GROUP if self.group and self.group in (*self.labels, self.domain) else self.group


def profile_training_table(
    role: str | None, table: Table, columns: FeatureColumns, roles: ColumnRoles
) -> TableProfile:
    """Return the validated profile of `table`, whose `role` is "input", "unlabeled" or "validation".

    The table must have at least one label, unless its role is "unlabeled". If `role` is None, labels are optional.
    """
    labels, weight_columns = table.filter_present(roles.labels), table.filter_present([roles.weight])
    requires_labels = role in ("input", "validation")
    if requires_labels and not labels:
        table.find_columns(roles.labels)  # raises an `InputError` that lists the available columns
    names = [*table.filter_present(columns.scalar), *weight_columns]
    if labels and role != "unlabeled":
        names += [*labels, *table.filter_present([roles.exposure])]
    is_numeric = columns.is_numeric | dict.fromkeys(filter(None, [roles.weight, roles.exposure]), True)
    profile = profile_table(table, names, columns.all_categorical, labels, is_numeric)
    if requires_labels:
        profile.require_labels(requires_all=False)
    profile.require_no_totals_row()
    if roles.exposure and profile.labeled_count and role != "unlabeled":  # only labeled rows need an exposure
        table.find_column(roles.exposure)
        profile.require_non_negative(roles.exposure, "an exposure")
    for name in weight_columns:
        profile.require_non_negative(name, "a weight", may_be_zero=True)
    return profile


def profile_training_tables(
    tables: dict[str, Table], columns: FeatureColumns, roles: ColumnRoles
) -> dict[str, TableProfile]:
    """Return each table's profile. Update `columns` with the inferred types and IDs, and `roles` with the group."""
    source = profile_training_table("input", tables["input"], columns, roles)
    source.require_labels()
    columns.is_numeric |= {
        name: True for name, column_profile in source.labeled.items() if column_profile.numeric_count
    }
    columns.is_numeric |= {
        name: False
        for name in source.labeled
        if source.count_non_numeric(name) and not source[name].numeric_count
    }
    profiles = {
        role: source if role == "input" else profile_training_table(role, table, columns, roles)
        for role, table in tables.items()
    }
    drop_date_columns(columns, source)
    detect_identifier_columns(columns, list(profiles.values()), roles.labels)
    if columns.categorical_ids:  # profile again, because these columns were profiled as numeric
        profiles = {
            role: profile_training_table(role, table, columns, roles) for role, table in tables.items()
        }
    source, *other_profiles = profiles.values()
    profiles = drop_empty_rows(
        profiles, get_feature_types(columns, source, other_profiles)[0], columns, roles
    )
    drop_source_only_columns(columns, profiles)
    if not roles.group and columns.sample_ids:
        roles.group = columns.sample_ids[0]
        print(f"Rows with the same {roles.group!r} share a fold.")
    if "unlabeled" in profiles and (ignored_count := profiles["unlabeled"].labeled_count):
        label_text = f"{format_count(ignored_count, 'label')} in {tables['unlabeled']}"
        print(f"Ignored {label_text}. To train on such rows, pass them as --validation.")
    return profiles


def drop_empty_rows(
    profiles: Mapping[str, TableProfile],
    is_numeric: Mapping[str, bool],
    columns: FeatureColumns,
    roles: ColumnRoles,
) -> dict[str, TableProfile]:
    """Return the profiles of the tables without their empty rows, which imputation would turn into the mean.

    If over two thirds of the features are numeric, the others, such as an operator's name, do not count.
    """
    numeric = [name for name in is_numeric if is_numeric[name]]
    names = numeric if 3 * len(numeric) > 2 * len(is_numeric) else list(is_numeric)
    names = [name for name in names if all(name in profile.labeled for profile in profiles.values())]
    value_counts = {
        role: [profile.count_values(profile[name]) for name in names] for role, profile in profiles.items()
    }
    mean_count = max(sum(value_counts[role]) / profile.row_count for role, profile in profiles.items())
    min_count = max(ceil(_MIN_VALUE_FRACTION * mean_count), min(1, len(names)))

    filtered_profiles = dict(profiles)
    for role, profile in profiles.items():
        # If at least `min_count` columns have no missing values, no row needs to be filtered.
        if value_counts[role].count(profile.row_count) >= min_count:
            continue
        table = profile.table
        inputs = table.find_columns(names)
        rows = table.source.filter(partial(_find_non_empty_rows, table.notation, inputs, min_count), inputs)
        if not (row_count := rows.aggregate(lambda batches: sum(map(len, batches)), inputs[:1])):
            raise InputError(
                f"The feature columns are empty in every row of {table}. Pass a table with feature values."
            )
        if row_count < profile.row_count:
            print(
                f"Ignored {format_count(profile.row_count - row_count, 'row')} of {table} with no measurement."
            )
            filtered_profiles[role] = profile_training_table(
                role, replace(table, source=rows), columns, roles
            )
    return filtered_profiles


def _find_non_empty_rows(
    notation: Notation, names: Sequence[str], min_count: int, batch: pa.RecordBatch
) -> pa.Array:
    """Return the mask of the rows of `batch` that have at least `min_count` values in the columns `names`."""
    return pa.array(
        np.sum([~notation.find_missing(batch[name], name) for name in names], axis=0) >= min_count
    )
