"""Compare searches on hashed text with MLlib, in one warm session and on the same cached rows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from mllib import EstimatorPair, compare_times
from pyspark.ml import Transformer
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import HashingTF, VectorSlicer
from pyspark.ml.regression import LinearRegression
from pyspark.ml.stat import Summarizer
from pyspark.ml.tuning import CrossValidator
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from shapes import cache_rows, generate_documents, print_header, print_row

from s2spark import S2NetRegressor, S2NetSearch

SIZES = [(500, 1000), (2000, 18_000), (20_000, 180_000)]  # (labeled, unlabeled) document counts
# Maps each shape to (document count, feature count, words per document).
SHAPES = {"narrow": (200_000, 2000, 20), "wide": (5000, 2**13, 50)}
GRID = [
    (l1_ratio * strength, (1 - l1_ratio) * strength / 2)
    for strength in np.geomspace(1, 1e-3, 8)
    for l1_ratio in np.linspace(0, 1, 6)
]
FAMILIES = ("linear", "logistic")
# Pairs of MLlib's `regParam`, in label standard deviations, and `elasticNetParam`.
MLLIB_CANDIDATES = [
    *product([30, 10, 3, 1, 0.1], [0.0]),
    *product([0.1, 0.05, 0.02, 0.01], [1.0]),
    (0.3, 0.1),
    (0.1, 0.1),
]


def benchmark_text(spark: SparkSession) -> None:
    """Print the times of the default search and of one MLlib elastic net fit on the labeled rows."""
    search = S2NetSearch(estimator=S2NetRegressor())
    mllib_estimator = LinearRegression(regParam=0.1, elasticNetParam=0.5)
    _warm_up(spark, EstimatorPair.from_name("linear"))
    print_header("Labeled", "Unlabeled", "Default search / one MLlib fit")
    for labeled_count, unlabeled_count in SIZES:
        with cache_rows(
            _mask_labels(generate_documents(spark, labeled_count + unlabeled_count), labeled_count)
        ) as rows:
            labeled_rows = rows.dropna(subset="label")
            cell, _, _ = compare_times(
                lambda rows=rows: search.fit(rows),
                lambda labeled_rows=labeled_rows: mllib_estimator.fit(labeled_rows),
            )
            print_row(f"{labeled_count:,}", f"{unlabeled_count:,}", cell)


def benchmark_sparse_searches(spark: SparkSession) -> None:
    """Print the times of a search and of a CrossValidator, for 48 candidates on 5 folds."""
    print_header("Rows", "Family", "Search / CrossValidator")
    for shape, name in product(SHAPES, FAMILIES):
        _warm_up(spark, EstimatorPair.from_name(name))
        with cache_rows(generate_documents(spark, *SHAPES[shape])) as rows:
            search, validator = _build_searches(rows, name, GRID)
            cell = compare_times(lambda s=search, r=rows: s.fit(r), lambda s=validator, r=rows: s.fit(r))[0]
            print_row(shape, name, cell)


def measure_text_errors(spark: SparkSession, data: str | None) -> None:
    """Print the RMSE on the unlabeled rows. MLlib's is the minimum over its candidates, an oracle bound."""
    print_header("Signal", "Labeled", "Draw", "Default search", "MLlib at its best", "Ratio")
    for (signal, corpus), labeled_count, draw_index in product(
        _generate_corpora(spark, data), (500, 2000), range(2)
    ):
        corpus = corpus.withColumn("id", (F.col("id") + 2000 * draw_index) % 6000)
        with cache_rows(_mask_labels(corpus, labeled_count)) as rows:
            search_error = _compute_error(S2NetSearch(estimator=S2NetRegressor()).fit(rows), rows)
            labeled_rows = rows.dropna(subset="label")
            label_std, nonzero_counts = labeled_rows.select(
                F.stddev_pop("label"), Summarizer.numNonZeros(rows.features)
            ).first()
            # All-zero features have zero coefficients and increase MLlib's fit time, so they are removed.
            slicer = VectorSlicer(
                inputCol="features", outputCol="seen", indices=np.flatnonzero(nonzero_counts).tolist()
            )
            with cache_rows(slicer.transform(rows).drop("features")) as sliced:
                mllib_estimators = (
                    LinearRegression(
                        featuresCol="seen",
                        regParam=strength * label_std,
                        elasticNetParam=l1_ratio,
                        solver="l-bfgs",
                    )
                    for strength, l1_ratio in MLLIB_CANDIDATES
                )
                mllib_error = min(
                    _compute_error(mllib_estimator.fit(sliced.dropna(subset="label")), sliced)
                    for mllib_estimator in mllib_estimators
                )
        print_row(
            signal,
            f"{labeled_count:,}",
            draw_index,
            f"{search_error:.4f}",
            f"{mllib_error:.4f}",
            f"{search_error / mllib_error:.3f}",
        )


