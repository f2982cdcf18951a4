"""Test each domain's new rows for drift, in the task that merges their aggregate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from s2spark.core.adaptation.domain_statistics import DomainKey, DomainStatistics
from s2spark.core.data.folds import NO_GROUP
from s2spark.core.data.moments import Moments
from s2spark.core.data.outliers import OutlierBounds
from s2spark.core.diagnostics.drift import DriftDetector
from s2spark.spark.columns import select_group_key
from s2spark.spark.domain_keys import select_domain_key
from s2spark.spark.domains import Domains
from s2spark.spark.input_columns import BatchReader
from s2spark.spark.progress import Progress

_RESULT_BYTES = 200  # the estimated size of one domain's metrics


def compute_drift_metrics(
    domains: Domains,
    reader: BatchReader,
    labeled: Moments,
    detectors: Mapping[DomainKey, DriftDetector],
    replicate_counts: Mapping[DomainKey, float],
    progress: Progress,
) -> dict[DomainKey, dict[str, Any]]:
    """Return the drift metrics of each domain. Corrupt rows are detected with the source's moments, `labeled`."""
    row_counts = domains.sizes

    def compute_metrics(
        detects_outliers: bool, key: DomainKey, statistics: DomainStatistics
    ) -> dict[str, Any] | OutlierBounds:
        domain = statistics.to_domain()
        if detects_outliers and (bounds := domain.find_outlier_bounds(labeled)):
            return bounds
        unusable_count = max(row_counts[key] - domain.moments.count, 0)
        return detectors[key].compute_metrics(
            domain, unusable_count, replicate_counts.get(key, 1.0), len(detectors)
        )

    progress.start_step(f"reading {len(row_counts):,} domains", remaining=0)
    return domains.aggregate_without_outliers(reader, False, compute_metrics, _RESULT_BYTES, progress)[0]


def compute_mean_group_sizes(
    rows: DataFrame, group_col: str, domain_col: str | None, known_keys: Sequence[DomainKey]
) -> dict[DomainKey, float]:
    """Return, for each domain, the mean over its rows of the size of the row's group."""
    key = select_domain_key(rows, domain_col, known_keys)
    groups = rows.groupBy(
        key.alias("domain"), select_group_key(rows, group_col, "groupCol").alias("group")
    ).count()
    group_size = F.when(F.col("group") == NO_GROUP, 1.0).otherwise(F.col("count"))
    means = groups.groupBy("domain").agg(F.sum(group_size * F.col("count")) / F.sum("count")).collect()
    return {row[0]: row[1] for row in means}
