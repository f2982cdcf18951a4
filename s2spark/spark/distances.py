"""Compute all distances for TRI and ADJ in one pass over a column of predictions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, NumericType

from s2spark.core.data.training import LABELED, UNLABELED
from s2spark.core.model_selection.distances import PairSums, sum_labeled_distances
from s2spark.exceptions import InputError
from s2spark.spark.aggregate import Aggregator, aggregate, sum_by_key
from s2spark.spark.columns import find_column, select_label
from s2spark.spark.labels import create_infinite_labels_error
from s2spark.spark.messages import Partials

# Estimated result size for 1,000 hypotheses. The actual hypothesis count is unknown before the pass.
_RESULT_BYTES = 2**23


@dataclass(frozen=True)
class DistanceSums:
    """The distance sums over the rows of each role, or None for a role without rows."""

    labeled: PairSums | None
    unlabeled: PairSums | None


def sum_distances(
    frame: DataFrame, predictions_col: str, label_col: str, unlabeled_col: str | None, metric: str
) -> DistanceSums:
    """Return the sums of the distances between the entries of `predictions_col`, and from each to the label."""
    rows = frame.select(
        _select_predictions(frame, predictions_col).alias("predictions"),
        select_label(frame, label_col, unlabeled_col).alias("label"),
    )
    totals = aggregate(rows, _DistanceAggregator(metric), _RESULT_BYTES)
    sizes = totals.get("sizes", Counter())
    if sizes[0]:
        raise InputError(f"Column '{predictions_col}' is null or empty in {sizes[0]} rows. Drop those rows.")
    if len(sizes) > 1:
        size_counts = ", ".join(f"{size} in {count} rows" for size, count in sizes.most_common(3))
        raise InputError(
            f"Column '{predictions_col}' must have one entry per hypothesis, but has {size_counts}."
        )
    if infinite_count := totals.get("infinite"):
        raise create_infinite_labels_error(label_col, infinite_count)
    if metric == "disagreement" and (fractional_count := totals.get("fractional")):
        raise InputError(
            f"Column '{label_col}' is not a class number in {fractional_count} rows. "
            'Use metric="rmse" or "mae" for regression.'
        )
    size = next(iter(sizes), 0)
    return DistanceSums(totals.get((LABELED, size)), totals.get((UNLABELED, size)))


def _select_predictions(frame: DataFrame, name: str) -> Column:
    """Return column `name` as array<double>. Nulls become empty, as Arrow converts null lists slowly."""
    column, field = find_column(frame, name, "predictionsCol")
    if isinstance(field.dataType, VectorUDT):
        column = F.when(column.isNotNull(), vector_to_array(column))
    elif not (isinstance(field.dataType, ArrayType) and isinstance(field.dataType.elementType, NumericType)):
        raise InputError(
            f"Column '{name}' (predictionsCol) is {field.dataType.simpleString()}, not an array of numbers. "
            "Create one with HypothesisSequence or pyspark.sql.functions.array."
        )
    return F.coalesce(column.cast("array<double>"), F.array().cast("array<double>"))


@dataclass(frozen=True)
class _DistanceAggregator(Aggregator):
    metric: str

    partial_classes = (PairSums,)

    def aggregate_partition(self, batches: Iterator[pa.RecordBatch]) -> Partials:
        return sum_by_key(partial for batch in batches for partial in _aggregate_batch(self.metric, batch))


def _aggregate_batch(metric: str, batch: pa.RecordBatch) -> Partials:
    """Yield the partial sums of `batch`. Keys include the array size, so that rows of another size are never merged."""
    lists, labels = batch.column(0), batch.column(1).to_numpy(zero_copy_only=False)
    sizes, counts = np.unique(np.diff(lists.offsets.to_numpy()), return_counts=True)
    yield "sizes", Counter(dict(zip(sizes.tolist(), counts.tolist(), strict=True)))
    if len(sizes) != 1 or not (size := int(sizes[0])):
        return
    predictions = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, size)
    has_label = ~np.isnan(labels)
    if has_label.any():
        known_labels = labels[has_label]
        yield "infinite", int(np.isinf(known_labels).sum())
        yield "fractional", int((known_labels != np.rint(known_labels)).sum())
        yield (LABELED, size), sum_labeled_distances(predictions[has_label], known_labels, metric)
        predictions = predictions[~has_label]
    if len(predictions):
        yield (UNLABELED, size), PairSums.from_predictions(predictions, metric)
