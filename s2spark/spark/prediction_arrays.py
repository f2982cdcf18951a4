"""Collect the predictions of several fitted Spark models in one array column, without a join."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any

from pyspark.ml import Transformer
from pyspark.ml.functions import vector_to_array
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from s2spark.exceptions import InputError
from s2spark.spark.columns import find_column, quote_name, select_numeric
from s2spark.spark.model_inspection import count_classes, get_param_value, require_predictor

# Metadata keys of a predictions column.
CLASS_COUNT_KEY, INPUT_COLUMNS_KEY = "s2spark classes", "s2spark inputs"


def add_model_predictions(
    frame: DataFrame, models: Sequence[Transformer], output: str, name: str
) -> DataFrame:
    """Return `frame` with the array column `name`, which has one entry per model, and the last model's outputs.

    `output` is "prediction", "probability" (of class 1), or "auto": the probability if all models have one.
    """
    predictors = [require_predictor(model) for model in models]
    is_binary = all(_has_probability(predictor) for predictor in predictors)
    if output == "probability" and not is_binary:
        raise InputError(
            'output="probability" needs two-class models that have a probabilityCol. Use output="prediction".'
        )
    offset_cols = {
        offset_col.lower()
        for predictor in predictors
        if (offset_col := get_param_value(predictor, "offsetCol"))
    }
    backup_names = {
        column: f"original_{uuid.uuid4().hex}" for column in frame.columns if column.lower() in offset_cols
    }
    for column, backup_name in backup_names.items():
        frame = frame.withColumn(backup_name, F.col(quote_name(column))).withColumn(
            column, impute_offsets(frame, column)
        )
    kept_columns, entry_names = frame.columns, []
    for index, (model, predictor) in enumerate(zip(models, predictors, strict=True)):
        frame = model.transform(frame.select(*map(quote_name, kept_columns)) if index else frame)
        if dropped_columns := set(kept_columns) - set(frame.columns):
            raise InputError(
                f"Model {index} drops the column '{min(dropped_columns)}'. Models may only add columns."
            )
        entry_names.append(f"hypothesis_{uuid.uuid4().hex}")
        frame = frame.withColumn(
            entry_names[-1], _select_output(frame, predictor, is_binary and output != "prediction")
        )
        kept_columns = [*kept_columns, entry_names[-1]]
    for column, backup_name in backup_names.items():
        frame = frame.withColumn(column, F.col(backup_name)).drop(backup_name)
    class_count = max(map(count_classes, predictors))
    return add_prediction_array(frame, name, F.array(*entry_names), class_count).drop(*entry_names)


def add_prediction_array(frame: DataFrame, name: str, entries: Column, class_count: int) -> DataFrame:
    """Return `frame` with `entries` as column `name`, whose metadata has `class_count`: 0 for regression."""
    # `select` is used because `withColumn` drops the metadata on Spark Connect.
    return frame.select("*", entries.alias(name, metadata={CLASS_COUNT_KEY: class_count}))


def impute_offsets(frame: DataFrame, name: str) -> Column:
    """Return the log exposures in column `name`. Missing ones get the log of the mean exposure, except in a stream."""
    offset = F.nanvl(select_numeric(frame, name, "offsetCol"), F.lit(None))
    if frame.isStreaming:
        return offset
    ((default,),) = frame.agg(F.log(F.avg(F.exp(offset)))).collect()
    return F.coalesce(offset, F.lit(default))


def _has_probability(predictor: Any) -> bool:
    return predictor.hasParam("probabilityCol") and count_classes(predictor) == 2


def _select_output(frame: DataFrame, predictor: Any, as_probability: bool) -> Column:
    if not as_probability:
        return select_numeric(frame, predictor.getOrDefault("predictionCol"), "predictionCol")
    vector = find_column(frame, predictor.getOrDefault("probabilityCol"), "probabilityCol")[0]
    return F.when(vector.isNotNull(), vector_to_array(vector)[1])
