"""Write a model's coefficients on the raw columns as CSV, with one line per term."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from s2spark.exceptions import InputError, format_name_list
from s2spark.export.pipeline import LabelPipeline, list_label_pipelines
from s2spark.inference import InferenceModel, PreprocessorStep
from s2spark.table.formulas import escape_text

CSV_HEADER = (
    "label",
    "domain",
    "class",
    "link",
    "term",
    "column",
    "category",
    "coefficient",
    "imputed_value",
)
_LINK_SUBJECTS = {
    "identity": "The prediction of {} is",
    "log": "The logarithm of the prediction of {} is",
    "logit": "The log-odds of the listed class of {} are",
    "softmax": "The probabilities of {} are the softmax, over its classes, of",
}


class _Term(NamedTuple):
    """The input value that a coefficient multiplies: a column, a category indicator, or 1 for the intercept."""

    term_type: str
    column: str | None = None
    category: str | None = None
    imputed_value: float | None = None


def write_coefficients(model: InferenceModel, file: TextIO, separator: str = ",", decimal: str = ".") -> None:
    """Write `CSV_HEADER` and the terms of each label, domain and class to `file`, which must have `newline=""`."""
    # Validate all labels before writing, so that an error produces no partial output.
    tables = [_list_rows(pipeline) for pipeline in list_label_pipelines(model)]

    def format_value(value: Any) -> str:
        if isinstance(value, float):
            return repr(value).replace(".", decimal)
        return "" if value is None else escape_text(value)

    writer = csv.writer(file, delimiter=separator)
    writer.writerow(CSV_HEADER)
    for rows in tables:
        writer.writerows(map(format_value, row) for row in rows)


def describe_coefficients(model: InferenceModel) -> list[str]:
    """Return sentences that describe how to compute a prediction from the table of `model`."""
    pipelines, notes = list_label_pipelines(model), []
    labels_by_formula: dict[tuple[str, str | None], list[str]] = {}
    for pipeline in pipelines:
        labels_by_formula.setdefault((_get_link(pipeline), pipeline.domain_col), []).append(pipeline.label)
    for (link, domain_col), labels in labels_by_formula.items():
        subject = _LINK_SUBJECTS[link].format(format_name_list(labels, len(labels)))
        domain_note = f", over the lines of the row's {domain_col!r}" if domain_col else ""
        notes.append(f"{subject} the intercept plus the sum of coefficient × value{domain_note}.")
    if any(pipeline.has_snv for pipeline in pipelines):
        notes.append(
            "The value of an snv term is (x − mean) / standard deviation, both taken over the row's snv "
            "columns. The standard deviation divides by their count, as STDEV.P does."
        )
    for pipeline in pipelines:
        if len(set(pipeline.model.thresholds)) > 1:
            thresholds = ", ".join(f"{threshold:g}" for threshold in pipeline.model.thresholds)
            notes.append(
                f"The predicted class of {pipeline.label!r} has the largest probability / threshold. The thresholds of "
                f"{', '.join(map(repr, pipeline.classes))} are {thresholds}."
            )
    return notes


def _list_rows(pipeline: LabelPipeline) -> Iterator[tuple[Any, ...]]:
    """Return an iterator over one label's rows, or raise `InputError` eagerly if its model is not linear."""
    pipeline.require_known_layout()
    predictors = pipeline.model.domain_predictors
    preprocessors, coefficients, intercepts = pipeline.fold_preprocessors(list(predictors.values()))
    terms = [_Term("intercept"), *_list_feature_terms(pipeline, preprocessors)]
    if column := pipeline.exposure_or_offset_col:
        terms.append(_Term("log" if pipeline.exposure_col else "numeric", column))
    link, class_names = _get_link(pipeline), _list_class_names(pipeline)
    return (
        (
            pipeline.label,
            domain,
            class_name,
            link,
            term.term_type,
            term.column,
            term.category,
            coefficient,
            term.imputed_value,
        )
        for domain, domain_coefficients, domain_intercepts in zip(
            predictors, coefficients, intercepts.tolist(), strict=True
        )
        for class_name, class_coefficients, intercept in zip(
            class_names, domain_coefficients, domain_intercepts, strict=True
        )
        # The final 1.0 is the coefficient of the offset term.
        for term, coefficient in zip(terms, [intercept, *class_coefficients.tolist(), 1.0], strict=False)
    )


def _list_feature_terms(pipeline: LabelPipeline, preprocessors: list[PreprocessorStep]) -> list[_Term]:
    """Return the term of each feature. `preprocessors` are those that could not be folded into the coefficients."""
    names, encoder = pipeline.numeric_columns, pipeline.encoder
    if pipeline.layout == "array":
        names = [f"{names[0]}[{index}]" for index in range(pipeline.model.predictor.feature_count)]
    snv_indices = set(preprocessors[0].indices or ()) if preprocessors else set()
    if len(preprocessors) > 1 or max(snv_indices, default=-1) >= len(names):
        raise InputError(
            f"The model of {pipeline.label!r} is not linear in the raw columns or in their standard normal variate: "
            f"it applies {', then '.join(step.stage_name for step in pipeline.preprocessors)}. Export it as SQL, or "
            "train it with the SNV first, as in --preprocess snv,savgol."
        )
    # Spectrum columns are excluded, because their missing values are interpolated instead of mean-imputed.
    imputed_values = (
        {name: float(mean) for name, mean in encoder.means.items() if name not in encoder.spectrum}
        if encoder
        else {}
    )
    return [
        *(
            _Term("snv" if index in snv_indices else "numeric", name, None, imputed_values.get(name))
            for index, name in enumerate(names)
        ),
        *(
            _Term("category", name, category, float(frequency))
            for name, frequencies in pipeline.categories.items()
            for category, frequency in frequencies.items()
        ),
    ]


def _list_class_names(pipeline: LabelPipeline) -> list[str | None]:
    """Return the class of each linear predictor. A binary model has one predictor, that of class 1."""
    if not pipeline.classes:
        return [None]
    values = (
        pipeline.classes if pipeline.decoder else pipeline.model.class_names or range(len(pipeline.classes))
    )
    names: list[str | None] = [str(value) for value in values]
    return names[1:] if len(names) == 2 else names


def _get_link(pipeline: LabelPipeline) -> str:
    return "softmax" if len(pipeline.classes) > 2 else pipeline.model.family.link
