"""Estimate a domain's errors from the source's, its shift, its labels and its earlier errors."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from s2spark.core.adaptation.anonymization import MIN_SAMPLES
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.adaptation.method import AdaptedModel
from s2spark.core.adaptation.update import Update
from s2spark.core.diagnostics.class_curves import ScoreHistograms
from s2spark.core.diagnostics.errors import (
    MIN_WIDENED_RATIO,
    Errors,
    estimate_dispersion,
    get_loss_power,
    get_prior_count,
)
from s2spark.core.objective.families import Family

# The maximum relative increase of the squared error due to the concept shift that accompanies a covariate shift.
_CONCEPT_SHIFT = 0.7
# The maximum fraction by which the error rate approaches that of the majority-class classifier.
_CLASS_CONCEPT_SHIFT = 0.25
_HALF_EFFECT_DISTANCE = 0.2  # the `Shift.distance` at which a concept shift has half its largest effect
# The minimum ratio of the labeled rows' prediction variance to the domain's, for labels to count as representative.
_MIN_COVERED_VARIANCE = 0.3
# The ratio of the disagreement between two candidates to that between a candidate and the ensemble.
_PAIRWISE_DISAGREEMENT = 1.5
_MEAN_SHIFT_ERROR = 0.25  # the relative error of a predicted change in the mean label
_GAIN_ERROR = 0.15  # the relative error of a predicted change in the mean label, for a domain with labels
_MAX_PRIOR_FACTOR = 10  # the maximum `prior_factor`, which grows with the count of a domain's earlier labels
# The relative weight of an earlier label, whose residual came from a model with fewer labels.
_EARLIER_WEIGHT = 1 / 3
_MIN_DISPERSION_LABELS = 100  # from this label count, a domain's dispersion is estimated from its own labels


def estimate_domain_errors(target: StandardizedDomain, adapted: AdaptedModel, source: Errors) -> Errors:
    """Return the errors of `adapted`: those of `source`, widened for the shift and updated by the domain's labels."""
    family, held_out = target.source.family, adapted.held_out
    if not source.count:
        return source
    if adapted.source_held_out:
        validated = Errors.from_held_out(family, adapted.source_held_out, 0.0)
        source = replace(validated, basis=source.basis, count=source.count, optimism=source.optimism)
    shift = adapted.shift
    squared_distance = max(shift.distance**2 - 2 * shift.sampling_distance**2, 0)
    shift_effect = squared_distance / (squared_distance + _HALF_EFFECT_DISTANCE**2)
    if family.has_classes:
        prior = source.widen(_estimate_error_rate(target, adapted, source.expected, shift_effect))
    else:
        prior = source.widen(_estimate_rmse(target, adapted, source.expected, shift_effect))
    if adapted.source_held_out and prior.basis == source.basis:
        prior = replace(prior, histograms=source.histograms)
    if held_out is None:
        return prior
    return _add_labels(family, held_out, prior, _compute_prior_factor(target, held_out), source)


def _compute_prior_factor(target: StandardizedDomain, held_out: HeldOut) -> float:
    """Return a factor on the weight of the prior error, above 1 if the labeled rows cover little of the domain.

    Consecutive rows, or samples with one label value, predict each other far better than they predict the other rows.
    """
    source, rows, sample_count = target.source, target.domain.labeled, len(held_out.sample_weights)
    if rows is None or sample_count < MIN_SAMPLES or target.domain.in_source:
        return 1.0
    coefficients = source.unstandardize_model(source.baseline)[0]
    variance = (rows.features @ coefficients.T).var(0).sum()
    domain_variance = target.covariance.compute_variance(source.baseline[:, 1:]).sum()
    if variance >= _MIN_COVERED_VARIANCE * domain_variance:
        return 1.0
    covered_fraction = max(variance / domain_variance / _MIN_COVERED_VARIANCE, 0.1)
    return 1 + sample_count * (1 / covered_fraction - 1) / get_prior_count(source.family)


