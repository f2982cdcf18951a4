"""Estimate the errors of a model that transfer standards calibrated: the reference's, plus their disagreement."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import special

from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.standards import Standards, Transfer
from s2spark.core.arrays import Array
from s2spark.core.diagnostics.errors import COVERAGES, STANDARDS_BASIS, Errors, get_prior_count

_PRIOR_STANDARDS = 1  # the weight of the prior disagreement, in standards
# The relative error of the predicted difference between the mean labels of the domain and of the standards.
_MEAN_SHIFT_ERROR = 0.15
# The reference's scan noise, as a fraction of min(disagreement, the reference's squared error).
_SCAN_NOISE_FRACTION = 0.5
_SIMULATED_ROWS = 4096


def estimate_transfer_errors(
    target: StandardizedDomain, standards: Standards, transfer: Transfer, reference: Errors
) -> Errors:
    """Return the errors of `transfer` on `target`. `reference` has those of the model that it reproduces."""
    source, standard_count = target.source, len(transfer.residuals)
    variance = _estimate_disagreement(target, transfer)
    if source.has_classes:
        expected = reference.expected + _estimate_added_error_rate(target, standards, transfer, variance)
        return replace(reference.widen(min(expected, 1.0)), basis=STANDARDS_BASIS)
    mean_predictors = target.predict_mean(transfer.model)
    extrapolation = _MEAN_SHIFT_ERROR * (mean_predictors[0] - standards.predictors[transfer.is_used].mean())
    link_derivative = source.family.compute_variance(source.family.compute_mean(mean_predictors))[0]
    # Subtract the reference's scan noise, which both `reference.expected` and `disagreement` include.
    disagreement = float(link_derivative**2 * variance)
    disagreement -= _SCAN_NOISE_FRACTION * min(disagreement, reference.expected**2)
    added_variance = disagreement + float(link_derivative * extrapolation) ** 2
    errors = reference.widen(float(np.sqrt(reference.expected**2 + added_variance)))
    # `added_variance` is estimated from few standards, so use Student's t with Welch–Satterthwaite degrees of freedom.
    degrees_of_freedom = (max(standard_count, 1) + _PRIOR_STANDARDS) * (
        errors.expected**2 / added_variance
    ) ** 2
    quantiles = (1 + COVERAGES) / 2
    half_widths = (
        errors.half_widths * special.stdtrit(degrees_of_freedom, quantiles) / special.ndtri(quantiles)
    )
    return replace(errors, basis=STANDARDS_BASIS, half_widths=half_widths)


def _estimate_disagreement(target: StandardizedDomain, transfer: Transfer) -> float:
    """Return the mean squared difference between an output of `transfer` and of the reference, on a new sample."""
    source = target.source
    prior_variance = source.predictor_noise_variance
    # Prediction variance above the label variance is attributed to measurement noise.
    if not source.has_classes:
        prediction_variance = target.covariance.compute_variance(transfer.model[0, 1:])
        excess = float(np.sqrt(prediction_variance) - np.sqrt(source.baseline_label_variance))
        prior_variance += max(excess, 0.0) ** 2
    squares = (transfer.residuals**2).mean(1)
    return float((squares.sum() + _PRIOR_STANDARDS * prior_variance) / (len(squares) + _PRIOR_STANDARDS))


def _estimate_added_error_rate(
    target: StandardizedDomain, standards: Standards, transfer: Transfer, variance: float
) -> float:
    """Return the error rate that the disagreement adds on the held-out standards, shrunk toward a simulated one.

    The simulation adds normal noise of `variance` to the logits of the domain's rows.
    """
    source, standard_count = target.source, len(transfer.residuals)

    def compute_added_errors(logits: Array, noise: Array) -> Array:
        exact, noisy = source.compute_probabilities(logits), source.compute_probabilities(logits - noise)
        return np.asarray(exact.max(1) - exact[np.arange(len(exact)), noisy.argmax(1)])

    logits = np.resize(target.dense_rows @ transfer.model[:, 1:].T, (_SIMULATED_ROWS, len(transfer.model)))
    noise = np.random.default_rng(0).normal(scale=np.sqrt(variance), size=logits.shape)
    simulated_rate = compute_added_errors(logits + target.predict_mean(transfer.model), noise).mean()
    held_out_sum = compute_added_errors(
        standards.predictors[transfer.is_used][:standard_count], transfer.residuals
    ).sum()
    prior_count = get_prior_count(source.family)
    return float((held_out_sum + prior_count * simulated_rate) / (standard_count + prior_count))
