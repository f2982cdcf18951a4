"""Low-precision classification paths on few rows, by ADMM in graph form (Parikh and Boyd, 2014).

ADMM alternates between the proximal steps of the loss in η and of the L1 penalty in β, and a ridge regression that
restores η = Zβ + b. One SVD of Z solves that regression for every fold and penalty, so the iteration count depends
little on the features' correlations. Arrays have shape (folds, outputs, rows or features), in single precision.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.arrays import EPSILON, Array, compute_softmax, group_indices, multiply_stacked
from s2spark.core.data.blocks import Block, to_dense
from s2spark.core.objective.families import Family
from s2spark.core.objective.scaling import Fold
from s2spark.core.objective.settings import Penalties
from s2spark.core.solvers.objective import ElasticNet, Solution

_RELAXATION = 1.8
_ROUND_ITERATIONS = 4  # the iteration count between convergence checks and updates of ρ
_MAX_RATE = 0.99  # a cap on the estimated convergence rate, which rounding error can raise to 1
_SPACING_TOLERANCE = 1e-6  # the rounding error of a difference between the logarithms of penalties
_MAX_LOGIT_STEP = 2.0  # Newton's method on the cross-entropy can diverge with longer steps.
_MIN_LOGIT = -30.0  # relative to a row's maximum logit, so that no float32 product is subnormal
_MIN_COEFFICIENT = 0.05  # the floor of the mean nonzero |β|, which determines the penalty's ρ
_MIN_LABEL_ERROR = 1e-6  # the floor of the mean |y − probability|, which determines the loss's ρ


@dataclass(frozen=True)
class _Iterate:
    logits: Array
    coefficients: Array
    loss_gradients: Array  # the dual variables of `logits`
    l1_subgradients: Array  # the dual variables of `coefficients`

    def scale_duals(self, factor: float) -> _Iterate:
        return replace(
            self, loss_gradients=factor * self.loss_gradients, l1_subgradients=factor * self.l1_subgradients
        )

    def extrapolate(self, previous: _Iterate) -> _Iterate:
        """Return the iterate with the primal variables advanced by their change since `previous`, on the support."""
        coefficients = np.where(self.coefficients != 0, 2 * self.coefficients - previous.coefficients, 0)
        return replace(self, logits=2 * self.logits - previous.logits, coefficients=coefficients)


@dataclass(frozen=True)
class _PathPoint:
    """A solved penalty."""

    log_lambdas: Array  # the logarithms of λ1 and λ2
    dual_scale: float  # λ1, or for ridge √λ2, to which the dual variables are approximately proportional
    iterate: _Iterate


@dataclass(frozen=True)
class _StepSizes:
    """The parameters of one round of iterations."""

    loss_rho: float
    l1_rho: float  # 0 for ridge
    threshold: float  # the soft threshold on the coefficients, λ1 / `l1_rho`
    ridge: float  # the penalty of the ridge regression, `l1_rho` + 2 λ2

    @classmethod
    def from_iterate(cls, iterate: _Iterate, lambda1: float, lambda2: float) -> _StepSizes:
        """Return each ρ as an estimate of its term's curvature: for the loss, the mean weighted |y − probability|."""
        coefficients, row_count = iterate.coefficients, iterate.logits.shape[2]
        loss_rho = max(float(abs(iterate.loss_gradients).mean()), _MIN_LABEL_ERROR / row_count)
        mean_coefficient = float(abs(coefficients).sum() / max(np.count_nonzero(coefficients), 1))
        threshold = max(mean_coefficient, _MIN_COEFFICIENT)
        return cls(loss_rho, lambda1 / threshold, threshold, lambda1 / threshold + 2 * lambda2)


