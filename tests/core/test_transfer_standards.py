"""Transfer standards, through the code that the stages call, but without Spark."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from fitted_models import adapt_fitted_model, compute_coverage, compute_error, fit_model, get_estimated_error
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from simulation import FEATURE_COUNT, FactorSimulator

from s2spark.core.adaptation import standards as standards_module
from s2spark.core.adaptation.domain_statistics import LABELED_ROW, VALIDATION_ROW, DomainStatistics, Sampling
from s2spark.core.adaptation.pairing import Calibration, Rank, plan_pairs
from s2spark.core.adaptation.standards import Standards, fit_transfer
from s2spark.core.adapter import Adapter
from s2spark.core.data.blocks import Block
from s2spark.core.data.paired_scans import PairedScans
from s2spark.core.objective.families import Binomial, Multinomial, Poisson
from s2spark.core.paired_adaptation import Pairs
from s2spark.exceptions import InputError, S2SparkWarning
from s2spark.model.schema import FITTED_MODEL

pytestmark = pytest.mark.filterwarnings("error")
VALUES = list("abcde")


class Rows(NamedTuple):
    """A domain's rows. The first ones have the pair `values`, and the last ones the `labels`."""

    features: np.ndarray
    values: list = VALUES
    labels: np.ndarray = np.empty(0)
    role: int = VALIDATION_ROW

    @property
    def roles(self):
        return self.role * (np.arange(len(self.features), 0, -1) <= len(self.labels))


def adapt_pairs(model, reset=False, is_search=False, **domains):
    counts = defaultdict(Counter)
    for key, rows in domains.items():
        for value in rows.values:
            counts[value][key] += 1
    shared = {value: by_domain for value, by_domain in counts.items() if len(by_domain) > 1}

    def run_pass(adapter, plan, keys):
        models = {}
        for key in keys:
            rows = domains[key]
            indices = np.full(len(rows.features), -1)
            indices[: len(rows.values)] = [
                plan.values.index(value) if value in shared else -1 for value in rows.values
            ]
            labels = np.pad(rows.labels, (len(indices) - len(rows.labels), 0))
            block = replace(Block.from_arrays(rows.features, labels), roles=rows.roles, pairs=indices)
            sampling = Sampling(standards=plan.indices.get(key))
            statistics = DomainStatistics.from_block(block, sampling, np.random.default_rng(0))
            models[key] = adapter.adapt_rows(statistics, False, key)
        return models

    known = model.get_earlier_domains(domains)
    fingerprints = None if is_search else model.fingerprints
    adapter = Adapter(model.source, model.labeled, model.reference, "auto", True, 1, fingerprints)
    pairs = Pairs("sample", shared, [key for key, rows in domains.items() if rows.values])
    pairs.validate_counts({key: len(rows.features) for key, rows in domains.items()})
    row_counts = {key: np.bincount(rows.roles, minlength=3) for key, rows in domains.items()}
    models = pairs.adapt_domains(
        replace(adapter, earlier={} if reset else known), row_counts, known, run_pass
    )
    return model.update_domains(models, keep_others=not is_search)


class Laboratory:
    """A model of the instrument A, five standards, and a lot whose labels are 1.5 standard deviations higher."""

    def __init__(self, seed=0, family=None, convert_labels=lambda labels: labels):
        self.simulator = simulator = FactorSimulator(seed, labeled=150)
        self.source_labels = convert_labels(simulator.labels)
        model = fit_model(simulator.features, self.source_labels, family)
        self.model = adapt_fitted_model(model, simulator.features, self.source_labels, "A", is_search=True)
        self.standards = simulator.draw_rows(5)[0]
        self.lot, labels = simulator.draw_rows(300, shift_size=1.5)
        self.labels = convert_labels(labels)
        self.reference_error = compute_error(self.model, self.lot, self.labels, "A")

    def scan(self, samples, offset=1.0, gain=1.0):
        noise = self.simulator.random.normal(0, 0.05, samples.shape)
        return gain * (samples + noise) + offset * self.simulator.artifact

    def calibrate(self, model=None, **instrument):
        rows = Rows(self.scan(np.vstack([self.standards, self.lot]), **instrument))
        return adapt_pairs(model or self.model, A=Rows(self.standards), B=rows)

    def compute_relative_error(self, model, key="B", **instrument):
        return (
            compute_error(model, self.scan(self.lot, **instrument), self.labels, key) / self.reference_error
        )


