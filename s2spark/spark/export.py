"""Create MLlib's linear models in the JVM from coefficients."""

from __future__ import annotations

import uuid
from typing import Any

from pyspark.ml.linalg import DenseMatrix, DenseVector

from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.spark.private_api import create_java_object


def create_java_model(model_class: type, predictor: LinearPredictor) -> Any:
    """Return a JVM object of `model_class`, one of Spark's linear models, that equals `predictor`."""
    fields = get_model_fields(model_class, predictor)
    names = ["coefficientMatrix", "interceptVector", "numClasses", "isMultinomial"]
    arguments = [
        fields[name] for name in (names if "numClasses" in fields else ["coefficients", "intercept"])
    ]
    return create_java_object(get_java_class_name(model_class), create_uid(model_class), *arguments)


def get_model_fields(model_class: type, predictor: LinearPredictor) -> dict[str, Any]:
    """Return the fields of the saved format of `model_class`, by Spark's names."""
    output_count, feature_count = predictor.outputs, predictor.feature_count
    values = predictor.coefficients.ravel()
    if not hasattr(model_class, "numClasses"):
        scale = {"scale": 1.0} if hasattr(model_class, "scale") else {}
        return {"intercept": float(predictor.intercepts[0]), "coefficients": DenseVector(values), **scale}
    return {
        "numClasses": max(output_count, 2),
        "numFeatures": feature_count,
        "interceptVector": DenseVector(predictor.intercepts),
        "coefficientMatrix": DenseMatrix(output_count, feature_count, values, isTransposed=True),
        "isMultinomial": output_count > 1,
    }


def get_java_class_name(model_class: type) -> str:
    return f"{model_class.__module__.replace('pyspark', 'org.apache.spark')}.{model_class.__name__}"


def create_uid(model_class: type) -> str:
    return f"{model_class.__name__}_{uuid.uuid4().hex[:12]}"
