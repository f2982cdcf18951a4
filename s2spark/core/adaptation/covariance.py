"""A covariance matrix of standardized features as an eigendecomposition, truncated where it is large."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from s2spark.core.arrays import Array

MAX_EIGENVECTOR_ELEMENTS = 2**20  # the maximum of eigenvectors × features
_RELATIVE_TOLERANCE = 1e-13  # eigenvalues below this fraction of the largest are dropped


@dataclass(frozen=True)
class Covariance:
    """eigenvectorsᵀ diag(eigenvalues) eigenvectors, and `residual_variance` in every direction outside them."""

    eigenvalues: Array
    eigenvectors: Array
    residual_variance: float = 0.0

    @classmethod
    def from_eigenpairs(cls, variances: Array, eigenvectors: Array, trace: float) -> Covariance:
        """Return the covariance of the largest eigenpairs that fit in `MAX_EIGENVECTOR_ELEMENTS`.

        `residual_variance` accounts for the remainder of `trace`.
        """
        feature_count = eigenvectors.shape[1]
        kept_indices = np.argsort(-variances)[: MAX_EIGENVECTOR_ELEMENTS // max(feature_count, 1)]
        kept_indices = kept_indices[
            variances[kept_indices] > _RELATIVE_TOLERANCE * variances.max(initial=0.0)
        ]
        residual_trace = trace - variances[kept_indices].sum()
        residual_variance = (
            residual_trace / (feature_count - len(kept_indices))
            if residual_trace > 1e-6 * trace > 0 and len(kept_indices) < feature_count
            else 0.0
        )
        return cls(variances[kept_indices], eigenvectors[kept_indices], float(residual_variance))

    @classmethod
    def from_matrix(cls, matrix: Array, trace: float) -> Covariance:
        variances, vectors = np.linalg.eigh(matrix)
        return cls.from_eigenpairs(variances, vectors.T, trace)

    @classmethod
    def from_factor(cls, factor: Array, trace: float) -> Covariance:
        """Return factorᵀ factor, computed from the smaller of the two Gram matrices. `trace` is its total variance."""
        if len(factor) >= factor.shape[1]:
            return cls.from_matrix(factor.T @ factor, trace)
        variances, vectors = np.linalg.eigh(factor @ factor.T)
        eigenvectors = vectors.T @ factor
        lengths = np.linalg.norm(eigenvectors, axis=1, keepdims=True)
        return cls.from_eigenpairs(variances, eigenvectors / np.where(lengths > 0, lengths, 1), trace)

    def truncate(self, max_rank: int) -> Covariance:
        """Return the covariance with at most `max_rank` eigenvectors and the same trace."""
        if max_rank >= len(self.eigenvectors):
            return self
        return Covariance.from_eigenpairs(
            self.eigenvalues[:max_rank].copy(), self.eigenvectors[:max_rank].copy(), self.trace
        )

    @property
    def factor(self) -> Array:
        return np.sqrt(self.eigenvalues)[:, None] * self.eigenvectors

    @property
    def residual_dimension(self) -> int:
        """The number of directions orthogonal to `eigenvectors`."""
        return self.eigenvectors.shape[1] - len(self.eigenvectors)

    @property
    def trace(self) -> float:
        return float(self.eigenvalues.sum() + self.residual_variance * self.residual_dimension)

    @property
    def is_residual_dominated(self) -> bool:
        """Whether most of the variance lies outside the span of the eigenvectors."""
        return 2 * self.residual_variance * self.residual_dimension > self.trace

    @property
    def spectrum(self) -> Array:
        """The eigenvalues followed by `residual_variance`."""
        return np.append(self.eigenvalues, self.residual_variance)

    def add_weighted(self, other: Covariance, self_weight: float, other_weight: float) -> Covariance:
        """Return the weighted sum. Each term is a low-rank matrix plus `residual_variance` times the identity."""
        terms = (self, self_weight), (other, other_weight)
        factor = np.vstack(
            [
                np.sqrt(weight * np.maximum(term.eigenvalues - term.residual_variance, 0))[:, None]
                * term.eigenvectors
                for term, weight in terms
            ]
        )
        low_rank = Covariance.from_factor(factor, float((factor**2).sum()))
        isotropic = sum(term.residual_variance * weight for term, weight in terms)
        return Covariance(
            low_rank.eigenvalues + isotropic, low_rank.eigenvectors, low_rank.residual_variance + isotropic
        )

    def compute_squared_projections(self, vectors: Array) -> Array:
        """Return the squared projections of `vectors` on each eigenvector, then on their orthogonal complement."""
        projection_squares = (vectors @ self.eigenvectors.T) ** 2
        residual_squares = (
            np.maximum((vectors**2).sum(-1) - projection_squares.sum(-1), 0)
            if self.residual_dimension
            else np.zeros_like(projection_squares.sum(-1))
        )
        return np.concatenate([projection_squares, residual_squares[..., None]], axis=-1)

    def compute_variance(self, vectors: Array) -> Array:
        """Return vᵀ C v for each v in `vectors`."""
        return self.compute_squared_projections(vectors) @ self.spectrum

    def scale_vectors(self, vectors: Array, factors: Array) -> Array:
        """Return `vectors` scaled in each eigenspace by `factors`, which is aligned with `spectrum`."""
        residual_factor = factors[..., -1:] if self.residual_dimension else 0
        return (
            (vectors @ self.eigenvectors.T) * (factors[..., :-1] - residual_factor)
        ) @ self.eigenvectors + residual_factor * vectors

    def solve(self, vectors: Array, ridges: Array | float) -> Array:
        """Return (C + ridge I)⁻¹ v for each v in `vectors`."""
        return self.scale_vectors(vectors, 1 / (self.spectrum + ridges))

    def compute_expected_square(self, ridge: float, row_count: float) -> float:
        """Return a new row's expected squared Mahalanobis distance, for an estimate from `row_count` rows."""
        degrees_of_freedom = (self.eigenvalues / (self.eigenvalues + ridge)).sum()
        residual_fraction = max(1 - degrees_of_freedom / row_count, 1 / row_count)  # 1 − the mean leverage
        return (
            float(
                degrees_of_freedom / residual_fraction
                + self.residual_dimension * self.residual_variance / (self.residual_variance + ridge)
            )
            or 1.0
        )