@pytest.fixture(scope="module")
def shared_laboratory():
    return Laboratory()


@pytest.fixture
def laboratory(shared_laboratory):
    shared_laboratory.simulator.random = np.random.default_rng(1)
    return shared_laboratory


def get_domain_row(model, key="B"):
    return model.table.iloc[model.keys.index(key)]


@pytest.mark.parametrize("seed", range(3))
def test_five_standards_distinguish_an_instrument_from_a_high_label_lot(seed):
    laboratory = Laboratory(seed)
    model, scans = laboratory.calibrate(), laboratory.scan(laboratory.lot)
    unpaired = adapt_fitted_model(laboratory.model, scans, key="B", shift="measurement")
    assert laboratory.compute_relative_error(model) < 1.1 < 3 < laboratory.compute_relative_error(unpaired)
    assert 0.8 < get_estimated_error(model, "B") / compute_error(model, scans, laboratory.labels, "B") < 1.6
    assert compute_coverage(model, scans, laboratory.labels, key="B") > 0.83
    summary = get_domain_row(model)[["numStandards", "shift", "corrections", "errorBasis"]]
    assert summary.tolist() == [5, "measurement", "standards", "standards"]


@pytest.mark.parametrize("gain", [0.5, 10.0, np.random.default_rng(0).uniform(0.3, 3, FEATURE_COUNT)])
def test_standards_correct_gains(laboratory, gain):
    assert laboratory.compute_relative_error(laboratory.calibrate(gain=gain), gain=gain) < 1.25


def test_many_standards_correct_a_linear_map(laboratory):
    samples, random = laboratory.simulator.draw_rows(200)[0], np.random.default_rng(0)
    mixing, values = random.normal(size=(FEATURE_COUNT, FEATURE_COUNT)), list(map(str, range(200)))
    model = adapt_pairs(laboratory.model, A=Rows(samples, values), B=Rows(samples @ mixing, values))
    error = compute_error(model, laboratory.lot @ mixing, laboratory.labels, "B")
    assert error < 1.1 * laboratory.reference_error


@pytest.mark.parametrize(
    ("family", "convert_labels"),
    [
        (Binomial(), lambda labels: 1.0 * (labels > 0.5)),
        (Multinomial(3), lambda labels: 1.0 * np.digitize(labels, [-0.3, 0.8])),
        (Poisson(), lambda labels: 1.0 * np.random.default_rng(0).poisson(np.exp(1 + labels / 2))),
    ],
)
def test_standards_calibrate_every_family(family, convert_labels):
    laboratory = Laboratory(0, family, convert_labels)
    model = laboratory.calibrate(gain=0.7)
    relative_error = laboratory.compute_relative_error(model, gain=0.7)
    assert relative_error < 1.25
    assert 0.6 < get_estimated_error(model, "B") / (relative_error * laboratory.reference_error) < 3


