"""Time each command, in a new process, on simulated spectra of 700 wavelengths.

    python benchmarks/commands.py [--rows 2000] [--format csv] [--submit | --connect] [--runs 1] [--commands NAME …]

There are 200 labeled spectra and `--rows` unlabeled ones. `select` gets ten models' predictions for a hundred
times as many rows. `export` never uses Spark. The output is one Markdown row of median times.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np
import pandas as pd
from connect_server import run_connect_server
from local_spark import configure_local_spark
from process_timing import SPARK_SUBMIT, time_commands, time_process

from s2spark.datasets import simulate_spectra

COMMANDS = {
    "train": "--input labeled.{0} --unlabeled new.{0} --label label --model model --overwrite",
    "score": "--model model --input new.{0} --output scored.{0} --interval 0.9 --novelty-col novelty --overwrite",
    "adapt": "--model model --input new.{0} --output adapted --overwrite",
    "suggest": "--model model --input new.{0} --output lab.csv --overwrite",
    "check": "--model model --input new.{0}",
    "export": "--model model --format sql --table spectra --output model.sql --overwrite",
    "select": "--input predictions.{0} --label label --predictions model*",
}


def write_tables(working_directory: str, row_count: int, file_format: str) -> None:
    spectra = simulate_spectra(labeled=200, unlabeled=row_count, wavelengths=700).drop(
        columns=["instrument", "truth"]
    )
    values = np.random.default_rng(0).normal(size=(100 * row_count, 11))
    predictions = pd.DataFrame(values, columns=["label", *(f"model{index}" for index in range(10))])
    predictions.loc[200:, "label"] = np.nan
    tables = {
        "labeled": spectra[:200],
        "new": spectra[200:].drop(columns="label"),
        "predictions": predictions,
    }
    for name, table in tables.items():
        getattr(table.round(6), f"to_{file_format}")(
            Path(working_directory, f"{name}.{file_format}"), index=False
        )


def build_command(name: str, args: argparse.Namespace, connect_url: str | None) -> list[str]:
    """Return the command line that runs the command `name` through the launcher that `args` select."""
    program, options = [sys.executable, "-m", "s2spark", name], COMMANDS[name].format(args.format).split()
    if name == "export":
        return program + options
    if args.submit:
        program = [
            *SPARK_SUBMIT,
            str(next((Path(__file__).resolve().parents[1] / "jobs").glob(f"{name}*.py"))),
        ]
    return program + options + (["--master", connect_url] if connect_url else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--submit", action="store_true", help="through spark-submit, with a 4 GB driver")
    parser.add_argument(
        "--connect", action="store_true", help="through one Spark Connect server, with a 4 GB driver"
    )
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    args = parser.parse_args()
    server = run_connect_server(configure_local_spark("4g")) if args.connect else nullcontext()
    with tempfile.TemporaryDirectory() as working_directory, server as url:
        write_tables(working_directory, args.rows, args.format)
        commands = {name: build_command(name, args, url) for name in COMMANDS if name in args.commands}
        if "train" not in commands and commands.keys() - {"select"}:
            time_process(build_command("train", args, url), working_directory)
        seconds = time_commands(commands, working_directory, args.runs)
    launcher = "spark-submit" if args.submit else "Spark Connect" if args.connect else "`s2spark`"
    print("| `--rows` | Through |", *(f"`{name}` |" for name in seconds))
    print("|--:|---|" + "--:|" * len(seconds))
    print(
        f"| {args.rows:,} | {launcher} |",
        *(f"{statistics.median(times):.1f} s |" for times in seconds.values()),
    )


if __name__ == "__main__":
    main()
