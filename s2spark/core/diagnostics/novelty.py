"""Novelty detection: how far a row lies outside the distribution of its domain.

Each of six measures has a limit that few held-out rows exceed. The novelty is the largest ratio of a measure to its
limit. Sparse rows are not densified.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from s2spark.core.adaptation.anonymization import find_rare_features, remove_rare_features
from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.arrays import Array, Matrix, group_indices
from s2spark.core.data.blocks import Block, select_columns, standardize_matrix, subtract_origin, to_dense
from s2spark.core.data.moments import Moments
from s2spark.core.data.outliers import COMMON_SENTINELS
from s2spark.core.lazy import cached_property

# Hotelling's T; the residual distance Q; the largest deviation of one feature; whether a sentinel value occurs; the
# logarithm of the norm; and the count of indicator features that are 1. The last two are two-sided.
MEASURES = HOTELLING, RESIDUAL, MAX_DEVIATION, SENTINEL, LOG_NORM, INDICATOR_SUM = range(6)
_MAX_RANGE_RATIO = 6  # the maximum ratio of a feature's range to its scale
_RARE_VARIANCE = 0.05  # the variance below which an indicator feature is rare
_MIN_NORM_FEATURES = 8  # with fewer features, the norm of a typical row can be near 0
_RELATIVE_TOLERANCE = 1e-6  # the relative error of a constant that was stored in single precision
_NEW_VALUE_NOVELTY = 2.0  # the novelty of a row that differs in a constant feature


@dataclass(frozen=True)
class NoveltyScaler:
    """The scaling that all domains' novelty models share: u = (x[columns] − origin) / scale."""

    columns: Array  # the indices of the features that vary on the labeled rows
    origin: Array
    scale: Array
    indicators: Array  # 1 for each of `columns` whose values are all 0 or 1
    has_rare_categories: bool  # whether any indicator feature has a variance below `_RARE_VARIANCE`
    constants: Array  # the value of each feature that is not in `columns`
    eigenvectors: Array  # the leading eigenvectors of the labeled rows

    @classmethod
    def from_moments(cls, labeled: Moments) -> NoveltyScaler:
        """Return the scaling for the `labeled` rows, without eigenvectors."""
        assert labeled.extremes is not None
        is_varying = labeled.find_varying_features()
        (minima, maxima), center = labeled.extremes[:, is_varying], labeled.center[is_varying]
        variance = labeled.variance[is_varying]
        is_indicator = (minima == 0) & (maxima == 1) & np.isclose(variance, center * (1 - center))
        # Bound `scale` below by a fraction of the range, because a standardized rare feature would dominate
        # every distance.
        effective_counts = labeled.count * np.minimum(center - minima, maxima - center) / (maxima - minima)
        range_ratios = np.sqrt(np.clip(effective_counts, 1, _MAX_RANGE_RATIO**2))
        return cls(
            np.flatnonzero(is_varying),
            labeled.choose_origin()[is_varying],
            np.where(is_indicator, 1, np.maximum(np.sqrt(variance), (maxima - minima) / range_ratios)),
            is_indicator.astype(float),
            bool((variance[is_indicator] < _RARE_VARIANCE).any()),
            labeled.extremes[0, ~is_varying],
            np.empty((0, len(center))),
        )

    @cached_property
    def constant_columns(self) -> Array:
        """The indices of the features that are constant on the labeled rows."""
        return np.delete(np.arange(len(self.columns) + len(self.constants)), self.columns)

    @property
    def min_limits(self) -> Array:
        """The minimum of each limit. One or two rare categories must not make a row novel."""
        return np.array([1e-2, 2 if self.has_rare_categories else 1e-2, 1e-2, 0.2, 1e-2, 0.5])

    def scale_features(self, features: Matrix) -> Matrix:
        return standardize_matrix(select_columns(features, self.columns), self.origin, self.scale)


