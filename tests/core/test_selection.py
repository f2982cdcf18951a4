"""The search's selectors and default grid, on simulated shifts and without Spark."""

from dataclasses import replace

import numpy as np
import pytest
from simulation import FEATURE_COUNT, FactorSimulator
from sklearn.linear_model import Ridge

from s2spark.core.adaptation import Domain, adapt
from s2spark.core.data.blocks import Block
from s2spark.core.data.training import RoleRows, TrainingData, add_sums
from s2spark.core.model_selection import tri_adj
from s2spark.core.model_selection.grid import build_default_grid
from s2spark.core.model_selection.samplers import sample_candidate_indices, sample_ratios
from s2spark.core.model_selection.search import run_search
from s2spark.core.model_selection.selectors import Choice
from s2spark.core.model_selection.target_evaluation import AdaptationConfig
from s2spark.core.objective.families import Binomial, Gaussian
from s2spark.core.objective.settings import Candidates, Penalties, Settings
from s2spark.exceptions import InputError


def search_default_grid(data, selector="auto", classes=False, fixed=None, **options):
    family = Binomial() if classes else Gaussian()
    config = AdaptationConfig.from_penalties("auto", fixed or {})
    grid = build_default_grid(
        data, family, Settings(), fixed or {}, adapting=selector == "auto" and config.refits
    )
    return run_search(
        data, family, Candidates.from_penalties(Settings(), grid), selector, config=config, **options
    )


def compute_error(candidate_fits, choice, features, labels):
    """Return the RMSE or error rate of `choice`, or of the baseline if `choice` is None."""
    choice = choice or Choice(candidate_fits.baseline, 0.0, {}, "")
    predictions = candidate_fits.family.compute_mean(
        choice.get_predictor(candidate_fits.fits)(features)[:, 0]
    )
    if candidate_fits.family.has_classes:
        return np.mean(np.rint(predictions) != labels)
    return np.sqrt(np.mean((predictions - labels) ** 2))


def compute_error_ratio(seed, classes=False, **change):
    simulator = FactorSimulator(seed, classes)
    target = simulator.draw_rows(**change)
    candidate_fits, choice = search_default_grid(simulator.build_data(target[0]), classes=classes)
    return compute_error(candidate_fits, choice, *target) / compute_error(candidate_fits, None, *target)


def simulate_distributed(data):
    """Return `data` as Spark provides it for many rows: moments, and a pass over two partitions."""

    def run_pass(functions, _):
        partitions = {
            role: data.get_role_rows(role).block.split_by_rows((data.get_role_rows(role).count + 1) // 2)
            for role in functions
        }
        return {role: add_sums(*map(function, partitions[role])) for role, function in functions.items()}

    all_rows = (data.labeled, data.unlabeled, data.validation)
    return TrainingData(
        *(replace(rows, block=None) if rows.has_scatter else rows for rows in all_rows), run_pass
    )


@pytest.mark.parametrize("change", [{"artifact": 1}, {"artifact_std": 2}])
def test_auto_corrects_a_measurement_shift(change):
    assert np.median([compute_error_ratio(seed, **change) for seed in range(5)]) < 0.5


def test_auto_corrects_a_measurement_shift_for_classes():
    assert np.median([compute_error_ratio(seed, classes=True, artifact=1) for seed in range(3)]) < 0.6


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "change", [{"shift_size": 1.5}, {"shift_size": 4}, {"factor_scale": 2.5}, {"factor_scale": 0.3}]
)
@pytest.mark.slow
def test_auto_matches_the_baseline_under_covariate_shift(seed, change):
    assert compute_error_ratio(seed, **change) < 1.15


@pytest.mark.parametrize(("classes", "change"), [(False, {}), (True, {"shift_size": 4})])
def test_auto_equals_the_supervised_search_without_a_measurement_shift(classes, change):
    simulator = FactorSimulator(classes=classes)
    data = simulator.build_data(simulator.draw_rows(**change)[0])
    (candidate_fits, choice) = search_default_grid(data, "auto", classes)
    (supervised, supervised_choice) = search_default_grid(data, "cv", classes, {"gamma1": 0})
    np.testing.assert_allclose(
        choice.get_predictor(candidate_fits.fits).coefficients,
        supervised.fits.coefficients[supervised_choice.index],
        atol=1e-6,
    )
    assert "supervised elastic net" in choice.explanation


@pytest.mark.parametrize("row_count", [2, 3, 5, 10])
@pytest.mark.slow
def test_few_unlabeled_rows_keep_the_error_near_the_baseline(row_count):
    for seed in range(10):
        simulator = FactorSimulator(seed)
        target = simulator.draw_rows(artifact=[0.2, 1][seed % 2])
        candidate_fits, choice = search_default_grid(simulator.build_data(target[0][:row_count]))
        assert compute_error(candidate_fits, choice, *target) < 1.2 * compute_error(
            candidate_fits, None, *target
        )


