"""Sample the labeled and the unlabeled rows in one pass, to estimate importance weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from s2spark.core.data.blocks import Block
from s2spark.core.data.sampling import DistinctRowSample
from s2spark.core.data.training import ROLES
from s2spark.core.importance import MAX_SAMPLED_VALUES, ImportanceSample
from s2spark.core.limits import LIMITS
from s2spark.core.objective.families import Gaussian
from s2spark.spark.aggregate import sum_by_key
from s2spark.spark.aggregators import RowAggregator
from s2spark.spark.input_columns import BatchReader, InputColumns, RowStatistics
from s2spark.spark.input_rows import InputRows
from s2spark.spark.messages import Partials, get_partition_id
from s2spark.spark.pass_runner import PassRunner
from s2spark.spark.progress import Progress


def collect_importance_samples(
    dataset: DataFrame,
    features_col: str,
    label_col: str,
    unlabeled_col: str | None,
    seed: int,
    progress: Progress,
) -> dict[str, ImportanceSample]:
    """Return an `ImportanceSample` for each role that has rows."""
    inputs = InputColumns(features_col, label_col, Gaussian(), unlabeled_col)
    with ExitStack() as resources:
        rows = InputRows.from_dataset(dataset, inputs)
        feature_count = PassRunner(rows, LIMITS, progress, resources).feature_count
        progress.start_step("sampling the rows")
        aggregator = _SampleAggregator(BatchReader(inputs, feature_count), seed)
        totals = rows.aggregate(aggregator, 16 * MAX_SAMPLED_VALUES)
    aggregator.pop_statistics(totals)
    return {role: totals[role] for role in ROLES if role in totals}


@dataclass(frozen=True)
class _SampleAggregator(RowAggregator):
    seed: int

    partial_classes = (Block, DistinctRowSample, RowStatistics, ImportanceSample)

    def aggregate_rows(self, batches: Iterator[pa.RecordBatch], statistics: RowStatistics) -> Partials:
        rng = np.random.default_rng([self.seed % 2**64, get_partition_id()])
        blocks = self.reader.read_blocks(batches, statistics)
        return sum_by_key(
            (role, ImportanceSample.from_features(block.features, rng)) for role, block in blocks
        )
