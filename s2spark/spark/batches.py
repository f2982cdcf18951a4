"""Set the size of the Arrow batches that Python receives. A tuned size halves the cost of a pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import pyarrow as pa
from pyspark.sql import DataFrame

from s2spark.core.limits import GRAM_FEATURES
from s2spark.spark.private_api import runs_no_python
from s2spark.spark.session import cap_setting, is_classic, is_spark_3, set_local_property

_MAX_ROWS_SETTING = "spark.sql.execution.arrow.maxRecordsPerBatch"
_MAX_BYTES_SETTING = "spark.sql.execution.arrow.maxBytesPerBatch"
_UNLIMITED_BYTES = 2**31 - 1  # this value disables Spark's per-row check of the batch size in bytes
_MIN_BATCH_BYTES = 2**21
# Spark zeroes a vector's whole capacity for each batch, which doubles above 516,096 values.
_MIN_BATCH_VALUES = 500_000
_MAX_BATCH_VALUES, _MAX_BATCH_ROWS = 2**23, 2**15


@contextmanager
def limit_batch_size(
    frame: DataFrame, feature_count: int, values_per_row: int | None = None
) -> Iterator[None]:
    """Limit the batch size inside the block. `values_per_row` is for sparse rows, and defaults to `feature_count`.

    Batches are small enough to stay in the CPU cache, but have enough rows to amortize a p × p sum.
    """
    spark, value_count = (
        frame.sparkSession,
        min(max(_MIN_BATCH_VALUES, 2 * feature_count**2), _MAX_BATCH_VALUES),
    )
    with ExitStack() as settings:
        if is_spark_3(spark):  # Spark 3 supports only a row count limit
            max_rows = value_count // max(1, feature_count if values_per_row is None else values_per_row)
            settings.enter_context(cap_setting(spark, _MAX_ROWS_SETTING, max_rows))
        elif is_classic(spark):
            # The limits are set as thread-local job properties, which a session setting overrides. A plan with
            # an upstream Python UDF may require the byte limit for the UDF's input.
            limits_rows = (
                feature_count <= GRAM_FEATURES
                and spark.conf.get(_MAX_ROWS_SETTING, None) is None
                and runs_no_python(frame)
            )
            settings.enter_context(
                set_local_property(
                    spark, _MAX_BYTES_SETTING, str(_UNLIMITED_BYTES if limits_rows else 8 * value_count)
                )
            )
            if limits_rows:
                max_rows = min(value_count // max(feature_count, 1), _MAX_BATCH_ROWS)
                settings.enter_context(set_local_property(spark, _MAX_ROWS_SETTING, str(max_rows)))
        yield


def coalesce_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Concatenate small `batches`. With sparse rows, the overhead per batch would otherwise dominate."""
    pending_batches, pending_bytes = [], 0
    for batch in batches:
        pending_batches.append(batch)
        if (pending_bytes := pending_bytes + batch.nbytes) >= _MIN_BATCH_BYTES:
            yield from _concatenate_batches(pending_batches)
            pending_batches, pending_bytes = [], 0
    yield from _concatenate_batches(pending_batches)


def _concatenate_batches(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    return pa.Table.from_batches(batches).combine_chunks().to_batches() if len(batches) > 1 else batches
