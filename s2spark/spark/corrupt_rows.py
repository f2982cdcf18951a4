"""Find the corrupt unlabeled rows of any DataFrame that has a features column."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, DoubleType, NumericType, StructField

from s2spark.core.data.arrow_vectors import read_matrix
from s2spark.core.data.blocks import Block
from s2spark.core.data.moments import Moments
from s2spark.core.data.outliers import SENTINEL_HINT, SENTINEL_VALUES, OutlierBounds, sample_for_bounds
from s2spark.core.data.sampling import RowSample
from s2spark.core.data.training import LABELED, UNLABELED
from s2spark.exceptions import InputError, format_name_list, warn
from s2spark.spark.aggregate import Aggregator, aggregate, sum_by_key
from s2spark.spark.batches import limit_batch_size
from s2spark.spark.columns import find_column, has_column
from s2spark.spark.messages import Partials
from s2spark.spark.vectors import FeaturesColumn

_SAMPLE = "sample"
_SAMPLE_BYTES, _FEATURE_BYTES = 2**22, 80  # the estimated result size: a row sample, and moments per feature


def build_corruption_condition(
    frame: DataFrame, features: FeaturesColumn, label: Column, only_sentinels: bool = False
) -> Column | None:
    """Return the condition that a row is unlabeled and corrupt, and warn about such rows. Return None if none is."""
    first_row = frame.where(features.column.isNotNull()).select(features.select_size()).first()
    if not (feature_count := first_row[0] if first_row else 0):
        return None
    rows = frame.select(*features.to_flat_columns(), label.isNotNull().alias("labeled"))
    with limit_batch_size(rows, feature_count):
        result_bytes = _SAMPLE_BYTES + _FEATURE_BYTES * feature_count
        totals = aggregate(rows, _RangeAggregator(feature_count), result_bytes)
    if not {LABELED, UNLABELED} <= totals.keys():
        return None
    bounds = OutlierBounds.from_moments(totals[LABELED], totals[UNLABELED], totals[_SAMPLE].rows.features)
    if bounds is None:
        return None
    values = features.to_array()
    columns, names = bounds.columns.tolist(), features.get_names()
    limits = zip(columns, bounds.lows.tolist(), bounds.highs.tolist(), strict=True)
    outlier_mask = F.array(*(~F.get(values, column).between(low, high) for column, low, high in limits))
    if only_sentinels:
        checked_values = F.array(*(F.get(values, column) for column in columns))
        sentinels = F.lit(SENTINEL_VALUES.tolist())
        outlier_mask = F.zip_with(
            outlier_mask,
            checked_values,
            lambda is_outside, value: is_outside & F.array_contains(sentinels, value),
        )
    outlier_mask = F.when(label.isNull() & features.column.isNotNull(), outlier_mask)
    is_corrupt = F.array_contains(outlier_mask, True).eqNullSafe(True)
    patterns = frame.where(is_corrupt).groupBy(outlier_mask.alias("outside")).count().collect()
    if not patterns:
        return None
    corrupt_columns = np.extract(
        np.array([pattern for pattern, _ in patterns], bool).any(0), columns
    ).tolist()
    corrupt_names = [names.get(column, f"feature {column}") for column in corrupt_columns]
    warn(
        f"Corrupt values in {format_name_list(corrupt_names)} affect "
        f"{sum(count for _, count in patterns):,} of the unlabeled rows. The distances exclude those rows. "
        f"{SENTINEL_HINT}."
    )
    return is_corrupt


def drop_sentinel_rows(frame: DataFrame, names: Sequence[str], label: Column) -> DataFrame:
    """Return `frame` without the unlabeled rows that have a sentinel, such as −999, in any existing column of `names`.

    Other outliers remain, because TRI and ADJ must detect them in features such as high powers.
    """
    scalar_columns, feature_columns = [], []
    for name in filter(partial(has_column, frame), names):
        column, field = find_column(frame, name, "featuresCol")
        if isinstance(field.dataType, NumericType):
            scalar_columns.append((column.cast("double"), name))
        else:
            with suppress(InputError):  # skip non-numeric columns
                feature_columns.append(FeaturesColumn.from_frame(frame, name))
    if scalar_columns:
        attributes = [{"idx": index, "name": name} for index, (_, name) in enumerate(scalar_columns)]
        field = StructField(
            "", ArrayType(DoubleType()), True, {"ml_attr": {"attrs": {"numeric": attributes}}}
        )
        feature_columns.append(FeaturesColumn(F.array(*(column for column, _ in scalar_columns)), field))
    for features in feature_columns:
        is_corrupt = build_corruption_condition(frame, features, label, only_sentinels=True)
        if is_corrupt is not None:
            frame = frame.where(~is_corrupt)
    return frame


@dataclass(frozen=True)
class _RangeAggregator(Aggregator):
    """Returns the arguments of `OutlierBounds.from_moments`."""

    feature_count: int

    partial_classes = (Block, Moments, RowSample)

    def aggregate_partition(self, batches: Iterator[pa.RecordBatch]) -> Partials:
        return sum_by_key(chain.from_iterable(map(self._aggregate_batch, batches)))

    def _aggregate_batch(self, batch: pa.RecordBatch) -> Partials:
        features, indices = read_matrix(batch, self.feature_count, Counter())
        block = Block.from_arrays(features)
        is_labeled = batch["labeled"].to_numpy(zero_copy_only=False)[indices]
        if is_labeled.any():
            yield LABELED, Moments.from_block(block.take(is_labeled), full=False, extremes=True)
        if not is_labeled.all():
            unlabeled = block.take(np.logical_not(is_labeled))
            yield UNLABELED, Moments.from_block(unlabeled, full=False, extremes=True)
            yield _SAMPLE, sample_for_bounds(unlabeled)
