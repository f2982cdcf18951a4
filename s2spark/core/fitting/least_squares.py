"""The linear s2net as a quadratic in β, which moments or a few rows determine without another pass."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from s2spark.core.arrays import Array, group_indices
from s2spark.core.data.blocks import to_dense
from s2spark.core.data.training import RoleRows
from s2spark.core.limits import GRAM_FEATURES
from s2spark.core.objective.families import Gaussian
from s2spark.core.objective.scaling import Fold
from s2spark.core.objective.settings import Penalties, Settings
from s2spark.core.solvers.minimize import minimize
from s2spark.core.solvers.objective import ElasticNet, Solution
from s2spark.core.solvers.psd import Dense, LowRank, Psd, build_gram
from s2spark.core.solvers.quadratic import Quadratic


class LabeledTerm(NamedTuple):
    gram: Psd  # Z_Lᵀ Z_L / n_L
    targets: Array  # the weighted, centered labels; empty if `gram` comes from moments


def build_labeled_term(labeled: RoleRows, held_out: int, fold: Fold) -> LabeledTerm:
    """Return the term of the rows outside the fold `held_out`, from their scatter matrix if they have one."""
    if labeled.has_scatter:
        moments = labeled.merge_moments(held_out, scatter=True)
        assert moments.scatter is not None
        covariance = Dense(moments.scatter[:-1, :-1] / moments.weight)
        gram = covariance.add_gram(fold.mean_row[None]) if fold.mean_row.any() else covariance
        return LabeledTerm(gram, np.empty(0))
    assert labeled.block is not None
    block = labeled.block.take(labeled.block.folds != held_out)
    weights = block.weights / block.weights.sum()
    rows = to_dense(block.features) - fold.center
    # Recenter, because rounding error in `fold.center` would increase the rank.
    rows -= weights @ rows - fold.mean_row
    rows *= np.sqrt(weights)[:, None]
    targets = (block.labels - fold.null.intercepts[0]) * np.sqrt(weights)
    return LabeledTerm(LowRank(rows) if labeled.feature_count > GRAM_FEATURES else build_gram(rows), targets)


def solve_least_squares(
    labeled: LabeledTerm, fold: Fold, penalties: Penalties, settings: Settings
) -> Solution:
    """Return the linear s2net's β on `fold`, for each of `penalties`."""
    quadratic = _build_quadratic(labeled.gram, fold, penalties)
    start, feature_count = np.zeros_like(quadratic.linear_terms), len(fold.mean_row)
    # With λ1 = 0 the optimum solves a linear system. That solution is the warm start, so its optimality gap
    # is still checked.
    if len(fits := np.flatnonzero((penalties.lambda1 == 0) & (penalties.lambda2 > 0))):
        ridge = quadratic.take(fits), penalties.take(fits)
        if isinstance(labeled.gram, LowRank):
            start[fits] = _solve_kernel_ridge(*ridge, labeled.gram.rows, labeled.targets)
        else:
            start[fits] = _solve_ridge(*ridge)
    for fit in np.flatnonzero((penalties.lambda1 == 0) & (penalties.lambda2 == 0)).tolist():
        hessian = quadratic.compute_hessian(fit, start[fit], np.arange(feature_count))
        start[fit] = hessian.solve_least_norm(quadratic.linear_terms[fit])
    penalty = ElasticNet(penalties.lambda1, penalties.lambda2, feature_count)
    return minimize(quadratic, penalty, start, penalties.assign_path_ids(), settings.tol, settings.max_iter)


def _build_quadratic(gram: Psd, fold: Fold, penalties: Penalties) -> Quadratic:
    family, gamma1 = Gaussian(), penalties.gamma1[:, None]
    directions, direction_weights = fold.compute_unlabeled_term(penalties)
    linear_terms = np.tile(fold.negative_gradient, (penalties.size, 1))
    if fold.transform is not None and gamma1.any():
        target_residuals = fold.null.targets - fold.compute_unlabeled_intercepts(penalties, family)
        if target_residuals.any():
            linear_terms += gamma1 * target_residuals * fold.transform.compute_mean_rows(penalties)
    return Quadratic.from_terms(
        gram, directions, direction_weights, linear_terms, fold.compute_null_values(penalties, family)
    )


def _solve_ridge(quadratic: Quadratic, penalties: Penalties) -> Array:
    """Return the ridge solutions, with one matrix per (γ1, γ2). Sherman–Morrison adds γ3's multiple of μμᵀ."""
    points, shift = np.empty_like(quadratic.linear_terms), quadratic.directions[-1:].sum(0)
    for fits in group_indices(
        np.where(penalties.gamma2 > 0, penalties.gamma1, 0), np.where(penalties.gamma1, penalties.gamma2, 0)
    ):
        direction_weights, hessian = quadratic.direction_weights[fits[0], :-1], quadratic.shared
        if direction_weights.any():
            hessian = hessian.add_gram(quadratic.directions[:-1] * np.sqrt(direction_weights)[:, None])
        rhs = np.stack(np.broadcast_arrays(quadratic.linear_terms[fits], shift), axis=1)
        base_solutions, responses = (
            Dense(hessian.matrix).solve_for_ridges(2 * penalties.lambda2[fits], rhs).swapaxes(0, 1)
        )
        mean_weight = quadratic.direction_weights[fits, -1:].sum(1)
        points[fits] = (
            base_solutions
            - (mean_weight * (base_solutions @ shift) / (1 + mean_weight * (responses @ shift)))[:, None]
            * responses
        )
    return points


def _solve_kernel_ridge(quadratic: Quadratic, penalties: Penalties, rows: Array, targets: Array) -> Array:
    """Return the ridge solutions by the dual. In the basis V only μ's term is not diagonal; it becomes a row."""
    directions, shift = quadratic.directions[:-1], quadratic.directions[-1:]
    if len(shift):
        rows, targets = np.concatenate([rows, shift]), np.append(targets, 0.0)
    projections = rows @ directions.T
    residuals = rows - projections @ directions if len(directions) else rows
    residual_kernel = residuals @ residuals.T
    ridges = 2 * penalties.lambda2[:, None]
    inverse_curvatures = 1 / (quadratic.direction_weights[:, :-1] + ridges)
    roots = np.c_[
        np.ones((penalties.size, len(rows) - len(shift))), np.sqrt(quadratic.direction_weights[:, -1:])
    ]
    duals = np.empty_like(roots)
    for fits in group_indices(penalties.gamma1, penalties.gamma2, penalties.lambda2):
        kernel = residual_kernel / ridges[fits[0]]
        if len(directions):
            whitened = projections * np.sqrt(inverse_curvatures[fits[0]])
            kernel += whitened @ whitened.T
        for fit in fits:
            solve = Dense(kernel * roots[fit] * roots[fit, :, None]).factorize(1.0, damping=0.0)
            duals[fit] = roots[fit] * solve(targets)
    return (duals @ projections * inverse_curvatures) @ directions + (duals / ridges) @ residuals
