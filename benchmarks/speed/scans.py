"""Time the default searches against a bare scan of the features into Arrow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from shapes import (
    cache_rows,
    generate_dense_rows,
    mask_most_labels,
    print_header,
    print_row,
    scan_features,
    time_calls,
)

from s2spark import S2NetClassifier, S2NetRegressor, S2NetSearch
from s2spark.core.data.arrow_vectors import to_list_array

EMBEDDING_SIZE, CLASS_COUNT, LABELED_COUNT = 384, 20, 200


def benchmark_scans(spark: SparkSession) -> None:
    """Print each search's time. The first search of the table is also the first of its Spark application."""
    print_header("Rows", "Default search", "Bare scan", "Scans")
    for title, rows, estimator, repeats in [
        ("400,000 × 70, 1% labeled", _generate_regression_rows(spark, 400_000, 70), S2NetRegressor(), 8),
        ("4M × 50, 1% labeled", _generate_regression_rows(spark, 4 * 10**6, 50), S2NetRegressor(), 4),
        (
            f"1M × {EMBEDDING_SIZE} embeddings, {LABELED_COUNT} labels, {CLASS_COUNT} classes",
            _generate_embeddings(spark, 10**6),
            S2NetClassifier(),
            3,
        ),
    ]:
        with cache_rows(rows):
            calls = partial(S2NetSearch(estimator=estimator).fit, rows), partial(scan_features, rows)
            search, scan = time_calls(calls, repeats)
        print_row(title, search, scan, f"**{search.warm_seconds / scan.warm_seconds:.1f}**")


def _generate_regression_rows(spark: SparkSession, row_count: int, feature_count: int) -> DataFrame:
    return mask_most_labels(generate_dense_rows(spark, row_count, feature_count)).select("features", "label")


def _generate_embeddings(spark: SparkSession, row_count: int) -> DataFrame:
    """Return single-precision unit vectors in overlapping clusters. The first `LABELED_COUNT` rows have labels."""

    def generate_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        shared_random = np.random.default_rng(0)
        centers = shared_random.normal(size=(CLASS_COUNT, EMBEDDING_SIZE)) / 4
        loadings = shared_random.normal(size=(30, EMBEDDING_SIZE)) / 4
        for batch in batches:
            ids = batch["id"].to_numpy()
            random, classes = np.random.default_rng([ids[0], 1]), ids % CLASS_COUNT
            rows = random.standard_normal((len(ids), EMBEDDING_SIZE), np.float32)
            rows += centers[classes] + random.normal(size=(len(ids), len(loadings))) @ loadings
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
            labels = pa.array(classes.astype(float), mask=ids >= LABELED_COUNT)
            yield pa.record_batch([to_list_array(rows), labels], names=["features", "label"])

    return spark.range(row_count).mapInArrow(generate_batches, "features array<float>, label double")
