"""The report's text: the task, the expected error, and the adaptation of each domain."""

from __future__ import annotations

import numpy as np
import pandas as pd

from s2spark.core.adaptation.class_ensemble import SEMI_SUPERVISED
from s2spark.core.adaptation.method import OUTLIERS_IGNORED
from s2spark.core.adaptation.standards import STANDARDS
from s2spark.core.diagnostics.errors import (
    NO_BASIS,
    OWN_LABELS_BASIS,
    SOURCE_BASIS,
    STANDARDS_BASIS,
    WIDENED_BASIS,
    Errors,
)
from s2spark.exceptions import format_count, format_name_list
from s2spark.model import FittedModel
from s2spark.model.threshold_metrics import (
    MIN_DOMAIN_LABELS,
    find_measured_domains,
    get_curves,
)
from s2spark.report.class_metrics import ClassMetrics, compute_mean_auc, format_area
from s2spark.search_result import SearchResult, SearchStage

SHIFT_LABELS = {"measurement": "measurement shift", "population": "population shift", "none": "no shift"}
_CORRECTIONS = {
    "": "kept the source's model",
    "averaged": "averaged the best candidates",
    "filtered": "averaged fits on the spectrum and its derivatives",
    "recentred": "corrected the intercept",
    SEMI_SUPERVISED: "learned from its unlabeled rows",
    "realigned": "realigned the classes",
    STANDARDS: "calibrated by transfer standards",
    "labels": "learned from its labels",
    OUTLIERS_IGNORED: "ignored label outliers",
}
_ERROR_BASES = {
    OWN_LABELS_BASIS: "its own labels",
    SOURCE_BASIS: "the source's labels",
    WIDENED_BASIS: "an estimate, with no guarantee",
    STANDARDS_BASIS: "a reference's labels and transfer standards",
    NO_BASIS: "nothing",
}


def build_headline(model: SearchStage) -> str:
    """Return the expected error in the label's units and its basis. For a rare class, the AUC and recall replace it."""
    result = model.searchResult
    label = result.best.getLabelCol()
    if (fitted_model := result.fitted_model) is None:
        return f"The error in {label!r} is unknown, as an earlier release saved this model. Fit it again."
    errors = [profile.errors for profile in fitted_model.profiles if np.isfinite(profile.errors.expected)]
    if not errors:
        return (
            f"The error in {label!r} is unknown, as no labels were held out. Fit with numFolds of 2 or more."
        )
    metrics = ClassMetrics.from_search_result(result, fitted_model)
    if metrics and metrics.is_imbalanced:
        caveat = _describe_unmeasured_shift(fitted_model, metrics)
        return f"{metrics.describe_imbalanced_label()} {metrics.describe_basis()}{caveat}"
    headline = _describe_expected_error(result, errors)
    if metrics is None:
        return headline
    return f"{headline} {metrics.origin.capitalize()}'s {'' if metrics.is_binary else 'mean '}AUC is {metrics.auc:.2f}."


def _describe_unmeasured_shift(fitted_model: FittedModel, metrics: ClassMetrics) -> str:
    """Return a sentence, with a leading space, if `metrics` are the source's and some domain has shifted."""
    measured_errors, table = find_measured_domains(fitted_model), fitted_model.domain_table
    is_shifted = (table["shift"] != "none") | (table["errorBasis"] == WIDENED_BASIS)
    shifted_count = sum(key not in measured_errors for key in table["domain"][is_shifted])
    if metrics.errors.basis == OWN_LABELS_BASIS or not shifted_count:
        return ""
    subject = (
        "The target's rows"
        if len(table) == 1
        else f"In {shifted_count:,} of the {len(table):,} domains, the rows"
    )
    return (
        f" {subject} have shifted, so there is no guarantee for them: "
        f"label {MIN_DOMAIN_LABELS} or more to check it."
    )


