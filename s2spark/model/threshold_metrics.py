"""Choose the held-out curves that describe a classifier, and tabulate them by threshold."""

from __future__ import annotations

import numpy as np
import pandas as pd

from s2spark.core.adaptation.anonymization import MIN_SAMPLES
from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.diagnostics.class_curves import MAX_BALANCED_PREVALENCE, ClassCurve
from s2spark.core.diagnostics.errors import OWN_LABELS_BASIS, SOURCE_BASIS, Errors
from s2spark.exceptions import InputError
from s2spark.model.fitted_model import FittedModel

MIN_DOMAIN_LABELS = 50  # below this label count, a domain's curves would have fewer than five thresholds


def get_curves(model: FittedModel, errors: Errors) -> list[ClassCurve]:
    """Return each class's curve in `errors`, which belong to `model`, or [] if none was saved.

    Weights that balance the classes are ignored, as they would overstate a rare class's precision.
    """
    use_weights = not model.source.has_balanced_weights
    return [errors.histograms.get_curve(index, use_weights) for index in range(errors.histograms.class_count)]


def find_measured_domains(model: FittedModel) -> dict[DomainKey, Errors]:
    """Return the errors of the domains whose curves have `MIN_DOMAIN_LABELS` of their own labels, of two classes."""
    return {
        key: errors
        for key, errors in zip(model.keys, (profile.errors for profile in model.profiles), strict=True)
        if errors.basis == OWN_LABELS_BASIS
        and errors.histograms.row_count >= MIN_DOMAIN_LABELS
        and np.isfinite(errors.histograms.areas).any()
    }


def get_primary_errors(model: FittedModel, has_domains: bool) -> Errors:
    """Return the errors of the single target if it has its own curves, and otherwise the source's."""
    target_errors = None if has_domains or not model.profiles else model.profiles[0].errors
    if target_errors and target_errors.basis == SOURCE_BASIS and target_errors.histograms.class_count:
        # `target_errors.histograms` has the curves of the target's ensemble, evaluated on the source's labels.
        return target_errors
    measured_errors = {} if has_domains else find_measured_domains(model)
    return measured_errors.get(None, model.source_profile.errors)


def find_positive_class(model: FittedModel, has_domains: bool) -> int:
    """Return the index of the class that a binary classifier's metrics describe: 0 if that class is rare, else 1."""
    curves = get_curves(model, get_primary_errors(model, has_domains))
    return 0 if curves and curves[1].prevalence > MAX_BALANCED_PREVALENCE else 1


def build_threshold_table(model: FittedModel, class_names: list[str], has_domains: bool) -> pd.DataFrame:
    """Return the rows of `S2NetSearchModel.thresholdMetrics`, with the domains' keys in "domain"."""
    if not model.source.has_classes:
        raise InputError("thresholdMetrics applies only to classification, and this is a regression model.")
    if not (primary_errors := get_primary_errors(model, has_domains)).histograms.class_count:
        raise InputError(f"The model has no thresholdMetrics. {explain_missing_curves(model)}")
    estimates = [(None, primary_errors), *(find_measured_domains(model).items() if has_domains else [])]
    positive_class = find_positive_class(model, has_domains)
    tables = [
        _tabulate_curve(curve, key, errors.basis, class_names[curve.class_index])
        for key, errors in estimates
        for curve in get_curves(model, errors)
        if len(class_names) > 2 or curve.class_index == positive_class
    ]
    return pd.concat(tables, ignore_index=True)


def explain_missing_curves(model: FittedModel) -> str:
    """Return why the source of the classifier `model` has no curves, with the remedy."""
    held_out_count = model.source_profile.errors.count
    if not held_out_count:
        return "No labels were held out. Refit it with numFolds of 2 or more."
    if held_out_count < MIN_SAMPLES:
        return f"The curves need {MIN_SAMPLES} labeled samples; got {held_out_count}. Refit with more labels."
    if model.source_profile.errors.histograms.class_count:
        return "Its held-out labels all have one class. Refit it with labels of the other classes."
    return "It was fitted by a release before 0.4, which saved no curves. Refit it."


def _tabulate_curve(curve: ClassCurve, key: DomainKey, basis: str, class_name: str) -> pd.DataFrame:
    """Return one row per threshold of `curve`, with the domain `key`, the error `basis` and `class_name`."""
    return pd.DataFrame(
        {
            "domain": pd.Series([key] * len(curve.thresholds), dtype=object),
            "basis": basis,
            "class": class_name,
            "threshold": curve.thresholds,
            "precision": curve.precision,
            "recall": curve.recall,
            "f1": curve.f1,
            "errorRate": curve.error_rate,
            "falsePositiveRate": curve.false_positive_rate,
            "predictedFraction": curve.predicted_fraction,
        }
    )
