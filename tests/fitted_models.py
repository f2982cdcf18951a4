"""Fit and adapt a search's `FittedModel` without Spark, through the same functions as the stages."""

from dataclasses import replace

import numpy as np

from s2spark.core.adaptation.domain_statistics import LABELED_ROW, DomainStatistics, Sampling
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.adapter import Adapter
from s2spark.core.data.blocks import Block
from s2spark.core.data.training import TrainingData
from s2spark.core.fitting.fitter import Fitter
from s2spark.core.model_selection.search import Search
from s2spark.core.model_selection.search_adapter import adapt_single_target, build_adapter
from s2spark.core.model_selection.source_statistics import summarize_target
from s2spark.core.objective.families import Gaussian
from s2spark.core.objective.settings import Candidates, Penalties, Settings
from s2spark.model import FittedModel


def fit_model(features, labels, family=None, ridges=(1, 0.03, 1e-3), selector="auto", **columns):
    """Return the `FittedModel` of a search with a single target. `columns` go to `TrainingData.from_arrays`."""
    family = family or Gaussian()
    data = TrainingData.from_arrays(features, labels, **columns).assign_folds(4, 0, family.has_classes)
    candidates = Candidates.from_penalties(
        Settings(), Penalties.from_rows((0, ridge, 0, 0, 0) for ridge in ridges)
    )
    search = Search(Fitter.from_data(data, family, candidates, searches=True), selector)
    search.evaluate_candidates(candidates)
    candidate_fits, choice = search.finish()
    adapter = build_adapter(candidate_fits, choice, data.labeled.block)
    target = summarize_target(data.unlabeled, data.validation)
    _, domain_model = adapt_single_target(adapter, candidate_fits, choice, target, np.zeros(3, int), 0)
    return FittedModel.from_domain_models(
        adapter.source, adapter.labeled, adapter.reference, {None: domain_model}
    )


def adapt_fitted_model(
    model, features, labels=(), key=None, reset=False, shift="auto", is_search=False, **columns
):
    """Return `model` after `adapt`. The first rows have the `labels`. With `is_search`, they trained the source."""
    is_labeled = np.arange(features.shape[0]) < len(labels)
    block = Block.from_arrays(features, np.pad(labels, (0, (~is_labeled).sum())))
    block = replace(block, roles=LABELED_ROW * is_labeled, **columns)
    previous_states = {} if reset else model.get_earlier_domains([key])
    fingerprints = None if is_search else model.fingerprints
    adapter = Adapter(
        model.source, model.labeled, model.reference, shift, True, 1, fingerprints, previous_states
    )
    domain_model = adapter.adapt_rows(
        DomainStatistics.from_block(block, Sampling(), np.random.default_rng(0)), False, key
    )
    return model.update_domains({key: domain_model}, keep_others=key is not None)


def compute_error(model, features, labels, key=None):
    family = model.source.family
    means = family.compute_mean(model.get_predictor(key)(features).T).T
    return HeldOut(labels, means, np.ones(len(labels))).compute_error(family)


def get_estimated_error(model, key=None):
    return model.profiles[model.keys.index(key)].errors.expected


def compute_intervals(model, features, offsets=0.0, key=None):
    domains = np.full(features.shape[0], model.keys.index(key))
    scores = model.build_scorer(coverage=0.9).score(features, domains, offsets)
    return scores["lower"], scores["upper"]


def compute_coverage(model, features, labels, offsets=0.0, key=None):
    lower, upper = compute_intervals(model, features, offsets, key)
    return np.mean((lower <= labels) & (labels <= upper))
