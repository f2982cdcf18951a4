"""Detect mistyped regression labels, such as 151.7 for 15.17, without trimming a skewed or heavy-tailed label.

Labels are compared with the held-out predictions of a ridge regression. Student's t distribution is fitted to the
other rows' residuals, so the heavier their tail is, the farther an outlier must lie.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import Block, compute_column_extremes, stack_blocks, to_dense
from s2spark.core.data.folds import hash_labeled_rows, hash_rows
from s2spark.core.data.replicates import find_replicate_sets
from s2spark.core.data.ridge_residuals import RidgePath, standardize_features
from s2spark.core.data.sampling import RowSample, choose_sample_size
from s2spark.exceptions import format_count, format_name_list

MAX_OUTLIERS = 10  # above this count, outlying samples are treated as part of the label distribution
_MAX_OUTLIER_FRACTION = 0.15
_FALSE_POSITIVE_RATE = 0.002  # the false positive rate per data set, if the residuals follow a t distribution
_MIN_GAP = 2  # the minimum ratio of an outlier's residual to the largest inlier residual
_MIN_TAIL_ROWS = 8
# The significance level for separation by one feature, which can occur by chance.
_SEPARATION_SIGNIFICANCE = 0.05
# Below this sample count, as for a label with few distinct values, each row is tested separately.
_MIN_SAMPLES = 20
_DEGREES_OF_FREEDOM, _RELATIVE_SCALES = np.geomspace(1, 32, 11), np.geomspace(0.25, 4, 33)
_TYPO_FACTORS = np.array([-1, 1e-3, 1e-2, 0.1, 10, 100, 1e3])  # the factors that can restore a mistyped label
_MAX_ROWS, _MAX_RANK = 2048, 512  # limits on the ridge regression, which bound its cost
_SAMPLED_VALUES, _MIN_SAMPLED_ROWS = 2**17, 32  # the size of the row sample that a task returns
_EXTREME_ROWS = 2 * MAX_OUTLIERS  # the count of rows kept at each extreme of the labels


def find_label_outliers(rows: Block, is_count: bool, total_row_count: int | None = None) -> Array:
    """Return the mask of the rows whose label is mistyped. It does not depend on the rows' order.

    If `rows` is a sample of `total_row_count` rows, it must come from `merge_label_samples`.
    """
    hashes = hash_rows(rows.features, 0)
    indices = _sample_row_indices(rows, hashes)
    is_outlier = np.zeros(len(rows), bool)
    if len(indices) <= _MIN_TAIL_ROWS or (is_count and rows.labels.min() < 0):
        return is_outlier
    # Group replicates into one sample, because their shared label would leak into each other's leave-one-out
    # predictions.
    sample = rows.take(indices)
    sample_ids = find_replicate_sets(sample.features, hashes[indices], sample.labels, classes=False)
    keys = np.column_stack([sample_ids, sample.labels])
    _, first_indices, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    if len(first_indices) < _MIN_SAMPLES:
        first_indices = inverse = np.arange(len(sample))
    comparison_count = len(first_indices) * (total_row_count or len(rows)) / len(indices)
    is_outlying_sample = _test_samples(sample.take(first_indices), is_count, comparison_count)
    is_outlier[indices] = is_outlying_sample[inverse.ravel()]
    return is_outlier


def describe_label_outliers(labels: Array, label_col: str) -> str:
    """Return a warning prefix that lists the outlying `labels` of the column `label_col`."""
    values = format_name_list([float(f"{label:.12g}") for label in np.unique(labels)], MAX_OUTLIERS)
    return (
        f"Column '{label_col}' looks mistyped in {format_count(len(labels), 'labeled row')}, where it is "
        f"{values}: the features predict a very different value."
    )


def sample_labels(rows: Block, random: np.random.Generator) -> list[RowSample]:
    """Return mergeable samples: random rows, those with the lowest labels, and those with the highest."""
    sample_sizes = (
        choose_sample_size(rows, _SAMPLED_VALUES, _MIN_SAMPLED_ROWS, _MAX_RANK),
        _EXTREME_ROWS,
        _EXTREME_ROWS,
    )
    return [
        RowSample.from_keys(keys, rows, sample_size)
        for keys, sample_size in zip(draw_label_sample_keys(rows.labels, random), sample_sizes, strict=True)
    ]


def draw_label_sample_keys(labels: Array, random: np.random.Generator) -> list[Array]:
    """Return the rows' keys for each of the samples of `sample_labels`."""
    return [random.random(len(labels)), labels, -labels]


