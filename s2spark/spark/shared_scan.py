"""Run several fits on one DataFrame in lockstep, so that one scan serves a pass of each.

Each fit is a coroutine that runs the same code as it would alone, and suspends at `InputRows.aggregate`. When all are
suspended or finished, one Spark job sends the features to Python once, with a struct of each fit's other columns.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeVar

from pyspark import inheritable_thread_target
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from s2spark.core.coroutines import Coroutine, Suspend
from s2spark.exceptions import InputError
from s2spark.spark.aggregate import Finalize, Totals, aggregate
from s2spark.spark.batches import limit_batch_size
from s2spark.spark.combined_aggregator import CombinedAggregator, Member
from s2spark.spark.input_columns import InputColumns
from s2spark.spark.input_rows import InputRows, PassRequest, SharedScan, cache_on_disk, use_shared_scan
from s2spark.spark.messages import RowsChangedError
from s2spark.spark.progress import report_progress
from s2spark.spark.session import is_classic, is_spark_3
from s2spark.spark.vectors import FeaturesColumn

T = TypeVar("T")

# Limits per shared scan, because the driver and each task store the aggregates of all fits simultaneously.
_MAX_FITS_PER_SCAN = 8
_MAX_BYTES_PER_SCAN = 2**29
_MAX_FETCHES_PER_JOB = 3  # this multiple of `fetch_bytes` stays below the default spark.driver.maxResultSize


def run_with_shared_scans(
    spark: SparkSession, title: str, fits: Mapping[str, Callable[[], T]]
) -> dict[str, T]:
    """Return the result of each of `fits`, which are keyed by label. An `InputError` is prefixed with its label."""
    labels = list(fits)
    results: dict[str, T] = {}
    for start in range(0, len(labels), _MAX_FITS_PER_SCAN):
        group = {label: fits[label] for label in labels[start : start + _MAX_FITS_PER_SCAN]}
        results |= _run_in_lockstep(spark, title, group)
    return results


def _run_in_lockstep(spark: SparkSession, title: str, fits: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    def run_fit(fit: Callable[[], T], suspend: Suspend) -> T:
        with use_shared_scan(SharedScan(suspend, len(fits))):
            return fit()

    with report_progress(spark, title) as progress, ExitStack() as resources:
        scanner = _Scanner(resources)
        coroutines: dict[str, Coroutine[T]] = {}
        for label, fit in fits.items():
            coroutines[label] = Coroutine(_inherit_thread_state(spark, partial(run_fit, fit)))
            resources.callback(coroutines[label].close)
        running = list(fits)
        while running:
            received = {label: coroutines[label].receive_request() for label in running}
            requests = {label: request for label, request in received.items() if request is not None}
            for label in running:
                if label not in requests:
                    # Re-raises this fit's exception, which aborts the other fits.
                    _get_result(label, coroutines[label])
            for labels in _group_requests(requests):
                progress.start_step(f"reading the rows for {', '.join(labels)}")
                try:
                    all_totals = scanner.run_passes([requests[label] for label in labels])
                except RowsChangedError as error:  # forwarded to each fit, which may retry
                    for label in labels:
                        coroutines[label].throw(error)
                else:
                    for label in labels:
                        coroutines[label].resume(all_totals.pop(0))
            running = list(requests)
        return {label: _get_result(label, coroutine) for label, coroutine in coroutines.items()}


def _get_result(label: str, coroutine: Coroutine[T]) -> T:
    try:
        return coroutine.outcome.result()
    except InputError as error:
        raise InputError(f"Label {label!r}: {error}") from error


def _inherit_thread_state(spark: SparkSession, function: Callable[[Suspend], T]) -> Callable[[Suspend], T]:
    """Return `function` with this thread's job group, job tags and context variables, to run in another thread."""
    context = copy_context()

    def target(suspend: Suspend) -> T:
        return context.run(function, suspend)

    if is_classic(spark) and is_spark_3(spark):
        return inheritable_thread_target(target)
    return inheritable_thread_target(spark)(target)