def measure_text_approximations(spark: SparkSession, data: str | None) -> None:
    """Print the RMSE of the default search, and of one with exact fits of its whole grid, on 150 + 300 documents."""
    print_header("Signal", "Default search", "Full search", "Ratio")
    for signal, corpus in _generate_corpora(spark, data):
        with (
            cache_rows(_mask_labels(corpus, 150)) as rows,
            cache_rows(_mask_labels(corpus.where("id < 450"), 150)) as training_rows,
        ):
            search = S2NetSearch(estimator=S2NetRegressor())
            search_error = _compute_error(search.fit(training_rows), rows)
            with patch("s2spark.core.fitting.plan._is_text", return_value=False):
                full_error = _compute_error(search.fit(training_rows), rows)
        print_row(signal, f"{search_error:.4f}", f"{full_error:.4f}", f"{search_error / full_error:.3f}")


def _generate_corpora(spark: SparkSession, data: str | None) -> Iterator[tuple[str, DataFrame]]:
    rows = generate_documents(spark, 6000)
    yield "All words informative", rows
    hash_word = HashingTF().indexOf
    counts = F.unwrap_udt("features")
    words = F.map_from_arrays(counts["indices"], counts["values"])
    effects = (
        (-1) ** word * F.coalesce(F.try_element_at(words, F.lit(hash_word(str(word)))), F.lit(0))
        for word in range(1, 11)
    )
    yield "Ten words informative", rows.withColumn("label", sum(effects) + 0.5 * F.randn(1))
    if data:
        reviews = pd.read_csv(Path(data) / "amazon.csv.gz").sample(6000, random_state=0)
        # Add word pairs, because 400 single-word features are below the text solver's minimum feature count.
        word_indices = [np.flatnonzero(row).tolist() for row in reviews.filter(regex=r"^w\d").to_numpy()]
        terms = [
            [*map(str, indices), *(f"{a} {b}" for a, b in combinations(indices[-12:], 2))]
            for indices in word_indices
        ]
        table = pd.DataFrame(
            {"id": range(len(terms)), "terms": terms, "label": reviews.label.to_numpy(float)}
        )
        hashing = HashingTF(inputCol="terms", outputCol="features")
        yield "Amazon reviews", hashing.transform(spark.createDataFrame(table)).drop("terms")


def _mask_labels(rows: DataFrame, labeled_count: int) -> DataFrame:
    return rows.selectExpr("features", "label as truth", f"if(id < {labeled_count}, label, null) as label")


def _compute_error(model: Transformer, rows: DataFrame) -> float:
    return RegressionEvaluator(labelCol="truth").evaluate(model.transform(rows.where("label is null")))


def _build_searches(
    rows: DataFrame, name: str, grid: list[tuple[float, float]]
) -> tuple[S2NetSearch, CrossValidator]:
    family = EstimatorPair.from_name(name)
    log_loss = MulticlassClassificationEvaluator(labelCol="class", metricName="logLoss")
    search = S2NetSearch(
        estimator=family.s2spark, estimatorParamMaps=family.build_s2spark_params(grid), selector="cv"
    )
    return search, CrossValidator(
        estimator=family.mllib,
        estimatorParamMaps=family.build_mllib_params(rows, grid),
        evaluator=RegressionEvaluator() if name == "linear" else log_loss,
        numFolds=5,
        parallelism=2,
    )


def _warm_up(spark: SparkSession, family: EstimatorPair) -> None:
    with cache_rows(generate_documents(spark, 2000, 2**13)) as rows:
        family.s2spark.fit(rows)
        family.mllib.fit(rows, family.build_mllib_params(rows, [(0.01, 0.01)])[0])
