"""Pairwise distances between hypotheses, as sums over rows that merge with `+`.

Differences are taken row by row. A Gram matrix of the predictions would be four times faster, but suffers
cancellation when hypotheses nearly agree or share a large offset.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist, squareform

from s2spark.core.arrays import Array
from s2spark.core.objective.families import Family

METRICS = ("rmse", "mae", "disagreement")

_CHUNK_ROWS = 512  # at this row count, the predictions of 100 hypotheses fit in the CPU cache


@dataclass(frozen=True)
class PairSums:
    """The contribution of `count` rows to each pair's distance."""

    metric: str
    count: int
    sums: Array  # the distance sum of each pair k < l, in SciPy's condensed order
    minima: Array  # each hypothesis's minimum prediction, or NaN if any is NaN
    maxima: Array

    @classmethod
    def from_predictions(cls, predictions: Array, metric: str) -> PairSums:
        """Return the sums for `predictions` of shape (rows, hypotheses)."""
        row_count, hypothesis_count = predictions.shape
        sums, minima, maxima = (
            np.zeros(hypothesis_count * (hypothesis_count - 1) // 2),
            np.full(hypothesis_count, np.inf),
            np.full(hypothesis_count, -np.inf),
        )
        for start in range(0, row_count, _CHUNK_ROWS):
            chunk = np.ascontiguousarray(predictions[start : start + _CHUNK_ROWS].T, dtype=float)
            minima, maxima = np.minimum(minima, chunk.min(1)), np.maximum(maxima, chunk.max(1))
            sums += _sum_pair_distances(chunk, metric)
        return cls(metric, row_count, sums, minima, maxima)

    def __add__(self, other: PairSums) -> PairSums:
        count, sums = self.count + other.count, self.sums + other.sums
        return PairSums(
            self.metric,
            count,
            sums,
            np.minimum(self.minima, other.minima),
            np.maximum(self.maxima, other.maxima),
        )

    def compute_distances(self) -> Array:
        """Return the symmetric distance matrix, with NaN in the row and column of a non-finite hypothesis."""
        means = squareform(self.sums / self.count, checks=False)
        matrix = np.sqrt(means) if self.metric == "rmse" else means
        is_finite = (self.minima > -np.inf) & (self.maxima < np.inf)
        return np.where(np.outer(is_finite, is_finite), matrix, np.nan)


def _sum_pair_distances(hypotheses: Array, metric: str) -> Array:
    if metric == "disagreement":
        # `np.rint` leaves a class index unchanged, and maps a probability above 0.5 to class 1.
        return np.rint(pdist(np.rint(hypotheses), "hamming") * hypotheses.shape[1])
    return pdist(hypotheses, "sqeuclidean" if metric == "rmse" else "cityblock")


def predict_from_margins(margins: Array, family: Family, as_classes: bool) -> Array:
    """Return the predictions of linear hypotheses: their means, or if `as_classes` their most probable classes.

    `margins` has shape (rows, hypotheses × outputs).
    """
    margins = margins.reshape(len(margins), -1, family.outputs)
    if not as_classes:
        return family.compute_mean(margins[..., 0])
    classes = margins.argmax(-1) if family.outputs > 1 else margins[..., 0] > 0
    return np.where(np.isnan(margins).any(-1), np.nan, classes)


def sum_labeled_distances(predictions: Array, labels: Array, metric: str) -> PairSums:
    """Return the sums over labeled rows, with `labels` appended as the last hypothesis."""
    return PairSums.from_predictions(np.column_stack([predictions, labels]), metric)


def split_errors_and_distances(labeled: PairSums) -> tuple[Array, Array]:
    """Return each hypothesis's distance to the labels, and the distances between hypotheses, from `labeled`."""
    matrix = labeled.compute_distances()
    return matrix[:-1, -1], matrix[:-1, :-1]
