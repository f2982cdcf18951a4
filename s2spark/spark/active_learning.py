"""Sample a candidate pool for each domain, select rows from it in a task, and fetch the selected rows.

A row's key is a hash of its content, so the selection does not depend on the order or partitioning of the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import TimestampType

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.arrays import Array, group_indices
from s2spark.core.data.blocks import Block, stack_blocks
from s2spark.core.data.folds import NO_GROUP
from s2spark.core.data.sampling import DistinctRowSample
from s2spark.core.diagnostics.active_learning import ActiveLearner, compute_pool_size
from s2spark.core.limits import GRAM_FEATURES
from s2spark.spark.aggregate import add_partial
from s2spark.spark.aggregators import RowAggregator
from s2spark.spark.batches import limit_batch_size
from s2spark.spark.by_domain import aggregate_by_domain
from s2spark.spark.columns import quote_name, select_group_key
from s2spark.spark.domain_keys import find_key_indices
from s2spark.spark.input_columns import DOMAIN, BatchReader, InputColumns, RowStatistics
from s2spark.spark.input_rows import InputRows
from s2spark.spark.messages import Partials, RowsChangedError
from s2spark.spark.vectors import FeaturesColumn

_KEY = "s2spark_key"
_BUFFER_VALUES = 2**21  # capacity, in values, of each task's buffer for grouping rows by domain


def select_from_pools(
    frame: DataFrame,
    reader: BatchReader,
    learners: Mapping[DomainKey, ActiveLearner],
    requested_counts: Mapping[DomainKey, int],
) -> dict[DomainKey, tuple[Array, Array, Array]]:
    """Return, for each domain, the selected rows' keys, the error reduction that each achieves, and their groups."""
    domain_keys, inputs = list(requested_counts), reader.inputs
    columns = _select_identifying_columns(frame, inputs)
    rows = frame.select(*columns, F.xxhash64(*columns).alias(_KEY))
    values_per_row = reader.feature_count
    if values_per_row > GRAM_FEATURES and (first_row := rows.selectExpr("array_size(values)").first()):
        # Sparse rows use `GRAM_FEATURES`, so that the pool size is independent of the first row's nonzero count.
        values_per_row = values_per_row if first_row[0] == values_per_row else GRAM_FEATURES
    pool_sizes = {
        key: compute_pool_size(count, values_per_row, len(domain_keys))
        for key, count in requested_counts.items()
    }

    def select_rows(key: DomainKey, pool: DistinctRowSample) -> tuple[Array, Array, Array]:
        indices, reductions = learners[key].choose_rows(
            pool.rows, requested_counts[key], not inputs.keeps_corrupt_rows
        )
        groups = np.full(len(indices), NO_GROUP) if pool.rows.groups is None else pool.rows.groups[indices]
        return pool.keys[indices], reductions, groups

    with limit_batch_size(rows, reader.feature_count, values_per_row):
        result_bytes = 24 * sum(requested_counts.values())
        selections = aggregate_by_domain(
            InputRows(frame, inputs, rows),
            _PoolAggregator(reader, pool_sizes),
            select_rows,
            len(domain_keys),
            result_bytes,
        )
    return {key: selections[key] for key in domain_keys if key in selections}


def fetch_rows_by_key(frame: DataFrame, inputs: InputColumns, row_keys: Sequence[int]) -> DataFrame:
    """Return one row of `frame` for each of `row_keys`, in order, as a local DataFrame that does not reread `frame`."""
    spark = frame.sparkSession
    ranks = spark.createDataFrame(list(enumerate(row_keys)), f"rank int, {_KEY} long")
    # Python's naive datetimes are ambiguous in the repeated hour at the end of daylight saving time.
    timestamp_columns = [field.name for field in frame.schema if isinstance(field.dataType, TimestampType)]
    keyed = frame.withColumns(
        {_KEY: F.xxhash64(*_select_identifying_columns(frame, inputs))}
        | {name: F.unix_micros(quote_name(name)) for name in timestamp_columns}
    )
    ranked_rows = (
        keyed.select(_KEY, F.struct("*").alias("row"))
        .join(F.broadcast(ranks), _KEY)
        .groupBy("rank")
        .agg(F.min_by("row", F.xxhash64(F.col("row").cast("string"))))
        .collect()
    )
    if len(ranked_rows) < len(row_keys):
        raise RowsChangedError
    result = spark.createDataFrame(
        [row for _, row in sorted(ranked_rows, key=lambda ranked_row: ranked_row[0])], keyed.schema
    )
    timestamps = {name: F.timestamp_micros(quote_name(name)) for name in timestamp_columns}
    return (result.withColumns(timestamps) if timestamps else result).drop(_KEY)


def _select_identifying_columns(frame: DataFrame, inputs: InputColumns) -> list[Column]:
    """Return the columns that a row's key hashes: its features and, if `inputs` has them, its domain and group."""
    columns = FeaturesColumn.from_frame(frame, inputs.features).to_flat_columns()
    if inputs.domain:
        columns.append(inputs.build_domain_key(frame))
    if inputs.group:
        columns.append(select_group_key(frame, inputs.group, "groupCol").alias("group"))
    return columns


@dataclass(frozen=True)
class _PoolAggregator(RowAggregator):
    """Returns a `DistinctRowSample` for each domain in `sizes`."""

    sizes: Mapping[DomainKey, int]

    partial_classes = (Block, DistinctRowSample, RowStatistics)

    def aggregate_rows(self, batches: Iterator[pa.RecordBatch], statistics: RowStatistics) -> Partials:
        domains = list(self.sizes)
        # Rows whose key exceeds their domain's entry in `max_keys` are excluded from the pool.
        max_keys = np.full(len(domains), np.iinfo(np.int64).max)
        pools: dict[DomainKey, DistinctRowSample] = {}
        buffer: list[tuple[Array, Array, Block]] = []  # (row keys, domain indices, rows)

        def flush_buffer() -> None:
            key_arrays, index_arrays, blocks = zip(*buffer, strict=True)
            row_keys = np.concatenate(key_arrays)
            domain_indices = np.concatenate(index_arrays)
            rows = stack_blocks(blocks)
            del blocks, buffer[:]
            for row_indices in group_indices(domain_indices):
                index = domain_indices[row_indices[0]]
                domain = domains[index]
                pool = DistinctRowSample.from_keys(
                    row_keys[row_indices], rows.take(row_indices), self.sizes[domain]
                )
                add_partial(pools, domain, pool)
                if pools[domain].is_full:
                    max_keys[index] = pools[domain].keys[-1]

        for batch in batches:
            parsed = self.reader.parse_batch(batch, statistics)
            keys, indices = batch[_KEY].to_numpy()[parsed.indices], np.zeros(len(parsed.indices), int)
            if self.reader.inputs.domain:
                indices = find_key_indices(batch[DOMAIN], domains)[parsed.indices]
            is_candidate = (indices < len(domains)) & (keys <= max_keys.take(indices, mode="clip"))
            if is_candidate.any():
                block = self.reader.select_features(parsed.block.take(is_candidate))
                buffer.append((keys[is_candidate], indices[is_candidate], block))
            if sum(block.features.size + len(block) for *_, block in buffer) > _BUFFER_VALUES:
                flush_buffer()
        if buffer:
            flush_buffer()
        return [((DOMAIN, domain), pool) for domain, pool in pools.items()]
