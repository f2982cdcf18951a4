"""The regression ensemble: spectral candidates, anomalies in a few features, and the estimated uncertainty."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from s2spark.core.adaptation import Domain, Shift, adapt
from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.domain_statistics import DomainStatistics, Sampling
from s2spark.core.adaptation.shift import find_anomaly
from s2spark.core.adaptation.spectra import FILTERS, find_spectrum
from s2spark.core.data.blocks import Block, stack_blocks
from s2spark.core.data.moments import Moments
from s2spark.core.data.training import TrainingData
from s2spark.core.model_selection.search import run_search
from s2spark.core.model_selection.search_adapter import build_adapter
from s2spark.core.model_selection.spectral_candidates import add_spectral_candidates
from s2spark.core.model_selection.target_evaluation import AdaptationConfig
from s2spark.core.objective.families import Gaussian
from s2spark.core.objective.settings import Candidates, Penalties, Settings
from s2spark.core.preprocessing import apply_savitzky_golay
from s2spark.model import FittedModel
from s2spark.model.schema import SOURCE

pytestmark = pytest.mark.filterwarnings("error")
CHANNEL_COUNT = 80
AXIS = np.linspace(0, 1, CHANNEL_COUNT)


def fit_adapter(features, labels, config=None):
    data = TrainingData.from_arrays(features, labels).assign_folds(5, 0, False)
    penalties = Penalties.from_rows((0, ridge, 0, 0, 0) for ridge in np.logspace(1.5, -7.5, 19))
    candidates = Candidates.from_penalties(Settings(), penalties)
    return build_adapter(*run_search(data, Gaussian(), candidates, "auto", config=config), data.labeled.block)


def compute_rmse(coefficients, intercepts, features, labels):
    return np.sqrt(np.mean((features @ coefficients[0] + intercepts - labels) ** 2))


def compute_error_ratio(source, features, labels):
    """Return the adapted model's RMSE over the supervised model's."""
    model = adapt(source, Domain.from_features(features))
    supervised_rmse = compute_rmse(*source.unstandardize_model(source.baseline), features, labels)
    return compute_rmse(model.coefficients, model.intercepts, features, labels) / supervised_rmse


def evaluate_intervals(adapter, features, labels):
    """Return the coverage of 90% intervals, and the estimated error over the RMSE, without target labels."""
    block = replace(Block.from_arrays(features), roles=np.zeros(len(features), int))
    statistics = DomainStatistics.from_block(block, Sampling(), np.random.default_rng(0))
    domain_models = {None: adapter.adapt_rows(statistics, detect_outliers=False)}
    model = FittedModel.from_domain_models(adapter.source, adapter.labeled, adapter.reference, domain_models)
    scores = model.build_scorer(coverage=0.9).score(features, np.zeros(len(labels), int), 0 * labels)
    rmse = np.sqrt(np.mean((scores["margin"][:, 0] - labels) ** 2))
    coverage = np.mean((scores["lower"] <= labels) & (labels <= scores["upper"]))
    return coverage, model.profiles[0].errors.expected / rmse


def draw_spectra(seed, row_count, baseline_scale=1.0):
    """Return spectra of three narrow peaks on a random smooth baseline, and the first peak's height."""
    random = np.random.default_rng(seed)
    heights = random.normal(size=(row_count, 3))
    peaks = np.exp(-(((AXIS - np.array([[0.4], [0.44], [0.7]])) / 0.03) ** 2))
    cosines = np.cos(np.pi * np.arange(12)[:, None] * AXIS) / np.arange(1, 13)[:, None]
    spectra = heights @ peaks + baseline_scale * random.normal(0, 3, (row_count, 12)) @ cosines
    return spectra + random.normal(0, 0.005, spectra.shape), heights[:, 0] + random.normal(0, 0.01, row_count)


@cache
def get_spectral_adapter(row_count=60):
    return fit_adapter(*draw_spectra(0, row_count))


