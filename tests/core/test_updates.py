"""`adapt` as an update: over months, with repeated and corrected labels, and across a change of instrument."""

from functools import cache

import numpy as np
import pytest
from fitted_models import adapt_fitted_model, compute_coverage, compute_error, fit_model, get_estimated_error
from numpy.testing import assert_allclose
from simulation import FactorSimulator

from s2spark.core.objective.families import Binomial, Gaussian, Multinomial, Poisson
from s2spark.model.schema import FITTED_MODEL

pytestmark = pytest.mark.filterwarnings("error")
FAMILIES = {
    "gaussian": Gaussian(),
    "poisson": Poisson(),
    "binomial": Binomial(),
    "multinomial": Multinomial(3),
}


class InstrumentSimulator:
    """Instrument 0 is the source's. The others add an artifact, and change the relation to the label."""

    def __init__(self, seed=0, family="gaussian"):
        self.simulator, self.family = FactorSimulator(seed), family
        self.source_rows = self.draw_rows(120, instrument=0)
        self.model = fit_model(*self.source_rows, FAMILIES[family])

    def draw_rows(self, row_count, instrument=1, shift_size=0.0):
        simulator = self.simulator
        features, values = simulator.draw_rows(row_count, shift_size=shift_size)
        values += instrument * (0.7 + features[:, 0] / 4)
        features += instrument * simulator.artifact
        if self.family == "poisson":
            return features, 1.0 * simulator.random.poisson(np.exp(1.5 + values / 2))
        edges = {"binomial": [0], "multinomial": [-0.5, 0.5]}.get(self.family)
        return features, 1.0 * np.digitize(values, edges) if edges else values

    def adapt(self, model, row_count=60, label_count=0, **change):
        features, labels = self.draw_rows(row_count, **change)
        return adapt_fitted_model(model, features, labels[:label_count])


@cache
def calibrate_domain(seed=0):
    instruments = InstrumentSimulator(seed)
    rows = instruments.draw_rows(100)
    return instruments, rows, adapt_fitted_model(instruments.model, rows[0], rows[1][:20])


@pytest.mark.parametrize("shift", ["auto", "measurement"])
@pytest.mark.parametrize("label_count", [0, 1, 3])
def test_a_population_shift_keeps_the_calibration_from_earlier_labels(label_count, shift):
    coverages, error_ratios = [], []
    for seed in range(6):
        instruments, _, model = calibrate_domain(seed)
        features, labels = instruments.draw_rows(300, shift_size=1.5)
        updated = adapt_fitted_model(model, features, labels[:label_count], shift=shift)
        error_ratios.append(compute_error(updated, features, labels) / compute_error(model, features, labels))
        assert updated.table["numLabeled"][0] == 20 + label_count
        coverages.append(compute_coverage(updated, features, labels))
    assert np.mean(coverages) > 0.85 and np.mean(error_ratios) < 1.05 and max(error_ratios) < 1.3


def test_the_error_estimate_is_restored_after_a_population_shift():
    instruments, (features, _), model = calibrate_domain()
    shifted = instruments.adapt(model, 300, shift_size=2)
    assert get_estimated_error(shifted) > 1.1 * get_estimated_error(model)
    assert get_estimated_error(adapt_fitted_model(shifted, features)) == pytest.approx(
        get_estimated_error(model)
    )


def test_reset_discards_the_earlier_labels():
    instruments, _, model = calibrate_domain()
    features, _ = instruments.draw_rows(100)
    expected = adapt_fitted_model(instruments.model, features)
    assert_allclose(adapt_fitted_model(model, features, reset=True).coefficients, expected.coefficients)


