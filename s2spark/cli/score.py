"""`s2spark score`: add a saved pipeline's predictions to a table. Local files need no Spark."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from s2spark.cli.combined_scorer import CombinedScorer
from s2spark.cli.contribution_columns import CONTRIBUTIONS, ContributionColumns
from s2spark.cli.local_scoring import LocalBackend, can_score_locally, has_local_csv_input
from s2spark.cli.model_inputs import (
    create_foreign_pipeline_error,
    create_missing_summaries_error,
    locate_model,
    profile_inputs,
    select_ranges,
    validate_features,
)
from s2spark.cli.table_scorer import MODEL_NOVELTY, ScoreCounts, TableScorer
from s2spark.exceptions import InputError, format_count
from s2spark.inference import DecoderStep, EncoderStep, InferenceModel, ModelStep, PreprocessorStep
from s2spark.inference.loading import build_model
from s2spark.inference.multi_output import MULTI_OUTPUT_DECODER
from s2spark.model.contributions import validate_contribution_count
from s2spark.model.thresholds import resolve_thresholds
from s2spark.persistence.reading import PIPELINE_MODEL, convert_read_errors, read_stage
from s2spark.table.decoder import ENCODER_NOVELTY
from s2spark.table.parsing import normalize_text
from s2spark.table.profiling import TableProfile
from s2spark.table.source import Table

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from s2spark.cli.spark_scoring import SparkBackend

_COLUMN_OPTIONS = ("prediction_col", "probability_col", "novelty_col")
# Maps each option to a predicate on the class count (0 for regression) that is true if the option applies.
_TASK_OPTIONS: dict[str, Callable[[int], bool]] = {
    "interval": lambda class_count: class_count == 0,
    "probability_col": lambda class_count: class_count > 0,
    "threshold": lambda class_count: class_count == 2,
}


def run_command(args: Namespace) -> None:
    with _open_backend(args) as backend:
        score_table(backend, args)


@contextmanager
def _open_backend(args: Namespace) -> Iterator[LocalBackend | SparkBackend]:
    if can_score_locally(args):
        yield LocalBackend(args)
        return
    # These imports are deferred, because they import PySpark.
    from s2spark.cli.session import open_context, open_session
    from s2spark.cli.split_scoring import SplitBackend

    with open_context(args) if has_local_csv_input(args) else nullcontext() as context:
        if context is not None:
            yield SplitBackend(args, context)
            return
        from s2spark.cli.spark_scoring import SparkBackend

        with open_session(args) as spark:
            yield SparkBackend(spark, args)


def score_table(backend: LocalBackend | SparkBackend, args: Namespace) -> None:
    """Write the table `args.input` with the predictions to `args.output`, and print the counts."""
    scorers = _load_scorers(backend.spark, args.model)
    encoder = next(iter(scorers.values())).encoder
    args.missing += encoder.notation.missing
    table = backend.read_table([*encoder.columns, *encoder.exposure_cols])
    encoder = replace(encoder, ranges=select_ranges(encoder, table, args))
    write_scores = backend.open_output(table)
    label_scorers = []
    for label, label_args in _split_arguments(args, scorers).items():
        scorer = _set_input_columns(_set_output_columns(scorers[label], table, label_args), table, args)
        label_scorers.append(_set_threshold(scorer, label_args.threshold))
    _require_distinct_outputs(label_scorers)
    profile = profile_inputs(encoder, table)
    validate_features(encoder, [profile])
    if profile.has_totals_row:
        print(f"{table} has a row of totals, whose prediction is meaningless.")

    encoder = replace(encoder, notation=profile.table.notation, novelty_col=ENCODER_NOVELTY)
    combined_scorer = CombinedScorer([_set_encoder(scorer, encoder, profile) for scorer in label_scorers])
    _print_counts(combined_scorer, write_scores(combined_scorer), profile)
    print(f"Wrote {format_count(profile.row_count, 'row')} to '{args.output}'.")


def _load_scorers(spark: SparkSession | None, location: str) -> dict[str, TableScorer]:
    """Return the steps of each label of the pipeline that `train` saved at `location`. A single label's key is ""."""
    storage, path = locate_model(spark, location)
    try:
        stage = read_stage(storage, path)
    except InputError as error:
        raise InputError(f"The model at '{location}' cannot be read: {error}") from error
    stages = stage.state["stages"] if stage.class_name == PIPELINE_MODEL else []
    model = InferenceModel(())
    if len(stages) > 1 and stages[-1].class_name in ("PredictionDecoder", MULTI_OUTPUT_DECODER):
        with convert_read_errors(location):
            model = build_model(stage)
    models = model.split_by_label() or {"": model}
    return {label: _build_scorer(label_model.steps, location) for label, label_model in models.items()}


def _build_scorer(steps: Sequence[object], location: str) -> TableScorer:
    if steps and not isinstance(steps[0], EncoderStep):
        steps = [EncoderStep(), *steps]
    match steps:
        case [EncoderStep() as encoder, *middle_steps, ModelStep() as model, DecoderStep() as decoder]:
            preprocessors = [step for step in middle_steps if isinstance(step, PreprocessorStep)]
            if len(preprocessors) == len(middle_steps):
                return TableScorer(encoder, preprocessors, model, decoder)
    raise create_foreign_pipeline_error(location)


def _split_arguments(args: Namespace, scorers: dict[str, TableScorer]) -> dict[str, Namespace]:
    """Return each label's `args`, with prefixed output columns and without the options of other tasks.

    An option that applies to no label is kept, so that it raises its error.
    """
    if len(scorers) == 1:
        return dict.fromkeys(scorers, args)
    class_counts = {label: len(scorer.decoder.classes) for label, scorer in scorers.items()}
    label_args = {}
    for label, class_count in class_counts.items():
        options = vars(args) | {
            name: f"{label}_{vars(args)[name]}" for name in _COLUMN_OPTIONS if vars(args)[name]
        }
        for name, is_applicable in _TASK_OPTIONS.items():
            if not is_applicable(class_count) and any(map(is_applicable, class_counts.values())):
                options[name] = None
        label_args[label] = Namespace(**options)
    return label_args


