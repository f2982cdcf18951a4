"""`s2spark train`: tune a model on tables, and save it as a pipeline."""

from __future__ import annotations

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pyspark.ml import PipelineModel, Transformer
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from s2spark import (
    MultiOutputSearch,
    S2NetClassifier,
    S2NetRegressor,
    S2NetSearch,
    S2NetSearchModel,
    StandardNormalVariate,
)
from s2spark.cli.destination import PathDestination
from s2spark.cli.domains import find_pair_column, print_domain_candidates
from s2spark.cli.encoder_statistics import compute_missing_count_threshold, fit_encoder
from s2spark.cli.features import (
    FeatureColumns,
    describe_new_categories,
    print_features,
    select_feature_columns,
)
from s2spark.cli.imputation_notes import print_imputation_counts
from s2spark.cli.inputs import read_table
from s2spark.cli.labels import create_balance_error, infer_classes, order_binary_classes, resolve_tasks
from s2spark.cli.model_summaries import print_models
from s2spark.cli.preprocess import (
    Preprocessor,
    build_preprocessors,
    chain_preprocessors,
    find_interpolable_columns,
    select_spectrum_columns,
)
from s2spark.cli.spark_sources import get_spark_source
from s2spark.cli.training_profiles import ColumnRoles, profile_training_tables
from s2spark.cli.training_rows import (
    VALIDATION,
    WEIGHT,
    add_balanced_weights,
    build_training_rows,
    drop_invalid_rows,
)
from s2spark.exceptions import InputError, format_count, format_name_list
from s2spark.report import require_matplotlib
from s2spark.report.row_numbers import ROW_NUMBER
from s2spark.spark.columns import quote_name
from s2spark.table import MultiOutputDecoder, PredictionDecoder, TableEncoder
from s2spark.table.categories import count_categories
from s2spark.table.decoder import FEATURES, OFFSET, PREDICTION, PROBABILITY, RAW_PREDICTION
from s2spark.table.profiling import TableProfile
from s2spark.table.source import Table

_RESERVED_PARAM_SUFFIXES = ("Col", "estimator", "estimatorParamMaps", "family")


