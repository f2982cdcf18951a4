"""Select the feature columns, infer their types, and print those decisions."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from s2spark.exceptions import InputError, format_count, format_name_list
from s2spark.table import TableEncoder
from s2spark.table.categories import count_categories, count_unseen_categories, find_near_duplicates
from s2spark.table.column_profile import MAX_DISTINCT_STRINGS, ColumnProfile
from s2spark.table.parsing import get_sort_key
from s2spark.table.profiling import TableProfile, get_target_profile
from s2spark.table.source import Table

_MAX_CATEGORIES = 100
_FEATURE_TYPES, _NESTED_TYPES = ("number", "string", "boolean"), ("array", "map", "struct")


@dataclass
class FeatureColumns:
    """The columns that may become features."""

    scalar: list[str]
    categorical: list[str]  # the column names in --categorical
    numeric: set[str]  # the column names in --numeric
    # The columns of --features, --categorical, --numeric and the spectrum, which skip identifier detection.
    explicit_names: set[str]
    vector_col: str | None = None  # the name of a vector or array column that contains all features
    categorical_ids: list[str] = field(default_factory=list)  # integer columns that encode categories
    sample_ids: list[str] = field(default_factory=list)
    # Maps a column name, including the label, to whether the column is numeric, if its type is known.
    is_numeric: dict[str, bool] = field(default_factory=dict)

    @property
    def all_categorical(self) -> list[str]:
        """The columns that are categorical even if their values are numeric."""
        return [*self.categorical, *self.categorical_ids]

    @property
    def untyped(self) -> list[str]:
        """The `scalar` columns that neither --categorical nor --numeric names."""
        typed_names = {*self.categorical, *self.numeric}
        return [name for name in self.scalar if name not in typed_names]

    def drop_columns(self, names: Sequence[str], reason: str) -> None:
        """Remove `names` from `scalar`, and print them with `reason`."""
        if names:
            print_dropped_columns(names, reason)
            self.scalar = [name for name in self.scalar if name not in names]


def select_feature_columns(table: Table, reserved: Sequence[str], args: Namespace) -> FeatureColumns:
    """Return the candidate feature columns of `table`, excluding the `reserved` ones such as the label."""
    excluded = {*reserved, *table.match_columns(args.exclude)}
    categorical = [name for name in table.match_columns(args.categorical) if name not in excluded]
    numeric = table.match_columns(args.numeric)
    explicit_names = [*table.match_columns(args.features), *categorical, *numeric]
    columns = table.find_fields(
        [name for name in (explicit_names if args.features else table.columns) if name not in excluded]
    )
    if vector_cols := [column.name for column in columns if column.type_name == "vector"]:
        if len(columns) > 1:
            raise InputError(
                f"Column {vector_cols[0]!r} is a vector of features, which cannot be combined with other columns. "
                f"Pass --features {vector_cols[0]} or --exclude {vector_cols[0]}."
            )
        return FeatureColumns([], [], set(), set(), vector_cols[0])
    scalar_names = []
    for column in columns:
        if column.type_name in _FEATURE_TYPES or (
            column.name in categorical and column.type_name not in _NESTED_TYPES
        ):
            scalar_names.append(column.name)
        else:
            print_dropped_columns([column.name], f"a {column.type_name} is neither a number nor a category")
    # Fold assignment depends on the feature order, so sort the names to be independent of the column order.
    scalar_names.sort(key=get_sort_key)
    return FeatureColumns(
        scalar_names, categorical, set(numeric), set(explicit_names), is_numeric=dict.fromkeys(numeric, True)
    )


def get_feature_types(
    columns: FeatureColumns, source: TableProfile, other_profiles: Sequence[TableProfile]
) -> tuple[dict[str, bool], dict[str, list[str]]]:
    """Return whether each usable column is numeric, and the unusable columns by the reason for dropping them."""
    is_numeric, dropped = {}, defaultdict(list)
    categorical_names = set(columns.all_categorical)
    for name in columns.scalar:
        is_numeric_column = name not in categorical_names and (
            name in columns.numeric
            or any(
                table.has_numeric_values(name) for table in [source, *other_profiles] if name in table.labeled
            )
        )
        if reason := _get_drop_reason(name, source, is_numeric_column, name in columns.categorical):
            dropped[reason].append(name)
        else:
            is_numeric[name] = is_numeric_column
    return is_numeric, dropped


def print_dropped_columns(names: Sequence[str], reason: str) -> None:
    print(f"Left out {format_name_list(names)}: {reason}.")


def print_features(encoder: TableEncoder) -> None:
    descriptions = [f"numeric {format_name_list(list(encoder.means))}"] if encoder.means else []
    descriptions += [f"categorical {format_name_list(list(encoder.shares))}"] if encoder.shares else []
    print(f"{format_count(len(encoder.featureNames), 'feature')}: {'; '.join(descriptions)}.")
    for name, frequencies in encoder.shares.items():
        if near_duplicates := find_near_duplicates(list(frequencies)):
            print(
                f"In {name!r}, {format_name_list(near_duplicates)} are different categories. "
                "If they are the same, use one spelling."
            )


def find_unseen_majority(labeled: ColumnProfile, target: ColumnProfile) -> Counter[str] | None:
    """Return the counts of the categories of `target` that `labeled` lacks, or None unless most rows have one."""
    unseen_counts = count_unseen_categories(target.string_counts, count_categories(labeled.string_counts))
    return unseen_counts if 2 * unseen_counts.total() > target.row_count else None


def describe_new_categories(
    names: Iterable[str], source: TableProfile, other_profiles: Sequence[TableProfile]
) -> str:
    """Return a sentence for each column in which most target rows have a category that no labeled row has."""
    sentences = []
    for name in names:
        target = get_target_profile(name, source, other_profiles)
        if unseen_counts := find_unseen_majority(source.labeled[name], target):
            sentences.append(
                f"In {name!r}, {unseen_counts.total():,} of the {format_count(target.row_count, 'target row')} "
                f"have a category that no labeled row has ({format_name_list(list(unseen_counts), 3)}). "
                "Its effect is unknown, and no distance shows it. "
            )
    return "".join(sentences)


def _get_drop_reason(
    name: str, source: TableProfile, is_numeric: bool, is_declared_categorical: bool
) -> str | None:
    """Return why column `name` cannot be a feature, or None if it can."""
    labeled = source.labeled[name]
    category_counts = count_categories(labeled.string_counts)
    if not labeled.numeric_count + labeled.infinity_count and all(
        map(source.table.notation.is_missing_text, category_counts)
    ):
        return "empty on the labeled rows"
    if is_numeric:
        return None
    if len(category_counts) == 1:
        return "the same text on all labeled rows"
    if is_declared_categorical:
        return (
            f"more than {MAX_DISTINCT_STRINGS:,} categories"
            if len(category_counts) > MAX_DISTINCT_STRINGS
            else None
        )
    if len(category_counts) > min(_MAX_CATEGORIES, max(2, labeled.row_count / 2)):
        return "too many distinct values to one-hot encode, unless --categorical names it"
    return None
