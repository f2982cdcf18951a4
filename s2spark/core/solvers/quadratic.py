"""Quadratic losses whose Hessians are one shared matrix plus a low-rank term with weights for each fit."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.limits import BATCH_ELEMENTS
from s2spark.core.solvers.majorant import Majorant
from s2spark.core.solvers.objective import SmoothLoss, dot_rows, is_in_float32_range
from s2spark.core.solvers.psd import Psd


@dataclass
class Quadratic(SmoothLoss):
    """The loss ½ βᵀ (shared + directionsᵀ diag(direction_weights) directions) β − linear_terms · β + null value.

    All directions but the last are orthonormal.
    """

    shared: Psd
    directions: Array
    direction_weights: Array
    linear_terms: Array
    null_values: Array
    scales: Array

    @classmethod
    def from_terms(
        cls, shared: Psd, directions: Array, direction_weights: Array, linear_terms: Array, null_values: Array
    ) -> Quadratic:
        diagonals = shared.get_diagonal() + np.hstack(
            [
                direction_weights @ chunk**2
                for chunk in np.array_split(directions, 1 + directions.size // BATCH_ELEMENTS, axis=1)
            ]
        )
        return cls(
            shared,
            directions,
            direction_weights,
            linear_terms,
            null_values,
            np.sqrt(np.maximum(diagonals, 0)),
        )

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.shared.rank + len(self.directions)

    def take(self, fits: Array) -> Quadratic:
        return replace(
            self,
            direction_weights=self.direction_weights[fits],
            linear_terms=self.linear_terms[fits],
            null_values=self.null_values[fits],
            scales=self.scales[fits],
        )

    def compute_gradients(self, points: Array) -> Array:
        gradients = self.shared.multiply(points)
        if self.direction_weights.any():
            gradients += ((points @ self.directions.T) * self.direction_weights) @ self.directions
        gradients -= self.linear_terms
        return gradients

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        gradients = self.compute_gradients(points)
        return self.null_values + dot_rows(points, gradients - self.linear_terms) / 2, gradients

    def to_float32(self) -> Quadratic | None:
        element_count = self.directions.size + self.shared.rank * self.linear_terms.shape[1]
        if element_count > BATCH_ELEMENTS or not is_in_float32_range(self):
            return None
        return replace(
            self,
            shared=self.shared.to_float32(),
            directions=self.directions.astype(np.float32),
            direction_weights=self.direction_weights.astype(np.float32),
            linear_terms=self.linear_terms.astype(np.float32),
        )

    def build_majorant(self) -> Majorant:
        return Majorant.from_operator(
            self.shared.multiply, self.directions, self.direction_weights, self.rank
        )

    def compute_hessian(self, fit: int, point: Array, support: Array) -> Psd:
        active_directions = np.flatnonzero(self.direction_weights[fit])
        rows = (
            self.directions.take(support, 1)[active_directions]
            * np.sqrt(self.direction_weights[fit, active_directions])[:, None]
        )
        return self.shared.restrict(support).add_gram(rows)
