"""Average a classifier that transfer standards calibrated with those adapted to the domain's unlabeled rows.

With many classes, unlabeled rows estimate the class means better than few standards. Their classifier differs from the
reference's in its logits, so it is weighted by its likelihood of the reference's classes instead.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import special

from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.standards import Standards, Transfer
from s2spark.core.adaptation.update import SUFFICIENT_ROWS
from s2spark.core.arrays import Array

_TRANSFER_PRIOR = 0.5
_MIN_PROBABILITY = 1e-3  # added to each probability, to bound one standard's log-likelihood


def average_classifiers(
    target: StandardizedDomain, standards: Standards, transfer: Transfer, classifiers: list[Array]
) -> Transfer:
    """Return the weighted mean of `transfer` and `classifiers`, which are models that ignore the standards."""
    source, used_standards = target.source, standards.take(transfer.is_used)
    if target.count < SUFFICIENT_ROWS or not len(transfer.residuals):
        return transfer
    # Rescale `classifiers` to the logit variance of `transfer.model`, so that none dominates the mean.
    variances = [
        target.covariance.compute_variance(model[:, 1:]).sum() for model in [transfer.model, *classifiers]
    ]
    models = [
        model * np.sqrt(variances[0] / variance) if variance else model
        for model, variance in zip(classifiers, variances[1:], strict=True)
    ]
    residuals = np.array([transfer.residuals, *map(used_standards.compute_residuals, models)])
    reference_probabilities = source.compute_probabilities(used_standards.predictors)
    log_likelihoods = []
    for model_residuals in residuals:
        probabilities = source.compute_probabilities(used_standards.predictors - model_residuals)
        log_likelihoods.append((reference_probabilities * np.log(probabilities + _MIN_PROBABILITY)).sum())
    priors = np.append(_TRANSFER_PRIOR, np.full(len(models), (1 - _TRANSFER_PRIOR) / len(models)))
    weights = special.softmax(np.log(priors) + log_likelihoods)
    model = np.tensordot(weights, [transfer.model, *models], 1)
    return replace(transfer, model=model, residuals=np.tensordot(weights, residuals, 1))
