"""Adapting a source to a domain, for every family, without Spark."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from simulation import FEATURE_COUNT, FactorSimulator

from s2spark.core.adaptation import SHIFTS, Domain, adapt
from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.data.blocks import Block
from s2spark.core.data.training import TrainingData
from s2spark.core.model_selection.search import run_search
from s2spark.core.objective.families import Binomial, Gaussian, Multinomial, Poisson
from s2spark.core.objective.settings import Candidates, Penalties, Settings
from s2spark.exceptions import InputError
from s2spark.model.schema import SOURCE

pytestmark = pytest.mark.filterwarnings("error")
FAMILIES = {
    "gaussian": Gaussian(),
    "poisson": Poisson(),
    "binomial": Binomial(),
    "multinomial": Multinomial(3),
}
parametrize_families = pytest.mark.parametrize("family_name", FAMILIES)


def fit_source(family, features, labels, ridges=(1, 0.1, 0.01, 1e-3, 1e-4), **options):
    data = TrainingData.from_arrays(features, labels, **options).assign_folds(5, 0, family.has_classes)
    candidates = Candidates.from_penalties(
        Settings(), Penalties.from_rows((0, ridge, 0, 0, 0) for ridge in ridges)
    )
    return run_search(data, family, candidates, "auto")[1].source


def draw_rows(family_name, row_count=300, seed=1, offset=0.0, **change):
    """Return features and labels for the family `family_name`. `offset` shifts only the labels."""
    simulator = FactorSimulator()
    simulator.random = np.random.default_rng(seed)
    features, values = simulator.draw_rows(row_count, **change)
    values += offset
    labels = {"binomial": values > 0, "multinomial": np.digitize(values, [-0.5, 0.5])}.get(
        family_name, values
    )
    return features, 1.0 * (
        simulator.random.poisson(np.exp(1 + values / 2)) if family_name == "poisson" else labels
    )


@cache
def get_source(family_name):
    return fit_source(FAMILIES[family_name], *draw_rows(family_name, 150, seed=0))


def compute_loss(source, model, features, labels):
    """Return the mean loss of the adapted `model`, or of the source's baseline if it is None."""
    coefficients, intercepts = (
        (model.coefficients, model.intercepts) if model else source.unstandardize_model(source.baseline)
    )
    predictors = coefficients @ features.T + intercepts[:, None]
    return source.family.evaluate(source.family.encode_targets(labels), predictors)[0].sum(0).mean()


def build_labeled_domain(features, labels, label_count, **options):
    return Domain.from_features(
        features, Block.from_arrays(features[:label_count], labels[:label_count]), **options
    )


@parametrize_families
def test_loss_under_a_measurement_shift_is_near_the_source_loss(family_name):
    source, shifted_rows = get_source(family_name), draw_rows(family_name, artifact=1)
    model = adapt(source, Domain.from_features(shifted_rows[0]))
    assert model.shift_type == "measurement"
    assert (
        compute_loss(source, model, *shifted_rows)
        < 1.4 * compute_loss(source, None, *draw_rows(family_name))
        < compute_loss(source, None, *shifted_rows) / 1.5
    )
    assert family_name != "multinomial" or model.intercepts.sum() == pytest.approx(0, abs=1e-9)


@parametrize_families
@pytest.mark.parametrize("change", [{}, {"shift_size": 1.5}, {"shift_size": -3}, {"factor_scale": 2}])
def test_a_population_shift_is_not_corrected(family_name, change):
    source, rows = get_source(family_name), draw_rows(family_name, **change)
    model = adapt(source, Domain.from_features(rows[0]))
    assert model.shift_type != "measurement" and compute_loss(source, model, *rows) < 1.1 * compute_loss(
        source, None, *rows
    )


def test_a_new_category_is_not_a_measurement_shift():
    (features, labels), (shifted_features, truth) = (
        draw_rows("gaussian", 150, seed=0),
        draw_rows("gaussian", shift_size=1.5),
    )
    source = fit_source(Gaussian(), np.hstack([features, np.eye(3)[np.arange(150) % 3]]), labels)
    shifted_features = np.pad(shifted_features, [(0, 0), (0, 3)])
    model = adapt(source, Domain.from_features(shifted_features))
    assert (
        not model.measurement_probability
        and np.sqrt(2 * compute_loss(source, model, shifted_features, truth)) < 0.4
    )