def test_identical_scans_give_the_reference_model(laboratory):
    model = adapt_pairs(laboratory.model, A=Rows(laboratory.standards), B=Rows(laboratory.standards))
    assert_allclose(
        model.get_predictor("B")(laboratory.lot), model.get_predictor("A")(laboratory.lot), atol=1e-9
    )


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_held_out_residuals_equal_those_of_refits(laboratory, monkeypatch, fit_intercept):
    # Disable the coefficient prior and the feature gains, which depend on the standards and would differ in a refit.
    monkeypatch.setattr(standards_module, "_MIN_STANDARDS_FOR_FEATURE_GAINS", 99)
    monkeypatch.setattr(standards_module, "_COEFFICIENT_VARIANCES", np.zeros(5))
    monkeypatch.setattr(standards_module, "_MAX_EXCLUSION_STEPS", 0)
    source, samples = replace(laboratory.model.source, fit_intercept=fit_intercept), laboratory.lot[:7]
    if not fit_intercept:  # models without an intercept predict 0 at the origin of the raw features
        coefficients = source.models[..., 1:]
        intercepts = coefficients @ (source.center / source.scale)
        source = replace(source, models=np.concatenate([intercepts[..., None], coefficients], axis=-1))
    scans, reference_scans = map(source.standardize_features, (laboratory.scan(samples, 0, 0.9), samples))
    predictors = reference_scans @ source.baseline[:, 1:].T + source.baseline[:, 0]
    standards, prior_means = (
        Standards(scans, reference_scans, predictors, source.baseline),
        [source.models[1]],
    )
    expected = [
        standards.compute_residuals(
            fit_transfer(source, standards.take(np.arange(7) != index), prior_means).model
        )[index]
        for index in range(7)
    ]
    assert_allclose(fit_transfer(source, standards, prior_means).residuals, expected, atol=5e-3)


@pytest.mark.parametrize(("order", "names"), [([5, 1, 2, 3, 4], "'a' of"), ([4, 1, 2, 3, 0], "'a', 'e' of")])
def test_wrong_and_swapped_identifiers_are_ignored_and_reported(laboratory, order, names):
    samples = laboratory.lot[np.argsort(laboratory.labels)[[0, 100, 150, 200, 280, 299]]]
    with pytest.warns(S2SparkWarning, match=names):
        model = adapt_pairs(laboratory.model, A=Rows(samples[:5]), B=Rows(laboratory.scan(samples[order])))
    assert laboratory.compute_relative_error(model) < 1.15
    assert get_domain_row(model)["numStandards"] == sum(np.equal(order, range(5)))


def test_a_tenth_of_many_identifiers_may_be_wrong(laboratory):
    samples, values = laboratory.simulator.draw_rows(200)[0], list(map(str, range(200)))
    scans = laboratory.scan(np.vstack([samples[19::-1], samples[20:]]))
    with pytest.warns(S2SparkWarning, match="Ignored the standards"):
        model = adapt_pairs(laboratory.model, A=Rows(samples, values), B=Rows(scans, values))
    assert (
        178 <= get_domain_row(model)["numStandards"] <= 184
        and laboratory.compute_relative_error(model) < 1.05
    )


def test_replicates_are_averaged_and_unshared_values_ignored(laboratory):
    scans = laboratory.scan(np.tile(laboratory.standards, (3, 1)))
    reference = Rows(np.vstack([laboratory.standards, laboratory.lot[:1]]), [*VALUES, "only in A"])
    model = adapt_pairs(
        laboratory.model, A=reference, B=Rows(np.vstack([scans, scans[:1]]), [*3 * VALUES, "only in B"])
    )
    assert get_domain_row(model)["numStandards"] == 5 and laboratory.compute_relative_error(model) < 1.1


def test_paired_scans_merge_in_any_split_and_storage():
    random = np.random.default_rng(0)
    indices, features = random.integers(0, 6, 40), 1.0 * random.poisson(0.5, (40, 7))
    expected = PairedScans.from_rows(indices, features)
    merged = PairedScans.from_rows(indices[3:], sparse.csr_array(features[3:]))
    merged += PairedScans.from_rows(indices[:3], features[:3])
    assert_allclose(expected.means, [features[indices == index].mean(0) for index in range(6)])
    for name, values in vars(expected).items():
        assert_array_equal(vars(merged)[name], values)


