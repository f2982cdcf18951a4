"""Truncated hashes that identify a repeated labeled row, but are too short for a preimage search to recover it."""

from __future__ import annotations

import numpy as np

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import to_dense
from s2spark.core.data.folds import hash_rows

MAX_KEYED_ROWS = 2**18
_MIN_KEY_BITS = 22
_FALSE_MATCH_BITS = 12  # an unrelated row matches one of the keys with a probability of about 2⁻¹²
_SURPLUS_BITS = 8  # an enumeration of all plausible rows finds 2⁸ false matches for each true one
_ENTROPY_ROWS, _ENTROPY_FEATURES = 256, 256


def choose_key_bits(features: Matrix) -> int:
    """Return the key length for rows like `features`, or 0 if they have too little entropy to be keyed.

    Low-entropy rows could be enumerated, and different samples often have equal features.
    """
    row_count = features.shape[0]
    key_bits = max(_MIN_KEY_BITS, _FALSE_MATCH_BITS + row_count.bit_length())
    if row_count > MAX_KEYED_ROWS:
        return 0
    sample = features[np.argsort(hash_rows(features, 0))[:_ENTROPY_ROWS]]
    densest = np.argsort(-np.ravel((sample != 0).sum(0)), kind="stable")[:_ENTROPY_FEATURES]
    columns, pair_count = to_dense(sample[:, densest]).T, sample.shape[0] * (sample.shape[0] - 1)
    value_counts = (np.unique(column, return_counts=True)[1] for column in columns)
    collision_entropy = sum(
        np.log2((pair_count + 1) / (counts @ (counts - 1) + 1)) for counts in value_counts
    )
    return key_bits if collision_entropy >= key_bits + _SURPLUS_BITS else 0


def compute_row_keys(features: Matrix, key_bits: int) -> Array:
    """Return a key for each row of `features`. It does not depend on the label, which it would disclose."""
    return (hash_rows(features, 0) >> np.uint64(64 - key_bits)).astype(np.uint32)


def match_row_keys(features: Matrix, keys: Array, key_bits: int) -> Array:
    """Return a mask of the rows of `features` whose key is in `keys`."""
    if not (key_bits and len(keys)):
        return np.zeros(features.shape[0], bool)
    return np.isin(compute_row_keys(features, key_bits), keys)
