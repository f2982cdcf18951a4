"""A fitted linear model as a Spark stage."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import numpy as np
from pyspark.ml import Model
from pyspark.ml.linalg import DenseVector, Vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from s2spark.core.arrays import Array
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.exceptions import InputError
from s2spark.persistence import Persistable
from s2spark.persistence.spark_models import export_spark_model
from s2spark.s2net.params import S2NetParams
from s2spark.spark.columns import require_new_column
from s2spark.spark.scoring import MARGIN, Step, StepCache, build_margin_step, build_scoring_step

FeatureVector = Vector | Sequence[float] | Array
SparkModel = TypeVar("SparkModel")
_SPARK_COLUMNS = ("featuresCol", "labelCol", "predictionCol", "probabilityCol", "rawPredictionCol")


@dataclass(frozen=True)
class S2NetSummary:
    """The row counts, convergence and plan of a fit."""

    numLabeled: int  # excludes rows with weight 0
    numUnlabeled: int  # includes validation rows
    objective: float
    iterations: int
    converged: bool
    svdSolver: str | None  # "rowmatrix", "local", or None if no SVD was computed
    passes: int  # the total Spark pass count of the call that produced this fit
    plan: str = field(default="", kw_only=True)  # the execution plan of the call that produced this fit


def _encode_summary(summary: S2NetSummary) -> dict[str, Any]:
    return {
        "numLabeled": summary.numLabeled,
        "numUnlabeled": summary.numUnlabeled,
        "objective": summary.objective,
        "iterations": summary.iterations,
        "converged": summary.converged,
        "svdSolver": summary.svdSolver,
        "passes": summary.passes,
        "plan": summary.plan,
    }


def _decode_summary(saved: dict[str, Any]) -> S2NetSummary:
    return S2NetSummary(
        saved["numLabeled"],
        saved["numUnlabeled"],
        saved["objective"],
        saved["iterations"],
        saved["converged"],
        saved["svdSolver"],
        saved["passes"],
        plan=saved.get("plan", ""),
    )


class S2NetModel(Model, S2NetParams, Persistable, Generic[SparkModel]):
    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        self._predictor = LinearPredictor(np.zeros((1, 0)), np.zeros(1))
        self._class_names: list[str] = []
        self._summary: S2NetSummary | None = None
        self._step_cache = StepCache()

    @property
    def coefficients(self) -> DenseVector:
        """The coefficients of the unscaled features."""
        return DenseVector(self._get_single_output_predictor().coefficients[0].copy())

    @property
    def intercept(self) -> float:
        return float(self._get_single_output_predictor().intercepts[0])

    @property
    def numFeatures(self) -> int:
        return self._predictor.feature_count

    @property
    def hasSummary(self) -> bool:
        return self._summary is not None

    @property
    def summary(self) -> S2NetSummary:
        if self._summary is None:
            raise InputError(f"This {type(self).__name__} is empty. Get one from fit() or load().")
        return self._summary

    def toSparkModel(self, path: str | os.PathLike[str] | None = None) -> SparkModel:
        """Return the equivalent Spark ML model, which scores without s2spark. It is saved to `path`, if given.

        Spark Connect can make such a model only by loading it, so there `path` is required.
        """
        model_class, params = self._get_spark_equivalent()
        params |= {name: self.getOrDefault(name) for name in _SPARK_COLUMNS if self.hasParam(name)}
        return export_spark_model(
            model_class, self._predictor, params, None if path is None else os.fspath(path)
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}: uid={self.uid}, numFeatures={self.numFeatures}"

    @abstractmethod
    def _get_spark_equivalent(self) -> tuple[type[SparkModel], dict[str, Any]]:
        """Return the equivalent Spark ML model class, and its Params other than the columns."""

    @abstractmethod
    def _build_output_columns(self, dataset: DataFrame, margin: Column) -> dict[str, Column]:
        """Return the output columns, keyed by the name of their Param. `margin` is NaN on invalid rows."""

    def _get_single_output_predictor(self) -> LinearPredictor:
        if self._predictor.outputs > 1:
            raise InputError(
                "This model has coefficients for each class. Use coefficientMatrix and interceptVector."
            )
        return self._predictor

    def _build_metadata(self, output: str) -> dict[str, Any]:
        return {"ml_attr": {}}

    def _compute_margins(self, value: FeatureVector) -> Array:
        values = value.toArray() if isinstance(value, Vector) else np.asarray(value, float)
        if values.shape != (self.numFeatures,):
            raise InputError(
                f"The model has {self.numFeatures:,} features, but the vector has {values.size:,}."
            )
        return self._predictor(values)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        def build_step() -> Step:
            return self._build_scoring_step(
                dataset, build_margin_step(dataset, self.getFeaturesCol(), self._predictor)
            )

        key = dataset.sparkSession, dataset.schema, self.extractParamMap()
        return self._step_cache.get_or_build(self._predictor, key, build_step)(dataset)

    def _build_scoring_step(self, dataset: DataFrame, margin_step: Step) -> Step:
        outputs = []
        for param, column in self._build_output_columns(dataset, F.col(MARGIN)).items():
            if name := self.getOrDefault(param):
                require_new_column(dataset, name, param)
                outputs.append((column, name, self._build_metadata(param)))
        return build_scoring_step(dataset, margin_step, outputs)

    def _get_state(self) -> dict[str, Any]:
        return {
            "coefficients": self._predictor.coefficients,
            "intercept": self._predictor.intercepts,
            "classNames": self._class_names,
            "summary": self._summary and _encode_summary(self._summary),
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        summary = state["summary"] and _decode_summary(state["summary"])
        predictor = LinearPredictor(np.atleast_2d(state["coefficients"]), np.atleast_1d(state["intercept"]))
        return cls._from_predictor(predictor, state["classNames"], summary)

    @classmethod
    def _from_predictor(
        cls, predictor: LinearPredictor, class_names: list[str], summary: S2NetSummary
    ) -> Self:
        model = cls()
        model._predictor, model._class_names, model._summary = predictor, class_names, summary
        return model
