"""Adapt the source's model to one domain, as `selector="auto"` does.

Under a measurement shift, the domain's predictions are matched to the source's label distribution. Under a population
shift, their mean shift is shrunk by its posterior variance. The two hypotheses are weighted by the labels' likelihood.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from s2spark.core.adaptation.anonymization import MIN_SAMPLES_FOR_MEAN
from s2spark.core.adaptation.bayesian_update import DomainLabels, PriorMean
from s2spark.core.adaptation.class_ensemble import ClassEnsemble
from s2spark.core.adaptation.class_refinement import refine_posterior
from s2spark.core.adaptation.class_sample import ClassSample
from s2spark.core.adaptation.class_shift import ClassShift
from s2spark.core.adaptation.domain import Domain, StandardizedDomain
from s2spark.core.adaptation.ensemble import Ensemble
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.adaptation.history import LabelHistory, Sketch
from s2spark.core.adaptation.label_outliers import find_outlying_labels
from s2spark.core.adaptation.model_averaging import ModelAveraging
from s2spark.core.adaptation.shift import Shift
from s2spark.core.adaptation.sketching import extend_history
from s2spark.core.adaptation.source import Source
from s2spark.core.adaptation.update import Update, are_labels_changed
from s2spark.core.arrays import Array

SHIFTS = ("auto", "measurement", "population")
OUTLIERS_IGNORED = "stray labels ignored"
_MIN_SHIFT_PRIOR = 0.1  # the minimum prior probability of each shift type, for a domain with labels
# The minimum prior probability that an instrument's offset has drifted since the last labels.
_DRIFT_PRIOR = 0.1
_MIN_CHANGE_PRIOR = 0.03
_ABSENT_CLASS_MARGIN = 5  # a class whose intercept is this far below the mean intercept counts as untrained


@dataclass(frozen=True)
class AdaptedModel:
    """A domain's model on the raw features, and how it was obtained."""

    coefficients: Array  # outputs × features
    intercepts: Array
    shift: Shift
    measurement_probability: float  # the probability of a measurement shift, as opposed to a population shift
    # Any of "averaged", "filtered", "recentred", "realigned", "semi-supervised", "standards", "labels" and
    # `OUTLIERS_IGNORED`.
    corrections: tuple[str, ...]
    error: float  # the estimated root mean squared error; for classes, the root of the Brier score
    held_out: HeldOut | None = None  # a sample of the domain's labels, each predicted without its fold
    history: LabelHistory = field(default_factory=LabelHistory)
    retention: float = 0.0  # the probability that this model continues the domain's earlier model
    # The value of `Ensemble.weights_by_name`.
    candidate_weights: dict[str, float] = field(default_factory=dict)
    source_held_out: HeldOut | None = None  # the value of `ClassEnsemble.source_held_out`
    # The weighted fraction of rows on which a candidate's class differs from the ensemble's.
    disagreement: float = 0.0
    source_error_rate: float | None = None  # the error rate of `source_held_out`, which `Adapter` discards

    @property
    def shift_type(self) -> str:
        """The type of shift that the model assumes: "measurement", "population" or "none"."""
        if self.measurement_probability > 0.5:
            return "measurement"
        is_corrected = not {"averaged", "realigned"}.isdisjoint(self.corrections)
        return "none" if self.shift.is_within_noise and not is_corrected else "population"


@dataclass(frozen=True)
class _Result:
    model: Array
    measurement_probability: float
    squared_error: float
    corrections: tuple[str, ...] = ()
    held_out: HeldOut | None = None
    history: LabelHistory = field(default_factory=LabelHistory)
    retention: float = 0.0
    ensemble: Ensemble | None = None  # the candidates of `model`, or of its prior mean if labels updated it
    source_held_out: HeldOut | None = None
    disagreement: float = 0.0


def adapt(source: Source, domain: Domain, shift: str = "auto", fit_offset: bool = True) -> AdaptedModel:
    """Return the model of `domain`. Without `fit_offset`, its labels do not change its mean linear predictor."""
    target = StandardizedDomain(source, domain)
    return adapt_target(target, Shift.from_target(target), shift, fit_offset)


def adapt_target(
    target: StandardizedDomain,
    measured: Shift,
    shift: str = "auto",
    fit_offset: bool = True,
    update: Update | None = None,
) -> AdaptedModel:
    """Return the model of `target`, whose shift from the source is `measured`. `update` has its earlier model."""
    source, domain = target.source, target.domain
    label_count = 0 if domain.labeled is None else np.count_nonzero(domain.labeled.weights)
    is_source = domain.in_source and label_count >= source.row_count
    if is_source and not _has_changed_labels(target):
        result = _Result(source.baseline, 0.0, source.errors[0])
        if source.has_classes and target.count > label_count:
            result = _update_without_labels(target, measured, "population", update)
        result = replace(result, history=LabelHistory(round(source.effective_count)))
    elif label_count:
        result = _fit_with_labels(target, measured, shift, fit_offset, update)
    else:
        result = _update_without_labels(target, measured, shift, update)
    return AdaptedModel(
        *source.unstandardize_model(result.model),
        measured,
        result.measurement_probability,
        result.corrections,
        float(np.sqrt(result.squared_error)),
        result.held_out,
        result.history,
        result.retention,
        result.ensemble.weights_by_name if result.ensemble else {},
        result.source_held_out,
        result.disagreement,
        result.source_held_out.compute_error(source.family) if result.source_held_out else None,
    )


