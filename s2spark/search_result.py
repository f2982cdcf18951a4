"""The state of an S2NetSearchModel, and its saved keys. The report reads it, so it imports nothing from `tuning`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql.types import DataType, StructField

from s2spark.classification import S2NetClassificationModel
from s2spark.core.arrays import Array
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.core.objective.families import Family
from s2spark.core.objective.settings import Penalties
from s2spark.exceptions import InputError, format_count, format_name_list
from s2spark.model import FittedModel
from s2spark.model.schema import FITTED_MODEL
from s2spark.model.serialization import Codec, Field, allow_none, define_schema
from s2spark.s2net.model import S2NetModel, S2NetSummary

# The Params that name a search model's output columns.
PREDICTION_PARAMS = ("predictionCol", "probabilityCol", "rawPredictionCol")
DIAGNOSTIC_PARAMS = ("lowerCol", "upperCol", "noveltyCol", "contributionsCol")


@dataclass(frozen=True)
class S2NetSearchSummary(S2NetSummary):
    """The chosen model's summary, and how it was chosen. `str` formats it as a few sentences."""

    numValidation: int
    numCandidates: int
    selector: str
    offset: float  # the intercept correction fitted on the validation rows
    explanation: str
    numSetAside: int = 0  # the count of corrupt unlabeled rows, which `numUnlabeled` excludes
    corruptFeatures: tuple[str, ...] = ()  # the features in which the excluded rows are outliers
    numDomains: int = 0  # 0 without a domain column

    def __str__(self) -> str:
        candidates = format_count(self.numCandidates, "candidate")
        text = (
            f'Selector "{self.selector}" chose among {candidates}, with {self.numLabeled:,} '
            f"labeled rows and {self.numUnlabeled:,} unlabeled"
        )
        if self.numValidation:
            text += f", {self.numValidation:,} of them with a label for validation"
        if self.svdSolver:
            text += f" (SVD: {self.svdSolver})"
        if self.numSetAside:
            text += (
                f". Excluded {format_count(self.numSetAside, 'unlabeled row')} with corrupt values "
                f"in {format_name_list(self.corruptFeatures)}"
            )
        return f"{text}. {self.explanation}"


@dataclass(frozen=True)
class SearchResult:
    """The fitted state of a search: its selected model, every candidate's scores, and the model of each domain."""

    best: S2NetModel  # the target model, or the source model if there are domains
    summary: S2NetSearchSummary
    varied_params: list[str]  # names of the non-penalty Params that vary between candidates
    results: pd.DataFrame  # one row per candidate
    coefficients: Array  # shape (candidate count, output count, len(features))
    intercepts: Array  # shape (candidate count, output count)
    # One row per feature: index, name, and mean and standard deviation over the labeled and the unlabeled rows.
    features: pd.DataFrame
    # The model as saved, without the thresholds of `best`. None for saved format 1.
    stored_model: FittedModel | None
    domain_type: DataType | None = None  # None for a single target
    # True after `adapt`, whose input rows are not reflected in `results` and `features`.
    is_adapted: bool = False

    @property
    def fitted_model(self) -> FittedModel | None:
        """The result of `require_fitted_model`, or None for a model in saved format 1."""
        return None if self.stored_model is None else self.require_fitted_model("the report")

    @property
    def has_domains(self) -> bool:
        return self.domain_type is not None

    @property
    def family(self) -> Family:
        return self.best._family

    @property
    def positions(self) -> Array:
        """The index of each of `features` in the input vector."""
        return self.features["position"].to_numpy()

    @property
    def feature_names(self) -> list[str]:
        """The name of each of `features`, or "feature <position>" if it has none."""
        pairs = zip(self.features["name"], self.positions, strict=True)
        return [name or f"feature {position}" for name, position in pairs]

    @property
    def class_names(self) -> list[str]:
        """The name of each class, or its index if it has none. Empty for regression."""
        if not isinstance(self.best, S2NetClassificationModel):
            return []
        names = self.best._class_names
        return [names[index] if index < len(names) else str(index) for index in range(self.best.numClasses)]

    @property
    def best_predictor(self) -> LinearPredictor:
        """The coefficients of `best` on `features`, and its intercepts."""
        predictor = self.best._predictor
        return LinearPredictor(predictor.coefficients[:, self.positions], predictor.intercepts)

    @property
    def best_params(self) -> dict[str, Any]:
        """The penalties of `best`, and its value of each of `varied_params`, by name."""
        names = [*Penalties._fields, *self.varied_params]
        return {name: self.best._get_optional_param(self.best.getParam(name)) for name in names}

    def require_stored_model(self, operation: str) -> FittedModel:
        """Return `stored_model`, or raise an InputError that names `operation` if the model is in format 1."""
        if self.stored_model is None:
            raise InputError(
                f"This model lacks the summaries that {operation} needs: it was saved by an earlier release. Refit it."
            )
        return self.stored_model

    def require_fitted_model(self, operation: str) -> FittedModel:
        """Return `require_stored_model` with the input vector and the thresholds of `best`."""
        input_mask = np.zeros(self.best.numFeatures, bool)
        input_mask[self.positions] = True
        model = replace(self.require_stored_model(operation), input_mask=input_mask)
        if isinstance(self.best, S2NetClassificationModel):
            return model.apply_thresholds(self.best._resolve_thresholds())
        return model

    def build_stage(self, predictor: LinearPredictor) -> S2NetModel:
        """Return a copy of `best` that uses `predictor`, whose coefficients are those of `features`."""
        stage = self.best.copy()
        stage._predictor = predictor.expand_features(self.positions, self.best.numFeatures)
        return stage


