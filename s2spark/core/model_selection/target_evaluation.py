"""Estimate each candidate's risk on a search's single target, and describe the target's shift."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from s2spark.core.adaptation import AdaptedModel, Domain, Shift
from s2spark.core.adaptation.anonymization import MIN_SAMPLES
from s2spark.core.adaptation.class_ensemble import SEMI_SUPERVISED
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.ensemble import describe_weights
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.adaptation.method import OUTLIERS_IGNORED, adapt_target, build_averaging
from s2spark.core.adaptation.shift import has_clusters
from s2spark.core.arrays import Array
from s2spark.core.lazy import cached_property
from s2spark.core.model_selection.cross_validation import CandidateFits
from s2spark.core.objective.settings import Penalties

_CORRECTION_DESCRIPTIONS = {
    "averaged": "averages the candidates by their estimated error on those rows",
    "filtered": "averages supervised fits on the spectrum and on its derivatives",
    "recentred": "moves their mean prediction toward the labeled mean",
    "realigned": "finds the classes again among those rows",
    SEMI_SUPERVISED: "averages supervised and semi-supervised classifiers",
    "labels": "is also trained on the validation rows' labels",
    OUTLIERS_IGNORED: "ignores validation labels that lie far from both its predictions and the other labels",
}


@dataclass(frozen=True)
class AdaptationConfig:
    """The adaptation settings of a search."""

    shift: str = "auto"
    adapts: bool = True  # the value for `Source.adapts`
    refits: bool = True  # the value for `Source.refits`
    domain: Domain | None = None  # the target domain, or None for the search's unlabeled and validation rows
    has_single_target: bool = True  # false with a domain column, whose domains are adapted after the search

    @classmethod
    def from_penalties(
        cls, shift: str, fixed_penalties: Mapping[str, float], user_candidates: Penalties | None = None
    ) -> AdaptationConfig:
        """Return settings for the estimator's `fixed_penalties`, or for estimatorParamMaps' `user_candidates`."""
        if user_candidates is not None:
            return cls(shift, adapts=bool(user_candidates.gamma1.any()), refits=False)
        has_fixed_gamma = bool({"gamma1", "gamma2", "gamma3"} & set(fixed_penalties))
        return cls(shift, adapts=fixed_penalties.get("gamma1") != 0, refits=not has_fixed_gamma)


@dataclass(frozen=True)
class TargetEvaluation:
    """A search's candidates, evaluated on its single target."""

    candidate_fits: CandidateFits
    target: StandardizedDomain
    shift: str

    @cached_property
    def measured_shift(self) -> Shift:
        return Shift.from_target(self.target)

    @cached_property
    def _model_without_labels(self) -> AdaptedModel:
        return adapt_target(self.target.with_labels(None), self.measured_shift, self.shift)

    def estimate_risks(self) -> Array:
        """Return each candidate's mean squared error on the target. A classifier's is the cross-validated one."""
        source = self.target.source
        fits = self.candidate_fits.fits
        errors = self.candidate_fits.held_out.errors
        if source.has_classes or not self.target.count:
            return errors
        models = source.standardize_models(fits.coefficients, fits.intercepts)
        variance_scale = source.curvature**2
        return variance_scale * build_averaging(self.target, self.measured_shift, self.shift).estimate_risks(
            models, errors / variance_scale
        )

    def compute_label_offsets(self, adapted: AdaptedModel) -> Array:
        """Return the change in each mean linear predictor of `adapted` that is due to the validation labels."""
        if "labels" not in adapted.corrections:
            return np.zeros_like(adapted.intercepts)
        without_labels = self._model_without_labels
        change = (adapted.coefficients - without_labels.coefficients) @ self.target.domain.moments.center
        return change + adapted.intercepts - without_labels.intercepts

    def find_leading_candidate(self, adapted: AdaptedModel, risks: Array) -> int:
        """Return the index of the candidate whose Params are reported for `adapted`."""
        source = self.target.source
        is_averaged = (
            set(adapted.corrections) - {OUTLIERS_IGNORED} and source.adapts and not source.has_classes
        )
        return int(np.argmin(risks)) if is_averaged else self.candidate_fits.baseline

    def describe_shift(self, measurement_probability: float | None = None) -> str:
        """Return the summary's sentences on the size of the target's shift and its probable cause."""
        shift, cause = self.measured_shift, ""
        if measurement_probability is None:
            measurement_probability = shift.measurement_probability
        if measurement_probability > 0.5:
            cause = ", as after a change of instrument"
        elif not shift.is_within_noise and self.shift == "auto":
            cause = ", as after a population shift"
        text = (
            f"The unlabeled rows are centered {shift.distance:,.1f} times as far from the labeled rows' "
            f"center as a typical row is, with {shift.scale_ratio:,.1f} times the spread{cause}."
        )
        if has_clusters(self.target):
            text += " They look like several groups: if a column tells those apart, name it as the domain."
        return text

    def describe_adaptation(self, adapted: AdaptedModel) -> str:
        if adapted.corrections:
            text = "The model " + ", and ".join(
                _CORRECTION_DESCRIPTIONS[name] for name in adapted.corrections
            )
        elif self.candidate_fits.supervised[self.candidate_fits.baseline]:
            text = "The chosen model is a supervised elastic net, fitted without them"
        else:
            text = "The chosen model is the best cross-validated candidate"
        sentences = [self.describe_shift(adapted.measurement_probability), f"{text}."]
        if adapted.corrections and adapted.candidate_weights:
            sentences.append(f"Its leading candidates are: {describe_weights(adapted.candidate_weights)}.")
        return " ".join([*sentences, self._describe_gain(adapted)]).strip()

    def _describe_gain(self, adapted: AdaptedModel) -> str:
        """Return the held-out errors with and without the unlabeled rows, or "" if no labels can measure them."""
        source, rows = self.target.source, self.target.domain.labeled
        if rows and np.count_nonzero(rows.weights) >= MIN_SAMPLES and self._model_without_labels.corrections:
            label_free = self._model_without_labels
            model = source.standardize_models(label_free.coefficients, label_free.intercepts)
            supervised, ensemble = (
                HeldOut(rows.labels, source.predict_means(fit, rows).T, rows.weights).compute_error(
                    source.family
                )
                for fit in (source.baseline, model)
            )
            basis = "On the validation labels, before it is trained on them"
        elif adapted.source_error_rate is not None and source.rows:
            supervised = float(np.mean(source.rows.held_out_logits.argmax(0) != source.rows.labels))
            ensemble, basis = adapted.source_error_rate, "In cross-validation"
        else:
            return ""
        number_format = ".1%" if source.has_classes else ".3g"
        return (
            f"{basis}, its error is {ensemble:{number_format}} with the unlabeled rows, "
            f"and the supervised model's is {supervised:{number_format}}."
        )