def test_a_population_shift_on_a_known_instrument_is_not_corrected():
    instruments = InstrumentSimulator()
    model = instruments.adapt(instruments.model)
    assert_allclose(instruments.adapt(model, shift_size=1.5).intercepts, model.intercepts)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_year_of_updates_matches_one_fit_since_the_change_of_instrument(family):
    errors, reference_errors, coverages = [], [], []
    for seed in range(3):
        instruments = InstrumentSimulator(seed, family)
        model, test_rows = instruments.model, instruments.draw_rows(1000)
        for _ in range(2):
            model = instruments.adapt(model, label_count=5, instrument=-1)
        batches = [instruments.draw_rows(60) for _ in range(8)]
        for features, labels in batches:
            model = FITTED_MODEL.decode(FITTED_MODEL.encode(adapt_fitted_model(model, features, labels[:5])))
            errors.append(compute_error(model, *test_rows))
            coverages.append(1 if FAMILIES[family].has_classes else compute_coverage(model, *test_rows))
        features = np.vstack(
            [rows[row_slice] for row_slice in (slice(5), slice(5, None)) for rows, _ in batches]
        )
        reference = adapt_fitted_model(
            instruments.model, features, np.concatenate([labels[:5] for _, labels in batches])
        )
        reference_errors.append(compute_error(reference, *test_rows))
    errors = np.reshape(errors, (3, -1)).mean(0)
    assert errors[-1] < errors[0] and errors[-1] < 1.1 * np.mean(reference_errors)
    assert np.mean(coverages) > 0.8


def test_a_change_of_instrument_is_followed_without_labels():
    instruments, _, model = calibrate_domain()
    features, _ = instruments.draw_rows(100, instrument=-1)
    updated = adapt_fitted_model(model, features)
    assert_allclose(updated.coefficients, adapt_fitted_model(instruments.model, features).coefficients)
    assert (updated.table["numLabeled"][0], updated.table["errorBasis"][0]) == (0, "source, widened")


def test_new_labels_follow_an_offset_that_no_feature_shows():
    instruments, _, model = calibrate_domain()
    features, labels = instruments.draw_rows(300)
    updated = adapt_fitted_model(model, features, labels[:4] + 3)
    assert compute_error(updated, features, labels + 3) < 1.5 * compute_error(model, features, labels)


def test_repeated_labels_count_once():
    _, (features, labels), model = calibrate_domain()
    repeated = adapt_fitted_model(model, features, labels[:20])
    assert_allclose(repeated.coefficients, model.coefficients)
    assert repeated.table[["numLabeled", "estimatedError"]].equals(
        model.table[["numLabeled", "estimatedError"]]
    )
    cumulative = adapt_fitted_model(model, features, labels[:25])
    incremental = adapt_fitted_model(model, np.roll(features, -20, axis=0), labels[20:25])
    assert_allclose(cumulative.coefficients, incremental.coefficients, atol=1e-6)


def test_labels_from_before_a_change_of_instrument_stay_obsolete():
    instruments, (old_features, old_labels), model = calibrate_domain()
    features, labels = instruments.draw_rows(300, instrument=-1)
    model = adapt_fitted_model(model, features, labels[:20])
    cumulative = adapt_fitted_model(
        model, np.vstack([old_features[:20], features]), np.append(old_labels[:20], labels[:20])
    )
    assert_allclose(cumulative.coefficients, model.coefficients)


def test_a_repeated_batch_of_categories_counts_once_and_a_new_one_counts():
    random = np.random.default_rng(0)
    features = np.eye(4)[random.integers(4, size=160)]
    labels = features @ [0, 1, 2, 3] + random.normal(size=160) + (np.arange(160) >= 100)
    model = adapt_fitted_model(fit_model(features[:100], labels[:100]), features[100:130], labels[100:130])
    assert not model.source.key_bits
    counts = [
        adapt_fitted_model(model, features[rows], labels[rows]).table["numLabeled"][0]
        for rows in (slice(100, 130), slice(130, 160))
    ]
    assert counts == [30, 60]


