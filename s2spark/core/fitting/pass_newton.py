"""Proximal Newton steps for many rows, where each evaluation costs a pass over them.

A pass sums the gradient of every active fit, and the labeled Hessian of a few reference fits. Each other fit
uses the nearest reference fit's Hessian, with a BFGS correction.
"""

from __future__ import annotations

import numpy as np
from scipy.spatial import distance

from s2spark.core.arrays import Array
from s2spark.core.data.training import LABELED, Sums
from s2spark.core.fitting.newton import ProximalNewton
from s2spark.core.objective.row_loss import RowLoss
from s2spark.core.solvers.minimize import minimize
from s2spark.core.solvers.objective import ElasticNet
from s2spark.core.solvers.psd import Dense
from s2spark.core.solvers.quadratic import Quadratic

_INITIAL_REFERENCE_COUNT, _PASSES_TO_DOUBLE = 8, 3
_MAX_HESSIAN_ELEMENTS = 2**23  # the maximum total size of the reference Hessians of one pass
_GAP_SAFETY_FACTOR = 30  # the factor by which an inexact Hessian may underestimate the optimality gap
_MODEL_TOLERANCE = 1e-4  # the tolerance of an inexact quadratic model, relative to the last gain
_MIN_MODEL_TOLERANCE = 1e-3  # the tolerance of an exact quadratic model, relative to `tol`
_MODEL_ITERATIONS = 200
# After a step with a gain below this value, an exact Hessian is reused for one more step.
_REUSE_BELOW_GAIN = 1e-3
# Up to this coefficient count, recomputing the Hessian adds negligible time to a pass.
_REUSE_ABOVE_SIZE = 100
_MAX_APPROXIMATE_FRACTION = 0.01  # a Hessian counts as exact if less of the curvature is approximate


