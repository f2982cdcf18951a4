"""The Params of `S2NetSearch`, which its model shares."""

from __future__ import annotations

from typing import Any, Self, TypeVar

from pyspark.ml.param import Param, TypeConverters

from s2spark.core.adaptation import SHIFTS
from s2spark.core.diagnostics.intervals import validate_coverage
from s2spark.core.model_selection.samplers import SAMPLERS
from s2spark.core.model_selection.selectors import SELECTORS
from s2spark.exceptions import InputError
from s2spark.params import (
    HasGroupCol,
    HasSeed,
    HasValidationIndicatorCol,
    KeywordParams,
    declare_param,
    require_instance,
    require_integer,
    require_one_of,
    to_fold_count,
    to_param_maps,
)
from s2spark.s2net.estimator import S2NetEstimator
from s2spark.s2net.params import ClassifierColumns, HasOffsetCol, S2NetParams

Stage = TypeVar("Stage", bound=S2NetParams)
COLUMN_PARAMS = tuple(
    column_param.name for column_param in [*ClassifierColumns().params, *HasOffsetCol().params]
)


def _to_coverage(value: Any) -> float:
    return validate_coverage(TypeConverters.toFloat(value))


class DiagnosticColumns(KeywordParams):
    lowerCol = declare_param(
        "the column for the lower bound of each row's prediction interval.", TypeConverters.toString
    )
    upperCol = declare_param(
        "the column for the upper bound of each row's prediction interval.", TypeConverters.toString
    )
    coverage = declare_param(
        "the fraction of labels that the intervals should contain.", _to_coverage, default=0.9
    )
    noveltyCol = declare_param(
        "the column for each row's distance from its model's training rows. Above 1, the prediction is unreliable.",
        TypeConverters.toString,
    )
    contributionsCol = declare_param(
        "the column for a vector of coefficient × (feature − its labeled mean). Beyond two classes, the coefficients "
        "are the predicted class's.",
        TypeConverters.toString,
    )

    def getLowerCol(self) -> str | None:
        return self._get_optional_param(self.lowerCol)

    def setLowerCol(self, value: str | None) -> Self:
        return self.setParams(lowerCol=value)

    def getUpperCol(self) -> str | None:
        return self._get_optional_param(self.upperCol)

    def setUpperCol(self, value: str | None) -> Self:
        return self.setParams(upperCol=value)

    def getCoverage(self) -> float:
        return self.getOrDefault(self.coverage)

    def setCoverage(self, value: float) -> Self:
        return self.setParams(coverage=value)

    def getNoveltyCol(self) -> str | None:
        return self._get_optional_param(self.noveltyCol)

    def setNoveltyCol(self, value: str | None) -> Self:
        return self.setParams(noveltyCol=value)

    def getContributionsCol(self) -> str | None:
        return self._get_optional_param(self.contributionsCol)

    def setContributionsCol(self, value: str | None) -> Self:
        return self.setParams(contributionsCol=value)


