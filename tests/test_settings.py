"""A fit restores the session settings that it overrides, also under concurrency."""

import numpy as np
import pyarrow as pa
import pytest
from pyspark import TaskContext
from pyspark.sql import functions as F

from s2spark.spark.aggregate import Aggregator, aggregate
from s2spark.spark.batches import coalesce_batches, limit_batch_size
from s2spark.spark.session import cap_setting

pytestmark = [pytest.mark.portability, pytest.mark.usefixtures("default_sql_settings")]

MAX_RECORDS_SETTING = "spark.sql.execution.arrow.maxRecordsPerBatch"
MAX_BYTES_SETTING = "spark.sql.execution.arrow.maxBytesPerBatch"


@pytest.mark.parametrize("limits", [(500, 20), (20, 500), (10**6, 20), (20, 10**6)])
def test_overlapping_limits_restore_the_original_setting(spark, limits):
    before = spark.conf.get(MAX_RECORDS_SETTING)
    first, second = (cap_setting(spark, MAX_RECORDS_SETTING, limit) for limit in limits)
    first.__enter__(), second.__enter__()
    assert spark.conf.get(MAX_RECORDS_SETTING) == "20"
    first.__exit__(None, None, None)
    assert int(spark.conf.get(MAX_RECORDS_SETTING)) == min(limits[1], int(before))
    second.__exit__(None, None, None)
    assert spark.conf.get(MAX_RECORDS_SETTING) == before


@pytest.mark.classic
@pytest.mark.parametrize("user_limit", [None, 10_000])
def test_wide_rows_use_small_batches_only_inside_the_context(spark, request, user_limit):
    if user_limit:
        spark.conf.set(MAX_RECORDS_SETTING, user_limit)
    else:
        spark.conf.unset(MAX_RECORDS_SETTING)
    request.addfinalizer(lambda: spark.conf.unset(MAX_RECORDS_SETTING))

    def measure_max_batch_bytes(batches):
        yield pa.record_batch([[max(batch.nbytes for batch in batches)]], ["size"])

    rows = spark.range(6000, numPartitions=1).select(F.array_repeat(F.rand(), 300))
    with limit_batch_size(rows, 300):
        assert rows.mapInArrow(measure_max_batch_bytes, "size long").first().size < 5e6
    assert rows.mapInArrow(measure_max_batch_bytes, "size long").first().size > 14e6


@pytest.mark.classic
def test_unevaluated_udf_keeps_the_batch_byte_limit(spark):
    if spark.version.startswith("3."):
        pytest.skip("Spark 3 has no batch size limit in bytes")

    def get_batch_byte_limit(frame):
        with limit_batch_size(frame.select("*"), 10):
            return (
                spark.sparkContext.parallelize([0])
                .map(lambda _: TaskContext.get().getLocalProperty(MAX_BYTES_SETTING))
                .first()
            )

    udf_output = spark.range(3).mapInArrow(lambda batches: batches, "id long").cache()
    try:
        assert int(get_batch_byte_limit(udf_output)) <= 2**26
        udf_output.count()
        assert int(get_batch_byte_limit(udf_output)) == int(get_batch_byte_limit(spark.range(3))) == 2**31 - 1
        assert int(get_batch_byte_limit(udf_output.mapInArrow(lambda batches: batches, "id long"))) <= 2**26
    finally:
        udf_output.unpersist()


def test_small_batches_are_concatenated_in_order_and_large_ones_are_not_copied():
    small_batches = [
        pa.record_batch([np.arange(start, start + 50_000)], ["id"]) for start in range(0, 700_000, 50_000)
    ]
    merged = list(coalesce_batches(small_batches))
    assert [len(batch) for batch in merged] == [300_000, 300_000, 100_000]
    assert np.array_equal(np.concatenate([batch["id"] for batch in merged]), np.arange(700_000))
    assert [id(batch) for batch in coalesce_batches(merged)] == list(map(id, merged))


def test_worker_can_import_from_the_pyspark_archives_after_a_pass(spark):
    class ImportingAggregator(Aggregator):
        def aggregate_partition(self, batches):
            from pyspark.ml import stat  # not imported by any earlier task

            return [("rows", sum(map(len, batches))), ("module", {stat.__name__})]

    for _ in range(2):
        aggregates = aggregate(spark.range(5, numPartitions=1), ImportingAggregator(), 100)
        assert aggregates == {"rows": 5, "module": {"pyspark.ml.stat"}}
