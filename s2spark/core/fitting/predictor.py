"""The linear predictor of a fitted model, as used for scoring, export and saving."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from s2spark.core.arrays import Array


@dataclass(frozen=True)
class LinearPredictor:
    """η = intercepts + coefficients · features, for unscaled features."""

    coefficients: Array  # outputs × features
    intercepts: Array

    @property
    def outputs(self) -> int:
        return len(self.intercepts)

    @property
    def feature_count(self) -> int:
        return int(self.coefficients.shape[1])

    def expand_features(self, indices: Array, feature_count: int) -> LinearPredictor:
        """Return a predictor of `feature_count` features, with these coefficients at `indices` and 0 elsewhere."""
        coefficients = np.zeros((self.outputs, feature_count))
        coefficients[:, indices] = self.coefficients
        return LinearPredictor(coefficients, self.intercepts)

    def __call__(self, features: Array) -> Array:
        return features @ self.coefficients.T + self.intercepts
