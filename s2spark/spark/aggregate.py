"""Run an `Aggregator` on each partition, merge the partial aggregates in a tree, and collect the totals.

After losing an executor, Spark reruns some tasks and combines their output with what remains of the first run. So the
merge order is fixed, and no field of a row is random. The input rows may still arrive in another order, so each task
also sends a manifest of its checksums, and the driver accepts only totals that match the manifests.
"""

from __future__ import annotations

import itertools
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, ClassVar

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from s2spark.core.limits import LIMITS
from s2spark.spark.array_bytes import pack_values, unpack_values
from s2spark.spark.batches import coalesce_batches
from s2spark.spark.messages import (
    MANIFEST,
    MESSAGE_SCHEMA,
    ROW_BYTES,
    ROW_COUNT,
    Codec,
    Message,
    PartialKey,
    Partials,
    RowsChangedError,
    decode_key,
)
from s2spark.spark.private_api import collect_batches, get_partition_count
from s2spark.spark.serialization import serialize_task
from s2spark.spark.session import cache_frame, count_tasks, get_core_count, is_cached

Totals = dict[PartialKey, Any]
Finalize = Callable[[Any, Any], Any]  # maps a key and its total to the result

_MERGE_ORDER = ("key", "sender", "sequence")
FAN_IN = 32  # a partition count above this limit adds an intermediate merge stage
_BRANCH_COUNT = 16
# Matches DAGScheduler's abort messages for a failed rollback after an indeterminate map stage is rerun.
_ROLLBACK_ABORT = re.compile(
    "with indeterminate (output|results)|cannot rollback|rollback failed due to|due to indeterminate rollback",
    re.IGNORECASE,
)


class Aggregator(ABC):
    """The executors' side of one pass. Partial aggregates that have equal keys are merged with `+`."""

    partial_classes: ClassVar[tuple[type, ...]] = ()  # the s2spark classes that occur in partials and results
    # If True, each key is unique to one partition, so the merge stage is skipped.
    collects_rows: ClassVar[bool] = False

    @abstractmethod
    def aggregate_partition(self, batches: Iterator[pa.RecordBatch]) -> Partials:
        """Return or yield (key, partial aggregate) pairs. Each is sent when it is yielded, and a key may recur."""


def aggregate(
    frame: DataFrame,
    aggregator: Aggregator,
    nbytes: int,
    *,
    fetch_bytes: int = LIMITS.fetch_bytes,
    finalize: Finalize | None = None,
    key_count: int = 1,
) -> Totals:
    """Run one pass over `frame`, and return the total of each key. `nbytes` estimates the size of the result.

    With `finalize`, each of about `key_count` keys is merged in one task, which returns `finalize(key, total)`.
    It is not a method of `aggregator`, so that each stage is sent only the data that it uses.
    """
    if not (finalize or aggregator.collects_rows):
        return aggregate_lazily(frame, aggregator, nbytes, fetch_bytes).collect()
    codec = Codec(aggregator.partial_classes)
    partials = _map_partitions(frame, aggregator, codec)
    if finalize:
        task_count = count_tasks(key_count, get_core_count(frame.sparkSession))
        partials = _merge_partials(partials.repartition(task_count, "key"), codec, finalize)
    return _Collector(codec, nbytes, fetch_bytes, not aggregator.collects_rows).collect(partials)


def aggregate_lazily(
    frame: DataFrame, aggregator: Aggregator, nbytes: int, fetch_bytes: int = LIMITS.fetch_bytes
) -> PartialAggregates:
    """Return the query of `aggregate` up to its last merge, for a caller that also reads the partials in tasks."""
    codec = Codec(aggregator.partial_classes)
    partition_count = get_partition_count(frame)
    partials = _map_partitions(frame, aggregator, codec)
    if partition_count is None or partition_count > FAN_IN:
        partials = partials.repartition("key", F.col("sender") % _BRANCH_COUNT)
        partition_count = _BRANCH_COUNT
        # Coalesce explicitly, because Spark does not coalesce empty partitions in a cached plan.
        if core_count := get_core_count(frame.sparkSession):
            partials, partition_count = partials.coalesce(core_count), min(partition_count, core_count)
        partials = _merge_partials(partials, codec)
    return PartialAggregates(partials, codec, partition_count, nbytes, fetch_bytes)


def add_partial(totals: dict[Any, Any], key: PartialKey, partial: Any) -> None:
    """Add `partial` to `totals[key]`, in place. A new key starts at `partial`."""
    totals[key] = totals[key] + partial if key in totals else partial


def sum_by_key(partials: Partials) -> Partials:
    """Return one total for each key of `partials`."""
    totals: Totals = {}
    for key, partial in partials:
        add_partial(totals, key, partial)
    return totals.items()


def pop_by_prefix(totals: Totals, *prefix: PartialKey) -> dict[Any, Any]:
    """Remove the totals with the keys `(*prefix, suffix)`, and return them by `suffix`: sorted, with None last."""
    suffixes = [key[-1] for key in totals if isinstance(key, tuple) and key[:-1] == prefix]
    suffixes.sort(key=lambda suffix: (suffix is None, suffix))
    return {suffix: totals.pop((*prefix, suffix)) for suffix in suffixes}


