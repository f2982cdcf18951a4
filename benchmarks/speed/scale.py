"""Measure memory and time on data that exceeds the driver's memory, and on real data."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pandas as pd
import psutil
from pyspark.sql import DataFrame, SparkSession
from shapes import (
    cache_rows,
    generate_dense_rows,
    generate_documents,
    mask_most_labels,
    print_header,
    print_row,
    time_call,
)

from s2spark import S2NetClassifier, S2NetRegressor, S2NetSearch, S2NetSearchModel

TITLES = "Data", "Call", "JVM heap", "Seconds", "Passes", "Driver", "Worker"


@contextmanager
def store_as_parquet(rows: DataFrame) -> Iterator[DataFrame]:
    with tempfile.TemporaryDirectory() as directory:
        rows.write.options(**{"parquet.enable.dictionary": False, "parquet.block.size": 2**25}).parquet(
            f"{directory}/rows", compression="none"
        )
        yield rows.sparkSession.read.parquet(f"{directory}/rows")


@contextmanager
def track_peak_memory() -> Iterator[dict[str, int]]:
    """Yield a dict that tracks the peak resident bytes of this process and of the largest Python worker."""
    peaks, done, driver = {"driver": 0, "worker": 0}, threading.Event(), psutil.Process()

    def poll_memory() -> None:
        while not done.wait(0.1):
            with suppress(psutil.Error):
                workers = [
                    child.memory_info().rss for child in driver.children(True) if "python" in child.name()
                ]
                peaks.update(
                    driver=max(peaks["driver"], driver.memory_info().rss),
                    worker=max(peaks["worker"], *workers, 0),
                )

    threading.Thread(target=poll_memory).start()
    try:
        yield peaks
    finally:
        done.set()


def format_megabytes(byte_count: int) -> str:
    return f"{byte_count / 2**20:,.0f} MB"


def measure_fit(data: str, call: str, stage: object, rows: DataFrame) -> None:
    with track_peak_memory() as peaks:
        seconds, model = time_call(lambda: stage.fit(rows))
    assert model.summary.converged
    heap = rows.sparkSession.conf.get("spark.driver.memory").replace("g", " GB")
    print_row(
        data, call, heap, f"{seconds:.1f}", model.summary.passes, *map(format_megabytes, peaks.values())
    )


def benchmark_tall(spark: SparkSession) -> None:
    search, classifier = S2NetSearch(estimator=S2NetRegressor()), S2NetClassifier(gamma1=0, labelCol="class")
    # Untimed warm-up fit.
    search.fit(mask_most_labels(generate_dense_rows(spark, 20_000, 50)))
    print_header(*TITLES)
    for millions in (1, 10):
        with store_as_parquet(generate_dense_rows(spark, millions * 10**6, 50, 4 * millions)) as rows:
            data = f"{millions}M × 50 in Parquet"
            measure_fit(f"{data}, 1% labeled", "Default search", search, mask_most_labels(rows))
            measure_fit(f"{data}, all labeled", "Logistic fit", classifier, rows)


def benchmark_partitions(spark: SparkSession) -> None:
    """Measure a search on 200 partitions, with the default spark.driver.maxResultSize."""
    spark.conf.set("spark.sql.shuffle.partitions", 200)
    rows = generate_dense_rows(spark, 100_000, 2000, 200).selectExpr(
        "features", "if(id % 2 = 0, label, null) as label"
    )
    search = S2NetSearch(estimator=S2NetRegressor(), numSamples=10)
    print_header(*TITLES)
    measure_fit(
        "100,000 × 2,000 on 200 partitions, generated lazily", "Search of 10 candidates", search, rows
    )


def benchmark_wide(spark: SparkSession) -> None:
    print_header(*TITLES)
    with cache_rows(generate_documents(spark, 200_000)) as rows:
        rows = rows.selectExpr("features", "if(id % 10 = 0, class, null) as label")
        for solver in ("local", "rowmatrix"):
            call = f'Logistic fit, `svdRank=20`, `svdSolver="{solver}"`'
            measure_fit(
                "200,000 documents, 10% labeled", call, S2NetClassifier(svdRank=20, svdSolver=solver), rows
            )
    with cache_rows(generate_dense_rows(spark, 1000, 100_000, 10)) as rows:
        rows = rows.selectExpr("features", "if(id % 10 = 0, label, null) as label")
        measure_fit("1,000 × 100,000 dense, 10% labeled", "Linear fit, exact", S2NetRegressor(), rows)


def benchmark_real_tasks(spark: SparkSession, directory: str) -> None:
    """Time the default search, saving and loading on the first task of each file in `directory`/tasks.csv."""
    print_header("Data", "Rows × features", "Default search", "Saving", "Loading")
    regressors = {"regression": S2NetRegressor(), "count": S2NetRegressor(family="poisson")}
    for task in pd.read_csv(f"{directory}/tasks.csv").drop_duplicates("file").itertuples():
        table = pd.read_csv(f"{directory}/{task.file}").sample(frac=1, random_state=0)
        source, target = (table[table.domain.isin(names.split("|"))] for names in (task.source, task.target))
        chosen = pd.concat([source[: task.labeled], target[:500].assign(label=float("nan"))])
        records = zip(
            chosen.iloc[:, 2:].astype(float).to_numpy().tolist(), chosen.label.astype(float), strict=True
        )
        search = S2NetSearch(estimator=regressors.get(task.task, S2NetClassifier()))
        with (
            cache_rows(spark.createDataFrame(records, "features array<double>, label double")) as rows,
            tempfile.TemporaryDirectory() as model_directory,
        ):
            seconds, model = time_call(
                lambda rows=rows, search=search: search.fit(rows), 2 if task.Index == 0 else 1
            )
            save_seconds, _ = time_call(lambda model=model: model.save(f"{model_directory}/model"))
            load_seconds, _ = time_call(lambda: S2NetSearchModel.load(f"{model_directory}/model"))
        times = (f"{value:.1f}" for value in (seconds, save_seconds, load_seconds))
        print_row(task.file.partition(".")[0], f"{len(chosen):,} × {table.shape[1] - 2:,}", *times)
