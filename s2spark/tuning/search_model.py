"""The Spark stage that wraps a search's `FittedModel` and its candidates."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Self

from pyspark.ml import Model
from pyspark.ml.param import Param
from pyspark.sql import DataFrame

from s2spark.classification import S2NetClassificationModel
from s2spark.exceptions import InputError, format_name_list
from s2spark.model import FittedModel
from s2spark.persistence import Persistable
from s2spark.report import require_matplotlib
from s2spark.s2net.params import HasOffsetCol
from s2spark.search_result import SEARCH_RESULT, S2NetSearchSummary, SearchResult
from s2spark.spark.domain_keys import decode_domain_column
from s2spark.spark.domains import Domains
from s2spark.spark.input_columns import InputColumns
from s2spark.spark.progress import report_progress
from s2spark.tuning.adaptation import adapt_domains, require_adaptable
from s2spark.tuning.coefficients import build_coefficients_frame
from s2spark.tuning.domains import find_matching_keys
from s2spark.tuning.drift import build_drift_frame
from s2spark.tuning.inference_input import drop_absent_inputs, get_group_column
from s2spark.tuning.metrics import build_metrics_frame, build_threshold_frame
from s2spark.tuning.scoring import add_predictions
from s2spark.tuning.search_params import (
    COLUMN_PARAMS,
    SearchParams,
    forward_columns,
    require_domains_for_pairs,
)
from s2spark.tuning.suggestions import suggest_rows
from s2spark.tuning.tables import build_hypotheses_frame, convert_to_spark_frame


class S2NetSearchModel(Model, SearchParams, Persistable):
    """Transforms as `bestModel` does or, with `domainCol`, each row as `modelFor` its domain does."""

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        self._result: SearchResult | None = None

    @property
    def searchResult(self) -> SearchResult:
        """The candidates, their scores and the fitted model, as NumPy and pandas objects."""
        if self._result is None:
            raise InputError("This S2NetSearchModel is empty. Get one from S2NetSearch.fit() or load().")
        return self._result

    @property
    def fittedModel(self) -> FittedModel:
        """The model of each domain, as an object that predicts from NumPy arrays without Spark."""
        return self.searchResult.require_fitted_model("fittedModel")

    @property
    def bestModel(self) -> Any:
        """The target's S2NetRegressionModel or S2NetClassificationModel. With `domainCol`, the source's."""
        return self.searchResult.best

    @property
    def bestParams(self) -> dict[str, Any]:
        """The leading candidate's penalties, and any other Param that the grid varied, by name."""
        return self.searchResult.best_params

    @property
    def summary(self) -> S2NetSearchSummary:
        return self.searchResult.summary

    @property
    def results(self) -> DataFrame:
        """One row per candidate: its penalties, its scores, and whether it was `selected`."""
        return convert_to_spark_frame(self.searchResult.results.drop(columns=["sequence", "index"]))

    @property
    def hypotheses(self) -> DataFrame:
        """`results` with each candidate's `sequence`, its `index` there, its `coefficients` and `intercept`."""
        result = self.searchResult
        return build_hypotheses_frame(
            result.results, result.coefficients, result.intercepts, result.positions, result.best
        )

    @property
    def domains(self) -> DataFrame:
        """One row per domain: its rows, its shift, what was corrected, and its estimated error."""
        table = self.searchResult.require_fitted_model("domains").domain_table
        return decode_domain_column(convert_to_spark_frame(table), self.searchResult.domain_type)

    @property
    def coefficientTable(self) -> DataFrame:
        """One row per domain and feature, and with more than two classes per `class`.

        `standardized` is the `coefficient` times the feature's standard deviation on the labeled rows.
        """
        return build_coefficients_frame(self.searchResult)

    @property
    def thresholdMetrics(self) -> DataFrame:
        """A classifier's held-out `precision`, `recall`, `f1` and `errorRate`, with one row per `threshold`.

        With two classes they are those of the rare `class`, or of class 1 if neither is rare, under `setThreshold`.
        With more, they are those of each `class` against the others.
        `basis` names the labels that they are measured on: the source's, or those of the `domain`.
        """
        return build_threshold_frame(self.searchResult)

    def modelFor(self, domain: Any) -> Any:
        """Return the S2Net model of the domain with this value. Without `domainCol`, the single target is None."""
        result = self.searchResult
        if result.domain_type is None:
            if domain is not None:
                raise InputError("This model has one target: use bestModel, or fit again with domainCol.")
            return result.best
        model = result.require_stored_model("modelFor")
        if keys := find_matching_keys(model, result.domain_type, domain):
            return forward_columns(self, result.build_stage(model.get_predictor(keys[0])))
        if self.getHandleInvalid() == "keep":
            return forward_columns(self, result.best)
        raise InputError(
            f"The model has no domain {domain!r}: it has {format_name_list(model.keys)}. "
            "Call adapt() on that domain's rows."
        )

    def adapt(self, rows: DataFrame, reset: bool = False) -> Self:
        """Return a new model in which the domains of `rows` are added or updated. `rows` need no label column.

        An update retains the information from the domain's earlier labels, unless the instrument has changed.
        With `reset`, the domain is rebuilt from `rows` alone. Without `domainCol`, all rows belong to the one target.
        """
        model, best = require_adaptable(self.searchResult), forward_columns(self, self.searchResult.best)
        domain_col = (
            self._get_required(self.domainCol) if self.searchResult.domain_type else self.getDomainCol()
        )
        require_domains_for_pairs(self.getPairCol(), domain_col)
        inputs = InputColumns(
            best.getFeaturesCol(),
            best.getLabelCol(),
            model.source.family,
            best.getUnlabeledCol(),
            best.getWeightCol(),
            offset=best.getOffsetCol() if isinstance(best, HasOffsetCol) else None,
            validation=self.getValidationIndicatorCol(),
            reads_validation_labels=True,
            group=get_group_column(self, rows),
            domain=domain_col,
            pair=self.getPairCol(),
            known_domains=tuple(model.keys),
            seed=self.getSeed(),
            keeps_corrupt_rows=self.getKeepCorruptRows(),
        )
        inputs, rows = drop_absent_inputs(inputs, _require_batch(rows, "adapt"))
        with report_progress(rows.sparkSession, "adapt") as progress:
            result = adapt_domains(
                self, self.searchResult, Domains.from_frame(rows, inputs), progress, reset=reset
            )
        adapted_model = self.copy()
        adapted_model._result = result
        return adapted_model

    def evaluate(self, rows: DataFrame) -> DataFrame:
        """Return one row per domain, with the errors on its labeled `rows`. Training rows give optimistic errors.

        Regression has `rmse`, `mae`, `bias` and `r2`, and Poisson regression also `deviance`.
        Classification has `errorRate`, `auc`, `logLoss`, `precision`, `recall`, `f1` and `areaUnderPR`.
        With two classes, the last four describe the `class` of `thresholdMetrics`.
        """
        return build_metrics_frame(self, self.searchResult, _require_batch(rows, "evaluate"))

    def suggest(self, rows: DataFrame, n: int, perDomain: bool = False) -> DataFrame:
        """Return the `n` unlabeled rows whose labels would reduce the error most, with all their columns, best first.

        They are allocated to the domains that gain most or, with `perDomain`, `n` to each. Corrupt rows, replicates
        of a suggested sample, and samples whose labels trained the model are excluded.
        """
        return suggest_rows(self, self.searchResult, _require_batch(rows, "suggest"), n, perDomain)

    def drift(self, rows: DataFrame) -> DataFrame:
        """Return one row per domain: how `rows` differ from those it was adapted to, and whether it has `drifted`."""
        return build_drift_frame(self, self.searchResult, _require_batch(rows, "drift"))

    def prependExplanation(self, text: str) -> None:
        """Insert `text` before `summary.explanation`, which the report shows and the saved model keeps."""
        summary = replace(self.summary, explanation=text + self.summary.explanation)
        self._result = replace(self.searchResult, summary=summary)

    def getThreshold(self) -> float:
        return self._require_classifier().getThreshold()

    def setThreshold(self, value: float) -> Self:
        """Set the probability above which every domain predicts class 1. As in Spark, this unsets `thresholds`."""
        return self._set_thresholds(threshold=value, thresholds=None)

    def getThresholds(self) -> list[float] | None:
        return self._require_classifier().getThresholds()

    def setThresholds(self, value: list[float] | None) -> Self:
        """Set one threshold per class. The class with the largest probability / threshold is predicted."""
        return self._set_thresholds(threshold=None, thresholds=value)

    def toSparkModel(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return the target's model as an MLlib model. It is saved to `path`, which Spark Connect requires."""
        if self.searchResult.domain_type is not None:
            raise InputError(
                "This model has coefficients for each domain. Call modelFor(domain).toSparkModel()."
            )
        return forward_columns(self, self.searchResult.best).toSparkModel(path)

    def toHtml(self, featureNames: Sequence[str] | None = None, rows: DataFrame | None = None) -> str:
        """Return a self-contained HTML report on the model. It requires the `plot` extra.

        If `rows` are given, the report lists those with a novelty above 1.
        """
        require_matplotlib()
        from s2spark.report.page import render_html  # deferred: matplotlib is optional and slow to import

        return render_html(self, featureNames, rows)

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        """Return a copy, with `extra` also applied to the best model."""
        copied = super().copy(extra)
        if self._result is not None:
            copied._result = replace(self._result, best=self._result.best.copy(extra))
        return copied

    def _repr_html_(self) -> str | None:
        return self.toHtml() if self._result and find_spec("matplotlib") else None

    def _require_classifier(self) -> S2NetClassificationModel:
        if not isinstance(best := self.searchResult.best, S2NetClassificationModel):
            raise InputError("Thresholds apply only to classification, and this is a regression model.")
        return best

    def _set_thresholds(self, **thresholds: Any) -> Self:
        best = self._require_classifier().copy().setParams(**thresholds)
        best._resolve_thresholds()  # raises if the threshold count differs from the class count
        self._result = replace(self.searchResult, best=best)
        return self

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return add_predictions(self, self.searchResult, dataset)

    def _get_state(self) -> dict[str, Any]:
        return SEARCH_RESULT.encode(self._result) if self._result else {}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        model = cls()
        model._result = SEARCH_RESULT.decode(state) if state else None
        return model

    @classmethod
    def _from_result(cls, result: SearchResult) -> Self:
        best = result.best
        model = cls(
            **{
                name: best.getOrDefault(name)
                for name in COLUMN_PARAMS
                if best.hasParam(name) and best.isSet(name)
            }
        )
        model._result = result
        return model


def _require_batch(rows: DataFrame, operation: str) -> DataFrame:
    """Return `rows`, or raise an InputError that names `operation` if they are a stream."""
    if rows.isStreaming:
        raise InputError(
            f"{operation} does not support a streaming DataFrame. Call it inside writeStream.foreachBatch."
        )
    return rows
