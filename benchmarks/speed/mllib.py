"""Compare the stages' times with MLlib's, in one warm session and on the same cached rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.functions import vector_to_array
from pyspark.ml.regression import GeneralizedLinearRegression, LinearRegression
from pyspark.ml.stat import Summarizer
from pyspark.ml.tuning import CrossValidator
from pyspark.mllib.linalg.distributed import RowMatrix
from pyspark.mllib.util import MLUtils
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from shapes import (
    SHAPES,
    cache_rows,
    generate_dense_rows,
    generate_rows,
    mask_most_labels,
    materialize_rows,
    print_header,
    print_row,
    time_call,
    time_calls,
)

from s2spark import S2NetClassifier, S2NetRegressor, S2NetSearch

FAMILIES = ("linear", "logistic", "multinomial", "Poisson")
# Maps each penalty name to (lambda1, lambda2).
PENALTIES = {"ridge": (0.0, 0.01), "net": (0.005, 0.0025), "unlabeled": (0.005, 0.0025)}
# Maps each case to (family, row count at 70 features, MLlib grid shape, whether to use the default search).
SEARCHES = {
    "linear": ("linear", 400_000, (8, 6), False),
    "logistic": ("logistic", 100_000, (4, 3), False),
    "default-linear": ("linear", 400_000, (8, 6), True),
    "default-logistic": ("logistic", 400_000, (4, 3), True),
}
TIME_BUDGET = 10  # seconds; a call is not repeated once its total time exceeds this limit


@dataclass
class EstimatorPair:
    s2spark: Any  # an estimator with gamma1=0
    mllib: Any
    loss: str  # the SQL expression of the per-row loss

    @classmethod
    def from_name(cls, name: str) -> EstimatorPair:
        if name == "linear":
            return cls(S2NetRegressor(gamma1=0), LinearRegression(), "pow(label - prediction, 2) / 2")
        if name == "Poisson":  # MLlib's Poisson regression does not standardize the features
            return cls(
                S2NetRegressor(gamma1=0, family="poisson", labelCol="events", standardization=False),
                GeneralizedLinearRegression(family="poisson", labelCol="events"),
                "prediction - events + events * log(greatest(events, 1) / prediction)",
            )
        label, mllib_family = ("class", "binomial") if name == "logistic" else ("kind", "multinomial")
        mllib = LogisticRegression(labelCol=label, family=mllib_family)
        return cls(S2NetClassifier(gamma1=0, labelCol=label), mllib, f"-log(probability[int({label})])")

    @property
    def has_lasso(self) -> bool:
        return self.mllib.hasParam("elasticNetParam")

    def build_s2spark_params(self, penalties: list[tuple[float, float]]) -> list[dict[Any, float]]:
        return [
            {self.s2spark.lambda1: lambda1, self.s2spark.lambda2: lambda2} for lambda1, lambda2 in penalties
        ]

    def build_mllib_params(
        self, rows: DataFrame, penalties: list[tuple[float, float]]
    ) -> list[dict[Any, float]]:
        """Return MLlib's param maps. It scales ridge by 1 / std(label) if linear, and by mean(label) if Poisson."""
        mllib, label = self.mllib, self.mllib.getLabelCol()
        mean, label_std = rows.select(F.mean(label), F.stddev_pop(label)).first()
        if not self.has_lasso:
            return [{mllib.regParam: 2 * lambda2 / mean} for _, lambda2 in penalties]
        ridge_scale = label_std if isinstance(mllib, LinearRegression) else 1
        totals = [(lambda1, lambda1 + 2 * lambda2 * ridge_scale) for lambda1, lambda2 in penalties]
        return [{mllib.regParam: total, mllib.elasticNetParam: l1_part / total} for l1_part, total in totals]

    def compute_objective(
        self, rows: DataFrame, model: Any, feature_stds: np.ndarray, lambda1: float, lambda2: float
    ) -> float:
        scored = model.transform(rows)
        if has_classes := "probability" in scored.columns:
            scored = scored.withColumn("probability", vector_to_array("probability"))
        beta = (model.coefficientMatrix if has_classes else model.coefficients).toArray()
        beta = beta * feature_stds if self.s2spark.getStandardization() else beta
        loss = scored.selectExpr(f"mean({self.loss})").first()[0]
        return loss + lambda1 * np.abs(beta).sum() + lambda2 * (beta**2).sum()