def _describe_expected_error(result: SearchResult, errors: list[Errors]) -> str:
    """Return the sentences that state the range of the domains' `errors`, and the labels they are measured on."""
    label = result.best.getLabelCol()
    expected_errors = [estimate.expected for estimate in errors]
    min_error = format_error(result, min(expected_errors))
    max_error = format_error(result, max(expected_errors))
    error_range = f"about {max_error}" if min_error == max_error else f"{min_error} to {max_error}"
    domain_note = "" if min_error == max_error else ", depending on the domain"
    if result.class_names:
        text = f"Expect the wrong {label!r} on {error_range} of rows{domain_note}."
    else:
        text = f"Expect an error of {error_range} in {label!r} (root mean square){domain_note}."
    widened_count = sum(estimate.basis == WIDENED_BASIS for estimate in errors)
    if widened_count and len(errors) > 1:
        return (
            f"{text} In {widened_count:,} of the {len(errors):,} domains that is an estimate with no guarantee: "
            "label some of their rows to check it."
        )
    if widened_count:
        return (
            f"{text} The rows have shifted, so that is an estimate with no guarantee: label some to check it."
        )
    if len(errors) == 1 and errors[0].basis == OWN_LABELS_BASIS:
        return f"{text} That is measured on {errors[0].count:,} held-out labels of the target."
    own_basis_count = sum(estimate.basis == OWN_LABELS_BASIS for estimate in errors)
    if own_basis_count == len(errors):
        label_origin = "each domain's"
    else:
        label_origin = "a domain's own or the source's" if own_basis_count else "the source's"
    has_standards = any(estimate.basis == STANDARDS_BASIS for estimate in errors)
    standards_note = ", and on held-out transfer standards" if has_standards else ""
    return f"{text} That is measured on {label_origin} held-out labels{standards_note}."


def format_error(result: SearchResult, error: float) -> str:
    """Return `error` as a percentage for a classifier, and otherwise as a number in the units of the label."""
    if not np.isfinite(error):
        return "unknown"
    return f"{error:.1%}" if result.class_names else format_number(error)


def format_number(value: float, digits: int = 3) -> str:
    """Return `value` with `digits` significant digits, or as an integer from 1,000 to 10¹²."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value + 0:.{digits}g}"


def describe_label(result: SearchResult) -> str:
    """Return a description of the task, with the error of the constant prediction as a baseline."""
    classes, feature_count = result.class_names, result.best.numFeatures
    prediction_description = _describe_classes(classes) if classes else result.family.prediction_description
    text = (
        f"It predicts {prediction_description} from {format_count(feature_count, 'feature')}, "
        f"and learned from {result.summary.numLabeled:,} labeled rows, the source."
    )
    if result.stored_model is None:
        return text
    means = result.stored_model.source.label_means
    standard_deviation = np.sqrt(result.stored_model.source.label_variance)
    if classes:
        if result.stored_model.source.has_balanced_weights:
            return f"{text} The classes have equal total weights, so an error rate is the mean of the classes' rates."
        baseline_error = 1 - max(*means, 1 - means.sum())
        return f"{text} Always predicting the majority class would be wrong on {baseline_error:.1%} of them."
    return (
        f"{text} Always predicting their mean, {format_number(means[0])}, "
        f"would give an error of {format_number(standard_deviation)}."
    )


def _describe_classes(classes: list[str]) -> str:
    if len(classes) == 2:
        return f"{format_name_list(classes[:1])} or {format_name_list(classes[1:])}"
    return f"one of {format_name_list(classes, 8)}"


def get_domain_names(result: SearchResult, fitted_model: FittedModel) -> list[str]:
    return [format_domain(key) if result.has_domains else "the target" for key in fitted_model.keys]


def format_domain(key: str | None) -> str:
    return key or "(empty)"


def tabulate_domains(result: SearchResult, fitted_model: FittedModel) -> pd.DataFrame:
    """Return one row per domain, in descending order of estimated error."""
    table = fitted_model.table
    description_table = pd.DataFrame(
        {
            "domain": get_domain_names(result, fitted_model),
            "labeled": table["numLabeled"],
            "unlabeled": table["numUnlabeled"],
            "shift": table["shift"].map(SHIFT_LABELS),
            "adaptation": [
                "; ".join(_CORRECTIONS.get(name, name) for name in names.split(", "))
                for names in table["corrections"]
            ],
            "error": [format_error(result, error) for error in table["estimatedError"]],
            "error basis": table["errorBasis"].replace(_ERROR_BASES),
        }
    )
    if measured_errors := find_measured_domains(fitted_model):
        description_table["AUC"] = [
            format_area(compute_mean_auc(get_curves(fitted_model, measured_errors[key])))
            if key in measured_errors
            else ""
            for key in fitted_model.keys
        ]
    return description_table.iloc[np.argsort(-table["estimatedError"].to_numpy(), kind="stable")]


def truncate_text(text: str, max_length: int = 24) -> str:
    """Return `text` truncated to `max_length` characters, with each non-printable character replaced by a space."""
    text = "".join(character if character.isprintable() else " " for character in text[: max_length + 1])
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"