def run_command(spark: SparkSession, args: Namespace) -> None:
    explicit_tasks = resolve_tasks(args)
    if args.report_columns and not args.report:
        raise InputError("--report-columns needs --report. Add --report, or remove --report-columns.")
    for task in set(explicit_tasks):  # validate --param before reading any data
        _build_search(args, task or "classification", bool(args.validation))
    preprocessors = build_preprocessors(args)
    tables = _read_tables(spark, args)
    model_destination, report_destination = _validate_destinations(spark, args, list(tables.values()))

    roles = ColumnRoles.from_arguments(tables["input"], args)
    roles.pair = find_pair_column(args.pair, list(tables.values()), roles.labels, roles.domain)
    columns = select_feature_columns(tables["input"], roles.names, args)
    id_columns = tables["input"].match_columns(args.report_columns)
    if args.report:
        tables = {role: _add_row_numbers(table) for role, table in tables.items()}
    spectrum = select_spectrum_columns(tables["input"], columns, args.spectrum) if preprocessors else []
    columns.explicit_names.update(spectrum)
    tasks = dict(zip(roles.labels, explicit_tasks, strict=True))
    columns.is_numeric |= {label: task != "classification" for label, task in tasks.items() if task}
    profiles = profile_training_tables(tables, columns, roles)
    source, *other_profiles = profiles.values()
    classes = _infer_all_classes(profiles, tasks, columns, roles, args.positive_classes)
    if args.balance and not any(classes.values()):
        raise create_balance_error()
    encoder = TableEncoder()
    if not columns.vector_col:
        encoder = fit_encoder(columns, source, other_profiles)
        encoder.setParams(spectrum=find_interpolable_columns(encoder, spectrum, source))
        if not roles.domain:
            print_domain_candidates(columns.scalar, encoder, source, other_profiles)
        print_features(encoder)
        print_imputation_counts(encoder.step, [source, *other_profiles])
        encoder.setParams(usualGaps=compute_missing_count_threshold(encoder, source))

    features_col = chain_preprocessors(preprocessors, spectrum, encoder, columns.vector_col or FEATURES)
    rows = _build_rows(profiles, encoder, preprocessors, columns, roles, classes, id_columns)
    weight_cols = dict.fromkeys(roles.labels, WEIGHT if args.weight else None)
    training_rows = rows
    if args.balance:
        training_rows, balanced_cols = add_balanced_weights(rows, filter(classes.get, roles.labels))
        weight_cols |= balanced_cols
    searches = {}
    for label, task in tasks.items():
        has_validation = "validation" in profiles and profiles["validation"].count_labels(label) > 0
        search = _build_search(
            args,
            "classification" if classes[label] else task,
            has_validation,
            featuresCol=features_col,
            labelCol=label,
            weightCol=weight_cols[label],
        )
        searches[label] = search.setParams(
            groupCol=roles.group_alias, domainCol=roles.domain, pairCol=roles.pair
        )
        if _has_declared_sentinels(profiles, columns.numeric - (set(roles.labels) - {label})):
            search.setKeepCorruptRows(True)
    stage, models = _fit_searches(searches, training_rows)
    # Only the notes on new categories are saved in the explanation. The notes on unused columns are printed.
    for model in models.values():
        model.prependExplanation(describe_new_categories(encoder.shares, source, other_profiles))
    constant_columns = [
        name for name in columns.scalar if len(count_categories(source.labeled[name].string_counts)) == 1
    ]
    unused_columns = [name for name in constant_columns if not source.labeled[name].numeric_count]
    print(describe_new_categories(unused_columns, source, other_profiles), end="")
    print_models(models, prints_params=True, prints_domains=bool(roles.domain))

    report_html = ""
    if report_destination:
        from s2spark.report.page import render_combined_html, render_html  # matplotlib is optional

        if isinstance(stage, S2NetSearchModel):
            report_html = render_html(stage, None, rows, id_columns)
        else:
            report_html = render_combined_html(models, rows, id_columns)
    decoder = (
        MultiOutputDecoder(classes=classes)
        if len(models) > 1
        else PredictionDecoder(classes=classes[roles.labels[0]])
    )
    stages: list[Transformer] = [*preprocessors, stage, decoder]
    if roles.exposure or not columns.vector_col:
        stages.insert(0, encoder.setNotation(source.table.notation).setParams(exposureCol=roles.exposure))
    with model_destination.stage_output() as path:
        PipelineModel(stages).write().session(spark).save(path)
    print(f"Saved the model to '{args.model}'.")
    if report_destination and report_destination.file_system:
        with report_destination.stage_output() as path:
            report_destination.file_system.write(path, report_html)
        print(f"Wrote the report to '{args.report}'.")


def _read_tables(spark: SparkSession, args: Namespace) -> dict[str, Table]:
    tables = {"input": read_table(spark, args.input, args.labels, args)}
    for role in ("unlabeled", "validation"):
        if location := getattr(args, role):
            tables[role] = read_table(spark, location, tables["input"].columns, args)
    return tables


def _validate_destinations(
    spark: SparkSession, args: Namespace, tables: list[Table]
) -> tuple[PathDestination, PathDestination | None]:
    """Return the destinations of --model and --report, after checking that they can be written."""
    model = PathDestination(spark, args.model, args.overwrite, may_be_file=False)
    model.check_writable(tables)
    if not args.report:
        return model, None
    require_matplotlib("--report")
    report = PathDestination(spark, args.report, args.overwrite, may_be_file=True)
    if report.file_system is None or not args.report.lower().endswith((".html", ".htm")):
        raise InputError("--report must name a .html file, and with Spark Connect one on this machine.")
    report.check_writable(tables, [args.model])
    return model, report


def _add_row_numbers(table: Table) -> Table:
    source = get_spark_source(table).add_row_numbers()
    return replace(table, source=source, types={**table.types, ROW_NUMBER: "number"})


def _build_rows(
    profiles: dict[str, TableProfile],
    encoder: TableEncoder,
    preprocessors: list[Preprocessor],
    columns: FeatureColumns,
    roles: ColumnRoles,
    classes: dict[str, list[Any]],
    id_columns: list[str],
) -> DataFrame:
    """Return the encoded and preprocessed rows of all tables, without those whose spectrum is constant under SNV."""
    features_col = columns.vector_col or FEATURES
    step = replace(encoder.step, ranges={})  # `fit_encoder` has already checked for sentinel values
    rows = build_training_rows(profiles, step, features_col, roles, classes, id_columns)
    preprocess = PipelineModel(list(preprocessors)).transform
    if not any(isinstance(stage, StandardNormalVariate) for stage in preprocessors):
        return preprocess(rows)
    features_col = preprocessors[-1].getOutputCol()
    labeled = rows.where(F.coalesce(*map(quote_name, roles.labels)).isNotNull())
    label_count = sum(profile.labeled_count for role, profile in profiles.items() if role != "unlabeled")
    if constant_count := label_count - drop_invalid_rows(preprocess(labeled), features_col).count():
        print(f"Left out {format_count(constant_count, 'labeled row')} whose spectrum is flat.")
    return drop_invalid_rows(preprocess(rows), features_col)