def merge_label_samples(samples: Sequence[RowSample]) -> Block:
    """Return the distinct rows of the samples from `sample_labels`."""
    rows = stack_blocks([sample.rows for sample in samples])
    return rows.take(np.unique(hash_labeled_rows(rows), return_index=True)[1])


def match_rows(rows: Block, reference_rows: Block) -> Array:
    """Return the mask of the `rows` that equal one of `reference_rows` in features and label."""
    return np.isin(hash_labeled_rows(rows), hash_labeled_rows(reference_rows))


def _sample_row_indices(rows: Block, hashes: Array) -> Array:
    """Return a pseudorandom sample and the rows with extreme labels, in an order that depends only on content."""
    order = np.lexsort((rows.labels, hashes))
    by_label = order[np.argsort(rows.labels[order], kind="stable")]
    is_sampled = np.zeros(len(rows), bool)
    is_sampled[order[: _MAX_ROWS if rows.feature_count <= _MAX_RANK // 2 else _MAX_RANK]] = True
    is_sampled[by_label[:_EXTREME_ROWS]] = is_sampled[by_label[-_EXTREME_ROWS:]] = True
    return order[is_sampled[order]]


def _test_samples(rows: Block, is_count: bool, comparison_count: float) -> Array:
    """Return the mask of the outliers among `rows`.

    As in the generalized ESD test, the largest residual is excluded in turn, so that outliers cannot mask each other.
    """
    features = standardize_features(rows.features)
    path = RidgePath.from_features(features)
    is_outlier, suspects = np.zeros(len(rows), bool), np.empty(0, int)
    fit = _RidgeFit.from_path(path, rows, is_count, suspects)
    for _ in range(min(MAX_OUTLIERS, int(np.ceil(_MAX_OUTLIER_FRACTION * len(rows))))):
        suspects = np.append(
            suspects, np.delete(np.arange(len(rows)), suspects)[fit.absolute_inlier_residuals.argmax()]
        )
        fit = _RidgeFit.from_path(path, rows, is_count, suspects)
        for index in fit.find_significant(
            suspects[~is_outlier[suspects]], _FALSE_POSITIVE_RATE / comparison_count
        ):
            is_outlier[index] = not _is_corroborated(index, fit.residuals, features)
    return is_outlier


def _is_corroborated(index: int, residuals: Array, features: Matrix) -> bool:
    """Return whether the features identify the rows with a similar residual, as in a rare category or past a step.

    They do if the nearest row is one of them, or if a threshold on one feature selects exactly them.
    """
    ratios = residuals / residuals[index]
    is_similar = (ratios > 1 / _MIN_GAP) & (ratios < _MIN_GAP)
    if is_similar.sum() < 2:
        return False
    distances = np.ravel((features * features).sum(1)) - 2 * (features @ to_dense(features[[index]])[0])
    distances[index] = np.inf
    (lows, highs), (other_lows, other_highs) = (
        compute_column_extremes(features[rows]) for rows in (is_similar, ~is_similar)
    )
    p_value = 2 * features.shape[1] / special.comb(len(residuals), is_similar.sum())
    is_separable = p_value < _SEPARATION_SIGNIFICANCE and ((lows > other_highs) | (highs < other_lows)).any()
    return bool(is_separable or is_similar[distances == distances.min()].all())


@dataclass(frozen=True)
class _RidgeFit:
    """Held-out predictions of fits that exclude the `suspects`. Counts are compared by their square roots."""

    labels: Array
    suspects: Array
    power: float  # the exponent applied to the labels
    predictions: Array  # the predictions of labels ** power
    scales: Array  # each residual's relative standard deviation

    @classmethod
    def from_path(cls, path: RidgePath, rows: Block, is_count: bool, suspects: Array) -> _RidgeFit:
        """Return the fit on `path` whose penalty gives the smallest mean absolute residual."""
        targets = (np.log(rows.labels + 0.5) if is_count else rows.labels) - rows.get_offsets_or_zeros()
        residuals, variances = path.compute_residuals(targets, suspects)
        best_index = np.delete(abs(residuals), suspects, axis=1).mean(1).argmin()
        predictions = targets - residuals[best_index] + rows.get_offsets_or_zeros()
        if is_count:
            predictions = np.exp(np.minimum(predictions, 700) / 2)
        power = 0.5 if is_count else 1
        predictions += np.median(np.delete(rows.labels**power - predictions, suspects))
        # Treat a weight below the median as a proportionally lower label precision.
        precisions = np.minimum(rows.weights / np.median(rows.weights), 1)
        return cls(rows.labels, suspects, power, predictions, np.sqrt(variances[best_index] / precisions))

    @property
    def residuals(self) -> Array:
        return self.labels**self.power - self.predictions

    @property
    def absolute_inlier_residuals(self) -> Array:
        """The absolute studentized residuals of the rows that are not suspects."""
        return np.delete(abs(self.residuals) / self.scales, self.suspects)

    def find_significant(self, indices: Array, significance: float) -> Array:
        """Return those of the suspects at `indices` that lie beyond the tail, or that a typo explains far better."""
        absolute_inlier_residuals = self.absolute_inlier_residuals
        absolute_residuals = abs(self.residuals) / self.scales
        suspects = indices[absolute_residuals[indices] > _MIN_GAP * absolute_inlier_residuals.max()]
        # Exclude rows with the modal label, such as the zeros of a zero-inflated label, from the tail estimate.
        inlier_labels = np.delete(self.labels, self.suspects)
        values, counts = np.unique(inlier_labels, return_counts=True)
        reference = absolute_inlier_residuals[
            (inlier_labels != values[counts.argmax()]) | (counts.max() == 1)
        ]
        if not len(suspects) or np.count_nonzero(reference) <= _MIN_TAIL_ROWS:
            return suspects[:0]
        distribution = _ResidualDistribution.from_residuals(reference[reference > 0], len(self.suspects))
        return suspects[[self._compute_p_value(index, distribution) < significance for index in suspects]]

    def _compute_p_value(self, index: int, distribution: _ResidualDistribution) -> float:
        """Return the smaller of the tail probability and the likelihood ratio against the likeliest typo."""
        factors = np.append(1, _TYPO_FACTORS[(_TYPO_FACTORS > 0) | (self.power == 1)])
        absolute_residuals = (
            abs((factors * self.labels[index]) ** self.power - self.predictions[index]) / self.scales[index]
        )
        densities = distribution.compute_density(absolute_residuals) * abs(factors) ** self.power
        return min(
            distribution.compute_survival(absolute_residuals[0]),
            densities[0] / max(densities[1:].max(), 1e-300),
        )


@dataclass(frozen=True)
class _ResidualDistribution:
    """The posterior predictive distribution of absolute residuals: a mixture of Student's t distributions."""

    degrees_of_freedom: Array  # every field has shape (components, 1)
    scales: Array
    weights: Array

    @classmethod
    def from_residuals(cls, absolute_residuals: Array, censored_count: int) -> _ResidualDistribution:
        """Return the distribution, given the `absolute_residuals` and `censored_count` larger ones."""
        grids = np.meshgrid(_DEGREES_OF_FREEDOM, np.median(absolute_residuals) * _RELATIVE_SCALES)
        degrees, scales = (grid.reshape(-1, 1) for grid in grids)
        log_likelihoods = _compute_t_log_density(absolute_residuals, degrees, scales).sum(1, keepdims=True)
        log_likelihoods += special.xlogy(
            censored_count, special.stdtr(degrees, -absolute_residuals.max() / scales)
        )
        return cls(degrees, scales, special.softmax(log_likelihoods))

    def compute_survival(self, absolute_residual: float) -> float:
        tail_probabilities = special.stdtr(self.degrees_of_freedom, -absolute_residual / self.scales)
        return float(2 * (self.weights * tail_probabilities).sum())

    def compute_density(self, absolute_residuals: Array) -> Array:
        log_densities = _compute_t_log_density(absolute_residuals, self.degrees_of_freedom, self.scales)
        return (self.weights * np.exp(log_densities)).sum(0)


def _compute_t_log_density(values: Array, degrees: Array, scales: Array) -> Array:
    """Return the log density of Student's t at `values`. Importing scipy.stats would slow every process's start."""
    denominators = scales * np.sqrt(degrees)
    norms = np.hypot(1, values / denominators)
    log_normalizers = np.log(denominators) + special.betaln(0.5, degrees / 2)
    return -(degrees + 1) * np.log(norms) - log_normalizers
