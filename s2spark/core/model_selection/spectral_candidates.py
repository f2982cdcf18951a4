"""Cross-validate ridge regression on a spectrum's smoothed values and derivatives, with the search's folds."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from s2spark.core.adaptation.covariance import MAX_EIGENVECTOR_ELEMENTS, Covariance
from s2spark.core.adaptation.source import Source
from s2spark.core.adaptation.spectra import FILTERS, MAX_FILTER_OUTPUTS, find_spectrum, list_output_scales
from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block, stack_blocks
from s2spark.core.data.moments import Moments

_RIDGES = np.logspace(1, -7, 17)  # the ridge penalties, relative to the mean variance of a filter's outputs
# The saved path has `_PATH_LENGTH` penalties, `_STRONGER_RIDGES` of them above the cross-validated optimum,
# because a shifted domain may need more regularization.
_STRONGER_RIDGES, _PATH_LENGTH = 4, 6
_MAX_UNCOMPRESSED_ROWS = 8192


def add_spectral_candidates(source: Source, rows: Block) -> Source:
    """Return `source` with a ridge path for each filter and scaling, if its features include a spectrum.

    `rows` are the labeled rows with their folds, or pseudo-observations with the same moments in each fold.
    """
    if 2 * len(FILTERS) * _PATH_LENGTH * len(source.columns) > MAX_EIGENVECTOR_ELEMENTS:
        return source
    channels = find_spectrum(source.covariance, source.scale)
    other_count = len(source.columns) - len(channels)
    rows = rows.take(rows.weights > 0) if len(channels) and not rows.weights.all() else rows
    if not len(channels) or other_count > 2 * MAX_FILTER_OUTPUTS or len(np.unique(rows.folds)) < 2:
        return source
    models, errors = [], []
    for spectral_filter in FILTERS:
        basis = spectral_filter.build_basis(channels, source.scale)
        filtered = _filter_rows(source, rows, basis)
        variances = np.average(filtered.features**2, 0, filtered.weights)
        if not variances[: len(variances) - other_count].any():
            return source
        for scale in list_output_scales(variances, other_count):
            path, path_errors = _cross_validate_path(replace(filtered, features=filtered.features / scale))
            models.append(np.column_stack([path[:, 0], path[:, 1:] / scale @ basis.T]))
            errors.append(path_errors)
    return replace(source, spectral_models=np.array(models), spectral_errors=np.array(errors))


def _filter_rows(source: Source, rows: Block, basis: Array) -> Block:
    """Return `rows` with their standardized features times `basis`. Many rows become pseudo-observations."""
    features = np.vstack(
        [
            source.standardize_features(chunk.features) @ basis
            for chunk in rows.split_by_rows(MAX_EIGENVECTOR_ELEMENTS // rows.feature_count + 1)
        ]
    )
    filtered = Block(features, rows.labels, rows.weights, rows.folds)
    if len(rows) <= _MAX_UNCOMPRESSED_ROWS:
        return filtered
    return stack_blocks(
        [
            Moments.from_block(fold_rows, full=True).build_pseudo_observations(fold)
            for fold, fold_rows in filtered.split_by_fold().items()
        ]
    )


def _cross_validate_path(rows: Block) -> tuple[Array, Array]:
    """Return the `_PATH_LENGTH` models around the best ridge, and their cross-validated mean squared errors."""
    errors = np.zeros(len(_RIDGES))
    for fold, held_out in rows.split_by_fold().items():
        path = _fit_ridge_path(rows.take(rows.folds != fold))
        errors += (path[:, :1] + path[:, 1:] @ held_out.features.T - held_out.labels) ** 2 @ held_out.weights
    first = int(np.clip(errors.argmin() - _STRONGER_RIDGES, 0, len(_RIDGES) - _PATH_LENGTH))
    kept = slice(first, first + _PATH_LENGTH)
    return _fit_ridge_path(rows)[kept], errors[kept] / rows.weights.sum()


def _fit_ridge_path(rows: Block) -> Array:
    """Return the intercept and the coefficients for each of `_RIDGES`."""
    weights = rows.weights / rows.weights.sum()
    center, label_mean = weights @ rows.features, weights @ rows.labels
    centered = rows.features - center
    covariance = Covariance.from_factor(np.sqrt(weights)[:, None] * centered, 0.0)
    projections = covariance.eigenvectors @ ((weights * (rows.labels - label_mean)) @ centered)
    coefficients = projections / (covariance.eigenvalues + _RIDGES[:, None]) @ covariance.eigenvectors
    return np.column_stack([label_mean - coefficients @ center, coefficients])
