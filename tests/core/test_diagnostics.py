"""Intervals, error estimates and novelty, without Spark."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from fitted_models import fit_model
from monitoring_fixtures import SIMULATORS
from numpy.testing import assert_allclose
from scipy import sparse
from simulation import FactorSimulator

from s2spark.core.adaptation.domain_statistics import LABELED_ROW, VALIDATION_ROW, DomainStatistics, Sampling
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.adapter import Adapter
from s2spark.core.data.blocks import Block, to_dense
from s2spark.core.objective.families import Binomial, Poisson
from s2spark.model.schema import FITTED_MODEL

pytestmark = pytest.mark.filterwarnings("error")


def adapt_model(model, features, labels=(), role=VALIDATION_ROW, domain_count=1, key=None):
    """Return `model` adapted to `features`, whose first rows have `labels`."""
    is_labeled = np.arange(features.shape[0]) < len(labels)
    block = replace(
        Block.from_arrays(features, np.pad(labels, (0, (~is_labeled).sum()))), roles=role * is_labeled
    )
    adapter = Adapter(model.source, model.labeled, model.reference, "auto", True, domain_count)
    rows = DomainStatistics.from_block(block, Sampling(), np.random.default_rng(0))
    return model.update_domains(
        {key: adapter.adapt_rows(rows, detect_outliers=False)}, keep_others=key is not None
    )


def compute_novelty(model, features, domain_index=0):
    return model.build_scorer().compute_novelty(features, np.full(features.shape[0], domain_index))


def compute_scores(model, features, coverage=0.9, offsets=0.0):
    return model.build_scorer(coverage=coverage).score(features, np.zeros(len(features), int), offsets)


def find_covered_rows(model, features, labels, *arguments):
    scores = compute_scores(model, features, *arguments)
    return (scores["lower"] <= labels) & (labels <= scores["upper"])


def compute_error_ratio(model, features, labels):
    """Return the actual error divided by the estimated one."""
    family = model.source.family
    means = family.compute_mean(model.get_predictor(None)(features).T).T
    return (
        HeldOut(labels, means, np.ones(len(labels))).compute_error(family) / model.profiles[0].errors.expected
    )


@cache
def fit_spectra_model():
    random = np.random.default_rng(0)
    features = SIMULATORS["spectra"](random, 80)
    target_rows = 1.1 * SIMULATORS["spectra"](random, 600) + np.linspace(0, 1, 60) ** 2
    return fit_model(features, features[:, 20] + random.normal(size=80) / 50), target_rows


def corrupt_rows(rows):
    spike_mask = np.arange(rows.shape[1]) == 17
    half_mask = np.arange(rows.shape[1]) < rows.shape[1] / 2
    return np.vstack(
        [
            100 * rows,
            rows / 100,
            0 * rows,
            rows * half_mask,
            rows[:, ::-1],
            rows + spike_mask,
            rows - 999 * spike_mask,
        ]
    )


@pytest.mark.parametrize("noise", ["normal", "laplace", "uniform"])
def test_intervals_reach_their_coverage_for_each_noise_distribution(noise):
    random = np.random.default_rng(1)
    features = random.normal(size=(6000, 5))
    labels = features[:, 0] + getattr(random, noise)(size=6000)
    model = fit_model(features[:1000], labels[:1000])
    for coverage in (0.5, 0.9, 0.97):
        assert find_covered_rows(model, features[1000:], labels[1000:], coverage).mean() == pytest.approx(
            coverage, abs=0.03
        )
    assert model.profiles[0].errors.basis == "source"


def test_overfitted_labels_do_not_narrow_the_intervals():
    random = np.random.default_rng(2)
    features = random.normal(size=(1000, 150))
    labels = features[:, :20].sum(1) + random.normal(size=1000)
    model = fit_model(features[:100], labels[:100])
    for candidate in (model, adapt_model(model, features[:50], labels[:50], LABELED_ROW)):
        assert 0.85 < find_covered_rows(candidate, features[100:], labels[100:]).mean() < 0.98


def test_target_labels_calibrate_the_intervals():
    fractions, ratios = [], []
    for seed in range(8):
        simulator = FactorSimulator(seed)
        features, labels = simulator.draw_rows(400, artifact=1.0)
        labels += 2 + simulator.random.normal(size=400)  # label noise that is independent of the features
        model = adapt_model(fit_model(simulator.features, simulator.labels), features, labels[:20])
        fractions.append(find_covered_rows(model, features[20:], labels[20:]).mean())
        ratios.append(compute_error_ratio(model, features[20:], labels[20:]))
    errors = model.profiles[0].errors
    assert 0.85 < np.mean(fractions) < 0.95 and 0.85 < np.mean(ratios) < 1.2
    assert (errors.basis, errors.count, errors.pairs[:, 2].sum()) == ("own labels", 20, 20)
    assert not np.isin(errors.pairs[:, 1], labels).any()


@pytest.mark.parametrize("selector", ["auto", "cv", "tri"])
@pytest.mark.parametrize("change", [{"artifact": 1.0}, {"shift_size": 3.0}])
def test_without_labels_the_error_is_widened_for_the_shift(selector, change):
    simulator = FactorSimulator()
    features, labels = simulator.draw_rows(**change)
    model = fit_model(simulator.features, simulator.labels, selector=selector, unlabeled=features)
    assert model.profiles[0].errors.basis == "source, widened"
    assert (
        0.3 < compute_error_ratio(model, features, labels) < 1.1
        and find_covered_rows(model, features, labels).mean() > 0.85
    )


def test_counts_are_covered_at_every_exposure():
    random = np.random.default_rng(3)
    features, offsets = random.normal(size=(6000, 3)), random.uniform(0, 7, 6000)
    counts = 1.0 * random.poisson(np.exp(1 + features[:, 0] / 3 + offsets) * random.gamma(20, 1 / 20, 6000))
    model = fit_model(features[:800], counts[:800], Poisson(), offsets=offsets[:800])
    is_covered = find_covered_rows(model, features, counts, 0.9, offsets)
    assert_allclose([is_covered[offsets < 2].mean(), is_covered[offsets > 5].mean()], 0.9, atol=0.04)
    assert compute_scores(model, features, offsets=-5)["lower"].min() == 0


def test_a_classifiers_error_is_a_rate():
    simulator = FactorSimulator(classes=True, labeled=500)
    model = fit_model(simulator.features, simulator.labels, Binomial())
    assert compute_error_ratio(model, *simulator.draw_rows(3000)) == pytest.approx(1, abs=0.25)
    pairs = model.source_profile.errors.pairs
    assert pairs[pairs[:, 0] != pairs[:, 1], 2].sum() / 500 == pytest.approx(model.table["estimatedError"][0])


@pytest.mark.parametrize("simulator_name", SIMULATORS)
def test_few_inliers_are_novel_in_dense_and_sparse_storage(simulator_name):
    random, fractions = np.random.default_rng(4), []
    for _ in range(3):
        labeled, target, test_rows = (
            SIMULATORS[simulator_name](random, row_count) for row_count in (400, 400, 600)
        )
        model = adapt_model(fit_model(labeled, random.normal(size=400)), target)
        fractions.append(
            [
                np.mean(compute_novelty(model, to_dense(test_rows), domain_index) > 1)
                for domain_index in (0, 1)
            ]
        )
    assert 0 < np.mean(fractions, axis=0).max() <= 0.03
    assert_allclose(
        compute_novelty(model, sparse.csr_array(test_rows)),
        compute_novelty(model, to_dense(test_rows)),
        rtol=1e-6,
    )


@pytest.mark.parametrize(("rows", "domain_count"), [(8, 1), (60, 1), (400, 1), (60, 10_000)])
def test_corrupt_rows_are_novel_on_an_adapted_instrument(rows, domain_count):
    model, target_rows = fit_spectra_model()
    assert compute_novelty(model, target_rows).min() > 1
    model = adapt_model(model, target_rows[:rows], domain_count=domain_count)
    assert np.mean(compute_novelty(model, target_rows[400:]) > 1) <= 0.03
    assert compute_novelty(model, corrupt_rows(target_rows[400:])).min() > 1
    assert (
        np.ptp([compute_scores(model, 100 * target_rows[:1])[bound] for bound in ("lower", "upper")])
        > 100 * model.table["estimatedError"][0]
    )


def test_corrupt_rows_used_in_adaptation_are_novel():
    model, target_rows = fit_spectra_model()
    corrupted = corrupt_rows(target_rows[:1])[1:-1]
    assert compute_novelty(adapt_model(model, np.vstack([target_rows[:300], corrupted])), corrupted).min() > 1


def test_unseen_categories_are_novel_until_they_are_common():
    random = np.random.default_rng(5)
    rows = np.hstack([np.eye(4)[random.integers(3, size=200)], random.normal(size=(200, 2))])
    model = fit_model(rows, rows[:, 4])
    unseen_rows = np.array([[0, 0, 0, 1, 0.1, 0.2], [0, 0, 0, 0, 0.1, 0.2]])
    assert compute_novelty(model, unseen_rows).min() > 1
    drop_first_model = fit_model(rows[:, 1:], rows[:, 4])  # the first category has no column
    assert compute_novelty(drop_first_model, unseen_rows[:, 1:]).round().tolist() == [2, 0]
    rows[:50, :4] = unseen_rows[0, :4]
    assert compute_novelty(adapt_model(model, rows), unseen_rows[:1]) < 1


def test_a_sentinel_value_within_a_features_range_is_novel():
    rows = 1000 * np.random.default_rng(6).normal(size=(100, 3))
    assert (
        compute_novelty(fit_model(rows, rows[:, 0]), np.array([[-999.0, 0, 0], [-998, 0, 0]])) > 1
    ).tolist() == [
        True,
        False,
    ]


def test_mixed_domains_match_single_domain_scores_after_saving():
    model, target_rows = fit_spectra_model()
    model = adapt_model(
        adapt_model(model, target_rows[:100], key="many"), target_rows[:5] + 1, target_rows[:2, 0], key="few"
    )
    domain_indices = np.arange(90) % 4
    mixed_novelty = (
        FITTED_MODEL.decode(FITTED_MODEL.encode(model))
        .build_scorer()
        .compute_novelty(target_rows[:90], domain_indices)
    )
    for domain_index in range(4):
        assert_allclose(
            mixed_novelty[domain_indices == domain_index],
            compute_novelty(model, target_rows[:90], domain_index)[domain_indices == domain_index],
        )


def test_constant_features_and_labels_give_finite_scores():
    model = adapt_model(fit_model(np.ones((12, 3)), np.full(12, 2.0)), np.ones((1, 3)))
    scores = compute_scores(model, np.array([[1.0, 1, 1], [1, 2, 1]]))
    assert scores["novelty"].tolist() == [0, 2] and scores["lower"].tolist() == scores["upper"].tolist() == [
        2,
        2,
    ]