class SearchParams(
    ClassifierColumns, DiagnosticColumns, HasOffsetCol, HasGroupCol, HasValidationIndicatorCol, HasSeed
):
    estimator: Param[S2NetEstimator] = declare_param(
        "the S2NetRegressor or S2NetClassifier to tune.", require_instance(S2NetEstimator)
    )
    estimatorParamMaps = declare_param(
        "the candidates. If unset, a grid is derived from the data.", to_param_maps
    )
    numSamples = declare_param(
        "the number of candidates to sample instead of the whole grid.", require_integer(1)
    )
    sampler = declare_param(
        "how numSamples candidates are drawn: 'random', or 'bayes' for Bayesian optimization.",
        require_one_of(*SAMPLERS),
        default="random",
    )
    selector = declare_param(
        f"the selection rule: {', '.join(SELECTORS)}.", require_one_of(*SELECTORS), default="auto"
    )
    numFolds = declare_param(
        "the number of cross-validation folds. With 0, TRI and ADJ use the training error.",
        to_fold_count,
        default=5,
    )
    foldCol = declare_param(
        "a column with each labeled row's fold, from 0 to numFolds − 1.", TypeConverters.toString
    )
    fitOffset = declare_param(
        "whether validation rows may also move the intercept.", TypeConverters.toBoolean, default=True
    )
    keepCorruptRows = declare_param(
        "whether to keep rows with values that look corrupt, such as −999.",
        TypeConverters.toBoolean,
        default=False,
    )
    domainCol = declare_param(
        "a column of any type, such as an instrument or a site. Each of its values gets its own model.",
        TypeConverters.toString,
    )
    pairCol = declare_param(
        "a column of any type. Rows of different domains that share a value are one sample: a transfer standard.",
        TypeConverters.toString,
    )
    shift = declare_param(
        "how the target differs: by its 'measurement', by its 'population', or 'auto' to weigh the two.",
        require_one_of(*SHIFTS),
        default="auto",
    )
    handleInvalid = declare_param(
        "how to score an unknown domain: raise an 'error', or 'keep' its rows and use the source's model.",
        require_one_of("error", "keep"),
        default="error",
    )

    def getEstimator(self) -> S2NetEstimator | None:
        return self._get_optional_param(self.estimator)

    def setEstimator(self, value: S2NetEstimator | None) -> Self:
        return self.setParams(estimator=value)

    def getEstimatorParamMaps(self) -> list[dict[Param, Any]] | None:
        return self._get_optional_param(self.estimatorParamMaps)

    def setEstimatorParamMaps(self, value: list[dict[Param, Any]] | None) -> Self:
        return self.setParams(estimatorParamMaps=value)

    def getNumSamples(self) -> int | None:
        return self._get_optional_param(self.numSamples)

    def setNumSamples(self, value: int | None) -> Self:
        return self.setParams(numSamples=value)

    def getSampler(self) -> str:
        return self.getOrDefault(self.sampler)

    def setSampler(self, value: str) -> Self:
        return self.setParams(sampler=value)

    def getSelector(self) -> str:
        return self.getOrDefault(self.selector)

    def setSelector(self, value: str) -> Self:
        return self.setParams(selector=value)

    def getNumFolds(self) -> int:
        return self.getOrDefault(self.numFolds)

    def setNumFolds(self, value: int) -> Self:
        return self.setParams(numFolds=value)

    def getFoldCol(self) -> str | None:
        return self._get_optional_param(self.foldCol)

    def setFoldCol(self, value: str | None) -> Self:
        return self.setParams(foldCol=value)

    def getFitOffset(self) -> bool:
        return self.getOrDefault(self.fitOffset)

    def setFitOffset(self, value: bool) -> Self:
        return self.setParams(fitOffset=value)

    def getKeepCorruptRows(self) -> bool:
        return self.getOrDefault(self.keepCorruptRows)

    def setKeepCorruptRows(self, value: bool) -> Self:
        return self.setParams(keepCorruptRows=value)

    def getDomainCol(self) -> str | None:
        return self._get_optional_param(self.domainCol)

    def setDomainCol(self, value: str | None) -> Self:
        return self.setParams(domainCol=value)

    def getPairCol(self) -> str | None:
        return self._get_optional_param(self.pairCol)

    def setPairCol(self, value: str | None) -> Self:
        return self.setParams(pairCol=value)

    def getShift(self) -> str:
        return self.getOrDefault(self.shift)

    def setShift(self, value: str) -> Self:
        return self.setParams(shift=value)

    def getHandleInvalid(self) -> str:
        return self.getOrDefault(self.handleInvalid)

    def setHandleInvalid(self, value: str) -> Self:
        return self.setParams(handleInvalid=value)

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        """Return a copy, with `extra` also applied to the estimator."""
        copied = super().copy(extra)
        if (estimator := copied.getEstimator()) is not None:
            copied.setEstimator(estimator.copy(extra))
        return copied


def require_domains_for_pairs(pair_col: str | None, domain_col: str | None) -> None:
    if pair_col and not domain_col:
        raise InputError(
            "pairCol needs domainCol, which identifies each row's instrument. Set domainCol, or unset pairCol."
        )


def forward_columns(search_params: SearchParams, stage: Stage) -> Stage:
    """Return a copy of `stage` with the column Params that are set on `search_params`."""
    names = [name for name in COLUMN_PARAMS if search_params.isSet(name) and stage.hasParam(name)]
    return stage.copy().setParams(**{name: search_params.getOrDefault(name) for name in names})
