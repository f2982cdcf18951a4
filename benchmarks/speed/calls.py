"""Measure how the time and memory of the calls that have no MLlib equivalent grow over three data sizes."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from pyspark.ml import PipelineModel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from scale import format_megabytes, store_as_parquet, track_peak_memory
from shapes import generate_dense_rows, materialize_rows, print_header, print_row, time_call

from s2spark import (
    ImportanceWeighter,
    S2NetClassifier,
    S2NetRegressor,
    S2NetSearch,
    S2NetSearchModel,
    SavitzkyGolay,
    StandardNormalVariate,
)

ROW_COUNTS = (2000, 100_000, 1_000_000)
FEATURE_COUNT, DOMAIN_COUNT, LABELED_COUNT = 30, 20, 500


def benchmark_calls(spark: SparkSession) -> None:
    """Print each call's time. The smallest size runs twice as a warm-up, and only the first domain has labels."""
    seconds: dict[str, dict[int, float]] = defaultdict(dict)
    peaks = {}
    for row_count in (ROW_COUNTS[0], *ROW_COUNTS):
        generated = generate_dense_rows(spark, row_count, FEATURE_COUNT, 4, DOMAIN_COUNT).withColumn(
            "unit", F.col("id") % DOMAIN_COUNT
        )
        with (
            store_as_parquet(generated) as rows,
            tempfile.TemporaryDirectory() as directory,
            track_peak_memory() as peaks[row_count],
        ):
            for name, call in _list_calls(rows, directory):
                seconds[name][row_count] = time_call(call)[0]
    print_header("Call", *(f"{row_count:,} rows" for row_count in ROW_COUNTS))
    for name, times in seconds.items():
        print_row(name, *(f"{times[row_count]:.1f}" for row_count in ROW_COUNTS))
    for process in ("driver", "worker"):
        print_row(
            f"Python {process}, peak",
            *(format_megabytes(peaks[row_count][process]) for row_count in ROW_COUNTS),
        )


def _list_calls(rows: DataFrame, directory: str) -> Iterator[tuple[str, Callable[[], Any]]]:
    is_labeled = (F.col("unit") == 0) & (F.col("id") < LABELED_COUNT * DOMAIN_COUNT)
    partly_labeled = rows.withColumns(
        {name: F.when(is_labeled, F.col(name)) for name in ("label", "kind", "events")}
    )
    unlabeled = rows.select("features", "unit")
    searches = {
        "Search, four classes": S2NetSearch(estimator=S2NetClassifier(labelCol="kind")),
        "Search, Poisson": S2NetSearch(estimator=S2NetRegressor(family="poisson", labelCol="events")),
        "Search, 60 Bayesian draws": S2NetSearch(estimator=S2NetRegressor(), sampler="bayes", numSamples=60),
    }
    for name, search in searches.items():
        yield name, lambda search=search: search.fit(partly_labeled)
    yield (
        "`ImportanceWeighter`",
        lambda: materialize_rows(ImportanceWeighter().fit(partly_labeled).transform(partly_labeled)),
    )
    preprocessing = PipelineModel(
        [
            StandardNormalVariate(inputCol="features", outputCol="snv"),
            SavitzkyGolay(inputCol="snv", outputCol="smooth"),
        ]
    )
    yield "SNV, then Savitzky–Golay", lambda: materialize_rows(preprocessing.transform(unlabeled))

    fitted, domain_search = [], S2NetSearch(estimator=S2NetRegressor(), domainCol="unit")
    yield f"Search, {DOMAIN_COUNT} domains", lambda: fitted.append(domain_search.fit(partly_labeled))
    model = fitted[0].setParams(lowerCol="lower", upperCol="upper", noveltyCol="novelty")
    yield "`adapt`", lambda: model.adapt(unlabeled)
    yield "`transform`, with intervals and novelty", lambda: materialize_rows(model.transform(unlabeled))
    yield "`evaluate`", lambda: model.evaluate(rows).collect()
    yield "`drift`", lambda: model.drift(unlabeled).collect()
    yield "`suggest`", lambda: model.suggest(unlabeled, 20).collect()
    yield "`toHtml(rows=…)`", lambda: model.toHtml(rows=unlabeled)
    yield (
        "`domains` and `coefficientTable`",
        lambda: (model.domains.collect(), model.coefficientTable.collect()),
    )
    yield (
        "`save` and `load`",
        lambda: (model.save(f"{directory}/model"), S2NetSearchModel.load(f"{directory}/model")),
    )