class PassNewton(ProximalNewton):
    """Proximal Newton steps on a full Hessian: summed by a pass, or computed from labeled rows in memory."""

    def __init__(self, smooth: RowLoss, penalty: ElasticNet, tol: float) -> None:
        super().__init__(smooth, penalty, initial_gain=0.1)
        fit_count = smooth.penalties.size
        self._tol, self._pass_count = tol, 0
        self._reference_hessians: dict[int, Array] = {}  # the reference Hessian of each fit, by its index
        self._labeled_curvatures = np.zeros_like(self._unlabeled_curvatures)
        self._is_reference = np.zeros(fit_count, bool)
        # The fraction of each fit's curvature, along its last step, that `_build_hessian` approximates.
        self._approximate_fractions = np.zeros(fit_count)
        # Whether each fit's Hessian is from the last pass.
        self._has_fresh_hessian = np.zeros(fit_count, bool)
        self._has_diverged = np.zeros(fit_count, bool)  # whether each fit's loss exceeds twice its null loss

    @property
    def _has_exact_hessian(self) -> Array:
        """The mask of the fits whose Hessian has a negligible error."""
        return self._is_reference & (self._approximate_fractions < _MAX_APPROXIMATE_FRACTION)

    def record_steps(self, fits: Array, steps: Array, gradient_changes: Array) -> None:
        for fit, step, change in zip(fits, steps, gradient_changes, strict=True):
            if self._has_diverged[fit] or (
                self._is_reference[fit] and self._last_gains[fit] > _REUSE_BELOW_GAIN
            ):
                # Secant pairs from large steps are less accurate than the recomputed Hessian.
                self._secant_pairs[fit].clear()
            elif step @ change > 0:
                self._secant_pairs[fit].append((step, change))

    def _run_pass(self, fits: Array, loss: RowLoss, points: Array) -> dict[str, Sums]:
        is_in_memory = loss.data.labeled.is_small  # in memory, each fit computes its Hessian from the rows
        is_expensive = loss.size > _REUSE_ABOVE_SIZE and not is_in_memory
        is_reused = self._has_exact_hessian[fits] & self._has_fresh_hessian[fits]
        is_reused &= (self._last_gains[fits] < _REUSE_BELOW_GAIN) & is_expensive
        self._has_fresh_hessian[fits] = ~is_reused
        stale_indices = np.flatnonzero(~is_reused)
        references, nearest = (
            ([], stale_indices)
            if is_in_memory
            else _choose_references(points * loss.scales, stale_indices, self._advance_reference_count())
        )
        sums = loss.compute_sums(points, references)
        if references:
            for fit, index in zip(fits[stale_indices], nearest, strict=True):
                self._reference_hessians[fit] = sums[LABELED][f"hessian {index}"]
        self._is_reference[fits[stale_indices]] = nearest == stale_indices
        self._labeled_curvatures[fits] = sums[LABELED]["curvatures"]
        return sums

    def _extrapolate_gains(self, fits: Array, gains: Array, ratios: Array) -> Array:
        ratios = np.minimum(ratios, 1)
        # With a recomputed Hessian, convergence is quadratic, so `ratios` are approximately squared.
        quadratic_factors = (_GAP_SAFETY_FACTOR * ratios).clip(max=1)
        ratios *= np.where(self._has_fresh_hessian[fits], quadratic_factors, 1)
        ratios += self._approximate_fractions[fits] ** 2
        factors = np.where(self._has_exact_hessian[fits], ratios, _GAP_SAFETY_FACTOR)
        return gains * factors + self._compute_model_tolerances(fits)

    def _advance_reference_count(self) -> int:
        """Return the number of reference fits for the next pass. It doubles every `_PASSES_TO_DOUBLE` passes."""
        reference_count = _INITIAL_REFERENCE_COUNT << (self._pass_count // _PASSES_TO_DOUBLE)
        self._pass_count += 1
        return max(1, min(reference_count, _MAX_HESSIAN_ELEMENTS // self.smooth.size**2))

    def _compute_step(self, fit: int, point: Array, gradient: Array, subgradient: Array) -> Array:
        self._has_diverged[fit] = self._losses[fit] > 2 * self.smooth.null_values[fit]
        # A Newton step would reduce a Poisson linear predictor by only 1 per pass.
        if self._has_diverged[fit]:
            return (self._compute_shrink_factor(fit) - 1) * point
        hessian, unlabeled_rows = self._build_hessian(fit, point)
        indices = np.array([fit])
        linear_terms: Array = (hessian @ point - gradient)[None]
        model = Quadratic.from_terms(
            Dense(hessian),
            np.empty((0, len(point))),
            np.empty((1, 0)),
            linear_terms,
            self.smooth.null_values[indices],
        )
        solution = minimize(
            model,
            self.penalty.take(indices),
            point[None],
            indices,
            self._compute_model_tolerances(indices)[0],
            _MODEL_ITERATIONS,
        )
        step = solution.points[0] - point
        predictors = step[: self.smooth.size].reshape(self.smooth.family.outputs, -1) @ unlabeled_rows[:-1].T
        approximate_curvature = np.vdot(predictors, self._unlabeled_curvatures[fit] @ predictors)
        self._approximate_fractions[fit] = approximate_curvature / max(step @ hessian @ step, 1e-300)
        return step

    def _compute_shrink_factor(self, fit: int) -> float:
        """Return the factor for a diverged point that brings its largest row loss near the total null loss.

        It is 0 for a family with bounded curvature, which restarts from the null model.
        """
        if self.smooth.family.max_curvature:
            return 0.0
        losses = np.array([self.smooth.null_values[fit], self._losses[fit]])
        null_log_loss, current_log_loss = np.log1p(self.smooth.data.labeled.count * losses)
        return float(min(null_log_loss / current_log_loss, 0.5))

    def _compute_model_tolerances(self, fits: Array) -> Array:
        """Return the quadratic models' tolerances, which are looser where the Hessian is inexact."""
        tolerances = _MODEL_TOLERANCE * self._last_gains[fits]
        tolerances[self._has_exact_hessian[fits]] = 0.0
        return tolerances.clip(min=self._tol * _MIN_MODEL_TOLERANCE)

    def _build_hessian(self, fit: int, point: Array) -> tuple[Array, Array]:
        """Return the Hessian, and rows whose Gram matrix is the unlabeled term's: its directions, then its mean."""
        loss = self.smooth.take(np.array([fit]))
        fold, size = loss.folds[loss.held_out[0]], loss.size
        if fit in self._reference_hessians:
            reference = self._reference_hessians[fit]
            hessian = _center_hessian(reference, fold.center)[: len(point), : len(point)]
            if not self._is_reference[fit]:
                hessian *= np.trace(self._labeled_curvatures[fit]) / np.trace(reference[:, -1, :, -1])
            hessian /= fold.labeled.weight
        else:
            hessian = loss.compute_hessian(0, point, np.arange(len(point)), unlabeled=False).matrix
        axes, axis_weights = fold.compute_unlabeled_term(loss.penalties)
        rows = axes * np.sqrt(axis_weights.T / max(loss.data.unlabeled.count, 1))
        if len(rows):
            # The unlabeled term shrinks the unlabeled predictions to one value, so their mean curvature
            # approximates each row's.
            hessian[:size, :size] += np.kron(self._unlabeled_curvatures[fit], rows.T @ rows)
        if not self._has_exact_hessian[fit]:
            vectors, signs = self._compute_bfgs_terms(fit, hessian.__matmul__)
            hessian += (vectors.T * signs) @ vectors
        return hessian, rows


def _center_hessian(hessian: Array, center: Array) -> Array:
    """Return the Hessian for the rows [features − center, 1] in a point's layout, given that for [features, 1]."""
    centered, (outputs, length) = hessian.copy(), hessian.shape[:2]
    intercept_rows, row_centers = centered[:, -1:], center.reshape(-1, 1, 1)
    row_shifts = row_centers * intercept_rows
    centered[:, :-1] -= row_shifts
    centered[..., :-1] -= centered[..., -1:] * center
    indices = np.arange(outputs * length).reshape(outputs, length)
    order, centered = np.append(indices[:, :-1], indices[:, -1]), centered.reshape(indices.size, indices.size)
    return centered[np.ix_(order, order)] if outputs > 1 else centered


def _choose_references(points: Array, candidates: Array, max_count: int) -> tuple[list[int], Array]:
    """Return up to `max_count` of `candidates` by farthest-point sampling, and the nearest one to each candidate."""
    points = points[candidates]
    if len(candidates) <= max_count:
        return candidates.tolist(), candidates
    references = [int(distance.cdist(points, points.mean(0)[None]).argmin())]
    while (
        len(references) < max_count and (distances := distance.cdist(points, points[references]).min(1)).any()
    ):
        references.append(int(distances.argmax()))
    nearest_indices = distance.cdist(points, points[references]).argmin(1)
    return candidates[references].tolist(), candidates[references][nearest_indices]
