"""Hypotheses for the shift of a regression's mean prediction. Each sets the mean and the gain of the predictions.

All quantities are on the scale of the linear predictor.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.shift import Shift
from s2spark.core.adaptation.source import Source
from s2spark.core.arrays import Array

MIN_ROWS = 10  # up to this row count, the mean and the variance are mostly sampling error
_MAX_EXTRAPOLATION_WEIGHT = 0.5


@dataclass(frozen=True)
class PredictionShift:
    """The change from the source to a domain of the mean prediction, as the weighted candidates predict it."""

    target: StandardizedDomain
    shift: Shift
    coefficients: Array  # the weighted mean of the candidates' coefficients
    size: float  # the change of the mean linear predictor
    disagreement: float  # the variance of `size` among the candidates

    @property
    def sampling_variance(self) -> float:
        """The variance of the change in the mean label without a shift."""
        return self.target.source.baseline_label_variance * self.target.sampling_variance


@dataclass(frozen=True)
class Alignment:
    weight: float
    mean_shift: float  # the estimated change of the mean label
    squared_error: float  # the expected squared error of `mean_shift`
    gain: float = 1.0  # the factor on the coefficients


def list_alignments(
    prediction_shift: PredictionShift, measurement_probability: float, is_certain: bool
) -> list[Alignment]:
    """Return the alignments that have a weight. `is_certain` is whether the user specified a measurement shift."""
    shift, scaled_weight = prediction_shift.shift, 1.0 if is_certain else measurement_probability / 2
    # The weight of the unshrunk estimate decreases with `residual_distance` and `scale_ratio`.
    extrapolation_weight = (
        _MAX_EXTRAPOLATION_WEIGHT * max(1 - shift.residual_distance, 0) / max(shift.scale_ratio, 1)
    )
    # The exponential link would amplify the error of an unshrunk estimate.
    if not prediction_shift.target.source.family.is_quadratic:
        extrapolation_weight = 0.0
    alignments = [
        _build_measurement_alignment(prediction_shift, measurement_probability - scaled_weight, is_certain),
        _build_measurement_alignment(
            prediction_shift,
            scaled_weight,
            is_certain,
            _estimate_gain(prediction_shift.target, prediction_shift.coefficients),
        ),
        _build_population_alignment(
            prediction_shift, (1 - measurement_probability) * (1 - extrapolation_weight)
        ),
        Alignment(
            (1 - measurement_probability) * extrapolation_weight,
            prediction_shift.size,
            prediction_shift.disagreement,
        ),
    ]
    return [alignment for alignment in alignments if alignment.weight]


def _build_measurement_alignment(
    prediction_shift: PredictionShift, weight: float, is_certain: bool, gain: float = 1.0
) -> Alignment:
    """Return the alignment for a measurement shift, which keeps only the sampling error of the mean."""
    mean_shift, variance = gain * prediction_shift.size, prediction_shift.sampling_variance
    artifact = shrink_estimate(mean_shift, variance)
    if is_certain:  # the artifact's prior variance grows with `shift.distance`
        distance_variance = prediction_shift.target.source.baseline_label_variance * (
            prediction_shift.shift.distance**2 - prediction_shift.shift.sampling_distance**2
        )
        artifact = mean_shift - mean_shift * variance / (
            variance + max(distance_variance, mean_shift * artifact)
        )
    # A true label-mean shift changes all candidates' predictions equally, so the estimate shrinks as
    # `disagreement` grows.
    return Alignment(
        weight,
        (mean_shift - artifact) * variance / (variance + prediction_shift.disagreement),
        variance,
        gain,
    )


def _build_population_alignment(prediction_shift: PredictionShift, weight: float) -> Alignment:
    """Return the alignment for a population shift, which shrinks `prediction_shift` by its posterior variance."""
    mean_shift = shrink_estimate(
        prediction_shift.size,
        compute_prediction_shift_variance(prediction_shift.target.source, prediction_shift.target.center),
    )
    return Alignment(
        weight, mean_shift, prediction_shift.disagreement + (prediction_shift.size - mean_shift) ** 2
    )


def compute_prediction_shift_variance(source: Source, step: Array) -> float:
    """Return the posterior variance of the change in the prediction, for a `step` of the standardized features."""
    squares = source.covariance.compute_squared_projections(step) / (
        source.covariance.spectrum + source.ridge
    )
    if source.has_linear_dependencies:
        # Exclude the null space, so that a new category's variance does not shrink the estimate for the other features.
        squares[-1] = 0
    return float(source.noise_variances[0] / source.effective_count * squares.sum())


def _estimate_gain(target: StandardizedDomain, coefficients: Array) -> float:
    """Return the factor that gives the predictions the standard deviation that they have on the source."""
    source = target.source
    explained_variance = (source.label_variance - source.errors[0]) / source.curvature**2
    source_variance = min(source.covariance.compute_variance(coefficients), explained_variance)
    target_variance = target.covariance.compute_variance(coefficients)
    is_unknown = source.covariance.is_residual_dominated or target.count <= MIN_ROWS
    if is_unknown or min(target_variance, source_variance) <= 0:
        return 1.0
    log_gain = float(np.log(source_variance / target_variance)) / 2
    return float(np.exp(shrink_estimate(log_gain, target.sampling_variance / 2)))


def shrink_estimate(value: float, variance: float) -> float:
    """Return `value` shrunk toward 0, by half where it is two standard deviations of a noise with `variance`."""
    return value / (1 + (4 * variance / value**2) ** 2) if value**2 > 1e-8 * variance else 0.0
