"""Build the result of `S2NetSearchModel.drift`."""

from __future__ import annotations

import pandas as pd
from pyspark.sql import DataFrame

from s2spark.core.diagnostics.drift import DriftDetector
from s2spark.search_result import SearchResult
from s2spark.spark.drift import compute_drift_metrics, compute_mean_group_sizes
from s2spark.spark.input_columns import BatchReader
from s2spark.spark.progress import report_progress
from s2spark.tuning.inference_input import (
    convert_keys_to_values,
    count_domains,
    get_domain_models,
    get_group_column,
)
from s2spark.tuning.search_params import SearchParams
from s2spark.tuning.tables import convert_to_spark_frame


def build_drift_frame(params: SearchParams, result: SearchResult, rows: DataFrame) -> DataFrame:
    """Return one row per domain of `rows`, with its drift metrics and whether it is new to the model."""
    model = result.require_fitted_model("drift")
    with report_progress(rows.sparkSession, "drift") as progress:
        domains = count_domains(params, result, model, rows)
        domain_col, group_col = domains.inputs.domain, get_group_column(params, rows)
        detectors = {
            key: DriftDetector(
                model.source, model.reference.scaler, profile, predictor.coefficients, model.labeled.extremes
            )
            for key, (profile, predictor) in get_domain_models(model, domains.counts).items()
        }
        reader = BatchReader(domains.inputs, result.best.numFeatures, result.positions)
        replicate_counts = (
            compute_mean_group_sizes(rows, group_col, domain_col, model.keys) if group_col else {}
        )
        metrics = compute_drift_metrics(domains, reader, model.labeled, detectors, replicate_counts, progress)
    keys, known_keys = sorted(metrics, key=lambda key: (key is not None, key)), set(model.keys)
    table = pd.DataFrame([metrics[key] for key in keys])
    names = result.feature_names
    table["stuckFeatures"] = [
        ", ".join(names[index] for index in indices) for indices in table["stuckFeatures"]
    ]
    table.insert(0, "domain", pd.Series(keys, dtype=object))
    table.insert(1, "isNew", [key not in known_keys for key in keys])
    if params.getHandleInvalid() == "error":  # `transform` raises an error for an unknown domain
        table["drifted"] |= table["isNew"]
    return convert_keys_to_values(convert_to_spark_frame(table), result, rows, domain_col)
