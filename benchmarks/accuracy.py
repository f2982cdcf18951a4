"""The default search on real shifted data, against the supervised search and baselines. Needs no Spark.

    python benchmarks/accuracy_baselines.py DIRECTORY baselines.csv
    python benchmarks/accuracy.py DIRECTORY results.csv [--baselines baselines.csv] [--seeds 5] [--files NAME …]

DIRECTORY holds tasks.csv (task, file, source, target, labeled, paired, shift) and the files it names, each with the
columns `domain`, `label` and then the features. For each seed, `labeled` rows are drawn from the source domains
(`|` separates several), and up to 500 target rows are unlabeled and scored. A method that is given some of their
labels is scored on the others. Where `paired` is 1, row i of both domains is the same sample, and the target
excludes those drawn as labeled. `shift` is what a user would know; only the method "specified" reads it.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from accuracy_report import print_report, print_table
from accuracy_tasks import FOLD_COUNT, build_parser, has_classes, read_table, run_tasks

from s2spark.core.adaptation import SHIFTS, Domain, adapt
from s2spark.core.data.training import TrainingData
from s2spark.core.model_selection.grid import build_default_grid
from s2spark.core.model_selection.search import run_search
from s2spark.core.model_selection.source_statistics import summarize_target
from s2spark.core.model_selection.target_evaluation import AdaptationConfig
from s2spark.core.objective.families import Binomial, Gaussian, Poisson
from s2spark.core.objective.settings import Candidates, Settings

# Each task is (file name, source instrument, instruments pooled as the target, labeled row count).
POOLED_TASKS = [
    *((f"corn_{name}", "mp5", ["m5", "mp6"], 40) for name in ("moisture", "oil", "protein", "starch")),
    ("wheat_idrc2016", "A1", ["A2", "A3", "A4", "B4"], 120),
]


def get_family(task, rows):
    family = {"regression": Gaussian(), "count": Poisson()}.get(task.task)
    return family or Binomial().resolve_classes(int(rows.labels.max()) + 1)


def fit_source(family, features, labels, seed):
    """Run the supervised search, and return the source statistics from which any target is adapted."""
    data = TrainingData.from_arrays(features, labels).assign_folds(FOLD_COUNT, seed, family.has_classes)
    candidates = Candidates.from_penalties(Settings(), build_default_grid(data, family, Settings(), {}))
    config = AdaptationConfig(has_single_target=False)
    return run_search(data, family, candidates, "auto", config=config, is_default_grid=True)[1].source


def predict_methods(task, rows, seed):
    family = get_family(task, rows)
    source = fit_source(family, rows.features, rows.labels, seed)

    def predict_target(coefficients, intercepts):
        means = family.compute_mean(coefficients @ rows.target.T + intercepts[:, None]).T
        if not has_classes(task):
            return means[:, 0]
        return means if family.outputs > 1 else np.hstack([1 - means, means])

    def predict_adapted(label_count, shift, source=source):
        labeled_target = rows.target[:label_count], rows.truth[:label_count]
        data = TrainingData.from_arrays(rows.features, rows.labels, rows.target[label_count:], labeled_target)
        if bounds := data.find_outlier_bounds():  # `S2NetSearch` also excludes outlier rows
            data = data.drop_outliers(bounds)
        model = adapt(source, summarize_target(data.unlabeled, data.validation, family.has_classes), shift)
        return predict_target(model.coefficients, model.intercepts)

    for label_count in [0, *rows.label_counts]:
        yield "supervised", label_count, predict_target(*source.unstandardize_model(source.baseline))
        yield "auto", label_count, predict_adapted(label_count, "auto")
    if family.has_classes:  # a saved model contains no source rows
        yield "adapt", 0, predict_adapted(0, "auto", replace(source, rows=None))
    if task.shift in SHIFTS:
        yield "specified", 0, predict_adapted(0, task.shift)


def measure_pooled_instruments(data_directory, seeds):
    """Yield each instrument's RMSE relative to the labeled mean's, with a pooled model and with its own."""
    for name, source_name, target_names, labeled_count in POOLED_TASKS:
        table = read_table(data_directory / f"{name}.csv.gz")
        rows = {
            domain: group.drop(columns="domain").to_numpy(float) for domain, group in table.groupby("domain")
        }
        for seed in range(seeds):
            labeled_indices, scored_indices = np.split(
                np.random.default_rng(seed).permutation(len(rows[source_name])), [labeled_count]
            )
            labels = rows[source_name][labeled_indices, 0]
            source = fit_source(Gaussian(), rows[source_name][labeled_indices, 1:], labels, seed)
            pooled_model = adapt(
                source,
                Domain.from_features(
                    np.vstack([rows[target_name][scored_indices, 1:] for target_name in target_names])
                ),
            )
            for target_name in target_names:
                truth, features = rows[target_name][scored_indices, 0], rows[target_name][scored_indices, 1:]
                domain_model = adapt(source, Domain.from_features(features))
                models = {
                    "supervised": source.unstandardize_model(source.baseline),
                    "pooled": (pooled_model.coefficients, pooled_model.intercepts),
                    "own domain": (domain_model.coefficients, domain_model.intercepts),
                }
                constant_error = np.linalg.norm(labels.mean() - truth)
                errors = {
                    method: np.linalg.norm(features @ coefficients[0] + intercepts - truth) / constant_error
                    for method, (coefficients, intercepts) in models.items()
                }
                yield {"task": f"{name}: {source_name} → {target_name}", **errors}


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--baselines", help="the results of accuracy_baselines.py")
    args = parser.parse_args()
    run_tasks(args, predict_methods)
    print_report(pd.concat(pd.read_csv(path) for path in (args.results, args.baselines) if path))
    pooled = (
        pd.DataFrame(measure_pooled_instruments(args.data_directory, args.seeds))
        .groupby("task", sort=False)
        .mean()
    )
    title = "Instruments pooled without a domain column: RMSE over the labeled mean's"
    print_table(
        title, ["Task", *pooled], [[task, *row.map("{:.2f}".format)] for task, row in pooled.iterrows()]
    )


if __name__ == "__main__":
    main()