def test_a_chain_of_instruments_is_calibrated_in_one_call_or_several(laboratory):
    others, other_values = laboratory.simulator.draw_rows(5)[0], list("vwxyz")
    middle = Rows(laboratory.scan(np.vstack([laboratory.standards, others])), VALUES + other_values)
    last = Rows(laboratory.scan(others, offset=-2), other_values)
    together = adapt_pairs(laboratory.model, A=Rows(laboratory.standards), B=middle, C=last)
    first = laboratory.calibrate()
    successive = adapt_pairs(first, reset=True, B=Rows(laboratory.scan(others), other_values), C=last)
    for model in (together, successive):
        assert laboratory.compute_relative_error(model, "C", offset=-2) < 1.15
        assert (
            get_estimated_error(model, "C")
            > get_estimated_error(model, "B")
            > get_estimated_error(model, "A")
        )
    for key in "AB":  # measuring the standards on the reference domain must not change its model
        assert get_domain_row(successive, key).equals(get_domain_row(first, key))
        assert_array_equal(successive.get_predictor(key).coefficients, first.get_predictor(key).coefficients)


def test_labeled_standards_on_both_instruments_keep_the_source_as_reference(laboratory):
    features, labels = laboratory.simulator.features, laboratory.source_labels
    scans = laboratory.scan(features[:5])
    pooled = fit_model(np.vstack([features, scans]), np.append(labels, labels[:5]))
    rows = Rows(
        np.vstack([laboratory.scan(laboratory.lot), scans]),
        [*map(str, range(300)), *VALUES],
        labels[:5],
        LABELED_ROW,
    )
    model = adapt_pairs(pooled, is_search=True, A=Rows(features, VALUES, labels, LABELED_ROW), B=rows)
    assert model.table["numStandards"].tolist() == [0, 5] and model.table["numLabeled"].tolist() == [150, 5]
    assert laboratory.compute_relative_error(model) < 1.2


@pytest.mark.parametrize("standard_count", [1, 3, 5])
def test_later_lots_keep_the_calibration_by_the_standards(laboratory, standard_count):
    samples, values = laboratory.standards[:standard_count], VALUES[:standard_count]
    model = adapt_pairs(laboratory.model, A=Rows(samples, values), B=Rows(laboratory.scan(samples), values))
    later = FITTED_MODEL.decode(FITTED_MODEL.encode(model))
    for shift in ("measurement", "auto"):
        later = adapt_fitted_model(later, laboratory.scan(laboratory.lot), key="B", shift=shift)
        assert_allclose(later.get_predictor("B")(laboratory.lot), model.get_predictor("B")(laboratory.lot))
    assert get_domain_row(later)[["numStandards", "corrections"]].tolist() == [standard_count, "standards"]
    assert laboratory.compute_relative_error(later) < 1.15


def test_the_first_lot_after_the_standards_is_never_classified_as_another_instrument(laboratory):
    model = adapt_pairs(
        laboratory.model, A=Rows(laboratory.standards), B=Rows(laboratory.scan(laboratory.standards))
    )
    later = adapt_fitted_model(model, laboratory.scan(laboratory.lot, offset=1.5), key="B")
    assert get_domain_row(later)["numStandards"] == 5


def test_a_replaced_instrument_discards_its_standards_until_they_are_rescanned(laboratory):
    replaced = adapt_fitted_model(laboratory.calibrate(), laboratory.scan(laboratory.lot, offset=-2), key="B")
    assert get_domain_row(replaced)["numStandards"] == 0
    for earlier in (replaced, laboratory.calibrate()):
        model = adapt_pairs(
            earlier, A=Rows(laboratory.standards), B=Rows(laboratory.scan(laboratory.standards, -2))
        )
        model = adapt_fitted_model(model, laboratory.scan(laboratory.lot, offset=-2), key="B")
        assert get_domain_row(model)["numStandards"] == 5
        assert laboratory.compute_relative_error(model, offset=-2) < 1.15


