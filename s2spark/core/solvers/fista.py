"""Greedy FISTA for a batch of fits: full momentum, with a restart when the momentum opposes descent."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.solvers.objective import ElasticNet, SmoothLoss, Solution, compute_optimality_gaps
from s2spark.core.solvers.proximal import ProximalOperator

_CHECK_INTERVAL = 20  # the number of iterations between optimality checks
_FLOAT32_GAP = 1e-7  # the optimality gap above which float32 precision suffices


def run_fista(
    smooth: SmoothLoss,
    penalty: ElasticNet,
    start: Solution,
    tol: float,
    max_iter: int,
    break_even_iterations: Callable[[Array], Array],
) -> Solution:
    """Return the solution once each fit converges, or is predicted to need over `break_even_iterations` more."""
    active = np.arange(len(start.points))
    solution = start.take(active)
    majorant = smooth.build_majorant()
    points = lookahead = solution.points
    float32_loss = smooth.to_float32()
    while len(active):
        if float32_loss and np.median(solution.gaps[active]) < _FLOAT32_GAP:
            float32_loss = None
        iteration_count = min(_CHECK_INTERVAL, max_iter - int(solution.iterations[active].max()))
        dtype = np.float32 if float32_loss else np.float64
        proximal = ProximalOperator(majorant, penalty, dtype)
        points, lookahead = _run_iterations(
            float32_loss or smooth, proximal, iteration_count, points.astype(dtype), lookahead.astype(dtype)
        )
        points = points.astype(float, copy=False)
        values, gradients = smooth.evaluate(points)
        values += penalty.evaluate(points)
        previous_gaps = solution.gaps[active]
        gaps = compute_optimality_gaps(
            smooth, penalty, points, values, penalty.compute_subgradients(points, gradients)
        )
        iterations = solution.iterations[active] + iteration_count
        solution.put(active, Solution(points, values, gaps, iterations))
        is_worthwhile = _estimate_remaining_iterations(previous_gaps, gaps, tol) < break_even_iterations(
            points
        )
        running = np.flatnonzero((gaps > tol) & (iterations < max_iter) & is_worthwhile)
        if len(running) < len(active):
            active = active[running]
            smooth = smooth.take(running)
            penalty = penalty.take(running)
            majorant = majorant.take(running)
            float32_loss = float32_loss and float32_loss.take(running)
            points, lookahead = points[running], lookahead[running]
    return solution


def _run_iterations(
    smooth: SmoothLoss, proximal: ProximalOperator, iteration_count: int, points: Array, lookahead: Array
) -> tuple[Array, Array]:
    for _ in range(iteration_count):
        next_points = proximal.take_step(lookahead, smooth.compute_gradients(lookahead), points)
        steps = np.subtract(next_points, points, out=points)
        lookahead -= next_points
        # Reset the momentum where it is not a descent direction, by one multiplication with `is_descent`.
        is_descent = proximal.compute_inner_products(lookahead, steps) <= 0
        np.multiply(steps, is_descent[:, None].astype(steps.dtype), out=lookahead)
        lookahead += next_points
        points = next_points
    return points, lookahead


def _estimate_remaining_iterations(previous_gaps: Array, gaps: Array, tol: float) -> Array:
    """Return the iterations to reach `tol` at the last interval's rate, or 0 if `previous_gaps` is infinite."""
    with np.errstate(divide="ignore", invalid="ignore"):
        log_decreases = np.log(previous_gaps / gaps).clip(min=0.0)
        return _CHECK_INTERVAL * np.log(gaps / tol) / log_decreases
