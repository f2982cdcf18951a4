"""Add a fold column to any DataFrame. The rules of assignment are in `core.data.folds`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from s2spark.core.data.arrow_vectors import read_matrix
from s2spark.core.data.blocks import Block, stack_blocks
from s2spark.core.data.folds import (
    NO_GROUP,
    assign_folds_by_key,
    assign_folds_by_size,
    get_max_indicator_nonzeros,
)
from s2spark.core.data.replicates import MAX_REPLICATES
from s2spark.core.limits import VALUE_BYTES
from s2spark.exceptions import InputError
from s2spark.spark.aggregate import Aggregator, aggregate, pop_by_prefix
from s2spark.spark.columns import cast_to_hashable, quote_name, select_group_key
from s2spark.spark.messages import Partials, get_partition_id
from s2spark.spark.vectors import FeaturesColumn

ROW_KEY, IS_GROUPED, FOLD = "s2spark_row_key", "s2spark_grouped", "s2spark_fold"
_KEY_FOLDS = "s2spark_key_folds"
_ROWS, _VIOLATIONS = "rows", "violations"

_MAX_DRIVER_ROWS, _MAX_DRIVER_VALUES = 100_000, 2**25  # limits for assigning folds on the driver
_WINDOW_TASKS = 4

FoldsByKey = dict[int, list[int]]  # maps each row key to the folds that its rows are assigned to round-robin


def add_row_keys(frame: DataFrame, columns: Sequence[str], group_col: str | None, seed: int) -> DataFrame:
    """Return `frame` with IS_GROUPED and ROW_KEY, which hashes the row's group if it has one, else its `columns`."""
    group_key = select_group_key(frame, group_col, "groupCol") if group_col else F.lit(NO_GROUP)
    # Without `group_col`, skip the comparison, because Spark logs a warning when comparing equal literals.
    is_grouped = group_key != NO_GROUP if group_col else F.lit(False)
    content_hash = F.xxhash64(F.lit(seed), *(_build_hashable_column(frame, name) for name in columns))
    key = F.when(is_grouped, F.xxhash64(F.lit(seed), group_key)).otherwise(content_hash)
    return frame.withColumns({ROW_KEY: key, IS_GROUPED: is_grouped})


def add_folds(
    keyed_rows: DataFrame, labeled: DataFrame, fold_count: int, seed: int, is_stratified: bool
) -> tuple[DataFrame, int]:
    """Return `keyed_rows` with FOLD in place of ROW_KEY and IS_GROUPED, and the fold count, which may be reduced.

    `labeled` has the ROW_KEY, IS_GROUPED, `label` and `features` of each labeled row. A null key gets no fold.
    Folds depend only on keys, so they are stable even if `keyed_rows` returns different rows on each read.
    """
    features = FeaturesColumn.from_frame(labeled, "features")
    stored_count = F.array_size(features.select_values())
    feature_count = features.select_size()
    is_grouped = F.col(IS_GROUPED)
    ((row_count, value_count, max_feature_count, ungrouped_count),) = labeled.agg(
        F.count("*"), F.sum(stored_count), F.max(feature_count), F.count_if(~is_grouped)
    ).collect()
    if fits_on_driver := row_count <= _MAX_DRIVER_ROWS and (value_count or 0) <= _MAX_DRIVER_VALUES:
        folds_by_key = _assign_row_folds(
            labeled, max_feature_count or 0, value_count or 0, fold_count, seed, is_stratified
        )
    else:
        folds_by_key = _assign_group_folds(labeled, fold_count) if ungrouped_count < row_count else {}
    if fits_on_driver or (folds_by_key and not ungrouped_count):
        fold_count = len({fold for folds in folds_by_key.values() for fold in folds})
    if fold_count < 2:
        raise InputError(
            "Cross-validation needs two labeled rows that are not of the same sample or group. "
            "Add labeled rows, or set numFolds=0."
        )
    fold_table = keyed_rows.sparkSession.createDataFrame(
        list(folds_by_key.items()), f"{ROW_KEY} long, {_KEY_FOLDS} array<int>"
    )
    joined, key_folds = keyed_rows.join(F.broadcast(fold_table), ROW_KEY, "left"), F.col(_KEY_FOLDS)
    key_window = Window.partitionBy(ROW_KEY).orderBy(ROW_KEY)
    copy_index = F.row_number().over(key_window)
    fold = F.coalesce(key_folds[0], F.pmod(F.col(ROW_KEY), F.lit(fold_count)))
    rows_with_folds = joined.withColumn(FOLD, fold)
    if not fits_on_driver and ungrouped_count:
        # Up to `MAX_REPLICATES` identical rows are replicates of one sample, unless the features are one-hot
        # indicators.
        is_one_hot = _has_only_indicator_rows(labeled, max_feature_count or 0)
        is_category = (F.count("*").over(key_window) > MAX_REPLICATES) | F.lit(is_one_hot)
        is_round_robin = F.col(ROW_KEY).isNotNull() & ~is_grouped
        round_robin_rows = rows_with_folds.where(is_round_robin).withColumn(
            FOLD, F.when(is_category, (fold + copy_index) % fold_count).otherwise(fold)
        )
        rows_with_folds = round_robin_rows.union(rows_with_folds.where(~is_round_robin))
    elif any(len(folds) > 1 for folds in folds_by_key.values()):
        is_round_robin = F.coalesce(F.array_size(key_folds) > 1, F.lit(False))
        round_robin_rows = rows_with_folds.where(is_round_robin).repartition(_WINDOW_TASKS, ROW_KEY)
        rows_with_folds = round_robin_rows.withColumn(
            FOLD, key_folds[copy_index % F.array_size(key_folds)]
        ).union(rows_with_folds.where(~is_round_robin))
    return rows_with_folds.drop(ROW_KEY, IS_GROUPED, _KEY_FOLDS), fold_count


