"""Run the commands on the IDRC 2002 Shootout data, which has tablet spectra from two instruments.

    python benchmarks/shootout.py FILE accuracy   # train and score on 10 splits, against the supervised search
    python benchmarks/shootout.py FILE million    # spark-submit on a million unlabeled rows

FILE is a CSV file with the columns `domain` (inst1 or inst2), `label` and the wavelengths. Row i of both
instruments is the same tablet.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from process_timing import SPARK_SUBMIT, run_process

from s2spark.cli import main as s2spark
from s2spark.cli.arguments import parse_arguments
from s2spark.cli.session import open_session

LABELED_COUNT, VALIDATION_COUNT = 135, 20
TRAIN = "train --input labeled.csv --label label --model model --overwrite"
SCORE = "score --model model --input unlabeled.csv --output scored.csv --overwrite"
SEARCHES = {
    "supervised": "--param gamma1=0 --selector cv",
    "unlabeled": "--unlabeled unlabeled.csv",
    "validation": "--unlabeled unlabeled.csv --validation validation.csv",
}


def write_split(data: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Write the labeled, validation and unlabeled CSV files, and return the unlabeled rows with their labels."""
    source, target = (data[data["domain"] == name].drop(columns="domain") for name in ("inst1", "inst2"))
    order = np.random.default_rng(seed).permutation(len(source))
    labeled, validation, unlabeled = np.split(order, [LABELED_COUNT, LABELED_COUNT + VALIDATION_COUNT])
    source.iloc[labeled].to_csv("labeled.csv", index=False)
    target.iloc[validation].to_csv("validation.csv", index=False)
    target.iloc[unlabeled].drop(columns="label").to_csv("unlabeled.csv", index=False)
    return target.iloc[unlabeled]


def compute_target_error(target: pd.DataFrame) -> float:
    predictions = pd.read_csv("scored.csv")["prediction"].to_numpy()
    return float(np.sqrt(np.mean((predictions - target["label"].to_numpy()) ** 2)))


def measure_accuracy(data: pd.DataFrame, args: argparse.Namespace) -> None:
    errors = pd.DataFrame(columns=["supervised", *args.searches], dtype=float)
    with open_session(parse_arguments(TRAIN.split())):
        for seed in args.seeds:
            target = write_split(data, seed)
            for name in errors.columns:
                with contextlib.redirect_stdout(io.StringIO()):
                    if s2spark(f"{TRAIN} {SEARCHES[name]}".split()) or s2spark(SCORE.split()):
                        sys.exit(1)
                errors.loc[seed, name] = compute_target_error(target)
            print(f"split {seed}:", errors.loc[seed].round(3).to_dict(), flush=True)
    means = errors.mean()
    print(pd.DataFrame({"mean RMSE": means, "ratio": means / means["supervised"]}).round(3))


def measure_million_rows(data: pd.DataFrame, args: argparse.Namespace) -> None:
    """Time `train` on random combinations of two real rows, which keep the real mean and covariance."""
    target = write_split(data, seed=0)
    real_rows = target.drop(columns="label").astype(np.float32)
    mean, rng = real_rows.mean().to_numpy(), np.random.default_rng(0)
    Path("many.parquet").mkdir()
    for start in range(0, args.rows, 50_000):
        indices = rng.integers(len(real_rows), size=(2, min(50_000, args.rows - start)))
        angle = rng.uniform(0, 2 * np.pi, (indices.shape[1], 1)).astype(np.float32)
        first, second = (real_rows.to_numpy() - mean)[indices]
        synthetic_rows = pd.DataFrame(
            mean + np.cos(angle) * first + np.sin(angle) * second, columns=real_rows.columns
        )
        synthetic_rows.to_parquet(
            f"many.parquet/part-{start}.parquet", use_dictionary=False, compression=None
        )
    job = Path(__file__).resolve().parents[1] / "jobs" / "train.py"

    options = f"{TRAIN} --unlabeled many.parquet --validation validation.csv".split()[1:]
    start_time = time.perf_counter()
    output = run_process([*SPARK_SUBMIT, str(job), *options], ".")
    seconds = time.perf_counter() - start_time
    run_process([sys.executable, "-m", "s2spark", *SCORE.split()], ".")
    print(f"{output}\n{args.rows:,} unlabeled rows: {seconds:.0f} s, RMSE {compute_target_error(target):.3f}")


def main() -> None:
    measurements = {"accuracy": measure_accuracy, "million": measure_million_rows}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("measurement", choices=measurements, nargs="?", default="accuracy")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10), help="the splits of `accuracy`")
    search_names = list(SEARCHES)[1:]
    parser.add_argument(
        "--searches",
        nargs="+",
        choices=search_names,
        default=search_names,
        help="compared with the supervised search",
    )
    parser.add_argument("--rows", type=int, default=10**6, help="the unlabeled rows of `million`")
    args = parser.parse_args()
    data = pd.read_csv(args.file)
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        measurements[args.measurement](data, args)


if __name__ == "__main__":
    main()
