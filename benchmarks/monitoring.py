"""Evaluate `suggest` and `drift` on the accuracy benchmark's tasks, without Spark.

    python benchmarks/monitoring.py DIRECTORY CACHE [--seeds 3] [--files NAME …] [--only suggest|drift]

DIRECTORY is as for accuracy.py, and the directory CACHE stores the fitted sources.

suggest: the model is adapted to one half of the target, which is the pool to label, and is scored on the other
half; then the halves swap. Errors are relative to the supervised search's.
drift: a model fitted only on the source gets 30 target rows, and 30 unused ones of the source. A
model that was adapted to half of the target gets 30 rows of the other half, and then all of it.
"""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import fit_source, get_family
from accuracy_report import HELD_OUT_DATASETS, print_table
from accuracy_tasks import build_parser, compute_errors, draw_task_data, has_classes, read_tasks
from scipy.spatial.distance import cdist

from s2spark.core.adaptation import Domain, adapt
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.data.blocks import Block
from s2spark.core.data.moments import Moments
from s2spark.core.diagnostics.active_learning import ActiveLearner
from s2spark.core.diagnostics.drift import DriftDetector
from s2spark.core.diagnostics.profile import Reference
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.core.objective.families import expand_probabilities

LABEL_COUNT, MIN_TARGET_ROWS, RANDOM_DRAWS = 10, 40, 4
CHECKED_ROWS, CHECK_COUNT = 30, 10


class SourceModel:
    """The source statistics that a saved model stores."""

    def __init__(self, task, rows, seed, args):
        self.unused_source_rows = draw_task_data(
            args.data_directory, task._replace(target=task.source, paired=1), seed
        ).target
        path = args.cache / f"{task.file}-{task.source}-{task.labeled}-{seed}.pickle".replace("|", "+")
        if not path.exists():
            family = get_family(task, rows)
            path.write_bytes(pickle.dumps(fit_source(family, rows.features, rows.labels, seed)))
        self.source = replace(pickle.loads(path.read_bytes()), rows=None)
        self.labeled = Moments.from_block(Block.from_arrays(rows.features), full=False, extremes=True)
        self.reference = Reference.from_source(self.source, self.labeled, rows.features, None)
        self.baseline = LinearPredictor(*self.source.unstandardize_model(self.source.baseline))

    def adapt_domain(self, domain):
        """Return the domain's profile and predictor."""
        adapted = adapt(self.source, domain)
        target = StandardizedDomain(self.source, domain)
        row_profile = self.reference.summarize_rows(target, self.labeled, 1)
        profile = self.reference.build_profile(target, row_profile, adapted, 1)
        return profile, LinearPredictor(adapted.coefficients, adapted.intercepts)

    def suggest_rows(self, features, domain):
        learner = ActiveLearner(self.source, self.labeled, self.reference, *self.adapt_domain(domain))
        return learner.choose_rows(Block.from_arrays(features), LABEL_COUNT)[0]

    def build_detector(self, profile, predictor):
        return DriftDetector(
            self.source, self.reference.scaler, profile, predictor.coefficients, self.labeled.extremes
        )


def select_kennard_stone(features, row_count):
    """Return `row_count` row indices: the most distant pair, then greedily the farthest from those chosen."""
    distances = cdist(features, features)
    chosen = list(np.unravel_index(distances.argmax(), distances.shape))
    while len(chosen) < row_count:
        chosen.append(distances[chosen].min(0).argmax())
    return np.array(chosen)


def measure_suggestions(task, rows, model, random):
    """Yield each selection method, and its error relative to the supervised model's."""
    if len(rows.truth) < MIN_TARGET_ROWS:
        return
    for half in (0, 1):
        pool, labels = rows.target[half::2], rows.truth[half::2]
        pool_domain = Domain.from_features(pool)

        def build_labeled_domain(indices, pool_domain=pool_domain, pool=pool, labels=labels):
            return replace(pool_domain, labeled=Block.from_arrays(pool[indices], labels[indices]))

        def compute_error(predictor, half=half):
            margins = predictor.coefficients @ rows.target[1 - half :: 2].T + predictor.intercepts[:, None]
            means = model.source.family.compute_mean(margins).T
            predictions = expand_probabilities(means) if has_classes(task) else means[:, 0]
            target_error = compute_errors(task, predictions, rows.truth[1 - half :: 2])[0]
            # One percentage point is added to error rates, so that ratios are finite where a rate is 0.
            return target_error + 1 if has_classes(task) else target_error

        first_round = model.suggest_rows(pool, pool_domain)
        draws = [random.permutation(len(pool)) for _ in range(RANDOM_DRAWS)]
        for method, indices in [
            *(("10 random", permutation[:LABEL_COUNT]) for permutation in draws),
            ("10 by Kennard–Stone", select_kennard_stone(pool, LABEL_COUNT)),
            ("10 suggested", first_round),
            *(("20 random", permutation[: 2 * LABEL_COUNT]) for permutation in draws),
            (
                "10 + 10 suggested",
                np.append(first_round, model.suggest_rows(pool, build_labeled_domain(first_round))),
            ),
        ]:
            yield (
                method,
                compute_error(adapt(model.source, build_labeled_domain(indices)))
                / compute_error(model.baseline),
            )


