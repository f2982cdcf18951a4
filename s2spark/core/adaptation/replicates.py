"""Group labeled rows into samples, so that replicates count once and are held out together."""

from __future__ import annotations

import numpy as np
from scipy import special

from s2spark.core.adaptation.domain import MAX_DENSE_ELEMENTS, sample_row_indices
from s2spark.core.adaptation.source import Source
from s2spark.core.arrays import Array, Matrix, assign_group_ids
from s2spark.core.data.blocks import Block, stack_blocks
from s2spark.core.data.folds import NO_GROUP, hash_rows
from s2spark.core.data.replicates import MAX_REPLICATES, find_nearly_equal, link_rows

_BACKGROUND_ROWS = 256
# The maximum variance between replicates, as a fraction of the variance between samples. The limit is lower
# for a nominal label such as 50, which distinct samples share more often than a measured label such as 15.17.
_MEASURED_LABEL_VARIANCE, _NOMINAL_LABEL_VARIANCE = 0.5, 0.01
_FALSE_MATCH_RATE = 0.01  # the probability that unrelated rows with one label have the variance of replicates


def assign_samples(block: Block, source: Source, background: Matrix | None = None) -> tuple[Array, Array]:
    """Return a sample index and a fold index, both from 0, for each row of `block`.

    A sample is a set of replicates, or the rows of one group that have the same label. A fold is a whole group,
    unless there is only one group. `background` has other rows of the domain, for the typical distance between rows.
    """
    samples = _find_replicates(block, source, background)
    if block.groups is None:
        return samples, samples
    is_grouped = block.groups != NO_GROUP
    folds = assign_group_ids(block.groups, np.where(is_grouped, 0, samples))
    samples = assign_group_ids(folds, np.where(is_grouped, block.labels, 0.0))
    return samples, folds if folds.any() else samples


def _find_replicates(block: Block, source: Source, background: Matrix | None) -> Array:
    """Return a zero-based sample index for each row of `block`, which its replicates share."""
    hashes = hash_rows(block.features, 0)
    # Without `key_bits`, rows have low entropy, so equal features and an equal class or count occur by chance.
    has_discrete_labels = source.has_classes or source.family.has_counts
    has_random_duplicates = has_discrete_labels and not source.key_bits
    grouping_keys = [
        np.arange(len(block)) if has_random_duplicates else assign_group_ids(hashes, block.labels)
    ]
    rows = Block.from_arrays(block.features, block.labels)
    if background is not None:
        background_rows = background[sample_row_indices(background, _BACKGROUND_ROWS)]
        background_rows = background_rows[np.flatnonzero(~np.isin(hash_rows(background_rows, 0), hashes))]
        if background_count := background_rows.shape[0]:
            rows = stack_blocks([rows, Block.from_arrays(background_rows, np.full(background_count, np.inf))])
    # One-hot rows with the same categories form a tight cluster. Merging those that share a class would mostly
    # merge the majority class, and so overstate a rare class's frequency. Therefore only nonzero values count.
    if (block.features != 0).sum() > MAX_REPLICATES * len(block) and len(rows) > 2:
        grouping_keys.append(
            find_nearly_equal(rows.features, hash_rows(rows.features, 0), rows.labels)[: len(block)]
        )
    if len(block) * len(source.columns) <= MAX_DENSE_ELEMENTS:
        grouping_keys.append(_group_by_equal_label(block, source))
    return link_rows(grouping_keys, MAX_REPLICATES)


def _group_by_equal_label(block: Block, source: Source) -> Array:
    """Return a key for each row, shared by rows that have one label and vary little about their mean."""
    values, label_indices, label_counts = np.unique(block.labels, return_inverse=True, return_counts=True)
    keys = len(values) + np.arange(len(block))
    if source.has_classes or len(source.columns) < 2:
        return keys
    for label_index in np.flatnonzero((label_counts > 1) & (label_counts <= MAX_REPLICATES)):
        row_indices = np.flatnonzero(label_indices == label_index)
        is_nominal = (
            float(f"{values[label_index]:.2g}") == values[label_index] or values[label_index] % 5 == 0
        )
        max_variance = (
            _NOMINAL_LABEL_VARIANCE
            if is_nominal
            else _compute_max_variance(len(row_indices), len(source.columns))
        )
        if source.standardize_features(block.features[row_indices]).var(0, ddof=1).mean() < max_variance:
            keys[row_indices] = label_index
    return keys


def _compute_max_variance(row_count: int, feature_count: int) -> float:
    """Return the mean feature variance below which `row_count` rows with one measured label are replicates.

    With few features, unrelated rows are often close. Their equal labels remove one dimension of their variance.
    """
    quantile = special.chdtri((row_count - 1) * (feature_count - 1), 1 - _FALSE_MATCH_RATE)
    variance = quantile / ((row_count - 1) * feature_count)
    return float(np.clip(variance, _NOMINAL_LABEL_VARIANCE, _MEASURED_LABEL_VARIANCE))
