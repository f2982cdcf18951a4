"""Moments for several labels, in which each row's features are summed once."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from s2spark.core.arrays import Array, group_indices
from s2spark.core.data.accumulator import Accumulator
from s2spark.core.data.blocks import Block
from s2spark.core.data.folds import NO_FOLD
from s2spark.core.data.moments import Moments

_MAX_VALUES = 25_000_000  # the maximum value count of the buffers and scatter matrices of all strata
_MIN_STRATUM_VALUES, _SCATTERS_PER_STRATUM = 2**17, 5  # the memory of an `Accumulator`, with its buffer


class SharedMoments:
    """The moments of [features, labels] in each stratum: the rows of one fold that have the same labels missing.

    A label's moments are sums over strata. Nothing is subtracted, which would cause cancellation.
    """

    def __init__(self, feature_count: int, label_count: int) -> None:
        self._feature_count, self._label_count = feature_count, label_count
        stratum_values = max(_MIN_STRATUM_VALUES, _SCATTERS_PER_STRATUM * feature_count**2)
        self._max_strata = max(1, _MAX_VALUES // stratum_values)
        # A key is the fold, followed by one bit for each label that is present.
        self._strata: dict[int, Accumulator] = {}

    def add_rows(self, features: Array, labels: Array, folds: Array, is_eligible: Array) -> Array:
        """Add the rows of the mask `is_eligible`, and return the mask of those that were added.

        `labels` and `folds` are labels × rows, with `NO_FOLD` where a label is missing. A row is omitted if its
        labels disagree on its fold, or if its stratum would exceed the memory limit.
        """
        has_label, row_folds = folds != NO_FOLD, folds.max(axis=0).clip(0)
        candidates = np.flatnonzero(is_eligible & ((folds == row_folds) | ~has_label).all(axis=0))
        patterns = (1 << np.arange(self._label_count)) @ has_label
        keys = (row_folds << self._label_count | patterns)[candidates]
        is_added = np.zeros(len(is_eligible), bool)
        if not len(candidates):
            return is_added
        columns = np.hstack([features, np.where(has_label, labels, 0.0).T])
        for indices in sorted(group_indices(keys), key=len, reverse=True):
            key, rows = int(keys[indices[0]]), candidates[indices]
            if key in self._strata or len(self._strata) < self._max_strata:
                added = Accumulator.from_block(Block.from_arrays(columns[rows]), extremes=True)
                # Flush a new stratum's buffer, because an `Accumulator` without moments would buffer all of a
                # task's rows.
                self._strata[key] = self._strata[key] + added if key in self._strata else added.flush_buffer()
                is_added[rows] = True
        return is_added

    def pop_moments(self) -> Iterator[tuple[int, int, Moments]]:
        """Yield (label index, fold, moments) for each stratum and label. Rows without that label have `NO_FOLD`."""
        feature_count, label_count = self._feature_count, self._label_count
        for key in sorted(self._strata):
            moments = self._strata.pop(key).flush_buffer().moments
            for index in range(label_count):
                fold = key >> label_count if key >> index & 1 else NO_FOLD
                yield index, fold, moments.select_label(feature_count, feature_count + index)
