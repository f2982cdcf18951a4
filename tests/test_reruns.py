"""Tasks that run twice, and concurrent fits, give the right result or an error."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from frames import to_parquet
from pyspark.sql import functions as F
from reference import simulate_data

from s2spark import InputError, S2NetClassifier
from s2spark.core.limits import Limits
from s2spark.core.objective.families import Gaussian
from s2spark.spark.aggregate import Aggregator, aggregate, aggregate_lazily, is_rollback_abort
from s2spark.spark.aggregators import CALIBRATION_SAMPLE, MOMENTS
from s2spark.spark.first_pass import FirstPassOptions, NarrowFirstPass
from s2spark.spark.input_columns import BatchReader, InputColumns
from s2spark.spark.messages import get_partition_id
from s2spark.spark.private_api import collect_batches
from s2spark.spark.session import cache_frame, count_tasks, is_cached
from s2spark.tuning.tables import convert_to_spark_frame

pytestmark = pytest.mark.usefixtures("default_sql_settings")

SMALL_BYTES = 2**17


def generate_noise(seed):
    return np.random.default_rng(seed).normal(size=5000)


def make_noise_aggregator():
    class NoiseAggregator(Aggregator):  # a local class is pickled by value
        def aggregate_partition(self, batches):
            for batch in batches:
                for seed in batch["id"].to_pylist():  # each key gets several partial aggregates
                    yield ("sum", seed % 3), np.random.default_rng(seed).normal(size=5000)

    return NoiseAggregator()


def make_shuffling_aggregator(seed):
    """Return an aggregator that yields a partition's ids in chunks, in a new order each run if `seed` is None."""

    class ShuffledCollector(Aggregator):
        collects_rows = True

        def aggregate_partition(self, batches):
            ids = np.concatenate([batch["id"].to_numpy() for batch in batches])
            ids = np.random.default_rng(seed).permutation(ids)
            for index, chunk in enumerate(np.array_split(ids, 8)):
                yield (get_partition_id(), index), chunk

    return ShuffledCollector()


@pytest.mark.portability
@pytest.mark.caching
def test_sums_fetched_in_several_jobs_equal_those_of_one_job(spark):
    rows = spark.range(40, numPartitions=2)
    single_job, multiple_jobs = (
        aggregate(rows, make_noise_aggregator(), 4 * SMALL_BYTES, fetch_bytes=limit)
        for limit in (2**27, SMALL_BYTES)
    )
    for key_index in range(3):
        np.testing.assert_allclose(
            single_job["sum", key_index], sum(map(generate_noise, range(key_index, 40, 3)))
        )
        np.testing.assert_array_equal(multiple_jobs["sum", key_index], single_job["sum", key_index])


@pytest.mark.portability
def test_rerun_sends_identical_bytes_and_truncation_raises(spark):
    lazy_aggregate = aggregate_lazily(
        spark.range(12).repartition(2, "id"), make_noise_aggregator(), SMALL_BYTES
    )
    first, second = (collect_batches(lazy_aggregate.frame.select("*")) for _ in range(2))
    assert first == second
    # `decode` detects incomplete messages, so remove the last row of a message that has several.
    table = pa.Table.from_batches(first)
    last_continuation = np.flatnonzero(table["start"].to_numpy())[-1]
    truncated = table.take(np.delete(np.arange(len(table)), last_continuation))
    with pytest.raises(InputError, match="lost executor"):
        list(lazy_aggregate.codec.decode(truncated.to_batches()))


@pytest.mark.caching
def test_jobs_with_different_row_orders_are_not_merged(spark, has_cache):
    def fetch_chunks():
        aggregator = make_shuffling_aggregator(None)
        return aggregate(
            spark.range(999, numPartitions=1), aggregator, 3 * SMALL_BYTES, fetch_bytes=SMALL_BYTES
        )

    if not has_cache:
        with pytest.raises(InputError, match="different rows"):
            fetch_chunks()
    else:
        assert sorted(np.concatenate(list(fetch_chunks().values()))) == list(range(999))


@pytest.mark.classic
@pytest.mark.last
@pytest.mark.parametrize("seed", [0, None], ids=["deterministic", "nondeterministic"])
@pytest.mark.portability
def test_executor_loss_does_not_change_the_result(spark, seed, tmp_path, monkeypatch):
    directory, removed_file, fetches = Path(spark.conf.get("spark.local.dir")), tmp_path / "lost", []

    def remove_shuffle_file(batches):
        yield from batches
        if get_partition_id() == 3 and not removed_file.exists():
            max(directory.glob("*/*/shuffle_*.data"), key=lambda file: file.stat().st_mtime_ns).rename(
                removed_file
            )

    def collect_with_failure(frame):
        fetches.append(frame)
        return collect_batches(frame.mapInArrow(remove_shuffle_file, frame.schema))

    monkeypatch.setattr("s2spark.spark.aggregate.collect_batches", collect_with_failure)
    rows = spark.range(10**5, numPartitions=2)
    aggregates = aggregate(rows, make_shuffling_aggregator(seed), SMALL_BYTES + 1, fetch_bytes=SMALL_BYTES)
    np.testing.assert_array_equal(np.sort(np.concatenate(list(aggregates.values()))), np.arange(10**5))
    assert removed_file.exists() and len(fetches) == (2 if seed is None else 1)


