"""Convert between matrices and Arrow lists, keeping sparse vectors sparse."""

from __future__ import annotations

from collections import Counter

import numpy as np
import pyarrow as pa
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import choose_storage

NULL, WRONG_SIZE, NOT_FINITE = "null", "wrong size", "not finite"
_MAX_MAGNITUDE = 1e150  # the squares of larger values can overflow


def read_matrix(
    batch: pa.RecordBatch, feature_count: int, violations: Counter[str], finite: bool = True
) -> tuple[Matrix, Array]:
    """Return the valid rows of the `FeaturesColumn.to_flat_columns` columns, and their indices in `batch`.

    The other rows are counted in `violations`. Non-finite values are invalid only if `finite`.
    """
    sizes = batch["size"].to_numpy()
    indices = np.flatnonzero(sizes == feature_count)
    if len(indices) < len(batch):
        violations.update(
            {NULL: int((sizes < 0).sum()), WRONG_SIZE: int(((sizes >= 0) & (sizes != feature_count)).sum())}
        )
        batch = batch.take(indices)
    starts, values = flatten_lists(batch["values"])
    values = values.astype(float, copy=False)
    if len(values) == len(indices) * feature_count:
        matrix = values.reshape(len(indices), feature_count)
    else:
        matrix = choose_storage(
            sparse.csr_array(
                (values, _read_column_indices(batch, starts), starts), (len(indices), feature_count)
            )
        )
    with np.errstate(over="ignore", invalid="ignore"):
        if not finite or values @ values < _MAX_MAGNITUDE**2:
            return matrix, indices
    non_finite_rows = np.searchsorted(starts, np.flatnonzero(~(np.abs(values) < _MAX_MAGNITUDE)), "right") - 1
    valid_rows = np.setdiff1d(np.arange(len(indices)), non_finite_rows)
    violations[NOT_FINITE] += len(indices) - len(valid_rows)
    return matrix[valid_rows], indices[valid_rows]


def flatten_lists(lists: pa.Array) -> tuple[Array, Array]:
    """Return the offsets of `lists`, starting at 0, and their concatenated values."""
    starts = lists.offsets.to_numpy()
    return starts - starts[0], lists.flatten().to_numpy(zero_copy_only=False)


def _read_column_indices(batch: pa.RecordBatch, starts: Array) -> Array:
    """Return the feature index of each value. Dense vectors store no indices, so theirs are generated."""
    stored_starts, stored_indices = flatten_lists(batch["indices"])
    if len(stored_indices) == starts[-1]:
        return stored_indices
    lengths = np.diff(starts)
    indices = np.arange(starts[-1], dtype=np.int32) - np.repeat(starts[:-1], lengths)
    indices[np.repeat(np.diff(stored_starts) > 0, lengths)] = stored_indices
    return indices


def to_list_array(matrix: Array) -> pa.Array:
    """Return an Arrow list for each row of `matrix`."""
    row_count, column_count = matrix.shape
    return pa.ListArray.from_arrays(np.arange(row_count + 1, dtype=np.int32) * column_count, matrix.ravel())


def to_vector_array(matrix: Array) -> pa.Array:
    """Return the struct in which Spark stores a dense vector, for each row of `matrix`."""
    row_count = len(matrix)
    fields = {
        "type": pa.array(np.ones(row_count, np.int8)),
        "size": pa.nulls(row_count, pa.int32()),
        "indices": pa.nulls(row_count, pa.list_(pa.int32())),
        "values": to_list_array(matrix),
    }
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def find_finite_rows(features: Matrix) -> Array:
    """Return the mask of the rows whose values are all below `_MAX_MAGNITUDE`."""
    if not sparse.issparse(features):
        return (np.abs(features) < _MAX_MAGNITUDE).all(axis=1)
    is_finite = np.ones(features.shape[0], bool)
    is_finite[features.tocoo().row[~(np.abs(features.data) < _MAX_MAGNITUDE)]] = False
    return is_finite


def is_nested_type(data_type: pa.DataType) -> bool:
    """Return `pa.types.is_nested`, which omits fixed-size lists in PyArrow 14."""
    return data_type.num_fields > 0
