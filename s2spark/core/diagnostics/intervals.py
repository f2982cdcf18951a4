"""Prediction intervals, from each domain's residual quantiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from s2spark.core.arrays import Array
from s2spark.core.diagnostics.errors import Errors, stabilize_variance
from s2spark.core.objective.families import Family
from s2spark.exceptions import InputError


def validate_coverage(coverage: float) -> float:
    """Return `coverage`, or raise InputError unless it lies strictly between 0 and 1."""
    if not 0 < coverage < 1:
        raise InputError(f"coverage must lie between 0 and 1, such as 0.9, not {coverage}.")
    return coverage


@dataclass(frozen=True)
class Intervals:
    """Prediction intervals of one coverage, for many domains."""

    family: Family
    half_widths: Array
    dispersions: Array
    label_bounds: Array  # domains × 2, each row as in `Errors.label_bounds`
    normal_quantile: float  # the half-width of a standard normal distribution's interval

    @classmethod
    def from_errors(cls, family: Family, errors: Sequence[Errors], coverage: float) -> Intervals:
        half_widths, dispersions = np.array(
            [(entry.compute_half_width(coverage), entry.dispersion) for entry in errors]
        ).T
        label_bounds = np.array([entry.label_bounds for entry in errors])
        return cls(family, half_widths, dispersions, label_bounds, float(special.ndtri((1 + coverage) / 2)))

    def compute_bounds(
        self, predictors: Array, domain_indices: Array, novelty: Array, imputation_errors: Array | float = 0.0
    ) -> tuple[Array, Array]:
        """Return the lower and upper bounds, which widen in proportion to a large `novelty`.

        `imputation_errors` are the root mean squared errors that imputed values add to the `predictors`.
        """
        means, dispersions = self.family.compute_mean(predictors), self.dispersions[domain_indices]
        variance_factors = np.hypot(1, np.minimum(novelty, 1e100) ** 2)
        half_widths = self.half_widths[domain_indices] * np.sqrt(variance_factors)
        imputation_widths = self.normal_quantile * imputation_errors
        if not self.dispersions.any():
            half_widths = np.hypot(half_widths, imputation_widths)
            min_upper, max_lower = self.label_bounds.take(domain_indices, 0).T
            return np.minimum(means - half_widths, max_lower), np.maximum(means + half_widths, min_upper)
        centers = stabilize_variance(means, dispersions)
        shifted_means = (self.family.compute_mean(predictors + sign * imputation_widths) for sign in (-1, 1))
        lower_widths, upper_widths = (
            np.hypot(half_widths, stabilize_variance(values, dispersions) - centers)
            for values in shifted_means
        )
        lower = _invert_stabilization(centers - lower_widths, dispersions)
        return lower, _invert_stabilization(centers + upper_widths, dispersions)


def _invert_stabilization(stabilized: Array, dispersion: Array) -> Array:
    """Return the counts whose `stabilize_variance` values are `stabilized`."""
    roots = np.sinh(np.clip(stabilized * np.sqrt(dispersion) / 2, 0, 100))
    return np.maximum(roots**2 / dispersion - 3 / 8, 0)
