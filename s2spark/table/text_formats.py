"""Format Arrow batches as the lines of a CSV or JSON file, as Spark's writers do."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s2spark.core.data.arrow_vectors import is_nested_type
from s2spark.table.formulas import escape_values
from s2spark.table.source import get_type_name
from s2spark.table.text import get_data_buffer, map_distinct, to_text

Formatter = Callable[[pa.Array], pa.Array]


@dataclass(frozen=True)
class CsvFormat:
    """Formats rows as CSV lines. Formulas in strings are escaped, and fields are quoted only where necessary."""

    separator: str = ","
    decimal: str = "."

    def format_header(self, names: Sequence[str]) -> pa.Array:
        """Return an array with one element, the header line for `names`."""
        return pa.array([self.separator.join(self._format_fields(pa.array(names, pa.string())).to_pylist())])

    def format_rows(self, columns: Sequence[pa.Array]) -> pa.Array:
        """Return a line, without its line end, for each row of `columns`."""
        fields = map(self._format_fields, columns)
        return pc.binary_join_element_wise(*fields, self.separator, null_handling="replace")

    def _format_fields(self, values: pa.Array) -> pa.Array:
        data_type = (values := _decode_dictionary(values)).type
        if get_type_name(data_type) == "string":
            if self._are_unformatted_numbers(texts := to_text(values)):
                return texts
            texts = escape_values(texts)
        elif pa.types.is_timestamp(data_type):
            texts = _format_timestamps(values)
        elif get_type_name(data_type) == "binary":
            texts = map_distinct(values, lambda content: content.hex().upper())
        else:
            texts = _cast_to_string(values)
            if self.decimal == "," and (pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)):
                texts = pc.replace_substring(texts, ".", ",")
        special_characters = f'"\r\n{self.separator}'
        content = get_data_buffer(texts).to_pybytes()
        if not any(character.encode() in content for character in special_characters):
            return texts
        quoted = _concatenate_strings('"', pc.replace_substring(texts, '"', '""'), '"')
        return pc.if_else(
            pc.match_substring_regex(texts, f"[{re.escape(special_characters)}]"), quoted, texts
        )

    def _are_unformatted_numbers(self, texts: pa.Array) -> bool:
        """Return True only if `texts` need no escape or quotes. This is far faster than testing each value."""
        digits = f"0123456789{self.decimal}"
        if self.separator in f"{digits}+-eE":
            return False
        if not (non_digits := get_data_buffer(texts).to_pybytes().translate(None, digits.encode())):
            return True
        if not non_digits.translate(None, b"+-eE"):
            with suppress(pa.ArrowInvalid):
                (texts if self.decimal == "." else pc.replace_substring(texts, ",", ".")).cast(pa.float64())
                return True
        return False


def format_json_rows(names: Sequence[str], columns: Sequence[pa.Array]) -> pa.Array:
    """Return a JSON object for each row of `columns`, with `names` as its keys."""
    members = (
        _concatenate_strings(f"{_quote_json(name)}:", _to_json(column).fill_null("null"))
        for name, column in zip(names, columns, strict=True)
    )
    return _concatenate_strings("{", pc.binary_join_element_wise(*members, ","), "}")


def _to_json(values: pa.Array) -> pa.Array:
    data_type = (values := _decode_dictionary(values)).type
    if pa.types.is_map(data_type):
        return _join_entries(
            values, lambda keys: map_distinct(to_text(keys), _quote_json), _to_json, ":", ","
        )
    if pa.types.is_struct(data_type):
        objects = format_json_rows([field.name for field in data_type], values.flatten())
        return pc.if_else(values.is_valid(), objects, None)
    if is_nested_type(data_type):
        return _concatenate_strings("[", _join_elements(values, _to_json(values.flatten()), ","), "]")
    if get_type_name(data_type) == "binary":
        return map_distinct(values, lambda content: f'"{base64.b64encode(content).decode()}"')
    if pa.types.is_floating(data_type):
        return pc.if_else(
            pc.is_finite(values), texts := to_text(values), _concatenate_strings('"', texts, '"')
        )
    if get_type_name(data_type) in ("number", "boolean"):
        return to_text(values)
    return map_distinct(
        _format_timestamps(values) if pa.types.is_timestamp(data_type) else to_text(values), _quote_json
    )


def _cast_to_string(values: pa.Array) -> pa.Array:
    """Return `to_text` of `values`, which may also be nested."""
    data_type = (values := _decode_dictionary(values)).type
    if pa.types.is_map(data_type):
        return _join_entries(values, _cast_to_string, _cast_to_string, " -> ", ", ")
    if pa.types.is_struct(data_type) and get_type_name(data_type) == "vector":
        _, sizes, *lists = values.flatten()
        indices, elements = (
            _concatenate_strings("[", _join_elements(list_array, to_text(list_array.flatten()), ","), "]")
            for list_array in lists
        )
        return pc.coalesce(
            _concatenate_strings("(", to_text(sizes), ",", indices, ",", elements, ")"), elements
        )
    if pa.types.is_struct(data_type):
        fields = (_cast_to_string(field).fill_null("null") for field in values.flatten())
        return pc.if_else(
            values.is_valid(),
            _concatenate_strings("{", pc.binary_join_element_wise(*fields, ", "), "}"),
            None,
        )
    if is_nested_type(data_type):
        return _concatenate_strings("[", _join_elements(values, _cast_to_string(values.flatten()), ", "), "]")
    if get_type_name(data_type) == "binary":
        return map_distinct(values, lambda content: content.decode(errors="replace"))
    return to_text(values)


def _join_elements(lists: pa.Array, texts: pa.Array, separator: str) -> pa.Array:
    """Return the joined elements of each of `lists`, whose flattened elements are written as `texts`."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    joined = pc.binary_join(pa.ListArray.from_arrays(offsets, texts.fill_null("null")), separator)
    return pc.if_else(lists.is_valid(), joined, None)


def _join_entries(
    maps: pa.Array, format_keys: Formatter, format_items: Formatter, delimiter: str, separator: str
) -> pa.Array:
    """Return each of `maps` in braces, with `delimiter` after each key and `separator` between the entries."""
    lists = maps.view(pa.list_(pa.struct([maps.type.key_field, maps.type.item_field])))
    keys, items = lists.flatten().flatten()
    entries = _concatenate_strings(format_keys(keys), delimiter, format_items(items).fill_null("null"))
    return _concatenate_strings("{", _join_elements(lists, entries, separator), "}")


def _format_timestamps(values: pa.Array) -> pa.Array:
    """Return ISO 8601 strings with milliseconds. A time with a time zone is written in local time."""

    def format_timestamp(value: datetime) -> str:
        local_value = value.astimezone() if value.tzinfo else value
        return local_value.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    return map_distinct(
        values.cast(pa.timestamp("us", values.type.tz and "UTC"), safe=False), format_timestamp
    )


def _quote_json(text: str) -> str:
    return json.encoder.encode_basestring(text)


def _concatenate_strings(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _decode_dictionary(values: pa.Array) -> pa.Array:
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
