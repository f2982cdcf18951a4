"""DataFrames for the tests of the stages."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql.types import DoubleType, StructField, StructType


def to_frame(spark, x, y, u=(), vector=Vectors.dense, **columns):
    """Return a DataFrame of the labeled rows `x`, then the unlabeled rows `u`. `columns` cover both."""
    labels = [*map(float, y), *[None] * len(u)]
    rows = zip(
        map(vector, [*x, *u]), labels, *(map(float, values) for values in columns.values()), strict=True
    )
    fields = [StructField(name, DoubleType()) for name in ["label", *columns]]
    return spark.createDataFrame(list(rows), StructType([StructField("features", VectorUDT()), *fields]))


def to_parquet(spark, directory, x, y, u, files=2):
    """Return the same rows as `to_frame`, with array features, read from `files` Parquet files in `directory`."""
    rows, labels = np.vstack([x, u]), np.append(y, np.full(len(u), np.nan))
    for file_index, row_indices in enumerate(np.array_split(np.arange(len(rows)), files)):
        features = pa.ListArray.from_arrays(
            np.arange(len(row_indices) + 1) * rows.shape[1], rows[row_indices].ravel()
        )
        table = pa.table({"features": features, "label": labels[row_indices]})
        pq.write_table(table, directory / f"{file_index}.parquet", use_dictionary=False, compression=None)
    return spark.read.parquet(str(directory))


def to_sparse(row):
    return Vectors.sparse(len(row), np.flatnonzero(row), row[row != 0])


def get_parameters(model):
    return np.append(model.coefficients.toArray(), model.intercept)


def count_cached_rdds(spark):
    """Return the number of RDDs that a classic session has cached."""
    return spark.sparkContext._jsc.getPersistentRDDs().size()


def add_row_counter(frame, feature_count):
    """Return `frame`, and an accumulator of the number of its rows that a classic session has computed."""
    row_count = frame.sparkSession.sparkContext.accumulator(0)

    def count_rows(batches):
        for batch in batches:
            row_count.add(len(batch))
            yield batch

    metadata = {"ml_attr": {"num_attrs": feature_count}}
    return frame.mapInArrow(count_rows, frame.schema).withMetadata("features", metadata), row_count
