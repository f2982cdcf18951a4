"""Send a column of double arrays to Python as bytes, which saves a quarter of a fit by passes.

Spark writes an array to Arrow one element at a time, and a binary value with one copy. No public function returns an
array's bytes, so `private_api.select_double_bytes` builds the expression, on classic Spark 4.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, DoubleType

from s2spark.core.arrays import Array
from s2spark.spark.private_api import select_double_bytes

_COLUMN = "values"  # the name that `FeaturesColumn.to_flat_columns` gives the stored feature values
_PACKED_COLUMN = "packed values"
_PACKABLE_TYPE = ArrayType(DoubleType(), containsNull=False)  # a null element has no byte representation
_DOUBLE_BYTES = 8


def pack_values(frame: DataFrame) -> DataFrame:
    """Return `frame` with its feature values as bytes, or unchanged if their type or the platform prevents that."""
    if not any(field.name == _COLUMN and field.dataType == _PACKABLE_TYPE for field in frame.schema):
        return frame
    if (packed := select_double_bytes(frame.sparkSession, _COLUMN)) is None:
        return frame
    return frame.withColumn(_PACKED_COLUMN, packed).drop(_COLUMN)


def unpack_values(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield the `batches` of `pack_values(frame)` as batches of `frame`. The values are not copied."""
    for batch in batches:
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        if _PACKED_COLUMN in columns:
            columns[_COLUMN] = _view_as_lists(columns.pop(_PACKED_COLUMN))
            batch = pa.record_batch(list(columns.values()), names=list(columns))
        yield batch


def _view_as_lists(packed: pa.Array) -> pa.Array:
    _, offset_buffer, content = packed.buffers()
    offset_dtype = np.int64 if pa.types.is_large_binary(packed.type) else np.int32
    byte_offsets: Array = np.frombuffer(offset_buffer, offset_dtype)
    offsets = byte_offsets[packed.offset :][: len(packed) + 1] // _DOUBLE_BYTES
    values = pa.Array.from_buffers(pa.float64(), int(offsets[-1]), [None, content])
    return pa.ListArray.from_arrays(offsets, values, mask=packed.is_null() if packed.null_count else None)
