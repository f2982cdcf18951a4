"""Measure the effect of each `--preprocess` value on the accuracy benchmark's spectral regressions, without Spark.

    python benchmarks/preprocessing.py DIRECTORY results.csv [--seeds 5] [--files NAME …]

accuracy.py describes DIRECTORY and the draws. Each value is an error relative to that of the default search on the
raw spectra, with the same target labels.
"""

import numpy as np
import pandas as pd
from accuracy import predict_methods
from accuracy_report import HELD_OUT_DATASETS, print_table
from accuracy_tasks import build_parser, run_tasks

from s2spark.core.preprocessing import apply_savitzky_golay, apply_snv

SPECTRAL_DATASETS = ["shootout", "corn", "cassava", "forages", "wulfert", "milk", "wheat", "sugarcane"]
PREPROCESSORS = {
    "none": lambda spectra: spectra,
    "snv": apply_snv,
    "savgol": lambda spectra: apply_savitzky_golay(spectra, 11, 2, 0),
    "savgol:11:2:1": lambda spectra: apply_savitzky_golay(spectra, 11, 2, 1),
    "snv,savgol": lambda spectra: apply_savitzky_golay(apply_snv(spectra), 11, 2, 0),
    "snv,savgol:11:2:1": lambda spectra: apply_savitzky_golay(apply_snv(spectra), 11, 2, 1),
}


def predict_preprocessed(task, rows, seed):
    for name, preprocess in PREPROCESSORS.items():
        preprocessed = rows._replace(features=preprocess(rows.features), target=preprocess(rows.target))
        for method, label_count, predictions in predict_methods(task, preprocessed, seed):
            if method == "auto":
                yield name, label_count, predictions


def main():
    parser = build_parser(__doc__)
    parser.set_defaults(files=SPECTRAL_DATASETS)
    args = parser.parse_args()
    run_tasks(args, predict_preprocessed)
    results = pd.read_csv(args.results).query("labels != 5")
    results["data"] = results.file.str.extract(f"({'|'.join(SPECTRAL_DATASETS)})")
    errors = results.pivot_table("error", ["labels", "task", "data", "file", "source", "target"], "method")
    logs = np.log(errors[list(PREPROCESSORS)[1:]].div(errors["none"], axis=0))
    for label_count, label_logs in logs.groupby("labels"):
        groups = {
            (f"{name} (held out)" if name in HELD_OUT_DATASETS else name): group_logs
            for name, group_logs in label_logs.groupby("data")
        }
        groups["All but those held out"] = label_logs.query("data not in @HELD_OUT_DATASETS")
        rows = [
            [name, len(group_logs), *np.exp(group_logs.mean()).map("{:.2f}".format)]
            for name, group_logs in groups.items()
        ]
        print_table(f"With {label_count} target labels: geometric means", ["Data", "Tasks", *logs], rows)


if __name__ == "__main__":
    main()