def test_label_update_persists_after_repeated_standards_and_drift(laboratory):
    def compute_bias(model, drift=0.0):
        return np.mean(
            model.get_predictor("B")(laboratory.scan(laboratory.lot) + drift)[:, 0] - laboratory.labels
        )

    scans, reference = (
        laboratory.scan(np.vstack([laboratory.standards, laboratory.lot])),
        Rows(laboratory.standards),
    )
    model = adapt_pairs(laboratory.model, A=reference, B=Rows(scans, VALUES, laboratory.labels[-20:] + 1))
    assert compute_bias(model) == pytest.approx(1, abs=0.2)
    assert get_domain_row(model)[["corrections", "errorBasis"]].tolist() == [
        "standards, labels",
        "own labels",
    ]
    repeated = adapt_pairs(model, A=reference, B=Rows(scans))
    assert compute_bias(repeated) == pytest.approx(1, abs=0.2)
    # This drift is indistinguishable from a population shift unless the standards are measured again.
    drift = laboratory.simulator.effects @ laboratory.simulator.loadings
    rescanned = adapt_pairs(model, A=reference, B=Rows(laboratory.scan(laboratory.standards) + drift))
    assert compute_bias(model, drift) > 1.7
    assert compute_bias(rescanned, drift) == pytest.approx(1, abs=0.2)
    assert get_domain_row(rescanned)["numLabeled"] == 20


def test_two_labels_do_not_undo_the_standards(laboratory):
    model = adapt_fitted_model(
        laboratory.calibrate(), laboratory.scan(laboratory.lot), laboratory.labels[:2], "B"
    )
    assert (
        get_domain_row(model)["corrections"] == "standards, labels"
        and laboratory.compute_relative_error(model) < 1.15
    )


def test_half_of_the_pairs_is_an_error_for_a_new_domain_and_a_warning_for_a_known_one(laboratory):
    rows = Rows(laboratory.scan(laboratory.standards))
    with pytest.raises(InputError, match=r"'sample' in 'B' .* give the reference's scans"):
        adapt_pairs(laboratory.model, B=rows)
    with pytest.raises(InputError, match="'B', 'C' also occurs in a domain that has labels or a model"):
        adapt_pairs(laboratory.model, B=rows, C=rows)
    with pytest.warns(S2SparkWarning, match="give the reference's scans"):
        assert get_domain_row(adapt_pairs(laboratory.calibrate(), B=rows))["numStandards"] == 5


def test_a_placeholder_value_is_an_error(laboratory):
    rows = Rows(laboratory.lot, [*VALUES, *["0"] * 295])
    with pytest.raises(InputError, match="is '0' on 295 of the 300 rows of 'A'"):
        adapt_pairs(laboratory.model, A=rows, B=rows)


@pytest.mark.parametrize("standard_count", [1, 2, 5])
def test_no_scan_is_saved_or_proportional_to_the_change_of_coefficients(laboratory, standard_count):
    samples, values = laboratory.standards[:standard_count], VALUES[:standard_count]
    scans = laboratory.scan(samples, gain=0.8)
    model = adapt_pairs(laboratory.model, A=Rows(samples, values), B=Rows(scans, values))
    states, saved = [FITTED_MODEL.encode(model)], []
    while states:
        state = states.pop()
        states += state.values() if isinstance(state, dict) else []
        saved += [state.ravel()] if isinstance(state, np.ndarray) and state.dtype == float else []
    rows = np.vstack([samples, scans])
    for form in (rows, model.source.standardize_features(rows), scans - samples):
        assert abs(np.concatenate(saved)[:, None] - form.ravel()).min() > 1e-11
    coefficients, reference_coefficients = (model.get_predictor(key).coefficients for key in "BA")
    assert np.allclose(coefficients, reference_coefficients) == (standard_count < 3)


