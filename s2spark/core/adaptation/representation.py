"""Principal component scores of a sample of rows, on which the semi-supervised classifiers are fitted."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from s2spark.core.arrays import Array, multiply_stacked
from s2spark.core.lazy import cached_property

NEIGHBOR_COUNT = 8
_CHUNK_ROWS = 256  # the distances of this many rows fit in the CPU cache
_WHITENING_NEIGHBORS, _MAX_DIFFERENCES = 3, 3000
_WHITENING_RIDGE = 0.3  # relative to the mean variance of the differences between neighbors
# Above this dimension, neighbors use cosine distance, because row norms dominate Euclidean distance.
_MIN_COSINE_DIMENSIONS = 20
# Components below this fraction of the largest variance are dropped, as float32 cannot resolve them.
_RELATIVE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Representation:
    """Centered, uncorrelated `scores` (rows × components), whose `variances` sum to `feature_count`."""

    scores: Array
    variances: Array
    loadings: Array  # components × columns, such that `scores` = rows @ loadingsᵀ
    feature_count: int

    @classmethod
    def from_rows(cls, rows: Array, feature_count: int) -> Representation:
        """Return the principal components of the centered `rows`, from the smaller of the two Gram matrices."""
        is_tall = len(rows) >= rows.shape[1]
        squares, vectors = np.linalg.eigh(rows.T @ rows if is_tall else rows @ rows.T)
        is_kept = squares > _RELATIVE_TOLERANCE * squares.max()
        squares, vectors = squares[is_kept], vectors[:, is_kept]
        factor = feature_count * len(rows) / squares.sum()
        loadings = np.sqrt(factor) * (vectors.T if is_tall else (vectors / np.sqrt(squares)).T @ rows)
        if is_tall:
            scores = rows.astype(np.float32, copy=False) @ loadings.T.astype(np.float32)
        else:
            scores = (vectors * np.sqrt(factor * squares)).astype(np.float32)
        return cls(scores, (factor * squares / len(rows)).astype(np.float32), loadings, feature_count)

    def whiten_scores(self, ridge: float) -> Array:
        """Return the scores divided by the square roots of their `variances` plus `ridge`."""
        return np.asarray(self.scores * (self.variances + ridge) ** -0.5)

    def whiten_by_neighbors(self) -> Representation:
        """Return the scores whitened by the differences between neighbors, which mostly lie within a class."""
        stride = 1 + len(self.scores) * _WHITENING_NEIGHBORS // _MAX_DIFFERENCES
        differences = (
            self.scores[::stride, None] - self.scores[self.neighbors[::stride, :_WHITENING_NEIGHBORS]]
        )
        differences = differences.reshape(-1, len(self.variances))
        if not differences.any():
            return self
        scatter = differences.T @ differences
        np.fill_diagonal(scatter, scatter.diagonal() + _WHITENING_RIDGE * scatter.diagonal().mean())
        whitened = self.scores @ np.linalg.inv(np.linalg.cholesky(scatter)).T
        return Representation.from_rows(whitened, self.feature_count)

    @cached_property
    def neighbors(self) -> Array:
        """The indices of each row's `NEIGHBOR_COUNT` nearest rows, the nearest first."""
        points = self.scores
        if points.shape[1] > _MIN_COSINE_DIMENSIONS:
            points = points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)
        half_squares, neighbors = (points**2).sum(1) / 2, np.empty((len(points), NEIGHBOR_COUNT), int)
        for start in range(0, len(points), _CHUNK_ROWS):
            similarities = points[start : start + _CHUNK_ROWS] @ points.T
            similarities -= half_squares
            rows = np.arange(len(similarities))
            nearest = start + rows
            # For so few neighbors, repeated `argmax` is many times faster than `argpartition`.
            for rank in range(NEIGHBOR_COUNT):
                similarities[rows, nearest] = -np.inf
                neighbors[start + rows, rank] = nearest = similarities.argmax(1)
        return neighbors

    def build_graph(self) -> sparse.csr_array:
        """Return the symmetrically normalized adjacency matrix of the nearest-neighbor graph."""
        row_count = len(self.scores)
        tails, heads = np.arange(row_count).repeat(NEIGHBOR_COUNT), self.neighbors.ravel()
        tails, heads = np.append(tails, heads), np.append(heads, tails)
        degrees = np.bincount(tails)
        weights = (degrees[tails] * degrees[heads]) ** -0.5
        return sparse.csr_array((weights.astype(np.float32), (tails, heads)), shape=(row_count, row_count))

    def solve_coefficients(self, logits: Array) -> Array:
        """Return the minimum-norm coefficients on the input of `from_rows` that give the centered `logits`."""
        products = multiply_stacked(logits - logits.mean(-1, keepdims=True), self.scores)
        return multiply_stacked(products / (len(self.scores) * self.variances), self.loadings)
