"""The posterior probabilities of the causes of a shift in a classifier's mean logits on a domain.

A change of the class frequencies shifts the mean only within the span of the class means. A measurement artifact
shifts it in all directions, so the component outside that span estimates the artifact's size within it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.shift import LOW_VARIANCE, PooledMetric, Shift, find_anomaly
from s2spark.core.arrays import Array

# The squared mean shift per direction, in sampling variances, that is attributed to noise.
_NOISE_MARGIN = 1.75
_FALSE_ALARM_RATE = 0.01  # the level of the χ² test that raises `_NOISE_MARGIN` in low dimensions
# The ratio of an artifact's variance inside the span of the class means to that outside, per degree of freedom.
_ARTIFACT_RATIO = 1.5
_LARGE_ARTIFACT = 0.1  # the artifact variance, in logit variances, at which `ClassShift.size` is 0.5
# The variance that each of four label-shift magnitudes, the first being 0, adds to the standardized mean logits.
_LABEL_SHIFT_VARIANCES, _LABEL_SHIFT_PRIORS = np.array([0, 0.1, 0.5, 2.5]), np.array([0.7, 0.1, 0.1, 0.1])
# The unaligned candidates' weight for each of `_LABEL_SHIFT_VARIANCES`. It decreases because these candidates
# would split a nearly single-class domain into several classes.
_RELIABILITIES = np.array([1, 0.7, 0.5, 0])
_UNIFORM_WEIGHT = 0.3
_MAX_DEGREES_OF_FREEDOM = 3  # a cap, because the logit shifts of many classes are correlated


@dataclass(frozen=True)
class ClassShift:
    # Shape (2, 2), indexed by [has_artifact, has_prior_shift]. 1 − their sum is the supervised model's weight.
    probabilities: Array
    significance: float  # in [0, 1]: the artifact variance divided by its sum with the sampling variance
    size: float  # in [0, 1]: the artifact variance divided by its sum with `_LARGE_ARTIFACT`
    measurement_probability: float  # the `measurement_probability` of `Shift`
    is_specified: bool  # whether the `shift` Param is "measurement"

    @classmethod
    def from_target(cls, target: StandardizedDomain, measured: Shift, shift: str) -> ClassShift:
        """Return the probabilities for `target`, whose shift is `measured`. `shift` is the user's Param."""
        source, sampling_variance = target.source, target.sampling_variance
        # Subtract `anomaly.offsets`, so that a few anomalous features do not inflate the artifact estimate.
        anomaly = find_anomaly(target, measured) if shift == "auto" else None
        center = target.center - anomaly.offsets if anomaly else target.center
        logit_shift = _measure_logit_shift(target, center)
        degrees_of_freedom = min(max(len(source.baseline) - 1, 1), _MAX_DEGREES_OF_FREEDOM)
        # The class means have sampling error, so the noise outside their span grows with `logit_shift`.
        artifact_variance = (
            _ARTIFACT_RATIO
            * degrees_of_freedom
            * _measure_artifact(target, center, sampling_variance * (1 + logit_shift))
        )
        if source.covariance.is_residual_dominated and shift == "auto":
            # The eigenvectors cover under half of the variance, so the estimate is unreliable.
            artifact_variance = 0
        significance = artifact_variance / (artifact_variance + sampling_variance)
        variances = sampling_variance + artifact_variance + _LABEL_SHIFT_VARIANCES
        posterior = special.softmax(
            np.log(_LABEL_SHIFT_PRIORS)
            - degrees_of_freedom / 2 * (np.log(variances) + logit_shift / variances)
        )
        artifact_fractions = artifact_variance / variances
        if shift == "measurement":
            posterior = (posterior + np.eye(len(posterior))[0]) / 2
            artifact_fractions = np.where(_LABEL_SHIFT_VARIANCES, artifact_fractions, 1)
        elif shift == "population":
            posterior = (1 - significance) * posterior + significance * np.eye(len(posterior))[-1]
            artifact_fractions = np.zeros_like(variances)
        joint = np.stack([1 - artifact_fractions, artifact_fractions]) * posterior
        # With an `anomaly`, the unaligned candidates get weight 0, because they use the anomalous features.
        joint[0] *= 0 if anomaly else _RELIABILITIES
        return cls(
            np.column_stack([joint[:, 0], joint[:, 1:].sum(1)]),
            float(significance),
            artifact_variance / (artifact_variance + _LARGE_ARTIFACT),
            measured.measurement_probability,
            shift == "measurement",
        )

    def add_uncertainty(self) -> ClassShift:
        """Return the probabilities mixed with uniform ones, so that every hypothesis has a positive prior."""
        return replace(self, probabilities=(1 - _UNIFORM_WEIGHT) * self.probabilities + _UNIFORM_WEIGHT / 4)

    @property
    def is_negligible(self) -> bool:
        return bool(self.probabilities[0, 0] > 0.5)


def _measure_logit_shift(target: StandardizedDomain, mean_shift: Array) -> float:
    """Return the squared change of the mean logits for the feature `mean_shift`, relative to their variance."""
    coefficients = target.source.start_models[..., 1:]
    coefficients = (
        coefficients / np.maximum(np.linalg.norm(coefficients, axis=(1, 2), keepdims=True), 1e-300)
    ).sum(0)
    logits = target.dense_rows @ coefficients.T
    # The median absolute deviation is robust to the extreme logits that rare features cause.
    deviations = np.median(abs(logits - np.median(logits, axis=0)), axis=0) / special.ndtri(0.75)
    variances = np.clip(deviations**2, logits.var(0) / 10, logits.var(0))
    return float(((coefficients @ mean_shift) ** 2).sum() / (variances.sum() or 1))


def _measure_artifact(target: StandardizedDomain, mean_shift: Array, noise_variance: float) -> float:
    """Return the whitened squared `mean_shift` per direction outside the class means' span, less `noise_variance`."""
    metric = PooledMetric.from_target(target, LOW_VARIANCE)
    pooled, factors = metric.covariance, (metric.covariance.spectrum + LOW_VARIANCE) ** -0.5
    basis = Covariance.from_factor(
        pooled.scale_vectors(target.source.label_covariances, factors), 0.0
    ).eigenvectors
    whitened = pooled.scale_vectors(mean_shift, factors)
    residual: Array = whitened - (basis @ whitened) @ basis
    dimensions = max(metric.dimensions - len(basis), 1)
    margin = max(_NOISE_MARGIN, special.chdtri(dimensions, _FALSE_ALARM_RATE) / dimensions)
    return max(float(residual @ residual / dimensions - margin * noise_variance), 0.0)
