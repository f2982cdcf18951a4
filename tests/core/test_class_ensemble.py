"""The ensemble of classifiers, on simulated tasks and without Spark."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from benchmarks.class_scenarios import SCENARIOS
from s2spark.core.adaptation import Domain, Shift, adapt
from s2spark.core.adaptation.class_candidates import estimate_priors
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.method import adapt_target
from s2spark.core.adaptation.representation import Representation
from s2spark.core.data.blocks import Block
from s2spark.core.data.training import TrainingData
from s2spark.core.model_selection.search import run_search
from s2spark.core.objective.families import Binomial
from s2spark.core.objective.settings import Candidates, Penalties, Settings
from s2spark.model.schema import SOURCE

pytestmark = pytest.mark.filterwarnings("error")
PENALTIES = Penalties.from_rows(
    [(0, 1, 0, 0, 0), (0, 0.03, 0, 0, 0), (0, 1e-3, 0, 0, 0), (0.04, 1e-4, 0, 0, 0)]
)


def search_rows(features, labels, target=None, **options):
    family = Binomial().resolve_classes(int(labels.max()) + 1)
    data = TrainingData.from_arrays(features, 1.0 * labels, target, **options).assign_folds(5, 0, True)
    return run_search(data, family, Candidates.from_penalties(Settings(), PENALTIES), "auto")[1]


@cache
def get_task(name, seed=0):
    features, labels, target, truth = SCENARIOS[name](np.random.default_rng(seed))
    return search_rows(features, labels).source, target, truth


def compute_error_rate(coefficients, intercepts, target, truth):
    logits = target @ coefficients.T + intercepts
    return np.mean((logits.argmax(1) if len(intercepts) > 1 else logits[:, 0] > 0) != truth)


def compare_errors(name, keeps_rows=True, seed_count=2):
    """Return the mean error rates of the supervised model and of the ensemble."""
    errors = []
    for seed in range(seed_count):
        source, target, truth = get_task(name, seed)
        model = adapt(source if keeps_rows else replace(source, rows=None), Domain.from_features(target))
        predictors = source.unstandardize_model(source.baseline), (model.coefficients, model.intercepts)
        errors.append([compute_error_rate(*predictor, target, truth) for predictor in predictors])
    return np.mean(errors, axis=0)


@pytest.mark.parametrize("keeps_rows", [True, False])
def test_unlabeled_rows_reduce_the_error_without_a_shift(keeps_rows):
    supervised, ensemble = compare_errors("topics", keeps_rows)
    assert ensemble < 0.6 * supervised


@pytest.mark.parametrize("keeps_rows", [True, False])
@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.slow
def test_no_scenario_raises_the_error_by_six_points(name, keeps_rows):
    supervised, ensemble = compare_errors(name, keeps_rows)
    assert ensemble < supervised + 0.06


def test_an_anomalous_feature_does_not_cancel_a_shift_of_the_others():
    supervised, ensemble = compare_errors("anomalous_feature", seed_count=4)
    assert ensemble <= 1.15 * supervised


def test_the_explanation_has_the_weights_and_the_cross_validated_gain():
    features, labels, target, _ = SCENARIOS["topics"](np.random.default_rng(0))
    choice = search_rows(features, labels, target)
    weights = choice.adapted.candidate_weights
    assert sum(weights.values()) == pytest.approx(1) and choice.adapted.shift_type == "none"
    assert f"{next(iter(weights))} {max(weights.values()):.0%}" in choice.explanation
    assert "In cross-validation, its error is" in choice.explanation


def test_target_labels_propagate_to_the_unlabeled_rows():
    source, target, truth = get_task("topics")
    permuted = (truth + 1) % 6  # makes the source model misclassify every class
    model = adapt(source, Domain.from_features(target, Block.from_arrays(target[:36], 1.0 * permuted[:36])))
    target_only = search_rows(target[:36], permuted[:36]).source
    expected = compute_error_rate(*target_only.unstandardize_model(target_only.baseline), target, permuted)
    assert compute_error_rate(model.coefficients, model.intercepts, target, permuted) < expected


def test_row_order_and_sparse_storage_do_not_change_the_model():
    source, target, _ = get_task("wrong_labels")
    expected = adapt(source, Domain.from_features(target)).coefficients
    for rows in (target[::-1], sparse.csr_array(target)):
        assert_allclose(adapt(source, Domain.from_features(rows)).coefficients, expected, atol=1e-4)


def test_the_thread_count_does_not_change_the_model():
    source, target, _ = get_task("label_shift")
    domains = [StandardizedDomain(source, Domain.from_features(target), count) for count in (1, 8)]
    serial, threaded = (adapt_target(domain, Shift.from_target(domain)) for domain in domains)
    assert_allclose(threaded.coefficients, serial.coefficients, atol=1e-6)


@pytest.mark.parametrize(("class_distance", "has_clusters"), [(1.5, False), (5, True)])
def test_with_many_labels_only_separated_classes_get_cluster_candidates(class_distance, has_clusters):
    random = np.random.default_rng(0)
    labels = random.integers(2, size=1400)
    features = random.normal(size=(1400, 4)) + np.outer(labels, [class_distance, 0, 0, 0])
    weights = search_rows(features[:1200], labels[:1200], features[1200:] + 5).adapted.candidate_weights
    assert "supervised elastic net on aligned features" in weights
    assert ("Gaussian mixture on aligned features" in weights) == has_clusters


def test_the_saved_source_has_no_labeled_row():
    source = get_task("topics")[0]
    assert source.rows is not None and SOURCE.decode(SOURCE.encode(source)).rows is None


def test_unequal_weights_keep_the_supervised_model_without_a_shift():
    features, labels, target, _ = SCENARIOS["wrong_labels"](np.random.default_rng(0))
    assert not search_rows(features, labels, target, weights=1.0 + 9 * (labels == 0)).adapted.corrections


@pytest.mark.parametrize("shift", ["auto", "measurement"])
@pytest.mark.parametrize("label_count", [0, 12])
@pytest.mark.parametrize(
    "transform_rows",
    [
        lambda rows: np.tile(rows[:1], (40, 1)),
        lambda rows: np.tile(rows[:2], (20, 1)),
        lambda rows: rows[:16],
        lambda rows: np.sign(rows) * (np.arange(30) < 1),
        lambda rows: 1e6 * rows,
    ],
)
def test_degenerate_targets_give_a_finite_model(transform_rows, label_count, shift):
    source, target, truth = get_task("wrong_labels")
    rows = transform_rows(target)
    labeled = Block.from_arrays(rows[:label_count], 1.0 * truth[:label_count]) if label_count else None
    model = adapt(source, Domain.from_features(rows, labeled), shift)
    assert np.isfinite(model.coefficients).all() and np.isfinite(model.intercepts).all()


@pytest.mark.parametrize("shape", [(50, 8), (20, 60)])
def test_coefficients_reproduce_logits_that_are_linear_in_the_scores(shape):
    random = np.random.default_rng(0)
    rows = random.normal(size=shape) * np.geomspace(1, 30, shape[1])
    rows -= rows.mean(0)
    components = Representation.from_rows(rows, shape[1])
    scores = components.whiten_by_neighbors().scores
    logits = random.normal(size=(3, scores.shape[1])) @ scores.T
    assert_allclose(components.solve_coefficients(logits) @ rows.T, logits, atol=1e-3)


def test_priors_are_shrunk_only_where_sampling_explains_the_counts():
    even, uneven = estimate_priors(np.array([[8.0, 4, 6, 3, 7], [60, 4, 6, 3, 7]])[..., None])[..., 0]
    assert np.ptp(even) < 0.05 and uneven[0] > 0.7