def test_corrected_labels_are_used():
    instruments, (features, labels), model = calibrate_domain()
    assert compute_error(adapt_fitted_model(model, features, labels[:20] + 3), features, labels + 3) < 0.5
    features, labels = instruments.source_rows
    source_domain = adapt_fitted_model(instruments.model, features, labels, key="A", is_search=True)
    test_features, test_labels = instruments.draw_rows(300, instrument=0)
    for earlier, key in [(instruments.model, None), (source_domain, "A")]:
        corrected = adapt_fitted_model(earlier, features, labels + 3, key=key)
        assert compute_error(corrected, test_features, test_labels + 3, key) < 0.4
        assert compute_coverage(corrected, test_features, test_labels + 3, key=key) > 0.8


@pytest.mark.parametrize("reset", [False, True])
def test_source_rows_are_recognized_individually(reset):
    random = np.random.default_rng(2)
    features = random.normal(size=(1000, 150))
    labels = features[:, :20].sum(1) + random.normal(size=1000)
    model = adapt_fitted_model(
        fit_model(features[:100], labels[:100]), features[:100], labels[:100], key="A", is_search=True
    )
    for rows in (slice(101), slice(30, 101)):
        updated = adapt_fitted_model(model, features[rows], labels[rows], key="A", reset=reset)
        assert updated.table["numValidation"][1] == 1
        assert compute_coverage(updated, features[101:], labels[101:], key="A") > 0.85


def test_a_mistyped_label_is_ignored_and_its_correction_is_used():
    instruments, _, model = calibrate_domain()
    features, labels = instruments.draw_rows(60)
    mistyped = adapt_fitted_model(model, features, labels[:1] + 100)
    assert_allclose(mistyped.coefficients, model.coefficients)
    assert get_estimated_error(mistyped) == get_estimated_error(model)
    assert adapt_fitted_model(mistyped, features, labels[:1]).profiles[0].history.sample_count == 21


@pytest.mark.parametrize(("label_count", "typo"), [(1, 3), (1, 10), (3, 3)])
def test_one_mistyped_label_does_not_override_the_earlier_ones(label_count, typo):
    instruments, _, model = calibrate_domain(1)
    features, labels = instruments.draw_rows(300)
    updated = adapt_fitted_model(model, features, labels[:label_count] + typo * np.eye(label_count)[0])
    assert compute_error(updated, features, labels) < 1.15 * compute_error(model, features, labels)
    assert updated.profiles[0].history.sample_count >= 20


def test_single_labels_follow_an_offset_once_they_agree():
    instruments, _, model = calibrate_domain(1)
    for _ in range(4):
        features, labels = instruments.draw_rows(60)
        model = adapt_fitted_model(model, features, labels[:1] + 3)
    assert compute_error(model, features, labels + 3) < 1


def test_one_unusual_row_is_not_a_new_instrument():
    instruments, _, model = calibrate_domain()
    for row in (np.zeros((1, 24)), instruments.draw_rows(1, instrument=-1)[0]):
        assert_allclose(adapt_fitted_model(model, row).coefficients, model.coefficients)


def test_a_corrected_table_replaces_a_misaligned_one():
    instruments, (features, labels), expected = calibrate_domain()
    misaligned = adapt_fitted_model(instruments.model, features, labels[1:21])
    corrected = adapt_fitted_model(misaligned, features, labels[:20])
    assert compute_error(corrected, features, labels) < 1.1 * compute_error(expected, features, labels)
    assert corrected.table["numLabeled"][0] == 20


def test_a_cumulative_table_of_categories_counts_once():
    random = np.random.default_rng(1)
    features = 1.0 * random.integers(2, size=(200, 8))
    labels = features.sum(1) + random.normal(size=200)
    model = fit_model(features[:100], labels[:100])
    for label_count in (3, 6, 6, 9, 9):
        model = adapt_fitted_model(model, features[100:], labels[100 : 100 + label_count] + 2)
        assert model.table["numLabeled"][0] == label_count
