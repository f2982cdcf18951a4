"""The `--domain` and `--pair` columns: build keys, detect a candidate for the domain, and print the domains."""

from __future__ import annotations

import re
from collections.abc import Sequence

import pandas as pd
from pyspark.sql import DataFrame

from s2spark import S2NetSearchModel
from s2spark.cli.features import find_unseen_majority
from s2spark.core.limits import MAX_DOMAINS
from s2spark.exceptions import InputError, format_name_list
from s2spark.spark.domain_keys import select_domain_key
from s2spark.table import TableEncoder
from s2spark.table.categories import count_categories
from s2spark.table.column_profile import MAX_DISTINCT_STRINGS
from s2spark.table.profiling import TableProfile, get_target_profile, profile_table
from s2spark.table.source import Table

DOMAIN = "s2spark_domain"
# A column with fewer rows per distinct value is treated as an identifier or free text, not as a domain.
_MIN_ROWS_PER_DOMAIN = 5
# With more candidate integer columns, the columns are treated as shifted features, not as domains.
_MAX_INTEGER_CANDIDATES = 5
_DOMAIN_NAME = re.compile(
    "(?i)(?<![a-z])(inst(rument)?|spectrometer|device|machine|sensor|serial|batch)(?![a-z])"
)
_MAX_PRINTED_DOMAINS = 20


def find_pair_column(
    name: str | None, tables: Sequence[Table], labels: Sequence[str], domain: str | None
) -> str | None:
    """Return the column that `--pair` names, with its spelling in the first of `tables` that has it."""
    if not name:
        return None
    if not domain:
        raise InputError("--pair needs --domain, which identifies the instrument of each row. Add it.")
    table = next((table for table in tables if table.filter_present([name])), tables[0])
    column = table.find_column(name)
    if column.lower() in (name.lower() for name in (*labels, domain)):
        raise InputError(
            f"--pair names {column!r}, the label or the domain. Name a column of sample identifiers."
        )
    return column


def print_domain_candidates(
    names: Sequence[str],
    encoder: TableEncoder,
    source: TableProfile,
    other_profiles: Sequence[TableProfile],
) -> None:
    """Print the low-cardinality columns in `names` that may identify domains.

    Such a column is not a feature, is named like an instrument, or has mostly unseen values in the target.
    """
    candidates = [
        name
        for name in names
        if name not in encoder.means
        and _may_identify_domains(name, source, other_profiles, name in encoder.shares)
    ]
    integer_names = [name for name in encoder.means if _may_be_integer_domain(name, source, other_profiles)]
    # The first profile has no value counts for numeric columns, so `integer_names` are profiled again.
    if 0 < len(integer_names) <= _MAX_INTEGER_CANDIDATES:
        source = profile_table(source.table, integer_names, integer_names, list(source.label_profiles))
        other_profiles = [
            profile_table(profile.table, integer_names, integer_names) for profile in other_profiles
        ]
        candidates += [
            name
            for name in integer_names
            if _may_identify_domains(name, source, other_profiles, is_feature=True)
        ]
    if candidates:
        print(
            f"{format_name_list(candidates)} may identify instruments, sites or batches. If so, "
            f"pass --domain {candidates[0]!r} to give each its own model."
        )


def _may_identify_domains(
    name: str, source: TableProfile, other_profiles: Sequence[TableProfile], is_feature: bool
) -> bool:
    target = get_target_profile(name, source, other_profiles)
    labeled = source.labeled[name]
    category_counts = count_categories(labeled.string_counts + target.string_counts)
    is_distinctive = _DOMAIN_NAME.search(name) or find_unseen_majority(labeled, target)
    is_low_cardinality = (
        1
        < len(category_counts)
        <= min(MAX_DISTINCT_STRINGS, sum(category_counts.values()) / _MIN_ROWS_PER_DOMAIN)
    )
    return bool(target.string_counts and is_low_cardinality and (is_distinctive or not is_feature))


def _may_be_integer_domain(name: str, source: TableProfile, other_profiles: Sequence[TableProfile]) -> bool:
    labeled, target = source.labeled[name], get_target_profile(name, source, other_profiles)
    if not target.numeric_count or labeled.non_integer_count or target.non_integer_count:
        return False
    return (
        bool(_DOMAIN_NAME.search(name))
        or not labeled.min_value <= target.total / target.numeric_count <= labeled.max_value
    )


def find_unseen_domains(model: S2NetSearchModel, rows: DataFrame, name: str) -> list[str]:
    """Return the sorted keys in column `name` of `rows` that `model` has not been adapted to."""
    known_keys = model.fittedModel.keys
    key_rows = (
        rows.select(select_domain_key(rows, name, known_keys)).distinct().limit(MAX_DOMAINS + 1).collect()
    )
    return sorted(key or "" for key in {key for (key,) in key_rows}.difference(known_keys))


def print_domains(model: S2NetSearchModel) -> None:
    """Print the model's domains, in descending order of distance from the source."""
    table = model.fittedModel.domain_table.sort_values("distance", ascending=False, kind="stable")
    names = ["domain", "numLabeled", "numUnlabeled", "distance", "shift", "corrections", "estimatedError"]
    if table["numStandards"].any():
        names.insert(names.index("distance"), "numStandards")
    # The source's distance from itself is a rounding error such as 8.8e-14.
    print_domain_table(table[names].round({"distance": 6}), "with smaller distances")


def print_domain_table(table: pd.DataFrame, truncation_note: str) -> None:
    """Print the first rows of `table`, then the count of the others with `truncation_note`."""
    printed_rows = table[:_MAX_PRINTED_DOMAINS].assign(
        domain=[repr(key)[:40] for key in table["domain"][:_MAX_PRINTED_DOMAINS].fillna("")]
    )
    printed_rows = printed_rows.drop(columns=["domain"] if table["domain"].isna().all() else [])
    print(
        printed_rows.mask(printed_rows.isna()).to_string(
            index=False, float_format="{:.3g}".format, na_rep="-"
        )
    )
    if len(table) > _MAX_PRINTED_DOMAINS:
        print(f"... and {len(table) - _MAX_PRINTED_DOMAINS:,} {truncation_note}.")
