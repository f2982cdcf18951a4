"""Apply a row-wise transformation to a features column."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from s2spark.core.arrays import Array
from s2spark.core.data.arrow_vectors import flatten_lists
from s2spark.spark.udfs import create_batch_udf
from s2spark.spark.vectors import FeaturesColumn


def transform_features(
    frame: DataFrame,
    features: FeaturesColumn,
    transform: Callable[[Array], Array],
    min_size: int,
) -> Column:
    """Return `features` with `transform` applied to each matrix of rows of one size.

    A row with fewer than `min_size` values fails the job.
    """

    def transform_batch(batch: pa.RecordBatch) -> pa.Array:
        starts, values = flatten_lists(batch["values"].cast(pa.list_(pa.float64())))
        values, sizes = values.copy(), np.diff(starts)
        for size in np.unique(sizes[sizes > 0]):
            mask = np.repeat(sizes == size, sizes)
            values[mask] = transform(values[mask].reshape(-1, size)).ravel()
        return pa.ListArray.from_arrays(starts, values, mask=pa.array(sizes == 0))

    error_message = f"Column '{features.field.name}' has a row of fewer than {min_size:,} values."
    values = F.when(features.select_size() < min_size, F.raise_error(F.lit(error_message))).when(
        features.column.isNotNull(),
        features.to_array(),
    )
    result = create_batch_udf(frame, transform_batch, "array<double>")(F.struct(values.alias("values")))
    # Replace nulls with NaN, because conversion to a vector would replace them with 0.
    nan = F.lit(float("nan"))
    restored = F.transform(result, lambda value: F.coalesce(value, nan))
    with_nans = F.when(F.array_contains(result, nan).isNull(), restored).otherwise(result)
    return F.when(result.isNotNull(), array_to_vector(with_nans)) if features.is_vector else with_nans