def test_random_candidates_form_paths():
    penalties = Penalties.from_rows(sample_ratios(40, 0))
    assert np.bincount(penalties.assign_path_ids()).min() >= 5 and len(set(penalties.lambda2)) == 40
    grid = Candidates.from_penalties(
        Settings(), Penalties.from_rows((0, r, g, 1, 0) for r in range(20) for g in range(30))
    )
    drawn = grid.take(sample_candidate_indices(grid, 40, 0)).penalties
    assert drawn.size == 40 and np.median(np.bincount(drawn.assign_path_ids())) >= 5


def test_unequal_weights_count_as_fewer_rows():
    simulator = FactorSimulator()
    unlabeled, (features, labels) = simulator.draw_rows()[0], simulator.draw_rows(40)
    weights = np.append(1e4, np.ones(39))
    data = replace(
        simulator.build_data(unlabeled),
        validation=RoleRows.from_block(Block.from_arrays(features, labels + 0.3, weights)),
    )
    assert data.validation.merge_moments().effective_count == pytest.approx(1, abs=0.01)
    # An offset cannot be estimated from one effective row.
    assert search_default_grid(data, "validation")[1].offset == 0
    equally_weighted = replace(
        data, validation=RoleRows.from_block(Block.from_arrays(features, labels + 0.3))
    )
    assert search_default_grid(equally_weighted, "validation")[1].offset > 0.1


def test_auto_with_gamma1_fixed_at_zero_is_cross_validation():
    simulator = FactorSimulator()
    _, choice = search_default_grid(
        simulator.build_data(simulator.draw_rows(artifact=1)[0]), fixed={"gamma1": 0}
    )
    assert choice.index == choice.scores["cvLoss"].argmin() and not choice.adapted.corrections


def test_the_explanation_names_the_shift_and_the_correction():
    simulator = FactorSimulator()
    _, choice = search_default_grid(simulator.build_data(simulator.draw_rows(artifact=1)[0]))
    assert f"{choice.adapted.shift.distance:.1f} times as far" in choice.explanation
    assert "change of instrument" in choice.explanation and "labeled mean" in choice.explanation
    assert choice.index == choice.scores["targetRisk"].argmin() and "groups" not in choice.explanation


def test_pooled_instruments_are_reported_and_improve_on_the_labeled_mean():
    simulator = FactorSimulator()
    instrument_rows = [simulator.draw_rows(150, artifact=size) for size in (1, -0.5)]
    candidate_fits, choice = search_default_grid(
        simulator.build_data(np.vstack([features for features, _ in instrument_rows]))
    )
    assert "several groups" in choice.explanation
    assert all(compute_error(candidate_fits, choice, *rows) < 0.7 * rows[1].std() for rows in instrument_rows)
    assert (
        "groups"
        not in search_default_grid(simulator.build_data(simulator.draw_rows(artifact_std=2)[0]))[
            1
        ].explanation
    )


def test_search_equals_adapting_its_source_afterward():
    simulator = FactorSimulator()
    unlabeled, target_labeled = (
        simulator.draw_rows(artifact=1, artifact_std=0.5)[0],
        simulator.draw_rows(10, artifact=1),
    )
    candidate_fits, choice = search_default_grid(simulator.build_data(unlabeled, target_labeled))
    later = adapt(
        search_default_grid(simulator.build_data())[1].source,
        Domain.from_features(np.vstack([unlabeled, target_labeled[0]]), Block.from_arrays(*target_labeled)),
    )
    np.testing.assert_allclose(
        choice.get_predictor(candidate_fits.fits).coefficients, later.coefficients, atol=1e-6
    )


@pytest.mark.parametrize("fixed", [{"gamma1": 0.3}, {"lambda1": 0.01}, {"gamma3": 0}])
def test_auto_adapts_whatever_penalties_are_fixed(fixed):
    simulator = FactorSimulator()
    target = simulator.draw_rows(artifact=1)
    assert compute_error(*search_default_grid(simulator.build_data(target[0]), fixed=fixed), *target) < 0.45


def test_without_an_intercept_the_coefficients_correct_the_mean():
    simulator, settings = FactorSimulator(), Settings(fit_intercept=False)
    target = simulator.draw_rows(artifact=1)
    for target_labeled in (None, simulator.draw_rows(10, artifact=1)):
        data = simulator.build_data(target[0], target_labeled)
        grid = Candidates.from_penalties(settings, build_default_grid(data, Gaussian(), settings, {}))
        candidate_fits, choice = run_search(data, Gaussian(), grid, "auto")
        assert choice.get_predictor(candidate_fits.fits).intercepts == 0
        assert (
            compute_error(candidate_fits, choice, *target)
            < 0.4
            < 1
            < compute_error(candidate_fits, None, *target)
        )


