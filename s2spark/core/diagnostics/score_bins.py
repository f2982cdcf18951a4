"""Partition held-out rows by their predicted probabilities into bins of at least `MIN_SAMPLES` samples.

A saved model stores only each bin's label counts. A smaller bin would disclose the label of a row whose features,
and so whose probability, are known.
"""

from __future__ import annotations

import math

import numpy as np

from s2spark.core.adaptation.anonymization import MIN_SAMPLES
from s2spark.core.arrays import Array

# A threshold is a multiple of 1 / denominator, for the first denominator that gives a valid split.
_COARSE_DENOMINATORS = (2, 10, 20, 100)
_FINE_DENOMINATORS = (200, 1000, 10**4, 10**5, 10**6)
# The minimum fraction of all rows in a bin that `_FINE_DENOMINATORS` may split.
_MIN_FINE_SPLIT_FRACTION = 0.04


def choose_thresholds(probabilities: Array, samples: Array, min_rows: int = 0) -> Array:
    """Return ascending round thresholds from 0, whose bins each have `MIN_SAMPLES` samples and `min_rows` rows.

    `samples` has each row's sample index, which replicates share.
    """
    order = np.argsort(probabilities, kind="stable")
    probabilities, samples = probabilities[order], samples[order]
    thresholds, pending = [0.0], [(0, len(order))]
    while pending:
        start, end = pending.pop()
        if not (splits := _find_valid_splits(samples[start:end], min_rows)):
            continue
        denominators: tuple[int, ...] = _COARSE_DENOMINATORS
        if end - start >= _MIN_FINE_SPLIT_FRACTION * len(order):
            denominators += _FINE_DENOMINATORS
        low, high = probabilities[start + splits[0] - 1], probabilities[start + splits[-1]]
        if (threshold := _find_round_threshold(low, high, denominators)) is not None:
            middle = int(np.searchsorted(probabilities, threshold, "right"))
            thresholds.append(threshold)
            pending += [(start, middle), (middle, end)]
    return np.sort(thresholds)


def build_threshold_grid() -> Array:
    """Return ascending thresholds from 0: the multiples of 0.001, and finer ones near 0 and 1."""
    tails = [
        numerators / denominator
        for denominator in _FINE_DENOMINATORS[2:]
        for numerators in (np.arange(1, 100), denominator - np.arange(1, 100))
    ]
    return np.unique(np.concatenate([np.arange(1000) / 1000, *tails]))


def assign_threshold_bins(probabilities: Array, thresholds: Array) -> Array:
    """Return the index of the highest of `thresholds` that each probability exceeds, or 0 if it exceeds none."""
    return np.asarray(np.searchsorted(thresholds[1:], probabilities))


def assign_joint_bins(probabilities: Array, samples: Array) -> Array:
    """Return a bin index for each row of `probabilities` (rows × classes), by recursive splits as in a k-d tree."""
    bins, bin_count, pending = np.zeros(len(samples), int), 0, [np.arange(len(samples))]
    while pending:
        indices = pending.pop()
        values = probabilities[indices, probabilities[indices].var(0).argmax()]
        order = np.argsort(values, kind="stable")
        if splits := _find_valid_splits(samples[indices[order]], 0):
            middle = np.clip(np.count_nonzero(values <= values.mean()), splits[0], splits[-1])
            pending += np.split(indices[order], [middle])
        else:
            bins[indices] = bin_count
            bin_count += 1
    return bins


def sum_weights_by_bin(bins: Array, weights: Array, bin_count: int, row_count: float) -> Array:
    """Return each bin's sum of `weights`, rounded to a multiple of the mean weight of their `row_count` rows.

    An exact sum of distinct weights would identify the rows in it. The total is unchanged.
    """
    if not weights.any():
        return np.zeros(bin_count)
    mean_weight = weights.sum() / row_count
    cumulative_counts = np.rint(np.bincount(bins, weights, bin_count).cumsum() / mean_weight)
    return np.asarray(np.diff(cumulative_counts, prepend=0) * mean_weight)


def _find_valid_splits(samples: Array, min_rows: int) -> range:
    """Return the indices at which `samples` splits into two parts of `MIN_SAMPLES` samples and `min_rows` rows."""
    if len(samples) < 2 * max(MIN_SAMPLES, min_rows):
        return range(0)
    left_size, right_size = (max(_compute_min_bin_size(side), min_rows) for side in (samples, samples[::-1]))
    return range(left_size, len(samples) - right_size + 1)


def _compute_min_bin_size(samples: Array) -> int:
    """Return the length of the shortest prefix of `samples` with `MIN_SAMPLES` distinct values, or the full length."""
    distinct_samples = set()
    for row_count, sample in enumerate(samples, 1):
        distinct_samples.add(sample)
        if len(distinct_samples) == MIN_SAMPLES:
            return row_count
    return len(samples)


def _find_round_threshold(low: float, high: float, denominators: tuple[int, ...]) -> float | None:
    """Return a positive fraction near the middle of [`low`, `high`), with the first possible of `denominators`."""
    for denominator in denominators:
        numerator = math.floor((low + high) / 2 * denominator)
        for threshold in (numerator / denominator, (numerator + 1) / denominator):
            if low <= threshold < high and threshold > 0:
                return threshold
    return None
