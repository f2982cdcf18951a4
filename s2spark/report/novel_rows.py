"""List the rows with a novelty above 1. This is the only section of the report that runs Spark jobs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pyspark.ml.linalg import Vector
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from s2spark.core.arrays import Array
from s2spark.exceptions import InputError
from s2spark.model import FittedModel
from s2spark.report.row_numbers import ROW_NUMBER, TABLE_NAME, add_row_numbers
from s2spark.report.text import format_number
from s2spark.search_result import SearchStage, build_temporary_outputs
from s2spark.spark.columns import find_column
from s2spark.spark.domain_keys import select_domain_key
from s2spark.spark.vectors import FeaturesColumn

_NOVELTY = "s2spark_report_novelty"
_MAX_LISTED_ROWS = 20


def find_flagged_rows(
    model: SearchStage, rows: DataFrame, feature_names: Array, id_columns: Sequence[str]
) -> tuple[int, int, pd.DataFrame]:
    """Return the row count, the count of rows with a novelty above 1, and a table of the most novel ones.

    A row is identified by its number, its domain and `id_columns`. No other column is read, as it may be private.
    """
    if rows.isStreaming:
        raise InputError("The report does not support a streaming DataFrame as rows. Pass a batch DataFrame.")
    result = model.searchResult
    fitted_model = result.require_fitted_model("a list of flagged rows")
    domain_col = model.getDomainCol()
    output_params = build_temporary_outputs("s2spark_report") | {"noveltyCol": _NOVELTY}
    if ROW_NUMBER not in rows.columns:
        rows = add_row_numbers(rows)
    scored = model.copy().setParams(**output_params).transform(rows)
    ((row_count, flagged_count),) = scored.agg(F.count("*"), F.count_if(F.col(_NOVELTY) > 1)).collect()
    if not flagged_count:
        return row_count, 0, pd.DataFrame()

    headings = {TABLE_NAME: "table"} if TABLE_NAME in rows.columns else {}
    headings |= {ROW_NUMBER: "row", **{name: name for name in filter(None, [domain_col, *id_columns])}}
    most_novel = (
        scored.where(F.col(_NOVELTY) > 1)
        .orderBy(F.desc(_NOVELTY))
        .limit(_MAX_LISTED_ROWS)
        .select(
            _NOVELTY,
            select_domain_key(scored, domain_col, fitted_model.keys) if domain_col else F.lit(None),
            FeaturesColumn.from_frame(scored, model.getFeaturesCol()).column,
            output_params["predictionCol"],
            *(find_column(scored, name, "idCols")[0] for name in headings),
        )
    )
    classes = result.class_names
    table_rows = [
        [
            *map(_format_identifier, identifiers),
            classes[int(predicted)] if classes and predicted is not None else predicted,
            novelty,
            _describe_most_deviant_feature(fitted_model, key, features, result.positions, feature_names),
        ]
        for novelty, key, features, predicted, *identifiers in most_novel.collect()
    ]
    return (
        row_count,
        flagged_count,
        pd.DataFrame(
            table_rows, columns=[*headings.values(), "prediction", "novelty", "most deviant feature"]
        ),
    )


def _format_identifier(value: object) -> str:
    """Return `value` as text. An integral float keeps all its digits, as it may be an ID."""
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.0f}" if value.is_integer() else f"{value:.6g}"
    return "" if value is None else str(value)


def _describe_most_deviant_feature(
    fitted_model: FittedModel,
    key: str | None,
    features: Vector | list | None,
    positions: Array,
    feature_names: Array,
) -> str:
    """Return a description of the feature farthest from its domain's mean, in source standard deviations."""
    source = fitted_model.source
    if features is None or not len(source.columns):
        return "none given" if features is None else ""
    values = np.array(features.toArray() if isinstance(features, Vector) else features, float)[positions]
    if np.isnan(values).any():
        return f"{feature_names[np.isnan(values).argmax()]} is empty"
    profile = (
        fitted_model.profiles[fitted_model.keys.index(key)]
        if key in fitted_model.keys
        else fitted_model.source_profile
    )
    # The default scale of 1e-12 gives any deviation in a constant feature the highest rank.
    means, scale = fitted_model.labeled.center.copy(), np.full(len(values), 1e-12)
    means[source.columns], scale[source.columns] = source.center + profile.center * source.scale, source.scale
    index = np.argmax(abs(values - means) / scale)
    return f"{feature_names[index]} is {format_number(values[index])}, mean {format_number(means[index])}"