def detect_spectrum(features):
    correlations = Covariance.from_matrix(np.corrcoef(features.T), features.shape[1])
    return find_spectrum(correlations, features.std(0)).tolist()


def test_a_spectrum_is_detected_between_other_features():
    others = np.random.default_rng(0).normal(0, 100, (60, 7))
    features = np.hstack([others[:, :3], draw_spectra(0, 60)[0], others[:, 3:]])
    assert detect_spectrum(features) == list(range(3, 3 + CHANNEL_COUNT))


def test_noisy_channels_at_the_end_belong_to_the_spectrum():
    spectra = draw_spectra(0, 60)[0]
    spectra[:, -8:] = np.random.default_rng(0).normal(0, spectra[:, -9].std(), (60, 8))
    assert detect_spectrum(spectra) == list(range(CHANNEL_COUNT))


def test_other_tables_have_no_spectrum():
    random = np.random.default_rng(0)
    independent, spectra = random.normal(size=(100, 40)), draw_spectra(0, 60)[0]
    redundant = random.normal(size=(100, 1)) + 0.1 * independent
    for features in (
        independent,
        redundant,
        random.permutation(spectra.T).T,
        spectra[:, :10],
        spectra[:, :2],
    ):
        assert detect_spectrum(features) == []


@pytest.mark.parametrize("spectral_filter", FILTERS)
def test_a_basis_applies_the_savitzky_golay_filter(spectral_filter):
    spectra = draw_spectra(0, 10)[0]
    deviations = spectra.std(0)
    outputs = spectra / deviations @ spectral_filter.build_basis(np.arange(CHANNEL_COUNT), deviations)
    expected = apply_savitzky_golay(spectra, 5, 2, spectral_filter.derivative)[:, 2:-2]
    assert_allclose(outputs, expected, atol=1e-10)


def test_spectral_candidates_need_only_the_moments_of_each_fold():
    source, (features, labels) = get_spectral_adapter().source, draw_spectra(0, 60)
    rows = Block(features, labels, np.linspace(1, 2, 60), np.arange(60) % 3)
    pseudo_observations = stack_blocks(
        [
            Moments.from_block(fold_rows, full=True).build_pseudo_observations(fold)
            for fold, fold_rows in rows.split_by_fold().items()
        ]
    )
    # These rows exceed the row limit for uncompressed cross-validation.
    repeated = rows.take(np.tile(np.arange(60), 140))
    expected = add_spectral_candidates(source, rows)
    for equivalent in (pseudo_observations, repeated, replace(rows, features=sparse.csr_array(features))):
        actual = add_spectral_candidates(source, equivalent)
        assert_allclose(actual.spectral_errors, expected.spectral_errors, rtol=1e-4)
        assert_allclose(actual.spectral_models, expected.spectral_models, atol=1e-4)


@pytest.mark.parametrize("baseline_scale", [1, 3])
def test_derivatives_lower_the_error_on_spectra(baseline_scale):
    source, (features, labels) = get_spectral_adapter(15).source, draw_spectra(1, 200, baseline_scale)
    without_filters = replace(source, spectral_models=np.empty((0, 0, 0)), spectral_errors=np.empty((0, 0)))
    assert compute_error_ratio(source, features, labels) < 0.8 * compute_error_ratio(
        without_filters, features, labels
    )
    weights = adapt(source, Domain.from_features(features)).candidate_weights
    assert "derivative" in next(iter(weights)) and sum(weights.values()) == pytest.approx(1)


def test_a_model_with_target_labels_names_the_candidates_of_its_prior():
    features, labels = draw_spectra(1, 100, 3)
    domain = Domain.from_features(features, Block.from_arrays(features[:10], labels[:10]))
    weights = adapt(get_spectral_adapter().source, domain).candidate_weights
    assert weights["ridge on the first derivative"] > 0 and sum(weights.values()) == pytest.approx(1)


