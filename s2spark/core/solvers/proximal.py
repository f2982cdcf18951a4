"""FISTA's proximal step, which minimizes the linearized loss plus a `Majorant` plus the penalty."""

from __future__ import annotations

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.solvers.majorant import Majorant
from s2spark.core.solvers.objective import ElasticNet, dot_rows

_STEP_SCALE = 1.2  # the multiple of the majorant's step size; with full momentum, 4/3 is unstable
_NEWTON_STEPS = 8
_ACCEPTED_ERROR = 0.1  # the tolerance of the inner Newton iteration, relative to the squared step length


class ProximalOperator:
    """The proximal step. It works in `dtype` and in place, as its elementwise operations cost as much as a gradient.

    For the same reason, it multiplies by masks, which is faster than selecting with them.
    """

    def __init__(self, majorant: Majorant, penalty: ElasticNet, dtype: type[np.floating]) -> None:
        steps = _STEP_SCALE / np.maximum(majorant.isotropic_terms, np.finfo(float).tiny ** 0.5)[:, None]
        lambda1, lambda2 = penalty.expand_lambdas(majorant.spikes.shape[1])
        self._steps, self._spikes = steps.astype(dtype), majorant.spikes.astype(dtype)
        self._upper = (steps * lambda1).astype(dtype)
        self._lower = -self._upper
        self._shrinkage = (1 / (1 + 2 * steps * lambda2)).astype(dtype)
        # The low-rank terms' curvatures, relative to the isotropic term.
        self._spike_ratios = (majorant.spike_weights * steps / _STEP_SCALE).astype(dtype)
        self._spike_products = (self._spikes[:, None] * self._spikes).reshape(-1, self._spikes.shape[1]).T

    def take_step(self, start: Array, gradients: Array, sign_guess: Array) -> Array:
        """Return the next points, overwriting `gradients`. `sign_guess` predicts the result's signs."""
        gradients *= -self._steps
        gradients += start
        if not len(self._spikes):
            return self._soft_threshold(gradients, slice(None))
        return self._solve_with_spikes(start, gradients, sign_guess)

    def compute_inner_products(self, left: Array, right: Array) -> Array:
        """Return the row-wise inner products in the majorant's metric."""
        if not len(self._spikes):
            return dot_rows(left, right)
        return dot_rows(left, right) + dot_rows(
            left @ self._spikes.T * self._spike_ratios, right @ self._spikes.T
        )

    def _soft_threshold(self, targets: Array, rows: Array | slice) -> Array:
        lower, upper = self._lower[rows], self._upper[rows]
        clipped = np.maximum(targets, lower)
        np.minimum(clipped, upper, out=clipped)
        targets -= clipped
        targets *= self._shrinkage[rows]
        return targets

    def _solve_with_spikes(self, start: Array, targets: Array, sign_guess: Array) -> Array:
        """Return x = soft_threshold(targets − m · spikes), with multipliers m = spike ratios × spikes · (x − start).

        The equation is linear while x keeps its signs, so Newton's method finds m in one or two steps.
        """
        spikes, spike_count = self._spikes, len(self._spikes)
        rows: Array | slice = slice(None)
        derivatives = (sign_guess != 0) * self._shrinkage
        displacements = (targets - np.copysign(self._upper, sign_guess)) * derivatives - start
        multipliers = np.zeros_like(self._spike_ratios)
        residuals = displacements @ spikes.T * self._spike_ratios
        for _ in range(_NEWTON_STEPS):
            spike_ratios = self._spike_ratios[rows]
            jacobians = (derivatives @ self._spike_products).reshape(-1, spike_count, spike_count)
            jacobians *= spike_ratios[:, :, None]
            jacobians += np.eye(spike_count, dtype=jacobians.dtype)
            multipliers[rows] += np.linalg.solve(jacobians, residuals[:, :, None])[:, :, 0]
            trials = self._soft_threshold(targets[rows] - multipliers[rows] @ spikes, rows)
            if isinstance(rows, slice):
                points, rows = trials, np.arange(len(trials))
                displacements = trials - start
            else:
                points[rows], displacements = trials, trials - start[rows]
            residuals = displacements @ spikes.T * spike_ratios - multipliers[rows]
            errors = dot_rows(residuals, residuals / (1 + spike_ratios))
            unconverged = np.flatnonzero(errors > _ACCEPTED_ERROR * dot_rows(displacements, displacements))
            if not len(unconverged):
                break
            rows, residuals = rows[unconverged], residuals[unconverged]
            derivatives = (trials[unconverged] != 0) * self._shrinkage[rows]
        return points