@dataclass(frozen=True)
class NoveltyModel:
    """One domain's novelty model."""

    center: Array
    eigenvectors: Array  # eigenvectors that are orthogonal to those of the `NoveltyScaler`
    variances: Array  # the variances along the scaler's eigenvectors, and then along `eigenvectors`
    medians: Array  # the median of each two-sided measure, and 0 for the others
    limits: Array
    constant_mask: Array  # a mask of the scaler's constant features that are also constant in this domain

    def compute_measures(self, scaler: NoveltyScaler, features: Matrix) -> Array:
        return NoveltyModels.from_models(scaler, [self]).compute_measures(
            features, np.zeros(features.shape[0], int)
        )

    def compute_novelty(self, scaler: NoveltyScaler, features: Matrix) -> Array:
        return NoveltyModels.from_models(scaler, [self]).compute_novelty(
            features, np.zeros(features.shape[0], int)
        )

    @classmethod
    def from_rows(
        cls, scaler: NoveltyScaler, scaled: Matrix, max_rank: int, prior: Array, prior_rows: float
    ) -> NoveltyModel:
        """Return a model without limits, with at most `max_rank` eigenvectors besides those of `scaler`.

        `prior` has variances along the shared eigenvectors, with the weight of `prior_rows` rows.
        """
        row_count = scaled.shape[0]
        center = np.asarray(scaled.sum(0)).ravel() / row_count
        coordinates = scaled @ scaler.eigenvectors.T - scaler.eigenvectors @ center
        variances = ((coordinates**2).sum(0) + prior_rows * prior) / (row_count + prior_rows)
        zeros = np.zeros(len(MEASURES))
        model = cls(
            center, scaler.eigenvectors[:0], variances, zeros, zeros, np.zeros(len(scaler.constants), bool)
        )
        if not (max_rank := min(max_rank, len(center) - len(scaler.eigenvectors))):
            return model
        factor = (to_dense(scaled) - center) / np.sqrt(row_count)
        is_rare = find_rare_features(Moments.from_block(Block.from_arrays(factor), full=False, extremes=True))
        if is_rare.any():
            factor = remove_rare_features(factor, is_rare, row_count).factor
        covariance = Covariance.from_factor(
            factor - factor @ scaler.eigenvectors.T @ scaler.eigenvectors, 0.0
        )
        min_variance = _RARE_VARIANCE if scaler.has_rare_categories else 1e-6
        max_rank = min(max_rank, int((covariance.eigenvalues > min_variance).sum()))
        return replace(
            model,
            eigenvectors=covariance.eigenvectors[:max_rank],
            variances=np.append(variances, covariance.eigenvalues[:max_rank]),
        )


