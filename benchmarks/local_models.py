"""Fit, adapt and evaluate a `FittedModel` on NumPy arrays, as the stages do on Spark."""

from dataclasses import replace

import numpy as np
from accuracy import get_family
from accuracy_tasks import FOLD_COUNT

from s2spark.core.adaptation.domain_statistics import (
    UNLABELED_ROW,
    VALIDATION_ROW,
    DomainStatistics,
    Sampling,
)
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.data.blocks import Block
from s2spark.core.data.training import TrainingData
from s2spark.core.model_selection.grid import build_default_grid
from s2spark.core.model_selection.search import run_search
from s2spark.core.model_selection.search_adapter import build_adapter
from s2spark.core.objective.settings import Candidates, Settings
from s2spark.model import FittedModel

COVERAGE = 0.9


def fit_adapter(task, rows, seed):
    """Return the `Adapter` of a supervised search on `rows.features` and `rows.labels`."""
    family = get_family(task, rows)
    data = TrainingData.from_arrays(rows.features, rows.labels).assign_folds(
        FOLD_COUNT, seed, family.has_classes
    )
    grid = build_default_grid(data, family, Settings(), {}, adapting=True)
    cv_result, choice = run_search(data, family, Candidates.from_penalties(Settings(), grid), "auto")
    return replace(build_adapter(cv_result, choice, data.labeled.block), labeled=data.labeled.merge_moments())


def build_target_block(features, labels, is_labeled):
    """Return the target's rows, in which only those of the mask `is_labeled` have a label."""
    block = Block.from_arrays(np.ascontiguousarray(features), np.where(is_labeled, labels, 0.0))
    return replace(block, roles=np.where(is_labeled, VALIDATION_ROW, UNLABELED_ROW))


def adapt_to_block(adapter, block, earlier_model=None, sampling=None):
    """Return the model of one domain with the rows `block`. It updates `earlier_model`, if that is given."""
    if earlier_model:
        adapter = replace(adapter, earlier=earlier_model.get_earlier_domains([None]))
    statistics = DomainStatistics.from_block(block, sampling or Sampling(), np.random.default_rng(0))
    models = {None: adapter.adapt_rows(statistics, detect_outliers=False)}
    return FittedModel.from_domain_models(adapter.source, adapter.labeled, adapter.reference, models)


def evaluate_model(model, features, labels):
    """Return the "error" of `model` on the rows, and its "expected" error.

    For regression, it also has the percentage of `labels` "covered" by the intervals, and their median "width"
    relative to that of the narrowest constant interval with `COVERAGE`.
    """
    family, row_count = model.source.family, len(labels)
    scorer = model.build_scorer(coverage=None if family.has_classes else COVERAGE)
    scores = scorer.score(np.ascontiguousarray(features), np.zeros(row_count, int), np.zeros(row_count))
    means = family.compute_mean(scores["margin"].T).T
    metrics = {
        "error": HeldOut(labels, means, np.ones(row_count)).compute_error(family),
        "expected": model.profiles[0].errors.expected,
    }
    if not family.has_classes:
        narrowest_width = 2 * np.quantile(abs(labels - means[:, 0]), COVERAGE)
        metrics["covered"] = 100 * np.mean((scores["lower"] <= labels) & (labels <= scores["upper"]))
        metrics["width"] = np.median(scores["upper"] - scores["lower"]) / narrowest_width
    return metrics