def solve_admm_paths(
    block: Block,
    family: Family,
    folds: Mapping[int, Fold],
    penalties: Penalties,
    held_out: Array,
    tol: float,
    max_iter: int,
) -> Solution:
    """Return the solution of each fit, with points as in `RowLoss` and the estimated RMS logit errors as gaps.

    Fit i has the i-th `penalties` and trains on the rows of `block` outside the fold held_out[i]. The features must be
    standardized, and the model must have an intercept. The folds of a penalty share one error estimate.
    """
    problem = _GraphProblem(block, family, folds)
    penalty = ElasticNet(penalties.lambda1, penalties.lambda2, family.outputs * block.feature_count)
    solution = Solution.from_start(np.zeros((len(held_out), penalty.coefficient_count + family.outputs)))
    fold_positions = (held_out[:, None] == list(folds)).argmax(1)
    for path in group_indices(penalties.assign_path_ids()):
        solved: list[_PathPoint] = []
        for indices in group_indices(-penalties.lambda1[path], -penalties.lambda2[path]):
            fits = path[indices]
            lambda1, lambda2 = float(penalties.lambda1[fits[0]]), float(penalties.lambda2[fits[0]])
            log_lambdas = np.log(np.maximum([lambda1, lambda2], EPSILON))
            dual_scale = lambda1 or lambda2**0.5
            start = (
                _predict_start(solved, log_lambdas, dual_scale) if solved else problem.build_null_iterate()
            )
            iterate, fold_solutions = problem.solve(start, lambda1, lambda2, tol, max_iter)
            solved.append(_PathPoint(log_lambdas, dual_scale, iterate))
            solution.put(fits, fold_solutions.take(fold_positions[fits]))
    solution.values += penalty.evaluate(solution.points)
    return solution


def _predict_start(solved: list[_PathPoint], log_lambdas: Array, dual_scale: float) -> _Iterate:
    """Return the nearest of `solved`, extrapolated if it and another are evenly spaced up to `log_lambdas`."""
    nearest = min(solved, key=lambda point: float(abs(point.log_lambdas - log_lambdas).sum()))
    start = nearest.iterate.scale_duals(dual_scale / nearest.dual_scale)
    for point in solved:
        if abs(point.log_lambdas + log_lambdas - 2 * nearest.log_lambdas).max() < _SPACING_TOLERANCE:
            return start.extrapolate(point.iterate)
    return start


