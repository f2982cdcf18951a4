"""Match Python and Arrow values to a model's domain keys, as `spark/domain_keys.py` does in SQL.

Times without a zone are read in the process's time zone, which is also a Spark session's default.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.arrays import Array
from s2spark.core.data.arrow_vectors import is_nested_type

SPACE_CHARACTERS = "\0\t\r\n\u00a0\u202f"
INTEGER_WITH_ZERO_FRACTION = r"^(-?[0-9]+)[.]0+$"
_JAVA_SCIENTIFIC_NOTATION = r"-?([0-9][.][0-9]+E-?|[0-9]E-)[0-9]{1,3}"
_PLAIN_NOTATION = r"-?[0-9]+([.][0-9]+)?"
_TEMPORAL_KEY = r'(?:\[")?(\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d+)?Z?)?)(?:"\])?'
# The pattern of the temporal keys that each column type produces itself, which therefore need no alias.
_TEMPORAL_KEY_FORMATS = {
    "date": r"[^:]*",
    "timestamp": r'\[.*Z"\]',
    "timestamp_ntz": r'\[.*\d"\]',
    "string": r"[^[]*",
}


class DomainMatcher:
    """Finds the index of a value's domain in `keys`. An unknown domain has the index `len(keys)`."""

    def __init__(self, keys: Sequence[DomainKey]) -> None:
        self._indices = {key: index for index, key in enumerate(keys)}
        self._known_keys = [key for key in keys if key is not None]
        self._aliases_by_type: dict[str, dict[str | datetime | None, int]] = {}

    def find_indices(self, column: pa.Array) -> Array:
        """Return the domain index of each row of `column`."""
        values, value_indices = list_distinct_values(column)
        return np.array([self.find_index(value) for value in values], int)[value_indices]

    def find_index(self, value: Any) -> int:
        """Return the index of the key that `value` equals in any spelling, or `len(keys)` if there is none."""
        # Saved formats 1 and 2 may have both "7" and " 7" as keys.
        if isinstance(value, str) and value in self._indices:
            return self._indices[value]
        if (key := format_domain_key(value)) in self._indices:
            return self._indices[key]
        aliases = self._get_aliases(_get_type_name(value))
        return aliases[key] if key in aliases else aliases.get(_to_instant(value), len(self._indices))

    def _get_aliases(self, type_name: str) -> dict[str | datetime | None, int]:
        """Return the index of the first key that has each alias: a canonical spelling, or a time in UTC."""
        if type_name not in self._aliases_by_type:
            spellings = get_canonical_spellings(self._known_keys, type_name == "number")
            instants = get_temporal_spellings(self._known_keys, type_name)
            key_aliases = [*spellings.items(), *((key, _to_instant(text)) for key, text in instants.items())]
            self._aliases_by_type[type_name] = {
                alias: self._indices[key] for key, alias in reversed(key_aliases) if alias is not None
            }
        return self._aliases_by_type[type_name]


def list_distinct_values(column: pa.Array) -> tuple[list[Any], Array]:
    """Return the distinct values of `column`, and each row's index in them. Nested values may repeat."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if len(column) == 1 or is_nested_type(column.type) or pa.types.is_null(column.type):
        values, value_indices = column, np.arange(len(column))
    else:
        encoded = column.dictionary_encode(null_encoding="encode")
        values, value_indices = encoded.dictionary, encoded.indices.to_numpy()
    # Keep floats as NumPy scalars, because the shortest decimal representation depends on the dtype.
    is_float = pa.types.is_floating(values.type)
    return list(values.to_numpy(zero_copy_only=False)) if is_float else values.to_pylist(), value_indices


def format_domain_key(value: Any) -> DomainKey:
    """Return the canonical key of `value`, which is None for None, NaN and blank strings."""
    match value:
        case None:
            return None
        case str():
            return re.sub(INTEGER_WITH_ZERO_FRACTION, r"\1", _trim_spaces(value)) or None
        case bool() | np.bool_():
            return str(value).lower()
        case int() | np.integer():
            return str(value)
        case float() | np.floating() if np.isnan(value):
            return None
        case float() | np.floating() if abs(float(value)) < 2.0**63 and value % 1 == 0:
            return str(int(value))
        case float() | np.floating() | Decimal():
            return _to_plain_notation(str(value))
        case date() if not isinstance(value, datetime):
            return value.isoformat()
    return json.dumps([_to_json_value(value)], ensure_ascii=False, separators=(",", ":"))


def get_canonical_spellings(keys: Sequence[str], is_numeric_column: bool) -> dict[str, str]:
    """Return, for each key that is not canonical, the canonical key of its value."""
    spellings = {}
    for key in keys:
        text = _trim_spaces(key)
        is_numeric = is_numeric_column and re.fullmatch(_PLAIN_NOTATION, text)
        if is_numeric or re.fullmatch(_JAVA_SCIENTIFIC_NOTATION, text):
            text = _to_plain_notation(text)
        if (text := re.sub(INTEGER_WITH_ZERO_FRACTION, r"\1", text)) != key or not key:
            spellings[key] = text
    return spellings


def get_temporal_spellings(keys: Sequence[str], type_name: str) -> dict[str, str]:
    """Return an ISO timestamp for each key that is a date or a time, unless it has the format of `type_name`."""
    column_format = _TEMPORAL_KEY_FORMATS.get(type_name)
    if column_format is None:
        return {}
    spellings = {}
    for key in keys:
        if (match := re.fullmatch(_TEMPORAL_KEY, key)) and not re.fullmatch(column_format, key):
            with suppress(ValueError):  # skip an invalid date, such as 2026-13-45
                spellings[key] = datetime.fromisoformat(match[1]).isoformat()
    return spellings


def _trim_spaces(text: str) -> str:
    return re.sub(f"[{SPACE_CHARACTERS}]", " ", text).strip(" ")


def _to_plain_notation(decimal_text: str) -> str:
    """Return `decimal_text` without an exponent or trailing zeros."""
    return re.sub(r"(\.\d*[1-9])0+$|\.0*$", r"\1", f"{Decimal(decimal_text):f}")


def _get_type_name(value: Any) -> str:
    """Return the type category of `value`: "number", "other", or a key of `_TEMPORAL_KEY_FORMATS`."""
    match value:
        case str():
            return "string"
        case datetime():
            return "timestamp" if value.tzinfo else "timestamp_ntz"
        case date():
            return "date"
        case int() | float() | np.number() | Decimal():
            return "number"
    return "other"


def _to_instant(value: Any) -> datetime | None:
    """Return a date, a time or its ISO text as a UTC time, and None for any other value."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):  # zero-pad one-digit fields, as in 2026-1-5, which Spark also parses
            value = datetime.fromisoformat(re.sub(r"(?<![\d.])\d(?!\d)", r"0\g<0>", value.strip()))
        if isinstance(value, datetime):
            return datetime.combine(value.date(), value.timetz()).astimezone(UTC)
        if isinstance(value, date):
            return datetime.combine(value, time()).astimezone(UTC)
    return None


def _to_json_value(value: Any) -> Any:
    """Return `value` as Spark's `to_json` writes it."""
    match value:
        case dict():
            return {name: _to_json_value(item) for name, item in value.items() if item is not None}
        case list():
            return [_to_json_value(item) for item in value]
        case bytes():
            return base64.b64encode(value).decode()
        case datetime() if value.tzinfo:
            return value.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        case datetime():
            return value.isoformat(timespec="microseconds")
        case None | str() | int() | float():
            return value
    return str(value)