def measure_drift(task, rows, model, random):
    """Yield the name of each check, and whether it detected drift."""

    def detect_drift(detector, features, row_count):
        return detector.compute_metrics(
            Domain.from_features(features[random.permutation(len(features))[:row_count]])
        )["drifted"]

    source_detector = model.build_detector(model.reference.profile, model.baseline)
    for _ in range(CHECK_COUNT if task.shift == "measurement" else 0):
        yield "another instrument, 30 rows", detect_drift(source_detector, rows.target, CHECKED_ROWS)
    for _ in range(CHECK_COUNT if len(model.unused_source_rows) >= CHECKED_ROWS else 0):
        yield (
            "the source again, 30 rows",
            detect_drift(source_detector, model.unused_source_rows, CHECKED_ROWS),
        )
    for _ in range(CHECK_COUNT if len(rows.truth) >= MIN_TARGET_ROWS else 0):
        reference_rows, new_rows = np.array_split(random.permutation(rows.target), 2)
        detector = model.build_detector(*model.adapt_domain(Domain.from_features(reference_rows)))
        yield "the same, 30 rows", detect_drift(detector, new_rows, CHECKED_ROWS)
        yield "the same, all rows", detect_drift(detector, new_rows, len(new_rows))


def print_report(title, results, compute_mean):
    """Print the `compute_mean` over tasks for each problem type, and return the table by task."""
    by_task = results.pivot_table("value", ["problem", "task"], "method", compute_mean)[
        results["method"].unique()
    ]
    rows = [
        [
            f"{problem} ({len(problem_results)})",
            *(f"{compute_mean(problem_results[name].dropna()):.3f}" for name in problem_results),
        ]
        for problem, problem_results in by_task.groupby("problem")
    ]
    print_table(title, ["Tasks", *by_task], rows)
    return by_task


def main():
    parser = build_parser(__doc__, seed_count=3, has_results_file=False)
    parser.add_argument("cache", type=Path)

    parser.add_argument("--only", choices=["suggest", "drift"])
    args = parser.parse_args()
    args.cache.mkdir(exist_ok=True)

    measures = {
        name: function
        for name, function in [("suggest", measure_suggestions), ("drift", measure_drift)]
        if args.only in (None, name)
    }
    records = []
    for task in read_tasks(args.data_directory, args.files).itertuples():
        problem = "classification" if has_classes(task) else task.task
        if task.file.startswith(HELD_OUT_DATASETS):
            problem += ", held out"
        for seed in range(args.seeds):
            rows = draw_task_data(args.data_directory, task, seed)
            if has_classes(task) and rows.truth.max() > rows.labels.max():
                # A model rejects a class index above those of its source.
                continue
            model = SourceModel(task, rows, seed, args)
            records += [
                (name, problem, f"{task.file}: {task.source} → {task.target}", *result)
                for name, measure in measures.items()
                for result in measure(task, rows, model, np.random.default_rng(seed))
            ]
    results = pd.DataFrame(records, columns=["measure", "problem", "task", "method", "value"]).astype(
        {"value": float}
    )
    for name, measure_results in results.groupby("measure"):
        if name == "suggest":
            print_report(
                "Error relative to the supervised search's",
                measure_results,
                lambda values: np.exp(np.log(values).mean()),
            )
        else:
            rates = print_report(
                "The fraction of checks that detect drift", measure_results, lambda values: values.mean()
            )
            is_wrong = (rates - rates.columns.str.startswith("another")).abs().max(axis=1) > 0.1
            print(
                f"\nTasks on which some check is wrong in over 10% of calls\n{rates[is_wrong].round(2).to_string()}"
            )


if __name__ == "__main__":
    main()
