"""StandardNormalVariate and SavitzkyGolay on Spark."""

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from scipy.signal import savgol_filter
from scipy.stats import zscore

from s2spark import InputError, SavitzkyGolay, StandardNormalVariate

pytestmark = pytest.mark.usefixtures("default_sql_settings")

SPECTRA = np.random.default_rng(0).normal(size=(6, 9))


def test_saved_pipeline_preprocesses_only_the_indexed_features_on_a_stream(spark, tmp_path):
    names, indices = [f"x{index}" for index in range(9)], [8, 1, 2, 7, 4, 5, 6]
    frame = spark.createDataFrame(SPECTRA.tolist(), names)
    stages = [
        VectorAssembler(inputCols=names, outputCol="raw"),
        StandardNormalVariate(inputCol="raw", outputCol="snv", indices=indices),
        SavitzkyGolay(inputCol="snv", outputCol="out", indices=indices, window=5, derivative=1),
    ]
    Pipeline(stages=stages).fit(frame).save(str(tmp_path / "model"))
    frame.coalesce(1).write.parquet(str(tmp_path / "rows"))
    stream = spark.readStream.schema(frame.schema).parquet(str(tmp_path / "rows"))
    preprocessed = PipelineModel.load(str(tmp_path / "model")).transform(stream)
    attributes = preprocessed.schema["out"].metadata["ml_attr"]["attrs"]["numeric"]
    assert [attribute["name"] for attribute in attributes] == [
        f"derivative1(snv({name}))" if index in indices else name for index, name in enumerate(names)
    ]

    writer = preprocessed.writeStream.format("memory").queryName("preprocessed").trigger(availableNow=True)
    writer.option("checkpointLocation", str(tmp_path / "log")).start().awaitTermination()
    expected = SPECTRA.copy()
    expected[:, indices] = savgol_filter(zscore(SPECTRA[:, indices], axis=1), 5, 2, 1)
    np.testing.assert_allclose([row.out.toArray() for row in spark.table("preprocessed").collect()], expected)


@pytest.mark.portability
def test_preprocessing_accepts_sparse_constant_nan_and_null_rows(spark, tmp_path):
    rows = [
        (Vectors.sparse(2, {1: 4.0}), [0, 4]),
        (Vectors.dense(1, 1, 3, 3), [1, 1, 3, 3]),
        (Vectors.dense(2, 2), [2, 2]),
        (Vectors.dense(1, np.nan), [1, None]),
        (None, None),
    ]
    spark.createDataFrame(rows, ["vector", "array"]).coalesce(1).write.parquet(str(tmp_path / "rows"))
    frame = spark.read.parquet(str(tmp_path / "rows"))
    for name in frame.columns:
        preprocessed = StandardNormalVariate(inputCol=name, outputCol="out").transform(frame)
        *spectra, null = (row.out for row in preprocessed.collect())
        assert null is None and preprocessed.schema["out"].dataType.typeName().startswith(name)
        np.testing.assert_equal(
            [list(row) for row in spectra], [[-1, 1], [-1, -1, 1, 1], *[[np.nan] * 2] * 2]
        )
    with pytest.raises(Exception, match="'array' has a row of fewer than 3 values"):
        SavitzkyGolay(inputCol="array", window=3).transform(frame).collect()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"window": 4}, "window must be odd"),
        ({"window": 3, "order": 3}, "order < window"),
        ({"derivative": 3}, "derivative <= order"),
        ({"indices": [0, 0]}, "distinct"),
        ({"indices": [0, 1]}, "needs 11 wavelengths"),
        ({"outputCol": "raw"}, "already exists"),
        ({"inputCol": "other"}, "Set inputCol"),
    ],
)
def test_invalid_params_raise_input_error(spark, params, message):
    with pytest.raises(InputError, match=message):
        SavitzkyGolay(**{"inputCol": "raw"} | params).transform(spark.sql("select array(1D) as raw"))
