"""Detect replicates: labeled rows of one sample, which must share a cross-validation fold."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import compute_column_extremes, to_dense

MAX_REPLICATES = 10  # the maximum number of replicates of a sample, and of nonzero values in a one-hot row
_MAX_REPLICATE_FRACTION = 0.2  # the largest fraction of all rows that one sample can have
# The minimum ratio of the nearest non-replicate's distance to the farthest replicate's.
_MIN_DISTANCE_RATIO = 2
_MAX_COMPARED_ROWS, _WINDOW_ROWS, _SKETCH_DIMENSIONS = 50_000, 1000, 64
_FLOAT32_MARGIN = 1e-4  # exceeds the rounding error of squared distances within the unit ball


def find_replicate_sets(features: Matrix, hashes: Array, labels: Array, classes: bool) -> Array:
    """Return a sample index for each row, equal among replicates. `hashes` are the content hashes of `features`.

    Replicates are a few rows with equal features, with nearly equal features and equal labels, or with equal values of
    a continuous label. The rows of a whole category or class are not replicates.
    """
    row_count = len(labels)
    max_size = min(MAX_REPLICATES, _MAX_REPLICATE_FRACTION * row_count)
    label_indices = np.unique(labels, return_inverse=True)[1]
    criteria = [hashes]
    if features.shape[1] > MAX_REPLICATES and row_count <= _MAX_COMPARED_ROWS:
        criteria.append(find_nearly_equal(features, hashes, labels))
    if not classes and _is_continuous(labels):
        criteria.append(label_indices)
    sets = link_rows(criteria, max_size)
    if sets.max() + 1 == row_count:
        return sets
    members = _build_membership_matrix(sets)
    is_category = _find_category_sets(features, members, label_indices)
    if classes:
        is_category |= _find_dominant_sets(members, _build_membership_matrix(label_indices).T)
    return np.where(is_category[sets], row_count + np.arange(row_count), sets)


def link_rows(criteria: list[Array], max_size: float) -> Array:
    """Return a set index from 0 for each row. Rows that share a key in one of the `criteria` share a set.

    The criteria are in order of strength. A later one joins sets only while they have at most `max_size` rows.
    """
    row_count = len(criteria[0])
    sets = np.arange(row_count)
    for keys in criteria:
        joined = _merge_sets(sets, keys)
        sets = np.where(np.bincount(joined)[joined] <= max_size, joined, row_count + sets)
        sets = np.unique(sets, return_inverse=True)[1]
    return sets


def _is_continuous(labels: Array) -> bool:
    """Return whether equal labels are unlikely by chance: there are many values, and not consecutive integers."""
    values = np.unique(labels)
    return len(values) > max(len(labels) / MAX_REPLICATES, 1) and np.median(np.diff(values)) != 1


def _build_membership_matrix(sets: Array) -> Matrix:
    """Return a sparse sets × rows matrix, with 1 where the row is in the set."""
    return sparse.csr_array((np.ones(len(sets)), (sets, np.arange(len(sets)))))


def _merge_sets(sets: Array, keys: Array) -> Array:
    """Return the set index of each row, after merging the `sets` whose rows share one of `keys`."""
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return _find_components(sets, sets[first_indices[inverse]], len(sets))[sets]


def _find_components(left: Array, right: Array, count: int) -> Array:
    if np.array_equal(left, right):
        return np.arange(count)
    links = sparse.csr_matrix((np.ones(len(left)), (left, right)), (count, count))
    return connected_components(links, directed=False)[1]


def find_nearly_equal(features: Matrix, hashes: Array, labels: Array) -> Array:
    """Return a set index for each row. A set is a tight, isolated cluster of rows with equal labels."""
    row_count, feature_count = features.shape
    ranges = np.ptp(compute_column_extremes(features), axis=0)
    scales = np.divide(1, ranges, out=np.zeros(feature_count), where=ranges > 0)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], feature_count)
    # A count sketch approximately preserves distances, in `_SKETCH_DIMENSIONS` dimensions for any `feature_count`.
    sketch = sparse.csr_array(
        (scales * signs, (np.arange(feature_count), np.arange(feature_count) % _SKETCH_DIMENSIONS))
    )
    points = to_dense(features @ (sketch if sparse.issparse(features) else sketch.toarray()))
    order, links = np.lexsort((hashes, points.sum(1).astype(np.float32), labels)), []
    label_indices = np.unique(labels, return_inverse=True)[1]
    shares_label = np.bincount(label_indices)[label_indices] > 1
    for rows in np.array_split(order, -(-row_count // _WINDOW_ROWS)):
        centered, last = points[rows] - points[rows].mean(0), min(MAX_REPLICATES, len(rows) - 1)
        squared_norms, queries = (centered**2).sum(1), np.flatnonzero(shares_label[rows])
        queries = queries[_may_have_gap(centered, squared_norms, queries)]
        squared_distances = (-2 * centered[queries]) @ centered.T
        squared_distances += squared_norms
        squared_distances += squared_norms[queries, None]
        np.maximum(squared_distances, 1e-12 * squared_norms.max(), out=squared_distances)
        smallest = np.partition(squared_distances, last)[:, : last + 1]
        nearest = np.sort(smallest)[:, 1:]  # column 0 is each row's distance to itself
        precedes_gap = nearest[:, 1:] > _MIN_DISTANCE_RATIO**2 * nearest[:, :-1]
        squared_radii = np.where(precedes_gap, nearest[:, :-1], -1).max(1, initial=-1)
        query_indices, neighbors = np.divmod(
            np.flatnonzero(squared_distances <= squared_radii[:, None]), len(rows)
        )
        links.append(np.c_[rows[queries[query_indices]], rows[neighbors]])
    pairs = np.concatenate(links)
    pair_labels = labels[pairs]
    has_one_label = pair_labels[:, 0] == pair_labels[:, 1]
    left, right = pairs[has_one_label].T
    return _find_components(left, right, row_count)


def _may_have_gap(points: Array, squared_norms: Array, queries: Array) -> Array:
    """Return the mask of the `queries` whose `MAX_REPLICATES` nearest distances may span `_MIN_DISTANCE_RATIO`.

    Of `MAX_REPLICATES` disjoint groups of `points`, the distance to the farthest bounds all of those distances.
    """
    scale, ones = np.sqrt(squared_norms.max()) or 1.0, np.ones(len(points))
    scaled, squares = points / scale, squared_norms / scale**2
    left, right = np.c_[scaled, squares, ones], np.c_[-2 * scaled, ones, squares][queries]
    squared_distances: Array = left.astype(np.float32) @ right.T.astype(np.float32)
    squared_distances[queries, np.arange(len(queries))] = np.inf
    minima = np.array(
        [squared_distances[first::MAX_REPLICATES].min(0, initial=np.inf) for first in range(MAX_REPLICATES)]
    )
    return np.asarray(minima.max(0) + _FLOAT32_MARGIN > _MIN_DISTANCE_RATIO**2 * minima.min(0))


def _find_category_sets(features: Matrix, members: Matrix, label_indices: Array) -> Array:
    """Return the mask of the sets that dominate a feature, and have few nonzero values or several labels."""
    # Comparing with the median restores the zeros of centered indicator features.
    is_nonzero = features != (0 if sparse.issparse(features) else np.median(features, axis=0))
    set_sizes = np.diff(members.indptr)
    nonzero_counts = members @ np.ravel(is_nonzero.sum(1)) / set_sizes
    # No set can dominate a feature that is nonzero in over twice as many rows as the largest set has.
    rare_columns = np.flatnonzero(np.ravel(is_nonzero.sum(0)) <= 2 * set_sizes.max())
    indicators = sparse.csr_array(is_nonzero[:, rare_columns]).astype(float)
    has_several_labels = np.diff((members @ _build_membership_matrix(label_indices).T).tocsr().indptr) > 1
    return (nonzero_counts == 0) | (
        _find_dominant_sets(members, indicators) & ((nonzero_counts <= MAX_REPLICATES) | has_several_labels)
    )


def _find_dominant_sets(members: Matrix, indicators: Matrix) -> Array:
    """Return the mask of the sets that hold at least half of the total of some column of `indicators`."""
    counts, totals = (members @ indicators).tocoo(), np.ravel(indicators.sum(0))
    return np.isin(np.arange(members.shape[0]), counts.row[2 * counts.data >= totals[counts.col]])