def test_many_classes_do_not_disclose_the_span_of_few_standards(monkeypatch):
    monkeypatch.setattr(standards_module, "_MIN_STANDARDS_FOR_FEATURE_GAINS", 99)
    monkeypatch.setattr(standards_module, "_GAIN_VARIANCES", np.zeros(3))
    laboratory = Laboratory(
        0, Multinomial(6), lambda labels: 1.0 * np.digitize(labels, [-1, -0.5, 0, 0.5, 1])
    )
    scans = laboratory.scan(laboratory.standards, gain=0.8)
    model = adapt_pairs(
        laboratory.model, A=Rows(laboratory.standards[:4], VALUES[:4]), B=Rows(scans[:4], VALUES[:4])
    )
    change = model.get_predictor("B").coefficients - model.get_predictor("A").coefficients
    assert np.linalg.matrix_rank(change, 1e-10) == 2


def test_plan_follows_the_shortest_chain_to_the_best_calibrated_domains():
    source, none = Calibration.SOURCE_LABELS, Rank(Calibration.NONE)
    ranks = {"A": Rank(source, 100), "B": Rank(source, 60), "C": Rank(source, 5), "D": none, None: none}
    ranks |= {"E": Rank(Calibration.NEW_LABELS, 20), "F": none, "G": none, "H": none}
    members = [["A", "B", "C"], ["B", "C"], ["C", "D", None], ["A", "C"], ["E", "F"], ["G", "H"], ["A", "B"]]
    plan = plan_pairs({str(index): dict.fromkeys(keys, 1) for index, keys in enumerate(members)}, ranks, 2)
    assert plan.stages == [["C", "F"], ["D", None]]
    assert plan.references == {"C": ["A", "B"], "F": ["E"], "D": ["C"], None: ["C"]}
    indices = {key: entry.tolist() for key, entry in plan.indices.items()}
    assert indices == {"A": [0], "B": [0, 1], "C": [0, 1, 2], "D": [2], None: [2], "E": [4], "F": [4]}


def test_clusters_of_unlabeled_rows_locate_the_classes_that_the_standards_lack():
    random = np.random.default_rng(2)
    centers, labels = random.normal(size=(8, 30)), np.arange(320) % 8
    source, samples = (centers[labels] + random.normal(0, 0.3, (320, 30)) for _ in range(2))
    scans = samples + centers[labels] @ random.normal(0, 0.5, (30, 30)) + 3
    model = adapt_fitted_model(fit_model(source, labels, Multinomial(8)), source, labels, "A", is_search=True)
    alone, with_rows = (
        adapt_pairs(model, A=Rows(samples[:3], VALUES[:3]), B=Rows(rows, VALUES[:3]))
        for rows in (scans[:3], scans)
    )
    assert compute_error(with_rows, scans, labels, "B") < 0.5 * compute_error(alone, scans, labels, "B")


def test_rescans_in_a_cumulative_table_count_once_unless_they_show_a_drift(laboratory):
    def adapt_table(model, scans):
        labels, groups = (
            np.resize(laboratory.labels[:10], len(scans)),
            np.resize(np.arange(1, 11), len(scans)),
        )
        return adapt_fitted_model(model, scans, labels, "B", groups=groups)

    first, rescans = (laboratory.scan(laboratory.lot[:10]) for _ in range(2))
    model = adapt_table(laboratory.model, first)
    repeated = adapt_table(model, np.vstack([first, rescans]))
    assert get_domain_row(repeated)["numLabeled"] == 10
    assert get_estimated_error(repeated, "B") == pytest.approx(get_estimated_error(model, "B"))
    drift = 2 * laboratory.simulator.effects @ laboratory.simulator.loadings
    drifted = adapt_table(model, np.vstack([first, rescans + drift]))
    assert laboratory.compute_relative_error(drifted) > 2 * laboratory.compute_relative_error(model)
