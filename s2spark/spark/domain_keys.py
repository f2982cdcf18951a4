"""Convert a domain column of any type to string keys, and back.

A value's canonical key depends neither on its type (7, 7.0 and " 7.0" give "7") nor on the session's settings.
A value that equals one of a model's keys in another spelling gets the model's key.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

import pyarrow as pa
from pyarrow.compute import index_in
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.arrays import Array
from s2spark.core.limits import MAX_DOMAINS
from s2spark.model.domain_keys import (
    INTEGER_WITH_ZERO_FRACTION,
    SPACE_CHARACTERS,
    get_canonical_spellings,
    get_temporal_spellings,
)
from s2spark.spark.columns import find_column

_CASTABLE_TYPES = (T.StringType, T.NumericType, T.BooleanType, T.DateType)
# These options make timestamp keys independent of the session time zone and preserve microseconds.
_JSON_OPTIONS = {
    "timeZone": "UTC",
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}
_BINARY_COLLATION = "UTF8_BINARY"
_SCIENTIFIC_NOTATION = r"^(-?)([0-9])[.]?([0-9]*)E([-+]?[0-9]{1,3})$"
_TEMPORAL_TYPE_NAMES = {
    T.DateType: "date",
    T.TimestampType: "timestamp",
    T.TimestampNTZType: "timestamp_ntz",
    T.StringType: "string",
}


def select_domain_key(
    frame: DataFrame, name: str | None, known_keys: Sequence[DomainKey] = (), param: str = "domainCol"
) -> Column:
    """Return the key of column `name`: the one in `known_keys` that its value equals, else the canonical key.

    The key is null for null, NaN and blank values, and without a column.
    """
    if not name:
        return F.lit(None).cast("string")
    column, field = find_column(frame, name, param)
    data_type, non_null_keys = field.dataType, [key for key in known_keys if key is not None]
    if _is_collated(data_type):
        column = F.collate(column, _BINARY_COLLATION)
    key = _build_canonical_key(column, data_type)

    def match_keys(value: Column, spellings: dict[str, str], convert: Callable[[Column], Column]) -> Column:
        """Replace `key` with the known key whose converted spelling equals `value`, unless `key` is known."""
        if not spellings:
            return key
        index = F.call_function("array_position", convert(_build_array(list(spellings.values()))), value)
        is_alias = (index > 0) & ~F.array_contains(_build_array(non_null_keys), key)
        return F.when(is_alias, F.get(_build_array(list(spellings)), (index - 1).cast("int"))).otherwise(key)

    aliases = get_canonical_spellings(non_null_keys, isinstance(data_type, T.NumericType))
    key = match_keys(key, aliases, lambda spellings: spellings)
    if instants := get_temporal_spellings(non_null_keys, _TEMPORAL_TYPE_NAMES.get(type(data_type), "")):
        instant = F.try_to_timestamp(column) if _is_string(data_type) else column.cast("timestamp")
        key = match_keys(instant, instants, lambda spellings: spellings.cast("array<timestamp>"))
    if _is_collated(data_type):
        collated_key = F.collate(key, data_type.collation)  # type: ignore[attr-defined]
        key = match_keys(
            collated_key,
            {known_key: known_key for known_key in non_null_keys},
            lambda keys: keys.cast(T.ArrayType(data_type)),
        )
    # Saved formats 1 and 2 may contain unnormalized keys, such as both "7" and " 7", or an empty string.
    if aliases and _is_string(data_type):
        text = column.cast("string")
        key = F.when(F.array_contains(_build_array(list(aliases)), text), text).otherwise(key)
    return key


def add_collated_keys(frame: DataFrame, name: str, known_keys: Sequence[DomainKey]) -> list[DomainKey]:
    """Return `known_keys` and, for a collated column, one spelling of each other domain. That runs a Spark job."""
    data_type = find_column(frame, name, "domainCol")[1].dataType
    if not _is_collated(data_type):
        return list(known_keys)
    keys = frame.select(select_domain_key(frame, name, known_keys).alias("key"))
    groups = keys.groupBy(F.collate("key", data_type.collation))  # type: ignore[attr-defined]
    spellings = groups.agg(F.min("key")).limit(MAX_DOMAINS + 1).collect()
    return list(dict.fromkeys([*known_keys, *(row[1] for row in spellings)]))


def _build_canonical_key(column: Column, data_type: T.DataType) -> Column:
    """Return the key that `format_domain_key` gives to each value of `column`, which has `data_type`."""
    text = column.cast("string")
    if _is_string(data_type):
        text = F.trim(F.translate(text, SPACE_CHARACTERS, " " * len(SPACE_CHARACTERS)))
        return F.nullif(F.regexp_replace(text, INTEGER_WITH_ZERO_FRACTION, "$1"), F.lit(""))
    if isinstance(data_type, T.DecimalType):
        return _to_plain_notation(text)
    if isinstance(data_type, T.FractionalType):
        is_integer = (F.abs(column) < 2.0**63) & (column % 1 == 0)
        key = F.when(is_integer, column.cast("long").cast("string"))
        return key.when(~F.isnan(column), _to_plain_notation(text))
    if isinstance(data_type, _CASTABLE_TYPES) or _is_shown_as_string(data_type):
        return text
    return F.when(column.isNotNull(), F.to_json(F.array(column), _JSON_OPTIONS))


def _to_plain_notation(decimal_text: Column) -> Column:
    """Return `decimal_text` without an exponent or trailing zeros. Spark writes 5.0E-4 and 0E-10."""
    sign, leading_digit, fraction, exponent = (
        F.regexp_extract(decimal_text, _SCIENTIFIC_NOTATION, group_index) for group_index in range(1, 5)
    )
    shift = F.nullif(exponent, F.lit("")).cast("int")
    leading_zeros, trailing_zeros = (
        F.call_function("repeat", F.lit("0"), count) for count in (-shift, shift)
    )
    digits = F.concat(leading_zeros, leading_digit, fraction, trailing_zeros)
    expanded = F.concat(sign, F.overlay(digits, F.lit("."), F.greatest(shift, F.lit(0)) + 2, F.lit(0)))
    plain = F.when(decimal_text.contains("E"), expanded).otherwise(decimal_text)
    return F.regexp_replace(plain, r"(\.\d*[1-9])0+$|\.0*$", "$1")


def _build_array(strings: Sequence[str]) -> Column:
    """Return `strings` as one array literal. `F.lit` would make a call into the JVM for each element."""
    return F.from_json(F.lit(json.dumps(strings)), "array<string>")


def _is_string(data_type: T.DataType) -> bool:
    return isinstance(data_type, T.StringType | T.CharType | T.VarcharType)


def _is_collated(data_type: T.DataType) -> bool:
    return getattr(data_type, "collation", None) not in (None, _BINARY_COLLATION)


def find_key_indices(column: pa.Array, keys: Sequence[str | None]) -> Array:
    """Return the index in `keys` of each value of `column`, or `len(keys)` for an unknown value."""
    return index_in(column.cast(pa.string()), pa.array(keys, pa.string())).fill_null(len(keys)).to_numpy()


def get_domain_type(frame: DataFrame, name: str) -> T.DataType:
    """Return the type in which the keys of column `name` are shown."""
    data_type = find_column(frame, name, "domainCol")[1].dataType
    return T.StringType() if _is_shown_as_string(data_type) else data_type


def find_common_type(first: T.DataType, second: T.DataType) -> T.DataType:
    """Return a type that can represent the keys of both types."""
    if first == second:
        return first
    are_integral = isinstance(first, T.IntegralType) and isinstance(second, T.IntegralType)
    return T.LongType() if are_integral else T.StringType()


def decode_domain_key(key: Column, data_type: T.DataType) -> Column:
    """Return the value of `data_type` that `key` encodes."""
    return (
        key.cast(data_type)
        if isinstance(data_type, _CASTABLE_TYPES)
        else F.from_json(key, T.ArrayType(data_type), _JSON_OPTIONS)[0]
    )


def decode_domain_column(frame: DataFrame, data_type: T.DataType | None) -> DataFrame:
    """Return `frame` with the keys in its column "domain" decoded to `data_type`, which defaults to string."""
    return frame.withColumn("domain", decode_domain_key(F.col("domain"), data_type or T.StringType()))


def _is_shown_as_string(data_type: T.DataType) -> bool:
    """Return whether `data_type` is a string type, or cannot be restored from JSON."""
    is_opaque = any(name in data_type.simpleString() for name in ("map<", "variant", "interval", "vector"))
    return _is_string(data_type) or isinstance(data_type, T.NullType) or is_opaque
