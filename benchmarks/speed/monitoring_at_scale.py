"""Time `evaluate`, `drift` and `suggest` on more rows than fit in a 1 GB driver.

PYTHONPATH=benchmarks python benchmarks/speed/monitoring_at_scale.py
"""

from __future__ import annotations

import resource

from local_spark import start_local_spark
from pyspark.sql import SparkSession
from scale import store_as_parquet
from shapes import generate_dense_rows, time_call

from s2spark import S2NetClassifier, S2NetRegressor, S2NetSearch

ROW_COUNT, FEATURE_COUNT, DOMAIN_COUNT = 10_000_000, 30, 200


def benchmark_monitoring(spark: SparkSession) -> None:
    """Print the times for Parquet input. All rows are labeled for `evaluate`, and none is for the other calls."""
    generated = generate_dense_rows(spark, ROW_COUNT, FEATURE_COUNT, 16).selectExpr(
        "id", "features", "label", "class", f"id % {DOMAIN_COUNT} as unit"
    )
    with store_as_parquet(generated) as rows:
        training_rows, new_rows = rows.where("id < 40000"), rows.where("id >= 40000")
        for name, search in {
            "regression, one target": S2NetSearch(estimator=S2NetRegressor()),
            f"classification, {DOMAIN_COUNT} domains": S2NetSearch(
                estimator=S2NetClassifier(labelCol="class"), domainCol="unit"
            ),
        }.items():
            model, unlabeled = search.fit(training_rows), new_rows.drop("label", "class")
            (evaluate_seconds, _), (drift_seconds, drift), (suggest_seconds, _) = (
                time_call(call)
                for call in (
                    lambda model=model: model.evaluate(new_rows),
                    lambda model=model, unlabeled=unlabeled: model.drift(unlabeled),
                    lambda model=model, unlabeled=unlabeled: model.suggest(unlabeled, 20),
                )
            )
            print(
                f"{name}: evaluate {evaluate_seconds:.1f} s, drift {drift_seconds:.1f} s "
                f"({drift.where('drifted').count()} drifted), suggest {suggest_seconds:.1f} s, "
                f"Python driver {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    benchmark_monitoring(start_local_spark("1g"))