@parametrize_families
def test_an_explicit_shift_overrides_the_inferred_one(family_name):
    source, simulator = get_source(family_name), FactorSimulator()
    features, labels = draw_rows(family_name)
    # This artifact is indistinguishable from an increase in the labels.
    features += simulator.effects @ simulator.loadings
    specified, inferred = (
        adapt(source, Domain.from_features(features), shift) for shift in ("measurement", "auto")
    )
    assert compute_loss(source, specified, features, labels) < 0.75 * compute_loss(
        source, inferred, features, labels
    )
    assert (
        adapt(source, Domain.from_features(draw_rows(family_name, artifact=1)[0]), "population").shift_type
        == "population"
    )


@parametrize_families
def test_labels_correct_a_misclassified_shift(family_name):
    source, rows = get_source(family_name), draw_rows(family_name, artifact=1, shift_size=1)
    unlabeled_model, labeled_model = (
        adapt(source, build_labeled_domain(*rows, label_count)) for label_count in (0, 30)
    )
    assert compute_loss(source, labeled_model, *rows) < 0.7 * compute_loss(source, unlabeled_model, *rows)


@parametrize_families
def test_many_labels_match_a_target_only_fit(family_name):
    features, labels = draw_rows(family_name, 2000)
    features = features[:, ::-1]  # reversing the columns makes the source coefficients uninformative
    source, target_only = (
        get_source(family_name),
        fit_source(FAMILIES[family_name], features[:1000], labels[:1000], [1e-3]),
    )
    model = adapt(source, build_labeled_domain(features, labels, 1000))
    test_rows = (features[1000:], labels[1000:])
    assert compute_loss(source, model, *test_rows) < 1.15 * compute_loss(target_only, None, *test_rows)


@pytest.mark.parametrize("offset", [2, 1e4])
def test_an_offset_of_any_size_is_fitted_and_its_error_estimate_is_accurate(offset):
    source, rows = get_source("gaussian"), draw_rows("gaussian", offset=offset)
    model = adapt(source, build_labeled_domain(*rows, 20))
    error = np.sqrt(2 * compute_loss(source, model, *rows))
    assert error < 0.4 and model.error == pytest.approx(error, rel=0.4) and len(model.held_out) == 20


def test_labels_in_the_source_calibrate_their_own_domain_only():
    first, second = draw_rows("gaussian", 100, seed=2), draw_rows("gaussian", 200, seed=3, offset=2)
    source = fit_source(
        Gaussian(), np.vstack([first[0], second[0][:30]]), np.append(first[1], second[1][:30])
    )
    for rows, label_count, test_rows in [
        (first, 100, draw_rows("gaussian")),
        (second, 30, draw_rows("gaussian", offset=2)),
    ]:
        model = adapt(source, build_labeled_domain(*rows, label_count, in_source=True))
        assert compute_loss(source, model, *test_rows) < 0.6 * compute_loss(source, None, *test_rows)


@parametrize_families
def test_the_source_itself_keeps_its_fit(family_name):
    source = get_source(family_name)
    model = adapt(
        source, build_labeled_domain(*draw_rows(family_name, 150, seed=0), 150, in_source=True), "measurement"
    )
    assert_allclose(model.coefficients, source.unstandardize_model(source.baseline)[0])


def test_weights_and_exposures_are_read():
    source, (features, labels) = get_source("poisson"), draw_rows("poisson")
    labeled = Block.from_arrays(features[:60], labels[:60])
    expected = adapt(source, Domain.from_features(features, labeled))
    with_offsets = adapt(
        source, Domain.from_features(features, replace(labeled, offsets=np.full(60, np.log(20))))
    )
    assert (with_offsets.coefficients - expected.coefficients) @ features.mean(
        0
    ) + with_offsets.intercepts == pytest.approx(expected.intercepts - np.log(20), abs=0.2)
    corrupt = Block.from_arrays(
        features[:70], np.append(labels[:60], [500] * 10), np.repeat([7, 0], [60, 10])
    )
    assert_allclose(
        adapt(source, Domain.from_features(features, corrupt)).coefficients, expected.coefficients
    )


def test_adaptation_learns_a_class_present_only_in_the_domain():
    features, labels = draw_rows("multinomial", 400)
    source_indices = np.flatnonzero(labels[:200] < 2)
    source = fit_source(Multinomial(3), features[source_indices], labels[source_indices], [0.01])
    model = adapt(source, build_labeled_domain(features[200:], labels[200:], 60))
    assert np.mean((features @ model.coefficients.T + model.intercepts).argmax(1)[labels == 2] == 2) > 0.6
    with pytest.raises(InputError, match="Class 2 is not among"):
        adapt(get_source("binomial"), build_labeled_domain(features, labels, 60))


