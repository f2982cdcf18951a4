"""ROC, precision-recall and calibration curves of each class against the others, from binned held-out labels."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from s2spark.core.adaptation.anonymization import MIN_SAMPLES
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.arrays import Array
from s2spark.core.diagnostics.score_bins import assign_threshold_bins, choose_thresholds, sum_weights_by_bin
from s2spark.core.objective.families import Family

# Above this majority-class fraction, the error rate is insensitive to the minority classes.
MAX_BALANCED_PREVALENCE = 0.7
_MAX_BINS = 2**14  # the maximum bin count, summed over all classes
_MAX_QUANTILES = 2**18


@dataclass(frozen=True)
class ClassCurve:
    """One class against the others. The arrays have an entry per threshold, from the one that predicts the most rows.

    The metrics at a threshold are those of predicting the class in its bin and all later ones.
    """

    class_index: int
    thresholds: Array  # with two classes, thresholds on the probability of class 1, as in `setThreshold`
    probabilities: Array  # each bin's mean predicted probability of the class
    positives: Array  # each bin's total weight of positive rows, with row weights normalized to a mean of 1
    negatives: Array
    # `auc` and `average_precision` are computed before binning, and are NaN without both positives and negatives.
    auc: float
    average_precision: float

    @property
    def prevalence(self) -> float:
        return float(self.precision[0])

    @property
    def true_positives(self) -> Array:
        return self.positives[::-1].cumsum()[::-1]

    @property
    def false_positives(self) -> Array:
        return self.negatives[::-1].cumsum()[::-1]

    @property
    def precision(self) -> Array:
        return _divide_or_nan(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> Array:
        return _divide_or_nan(self.true_positives, self.true_positives[0])

    @property
    def false_positive_rate(self) -> Array:
        return _divide_or_nan(self.false_positives, self.false_positives[0])

    @property
    def f1(self) -> Array:
        true_positives = self.true_positives
        return _divide_or_nan(2 * true_positives, true_positives + self.false_positives + true_positives[0])

    @property
    def predicted_fraction(self) -> Array:
        predicted = self.true_positives + self.false_positives
        return _divide_or_nan(predicted, predicted[0])

    @property
    def error_rate(self) -> Array:
        true_positives, false_positives = self.true_positives, self.false_positives
        false_negatives = true_positives[0] - true_positives
        return _divide_or_nan(false_negatives + false_positives, true_positives[0] + false_positives[0])

    @property
    def best_index(self) -> int:
        """The index of the threshold with the highest F1."""
        return int(np.nan_to_num(self.f1).argmax())

    def interpolate_metrics(self, threshold: float) -> tuple[float, float]:
        """Return the recall and precision at `threshold`, which must lie within the range of `thresholds`."""
        order = np.argsort(self.thresholds)
        true_positives, false_positives = (
            np.interp(threshold, self.thresholds[order], counts[order])
            for counts in (self.true_positives, self.false_positives)
        )
        totals = np.array([self.positives.sum(), true_positives + false_positives])
        recall, precision = _divide_or_nan(np.full(2, true_positives), totals).tolist()
        return recall, precision

    def compute_calibration(self, max_points: int) -> tuple[Array, Array, Array]:
        """Return the mean probability, the class's frequency and the weight of at most `max_points` merged bins.

        The bins are merged to equal sums of the probability's standard deviation, which resolves a rare class better
        than equal row counts do.
        """
        weights = self.positives + self.negatives
        sizes = weights * np.sqrt(self.probabilities * (1 - self.probabilities) + 1e-12)
        point_indices = (
            ((sizes.cumsum() - sizes / 2) / sizes.sum() * max_points).astype(int).clip(0, max_points - 1)
        )
        totals = np.bincount(point_indices, weights)
        predicted, observed = (
            np.bincount(point_indices, values) for values in (weights * self.probabilities, self.positives)
        )
        is_used = totals > 0
        return predicted[is_used] / totals[is_used], observed[is_used] / totals[is_used], totals[is_used]


@dataclass(frozen=True)
class ScoreHistograms:
    """The saved form of a domain's curves. It is empty in regression, and for fewer than `MIN_SAMPLES` samples.

    The first axis of both arrays has the weighted rows and, if the weights differ, then the unweighted rows.
    """

    # weightings × bins × (class index, threshold, mean probability, positives, negatives). A binary
    # classifier stores only class 1.
    bins: Array = field(default_factory=lambda: np.empty((0, 0, 5)))
    # weightings × classes × (AUC, average precision)
    areas: Array = field(default_factory=lambda: np.empty((0, 0, 2)))

    @classmethod
    def from_held_out(cls, family: Family, held_out: HeldOut) -> ScoreHistograms:
        if not family.has_classes or len(held_out.sample_weights) < MIN_SAMPLES:
            return cls()
        min_rows = held_out.means.size // _MAX_BINS
        thresholds = [
            choose_thresholds(column, held_out.sample_indices, min_rows) for column in held_out.means.T
        ]
        return cls._from_thresholds(held_out, np.ones(len(held_out)), thresholds)

    @classmethod
    def from_merged_rows(cls, merged: HeldOut, row_counts: Array, replicate_count: int) -> ScoreHistograms:
        """Return the histograms of two classes. Each entry of `merged` stands for `row_counts` rows.

        The entries are in ascending order of probability. `replicate_count` rows count as one sample.
        """
        rows_per_quantile = max(replicate_count, row_counts.sum() // _MAX_QUANTILES)
        quantile_counts = np.diff(row_counts.cumsum() // rows_per_quantile, prepend=0).astype(int)
        quantiles = np.repeat(merged.means[:, 0], quantile_counts)
        return cls._from_thresholds(
            merged, row_counts, [choose_thresholds(quantiles, np.arange(len(quantiles)))]
        )

    @classmethod
    def _from_thresholds(
        cls, held_out: HeldOut, row_counts: Array, thresholds: list[Array]
    ) -> ScoreHistograms:
        """Return the histograms of `held_out`, binned at the array of `thresholds` for each of its outputs."""
        weightings = [held_out.weights / (held_out.weights.sum() / row_counts.sum())]
        if not np.allclose(weightings[0], row_counts):
            weightings.append(row_counts)
        bins, areas, is_binary = [], [], len(thresholds) == 1
        for output, probabilities in enumerate(held_out.means.T):
            class_index = 1 if is_binary else output
            is_positive = held_out.labels == class_index
            bins.append(
                [
                    _sum_bins(
                        class_index, thresholds[output], probabilities, is_positive, weights, row_counts
                    )
                    for weights in weightings
                ]
            )
            if is_binary:
                areas.append([compute_areas(-probabilities, ~is_positive, weights) for weights in weightings])
            areas.append([compute_areas(probabilities, is_positive, weights) for weights in weightings])
        return cls(np.concatenate(bins, axis=1), np.stack(areas, axis=1))

    @property
    def class_count(self) -> int:
        """The count of classes, or 0 if there are no curves."""
        return int(self.areas.shape[1])

    @property
    def row_count(self) -> int:
        """The count of held-out rows."""
        if not self.class_count:
            return 0
        curve = self.get_curve(1, use_weights=False)
        return round(curve.positives.sum() + curve.negatives.sum())

    def get_curve(self, class_index: int, use_weights: bool = True) -> ClassCurve:
        """Return the curve of `class_index` against the other classes, with or without the row weights."""
        weighting = 0 if use_weights else -1
        bins, (auc, average_precision) = self.bins[weighting], self.areas[weighting, class_index].tolist()
        if self.class_count == 2 and class_index == 0:
            _, thresholds, probabilities, negatives, positives = bins[::-1].T
            thresholds, probabilities = np.append(1.0, thresholds[:-1]), 1 - probabilities
        else:
            _, thresholds, probabilities, positives, negatives = bins[bins[:, 0] == class_index].T
        return ClassCurve(
            class_index, thresholds, probabilities, positives, negatives, auc, average_precision
        )


def compute_areas(scores: Array, is_positive: Array, weights: Array) -> tuple[float, float]:
    """Return the area under the ROC curve and the average precision, or NaNs without positives or negatives."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    positives = np.bincount(ranks, np.where(is_positive, weights, 0))
    negatives = np.bincount(ranks, np.where(is_positive, 0, weights))
    if not (positives.any() and negatives.any()):
        return np.nan, np.nan
    true_positives, false_positives = positives.cumsum(), negatives.cumsum()
    auc = negatives @ (true_positives - positives / 2) / (true_positives[-1] * false_positives[-1])
    precision = np.nan_to_num(_divide_or_nan(true_positives, true_positives + false_positives))
    return float(auc), float(positives @ precision / true_positives[-1])


def _sum_bins(
    class_index: int,
    thresholds: Array,
    probabilities: Array,
    is_positive: Array,
    weights: Array,
    row_counts: Array,
) -> Array:
    """Return one class's rows of `ScoreHistograms.bins`."""
    bins, bin_count = assign_threshold_bins(probabilities, thresholds), len(thresholds)
    means = np.bincount(bins, weights * probabilities) / np.maximum(np.bincount(bins, weights), 1e-300)
    positives, negatives = (
        sum_weights_by_bin(bins[mask], weights[mask], bin_count, row_counts[mask].sum())
        for mask in (is_positive, ~is_positive)
    )
    return np.column_stack([np.full(bin_count, class_index), thresholds, means, positives, negatives])


def _divide_or_nan(numerator: Array, denominator: Array | float) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(numerator / denominator)
