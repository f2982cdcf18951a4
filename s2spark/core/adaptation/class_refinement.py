"""Propagate a domain's own class labels to its unlabeled rows, after they have updated its model."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from s2spark.core.adaptation.anonymization import MIN_SAMPLES
from s2spark.core.adaptation.bayesian_update import DomainLabels, Posterior
from s2spark.core.adaptation.class_problem import ClassProblem
from s2spark.core.adaptation.class_sample import ClassSample
from s2spark.core.adaptation.ensemble import Ensemble
from s2spark.core.adaptation.source import ValidatedRows
from s2spark.core.arrays import Array
from s2spark.core.objective.families import expand_probabilities

_FOLD_COUNT = 5
_POSTERIOR_PRIOR = 0.7  # the prior weight of the Bayesian update, which makes no cluster assumption


def refine_posterior(
    sample: ClassSample, labels: DomainLabels, posterior: Posterior, prior_model: Array
) -> tuple[Posterior, Ensemble] | None:
    """Return the weighted mean of `posterior` and of semi-supervised updates of `prior_model`, and those candidates.

    The result is None if `labels` are too few to cross-validate, exceed the held-out sample, or have unequal weights.
    """
    rows, held_out, group_count = labels.block, posterior.held_out, labels.folds.max() + 1
    if group_count < MIN_SAMPLES or len(held_out) < len(rows) or np.ptp(rows.weights):
        return None
    sample = replace(sample, classes=np.union1d(sample.classes, rows.labels.astype(int)))
    # Groups are assigned round-robin in the order of their classes, which stratifies the folds.
    order = np.argsort(rows.labels[np.unique(labels.folds, return_index=True)[1]], kind="stable")
    folds = np.argsort(order)[labels.folds] % _FOLD_COUNT
    logits = np.log(np.maximum(expand_probabilities(held_out.means), 1e-15)).T
    starts, prior_model = (sample.expand_outputs(model) for model in (posterior.model[None], prior_model))
    problem = ClassProblem(
        sample, starts, ValidatedRows(rows.features, rows.labels, folds, logits), False, prior_model
    )
    fits = problem.fit_candidates(sample.target.thread_count, _POSTERIOR_PRIOR)
    names = ["Bayesian update by the labels", *fits.names[1:]]
    ensemble = Ensemble(names, sample.contract_outputs(fits.models[0]), fits.weights)
    means = sample.build_held_out(rows.labels, fits.held_out_logits).means
    return replace(posterior, model=ensemble.model, held_out=replace(held_out, means=means)), ensemble
