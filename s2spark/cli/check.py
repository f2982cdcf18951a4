"""`s2spark check`: test a table for drift from the rows that a saved pipeline was adapted to."""

from __future__ import annotations

from argparse import Namespace

import pandas as pd
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from s2spark.cli.domains import print_domain_table
from s2spark.cli.monitoring_input import build_monitoring_rows, mask_heavily_imputed_rows
from s2spark.cli.outputs import TableOutput
from s2spark.cli.saved_pipeline import SavedPipeline
from s2spark.exceptions import format_count, format_name_list
from s2spark.table.profiling import TableProfile

_DRIFT_EXIT_STATUS = 3
_MIN_ROWS_FOR_POWER = 30
_TRUNCATION_NOTE = "more, which --output writes too"


def run_command(spark: SparkSession, args: Namespace) -> int:
    """Print the drift metrics and any errors of each domain, and return the exit status."""
    pipeline = SavedPipeline.load(spark, args.model, "check")
    table = pipeline.read_table(spark, args)
    output = TableOutput(args, table, [args.model]) if args.output else None
    handle_invalid = args.handle_invalid or pipeline.model.getHandleInvalid()
    rows, profile = build_monitoring_rows(pipeline, table, args.group, "keep")

    pipeline.set_model_params(handleInvalid=handle_invalid)
    metrics = pipeline.stage.drift(mask_heavily_imputed_rows(pipeline, rows))
    key_cols = [name for name in ("label", "domain") if name in metrics.columns]
    drift = _collect_to_pandas(metrics).sort_values(["drifted", "distance"], ascending=False, kind="stable")
    print_domain_table(drift.drop(columns=["isNew", "oddness"]), _TRUNCATION_NOTE)
    if profile.labeled_count:
        table.find_columns(pipeline.exposure)
        pipeline.set_model_params(handleInvalid="keep")
        errors = pipeline.stage.evaluate(rows)
        _print_errors(_collect_to_pandas(errors), profile)
        join_condition = " and ".join(f"{key_col} <=> error_{key_col}" for key_col in key_cols)
        renamed_errors = errors.withColumnsRenamed({key_col: f"error_{key_col}" for key_col in key_cols})
        metrics = metrics.join(renamed_errors, F.expr(join_condition), "left").drop(
            *(f"error_{key_col}" for key_col in key_cols)
        )
    if output:
        output.write(metrics.orderBy(*key_cols).coalesce(1))
    print(_describe_drift(drift, has_domains=bool(pipeline.model.getDomainCol())))
    return _DRIFT_EXIT_STATUS if drift["drifted"].any() else 0


def _print_errors(errors: pd.DataFrame, profile: TableProfile) -> None:
    for label in filter(profile.count_labels, profile.label_profiles):
        print(f"Errors on the {format_count(profile.count_labels(label), 'label')} in {label!r}:")
        label_errors = errors
        if "label" in errors:  # metrics that do not apply to this label's task are null
            label_errors = errors[errors["label"] == label].drop(columns="label")
            label_errors = label_errors.drop(
                columns=[
                    name for name in label_errors if name != "domain" and label_errors[name].isna().all()
                ]
            )
        print_domain_table(label_errors, _TRUNCATION_NOTE)


def _collect_to_pandas(frame: DataFrame) -> pd.DataFrame:
    return pd.DataFrame(frame.collect(), columns=frame.columns)


def _describe_drift(drift: pd.DataFrame, has_domains: bool) -> str:
    """Return the concluding message. With several labels, a domain has drifted if it has for any of them."""
    drifted = drift[drift["drifted"]].drop_duplicates("domain").fillna({"domain": ""})
    if drifted.empty:
        if (drift["numRows"] < _MIN_ROWS_FOR_POWER).any():
            return f"No drift. With fewer than {_MIN_ROWS_FOR_POWER} rows, only a large drift is detectable."
        return "No drift."
    names = format_name_list(list(drifted["domain"]))
    domain_text = (
        f" in {len(drifted):,} of {format_count(drift['domain'].nunique(dropna=False), 'domain')}: {names}"
    )
    unseen_domains = list(drifted["domain"][drifted["isNew"]])
    sentences = [f"Drift{domain_text}." if has_domains else "Drift."]
    if unseen_domains:
        sentences.append(f"The model has not seen {format_name_list(unseen_domains)}.")
    if stuck_features := [features for features in drifted["stuckFeatures"].dropna().unique() if features]:
        sentences.append(
            f"These features have stopped varying: {'; '.join(stuck_features)}. Check their sensors first."
        )
    else:
        sentences.append(
            "If the rows are valid, run s2spark adapt on them. s2spark suggest can then choose some to label."
        )
    return " ".join(sentences)
