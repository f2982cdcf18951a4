"""Adapt a regression or Poisson model without labels, as a weighted mean over candidates and alignments.

All quantities but `RegressionFit.squared_error` are on the scale of the linear predictor.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.adaptation.alignments import (
    MIN_ROWS,
    Alignment,
    PredictionShift,
    compute_prediction_shift_variance,
    list_alignments,
    shrink_estimate,
)
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.ensemble import Ensemble
from s2spark.core.adaptation.regression_candidates import (
    CandidateGroup,
    build_supervised_ensemble,
    compute_candidate_weights,
    list_candidate_groups,
)
from s2spark.core.adaptation.shift import Anomaly, Shift, estimate_artifact_factor, find_anomaly
from s2spark.core.arrays import Array
from s2spark.core.lazy import cached_property

# This is below the default of `find_anomaly`, because an undetected anomaly's variance would also shrink the
# other features' prediction shift.
_MIN_ANOMALY_DISTANCE = 0.5
# The error that an artifact's variation adds, as a fraction of the labels' standard deviation. It is common
# to all candidates, so their disagreement does not include it.
_ARTIFACT_ERROR = 0.15
# The added error per unit by which the predictions' standard deviation exceeds its unshifted maximum.
_EXTRAPOLATION_ERROR = 2


@dataclass(frozen=True)
class RegressionFit:
    """A domain's regression ensemble, with its estimated error."""

    ensemble: Ensemble
    measurement_probability: float
    squared_error: float  # the estimated mean squared error, on the label's scale
    corrections: tuple[str, ...] = ()  # the values are those of `AdaptedModel.corrections`