def _has_changed_labels(target: StandardizedDomain) -> bool:
    source, rows = target.source, target.domain.labeled
    return rows is not None and are_labels_changed(source, source.baseline, source.errors[0], rows)


def build_averaging(target: StandardizedDomain, measured: Shift, shift: str) -> ModelAveraging:
    """Return the model averaging for `target`, under the user's `shift` Param or else the `measured` shift."""
    probability = {"auto": measured.measurement_probability, "measurement": 1.0, "population": 0.0}[shift]
    return ModelAveraging(target, measured, probability, is_user_specified=shift != "auto")


def _update_without_labels(
    target: StandardizedDomain, measured: Shift, shift: str, update: Update | None
) -> _Result:
    if update is None or not update.keeps_model(target.count, shift):
        result = _fit_without_labels(target, measured, shift)
        return replace(result, history=update.earlier.history.restart()) if update else result
    earlier = update.earlier
    probability, error = float(earlier.shift_type == "measurement"), target.source.errors[0]
    return _Result(earlier.model, probability, error, earlier.corrections, None, earlier.history, 1.0)


def _fit_without_labels(target: StandardizedDomain, measured: Shift, shift: str) -> _Result:
    source, averaging = target.source, build_averaging(target, measured, shift)
    probability = averaging.measurement_probability
    if classifier := _fit_classifier(target, measured, shift, has_labels=False):
        ensemble = classifier.ensemble
        return _Result(
            ensemble.model,
            probability,
            source.errors[0],
            (classifier.correction,),
            ensemble=ensemble,
            source_held_out=classifier.source_held_out,
            disagreement=classifier.compute_disagreement(),
        )
    if target.count and source.baseline[:, 1:].any() and not source.has_classes:
        fit = averaging.fit_ensemble()
        return _Result(
            fit.ensemble.model,
            fit.measurement_probability,
            fit.squared_error,
            fit.corrections,
            ensemble=fit.ensemble,
        )
    return _Result(source.baseline, probability, source.errors[0])


def _fit_classifier(
    target: StandardizedDomain, measured: Shift, shift: str, has_labels: bool
) -> ClassEnsemble | None:
    """Return the ensemble of a classifier's candidates. With `has_labels`, the domain's labels weight them."""
    if not (target.source.has_classes and (sample := ClassSample.from_target(target))):
        return None
    class_shift = ClassShift.from_target(target, measured, shift)
    classifier = ClassEnsemble.from_sample(
        sample, class_shift.add_uncertainty() if has_labels else class_shift
    )
    rows = target.domain.labeled
    return classifier.reweight(rows) if classifier and has_labels and rows else classifier