class _GraphProblem:
    """The rows of all folds. A held-out row has weight 0 in its fold, so all folds share the SVD."""

    def __init__(self, block: Block, family: Family, folds: Mapping[int, Fold]) -> None:
        rows = to_dense(block.features)
        center = rows.mean(0)
        left, self._singular_values, self._right = (
            factor.astype(np.float32) for factor in np.linalg.svd(rows - center, full_matrices=False)
        )
        self._left, self._family = np.ascontiguousarray(left.T), family
        weights = [np.where(block.folds != index, block.weights, 0) for index in folds]
        self._weights = (weights / np.sum(weights, 1, keepdims=True)).astype(np.float32)[:, None]
        self._targets = family.encode_targets(block.labels).astype(np.float32)
        self._weighted_targets = self._weights * self._targets
        self._null_intercepts = np.array([fold.null.intercepts for fold in folds.values()])
        self._center_offsets = np.array([fold.center - center for fold in folds.values()])

    def build_null_iterate(self) -> _Iterate:
        logits = np.repeat(self._null_intercepts[..., None], self._left.shape[1], 2).astype(np.float32)
        gradients = self._weights * self._compute_probabilities(logits) - self._weighted_targets
        projections = multiply_stacked(gradients, self._left.T) * self._singular_values
        subgradients = multiply_stacked(-projections, self._right)
        return _Iterate(logits, np.zeros_like(subgradients), gradients, subgradients)

    def solve(
        self, iterate: _Iterate, lambda1: float, lambda2: float, tol: float, max_iter: int
    ) -> tuple[_Iterate, Solution]:
        """Return the last iterate from the start `iterate`, and each fold's solution with its unpenalized loss."""
        error, iterations = np.inf, 0
        # The first round's residuals decrease faster than later ones, so they would underestimate the error.
        while (error > tol or iterations == _ROUND_ITERATIONS) and iterations < max_iter:
            iteration_count = min(_ROUND_ITERATIONS, max_iter - iterations)
            iterate, residuals = self._run_round(iterate, lambda1, lambda2, iteration_count)
            iterations += iteration_count
            # The residuals decrease geometrically, so their remaining sum estimates the distance to the optimum.
            rate = (residuals[-1] / (residuals[-3] or 1)) ** 0.5 if len(residuals) > 2 else 1.0
            error = residuals[-1] / (1 - min(rate, _MAX_RATE))
        projections = self._project_coefficients(iterate.coefficients)
        intercepts = iterate.logits.mean(2)
        logits = multiply_stacked(projections, self._left) + intercepts[..., None]
        losses = (self._family.evaluate(self._targets, logits)[0] * self._weights).sum((1, 2), dtype=float)
        offsets = intercepts + np.einsum("fkp,fp->fk", iterate.coefficients, self._center_offsets)
        points = np.hstack([iterate.coefficients.reshape(len(losses), -1), offsets - self._null_intercepts])
        return iterate, Solution(
            points, losses, np.full(len(losses), error), np.full(len(losses), iterations)
        )

    def _run_round(
        self, start: _Iterate, lambda1: float, lambda2: float, iteration_count: int
    ) -> tuple[_Iterate, list[float]]:
        """Return the iterate after `iteration_count` iterations, and each one's RMS residual in logit units."""
        sizes = _StepSizes.from_iterate(start, lambda1, lambda2)
        logits, coefficients = start.logits, start.coefficients
        logit_duals = start.loss_gradients / sizes.loss_rho
        l1_duals = start.l1_subgradients.clip(-lambda1, lambda1) / (sizes.l1_rho or 1)
        residuals = []
        for _ in range(iteration_count):
            prior_means = (coefficients - l1_duals) * (sizes.l1_rho / sizes.ridge) if lambda1 else None
            steps, updates = self._fit_ridge(logits - logit_duals, prior_means, sizes.ridge / sizes.loss_rho)
            steps -= logits
            squared_residual = float(np.vdot(steps, steps))
            logit_duals += _RELAXATION * steps
            corrections = self._compute_newton_steps(logits, logit_duals, sizes.loss_rho)
            logits = logits + corrections
            logit_duals -= corrections
            if prior_means is not None:
                steps = multiply_stacked(updates, self._right) + prior_means - coefficients
                squared_residual += sizes.l1_rho / sizes.loss_rho * float(np.vdot(steps, steps))
                coefficients = coefficients + _RELAXATION * steps + l1_duals
                l1_duals = coefficients.clip(-sizes.threshold, sizes.threshold)
                coefficients -= l1_duals
            residuals.append((squared_residual / logits.size) ** 0.5)
        if not lambda1:
            coefficients = multiply_stacked(updates, self._right)
        duals = sizes.loss_rho * logit_duals, sizes.l1_rho * l1_duals
        return _Iterate(logits, coefficients, *duals), residuals

    def _fit_ridge(self, responses: Array, prior_means: Array | None, ridge: float) -> tuple[Array, Array]:
        """Return the fitted `responses`, and β − `prior_means` in the basis of the right singular vectors."""
        singular_values, intercepts = self._singular_values, responses.mean(2, keepdims=True)
        prior_fit = 0 if prior_means is None else self._project_coefficients(prior_means)
        updates = multiply_stacked(responses - intercepts, self._left.T) - prior_fit
        updates *= singular_values / (singular_values**2 + ridge)
        return multiply_stacked(prior_fit + updates * singular_values, self._left) + intercepts, updates

    def _project_coefficients(self, coefficients: Array) -> Array:
        """Return Zβ for `coefficients` β, in the basis of the left singular vectors."""
        return np.asarray(multiply_stacked(coefficients, self._right.T) * self._singular_values)

    def _compute_newton_steps(self, logits: Array, offsets: Array, rho: float) -> Array:
        """Return one Newton step from `logits` on the loss plus ρ/2 ‖η − `logits` − `offsets`‖², for each row."""
        probabilities = self._compute_probabilities(logits)
        weighted = self._weights * probabilities
        steps = rho * offsets - weighted + self._weighted_targets
        if self._family.outputs == 1:
            steps /= weighted * (1 - probabilities) + rho
        else:
            # The Hessian is diagonal minus rank one, so the Sherman–Morrison formula inverts it.
            inverses = 1 / (weighted + rho)
            steps *= inverses
            denominators = rho * (probabilities * inverses).sum(1, keepdims=True)
            steps += weighted * inverses * ((probabilities * steps).sum(1, keepdims=True) / denominators)
        steps /= np.maximum(abs(steps).max(1, keepdims=True) / _MAX_LOGIT_STEP, 1)
        return np.asarray(steps)

    def _compute_probabilities(self, logits: Array) -> Array:
        if self._family.outputs == 1:
            return self._family.compute_mean(logits.clip(_MIN_LOGIT, -_MIN_LOGIT))
        return compute_softmax(logits, _MIN_LOGIT)
