"""`s2spark select`: choose among columns of predictions by TRI or ADJ."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

from pyspark.sql import DataFrame, Row, SparkSession

from s2spark.cli.inputs import read_table
from s2spark.cli.labels import list_numeric_labels, require_no_unlabeled_sentinel
from s2spark.cli.outputs import TableOutput
from s2spark.cli.spark_sources import get_spark_source
from s2spark.cli.training_rows import build_numeric_computation
from s2spark.evaluation import TriAdjEvaluator
from s2spark.exceptions import InputError, format_count, format_name_list
from s2spark.table.categories import count_categories, count_unseen_categories
from s2spark.table.parsing import normalize_text
from s2spark.table.profiling import TableProfile, profile_table
from s2spark.table.source import Table, split_names

_SCORES_SCHEMA = (
    "column string, labeledDistance double, adjustedDistance double, admissible boolean, selected boolean"
)


def run_command(spark: SparkSession, args: Namespace) -> None:
    names = split_names(args.predictions)
    # A pattern equals no header name, so expecting it would start a scan for a transposed table.
    expected = [*args.labels, *(name for name in names if "*" not in name and "?" not in name)]
    table = read_table(spark, args.input, expected, args)
    label = table.find_column(args.labels[0])
    classes = [] if table.filter_present(names) else _find_classes_in_column_names(table, names)
    models = names if classes else [name for name in table.match_columns(args.predictions) if name != label]
    if len(models) < 2:
        raise InputError(
            "--predictions must name two or more columns besides the label, from simple to complex."
        )
    output = TableOutput(args, table) if args.output else None

    columns = [f"{model}_{class_name}" for model in models for class_name in classes] or models
    profile = profile_table(table, [label, *columns], labels=[label])
    profile.require_labels()
    profile.require_no_totals_row()
    if profile.has_numeric_values(label) and not (args.metric or classes):
        require_no_unlabeled_sentinel(list_numeric_labels([profile], label), label, "--metric")
    if profile.labeled_count == profile.row_count:
        raise InputError(f"TRI and ADJ need unlabeled rows. Add rows to {table} whose {label!r} is empty.")
    print(
        f"{profile.labeled_count:,} labeled and "
        f"{format_count(profile.row_count - profile.labeled_count, 'unlabeled row')}."
    )
    if classes:
        metric = args.metric or "rmse"
        rows = _build_probability_rows(profile, label, models, classes, metric)
    else:
        rows, metric = _build_prediction_rows(profile, label, models, args.metric)
    for name in columns:
        value_count = profile[name].numeric_count + profile.count_non_numeric(name).total()
        if missing_count := profile.row_count - value_count:
            print(
                f"Column {name!r} has {format_count(missing_count, 'empty or infinite cell')}, so it cannot be chosen."
            )

    scores = TriAdjEvaluator(method=args.method, metric=metric).scores(rows).collect()
    if output:
        output.write(
            spark.createDataFrame(
                [(models[model_index], *score) for model_index, *score in scores], _SCORES_SCHEMA
            ).coalesce(1)
        )
    _print_scores(models, scores, args.method, metric)


def _find_classes_in_column_names(table: Table, models: list[str]) -> list[str]:
    """Return the classes for which the first model has a column NAME_class, as `score --probability-col` writes."""
    if not models:
        return []
    prefix = normalize_text(f"{models[0]}_")
    return [name[len(prefix) :] for name in table.columns if normalize_text(name).startswith(prefix)]


def _build_probability_rows(
    profile: TableProfile, label: str, models: list[str], classes: list[str], metric: str
) -> DataFrame:
    """Return one row per input row and class, with a 0/1 label and each model's probability.

    For the metric "disagreement", return one row per input row, with each model's most probable class.
    """
    table, names = profile.table, [[f"{model}_{class_name}" for class_name in classes] for model in models]
    for name in chain(*names):
        profile.require_numeric(name)
    if unknown_classes := count_unseen_categories(profile.label_counts, classes):
        raise InputError(
            f"The label has {format_name_list(list(unknown_classes))}, "
            f"but {models[0]!r} has no column for that class. Add one."
        )
    rows = _select_encoded_columns(table, label, classes, dict.fromkeys(chain(*names), ()))
    slices = (
        f"slice(predictions, {1 + index * len(classes)}, {len(classes)})" for index in range(len(models))
    )
    rows = rows.selectExpr(f"array({', '.join(slices)}) as models", "label")
    if metric == "disagreement":
        argmax_sql = "if(exists(p, x -> x is null), null, array_position(p, array_max(p)) - 1)"
        return rows.selectExpr(f"transform(models, p -> {argmax_sql}) as predictions", "label")
    rows = rows.selectExpr("*", f"explode(sequence(0, {len(classes) - 1})) as k")
    return rows.selectExpr("transform(models, p -> p[k]) as predictions", "double(label = k) as label")


def _build_prediction_rows(
    profile: TableProfile, label: str, columns: list[str], metric: str | None
) -> tuple[DataFrame, str]:
    """Return the rows and the metric, for models with one column each: a number, a class or a probability."""
    classes = _find_classes(profile, label, columns)
    string_columns = {name for name in [label, *columns] if classes and not profile.has_numeric_values(name)}
    metric = metric or ("disagreement" if string_columns - {label} else "rmse")
    if len(classes) > 2 and (metric != "disagreement" or len(string_columns) <= len(columns)):
        raise InputError(
            f"There are more than two classes: {format_name_list(classes)}. Each prediction must then be a class, "
            "with --metric disagreement, or have a column NAME_class of probabilities for each class."
        )
    if classes and not string_columns.issuperset(columns):
        print(f"Numbers are read as the probability of {classes[-1]!r}.")
    column_classes = {name: classes if name in string_columns else [] for name in columns}
    label_classes = classes if label in string_columns else []
    return _select_encoded_columns(profile.table, label, label_classes, column_classes), metric


def _select_encoded_columns(
    table: Table, label: str, label_classes: Sequence[str], column_classes: Mapping[str, Sequence[str]]
) -> DataFrame:
    """Return `label`, and the array `predictions` of the other columns. A column with classes gives their indices."""
    outputs = {f"p{index}": name for index, name in enumerate(column_classes)}
    rows = get_spark_source(table).select(
        [],
        build_numeric_computation(table, label, "label", label_classes),
        *(
            build_numeric_computation(table, name, output, column_classes[name])
            for output, name in outputs.items()
        ),
    )
    return rows.selectExpr(f"array({', '.join(outputs)}) as predictions", "label")


def _find_classes(profile: TableProfile, label: str, columns: list[str]) -> list[str]:
    """Return the classes of a string label and of its string predictions, or [] if the label is numeric."""
    string_columns = (
        []
        if profile.has_numeric_values(label)
        else [name for name in [label, *columns] if not profile.has_numeric_values(name)]
    )
    for name in [label, *columns]:
        if name not in string_columns:
            profile.require_numeric(name, finite=name == label)
    label_values = set(map(normalize_text, profile.count_non_numeric(label)))
    for name in string_columns:
        if (value_counts := profile.count_non_numeric(name)) and label_values.isdisjoint(
            map(normalize_text, value_counts)
        ):
            raise InputError(
                f"Column {name!r} has {format_name_list(list(value_counts), 3)}, and none of the label's classes."
            )
    return list(count_categories(sum(map(profile.count_non_numeric, string_columns), Counter())))


def _print_scores(columns: list[str], scores: list[Row], method: str, metric: str) -> None:
    name_width = max(map(len, ["column", *columns]))
    print(f"{'column':<{name_width}}  {metric:>12}  {'adjusted':>12}  admissible")
    for index, labeled_distance, adjusted_distance, is_admissible, _ in scores:
        print(
            f"{columns[index]:<{name_width}}  {labeled_distance:>12.6g}  {adjusted_distance:>12.6g}  "
            f"{'yes' if is_admissible else 'no'}"
        )
    print(f"{method.upper()} chooses {next(columns[score['index']] for score in scores if score.selected)}")