def test_tri_rejects_fits_that_extrapolate_on_the_unlabeled_rows():
    simulator = FactorSimulator()
    candidate_fits, choice = search_default_grid(
        simulator.build_data(simulator.draw_rows(artifact_std=5)[0]), "tri"
    )
    assert not choice.scores["admissible"][candidate_fits.baseline]


@pytest.mark.parametrize("selector", ["cv", "tri", "adj"])
def test_only_auto_and_validation_read_target_labels(selector):
    simulator = FactorSimulator()
    features, labels = simulator.draw_rows(40, artifact=1)
    original, scrambled = (
        search_default_grid(simulator.build_data(validation=(features, values)), selector)[1]
        for values in (labels, 100 + simulator.random.permutation(labels))
    )
    assert (original.index, original.offset, original.explanation) == (
        scrambled.index,
        0,
        scrambled.explanation,
    )
    np.testing.assert_equal(original.scores, scrambled.scores)


@pytest.mark.parametrize("selector", ["auto", "validation", "tri", "adj"])
def test_the_choice_ignores_the_labels_unit_and_origin(selector):
    simulator = FactorSimulator()
    unlabeled, (features, labels) = simulator.draw_rows(artifact=1)[0], simulator.draw_rows(20, artifact=1)
    _, original = search_default_grid(simulator.build_data(unlabeled, (features, labels)), selector)
    simulator.labels = 1e4 * simulator.labels + 1e6
    _, scaled = search_default_grid(simulator.build_data(unlabeled, (features, 1e4 * labels + 1e6)), selector)
    assert scaled.index == original.index
    assert scaled.offset == pytest.approx(1e4 * original.offset)


@pytest.mark.parametrize(
    ("selector", "classes"), [("auto", False), ("adj", False), ("validation", False), ("validation", True)]
)
def test_distributed_rows_give_the_in_memory_scores(selector, classes):
    simulator = FactorSimulator(classes=classes, labeled=400)
    data = simulator.build_data(simulator.draw_rows(artifact=1)[0], simulator.draw_rows(40, artifact=1))
    grid = Penalties.from_rows([(0, ridge, gamma1, 10, 1) for ridge in (1, 0.1, 0.01) for gamma1 in (0, 0.1)])
    family = Binomial() if classes else Gaussian()
    in_memory, distributed = (
        run_search(rows, family, Candidates.from_penalties(Settings(), grid), selector)[1]
        for rows in (data, simulate_distributed(data))
    )
    assert (distributed.index, distributed.explanation) == (in_memory.index, in_memory.explanation)
    for name, scores in in_memory.scores.items():
        np.testing.assert_allclose(distributed.scores[name], scores, rtol=1e-4, atol=1e-7)


def test_tri_and_adj_are_the_published_rules_on_cross_validated_errors():
    simulator, ridges = FactorSimulator(labeled=30), np.logspace(1, -6, 8)
    unlabeled = simulator.draw_rows(artifact_std=2)[0]
    data = simulator.build_data(unlabeled)
    candidates = Candidates.from_penalties(Settings(), Penalties.from_rows([(0, r, 0, 0, 0) for r in ridges]))
    for method in tri_adj.METHODS:
        candidate_fits, choice = run_search(data, Gaussian(), candidates, method)
        predictions = (
            rows @ candidate_fits.fits.coefficients[:, 0].T + candidate_fits.fits.intercepts[:, 0]
            for rows in (unlabeled, simulator.features)
        )
        distances = [
            np.sqrt(np.mean((values[:, None] - values[:, :, None]) ** 2, axis=0)) for values in predictions
        ]
        assert choice.index == tri_adj.choose_hypothesis(
            method, np.sqrt(2 * choice.scores["cvLoss"]), *distances
        )


def test_cross_validation_matches_scikit_learn():
    simulator = FactorSimulator()
    data, scaled = simulator.build_data(), simulator.features / simulator.features.std(0)
    _, choice = run_search(
        data,
        Gaussian(),
        Candidates.from_penalties(Settings(), Penalties.from_rows([(0, 0.05, 0, 0, 0)])),
        "cv",
    )
    losses = []
    for held_out in (data.labeled.block.folds == fold for fold in data.folds):
        model = Ridge(alpha=0.1 * (~held_out).sum()).fit(scaled[~held_out], simulator.labels[~held_out])
        losses.extend((model.predict(scaled[held_out]) - simulator.labels[held_out]) ** 2 / 2)
    assert choice.scores["cvLoss"] == pytest.approx([np.mean(losses)])


