"""Columns that Python computes from Arrow batches. They need no join or shuffle, so they support streams."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from s2spark.spark.serialization import serialize_task
from s2spark.spark.session import get_spark_version

_MIN_ARROW_UDF_VERSION = (4, 1)


def create_batch_udf(
    frame: DataFrame, compute: Callable[[pa.RecordBatch], pa.Array], return_type: str
) -> Callable[..., Column]:
    """Return a UDF of one struct column. If it runs through pandas, a NaN in its result becomes null.

    Use its column once in a query: on Spark Connect, each use adds a copy of `compute` to the plan.
    """
    compute = serialize_task(frame.sparkSession, compute)

    def compute_from_arrow(rows: pa.Array) -> pa.Array:
        return compute(pa.RecordBatch.from_struct_array(rows))

    def compute_from_pandas(rows: pd.DataFrame) -> pd.Series | pd.DataFrame:
        result = compute(pa.RecordBatch.from_pandas(rows, preserve_index=False, nthreads=1))
        return (
            pa.RecordBatch.from_struct_array(result) if pa.types.is_struct(result.type) else result
        ).to_pandas()

    # Spark infers the UDF type from these annotations.
    compute_from_arrow.__annotations__ = {"rows": pa.Array, "return": pa.Array}
    compute_from_pandas.__annotations__ = {"rows": pd.DataFrame, "return": pd.Series}
    functions: Any = F
    if get_spark_version(frame.sparkSession) >= _MIN_ARROW_UDF_VERSION and hasattr(F, "arrow_udf"):
        return functions.arrow_udf(compute_from_arrow, return_type)
    return functions.pandas_udf(compute_from_pandas, return_type)


def force_row_input(frame: DataFrame) -> DataFrame:
    """Return the same rows, in a plan to which a `create_batch_udf` can be applied.

    Directly above a columnar scan, such as Parquet's, Spark 4.3 converts a UDF's rows back to columnar batches, and
    fails on vectors and collated strings at any depth. This filter is always true and forces row-based input.
    The optimizer does not fold a lambda, so the filter is kept. It is deterministic and reads no column, so the
    caller's predicates and column pruning still reach the scan.
    """
    if get_spark_version(frame.sparkSession) < _MIN_ARROW_UDF_VERSION:
        return frame
    return frame.where("exists(array(true), s2spark_element -> s2spark_element)")
