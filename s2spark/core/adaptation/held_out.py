"""Labels, and their predictions by a model that was trained without them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.objective.families import Family


@dataclass(frozen=True)
class HeldOut:
    labels: Array
    means: Array  # rows × outputs
    weights: Array
    is_out_of_sample: bool = True  # false if the labels influenced the model's prior or its selection
    samples: Array | None = None  # each row's zero-based sample index, shared by replicates

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def sample_weights(self) -> Array:
        """The total weight of each sample."""
        return self.weights if self.samples is None else np.bincount(self.samples, self.weights)

    @property
    def sample_indices(self) -> Array:
        """Each row's sample index, also where there are no replicates."""
        return np.arange(len(self)) if self.samples is None else self.samples

    def compute_residuals(self, family: Family) -> Array:
        return family.encode_targets(self.labels).T - self.means

    def predict_labels(self, family: Family) -> Array:
        """Return the predicted values, or in classification the most probable classes."""
        if not family.has_classes:
            return self.means[:, 0]
        return self.means.argmax(1) if family.outputs > 1 else self.means[:, 0] > 0.5

    def compute_error(self, family: Family) -> float:
        """Return the root mean squared error, or in classification the error rate."""
        residuals = self.labels - self.predict_labels(family)
        if family.has_classes:
            return float(np.average(residuals != 0, weights=self.weights))
        return float(np.sqrt(np.average(residuals**2, weights=self.weights)))
