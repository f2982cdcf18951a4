"""The s2net on one data set, prepared once and solved for any penalties and folds."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from s2spark.core.arrays import Array, group_indices
from s2spark.core.data.folds import NO_FOLD
from s2spark.core.data.training import RoleRows, TrainingData
from s2spark.core.fitting.plan import BY_PENALTY, PASSES, TOGETHER, Plan
from s2spark.core.fitting.solver import SOLVERS, FitBatch
from s2spark.core.fitting.warm_start import SolutionCache
from s2spark.core.fitting.workload import COVARIANCE, MEAN, NOTHING
from s2spark.core.limits import BATCH_ELEMENTS
from s2spark.core.objective.families import Family
from s2spark.core.objective.null_model import LabelSums
from s2spark.core.objective.scaling import Fold, Scaling
from s2spark.core.objective.settings import Penalties, Settings
from s2spark.core.objective.svd import Spectrum, compute_spectrum
from s2spark.core.objective.transform import UnlabeledTransform
from s2spark.core.solvers.objective import Solution
from s2spark.core.threads import get_thread_count, map_in_threads

ExternalSvd = Callable[[Scaling, int | None], tuple[Array, Array]]  # a `Decompose` for any scaling

# A batch of this many fits amortizes reading the sparse rows, and fits in the CPU cache.
_MAX_SPARSE_BATCH = 16
_SPARSE_ROUND_SIZE = 30  # the number of sparse fits that warm-start from the same cached solutions


@dataclass
class Fits:
    coefficients: Array  # fits × outputs × features
    intercepts: Array  # fits × outputs
    objectives: Array
    iterations: Array
    converged: Array

    @classmethod
    def allocate(cls, count: int, outputs: int, feature_count: int) -> Fits:
        return cls(
            np.zeros((count, outputs, feature_count)),
            np.zeros((count, outputs)),
            np.zeros(count),
            np.zeros(count, int),
            np.ones(count, bool),
        )

    def __add__(self, other: Fits) -> Fits:
        return Fits(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def take(self, fits: Array | slice) -> Fits:
        return Fits(*(values[fits] for values in vars(self).values()))

    def put(self, fits: Array, subset: Fits) -> None:
        for target, values in zip(vars(self).values(), vars(subset).values(), strict=True):
            target[fits] = values


@dataclass(frozen=True)
class Problem:
    data: TrainingData  # the rows and moments, with scaled features
    family: Family
    settings: Settings
    plan: Plan
    scaling: Scaling
    labels: LabelSums
    spectrum: Spectrum | None  # None if no fit uses the unlabeled rows
    feature_count: int
    # Whether the fits use the looser tolerance that suffices for ranking candidates.
    is_low_precision: bool = False
    solution_cache: SolutionCache = field(default_factory=SolutionCache)

    @classmethod
    def from_data(
        cls,
        data: TrainingData,
        family: Family,
        settings: Settings,
        plan: Plan,
        svd: ExternalSvd | None = None,
    ) -> Problem:
        """Return the problem for unscaled `data`. `svd`, if given, decomposes the unlabeled rows."""
        scaling = Scaling.from_moments(data.labeled.merge_moments(), settings)
        unlabeled_use, spectrum = plan.unlabeled if len(scaling.columns) else NOTHING, None
        if unlabeled_use == NOTHING:
            data = replace(data, unlabeled=RoleRows(data.feature_count, {}))
        elif unlabeled_use == MEAN:  # with γ2 = 0 every row of T is γ3 μ, so no direction is needed
            data = replace(data, unlabeled=data.unlabeled.collapse_to_mean())
            spectrum = Spectrum(
                np.empty(0), np.empty((0, len(scaling.columns))), data.unlabeled.count, 0.0, 0
            )
        scaled = data.standardize_features(scaling.columns, scaling.origin, scaling.scale)
        if unlabeled_use == COVARIANCE and plan.svd:
            sharded = replace(scaled, unlabeled=scaled.unlabeled.split_into_shards(get_thread_count()))
            spectrum = compute_spectrum(
                sharded, plan.svd.method, plan.svd.rank, svd and partial(svd, scaling)
            )
            spectrum = replace(spectrum, rank=settings.svd_rank or plan.svd.rank)
        labels = LabelSums.from_data(data, family).standardize(scaling.columns, scaling.origin, scaling.scale)
        scaled = SOLVERS[plan.solver].drop_unused_data(scaled)
        if plan.execution_mode != PASSES:  # the pass runner cannot be sent to tasks
            scaled = replace(scaled, run_pass=None)
        return cls(scaled, family, settings, plan, scaling, labels, spectrum, data.feature_count)

    def solve(
        self,
        penalties: Penalties,
        held_out: Array,
        threads: int = 1,
        advance: Callable[[float], None] = lambda fraction: None,
    ) -> Fits:
        """Return the fits. Fit i has the i-th `penalties`, and trains on the rows outside the fold held_out[i].

        `threads` run batches in parallel if there are enough, and otherwise split the sparse rows.
        `advance` is called with each finished batch's fraction of the fits.
        """
        if self.spectrum is None:
            penalties = penalties._replace(gamma1=np.zeros(penalties.size))
        solver = SOLVERS[self.plan.solver](
            self.family, self.settings, self.plan, self.is_low_precision, self.solution_cache
        )
        fits = Fits.allocate(penalties.size, self.family.outputs, self.feature_count)
        folds: dict[int, Fold] = {}
        shard_data = cache(self.data.split_into_shards)

        def solve_batch(data: TrainingData, folds: dict[int, Fold], indices: Array) -> Array | None:
            batch = FitBatch(data, folds, penalties.take(indices), held_out[indices])
            solution = solver.solve(batch) if data.feature_count else _build_null_solution(batch)
            fits.put(indices, self._unscale_solution(solution, batch, solver.tolerance))
            advance(len(indices) / penalties.size)
            return solution.points.astype(np.float32) if solver.is_text_ranking else None

        for batches in self._schedule_batches(penalties, held_out, threads):
            fold_indices = np.unique(held_out[np.concatenate(batches)]).tolist()
            folds = {index: folds.get(index) or self._build_fold(index) for index in fold_indices}
            workers = min(threads, len(batches))
            results = map_in_threads(
                partial(solve_batch, shard_data(threads // workers), folds), batches, workers
            )
            # Caching only between rounds keeps the starts independent of thread timing.
            for indices, points in zip(batches, results, strict=True):
                if points is not None:
                    self.solution_cache.add_solutions(points, penalties.take(indices), held_out[indices])
        return fits

    def add_starts(self, fits: Fits, penalties: Penalties) -> None:
        """Cache `fits` on all rows, whose penalties are `penalties`, as the starting points of later fits."""
        fold, scaling = self._build_fold(NO_FOLD), self.scaling
        scaled = fits.coefficients[:, :, scaling.columns] * scaling.scale
        points = scaled.reshape(penalties.size, -1)
        if self.settings.fit_intercept:
            at_center = fits.intercepts + scaled @ (scaling.origin / scaling.scale + fold.center)
            points = np.hstack([points, at_center - fold.null.intercepts])
        self.solution_cache.add_solutions(points, penalties, np.full(penalties.size, NO_FOLD))

    def _schedule_batches(self, penalties: Penalties, held_out: Array, threads: int) -> list[list[Array]]:
        """Return sequential rounds, each a list of batches of fit indices that may run in parallel."""
        batching, point_size = self.plan.batching, max(self.family.outputs * self.data.feature_count, 1)
        if batching == BY_PENALTY:
            # Sort by decreasing penalty: similar penalties need similar iteration counts, and warm-start the
            # next smaller ones.
            order = np.lexsort((held_out, -penalties.lambda1 - penalties.lambda2, penalties.lambda1 > 0))
            batch_size = np.clip(BATCH_ELEMENTS // point_size, 1, _MAX_SPARSE_BATCH)
            rounds = []
            for fits in np.array_split(order, math.ceil(penalties.size / _SPARSE_ROUND_SIZE)):
                batch_count = min(max(math.ceil(len(fits) / batch_size), threads), len(fits))
                rounds.append([fits[first::batch_count] for first in range(batch_count)])
            return rounds
        # With `TOGETHER`, all folds share each pass. Otherwise batches are per fold, which is faster in memory.
        return [
            np.array_split(fits, min(1 + len(fits) * point_size // BATCH_ELEMENTS, len(fits)))
            for fits in ([np.arange(penalties.size)] if batching == TOGETHER else group_indices(held_out))
        ]

    def _build_fold(self, held_out: int) -> Fold:
        labeled = self.data.labeled.merge_moments(held_out)
        null = self.labels.build_null_model(labeled, self.settings.fit_intercept, held_out)
        fold = Fold.from_moments(labeled, null, self.scaling, self.settings)
        if self.spectrum is None:
            return fold
        shift = self.data.unlabeled.merge_moments().center - fold.center
        return replace(
            fold,
            transform=UnlabeledTransform.from_spectrum(
                self.settings, self.spectrum, shift, fold.negative_gradient
            ),
        )

    def _unscale_solution(self, solution: Solution, batch: FitBatch, tolerance: float) -> Fits:
        """Return `solution` as coefficients and intercepts for the unscaled features."""
        folds, lambda1 = [batch.folds[index] for index in batch.held_out], batch.penalties.lambda1
        scaling, family, size = self.scaling, self.family, self.family.outputs * self.data.feature_count
        scaled = solution.points[:, :size].reshape(len(folds), family.outputs, self.data.feature_count)
        # Center the outputs only where `lambda1` is 0, because centering changes the L1 norm.
        scaled = np.where(lambda1[:, None, None] > 0, scaled, family.center_outputs(scaled))
        coefficients = np.zeros((len(folds), family.outputs, self.feature_count))
        origin = scaling.origin / scaling.scale
        coefficients[:, :, scaling.columns] = scaled / scaling.scale
        intercepts = np.array(
            [
                fold.null.intercepts - beta @ (origin + fold.center)
                for fold, beta in zip(folds, scaled, strict=True)
            ]
        )
        if solution.points.shape[1] > size:
            intercepts += solution.points[:, size:]
        converged = solution.gaps <= tolerance
        return Fits(
            coefficients, family.center_outputs(intercepts), solution.values, solution.iterations, converged
        )


def _build_null_solution(batch: FitBatch) -> Solution:
    """Return the intercept-only solution, for data without a varying feature."""
    count = batch.penalties.size
    values = np.array([batch.folds[index].null.value for index in batch.held_out])
    return Solution(np.empty((count, 0)), values, np.zeros(count), np.zeros(count, int))
