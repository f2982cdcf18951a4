"""Four labels in one `MultiOutputSearch`, against one label in an `S2NetSearch`."""

from __future__ import annotations

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from scale import store_as_parquet
from shapes import generate_dense_rows, print_header, print_row, time_call

from s2spark import MultiOutputSearch, S2NetRegressor, S2NetSearch
from s2spark.spark.vectors import FeaturesColumn

ROW_COUNT, FEATURE_COUNT, DOMAIN_COUNT = 10**6, 100, 3
LABELS = [f"label_{index}" for index in range(4)]
# Maps each case to (total rows per labeled row, domain column name).
CASES = {
    "1% labeled": (100, None),
    "All labeled": (1, None),
    f"1% labeled, {DOMAIN_COUNT} domains": (100, "domain"),
}


def benchmark_labels(spark: SparkSession) -> None:
    """Print the times from Parquet. One label is also timed in a `MultiOutputSearch`, which starts fewer jobs."""
    titles = "`S2NetSearch`", "One label", "Four labels", "Ratios"
    print_header(f"{ROW_COUNT:,} × {FEATURE_COUNT}", *titles)
    with store_as_parquet(generate_label_rows(spark)) as all_rows:
        for case, (label_period, domain_col) in CASES.items():
            rows = mask_labels(all_rows, label_period)
            search = S2NetSearch(estimator=S2NetRegressor(), labelCol=LABELS[0], domainCol=domain_col)
            stages = [
                search,
                *(MultiOutputSearch(search=search, labelCols=LABELS[:count]) for count in (1, 4)),
            ]
            *single_seconds, multi_seconds = (
                time_call(lambda stage=stage, rows=rows: stage.fit(rows), 3)[0] for stage in stages
            )
            print_row(
                case,
                *(f"{seconds:.1f} s" for seconds in (*single_seconds, multi_seconds)),
                ", ".join(f"{multi_seconds / seconds:.2f}×" for seconds in single_seconds),
            )


def generate_label_rows(spark: SparkSession) -> DataFrame:
    """Return rows with four labels, which depend on different features and have independent noise."""
    rows = generate_dense_rows(spark, ROW_COUNT, FEATURE_COUNT, 8)
    values = FeaturesColumn.from_frame(rows, "features").select_values()
    labels = [
        (F.col("label") + values[index] + F.randn(index)).alias(name) for index, name in enumerate(LABELS)
    ]
    return rows.select("id", "features", F.expr(f"'unit ' || id % {DOMAIN_COUNT} as domain"), *labels)


def mask_labels(rows: DataFrame, label_period: int) -> DataFrame:
    """Return `rows` with labels on one row in `label_period`. Each label is also null on its own tenth of those."""
    is_labeled = F.col("id") % label_period == 0
    return rows.withColumns(
        {
            name: F.when(is_labeled & (F.pmod(F.xxhash64("id", F.lit(name)), F.lit(10)) > 0), F.col(name))
            for name in LABELS
        }
    )
