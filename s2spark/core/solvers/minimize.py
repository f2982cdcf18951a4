"""The in-memory solver: FISTA while it is the cheaper method, then active-set Newton steps."""

from __future__ import annotations

from functools import partial

import numpy as np

from s2spark.core.arrays import Array, group_indices
from s2spark.core.solvers.active_set import ActiveSet
from s2spark.core.solvers.fista import run_fista
from s2spark.core.solvers.line_search import run_descent
from s2spark.core.solvers.majorant import ELEMENTWISE_COST
from s2spark.core.solvers.objective import ElasticNet, SmoothLoss, Solution, compute_optimality_gaps

# Approximate costs, in floating-point operations. They affect only speed.
_ITERATION_OVERHEAD = 1e6  # the interpreter's overhead per FISTA iteration of a batch
_STEP_OVERHEAD = 3e6  # the interpreter's overhead per Newton step of one fit
_WARM_START_OVERHEAD = 2e7
_EXACT_STEPS = 6


def minimize(
    smooth: SmoothLoss,
    penalty: ElasticNet,
    start: Array,
    path_ids: Array,
    tol: float,
    max_iter: int,
    use_fista: bool = True,
) -> Solution:
    """Return the minimizers of loss plus penalty. Fits with equal `path_ids` warm-start each other."""
    solution = Solution.from_start(start)
    losses, gradients = smooth.evaluate(start)
    solution.values = losses + penalty.evaluate(start)
    solution.gaps = compute_optimality_gaps(
        smooth, penalty, start, solution.values, penalty.compute_subgradients(start, gradients)
    )
    if use_fista and len(fits := np.flatnonzero((solution.gaps > tol) & ~penalty.is_zero())):
        budget = (max_iter + 1) // 2  # the other half of `max_iter` is reserved for Newton steps
        initial = Solution.from_start(start[fits])
        result = run_fista(
            smooth.take(fits),
            penalty.take(fits),
            initial,
            tol,
            budget,
            partial(_estimate_break_even_iterations, smooth),
        )
        # Momentum can increase the objective, so only improved or converged results are kept.
        is_better = (result.values <= solution.values[fits]) | (result.gaps <= tol)
        solution.put(fits[is_better], result.take(is_better))
    # If a Newton step costs less than `_WARM_START_OVERHEAD`, distinct `path_ids` disable warm starts.
    if _estimate_step_costs(smooth, solution.points).max() < _WARM_START_OVERHEAD:
        path_ids = np.arange(len(start))
    for fits, previous in _schedule_path_steps(penalty, path_ids, solution.gaps > tol):
        batch_loss, batch_penalty, batch = smooth.take(fits), penalty.take(fits), solution.take(fits)
        if (previous != fits).any():
            neighbors = solution.points[previous]
            is_better = batch_loss.evaluate(neighbors)[0] + batch_penalty.evaluate(neighbors) < batch.values
            batch.points[is_better] = neighbors[is_better]
        solution.put(fits, run_descent(ActiveSet(batch_loss, batch_penalty), batch, tol, max_iter))
    return solution


def _estimate_step_costs(smooth: SmoothLoss, points: Array) -> Array:
    support_sizes = np.count_nonzero(points, axis=1).astype(float)
    order = np.minimum(support_sizes, 2 * smooth.rank)
    return order * support_sizes * smooth.rank + order**3 / 3 + _STEP_OVERHEAD


def _estimate_break_even_iterations(smooth: SmoothLoss, points: Array) -> Array:
    """Return the number of FISTA iterations that cost as much as finishing with exact steps."""
    fit_count, size = points.shape
    iteration_cost = size * (4 * smooth.rank + ELEMENTWISE_COST) + _ITERATION_OVERHEAD / fit_count
    return _EXACT_STEPS * _estimate_step_costs(smooth, points) / iteration_cost


def _schedule_path_steps(
    penalty: ElasticNet, path_ids: Array, unfinished: Array
) -> list[tuple[Array, Array]]:
    """Return batches of (unfinished fits, their predecessors on the path), with at most one fit per path."""
    order = np.lexsort((-penalty.lambda2, -penalty.lambda1, path_ids))
    follows = np.append(False, np.diff(path_ids[order]) == 0)
    previous = np.where(follows, np.roll(order, 1), order)[unfinished[order]]
    order = order[unfinished[order]]
    path_positions = np.arange(len(order)) - np.searchsorted(path_ids[order], path_ids[order])
    return [(order[batch], previous[batch]) for batch in group_indices(path_positions)]