@parametrize_families
def test_tiny_and_constant_domains_give_finite_models(family_name):
    source, (features, labels) = get_source(family_name), draw_rows(family_name, 30, artifact=1)
    domains = [Domain.from_features(features[rows]) for rows in ([], [0], [0] * 30)]
    domains += [build_labeled_domain(features[rows], labels, len(rows)) for rows in ([0], [0, 1], [0] * 30)]
    for domain in domains:
        for shift in SHIFTS:
            model = adapt(source, domain, shift)
            assert np.isfinite([*model.coefficients.ravel(), model.error, *vars(model.shift).values()]).all()
    assert not adapt(source, domains[0], "measurement").corrections


@pytest.mark.parametrize("row_count", [2, 3, 5, 10])
@pytest.mark.parametrize("change", [{}, {"shift_size": 3}, {"artifact": 0.1}])
def test_few_rows_do_not_increase_the_loss_with_an_explicit_shift(row_count, change):
    source, shift = get_source("gaussian"), "population" if "shift_size" in change else "measurement"
    rows = draw_rows("gaussian", **change)
    models = [
        adapt(source, Domain.from_features(rows[0][start:][:row_count]), shift) for start in range(0, 200, 10)
    ]
    assert max(compute_loss(source, model, *rows) for model in models) < 1.1 * compute_loss(
        source, None, *rows
    )


def test_five_rows_correct_a_large_artifact():
    source, rows = get_source("gaussian"), draw_rows("gaussian", artifact=3)
    assert compute_loss(source, adapt(source, Domain.from_features(rows[0][:5])), *rows) < 0.2 * compute_loss(
        source, None, *rows
    )


@parametrize_families
def test_saving_storage_and_units_change_nothing(family_name):
    source, (features, labels) = (
        replace(get_source(family_name), rows=None),
        draw_rows(family_name, artifact=1),
    )
    # Some classifiers are fitted in float32 on unscaled features, so they are invariant only to uniform scaling.
    units, tolerance = (1e4, 0.02) if source.has_classes else (np.logspace(-4, 4, FEATURE_COUNT), 1e-5)
    source_features = draw_rows(family_name, 150, seed=0)[0]
    saved = {name: np.array(array.tolist()) for name, array in SOURCE.encode(source).items()}
    for label_count in (0, 15):
        domain = build_labeled_domain(features, labels, label_count)
        expected = adapt(source, domain).coefficients
        for source_variant, rows, scale in [
            (SOURCE.decode(saved), domain, 1),
            (source, replace(domain, moments=domain.moments.drop_scatter()), 1),
            (source, build_labeled_domain(sparse.csr_array(features), labels, label_count), 1),
            (
                replace(source, center=source.center * units, scale=source.scale * units),
                build_labeled_domain(features * units, labels, label_count),
                units,
            ),
        ]:
            assert_allclose(adapt(source_variant, rows).coefficients * scale, expected, atol=tolerance)
    assert not any(np.isin(source_features, array).any() for array in saved.values() if array.dtype == float)


def test_the_order_of_many_rows_changes_nothing():
    source, (features, labels) = get_source("binomial"), draw_rows("binomial", 3000, artifact=1)
    mixed, by_class = (
        adapt(source, Domain.from_features(rows)) for rows in (features, features[labels.argsort()])
    )
    assert_allclose(mixed.coefficients, by_class.coefficients, atol=1e-6)


@pytest.mark.parametrize("labeled", [15, 500])
def test_unshifted_rows_have_an_insignificant_distance(labeled):
    source = fit_source(Gaussian(), *draw_rows("gaussian", labeled, seed=0))
    shift = adapt(source, Domain.from_features(draw_rows("gaussian", 1000)[0])).shift
    assert (
        shift.is_within_noise
        and shift.distance < 0.5
        and 0.6 < shift.scale_ratio < 1.6
        and not shift.residual_distance
    )


