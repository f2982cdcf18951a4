"""Compare a search of 1,000 domains with a single-target search, and its `transform` with a scan."""

from __future__ import annotations

from functools import partial

from pyspark.sql import DataFrame, SparkSession
from scale import store_as_parquet
from shapes import (
    generate_dense_rows,
    mask_most_labels,
    materialize_rows,
    scan_features,
    time_call,
    time_calls,
)

from s2spark import S2NetClassifier, S2NetRegressor, S2NetSearch, S2NetSearchModel

ROW_COUNT, FEATURE_COUNT, DOMAIN_COUNT = 2_000_000, 100, 1000


def benchmark_domains(spark: SparkSession) -> None:
    """Print the search and scoring times for Parquet input, on classic Spark or on Spark Connect."""
    with store_as_parquet(generate_domain_rows(spark)) as rows:
        time_transforms(time_searches(rows, S2NetRegressor()), rows)


def benchmark_class_domains(spark: SparkSession) -> None:
    """Print the search times of a binary classifier."""
    with store_as_parquet(generate_domain_rows(spark)) as rows:
        time_searches(rows, S2NetClassifier(labelCol="class"))


def generate_domain_rows(spark: SparkSession) -> DataFrame:
    """Return rows, 1% of them labeled, with an offset for each domain and all domains in each partition."""
    rows = mask_most_labels(generate_dense_rows(spark, ROW_COUNT, FEATURE_COUNT, 8, DOMAIN_COUNT))
    return rows.selectExpr("features", "label", "class", f"'unit ' || id % {DOMAIN_COUNT} as domain")


def time_searches(rows: DataFrame, estimator: S2NetRegressor | S2NetClassifier) -> S2NetSearchModel:
    search = S2NetSearch(estimator=estimator)
    by_domain = search.copy().setDomainCol("domain")
    for stage in (search, by_domain):  # untimed warm-up fits
        stage.fit(rows.sparkSession.read.parquet(rows.inputFiles()[0]).where("domain like 'unit 10%'"))
    (single_seconds, _), (multi_seconds, model) = (
        time_call(lambda stage=stage: stage.fit(rows)) for stage in (search, by_domain)
    )
    print(
        f"One target {single_seconds:.1f} s, {DOMAIN_COUNT:,} domains {multi_seconds:.1f} s, "
        f"{multi_seconds / single_seconds:.2f}×. {model.summary}",
        flush=True,
    )
    return model


def time_transforms(model: S2NetSearchModel, rows: DataFrame) -> None:
    diagnostic_model = model.copy().setLowerCol("lower").setUpperCol("upper").setNoveltyCol("novelty")
    stream = rows.sparkSession.readStream.schema(rows.schema).parquet(rows.inputFiles()[0].rpartition("/")[0])
    for name, frame in [("batch", rows), ("stream", stream)]:
        outputs = [
            model.transform(frame).select("prediction"),
            diagnostic_model.transform(frame).select("prediction", "lower", "upper", "novelty"),
        ]
        calls = [partial(scan_features, frame), *(partial(materialize_rows, output) for output in outputs)]
        scan_seconds, *transform_seconds = (
            timing.warm_seconds for timing in time_calls(calls, 1 if frame.isStreaming else 2)
        )
        transform_time, diagnostic_time = (
            f"{seconds:.1f} s, {seconds / scan_seconds:.2f}×" for seconds in transform_seconds
        )
        print(
            f"{name}: bare scan {scan_seconds:.1f} s; transform {transform_time}; "
            f"with intervals and novelty {diagnostic_time}",
            flush=True,
        )