@pytest.mark.portability
def test_releasing_one_cache_keeps_another_of_the_same_plan(spark):
    rows = spark.range(9, numPartitions=1).select(F.expr("reflect('java.lang.Math', 'random')"))
    first, second = cache_frame(rows), cache_frame(rows)
    released, retained = first.__enter__(), second.__enter__()
    before = retained.collect()
    first.__exit__(None, None, None)
    assert retained.select("*").collect() == before and not is_cached(released)
    second.__exit__(None, None, None)
    assert not is_cached(retained)


@pytest.mark.slow
def test_three_threads_fit_one_frame_that_changes_between_passes(spark):
    rows = spark.range(2000, numPartitions=1).where("double(reflect('java.lang.Math', 'random')) > 0.03")
    rows = rows.selectExpr("transform(sequence(1, 8), i -> hash(id, i) / 2e9) features", "id % 2 label")
    estimators = [S2NetClassifier(gamma1=0, tol=tol) for tol in (1e-2, 1e-6, 1e-9)]
    for estimator in estimators:
        estimator._limits = Limits(task_elements=1000)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda estimator: estimator.fit(rows).summary.converged, estimators))


def test_labeled_rows_are_forwarded_when_scatter_matrices_exceed_task_memory(spark, tmp_path):
    x, y, u = simulate_data(0, 400, 100, 12)
    inputs = InputColumns("features", "label", Gaussian(), fold="fold", num_folds=2)
    rows = to_parquet(spark, tmp_path, x, y, u).withColumn("fold", (F.col("features")[0] > 0).cast("int"))
    first_pass = NarrowFirstPass(
        BatchReader(inputs, 12), FirstPassOptions(["labeled"]), True, 50, max_scatter_values=400
    )
    aggregates = aggregate(inputs.select_columns(rows), first_pass, SMALL_BYTES, fetch_bytes=SMALL_BYTES - 1)
    for fold in (0, 1):
        fold_rows, fold_aggregate = np.c_[x, y][(x[:, 0] > 0) == fold], aggregates[MOMENTS, "labeled", fold]
        assert fold_aggregate.moments.count == 0
        np.testing.assert_allclose(
            fold_aggregate.flush_buffer().moments.scatter, np.cov(fold_rows.T, ddof=0) * len(fold_rows)
        )


@pytest.mark.parametrize(
    "reason",
    [
        "A shuffle map stage with indeterminate output was failed and retried. However, Spark cannot rollback the",
        "Task with indeterminate results from old attempt succeeded, aborting the stage ResultStage 3",
        "cannot rollback a running result stage, please re-run the query to ensure data correctness",
        "cannot rollback completed result stages 3, please re-run the query to ensure data correctness",
        "Rollback failed due to: Not able to kill running tasks for stage 3",
    ],
)
def test_each_rollback_abort_message_is_recognized(reason):
    assert is_rollback_abort(RuntimeError(f"Job aborted due to stage failure: {reason}"))
    assert not is_rollback_abort(RuntimeError("Job aborted due to stage failure: Task 0 failed 4 times"))


def test_task_count_depends_on_the_core_count_or_on_connect_the_domain_count():
    assert [count_tasks(domain_count, 200) for domain_count in (3, 10_000)] == [3, 200]
    assert [count_tasks(domain_count, None) for domain_count in (3, 100, 10_000)] == [3, 16, 312]


def test_seed_determines_the_sampled_rows(spark):
    rows = spark.range(5000, numPartitions=1).selectExpr("array(double(id)) as features", "1D as label")

    def sample_rows(seed):
        inputs = InputColumns("features", "label", Gaussian(), seed=seed)
        options = FirstPassOptions(["labeled"], samples_calibration=True)
        first_pass = NarrowFirstPass(BatchReader(inputs, 1), options, True, task_values=50)
        sample = aggregate(inputs.select_columns(rows), first_pass, SMALL_BYTES)[CALIBRATION_SAMPLE]
        return set(sample.rows.features.ravel())

    assert sample_rows(1) == sample_rows(1) != sample_rows(-2)


@pytest.mark.portability
def test_row_counts_have_64_bits(spark):
    table = convert_to_spark_frame(pd.DataFrame({"numUnlabeled": [2**33], "position": [1]}))
    assert table.dtypes == [("numUnlabeled", "bigint"), ("position", "int")]
    assert table.first().numUnlabeled == 2**33
