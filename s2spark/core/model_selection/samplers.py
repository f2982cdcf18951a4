"""Random candidates, grouped in penalty paths along which TRI and ADJ compare them."""

from __future__ import annotations

import numpy as np

from s2spark.core.arrays import Array, group_indices
from s2spark.core.objective.settings import Candidates

SAMPLERS = ("random", "bayes")

# For λ1, λ2, γ1, γ2 and γ3 in the grid's `PenaltyScales`: the sampling range, and the probability of 0.
_MIN_RATIOS, _MAX_RATIOS = np.array([[1e-4, 1e-7, 0.003, 0.01, 0.03], [1, 10, 1, 1e3, 10]])
_ZERO_PROBABILITIES = np.array([0.5, 0, 0.1, 0, 0.3])


def map_to_ratios(points: Array) -> Array:
    """Return rows of (λ1, λ2, γ1, γ2, γ3) for `points` of the unit cube, by each ratio's inverse CDF."""
    ratios = _MIN_RATIOS * (_MAX_RATIOS / _MIN_RATIOS) ** (
        (points - _ZERO_PROBABILITIES) / (1 - _ZERO_PROBABILITIES)
    )
    return np.where(points >= _ZERO_PROBABILITIES, ratios, 0.0)


def sample_ratios(candidate_count: int, seed: int) -> Array:
    """Return `candidate_count` rows of log-uniform ratios. On a path the γ are equal, and the λ decrease together."""
    random = np.random.default_rng(seed % 2**64)
    paths = []
    for path in np.array_split(
        np.arange(candidate_count), -(-candidate_count // _choose_path_length(candidate_count))
    ):
        points = np.tile(random.random(5), (len(path), 1))
        points[:, :2] = 1 - (np.arange(len(path))[:, None] + random.random((len(path), 2))) / len(path)
        ratios = map_to_ratios(_ZERO_PROBABILITIES + (1 - _ZERO_PROBABILITIES) * points)
        paths.append(np.where(random.random(5) >= _ZERO_PROBABILITIES, ratios, 0.0))
    return np.vstack(paths)


def sample_candidate_indices(candidates: Candidates, candidate_count: int, seed: int) -> Array:
    """Return the sorted indices of `candidate_count` random candidates, drawn in segments of penalty paths."""
    random, path_ids = np.random.default_rng(seed % 2**64), candidates.penalties.assign_path_ids()
    paths = [
        indices[path]
        for indices in candidates.group_by_settings().values()
        for path in group_indices(path_ids[indices])
    ]
    path_length = _choose_path_length(candidate_count)
    segments = [
        segment
        for path in paths
        for segment in np.array_split(random.permutation(path), -(-len(path) // path_length))
    ]
    return np.sort(
        np.concatenate([segments[index] for index in random.permutation(len(segments))])[:candidate_count]
    )


def _choose_path_length(candidate_count: int) -> int:
    return int(np.clip(np.sqrt(candidate_count), 3, 8))
