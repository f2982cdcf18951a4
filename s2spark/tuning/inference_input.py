"""Resolve the columns and domains of the rows given to a fitted search model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.diagnostics.profile import Profile
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.exceptions import InputError, format_name_list
from s2spark.model import FittedModel
from s2spark.model.fitted_model import create_no_domains_error
from s2spark.search_result import SearchResult
from s2spark.spark.columns import has_column
from s2spark.spark.domain_keys import decode_domain_column, find_common_type, get_domain_type
from s2spark.spark.domains import Domains
from s2spark.spark.input_columns import InputColumns, LenientInputColumns
from s2spark.tuning.search_params import SearchParams, forward_columns

_NO_LABEL = "s2spark_no_label"


def count_domains(params: SearchParams, result: SearchResult, model: FittedModel, rows: DataFrame) -> Domains:
    """Return the domains of `rows` with their row counts, treating all rows as unlabeled."""
    inputs = LenientInputColumns(
        forward_columns(params, result.best).getFeaturesCol(),
        _NO_LABEL,
        model.source.family,
        domain=get_domain_column(params, result),
        keeps_corrupt_rows=params.getKeepCorruptRows(),
        known_domains=tuple(model.keys),
        seed=params.getSeed(),
    )
    return Domains.from_frame(add_null_labels(rows), inputs)


def drop_absent_inputs(inputs: InputColumns, rows: DataFrame) -> tuple[InputColumns, DataFrame]:
    """Return `inputs` without the optional columns that `rows` lack, and `rows` with a label column."""
    absent_columns: dict[str, Any] = {
        name: None
        for name in ("weight", "validation", "pair")
        if not has_column(rows, getattr(inputs, name) or "")
    }
    # `inputs.unlabeled` remains required, because the label column may contain placeholder values.
    if has_column(rows, inputs.label):
        return replace(inputs, **absent_columns), rows
    unlabeled_inputs = replace(inputs, label=_NO_LABEL, unlabeled=None, offset=None, **absent_columns)
    return unlabeled_inputs, add_null_labels(rows)


def get_domain_column(params: SearchParams, result: SearchResult) -> str | None:
    """Return domainCol for a model with domains, and None for a single target, where it must be unset."""
    if result.domain_type is None and params.getDomainCol():
        raise create_no_domains_error()
    return params._get_required(params.domainCol) if result.domain_type else None


def get_group_column(params: SearchParams, rows: DataFrame) -> str | None:
    """Return the first of groupCol and pairCol that is set and that `rows` have. Either identifies replicates."""
    names = params.getGroupCol(), params.getPairCol()
    return next((name for name in names if name and has_column(rows, name)), None)


def get_domain_models(
    model: FittedModel, keys: Iterable[DomainKey]
) -> dict[DomainKey, tuple[Profile, LinearPredictor]]:
    """Return the profile and the predictor of each of `keys`. An unknown domain gets the source's."""
    pairs = zip(model.profiles, map(LinearPredictor, model.coefficients, model.intercepts), strict=True)
    known_domains = dict(zip(model.keys, pairs, strict=True))
    source_model = (model.source_profile, model.baseline)
    return {key: known_domains.get(key, source_model) for key in keys}


def require_known_domains(result: SearchResult, domain_col: str, keys: Iterable[DomainKey]) -> None:
    """Raise InputError if any of `keys`, which come from `domain_col`, is not a domain of the model."""
    known_domains = set(result.require_stored_model("domainCol").keys)
    if unknown_keys := [key for key in keys if key not in known_domains]:
        raise InputError(
            f"Column '{domain_col}' has {format_name_list(unknown_keys)}, which the model has not seen. "
            'Call model.adapt() on those rows, or set handleInvalid="keep".'
        )


def convert_keys_to_values(
    table: DataFrame, result: SearchResult, rows: DataFrame, domain_col: str | None
) -> DataFrame:
    """Return `table` with its "domain" keys cast to the common type of the model's domains and `domain_col`."""
    data_type = None
    if domain_col and result.domain_type:
        data_type = find_common_type(result.domain_type, get_domain_type(rows, domain_col))
    return decode_domain_column(table, data_type)


def add_null_labels(rows: DataFrame) -> DataFrame:
    """Return `rows` with the null column that replaces an absent label, or `rows` itself if it has that column."""
    return rows if _NO_LABEL in rows.columns else rows.withColumn(_NO_LABEL, F.lit(None).cast("double"))
