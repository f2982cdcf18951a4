"""Measure how a domain's rows differ from the source's, and infer the type of shift."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.adaptation.class_balance import compute_balancing_shift
from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.arrays import Array

LOW_VARIANCE = 0.01  # the fraction of a feature's variance below which a direction has low variance
_MIN_CLUSTER_ROWS, _MIN_CLUSTER_SEPARATION = 20, 5.0  # the separation is in source standard deviations
_MAX_ANOMALOUS_FEATURES = 16
# A direction is an artifact if the domain's variance exceeds `_MIN_ARTIFACT_RATIO` × (source variance + ridge).
_MIN_ARTIFACT_RATIO, _ARTIFACT_RIDGE = 20, 1e-3
# The maximum fraction of the squared residual distance that remains after removing an anomaly.
_MAX_UNEXPLAINED_FRACTION = 0.05


@dataclass(frozen=True)
class PooledMetric:
    """The Mahalanobis metric of the source's and a domain's pooled covariance, plus `ridge` times the identity."""

    covariance: Covariance
    ridge: float
    dimensions: float  # the expected squared distance of a row from its mean
    residual_weights: Array  # for each entry of the spectrum: near 1 where the variance is below `ridge`
    sampling_variance: float

    @classmethod
    def from_target(cls, target: StandardizedDomain, ridge: float) -> PooledMetric:
        source, total_count = target.source, target.count + target.source.effective_count
        pooled = target.pooled_covariance
        residual_weights = ridge / (pooled.spectrum + ridge)
        if source.has_linear_dependencies and not pooled.residual_variance:
            # Exclude the null space, where a shift indicates a new category and not an artifact.
            residual_weights[-1] = 0
        dimensions = pooled.compute_expected_square(ridge, total_count - 1)
        return cls(pooled, ridge, dimensions, residual_weights, target.sampling_variance)

    def compute_squares(self, mean_shift: Array) -> tuple[float, float]:
        """Return the squares of `Shift.distance` and `Shift.residual_distance`, for `mean_shift`."""
        squares = self.covariance.compute_squared_projections(mean_shift) / (
            self.covariance.spectrum + self.ridge
        )
        squares /= self.dimensions
        return float(squares.sum()), max(
            float(squares @ self.residual_weights) - 4 * self.sampling_variance, 0
        )


@dataclass(frozen=True)
class Shift:
    """Mahalanobis distances, in units of a typical row's distance from the mean of its domain."""

    distance: float = 0.0  # between the source and domain means, under their pooled covariance
    sampling_distance: float = 0.0  # the expected `distance` under sampling error alone
    # The component of `distance` in low-variance directions, in excess of sampling error.
    residual_distance: float = 0.0
    scale_ratio: float = 1.0  # the domain's root mean square Mahalanobis radius, by the source's covariance
    # The standard deviation of the baseline's linear predictor on the domain, divided by that on the source.
    predictor_scale_ratio: float = 1.0
    dimensions: float = 1.0  # the effective count of directions that `distance` sums over

    @classmethod
    def from_target(cls, target: StandardizedDomain, low_variance: float = LOW_VARIANCE) -> Shift:
        source, covariance = target.source, target.source.covariance
        if not target.count or not covariance.trace:
            return cls()
        metric = PooledMetric.from_target(target, low_variance)
        square, residual_square = metric.compute_squares(
            target.center - compute_balancing_shift(source, target.center)
        )
        variance_ratio = target.compute_mahalanobis_square(low_variance) / covariance.compute_expected_square(
            low_variance, source.effective_count
        )
        coefficients = source.baseline[:, 1:]
        predictor_variance_ratio = (
            target.covariance.compute_variance(coefficients).sum() / source_variance
            if (source_variance := covariance.compute_variance(coefficients).sum())
            else 1
        )
        variances = np.array(
            [square, target.sampling_variance, residual_square, variance_ratio, predictor_variance_ratio]
        )
        return cls(*np.append(np.sqrt(variances), metric.dimensions).tolist())

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that the `domains` and `drift` tables show."""
        return {
            "distance": self.distance,
            "noise": self.sampling_distance,
            "oddness": self.residual_distance,
            "spread": self.scale_ratio,
        }

    @property
    def measurement_probability(self) -> float:
        """The probability of a measurement shift: 0 up to a `residual_distance` of 1, and 1 from 2.

        An artifact adds to the predictions' variance, so a lower variance reduces the probability.
        """
        return float(np.clip(self.residual_distance * min(self.predictor_scale_ratio, 1) ** 2 - 1, 0, 1))

    @property
    def is_within_noise(self) -> bool:
        """Whether sampling error can explain `distance`."""
        # The relative sampling error of `distance` decreases as 1 / √`dimensions`.
        return bool(self.distance <= self.sampling_distance * min(1 + 6 / np.sqrt(self.dimensions), 2))


@dataclass(frozen=True)
class Anomaly:
    """An artifact in a few features. Any mean shift of the other features is a population shift."""

    offsets: Array  # the artifact's offset in each standardized feature; 0 for unselected features
    corrected: StandardizedDomain  # the domain with `offsets` subtracted

    def restore_offsets(self, models: Array) -> Array:
        """Return `models` (… × (1 + columns)) of the `corrected` domain as models of the measured rows."""
        restored = models.copy()
        restored[..., 0] -= models[..., 1:] @ self.offsets
        return restored


def find_anomaly(target: StandardizedDomain, measured: Shift, min_distance: float = 1.0) -> Anomaly | None:
    """Return the offsets of a few features that explain a `measured` residual distance above `min_distance`, or None.

    Features are selected by orthogonal matching pursuit in the Mahalanobis metric, up to a third of them. Each is
    shifted to its conditional mean, given the features that are not selected.
    """
    source, mean_shift = target.source, target.center
    if measured.residual_distance <= min_distance or not source.fit_intercept:
        return None
    metric = PooledMetric.from_target(target, LOW_VARIANCE)
    pooled, precisions = metric.covariance, 1 / (metric.covariance.spectrum + LOW_VARIANCE)
    residual_precision = precisions[-1] if pooled.residual_dimension else 0.0
    diagonal = (precisions[:-1] - residual_precision) @ pooled.eigenvectors**2 + residual_precision
    gradient = pooled.solve(mean_shift, LOW_VARIANCE)
    selected: list[int] = []
    precision_rows, offsets = np.empty((0, len(mean_shift))), np.zeros_like(mean_shift)
    remaining_gradient, remaining_diagonal = gradient, diagonal
    for _ in range(min(max(len(mean_shift) // 3, 1), _MAX_ANOMALOUS_FEATURES)):
        gains = remaining_gradient**2 / np.maximum(remaining_diagonal, 1e-9 * diagonal)
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        unit_vector = np.eye(1, len(mean_shift), selected[-1])
        precision_rows = np.vstack([precision_rows, pooled.solve(unit_vector, LOW_VARIANCE)])
        projection = np.linalg.solve(precision_rows[:, selected], precision_rows)
        offsets[selected] = projection @ mean_shift
        remaining_gradient = gradient - offsets[selected] @ precision_rows
        remaining_diagonal = diagonal - (projection * precision_rows).sum(0)
        residual_square = metric.compute_squares(mean_shift - offsets)[1]
        if residual_square <= min(_MAX_UNEXPLAINED_FRACTION * measured.residual_distance**2, 1):
            shifted_source = replace(source, center=source.center + offsets * source.scale)
            return Anomaly(offsets, StandardizedDomain(shifted_source, target.domain))
    return None


def estimate_artifact_factor(target: StandardizedDomain) -> Array:
    """Return F, where Fᵀ F is the covariance of the domain's variation that the source's rows cannot explain.

    Its rows are the generalized eigenvectors along which the domain's variance is many times the source's.
    """
    covariance = target.source.covariance
    deviations = np.sqrt(covariance.spectrum + _ARTIFACT_RIDGE)
    whitened = Covariance.from_factor(covariance.scale_vectors(target.covariance.factor, 1 / deviations), 0.0)
    is_artifact = whitened.eigenvalues > _MIN_ARTIFACT_RATIO
    excess = np.sqrt(whitened.eigenvalues[is_artifact] - _MIN_ARTIFACT_RATIO)
    return covariance.scale_vectors(excess[:, None] * whitened.eigenvectors[is_artifact], deviations)


def has_clusters(target: StandardizedDomain) -> bool:
    """Return whether the rows form clusters along the direction in which they vary most relative to the source."""
    covariance, rows = target.source.covariance, target.dense_rows
    if len(rows) < _MIN_CLUSTER_ROWS or covariance.is_residual_dominated:
        return False
    whitened = covariance.scale_vectors(rows, (covariance.spectrum + LOW_VARIANCE) ** -0.5)
    eigenvectors = Covariance.from_factor(whitened, 0.0).eigenvectors
    if not len(eigenvectors):
        return False
    scores = np.sort(whitened @ eigenvectors[0])
    trim_count = len(scores) // 10  # trim 10% at each end, so that outliers are not detected as a cluster
    return bool(
        np.diff(scores[trim_count:-trim_count]).max() > max(_MIN_CLUSTER_SEPARATION, 0.75 * scores.std())
    )
