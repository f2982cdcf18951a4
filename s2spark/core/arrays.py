"""Array type aliases, grouping by keys, and operations on stacked arrays."""

from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Any  # a 2-D ndarray or a scipy.sparse.csr_array

EPSILON = float(np.finfo(np.float64).eps)


def group_indices(*keys: Array) -> list[Array]:
    """Return the indices of each distinct combination of `keys`, in sorted key order."""
    order = np.lexsort(keys[::-1])
    is_boundary = np.logical_or.reduce([key[order][1:] != key[order][:-1] for key in keys])
    edges = [0, *(is_boundary.nonzero()[0] + 1), len(order)]
    return [order[start:end] for start, end in pairwise(edges) if end]


def assign_group_ids(*keys: Array) -> Array:
    """Return, for each element, the index of its group in `group_indices`."""
    group_ids = np.empty(len(keys[0]), int)
    for group_id, member_indices in enumerate(group_indices(*keys)):
        group_ids[member_indices] = group_id
    return group_ids


def multiply_stacked(stack: Array, matrix: Array) -> Array:
    """Return `stack` @ `matrix`. For a 2-D `matrix` it is one BLAS call, where NumPy makes one per slice."""
    if matrix.ndim > 2:
        return np.asarray(stack @ matrix)
    return np.asarray(stack.reshape(-1, stack.shape[-1]) @ matrix).reshape(*stack.shape[:-1], -1)


def compute_odds(logits: Array, min_logit: float) -> Array:
    """Return exp of `logits` (… × classes × rows) minus each row's maximum, clipped at `min_logit`."""
    odds = logits - logits.max(-2, keepdims=True)
    # NumPy's vectorized `maximum` needs two arrays: with a scalar it is several times slower.
    np.maximum(odds, np.full(odds.shape[-1], min_logit, odds.dtype), out=odds)
    return np.asarray(np.exp(odds, out=odds))


def compute_softmax(logits: Array, min_logit: float) -> Array:
    """Return the probabilities of `logits` (… × classes × rows), clipped at `min_logit` below a row's maximum."""
    probabilities = compute_odds(logits, min_logit)
    probabilities /= probabilities.sum(-2, keepdims=True)
    return probabilities
