"""Prepare a table's rows for `suggest` and `check`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pyspark.ml import PipelineModel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from s2spark.cli.domains import DOMAIN, find_unseen_domains
from s2spark.cli.saved_pipeline import SavedPipeline
from s2spark.cli.spark_sources import Computation, get_spark_source
from s2spark.cli.table_scorer import describe_unseen_domains
from s2spark.cli.training_profiles import GROUP
from s2spark.cli.training_rows import (
    build_feature_computation,
    build_group_computation,
    build_label_aliases,
    build_numeric_computation,
    drop_invalid_rows,
)
from s2spark.exceptions import InputError
from s2spark.spark.domain_keys import select_domain_key
from s2spark.table.decoder import ENCODER_NOVELTY, FEATURES
from s2spark.table.profiling import TableProfile
from s2spark.table.source import Table


def build_monitoring_rows(
    pipeline: SavedPipeline,
    table: Table,
    group: str | None,
    handle_invalid: str | None,
    columns: Sequence[str] = (),
    computations: Sequence[Computation] = (),
) -> tuple[DataFrame, TableProfile]:
    """Return the features, labels, group and domain of `table` with its `columns` and `computations`, and its profile.

    The saved models' column Params are set to the result's columns. A label without any value gets no column.
    """
    model = pipeline.model
    if group:
        table.find_column(group)
    # The rows of a transfer standard are replicates too.
    group = next(iter(table.filter_present([group, model.getGroupCol(), model.getPairCol()])), None)
    profile = pipeline.profile_table(table)
    profile.require_no_totals_row()
    table, aliases = profile.table, build_label_aliases(pipeline.models)
    required = filter(None, [model.getDomainCol(), None if pipeline.columns else pipeline.features_col])
    rows = _select_features(
        pipeline,
        table,
        list(dict.fromkeys([*columns, *table.find_columns(required)])),
        [
            *computations,
            *(
                build_numeric_computation(table, label, aliases[label], pipeline.classes[label])
                for label in filter(profile.count_labels, aliases)
            ),
            build_group_computation(table, group, GROUP),
        ],
    )
    if domain := model.getDomainCol():
        rows = _add_domain(pipeline, table, rows, domain, handle_invalid or model.getHandleInvalid())
    for label, label_model in pipeline.models.items():
        label_model.setParams(labelCol=aliases[label], groupCol=GROUP if group else None)
    return rows, profile


def _select_features(
    pipeline: SavedPipeline, table: Table, columns: Sequence[str], computations: Sequence[Computation]
) -> DataFrame:
    """Return `columns`, `computations`, the features, `ENCODER_NOVELTY` and, if `table` has the exposure, `OFFSET`.

    The features are null if a row is empty or has a sentinel value, and NaN if SNV finds its spectrum constant.
    """
    exposure_col = next(iter(table.filter_present(pipeline.exposure)), None)
    encoder = replace(pipeline.encoder.step, novelty_col=ENCODER_NOVELTY, exposure_col=exposure_col)
    rows = get_spark_source(table).select(columns, build_feature_computation(table, encoder), *computations)
    if encoder.columns:
        features = F.when(F.col(ENCODER_NOVELTY) < float("inf"), F.col(FEATURES))
        rows = rows.withColumn(FEATURES, features.alias(FEATURES, metadata=encoder.feature_metadata))
    else:
        rows = rows.withColumn(ENCODER_NOVELTY, F.lit(0.0))
    return PipelineModel(pipeline.preprocessors).transform(rows)


def _add_domain(
    pipeline: SavedPipeline, table: Table, rows: DataFrame, domain: str, handle_invalid: str
) -> DataFrame:
    """Return `rows` with the keys of column `domain` as `DOMAIN`, and set the models' `domainCol` to it.

    If `handle_invalid` is "error", an unseen domain in a row with valid features raises `InputError`.
    """
    model, name = pipeline.model, table.find_column(domain)
    # The domain column is checked alone first, because computing the features is expensive.
    if handle_invalid == "error" and find_unseen_domains(model, get_spark_source(table).select([name]), name):
        valid_rows = drop_invalid_rows(rows, model.getFeaturesCol())
        if keys := find_unseen_domains(model, valid_rows, name):
            raise InputError(describe_unseen_domains(f"Column {domain!r} of {table}", keys))
    # An empty row has a null domain, which requires handleInvalid="keep".
    pipeline.set_model_params(domainCol=DOMAIN, handleInvalid="keep")
    return rows.withColumn(DOMAIN, select_domain_key(rows, name, model.fittedModel.keys))


def mask_heavily_imputed_rows(pipeline: SavedPipeline, rows: DataFrame) -> DataFrame:
    """Return `rows` with null features wherever many values or an unknown category were imputed."""
    features = pipeline.model.bestModel.getFeaturesCol()
    return (
        rows.withColumn(features, F.when(F.col(ENCODER_NOVELTY) <= 1, F.col(features)))
        if pipeline.columns
        else rows
    )