def _require_distinct_outputs(scorers: Sequence[TableScorer]) -> None:
    name_counts = Counter(normalize_text(name) for scorer in scorers for name in scorer.output_types)
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise InputError(
            f"Two labels would both write the column {duplicates[0]!r}. Rename the output columns."
        )


def _set_encoder(scorer: TableScorer, encoder: EncoderStep, profile: TableProfile) -> TableScorer:
    """Return `scorer` with `encoder`, and with the model's novelty if an output or a missing value needs it."""
    has_missing_values = scorer.model.fitted_model is not None and profile.has_missing_values(encoder.means)
    novelty_col = MODEL_NOVELTY if has_missing_values or scorer.novelty_col else None
    return replace(
        scorer,
        encoder=encoder,
        model=replace(scorer.model, novelty_col=novelty_col),
        masks_imputed_outliers=has_missing_values,
    )


def _set_input_columns(scorer: TableScorer, table: Table, args: Namespace) -> TableScorer:
    """Return `scorer` with the domain column of `table`, after checking that the non-feature inputs exist."""
    model = scorer.model
    table.find_columns([*scorer.encoder.exposure_cols, *filter(None, [scorer.vector_col])])
    if not model.domain_col:
        return scorer
    keeps_unknown = args.handle_invalid == "keep" if args.handle_invalid else model.keeps_unknown_domains
    return replace(
        scorer,
        model=replace(model, domain_col=table.find_column(model.domain_col), keeps_unknown_domains=True),
        domain_description=None if keeps_unknown else f"Column {model.domain_col!r} of {table}",
    )


def _set_output_columns(scorer: TableScorer, table: Table, args: Namespace) -> TableScorer:
    """Return `scorer` with the output columns that `args` name, after checking that `table` lacks them."""
    prediction = args.prediction_col
    model = replace(scorer.model, lower_col=None, upper_col=None, contributions_col=None)
    decoder = replace(scorer.decoder, prediction_col=prediction, probability_col=args.probability_col)
    output_columns = [(prediction, "--prediction-col")]
    output_columns += [(name, "--probability-col") for name in decoder.probability_cols]
    if args.interval:
        if decoder.classes:
            raise InputError(
                "--interval applies only to regression. For classification, pass --probability-col."
            )
        _require_summaries(model, "--interval")
        lower, upper = f"{prediction}_lower", f"{prediction}_upper"
        model = replace(model, lower_col=lower, upper_col=upper, coverage=args.interval)
        output_columns += [(lower, "--prediction-col"), (upper, "--prediction-col")]
    contributions = None
    if args.contributions:
        _require_summaries(model, "--contributions")
        validate_contribution_count(model.predictor.feature_count)
        model = replace(model, contributions_col=CONTRIBUTIONS)
        contributions = ContributionColumns.from_steps(scorer.encoder, model, prediction, args.contributions)
        output_columns += [(name, "--prediction-col") for name in contributions.output_types]
    if args.novelty_col:
        _require_summaries(model, "--novelty-col")
        output_columns.append((args.novelty_col, "--novelty-col"))
    for index, (name, option) in enumerate(output_columns):
        if table.filter_present([name]) or any(
            normalize_text(name) == normalize_text(earlier_name) for earlier_name, _ in output_columns[:index]
        ):
            raise InputError(f"{table} already has a column {name!r}. Name the new one with {option}.")
    if args.probability_col and len(decoder.classes) == 2:
        print(f"Column {args.probability_col!r} is the probability of {decoder.classes[1]!r}.")
    return replace(
        scorer, model=model, decoder=decoder, novelty_col=args.novelty_col, contributions=contributions
    )


def _set_threshold(scorer: TableScorer, threshold: float | None) -> TableScorer:
    """Return `scorer` with `threshold` on the probability of the second class, or unchanged if that is None."""
    if threshold is None:
        return scorer
    if not (classes := scorer.decoder.classes):
        raise InputError("--threshold applies only to classification, and this is a regression model.")
    if len(classes) > 2:
        raise InputError(
            f"--threshold applies only to two classes, and the model has {len(classes):,}. "
            "Pass --probability-col to get each class's probability."
        )
    print(f"Predicting {classes[1]!r} where its probability is above {threshold:g}.")
    return replace(scorer, model=replace(scorer.model, thresholds=resolve_thresholds(threshold, None, 2)))


def _require_summaries(model: ModelStep, option: str) -> None:
    if model.fitted_model is None:
        raise create_missing_summaries_error(option)


def _print_counts(combined_scorer: CombinedScorer, counts: ScoreCounts, profile: TableProfile) -> None:
    scorer = combined_scorer.first_scorer
    if counts["unscored"]:
        reasons = ["nothing in the model's columns", "a sentinel value such as -999"]
        if scorer.masks_imputed_outliers:
            reasons.append("missing values that cannot be imputed")
        if scorer.preprocessors:
            reasons.append("a flat spectrum")
        if scorer.encoder.exposure_col:
            reasons.append("no exposure")
        print(f"No prediction for {format_count(counts['unscored'], 'row')} with {', or '.join(reasons)}.")
    if names := " or ".join(map(repr, combined_scorer.novelty_cols)):
        print(
            f"Flagged {counts['flagged']:,} of {format_count(profile.row_count, 'row')} "
            f"({counts['flagged'] / profile.row_count:.1%}): {names} is above 1."
        )