class SearchStage(Protocol):
    """The members of S2NetSearchModel that the report uses. Importing that class would form a cycle."""

    @property
    def searchResult(self) -> SearchResult: ...

    def getFeaturesCol(self) -> str: ...

    def getDomainCol(self) -> str | None: ...

    def copy(self) -> Self: ...

    def setParams(self, **params: Any) -> Self: ...

    def transform(self, dataset: DataFrame) -> DataFrame: ...


def build_temporary_outputs(prefix: str) -> dict[str, Any]:
    """Return Params that unset the diagnostic columns, and name the others with `prefix` to avoid collisions."""
    return {name: f"{prefix}_{name}" for name in PREDICTION_PARAMS} | dict.fromkeys(DIAGNOSTIC_PARAMS)


_DATA_TYPE: Codec[DataType] = Codec(
    lambda data_type: StructField("domain", data_type).jsonValue(),
    lambda saved: StructField.fromJson(saved).dataType,
)


def _build_search_summary(field: Field[S2NetSearchSummary]) -> S2NetSearchSummary:
    return S2NetSearchSummary(
        numLabeled=field("numLabeled", lambda summary: summary.numLabeled),
        numUnlabeled=field("numUnlabeled", lambda summary: summary.numUnlabeled),
        objective=field("objective", lambda summary: summary.objective),
        iterations=field("iterations", lambda summary: summary.iterations),
        converged=field("converged", lambda summary: summary.converged),
        svdSolver=field("svdSolver", lambda summary: summary.svdSolver),
        passes=field("passes", lambda summary: summary.passes),
        plan=field("plan", lambda summary: summary.plan),
        numValidation=field("numValidation", lambda summary: summary.numValidation),
        numCandidates=field("numCandidates", lambda summary: summary.numCandidates),
        selector=field("selector", lambda summary: summary.selector),
        offset=field("offset", lambda summary: summary.offset),
        explanation=field("explanation", lambda summary: summary.explanation),
        numSetAside=field("numSetAside", lambda summary: summary.numSetAside),
        corruptFeatures=field("corruptFeatures", lambda summary: summary.corruptFeatures),
        numDomains=field("numDomains", lambda summary: summary.numDomains),
    )


SEARCH_SUMMARY = define_schema(_build_search_summary)


def _build_search_result(field: Field[SearchResult]) -> SearchResult:
    return SearchResult(
        best=field("best", lambda result: result.best),
        summary=field("summary", lambda result: result.summary, SEARCH_SUMMARY),
        varied_params=field("varied", lambda result: result.varied_params),
        results=field("results", lambda result: result.results),
        coefficients=field("coefficients", lambda result: result.coefficients),
        intercepts=field("intercepts", lambda result: result.intercepts),
        features=field("features", lambda result: result.features),
        domain_type=field("domainType", lambda result: result.domain_type, allow_none(_DATA_TYPE)),
        is_adapted=field("isAdapted", lambda result: result.is_adapted),
        stored_model=field("fleet", lambda result: result.stored_model, allow_none(FITTED_MODEL)),
    )


SEARCH_RESULT = define_schema(_build_search_result)
