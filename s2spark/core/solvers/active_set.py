"""An active-set method: exact Newton steps on the current support, which are insensitive to ill-conditioning."""

from __future__ import annotations

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.solvers.line_search import DescentMethod
from s2spark.core.solvers.psd import Hessian, Solve

_MIN_ENTERING = 16
_MAX_SEQUENTIAL_CROSSINGS = 4


class ActiveSet(DescentMethod):
    """Newton steps that add the coordinates with the largest KKT violations to the support, and keep other signs."""

    def propose_steps(self, fits: Array, points: Array, gradients: Array, subgradients: Array) -> Array:
        lambda1, lambda2 = self.penalty.take(fits).expand_lambdas(points.shape[1])
        steps = np.zeros_like(points)
        for row, fit in enumerate(fits):
            point, subgradient, has_l1 = points[row], subgradients[row], lambda1[row] > 0
            support = _select_support(point, subgradient, has_l1)
            signs = np.where(has_l1, np.sign(np.where(point == 0, -subgradient, point)), 0)
            hessian = self.smooth.compute_hessian(fit, point, support)
            ridge = 2 * lambda2[row, support]
            minimizer = _minimize_in_orthant(
                hessian, ridge, point[support], subgradient[support], signs[support]
            )
            steps[row, support] = minimizer - point[support]
        return steps


def _select_support(point: Array, subgradient: Array, has_l1: Array) -> Array:
    is_active = (point != 0) | ~has_l1
    violators = np.flatnonzero(~is_active & (subgradient != 0))
    max_entering = max(_MIN_ENTERING, int(is_active.sum()))
    is_active[violators[np.argsort(-np.abs(subgradient[violators]))[:max_entering]]] = True
    return np.flatnonzero(is_active)


def _minimize_in_orthant(
    hessian: Hessian, ridge: Array, start: Array, subgradient: Array, signs: Array
) -> Array:
    """Return the quadratic model's minimizer on a face of the orthant `signs`. Its value is below that at `start`."""
    solve = hessian.factorize(ridge)
    target = start - solve(subgradient)
    if np.count_nonzero(signs * target < 0) > _MAX_SEQUENTIAL_CROSSINGS:
        projected = _zero_all_crossings(hessian, ridge, start, subgradient, signs, target)
        step = projected - start
        if (subgradient + (hessian.multiply(step) + ridge * step) / 2) @ step < 0:
            return projected
    return _zero_crossings_sequentially(solve, start, signs, target)


def _zero_all_crossings(
    hessian: Hessian, ridge: Array, start: Array, subgradient: Array, signs: Array, target: Array
) -> Array:
    """Return `target` with all sign-changing coordinates fixed at 0. This is fast, but may increase the model."""
    is_free = np.ones(len(start), bool)
    while (crossing := signs * target < 0).any():
        is_free &= ~crossing
        target, face = np.where(is_free, start, 0), np.flatnonzero(is_free)
        if len(face):
            subgradients = subgradient + hessian.multiply(target - start)
            target[face] -= hessian.restrict(face).factorize(ridge[face])(subgradients[face])
    return target


def _zero_crossings_sequentially(solve: Solve, start: Array, signs: Array, target: Array) -> Array:
    """Return the end of a descent path from `start` toward `target` that fixes each coordinate that reaches 0."""
    current, constraints = start.copy(), _ZeroConstraints(solve, len(start))
    while len(crossing := (signs * target < 0).nonzero()[0]):
        step_fractions = current[crossing] / (current[crossing] - target[crossing])
        first = step_fractions.argmin()
        current += max(step_fractions[first], 0.0) * (target - current)
        constraints.add_constraint(crossing[first], target)
    return target


class _ZeroConstraints:
    """Fixes coordinates at 0 without refactorizing, by extending a Cholesky factor of the inverse Hessian."""

    def __init__(self, solve: Solve, size: int) -> None:
        self._solve, self._count = solve, 0
        self._factor, self._is_fixed = np.empty((16, size)), np.zeros(size, bool)

    def add_constraint(self, coordinate: int, target: Array) -> None:
        """Update `target` in place to the minimizer whose `coordinate` is also 0."""
        if self._count == len(self._factor):
            self._factor = np.concatenate([self._factor, np.empty_like(self._factor)])
        unit_vector, factor = np.zeros(len(target)), self._factor[: self._count]
        unit_vector[coordinate] = 1.0
        column = self._solve(unit_vector) - factor[:, coordinate] @ factor
        if (pivot := column[coordinate]) > 0:
            target -= column * (target[coordinate] / pivot)
            self._factor[self._count] = column / np.sqrt(pivot)
            self._count += 1
        self._is_fixed[coordinate] = True
        target[self._is_fixed] = 0.0
