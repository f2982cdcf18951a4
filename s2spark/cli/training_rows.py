"""Build the DataFrame that `train` and `adapt` fit: features, label, group, offset, weight and domain."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import PurePath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import DoubleType, StringType

from s2spark.cli.domains import DOMAIN
from s2spark.cli.labels import encode_labels
from s2spark.cli.spark_sources import Computation, get_spark_source
from s2spark.cli.training_profiles import GROUP, ColumnRoles
from s2spark.model.column_values import to_arrow
from s2spark.model.rows import IMPUTED, Rows
from s2spark.report.row_numbers import ROW_NUMBER, TABLE_NAME
from s2spark.spark.columns import quote_name
from s2spark.spark.domain_keys import select_domain_key
from s2spark.spark.vectors import FeaturesColumn
from s2spark.table.decoder import OFFSET
from s2spark.table.encoder import EncoderStep
from s2spark.table.number_format import normalize_widths
from s2spark.table.parsing import normalize_categories
from s2spark.table.profiling import TableProfile
from s2spark.table.source import Table
from s2spark.table.text import to_text

VALIDATION, WEIGHT = "s2spark_validation", "s2spark_weight"
_EXPOSURE, _PAIR, _OPTIMIZER_BARRIER = "s2spark_exposure", "s2spark_pair", "s2spark_optimizer_barrier"


def build_training_rows(
    profiles: Mapping[str, TableProfile],
    encoder: EncoderStep,
    features: str,
    roles: ColumnRoles,
    classes: Mapping[str, Sequence[Any]],
    id_columns: Sequence[str] = (),
) -> DataFrame:
    """Return the union of all tables' rows. The labels, group and domain keep their names, which the model saves.

    `encoder` computes the column `features`, unless it has no columns. `id_columns` are included as strings.
    `classes` has each label's classes, which are empty for regression.
    """
    mean_weight, label_aliases = 1.0, build_label_aliases(roles.labels)
    if roles.weight:
        labeled_profile = next(profile for role, profile in profiles.items() if role != "unlabeled")
        labeled_profile.table.find_column(roles.weight)
        weights = labeled_profile.labeled[roles.weight]
        mean_weight = weights.total / weights.numeric_count

    def select_columns(role: str, table: Table) -> DataFrame:
        def get_column(name: str) -> Column:
            return F.col(quote_name(table.find_column(name)))

        present_ids = table.filter_present([*id_columns, ROW_NUMBER])
        unchanged_columns = [
            *present_ids,
            *filter(None, [roles.domain, None if encoder.columns else features]),
        ]
        rows = get_spark_source(table).select(
            list(dict.fromkeys(table.find_columns(unchanged_columns))),
            build_feature_computation(table, replace(encoder, exposure_col=None, novelty_col=None)),
            *(
                build_numeric_computation(
                    table, None if role == "unlabeled" else label, alias, classes[label]
                )
                for label, alias in label_aliases.items()
            ),
            build_numeric_computation(table, roles.exposure, _EXPOSURE),
            build_numeric_computation(table, roles.weight, WEIGHT),
            build_group_computation(table, roles.group, GROUP),
            build_group_computation(table, roles.pair, _PAIR),
        )
        columns = {
            name: (get_column(name) if name in present_ids else F.lit(None)).cast("string")
            for name in id_columns
        }
        if ROW_NUMBER in present_ids:
            columns |= {ROW_NUMBER: F.col(ROW_NUMBER), TABLE_NAME: F.lit(PurePath(table.location).name)}
        if encoder.columns:
            columns[features] = F.col(encoder.features_col).alias(features, metadata=encoder.feature_metadata)
            columns[IMPUTED] = F.col(IMPUTED)
        else:
            columns[table.find_column(features)] = get_column(features)
        for label, alias in label_aliases.items():
            metadata = {"ml_attr": {"type": "nominal", "vals": list(map(str, classes[label]))}}
            columns[label] = F.col(alias).alias(alias, metadata=metadata if classes[label] else {})
        is_labeled = F.coalesce(*label_aliases.values()).isNotNull()
        columns |= {
            VALIDATION: F.lit(role == "validation") & is_labeled,
            roles.group_alias or GROUP: F.col(GROUP),
            roles.pair or _PAIR: F.col(_PAIR),
            OFFSET: F.when(is_labeled, F.log(_EXPOSURE)).otherwise(0.0),
            WEIGHT: F.coalesce(WEIGHT, F.lit(mean_weight)),
            roles.domain or DOMAIN: (
                select_domain_key(rows, table.find_column(roles.domain)) if roles.domain else F.lit("")
            ),
        }
        return rows.select(*columns.values()).toDF(*columns)

    return reduce(
        lambda first, second: first.union(second),
        (select_columns(role, profile.table) for role, profile in profiles.items()),
    )


def build_label_aliases(labels: Iterable[str]) -> dict[str, str]:
    """Return the name of the working column for each label's encoded values."""
    return {label: f"s2spark_label_{index}" for index, label in enumerate(labels)}


