"""Dense or sparse rows in memory, and the operations that depend on the storage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from s2spark.core.arrays import Array, Matrix, group_indices
from s2spark.core.limits import CACHED_VALUES, MIN_DENSE_FRACTION

_MIN_REDUCTION_LENGTH = 1024
_GRAM_CHUNK_VALUES = 2**20  # the sparse values whose products are accumulated at a time
_DENSITY_SAMPLE_ROWS = 4096  # the sample size for estimating which features are mostly nonzero
# `np.add.at` is ten times faster from NumPy 1.25.
_HAS_FAST_ADD_AT = np.lib.NumpyVersion(np.__version__) >= "1.25.0"


@dataclass(frozen=True)
class Block:
    """A batch of rows, with one entry per row in each field. Unlabeled rows have label 0 and weight 1."""

    features: Matrix
    labels: Array
    weights: Array
    folds: Array
    groups: Array | None = None  # each labeled row's group key, until folds are assigned
    offsets: Array | None = None  # each labeled row's offset, added to its linear predictor
    roles: Array | None = None  # UNLABELED_ROW, LABELED_ROW or VALIDATION_ROW, in passes by domain
    pairs: Array | None = None  # each row's index among the transfer standards, in passes by domain

    @classmethod
    def from_arrays(
        cls, features: Matrix, labels: Array | None = None, weights: Array | None = None
    ) -> Block:
        row_count = features.shape[0]
        return cls(
            features,
            np.zeros(row_count) if labels is None else np.asarray(labels, float),
            np.ones(row_count) if weights is None else np.asarray(weights, float),
            np.zeros(row_count, int),
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def feature_count(self) -> int:
        return int(self.features.shape[1])

    def get_offsets_or_zeros(self) -> Array:
        return np.zeros(len(self)) if self.offsets is None else self.offsets

    def take(self, rows: Array | slice) -> Block:
        """Return the rows selected by `rows`: a mask, indices or a slice."""
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)
        return Block(
            **{name: _take_rows(column, rows) for name, column in vars(self).items() if column is not None}
        )

    def split_by_fold(self) -> dict[int, Block]:
        return {int(fold): self.take(self.folds == fold) for fold in np.flatnonzero(np.bincount(self.folds))}

    def split_by_rows(self, max_rows: int) -> Iterator[Block]:
        if len(self) <= max_rows:
            yield self
        else:
            yield from (self.take(slice(start, start + max_rows)) for start in range(0, len(self), max_rows))

    def split_by_values(self, value_count: int) -> Iterator[Block]:
        """Yield chunks that each store about `value_count` feature values."""
        return self.split_by_rows(max(1, value_count * len(self) // max(self.features.size, 1)))

    def select_features(self, columns: Array) -> Block:
        """Return the rows with only the features at the sorted indices `columns`."""
        return replace(self, features=select_columns(self.features, columns))

    def cast_values(self, dtype: type) -> Block:
        """Return the rows, which must be sparse, with feature values of `dtype`."""
        return replace(self, features=_replace_values(self.features, self.features.data.astype(dtype)))

    def to_dense(self) -> Block:
        return replace(self, features=to_dense(self.features))


def stack_blocks(blocks: Sequence[Block]) -> Block:
    """Return the rows of all `blocks` as one block, in order."""
    if len(blocks) == 1:
        return blocks[0]
    features = [block.features for block in blocks]
    if any(sparse.issparse(matrix) for matrix in features):
        stacked = choose_storage(
            sparse.csr_array(sparse.vstack([sparse.csr_array(matrix) for matrix in features]))
        )
    else:
        stacked = np.concatenate(features)
    names = [name for name, column in vars(blocks[0]).items() if name != "features" and column is not None]
    return Block(stacked, **{name: np.concatenate([vars(block)[name] for block in blocks]) for name in names})


def select_columns(matrix: Matrix, columns: Array) -> Matrix:
    """Return the columns of `matrix` at the sorted indices `columns`."""
    if len(columns) == matrix.shape[1]:
        return matrix
    return matrix[:, columns] if sparse.issparse(matrix) else matrix.take(columns, 1)


def choose_storage(matrix: sparse.csr_array) -> Matrix:
    return matrix.toarray() if is_worth_densifying(matrix) else matrix


def is_worth_densifying(matrix: Matrix) -> bool:
    threshold = MIN_DENSE_FRACTION * matrix.shape[0] * matrix.shape[1]
    return bool(matrix.size > threshold and count_values(matrix) > threshold)


def to_dense(matrix: Matrix) -> Array:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def count_values(matrix: Matrix) -> int:
    return int(np.count_nonzero(matrix.data if sparse.issparse(matrix) else matrix))


def subtract_origin(matrix: Matrix, origin: Array) -> Matrix:
    """Return `matrix` − `origin`. A sparse matrix fills in only the columns where `origin` is nonzero."""
    if not sparse.issparse(matrix):
        return matrix - origin
    if not origin.any():
        return matrix
    return sparse.csr_array(
        matrix - sparse.csr_array(np.ones((matrix.shape[0], 1))) @ sparse.csr_array(origin[None])
    )


def scale_rows(matrix: Matrix, factors: Array) -> Matrix:
    if sparse.issparse(matrix):
        return _replace_values(matrix, matrix.data * np.repeat(factors, np.diff(matrix.indptr)))
    return matrix * factors[:, None]


def standardize_matrix(matrix: Matrix, origin: Array, scale: Array) -> Matrix:
    """Return (`matrix` − `origin`) / `scale`."""
    if not (sparse.issparse(matrix) or origin.any()):
        return matrix if (scale == 1).all() else matrix * (1 / scale)
    centered = subtract_origin(matrix, origin)
    if sparse.issparse(centered):
        values = np.empty(centered.nnz) if centered is matrix else centered.data
        for start in range(0, centered.nnz, CACHED_VALUES):
            chunk = slice(start, start + CACHED_VALUES)
            np.divide(centered.data[chunk], scale.take(centered.indices[chunk]), out=values[chunk])
        return _replace_values(centered, values)
    centered *= 1 / scale
    return centered


def compute_gram(matrix: Matrix) -> Array:
    """Return `matrix`ᵀ `matrix` as a dense array."""
    if not (sparse.issparse(matrix) and _HAS_FAST_ADD_AT and matrix.nnz > CACHED_VALUES):
        return to_dense(matrix.T @ matrix)
    # Accumulate one triangle, because SciPy's sparse product computes each pair of a row's values twice.
    column_count, lengths = matrix.shape[1], np.diff(matrix.indptr)
    triangle = np.zeros(column_count**2)
    for rows in group_indices(lengths):
        positions = np.arange(lengths[rows[0]])[:, None]
        for chunk in np.array_split(rows, 1 + len(rows) * len(positions) // _GRAM_CHUNK_VALUES):
            value_indices = matrix.indptr[chunk] + positions
            columns = matrix.indices[value_indices].astype(np.intp)
            _add_pair_products(
                triangle, column_count, columns, matrix.data[value_indices].astype(float, copy=False)
            )
    triangular = triangle.reshape(column_count, column_count)
    gram = triangular + triangular.T
    gram.flat[:: column_count + 1] += sum_column_squares(matrix)
    return gram


def _add_pair_products(triangle: Array, column_count: int, columns: Array, values: Array) -> None:
    """Add each pair of a row's `values` to the flat `triangle`. `columns` and `values` are positions × rows.

    Values at equal positions have nearby columns, so each step updates a part of `triangle` that fits in the CPU cache.
    """
    position_count, row_count = columns.shape
    positions_per_step = max(1, CACHED_VALUES // row_count)
    for first in range(position_count - 1):
        offsets = column_count * columns[first]
        for start in range(first + 1, position_count, positions_per_step):
            others = slice(start, start + positions_per_step)
            np.add.at(triangle, (offsets + columns[others]).ravel(), (values[first] * values[others]).ravel())


def sum_column_squares(matrix: Matrix) -> Array:
    if sparse.issparse(matrix):
        return np.ones(matrix.shape[0]) @ _replace_values(matrix, matrix.data**2)
    return np.einsum("ij,ij->j", matrix, matrix)


def compute_column_extremes(matrix: Matrix) -> Array:
    """Return the minimum and the maximum of each column, as 2 × columns."""
    if not sparse.issparse(matrix):
        # NumPy reduces long rows many times faster than short ones, so several rows are concatenated.
        column_count = matrix.shape[1]
        rows_per_group = max(1, min(len(matrix), _MIN_REDUCTION_LENGTH // max(matrix.shape[1], 1)))
        group_count = len(matrix) // rows_per_group
        grouped = matrix[: group_count * rows_per_group].reshape(group_count, rows_per_group * column_count)
        candidates = np.vstack(
            [
                *np.stack([grouped.min(0), grouped.max(0)]).reshape(2, rows_per_group, column_count),
                matrix[group_count * rows_per_group :],
            ]
        )
        return np.stack([candidates.min(0), candidates.max(0)])
    is_full = np.bincount(matrix.indices, minlength=matrix.shape[1]) == matrix.shape[0]
    minima, maxima = np.where(is_full, np.inf, 0.0), np.where(is_full, -np.inf, 0.0)
    np.minimum.at(minima, matrix.indices, matrix.data)
    np.maximum.at(maxima, matrix.indices, matrix.data)
    return np.stack([minima, maxima])


def choose_origin(matrix: Matrix) -> Array:
    """Return the first row, with 0 in the sparse columns so that `subtract_origin` keeps `matrix` sparse."""
    if not sparse.issparse(matrix):
        return matrix[0]
    sample = matrix[:: 1 + matrix.shape[0] // _DENSITY_SAMPLE_ROWS]
    is_mostly_nonzero = np.bincount(sample.indices, minlength=matrix.shape[1]) > 0.9 * sample.shape[0]
    return np.where(is_mostly_nonzero, to_dense(matrix[[0]])[0], 0.0)


def _take_rows(matrix: Matrix, rows: Array | slice) -> Matrix:
    """Return `matrix[rows]`. A slice of a sparse matrix is a view, as SciPy's slicing would scan all column indices."""
    if not (sparse.issparse(matrix) and isinstance(rows, slice) and rows.step is None):
        return matrix[rows]
    first, last, _ = rows.indices(matrix.shape[0])
    starts = matrix.indptr[first : last + 1]
    # SciPy's transpose copies a small view of a large array. An array built from the buffer has no ndarray
    # `base`, which avoids the copy.
    values, indices = (
        np.asarray(array[starts[0] : starts[-1]].data)[:] for array in (matrix.data, matrix.indices)
    )
    return _create_sparse_view(values, indices, starts - starts[0], matrix.shape[1])


def _replace_values(matrix: sparse.csr_array, values: Array) -> sparse.csr_array:
    return _create_sparse_view(values, matrix.indices, matrix.indptr, matrix.shape[1])


def _create_sparse_view(values: Array, indices: Array, starts: Array, column_count: int) -> sparse.csr_array:
    """Return a CSR array without running the constructor's checks, which may copy the arrays."""
    matrix = sparse.csr_array((len(starts) - 1, column_count))
    matrix.data, matrix.indices, matrix.indptr = values, indices, starts
    return matrix
