"""Distinguish corrupt rows, such as those with the sentinel −999 for a missing value, from shifted rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import Block, compute_column_extremes, select_columns, to_dense
from s2spark.core.data.folds import hash_rows
from s2spark.core.data.moments import Moments
from s2spark.core.data.sampling import RowSample

SENTINEL_VALUES = np.outer([-1, 1], 10.0 ** np.arange(2, 10) - 1).ravel()  # ±99, ±999 and so on
COMMON_SENTINELS = (-999, -9999)  # scoring flags these values even within a feature's range
SENTINEL_HINT = "Set such values to null or impute them, as with Imputer(missingValue=-999)"
# The minimum distances of a sentinel and of an outlier from the other values, in multiples of their range.
SENTINEL_GAP, _OUTLIER_GAP = 5, 100

_MARGIN_RANGES = 3  # the margin of valid values beyond a feature's range, in multiples of that range
_MADS_PER_RANGE = 7  # the range of a moderate Gaussian sample, in median absolute deviations
# A larger fraction of outliers is treated as a subpopulation, unless they share a sentinel value.
_MAX_OUTLIER_FRACTION = 0.1
_MAX_DISTINCT_SENTINELS = 2
_MIN_VARIANCE_INFLATION = 2  # outliers are kept if they inflate a feature's variance by less than this factor
_EXTREME_GAP = 1e4  # the minimum distance of an outlier for a nearly constant feature, in ranges
_MAX_ISOLATED = 3  # the maximum count of distinct corrupt values at each end of a labeled feature's range
_MIN_RANGE_VALUES = 5  # the minimum count of distinct values for estimating a range
_SAMPLE_VALUES, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 2**19, 32, 256


def sample_for_bounds(rows: Block, keys: Array | None = None) -> RowSample:
    """Return the sample of unlabeled `rows` for `OutlierBounds.from_moments`. `keys` default to content hashes."""
    sample_size = min(max(_SAMPLE_VALUES // rows.feature_count, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    return RowSample.from_keys(hash_rows(rows.features, 0) if keys is None else keys, rows, sample_size)


@dataclass(frozen=True)
class OutlierBounds:
    """The interval of valid values for each feature that has corrupt values."""

    columns: Array
    lows: Array
    highs: Array

    @classmethod
    def from_moments(cls, labeled: Moments, unlabeled: Moments, sample: Matrix) -> OutlierBounds | None:
        """Return bounds that exclude the values far from both labeled and unlabeled rows, or None if there are none.

        Both moments must have `extremes`. `sample` holds some of the unlabeled rows.
        """
        assert labeled.extremes is not None and unlabeled.extremes is not None
        margins = _MARGIN_RANGES * np.ptp(labeled.extremes, axis=0)
        lows, highs = labeled.extremes[0] - margins, labeled.extremes[1] + margins
        minima, maxima = unlabeled.extremes
        columns = np.flatnonzero(labeled.find_varying_features() & ((minima < lows) | (maxima > highs)))
        values = to_dense(select_columns(sample, columns))
        # Impute sentinel values before computing the median, because they may be the majority.
        is_sentinel = np.isin(values, SENTINEL_VALUES) & (
            (values < lows[columns]) | (values > highs[columns])
        )
        imputed = np.where(is_sentinel, labeled.center[columns], values)
        median = np.median(imputed, axis=0)
        deviations = np.median(abs(imputed - median), axis=0)
        margins = np.maximum(margins[columns], _MARGIN_RANGES * _MADS_PER_RANGE * deviations)
        lows = np.minimum(lows[columns], median - margins)
        highs = np.maximum(highs[columns], median + margins)
        is_outlier = (values < lows) | (values > highs)
        distinct_counts = np.array(
            [len(np.unique(column[mask])) for column, mask in zip(values.T, is_outlier.T, strict=True)]
        )
        inlier_variances = np.maximum(np.where(is_outlier, median, values).var(0), labeled.variance[columns])
        extremes = unlabeled.extremes[:, columns]
        is_extreme_outside = np.stack([extremes[0] < lows, extremes[1] > highs])
        is_corrupt = is_extreme_outside.any(0) & (
            (unlabeled.variance[columns] > _MIN_VARIANCE_INFLATION * inlier_variances)
            | (is_outlier & is_sentinel).all(0)
        )
        max_outlier_count = max(_MAX_OUTLIER_FRACTION * len(is_outlier), _MAX_DISTINCT_SENTINELS)
        is_corrupt &= (is_outlier.sum(0) <= max_outlier_count) | (distinct_counts <= _MAX_DISTINCT_SENTINELS)
        # If `deviations` is 0, as for a sparse count feature, require a sentinel or a range above
        # `_EXTREME_GAP` margins.
        has_sentinel = (is_extreme_outside & np.isin(extremes, SENTINEL_VALUES)).any(0)
        is_corrupt &= has_sentinel | (deviations > 0) | (np.ptp(extremes, axis=0) > _EXTREME_GAP * margins)
        has_few_outliers = is_corrupt & ~has_sentinel & (is_outlier.sum(0) <= max_outlier_count)
        if is_outlier[:, has_few_outliers].any(1).sum() > max_outlier_count:
            # More than `max_outlier_count` outlying rows indicate heavy tails.
            is_corrupt &= ~has_few_outliers
        return cls(columns[is_corrupt], lows[is_corrupt], highs[is_corrupt]) if is_corrupt.any() else None

    def contains_rows(self, features: Matrix) -> Array:
        """Return the mask of the rows of `features` that lie within the bounds."""
        values = to_dense(select_columns(features, self.columns))
        return np.asarray(((values >= self.lows) & (values <= self.highs)).all(1))

    def select_inliers(self, block: Block) -> Block:
        return block.take(self.contains_rows(block.features))


def find_corrupt_labeled_values(rows: Block) -> tuple[Array, Array]:
    """Return the k columns that have corrupt values, with the label as the last column, and a rows × k mask.

    Labeled rows are scarce, so the test is strict: a corrupt value is a sentinel at least `SENTINEL_GAP` ranges
    from its column's other values or, in a feature, any value at least `_OUTLIER_GAP` ranges away.
    """
    is_sparse = sparse.issparse(rows.features)
    table = rows.labels[:, None] if is_sparse else np.c_[rows.features, rows.labels]
    quartiles = np.quantile(table[:: 1 + len(table) // _MAX_SAMPLE_ROWS], [0.25, 0.75], axis=0)
    masks = _find_extreme_sparse_values(rows.features) if is_sparse else {}
    extremes = compute_column_extremes(table)
    is_suspect = (np.ptp(extremes, axis=0) > SENTINEL_GAP * np.ptp(quartiles, axis=0)) | np.isin(
        extremes, SENTINEL_VALUES
    ).any(0)
    for index in np.flatnonzero(is_suspect):
        column, values = index + rows.feature_count + 1 - table.shape[1], np.unique(table[:, index])
        is_sentinel = np.isin(values, SENTINEL_VALUES)
        corrupt_values = _select_distant_values(values[is_sentinel], values[~is_sentinel], SENTINEL_GAP)
        values = np.setdiff1d(values, corrupt_values)
        if column < rows.feature_count:
            gap = _OUTLIER_GAP if len(values) >= _MIN_RANGE_VALUES + 2 else _EXTREME_GAP
            corrupt_values = np.append(corrupt_values, _find_isolated_values(values, gap))
        if len(corrupt_values):
            masks[column] = np.isin(table[:, index], corrupt_values)
    return np.array(list(masks), int), np.array(list(masks.values()), bool).reshape(-1, len(rows)).T


def _find_extreme_sparse_values(features: sparse.csr_array) -> dict[int, Array]:
    """Return the mask of the corrupt rows by column. 99 is a plausible count, so sentinels are not tested."""
    magnitudes = abs(features.data)
    is_large = (
        magnitudes > _EXTREME_GAP * np.median(magnitudes[:: 1 + features.nnz // _SAMPLE_VALUES])
        if features.nnz
        else []
    )
    columns = np.unique(features.indices[is_large])[:_MAX_SAMPLE_ROWS]
    masks = {
        int(column): np.isin(values, _find_isolated_values(np.unique(values), _EXTREME_GAP))
        for column in columns
        for values in to_dense(features[:, [column]]).T
    }
    return {column: mask for column, mask in masks.items() if mask.any()}


def _find_isolated_values(values: Array, gap: float) -> Array:
    """Return the first and last of the sorted distinct `values` that lie `gap` ranges from the inner values."""
    if len(values) < _MIN_RANGE_VALUES + 2:
        isolated = np.append(
            _select_distant_values(values[:1], values[1:], gap),
            _select_distant_values(values[-1:], values[:-1], gap),
        )
    else:
        # Exclude `trim_count` values at each end from the reference range, so that multiple outliers do not inflate it.
        trim_count = int(np.clip(_MAX_OUTLIER_FRACTION * len(values) / 2, 1, _MAX_ISOLATED))
        isolated = _select_distant_values(
            np.append(values[:trim_count], values[-trim_count:]), values[trim_count:-trim_count], gap
        )
    return isolated[isolated != 0]  # 0 often encodes absence, so it is never an outlier


def _select_distant_values(candidates: Array, inliers: Array, gap: float) -> Array:
    """Return the `candidates` that lie over `gap` ranges from the sorted `inliers`.

    The margin is wider for few `inliers`, which underestimate their range.
    """
    if len(inliers) < 2:
        return candidates[:0]
    margin = gap * (inliers[-1] - inliers[0]) * max(1, _MIN_RANGE_VALUES / (len(inliers) - 1))
    return candidates[(candidates < inliers[0] - margin) | (candidates > inliers[-1] + margin)]
