"""Select rows to label, for `S2NetSearchModel.suggest`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.data.folds import NO_GROUP
from s2spark.core.diagnostics.active_learning import (
    MAX_SUGGESTED_ROWS,
    ActiveLearner,
    allocate_counts,
    rank_choices,
)
from s2spark.exceptions import InputError, warn
from s2spark.search_result import SearchResult
from s2spark.spark.active_learning import fetch_rows_by_key, select_from_pools
from s2spark.spark.columns import has_column, select_group_key, select_label
from s2spark.spark.input_columns import BatchReader
from s2spark.spark.progress import report_progress
from s2spark.tuning.inference_input import (
    count_domains,
    get_domain_models,
    get_group_column,
    require_known_domains,
)
from s2spark.tuning.search_params import SearchParams, forward_columns


def suggest_rows(
    params: SearchParams, result: SearchResult, rows: DataFrame, suggestion_count: int, per_domain: bool
) -> DataFrame:
    """Return `suggestion_count` of the unlabeled `rows`, best first: in total, or for each domain if `per_domain`."""
    if (
        isinstance(suggestion_count, bool)
        or not isinstance(suggestion_count, Integral)
        or not 1 <= suggestion_count <= MAX_SUGGESTED_ROWS
    ):
        raise InputError(
            f"The number of rows to suggest must be from 1 to {MAX_SUGGESTED_ROWS:,}, not {suggestion_count!r}."
        )
    model, rows = result.require_fitted_model("suggest"), _select_unlabeled_rows(params, result, rows)
    with report_progress(rows.sparkSession, "suggest") as progress:
        domains = count_domains(params, result, model, rows)
        inputs = replace(domains.inputs, group=get_group_column(params, rows))
        if inputs.domain and params.getHandleInvalid() == "error":
            require_known_domains(result, inputs.domain, domains.counts)
        sizes = domains.sizes
        requested_counts = (
            dict.fromkeys(sizes, suggestion_count) if per_domain else allocate_counts(sizes, suggestion_count)
        )
        unshifted_keys = {
            key for key, shift in zip(model.keys, model.table["shift"], strict=True) if shift == "none"
        }
        learners = {
            key: ActiveLearner(
                model.source, model.labeled, model.reference, *domain_model, key not in unshifted_keys
            )
            for key, domain_model in get_domain_models(model, sizes).items()
        }
        progress.start_step("choosing rows")
        reader = BatchReader(inputs, result.best.numFeatures, result.positions)
        expected_count = suggestion_count * (len(sizes) if per_domain else 1)
        row_keys = _select_row_keys(rows, reader, learners, sizes, requested_counts, expected_count)
        if len(row_keys) < expected_count:
            warn(
                f"Only {len(row_keys):,} rows can be suggested. The others are corrupt, duplicates or already labeled."
            )
        progress.start_step("fetching the rows", remaining=0)
        return fetch_rows_by_key(rows, inputs, row_keys)


def _select_row_keys(
    rows: DataFrame,
    reader: BatchReader,
    learners: Mapping[DomainKey, ActiveLearner],
    row_counts: Mapping[DomainKey, int],
    max_counts: Mapping[DomainKey, int],
    total_count: int,
) -> list[int]:
    """Return the keys of the best `total_count` rows, with at most `max_counts` of each domain and one of each group.

    A domain whose groups were selected in other domains is asked for twice as many candidates, in another pass.
    """
    choices, requested_counts, pending_counts = {}, dict(max_counts), dict(max_counts)
    while True:
        choices.update(select_from_pools(rows, reader, learners, pending_counts))
        ranked = rank_choices(choices, row_counts, max_counts)
        selected_counts = Counter(domain for domain, _ in ranked)
        pending_counts = {
            domain: min(2 * len(keys), MAX_SUGGESTED_ROWS)
            for domain, (keys, _, _) in choices.items()
            if selected_counts[domain] < max_counts[domain]
            and len(keys) == requested_counts[domain] < MAX_SUGGESTED_ROWS
        }
        if len(ranked) >= total_count or not pending_counts:
            return [key for _, key in ranked[:total_count]]
        requested_counts |= pending_counts


def _select_unlabeled_rows(params: SearchParams, result: SearchResult, rows: DataFrame) -> DataFrame:
    """Return the unlabeled `rows` whose group has no labeled row."""
    best = forward_columns(params, result.best)
    if not has_column(rows, best.getLabelCol()):
        return rows
    unlabeled_col = name if (name := best.getUnlabeledCol()) and has_column(rows, name) else None
    is_unlabeled = select_label(rows, best.getLabelCol(), unlabeled_col).isNull()
    unlabeled = rows.where(is_unlabeled)
    if group_col := get_group_column(params, rows):
        group_key = F.nullif(select_group_key(rows, group_col, "groupCol"), F.lit(NO_GROUP))
        labeled_groups = rows.where(~is_unlabeled).select(group_key.alias("s2spark_labeled_group"))
        unlabeled = unlabeled.join(labeled_groups, group_key == F.col("s2spark_labeled_group"), "left_anti")
    if unlabeled.isEmpty():
        raise InputError(f"No row lacks a label in '{best.getLabelCol()}', so there is none to suggest.")
    return unlabeled
