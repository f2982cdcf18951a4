"""The query plans that `transform` builds: pruning, column types, plan size and reuse."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F

from s2spark import ImportanceWeighter, S2NetRegressor, S2NetSearch, StandardNormalVariate
from s2spark.spark import scoring, serialization
from s2spark.spark.session import is_classic, is_spark_3

pytestmark = [pytest.mark.portability, pytest.mark.usefixtures("default_sql_settings")]

ROW_COUNT = 60


@pytest.fixture(scope="module")
def rows(spark):
    features = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
    values = [
        (index, row.tolist(), float(row.sum()) if index < 40 else None, "ab"[index % 2], index % 3)
        for index, row in enumerate(features)
    ]
    schema = "id long, values array<double>, label double, site string, day int"
    return spark.createDataFrame(values, schema).withColumn("features", array_to_vector("values"))


@pytest.fixture(scope="module")
def model(rows):
    search = S2NetSearch(estimator=S2NetRegressor(), domainCol="site", numSamples=2)
    return search.fit(rows).setParams(lowerCol="lower", noveltyCol="novelty")


def write_and_read(frame, directory):
    frame.coalesce(1).write.partitionBy("day").parquet(str(directory))
    return frame.sparkSession.read.schema(frame.schema).parquet(str(directory))


def get_predictions(frame):
    return [row.prediction for row in sorted(frame.select("id", "prediction").collect())]


@pytest.mark.slow
def test_a_filter_after_transform_prunes_partitions(rows, model, tmp_path):
    table = write_and_read(rows, tmp_path / "table")
    weighter = ImportanceWeighter().fit(rows)
    for path in (tmp_path / "table").glob("day=[02]/*.parquet"):
        path.write_bytes(bytes(path.stat().st_size))  # reading these partitions now fails
    stages = [model, model.bestModel, weighter, StandardNormalVariate(inputCol="features", outputCol="snv")]
    for stage in stages:
        assert len(stage.transform(table).where("day = 1").collect()) == ROW_COUNT / 3
    assert len(model.transform(table).where("day = 1 and novelty >= 0").collect()) == ROW_COUNT / 3


@pytest.mark.slow
def test_nested_and_collated_columns_are_scored_from_parquet(spark, rows, model, tmp_path):
    expected = get_predictions(model.transform(rows))
    nested = rows.selectExpr(
        "id", "site", "day", "values", "struct(features) as s", "array(features) as history"
    )
    tables = {"s.features": nested, "values": nested}
    for index, (features_col, frame) in enumerate(tables.items()):
        scored = (
            model.copy().setFeaturesCol(features_col).transform(write_and_read(frame, tmp_path / str(index)))
        )
        assert_allclose(
            [row.prediction for row in sorted(scored.collect(), key=lambda row: row.id)], expected
        )
    if not is_spark_3(spark):
        collated = rows.selectExpr("id", "values as features", "day", "collate(site, 'UTF8_LCASE') as site")
        assert_allclose(get_predictions(model.transform(write_and_read(collated, tmp_path / "c"))), expected)


def test_the_plan_contains_the_model_once_or_as_an_artifact(spark, rows, model, monkeypatch):
    if is_classic(spark):
        pytest.skip("needs Spark Connect")

    def count_model_copies(frame):
        return frame._plan.to_proto(spark.client).SerializeToString().count(b"BatchScorer.__call__")

    inline = model.transform(rows)
    with_keep = model.copy().setHandleInvalid("keep").transform(rows)
    assert count_model_copies(inline) == count_model_copies(with_keep) > 0
    expected_drift = model.drift(rows).collect()

    monkeypatch.setattr(serialization, "MAX_INLINE_BYTES", 0)
    uploaded = model.transform(rows)
    assert count_model_copies(uploaded) == 0
    assert get_predictions(uploaded) == get_predictions(inline)
    assert model.drift(rows).collect() == expected_drift


def test_a_search_model_reuses_its_scoring_step(rows, model, monkeypatch):
    built_steps = []

    def record_step(*arguments):
        built_steps.append(scoring.build_scoring_step(*arguments))
        return built_steps[-1]

    monkeypatch.setattr("s2spark.s2net.model.build_scoring_step", record_step)
    without_domains = S2NetSearch(estimator=S2NetRegressor(), numSamples=2).fit(rows)
    for stage in (without_domains, copy.deepcopy(model)):
        built_steps.clear()
        stage.transform(rows)
        assert len(stage.transform(rows.where(F.col("id") < 5)).collect()) == 5
        assert len(built_steps) == 1
        assert "renamed" in stage.setPredictionCol("renamed").transform(rows).columns


def test_an_adapted_model_does_not_reuse_the_original_step(rows, model):
    new_site = rows.withColumn("site", F.lit("c"))
    model.transform(new_site)
    assert np.isfinite(get_predictions(model.adapt(new_site).transform(new_site))).all()
