"""Fit candidates on every fold, and select one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.method import adapt_target
from s2spark.core.arrays import Array, group_indices
from s2spark.core.data.folds import NO_FOLD
from s2spark.core.data.training import TrainingData
from s2spark.core.fitting.fitter import Fitter, Runner
from s2spark.core.fitting.problem import Fits, Problem
from s2spark.core.model_selection.bayes import tune_penalties
from s2spark.core.model_selection.cross_validation import CandidateFits
from s2spark.core.model_selection.selectors import Choice, apply_adaptation, select_candidate
from s2spark.core.model_selection.source_statistics import summarize_source, summarize_target
from s2spark.core.model_selection.target_evaluation import AdaptationConfig, TargetEvaluation
from s2spark.core.model_selection.tri_adj import METHODS
from s2spark.core.objective.families import Family
from s2spark.core.objective.settings import Candidates
from s2spark.core.threads import get_thread_count
from s2spark.exceptions import InputError

# Bayesian search minimizes the first of these scores that the selector computes.
_OBJECTIVE_SCORES = ("adjustedDistance", "targetRisk", "cvLoss", "trainingLoss")
_PATH_LENGTH = 4
_PATH_BATCH_SIZE = 4  # the candidates of each path that are fitted in one batch
_MIN_IMPROVEMENT, _PLATEAU_TOLERANCE = 1e-4, 1e-3  # both are fractions of the loss


class Search:
    """Cross-validates on the folds that the labeled rows already have, if there are several.

    With one fold, "tri" and "adj" use the training error as the paper does, and "validation" uses only its rows.
    """

    def __init__(
        self, fitter: Fitter, selector: str, fit_offset: bool = True, config: AdaptationConfig | None = None
    ) -> None:
        data = fitter.data
        if selector in METHODS and not data.unlabeled.count:
            raise InputError(
                f'selector="{selector}" needs unlabeled rows, and there are none. Add rows whose label is null, '
                'or use selector="cv".'
            )
        self._fitter, self._selector, self._fit_offset = fitter, selector, fit_offset
        self._folds = _get_usable_folds(data, fitter.family, selector)
        if selector not in ("auto", "validation"):  # all other selectors must not use the validation labels
            data = replace(data, validation=replace(data.validation, fold_moments={}, block=None))
        self._rows = data.attach_pseudo_observations() if fitter.family.is_quadratic else data
        self._config = config or AdaptationConfig()
        self._candidate_fits: CandidateFits | None = None

    def evaluate_candidates(self, candidates: Candidates) -> CandidateFits:
        """Fit `candidates` on all rows and on each fold. Return the results of all candidates so far."""
        fits = self._fitter.fit(candidates, [NO_FOLD, *self._folds], allow_low_precision=True)
        if previous := self._candidate_fits:
            candidates = previous.candidates + candidates
            fits = list(map(Fits.__add__, [previous.fits, *previous.fold_fits.values()], fits))
        fold_fits = dict(zip(self._folds, fits[1:], strict=True))
        self._candidate_fits = CandidateFits(self._rows, self._fitter.family, candidates, fits[0], fold_fits)
        return self._candidate_fits

    def evaluate_paths(self, candidates: Candidates) -> None:
        """Evaluate each path in batches, from its largest penalty down, until its loss stops decreasing."""
        penalties = candidates.penalties
        order = np.lexsort((-penalties.lambda2, -penalties.lambda1))
        paths, depth = [order[indices] for indices in group_indices(penalties.assign_path_ids()[order])], 0
        losses, evaluated = np.full(penalties.size, np.inf), np.empty(0, int)
        while paths:
            batch = np.concatenate([path[depth : depth + _PATH_BATCH_SIZE] for path in paths])
            evaluated = np.append(evaluated, batch)
            losses[evaluated] = self.evaluate_candidates(candidates.take(batch)).held_out.losses
            depth += _PATH_BATCH_SIZE
            paths = [path for path in paths if len(path) > depth and _can_loss_decrease(losses[path[:depth]])]

    def run_bayesian_search(
        self, build_candidates: Callable[[Array], Candidates], candidate_count: int, seed: int
    ) -> None:
        """Evaluate `candidate_count` candidates in rounds. `build_candidates` returns one per row of ratios."""

        def score_ratios(ratios: Array) -> Array:
            scores = self._select_candidate(self.evaluate_candidates(build_candidates(ratios))).scores
            return next(scores[name] for name in _OBJECTIVE_SCORES if name in scores)

        tune_penalties(score_ratios, candidate_count, seed, _PATH_LENGTH if self._selector in METHODS else 1)

    def finish(self) -> tuple[CandidateFits, Choice]:
        """Return all fits and the choice, with the selected candidate refitted at full precision if necessary."""
        candidate_fits = self._candidate_fits
        assert candidate_fits is not None
        # With `selector="auto"`, selection runs after the baseline's refit, because it summarizes the refitted model.
        choice = None if self._selector == "auto" else self._select_candidate(candidate_fits)
        if self._fitter.plan.uses_low_precision:
            selected = np.array([choice.index if choice else candidate_fits.baseline])
            fits = candidate_fits.fits
            fits.put(
                selected, self._fitter.refit(candidate_fits.candidates.take(selected), fits.take(selected))
            )
        return candidate_fits, choice or self._select_candidate(candidate_fits)

    def _select_candidate(self, candidate_fits: CandidateFits) -> Choice:
        config, source, evaluation = self._config, None, None
        if self._selector == "auto" or candidate_fits.data.unlabeled.count:
            # Selectors other than "auto" use the adapted model only for a regression's error estimate.
            adapts = config.adapts and (self._selector == "auto" or not candidate_fits.family.has_classes)
            source = summarize_source(candidate_fits, adapts, config.refits)
            if config.has_single_target:
                domain = config.domain or summarize_target(
                    self._fitter.data.unlabeled, candidate_fits.data.validation, source.has_classes
                )
                # Only a classifier's candidates take long enough to gain from threads.
                target = StandardizedDomain(source, domain, get_thread_count() if source.has_classes else 1)
                evaluation = TargetEvaluation(candidate_fits, target, config.shift)
        return replace(
            select_candidate(candidate_fits, evaluation, self._selector, self._fit_offset), source=source
        )


def run_search(
    data: TrainingData,
    family: Family,
    candidates: Candidates,
    selector: str,
    fit_offset: bool = True,
    runner: Runner = Problem.solve,
    config: AdaptationConfig | None = None,
    is_default_grid: bool = False,
) -> tuple[CandidateFits, Choice]:
    """Return the fits of `candidates` and the choice among them, for rows in memory. "auto" adapts to the target."""
    fitter = Fitter.from_data(
        data, family, candidates, runner, searches=True, is_default_grid=is_default_grid
    )
    candidate_search = Search(fitter, selector, fit_offset, config)
    candidate_search.evaluate_candidates(candidates)
    candidate_fits, choice = candidate_search.finish()
    if evaluation := choice.target_evaluation:
        adapted = adapt_target(evaluation.target, evaluation.measured_shift, evaluation.shift, fit_offset)
        choice = apply_adaptation(choice, adapted, fit_offset)
    return candidate_fits, choice


def _can_loss_decrease(losses: Array) -> bool:
    """Return whether the last batch lowered the loss, or all `losses` are still those of the null model."""
    min_loss = losses.min()
    return bool(
        min_loss < (1 - _MIN_IMPROVEMENT) * losses[:-_PATH_BATCH_SIZE].min(initial=np.inf)
        or np.ptp(losses) < _PLATEAU_TOLERANCE * min_loss
    )


def _get_usable_folds(data: TrainingData, family: Family, selector: str) -> list[int]:
    folds = data.folds if len(data.folds) > 1 or selector in ("auto", "cv") else []
    if len(folds) == 1:
        raise InputError(
            "Cross-validation needs at least two folds of labeled rows, and there is one. "
            "Label more rows or groups, or fit the estimator without a search."
        )
    missing_rows = next(
        filter(None, (family.describe_missing_rows(data.labeled.merge_moments(fold)) for fold in folds)), None
    )
    if missing_rows and selector != "validation":
        raise InputError(
            f"All labeled rows {missing_rows} fall in one fold, so they cannot be cross-validated. "
            "Label at least two such rows or groups, or fit without a search."
        )
    return [] if missing_rows else folds
