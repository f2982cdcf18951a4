"""Compare TriAdjEvaluator's time with its lower bound, a scan of the same cached column into Arrow.

    python benchmarks/distances.py [--rows 5000000] [--hypotheses 100] [--repeats 3]

One row in a hundred is labeled. The default size needs 8 GB of memory.
"""

import argparse
import time

import pyarrow as pa
from local_spark import start_local_spark
from pyspark.sql import functions as F

from s2spark import TriAdjEvaluator
from s2spark.core.model_selection.distances import METRICS


def scan_predictions(frame):
    def count_rows(batches):
        yield pa.record_batch([[sum(batch.num_rows for batch in batches)]], names=["rows"])

    return frame.select("predictions").mapInArrow(count_rows, "rows long").collect()


def time_call(call, frame):
    start = time.perf_counter()
    call(frame)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--hypotheses", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    spark = start_local_spark(memory="8g")
    frame = spark.range(options.rows, numPartitions=8).select(
        F.array(*(F.rand(seed * 100) for seed in range(options.hypotheses))).alias("predictions"),
        F.when(F.col("id") % 100 == 0, (F.col("id") % 200 == 0).cast("double")).alias("label"),
    )
    frame.cache().count()

    calls = {
        "scan": scan_predictions,
        **{metric: TriAdjEvaluator(metric=metric).select for metric in METRICS},
    }
    warm_up = frame.where(F.rand(0) < 0.02)
    for call in calls.values():
        call(warm_up)
    rounds = [[time_call(call, frame) for call in calls.values()] for _ in range(options.repeats)]
    best_seconds = dict(zip(calls, map(min, zip(*rounds, strict=True)), strict=True))
    print(f"{options.hypotheses} hypotheses on {options.rows:,} rows, best of {options.repeats}")
    for name, elapsed in best_seconds.items():
        print(f"  {name:13}{elapsed:6.1f} s {elapsed / best_seconds['scan']:5.2f}× the scan")


if __name__ == "__main__":
    main()
