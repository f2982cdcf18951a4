"""Summaries of held-out labels and predictions from which no single label can be read."""

from __future__ import annotations

import numpy as np

from s2spark.core.adaptation.anonymization import MIN_SAMPLES, MIN_SAMPLES_FOR_MEAN
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.arrays import Array, group_indices
from s2spark.core.diagnostics.score_bins import (
    assign_joint_bins,
    assign_threshold_bins,
    choose_thresholds,
    sum_weights_by_bin,
)
from s2spark.core.objective.families import Family, expand_probabilities

_MAX_BINS = 48
_MAX_SCORE_VALUES = 2**15  # the approximate maximum value count of a multiclass `summarize_scores`
# The minimum fraction of labels equal to an extreme for that extreme to count as a label bound.
_MIN_POINT_MASS = 0.05


def summarize_pairs(family: Family, held_out: HeldOut) -> Array:
    """Return rows of (predicted, actual, count), or none for fewer than `MIN_SAMPLES` samples.

    In regression, each prediction is replaced by the mean of a bin of at least `MIN_SAMPLES` samples. The actual
    value is that mean plus the rounded residual.
    """
    bin_count = min(len(held_out.sample_weights) // MIN_SAMPLES, _MAX_BINS)
    if not bin_count:
        return np.empty((0, 3))
    predicted, actual = held_out.predict_labels(family), held_out.labels
    if not family.has_classes:
        residuals, bins = actual - predicted, np.argsort(np.argsort(predicted)) * bin_count // len(predicted)
        rounding_step = residuals.std() / 3 or 1.0
        predicted = (np.bincount(bins, predicted) / np.bincount(bins))[bins]
        actual = predicted + np.round(residuals / rounding_step) * rounding_step
    return np.column_stack(np.unique(np.column_stack([predicted, actual]), axis=0, return_counts=True))


def summarize_scores(family: Family, held_out: HeldOut) -> Array:
    """Return rows of (log of a bin's mean probability of each class, label, weight), or none in regression."""
    if not family.has_classes or len(held_out.sample_weights) < MIN_SAMPLES:
        return np.empty((0, 0))
    is_binary = family.outputs == 1
    stride = 1 if is_binary else 1 + held_out.means.size // _MAX_SCORE_VALUES
    probabilities = expand_probabilities(held_out.means[::stride])
    labels = held_out.labels[::stride]
    weights = held_out.weights[::stride]
    samples = held_out.sample_indices[::stride]
    # Reuse the bins of `ScoreHistograms`, so that differencing the two summaries cannot isolate a row.
    if is_binary:
        bins = assign_threshold_bins(probabilities[:, 1], choose_thresholds(probabilities[:, 1], samples))
    else:
        bins = assign_joint_bins(probabilities, samples)
    means = np.stack([probabilities[indices].mean(0) for indices in group_indices(bins)])
    log_means, weights = np.log(np.maximum(means, 1e-300)), weights * len(held_out) / weights.sum()
    tables = []
    for indices in group_indices(labels):
        totals = sum_weights_by_bin(bins[indices], weights[indices], len(means), len(indices))
        label_column = np.full(np.count_nonzero(totals), labels[indices[0]])
        tables.append(np.column_stack([log_means[totals > 0], label_column, totals[totals > 0]]))
    return np.concatenate(tables)


def classify_scores(scores: Array, log_thresholds: Array) -> Array:
    """Return rows of (predicted class, label, weight) for `scores` from `summarize_scores`."""
    predicted = (scores[:, :-2] - log_thresholds).argmax(1)
    pairs, indices = np.unique(np.column_stack([predicted, scores[:, -2]]), axis=0, return_inverse=True)
    return np.column_stack([pairs, np.bincount(indices.ravel(), scores[:, -1])])


def compute_error_rate(pairs: Array) -> float:
    """Return the weighted error rate of `pairs`, which has rows of (predicted class, label, weight)."""
    return float(np.average(pairs[:, 0] != pairs[:, 1], weights=pairs[:, 2]))


def find_label_bounds(family: Family, held_out: HeldOut, earlier_bounds: Array | None) -> Array:
    """Return the lowest upper end and the highest lower end of an interval that can contain a label of `held_out`.

    They are finite where the scale has a limit: at an extreme that many labels share, and at 0 if none is negative.
    """
    labels = np.sort(held_out.labels)
    if family.has_classes:
        return np.array([-np.inf, np.inf])
    if earlier_bounds is not None:
        # Each of `earlier_bounds` stays valid until a label lies outside it.
        is_exceeded = [labels[0] < earlier_bounds[0], labels[-1] > earlier_bounds[1]]
        return np.where(is_exceeded, [-np.inf, np.inf], earlier_bounds)
    tie_count = max(MIN_SAMPLES_FOR_MEAN, _MIN_POINT_MASS * len(labels))
    is_limit = [np.count_nonzero(labels == extreme) >= tie_count for extreme in labels[[0, -1]]]
    return np.where(is_limit, labels[[0, -1]], [0 if labels[0] >= 0 else -np.inf, np.inf])
