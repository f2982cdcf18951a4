"""A search model's coefficients as a table."""

from __future__ import annotations

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from s2spark.search_result import SearchResult
from s2spark.spark.domain_keys import decode_domain_key
from s2spark.tuning.tables import convert_to_spark_frame


def build_coefficients_frame(result: SearchResult) -> DataFrame:
    """Return one row per domain, output and feature. There may be millions, so Spark explodes them from arrays."""
    keys: list[str | None] = [None]
    coefficients = result.best_predictor.coefficients[None]
    intercepts = result.best_predictor.intercepts[None]
    if result.has_domains:
        model = result.require_stored_model("coefficientTable")
        keys, coefficients, intercepts = model.keys, model.coefficients, model.intercepts
    is_multiclass = coefficients.shape[1] > 1
    output_names = result.class_names if is_multiclass else [""]
    models = SparkSession.active().createDataFrame(
        [
            (
                key,
                name,
                coefficients[domain_index, output_index].tolist(),
                float(intercepts[domain_index, output_index]),
            )
            for domain_index, key in enumerate(keys)
            for output_index, name in enumerate(output_names)
        ],
        "domain string, class string, values array<double>, intercept double",
    )
    features = result.features[["position", "name", "labeledSpread"]].assign(
        feature_index=range(len(result.features))
    )
    return (
        models.select(
            "domain", "class", "intercept", F.posexplode("values").alias("feature_index", "coefficient")
        )
        .join(F.broadcast(convert_to_spark_frame(features)), "feature_index")
        .select(
            decode_domain_key(F.col("domain"), result.domain_type or StringType()).alias("domain"),
            *(["class"] if is_multiclass else []),
            "position",
            F.expr("if(name = '', 'feature ' || position, name)").alias("feature"),
            "coefficient",
            (F.col("coefficient") * F.col("labeledSpread")).alias("standardized"),
            "intercept",
        )
    )
