"""Recognize a spectrum among the features, and define the linear filters under which it is modeled."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.arrays import Array
from s2spark.core.preprocessing import compute_filter_weights

MIN_CORRELATION = 0.8  # the minimum correlation between adjacent channels of a spectrum
MAX_FILTER_OUTPUTS = 256
_MIN_CHANNELS = 16
_MAX_SCALE_RATIO = 2  # the maximum ratio of the standard deviations of adjacent channels
# The minimum ratio of 1 − correlation for distant channels to that for adjacent channels.
_MIN_DISTANCE_RATIO = 1.25
_MIN_WINDOW, _POLYNOMIAL_ORDER = 5, 2


def is_spectrum(neighbor_correlations: Array, min_correlation: float = MIN_CORRELATION) -> bool:
    """Return whether most of the correlations between adjacent features exceed `min_correlation`."""
    return bool(2 * np.count_nonzero(neighbor_correlations > min_correlation) > len(neighbor_correlations))


def compute_lagged_correlations(correlations: Covariance, indices: Array, lag: int = 1) -> Array:
    """Return the correlation of each feature in `indices` with the one `lag` entries later."""
    eigenvectors = correlations.eigenvectors[:, indices]
    variances = correlations.eigenvalues - correlations.residual_variance
    return np.asarray(variances @ (eigenvectors[:, lag:] * eigenvectors[:, :-lag]))


def find_spectrum(correlations: Covariance, deviations: Array) -> Array:
    """Return the indices of the consecutive features that form a spectrum, or an empty array if none do.

    They are the range in which correlated neighbors most outnumber uncorrelated ones. It is extended while the
    standard `deviations` are continuous, because the channels at a spectrum's ends are often mostly noise.
    """
    indices = np.arange(len(deviations))
    is_correlated = compute_lagged_correlations(correlations, indices) > MIN_CORRELATION
    totals = np.append(0, np.cumsum(np.where(is_correlated, 1, -1)))
    last = int((totals - np.minimum.accumulate(totals)).argmax())
    first = int(totals[: last + 1].argmin())
    channels = indices[first : last + 1]
    if len(channels) < _MIN_CHANNELS or not _is_ordered(correlations, channels):
        return indices[:0]
    discontinuities = 1 + np.flatnonzero(abs(np.diff(np.log(deviations))) > np.log(_MAX_SCALE_RATIO))
    start = discontinuities[discontinuities <= first].max(initial=0)
    end = discontinuities[discontinuities > last].min(initial=len(indices))
    return indices[start:end]


def _is_ordered(correlations: Covariance, channels: Array) -> bool:
    """Return whether the correlation decays with the lag, unlike that of redundant columns or of a sensor array."""
    neighbor_correlations = compute_lagged_correlations(correlations, channels)
    distant_correlation = max(
        compute_lagged_correlations(correlations, channels, lag).mean()
        for lag in range(len(channels) // 4, len(channels) // 4 + _MIN_CHANNELS // 2)
    )
    return is_spectrum(neighbor_correlations) and bool(
        1 - distant_correlation > _MIN_DISTANCE_RATIO * (1 - neighbor_correlations.mean())
    )


@dataclass(frozen=True)
class SpectralFilter:
    """A Savitzky–Golay filter. It is linear, so a linear model of its outputs is one of the raw channels."""

    name: str
    derivative: int
    window_fraction: float  # the window length, as a fraction of the channel count

    def build_basis(self, channels: Array, deviations: Array) -> Array:
        """Return the matrix that maps the standardized features to the filter's outputs and the other features.

        There are at most `MAX_FILTER_OUTPUTS` evenly spaced windows. `deviations` has an entry for each feature.
        """
        window = max(int(self.window_fraction * len(channels)) // 2 * 2 + 1, _MIN_WINDOW)
        weights = compute_filter_weights(window, _POLYNOMIAL_ORDER, self.derivative)[window // 2]
        last_start, other_columns = len(channels) - window, np.delete(np.arange(len(deviations)), channels)
        starts = np.linspace(0, last_start, min(last_start + 1, MAX_FILTER_OUTPUTS)).round().astype(int)
        inputs = channels[starts + np.arange(window)[:, None]]
        basis = np.zeros((len(deviations), len(starts) + len(other_columns)))
        basis[inputs, np.arange(len(starts))] = weights[:, None] * deviations[inputs]
        basis[other_columns, len(starts) + np.arange(len(other_columns))] = 1
        return basis


FILTERS = (
    SpectralFilter("the smoothed spectrum", 0, 0.01),
    SpectralFilter("the first derivative", 1, 0.01),
    SpectralFilter("the first derivative", 1, 0.03),
    SpectralFilter("the second derivative", 2, 0.06),
)


def list_output_scales(variances: Array, other_count: int) -> list[Array]:
    """Return the two scalings of a basis's columns: pooled over the filter's outputs, and by column.

    The last `other_count` of the columns' `variances` are those of the features outside the spectrum.
    """
    output_count = len(variances) - other_count
    pooled_variances = np.append(
        np.full(output_count, variances[:output_count].mean()), variances[output_count:]
    )
    return [np.sqrt(pooled_variances), np.sqrt(np.maximum(variances, 1e-12 * pooled_variances))]
