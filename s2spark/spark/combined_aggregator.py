"""Run the aggregators of several fits on the same Arrow batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from s2spark.core.arrays import Array
from s2spark.core.coroutines import Coroutine, Suspend
from s2spark.core.data.folds import NO_FOLD
from s2spark.core.data.shared_moments import SharedMoments
from s2spark.core.data.training import LABELED, UNLABELED
from s2spark.spark.aggregate import Aggregator, Totals
from s2spark.spark.aggregators import STATISTICS, RowAggregator
from s2spark.spark.first_pass import NarrowCollector, NarrowFirstPass
from s2spark.spark.input_columns import ParsedBatch, ParsedFeatures, RowStatistics
from s2spark.spark.messages import Partials

# The request that an aggregator coroutine yields for input. All other requests are partial aggregates.
_NEXT_BATCH = "next batch"


@dataclass(frozen=True)
class Member:
    """One fit's aggregator, and the names of its columns in a combined batch."""

    aggregator: RowAggregator
    struct_name: str  # the name of the struct column that contains the aggregator's scalar columns
    # The name of the boolean column that filters the aggregator's rows; None for all rows.
    flag_name: str | None


class CombinedAggregator(Aggregator):
    """Returns the partial aggregates of all `members`, under the keys (member index, key)."""

    def __init__(self, members: Sequence[Member], feature_columns: Sequence[str]) -> None:
        self._members, self._feature_columns = members, feature_columns
        classes = dict.fromkeys(cls for member in members for cls in member.aggregator.partial_classes)
        self.partial_classes = tuple(classes)  # type: ignore[misc]
        self.collects_rows = members[0].aggregator.collects_rows  # type: ignore[misc]

    def aggregate_partition(self, batches: Iterator[pa.RecordBatch]) -> Partials:
        first_passes = [
            member.aggregator
            for member in self._members
            if isinstance(member.aggregator, NarrowFirstPass) and not member.flag_name
        ]
        if len(first_passes) == len(self._members) > 1:
            return self._run_first_passes(first_passes, batches)
        return self._run_coroutines(batches)

    def split_totals(self, totals: dict[Any, Any]) -> list[Totals]:
        """Return the totals of each member, as its aggregator alone would give them."""
        by_member: list[Totals] = [{} for _ in self._members]
        for (index, key), total in totals.items():
            by_member[index][key] = total
        return by_member

    def _run_coroutines(self, batches: Iterator[pa.RecordBatch]) -> Partials:
        """Pass each batch to every member in turn, so that only one batch is in memory."""
        with ExitStack() as cleanup:
            coroutines = []
            for index, member in enumerate(self._members):
                coroutines.append(Coroutine(partial(_run_aggregator, member.aggregator)))
                cleanup.callback(coroutines[index].close)
                yield from _receive_partials(index, coroutines[index])
            for batch in batches:
                for index, member in enumerate(self._members):
                    if len(rows := self._select_member(batch, member)):
                        coroutines[index].resume(rows)
                        yield from _receive_partials(index, coroutines[index])
            for index, coroutine in enumerate(coroutines):
                coroutine.resume(None)
                yield from _receive_partials(index, coroutine)

    def _run_first_passes(
        self, first_passes: Sequence[NarrowFirstPass], batches: Iterator[pa.RecordBatch]
    ) -> Partials:
        """Parse and hash the features once, and compute their moments once for the rows that allow it."""
        feature_count = first_passes[0].reader.feature_count
        statistics = [RowStatistics() for _ in first_passes]
        collectors = list(map(NarrowCollector, first_passes, statistics))
        shared_moments = SharedMoments(feature_count, len(collectors))
        for batch in batches:
            features = ParsedFeatures.from_batch(batch, feature_count)
            parsed_batches = [
                collector.read_batch(self._select_member(batch, member), features)
                for collector, member in zip(collectors, self._members, strict=True)
            ]
            is_remaining = ~_share_rows(shared_moments, collectors, parsed_batches)
            for index, (collector, parsed) in enumerate(zip(collectors, parsed_batches, strict=True)):
                yield from _prefix_keys(index, collector.add_rows(parsed, is_remaining))
        for index, fold, moments in shared_moments.pop_moments():
            collectors[index].add_moments(UNLABELED if fold == NO_FOLD else LABELED, max(fold, 0), moments)
        for index, collector in enumerate(collectors):
            yield from _prefix_keys(index, collector.pop_partials())
            yield (index, STATISTICS), statistics[index]

    def _select_member(self, batch: pa.RecordBatch, member: Member) -> pa.RecordBatch:
        """Return the batch that `member` would receive in a scan of its own."""
        scalars = batch[member.struct_name]
        rows = pa.record_batch(
            [*(batch[name] for name in self._feature_columns), *scalars.flatten()],
            names=[*self._feature_columns, *(field.name for field in scalars.type)],
        )
        if not member.flag_name or batch[member.flag_name].true_count == len(batch):
            return rows
        return rows.filter(batch[member.flag_name])


def _share_rows(
    shared_moments: SharedMoments, collectors: Sequence[NarrowCollector], batches: Sequence[ParsedBatch]
) -> Array:
    """Add to `shared_moments` the rows of which every collector needs only moments, and return their mask."""
    features = batches[0].block.features
    if sparse.issparse(features):
        return np.zeros(features.shape[0], bool)
    masks = np.array(list(map(NarrowCollector.find_summarized_rows, collectors, batches)))
    is_labeled, is_unlabeled = masks[:, 0], masks[:, 1]
    return shared_moments.add_rows(
        features,
        np.array([parsed.block.labels for parsed in batches]),
        np.where(is_labeled, [parsed.block.folds for parsed in batches], NO_FOLD),
        (is_labeled | is_unlabeled).all(axis=0),
    )


def _run_aggregator(aggregator: RowAggregator, suspend: Suspend) -> None:
    def request_batches() -> Iterator[pa.RecordBatch]:
        while (batch := suspend(_NEXT_BATCH)) is not None:
            yield batch

    for key_and_partial in aggregator.aggregate_partition(request_batches()):
        suspend(key_and_partial)


def _receive_partials(index: int, coroutine: Coroutine[None]) -> Partials:
    """Yield the partial aggregates of member `index`, until it requests a batch or finishes."""
    while isinstance(request := coroutine.receive_request(), tuple):
        yield (index, request[0]), request[1]
        coroutine.resume()
    if request is None:
        coroutine.outcome.result()  # raises the aggregator's error, if any


def _prefix_keys(index: int, partials: Partials) -> Partials:
    return (((index, key), value) for key, value in partials)