@dataclass(frozen=True)
class NoveltyModels:
    """Many novelty models as arrays, so that a batch can mix domains."""

    scaler: NoveltyScaler
    centers: Array
    eigenvectors: Sequence[Array]
    mean_coordinates: Array  # each mean's coordinates along the eigenvectors, padded with 0
    precisions: Array  # the inverse variances along the eigenvectors, padded with 0
    medians: Array
    limits: Array
    constant_masks: Array

    @classmethod
    def from_models(cls, scaler: NoveltyScaler, models: Sequence[NoveltyModel]) -> NoveltyModels:
        max_rank = max(len(model.variances) for model in models)
        mean_coordinates, precisions = np.zeros((2, len(models), max_rank))
        for index, model in enumerate(models):
            mean_coordinates[index, : len(model.variances)] = np.append(
                scaler.eigenvectors @ model.center, model.eigenvectors @ model.center
            )
            precisions[index, : len(model.variances)] = 1 / model.variances
        return cls(
            scaler,
            np.stack([model.center for model in models]),
            [model.eigenvectors for model in models],
            mean_coordinates,
            precisions,
            np.stack([model.medians for model in models]),
            np.stack([model.limits for model in models]),
            np.stack([model.constant_mask for model in models]),
        )

    @cached_property
    def center_squares(self) -> Array:
        return np.einsum("ij,ij->i", self.centers, self.centers)

    @cached_property
    def _has_constant_features(self) -> bool:
        return bool(self.constant_masks.any())

    @cached_property
    def _linear_terms(self) -> tuple[Array, float]:
        """The vectors (columns × 2) and the constant that give a scaled row's norm and its count of ones."""
        scaler = self.scaler
        origin = scaler.origin / scaler.scale
        return np.column_stack([2 * origin, scaler.indicators * scaler.scale]), float(origin @ origin)

    def compute_novelty(self, features: Matrix, domain_indices: Array) -> Array:
        """Return each row's novelty under the model that `domain_indices` indexes."""
        scaler = self.scaler
        with np.errstate(over="ignore", invalid="ignore"):
            deviations = abs(
                self.compute_measures(features, domain_indices) - self.medians.take(domain_indices, 0)
            )
            novelty = (deviations / self.limits.take(domain_indices, 0)).max(1)
        if self._has_constant_features:
            differences = subtract_origin(select_columns(features, scaler.constant_columns), scaler.constants)
            row_indices, column_indices, values = _list_nonzeros(differences)
            is_changed = abs(values) > _RELATIVE_TOLERANCE * abs(scaler.constants[column_indices])
            row_indices = row_indices[
                is_changed & self.constant_masks[domain_indices[row_indices], column_indices]
            ]
            novelty[row_indices] = np.maximum(novelty[row_indices], _NEW_VALUE_NOVELTY)
        return np.where(np.isnan(novelty), np.inf, novelty)

    def compute_measures(self, features: Matrix, domain_indices: Array) -> Array:
        """Return the measures, as rows × `MEASURES`."""
        scaled = self.scaler.scale_features(features)
        measures = np.zeros((len(MEASURES), len(domain_indices)))
        projection_squares = self._project_rows(scaled, domain_indices) ** 2
        distance_squares, measures[MAX_DEVIATION], norm_squares = self._compute_squares(
            scaled, domain_indices
        )
        measures[HOTELLING] = np.einsum(
            "ij,ij->i", projection_squares, self.precisions.take(domain_indices, 0)
        )
        measures[RESIDUAL] = np.maximum(distance_squares - projection_squares.sum(1), 0)
        measures[:SENTINEL] = np.sqrt(measures[:SENTINEL])
        is_sentinel = (features == COMMON_SENTINELS[0]) + (features == COMMON_SENTINELS[1])
        measures[SENTINEL] = (
            np.diff(is_sentinel.indptr) > 0 if sparse.issparse(features) else is_sentinel.any(1)
        )
        vectors, origin_square = self._linear_terms
        cross_terms, measures[INDICATOR_SUM] = (scaled @ vectors).T
        if len(vectors) >= _MIN_NORM_FEATURES:
            measures[LOG_NORM] = np.log(np.maximum(norm_squares + cross_terms + origin_square, 1e-6)) / 2
        return measures.T

    def _compute_squares(self, scaled: Matrix, domain_indices: Array) -> tuple[Array, Array, Array]:
        """Return the squares of each row's distance from its mean, largest non-zero deviation, and norm."""
        if not sparse.issparse(scaled):
            deviations = scaled - self.centers.take(domain_indices, 0)
            deviations *= deviations
            squares = np.einsum("ij->i", deviations)
            deviations[scaled == 0] = 0
            return squares, deviations.max(1, initial=0), np.einsum("ij,ij->i", scaled, scaled)
        row_count = len(domain_indices)
        row_indices = np.repeat(np.arange(row_count), np.diff(scaled.indptr))
        centers = self.centers[domain_indices[row_indices], scaled.indices]
        deviations, max_deviations = (scaled.data - centers) ** 2, np.zeros(row_count)
        np.maximum.at(max_deviations, row_indices, np.where(scaled.data != 0, deviations, 0))
        squares = (
            np.bincount(row_indices, deviations - centers**2, row_count) + self.center_squares[domain_indices]
        )
        return squares, max_deviations, np.bincount(row_indices, scaled.data**2, row_count)

    def _project_rows(self, scaled: Matrix, domain_indices: Array) -> Array:
        """Return each row's deviation from its domain's mean along each eigenvector."""
        coordinates, shared_count = (
            -self.mean_coordinates.take(domain_indices, 0),
            len(self.scaler.eigenvectors),
        )
        coordinates[:, :shared_count] += scaled @ self.scaler.eigenvectors.T
        if coordinates.shape[1] > shared_count:
            for row_indices in [slice(None)] if len(domain_indices) == 1 else group_indices(domain_indices):
                eigenvectors = self.eigenvectors[domain_indices[row_indices][0]]
                coordinates[row_indices, shared_count : shared_count + len(eigenvectors)] += (
                    scaled[row_indices] @ eigenvectors.T
                )
        return coordinates


def _list_nonzeros(matrix: Matrix) -> tuple[Array, Array, Array]:
    """Return the row indices, the column indices and the values of the nonzero entries of `matrix`."""
    if sparse.issparse(matrix):
        return sparse.find(matrix)
    rows, columns = matrix.nonzero()
    return rows, columns, matrix[rows, columns]
