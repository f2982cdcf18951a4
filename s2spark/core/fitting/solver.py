"""One `Solver` for each solver name that `model.summary.plan` can show. `SOLVERS` maps the name to the class.

To add one, subclass `Solver`, list it in `SOLVERS`, and return its name from `_choose_solver` in plan.py.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.data.training import TrainingData
from s2spark.core.fitting.admm import solve_admm_paths
from s2spark.core.fitting.least_squares import build_labeled_term, solve_least_squares
from s2spark.core.fitting.moment_newton import MomentNewton
from s2spark.core.fitting.newton import ProximalNewton
from s2spark.core.fitting.pass_newton import PassNewton
from s2spark.core.fitting.plan import (
    ACTIVE_SET,
    ADMM,
    ADMM_LOGIT_ERROR,
    FISTA,
    LBFGS,
    LEAST_SQUARES,
    LOW_PRECISION_GAP,
    MOMENT_NEWTON,
    NEWTON,
    TEXT_PENALTY_ERROR,
    Plan,
)
from s2spark.core.fitting.warm_start import SolutionCache, compute_gaussian_start, refine_on_surrogate
from s2spark.core.objective.families import Family
from s2spark.core.objective.row_loss import RowLoss
from s2spark.core.objective.scaling import Fold
from s2spark.core.objective.settings import Penalties, Settings
from s2spark.core.solvers.active_set import ActiveSet
from s2spark.core.solvers.lbfgs import run_lbfgs
from s2spark.core.solvers.line_search import run_descent
from s2spark.core.solvers.minimize import minimize
from s2spark.core.solvers.objective import ElasticNet, Solution


@dataclass(frozen=True)
class FitBatch:
    """Fits that are solved together. Fit i has the i-th `penalties` and trains on `folds[held_out[i]]`."""

    data: TrainingData  # the rows and moments, with scaled features
    folds: dict[int, Fold]
    penalties: Penalties
    held_out: Array


@dataclass(frozen=True)
class Solver(ABC):
    """A method that minimizes the s2net objective, together with its warm start."""

    family: Family
    settings: Settings
    plan: Plan
    is_low_precision: bool  # whether the fits use the looser tolerance that suffices for ranking candidates
    solution_cache: SolutionCache

    @abstractmethod
    def solve(self, batch: FitBatch) -> Solution:
        """Return the solution of each fit in `batch`, for the scaled features."""

    @staticmethod
    def drop_unused_data(data: TrainingData) -> TrainingData:
        """Return `data` without the fields that `solve` never reads, to free memory and to shrink tasks."""
        return replace(data, labeled=data.labeled.drop_scatter(), unlabeled=data.unlabeled.drop_scatter())

    @property
    def tolerance(self) -> float:
        """The value of `Solution.gaps` at which a fit has converged."""
        if self.is_text_ranking:
            return TEXT_PENALTY_ERROR
        return max(self.settings.tol, LOW_PRECISION_GAP) if self.is_low_precision else self.settings.tol

    @property
    def is_text_ranking(self) -> bool:
        """Whether these are the low-precision fits of a text search, which warm-start later ones."""
        return self.is_low_precision and self.plan.text is not None

    def _build_objective(self, batch: FitBatch) -> tuple[RowLoss, ElasticNet]:
        penalties = batch.penalties
        loss = RowLoss.from_folds(
            batch.data, self.family, self.settings.fit_intercept, batch.folds, penalties, batch.held_out
        )
        return loss, ElasticNet(penalties.lambda1, penalties.lambda2, loss.size)


class LeastSquaresSolver(Solver):
    """Solves the squared loss: ridge in closed form, other penalties by FISTA on the moments. A batch has one fold."""

    def solve(self, batch: FitBatch) -> Solution:
        held_out = batch.held_out[0]
        fold = batch.folds[held_out]
        labeled_term = build_labeled_term(batch.data.labeled, held_out, fold)
        return solve_least_squares(labeled_term, fold, batch.penalties, self.settings)

    @staticmethod
    def drop_unused_data(data: TrainingData) -> TrainingData:
        labeled = replace(data.labeled, block=None) if data.labeled.has_scatter else data.labeled
        return replace(data, labeled=labeled, unlabeled=replace(data.unlabeled.drop_scatter(), block=None))


class FistaSolver(Solver):
    """Solves classification in memory: by FISTA while it is cheaper, then by exact Newton steps on the support."""

    uses_fista = True

    def solve(self, batch: FitBatch) -> Solution:
        loss, penalty = self._build_objective(batch)
        start, path_ids = np.zeros_like(loss.scales), batch.penalties.assign_path_ids()
        self.solution_cache.fill_nearest(start, batch.penalties, batch.held_out)
        return minimize(
            loss, penalty, start, path_ids, self.tolerance, self.settings.max_iter, self.uses_fista
        )


class ActiveSetSolver(FistaSolver):
    """Solves Poisson regression in memory, by exact Newton steps alone, because FISTA needs bounded curvature."""

    uses_fista = False


class AdmmSolver(FistaSolver):
    """Ranks a default grid of classifiers on few rows by ADMM. The selected fit continues to full precision."""

    def solve(self, batch: FitBatch) -> Solution:
        if not self.is_low_precision:
            return super().solve(batch)
        block, penalties = batch.data.labeled.block, batch.penalties
        assert block is not None
        return solve_admm_paths(
            block, self.family, batch.folds, penalties, batch.held_out, self.tolerance, self.settings.max_iter
        )

    @property
    def tolerance(self) -> float:
        return ADMM_LOGIT_ERROR if self.is_low_precision else self.settings.tol


class LbfgsSolver(Solver):
    """Solves problems whose Hessian is too expensive, by orthant-wise L-BFGS from the nearest cached solution."""

    def solve(self, batch: FitBatch) -> Solution:
        loss, penalty = self._build_objective(batch)
        start = np.zeros_like(loss.scales)
        self.solution_cache.fill_nearest(start, batch.penalties, batch.held_out)
        tolerance, max_iter = self.tolerance, self.settings.max_iter
        max_support = self.plan.text.max_newton_support if self.plan.text else 0
        if self.is_low_precision or not 0 < np.count_nonzero(start) <= max_support:
            return run_lbfgs(loss, penalty, start, tolerance, max_iter, self.is_text_ranking)
        # Collinear terms make the lasso ill-conditioned, so active-set Newton steps refine the L-BFGS solution.
        approximate = run_lbfgs(loss, penalty, start, tolerance, (max_iter + 1) // 2)
        return run_descent(ActiveSet(loss, penalty), approximate, tolerance, max_iter)


class NewtonSolver(Solver):
    """Solves non-quadratic losses on many rows, by proximal Newton steps with Hessians that a pass sums."""

    def solve(self, batch: FitBatch) -> Solution:
        loss, penalty = self._build_objective(batch)
        start = compute_gaussian_start(loss, self.settings)
        method, max_iter = self._build_method(loss, penalty), self.settings.max_iter
        solution = refine_on_surrogate(method, Solution.from_start(start), self.tolerance, max_iter // 2)
        return run_descent(method, solution, self.tolerance, max_iter)

    @staticmethod
    def drop_unused_data(data: TrainingData) -> TrainingData:
        return data  # the warm starts read the scatter matrices

    def _build_method(self, loss: RowLoss, penalty: ElasticNet) -> ProximalNewton:
        return PassNewton(loss, penalty, self.tolerance)


class MomentNewtonSolver(NewtonSolver):
    """Solves multinomial fits with many classes, by proximal Newton steps with a Hessian built from the moments."""

    def solve(self, batch: FitBatch) -> Solution:
        if batch.data.labeled.has_scatter:
            return super().solve(batch)
        # A single sparse input batch can leave the labeled rows without a scatter matrix.
        fallback = LbfgsSolver(
            self.family, self.settings, self.plan, self.is_low_precision, self.solution_cache
        )
        return fallback.solve(batch)

    def _build_method(self, loss: RowLoss, penalty: ElasticNet) -> ProximalNewton:
        return MomentNewton(loss, penalty)


SOLVERS: dict[str, type[Solver]] = {
    LEAST_SQUARES: LeastSquaresSolver,
    FISTA: FistaSolver,
    ACTIVE_SET: ActiveSetSolver,
    ADMM: AdmmSolver,
    LBFGS: LbfgsSolver,
    NEWTON: NewtonSolver,
    MOMENT_NEWTON: MomentNewtonSolver,
}
