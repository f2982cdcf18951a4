"""Convert Arrow arrays of any type to strings, in the format of Spark's cast."""

from __future__ import annotations

from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s2spark.core.arrays import Array

Values: TypeAlias = pa.Array | pa.ChunkedArray


def is_numeric_type(data_type: pa.DataType) -> bool:
    return pa.types.is_floating(data_type) or pa.types.is_integer(data_type) or pa.types.is_decimal(data_type)


def to_array(values: Values) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def to_mask(flags: pa.Array) -> Array:
    """Return the booleans `flags` as a NumPy array, with False for null."""
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def map_distinct(values: pa.Array, convert: Callable[[Any], str | None]) -> pa.Array:
    """Return `convert` of each non-null value as a string array. It is called once for each distinct value."""
    encoded = values.dictionary_encode()
    return pa.array(map(convert, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def to_text(values: Values) -> pa.Array:
    """Return `values` as a string array. A timestamp with a time zone is written in local time."""
    values = to_array(values)
    if pa.types.is_dictionary(values.type):
        return to_text(values.dictionary).take(values.indices)
    if pa.types.is_floating(values.type):
        return _format_floats(values)
    if pa.types.is_timestamp(values.type):
        if values.type.tz:
            instants = values.cast(pa.timestamp("us", "UTC"), safe=False)
            texts = map_distinct(instants, lambda instant: f"{instant.astimezone():%Y-%m-%d %H:%M:%S.%f}")
        else:
            texts = values.cast(pa.timestamp("us"), safe=False).cast(pa.string())
        return pc.utf8_rtrim(pc.utf8_rtrim(texts, "0"), ".")
    return values if values.type == pa.string() else values.cast(pa.string())


def _format_floats(values: pa.Array) -> pa.Array:
    """Return `_to_java_notation` of each value. Arrow writes most fractions that way itself, and far faster."""
    texts, magnitudes = values.cast(pa.string()), np.abs(values.to_numpy(zero_copy_only=False))
    needs_conversion = pa.array(
        ~((magnitudes >= 1e-3) & (magnitudes < 1e7)) | (magnitudes == np.floor(magnitudes))
    )
    return pc.replace_with_mask(
        texts, needs_conversion, map_distinct(texts.filter(needs_conversion), _to_java_notation)
    )


def _to_java_notation(text: str) -> str:
    """Return the floating-point number `text` as Java prints it, such as 3.0 or 1.0E-4."""
    number = Decimal(text).normalize()
    if not number.is_finite():
        return str(number)
    if -3 <= number.adjusted() < 7:
        return f"{number:f}" if number % 1 else f"{number:.1f}"
    mantissa, exponent = f"{number:E}".split("E")
    return f"{mantissa if '.' in mantissa else f'{mantissa}.0'}E{int(exponent)}"


def get_data_buffer(texts: pa.Array) -> pa.Buffer:
    """Return the concatenated bytes of the string array `texts`, without copying them."""
    _, offsets, content = texts.buffers()
    start, end = np.frombuffer(offsets, np.int32)[[texts.offset, texts.offset + len(texts)]].tolist()
    return content[start:end]