@pytest.mark.parametrize("family_name", ["gaussian", "binomial"])
def test_hashed_text_keeps_its_loss_with_a_low_rank_covariance(family_name):
    random, feature_count = np.random.default_rng(0), 2**18
    term_indices = random.zipf(1.2, (1600, 60)) * 7919 % feature_count
    rows = sparse.csr_array(
        (np.ones(term_indices.size), (np.arange(term_indices.size) // 60, term_indices.ravel())),
        (1600, feature_count),
    )
    values = rows @ random.normal(size=feature_count)
    labels = values if family_name == "gaussian" else 1.0 * (values > np.median(values))
    source = fit_source(FAMILIES[family_name], rows[:1200], labels[:1200], [1])
    assert source.covariance.is_residual_dominated and source.eigenvectors.size <= 2**20
    for label_count in (0, 30):
        model = adapt(source, build_labeled_domain(rows[1200:], labels[1200:], label_count))
        assert compute_loss(source, model, rows[1230:], labels[1230:]) < 1.05 * compute_loss(
            source, None, rows[1230:], labels[1230:]
        )


@pytest.mark.parametrize("row_count", [3, 40])
def test_covariance_operations_match_the_dense_matrix(row_count):
    first, second, vectors = np.random.default_rng(0).normal(size=(3, row_count, 12))
    matrix = first.T @ first + 0.3 * second.T @ second
    first_covariance, second_covariance = (
        Covariance.from_factor(factor, (factor**2).sum()) for factor in (first, second)
    )
    total = first_covariance.add_weighted(second_covariance, 1, 0.3)
    assert_allclose(total.compute_variance(vectors), np.diag(vectors @ matrix @ vectors.T))
    assert_allclose(total.solve(vectors, 0.1), np.linalg.solve(matrix + 0.1 * np.eye(12), vectors.T).T)


@pytest.mark.parametrize(("label_count", "typos"), [(1, [100]), (2, [100]), (8, [100]), (2, [-999, -999])])
def test_a_mistyped_label_is_ignored_and_reported(label_count, typos):
    source, (features, labels) = get_source("gaussian"), draw_rows("gaussian")
    adapted = adapt(
        source, build_labeled_domain(features, np.append(typos, labels[len(typos) :]), label_count)
    )
    assert compute_loss(source, adapted, features, labels) < 1.3 * compute_loss(
        source, None, features, labels
    )
    assert adapted.corrections[-1] == "stray labels ignored"


def test_consistent_labels_are_fitted_at_any_offset():
    source, (features, labels) = get_source("gaussian"), draw_rows("gaussian", offset=100)
    assert (
        compute_loss(source, adapt(source, build_labeled_domain(features, labels, 3)), features, labels) < 0.3
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_new_category_does_not_cancel_a_population_shift(seed):
    random = np.random.default_rng(seed)
    x, categories = random.normal(size=(280, 5)), np.append(random.integers(0, 3, 80), np.full(200, 3))
    x[80:, 0] += 2
    y = x @ [2, -1, 1, 0.5, 0] + np.where(categories < 3, categories, 1) + random.normal(0, 0.5, 280)
    x = np.c_[x, np.eye(4)[categories]]
    source = fit_source(Gaussian(), x[:80], y[:80], ridges=(0.1, 1e-3, 1e-7))
    assert compute_loss(source, adapt(source, Domain.from_features(x[80:])), x[80:], y[80:]) < 0.3


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("weight", [1e3, 1e4])
def test_one_large_weight_does_not_determine_the_model(weight, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(280, 5))
    y = x @ [2, -1, 1, 0.5, 0] + random.normal(0, 0.5, 280)
    ridges, weights = np.logspace(1.5, -7.5, 19), np.append(weight, np.ones(79))
    source = fit_source(Gaussian(), x[:80], y[:80], ridges, weights=weights)
    assert compute_loss(source, adapt(source, Domain.from_features(x[80:])), x[80:], y[80:]) < 0.5


def test_an_outlying_label_raises_the_error_estimate_but_not_the_loss():
    source, (features, labels) = get_source("gaussian"), draw_rows("gaussian", offset=1.0)
    # The first label is shifted by 6 standard deviations, which is below the exclusion threshold.
    outlying = labels + 6 * labels.std() * (np.arange(len(labels)) == 0)
    clean, corrupt = (
        adapt(source, build_labeled_domain(features, values, 20)) for values in (labels, outlying)
    )
    assert compute_loss(source, corrupt, features, labels) < 1.1 * compute_loss(
        source, clean, features, labels
    )
    assert corrupt.error > 2 * clean.error
