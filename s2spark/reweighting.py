"""Importance weighting for covariate shift: weight the labeled rows to represent all rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

from pyspark.ml import Estimator, Model
from pyspark.ml.param import TypeConverters
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from s2spark.core.data.training import LABELED, UNLABELED
from s2spark.core.data.weights import compute_effective_size
from s2spark.core.importance import (
    ImportanceSample,
    WeightFunction,
    drop_corrupt_rows,
    estimate_importance_weights,
)
from s2spark.exceptions import InputError, format_name_list, warn
from s2spark.model.serialization import Field, define_schema
from s2spark.model.weight_schema import WEIGHT_FUNCTION
from s2spark.params import (
    HasFeaturesCol,
    HasLabelCol,
    HasSeed,
    HasUnlabeledCol,
    declare_param,
    get_keyword_arguments,
    to_fraction,
)
from s2spark.persistence import Persistable
from s2spark.spark.columns import has_column, require_new_column, select_label
from s2spark.spark.importance import collect_importance_samples
from s2spark.spark.labels import create_no_labels_error
from s2spark.spark.progress import report_progress
from s2spark.spark.scoring import map_feature_rows
from s2spark.spark.udfs import force_row_input
from s2spark.spark.vectors import FeaturesColumn


@dataclass(frozen=True)
class ImportanceWeighterSummary:
    """The method and the statistics of the weight estimation. Its string form is one sentence."""

    numLabeled: int
    numUnlabeled: int
    method: str  # "count" or "logistic"
    power: float  # the exponent applied to the weights
    effectiveRows: float  # (Σw)² / Σw² over the labeled rows

    def __str__(self) -> str:
        return (
            f'Weights by "{self.method}" from {self.numUnlabeled:,} unlabeled rows, raised to the power '
            f"{self.power:.2f}, leave {self.effectiveRows:,.0f} effective rows of {self.numLabeled:,} labeled."
        )


class _WeighterParams(HasFeaturesCol, HasLabelCol, HasUnlabeledCol, HasSeed, Persistable):
    outputCol = declare_param("the column of weights.", TypeConverters.toString, default="weight")
    minEffectiveShare = declare_param(
        "the minimum effective sample size, (Σw)² / Σw², as a fraction of the labeled rows. 0 disables tempering.",
        to_fraction,
        default=0.25,
    )

    def getOutputCol(self) -> str:
        return self._get_required(self.outputCol)

    def setOutputCol(self, value: str) -> Self:
        return self.setParams(outputCol=value)

    def getMinEffectiveShare(self) -> float:
        return self.getOrDefault(self.minEffectiveShare)


class ImportanceWeighter(Estimator["ImportanceWeighterModel"], _WeighterParams):
    """Gives a labeled row at x the weight (P_pooled(x) / P_labeled(x)) ^ power, for any estimator's weightCol.

    The ratio is counted where few distinct rows repeat, and is otherwise 1 / (1 − P(unlabeled | x)) from a
    logistic fit. The power is the largest up to 1 that leaves `minEffectiveShare` of the labeled rows effective.

    >>> Pipeline(stages=[ImportanceWeighter(), S2NetRegressor(gamma1=0, weightCol="weight")]).fit(rows)
    """

    def __init__(
        self,
        *,
        featuresCol: str | None = None,
        labelCol: str | None = None,
        unlabeledCol: str | None = None,
        outputCol: str | None = None,
        minEffectiveShare: float | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(**get_keyword_arguments(locals()))

    def setMinEffectiveShare(self, value: float) -> Self:
        return self.setParams(minEffectiveShare=value)

    def _fit(self, dataset: DataFrame) -> ImportanceWeighterModel:
        require_new_column(dataset, self.getOutputCol(), "outputCol")
        columns = self.getFeaturesCol(), self.getLabelCol(), self.getUnlabeledCol()
        with report_progress(dataset.sparkSession, type(self).__name__) as progress:
            samples = collect_importance_samples(dataset, *columns, self.getSeed(), progress)
            labeled, unlabeled = samples.get(LABELED), samples.get(UNLABELED)
            if labeled is None:
                raise create_no_labels_error(self.getLabelCol())
            if unlabeled is None:
                warn("There are no unlabeled rows, so every weight is 1. Add rows whose label is null.")
            progress.start_step("estimating the weights", remaining=0)
            valid_sample, corrupt_values = drop_corrupt_rows(labeled)
            if corrupt_values:
                feature_names = FeaturesColumn.from_frame(dataset, self.getFeaturesCol()).get_names()
                _warn_about_corrupt_values(corrupt_values, feature_names)
            weights = estimate_importance_weights(
                valid_sample, unlabeled, self.getMinEffectiveShare(), self.getSeed()
            )
            weight_sum, square_sum = self._sum_weights(dataset, labeled, weights)
        summary = ImportanceWeighterSummary(
            labeled.count,
            unlabeled.count if unlabeled else 0,
            weights.ratio.method,
            weights.power,
            compute_effective_size(weight_sum, square_sum),
        )
        model = ImportanceWeighterModel()
        model._fitted = _FittedState(
            replace(weights, scale=weights.scale * labeled.count / weight_sum),
            labeled.rows.feature_count,
            summary,
        )
        return self._copyValues(model)

    def _sum_weights(
        self, dataset: DataFrame, labeled: ImportanceSample, weights: WeightFunction
    ) -> tuple[float, float]:
        """Return Σw and Σw² over all labeled rows. That runs a Spark job unless `labeled` contains them all."""
        if len(labeled.rows) == labeled.count:
            values = weights.compute_weights(labeled.rows.features)
            return float(values.sum()), float(values @ values)
        has_label = select_label(dataset, self.getLabelCol(), self.getUnlabeledCol()).isNotNull()
        rows = force_row_input(dataset.where(has_label))
        weight = _build_weight_column(rows, self.getFeaturesCol(), labeled.rows.feature_count, weights)
        ((weight_sum, square_sum),) = (
            rows.select(weight.alias("w")).selectExpr("sum(w)", "sum(w * w)").collect()
        )
        return weight_sum, square_sum


@dataclass(frozen=True)
class _FittedState:
    weights: WeightFunction
    feature_count: int
    summary: ImportanceWeighterSummary


class ImportanceWeighterModel(Model, _WeighterParams):
    """Adds the weights: 1 on unlabeled rows, and on every row of a DataFrame that has no label column."""

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        self._fitted: _FittedState | None = None

    @property
    def summary(self) -> ImportanceWeighterSummary:
        return self._fitted_state.summary

    @property
    def _fitted_state(self) -> _FittedState:
        if self._fitted is None:
            raise InputError(
                "This ImportanceWeighterModel is empty. Get one from ImportanceWeighter.fit or load."
            )
        return self._fitted

    def _transform(self, dataset: DataFrame) -> DataFrame:
        fitted, output_col, unlabeled_col = self._fitted_state, self.getOutputCol(), self.getUnlabeledCol()
        require_new_column(dataset, output_col, "outputCol")
        if not has_column(dataset, self.getLabelCol()):
            return dataset.withColumn(output_col, F.lit(1.0))
        labels = select_label(
            dataset,
            self.getLabelCol(),
            unlabeled_col if unlabeled_col and has_column(dataset, unlabeled_col) else None,
        )
        weight = _build_weight_column(dataset, self.getFeaturesCol(), fitted.feature_count, fitted.weights)
        return force_row_input(dataset).withColumn(output_col, F.when(labels.isNull(), 1.0).otherwise(weight))

    def _get_state(self) -> dict[str, Any]:
        return _FITTED_STATE.encode(self._fitted) if self._fitted else {}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        model = cls()
        if state:
            model._fitted = _FITTED_STATE.decode(state)
        return model


def _build_summary(field: Field[ImportanceWeighterSummary]) -> ImportanceWeighterSummary:
    return ImportanceWeighterSummary(
        numLabeled=field("numLabeled", lambda summary: summary.numLabeled),
        numUnlabeled=field("numUnlabeled", lambda summary: summary.numUnlabeled),
        method=field("method", lambda summary: summary.method),
        power=field("power", lambda summary: summary.power),
        effectiveRows=field("effectiveRows", lambda summary: summary.effectiveRows),
    )


def _build_fitted_state(field: Field[_FittedState]) -> _FittedState:
    return _FittedState(
        weights=field("weights", lambda state: state.weights, WEIGHT_FUNCTION),
        feature_count=field("width", lambda state: state.feature_count),
        summary=field("summary", lambda state: state.summary, define_schema(_build_summary)),
    )


_FITTED_STATE = define_schema(_build_fitted_state)


def _warn_about_corrupt_values(
    values_by_feature: dict[int, list[float]], names_by_index: dict[int, str]
) -> None:
    feature_names = [names_by_index.get(index, f"feature {index}") for index in values_by_feature]
    values = sorted({value for values in values_by_feature.values() for value in values})
    warn(
        f"Labeled rows have the corrupt values {format_name_list(values)} in {format_name_list(feature_names)}. "
        "The weights are estimated without those rows, but a later stage still reads them: correct or drop them."
    )


def _build_weight_column(
    frame: DataFrame, features_col: str, feature_count: int, weights: WeightFunction
) -> Column:
    return map_feature_rows(
        frame, features_col, feature_count, 1, lambda rows: weights.compute_weights(rows)[:, None]
    )[0]
