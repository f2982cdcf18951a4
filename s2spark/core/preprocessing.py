"""Preprocessing of spectra. Each row is one spectrum, ordered by wavelength."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from s2spark.core.arrays import Array

MIN_RELATIVE_DEVIATION = 1e-14  # a standard deviation below this fraction of the mean is rounding error


def apply_snv(spectra: Array) -> Array:
    """Return (x − mean) / standard deviation within each row, or NaN for a constant row."""
    with np.errstate(invalid="ignore"):
        means, deviations = spectra.mean(1, keepdims=True), spectra.std(1, keepdims=True)
        is_varying = deviations > MIN_RELATIVE_DEVIATION * abs(means)
        divisors = np.where(is_varying, deviations, np.nan)
        return (spectra - means) / divisors


def apply_savitzky_golay(spectra: Array, window: int, order: int, derivative: int) -> Array:
    """Return `scipy.signal.savgol_filter(spectra, window, order, derivative)`.

    Unlike SciPy's, it accepts NaN in the edge windows, and workers need not import `scipy.signal`.
    """
    half_window = window // 2
    weights = compute_filter_weights(window, order, derivative)
    # Subtracting the baseline gives exact zeros for a constant row, so that SNV cannot amplify rounding error.
    baselines = np.nan_to_num(spectra[:, :1], posinf=0, neginf=0)
    windows = sliding_window_view(spectra - baselines, window, axis=1)
    with np.errstate(invalid="ignore"):
        left_edge, right_edge = (
            windows[:, 0] @ weights[:half_window].T,
            windows[:, -1] @ weights[half_window + 1 :].T,
        )
        filtered = np.hstack([left_edge, np.einsum("ijk,k->ij", windows, weights[half_window]), right_edge])
    return filtered if derivative else filtered + baselines


def compute_filter_weights(window: int, order: int, derivative: int) -> Array:
    """Return a matrix whose row i maps a window's values to the filtered value at its position i."""
    scale = max(window // 2, 1)  # keeps high powers in floating-point range
    points, powers = (np.arange(window)[:, None] - window // 2) / scale, np.arange(order + 1)
    factors = np.array([math.perm(power, derivative) for power in range(order + 1)]) / scale**derivative
    return factors * points ** np.maximum(powers - derivative, 0) @ np.linalg.pinv(points**powers)