@dataclass(frozen=True)
class PartialAggregates:
    """At most `count` partial results of about `nbytes` each, still on the cluster."""

    frame: DataFrame
    codec: Codec
    count: int
    nbytes: int
    fetch_bytes: int

    @contextmanager
    def cache(self) -> Iterator[PartialAggregates]:
        """Yield a copy that stays cached inside the block."""
        with cache_frame(self.frame, ROW_BYTES // 8, on_disk=self._is_large) as frame:
            yield replace(self, frame=frame)

    def select_by_prefix(self, *prefix: PartialKey) -> DataFrame:
        """Return the rows of the partials whose keys start with `prefix`, for `codec.decode`."""
        return self.frame.where(F.col("key").startswith(json.dumps(prefix).removesuffix("]") + ","))

    def collect(self) -> Totals:
        frame = self.frame
        if self._is_large:
            frame = _merge_partials(frame.repartition("key").coalesce(_BRANCH_COUNT), self.codec)
        return _Collector(self.codec, self.nbytes, self.fetch_bytes, is_order_independent=True).collect(frame)

    @property
    def _is_large(self) -> bool:
        return self.count * self.nbytes > self.fetch_bytes


@dataclass(frozen=True)
class _Collector:
    """Collects large results in small tasks, for the JVM's heap, and several jobs, for spark.driver.maxResultSize."""

    codec: Codec
    nbytes: int
    fetch_bytes: int
    is_order_independent: bool  # whether the totals are independent of the row order, up to rounding error

    def collect(self, partials: DataFrame) -> Totals:
        """Return the verified totals. Retry once if a rerun changed a task's output."""
        try:
            return self._collect_once(partials)
        except Exception as error:
            if not (isinstance(error, RowsChangedError) or is_rollback_abort(error)):
                raise
        # `select("*")` creates a new query, which does not reuse the failed query's shuffle output.
        return self._collect_once(partials.select("*"))

    def _collect_once(self, partials: DataFrame) -> Totals:
        job_count = 1 + self.nbytes // (3 * self.fetch_bytes)
        totals: dict[str, Any] = {}
        manifests: list[Counter[str]] = []
        cache = (
            cache_frame(partials, ROW_BYTES // 8, on_disk=True) if job_count > 1 else nullcontext(partials)
        )
        with cache as frame:
            for job in range(job_count):
                messages = self.codec.unpack(collect_batches(self._select_for_job(frame, job, job_count)))
                merged = _merge_messages(sorted(messages, key=attrgetter(*_MERGE_ORDER)))
                received = {total.key: total for total in merged}
                manifests.append(received.pop(MANIFEST).partial if MANIFEST in received else Counter())
                if any(total.checksum_sum != manifests[-1][key] for key, total in received.items()):
                    raise RowsChangedError
                totals |= {key: total.partial for key, total in received.items()}
            # If `frame` is not cached, each job rereads the rows, possibly in a different order.
            may_differ = job_count > 1 and self.is_order_independent and not is_cached(frame)
        compared_keys = [ROW_COUNT] if may_differ else list(manifests[0])
        for manifest in manifests:
            is_complete = manifest.keys() - {ROW_COUNT} == totals.keys()
            if not is_complete or any(manifest[key] != manifests[0][key] for key in compared_keys):
                raise RowsChangedError
        return {decode_key(key): total for key, total in totals.items()}

    def _select_for_job(self, partials: DataFrame, job: int, job_count: int) -> DataFrame:
        if self.nbytes <= self.fetch_bytes:
            return partials
        is_selected = (F.pmod(F.xxhash64("key"), F.lit(job_count)) == job) | (F.col("key") == MANIFEST)
        task_count = 8 * self.nbytes // job_count // self.fetch_bytes
        return partials.where(is_selected).repartition(task_count, *_MERGE_ORDER, "start")


def is_rollback_abort(error: Exception) -> bool:
    """Return whether Spark aborted the job as a rerun changed a shuffle's output. It has no error class for that."""
    return bool(_ROLLBACK_ABORT.search(str(error)))


def _map_partitions(frame: DataFrame, aggregator: Aggregator, codec: Codec) -> DataFrame:
    """Return the rows of each partition's partial aggregates and of its manifest."""

    def run_task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        manifest: Counter[str] = Counter()
        sequence = itertools.count()

        def count_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
            manifest[ROW_COUNT] += len(batch)
            return batch

        batches = map(count_rows, coalesce_batches(unpack_values(batches)))
        for key, partial in aggregator.aggregate_partition(batches):
            encoded_key = json.dumps(key)
            manifest[encoded_key] += yield from codec.pack(encoded_key, next(sequence), partial)
            del partial  # free the memory before the next partial aggregate is computed
        yield from codec.pack(MANIFEST, next(sequence), manifest)

    return pack_values(frame).mapInArrow(serialize_task(frame.sparkSession, run_task), MESSAGE_SCHEMA)


def _merge_partials(partials: DataFrame, codec: Codec, finalize: Finalize | None = None) -> DataFrame:
    """Merge within partitions. Sorting fixes the order of additions, and keeps one total in memory at a time."""

    def run_task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for total in _merge_messages(codec.unpack(batches)):
            if finalize and total.key != MANIFEST:
                total.partial = finalize(decode_key(total.key), total.partial)
            yield from codec.pack(total.key, 0, total.partial, total.checksum_sum)
            total.partial = None  # free the memory before the next partial aggregate is computed

    task = serialize_task(partials.sparkSession, run_task)
    return partials.sortWithinPartitions(*_MERGE_ORDER, "start").mapInArrow(task, MESSAGE_SCHEMA)


def _merge_messages(messages: Iterable[Message]) -> Iterator[Message]:
    """Yield one total for each run of consecutive `messages` with equal keys."""
    total = None
    for message in messages:
        if total and total.key == message.key:
            total.partial = total.partial + message.partial
            total.checksum_sum += message.checksum_sum
            message.partial = None  # frees the memory before the next message is unpacked
        else:
            if total:
                yield total
            total = message
    if total:
        yield total
