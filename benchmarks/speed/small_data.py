"""Time the default search on few, wide rows: beside scikit-learn's `LogisticRegressionCV`, and by feature count."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from accuracy_tasks import draw_task_data, list_tasks
from pyspark.sql import DataFrame, SparkSession
from shapes import cache_rows, print_header, print_row, time_calls
from sklearn.linear_model import LogisticRegressionCV
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from s2spark import S2NetClassifier, S2NetRegressor, S2NetSearch

WIDE_FILES = "coil20", "debian_minilm", "edible_oils"
FEATURE_COUNTS, LABELED_COUNT, UNLABELED_COUNT = (150, 1500), 30, 300
CALL_COUNT = 4
TIME_BUDGET = 15  # seconds, for the search and for each thread count of the peer


def benchmark_wide_classes(spark: SparkSession, data_directory: str | Path) -> None:
    """Print the times of the default class search and of its peer, on the first task of each of `WIDE_FILES`."""
    print_header("Data", "Labeled, unlabeled × features", "Default search", "`LogisticRegressionCV`", "Ratio")
    for name in WIDE_FILES:
        task = draw_task_data(Path(data_directory), list_tasks(Path(data_directory), [name])[0], seed=0)
        # The peer gets the faster of one BLAS thread and the default thread count.
        peer_calls = [partial(fit_peer, task.features, task.labels, threads) for threads in (1, None)]
        with cache_rows(create_frame(spark, task.features, task.labels, task.target)) as rows:
            search_call = partial(S2NetSearch(estimator=S2NetClassifier()).fit, rows)
            search, *peers = time_calls([search_call, *peer_calls], CALL_COUNT, TIME_BUDGET)
        peer = min(peers, key=lambda timing: timing.warm_seconds)
        shape = f"{len(task.features)}, {len(task.target):,} × {task.features.shape[1]:,}"
        print_row(name, shape, search, peer, f"**{search.warm_seconds / peer.warm_seconds:.1f}**")


def benchmark_feature_scaling(spark: SparkSession) -> None:
    """Print the default search's time on `LABELED_COUNT` labeled rows, for each of `FEATURE_COUNTS`."""
    print_header("Search", *(f"{count:,} features" for count in FEATURE_COUNTS), "Ratio")
    for name, estimator in [("Regression", S2NetRegressor()), ("Classification", S2NetClassifier())]:
        timings = []
        for feature_count in FEATURE_COUNTS:
            features, labels, unlabeled = simulate_rows(feature_count)
            if isinstance(estimator, S2NetClassifier):
                labels = (labels > np.median(labels)).astype(float)
            with cache_rows(create_frame(spark, features, labels, unlabeled)) as rows:
                timings += time_calls([partial(S2NetSearch(estimator=estimator).fit, rows)], CALL_COUNT)
        print_row(name, *timings, f"**{timings[-1].warm_seconds / timings[0].warm_seconds:.1f}**")


def simulate_rows(feature_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return labeled features that share eight factors, their labels, and unlabeled features with an offset."""
    random, row_count = np.random.default_rng(0), LABELED_COUNT + UNLABELED_COUNT
    factors = random.normal(size=(row_count, 8))
    rows = factors @ random.normal(size=(8, feature_count)) / 2 + random.normal(
        size=(row_count, feature_count)
    )
    labels = factors[:LABELED_COUNT].sum(1) + random.normal(size=LABELED_COUNT)
    return rows[:LABELED_COUNT], labels, rows[LABELED_COUNT:] + random.normal(size=feature_count) / 2


def create_frame(
    spark: SparkSession, features: np.ndarray, labels: np.ndarray, unlabeled: np.ndarray
) -> DataFrame:
    return spark.createDataFrame(
        pa.table({"features": [*features, *unlabeled], "label": [*labels, *[None] * len(unlabeled)]})
    )


def fit_peer(features: np.ndarray, labels: np.ndarray, thread_count: int | None) -> None:
    # scikit-learn warns of classes that have fewer rows than folds, and of future defaults.
    with threadpool_limits(thread_count), warnings.catch_warnings(action="ignore"):
        LogisticRegressionCV(Cs=26, cv=5, max_iter=1000).fit(StandardScaler().fit_transform(features), labels)
