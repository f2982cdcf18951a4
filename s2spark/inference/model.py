"""A sequence of steps that computes the same columns as the corresponding Spark stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.lazy import cached_property
from s2spark.exceptions import InputError
from s2spark.inference.multi_output import MultiOutputStep
from s2spark.model.column_values import convert_series, to_numpy
from s2spark.model.rows import Rows, Step

try:
    from pandas.api.internals import create_dataframe_from_blocks
except ImportError:  # pandas < 3
    create_dataframe_from_blocks = None

StepType = TypeVar("StepType")


@dataclass(frozen=True)
class InferenceModel:
    """The result of `load_model`. It is picklable and thread-safe."""

    steps: tuple[Step, ...]

    def __repr__(self) -> str:
        """Return only the steps' class names, because the default repr of their arrays is very long."""
        return f"InferenceModel({', '.join(type(step).__name__ for step in self.steps)})"

    def find_steps(self, step_class: type[StepType]) -> list[StepType]:
        """Return the steps that are instances of `step_class`, in order."""
        return [step for step in self.steps if isinstance(step, step_class)]

    def split_by_label(self) -> dict[str, InferenceModel]:
        """Return a single-label model for each label, whose output columns have no prefix.

        The result is empty unless the model comes from `MultiOutputSearch`, or from `train` with several labels.
        """
        shared_steps: list[Step] = []
        models: dict[str, InferenceModel] = {}
        for step in self.steps:
            if isinstance(step, MultiOutputStep):
                for label, steps in step.label_steps.items():
                    models[label] = InferenceModel((*shared_steps, *steps))
            else:
                shared_steps.append(step)
        return models

    def predict(self, data: Any, columns: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Return the columns that `transform` would add to `data`, with NaN or None for null.

        `data` is a pandas DataFrame, whose index is kept, an Arrow table, or a 2-D array of the numeric features.
        `columns` gives further input columns by name, such as the domain: one value for all rows, or one per row.
        """
        rows = _create_rows(data)
        for name, values in (columns or {}).items():
            rows.inputs[name] = _convert_column(name, values, rows.row_count)
        self.apply(rows)
        index = data.index if isinstance(data, pd.DataFrame) else None
        if rows.kept_indices is not None:
            index = pd.Index(rows.kept_indices) if index is None else index[rows.kept_indices]
        return self._build_frame(
            {name: to_numpy(values) for name, values in rows.outputs.items()}, index, rows.row_count
        )

    def to_sql(self, table: str, dialect: str = "spark") -> str:
        """Return a SELECT of the columns of the table named `table`, with the predictions and probabilities added.

        `dialect` is "spark" or "duckdb". The statement's leading comments say which rows get a null prediction.
        """
        from s2spark.export.sql import build_sql  # deferred to avoid a circular import

        return build_sql(self, table, dialect)

    def apply(self, rows: Rows) -> None:
        """Add the output columns of every step to `rows`."""
        with np.errstate(over="ignore", invalid="ignore"):  # overflow yields infinity or NaN, as in Spark
            for step in self.steps:
                step.apply(rows)

    @cached_property
    def _column_indexes(self) -> dict[tuple[str, ...], pd.Index]:
        return {}

    def _build_frame(self, columns: dict[str, Array], index: pd.Index | None, row_count: int) -> pd.DataFrame:
        """Return `pd.DataFrame(columns, index)`, whose constructor would take longer than predicting a row."""
        if (names := tuple(columns)) not in self._column_indexes:
            self._column_indexes[names] = pd.Index(names)
        index = pd.RangeIndex(row_count) if index is None else index
        if create_dataframe_from_blocks is None:
            return pd.DataFrame(columns, index)
        arrays = list(columns.values())
        if arrays and all(values.dtype == float for values in arrays):
            blocks = [(np.array(arrays), np.arange(len(arrays)))]
        else:
            blocks = [(values[None], np.array([column_index])) for column_index, values in enumerate(arrays)]
        return create_dataframe_from_blocks(blocks, index, self._column_indexes[names].view())


def _create_rows(data: Any) -> Rows:
    """Return `Rows` over `data`, which is any input that `InferenceModel.predict` accepts."""
    if isinstance(data, pd.DataFrame | pa.Table | pa.RecordBatch):
        return Rows(data)
    if hasattr(data, "sparkSession"):
        raise InputError(
            "data is a Spark DataFrame. Use the Spark model's transform, or pass data.toPandas()."
        )
    if not isinstance(data, np.ndarray | pd.Series) and hasattr(data, "__arrow_c_stream__"):
        return Rows(pa.table(data))
    return Rows(array=_convert_array(data))


def _convert_array(data: Any) -> Matrix:
    """Return `data` as a dense or sparse matrix of doubles, with NaN for masked values."""
    try:
        if isinstance(data, np.ma.MaskedArray):
            data = np.ma.filled(data.astype(float), np.nan)
        array = sparse.csr_array(data, dtype=float) if sparse.issparse(data) else np.asarray(data, float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"data must be a pandas DataFrame, an Arrow table or a 2-D array of numbers: {error}"
        ) from None
    if array.ndim != 2:
        raise InputError(
            f"data must have shape (rows, features); got {array.shape}. For one row, pass [row]."
        )
    return array


def _convert_column(name: str, values: Any, row_count: int) -> pa.Array:
    """Return `values`, a scalar or one value per row, as an Arrow array of `row_count` values."""
    if not pd.api.types.is_list_like(values):
        return pa.repeat(pa.scalar(values, from_pandas=True), row_count)
    if len(values) != row_count:
        raise InputError(
            f"columns[{name!r}] must be a scalar or have {row_count:,} values; got {len(values):,}."
        )
    return convert_series(values.to_pandas() if hasattr(values, "to_pandas") else pd.Series(values))
