"""The Spark stages that run `EncoderStep` and `DecoderStep` in their tasks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Self

import pyarrow as pa
from pyspark.ml import Transformer
from pyspark.ml.param import TypeConverters
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import NumericType, StructField, StructType

from s2spark.model.rows import IMPUTED
from s2spark.params import HasFeaturesCol, HasPredictionCol, declare_param, require_at_least, require_one_of
from s2spark.persistence import Persistable
from s2spark.persistence.reading import SavedStage
from s2spark.spark.columns import require_new_column
from s2spark.spark.steps import PackedColumns, add_step_outputs
from s2spark.table import sql
from s2spark.table.decoder import PREDICTION, PROBABILITY, WORKING_COLUMNS, DecoderStep
from s2spark.table.encoder import EncoderStep
from s2spark.table.number_format import NumberFormat
from s2spark.table.parsing import MISSING, Notation, find_columns


class TableEncoder(Transformer, HasFeaturesCol, Persistable):
    """Adds an array of features: the numeric columns, then the text columns one-hot encoded.

    Columns are found by name, in any order and letter case, and numbers may be stored as text, plainly or in
    their column's entry in `formats`. A missing number is imputed from `means`; in a `spectrum`, its deviation from
    that mean is interpolated linearly. A missing or unknown category is imputed from `shares`, the category
    frequencies. A non-numeric value in a numeric column raises an error.
    A row's features are null if it has a sentinel value such as −999 outside its column's entry in `ranges`.
    The working column `s2spark_imputed` has the indices of the features that were set to their mean.
    With neither `means` nor `shares`, the features are in the table already.
    """

    decimal = declare_param(
        "the decimal mark of numbers that are stored as text.", require_one_of(".", ","), default="."
    )
    thousands = declare_param("their thousands separator, if any.", TypeConverters.toString, default="")
    missing = declare_param(
        "the strings that denote a missing value.", TypeConverters.toListString, default=list(MISSING)
    )
    exposureCol = declare_param(
        "the exposure of a count, whose logarithm is added as its offset.", TypeConverters.toString
    )
    noveltyCol = declare_param(
        "a column to add for the degree of imputation: above 1 if a category is unknown or many values are missing, "
        "and infinite if all are.",
        TypeConverters.toString,
    )
    spectrum = declare_param(
        "the numeric columns that are a spectrum, in the order of their wavelengths.",
        TypeConverters.toListString,
    )
    usualGaps = declare_param(
        "how many missing values a row may have without being flagged.", require_at_least(0), default=0.0
    )

    def __init__(
        self,
        *,
        means: dict[str, float] | None = None,
        shares: dict[str, dict[str, float]] | None = None,
        ranges: dict[str, list[float]] | None = None,
        formats: dict[str, Sequence[str]] | None = None,
        **params: Any,
    ) -> None:
        super().__init__(**params)
        self.means, self.shares, self.ranges = means or {}, shares or {}, ranges or {}
        self.formats = {name: NumberFormat(*format_fields) for name, format_fields in (formats or {}).items()}

    @property
    def step(self) -> EncoderStep:
        """This stage's computation, which runs without Spark."""
        saved = SavedStage.from_stage(self)
        return EncoderStep.from_saved(saved.params, saved.state)

    @property
    def featureNames(self) -> list[str]:
        return self.step.feature_names

    def getExposureCol(self) -> str | None:
        return self._get_optional_param(self.exposureCol)

    def getSpectrum(self) -> list[str]:
        return self._get_optional_param(self.spectrum) or []

    def getNotation(self) -> Notation:
        return self.step.notation

    def setNotation(self, value: Notation) -> Self:
        self.formats = dict(value.formats)
        return self.setParams(decimal=value.decimal, thousands=value.thousands, missing=list(value.missing))

    def _transform(self, dataset: DataFrame) -> DataFrame:
        if not (step := self.step).output_types:
            return dataset
        if step.columns:
            require_new_column(dataset, step.features_col, "featuresCol")
            dataset = dataset.drop(IMPUTED)
        inputs = pack_columns(
            dataset.schema,
            find_columns([*step.means, *step.exposure_cols, *step.shares], dataset.columns),
            find_columns(step.shares, dataset.columns),
        )
        return add_step_outputs(
            dataset, step, inputs, step.output_types, metadata={step.features_col: step.feature_metadata}
        )

    def _get_state(self) -> dict[str, Any]:
        state = {"means": self.means, "shares": self.shares, "ranges": self.ranges}
        formats = {name: list(number_format) for name, number_format in self.formats.items()}
        return {**state, "formats": formats} if formats else state

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)


class PredictionDecoder(Transformer, HasPredictionCol, Persistable):
    """Replaces a pipeline's working columns by the prediction: a number, or one of the `classes`."""

    probabilityCol = declare_param(
        "a column to add for the second class's probability. Three or more classes get one each, as NAME_class.",
        TypeConverters.toString,
    )

    def __init__(self, *, classes: list[Any] | None = None, **params: Any) -> None:
        super().__init__(**params)
        self.classes = classes or []

    def getProbabilityCol(self) -> str | None:
        return self._get_optional_param(self.probabilityCol)

    def setProbabilityCol(self, value: str | None) -> Self:
        return self.setParams(probabilityCol=value)

    @property
    def step(self) -> DecoderStep:
        """This stage's computation, which runs without Spark."""
        return DecoderStep(self.classes, self.getPredictionCol(), self.getProbabilityCol())

    def _transform(self, dataset: DataFrame) -> DataFrame:
        step = self.step
        require_new_column(dataset, step.prediction_col, "predictionCol")
        for name in step.probability_cols:
            require_new_column(dataset, name, "probabilityCol")
        if not step.classes:  # regression requires only a column rename, so no UDF is used
            return dataset.select("*", F.col(PREDICTION).alias(step.prediction_col)).drop(*WORKING_COLUMNS)
        return add_step_outputs(
            dataset,
            step,
            [PackedColumns([PREDICTION], F.array(PREDICTION), pa.float64())],
            {step.prediction_col: step.class_values.type}
            | dict.fromkeys(step.probability_cols, pa.float64()),
            vector_inputs={PROBABILITY: F.unwrap_udt(PROBABILITY)["values"]} if step.probability_cols else {},
        ).drop(*WORKING_COLUMNS)

    def _get_state(self) -> dict[str, Any]:
        return {"classes": self.classes}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)


def pack_columns(
    schema: StructType, names: Sequence[str], categorical: Collection[str]
) -> list[PackedColumns]:
    """Return the columns `names` as doubles if they are numeric and not `categorical`, and otherwise as strings."""
    fields = {field.name: field for field in schema}
    numeric_fields: list[StructField] = []
    string_fields: list[StructField] = []
    for name in dict.fromkeys(names):
        is_numeric = isinstance(fields[name].dataType, NumericType) and name not in categorical
        (numeric_fields if is_numeric else string_fields).append(fields[name])
    return [
        PackedColumns(
            [field.name for field in group], F.expr(sql.build_column_array(group, spark_type)), arrow_type
        )
        for group, spark_type, arrow_type in [
            (numeric_fields, "double", pa.float64()),
            (string_fields, "string", pa.string()),
        ]
    ]
