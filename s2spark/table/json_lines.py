"""Read JSON lines with the columns and types that Spark infers.

Arrow's own reader rejects a key that has both numbers and strings, such as "NA", and converts dates.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from s2spark.exceptions import InputError


def parse_records(lines: pa.Array, display_name: str) -> list[dict[str, Any]]:
    """Return the objects in `lines`. Each non-blank line has one object, or an array of objects."""
    records: list[dict[str, Any]] = []
    for line in filter(str.strip, lines.to_pylist()):
        value = None
        with suppress(ValueError):
            value = json.loads(line)
        objects: list[Any] = value if isinstance(value, list) else [value]
        if not all(isinstance(item, dict) for item in objects):
            raise InputError(
                f"The line {line[:60]!r} of {display_name} is not a JSON object. "
                "Write one object on each line, or pass --read-option multiLine=true."
            )
        records += objects
    return records


def infer_schema(record_lists: Iterable[list[dict[str, Any]]]) -> pa.Schema:
    """Return the keys in alphabetical order, with their types. A key with values of mixed types is a string."""
    types: dict[str, list[pa.DataType]] = defaultdict(list)
    for records in record_lists:
        for name in set().union(*records):
            values = [record.get(name) for record in records]
            data_type = pa.string()
            with suppress(pa.ArrowException, OverflowError):
                if not {bool, float} <= set(map(type, values)):  # Arrow would convert true to 1.0
                    data_type = pa.array(values).type
            if data_type not in types[name]:
                types[name].append(data_type)
    return pa.schema([(name, _unify_types(types[name])) for name in sorted(types)])


def _unify_types(types: list[pa.DataType]) -> pa.DataType:
    with suppress(pa.ArrowException):
        schemas = [pa.schema([("", data_type)]) for data_type in types]
        if (unified := pa.unify_schemas(schemas, promote_options="permissive")[0].type) != pa.null():
            return unified
    return pa.string()


def build_batch(records: list[dict[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    columns = []
    for field in schema:
        values = [record.get(field.name) for record in records]
        columns.append(pa.array(map(_to_text, values) if field.type == pa.string() else values, field.type))
    return pa.record_batch(columns, schema=schema)


def _to_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
