"""Reduce summary statistics until no training row or label can be solved for from them.

Exact statistics disclose rows in three ways. The mean and variance of two rows determine both. The covariance of a
feature that is non-zero in one row is proportional to that row. And the maxima of a spectrum's channels are usually
all attained by one row.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.arrays import Array
from s2spark.core.data.moments import Moments

MIN_SAMPLES_FOR_MEAN = 5
# The minimum sample count for saving a per-feature or per-label statistic other than the mean.
MIN_SAMPLES = 10
# This is just above 2, because a sum over one or two rows discloses their labels.
_MIN_SUM_ROWS = 2.01
# The grid is offset, so that rounding error cannot put a value such as 1 in another grid interval.
_GRID_OFFSET = 0.1
_MAX_EXPLAINED_FRACTION = 0.9  # above this R², the other features determine a rare feature


def find_rare_features(moments: Moments, min_rows: float = MIN_SAMPLES) -> Array:
    """Return a mask of the varying features that differ from an extreme in fewer than `min_rows` rows."""
    assert moments.extremes is not None
    squared_deviations = ((moments.center - moments.extremes) ** 2).min(0)
    is_varying = moments.find_varying_features()
    # (Σx)² / Σx², with x measured from the nearer extreme, is a lower bound on the count of non-zero x.
    min_nonzero_counts = (
        moments.count * squared_deviations / np.where(is_varying, squared_deviations + moments.variance, 1)
    )
    return np.asarray(
        is_varying & (min_nonzero_counts < min(min_rows, max(moments.count / 4, _MIN_SUM_ROWS)))
    )


def anonymize_label_covariances(covariances: Array, moments: Moments, columns: Array) -> Array:
    """Return `covariances` (outputs × `columns`), with 0 wherever one or two rows would disclose their labels."""
    is_rare = find_rare_features(moments, _MIN_SUM_ROWS)[columns]
    return np.where(is_rare | (moments.count < MIN_SAMPLES), 0.0, covariances)


def anonymize_moments(moments: Moments) -> Moments:
    """Return the means, the variances and outward-rounded extremes of `moments`, without any covariance."""
    assert moments.extremes is not None
    is_varying = moments.find_varying_features()
    deviations = np.where(is_varying, np.sqrt(moments.variance), 1)
    distances = (moments.extremes - moments.center) / deviations
    # Extremes of 0 and extremes of two-valued features identify no row. They stay exact, to detect counts and
    # indicators.
    has_two_values = np.isclose(distances.prod(0), -1) & (moments.count >= MIN_SAMPLES)
    is_exact = ~is_varying | has_two_values | (moments.extremes == 0)
    rounded = moments.center + deviations * _round_magnitude_up(distances, 2)
    extremes = np.where(is_exact, moments.extremes, rounded)
    return replace(
        coarsen_moments(moments), cross=np.zeros_like(moments.cross), scatter=None, extremes=extremes
    )


def coarsen_moments(moments: Moments) -> Moments:
    """Return `moments`, with means and variances rounded to a standard deviation if there are too few rows."""
    if not 0 < moments.count < MIN_SAMPLES_FOR_MEAN:
        return moments
    is_varying = np.append(moments.find_varying_features(), moments.label_variance > 0)
    bin_widths = _round_magnitude_up(np.sqrt(moments.squares / moments.weight), 1)
    bin_indices = np.floor(moments.mean / np.where(is_varying, bin_widths, 1))
    return replace(
        moments,
        mean=np.where(is_varying, (bin_indices + 0.5) * bin_widths, moments.mean),
        squares=np.where(is_varying, moments.weight * bin_widths**2 / 2, moments.squares),
    )


def _round_magnitude_up(values: Array, steps_per_octave: int) -> Array:
    """Return `values` rounded away from 0 on a logarithmic grid, whose points are not round numbers."""
    exponents: Array = np.log2(np.maximum(abs(values), 1e-300)) * steps_per_octave
    exponents = np.ceil(exponents - _GRID_OFFSET) + _GRID_OFFSET
    return np.asarray(np.sign(values) * np.exp2(exponents / steps_per_octave))


def anonymize_covariance(covariance: Covariance, is_rare: Array, sample_count: float) -> Covariance:
    """Return `covariance` with a rank of at most `sample_count` / 2, and rare features uncorrelated with all others.

    `is_rare` has an entry per feature.
    """
    max_rank = int(sample_count // 2) if sample_count >= MIN_SAMPLES else 0
    rare_count = int(is_rare.sum())
    if not rare_count or not len(covariance.eigenvectors):
        return covariance.truncate(max_rank)
    includes_rare_variances, factor = 2 * rare_count <= max_rank, covariance.factor
    rare_variances = (factor[:, is_rare] ** 2).sum(0)
    common_covariance = remove_rare_features(
        factor, is_rare, max_rank - rare_count if includes_rare_variances else max_rank
    )
    factor = common_covariance.factor
    residual_trace = (
        common_covariance.residual_variance + covariance.residual_variance
    ) * common_covariance.residual_dimension
    if includes_rare_variances:
        rare_factor = np.zeros((rare_count, len(is_rare)))
        rare_factor[np.arange(rare_count), is_rare] = np.sqrt(rare_variances)
        factor = np.vstack([factor, rare_factor])
    else:
        residual_trace += rare_variances.sum()
    return Covariance.from_factor(factor, (factor**2).sum() + residual_trace)


def remove_rare_features(factor: Array, is_rare: Array, max_rank: int) -> Covariance:
    """Return factorᵀ factor with at most `max_rank` eigenvectors, whose `is_rare` entries are 0."""
    common_covariance = Covariance.from_factor(
        np.where(is_rare, 0.0, factor), float((factor[:, ~is_rare] ** 2).sum())
    ).truncate(max_rank)
    # The columns of `scores` are orthonormal.
    scores = factor @ common_covariance.eigenvectors.T / np.sqrt(common_covariance.eigenvalues)
    rare_scores = factor[:, is_rare].T @ scores
    is_determined = (rare_scores**2).sum(1) > _MAX_EXPLAINED_FRACTION * (factor[:, is_rare] ** 2).sum(0)
    if not is_determined.any():
        return common_covariance
    # The `is_determined` features are nearly linear in the others, like a rare one-hot column, so their rows
    # are projected out. The eigenvalues are rounded to mask the resulting decrease of each feature's
    # variance.
    removed_eigenvectors = Covariance.from_factor(rare_scores[is_determined], 0.0).eigenvectors
    remainder = Covariance.from_factor(
        common_covariance.factor - removed_eigenvectors.T @ (removed_eigenvectors @ common_covariance.factor),
        0.0,
    )
    return Covariance(
        _round_magnitude_up(remainder.eigenvalues, 4),
        remainder.eigenvectors,
        common_covariance.residual_variance,
    )
