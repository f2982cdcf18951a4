"""Detect replicates among unlabeled rows."""

from __future__ import annotations

import numpy as np

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.folds import hash_rows
from s2spark.core.data.replicates import MAX_REPLICATES, find_replicate_sets


def find_samples(features: Matrix) -> Array:
    """Return a sample index for each row, shared by rows that are equal or nearly equal."""
    count = features.shape[0]
    if count < MAX_REPLICATES:
        return np.arange(count)
    return find_replicate_sets(features, hash_rows(features, 0), np.zeros(count), classes=False)


def estimate_replicate_count(sample: Matrix | None, count: int) -> float:
    """Return the mean replicate count among `count` rows, from `sample`. It is 1 if the sample is too small."""
    if sample is None or not 0 < count <= 4 * sample.shape[0]:
        return 1.0
    return extrapolate_replicate_count(find_samples(sample), count)


def extrapolate_replicate_count(sample_indices: Array, row_count: int) -> float:
    """Return the mean replicate count among `row_count` rows, from the `sample_indices` of a random part of them.

    It is capped at `MAX_REPLICATES`, because the estimate from a small part has high variance.
    """
    other_count = np.bincount(sample_indices)[sample_indices].mean() - 1
    return float(min(1 + other_count * row_count / len(sample_indices), MAX_REPLICATES))
