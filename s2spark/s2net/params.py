"""The Params of the s2net estimators, which their models also have."""

from __future__ import annotations

import math
from typing import Any, Self

from pyspark.ml.param import TypeConverters

from s2spark.core.fitting.workload import SVD_SOLVERS
from s2spark.core.objective.families import REGRESSION_FAMILIES, Binomial, Family, Gaussian
from s2spark.core.objective.settings import FRAMES, PROJECTIONS, Penalties, Settings
from s2spark.exceptions import InputError
from s2spark.params import (
    HasFeaturesCol,
    HasLabelCol,
    HasPredictionCol,
    HasProbabilityCol,
    HasRawPredictionCol,
    HasUnlabeledCol,
    HasWeightCol,
    KeywordParams,
    declare_param,
    require_at_least,
    require_integer,
    require_one_of,
    to_fraction,
)


def _to_finite_float(value: Any) -> float:
    if math.isinf(number := require_at_least(0)(value)):
        raise InputError("must be finite.")
    return number


def _to_thresholds(value: Any) -> list[float]:
    thresholds = [_to_finite_float(threshold) for threshold in TypeConverters.toListFloat(value)]
    if len(thresholds) < 2 or thresholds.count(0) > 1:
        raise InputError("must have a number for each class, of which at most one is 0.")
    return thresholds


class HasOffsetCol(KeywordParams):
    offsetCol = declare_param(
        "for counts, a column with the logarithm of each row's exposure.", TypeConverters.toString
    )

    def getOffsetCol(self) -> str | None:
        return self._get_optional_param(self.offsetCol)

    def setOffsetCol(self, value: str | None) -> Self:
        return self.setParams(offsetCol=value)


class Columns(HasFeaturesCol, HasLabelCol, HasUnlabeledCol, HasWeightCol, HasPredictionCol):
    """The columns of a regressor."""


class ClassifierColumns(Columns, HasProbabilityCol, HasRawPredictionCol):
    """The columns of a classifier."""


