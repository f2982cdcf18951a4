"""Cross-validation folds that depend on the rows' content, not on their order, partitions or storage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import Block
from s2spark.core.data.replicates import MAX_REPLICATES, find_replicate_sets
from s2spark.core.lazy import cached_property
from s2spark.core.limits import CACHED_VALUES

NO_FOLD = -1  # the `held_out` value of a fit on all labeled rows
NO_GROUP = 0  # the group key of an ungrouped row
_SLOT_COUNT = 2**18
_MAX_DISCRETE_NONZEROS = 20  # rows with more nonzero features rarely have equal features and different labels


def assign_folds(
    features: Matrix,
    labels: Array,
    fold_count: int,
    seed: int,
    is_stratified: bool,
    groups: Array | None = None,
) -> Array:
    """Return each row's fold, assigning samples round-robin. With fewer samples than `fold_count`, some are empty.

    `groups` are 64-bit sample identifiers. Among the rows in `NO_GROUP`, replicates form one sample.
    """
    hashes = hash_rows(features, seed)
    has_group = np.zeros(len(labels), bool) if groups is None else groups != NO_GROUP
    sample_ids = np.zeros(len(labels), np.int64) if groups is None else groups.copy()
    if len(ungrouped := np.flatnonzero(~has_group)):
        ungrouped_features = features[ungrouped] if has_group.any() else features
        sample_ids[ungrouped] = find_replicate_sets(
            ungrouped_features, hashes[ungrouped], labels[ungrouped], is_stratified
        )
    strata = labels if is_stratified else np.zeros(len(labels))
    # `order` makes rows with equal features adjacent, so round-robin assignment stratifies each category.
    order = np.lexsort((sample_ids, labels, hashes, strata))
    _, first_indices, inverse = np.unique(sample_ids[order], return_index=True, return_inverse=True)
    folds = np.empty(len(labels), int)
    folds[order] = (np.argsort(np.argsort(first_indices)) % fold_count)[inverse]
    return folds


def assign_folds_by_key(
    block: Block, keys: Array, fold_count: int, seed: int, is_stratified: bool
) -> dict[int, list[int]]:
    """Return the folds of each of the rows' `keys`: one fold, or the sorted folds of its rows if they differ."""
    order = np.argsort(keys)  # breaks ties independently of the order of the rows
    block, keys = block.take(order), keys[order]
    folds = assign_folds(block.features, block.labels, fold_count, seed, is_stratified, block.groups)
    folds_by_key = defaultdict(list)
    for key, fold in zip(keys.tolist(), folds.tolist(), strict=True):
        folds_by_key[key].append(fold)
    return {key: sorted(folds) if len(set(folds)) > 1 else folds[:1] for key, folds in folds_by_key.items()}


def assign_folds_by_size(group_sizes: Mapping[int, int], fold_count: int) -> dict[int, list[int]]:
    """Return the folds of each group, as `assign_folds_by_key` does, assigned round-robin in order of size."""
    keys = sorted(group_sizes, key=lambda key: (group_sizes[key], key))
    return {key: [index % fold_count] for index, key in enumerate(keys)}


class RowDigests:
    """The hashes and nonzero counts of the rows of `features`. They are computed once, for any number of labels."""

    def __init__(self, features: Matrix) -> None:
        self.features = features

    def compute_hashes(self, seed: int) -> Array:
        """Return `hash_rows(features, seed)`."""
        return _mix_seed(self._bit_sums, seed)

    @cached_property
    def nonzero_counts(self) -> Array:
        """The number of nonzero values in each row. It is exact up to `_MAX_DISCRETE_NONZEROS`."""
        features = self.features
        if sparse.issparse(features):
            return np.diff((features if features.data.all() else features != 0).indptr)
        if features[:, : _MAX_DISCRETE_NONZEROS + 1].all():  # fast path for continuous features
            return np.full(len(features), features.shape[1])
        return np.count_nonzero(features, axis=1)

    @cached_property
    def _bit_sums(self) -> Array:
        return _sum_bit_patterns(self.features)


