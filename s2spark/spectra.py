"""Transformers for spectra. Each processes rows independently, and so needs no fitting."""

from __future__ import annotations

from copy import deepcopy
from itertools import chain
from typing import Any, Self

from pyspark.ml import Transformer
from pyspark.ml.param import TypeConverters, shared
from pyspark.sql import DataFrame

from s2spark.exceptions import InputError, format_name_list
from s2spark.model.preprocessors import PreprocessorStep, SavitzkyGolayStep, SnvStep
from s2spark.params import KeywordParams, declare_param, get_keyword_arguments, require_integer
from s2spark.persistence import Persistable
from s2spark.spark.columns import find_column, require_new_column
from s2spark.spark.spectra import transform_features
from s2spark.spark.udfs import force_row_input
from s2spark.spark.vectors import FeaturesColumn


def _to_indices(value: Any) -> list[int]:
    indices = TypeConverters.toListInt(value)
    if not indices or min(indices) < 0 or len(set(indices)) < len(indices):
        raise InputError(
            f"must list distinct, non-negative feature indices, not [{format_name_list(indices)}]."
        )
    return indices


def _to_odd_integer(value: Any) -> int:
    if not (integer := require_integer(1)(value)) % 2:
        raise InputError(f"must be odd, not {value}.")
    return integer


class _SpectrumTransformer(Transformer, KeywordParams, shared.HasInputCol, shared.HasOutputCol, Persistable):
    """Outputs dense vectors for a vector column, and arrays for an array column. Every feature keeps its index."""

    indices = declare_param(
        "the indices of the spectrum's features, in the order of their wavelengths. "
        "Other features pass unchanged. By default the whole row is the spectrum.",
        _to_indices,
    )

    def setInputCol(self, value: str) -> Self:
        return self.setParams(inputCol=value)

    def setOutputCol(self, value: str) -> Self:
        return self.setParams(outputCol=value)

    def getIndices(self) -> list[int] | None:
        return self._get_optional_param(self.indices)

    def setIndices(self, value: list[int] | None) -> Self:
        return self.setParams(indices=value)

    def validateParams(self) -> None:
        """Raise `InputError` if the Params contradict each other."""
        self._build_step()

    def _build_step(self) -> PreprocessorStep:
        raise NotImplementedError

    def _get_step_arguments(self) -> tuple[str, str, list[int] | None]:
        """Return the input column, the output column and the indices, which every `PreprocessorStep` takes."""
        return self._get_optional_param(self.inputCol) or "", self.getOutputCol(), self.getIndices()

    def _rename_features(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of a column's `metadata` with the transformed features renamed, as in snv(nm1100)."""
        renamed_metadata, indices = deepcopy(metadata), set(self.getIndices() or [])
        for attribute in chain.from_iterable(renamed_metadata.get("ml_attr", {}).get("attrs", {}).values()):
            if "name" in attribute and (not indices or attribute["idx"] in indices):
                attribute["name"] = f"{self._build_step().function_name}({attribute['name']})"
        return renamed_metadata

    def _transform(self, dataset: DataFrame) -> DataFrame:
        input_col, step = self._get_required(self.inputCol), self._build_step()
        find_column(dataset, input_col, "inputCol")
        require_new_column(dataset, self.getOutputCol(), "outputCol")
        features = FeaturesColumn.from_frame(dataset, input_col)
        step.validate_feature_count(features.declared_feature_count)
        column = transform_features(dataset, features, step.transform, step.min_feature_count)
        output = column.alias(self.getOutputCol(), metadata=self._rename_features(features.field.metadata))
        return force_row_input(dataset).select("*", output)


class StandardNormalVariate(_SpectrumTransformer):
    """(x − mean) / standard deviation within each spectrum, as `scipy.stats.zscore(x)`.

    It removes a spectrum's offset and gain. A flat spectrum becomes NaN, and so gets no prediction.

    >>> rows = spark.createDataFrame([([1.0, 3.0],), ([100.0, 300.0],)], ["raw"])
    >>> [row.snv for row in StandardNormalVariate(inputCol="raw", outputCol="snv").transform(rows).collect()]
    [[-1.0, 1.0], [-1.0, 1.0]]
    """

    def __init__(
        self, *, inputCol: str | None = None, outputCol: str | None = None, indices: list[int] | None = None
    ) -> None:
        super().__init__(**get_keyword_arguments(locals()))

    def _build_step(self) -> PreprocessorStep:
        return SnvStep(*self._get_step_arguments())


class SavitzkyGolay(_SpectrumTransformer):
    """Smooths or differentiates each spectrum, as `scipy.signal.savgol_filter(x, window, order, derivative)`.

    The wavelengths are assumed to be evenly spaced, and the unit of a derivative is that spacing.
    """

    window = declare_param(
        "the number of adjacent wavelengths that each polynomial is fitted to.", _to_odd_integer, default=11
    )
    order = declare_param("the polynomials' degree, below window.", require_integer(0), default=2)
    derivative = declare_param(
        "the order of the derivative, at most order. 0 only smooths.", require_integer(0), default=0
    )

    def __init__(
        self,
        *,
        inputCol: str | None = None,
        outputCol: str | None = None,
        indices: list[int] | None = None,
        window: int | None = None,
        order: int | None = None,
        derivative: int | None = None,
    ) -> None:
        super().__init__(**get_keyword_arguments(locals()))

    def getWindow(self) -> int:
        return self.getOrDefault(self.window)

    def setWindow(self, value: int) -> Self:
        return self.setParams(window=value)

    def getOrder(self) -> int:
        return self.getOrDefault(self.order)

    def setOrder(self, value: int) -> Self:
        return self.setParams(order=value)

    def getDerivative(self) -> int:
        return self.getOrDefault(self.derivative)

    def setDerivative(self, value: int) -> Self:
        return self.setParams(derivative=value)

    def _build_step(self) -> PreprocessorStep:
        return SavitzkyGolayStep(
            *self._get_step_arguments(), self.getWindow(), self.getOrder(), self.getDerivative()
        )
