"""Centered, mergeable first and second moments of rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import fft
from scipy.spatial.distance import squareform

from s2spark.core.arrays import EPSILON, Array
from s2spark.core.data.blocks import (
    Block,
    choose_origin,
    compute_column_extremes,
    compute_gram,
    count_values,
    scale_rows,
    subtract_origin,
    sum_column_squares,
)
from s2spark.core.data.weights import compute_effective_size
from s2spark.core.limits import ROW_VALUES
from s2spark.core.solvers.psd import Dense

_MIN_PSEUDO_OBSERVATION_PAIRS = 256


@dataclass(frozen=True)
class Moments:
    """Weighted moments of the rows [features, label]: each array's last entry is the label's.

    `scatter` is Σ w (x − mean)(x − mean)ᵀ. Where it is too large or not needed it is None, and only its
    diagonal (`squares`) and its last row (`cross`) are kept. `values` bounds the nonzero count.
    """

    count: int
    weight: float
    mean: Array
    squares: Array
    cross: Array
    scatter: Array | None = None
    values: int = 0
    weight_squares: float = 0.0
    extremes: Array | None = None  # 2 × features: the minima and maxima, if requested

    @classmethod
    def empty(cls, feature_count: int) -> Moments:
        return cls(
            0, 0.0, np.zeros(feature_count + 1), np.zeros(feature_count + 1), np.zeros(feature_count + 1)
        )

    @classmethod
    def from_block(cls, block: Block, full: bool, extremes: bool = False) -> Moments:
        """Return the moments of `block`, with the scatter if `full`, and the column extremes if `extremes`."""
        if not len(block):
            return cls.empty(block.feature_count)
        # Using a row as the origin avoids cancellation, and gives a constant feature a variance of exactly 0.
        origin = choose_origin(block.features)
        features, labels = subtract_origin(block.features, origin), block.labels - block.labels[0]
        root_weights, weight = np.sqrt(block.weights), float(block.weights.sum())
        if (root_weights != 1).any():
            features, labels = scale_rows(features, root_weights), labels * root_weights
        sums = root_weights @ features
        cross = labels @ features if labels.any() else np.zeros_like(sums)
        mean = np.append(sums, root_weights @ labels) / weight
        cross = np.append(cross, labels @ labels) - weight * mean[-1] * mean
        scatter = None
        if not full:
            squares = sum_column_squares(features)
        else:
            products = compute_gram(features)
            squares = products.diagonal()
            scatter = np.empty((len(mean), len(mean)))
            inner = np.outer(sums, mean[:-1], out=scatter[:-1, :-1])
            np.subtract(products, inner, out=inner)
            scatter[-1] = scatter[:, -1] = cross
        squares = np.append(squares - sums * mean[:-1], cross[-1])
        value_count = int(block.features.size) if full else count_values(block.features)
        total_mean = np.append(origin, block.labels[0]) + mean
        return cls(
            len(block),
            weight,
            total_mean,
            np.maximum(squares, 0),
            cross,
            scatter,
            value_count,
            float(block.weights @ block.weights),
            compute_column_extremes(block.features) if extremes else None,
        )

    def __add__(self, other: Moments) -> Moments:
        if not (self.count and other.count):
            return self if self.count else other
        weight = self.weight + other.weight
        difference = other.mean - self.mean
        weighted_difference = difference * (self.weight * other.weight / weight)
        scatter = None
        if self.scatter is not None and other.scatter is not None:
            scatter = np.outer(weighted_difference, difference)
            scatter += self.scatter
            scatter += other.scatter
        extremes = None
        if self.extremes is not None and other.extremes is not None:
            extremes = compute_column_extremes(np.vstack([self.extremes, other.extremes]))
        return Moments(
            self.count + other.count,
            weight,
            self.mean + difference * (other.weight / weight),
            self.squares + other.squares + weighted_difference * difference,
            self.cross + other.cross + weighted_difference * difference[-1],
            scatter,
            self.values + other.values,
            self.weight_squares + other.weight_squares,
            extremes,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only one triangle of the scatter, which is most of what a pass sends."""
        if self.scatter is None:
            return vars(self)
        return vars(self) | {
            "scatter": (squareform(self.scatter, checks=False), self.scatter.diagonal().copy())
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["scatter"] is not None:
            triangle, diagonal = state["scatter"]
            state["scatter"] = squareform(triangle)
            np.fill_diagonal(state["scatter"], diagonal)
        vars(self).update(state)

    @property
    def effective_count(self) -> float:
        """The effective sample size, (Σw)² / Σw²."""
        return compute_effective_size(self.weight, self.weight_squares) if self.count else 0.0

    @property
    def center(self) -> Array:
        return self.mean[:-1]

    @property
    def variance(self) -> Array:
        return self.squares[:-1] / (self.weight or 1)

    @property
    def label_mean(self) -> float:
        return float(self.mean[-1])

    @property
    def label_variance(self) -> float:
        return float(self.squares[-1] / (self.weight or 1))

    @property
    def label_covariance(self) -> Array:
        return self.cross[:-1] / (self.weight or 1)

    def find_varying_features(self) -> Array:
        """Return the mask of the features that are not constant up to rounding."""
        return np.sqrt(self.variance) > 16 * EPSILON * np.abs(self.center)

    def choose_origin(self) -> Array:
        """Return each feature's mean where it exceeds three standard deviations, and 0 elsewhere.

        After subtracting it, cancellation costs at most one digit. Such features are mostly nonzero, so sparse rows
        stay sparse.
        """
        return np.where(self.center**2 > 9 * self.variance, self.center, 0.0)

    def count_sparse_values(self, origin: Array) -> int:
        """Return the number of values that the rows would store in sparse form, after subtracting `origin`."""
        filled_column_count = np.count_nonzero((origin != 0) & (self.choose_origin() == 0))
        return self.values + self.count * (ROW_VALUES + int(filled_column_count))

    def drop_scatter(self) -> Moments:
        return replace(self, scatter=None)

    def standardize_features(
        self, columns: Array, origin: Array | float = 0.0, scale: Array | float = 1.0
    ) -> Moments:
        """Return the moments of (features[:, `columns`] − `origin`) / `scale`."""
        indices = np.append(columns, len(self.mean) - 1)
        factor, mean = np.ones(len(indices)), self.mean[indices]
        factor[:-1] /= scale
        mean[:-1] -= origin
        scatter = None
        if self.scatter is not None:
            scatter = Dense(self.scatter).restrict(indices).matrix * factor
            scatter *= factor[:, None]
        return replace(
            self,
            mean=mean * factor,
            squares=self.squares[indices] * factor**2,
            cross=self.cross[indices] * factor,
            scatter=scatter,
            extremes=None if self.extremes is None else (self.extremes[:, columns] - origin) / scale,
        )

    def select_label(self, feature_count: int, label_index: int) -> Moments:
        """Return the moments of the first `feature_count` features, with column `label_index` as the label.

        The rows must be dense, and have a scatter.
        """
        assert self.scatter is not None
        indices = np.append(np.arange(feature_count), label_index)
        scatter = self.scatter[np.ix_(indices, indices)]
        return replace(
            self,
            mean=self.mean[indices],
            squares=self.squares[indices],
            cross=scatter[-1].copy(),
            scatter=scatter,
            values=self.count * feature_count,
            extremes=None if self.extremes is None else self.extremes[:, :feature_count],
        )

    def factor_scatter(self) -> Array:
        """Return at most p + 1 rows [features, label] whose Gram matrix is the scatter."""
        assert self.scatter is not None
        return Dense(self.scatter).compute_root()

    def factor_scatter_about(self, origin: Array) -> Array:
        """Return rows whose Gram matrix is that of the features minus `origin`."""
        return np.vstack([self.factor_scatter()[:, :-1], np.sqrt(self.weight) * (self.center - origin)])

    def build_pseudo_observations(self, fold: int = 0) -> Block:
        """Return pseudo-observations with exactly these moments, so that any quadratic sum equals that of the rows.

        The cosine transform preserves the Gram matrix, and distributes each direction over all rows.
        """
        factor = self.factor_scatter()
        pair_count = max(len(factor), _MIN_PSEUDO_OBSERVATION_PAIRS)
        padded = np.pad(factor, [(0, pair_count - len(factor)), (0, 0)])
        deviations = fft.dct(padded, axis=0, norm="ortho") * np.sqrt(pair_count / self.weight)
        rows = np.concatenate([self.mean + deviations, self.mean - deviations])
        weights = np.full(2 * pair_count, self.weight / (2 * pair_count))
        return Block(rows[:, :-1].copy(), rows[:, -1], weights, np.full(2 * pair_count, fold))


@dataclass(frozen=True)
class WideMoments:
    """The moments of some `columns`, without a scatter. All other features are 0 on these rows."""

    columns: Array
    moments: Moments

    @classmethod
    def from_block(cls, block: Block, extremes: bool) -> WideMoments:
        is_mostly_unused = block.features.size < block.feature_count // 4
        columns = np.unique(block.features.indices) if is_mostly_unused else np.arange(block.feature_count)
        return cls(columns, Moments.from_block(block.select_features(columns), False, extremes))

    def __add__(self, other: WideMoments) -> WideMoments:
        has_same_columns = np.array_equal(self.columns, other.columns)
        columns = self.columns if has_same_columns else np.union1d(self.columns, other.columns)
        return WideMoments(columns, self.select_features(columns) + other.select_features(columns))

    def select_features(self, columns: Array) -> Moments:
        """Return the moments of the features at the sorted indices `columns`."""
        moments = self.moments
        if np.array_equal(columns, self.columns):
            return moments
        indices = np.searchsorted(self.columns, columns)
        is_present = np.append(self.columns, [-1])[indices] == columns
        vectors = {
            name: np.append(
                np.where(is_present, getattr(moments, name)[indices], 0), getattr(moments, name)[-1]
            )
            for name in ("mean", "squares", "cross")
        }
        if moments.extremes is not None:
            vectors["extremes"] = np.where(
                is_present, np.pad(moments.extremes, [(0, 0), (0, 1)])[:, indices], 0
            )
        return replace(moments, **vectors)  # type: ignore[arg-type]
