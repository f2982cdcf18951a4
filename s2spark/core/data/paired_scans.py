"""One domain's scans of transfer standards, summed over their replicates."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import to_dense
from s2spark.core.data.folds import hash_rows


@dataclass(frozen=True)
class PairedScans:
    """Each field has one entry per standard. Scans merge with `+`."""

    indices: Array  # the standards' sorted, distinct indices, which are equal across domains
    sums: Array  # standards × features
    counts: Array
    hashes: Array  # the sum of the rows' hashes modulo 2⁶⁴, which is independent of their order

    @classmethod
    def from_rows(cls, indices: Array, features: Matrix) -> PairedScans:
        """Return the scans `features`, whose row i is of the standard `indices[i]`."""
        return cls._sum_by_index(indices, features, np.ones(len(indices), int), hash_rows(features, 0))

    def __add__(self, other: PairedScans) -> PairedScans:
        return self._sum_by_index(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def means(self) -> Array:
        return np.asarray(self.sums / self.counts[:, None])

    @classmethod
    def _sum_by_index(cls, indices: Array, features: Matrix, counts: Array, hashes: Array) -> PairedScans:
        distinct, inverse = np.unique(indices, return_inverse=True)
        indicators = sparse.csr_array((np.ones(len(indices), int), (inverse, np.arange(len(indices)))))
        hash_sums = np.zeros(len(distinct), np.uint64)
        np.add.at(hash_sums, inverse, hashes)
        return cls(distinct, to_dense(indicators @ features), indicators @ counts, hash_sums)
