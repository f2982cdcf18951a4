"""The state and the stopping rule that `PassNewton` and `MomentNewton` share."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Callable

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.data.training import UNLABELED, Sums
from s2spark.core.objective.row_loss import RowLoss
from s2spark.core.solvers.line_search import DescentMethod
from s2spark.core.solvers.objective import ElasticNet

_HISTORY_SIZE = 6
_GAIN_RATIO_GROWTH = 4  # the factor by which the ratio of successive gains may grow in one step


class ProximalNewton(DescentMethod):
    """Proximal Newton steps with an approximate Hessian, which affects the steps but not the optimum.

    A step's gain is its predicted decrease of the objective, relative to the objective.
    """

    smooth: RowLoss
    predicts_gaps = True

    def __init__(self, smooth: RowLoss, penalty: ElasticNet, initial_gain: float) -> None:
        super().__init__(smooth, penalty)
        fit_count, output_count = smooth.penalties.size, smooth.family.outputs
        self._losses, self._last_gains = np.zeros(fit_count), np.full(fit_count, initial_gain)
        self._unlabeled_curvatures = np.zeros((fit_count, output_count, output_count))
        self._secant_pairs: list[deque[tuple[Array, Array]]] = [
            deque(maxlen=_HISTORY_SIZE) for _ in range(fit_count)
        ]

    def evaluate(self, fits: Array, points: Array) -> tuple[Array, Array]:
        loss = self.smooth.take(fits)
        sums = self._run_pass(fits, loss, points)
        if UNLABELED in sums:
            self._unlabeled_curvatures[fits[loss.penalties.gamma1 > 0]] = sums[UNLABELED]["curvatures"]
        values, gradients = loss.apply_chain_rule(sums)
        self._losses[fits] = values
        return values, gradients

    def propose_steps(self, fits: Array, points: Array, gradients: Array, subgradients: Array) -> Array:
        states = zip(fits, points, gradients, subgradients, strict=True)
        return np.stack([self._compute_step(*state) for state in states])

    def predict_gaps(self, fits: Array, gains: Array) -> Array:
        ratios = _GAIN_RATIO_GROWTH * gains / np.maximum(self._last_gains[fits], 1e-300)
        gaps = self._extrapolate_gains(fits, gains, ratios)
        self._last_gains[fits] = gains
        return np.where(self.penalty.is_zero()[fits], np.inf, gaps)

    @abstractmethod
    def _run_pass(self, fits: Array, loss: RowLoss, points: Array) -> dict[str, Sums]:
        """Return the sums of `loss`, which holds only `fits`, and store their curvature terms."""

    @abstractmethod
    def _compute_step(self, fit: int, point: Array, gradient: Array, subgradient: Array) -> Array:
        """Return the step from `point` to the minimizer of the quadratic model plus the penalty."""

    @abstractmethod
    def _extrapolate_gains(self, fits: Array, gains: Array, ratios: Array) -> Array:
        """Return the gaps that remain after `gains`, given the expected `ratios` of the next gains to them."""

    def _compute_bfgs_terms(self, fit: int, multiply: Callable[[Array], Array]) -> tuple[Array, Array]:
        """Return the vectors v and signs of the BFGS correction Σ sign · v vᵀ to the Hessian `multiply`."""
        vectors, signs = np.empty((0, self.smooth.scales.shape[1])), np.empty(0)
        for step, change in self._secant_pairs[fit]:
            product = multiply(step) + (signs * (vectors @ step)) @ vectors
            if step @ product > 0:
                added, removed = change / np.sqrt(step @ change), product / np.sqrt(step @ product)
                vectors, signs = np.vstack([vectors, added, removed]), np.append(signs, [1.0, -1.0])
        return vectors, signs
