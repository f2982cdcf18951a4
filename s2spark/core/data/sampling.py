"""Bottom-k sampling: the rows with the k lowest keys. Samples of partitions merge into the sample of all rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block, stack_blocks


@dataclass(frozen=True)
class RowSample:
    """The at most `size` rows with the lowest keys, in no particular order. Samples merge with `+`."""

    keys: Array
    rows: Block
    size: int

    @classmethod
    def from_keys(cls, keys: Array, rows: Block, size: int) -> Self:
        indices = np.argpartition(keys, min(size, len(keys)) - 1)[:size]
        return cls(keys[indices], rows.take(indices), size)

    def __add__(self, other: RowSample) -> Self:
        return self.from_keys(
            np.append(self.keys, other.keys), stack_blocks([self.rows, other.rows]), self.size
        )

    @property
    def is_full(self) -> bool:
        return len(self.keys) == self.size

    def sort_rows(self) -> Block:
        """Return the rows in the order of their keys, which does not depend on the order of the merges."""
        return self.rows.take(np.argsort(self.keys))


class RowSampler:
    """Extends `sample` by a stream of rows. Rows whose keys are too high are never copied, and merges are batched."""

    def __init__(self, sample: RowSample) -> None:
        self._sample = sample
        self._pending_keys: list[Array] = []
        self._pending_rows: list[Block] = []

    def add_rows(self, keys: Array, rows: Block, indices: Array) -> None:
        """Add the `rows` at `indices`, which have `keys`."""
        is_candidate = keys < (self._sample.keys.max() if self._sample.is_full else np.inf)
        if is_candidate.any():
            self._pending_keys.append(keys[is_candidate])
            self._pending_rows.append(rows.take(indices[is_candidate]))
            if sum(map(len, self._pending_keys)) >= self._sample.size:
                self.merge_rows()

    def merge_rows(self) -> RowSample:
        """Return the sample of all rows so far."""
        keys = np.concatenate([self._sample.keys, *self._pending_keys])
        rows = stack_blocks([self._sample.rows, *self._pending_rows])
        self._sample = RowSample.from_keys(keys, rows, self._sample.size)
        self._pending_keys, self._pending_rows = [], []
        return self._sample


class DistinctRowSample(RowSample):
    """A sample that is sorted by key, and in which rows with equal keys are one row with their total weight."""

    @classmethod
    def from_keys(cls, keys: Array, rows: Block, size: int) -> Self:
        keys, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        weights = np.bincount(inverse, rows.weights)[:size]
        return cls(keys[:size], replace(rows.take(first_indices[:size]), weights=weights), size)


def choose_sample_size(rows: Block, max_values: int, min_rows: int, max_rows: int) -> int:
    """Return how many rows like `rows` store `max_values` feature values, clipped to [`min_rows`, `max_rows`]."""
    row_count = max_values * len(rows) // max(rows.features.size, 1)
    return min(max(row_count, min_rows), max_rows)
