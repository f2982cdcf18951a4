"""Measure the false positive rate and the recall of the test for mistyped labels, without Spark.

    python benchmarks/label_outliers.py DIRECTORY [--seeds 5] [--files NAME …] [--trials 100]

DIRECTORY is as for accuracy.py. An error ratio is a ridge regression's leave-one-out RMSE on the valid rows, over
that of a fit on those rows alone. A typo is harmful if the ratio exceeds 1.1.
"""

import numpy as np
import pandas as pd
from accuracy_tasks import build_parser, draw_task_data, read_tasks

from s2spark.core.data.blocks import Block
from s2spark.core.data.label_outliers import find_label_outliers
from s2spark.core.data.ridge_residuals import RidgePath, standardize_features

TYPOS = {"×10": [10], "×100": [100], "÷10": [0.1], "sign": [-1], "three": [10, 10, 0.1]}
SIMULATIONS = {
    "normal": lambda x, random: x[:, 0] + random.normal(size=len(x)),
    "lognormal": lambda x, random: np.exp(x[:, 0] + random.normal(size=len(x))),
    "log-linear": lambda x, random: np.exp(1.5 * x[:, 0] + random.normal(size=len(x)) / 10),
    "Student-t(2)": lambda x, random: 10 + x[:, 0] + random.standard_t(2, len(x)),
    "Cauchy": lambda x, random: x[:, 0] + random.standard_cauchy(len(x)),
    "Pareto(1.2)": lambda x, random: 1 + random.pareto(1.2, len(x)),
    "78% zeros": lambda x, random: random.lognormal(0, 1, len(x)) * (random.random(len(x)) > 0.78),
    "97% zeros": lambda x, random: random.lognormal(0, 1, len(x)) * (random.random(len(x)) > 0.97),
    "far feature": lambda x, random: 10 + 5 * x[:, 1] + random.normal(size=len(x)),
    "rare category": lambda x, random: 10 + 90 * x[:, 2] + random.normal(size=len(x)),
    "rare step": lambda x, random: 10 + 90 * (x[:, 0] > np.sort(x[:, 0])[-4]) + random.normal(size=len(x)),
    "overdispersed counts": lambda x, random: random.poisson(np.exp(x[:, 0] + random.normal(size=len(x)))),
}


def simulate_features(random, row_count):
    features = random.normal(size=(row_count, 8))
    features[0, 1], features[:, 2] = 30, np.isin(np.arange(row_count), [1, 2, 3])
    return features


def compute_ridge_error(path, labels, is_count, is_scored, is_removed):
    """Return the leave-one-out RMSE on the rows `is_scored`, of a ridge fit without the rows `is_removed`."""
    targets = np.log(labels + 0.5) if is_count else labels
    residuals = path.compute_residuals(targets, np.flatnonzero(is_removed))[0]
    predictions = targets - residuals[(residuals[:, ~is_removed] ** 2).mean(1).argmin()]
    predictions = np.exp(predictions) - 0.5 if is_count else predictions
    return np.sqrt(np.mean((predictions - labels)[is_scored] ** 2))


def measure_typos(features, labels, is_count, random):
    """Yield each typo type, its recall, the count of valid labels removed, and the error ratio before and after."""
    path, empty_mask = RidgePath.from_features(standardize_features(features)), np.zeros(len(labels), bool)
    for name, factors in TYPOS.items():
        if is_count and name == "sign":
            continue
        indices, mistyped = random.choice(np.flatnonzero(labels), len(factors), False), labels.copy()
        mistyped[indices] *= factors
        mistyped = np.floor(mistyped) if is_count else mistyped
        is_outlier = find_label_outliers(Block.from_arrays(features, mistyped), is_count)
        is_valid = mistyped == labels
        errors = [
            compute_ridge_error(path, mistyped, is_count, is_valid, mask) for mask in (empty_mask, is_outlier)
        ]
        clean_error = compute_ridge_error(path, labels, is_count, is_valid, ~is_valid)
        yield name, is_outlier[indices].mean(), is_outlier[is_valid].sum(), *np.divide(errors, clean_error)


def report_real_data(data_directory, prefixes, seed_count):
    tasks = read_tasks(data_directory, prefixes).query("task in ('regression', 'count')")
    masks, records = [], []
    for task in tasks.drop_duplicates(["file", "source"]).itertuples():
        for seed in range(seed_count):
            rows, random = (
                draw_task_data(data_directory, task, seed),
                np.random.default_rng([seed, task.Index]),
            )
            masks.append(
                find_label_outliers(Block.from_arrays(rows.features, rows.labels), task.task == "count")
            )
            results = measure_typos(rows.features, rows.labels, task.task == "count", random)
            records += [(task.file, *result) for result in results]
    print(f"Removed {sum(map(sum, masks))} of {sum(map(len, masks))} labels in {len(masks)} unchanged draws.")
    table = pd.DataFrame(records, columns=["file", "typo", "recall", "removed", "before", "after"])
    print(f"Removed {table.removed.sum()} valid labels in {len(table)} draws with typos.")
    summary = table.groupby("typo", sort=False)[["before", "after"]].agg(
        [("within 10%", lambda ratios: np.mean(ratios <= 1.1)), "median", "max"]
    )
    summary["recall", "all"] = table.groupby("typo").recall.mean()
    summary["recall", "harmful"] = table.query("before > 1.1").groupby("typo").recall.mean()
    print(summary.round(2).to_string())
    print(table.query("after > 1.1").groupby("file").after.agg(["size", "max"]).round(2).to_string())


def report_simulations(trial_count):
    random = np.random.default_rng(0)
    for name, simulate_labels in SIMULATIONS.items():
        for row_count in (30, 120):
            samples = [simulate_features(random, row_count) for _ in range(trial_count)]
            masks = [
                find_label_outliers(Block.from_arrays(x, simulate_labels(x, random)), "counts" in name)
                for x in samples
            ]
            print(
                f"{name}, {row_count} rows: a label is removed in {np.any(masks, axis=1).mean():.1%} of trials"
            )


def main():
    parser = build_parser(__doc__, has_results_file=False)
    parser.add_argument("--trials", type=int, default=100)
    args = parser.parse_args()
    report_real_data(args.data_directory, args.files, args.seeds)
    report_simulations(args.trials)


if __name__ == "__main__":
    main()