def test_an_unshifted_spectrum_is_filtered_but_reports_no_shift():
    model = adapt(get_spectral_adapter().source, Domain.from_features(draw_spectra(0, 60)[0]))
    assert model.corrections == ("filtered",) and model.shift_type == "none"


def test_a_supervised_search_has_no_spectral_candidates():
    source = fit_adapter(*draw_spectra(0, 30), AdaptationConfig.from_penalties("auto", {"gamma1": 0})).source
    assert not source.spectral_models.size
    assert compute_error_ratio(source, *draw_spectra(1, 100, 3)) == 1


def test_spectral_candidates_are_saved():
    source, (features, labels) = get_spectral_adapter().source, draw_spectra(1, 100, 3)
    domain = Domain.from_features(features, Block.from_arrays(features[:10], labels[:10]))
    loaded = SOURCE.decode(SOURCE.encode(source))
    assert_allclose(adapt(loaded, domain).coefficients, adapt(source, domain).coefficients)


@pytest.mark.parametrize("step_scale", [0.03, 0.5, 2])
def test_a_random_step_in_each_scan_is_corrected_or_covered(step_scale):
    (features, labels), (scans, truth) = draw_spectra(0, 60, 0.1), draw_spectra(1, 200, 0.1)
    scans += np.random.default_rng(2).normal(0, step_scale, (200, 1)) * (AXIS > 0.38)
    adapter = fit_adapter(apply_savitzky_golay(features, 7, 2, 1), labels)
    coverage, error_ratio = evaluate_intervals(adapter, apply_savitzky_golay(scans, 7, 2, 1), truth)
    assert coverage > 0.75 and error_ratio > 0.5


def draw_listings(random, row_count, other_count, is_shifted=False):
    """Return rows of size, listed price, paid price and irrelevant features, and a label of the size alone."""
    size, listed = random.normal(130 if is_shifted else 100, 30, row_count), random.normal(200, 40, row_count)
    paid = listed * (0.8 if is_shifted else 1) + random.normal(0, 1, row_count)
    features = np.column_stack([size, listed, paid, random.normal(size=(row_count, other_count))])
    return features, 2 * size + random.normal(0, 13, row_count)


@pytest.mark.parametrize("other_count", [0, 6])
@pytest.mark.parametrize("seed", range(3))
def test_an_anomaly_in_one_feature_does_not_cancel_a_shift_in_another(seed, other_count):
    random = np.random.default_rng(seed)
    adapter = fit_adapter(*draw_listings(random, 100, other_count))
    features, labels = draw_listings(random, 300, other_count, is_shifted=True)
    target = StandardizedDomain(adapter.source, Domain.from_features(features))
    assert np.flatnonzero(find_anomaly(target, Shift.from_target(target)).offsets).tolist() == [2]
    assert compute_error_ratio(adapter.source, features, labels) < 1.15
    assert evaluate_intervals(adapter, features, labels)[0] > 0.8


def test_an_offset_in_one_of_two_redundant_sensors_is_removed():
    random = np.random.default_rng(0)
    values = random.normal(size=400) + np.repeat([0, 1], [100, 300])
    features = np.column_stack([values, values, values]) + random.normal(0, 0.05, (400, 3))
    features[100:, 1] += 3
    labels = values + random.normal(0, 0.1, 400)
    assert (
        compute_error_ratio(fit_adapter(features[:100], labels[:100]).source, features[100:], labels[100:])
        < 0.3
    )


def test_an_offset_in_all_features_is_no_anomaly():
    features = draw_spectra(1, 100)[0] + np.random.default_rng(0).normal(0, 3, CHANNEL_COUNT)
    target = StandardizedDomain(get_spectral_adapter().source, Domain.from_features(features))
    shift = Shift.from_target(target)
    assert shift.residual_distance > 2 and find_anomaly(target, shift) is None
