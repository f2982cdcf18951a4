"""The accuracy of error estimates and intervals with replicates, thresholds, exposures and imputed values."""

import numpy as np
import pytest
from fitted_models import (
    adapt_fitted_model,
    compute_coverage,
    compute_error,
    compute_intervals,
    fit_model,
    get_estimated_error,
)
from scipy import sparse

from s2spark.core.adaptation.replicates import assign_samples
from s2spark.core.data.blocks import Block
from s2spark.core.data.folds import NO_GROUP
from s2spark.core.objective.families import Binomial, Multinomial, Poisson

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("feature_count", "replicate_noise", "has_groups"),
    [(40, 0.0, False), (40, 0.05, False), (8, 0.05, False), (40, 0.8, True)],
)
def test_replicates_count_once_and_are_held_out_together(feature_count, replicate_noise, has_groups):
    coverages, error_ratios = [], []
    for seed in range(8):
        random = np.random.default_rng(seed)
        features = random.normal(size=(600, feature_count))
        source_coefficients, target_coefficients = random.normal(size=(2, feature_count))
        model = fit_model(features[:100], features[:100] @ source_coefficients + random.normal(size=100) / 3)
        features, labels = features[100:], features[100:] @ target_coefficients + random.normal(size=500)
        replicates = np.vstack([np.repeat(features[:12], 3, axis=0), features[12:]])
        replicates += replicate_noise * random.normal(size=replicates.shape)
        groups = np.append(np.repeat(np.arange(1, 13), 3), np.full(488, NO_GROUP)) if has_groups else None
        model = adapt_fitted_model(model, replicates, np.repeat(labels[:12], 3), groups=groups)
        assert model.profiles[0].errors.count == 12
        coverages.append(compute_coverage(model, replicates[36:], labels[12:]))
        error_ratios.append(get_estimated_error(model) / compute_error(model, replicates[36:], labels[12:]))
    assert np.mean(coverages) > 0.82 and 0.75 < np.mean(error_ratios) < 1.3


@pytest.mark.parametrize("has_counts", [False, True])
def test_unrelated_rows_of_a_narrow_table_are_separate_samples(has_counts):
    random = np.random.default_rng(0)
    if has_counts:
        features = random.integers(0, 2, (160, 3)).astype(float)
        labels = random.poisson(np.exp(features @ [0.5, 0.3, -0.3])).astype(float)
    else:
        features = random.normal(size=(160, 3))
        labels = (15 + features.mean(1) + random.normal(size=160) / 3).round(1)
    source = fit_model(features[:100], labels[:100], Poisson() if has_counts else None).source
    samples, _ = assign_samples(Block.from_arrays(features[100:], labels[100:]), source)
    assert len(set(samples)) >= 58


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_rows_with_the_same_categories_and_class_are_separate_samples(to_matrix):
    random = np.random.default_rng(0)
    indicators = np.eye(3)[random.integers(0, 3, (400, 3))].reshape(400, 9)
    features = np.hstack([random.normal(size=(400, 3)), indicators])
    labels = 1.0 * (features[:, 0] + random.logistic(size=400) > 2)
    source = fit_model(features[:200], labels[:200], Binomial()).source
    samples, _ = assign_samples(Block.from_arrays(to_matrix(features[200:]), labels[200:]), source)
    assert len(set(samples)) == 200


def test_standards_at_a_few_nominal_levels_are_separate_samples():
    random = np.random.default_rng(0)
    levels = random.choice([10.0, 50, 100, 250], 120)
    features = np.outer(levels, np.ones(20)) / 100 + random.normal(size=(120, 20)) / 3
    model = adapt_fitted_model(fit_model(features[:60], levels[:60]), features[60:], levels[60:80])
    assert model.profiles[0].errors.count == 20


