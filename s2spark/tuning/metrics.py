"""Build the results of `S2NetSearchModel.evaluate` and `thresholdMetrics`."""

from __future__ import annotations

from pyspark.ml.functions import vector_to_array
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from s2spark.core.limits import MAX_DOMAINS
from s2spark.core.objective.families import MAX_CLASSES
from s2spark.exceptions import InputError
from s2spark.model.fitted_model import validate_domain_count
from s2spark.model.threshold_metrics import build_threshold_table, find_positive_class
from s2spark.s2net.model import S2NetModel
from s2spark.search_result import PREDICTION_PARAMS, SearchResult, build_temporary_outputs
from s2spark.spark.columns import has_column, select_label, select_numeric
from s2spark.spark.domain_keys import decode_domain_column, select_domain_key
from s2spark.spark.metrics import compute_classification_metrics, compute_regression_metrics
from s2spark.tuning.inference_input import convert_keys_to_values, require_known_domains
from s2spark.tuning.scoring import add_predictions
from s2spark.tuning.search_params import SearchParams, forward_columns
from s2spark.tuning.tables import convert_to_spark_frame


def build_metrics_frame(params: SearchParams, result: SearchResult, rows: DataFrame) -> DataFrame:
    """Return one row per domain, with the error metrics on its labeled `rows`."""
    best, domain_col = forward_columns(params, result.best), params.getDomainCol()
    label_col = best.getLabelCol()
    predictions = _predict_labeled_rows(params, result, best, rows)
    metrics = _compute_metrics(predictions, result)
    metrics = metrics.select(F.col("domain.key").alias("domain"), "domain.violation", *metrics.columns[1:])
    metric_rows = metrics.limit(MAX_DOMAINS + 1).collect()
    validate_domain_count(len(metric_rows))
    if message := next((row.violation for row in metric_rows if row.violation), None):
        raise InputError(message)
    if not (metric_rows := [row for row in metric_rows if row.numLabeled]):
        raise InputError(
            f"No row has both a label in '{label_col}' and usable features, so no error can be measured."
        )
    if domain_col and params.getHandleInvalid() == "error":
        require_known_domains(result, domain_col, [row.domain for row in metric_rows])
    metric_rows.sort(key=lambda row: (row.domain is not None, row.domain))
    frame = rows.sparkSession.createDataFrame(metric_rows, metrics.schema).drop("violation")
    return convert_keys_to_values(frame, result, rows, domain_col)


def _compute_metrics(predictions: DataFrame, result: SearchResult) -> DataFrame:
    """Return the metrics of `predictions` by domain. For a binary classifier, `class` is the positive class."""
    if not (class_names := result.class_names):
        return compute_regression_metrics(predictions, result.family.has_counts)
    positive_class = (
        find_positive_class(result.stored_model, result.has_domains) if result.stored_model else 1
    )
    metrics = compute_classification_metrics(predictions, len(class_names), positive_class)
    return (
        metrics.withColumn("class", F.lit(class_names[positive_class])) if len(class_names) == 2 else metrics
    )


def build_threshold_frame(result: SearchResult) -> DataFrame:
    """Return `build_threshold_table` with typed domains. An undefined metric is null, as NaN would sort highest."""
    table = build_threshold_table(
        result.require_stored_model("thresholdMetrics"), result.class_names, result.has_domains
    )
    columns = {name: F.nanvl(F.col(name), F.lit(None)) for name in table.select_dtypes(float)}
    return decode_domain_column(convert_to_spark_frame(table).withColumns(columns), result.domain_type)


def _predict_labeled_rows(
    params: SearchParams, result: SearchResult, best: S2NetModel, rows: DataFrame
) -> DataFrame:
    """Return the input of `spark/metrics.py`. Its `domain` is a struct of the row's key and its violation, if any."""
    label, weight = select_label(rows, best.getLabelCol(), best.getUnlabeledCol()), F.lit(1.0)
    if (weight_col := best.getWeightCol()) and has_column(rows, weight_col):
        weight = select_numeric(rows, weight_col, "weightCol")
    violation = _select_violation(best, label, weight)
    output_params = build_temporary_outputs("s2spark_evaluation")
    # Unknown domains are kept here and rejected on the driver, which avoids a Java stack trace.
    scoring_params = params.copy().setParams(handleInvalid="keep", **output_params)
    known_keys = result.require_stored_model("domainCol").keys if result.has_domains else ()
    key = select_domain_key(rows, params.getDomainCol(), known_keys)
    prediction, probability, raw_prediction = (F.col(output_params[name]) for name in PREDICTION_PARAMS)
    vectors = {"probability": probability, "raw": raw_prediction} if result.family.has_classes else {}
    scored = add_predictions(scoring_params, result, rows.where(label.isNotNull() & ~weight.eqNullSafe(0)))
    predictions = scored.select(
        F.struct(key.alias("key"), violation.alias("violation")).alias("domain"),
        F.when(violation.isNull(), label).alias("label"),
        weight.alias("weight"),
        prediction.alias("prediction"),
        *(
            F.when(prediction.isNotNull(), vector_to_array(vector)).alias(name)
            for name, vector in vectors.items()
        ),
    )
    has_prediction = F.col("prediction").isNotNull()
    return predictions.withColumns(
        {name: F.when(has_prediction, F.col(name)) for name in ("label", "weight")}
    )


def _select_violation(best: S2NetModel, label: Column, weight: Column) -> Column:
    """Return the error message of each row whose `label` or `weight` is invalid for `best`, and otherwise null."""
    family, label_col, weight_col = best._family, best.getLabelCol(), best.getWeightCol()
    is_invalid_label = label < family.min_label
    if family.has_classes:
        is_invalid_label |= (label % 1 != 0) | (label >= MAX_CLASSES)
    is_invalid_weight = ~F.coalesce(weight.between(0, 1e300), F.lit(False))
    conditions = {
        f"Column '{label_col}' has a label that is infinite.": F.abs(label) == float("inf"),
        f"Column '{label_col}' has a label that is not {family.label_rule}. {family.label_hint}": is_invalid_label,
        f"Column '{weight_col}' has a weight that is negative, infinite or missing.": is_invalid_weight,
    }
    return F.coalesce(*(F.when(condition, message) for message, condition in conditions.items()))