def _assign_row_folds(
    labeled: DataFrame, feature_count: int, value_count: int, fold_count: int, seed: int, is_stratified: bool
) -> FoldsByKey:
    """Return the folds of each row key, assigned on the driver. `labeled` stores `value_count` feature values."""
    size, values, *indices = FeaturesColumn.from_frame(labeled, "features").to_flat_columns()
    finite_values = F.transform(values, lambda value: F.when(F.abs(value) < 1e100, value).otherwise(0.0))
    rows = labeled.select(size, finite_values.alias("values"), *indices, "label", ROW_KEY, IS_GROUPED)
    totals = aggregate(rows, _KeyedRowCollector(max(feature_count, 1)), VALUE_BYTES * value_count)
    if invalid_count := totals.pop(_VIOLATIONS, Counter()).total():
        raise InputError(
            f"The features are null, or differ in size, on {invalid_count:,} labeled rows. "
            "Drop or correct those rows."
        )
    if not totals:
        return {}
    blocks, keys = zip(*pop_by_prefix(totals, _ROWS).values(), strict=True)
    return assign_folds_by_key(stack_blocks(blocks), np.concatenate(keys), fold_count, seed, is_stratified)


@dataclass(frozen=True)
class _KeyedRowCollector(Aggregator):
    """Returns a block and its row keys for each batch."""

    feature_count: int

    partial_classes = (Block,)
    collects_rows = True

    def aggregate_partition(self, batches: Iterator[pa.RecordBatch]) -> Partials:
        violations: Counter[str] = Counter()
        for sequence, batch in enumerate(batches):
            features, indices = read_matrix(batch, self.feature_count, violations)
            labels, keys, is_grouped = (
                batch[name].to_numpy(zero_copy_only=False)[indices] for name in ("label", ROW_KEY, IS_GROUPED)
            )
            block = replace(Block.from_arrays(features, labels), groups=np.where(is_grouped, keys, NO_GROUP))
            yield (_ROWS, (get_partition_id(), sequence)), (block, keys)
        yield _VIOLATIONS, violations


def _assign_group_folds(labeled: DataFrame, fold_count: int) -> FoldsByKey:
    """Return the folds of the groups, or an empty dict if there are so many that their hashes balance the folds."""
    sizes = labeled.where(IS_GROUPED).groupBy(ROW_KEY).count().limit(_MAX_DRIVER_ROWS + 1).collect()
    return (
        assign_folds_by_size({row[0]: row[1] for row in sizes}, fold_count)
        if len(sizes) <= _MAX_DRIVER_ROWS
        else {}
    )


def _has_only_indicator_rows(labeled: DataFrame, feature_count: int) -> bool:
    """Return whether every row of `labeled` has at most the nonzero count of one-hot indicators."""
    features = FeaturesColumn.from_frame(labeled, "features")
    nonzero_count = F.array_size(F.array_remove(features.select_values(), 0))
    return labeled.where(nonzero_count > get_max_indicator_nonzeros(feature_count)).isEmpty()


def _build_hashable_column(frame: DataFrame, name: str) -> Column:
    """Return column `name` in a form that Spark can hash, and that is equal for dense and sparse vectors."""
    column, data_type = F.col(quote_name(name)), frame.schema[name].dataType
    if isinstance(data_type, VectorUDT):
        vector = F.unwrap_udt(column)
        entries = F.transform(
            vector["values"],
            lambda value, i: F.struct(
                F.coalesce(vector["indices"][i], i).alias("index"), value.alias("value")
            ),
        )
        return F.filter(entries, lambda entry: entry["value"] != 0)
    return cast_to_hashable(column, data_type)
