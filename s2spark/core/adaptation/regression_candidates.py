"""The fits among which a regression or Poisson model is averaged: the search's, s2net's and a spectrum's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.ensemble import Ensemble
from s2spark.core.adaptation.source import Source
from s2spark.core.adaptation.spectra import FILTERS
from s2spark.core.arrays import Array

GAMMAS = (0.01, 0.1, 1.0)  # the γ1 values of the s2net paths that are fitted per domain
_RISK_EXPONENT = 8  # within a group, a candidate with 9% more risk has half the weight
# This is below `_RISK_EXPONENT`, because errors are less correlated between groups, so averaging gains more.
_GROUP_RISK_EXPONENT = 2


@dataclass(frozen=True)
class CandidateGroup:
    """Fits on one representation of the features, which differ in their penalties."""

    names: Sequence[str]
    models: Array  # candidates × 1 × (1 + columns)
    noise_variances: Array  # each candidate's squared error, as in `Source.noise_variances`

    @classmethod
    def concatenate(cls, groups: Sequence[CandidateGroup]) -> CandidateGroup:
        return cls(
            [name for group in groups for name in group.names],
            np.concatenate([group.models for group in groups]),
            np.concatenate([group.noise_variances for group in groups]),
        )


def compute_candidate_weights(risks: Sequence[Array]) -> Array:
    """Return the concatenated weights of all candidates, from the `risks` in each group. They sum to 1."""
    weights = [_convert_risks_to_weights(group_risks, _RISK_EXPONENT) for group_risks in risks]
    group_weights = _convert_risks_to_weights(
        np.array(list(map(np.dot, weights, risks))), _GROUP_RISK_EXPONENT
    )
    return np.concatenate(list(map(np.multiply, group_weights, weights)))


def _convert_risks_to_weights(risks: Array, exponent: int) -> Array:
    weights = (risks.min() / risks) ** exponent
    return np.asarray(weights / weights.sum())


def _list_supervised_groups(source: Source) -> list[CandidateGroup]:
    """Return the search's fits, the baseline first, and then the paths on each filter of a spectrum."""
    names = np.where(source.ridges > 0, "ridge", "elastic net").tolist()
    groups = [CandidateGroup(names, source.models, source.noise_variances)]
    for index, (models, errors) in enumerate(
        zip(source.spectral_models, source.spectral_errors, strict=True)
    ):
        name = f"ridge on {FILTERS[index // 2].name}"  # each filter has two scalings
        noise_variances = source.compute_noise_variances(errors)
        groups.append(CandidateGroup([name] * len(models), models[:, None], noise_variances))
    return groups


def build_supervised_ensemble(source: Source) -> Ensemble:
    """Return the supervised fits, weighted by their cross-validated errors. The baseline is the first."""
    groups = _list_supervised_groups(source)
    candidates = CandidateGroup.concatenate(groups)
    weights = compute_candidate_weights([group.noise_variances for group in groups])
    return Ensemble(candidates.names, candidates.models, weights)


def list_candidate_groups(target: StandardizedDomain) -> list[CandidateGroup]:
    """Return the supervised groups, with the s2net paths of `target` in the first."""
    searched, *spectral = _list_supervised_groups(target.source)
    paths = [_fit_s2net_path(target, gamma) for gamma in GAMMAS] if target.source.refits else []
    return [CandidateGroup.concatenate([searched, *paths]), *spectral]


def _fit_s2net_path(target: StandardizedDomain, gamma: float) -> CandidateGroup:
    """Return the s2net ridge path with γ1 = `gamma`, γ2 = ∞ and γ3 = 0 on this domain.

    Its errors are the supervised path's, scaled by the ratio of the generalized cross-validation scores.
    """
    source, covariance = target.source, target.source.covariance
    is_ridge, label_variance = source.ridges > 0, source.label_variance
    ridges, combined_covariance = (
        source.ridges[is_ridge, None],
        covariance.add_weighted(target.covariance, 1, gamma),
    )
    # The normal equations' right-hand side comes from the ridge fits, which makes the result exact at γ1 = 0
    # although `covariance` is truncated.
    ridge_coefficients = source.models[is_ridge, 0, 1:]
    coefficients = combined_covariance.solve(
        covariance.scale_vectors(ridge_coefficients, covariance.spectrum + ridges), ridges
    )
    # Undo the shrinkage of up to 1 + γ1 that the unlabeled term causes even without a shift.
    prediction_covariances = (
        covariance.scale_vectors(ridge_coefficients, covariance.spectrum) * coefficients
    ).sum(1)
    gains = np.clip(
        prediction_covariances / np.maximum(covariance.compute_variance(coefficients), 1e-300), 1, 1 + gamma
    )
    coefficients *= gains[:, None]

    def compute_gcv(training_errors: Array, degrees_of_freedom: Array) -> Array:
        leverage = (degrees_of_freedom + 1) / source.effective_count
        return np.maximum(training_errors, 1e-14 * label_variance) / np.maximum(1 - leverage, 1e-6) ** 2

    changes = coefficients - ridge_coefficients
    errors = source.training_errors[is_ridge]
    ridge_degrees = source.degrees_of_freedom[is_ridge]
    added_errors = covariance.compute_variance(changes) - 2 * ridges[:, 0] * (
        changes * ridge_coefficients
    ).sum(1)
    removed_degrees = (covariance.eigenvalues / (covariance.eigenvalues + ridges)).sum(1)
    removed_degrees -= (
        combined_covariance.compute_squared_projections(covariance.factor).sum(0)
        / (combined_covariance.spectrum + ridges)
    ).sum(1)
    s2net_gcv = compute_gcv(errors + added_errors, ridge_degrees - removed_degrees)
    ratios = s2net_gcv / compute_gcv(errors, ridge_degrees)
    models = np.insert(coefficients, 0, source.label_means[0], axis=1)[:, None]
    noise_variances = source.noise_variances[is_ridge] * np.maximum(ratios, 1)
    return CandidateGroup(["s2net ridge"] * len(models), models, noise_variances)
