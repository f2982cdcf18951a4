"""The backtracking line search that the Newton and quasi-Newton methods share.

Each iteration evaluates the trial points of all active fits at once, because an evaluation may be a Spark job.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from s2spark.core.arrays import EPSILON, Array
from s2spark.core.solvers.objective import (
    ElasticNet,
    SmoothLoss,
    Solution,
    compute_magnitudes,
    compute_optimality_gaps,
    dot_rows,
)

_SUFFICIENT_DECREASE = 1e-4
_MIN_STEP_LENGTH = 1e-9
# The number of consecutive steps that reduce neither the objective nor the gap, after which a fit stops.
_MAX_STALLS = 20


class DescentMethod(ABC):
    """Computes search directions for the fits of `smooth`. Each array argument has one row per index in `fits`."""

    predicts_gaps = False  # whether `predict_gaps` is implemented

    def __init__(self, smooth: SmoothLoss, penalty: ElasticNet) -> None:
        self.smooth, self.penalty = smooth, penalty

    def evaluate(self, fits: Array, points: Array) -> tuple[Array, Array]:
        return self.smooth.take(fits).evaluate(points)

    def compute_optimality_gaps(
        self, fits: Array, points: Array, losses: Array, penalties: Array, subgradients: Array
    ) -> Array:
        """Return the convergence measure that is compared with the tolerance."""
        return compute_optimality_gaps(
            self.smooth.take(fits), self.penalty.take(fits), points, losses + penalties, subgradients
        )

    @abstractmethod
    def propose_steps(self, fits: Array, points: Array, gradients: Array, subgradients: Array) -> Array:
        """Return a full step for each fit, given the minimum-norm `subgradients` of loss plus penalty."""

    def apply_steps(self, fits: Array, points: Array, steps: Array) -> Array:
        """Return the trial points."""
        return points + steps

    def record_steps(self, fits: Array, steps: Array, gradient_changes: Array) -> None:  # noqa: B027
        """Update the curvature estimate from the accepted `steps`."""

    def predict_gaps(self, fits: Array, gains: Array) -> Array:
        """Return the gaps expected after full steps whose predicted relative decreases are `gains`."""
        raise NotImplementedError


@dataclass
class _ActiveFits:
    """The state of the unfinished fits. Finished ones are removed, as indexing wide rows is expensive."""

    fits: Array
    points: Array
    losses: Array
    penalties: Array
    gradients: Array
    steps: Array  # the next trial steps
    step_lengths: Array  # the fractions of the proposed steps, or 1 where a new step is needed
    stall_counts: Array
    min_gaps: Array

    def take(self, mask: Array) -> _ActiveFits:
        return self if mask.all() else _ActiveFits(*(values[mask] for values in vars(self).values()))


def run_descent(method: DescentMethod, start: Solution, tol: float, max_iter: int) -> Solution:
    """Return the solution after iterating `method` from `start` until each fit converges, stalls or hits `max_iter`."""
    smooth, penalty, all_fits = method.smooth, method.penalty, np.arange(len(start.points))
    solution, points, fit_count = start.take(all_fits), start.points.copy(), len(all_fits)
    losses, gradients = method.evaluate(all_fits, points)
    progress = np.zeros_like(points), np.ones(fit_count), np.zeros(fit_count, int), np.full(fit_count, np.inf)
    active = _ActiveFits(all_fits, points, losses, penalty.evaluate(points), gradients, *progress)
    # Step norms detect divergence of unpenalized fits. A fit that diverged in an earlier solver starts as diverged.
    last_step_norms = np.where(np.isinf(start.gaps) & (start.iterations > 0), np.inf, 0.0)
    while True:
        is_running = (active.stall_counts < _MAX_STALLS) & (active.step_lengths >= _MIN_STEP_LENGTH)
        is_running &= solution.iterations[active.fits] < max_iter
        last_step_norms[_update_gaps_and_steps(method, active, is_running, solution, tol)] = 0.0
        is_running &= solution.gaps[active.fits] > tol
        solution.points[active.fits[~is_running]] = active.points[~is_running]
        solution.values[active.fits] = active.losses + active.penalties
        if not len((active := active.take(is_running)).fits):
            break
        solution.iterations[active.fits] += 1
        _try_steps(method, active, last_step_norms)

    # Separable classes without a penalty have no optimum: the gradient tends to 0 but `last_step_norms` does not.
    has_diverged = penalty.is_zero() & (last_step_norms > 100 * np.sqrt(tol * smooth.null_values))
    solution.gaps[has_diverged & smooth.can_diverge] = np.inf
    return solution


def _update_gaps_and_steps(
    method: DescentMethod, active: _ActiveFits, is_running: Array, solution: Solution, tol: float
) -> Array:
    """Update the gaps and steps of the fits that moved, and return those that finish on a predicted gap."""
    rows = np.flatnonzero(has_moved := active.step_lengths == 1)
    updated = active.take(has_moved)
    penalty, values = method.penalty.take(updated.fits), updated.losses + updated.penalties
    subgradients = penalty.compute_subgradients(updated.points, updated.gradients)
    solution.gaps[updated.fits] = gaps = method.compute_optimality_gaps(
        updated.fits, updated.points, updated.losses, updated.penalties, subgradients
    )
    has_improved = gaps < 0.9 * updated.min_gaps
    active.stall_counts[rows[has_improved]], active.min_gaps[rows[has_improved]] = 0, gaps[has_improved]
    if not (unfinished := (gaps > tol) & is_running[rows]).any():
        return rows[:0]
    updated, rows = updated.take(unfinished), rows[unfinished]
    steps = method.propose_steps(
        updated.fits, updated.points, updated.gradients, _select_rows(subgradients, unfinished)
    )
    active.steps[rows] = steps
    if not method.predicts_gaps:
        return rows[:0]
    next_points = updated.points + steps
    decreases = (
        updated.penalties
        - method.penalty.take(updated.fits).evaluate(next_points)
        - dot_rows(updated.gradients, steps)
    )
    predicted_gaps = method.predict_gaps(updated.fits, np.abs(decreases / values[unfinished]))
    # These steps are accepted without a line search, which saves one loss evaluation.
    is_final = predicted_gaps <= tol
    finished_fits = updated.fits[is_final]
    active.points[rows[is_final]], solution.gaps[finished_fits] = (
        next_points[is_final],
        predicted_gaps[is_final],
    )
    active.losses[rows[is_final]] -= decreases[is_final] / 2
    solution.iterations[finished_fits] += 1
    return finished_fits


def _try_steps(method: DescentMethod, active: _ActiveFits, last_step_norms: Array) -> None:
    """Accept the steps that decrease the objective sufficiently, and halve the others."""
    smooth, penalty = method.smooth, method.penalty.take(active.fits)
    trials = method.apply_steps(active.fits, active.points, active.steps)
    (losses, gradients), penalties = method.evaluate(active.fits, trials), penalty.evaluate(trials)
    steps, penalty_decrease = trials - active.points, active.penalties - penalties
    actual_decrease = active.losses - losses + penalty_decrease
    predicted_decrease = penalty_decrease - dot_rows(active.gradients, steps)
    noise = smooth.relative_noise * np.abs(active.losses + active.penalties)
    shortfall = _SUFFICIENT_DECREASE * np.maximum(predicted_decrease, 0) - actual_decrease
    if not (is_accepted := shortfall <= noise).all():
        is_accepted |= (
            shortfall <= 16 * EPSILON * compute_magnitudes(smooth.take(active.fits), active.points) ** 2
        )
    method.record_steps(
        active.fits[is_accepted],
        _select_rows(steps, is_accepted),
        _select_rows(gradients - active.gradients, is_accepted),
    )
    if (is_unpenalized := is_accepted & penalty.is_zero()).any():
        unpenalized_fits = active.fits[is_unpenalized]
        scaled_steps = steps[is_unpenalized] * smooth.scales[unpenalized_fits]
        last_step_norms[unpenalized_fits] = abs(scaled_steps).max(1, initial=0.0)
    trials[~is_accepted] = active.points[~is_accepted]
    gradients[~is_accepted] = active.gradients[~is_accepted]
    active.points, active.gradients = trials, gradients
    active.losses[is_accepted], active.penalties[is_accepted] = losses[is_accepted], penalties[is_accepted]
    stall_counts = np.where(actual_decrease > noise, 0, active.stall_counts + 1)
    active.stall_counts[is_accepted] = stall_counts[is_accepted]
    active.step_lengths = np.where(is_accepted, 1.0, active.step_lengths / 2)
    active.steps[~is_accepted] /= 2


def _select_rows(rows: Array, mask: Array) -> Array:
    return rows if mask.all() else rows[mask]
