"""Measure the classifiers' ensemble on the simulated tasks of class_scenarios.py, without Spark.

python benchmarks/class_simulations.py
"""

from dataclasses import replace

import numpy as np
from accuracy import fit_source
from accuracy_report import print_table
from class_scenarios import SCENARIOS

from s2spark.core.adaptation import Domain, adapt
from s2spark.core.objective.families import Binomial

SEED_COUNT = 8


def compute_error_rates(simulate_task, seed):
    """Return the error rates in percent of the supervised model, the default search and `adapt`."""
    features, labels, target, truth = simulate_task(np.random.default_rng(seed))
    source = fit_source(Binomial().resolve_classes(labels.max() + 1), features, 1.0 * labels, seed)
    models = [
        adapt(variant, Domain.from_features(target)) for variant in (source, replace(source, rows=None))
    ]
    predictors = [source.unstandardize_model(source.baseline)]
    predictors += [(model.coefficients, model.intercepts) for model in models]
    logits = [target @ coefficients.T + intercepts for coefficients, intercepts in predictors]
    return [
        100 * np.mean((values.argmax(1) if values.shape[1] > 1 else values[:, 0] > 0) != truth)
        for values in logits
    ]


def main():
    rows = []
    for name, simulate_task in SCENARIOS.items():
        errors = np.array([compute_error_rates(simulate_task, seed) for seed in range(SEED_COUNT)])
        worst_changes = (errors[:, 1:] - errors[:, :1]).max(0)
        rows.append([name, *map("{:.1f}".format, errors.mean(0)), *map("{:+.1f}".format, worst_changes)])
    print_table(
        "Error rates", ["Task", "Supervised", "Default", "`adapt`", "Worst seed: default", "… `adapt`"], rows
    )


if __name__ == "__main__":
    main()