def _infer_all_classes(
    profiles: dict[str, TableProfile],
    tasks: dict[str, str | None],
    columns: FeatureColumns,
    roles: ColumnRoles,
    positive_names: list[str],
) -> dict[str, list[Any]]:
    """Return each label's classes, which are empty for regression, and print its task."""
    labeled = [profile for role, profile in profiles.items() if role != "unlabeled"]
    source, classes = labeled[0], {}
    for label, task in tasks.items():
        classes[label] = infer_classes(labeled, label, task, allow_sentinels=label in columns.numeric)
    classes = order_binary_classes(classes, positive_names)
    for other in labeled[1:]:
        other.require_same_units(
            [*other.label_profiles, *filter(None, [roles.exposure])], source.table.notation
        )
    for label, task in tasks.items():
        print(f"Task: {_describe_task(source, label, classes[label], task, roles.exposure)}")
    return classes


def _describe_task(
    source: TableProfile, label: str, classes: list[Any], task: str | None, exposure: str | None
) -> str:
    if classes:
        return f"classification of {label!r} as {format_name_list(classes[:-1], 20)} or {classes[-1]!r}."
    if task == "count":
        return f"Poisson regression of {label!r}" + (f" per {exposure!r}." if exposure else ".")
    if task or source[label].non_integer_count:
        return f"regression of {label!r}."
    return f"regression of {label!r}. Its integers are treated as continuous, unless --task is set."


def _has_declared_sentinels(profiles: dict[str, TableProfile], numeric_names: set[str]) -> bool:
    """Return whether a column that --numeric names has a value such as −999, which is then valid."""
    return any(
        profile[name].sentinels
        for profile in profiles.values()
        for name in numeric_names & set(profile.labeled)
    )


def _fit_searches(
    searches: dict[str, S2NetSearch], rows: DataFrame
) -> tuple[Transformer, dict[str, S2NetSearchModel]]:
    """Return the stage to save, and the model of each label in it."""
    if len(searches) > 1:
        stage = MultiOutputSearch(labelCols=list(searches), labelSearches=searches).fit(rows)
        return stage, stage.models
    ((label, search),) = searches.items()
    model = search.fit(rows)
    return model, {label: model}


def _build_search(
    args: Namespace, task: str | None, has_validation: bool, **columns: str | None
) -> S2NetSearch:
    """Return the search for `task`, with the values of --param. `columns` are the estimator's column Params."""
    estimator: S2NetClassifier | S2NetRegressor = S2NetRegressor()
    if task == "count":
        estimator.setParams(family="poisson", offsetCol=OFFSET if args.exposure else None)
    if task == "classification":
        estimator = S2NetClassifier(probabilityCol=PROBABILITY, rawPredictionCol=RAW_PREDICTION)
    estimator.setParams(predictionCol=PREDICTION, **columns)
    search = S2NetSearch(estimator=estimator, selector=args.selector, shift=args.shift, seed=args.seed)
    if has_validation:
        search.setValidationIndicatorCol(VALIDATION)
    elif args.selector == "validation":
        label_text = f" in {columns['labelCol']!r}" if columns else ""
        raise InputError(
            f"--selector validation needs labeled target rows{label_text}. Pass them as --validation."
        )
    param_owners = {param.name: stage for stage in (search, estimator) for param in stage.params}
    param_owners = {
        name: stage for name, stage in param_owners.items() if not name.endswith(_RESERVED_PARAM_SUFFIXES)
    }
    for name, text in args.param:
        if name not in param_owners:
            raise InputError(f"--param has no setting {name!r}. It has {', '.join(sorted(param_owners))}.")
        try:
            param_owners[name].setParams(**{name: _parse_param_value(text)})
        except TypeError:
            raise InputError(
                f"--param {name} cannot be {text!r}. It is {param_owners[name].getParam(name).doc}"
            ) from None
    return search


def _parse_param_value(text: str) -> Any:
    with suppress(ValueError):
        return float(text)  # Spark converts an integral float to int for an integer Param
    return {"true": True, "false": False}.get(text.lower(), text)