def build_feature_computation(table: Table, encoder: EncoderStep) -> Computation:
    """Return the computation of the output columns of `encoder` for `table`, which is read in its own notation."""
    step = replace(encoder, notation=table.notation)

    def encode_batch(batch: pa.RecordBatch) -> list[pa.Array]:
        step.apply(rows := Rows(batch))
        return [to_arrow(rows.outputs[name]) for name in step.output_types]

    types = {name: from_arrow_type(data_type) for name, data_type in step.output_types.items()}
    return Computation(table.find_columns([*step.columns, *step.exposure_cols]), types, encode_batch)


def build_numeric_computation(
    table: Table, name: str | None, output: str, classes: Sequence[Any] = ()
) -> Computation:
    """Return the computation of `output`: `encode_labels` of column `name`, or null where that is missing."""
    notation, inputs = table.notation, table.find_columns(table.filter_present([name]))

    def encode_batch(batch: pa.RecordBatch) -> list[pa.Array]:
        if not inputs:
            return [pa.nulls(len(batch), pa.float64())]
        return [pa.array(encode_labels(batch[inputs[0]], inputs[0], notation, classes), from_pandas=True)]

    return Computation(inputs, {output: DoubleType()}, encode_batch)


def build_group_computation(table: Table, name: str | None, output: str) -> Computation:
    """Return the computation of `output`: column `name` with normalized case, width and spaces, or null."""
    notation, inputs = table.notation, table.find_columns(table.filter_present([name]))

    def encode_batch(batch: pa.RecordBatch) -> list[pa.Array]:
        if not inputs:
            return [pa.nulls(len(batch), pa.string())]
        texts = to_text(batch[inputs[0]])
        keys = pc.utf8_lower(normalize_categories(normalize_widths(texts)))
        return [pc.if_else(notation.find_missing(texts, inputs[0]), None, keys)]

    return Computation(inputs, {output: StringType()}, encode_batch)


def drop_invalid_rows(rows: DataFrame, features: str) -> DataFrame:
    """Return `rows` without those whose `features` are null or contain NaN."""
    values = FeaturesColumn.from_frame(rows, features).select_values()
    # The nondeterministic column prevents filter pushdown, which would recompute the features per reference.
    with_barrier = rows.withColumn(_OPTIMIZER_BARRIER, F.spark_partition_id())
    return with_barrier.where(
        (F.col(_OPTIMIZER_BARRIER) >= 0) & ~F.array_contains(values, float("nan"))
    ).drop(_OPTIMIZER_BARRIER)


def add_balanced_weights(rows: DataFrame, labels: Iterable[str]) -> tuple[DataFrame, dict[str, str]]:
    """Return `rows` with a column of class-balanced weights for each of `labels`, and the names of those columns."""
    names = {label: f"{WEIGHT}_{index}" for index, label in enumerate(labels)}
    return rows.withColumns({name: _balance_weights(rows, label) for label, name in names.items()}), names


def _balance_weights(rows: DataFrame, label: str) -> Column:
    """Return `WEIGHT` scaled to an equal total per class, separately for training and validation rows."""
    label_column = F.col(quote_name(label))
    weighted_rows = rows.where(label_column.isNotNull() & (F.col(WEIGHT) > 0))
    totals = weighted_rows.groupBy(VALIDATION, label_column).sum(WEIGHT).collect()
    factors = F.when(label_column.isNull(), 1.0)
    for is_validation, class_index, total in totals:
        class_totals = [weight for validation_flag, _, weight in totals if validation_flag == is_validation]
        factors = factors.when(
            (F.col(VALIDATION) == is_validation) & (label_column == class_index),
            sum(class_totals) / len(class_totals) / total,
        )
    return F.col(WEIGHT) * factors.otherwise(1.0)
