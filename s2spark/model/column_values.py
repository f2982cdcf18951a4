"""The types of a column in `Rows`, and their conversions to and from Arrow, NumPy and pandas."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow.compute import coalesce, list_value_length
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.arrow_vectors import is_nested_type, read_matrix, to_list_array
from s2spark.core.data.blocks import to_dense
from s2spark.exceptions import InputError, format_name_list

_VECTOR_FIELDS = {"size", "indices", "values"}  # the Arrow fields of a pyspark.ml vector


class Vectors(NamedTuple):
    """A column of vectors of one size. A null vector's row in `matrix` has NaN."""

    matrix: Matrix
    is_null: Array | None = None


class IndexLists(NamedTuple):
    """A column with the ascending indices of each row's true values in the boolean matrix `mask`."""

    mask: Array


# A NumPy column holds doubles, with NaN for null.
Values: TypeAlias = Any  # a 1-D array, an Arrow array, `Vectors` or `IndexLists`


def combine_chunks(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `column` as one contiguous array, without a copy if it has one chunk."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def take_rows(values: Values, indices: Array) -> Values:
    """Return the rows of `values` at `indices`."""
    if isinstance(values, Vectors):
        return Vectors(values.matrix[indices], None if values.is_null is None else values.is_null[indices])
    if isinstance(values, IndexLists):
        return IndexLists(values.mask[indices])
    return values.take(indices)


def convert_series(series: pd.Series) -> pa.Array:
    """Return `series` as an Arrow array, with NaN as null. Scalars of several types become strings."""
    if series.dtype == object and any(hasattr(value, "toArray") for value in series):
        return pa.array(
            [_get_vector_fields(value) if hasattr(value, "toArray") else None for value in series]
        )
    try:
        column = pa.array(series, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        column = pa.array(series.map(str, na_action="ignore"), pa.string(), from_pandas=True)
    return combine_chunks(column)


def _get_vector_fields(vector: Any) -> dict[str, Any]:
    """Return the Arrow fields of a pyspark.ml vector."""
    return {"size": len(vector), "indices": getattr(vector, "indices", None), "values": vector.values}


def _is_numeric_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is numeric, boolean or null."""
    types = pa.types
    predicates = types.is_floating, types.is_integer, types.is_decimal, types.is_boolean, types.is_null
    return any(predicate(data_type) for predicate in predicates)


def to_doubles(values: Values, name: str, param: str) -> Array:
    """Return `values` as doubles, with NaN for null. An error names the column `name` and the Param `param`."""
    if isinstance(values, np.ndarray):
        return values
    if not _is_numeric_type((column := to_arrow(values)).type):
        raise InputError(
            f"Column '{name}' ({param}) is {column.type}, not numeric. Cast it to a numeric type."
        )
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def read_vectors(column: pa.Array, name: str, param: str, size: int | None = None) -> Vectors:
    """Return `column`, of lists or pyspark.ml vectors, as `Vectors`. `size` applies only if every row is null."""
    fields = {"values": column}
    if pa.types.is_struct(column.type) and {field.name for field in column.type} >= _VECTOR_FIELDS:
        fields = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
    value_type = getattr(fields["values"].type, "value_type", fields["values"].type)
    if not ((is_nested_type(column.type) or pa.types.is_null(column.type)) and _is_numeric_type(value_type)):
        raise InputError(f"Column '{name}' ({param}) is {column.type}, not a vector or a list of numbers.")
    batch = {"values": fields["values"].cast(pa.list_(pa.float64()), safe=False)}
    lengths = list_value_length(batch["values"])
    if "size" in fields:
        lengths = coalesce(fields["size"].cast(lengths.type), lengths)
        batch["indices"] = fields["indices"].cast(pa.list_(pa.int32()))
    sizes = lengths.fill_null(-1).to_numpy()
    if len(distinct_sizes := np.unique(sizes[sizes >= 0])) > 1:
        raise InputError(
            f"Column '{name}' ({param}) has vectors of the sizes {format_name_list(distinct_sizes.tolist())}."
        )
    size = int(distinct_sizes[0]) if len(distinct_sizes) else size or 0
    matrix, valid_indices = read_matrix(
        pa.RecordBatch.from_pydict({"size": sizes, **batch}), size, Counter(), finite=False
    )
    if len(valid_indices) == len(column):
        return Vectors(matrix)
    is_null = sizes < 0
    if sparse.issparse(matrix):
        null_row = sparse.csr_array(([np.nan], ([0], [0])), (1, size))
        matrix = sparse.csr_array(sparse.vstack([matrix, null_row]))
    else:
        matrix = np.vstack([matrix, np.full((1, size), np.nan)])
    return Vectors(matrix[np.where(is_null, len(valid_indices), np.cumsum(~is_null) - 1)], is_null)


def to_arrow(values: Values) -> pa.Array:
    """Return `values` as an Arrow array. Vectors become lists."""
    if isinstance(values, np.ndarray):
        return pa.array(values, from_pandas=True)
    if isinstance(values, IndexLists):
        offsets = np.append(0, np.cumsum(values.mask.sum(axis=1))).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, values.mask.nonzero()[1].astype(np.int32))
    if not isinstance(values, Vectors):
        return values
    if values.is_null is None or not values.is_null.any():
        return to_list_array(to_dense(values.matrix))
    lists = to_list_array(to_dense(values.matrix)[~values.is_null])
    return lists.take(pa.array(np.cumsum(~values.is_null) - 1, mask=values.is_null))


def to_numpy(values: Values) -> Array:
    """Return `values` as a 1-D array for pandas. A vector is an array, or a one-row SciPy matrix if it is sparse."""
    if isinstance(values, np.ndarray):
        return values
    if not isinstance(values, Vectors):
        return to_arrow(values).to_numpy(zero_copy_only=False, writable=True)
    matrix, row_count = values.matrix, values.matrix.shape[0]
    rows = matrix if isinstance(matrix, np.ndarray) else (matrix[[index]] for index in range(row_count))
    vectors = np.fromiter(rows, object, row_count)
    if values.is_null is not None:
        vectors[values.is_null] = None
    return vectors