@pytest.mark.parametrize("thresholds", [[0.85, 0.15], [0.1, 0.9], [1, 1, 8], [10, 1, 1]])
def test_the_error_rate_follows_the_thresholds(thresholds):
    random = np.random.default_rng(1)
    features, family = random.normal(size=(9000, 4)), Binomial() if len(thresholds) == 2 else Multinomial(3)
    labels = 1.0 * np.digitize(
        2 * features[:, 0] + random.logistic(size=9000), [0.5] if len(thresholds) == 2 else [-1, 1]
    )
    model = adapt_fitted_model(fit_model(features[:1500], labels[:1500], family), features[1500:2500])
    margins = model.get_predictor(None)(features)
    log_odds = np.hstack([0 * margins, margins]) if len(thresholds) == 2 else margins
    error_rate = np.mean((log_odds - np.log(thresholds)).argmax(1) != labels)
    assert error_rate > get_estimated_error(model) + 0.05
    assert model.apply_thresholds(thresholds).table["estimatedError"][0] == pytest.approx(
        error_rate, abs=0.03
    )


@pytest.mark.parametrize("exposure", [1, 100, 10_000])
@pytest.mark.slow
def test_count_intervals_include_the_uncertainty_of_the_rate(exposure):
    coverages = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        features = random.normal(size=(700, 4))
        rates = np.exp(1 + features @ [0.3, -0.2, 0.1, 0])
        model = fit_model(features[:200], 1.0 * random.poisson(rates[:200]), Poisson(), offsets=np.zeros(200))
        counts = random.poisson(exposure * rates[200:])
        coverages.append(compute_coverage(model, features[200:], counts, np.log(exposure)))
    assert 0.85 < np.mean(coverages) < 0.99


@pytest.mark.parametrize("row_count", [6, 12])
@pytest.mark.slow
def test_intervals_from_very_few_labels_cover(row_count):
    coverages = []
    for seed in range(40):
        random = np.random.default_rng(seed)
        features = random.normal(size=(200, 5))
        labels = features[:, 0] + random.normal(size=200)
        model = fit_model(features[:row_count], labels[:row_count], ridges=np.logspace(1.5, -4, 12))
        coverages.append(compute_coverage(model, features[row_count:], labels[row_count:]))
    assert np.mean(coverages) > 0.87


@pytest.mark.parametrize("sign", [1, -1])
def test_no_interval_lies_entirely_outside_the_label_bounds(sign):
    random = np.random.default_rng(2)
    features = random.normal(size=(2000, 3))
    labels = sign * np.maximum(features[:, 0] + random.normal(size=2000) / 3 - 0.8, 0)
    lower, upper = compute_intervals(fit_model(features[:300], labels[:300]), 2 * features)
    assert (upper if sign > 0 else -lower).min() == 0


def test_an_imputed_value_widens_the_interval_by_its_coefficient():
    random = np.random.default_rng(3)
    features = random.normal(size=(1200, 12))
    labels = features @ np.append([5, 0], np.full(10, 0.3)) + random.normal(size=1200) / 3
    model = fit_model(features[:200], labels[:200])
    scorer, domains = model.build_scorer(coverage=0.9, has_imputed_values=True), np.zeros(1200, int)
    complete = scorer.score(features, domains, 0.0)
    important_imputed, irrelevant_imputed = (
        scorer.score(features * ~mask, domains, 0.0, sparse.csr_array(np.tile(1.0 * mask, (1200, 1))))
        for mask in np.eye(12, dtype=bool)[:2]
    )
    assert np.mean(
        (important_imputed["lower"] <= labels) & (labels <= important_imputed["upper"])
    ) == pytest.approx(0.9, abs=0.05)
    assert important_imputed["novelty"].min() > 1 and np.mean(irrelevant_imputed["novelty"] > 1) < 0.03
    assert np.mean(irrelevant_imputed["upper"] - irrelevant_imputed["lower"]) < 1.05 * np.mean(
        complete["upper"] - complete["lower"]
    )


def test_unrepresentative_labels_do_not_narrow_the_intervals():
    random = np.random.default_rng(4)
    features = random.normal(size=(600, 3))
    labels = 2 * features[:, 0] + random.normal(size=600)
    features[100:120], labels[100:120] = random.normal(size=(20, 3)) / 5, random.normal(size=20) / 10
    model = adapt_fitted_model(fit_model(features[:100], labels[:100]), features[100:], labels[100:120])
    assert get_estimated_error(model) > 0.6
