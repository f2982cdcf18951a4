"""Compute each domain's error metrics in one query.

The input has the columns `domain`, `label`, `weight` and `prediction`.
"""

from __future__ import annotations

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

_MIN_PROBABILITY = 1e-15  # the clipping threshold of Spark's log-loss metric
# Score bins per logit unit near 0. Scores in one bin are treated as ties, which avoids sorting all rows.
_BINS_PER_LOGIT = 2**16


def compute_regression_metrics(rows: DataFrame, has_counts: bool) -> DataFrame:
    """Return the regression metrics by domain, with the Poisson deviance if `has_counts`."""
    label, weight, prediction = F.col("label"), F.col("weight"), F.col("prediction")
    residual = prediction - label

    def build_weighted_mean(value: Column) -> Column:
        return F.try_divide(F.sum(weight * value), F.sum(weight))

    # E[y²] − E[y]² would cancel catastrophically where the mean is large relative to the standard deviation.
    variance = F.try_divide(
        F.covar_pop(weight * label, label) - build_weighted_mean(label) * F.covar_pop(weight, label),
        F.avg(weight),
    )
    metrics = {
        "rmse": F.sqrt(build_weighted_mean(residual * residual)),
        "mae": build_weighted_mean(F.abs(residual)),
        "bias": build_weighted_mean(residual),
        "r2": F.when(
            (F.min(label) < F.max(label)) & (variance > 0),
            1 - build_weighted_mean(residual * residual) / variance,
        ),
    }
    if has_counts:
        log_ratio_term = F.when(label > 0, label * F.log(label / F.greatest(prediction, F.lit(1e-300))))
        metrics["deviance"] = 2 * build_weighted_mean(F.coalesce(log_ratio_term, F.lit(0.0)) + residual)
    return rows.groupBy("domain").agg(
        F.count("label").alias("numLabeled"), *(metric.alias(name) for name, metric in metrics.items())
    )


def compute_classification_metrics(rows: DataFrame, class_count: int, positive_class: int) -> DataFrame:
    """Return the classification metrics by domain. `rows` also has the array columns `raw` and `probability`.

    The ranking metrics, precision, recall and F1 are those of `positive_class` or, beyond two classes, the means of
    the one-vs-rest metrics over the classes that have labels.
    """
    label, weight, is_binary = F.col("label"), F.col("weight"), class_count == 2
    label_probability = F.greatest(F.get("probability", label.cast("int")), F.lit(_MIN_PROBABILITY))
    log_odds = F.transform(
        "probability", lambda probability: F.log((probability + 1e-300) / (1 - probability + 1e-300))
    )
    by_class = rows.select(
        "domain",
        label,
        weight,
        "prediction",
        F.when(F.col("prediction") != label, weight).otherwise(0.0).alias("errors"),
        (weight * -F.log(label_probability)).alias("loss"),
        F.posexplode(F.slice("raw", positive_class + 1, 1) if is_binary else log_odds).alias(
            "class", "score"
        ),
    )
    class_index = F.lit(positive_class) if is_binary else F.col("class")
    is_positive, is_predicted = label == class_index, F.col("prediction") == class_index
    conditions = {
        "positives": is_positive,
        "negatives": ~is_positive,
        "predicted": is_predicted & label.isNotNull(),
        "true_positives": is_predicted & is_positive,
    }
    bins = by_class.groupBy("domain", "class", F.rint(F.asinh("score") * _BINS_PER_LOGIT).alias("bin")).agg(
        F.count("label").alias("rows"),
        *(
            F.sum(F.when(condition, weight).otherwise(0.0)).alias(name)
            for name, condition in conditions.items()
        ),
        *(F.sum(name).alias(name) for name in ("errors", "loss")),
    )

    positives, negatives, true_positives = map(F.col, ["positives", "negatives", "true_positives"])
    descending_bins = Window.partitionBy("domain", "class").orderBy(F.desc("bin"))
    positives_above, negatives_above = (
        F.sum(column).over(descending_bins) for column in (positives, negatives)
    )
    area_terms = {
        "roc_area": negatives * (positives_above - positives / 2),
        "pr_area": positives * F.try_divide(positives_above, positives_above + negatives_above),
    }
    sums = (
        bins.withColumns(area_terms)
        .groupBy("domain", "class")
        .agg(*(F.sum(name).alias(name) for name in ["rows", "errors", "loss", *conditions, *area_terms]))
    )

    precision = F.try_divide(true_positives, "predicted")
    f1 = F.try_divide(2 * true_positives, positives + F.col("predicted"))
    # For the macro average, a class that is never predicted scores 0, and a class without labels is null.
    if not is_binary:
        precision, f1 = (F.when(positives > 0, F.coalesce(metric, F.lit(0.0))) for metric in (precision, f1))
    total_weight = F.sum(positives + negatives)
    return sums.groupBy("domain").agg(
        F.max("rows").alias("numLabeled"),
        F.try_divide(F.sum("errors"), total_weight).alias("errorRate"),
        F.avg(F.try_divide("roc_area", positives * negatives)).alias("auc"),
        F.try_divide(F.sum("loss"), total_weight).alias("logLoss"),
        F.avg(precision).alias("precision"),
        F.avg(F.try_divide(true_positives, positives)).alias("recall"),
        F.avg(f1).alias("f1"),
        F.avg(F.try_divide("pr_area", positives)).alias("areaUnderPR"),
    )
