"""Encode values in the saved format, and write stages to a local directory, without PySpark."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from s2spark.core.arrays import Array
from s2spark.exceptions import InputError
from s2spark.model.migrations import FORMAT_VERSION
from s2spark.persistence.reading import PIPELINE_MODEL, TYPE_KEY, SavedStage

_MAX_INLINE_VALUES = 10_000  # larger arrays are written as Parquet, which requires a Spark job


class StateEncoder:
    """The inverse of `StateDecoder`. It collects the bytes of large arrays, which are stored outside the JSON."""

    def __init__(self) -> None:
        self.blobs: list[memoryview] = []

    def encode_value(self, value: Any) -> Any:
        match value:
            case np.generic():
                return self.encode_value(value.item())
            case float() if not math.isfinite(value):
                return {TYPE_KEY: "float", "value": repr(value)}
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self.encode_value(item) for item in value]
            case tuple():
                return {TYPE_KEY: "tuple", "items": self.encode_value(list(value))}
            case dict() if all(isinstance(key, str) and key != TYPE_KEY for key in value):
                return {key: self.encode_value(item) for key, item in value.items()}
            case dict():
                return {TYPE_KEY: "map", "items": self.encode_value([list(pair) for pair in value.items()])}
            case np.ndarray():
                return self._encode_array(value)
            case pd.DataFrame():
                return {TYPE_KEY: "table", "columns": [self._encode_column(value[name]) for name in value]}
        return self._encode_object(value)

    def describe_blobs(self) -> list[dict[str, int]]:
        """Return the metadata's entry for each of `blobs`."""
        return [{"bytes": len(blob), "crc32": zlib.crc32(blob)} for blob in self.blobs]

    def _encode_object(self, value: Any) -> Any:
        if not isinstance(value, SavedStage):
            raise InputError(
                f"A {type(value).__name__} cannot be saved. Param values must be numbers, strings, lists, "
                "or stages that have a write() method."
            )
        return {
            TYPE_KEY: "stage",
            "class": value.class_name,
            "uid": value.uid,
            "paramMap": self.encode_value(_select_primitive_params(value.explicit_params)),
            "defaultParamMap": self.encode_value(_select_primitive_params(value.default_params)),
            "state": self.encode_value(value.state),
        }

    def _encode_array(self, array: Array) -> dict[str, Any]:
        """Return the JSON of `array`, with its values inline or, for a large numeric array, its index in `blobs`."""
        header = {TYPE_KEY: "array", "dtype": array.dtype.str, "shape": list(array.shape)}
        if array.size <= _MAX_INLINE_VALUES or not _is_numeric(array.dtype):
            return {**header, "values": self.encode_value(array.ravel().tolist())}
        self.blobs.append(array.ravel().view(np.uint8).data)
        return {**header, "index": len(self.blobs) - 1}

    def _encode_column(self, column: pd.Series) -> dict[str, Any]:
        if _is_numeric(column.dtype):
            return {"name": column.name, "dtype": None, "values": self._encode_array(column.to_numpy())}
        # Omit the pandas 3 dtype name "str", with which older pandas versions convert None to "None".
        dtype = None if column.dtype.name == "str" else column.dtype.name
        values = column.to_numpy(dtype=object, na_value=None).tolist()
        return {"name": column.name, "dtype": dtype, "values": self.encode_value(values)}


def write_stages(stages: Sequence[SavedStage], directory: Path) -> None:
    """Write a pipeline of `stages` to the new `directory`, for `read_stage`. Spark's readers cannot load it."""
    from pyarrow.parquet import write_table  # deferred: slow import

    encoder = StateEncoder()
    pipeline = encoder.encode_value(
        SavedStage(PIPELINE_MODEL, PIPELINE_MODEL, state={"stages": list(stages)})
    )
    del pipeline[TYPE_KEY]
    header = {
        "formatVersion": FORMAT_VERSION,
        "timestamp": 0,
        "data": "data",
        "arrays": encoder.describe_blobs(),
    }
    (directory / "metadata").mkdir(parents=True)
    (directory / "metadata" / "part-00000").write_text(json.dumps(header | pipeline, allow_nan=False))
    for index, blob in enumerate(encoder.blobs):
        (arrays_directory := directory / "data" / "arrays").mkdir(parents=True, exist_ok=True)
        rows = pa.table({"array": [index], "start": [0], "bytes": [bytes(blob)]})
        write_table(rows, arrays_directory / f"part-{index:05d}.parquet")


def _select_primitive_params(params: dict[str, Any]) -> dict[str, Any]:
    """Return `params` without the estimators and grids among them, which only fitting reads."""

    def is_primitive(value: Any) -> bool:
        if isinstance(value, list):
            return all(map(is_primitive, value))
        return isinstance(value, str | int | float | np.generic | None)

    return {name: value for name, value in params.items() if is_primitive(value)}


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"
