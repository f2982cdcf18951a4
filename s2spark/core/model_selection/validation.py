"""Score each candidate, and fit an offset to its intercept, on a few labeled target rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block
from s2spark.core.data.training import VALIDATION, Sums
from s2spark.core.model_selection.cross_validation import CandidateFits, compute_linear_predictors
from s2spark.core.objective.families import Family

_PRIOR_ROWS = 10  # the weight of the label-free risk estimate, in validation rows
_NEWTON_STEPS, _NEWTON_TOLERANCE = 50, 1e-6


@dataclass(frozen=True)
class Validation:
    count: float  # the effective row count
    losses: Array  # the validation losses without an offset
    offsets: Array  # the fitted intercept offset of each output
    errors: Array  # leave-one-out mean squared errors, with the offset

    @classmethod
    def from_fits(cls, candidate_fits: CandidateFits, fit_offset: bool) -> Validation:
        """Return the scores. With `fit_offset`, a candidate gets an offset if that lowers its leave-one-out error."""
        effective_count = candidate_fits.data.validation.merge_moments().effective_count
        zeros = np.zeros_like(candidate_fits.fits.intercepts)
        base_means = _compute_mean_terms(candidate_fits, zeros)
        if not fit_offset or effective_count < 1.5:
            return cls(effective_count, base_means["loss"], zeros, base_means["square"])
        offsets, errors = (
            _fit_linear_offsets(base_means, effective_count)
            if candidate_fits.family.is_quadratic
            else _fit_newton_offsets(candidate_fits, base_means)
        )
        is_improved = errors < base_means["square"]
        return cls(
            effective_count,
            base_means["loss"],
            np.where(is_improved[:, None], offsets, 0.0),
            np.where(is_improved, errors, base_means["square"]),
        )

    def is_better_than_baseline(self, candidate_fits: CandidateFits, index: int) -> bool:
        """Return whether candidate `index`, with its offset, reduces the baseline's error by one standard error."""
        family = candidate_fits.family
        pair = candidate_fits.fits.take(np.array([candidate_fits.baseline, index]))
        offsets = np.outer([0, 1], self.offsets[index])

        def sum_block(block: Block) -> Sums:
            baseline, candidate = _compute_squared_errors(
                family, block, compute_linear_predictors(block, pair, offsets)
            )
            return {
                "moments": np.array([baseline, baseline - candidate, (baseline - candidate) ** 2])
                @ block.weights
            }

        weight = candidate_fits.data.validation.merge_moments().weight
        baseline, mean_difference, mean_square_difference = (
            candidate_fits.sum_over_rows(VALIDATION, sum_block)["moments"] / weight
        )
        standard_error = np.sqrt(max(mean_square_difference - mean_difference**2, 0) / max(self.count - 1, 1))
        return bool(baseline - self.errors[index] > standard_error)

    def blend_risks(self, risks: Array) -> Array:
        """Return a weighted geometric mean of `errors` and `risks`, as a few rows alone would overfit the choice."""
        validation_weight = self.count / (self.count + _PRIOR_ROWS)
        return self.errors**validation_weight * risks ** (1 - validation_weight)


def _compute_mean_terms(candidate_fits: CandidateFits, offsets: Array) -> Sums:
    """Return the validation rows' mean loss, residual, squared residual and curvature."""
    family, fits = candidate_fits.family, candidate_fits.fits

    def sum_block(block: Block) -> Sums:
        margins = compute_linear_predictors(block, fits, offsets)
        values, derivatives = family.evaluate(family.encode_targets(block.labels), margins)
        terms = {"loss": values.sum(1), "residual": -derivatives, "square": (derivatives**2).sum(1)}
        terms["curvature"] = family.compute_curvature(family.compute_mean(margins))
        return {name: term @ block.weights for name, term in terms.items()}

    weight = candidate_fits.data.validation.merge_moments().weight
    return {
        name: total / weight for name, total in candidate_fits.sum_over_rows(VALIDATION, sum_block).items()
    }


def _compute_squared_errors(family: Family, block: Block, margins: Array) -> Array:
    return ((family.compute_mean(margins) - family.encode_targets(block.labels)) ** 2).sum(1)


def _fit_linear_offsets(base_means: Sums, effective_count: float) -> tuple[Array, Array]:
    """Return the mean residuals, shrunk by their standard errors (James–Stein), and the leave-one-out errors."""
    bias = base_means["residual"][:, 0]
    variance = np.maximum(base_means["square"] - bias**2, 0)
    signal = np.maximum(bias**2 - variance / (effective_count - 1), 0)
    shrinkage = np.divide(signal, bias**2, out=np.zeros_like(bias), where=signal > 0)
    errors = ((1 - shrinkage) * bias) ** 2 + variance * (1 + shrinkage / (effective_count - 1)) ** 2
    return (shrinkage * bias)[:, None], errors


def _fit_newton_offsets(candidate_fits: CandidateFits, base_means: Sums) -> tuple[Array, Array]:
    """Return the MAP offsets under a standard normal prior, and their one-step leave-one-out errors."""
    family = candidate_fits.family
    fits = candidate_fits.fits
    moments = candidate_fits.data.validation.merge_moments()
    offsets, means, precision = np.zeros_like(base_means["residual"]), base_means, 1 / moments.effective_count
    for _ in range(_NEWTON_STEPS):
        hessians = means["curvature"] + precision * np.eye(family.outputs)
        steps = np.linalg.solve(hessians, (means["residual"] - precision * offsets)[:, :, None])[:, :, 0]
        if np.abs(steps).max() < _NEWTON_TOLERANCE:
            break
        # Clip `steps`, because a full Newton step overshoots where the curvature is near 0.
        offsets = offsets + np.clip(steps, -1, 1)
        means = _compute_mean_terms(candidate_fits, offsets)
    diagonals = moments.weight * np.diagonal(hessians, axis1=1, axis2=2)[:, :, None]

    def sum_block(block: Block) -> Sums:
        margins, weights = compute_linear_predictors(block, fits, offsets), block.weights
        fitted = family.compute_mean(margins)
        margins += (
            weights
            * (fitted - family.encode_targets(block.labels))
            / (diagonals - weights * family.compute_variance(fitted))
        )
        return {"square": _compute_squared_errors(family, block, margins) @ weights}

    return offsets, candidate_fits.sum_over_rows(VALIDATION, sum_block)["square"] / moments.weight