def _fit_with_labels(
    target: StandardizedDomain, measured: Shift, shift: str, fit_offset: bool, update: Update | None
) -> _Result:
    source, rows = target.source, target.domain.labeled
    assert rows is not None
    probability = build_averaging(target, measured, shift).measurement_probability
    classifier = _fit_classifier(
        target, measured, shift, has_labels=fit_offset and not target.domain.in_source
    )
    ensemble = classifier.ensemble if classifier else None
    if source.has_classes:
        new_prior_means = [
            PriorMean(_initialize_new_classes(target, ensemble.model if ensemble else source.baseline), 1.0)
        ]
    else:
        new_prior_means = _build_prior_means(target, measured, probability, None if fit_offset else shift)
    prior_means = new_prior_means
    history, earlier_models, is_changed = LabelHistory(), [], bool(measured.measurement_probability)
    if update:
        history = update.resume_history(
            target, prior_means[-1 if update.earlier.shift_type == "measurement" else 0].model
        )
        history = replace(history, prior_mean=_initialize_new_classes(target, history.prior_mean))
        prior_means, earlier_models = (
            _add_earlier_prior_means(prior_means, update, history),
            [update.earlier.model],
        )
        is_changed = update.is_changed if history.is_calibrated else is_changed

    is_outlier = find_outlying_labels(
        target, [prior.model for prior in prior_means] + earlier_models, not is_changed
    )
    if is_outlier.any():
        target = target.with_labels(rows.take(~is_outlier))
        if rows.weights[~is_outlier].any():
            result = _fit_with_labels(target, measured, shift, fit_offset, update)
        else:
            result = _update_without_labels(target, measured, shift, update)
        return replace(result, corrections=tuple(dict.fromkeys([*result.corrections, OUTLIERS_IGNORED])))

    labels = DomainLabels.from_target(update.complete_target(target) if update else target, history)
    factors = (
        update.compute_weight_factors(source, labels.block, labels.samples)
        if update
        else np.ones(len(labels.block))
    )
    posterior = labels.compute_posterior(prior_means, fit_offset and source.fit_intercept, factors)
    new_weights, earlier_weights = np.split(posterior.prior_mean_probabilities, [len(new_prior_means)])
    retention = float(earlier_weights.sum())
    if update and retention > 0.5:
        probability = float(update.earlier.shift_type == "measurement")
        history = replace(
            history, sketch=prior_means[len(new_prior_means) + earlier_weights.argmax()].sketch or Sketch()
        )
    else:
        new_weights = new_weights / (1 - retention)
        prior_mean = np.tensordot(new_weights, [prior.model for prior in new_prior_means], 1)
        history = replace(history.restart(), prior_mean=prior_mean, prior_row_count=target.count)
        if ensembles := [prior.ensemble for prior in new_prior_means if prior.ensemble]:
            ensemble = Ensemble.from_mixture(ensembles, new_weights)
        if len(new_prior_means) > 1 and not np.array_equal(prior_means[0].model, prior_means[1].model):
            probability = float(new_weights[1])
    if classifier and fit_offset and not target.domain.in_source:
        prior_model = update.earlier.model if update and retention > 0.5 else history.prior_mean
        if refined := refine_posterior(
            classifier.sample, labels, posterior, _initialize_new_classes(target, prior_model)
        ):
            posterior, ensemble = refined
            history = history.replace_prior(posterior.model)
    # The source's error counts as one more residual, which stabilizes the estimate from few labels.
    error = np.append(
        (posterior.held_out.compute_residuals(source.family) ** 2).sum(1), source.errors[0]
    ).mean()
    # `prior_means` were fitted to these labels, so the residuals underestimate the error.
    if target.domain.in_source:
        error = max(error, source.errors[0])
    history = extend_history(history, labels, posterior)
    return _Result(
        posterior.model, probability, error, ("labels",), posterior.held_out, history, retention, ensemble
    )


def _build_prior_means(
    target: StandardizedDomain, measured: Shift, probability: float, only_shift: str | None
) -> list[PriorMean]:
    """Return the models without labels for a population and a measurement shift, or for `only_shift`.

    `probability` is that of a measurement shift.
    """
    prior = float(np.clip(probability, _MIN_SHIFT_PRIOR, 1 - _MIN_SHIFT_PRIOR))
    priors = {only_shift: 1.0} if only_shift else {"population": 1 - prior, "measurement": prior}
    # Below `MIN_SAMPLES_FOR_MEAN` rows, an adapted prior mean would disclose the rows' predictions and labels.
    if target.count < MIN_SAMPLES_FOR_MEAN:
        return [PriorMean(target.source.baseline, prior) for prior in priors.values()]
    results = [_fit_without_labels(target, measured, name) for name in priors]
    return [
        PriorMean(result.model, prior, ensemble=result.ensemble)
        for result, prior in zip(results, priors.values(), strict=True)
    ]


def _initialize_new_classes(target: StandardizedDomain, model: Array) -> Array:
    """Return `model`, with the mean of the other outputs for each class that first occurs in `target`."""
    rows, is_in_source = target.domain.labeled, target.source.label_means > 0
    if len(model) <= 1 or rows is None:
        return model
    mean = model[is_in_source].mean(0)
    is_new = ~is_in_source & np.isin(np.arange(len(model)), rows.labels[rows.weights > 0])
    is_untrained = model[:, 0] < mean[0] - _ABSENT_CLASS_MARGIN
    return np.where((is_new & is_untrained)[:, None], mean, model)


def _add_earlier_prior_means(
    prior_means: list[PriorMean], update: Update, history: LabelHistory
) -> list[PriorMean]:
    """Return `prior_means` followed by those that continue `history`: as it is, and after a drift of the offset."""
    if not (update.earlier.corrections or history.sample_count):
        return prior_means
    change_probability = float(np.clip(update.change_probability, _MIN_CHANGE_PRIOR, 1 - _MIN_CHANGE_PRIOR))
    if history.sample_count:
        drift_probability = float(np.clip(update.artifact_fraction, _DRIFT_PRIOR, 1 - _DRIFT_PRIOR))
        earlier_prior_means = [
            PriorMean(history.prior_mean, (1 - change_probability) * (1 - drift_probability), history.sketch),
            PriorMean(
                history.prior_mean, (1 - change_probability) * drift_probability, history.sketch.remove_mean()
            ),
        ]
    else:  # without earlier labels or standards, at least half of the probability goes to the new `prior_means`
        change_probability = change_probability if history.standard_count else (1 + change_probability) / 2
        earlier_prior_means = [PriorMean(history.prior_mean, 1 - change_probability)]
    return [
        replace(prior, probability=change_probability * prior.probability) for prior in prior_means
    ] + earlier_prior_means
