"""Orthant-wise L-BFGS, for problems whose Hessian is too large to form.

Coordinates are zeroed by multiplying with a mask, because masked assignment is slower on long vectors.
"""

from __future__ import annotations

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.solvers.line_search import DescentMethod, run_descent
from s2spark.core.solvers.objective import ElasticNet, SmoothLoss, Solution, dot_rows

_HISTORY_SIZE, _SHORT_HISTORY_SIZE = 8, 4
_FLOAT32_PENALTY_ERROR = 1e-3  # the relative penalty error above which float32 is accurate enough
# The floor of the penalty's gradient, as a fraction of the largest loss gradient.
_MIN_PENALTY_GRADIENT = 1e-3


def run_lbfgs(
    smooth: SmoothLoss,
    penalty: ElasticNet,
    start: Array,
    tol: float,
    max_iter: int,
    low_precision: bool = False,
) -> Solution:
    """Return the solution. If `low_precision`, `tol` and the gaps are relative errors of the penalty."""
    float32_loss = smooth.to_float32()
    # On sparse rows the two-loop recursion costs as much as the gradients, so `low_precision` uses
    # `_SHORT_HISTORY_SIZE`.
    method = _Lbfgs(
        float32_loss or smooth,
        penalty,
        _SHORT_HISTORY_SIZE if float32_loss and low_precision else _HISTORY_SIZE,
    )
    solution = Solution.from_start(start)
    if float32_loss:
        solution.points = start.astype(np.float32)
        solution = run_descent(method, solution, tol if low_precision else _FLOAT32_PENALTY_ERROR, max_iter)
        solution.points = solution.points.astype(float)
        if low_precision and (solution.gaps <= tol).all():
            return solution
    method.smooth, method.is_low_precision = smooth, low_precision
    return run_descent(method, solution, tol, max_iter)


class _Lbfgs(DescentMethod):
    def __init__(self, smooth: SmoothLoss, penalty: ElasticNet, history_size: int) -> None:
        super().__init__(smooth, penalty)
        diagonals = smooth.scales**2
        diagonals[:, : penalty.coefficient_count] += 2 * penalty.lambda2[:, None]
        self._histories = [
            _History(np.sqrt(diagonal + (diagonal == 0)), history_size) for diagonal in diagonals
        ]
        typical_curvatures = np.quantile(diagonals[:, ::16], 0.75, axis=1)
        self._penalty_gradient_floors = _MIN_PENALTY_GRADIENT**2 * smooth.null_values * typical_curvatures
        self.is_low_precision = True

    def compute_optimality_gaps(
        self, fits: Array, points: Array, losses: Array, penalties: Array, subgradients: Array
    ) -> Array:
        """Return, if `is_low_precision`, the subgradient's norm divided by the penalty gradient's on the support.

        The point is the exact optimum for per-feature penalties that have this relative error.
        """
        if not self.is_low_precision:
            return super().compute_optimality_gaps(fits, points, losses, penalties, subgradients)
        penalty = self.penalty.take(fits)
        support_sizes = np.array(
            [np.count_nonzero(row) for row in points[:, : penalty.coefficient_count] != 0]
        )
        penalty_squares = penalty.lambda1**2 * support_sizes + 4 * penalty.lambda2 * penalties
        squares = dot_rows(subgradients, subgradients)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(
                squares == 0, 0.0, np.sqrt(squares / (penalty_squares + self._penalty_gradient_floors[fits]))
            )

    def apply_steps(self, fits: Array, points: Array, steps: Array) -> Array:
        """Return the trial points, with 0 for each L1-penalized coefficient that would change sign."""
        trials, coefficient_count = points + steps, self.penalty.coefficient_count
        for row in np.flatnonzero(self.penalty.lambda1[fits]):
            trials[row, :coefficient_count] *= (
                trials[row, :coefficient_count] * points[row, :coefficient_count] >= 0
            )
        return trials

    def record_steps(self, fits: Array, steps: Array, gradient_changes: Array) -> None:
        coefficient_count = self.penalty.coefficient_count
        for fit, step, change in zip(fits, steps, gradient_changes, strict=True):
            change[:coefficient_count] += 2 * float(self.penalty.lambda2[fit]) * step[:coefficient_count]
            self._histories[fit].add_pair(step, change)

    def propose_steps(self, fits: Array, points: Array, gradients: Array, subgradients: Array) -> Array:
        steps = np.empty_like(points)
        for fit, point, subgradient, step in zip(fits, points, subgradients, steps, strict=True):
            history, null_value = self._histories[fit], self.smooth.null_values[fit]
            if self.penalty.lambda1[fit]:
                is_active = point != 0
                is_active[self.penalty.coefficient_count :] = True
                step[:] = history.compute_step(subgradient, is_active | (subgradient != 0), null_value)
                # A zero coefficient may become nonzero only if its step opposes `subgradient`.
                step *= is_active | (step * subgradient < 0)
            else:
                step[:] = history.compute_step(subgradient, None, null_value)
        return steps


class _History:
    """One fit's most recent steps and gradient changes.

    They affect only the search direction, so float32 suffices. To stay in its range, coordinates are scaled to a unit
    Hessian diagonal, and each pair to an inner product of 1.
    """

    def __init__(self, roots: Array, size: int) -> None:
        self._roots, self._inverse_roots, self._pair_count = roots, 1 / roots, 0
        self._steps, self._changes = np.zeros((2, size, len(roots)), np.float32)
        self._products = np.eye(size)  # the inner products of each step with the later gradient changes

    def add_pair(self, step: Array, change: Array) -> None:
        if (product := step @ change) > 0:
            slot, norm = self._pair_count % len(self._steps), float(np.sqrt(product))
            scaled_step, scaled_change = step * self._roots, change * self._inverse_roots
            np.multiply(scaled_step, 1 / norm, out=self._steps[slot], casting="same_kind")
            np.multiply(scaled_change, 1 / norm, out=self._changes[slot], casting="same_kind")
            self._products[:, slot] = self._steps @ self._changes[slot]
            self._pair_count += 1

    def compute_step(self, subgradient: Array, is_free: Array | None, null_value: float) -> Array:
        """Return the two-loop recursion's step on the `is_free` coordinates, using cached inner products."""
        scaled = subgradient * self._inverse_roots
        norm = float(np.sqrt(scaled @ scaled))
        if not self._pair_count:  # without curvature pairs, cap the predicted decrease at `null_value`
            return scaled * self._inverse_roots * -min(1.0, float(null_value) / norm**2)
        direction = (scaled * (1 / norm)).astype(np.float32, copy=False)
        history_size = len(self._steps)
        newest_first = (self._pair_count - 1 - np.arange(min(self._pair_count, history_size))) % history_size
        projections, (alphas, corrections) = self._steps @ direction, np.zeros((2, history_size), np.float32)
        for slot in newest_first:
            alphas[slot] = projections[slot] - self._products[slot] @ alphas
        direction -= alphas @ self._changes
        last_change = self._changes[newest_first[0]]
        if is_free is not None:
            direction *= is_free
            last_change = last_change * is_free
        direction *= 1 / (last_change @ last_change or 1.0)
        projections = self._changes @ direction
        for slot in newest_first[::-1]:
            corrections[slot] = alphas[slot] - projections[slot] - corrections @ self._products[:, slot]
        direction += corrections @ self._steps
        return direction * self._inverse_roots * -norm
