"""The solvers' loss interface, the elastic net penalty, and the convergence criterion."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from s2spark.core.arrays import EPSILON, Array
from s2spark.core.solvers.majorant import Majorant
from s2spark.core.solvers.psd import Hessian


class SmoothLoss(ABC):
    """One smooth convex function per fit. `points` has shape (fits, coordinates), and `fits` holds row indices."""

    null_values: Array  # each fit's objective value at the intercept-only model
    scales: Array  # the approximate square root of each Hessian's diagonal
    rank: int  # a gradient costs about as much as two products with this many rows
    relative_noise = EPSILON  # the relative rounding error of a loss value
    can_diverge = False  # whether the unpenalized function may have no minimizer

    @abstractmethod
    def take(self, fits: Array) -> SmoothLoss: ...

    @abstractmethod
    def evaluate(self, points: Array) -> tuple[Array, Array]:
        """Return the values and the gradients at `points`."""

    def compute_gradients(self, points: Array) -> Array:
        return self.evaluate(points)[1]

    def to_float32(self) -> SmoothLoss | None:
        """Return a float32 copy, whose gradients are twice as fast and accurate to six digits, or None."""
        return None

    def build_majorant(self) -> Majorant:
        """Return an upper bound on each Hessian. L-BFGS needs neither this nor `compute_hessian`."""
        raise NotImplementedError

    def compute_hessian(self, fit: int, point: Array, support: Array) -> Hessian:
        """Return the Hessian of function `fit` at `point`, restricted to the coordinates `support`."""
        raise NotImplementedError


@dataclass(frozen=True)
class ElasticNet:
    """The penalty λ1 ‖β‖₁ + λ2 ‖β‖₂² of each fit. β is a point's first `coefficient_count` coordinates."""

    lambda1: Array
    lambda2: Array
    coefficient_count: int

    def take(self, fits: Array) -> ElasticNet:
        return ElasticNet(self.lambda1[fits], self.lambda2[fits], self.coefficient_count)

    def expand_lambdas(self, size: int) -> tuple[Array, Array]:
        """Return λ1 and λ2 with shape (fits, `size`), which are 0 for the intercepts."""
        is_penalized = np.arange(size) < self.coefficient_count
        return np.outer(self.lambda1, is_penalized), np.outer(self.lambda2, is_penalized)

    def evaluate(self, points: Array) -> Array:
        coefficients = points[:, : self.coefficient_count]
        return self.lambda2 * dot_rows(coefficients, coefficients) + (
            self.lambda1 * np.abs(coefficients).sum(1) if self.lambda1.any() else 0
        )

    def is_zero(self) -> Array:
        return (self.lambda1 == 0) & (self.lambda2 == 0)

    def compute_subgradients(self, points: Array, gradients: Array) -> Array:
        """Return the minimum-norm subgradient of loss plus penalty, which is 0 exactly at the optimum."""
        subgradients = (2 * self.lambda2[:, None]).astype(points.dtype) * points
        subgradients += gradients
        if self.lambda1.any():
            # The L1 term is λ1 sign(β), or at β = 0 the value in [−λ1, λ1] that best cancels the gradient.
            with np.errstate(over="ignore"):
                l1_terms = points * np.finfo(points.dtype).max
            l1_terms -= subgradients
            bound = self.lambda1[:, None].astype(points.dtype)
            np.maximum(l1_terms, -bound, out=l1_terms)
            np.minimum(l1_terms, bound, out=l1_terms)
            subgradients += l1_terms
        subgradients[:, self.coefficient_count :] = gradients[:, self.coefficient_count :]
        return subgradients


@dataclass
class Solution:
    """The current iterate of each fit. `values` include the penalty; a fit has converged when `gaps` ≤ tol."""

    points: Array
    values: Array
    gaps: Array
    iterations: Array

    @classmethod
    def from_start(cls, points: Array) -> Solution:
        fit_count = len(points)
        return cls(
            points.copy(), np.full(fit_count, np.inf), np.full(fit_count, np.inf), np.zeros(fit_count, int)
        )

    def take(self, fits: Array) -> Solution:
        return Solution(self.points[fits], self.values[fits], self.gaps[fits], self.iterations[fits])

    def put(self, fits: Array, subset: Solution) -> None:
        self.points[fits], self.values[fits] = subset.points, subset.values
        self.gaps[fits], self.iterations[fits] = subset.gaps, subset.iterations


def dot_rows(left: Array, right: Array) -> Array:
    return np.einsum("ij,ij->i", left, right)


def is_in_float32_range(smooth: SmoothLoss) -> bool:
    """Return whether the scales of `smooth` are moderate enough that their products fit in float32."""
    sizes = np.append(smooth.scales, np.sqrt(smooth.null_values))
    return bool(((sizes == 0) | ((sizes > 1e-6) & (sizes < 1e6))).all())


def compute_magnitudes(smooth: SmoothLoss, points: Array) -> Array:
    """Return the total magnitude of the terms in each linear predictor, which determines its rounding error."""
    return dot_rows(smooth.scales, np.abs(points)) + np.sqrt(smooth.null_values)


def compute_optimality_gaps(
    smooth: SmoothLoss, penalty: ElasticNet, points: Array, values: Array, subgradients: Array
) -> Array:
    """Return an upper bound on each fit's relative optimality gap.

    With r the minimum-norm subgradient, the bounds are ‖r‖² / 4λ2 and ‖r‖∞ (‖β‖₁ + objective / λ1). If the scaled
    norm of r, which is not a bound, is smaller than both, it is returned instead.
    """
    residuals, values = np.abs(subgradients), np.abs(values)  # Newton's quadratic model can be negative
    residuals -= 16 * EPSILON * compute_magnitudes(smooth, points)[:, None] * smooth.scales
    max_residuals = np.maximum(residuals, 0, out=residuals).max(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        ridge_bound = dot_rows(residuals, residuals) / (4 * penalty.lambda2)
        lasso_bound = max_residuals * (np.abs(points).sum(1) + values / penalty.lambda1)
        residuals /= smooth.scales
        stationarity = np.fmax.reduce(residuals, 1) / np.sqrt(smooth.null_values)
        bound = np.fmin(np.fmin(ridge_bound, lasso_bound) / values, stationarity)
    return np.where(max_residuals == 0, 0.0, bound)