class S2NetParams(Columns):
    lambda1 = declare_param("the weight λ1 of the L1 penalty.", _to_finite_float, default=0.0)
    lambda2 = declare_param("the weight λ2 of the squared L2 penalty.", _to_finite_float, default=0.01)
    gamma1 = declare_param(
        "γ1, the weight of the unlabeled term. 0 gives the supervised elastic net.",
        _to_finite_float,
        default=0.1,
    )
    gamma2 = declare_param(
        "γ2, the σ² above which the unlabeled rows' covariance is discounted. It may be infinite.",
        require_at_least(0),
        default=100.0,
    )
    gamma3 = declare_param(
        "γ3, how strongly the unlabeled rows' mean prediction is shrunk to the mean label.",
        _to_finite_float,
        default=0.0,
    )
    frame = declare_param(
        "how the unlabeled rows are transformed: 'extjt' or 'jt'.",
        require_one_of(*FRAMES),
        default=Settings.frame,
    )
    projection = declare_param(
        "whether to remove the mean shift's component along the loss gradient: 'never', 'always' or 'auto'.",
        require_one_of(*PROJECTIONS),
        default=Settings.projection,
    )
    fitIntercept = declare_param(
        "whether to center the features and fit an intercept.",
        TypeConverters.toBoolean,
        default=Settings.fit_intercept,
    )
    standardization = declare_param(
        "whether to scale the features by the labeled rows' standard deviation.",
        TypeConverters.toBoolean,
        default=Settings.standardization,
    )
    maxIter = declare_param(
        "the maximum number of iterations of one fit.", require_integer(1), default=Settings.max_iter
    )
    tol = declare_param(
        "the tolerance on the relative gap between the objective and its optimum.",
        _to_finite_float,
        default=Settings.tol,
    )
    svdSolver = declare_param(
        "where the unlabeled SVD runs: 'auto', 'rowmatrix' or 'local'.",
        require_one_of(*SVD_SOLVERS),
        default="auto",
    )
    svdRank = declare_param(
        "the number of leading singular vectors to weight individually. If unset, the SVD is exact.",
        require_integer(1),
    )

    def getLambda1(self) -> float:
        return self.getOrDefault(self.lambda1)

    def setLambda1(self, value: float) -> Self:
        return self.setParams(lambda1=value)

    def getLambda2(self) -> float:
        return self.getOrDefault(self.lambda2)

    def setLambda2(self, value: float) -> Self:
        return self.setParams(lambda2=value)

    def getGamma1(self) -> float:
        return self.getOrDefault(self.gamma1)

    def setGamma1(self, value: float) -> Self:
        return self.setParams(gamma1=value)

    def getGamma2(self) -> float:
        return self.getOrDefault(self.gamma2)

    def setGamma2(self, value: float) -> Self:
        return self.setParams(gamma2=value)

    def getGamma3(self) -> float:
        return self.getOrDefault(self.gamma3)

    def setGamma3(self, value: float) -> Self:
        return self.setParams(gamma3=value)

    def getFrame(self) -> str:
        return self.getOrDefault(self.frame)

    def setFrame(self, value: str) -> Self:
        return self.setParams(frame=value)

    def getProjection(self) -> str:
        return self.getOrDefault(self.projection)

    def setProjection(self, value: str) -> Self:
        return self.setParams(projection=value)

    def getFitIntercept(self) -> bool:
        return self.getOrDefault(self.fitIntercept)

    def setFitIntercept(self, value: bool) -> Self:
        return self.setParams(fitIntercept=value)

    def getStandardization(self) -> bool:
        return self.getOrDefault(self.standardization)

    def setStandardization(self, value: bool) -> Self:
        return self.setParams(standardization=value)

    def getMaxIter(self) -> int:
        return self.getOrDefault(self.maxIter)

    def setMaxIter(self, value: int) -> Self:
        return self.setParams(maxIter=value)

    def getTol(self) -> float:
        return self.getOrDefault(self.tol)

    def setTol(self, value: float) -> Self:
        return self.setParams(tol=value)

    def getSvdSolver(self) -> str:
        return self.getOrDefault(self.svdSolver)

    def setSvdSolver(self, value: str) -> Self:
        return self.setParams(svdSolver=value)

    def getSvdRank(self) -> int | None:
        return self._get_optional_param(self.svdRank)

    def setSvdRank(self, value: int | None) -> Self:
        return self.setParams(svdRank=value)

    @property
    def _family(self) -> Family:
        """The family, before the class count is known from the labels."""
        raise NotImplementedError

    def _get_settings(self) -> Settings:
        return Settings(
            self.getFrame(),
            self.getProjection(),
            self.getFitIntercept(),
            self.getStandardization(),
            self.getSvdRank(),
            self.getMaxIter(),
            self.getTol(),
        )

    def _get_penalties(self) -> dict[str, float]:
        return {name: self.getOrDefault(name) for name in Penalties._fields}


class S2NetRegressorParams(S2NetParams, HasOffsetCol):
    family = declare_param(
        f"the distribution of the label, one of {', '.join(map(repr, REGRESSION_FAMILIES))}.",
        require_one_of(*REGRESSION_FAMILIES),
        default=Gaussian.name,
    )

    @property
    def _family(self) -> Family:
        return REGRESSION_FAMILIES[self.getFamily()]

    def getFamily(self) -> str:
        return self.getOrDefault(self.family)

    def setFamily(self, value: str) -> Self:
        return self.setParams(family=value)


class S2NetClassifierParams(S2NetParams, ClassifierColumns):
    threshold = declare_param(
        "the probability of class 1 above which it is predicted.", to_fraction, default=0.5
    )
    thresholds = declare_param(
        "a divisor of each class's probability. The class with the largest ratio is predicted. It overrides threshold.",
        _to_thresholds,
    )

    @property
    def _family(self) -> Family:
        return Binomial()

    def getThresholds(self) -> list[float] | None:
        return self._get_optional_param(self.thresholds)

    def setThresholds(self, value: list[float] | None) -> Self:
        return self.setParams(thresholds=value)

    def getThreshold(self) -> float:
        return self.getOrDefault(self.threshold)

    def setThreshold(self, value: float) -> Self:
        return self.setParams(threshold=value)
