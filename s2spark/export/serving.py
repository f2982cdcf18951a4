"""The model that MLflow serves: its input and output columns, and their types."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from s2spark.exceptions import InputError
from s2spark.export.pipeline import LabelPipeline, enable_probabilities, list_label_pipelines
from s2spark.inference import AssemblerStep, DecoderStep, InferenceModel
from s2spark.inference.multi_output import MultiOutputStep
from s2spark.model.rows import Step
from s2spark.table.parsing import find_columns

if TYPE_CHECKING:
    from mlflow.models import ModelSignature

_CLASS_TYPES = {bool: "boolean", int: "long", float: "double", str: "string"}
_NON_TEXT_VALUE = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false", re.IGNORECASE)


class ServedModel:
    """A pyfunc model that returns one row of predictions for each input row, without the working columns.

    A column's type is one of MLflow's scalar types, "array" or "any".
    """

    def __init__(self, model: InferenceModel) -> None:
        self._model = InferenceModel(tuple(map(_configure_step, model.steps)))
        self._pipelines = list_label_pipelines(self._model)
        self._input_types: dict[str, str] = {}
        self._output_types: dict[str, str] = {}
        self._novelty_cols = set()
        for pipeline in self._pipelines:
            self._input_types |= _get_input_types(pipeline)
            self._output_types |= _get_output_types(pipeline)
            if pipeline.model.novelty_col:
                self._novelty_cols.add(pipeline.prefix + pipeline.model.novelty_col)

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        try:
            outputs = self._model.predict(model_input)
        except InputError as error:
            from mlflow.exceptions import MlflowException

            # The MLflow server returns an error message to the client only for an `MlflowException`.
            raise MlflowException.invalid_parameter_value(str(error)) from error
        # JSON cannot represent the infinite novelty of an unscored row, so clip the novelty to the maximum float.
        for name in self._novelty_cols:
            outputs[name] = outputs[name].clip(upper=np.finfo(float).max)
        return pd.DataFrame(
            {
                name: _convert_output(outputs[name], type_name)
                for name, type_name in self._output_types.items()
            }
        )

    def select_inputs(self, example: pd.DataFrame) -> pd.DataFrame:
        """Return the columns of `example` that the model reads, under the names in its signature."""
        names, example = list(self._input_types), example.rename(columns=str).reset_index(drop=True)
        inputs = example[find_columns(names, list(example.columns), "input_example")].set_axis(names, axis=1)
        for name in inputs.columns[inputs.dtypes == np.dtype(object)]:
            inputs[name] = inputs[name].map(_convert_vector)
        return inputs

    def validate_outputs(self, example: pd.DataFrame | None) -> None:
        """Raise `InputError` if the model cannot compute its outputs, so that it fails before it is logged."""
        if not self._output_types:
            raise InputError("The model has no output column to serve. Set its predictionCol.")
        if example is not None:
            self._model.predict(example)
        elif all(pipeline.layout != "mixed" for pipeline in self._pipelines):
            self._model.predict(pa.table(dict.fromkeys(self._input_types, pa.nulls(0))))

    def build_signature(self, example: pd.DataFrame | None) -> ModelSignature:
        """Return a signature with inputs and outputs, both of which Unity Catalog requires."""
        from mlflow.models import ModelSignature
        from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema

        def build_schema(type_names: dict[str, str], element_type: Any) -> Schema:
            types: dict[str, Any] = {"array": Array(element_type), "any": AnyType()}
            return Schema(
                [ColSpec(types.get(type_name, type_name), name) for name, type_name in type_names.items()]
            )

        # MLflow's Python API converts neither int64 to double nor numbers to strings, and its REST API
        # truncates 2.5 in a long column. Columns whose `example` type differs from the input type are therefore
        # declared as "any".
        input_types = {
            name: type_name if example is None or _has_type(example[name], type_name) else "any"
            for name, type_name in self._input_types.items()
        }
        # Array inputs use `AnyType`, because MLflow rejects integers in an array of doubles, even over REST.
        return ModelSignature(
            build_schema(input_types, AnyType()), build_schema(self._output_types, DataType.double)
        )


def _configure_step(step: Step) -> Step:
    """Return `step` with the settings for serving."""
    match step:
        case AssemblerStep():
            # With "keep", a row with a missing value does not fail the whole request.
            return replace(step, handle_invalid="keep")
        case DecoderStep():
            return enable_probabilities(step)
        case MultiOutputStep():
            return MultiOutputStep(
                {label: tuple(map(_configure_step, steps)) for label, steps in step.label_steps.items()}
            )
    return step


def _get_input_types(pipeline: LabelPipeline) -> dict[str, str]:
    """Return the signature type of each input column of `pipeline`, by name."""
    numeric_type = {"scalars": "double", "array": "array", "mixed": "any"}[pipeline.layout]
    types = dict.fromkeys(pipeline.numeric_columns, numeric_type)
    types |= {name: _infer_key_type(categories) for name, categories in pipeline.categories.items()}
    if name := pipeline.exposure_or_offset_col:
        types.setdefault(name, "double")
    if name := pipeline.domain_col:
        types.setdefault(name, _infer_key_type(pipeline.model.domain_predictors))
    return types


def _infer_key_type(keys: Iterable[str | None]) -> str:
    """Return "any" for categories or domains that a client may send as numbers or booleans, else "string"."""
    return "any" if all(key is None or _NON_TEXT_VALUE.fullmatch(key) for key in keys) else "string"


def _get_output_types(pipeline: LabelPipeline) -> dict[str, str]:
    """Return the signature type of each output column of `pipeline`, by name."""
    step, types = pipeline.model, {}
    if pipeline.prediction_col:
        types[pipeline.prediction_col] = (
            _CLASS_TYPES[type(pipeline.classes[0])] if pipeline.classes else "double"
        )
    for column_name, class_index in pipeline.probability_cols.items():
        types[column_name] = "array" if class_index is None else "double"
    for name in filter(None, [step.lower_col, step.upper_col, step.novelty_col]):
        types[pipeline.prefix + name] = "double"
    if step.contributions_col:
        types[pipeline.prefix + step.contributions_col] = "array"
    return types


def _has_type(column: pd.Series, type_name: str) -> bool:
    """Return whether MLflow's schema enforcement accepts `column` as the type `type_name`."""
    if type_name == "double":
        return isinstance(column.dtype, np.dtype) and column.dtype.kind == "f"
    if type_name == "string":
        return pd.api.types.infer_dtype(column) == "string"
    return True


def _convert_vector(value: Any) -> Any:
    """Return a NumPy array or a vector of pyspark.ml as a list, which MLflow can store as JSON."""
    array = value.toArray() if hasattr(value, "toArray") else value
    return array.tolist() if isinstance(array, np.ndarray) else value


def _convert_output(column: pd.Series, type_name: str) -> pd.Series:
    """Return `column` with None for null, because MLflow would write NaN and Infinity, which are not valid JSON."""
    if type_name == "array":
        values = [None if row is None or not np.isfinite(row).all() else row.tolist() for row in column]
        return pd.Series(values, column.index, object)
    is_valid = np.isfinite(column) if type_name == "double" else column.notna()
    if type_name == "long":
        column = column.astype("int64" if is_valid.all() else "Int64")
    return column if is_valid.all() else column.astype(object).where(is_valid, None)
