"""Seeded rows with correlated features, generated on the executors, and helpers for timing and tables."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.feature import HashingTF
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from s2spark.spark.vectors import FeaturesColumn

SHAPES = {  # name: (row count, feature count, words per sparse row or None if dense)
    "1M × 50": (10**6, 50, None),
    "200k × 300": (200_000, 300, None),
    "40k × 1000": (40_000, 1000, None),
    "sparse": (200_000, 2**18, 50),
    "narrow sparse": (400_000, 1500, 20),
}
CLASS_COUNT = 4


def generate_rows(spark: SparkSession, shape: str) -> DataFrame:
    row_count, feature_count, word_count = SHAPES[shape]
    return (
        generate_documents(spark, row_count, feature_count, word_count)
        if word_count
        else generate_dense_rows(spark, row_count, feature_count)
    )


def generate_dense_rows(
    spark: SparkSession,
    row_count: int,
    feature_count: int,
    partition_count: int | None = None,
    domain_count: int = 0,
) -> DataFrame:
    """Return rows whose `features` share ten factors. A fifth of the features are skewed.

    `label` is numeric, `class` is 0 or 1, `kind` is one of `CLASS_COUNT`, and `events` is a count.
    A row's domain is its `id` modulo `domain_count`, and adds its own offsets to the features.
    """

    def generate_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        shared_random = np.random.default_rng(0)
        loadings = shared_random.normal(size=(10, feature_count)) / 2
        effects = shared_random.normal(size=feature_count) / np.sqrt(feature_count)
        offsets = shared_random.normal(size=(domain_count, feature_count))
        class_effects = shared_random.normal(size=(feature_count, CLASS_COUNT)) / np.sqrt(feature_count)
        for batch in batches:
            for ids in np.array_split(batch["id"].to_numpy(), 1 + len(batch) * feature_count // 2**21):
                random = np.random.default_rng([ids[0], 1])  # independent of `shared_random`
                rows = (
                    random.normal(size=(len(ids), feature_count))
                    + random.normal(size=(len(ids), 10)) @ loadings
                )
                rows[:, ::5] = np.maximum(rows[:, ::5], 0)
                labels = rows @ effects + random.logistic(size=len(ids))
                classes = (rows @ class_effects + random.gumbel(size=(len(ids), CLASS_COUNT))).argmax(1) * 1.0
                events = random.poisson(np.exp(0.5 + rows @ effects / 3)) * 1.0
                if domain_count:
                    rows += offsets[ids % domain_count]
                lists = pa.ListArray.from_arrays(
                    np.arange(len(ids) + 1, dtype=np.int32) * feature_count, rows.ravel()
                )
                yield pa.record_batch(
                    [ids, lists, labels, classes, events], names=["id", "row", "label", "kind", "events"]
                )

    rows = spark.range(row_count, numPartitions=partition_count).mapInArrow(
        generate_batches, "id long, row array<double>, label double, kind double, events double"
    )
    features = array_to_vector(F.col("row")).alias(
        "features", metadata={"ml_attr": {"num_attrs": feature_count}}
    )
    return rows.select("id", features, "label", F.expr("double(label > 0) as class"), "kind", "events")


def generate_documents(
    spark: SparkSession, row_count: int, feature_count: int = 2**18, word_count: int = 50
) -> DataFrame:
    """Return rows of HashingTF features. The words' frequencies follow Zipf's law, and half depend on a topic."""
    word = "int(pow(3e5, pmod(xxhash64(id, i), 1000000) / 1e6)) + if(i % 2 = 0, 1000 * (id % 20), 0)"
    effect = "aggregate(words, 0d, (sum, word) -> sum + (pmod(hash(word), 201) - 100) / 200)"
    rows = spark.range(row_count).selectExpr(
        "id", f"transform(sequence(1, {word_count}), i -> string({word})) as words"
    )
    rows = rows.selectExpr("id", "words", f"{effect} + 1.5 * randn(0) as label")
    hashed = HashingTF(inputCol="words", outputCol="features", numFeatures=feature_count).transform(rows)
    return hashed.selectExpr("id", "features", "label", "double(label > 0) as class")


def mask_most_labels(rows: DataFrame) -> DataFrame:
    """Return `rows` with null labels on 99% of them."""
    return rows.withColumns(
        {name: F.when(F.col("id") % 100 == 0, F.col(name)) for name in ("label", "class")}
    )


@contextmanager
def cache_rows(rows: DataFrame) -> Iterator[DataFrame]:
    rows.cache().count()
    try:
        yield rows
    finally:
        rows.unpersist(blocking=True)


def materialize_rows(frame: DataFrame) -> None:
    """Compute every column of a batch or a stream, and keep none."""
    if not frame.isStreaming:
        return frame.write.format("noop").mode("append").save()
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        writer = frame.writeStream.format("noop").option("checkpointLocation", checkpoint_directory)
        writer.trigger(availableNow=True).start().awaitTermination()


@dataclass
class Timing:
    """The durations in seconds of consecutive calls, and the result of the last."""

    durations: list[float] = field(default_factory=list)
    result: Any = None

    def add_call(self, call: Callable[[], Any]) -> None:
        start = time.perf_counter()
        self.result = call()
        self.durations.append(time.perf_counter() - start)

    @property
    def first_seconds(self) -> float:
        return self.durations[0]

    @property
    def warm_seconds(self) -> float:
        """The median of the calls after the first, or the first if it is the only one."""
        return float(np.median(self.durations[1:] or self.durations))

    def __str__(self) -> str:
        first = f" ({self.first_seconds:.2f})" if len(self.durations) > 1 else ""
        return f"{self.warm_seconds:.2f}{first}"


def time_calls(calls: Sequence[Callable[[], Any]], repeats: int, time_budget: float = np.inf) -> list[Timing]:
    """Run `calls` in turn, each up to `repeats` times and until it has taken `time_budget` seconds."""
    timings = [Timing() for _ in calls]
    for _ in range(repeats):
        for call, timing in zip(calls, timings, strict=True):
            if sum(timing.durations) < time_budget:
                timing.add_call(call)
    return timings


def time_call(call: Callable[[], Any], repeats: int = 1, time_budget: float = np.inf) -> tuple[float, Any]:
    """Return the `Timing.warm_seconds` and the result of `call`, with the arguments of `time_calls`."""
    (timing,) = time_calls([call], repeats, time_budget)
    return timing.warm_seconds, timing.result


def scan_features(rows: DataFrame) -> None:
    """Send the `features` of `rows` to Python in Arrow batches, and discard them."""

    def count_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch([[sum(map(len, batches))]], names=["rows"])

    values = FeaturesColumn.from_frame(rows, "features").select_values()
    materialize_rows(rows.select(values.alias("values")).mapInArrow(count_rows, "rows long"))


def print_header(*titles: str) -> None:
    """Print the header of a Markdown table."""
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
