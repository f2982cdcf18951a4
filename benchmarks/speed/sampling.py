"""Compare the default search on its sample of the unlabeled rows with the same search on all of them."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from frames import to_parquet
from pyspark.sql import SparkSession
from shapes import print_header, print_row

from s2spark import S2NetRegressor, S2NetSearch
from s2spark.core.limits import Limits

LABELED_COUNT, UNLABELED_COUNT, FEATURE_COUNT, SEED_COUNT = 200, 300_000, 70, 2
RARE_ROW_COUNT = 30

Distortion = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def add_offsets(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return rows + random.normal(size=FEATURE_COUNT)


def add_heavy_tails(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return add_offsets(rows, random) + random.standard_t(3, rows.shape)


def add_rare_site(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return `rows` with offsets, which are ten times as large on the last few."""
    rows = add_offsets(rows, random)
    rows[-RARE_ROW_COUNT:] += 10 * random.normal(size=FEATURE_COUNT)
    return rows


TARGETS: dict[str, Distortion] = {
    "No shift": lambda rows, _: rows,
    "A new instrument": add_offsets,
    "… with heavy-tailed noise": add_heavy_tails,
    f"… and {RARE_ROW_COUNT} rows of a distant site": add_rare_site,
}


def benchmark_sampling(spark: SparkSession) -> None:
    """Print the stated and the real error of the sample's means, and the ratio of the two searches' errors."""
    print_header("Target", "Stated error of the means", "Real error", "RMSE, sample / all rows")
    for name, distort in TARGETS.items():
        stated, real, ratio = np.mean(
            [compare_searches(spark, distort, seed) for seed in range(SEED_COUNT)], 0
        )
        print_row(name, f"{stated:.1%}", f"{real:.2%}", f"{ratio:.3f}")


def compare_searches(spark: SparkSession, distort: Distortion, seed: int) -> tuple[float, float, float]:
    """Return one row of `benchmark_sampling`, for unlabeled rows that are sorted by their first feature."""
    random, row_count = np.random.default_rng(seed), LABELED_COUNT + UNLABELED_COUNT
    rows = random.normal(size=(row_count, 10)) @ random.normal(size=(10, FEATURE_COUNT)) / 2
    rows += random.normal(size=rows.shape)
    rows[LABELED_COUNT:] = rows[LABELED_COUNT + np.argsort(rows[LABELED_COUNT:, 0])]
    labels = rows @ random.normal(size=FEATURE_COUNT) / np.sqrt(FEATURE_COUNT) + random.normal(size=row_count)
    target, exact_estimator = distort(rows[LABELED_COUNT:], random), S2NetRegressor()
    exact_estimator._limits = Limits(sampled_rows=UNLABELED_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        frame = to_parquet(spark, Path(directory), rows[:LABELED_COUNT], labels[:LABELED_COUNT], target)
        models = [
            S2NetSearch(estimator=estimator).fit(frame) for estimator in (S2NetRegressor(), exact_estimator)
        ]
    sample_rmse, exact_rmse = (
        np.sqrt(
            np.mean((target @ best.coefficients.toArray() + best.intercept - labels[LABELED_COUNT:]) ** 2)
        )
        for best in (model.bestModel for model in models)
    )
    mean_errors = (models[0].searchResult.features["unlabeledMean"] - target.mean(0)) / target.std(0)
    stated = re.search(r"standard error of ([\d.]+)%", models[0].summary.plan)
    assert stated, "the search read every unlabeled row"
    return (
        float(stated[1]) / 100,
        np.sqrt(np.mean(mean_errors**2)),
        sample_rmse / exact_rmse,
    )