def compare_times(
    s2spark_call: Callable[[], Any], mllib_call: Callable[[], Any], repeats: int = 6
) -> tuple[str, Any, Any]:
    """Return a table cell with both times and the speedup, and the results of both calls."""
    s2spark, mllib = time_calls([s2spark_call, mllib_call], repeats, TIME_BUDGET)
    speedup = mllib.warm_seconds / s2spark.warm_seconds
    return f"{s2spark} / {mllib}, **{speedup:.{0 if speedup > 10 else 1}f}×**", s2spark.result, mllib.result


def benchmark_fits(spark: SparkSession, shapes: list[str], families: list[str], penalties: list[str]) -> None:
    warm_up(spark, families)
    titles = {"ridge": "Ridge", "net": "Elastic net", "unlabeled": "Elastic net, half unlabeled"}
    print_header("Rows", "Family", *map(titles.get, penalties))
    objective_gaps = []
    for shape, rows in _cache_shapes(spark, shapes):
        feature_stds = rows.select(Summarizer.std(rows.features)).first()[0].toArray() * np.sqrt(
            1 - 1 / rows.count()
        )
        for name in families:
            family, cells = EstimatorPair.from_name(name), []
            if (label := family.s2spark.getLabelCol()) not in rows.columns:
                continue
            for penalty_name in penalties:
                penalty = PENALTIES[penalty_name]
                estimator = family.s2spark.copy()
                mixed = rows
                labeled = rows
                if penalty_name == "unlabeled":
                    if shape == "sparse":  # the SVD of the sparse rows exceeds the size limit
                        cells.append("")
                        continue
                    estimator.clear(estimator.gamma1)
                    labeled = rows.where("id % 2 = 0")
                    mixed = rows.withColumn(label, F.expr(f"if(id % 2 = 0, {label}, null)"))
                mllib_call = partial(
                    family.mllib.fit, labeled, *family.build_mllib_params(labeled, [penalty])
                )
                if penalty_name == "unlabeled" and name == "linear":
                    mllib_call = partial(
                        _fit_and_decompose, mllib_call, rows.where("id % 2 = 1"), len(feature_stds)
                    )
                cell, *models = compare_times(
                    partial(estimator.fit, mixed, *family.build_s2spark_params([penalty])), mllib_call
                )
                cells.append(cell)
                assert models[0].summary.converged
                if penalty_name == "ridge" or (penalty_name == "net" and family.has_lasso):
                    s2spark_objective, mllib_objective = (
                        family.compute_objective(rows, model, feature_stds, *penalty) for model in models
                    )
                    objective_gaps.append(mllib_objective / s2spark_objective - 1)
            print_row(shape, name.capitalize(), *cells)
    if objective_gaps:
        print(
            f"\nMLlib's objective / s2spark's − 1: {min(objective_gaps):+.0e} to {max(objective_gaps):+.0e}"
        )