@pytest.mark.parametrize("selector", ["auto", "validation"])
@pytest.mark.parametrize("classes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_validation_rows_fit_an_offset_that_no_feature_shows(classes, selector):
    simulator = FactorSimulator(classes=classes)
    # The labels include a shift of the latent factors, which is then subtracted from the features.
    features, labels = simulator.draw_rows(400, shift_size=1)
    features -= simulator.effects @ simulator.loadings
    data = simulator.build_data(features[40:], (features[:40], labels[:40]))
    (candidate_fits, with_offset), (_, without_offset) = (
        search_default_grid(data, selector, classes, fit_offset=fit_offset) for fit_offset in (True, False)
    )
    assert with_offset.offset > 0 == without_offset.offset and "validation rows" in with_offset.explanation
    errors = [
        compute_error(candidate_fits, choice, features[40:], labels[40:])
        for choice in (with_offset, without_offset)
    ]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize("selector", ["auto", "validation"])
@pytest.mark.slow
def test_twenty_labels_keep_the_error_near_the_baseline_without_a_shift(selector):
    ratios = []
    for seed in range(5):
        simulator = FactorSimulator(seed)
        target = simulator.draw_rows()
        candidate_fits, choice = search_default_grid(
            simulator.build_data(target[0], simulator.draw_rows(20)), selector
        )
        ratios.append(
            compute_error(candidate_fits, choice, *target) / compute_error(candidate_fits, None, *target)
        )
    assert np.mean(ratios) < 1.05


def test_selection_uses_cross_validation_without_unlabeled_rows():
    data = FactorSimulator().build_data()
    _, choice = search_default_grid(data)
    assert choice.index == choice.scores["cvLoss"].argmin() and "no unlabeled rows" in choice.explanation
    with pytest.raises(InputError, match="needs unlabeled rows"):
        search_default_grid(data, "tri")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("selector", ["auto", "validation", "tri", "adj"])
@pytest.mark.parametrize("case", ["constant label", "exact label", "two labeled rows", "one target row"])
def test_degenerate_data_gives_a_model(selector, case):
    simulator = FactorSimulator(labeled=2 if case == "two labeled rows" else 40)
    simulator.labels = {"constant label": np.ones(40), "exact label": simulator.features[:, 0]}.get(
        case, simulator.labels
    )
    target = simulator.draw_rows(1 if case == "one target row" else 30, artifact=1)
    candidate_fits, choice = search_default_grid(simulator.build_data(validation=target), selector)
    assert np.isfinite(compute_error(candidate_fits, choice, *target))
    assert "nan" not in choice.explanation


def test_validation_works_without_folds():
    simulator = FactorSimulator()
    _, choice = search_default_grid(
        TrainingData.from_arrays(simulator.features, simulator.labels, None, simulator.draw_rows(20)),
        "validation",
    )
    assert "cvLoss" not in choice.scores and choice.index == choice.scores["targetRisk"].argmin()


@pytest.mark.parametrize(("family", "max_size"), [(Gaussian(), 450), (Binomial(), 120)])
def test_the_default_grid_contains_the_supervised_grid(family, max_size):
    simulator = FactorSimulator(classes=family.has_classes)
    data = simulator.build_data(simulator.draw_rows()[0])
    full_grid, supervised, without_unlabeled = (
        np.column_stack(build_default_grid(rows, family, Settings(), fixed))
        for rows, fixed in [
            (data, {}),
            (data, {"gamma1": 0}),
            (replace(data, unlabeled=RoleRows(FEATURE_COUNT, {})), {}),
        ]
    )
    assert len(full_grid) <= max_size and (supervised[:, 0] == 0).any() and (supervised[:, 0] > 0).any()
    np.testing.assert_array_equal(full_grid[full_grid[:, 2] == 0], supervised)
    np.testing.assert_array_equal(without_unlabeled, supervised)


def test_a_classifier_replaces_the_baseline_only_on_a_significant_validation_gain():
    random = np.random.default_rng(0)
    features = random.normal(size=(340, 3))
    scores = features.sum(1) + random.logistic(size=340)
    choices = {}
    for name, threshold in {"same": 0, "shifted": 4}.items():
        validation = features[300:], scores[300:] > threshold
        data = TrainingData.from_arrays(features[:300], scores[:300] > 0, validation=validation).assign_folds(
            5, 0, True
        )
        candidate_fits, choices[name] = search_default_grid(data, "validation", classes=True)
    assert (choices["same"].index, choices["same"].offset) == (candidate_fits.baseline, 0)
    assert choices["shifted"].offset < 0
