"""`s2spark adapt`: add a table's domains to a saved pipeline, or update them."""

from __future__ import annotations

from argparse import Namespace

from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession

from s2spark import MultiOutputSearchModel
from s2spark.cli.destination import PathDestination
from s2spark.cli.domains import find_pair_column
from s2spark.cli.features import FeatureColumns
from s2spark.cli.model_summaries import print_models
from s2spark.cli.saved_pipeline import SavedPipeline
from s2spark.cli.training_profiles import ColumnRoles, drop_empty_rows, profile_training_table
from s2spark.cli.training_rows import (
    VALIDATION,
    WEIGHT,
    add_balanced_weights,
    build_training_rows,
    drop_invalid_rows,
)
from s2spark.exceptions import InputError, format_count


def run_command(spark: SparkSession, args: Namespace) -> None:
    pipeline = SavedPipeline.load(spark, args.model, "adapt")
    encoder, model, classes = pipeline.encoder, pipeline.model, pipeline.classes
    if args.balance and not any(classes.values()):
        raise InputError("--balance applies only to classification. Remove it.")
    tables = [
        pipeline.read_table(spark, args, location) for location in (args.input, args.validation) if location
    ]
    destination = PathDestination(spark, args.output, args.overwrite, may_be_file=False)
    destination.check_writable(tables, [args.model])

    domain = args.domain or model.getDomainCol()
    if args.group:
        tables[0].find_column(args.group)
    group = args.group or model.getGroupCol()  # null for the rows of a table without the group column
    roles = ColumnRoles(list(pipeline.models), group, encoder.getExposureCol(), args.weight, domain)
    roles.pair = find_pair_column(args.pair, tables, roles.labels, domain) or model.getPairCol()
    for table in tables:
        table.find_columns(pipeline.columns)
    columns = FeatureColumns(pipeline.columns, list(encoder.shares), set(), set())
    columns.is_numeric = dict.fromkeys([*encoder.means, *roles.labels], True)
    input_profile = profile_training_table(None, tables[0], columns, roles)
    profiles = {"input" if input_profile.labeled_count else "unlabeled": input_profile}
    if args.validation:
        profiles["validation"] = profile_training_table("validation", tables[1], columns, roles)
    profiles = drop_empty_rows(profiles, pipeline.is_numeric, columns, roles)
    for profile in profiles.values():
        pipeline.validate_labels(profile)
    for label in roles.labels:
        if label_count := sum(profile.count_labels(label) for profile in profiles.values()):
            print(f"Training on the {format_count(label_count, 'label')} in {label!r} too.")
    if not any(profile.labeled_count for profile in profiles.values()):
        roles.weight = None
    pipeline.validate_features(list(profiles.values()))

    rows = build_training_rows(profiles, encoder.step, pipeline.features_col, roles, classes)
    rows = drop_invalid_rows(PipelineModel(pipeline.preprocessors).transform(rows), model.getFeaturesCol())
    pipeline.set_model_params(domainCol=domain, shift=args.shift or model.getShift(), weightCol=WEIGHT)
    pipeline.set_model_params(
        validationIndicatorCol=VALIDATION, groupCol=roles.group_alias, pairCol=roles.pair
    )
    if args.balance:
        rows, weight_cols = add_balanced_weights(rows, filter(classes.get, roles.labels))
        for label, name in weight_cols.items():
            pipeline.models[label].setWeightCol(name)
    adapted = pipeline.stage.adapt(rows, reset=args.reset)
    models = adapted.models if isinstance(adapted, MultiOutputSearchModel) else {roles.labels[0]: adapted}
    print_models(models, prints_params=False, prints_domains=True)
    stages = [adapted if stage is pipeline.stage else stage for stage in pipeline.stages]
    with destination.stage_output() as path:
        PipelineModel(stages).write().session(spark).save(path)
    print(f"Saved the model to '{args.output}'.")