def benchmark_searches(spark: SparkSession, names: list[str]) -> None:
    """Print the times of the searches `names`. In a default search 1% of rows are labeled, and MLlib gets those."""
    print_header("Search", "Rows", "Candidates", "`CrossValidator`", "First call", "Second call", "Median")
    for family_name, row_count, (strength_count, ratio_count), is_default in map(SEARCHES.get, names):
        family = EstimatorPair.from_name(family_name)
        label = family.s2spark.getLabelCol()
        grid = [
            (l1_ratio * strength, (1 - l1_ratio) * strength / 2)
            for strength in np.geomspace(1, 1e-3, strength_count)
            for l1_ratio in np.linspace(0, 1, ratio_count)
        ]
        search = S2NetSearch(
            estimator=family.s2spark, estimatorParamMaps=family.build_s2spark_params(grid), selector="cv"
        )
        rows = generate_dense_rows(spark, row_count, 70)
        if is_default:
            search, rows = S2NetSearch(estimator=type(family.s2spark)(labelCol=label)), mask_most_labels(rows)
        with (
            cache_rows(rows),
            cache_rows(rows.where(f"{label} is not null") if is_default else rows) as labeled,
        ):
            validator = CrossValidator(
                estimator=family.mllib,
                estimatorParamMaps=family.build_mllib_params(labeled, grid),
                evaluator=RegressionEvaluator()
                if family_name == "linear"
                else MulticlassClassificationEvaluator(labelCol=label, metricName="logLoss"),
                numFolds=5,
                parallelism=2,
            )
            (timing,) = time_calls([partial(search.fit, rows)], 6, 2 * TIME_BUDGET)
            validator_seconds, _ = time_call(partial(validator.fit, labeled))
        own_seconds = [*timing.durations[:2], timing.warm_seconds]
        shape = f"{row_count:,} × 70" + (", 1% labeled" if is_default else "")
        print_row(
            f"Default {family_name}" if is_default else family_name.capitalize(),
            shape,
            f"{timing.result.results.count()} / {len(grid)}",
            f"{validator_seconds:.0f}",
            *(f"{seconds:.2f}, **{validator_seconds / seconds:.0f}×**" for seconds in own_seconds),
        )


def benchmark_scoring_and_svd(spark: SparkSession, shapes: list[str]) -> None:
    """Print the scoring and SVD times for `shapes`. s2spark's SVD time is that of a whole fit."""
    warm_up(spark, ["linear"])
    print_header("Rows", "Linear `transform`", "Logistic `transform`", "Unlabeled SVD")
    for shape, rows in _cache_shapes(spark, shapes):
        cells, (_, feature_count, word_count) = [], SHAPES[shape]
        for family in map(EstimatorPair.from_name, FAMILIES[:2]):
            models = family.s2spark.fit(rows), family.mllib.setMaxIter(5).fit(rows.where("id < 2000"))
            cells.append(compare_times(*(partial(_score_rows, model, rows) for model in models))[0])
        if feature_count >= 300 and not word_count:
            s2spark_call = partial(S2NetRegressor(svdSolver="rowmatrix").fit, mask_most_labels(rows))
            cells.append(compare_times(s2spark_call, partial(_compute_svd, rows, feature_count))[0])
        print_row(shape, *[*cells, ""][:3])
    with cache_rows(generate_dense_rows(spark, 200, 10)) as rows:
        estimators = S2NetRegressor(gamma1=0), LinearRegression(regParam=0.02)
        print(
            "\nA linear fit of 200 rows:",
            compare_times(*(partial(estimator.fit, rows) for estimator in estimators))[0],
        )


def warm_up(spark: SparkSession, families: list[str]) -> None:
    """Start Python's workers, and have the JVM compile both libraries' code."""
    blas = spark._jvm.dev.ludovic.netlib.blas.NativeBLAS.getInstance().getClass().getSimpleName()
    print(f"MLlib's BLAS: {blas}")
    with cache_rows(generate_dense_rows(spark, 100_000, 50)) as rows:
        for family in map(EstimatorPair.from_name, families):
            family.s2spark.fit(rows)
            family.mllib.setMaxIter(10).fit(rows, *family.build_mllib_params(rows, [PENALTIES["net"]]))


def _cache_shapes(spark: SparkSession, shapes: list[str]) -> Iterator[tuple[str, DataFrame]]:
    for shape in shapes:
        with cache_rows(generate_rows(spark, shape)) as rows:
            yield shape, rows


def _score_rows(model: Any, rows: DataFrame) -> None:
    materialize_rows(model.transform(rows).drop("features"))


def _fit_and_decompose(fit: Callable[[], Any], unlabeled: DataFrame, feature_count: int) -> Any:
    """Return the result of `fit`, after the SVD that a semi-supervised fit with MLlib would also need."""
    _compute_svd(unlabeled, feature_count)
    return fit()


def _compute_svd(rows: DataFrame, feature_count: int) -> Any:
    return RowMatrix(MLUtils.convertVectorColumnsFromML(rows.select("features"))).computeSVD(feature_count).V
