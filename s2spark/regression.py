"""The semi-supervised elastic net for regression."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from pyspark.ml.regression import GeneralizedLinearRegressionModel, LinearRegressionModel
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from s2spark.core.objective.families import OFFSET_FAMILY_SETTINGS
from s2spark.exceptions import InputError
from s2spark.params import get_keyword_arguments
from s2spark.s2net.estimator import S2NetEstimator
from s2spark.s2net.model import FeatureVector, S2NetModel
from s2spark.s2net.params import S2NetRegressorParams
from s2spark.spark.columns import select_numeric
from s2spark.spark.input_columns import InputColumns


class _SparkLink(NamedTuple):
    """The Spark equivalents of a link function: its inverse in SQL, and an MLlib model that applies it."""

    invert: Callable[[Column], Column]
    model_class: Any
    model_params: dict[str, Any]


_SPARK_LINKS = {
    "identity": _SparkLink(lambda margin: margin, LinearRegressionModel, {}),
    "log": _SparkLink(F.exp, GeneralizedLinearRegressionModel, {"family": "poisson", "link": "log"}),
}


class S2NetRegressionModel(S2NetModel[Any], S2NetRegressorParams):
    """A fitted `S2NetRegressor`. It predicts η = intercept + features · coefficients, or e^(η + offset) for counts."""

    def predict(self, value: FeatureVector, offset: float | None = None) -> float:
        if offset is None and self.getOffsetCol():
            raise InputError(
                "This model was fitted with an offsetCol. Pass offset=, the logarithm of the exposure."
            )
        return float(self._family.compute_mean(self._compute_margins(value) + (offset or 0.0))[0])

    def _get_spark_equivalent(self) -> tuple[Any, dict[str, Any]]:
        _, model_class, params = _SPARK_LINKS[self._family.link]
        return model_class, params | ({"offsetCol": name} if (name := self.getOffsetCol()) else {})

    def _build_output_columns(self, dataset: DataFrame, margin: Column) -> dict[str, Column]:
        if name := self.getOffsetCol():
            margin = margin + select_numeric(dataset, name, "offsetCol")
        return {"predictionCol": _SPARK_LINKS[self._family.link].invert(F.nanvl(margin, F.lit(None)))}


class S2NetRegressor(S2NetEstimator[S2NetRegressionModel], S2NetRegressorParams):
    """Minimizes, over β and b,

        mean_L (y − b − Z β)² / 2  +  γ1 · mean_U (T β)² / 2  +  λ1 ‖β‖₁  +  λ2 ‖β‖₂²

    Z holds the standardized labeled rows. T holds the unlabeled rows, with their covariance discounted by γ2
    and their mean scaled by γ3. A row is unlabeled when its label is null or NaN.

    With family="poisson", the two losses are e^η − yη at η = b + Z β + offset, and e^η − ȳη at η = log ȳ + T β.

    With γ1 = 0 the linear model is scikit-learn's ElasticNet on Z, with alpha = λ1 + 2 λ2 and
    l1_ratio = λ1 / alpha. docs/model.md defines T and maps the names to glmnet's, MLlib's and R s2net's.
    To tune the penalties, use `S2NetSearch`.

    >>> rows = spark.createDataFrame([([0.0], 1.0), ([1.0], 3.0), ([5.0], None)], ["features", "label"])
    >>> round(S2NetRegressor(lambda2=0).fit(rows).predict([2.0]), 3)
    5.0
    """

    _model_class = S2NetRegressionModel

    def __init__(
        self,
        *,
        family: str | None = None,
        lambda1: float | None = None,
        lambda2: float | None = None,
        gamma1: float | None = None,
        gamma2: float | None = None,
        gamma3: float | None = None,
        frame: str | None = None,
        projection: str | None = None,
        fitIntercept: bool | None = None,
        standardization: bool | None = None,
        maxIter: int | None = None,
        tol: float | None = None,
        svdSolver: str | None = None,
        svdRank: int | None = None,
        featuresCol: str | None = None,
        labelCol: str | None = None,
        unlabeledCol: str | None = None,
        weightCol: str | None = None,
        offsetCol: str | None = None,
        predictionCol: str | None = None,
    ) -> None:
        super().__init__(**get_keyword_arguments(locals()))

    def _get_input_columns(self) -> InputColumns:
        if self.getOffsetCol() and not self._family.takes_offsets:
            raise InputError(
                f"offsetCol is for {OFFSET_FAMILY_SETTINGS}. For a linear model, subtract it from the label."
            )
        return replace(super()._get_input_columns(), offset=self.getOffsetCol())
