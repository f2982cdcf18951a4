"""Caching, settings and core counts across classic Spark, Spark Connect and Spark versions."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from s2spark.spark.process_local import ProcessLocal

_CACHE_ROWS_SETTING = "spark.sql.inMemoryColumnarStorage.batchSize"
_CACHE_BATCH_VALUES = 2**20
_ASSUMED_CORES = 16
_ITEMS_PER_TASK = 32  # the number of items that amortizes the overhead of a task
_LOCK = ProcessLocal(threading.Lock)
# Maps (session ID, setting name) to (original value, active limits).
_ACTIVE_LIMITS: ProcessLocal[dict[tuple[int, str], tuple[int, list[int]]]] = ProcessLocal(dict)


def is_classic(spark: SparkSession) -> bool:
    """Return whether this process has the session's JVM, and so RDDs and RowMatrix."""
    return not type(spark).__module__.startswith("pyspark.sql.connect")


def get_spark_version(spark: SparkSession) -> tuple[int, ...]:
    """Return the major and the minor version."""
    return tuple(map(int, spark.version.split(".")[:2]))


def is_spark_3(spark: SparkSession) -> bool:
    return get_spark_version(spark)[0] == 3


def get_core_count(spark: SparkSession) -> int | None:
    return spark.sparkContext.defaultParallelism if is_classic(spark) else None


def estimate_core_count(spark: SparkSession, default: int = _ASSUMED_CORES) -> int:
    """Return the core count, or `default` on Spark Connect, which does not report it."""
    return get_core_count(spark) or default


def count_tasks(item_count: int, core_count: int | None) -> int:
    """Return the number of tasks for independent work items, such as domains.

    Spark Connect does not report its `core_count`. In that case the task count grows with `item_count`.
    """
    return min(item_count, core_count or max(_ASSUMED_CORES, item_count // _ITEMS_PER_TASK))


def is_cached(frame: DataFrame) -> bool:
    try:
        level = frame.storageLevel
    except PySparkException:  # serverless compute does not support caching
        return False
    return level.useMemory or level.useDisk


@contextmanager
def cache_frame(frame: DataFrame, values_per_row: int = 1, on_disk: bool = False) -> Iterator[DataFrame]:
    """Yield the rows of `frame`, cached inside the block if the platform supports it.

    Spark shares one cache among all equal queries, across threads and clients. A unique condition that is always true
    gives this query a private cache entry.
    """
    with ExitStack() as cleanup:
        if not is_cached(frame):
            unique_frame = frame.where(F.lit(uuid.uuid4().hex).isNotNull())
            with suppress(PySparkException):  # serverless compute does not support caching
                # Limit the rows per cached batch, because Spark builds each batch on the heap regardless of the
                # row size.
                cleanup.enter_context(
                    cap_setting(
                        frame.sparkSession, _CACHE_ROWS_SETTING, _CACHE_BATCH_VALUES // values_per_row
                    )
                )
                frame = unique_frame.persist(
                    StorageLevel.DISK_ONLY if on_disk else StorageLevel.MEMORY_AND_DISK
                )
                cleanup.callback(frame.unpersist)
        yield frame


@contextmanager
def set_local_property(spark: SparkSession, name: str, value: str | None) -> Iterator[None]:
    """Set a property of the jobs that this thread starts inside the block. It requires classic Spark."""
    previous_value = spark.sparkContext.getLocalProperty(name)
    spark.sparkContext.setLocalProperty(name, value)  # type: ignore[arg-type]
    try:
        yield
    finally:
        spark.sparkContext.setLocalProperty(name, previous_value)  # type: ignore[arg-type]


@contextmanager
def cap_setting(spark: SparkSession, setting: str, max_rows: int) -> Iterator[None]:
    """Cap `setting` at `max_rows` inside the block. Threads share the setting, so the last to exit restores it."""
    key, max_rows = (id(spark), setting), max(1, max_rows)
    with _LOCK.value:
        original_value, active_limits = _ACTIVE_LIMITS.value.get(key) or (
            int(str(spark.conf.get(setting))),
            [],
        )
        if is_lowered := not 0 < original_value <= max_rows:
            spark.conf.set(setting, min([max_rows, *active_limits]))
        active_limits.append(max_rows)
        _ACTIVE_LIMITS.value[key] = original_value, active_limits
    try:
        yield
    finally:
        with _LOCK.value:
            active_limits.remove(max_rows)
            if is_lowered:
                spark.conf.set(
                    setting,
                    min(
                        (limit for limit in active_limits if not 0 < original_value <= limit),
                        default=original_value,
                    ),
                )
            if not active_limits:
                del _ACTIVE_LIMITS.value[key]
