"""Compare TRI and ADJ with cross-validation, on MLlib's estimators and on an s2net penalty path.

    python benchmarks/selection.py [--trials 8] [TASK …]

Each value is the true error of a rule's choice over that of the best candidate, on the unlabeled rows. Plain
cross-validation minimizes the same five-fold errors that TriAdjSelector passes to TRI and ADJ.
"""

import argparse

import numpy as np
import pandas as pd
from local_spark import start_local_spark
from pyspark.ml import Pipeline
from pyspark.ml.classification import DecisionTreeClassifier
from pyspark.ml.feature import PolynomialExpansion
from pyspark.ml.linalg import Vectors
from pyspark.ml.regression import DecisionTreeRegressor, LinearRegression
from pyspark.ml.tuning import ParamGridBuilder

from s2spark import HypothesisSequence, S2NetRegressor, TriAdjEvaluator, TriAdjSelector
from s2spark.datasets import simulate_spectra

UNLABELED_COUNT = 1000
DEPTHS = [1, 2, 3, 4, 6, 8, 12]


def build_polynomial(rng):
    """Degrees 1 to 8 for a step, from 20 labeled rows."""
    x = rng.uniform(-1, 1, (20 + UNLABELED_COUNT, 1))
    expansion = PolynomialExpansion(inputCol="features", outputCol="powers")
    pipeline = Pipeline(stages=[expansion, LinearRegression(featuresCol="powers")])
    return x, (x[:, 0] >= 0) + rng.normal(0, 0.05, len(x)), pipeline, expansion.degree, range(1, 9)


def simulate_friedman(rng):
    x = rng.random((200 + UNLABELED_COUNT, 5))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    return x, y + rng.normal(0, 3, len(x))


def build_regression_tree(rng):
    """Depths 1 to 12 for Friedman's function with noise, from 200 labeled rows."""
    tree = DecisionTreeRegressor(seed=0)
    return *simulate_friedman(rng), tree, tree.maxDepth, DEPTHS


def build_classification_tree(rng):
    """Depths 1 to 12, to classify whether Friedman's function with noise is above its median."""
    (x, y), tree = simulate_friedman(rng), DecisionTreeClassifier(seed=0)
    return x, (y > np.median(y)).astype(float), tree, tree.maxDepth, DEPTHS


def build_s2net_path(rng):
    """Ridge penalties from 10 to 1e-6 on spectra, from 60 labeled rows of another instrument."""
    table = simulate_spectra(labeled=60, unlabeled=UNLABELED_COUNT, seed=int(rng.integers(2**31)))
    regressor = S2NetRegressor()
    return (
        table.filter(like="nm").to_numpy(),
        table["truth"].to_numpy(),
        regressor,
        regressor.lambda2,
        np.logspace(1, -6, 8),
    )


TASKS = {
    task.__name__.removeprefix("build_"): task
    for task in (build_polynomial, build_regression_tree, build_classification_tree, build_s2net_path)
}


def select_indices(scores, error_name):
    table = pd.DataFrame(scores.collect(), columns=scores.columns)
    return {
        f"TRI, {error_name}": table["index"][table["admissible"]].max(),
        f"ADJ, {error_name}": table["adjustedDistance"].idxmin(),
        f"smallest, {error_name}": table["labeledDistance"].idxmin(),
    }


def run_trial(spark, task, seed):
    x, y, estimator, param, values = task(np.random.default_rng(seed))
    labels = [*y[:-UNLABELED_COUNT].tolist(), *[None] * UNLABELED_COUNT]
    data = list(zip(map(Vectors.dense, x), labels, strict=True))
    rows = spark.createDataFrame(data, ["features", "label"]).coalesce(1).localCheckpoint()
    grid = ParamGridBuilder().addGrid(param, values).build()
    is_classifier = isinstance(estimator, DecisionTreeClassifier)
    evaluator = TriAdjEvaluator(metric="disagreement" if is_classifier else "rmse")

    selector = TriAdjSelector(
        estimator=estimator, estimatorParamMaps=grid, evaluator=evaluator, parallelism=2
    )
    chosen = {"default": selector.fit(rows).bestIndex}
    chosen |= select_indices(selector.setRule("published").fit(rows).scores, "cross-validated errors")
    models = estimator.fit(rows if isinstance(estimator, S2NetRegressor) else rows.dropna(), grid)
    scored = HypothesisSequence.fromModels(models, output="prediction").transform(rows)
    chosen |= select_indices(evaluator.scores(scored), "training errors")
    chosen["plain cross-validation"] = chosen.pop("smallest, cross-validated errors")
    del chosen["smallest, training errors"]

    predictions = np.array([row.predictions for row in scored.where("label is null").collect()])
    squared_errors = np.mean((predictions - y[-UNLABELED_COUNT:, None]) ** 2, axis=0)
    true_errors = squared_errors if is_classifier else np.sqrt(squared_errors)
    return {rule: true_errors[index] / true_errors.min() for rule, index in chosen.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; default: all")
    parser.add_argument("--trials", type=int, default=8)
    options = parser.parse_args()
    spark = start_local_spark()
    # Code generation is disabled because its compile time exceeds the query time on small inputs.
    spark.conf.set("spark.sql.codegen.wholeStage", False)
    spark.conf.set("spark.sql.codegen.factoryMode", "NO_CODEGEN")
    spark.conf.set("spark.sql.adaptive.enabled", False)
    for name in options.tasks or TASKS:
        ratios = pd.DataFrame([run_trial(spark, TASKS[name], seed) for seed in range(options.trials)])
        print(f"\n{name}, {options.trials} trials: {TASKS[name].__doc__}")
        print(ratios.agg(["median", "mean", "max"]).T.round(2).to_string())


if __name__ == "__main__":
    main()
