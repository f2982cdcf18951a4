"""The mathematics of `drift` and `suggest`."""

import numpy as np
import pytest
from monitoring_fixtures import (
    PEAKS,
    SIMULATORS,
    Model,
    fit_simulated_model,
    simulate_replicates,
    simulate_spectra,
)
from scipy import sparse

from s2spark.core.adaptation import Domain
from s2spark.core.data.blocks import Block
from s2spark.core.data.folds import NO_GROUP
from s2spark.core.data.sampling import DistinctRowSample
from s2spark.core.diagnostics.active_learning import allocate_counts, rank_choices


@pytest.fixture(scope="module")
def spectrometer():
    return fit_simulated_model("spectra", np.random.default_rng(0))


@pytest.mark.parametrize("simulator_name", SIMULATORS)
def test_drift_false_positives_are_rare_and_absent_with_many_domains(simulator_name):
    random = np.random.default_rng(1)
    model, detections = fit_simulated_model(simulator_name, random), []
    for old_row_count in (None, 60, 600):
        detector = model.build_detector(
            old_row_count and Domain.from_features(SIMULATORS[simulator_name](random, old_row_count))
        )
        for new_row_count in (1, 5, 30, 30, 30, 30, 900):
            new_domain = Domain.from_features(SIMULATORS[simulator_name](random, new_row_count))
            detections.append(detector.compute_metrics(new_domain)["drifted"])
            assert not (detections[-1] and detector.compute_metrics(new_domain, domain_count=200)["drifted"])
    assert sum(detections) <= 1


@pytest.mark.parametrize(
    "change",
    [
        lambda rows, random: rows + 0.02 * np.sin(np.arange(60)),  # a shift along a low-variance direction
        lambda rows, random: rows + PEAKS[2] / 2 + PEAKS[3] / 2,
        lambda rows, random: rows + random.normal(size=rows.shape) / 30,  # added noise with zero mean
        lambda rows, random: rows * np.where(np.arange(len(rows)) % 2, 1, 0)[:, None],
        lambda rows, random: np.tile(rows[0], (len(rows), 1)),
    ],
    ids=["ripple", "population shift", "noisier", "half blank", "stuck"],
)
def test_drift_is_detected_from_thirty_rows(spectrometer, change):
    random = np.random.default_rng(2)
    detector = spectrometer.build_detector(Domain.from_features(simulate_spectra(random, 200)))
    assert detector.compute_metrics(Domain.from_features(change(simulate_spectra(random, 30), random)))[
        "drifted"
    ]


def test_a_small_significant_shift_is_not_drift():
    random = np.random.default_rng(3)
    old, new = random.normal(size=(2, 200_000, 1))
    detector = fit_simulated_model("one feature", random).build_detector(Domain.from_features(old))
    small, large = (
        detector.compute_metrics(Domain.from_features(new + mean_shift)) for mean_shift in (0.05, 0.3)
    )
    assert small["distance"] > 10 * small["noise"] and not small["drifted"] and large["drifted"]
    assert large["predictionShift"] == pytest.approx(0.3 * detector.coefficients[0, 0], rel=0.05)


def test_corrupt_rows_and_replicates_are_not_suggested(spectrometer):
    rows = simulate_replicates(np.random.default_rng(4), 150) + 0.3 * np.linspace(0, 1, 60)
    rows[0], rows[3], rows[6, 30:], rows[9] = rows[0] * 100, 0, 0, rows[9, ::-1].copy()
    rows[12, 7], rows[15, 20] = rows[12, 7] + 1, -999
    for domain in (None, Domain.from_features(rows[18:])):
        chosen, reductions = spectrometer.build_learner(domain).choose_rows(Block.from_arrays(rows), 40)
        assert len(set(chosen // 3)) == 40 and not {0, 3, 6, 9, 12, 15} & set(chosen)
        assert reductions[0] > 10 * reductions[-1] > 0


def test_a_second_round_selects_from_the_unlabeled_cluster(spectrometer):
    rows = simulate_spectra(np.random.default_rng(5), 120)
    rows[60:] += 0.2 * np.cos(np.arange(60) / 3)
    for labeled_slice in (slice(0, 15), slice(60, 75)):
        learner = spectrometer.build_learner(
            Domain.from_features(rows, Block.from_arrays(rows[labeled_slice], np.zeros(15)))
        )
        chosen, _ = learner.choose_rows(Block.from_arrays(rows), 200)
        assert (chosen[0] >= 60) != (labeled_slice.start >= 60)
        assert not set(chosen) & set(range(120)[labeled_slice])


def test_sparse_rows_are_chosen_as_dense_ones_are():
    random = np.random.default_rng(6)
    rows = random.poisson(0.1, (140, 100)).astype(float)
    model = Model.from_rows(rows[:40], rows[:40, :10].sum(1) + random.normal(size=40))
    learner = model.build_learner(Domain.from_features(rows[40:], Block.from_arrays(rows[40:45], np.ones(5))))
    dense, from_sparse = (
        learner.choose_rows(Block.from_arrays(matrix), 8, False)
        for matrix in (rows[40:], sparse.csr_array(rows[40:]))
    )
    np.testing.assert_allclose(dense, from_sparse)


def test_pools_merge_in_any_order_and_count_copies():
    keys = np.random.default_rng(7).integers(-20, 20, 300)
    rows = Block.from_arrays(keys[:, None] * 1.0)
    first, second = (
        DistinctRowSample.from_keys(keys[row_slice], rows.take(row_slice), 8)
        for row_slice in (slice(50), slice(50, None))
    )
    for pool in (first + second, second + first):
        assert pool.keys.tolist() == pool.rows.features[:, 0].tolist() == list(range(-20, -12))
        assert pool.rows.weights.tolist() == [np.sum(keys == key) for key in pool.keys]


def test_a_group_is_chosen_in_one_domain_and_replaced_in_the_others():
    reductions, groups = np.array([3.0, 2, 1]), np.array([7, 8, 9])
    choices = {"a": (np.array([1, 2, 3]), reductions, groups), "b": (np.array([4, 5, 6]), reductions, groups)}
    assert rank_choices(choices, {"a": 10, "b": 9}, {"a": 1, "b": 1}) == [("a", 1), ("b", 5)]


def test_labels_are_allocated_by_expected_error_reduction():
    choices = {
        "big": (np.array([1, 2, 3]), np.array([4, 0.1, 0.2]), np.full(3, NO_GROUP)),
        None: (np.array([4]), np.array([3.0]), np.full(1, NO_GROUP)),
    }
    ranked = rank_choices(choices, {"big": 100, None: 10}, {"big": 3, None: 3})
    assert ranked == [("big", 1), (None, 4), ("big", 2), ("big", 3)]
    assert allocate_counts({"big": 10**6} | dict.fromkeys(map(str, range(99)), 10), 500)["big"] == 500