@dataclass(frozen=True)
class ModelAveraging:
    """The candidates of `target`, weighted by their estimated risks under the measured `shift`."""

    target: StandardizedDomain
    shift: Shift
    measurement_probability: float  # the probability of a measurement shift
    is_user_specified: bool  # whether the `shift` Param set `measurement_probability`

    def fit_ensemble(self) -> RegressionFit:
        """Return the domain's ensemble. The supervised model has the weight 1 − `_compute_correction_fraction`."""
        target, source, probability = self.target, self.target.source, self.measurement_probability
        supervised = self._build_supervised_ensemble()
        unchanged = RegressionFit(
            supervised, probability, source.errors[0], ("filtered",) if len(supervised.names) > 1 else ()
        )
        if self._is_shift_insignificant:
            return unchanged
        anomaly = None if self.is_user_specified else find_anomaly(target, self.shift, _MIN_ANOMALY_DISTANCE)
        if anomaly:
            (adapted, adapted_risk), probability = self._fit_without_anomaly(anomaly), 0.0
        else:
            adapted, adapted_risk = self._fit_candidates()
        change = adapted.model - supervised.model
        fraction = self._compute_correction_fraction(change) if source.adapts else 0.0
        squared_error = (
            adapted_risk + target.compute_mean_square((1 - fraction) * change)
        ) * source.curvature**2
        if not fraction or not change.any():
            return replace(unchanged, squared_error=squared_error)
        ensemble = Ensemble.from_mixture([adapted, supervised], [fraction, 1 - fraction])
        corrections = ("averaged", "recentred") if probability and source.fit_intercept else ("averaged",)
        return RegressionFit(ensemble, probability, squared_error, corrections)

    def estimate_risks(self, models: Array, noise_variances: Array) -> Array:
        """Return `noise_variances` plus the squared excess of each model's prediction standard deviation."""
        target, source, risks = self.target, self.target.source, noise_variances
        if not source.covariance.is_residual_dominated:
            deviations = np.sqrt(target.covariance.compute_variance(models[:, 0, 1:]))
            risks = risks + np.maximum(deviations - self._max_deviation, 0) ** 2
        if not source.fit_intercept:
            # Only the coefficients determine the mean prediction, so its bias is part of the risk.
            coefficients = source.baseline[0, 1:]
            alignments = self._list_alignments(coefficients, float(coefficients @ target.center), 0.0)
            mean = source.baseline[0, 0] + sum(
                alignment.weight * alignment.mean_shift for alignment in alignments
            )
            risks = risks + (target.predict_mean(models)[:, 0] - mean) ** 2
        return risks

    @property
    def _is_shift_insignificant(self) -> bool:
        """Whether sampling error explains the differences in the rows and in the baseline's predictions."""
        target, variance = self.target, self.target.source.baseline_label_variance
        coefficients = target.source.baseline[0, 1:]
        if target.source.covariance.is_residual_dominated and not self.measurement_probability:
            return True
        return bool(
            self.shift.is_within_noise
            and target.covariance.compute_variance(coefficients) <= self._max_unshifted_variance
            and (coefficients @ target.center) ** 2 <= 4 * variance * target.sampling_variance
            and self._compute_artifact_variance(coefficients) <= target.source.noise_variances[0] / 2
        )

    def _build_supervised_ensemble(self) -> Ensemble:
        """Return the baseline, or for a spectrum the supervised fits weighted by their cross-validated errors."""
        ensemble = build_supervised_ensemble(self.target.source)
        if len(self.target.source.spectral_models):
            return _merge_by_name(ensemble)
        return Ensemble(ensemble.names[:1], ensemble.models[:1], np.ones(1))

    def _fit_candidates(self) -> tuple[Ensemble, float]:
        """Return the ensemble of every candidate under every alignment, and its mean squared error."""
        target, source, groups = self.target, self.target.source, list_candidate_groups(self.target)
        group_risks = [self.estimate_risks(group.models, group.noise_variances) for group in groups]
        candidates, risks = CandidateGroup.concatenate(groups), np.concatenate(group_risks)
        weights, coefficients = compute_candidate_weights(group_risks), candidates.models[:, 0, 1:]
        ensemble = _merge_by_name(Ensemble(candidates.names, candidates.models, weights))
        squared_error = float(weights @ risks) + self._estimate_coefficient_error(coefficients, weights)
        if not source.fit_intercept:
            return ensemble, squared_error
        prediction_shifts = coefficients @ target.center
        # Averaging also shrinks a true mean shift, so the baseline's estimate gets more weight where `risks[0]` is low.
        baseline_weight = (1 - self.measurement_probability) * source.noise_variances[0] / risks[0]
        prediction_shift = baseline_weight * prediction_shifts[0] + (1 - baseline_weight) * (
            weights @ prediction_shifts
        )
        disagreement = weights @ (prediction_shifts - weights @ prediction_shifts) ** 2
        alignments = self._list_alignments(
            weights @ coefficients, float(prediction_shift), float(disagreement)
        )
        expected_shift = sum(alignment.weight * alignment.mean_shift for alignment in alignments)
        squared_error += sum(
            alignment.weight * (alignment.squared_error + (alignment.mean_shift - expected_shift) ** 2)
            for alignment in alignments
        )
        aligned = [
            replace(ensemble, models=self._align_models(ensemble.models, alignment))
            for alignment in alignments
        ]
        return Ensemble.from_mixture(aligned, [alignment.weight for alignment in alignments]), squared_error

    def _fit_without_anomaly(self, anomaly: Anomaly) -> tuple[Ensemble, float]:
        """Return the result of `_fit_candidates` for a population shift in the features outside the `anomaly`."""
        corrected = ModelAveraging(anomaly.corrected, Shift.from_target(anomaly.corrected), 0.0, False)
        ensemble, squared_error = corrected._fit_candidates()
        # Under a population shift `anomaly.offsets` also change the label, so `effect` is kept, shrunk by its
        # posterior `variance`.
        effect = float(ensemble.model[0, 1:] @ anomaly.offsets)
        variance = compute_prediction_shift_variance(self.target.source, anomaly.offsets)
        shrunk_effect = (1 - self.measurement_probability) * shrink_estimate(effect, variance)
        models = anomaly.restore_offsets(ensemble.models)
        models[..., 0] += shrunk_effect
        return replace(ensemble, models=models), squared_error + effect**2 / 4

    def _list_alignments(
        self, coefficients: Array, mean_shift: float, disagreement: float
    ) -> list[Alignment]:
        prediction_shift = PredictionShift(self.target, self.shift, coefficients, mean_shift, disagreement)
        return list_alignments(
            prediction_shift, self.measurement_probability, self._is_measurement_shift_specified
        )

    def _align_models(self, models: Array, alignment: Alignment) -> Array:
        aligned = alignment.gain * models
        aligned[..., 0] += (
            self.target.source.baseline[0, 0] + alignment.mean_shift - self.target.predict_mean(aligned)
        )
        return aligned

    def _estimate_coefficient_error(self, coefficients: Array, weights: Array) -> float:
        """Return the squared error that the shift adds to the centered predictions of the candidates' mean.

        It is their disagreement beyond that on the source, or an artifact's variance if that is larger, plus
        allowances for extrapolation and for an offset's variation.
        """
        covariance, source_covariance = self.target.covariance, self.target.source.covariance
        if source_covariance.is_residual_dominated:
            return 0.0
        mean_coefficients = weights @ coefficients
        differences: Array = coefficients - mean_coefficients
        added_variances = covariance.compute_variance(differences) - source_covariance.compute_variance(
            differences
        )
        deviation = float(np.sqrt(covariance.compute_variance(mean_coefficients)))
        excess = max(deviation - float(np.sqrt(self._max_unshifted_variance)), 0.0)
        artifact_variance = (
            _ARTIFACT_ERROR * min(self.shift.residual_distance, 1)
        ) ** 2 * self.target.source.baseline_label_variance
        return float(
            max(weights @ added_variances, self._compute_artifact_variance(mean_coefficients))
            + (_EXTRAPOLATION_ERROR * excess) ** 2
            + artifact_variance
        )

    def _compute_correction_fraction(self, change: Array) -> float:
        """Return the fraction to apply of a `change` of the model, which grows with the row count.

        With few rows it is positive only if `change` shifts their mean prediction by over three standard errors.
        """
        target = self.target
        squared_shift = float(target.predict_mean(change)[0]) ** 2
        significance_fraction = (
            1 - 9 * target.source.baseline_label_variance * target.sampling_variance / squared_shift
            if squared_shift
            else 0
        )
        row_count_fraction = np.interp(
            target.count, [MIN_ROWS, MIN_ROWS * (2 if self._is_measurement_shift_specified else 4)], [0, 1]
        )
        return float(max(significance_fraction, row_count_fraction))

    def _compute_artifact_variance(self, coefficients: Array) -> float:
        """Return the variance of the predictions that is due to variation which the source does not have."""
        factor, target = self._artifact_factor, self.target
        # Under the null hypothesis, each direction explains χ² / `target.count` of the prediction variance.
        null_fraction = (len(factor) + 2 * np.sqrt(2 * len(factor))) / target.count
        return max(
            float(
                ((factor @ coefficients) ** 2).sum()
                - null_fraction * target.covariance.compute_variance(coefficients)
            ),
            0,
        )

    @cached_property
    def _artifact_factor(self) -> Array:
        return estimate_artifact_factor(self.target)

    @property
    def _is_measurement_shift_specified(self) -> bool:
        return self.is_user_specified and self.measurement_probability == 1

    @property
    def _max_unshifted_variance(self) -> float:
        """The largest variance of the predictions that sampling error explains."""
        return float(
            self.target.source.baseline_label_variance * (1 + 2 * np.sqrt(2 * self.target.sampling_variance))
        )

    @cached_property
    def _max_deviation(self) -> float:
        """The maximum standard deviation of the predictions: that of the labels, or more under a population shift."""
        target, source, probability = self.target, self.target.source, self.measurement_probability
        leverage = target.compute_mahalanobis_square(source.ridge) / source.effective_count
        variance = target.covariance.compute_variance(source.baseline[0, 1:])
        population_variance = max(
            variance - 2 * leverage * source.noise_variances[0], source.baseline_label_variance
        )
        return float(
            probability * np.sqrt(source.baseline_label_variance)
            + (1 - probability) * np.sqrt(population_variance)
        )


def _merge_by_name(ensemble: Ensemble) -> Ensemble:
    """Return the same model as an ensemble of one candidate for each name that has a weight."""
    totals = {name: weight for name, weight in ensemble.weights_by_name.items() if weight}
    names, weights = np.array(list(totals)), np.array(list(totals.values()))
    fractions = np.where(names[:, None] == np.array(ensemble.names), ensemble.weights, 0) / weights[:, None]
    return Ensemble(list(totals), np.tensordot(fractions, ensemble.models, 1), weights)
