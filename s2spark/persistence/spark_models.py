"""Convert coefficients to an MLlib linear model: in the JVM, or on Connect through its saved format."""

from __future__ import annotations

import json
import time
from typing import Any

from pyspark.sql import SparkSession

from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.exceptions import InputError
from s2spark.persistence import paths, storage
from s2spark.spark.export import create_java_model, create_uid, get_java_class_name, get_model_fields
from s2spark.spark.session import is_classic


def export_spark_model(
    model_class: Any, predictor: LinearPredictor, params: dict[str, Any], path: str | None
) -> Any:
    """Return a `model_class` with the coefficients of `predictor`. It is also saved to `path`, if given."""
    spark = SparkSession.active()
    if path is not None:
        paths.require_loadable(path := paths.validate_path(path), spark.version)
        if storage.list_files(spark, path):
            raise InputError(f"'{path}' already exists. Pass a new path to toSparkModel.")
    if is_classic(spark):
        model = model_class(create_java_model(model_class, predictor))
        model._set(**params)
        if path is not None:
            model.save(path)
        return model
    if path is None:
        raise InputError("On Spark Connect, toSparkModel needs a path to write the model to.")
    _write_model(spark, model_class, predictor, params, path)
    return model_class.load(paths.escape_glob(path))


def _write_model(
    spark: SparkSession, model_class: type, predictor: LinearPredictor, params: dict[str, Any], path: str
) -> None:
    """Write `predictor` and `params` to `path` in the saved format of Spark's `model_class`."""
    fields = get_model_fields(model_class, predictor)
    casts = [f"int({name}) as {name}" if name.startswith("num") else name for name in fields]
    metadata = {
        "class": get_java_class_name(model_class),
        "timestamp": time.time_ns() // 10**6,
        "sparkVersion": spark.version,
        "uid": create_uid(model_class),
        "paramMap": params,
        "defaultParamMap": {},
    }
    data_frame = spark.createDataFrame([tuple(fields.values())], list(fields)).selectExpr(*casts)
    data_frame.coalesce(1).write.parquet(f"{path}/data")
    metadata_frame = spark.createDataFrame([(json.dumps(metadata),)], "value string")
    metadata_frame.coalesce(1).write.text(f"{path}/metadata")
