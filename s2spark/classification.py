"""The semi-supervised elastic net for classification."""

from __future__ import annotations

from typing import Any

import numpy as np
from pyspark.ml.classification import LogisticRegressionModel
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import DenseMatrix, DenseVector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from scipy import special

from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.model.thresholds import classify_margins, compute_log_thresholds, resolve_thresholds
from s2spark.params import get_keyword_arguments
from s2spark.s2net.estimator import S2NetEstimator
from s2spark.s2net.model import FeatureVector, S2NetModel, S2NetSummary
from s2spark.s2net.params import S2NetClassifierParams
from s2spark.spark.columns import ONE_VS_REST_LABEL, UNKNOWN
from s2spark.spark.vectors import FeaturesColumn


class S2NetClassificationModel(S2NetModel[LogisticRegressionModel], S2NetClassifierParams):
    """A fitted `S2NetClassifier`.

    With two classes, the log-odds of class 1 are intercept + features · coefficients. With more, the probabilities
    are the softmax of interceptVector + coefficientMatrix · features.
    """

    @property
    def numClasses(self) -> int:
        return max(self._predictor.outputs, 2)

    @property
    def coefficientMatrix(self) -> DenseMatrix:
        """The coefficients, with one row per class. As in Spark, a binary model has a single row."""
        coefficients = self._predictor.coefficients
        return DenseMatrix(len(coefficients), self.numFeatures, coefficients.flatten(), isTransposed=True)

    @property
    def interceptVector(self) -> DenseVector:
        return DenseVector(self._predictor.intercepts.copy())

    def predictRaw(self, value: FeatureVector) -> DenseVector:
        margins = self._compute_margins(value)
        return DenseVector(margins if self.numClasses > 2 else np.append(-margins, margins))

    def predictProbability(self, value: FeatureVector) -> DenseVector:
        raw_prediction = self.predictRaw(value).toArray()
        return DenseVector(
            special.softmax(raw_prediction) if self.numClasses > 2 else special.expit(raw_prediction)
        )

    def predict(self, value: FeatureVector) -> float:
        return float(classify_margins(self._compute_margins(value)[None], self._resolve_thresholds())[0])

    def _resolve_thresholds(self) -> list[float]:
        return resolve_thresholds(self.getThreshold(), self.getThresholds(), self.numClasses)

    def _get_spark_equivalent(self) -> tuple[type[LogisticRegressionModel], dict[str, Any]]:
        thresholds = self._resolve_thresholds()
        if self.numClasses > 2:
            return LogisticRegressionModel, {"thresholds": thresholds} if self.getThresholds() else {}
        return LogisticRegressionModel, {"threshold": thresholds[1] / sum(thresholds)}

    def _build_output_columns(self, dataset: DataFrame, margin: Column) -> dict[str, Column]:
        """Return each output column by the name of its Param. They are null where `margin` is null or NaN."""
        log_thresholds = compute_log_thresholds(self._resolve_thresholds()).tolist()
        class_count = self.numClasses
        if class_count == 2:
            is_valid, positive_probability = ~F.isnan(margin) & margin.isNotNull(), 1 / (1 + F.exp(-margin))
            raw_prediction = F.array(-margin, margin)
            probability = F.array(1 - positive_probability, positive_probability)
            prediction = margin > log_thresholds[0]
        else:
            is_valid, raw_prediction = ~F.isnan(margin[0]) & margin[0].isNotNull(), margin
            exponentials = F.zip_with(
                margin,
                F.array_repeat(F.array_max(margin), class_count),
                lambda value, maximum: F.exp(value - maximum),
            )
            totals = F.array_repeat(
                F.aggregate(exponentials, F.lit(0.0), lambda total, value: total + value), class_count
            )
            probability = F.zip_with(exponentials, totals, lambda value, total: value / total)
            adjusted_margins = F.zip_with(
                margin, F.lit(log_thresholds), lambda value, log_threshold: value - log_threshold
            )
            prediction = (
                F.call_function("array_position", adjusted_margins, F.array_max(adjusted_margins)) - 1
            )
        return {
            "rawPredictionCol": F.when(is_valid, array_to_vector(raw_prediction)),
            "probabilityCol": F.when(is_valid, array_to_vector(probability)),
            "predictionCol": F.when(is_valid, prediction.cast("double")),
        }

    def _build_metadata(self, output_param: str) -> dict[str, Any]:
        """Return the ML attributes of the column that the Param `output_param` names."""
        class_count = self.numClasses
        if output_param != "predictionCol":
            return {"ml_attr": {"num_attrs": class_count}}
        class_attributes = (
            {"vals": self._class_names}
            if len(self._class_names) == class_count
            else {"num_vals": class_count}
        )
        return {"ml_attr": {"type": "nominal", **class_attributes}}


class S2NetClassifier(S2NetEstimator[S2NetClassificationModel], S2NetClassifierParams):
    """Minimizes, over β and b,

        mean_L ℓ(y, b + Z β)  +  γ1 · mean_U ℓ(ȳ, b0 + T β)  +  λ1 ‖β‖₁  +  λ2 ‖β‖₂²

    Labels are 0 … K − 1. For two classes ℓ(y, η) = log(1 + e^η) − yη, and for more it is log Σ e^η − yᵀη with a
    one-hot y. ȳ holds the class priors, and b0 the intercepts that predict them. Z and T are as in `S2NetRegressor`.
    With γ1 = 0 this is Spark's LogisticRegression with regParam = λ1 + 2 λ2 and elasticNetParam = λ1 / regParam.

    >>> rows = spark.createDataFrame([([0.0], 0), ([1.0], 1), ([5.0], None)], ["features", "label"])
    >>> S2NetClassifier().fit(rows).predict([2.0])
    1.0
    """

    _model_class = S2NetClassificationModel

    def __init__(
        self,
        *,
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
        predictionCol: str | None = None,
        probabilityCol: str | None = None,
        rawPredictionCol: str | None = None,
        threshold: float | None = None,
        thresholds: list[float] | None = None,
    ) -> None:
        super().__init__(**get_keyword_arguments(locals()))

    def _fit(self, dataset: DataFrame) -> S2NetClassificationModel:
        if not _is_class_of_unlabeled_rows(dataset, self.getLabelCol()):
            return super()._fit(dataset)
        # `OneVsRest` requires a model per class, so return a constant model whose class is never predicted.
        features = FeaturesColumn.from_frame(dataset, self.getFeaturesCol())
        ((feature_count,),) = dataset.agg(F.max(features.select_size())).collect()
        constant_predictor = LinearPredictor(np.zeros((1, feature_count or 0)), np.array([-1e300]))
        summary = S2NetSummary(0, 0, objective=0.0, iterations=0, converged=True, svdSolver=None, passes=1)
        return self._copyValues(S2NetClassificationModel._from_predictor(constant_predictor, [], summary))


def _is_class_of_unlabeled_rows(dataset: DataFrame, label_col: str) -> bool:
    """Return whether OneVsRest is fitting the class that StringIndexer assigned to nulls in the first column."""
    class_names = dataset.schema[0].metadata.get("ml_attr", {}).get("vals", []) if dataset.columns else []
    return UNKNOWN in class_names and label_col == f"{ONE_VS_REST_LABEL}{class_names.index(UNKNOWN)}"
