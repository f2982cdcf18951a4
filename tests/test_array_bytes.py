"""Feature values reach Python unchanged, whether Spark sends them as bytes or as lists."""

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from s2spark.spark.array_bytes import pack_values, unpack_values
from s2spark.spark.private_api import collect_batches
from s2spark.spark.session import is_classic, is_spark_3
from s2spark.spark.vectors import FeaturesColumn

pytestmark = [pytest.mark.portability, pytest.mark.usefixtures("default_sql_settings")]


def select_flat_columns(frame):
    return frame.select("id", *FeaturesColumn.from_frame(frame, "features").to_flat_columns())


def collect_unpacked_values(frame):
    table = pa.Table.from_batches(unpack_values(collect_batches(pack_values(frame))))
    return table.sort_by("id")["values"].to_pylist()


@pytest.mark.parametrize("source", ["memory", "parquet"])
def test_vectors_keep_their_exact_values(spark, source, tmp_path):
    extreme_values = [5e-324, -1.7976931348623157e308, np.inf, -0.0, np.nan]
    vectors = [
        Vectors.dense(extreme_values),
        None,
        Vectors.sparse(5, [], []),
        Vectors.sparse(5, [1, 4], [0.1, 2.0]),
    ]
    frame = spark.createDataFrame(list(enumerate(vectors)), ["id", "features"])
    if source == "parquet":
        frame.write.parquet(str(tmp_path / "rows"))
        frame = spark.read.parquet(str(tmp_path / "rows"))
    frame = select_flat_columns(frame)
    dense_values, *other_values = collect_unpacked_values(frame)
    assert np.array(dense_values).tobytes() == np.array(extreme_values).tobytes()
    assert other_values == [None, [], [0.1, 2.0]]
    is_packed = "binary" in dict(pack_values(frame).dtypes).values()
    assert is_packed == (is_classic(spark) and not is_spark_3(spark))


def test_null_elements_stay_null(spark):
    frame = spark.range(2).withColumn("features", F.expr("array(0.5d, if(id = 1, null, 2d))"))
    assert collect_unpacked_values(select_flat_columns(frame)) == [[0.5, 2.0], [0.5, None]]


@pytest.mark.parametrize("binary_type", [pa.binary(), pa.large_binary()])
def test_any_slice_of_a_batch_is_unpacked(binary_type):
    random = np.random.default_rng(0)
    rows = [None if index % 5 == 2 else random.normal(size=index % 4) for index in range(12)]
    packed = pa.array([None if row is None else row.tobytes() for row in rows], binary_type)
    batch = pa.record_batch([packed], names=["packed values"])
    for start, end in np.sort(random.integers(0, len(rows) + 1, (30, 2))).tolist():
        (unpacked,) = unpack_values([batch.slice(start, end - start)])
        expected = [None if row is None else row.tolist() for row in rows[start:end]]
        assert unpacked["values"].to_pylist() == expected
