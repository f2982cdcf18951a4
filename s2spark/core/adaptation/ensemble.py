"""A weighted mean of linear models, each of which makes another assumption about the domain."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from s2spark.core.arrays import Array

_LEADING_COUNT, _MIN_LEADING_WEIGHT = 3, 0.01


@dataclass(frozen=True)
class Ensemble:
    names: Sequence[str]  # each candidate's display name in the summary, not necessarily unique
    models: Array  # candidates × outputs × (1 + columns), in the layout of `Source.models`
    weights: Array  # the candidate weights, which sum to 1

    @classmethod
    def from_mixture(cls, ensembles: Sequence[Ensemble], weights: Iterable[float]) -> Ensemble:
        """Return the weighted mean of `ensembles`, with all their candidates."""
        return cls(
            [name for ensemble in ensembles for name in ensemble.names],
            np.concatenate([ensemble.models for ensemble in ensembles]),
            np.concatenate(
                [weight * ensemble.weights for ensemble, weight in zip(ensembles, weights, strict=True)]
            ),
        )

    @property
    def model(self) -> Array:
        return np.tensordot(self.weights, self.models, 1)

    @property
    def weights_by_name(self) -> dict[str, float]:
        """The total weight of each candidate name, in descending order."""
        totals: Counter[str] = Counter()
        for name, weight in zip(self.names, self.weights.tolist(), strict=True):
            totals[name] += weight
        return dict(totals.most_common())


def describe_weights(weights_by_name: Mapping[str, float]) -> str:
    """Return the leading candidates with their weights, such as "label propagation 52%; Gaussian mixture 31%"."""
    leading = list(weights_by_name.items())[:_LEADING_COUNT]
    return "; ".join(f"{name} {weight:.0%}" for name, weight in leading if weight >= _MIN_LEADING_WEIGHT)
