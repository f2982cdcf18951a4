"""Proximal Newton steps for multinomial fits whose Hessian is too large to sum in a pass.

If every row had the mean curvature C, the Hessian would be C ⊗ S, with S the first pass's second moments. A row's
curvature depends only on its predictors, so each pass also sums the exact Hessian along those few directions, and
BFGS corrects the remainder.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.data.training import LABELED, Sums
from s2spark.core.fitting.least_squares import build_labeled_term
from s2spark.core.fitting.newton import ProximalNewton
from s2spark.core.objective.row_loss import RowLoss
from s2spark.core.solvers.lbfgs import run_lbfgs
from s2spark.core.solvers.objective import ElasticNet, SmoothLoss, compute_optimality_gaps, dot_rows

_MODEL_TOLERANCE = 1e-3  # the quadratic model's tolerance, relative to the fit's current optimality gap
_MAX_SECANT_CURVATURE = 0.03  # secant pairs with more curvature, relative to the loss, are too inaccurate
_MODEL_ITERATIONS = 300


class MomentNewton(ProximalNewton):
    def __init__(self, smooth: RowLoss, penalty: ElasticNet) -> None:
        super().__init__(smooth, penalty, initial_gain=0.0)
        fit_count, output_count = smooth.penalties.size, smooth.family.outputs
        self._predictor_hessians = np.zeros(
            (fit_count, output_count, output_count + 1, output_count, output_count + 1)
        )
        self._second_moments: dict[int, Array] = {}  # the second-moment matrix of each fold

    def record_steps(self, fits: Array, steps: Array, gradient_changes: Array) -> None:
        for fit, step, change in zip(fits, steps, gradient_changes, strict=True):
            if 0 < step @ change < _MAX_SECANT_CURVATURE * self._losses[fit]:
                self._secant_pairs[fit].append((step, change))

    def _run_pass(self, fits: Array, loss: RowLoss, points: Array) -> dict[str, Sums]:
        sums = loss.compute_sums(points, (), along_predictors=True)
        self._predictor_hessians[fits] = sums[LABELED]["along predictors"]
        return sums

    def _extrapolate_gains(self, fits: Array, gains: Array, ratios: Array) -> Array:
        # Extrapolate the gains assuming linear convergence.
        return np.where(ratios < 1, gains * ratios, np.inf)

    def _compute_step(self, fit: int, point: Array, gradient: Array, subgradient: Array) -> Array:
        indices = np.array([fit])
        smooth, penalty = self.smooth.take(indices), self.penalty.take(indices)
        multiply = self._build_hessian_operator(fit, smooth, point)
        vectors, signs = self._compute_bfgs_terms(fit, multiply)
        model = _QuadraticModel(
            lambda step: multiply(step) + (signs * (vectors @ step)) @ vectors,
            point,
            self._losses[indices],
            gradient,
            smooth.null_values,
            smooth.scales,
        )
        start = point[None]
        (gap,) = compute_optimality_gaps(
            model, penalty, start, model.loss + penalty.evaluate(start), subgradient[None]
        )
        return run_lbfgs(model, penalty, start, _MODEL_TOLERANCE * gap, _MODEL_ITERATIONS).points[0] - point

    def _build_hessian_operator(self, fit: int, loss: RowLoss, point: Array) -> Callable[[Array], Array]:
        """Return a function that multiplies a step by the fit's approximate Hessian."""
        outputs, size, fold = loss.family.outputs, loss.size, loss.folds[loss.held_out[0]]
        second_moments = self._get_second_moments(loss.held_out[0])
        predictor_hessian = self._predictor_hessians[fit] / fold.labeled.weight

        def split_by_output(vector: Array) -> Array:
            return np.c_[
                vector[:size].reshape(outputs, -1), vector[size:] if loss.has_intercept else np.zeros(outputs)
            ]

        # `directions` maps a row to [predictors, 1], and `regression` projects a step onto `directions`.
        directions = np.vstack(
            [split_by_output(point), np.arange(len(second_moments)) == len(second_moments) - 1]
        )
        directions[:-1, -1] += fold.null.intercepts
        covariances = directions @ second_moments
        predictor_moments, curvature = covariances @ directions.T, predictor_hessian[:, -1, :, -1]
        regression = np.linalg.pinv(predictor_moments, 1e-8, hermitian=True) @ covariances
        excess = predictor_hessian.reshape(outputs * len(predictor_moments), -1) - np.kron(
            curvature, predictor_moments
        )
        axes, axis_weights = fold.compute_unlabeled_term(loss.penalties)
        unlabeled = self._unlabeled_curvatures[fit] / max(loss.data.unlabeled.count, 1)

        def multiply(step: Array) -> Array:
            steps = split_by_output(step)
            products = curvature @ (steps @ second_moments)
            products += (excess @ (steps @ regression.T).ravel()).reshape(outputs, -1) @ regression
            products[:, :-1] += unlabeled @ ((steps[:, :-1] @ axes.T * axis_weights) @ axes)
            return np.append(products[:, :-1], products[:, -1])[: len(step)]

        return multiply

    def _get_second_moments(self, held_out: int) -> Array:
        """Return S for the rows [Z, 1] outside the fold `held_out`."""
        if held_out not in self._second_moments:
            fold = self.smooth.folds[held_out]
            gram = build_labeled_term(self.smooth.data.labeled, held_out, fold).gram.matrix
            self._second_moments[held_out] = np.vstack(
                [np.c_[gram, fold.mean_row], np.append(fold.mean_row, 1.0)]
            )
        return self._second_moments[held_out]


@dataclass
class _QuadraticModel(SmoothLoss):
    """The second-order expansion of one fit's loss around `point`."""

    multiply: Callable[[Array], Array]
    point: Array
    loss: Array
    gradient: Array
    null_values: Array
    scales: Array

    def take(self, fits: Array) -> _QuadraticModel:
        return self

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        steps = points - self.point
        products = self.multiply(steps[0])[None]
        return self.loss + dot_rows(steps, self.gradient + products / 2), self.gradient + products
