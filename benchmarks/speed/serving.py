"""Time `s2spark score` against pandas and against an earlier commit, and `predict` against scikit-learn.

    python benchmarks/speed/serving.py [score] [submit] [predict] [--runs 3] [--baseline COMMIT]

score    A cold `s2spark score` of a CSV file of 12,000 spectra of 550 wavelengths, against a cold pandas script
         that only reads and writes that file.
submit   The same command through spark-submit, against the code of `--baseline`, which trains its own model.
predict  A warm `predict` of one row from an array, against scikit-learn's for a model of the same size.
"""

import argparse
import io
import subprocess
import sys
import tarfile
import tempfile
import timeit
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import numpy as np
from process_timing import SPARK_SUBMIT, print_comparison, time_commands, time_process
from sklearn.linear_model import LogisticRegression, Ridge

from s2spark.datasets import simulate_spectra
from s2spark.inference import load_model

ROOT = Path(__file__).resolve().parents[2]
PARTS = ("score", "submit", "predict")
ROW_COUNT, WAVELENGTH_COUNT = 12_000, 550
PANDAS_SCRIPT = "import pandas; pandas.read_csv('new.csv').to_csv('copy.csv', index=False)"


def write_tables(directory: str) -> np.ndarray:
    """Write labeled.csv, target.csv and new.csv, and return the spectra of target.csv."""
    table = simulate_spectra(labeled=200, unlabeled=ROW_COUNT, wavelengths=WAVELENGTH_COUNT).round(6)
    spectra, labels = table.filter(like="nm"), table["label"][:200]
    grades = np.where(labels > labels.median(), "high", "low")
    tables = {
        "labeled": spectra[:200].copy().assign(label=labels, grade=grades, instrument="A"),
        "target": spectra[200:400].copy().assign(instrument="B"),
        "new": spectra[200:],
    }
    for name, rows in tables.items():
        rows.to_csv(Path(directory, f"{name}.csv"), index=False)
    return spectra[200:400].to_numpy()


def build_command(source_root: Path, *arguments: object) -> list[str]:
    """Return `arguments` as a command that imports s2spark from `source_root`."""
    return ["env", f"PYTHONPATH={source_root}", *map(str, arguments)]


def train_model(source_root: Path, directory: str, label: str, model: str, *extra_options: str) -> None:
    options = [
        *extra_options,
        "--input",
        "labeled.csv",
        "--label",
        label,
        "--features",
        "nm*",
        "--model",
        model,
    ]
    time_process(build_command(source_root, sys.executable, "-m", "s2spark", "train", *options), directory)


def build_score_options(model: str) -> list[str]:
    return ["--model", model, "--input", "new.csv", "--output", "scored.csv", "--overwrite"]


def benchmark_score(directory: str, run_count: int) -> None:
    command = build_command(ROOT, sys.executable, "-m", "s2spark", "score", *build_score_options("model"))
    commands = {
        "`s2spark score`": command,
        "pandas reads and writes the file": [sys.executable, "-c", PANDAS_SCRIPT],
    }
    print_comparison(time_commands(commands, directory, run_count))


def benchmark_submit(directory: str, run_count: int, baseline: str | None) -> None:
    commands = {
        "spark-submit": build_command(
            ROOT, *SPARK_SUBMIT, ROOT / "jobs/score.py", *build_score_options("model")
        )
    }
    if baseline:
        root = Path(directory, "baseline")
        archive = subprocess.check_output(["git", "archive", baseline, "s2spark", "jobs"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(root, filter="data")
        train_model(root, directory, "label", "baseline-model")
        options = build_score_options("baseline-model")
        commands[f"spark-submit at {baseline}"] = build_command(
            root, *SPARK_SUBMIT, root / "jobs/score.py", *options
        )
    print_comparison(time_commands(commands, directory, run_count))


def benchmark_predict(directory: str, spectra: np.ndarray) -> None:
    """Print the median times of `predict` on one row, for pipelines that `train` saves."""
    train_model(ROOT, directory, "grade", "classifier")
    train_model(
        ROOT, directory, "label", "domain-model", "--unlabeled", "target.csv", "--domain", "instrument"
    )
    row, targets = spectra[:1].copy(), np.arange(len(spectra)) % 2
    ridge, logistic = Ridge().fit(spectra, targets), LogisticRegression().fit(spectra, targets)
    diagnostics = {"lowerCol": "lower", "upperCol": "upper", "noveltyCol": "novelty"}
    cases = [
        ("A regression pipeline", "model", {}, None, ridge),
        ("A classification pipeline", "classifier", {}, None, logistic),
        (
            "Regression with domains, intervals and novelty",
            "domain-model",
            diagnostics,
            {"instrument": "B"},
            ridge,
        ),
    ]
    print("\n| `predict` of one row | s2spark | scikit-learn | Speedup |\n|---|--:|--:|--:|")
    for description, name, params, columns, peer in cases:
        model = load_model(Path(directory, name), **params)
        calls = partial(model.predict, row, columns), partial(peer.predict, row)
        runs = [[timeit.timeit(call, number=200) / 200 for call in calls] for _ in range(15)]
        model_time, peer_time = 1e6 * np.median(runs, axis=0)
        print(
            f"| {description} | {model_time:.0f} µs | {peer_time:.0f} µs | {peer_time / model_time:.2f}× |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--baseline", metavar="COMMIT", help="the earlier code to time through spark-submit")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as directory:
        spectra = write_tables(directory)
        train_model(ROOT, directory, "label", "model")
        if "score" in args.parts:
            benchmark_score(directory, args.runs)
        if "submit" in args.parts:
            benchmark_submit(directory, args.runs, args.baseline)
        if "predict" in args.parts:
            benchmark_predict(directory, spectra)


if __name__ == "__main__":
    main()
