"""Upper bounds on Hessians, which set FISTA's step.

Correlated features give a few eigenvalues (spikes) far above the others. The bound represents those explicitly, so
that FISTA's iteration count depends only on the remaining spectrum.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.limits import BATCH_ELEMENTS
from s2spark.core.solvers.psd import estimate_largest_eigenvalue

Operator = Callable[[Array], Array]

_MAX_SPIKES, _FEATURES_PER_SPIKE, _MIN_FEATURES = 16, 20, 80
_SUBSPACE_ITERATIONS = 3
# The maximum ratio of `Majorant.spike_weights` to the isotropic term, so that float32 resolves both.
_MAX_SPIKE_RATIO = 1e4
ELEMENTWISE_COST = 400  # the floating-point operations per coefficient and FISTA iteration
_SPIKED_COST = 1500  # the additional operations per coefficient if the majorant has low-rank terms


@dataclass(frozen=True)
class Majorant:
    """An upper bound on each fit's Hessian: isotropic_term · I + spikesᵀ diag(spike_weights) spikes."""

    isotropic_terms: Array
    spikes: Array
    spike_weights: Array

    @classmethod
    def from_operator(
        cls, shared: Operator, directions: Array, direction_weights: Array, rank: int, spiked: bool = True
    ) -> Majorant:
        """Return a bound on the operator `shared` plus directionsᵀ diag(direction_weights) directions.

        All directions but the last are orthonormal. A gradient costs as much as two products with `rank` rows.
        """
        size = directions.shape[1]
        max_spikes = min(_MAX_SPIKES, size // _FEATURES_PER_SPIKE, int(np.sqrt(BATCH_ELEMENTS / size)))
        if not spiked or size < _MIN_FEATURES:
            max_spikes = 0
        values, vectors = (
            _estimate_leading_eigenpairs(shared, size, max_spikes + 2)
            if max_spikes
            else (np.zeros(1), directions[:0])
        )
        orthonormal_weights = direction_weights[:, :-1]
        mean_curvatures = direction_weights[:, -1:] @ (directions[-1:] ** 2).sum(1)
        order = np.argsort(-orthonormal_weights.mean(0))
        spectra = [values, orthonormal_weights.mean(0)[order], mean_curvatures.mean(keepdims=True)]
        shared_count, direction_count, mean_count = _choose_spike_counts(spectra, max_spikes, rank)

        vectors, shared_weights = vectors[:shared_count], values[:shared_count] - values[shared_count]
        isotropic_term = estimate_largest_eigenvalue(
            lambda rows: shared(rows) - (rows @ vectors.T * shared_weights) @ vectors, size
        )
        unlisted_weights = orthonormal_weights[:, order[direction_count:]].max(1, initial=0.0)
        listed: Array = order[:direction_count]
        tiled_weights: Array = np.tile(shared_weights, (len(direction_weights), 1))
        excess_weights: Array = orthonormal_weights[:, listed] - unlisted_weights[:, None]
        mean_weights: Array = direction_weights[:, -1:]
        spike_weights = np.hstack([tiled_weights, excess_weights.clip(0), mean_weights[:, :mean_count]])
        mean_directions: Array = directions[-1:]
        spikes = np.vstack([vectors, directions[listed], mean_directions[:mean_count]])
        floor = (spike_weights * (spikes**2).sum(1)).max(1, initial=0.0) / _MAX_SPIKE_RATIO
        isotropic_terms: Array = isotropic_term + unlisted_weights + (0 if mean_count else mean_curvatures)
        return cls(np.maximum(isotropic_terms, floor), spikes, spike_weights)

    def take(self, fits: Array) -> Majorant:
        return Majorant(self.isotropic_terms[fits], self.spikes, self.spike_weights[fits])


def _estimate_leading_eigenpairs(multiply: Operator, size: int, pair_count: int) -> tuple[Array, Array]:
    """Return `pair_count` approximate leading eigenpairs, by subspace iteration. They affect only speed."""
    basis = np.random.default_rng(0).uniform(-1, 1, (pair_count, size))
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = np.linalg.qr(multiply(basis).T)[0].T
    values, rotation = np.linalg.eigh(multiply(basis) @ basis.T)
    return np.maximum(values[::-1], 0), rotation.T[::-1] @ basis


def _choose_spike_counts(spectra: list[Array], max_spikes: int, rank: int) -> tuple[int, ...]:
    """Return how many leading values of each of `spectra` to treat as spikes, to minimize FISTA's cost.

    The iteration count grows as the square root of the sum of the largest remaining values.
    """
    counts, costs = np.zeros(len(spectra), int), {}
    floor = max(spectrum.max(initial=0.0) for spectrum in spectra) / _MAX_SPIKE_RATIO
    for spike_count in range(max_spikes + 1):
        maxima = [spectrum[count:].max(initial=0.0) for spectrum, count in zip(spectra, counts, strict=True)]
        spike_cost = _SPIKED_COST + 4 * spike_count**2 if spike_count else 0
        costs[tuple(counts.tolist())] = np.sqrt(max(sum(maxima), floor)) * (
            4 * rank + ELEMENTWISE_COST + spike_cost
        )
        counts[np.argmax(maxima)] += 1
    return min(costs, key=costs.__getitem__)
