"""Compare the cold-start time of `s2spark train` with that of a script that saves one MLlib pipeline.

    python benchmarks/cold_start.py [--runs 3] [--programs NAME …]

The file has 80 simulated spectra of 700 wavelengths, half of them labeled. Each run is a new process, and the
programs alternate. The script fits one elastic net, whereas `train` validates every value and tunes. The script is
timed with Spark's defaults, as a user would write it, and again with the settings that `train` uses.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from process_timing import print_comparison, time_commands

from s2spark.cli.session import QUICK_START
from s2spark.datasets import simulate_spectra

MLLIB_SCRIPT = """
import json, os, sys
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import LinearRegression
from pyspark.sql import SparkSession

settings = {"spark.master": "local[*]", "spark.ui.enabled": "false", **json.loads(sys.argv[1])}
spark = SparkSession.builder.config(map=settings).getOrCreate()
rows = spark.read.csv("spectra.csv", header=True, inferSchema=True).where("label is not null")
assembler = VectorAssembler(inputCols=rows.columns[1:], outputCol="features")
elastic_net = LinearRegression(regParam=0.01, elasticNetParam=0.5)
Pipeline(stages=[assembler, elastic_net]).fit(rows).write().save(f"mllib-{os.getpid()}")
spark.stop()
"""
TRAIN_OPTIONS = ["--input", "spectra.csv", "--label", "label", "--model", "model", "--overwrite"]
# Maps each value of --programs to its description and its arguments for Python.
PROGRAMS = {
    "train": ("`s2spark train`", ["-m", "s2spark", "train", *TRAIN_OPTIONS]),
    "mllib": ("MLlib script, Spark's defaults", ["-c", MLLIB_SCRIPT, "{}"]),
    "mllib-tuned": ("MLlib script, the settings of `train`", ["-c", MLLIB_SCRIPT, json.dumps(QUICK_START)]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    args = parser.parse_args()
    commands = {
        description: [sys.executable, *arguments]
        for description, arguments in map(PROGRAMS.get, args.programs)
    }
    with tempfile.TemporaryDirectory() as working_directory:
        spectra = simulate_spectra(labeled=40, unlabeled=40, wavelengths=700)
        spectra.drop(columns=["instrument", "truth"]).round(6).to_csv(
            Path(working_directory, "spectra.csv"), index=False
        )
        print_comparison(time_commands(commands, working_directory, args.runs))


if __name__ == "__main__":
    main()