class StreamingFoldAssigner:
    """Assigns folds to one partition, a batch at a time. The folds are balanced only in expectation.

    A row's content determines its fold, so all passes agree. Identical rows are interchangeable in any sum, and are
    assigned round-robin. With `is_single_pass`, the label of a row with many nonzero features is not part of its
    content, so that the fits of several labels have the same folds and can share their moments.
    """

    def __init__(self, fold_count: int, seed: int, partition: int = 0, is_single_pass: bool = False) -> None:
        self._fold_count, self._seed, self._partition = fold_count, seed, partition
        self._is_single_pass = is_single_pass
        self._hashes, self._copy_counts = np.zeros(_SLOT_COUNT, np.uint64), np.zeros(_SLOT_COUNT, int)

    def assign_folds(
        self,
        block: Block,
        all_groups: Array | None = None,
        rows: Array | slice = slice(None),
        digests: RowDigests | None = None,
    ) -> Array:
        """Return the fold of each of the `rows` of `block`, whose `digests` may be given.

        If `all_groups` is given, groups are assigned round-robin.
        """
        digests = digests or RowDigests(block.features)
        nonzero_counts, labels = digests.nonzero_counts[rows], block.labels[rows]
        if self._is_single_pass:
            labels = np.where(nonzero_counts > _MAX_DISCRETE_NONZEROS, 0.0, labels)
        hashes = _mix_bits(digests.compute_hashes(self._seed)[rows] ^ _get_bit_patterns(labels))
        folds = (hashes >> np.uint64(32)).astype(int) + self._count_earlier_copies(hashes)
        # Add the partition index, so that a category with one row per partition is distributed over the folds.
        folds += np.where(
            nonzero_counts <= get_max_indicator_nonzeros(block.feature_count), self._partition, 0
        )
        if block.groups is not None:
            groups = block.groups[rows]
            group_indices = _hash_keys(groups, self._seed)
            if all_groups is not None:
                group_indices = np.searchsorted(np.sort(_hash_keys(all_groups, self._seed)), group_indices)
            folds = np.where(groups == NO_GROUP, folds, group_indices)
        return folds % self._fold_count

    def _count_earlier_copies(self, hashes: Array) -> Array:
        """Return how often each hash occurred before. A slot collision resets a count, rarely a frequent hash's."""
        order = np.argsort(hashes)
        starts = np.flatnonzero(np.append(True, np.diff(hashes[order]) != 0))
        distinct, run_lengths = hashes[order[starts]], np.diff(starts, append=len(hashes))
        slots = (distinct % np.uint64(_SLOT_COUNT)).astype(int)
        earlier_counts = np.where(self._hashes[slots] == distinct, self._copy_counts[slots], 0)
        self._hashes[slots], self._copy_counts[slots] = distinct, earlier_counts + run_lengths
        copy_counts = np.empty(len(hashes), int)
        copy_counts[order] = np.arange(len(hashes)) + np.repeat(earlier_counts - starts, run_lengths)
        return copy_counts


def get_max_indicator_nonzeros(feature_count: int) -> int:
    """Return the largest number of nonzero values with which a row counts as one-hot encoded."""
    return min(MAX_REPLICATES, feature_count // 2)


def hash_rows(features: Matrix, seed: int) -> Array:
    """Return a 64-bit hash of each row. Zeros do not contribute, so dense and sparse storage give equal hashes."""
    return _mix_seed(_sum_bit_patterns(features), seed)


def _sum_bit_patterns(features: Matrix) -> Array:
    if sparse.issparse(features):
        columns, feature_count = features.indices, features.shape[1]
        factors = (
            _get_multipliers(np.arange(feature_count)).take(columns)
            if feature_count < len(columns)
            else _get_multipliers(columns)
        )
        terms, is_nonempty = _get_bit_patterns(features.data), np.diff(features.indptr) > 0
        terms *= factors
        sums = np.zeros(len(is_nonempty), np.uint64)
        sums[is_nonempty] = np.add.reduceat(terms, features.indptr[:-1][is_nonempty])
    else:
        factors = _get_multipliers(np.arange(features.shape[1]))
        chunks = np.array_split(features, 1 + 4 * features.size // CACHED_VALUES)
        sums = np.concatenate([np.einsum("ij,j->i", _get_bit_patterns(chunk), factors) for chunk in chunks])
    return sums


def _mix_seed(sums: Array, seed: int) -> Array:
    return _mix_bits(sums ^ _mix_bits(np.array([seed % 2**64], np.uint64)))


def hash_labeled_rows(block: Block, seed: int = 0) -> Array:
    """Return a 64-bit hash of the features and the label of each row of `block`."""
    return _mix_bits(hash_rows(block.features, seed) ^ _get_bit_patterns(block.labels))


def compute_fingerprint(block: Block, hashes: Array) -> int:
    """Return an additive checksum of all fields of `block`, given its `hash_rows`. It is 0 only for an empty block."""
    columns = [column for name, column in vars(block).items() if name != "features" and column is not None]
    factors = _get_multipliers(np.arange(len(columns)))
    hashes = _mix_bits(
        hashes
        ^ sum(_get_bit_patterns(column) * factor for column, factor in zip(columns, factors, strict=True))
    )
    return len(block) + int((hashes >> np.uint64(32)).sum())


def compute_checksum(block: Block) -> int:
    """Return a checksum of the features and labels of `block`: the sum of its parts' checksums, modulo 2³²."""
    return int(hash_labeled_rows(block).sum()) % 2**32


def _hash_keys(keys: Array, seed: int) -> Array:
    return _mix_bits(keys.view(np.uint64) + np.uint64(seed % 2**64)).view(np.int64)


def _get_multipliers(columns: Array) -> Array:
    return _mix_bits(columns.astype(np.uint64) + np.uint64(1)) | np.uint64(1)


def _get_bit_patterns(values: Array) -> Array:
    bits = (values + 0.0).view(np.uint64)  # adding 0.0 copies, and turns −0.0 into 0.0
    # Small integers differ only in their high bits, which multiplication modulo 2⁶⁴ would discard.
    bits ^= bits >> np.uint64(32)
    return bits


def _mix_bits(words: Array) -> Array:
    """Return the SplitMix64 output function of each of `words`."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