def _group_requests(requests: Mapping[str, PassRequest]) -> Iterator[list[str]]:
    """Yield the labels of each set of `requests` that one Spark job can serve."""
    groups = defaultdict(list)
    for label, request in requests.items():
        rows = request.rows
        source = id(rows.dataset), rows.inputs.features, rows.cached_rows is None, rows.partition_count
        groups[source, request.finalize is None, request.aggregator.collects_rows].append(label)
    for labels in groups.values():
        size = max(1, _MAX_BYTES_PER_SCAN // max(1, *(requests[label].nbytes for label in labels)))
        yield from (labels[start : start + size] for start in range(0, len(labels), size))


@dataclass(frozen=True)
class _CombinedRows:
    """The flat `feature_columns`, and for each fit a struct of its other input columns."""

    frame: DataFrame
    feature_columns: list[str]
    struct_names: dict[InputColumns, str]

    @classmethod
    def from_rows(cls, all_rows: Sequence[InputRows]) -> _CombinedRows:
        dataset, features_col = all_rows[0].dataset, all_rows[0].inputs.features
        names = {rows.inputs: f"inputs_{index}" for index, rows in enumerate(all_rows)}
        frame = dataset.select(
            *FeaturesColumn.from_frame(dataset, features_col).to_flat_columns(),
            *(F.struct(*inputs.build_scalar_columns(dataset)).alias(name) for inputs, name in names.items()),
        )
        return cls(frame, frame.columns[: -len(names)], names)

    def select_rows(self, all_rows: Sequence[InputRows]) -> tuple[DataFrame, list[str | None]]:
        """Return the union of `all_rows`, and the name of the flag column of each, or None if it has all rows."""
        columns = [*self.feature_columns, *dict.fromkeys(self.struct_names[rows.inputs] for rows in all_rows)]
        frame = self.frame.select(columns)
        flags = [
            None if rows.condition is None else f"is_selected_{index}" for index, rows in enumerate(all_rows)
        ]
        for rows, flag in zip(all_rows, flags, strict=True):
            if flag and rows.condition is not None:
                with_fields = frame.select("*", f"{self.struct_names[rows.inputs]}.*")
                frame = with_fields.select(*columns, F.coalesce(rows.condition, F.lit(False)).alias(flag))
                columns.append(flag)
        if all(flags):
            frame = frame.where(reduce(operator.or_, map(F.col, filter(None, flags))))
        return frame, flags


class _Scanner:
    """Runs the combined passes. Its caches last until `resources` is closed."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources
        self._caches: dict[InputRows, _CombinedRows] = {}

    def run_passes(self, requests: Sequence[PassRequest]) -> list[Totals]:
        """Return the totals of each of `requests`, from one scan of the dataset or of each cache."""
        all_rows = [request.rows for request in requests]
        if all_rows[0].cached_rows is None:
            return _run_combined_pass(_CombinedRows.from_rows(all_rows), requests)
        sources = [rows.cached_rows for rows in all_rows if rows.cached_rows]
        if uncached := [rows for rows in sources if rows not in self._caches]:
            self._cache_rows(uncached, all_rows[0].values_per_row)
        indices_by_cache = defaultdict(list)
        for index, rows in enumerate(sources):
            indices_by_cache[id(self._caches[rows])].append(index)
        totals: dict[int, Totals] = {}
        for indices in indices_by_cache.values():
            cache, selected = self._caches[sources[indices[0]]], [requests[index] for index in indices]
            totals |= zip(indices, _run_combined_pass(cache, selected), strict=True)
        return [totals[index] for index in range(len(requests))]

    def _cache_rows(self, all_rows: Sequence[InputRows], values_per_row: int) -> None:
        combined = _CombinedRows.from_rows(all_rows)
        frame = combined.select_rows(all_rows)[0].select(combined.frame.columns)
        frame = self._resources.enter_context(cache_on_disk(frame, values_per_row))
        self._caches |= dict.fromkeys(
            all_rows, _CombinedRows(frame, combined.feature_columns, combined.struct_names)
        )


def _run_combined_pass(source: _CombinedRows, requests: Sequence[PassRequest]) -> list[Totals]:
    first = requests[0]
    frame, flags = source.select_rows([request.rows for request in requests])
    members = [
        Member(request.aggregator, source.struct_names[request.rows.inputs], flag)
        for request, flag in zip(requests, flags, strict=True)
    ]
    aggregator = CombinedAggregator(members, source.feature_columns)
    finalizers = [request.finalize for request in requests if request.finalize]
    nbytes, fetch_bytes = sum(request.nbytes for request in requests), first.fetch_bytes
    if nbytes <= fetch_bytes:
        # Partial aggregates that each fit alone would collect directly should not need a merge stage together.
        fetch_bytes *= min(len(requests), _MAX_FETCHES_PER_JOB)
    # On Spark 3 the batch size limit is a session setting, which the suspended fits have already reduced.
    with limit_batch_size(frame, first.aggregator.reader.feature_count, values_per_row=1):
        totals = aggregate(
            frame.coalesce(partition_count) if (partition_count := first.rows.partition_count) else frame,
            aggregator,
            nbytes,
            fetch_bytes=fetch_bytes,
            finalize=partial(_finalize_total, finalizers) if finalizers else None,
            key_count=sum(request.key_count for request in requests),
        )
    return aggregator.split_totals(totals)


def _finalize_total(finalizers: Sequence[Finalize], key: tuple[int, Any], total: Any) -> Any:
    member_index, member_key = key
    return finalizers[member_index](member_key, total)
