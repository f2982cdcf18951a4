"""Time s2spark against MLlib and scikit-learn. docs/benchmarks.md has the method and the results."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "tests")]

import calls
import domains
import mllib
import monitoring_at_scale
import multi_output
import sampling
import scale
import scans
import small_data
import solver
import text
from connect_server import run_connect_server
from local_spark import configure_local_spark, start_local_spark
from pyspark.sql import SparkSession
from shapes import SHAPES


def run_on_connect(part: Callable[[SparkSession], None]) -> None:
    with (
        run_connect_server(configure_local_spark("1g")) as url,
        SparkSession.builder.remote(url).getOrCreate() as spark,
    ):
        part(spark)


PARTS = {
    "fits": lambda args: mllib.benchmark_fits(start_local_spark("8g"), args.shape, args.family, args.penalty),
    "searches": lambda args: mllib.benchmark_searches(start_local_spark("8g"), args.search),
    "others": lambda args: mllib.benchmark_scoring_and_svd(start_local_spark("8g"), args.shape),
    "text": lambda _: text.benchmark_text(start_local_spark("6g")),
    "sparse-searches": lambda _: text.benchmark_sparse_searches(start_local_spark("6g")),
    "text-errors": lambda args: text.measure_text_errors(start_local_spark("6g"), args.data),
    "text-shortcuts": lambda args: text.measure_text_approximations(start_local_spark("6g"), args.data),
    "core": lambda args: solver.benchmark_solvers(args.data and f"{args.data}/shootout.csv.gz"),
    "tall": lambda _: scale.benchmark_tall(start_local_spark("1g")),
    "partitions": lambda _: scale.benchmark_partitions(start_local_spark("1g")),
    "wide": lambda _: scale.benchmark_wide(start_local_spark("6g")),
    "scan": lambda _: scans.benchmark_scans(start_local_spark("8g")),
    "sampling": lambda _: sampling.benchmark_sampling(start_local_spark()),
    "real": lambda args: (
        scale.benchmark_real_tasks(start_local_spark(), args.data) if args.data else print("Needs --data.")
    ),
    "wide-classes": lambda args: (
        small_data.benchmark_wide_classes(start_local_spark(), args.data)
        if args.data
        else print("Needs --data.")
    ),
    "feature-scaling": lambda _: small_data.benchmark_feature_scaling(start_local_spark()),
    "monitoring": lambda _: monitoring_at_scale.benchmark_monitoring(start_local_spark("1g")),
    "labels": lambda _: multi_output.benchmark_labels(start_local_spark("1g")),
    "domains": lambda _: domains.benchmark_domains(start_local_spark("1g")),
    "class-domains": lambda _: domains.benchmark_class_domains(start_local_spark("1g")),
    "domains-connect": lambda _: run_on_connect(domains.benchmark_domains),
    "calls": lambda _: calls.benchmark_calls(start_local_spark("1g")),
    "calls-connect": lambda _: run_on_connect(calls.benchmark_calls),
}
CHOICES = {"shape": SHAPES, "family": mllib.FAMILIES, "penalty": mllib.PENALTIES, "search": mllib.SEARCHES}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python benchmarks/speed", description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument(
        "--data", help="a directory with tasks.csv and shootout.csv.gz; without it, spectra are simulated"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    if len(args.parts) == 1:
        return PARTS[args.parts[0]](args)
    options = [argument for argument in sys.argv[1:] if argument not in args.parts]
    for part in args.parts:  # one process per benchmark, because the JVM heap size is fixed at startup
        subprocess.run([sys.executable, sys.argv[0], part, *options], check=True)


main()
