"""Fit lists of candidates on several folds, sharing as much work as possible."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.data.folds import NO_FOLD
from s2spark.core.data.training import TrainingData
from s2spark.core.fitting.plan import Plan, build_plan
from s2spark.core.fitting.problem import ExternalSvd, Fits, Problem
from s2spark.core.fitting.workload import Request, Shape
from s2spark.core.objective.families import Family
from s2spark.core.objective.settings import Candidates, Penalties, Settings

Runner = Callable[[Problem, Penalties, Array], Fits]  # runs `Problem.solve` in the plan's execution mode


class Fitter:
    """Fits candidates. Those with equal settings share a `Problem`, and so its scaling and its SVD, across calls."""

    def __init__(
        self,
        data: TrainingData,
        family: Family,
        plan: Plan,
        runner: Runner = Problem.solve,
        svd: ExternalSvd | None = None,
    ) -> None:
        self.data, self.family, self.plan = data, family, plan
        self._runner, self._svd = runner, svd
        self._cached_problem: Problem | None = None

    @classmethod
    def from_data(
        cls,
        data: TrainingData,
        family: Family,
        candidates: Candidates,
        runner: Runner = Problem.solve,
        searches: bool = False,
        is_default_grid: bool = False,
    ) -> Fitter:
        """Return a fitter for `data` as it is stored, without a cluster."""
        request = replace(
            Request.from_candidates(candidates), is_search=searches, is_default_grid=is_default_grid
        )
        return cls(data, family, build_plan(Shape.from_data(data), family, request), runner)

    def fit(
        self, candidates: Candidates, held_out: Sequence[int] = (NO_FOLD,), allow_low_precision: bool = False
    ) -> list[Fits]:
        """Return the fits of all `candidates` for each fold in `held_out`.

        With `allow_low_precision`, the plan may lower the precision to what ranking the candidates needs.
        """
        penalties, candidate_count = candidates.penalties, candidates.penalties.size
        # γ2 is compared with the squared singular values of all unlabeled rows, which grow with their count.
        penalties = penalties._replace(gamma2=penalties.gamma2 * self.data.unlabeled_fraction)
        fits = Fits.allocate(candidate_count * len(held_out), self.family.outputs, self.data.feature_count)
        for settings, candidate_indices in candidates.group_by_settings().items():
            problem = replace(
                self._get_problem(settings),
                is_low_precision=allow_low_precision and self.plan.uses_low_precision,
            )
            indices = (candidate_indices + candidate_count * np.arange(len(held_out))[:, None]).ravel()
            folds = np.repeat(held_out, len(candidate_indices))
            fits.put(indices, self._runner(problem, penalties.take(indices % candidate_count), folds))
        return [
            fits.take(slice(start, start + candidate_count))
            for start in range(0, candidate_count * len(held_out), candidate_count)
        ]

    def refit(self, candidate: Candidates, start: Fits) -> Fits:
        """Return the full-precision fit of one `candidate` on all rows, from its low-precision fit `start`."""
        self._get_problem(candidate.settings[0]).add_starts(start, candidate.penalties)
        return self.fit(candidate)[0]

    def _get_problem(self, settings: Settings) -> Problem:
        # Only one `Problem` is cached, because each stores a scaled copy of the rows.
        if self._cached_problem is None or self._cached_problem.settings != settings:
            self._cached_problem = Problem.from_data(self.data, self.family, settings, self.plan, self._svd)
        return self._cached_problem


def fit_candidates(
    data: TrainingData, family: Family, candidates: Candidates, held_out: Sequence[int] = (NO_FOLD,)
) -> list[Fits]:
    return Fitter.from_data(data, family, candidates).fit(candidates, held_out)
