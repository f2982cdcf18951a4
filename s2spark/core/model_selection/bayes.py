"""Bayesian tuning: batches of candidates that Optuna's TPE sampler proposes from the earlier scores."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.model_selection.samplers import map_to_ratios
from s2spark.exceptions import InputError

_BATCH_SIZE = 6  # the count of trials that are solved in one batch
_PENALTY_NAMES = ("lambda1", "lambda2", "gamma1", "gamma2", "gamma3")
_PATH_STEP = 5  # the ratio of successive penalties on a trial's path


def require_optuna() -> None:
    if find_spec("optuna") is None:
        raise InputError('sampler="bayes" needs the bayes extra. Run: pip install optuna')


def tune_penalties(
    evaluate: Callable[[Array], Array], candidate_count: int, seed: int, path_length: int = 1
) -> None:
    """Evaluate `candidate_count` candidates. `evaluate` takes new rows of ratios and returns all scores so far.

    A trial is a penalty path of `path_length` candidates, and its value is their lowest score.
    """
    import optuna  # imported lazily, because Optuna is an optional dependency
    from scipy.stats import qmc  # imported lazily, because importing `scipy.stats` is slow

    space: dict[str, Any] = {name: optuna.distributions.FloatDistribution(0, 1) for name in _PENALTY_NAMES}
    sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=0)
    initial_points = qmc.LatinHypercube(len(_PENALTY_NAMES), seed=seed % 2**32).random(2 * _BATCH_SIZE)
    # The first trial is a supervised ridge, which the selectors need as their baseline.
    initial_points[0, :3] = 0.0, 0.7, 0.0
    path_factors = np.ones((path_length, len(_PENALTY_NAMES)))
    path_factors[:, :2] = _PATH_STEP ** (path_length / 2 - 0.5 - np.arange(path_length)[:, None])
    points: list[dict[str, float]] = []
    scores, verbosity = np.empty(0), optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)  # suppress the log message for each new study
    try:
        while remaining := candidate_count - len(scores):
            # A candidate's score can change when others are added, so each batch uses a new study.
            study = optuna.create_study(sampler=sampler)
            for point, score in zip(points, scores.reshape(-1, path_length), strict=True):
                value = float(np.nan_to_num(score, nan=np.inf).min())
                study.add_trial(optuna.trial.create_trial(params=point, distributions=space, value=value))
            for point in initial_points[len(points) : len(points) + _BATCH_SIZE]:
                study.enqueue_trial(dict(zip(_PENALTY_NAMES, point.tolist(), strict=True)))
            trials = [study.ask(space).params for _ in range(min(_BATCH_SIZE, -(-remaining // path_length)))]
            ratios = map_to_ratios(np.array([[trial[name] for name in _PENALTY_NAMES] for trial in trials]))
            scores = evaluate((ratios[:, None] * path_factors).reshape(-1, len(_PENALTY_NAMES))[:remaining])
            points += trials
    finally:
        optuna.logging.set_verbosity(verbosity)
