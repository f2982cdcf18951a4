"""Detect features that a model depends on and that have stopped varying, as after a sensor fails or is imputed.

A model saves no histogram, so a feature's reference distribution is known only by its mean, variance and range.
Those bound how often it can have one value, which distinguishes a failed sensor from a rare category or term.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from s2spark.core.adaptation import Source
from s2spark.core.adaptation.gaussian_summary import GaussianSummary
from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import to_dense
from s2spark.core.diagnostics.beta_binomial import compute_upper_tail

_MAX_FEATURES = 64  # the count of features to test, in order of their contribution to the predictions
# The minimum variance contribution of a tested feature, relative to min(prediction variance, noise variance).
_MIN_CONTRIBUTION = 0.02
# The distance from the mode, in reference standard deviations, within which a value equals the mode.
_MODE_TOLERANCE = 0.2
_MIN_STUCK_FRACTION = 0.25  # the fraction of rows that must share the mode


def find_stuck_features(
    source: Source,
    extremes: Array,
    reference: GaussianSummary,
    coefficients: Array,
    sample: Matrix,
    rows_per_sample: float,
    significance: float,
) -> list[int]:
    """Return the indices of the stuck features of `sample`, the most important first.

    `extremes` are those of the labeled rows, and `coefficients` refer to the standardized features.
    """
    importances = (coefficients**2).sum(0)
    min_contribution = _MIN_CONTRIBUTION * min(
        reference.covariance.compute_variance(coefficients).sum(), source.noise_variances[0]
    )
    p_values: dict[int, float] = {}
    for index in np.argsort(-importances, kind="stable")[:_MAX_FEATURES]:
        feature = _ReferenceFeature.from_summaries(source, extremes, reference, index)
        column = source.columns[index]
        if importances[index] * feature.variance / source.scale[index] ** 2 > min_contribution:
            p_value = feature.compute_p_value(np.sort(to_dense(sample[:, [column]])[:, 0]), rows_per_sample)
            if p_value is not None:
                p_values[int(column)] = p_value
    return [column for column, p_value in p_values.items() if p_value < significance / len(p_values)]


@dataclass(frozen=True)
class _ReferenceFeature:
    """One feature on the rows that the model was last fitted or adapted on, in the feature's own units."""

    row_count: float
    mean: float
    variance: float  # a lower bound on the feature's variance
    low: float
    high: float

    @classmethod
    def from_summaries(
        cls, source: Source, extremes: Array, reference: GaussianSummary, index: int
    ) -> _ReferenceFeature:
        """Return the feature at `index`. Its range is the source's, scaled and shifted to `reference`'s moments."""
        center, scale, shift = source.center[index], source.scale[index], reference.center[index]
        relative_variance = 1.0
        # A `center` of 0 means that `reference` is the source, whose standardized variances are 1.
        if reference.center.any():
            unit_vector = np.eye(1, len(source.columns), index)[0]
            # Omit the residual variance, which may be due to other features, so that the result is a lower bound.
            relative_variance = (
                reference.covariance.compute_squared_projections(unit_vector)[:-1]
                @ reference.covariance.spectrum[:-1]
            )
        mean, extreme_values = center + scale * shift, extremes[:, source.columns[index]]
        origin = center if extreme_values[0] <= mean <= extreme_values[1] else mean
        low, high = origin + (extreme_values - center) * max(np.sqrt(relative_variance), 1)
        return cls(reference.count, mean, relative_variance * scale**2, low, high)

    def compute_p_value(self, values: Array, rows_per_sample: float) -> float | None:
        """Return the p-value of the mode's frequency in the sorted `values`, or None if no value is frequent enough."""
        tolerance = _MODE_TOLERANCE * np.sqrt(self.variance)
        neighbor_counts = np.searchsorted(values, values + 2 * tolerance, "right") - np.arange(len(values))
        start = neighbor_counts.argmax()
        distinct_values, tie_counts = np.unique(values, return_counts=True)
        has_tie = tie_counts.max() >= max(_MIN_STUCK_FRACTION * len(values), 2)
        if not has_tie and neighbor_counts[start] < (1 - _MIN_STUCK_FRACTION) * len(values):
            return None
        counts = len(values) / rows_per_sample, self.row_count / rows_per_sample
        mode = values[start + neighbor_counts[start] // 2]
        other_fraction = float(np.mean(abs(values - mode) > tolerance))
        p_values = [
            _compute_fraction_p_value(other_fraction, self._compute_min_distant_fraction(mode), *counts)
        ]
        mode = distinct_values[tie_counts.argmax()]
        if has_tie and self._is_interior(mode):
            p_values.append(self._compute_mean_square_p_value(values - mode, mode, *counts))
        if has_tie and self.low < mode < self.high and mode % 1:
            other_fraction = float(np.mean(values != mode))
            p_values.append(
                _compute_fraction_p_value(other_fraction, self._compute_min_unequal_fraction(mode), *counts)
            )
        return min(p_values)

    def _is_interior(self, value: float) -> bool:
        """Return whether `value` is a standard deviation inside the range, unlike an indicator's or a count's mode."""
        return bool(min(value - self.low, self.high - value) > np.sqrt(self.variance))

    def _compute_min_unequal_fraction(self, mode: float) -> float:
        """Return the minimum fraction of reference rows that differ from `mode`, from E[(x − low)(high − x)]."""
        expectation = max((self.mean - self.low) * (self.high - self.mean) - self.variance, 0)
        return 1 - expectation / ((mode - self.low) * (self.high - mode)) if expectation else 0.0

    def _compute_min_distant_fraction(self, mode: float) -> float:
        """Return the minimum fraction of reference rows that lie farther than the tolerance from `mode`."""
        offset, tolerance = abs(self.mean - mode), _MODE_TOLERANCE * np.sqrt(self.variance)
        max_square = max(mode - self.low, self.high - mode) ** 2
        if self._is_interior(mode) and mode % 1:
            # A non-integer interior `mode` indicates a continuous feature, so assume a uniform distribution.
            max_square /= 3
        distance_square = max(offset - tolerance, 0) ** 2
        cantelli_bound = distance_square / (distance_square + self.variance)
        range_bound = (self.variance + offset**2 - tolerance**2) / max(max_square, self.variance + offset**2)
        return float(max(cantelli_bound, range_bound))

    def _compute_mean_square_p_value(
        self, deviations: Array, mode: float, sample_count: float, reference_count: float
    ) -> float:
        """Return the p-value of an F test of the mean square about `mode`, with Box's degrees of freedom."""
        square, reference_square = np.mean(deviations**2), self.variance + (self.mean - mode) ** 2
        if not square:
            return 1.0
        # Add the extremes' contribution to the kurtosis, because the new sample may contain no tail values.
        tail_kurtosis = (
            ((self.low - mode) ** 4 + (self.high - mode) ** 4) / reference_square**2 / self.row_count
        )
        kurtosis = max(np.mean(deviations**4) / square**2, 3) + tail_kurtosis
        degrees_of_freedom = 2 * np.array([sample_count, reference_count]) / (kurtosis - 1)
        return float(special.fdtr(*degrees_of_freedom, square / reference_square))


def _compute_fraction_p_value(
    fraction: float, reference_fraction: float, sample_count: float, reference_count: float
) -> float:
    """Return the beta-binomial probability of at most `fraction` among `sample_count` rows."""
    if reference_fraction <= 0:
        return 1.0
    trial_count = max(int(sample_count), 1)
    shapes = (1 - reference_fraction) * reference_count + 1, reference_fraction * reference_count
    return compute_upper_tail(int((1 - fraction) * trial_count), trial_count, *shapes)
