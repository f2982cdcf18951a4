"""Sample the labeled rows in which mistyped labels are detected, and skip such rows in later passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from s2spark.core.arrays import Array
from s2spark.core.data.arrow_vectors import read_matrix
from s2spark.core.data.blocks import Block
from s2spark.core.data.label_outliers import (
    draw_label_sample_keys,
    match_rows,
    merge_label_samples,
    sample_labels,
)
from s2spark.core.data.sampling import RowSample, RowSampler
from s2spark.spark.aggregate import Aggregator, Totals, add_partial, aggregate, pop_by_prefix
from s2spark.spark.labels import create_infinite_labels_error, create_no_labels_error
from s2spark.spark.messages import Partials, get_partition_id
from s2spark.spark.row_folds import ROW_KEY
from s2spark.spark.vectors import FeaturesColumn

_LABEL_SAMPLE, _ROW_COUNT, _INFINITE_COUNT = "label sample", "row count", "infinite count"
_SAMPLE_BYTES = 2**22


@dataclass(frozen=True)
class RowExclusion:
    """Labeled rows to skip, which are identified by their label and the features `columns`."""

    rows: Block
    columns: Array

    def match_rows(self, block: Block) -> Array:
        """Return the mask of the rows of `block` to skip."""
        return match_rows(block.select_features(self.columns), self.rows)


class LabelSampler:
    """Draws the label samples of one partition, for the partial aggregates of any pass."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(get_partition_id())
        # Keyed by feature count, because only rows with equal feature counts can be merged.
        self._samplers: dict[int, list[RowSampler]] = {}

    def add_rows(self, block: Block, indices: Array) -> None:
        """Add the rows of `block` at `indices`, which must not be empty."""
        if samplers := self._samplers.get(block.feature_count):
            all_keys = draw_label_sample_keys(block.labels[indices], self._rng)
            for sampler, keys in zip(samplers, all_keys, strict=True):
                sampler.add_rows(keys, block, indices)
        else:
            samples = sample_labels(block.take(indices), self._rng)
            self._samplers[block.feature_count] = list(map(RowSampler, samples))

    def build_partials(self) -> Totals:
        return {
            (_LABEL_SAMPLE, (feature_count, index)): sampler.merge_rows()
            for feature_count, samplers in self._samplers.items()
            for index, sampler in enumerate(samplers)
        }


def pop_label_sample(totals: Totals) -> Block | None:
    """Remove and return the rows that `LabelSampler` drew. Return None unless they have one feature count."""
    samples = pop_by_prefix(totals, _LABEL_SAMPLE)
    feature_counts = {feature_count for feature_count, _ in samples}
    return merge_label_samples(list(samples.values())) if len(feature_counts) == 1 else None


def collect_label_sample(labeled: DataFrame, label_col: str) -> tuple[Block | None, int]:
    """Return a sample of the rows, with their row keys as groups, and the row count. Raise if the labels are unusable.

    `labeled` has the columns ROW_KEY, `features`, `label`, `weight` and `offset`. `label_col` is for error messages.
    """
    rows = labeled.select(
        *FeaturesColumn.from_frame(labeled, "features").to_flat_columns(),
        ROW_KEY,
        "label",
        "weight",
        "offset",
    )
    totals = aggregate(rows, _LabelAggregator(), _SAMPLE_BYTES)
    if not totals.get(_ROW_COUNT):
        raise create_no_labels_error(label_col)
    if totals[_INFINITE_COUNT]:
        raise create_infinite_labels_error(label_col, totals[_INFINITE_COUNT])
    return pop_label_sample(totals), totals[_ROW_COUNT]


class _LabelAggregator(Aggregator):
    partial_classes = (Block, RowSample)

    def aggregate_partition(self, batches: Iterator[pa.RecordBatch]) -> Partials:
        partials: Totals = {}
        sampler = LabelSampler()
        for batch in batches:
            keys, labels, weights, offsets = (
                batch[name].to_numpy(zero_copy_only=False) for name in (ROW_KEY, "label", "weight", "offset")
            )
            add_partial(partials, _ROW_COUNT, len(batch))
            add_partial(partials, _INFINITE_COUNT, int(np.isinf(labels).sum()))
            features, indices = read_matrix(batch, int(batch["size"].to_numpy().max(initial=1)), Counter())
            block = Block.from_arrays(features, labels[indices], weights[indices])
            block = replace(block, groups=keys[indices], offsets=offsets[indices])
            is_usable = np.isfinite(labels + weights + offsets) & (weights > 0)
            if len(usable_indices := np.flatnonzero(is_usable[indices])):
                sampler.add_rows(block, usable_indices)
        return (partials | sampler.build_partials()).items()
