"""Measure the intervals, the estimated error and the novelty on the accuracy benchmark's tasks, without Spark.

    python benchmarks/uncertainty.py DIRECTORY results.csv [--seeds 5] [--files NAME …]

DIRECTORY is as for accuracy.py. Intervals are scored on the target's rows whose labels the model was not given, and
for "no shift" on the source's rows that were not drawn. For novelty, the model is adapted to half of the target's
rows, and scores the other half, both clean and corrupted in each of several ways.
"""

import numpy as np
from accuracy_report import HELD_OUT_DATASETS, print_table
from accuracy_tasks import (
    MAX_TARGET_ROWS,
    build_parser,
    collect_results,
    draw_task_data,
    has_classes,
    read_table,
    read_tasks,
)
from local_models import adapt_to_block, build_target_block, evaluate_model, fit_adapter

MIN_UNUSED_ROWS = 15


def adapt_model(adapter, features, labels, label_count):
    """Return the model of one domain whose first `label_count` rows are labeled."""
    return adapt_to_block(adapter, build_target_block(features, labels, np.arange(len(labels)) < label_count))


def corrupt_rows(features, deviations, random):
    """Return the corrupted `features` by corruption type. A spike is 20 standard deviations."""
    (row_count, feature_count), varying_columns = features.shape, np.flatnonzero(deviations)
    is_spike = np.arange(feature_count) == random.choice(varying_columns, row_count)[:, None]
    return {
        "clean": features,
        "×100": features * 100,
        "÷100": features / 100,
        "blank": features * 0,
        "half-empty": features * (np.arange(feature_count) < feature_count // 2),
        "reversed": features[:, ::-1],
        "spiked": features + 20 * deviations * is_spike,
        "−999": np.where(is_spike, -999, features),
    }


def load_unused_source_rows(data_directory, task, seed):
    """Return the features and labels of the source rows that were not drawn for training."""
    table = read_table(data_directory / task.file)
    labels = np.unique(table.label, return_inverse=True)[1] if has_classes(task) else table.label
    rows = table.assign(label=labels)[table.domain.isin(task.source.split("|"))].drop(columns="domain")
    unused_indices = np.random.default_rng(seed).permutation(len(rows))[task.labeled :][:MAX_TARGET_ROWS]
    return rows.to_numpy(float)[unused_indices, 1:], rows.to_numpy(float)[unused_indices, 0]


def compute_metrics(data_directory, task, seed):
    """Yield (setting, metric name, value) triples."""
    rows = draw_task_data(data_directory, task, seed)
    adapter, source_rows = fit_adapter(task, rows, seed), load_unused_source_rows(data_directory, task, seed)
    settings = {
        f"{count} target labels": (rows.target, rows.truth, count) for count in [0, *rows.label_counts]
    }
    if len(source_rows[1]) >= MIN_UNUSED_ROWS:
        settings["no shift"] = *source_rows, 0
        novelty = (
            adapt_model(adapter, rows.target, rows.truth, 0)
            .build_scorer()
            .compute_novelty(source_rows[0], np.ones(len(source_rows[1]), int))
        )
        yield "novelty", "clean, source", 100 * np.mean(novelty > 1)
    for setting, (features, labels, label_count) in settings.items():
        model = adapt_model(adapter, features, labels, label_count)
        for name, value in evaluate_model(model, features[label_count:], labels[label_count:]).items():
            yield setting, name, value
    half = len(rows.truth) // 2
    scorer = adapt_model(adapter, rows.target[:half], rows.truth[:half], 0).build_scorer()
    deviations = np.maximum(rows.features.std(0), rows.target.std(0)) * (np.ptp(rows.features, axis=0) > 0)
    for name, features in corrupt_rows(rows.target[half:], deviations, np.random.default_rng(seed)).items():
        novelty = scorer.compute_novelty(features, np.zeros(len(features), int))
        yield "novelty", name, 100 * np.mean(novelty > 1)


def print_report(results):
    results["data"] = np.where(results.file.str.startswith(HELD_OUT_DATASETS), "held out", "development")
    results["problem"] = results.task.replace({"multiclass": "classification"})
    index_columns = ["data", "problem", "setting", "file", "source", "target"]
    table = results.pivot_table("value", index_columns, "metric", sort=False)
    table["ratio"] = (table.expected + 1e-9) / (table.error + 1e-9)
    is_novelty = table.index.get_level_values("setting") == "novelty"
    errors = (table[~is_novelty].groupby(index_columns[:3])).agg(
        **{
            "Tasks": ("error", "size"),
            "Covered, %": ("covered", "mean"),
            "… minimum": ("covered", "min"),
            "Width / narrowest": ("width", "median"),
            "Estimated error / true error": ("ratio", "median"),
            "… minimum ": ("ratio", "min"),
            "… above 0.5, % of tasks": ("ratio", lambda ratios: 100 * (ratios > 0.5).mean()),
        }
    )
    novelty_rates = table[is_novelty].dropna(axis=1, how="all").groupby(index_columns[:2])
    for title, metrics in {
        "90% intervals, and the estimated error": errors,
        "Rows with a novelty above 1, %: the mean over the tasks": novelty_rates.mean(),
        "… and the median": novelty_rates.median(),
    }.items():
        print_table(
            title,
            ["", *metrics],
            [[", ".join(key), *row.map("{:.3g}".format)] for key, row in metrics.iterrows()],
        )


def main():
    args = build_parser(__doc__).parse_args()

    def evaluate_task(task, seed):
        for setting, metric, value in compute_metrics(args.data_directory, task, seed):
            yield {"setting": setting, "metric": metric, "value": value}

    tasks = read_tasks(args.data_directory, args.files).itertuples()
    print_report(collect_results(args, tasks, evaluate_task))


if __name__ == "__main__":
    main()
