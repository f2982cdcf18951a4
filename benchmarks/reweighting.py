"""Compare a supervised search's error with and without importance weights. It does not use Spark.

    python benchmarks/reweighting.py DIRECTORY [--seeds 3] [--files NAME …] [--results FILE]

DIRECTORY is as for accuracy.py, which also draws the rows. An error is the RMSE, or the error rate.
"""

from functools import partial
from pathlib import Path

import numpy as np
from accuracy import get_family
from accuracy_tasks import (
    FOLD_COUNT,
    KEY_COLUMNS,
    RESULTS_HELP,
    build_parser,
    collect_results,
    draw_task_data,
    read_tasks,
)

from s2spark.core.data.training import TrainingData
from s2spark.core.data.weights import compute_effective_size
from s2spark.core.importance import ImportanceSample, estimate_importance_weights
from s2spark.core.model_selection.grid import build_default_grid
from s2spark.core.model_selection.search import run_search
from s2spark.core.objective.settings import Candidates, Settings


def measure_task(data_directory, task, seed):
    """Yield the errors with and without the weights, and the weights' effective fraction of the rows."""
    features, labels, target, truth, _ = rows = draw_task_data(data_directory, task, seed)
    family, random = get_family(task, rows), np.random.default_rng(seed)
    weight_function = estimate_importance_weights(
        ImportanceSample.from_features(features, random),
        ImportanceSample.from_features(target, random),
        min_effective_fraction=0.25,
        seed=seed,
    )

    def compute_error(weights):
        data = TrainingData.from_arrays(features, labels, weights=weights)
        data = data.assign_folds(FOLD_COUNT, seed, family.has_classes)
        candidates = Candidates.from_penalties(
            Settings(), build_default_grid(data, family, Settings(), {"gamma1": 0})
        )
        cv_result, choice = run_search(data, family, candidates, "cv")
        fit = cv_result.fits.take(choice.index)
        means = family.compute_mean(fit.coefficients @ target.T + fit.intercepts[:, None])
        if family.has_classes:
            return 100 * np.mean((means.argmax(0) if len(means) > 1 else np.rint(means[0])) != truth)
        return np.sqrt(np.mean((means[0] - truth) ** 2))

    weights = weight_function.compute_weights(features)
    effective_fraction = compute_effective_size(weights.sum(), weights @ weights) / len(weights)
    yield {
        "unweighted": compute_error(None),
        "weighted": compute_error(weights),
        "effective": effective_fraction,
    }


def print_report(runs):
    tasks = runs.groupby(KEY_COLUMNS, sort=False)[["unweighted", "weighted", "effective"]].mean()
    tasks["ratio"] = tasks.weighted / tasks.unweighted
    print(tasks.round(3).to_string(), end="\n\n")
    summary = tasks.groupby(["task", "shift"]).agg(
        tasks=("ratio", "size"),
        geometric_mean=("ratio", lambda ratios: np.exp(np.log(ratios).mean())),
        best=("ratio", "min"),
        worst=("ratio", "max"),
        effective=("effective", "median"),
    )
    print(summary.round(3).to_string())


def main():
    parser = build_parser(__doc__, seed_count=3, has_results_file=False)
    parser.add_argument("--results", type=Path, help=RESULTS_HELP)
    args = parser.parse_args()
    tasks = read_tasks(args.data_directory, args.files).itertuples()
    print_report(collect_results(args, tasks, partial(measure_task, args.data_directory)))


if __name__ == "__main__":
    main()
