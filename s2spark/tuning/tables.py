"""Convert a search's pandas tables to Spark DataFrames."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from pyspark.ml.linalg import SparseVector, VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import (
    ArrayType,
    BooleanType,
    DoubleType,
    IntegerType,
    LongType,
    StringType,
    StructType,
)

from s2spark.core.arrays import Array
from s2spark.core.limits import GRAM_FEATURES
from s2spark.evaluation.sequence import PARAM_DEFAULTS_KEY
from s2spark.spark.model_inspection import count_classes

_SPARK_TYPES = {"b": BooleanType(), "i": IntegerType(), "f": DoubleType()}
_ROW_COUNT_PREFIX = "num"  # prefix of row count columns such as `numLabeled`, which require 64-bit integers


def convert_to_spark_frame(table: pd.DataFrame) -> DataFrame:
    return _create_frame([table[name].tolist() for name in table], _infer_schema(table))


def build_hypotheses_frame(
    results: pd.DataFrame, coefficients: Array, intercepts: Array, positions: Array, best: Any
) -> DataFrame:
    """Return `results` with each candidate's `coefficients`, output by output, and its `intercept` or intercepts.

    The last axis of `coefficients` corresponds to `positions` in the input vector of the model `best`.
    """
    candidate_count, feature_count = len(results), best.numFeatures
    intercepts = intercepts.reshape(candidate_count, -1)
    output_count, array_type = intercepts.shape[1], ArrayType(DoubleType())
    vector_indices = np.add.outer(feature_count * np.arange(output_count), positions).ravel()
    vector_size = output_count * feature_count
    vectors: list[Any] = [
        SparseVector(vector_size, vector_indices[row != 0], row[row != 0])
        for row in coefficients.reshape(candidate_count, -1)
    ]
    is_sparse = feature_count > max(GRAM_FEATURES, 2 * len(positions))
    columns = [
        *(results[name].tolist() for name in results),
        vectors if is_sparse else [vector.toArray().tolist() for vector in vectors],
        (intercepts if output_count > 1 else intercepts[:, 0]).tolist(),
    ]
    data_type = VectorUDT() if is_sparse else array_type
    schema = _infer_schema(results).add(
        "coefficients", data_type, metadata={PARAM_DEFAULTS_KEY: _get_sequence_params(best)}
    )
    return _create_frame(columns, schema.add("intercept", array_type if output_count > 1 else DoubleType()))


def _get_sequence_params(best: Any) -> dict[str, str]:
    """Return the Params with which a HypothesisSequence predicts as `best` does."""
    params = {"family": "binomial"} if count_classes(best) else {"family": best.getFamily()}
    if best.hasParam("offsetCol") and best.getOffsetCol():
        params["offsetCol"] = best.getOffsetCol()
    return params | {"featuresCol": best.getFeaturesCol()}


def _infer_schema(table: pd.DataFrame) -> StructType:
    schema = StructType()
    for name in table:
        dtype_kind = table[name].dtype.kind
        is_row_count = dtype_kind == "i" and name.startswith(_ROW_COUNT_PREFIX)
        schema.add(name, LongType() if is_row_count else _SPARK_TYPES.get(dtype_kind, StringType()))
    return schema


def _create_frame(columns: list[list[Any]], schema: StructType) -> DataFrame:
    return SparkSession.active().createDataFrame(list(zip(*columns, strict=True)), schema)