def update_errors(
    target: StandardizedDomain, adapted: AdaptedModel, earlier: Errors, source: Errors, update: Update
) -> Errors:
    """Return the errors of a model that continues the domain's earlier one, whose errors were `earlier`."""
    family, held_out, rows = target.source.family, adapted.held_out, update.earlier.rows
    if not source.count:
        return source
    prior = earlier = earlier.inflate(1.0)
    if update.artifact_fraction and not family.has_classes:
        # Drift below the instrument-change threshold can still add bias and variance, in proportion to
        # `artifact_fraction`.
        prediction_shift = target.source.curvature * (
            update.earlier.model[0, 1:] @ (target.center - rows.center)
        )
        added_variance = update.artifact_fraction**2 * (
            earlier.expected**2 + (prediction_shift**2 if held_out is None else 0)
        )
        expected = float(np.sqrt(earlier.expected**2 + added_variance))
        prior = earlier.widen(expected) if expected > MIN_WIDENED_RATIO * earlier.expected else earlier
    if held_out is None:
        return prior.inflate(_compute_inflation(target, adapted, prior))
    earlier_count = min(update.earlier.history.sample_count, earlier.count)
    prior_factor = min(1 + _EARLIER_WEIGHT * earlier_count / get_prior_count(family), _MAX_PRIOR_FACTOR)
    errors = _add_labels(family, held_out, prior, prior_factor, source)
    errors = errors.inflate(_compute_inflation(target, adapted, errors))
    summarized = errors if len(errors.pairs) else earlier
    return replace(
        errors,
        count=errors.count + int(earlier_count),
        pairs=summarized.pairs,
        scores=summarized.scores,
        histograms=summarized.histograms,
    )


def _compute_inflation(target: StandardizedDomain, adapted: AdaptedModel, errors: Errors) -> float:
    """Return the factor by which the error grows where the rows' mean prediction is far from the labeled rows'."""
    source, design = target.source, adapted.history.sketch.design
    if source.has_classes or not (design.size and design[0, 0] and errors.expected):
        return 1.0
    coefficients = source.standardize_coefficients(adapted.coefficients[0])
    prediction_shift = coefficients @ (target.center - design[0, 1:] / design[0, 0])
    sampling_variance = source.covariance.compute_variance(coefficients) * (
        1 / target.count + 1 / adapted.history.sample_count
    )
    bias = _GAIN_ERROR * source.curvature * np.sqrt(max(prediction_shift**2 - 4 * sampling_variance, 0))
    return float(np.hypot(1, bias / errors.expected))


def _add_labels(
    family: Family, held_out: HeldOut, prior: Errors, prior_factor: float, source: Errors
) -> Errors:
    """Return `prior` updated by the domain's `held_out` labels, as in `Errors.from_held_out`."""
    has_enough_labels = len(held_out.sample_weights) >= _MIN_DISPERSION_LABELS
    dispersion = estimate_dispersion(family, held_out, 1) if has_enough_labels else prior.dispersion
    updated = Errors.from_held_out(family, held_out, dispersion, prior, prior_factor)
    if held_out.is_out_of_sample:
        return updated
    power = get_loss_power(family)
    expected = (updated.expected**power + source.optimism * source.expected**power) ** (1 / power)
    half_widths = np.sqrt(updated.half_widths**2 + source.optimism * source.half_widths**2)
    return replace(
        updated,
        expected=min(expected, 1.0) if family.has_classes else expected,
        half_widths=half_widths,
        pairs=updated.pairs[:0],
        histograms=ScoreHistograms(),
    )


def _estimate_rmse(
    target: StandardizedDomain, adapted: AdaptedModel, source_error: float, shift_effect: float
) -> float:
    """Return `source_error`, raised by the adapted model's added risk and by a concept shift."""
    source = target.source
    # The intercept was fitted to the domain's labels, so no bias term is added.
    if adapted.held_out is not None:
        return float(source_error * np.sqrt(1 + _CONCEPT_SHIFT * shift_effect))
    added_risk = max(adapted.error**2 - source.errors[0], 0)
    mean_predictor = adapted.coefficients[0] @ target.domain.moments.center + adapted.intercepts[0]
    prediction_shift = _MEAN_SHIFT_ERROR * source.curvature * (mean_predictor - source.baseline[0, 0])
    return float(
        np.sqrt(
            (source_error**2 + added_risk) * (1 + _CONCEPT_SHIFT * shift_effect)
            + shift_effect * prediction_shift**2
        )
    )


def _estimate_error_rate(
    target: StandardizedDomain, adapted: AdaptedModel, source_error: float, shift_effect: float
) -> float:
    """Return `source_error`, raised by the model's uncertainty and by the change of the class frequencies."""
    source, sample = target.source, target.domain.sample
    priors = source.class_priors
    error_rate = source_error
    if sample is not None:
        probabilities = source.compute_probabilities(sample @ adapted.coefficients.T + adapted.intercepts)
        prior_shift = abs(probabilities.mean(0) - priors).sum() / 2 if adapted.held_out is None else 0
        # The disagreement between two candidates approximates the error rate.
        disagreement = _PAIRWISE_DISAGREEMENT * adapted.disagreement
        indicated_rate = min(
            max(1 - probabilities.max(1).mean(), prior_shift, source_error + disagreement),
            1 - 1 / len(priors),
        )
        error_rate = max(
            error_rate + shift_effect * max(indicated_rate - error_rate, 0), min(disagreement, indicated_rate)
        )
    return float(error_rate + _CLASS_CONCEPT_SHIFT * shift_effect * max(1 - priors.max() - error_rate, 0))
