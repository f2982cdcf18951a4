"""The columns that a model's steps read and add, without Spark."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from s2spark.core.arrays import Array, Matrix
from s2spark.exceptions import InputError, format_name_list
from s2spark.model.column_values import (
    Values,
    Vectors,
    combine_chunks,
    convert_series,
    read_vectors,
    take_rows,
    to_arrow,
    to_doubles,
)

IMPUTED = "s2spark_imputed"  # a column with the indices of each row's imputed features


class Step(Protocol):
    """The computation of one saved stage."""

    def apply(self, rows: Rows) -> None:
        """Add this step's output columns to `rows`."""


class Rows:
    """A table, whose columns are converted when a step reads them, and the columns that steps have added."""

    def __init__(
        self, table: pd.DataFrame | pa.Table | pa.RecordBatch | None = None, array: Matrix = None
    ) -> None:
        """Wrap either a `table`, or an `array` that replaces the feature columns of the first step that reads any."""
        self._table, self._array = table, array
        self.row_count: int = array.shape[0] if table is None else len(table)
        # Additional input columns, which take precedence over the columns of `table`.
        self.inputs: dict[str, Values] = {}
        self.outputs: dict[str, Values] = {}
        # The indices of the remaining input rows, or None if no step has dropped a row.
        self.kept_indices: Array | None = None
        self._table_names: list[str] = []
        if table is not None:
            is_pandas = isinstance(table, pd.DataFrame)
            self._table_names = list(map(str, table.columns.tolist())) if is_pandas else table.schema.names
        self._table_indices = {name: index for index, name in enumerate(self._table_names)}

    @property
    def names(self) -> list[str]:
        """The names of the input columns and of the added columns."""
        added_columns = self.inputs | self.outputs
        return [*(name for name in self._table_names if name not in added_columns), *added_columns]

    def pop_array(self) -> Matrix | None:
        """Return the array that was given instead of a table, on the first call only."""
        array, self._array = self._array, None
        return array

    def has_column(self, name: str) -> bool:
        return bool(_match_name(name, self.names))

    def get_values(self, name: str, param: str) -> Values:
        """Return the column `name`: in any letter case, in backticks, or as struct.field.

        `param` is the Param to name in an error message.
        """
        if name in self.outputs:
            return self.outputs[name]
        if name in self.inputs:
            return self.inputs[name]
        if name in self._table_indices:
            return self._read_column(name)
        if match := _match_name(name, self.names):
            return self.get_values(match, param)
        struct_name, _, field_path = name.partition(".")
        if field_path and self.has_column(struct_name):
            column = to_arrow(self.get_values(struct_name, param))
            for field_name in field_path.split("."):
                names = [field.name for field in column.type] if pa.types.is_struct(column.type) else []
                if not (match := _match_name(field_name, names)):
                    break
                column = column.flatten()[names.index(match)]
            else:
                return column
        hint = (
            "Pass it beside the array, as in predict(array, {name: values})."
            if self._table is None
            else f"The data has {format_name_list(self.names, 12)}."
        )
        raise InputError(f"There is no column '{name}' ({param}). {hint}")

    def read_numeric_columns(self, names: Sequence[str]) -> Array | None:
        """Return the columns `names` as a matrix if they are all numeric columns of a pandas table, else None.

        One bulk conversion is many times faster than one per column.
        """
        indices = [self._table_indices.get(name) for name in names]
        if not isinstance(self._table, pd.DataFrame) or None in indices or self._has_repeated_names():
            return None
        columns = self._table.iloc[:, indices]
        is_numeric = all(dtype.kind in "fiu" for dtype in set(columns.dtypes.tolist()))
        is_shadowed = not (self.inputs | self.outputs).keys().isdisjoint(names)
        return columns.to_numpy(float, na_value=np.nan) if is_numeric and not is_shadowed else None

    def get_doubles(self, name: str, param: str) -> Array:
        """Return the numeric or boolean column `name` as doubles, with NaN for null."""
        return to_doubles(self.get_values(name, param), name, param)

    def get_vectors(self, name: str, param: str, size: int | None = None) -> Vectors:
        """Return the column `name` of vectors or lists of numbers. If `size` is given, every vector must have it."""
        if self._array is not None and name not in self.outputs and name not in self.inputs:
            self.inputs[name] = Vectors(self.pop_array())
        values = self.get_values(name, param)
        vectors = values if isinstance(values, Vectors) else read_vectors(to_arrow(values), name, param, size)
        if size is not None:
            require_feature_count(name, vectors.matrix.shape[1], size)
        return vectors

    def keep_rows(self, indices: Array) -> None:
        """Keep only the rows at `indices`, in every column."""
        self._table = None if self._table is None else self._table.take(indices)
        self.inputs, self.outputs = (
            {name: take_rows(values, indices) for name, values in columns.items()}
            for columns in (self.inputs, self.outputs)
        )
        self.kept_indices = indices if self.kept_indices is None else self.kept_indices[indices]
        self.row_count = len(indices)

    def _has_repeated_names(self) -> bool:
        return len(self._table_indices) < len(self._table_names)

    def _read_column(self, name: str) -> pa.Array:
        if self._has_repeated_names():
            _match_name(name, self._table_names)  # raises if `name` is a duplicate column name
        table: Any = self._table
        index = self._table_indices[name]
        return (
            convert_series(table.iloc[:, index])
            if isinstance(table, pd.DataFrame)
            else combine_chunks(table.column(index))
        )


def require_feature_count(name: str, actual_count: int, expected_count: int) -> None:
    """Raise `InputError` if `actual_count`, the vector size of column `name`, differs from `expected_count`."""
    if actual_count != expected_count:
        raise InputError(
            f"Column '{name}' has {actual_count:,} features, but the model has {expected_count:,}. "
            "Assemble the same input columns as for training."
        )


def unquote_name(name: str) -> str:
    """Return the column name `name` without the backticks that a Param needs for a name with a dot."""
    return name[1:-1].replace("``", "`") if len(name) > 2 and name[0] == name[-1] == "`" else name


def _match_name(name: str, names: Sequence[str]) -> str | None:
    """Return the entry of `names` that equals `name`, in backticks or in any letter case, or None."""
    if name not in names:
        name = unquote_name(name)
    matches = [name] * names.count(name) or [entry for entry in names if entry.lower() == name.lower()]
    if len(matches) > 1:
        raise InputError(f"{len(matches)} columns are named '{name}'. Rename or drop all but one.")
    return matches[0] if matches else None
