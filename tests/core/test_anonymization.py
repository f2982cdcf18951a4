"""No training row or label can be read from a saved search, by any of the known reconstructions."""

import numpy as np
import pytest
from fitted_models import adapt_fitted_model, fit_model
from monitoring_fixtures import simulate_spectra
from numpy.testing import assert_allclose

from s2spark.core.data.row_keys import choose_key_bits
from s2spark.model.schema import FITTED_MODEL

pytestmark = pytest.mark.filterwarnings("error")


def iterate_arrays(state):
    if isinstance(state, dict):
        for value in state.values():
            yield from iterate_arrays(value)
    elif isinstance(state, np.ndarray) and state.dtype == float:
        yield state


def assert_not_saved(model, rows, labels=()):
    """Assert that no value of `rows`, raw or standardized, and none of `labels` is in the saved state."""
    saved = np.sort(np.concatenate([array.ravel() for array in iterate_arrays(FITTED_MODEL.encode(model))]))
    scaler = model.reference.scaler
    values = np.concatenate(
        [
            np.ravel(form)
            for form in (rows, model.source.standardize_features(rows), scaler.scale_features(rows), labels)
        ]
    )
    assert not (np.searchsorted(saved, values - 1e-12) < np.searchsorted(saved, values + 1e-12)).any()


def compute_saved_covariance(model):
    source = model.source
    return source.covariance.factor.T @ source.covariance.factor * np.outer(source.scale, source.scale)


def test_a_singleton_term_discloses_neither_its_document_nor_its_label():
    random = np.random.default_rng(0)
    counts = 1.0 * random.poisson(2 / np.arange(1, 301) ** 0.9, (100, 300))
    model = fit_model(counts, random.normal(size=100))
    source = model.source
    is_singleton = np.count_nonzero(counts[:, source.columns], axis=0) == 1
    assert is_singleton.sum() > 30 and len(source.eigenvectors) <= 50
    assert model.labeled.scatter is None and not model.labeled.cross.any()
    assert_allclose(source.eigenvectors[:, is_singleton], 0, atol=1e-9)
    assert not source.label_covariances[:, is_singleton].any()
    assert_allclose(model.reference.scaler.eigenvectors[:, is_singleton], 0, atol=1e-9)


def test_a_category_of_one_row_is_not_disclosed_by_the_other_categories():
    random = np.random.default_rng(1)
    categories = np.eye(4)[np.append(3, random.integers(3, size=199))]
    features = np.hstack([categories, random.normal(size=(200, 5))])
    model = fit_model(features, random.normal(size=200))
    deviations, covariance = features[0, 4:] - features[:, 4:].mean(0), compute_saved_covariance(model)
    # The exact covariance would disclose `deviations`, the first row's differences from the mean.
    assert_allclose(200 * np.cov(features.T, bias=True)[3, 4:], deviations)
    assert_allclose([covariance[3, 4:], covariance[:3, 4:].sum(0)], 0, atol=1e-9)
    from_variances = np.sqrt(200 * abs(model.source.scale**2 - covariance.diagonal()))[4:]
    assert np.median(abs(from_variances - abs(deviations))) > 1


def test_the_extremes_of_spectra_are_not_rows():
    random = np.random.default_rng(2)
    features = simulate_spectra(random, 60) + 5 * random.normal(size=(60, 1))
    labels = features[:, 10] - features[:, 40] + random.normal(size=60) / 50
    model = fit_model(features, labels)
    assert_not_saved(model, features, labels)
    assert (model.labeled.extremes[0] < features.min(0)).all() and (
        model.labeled.extremes[1] > features.max(0)
    ).all()
    assert len(model.source.eigenvectors) <= 30


@pytest.mark.parametrize(("row_count", "label_count"), [(1, 0), (1, 1), (2, 2), (4, 1), (60, 1), (60, 2)])
def test_small_domains_and_single_labels_leave_no_statistic(row_count, label_count):
    random = np.random.default_rng(3)
    features, new_rows = simulate_spectra(random, 60), simulate_spectra(random, row_count) + 0.3
    labels = random.normal(size=60) / 50 + features[:, 10]
    unlabeled = adapt_fitted_model(model := fit_model(features, labels), new_rows)
    model = adapt_fitted_model(model, new_rows, labels[:label_count])
    assert_not_saved(model, new_rows, labels)
    profile = model.profiles[0]
    assert not profile.history.sketch.design.size and bool(profile.get_domain_summary().count) == (
        row_count == 60
    )
    if label_count == 1:  # the coefficients are a mixture of models fitted without the target label
        candidates = np.stack(
            [
                model.baseline.coefficients[0],
                unlabeled.coefficients[0, 0],
                adapt_fitted_model(unlabeled, new_rows, reset=True, shift="population").coefficients[0, 0],
                adapt_fitted_model(unlabeled, new_rows, reset=True, shift="measurement").coefficients[0, 0],
            ]
        )
        weights = np.linalg.lstsq(candidates.T, model.coefficients[0, 0], rcond=None)[0]
        assert_allclose(weights @ candidates, model.coefficients[0, 0], atol=1e-8)


def test_the_sketch_has_half_the_rank_of_the_labeled_rows():
    random = np.random.default_rng(4)
    features = simulate_spectra(random, 300)
    labels = random.normal(size=300) / 50 + features[:, 10]
    model = fit_model(features[:60], labels[:60])
    for month, start in enumerate(range(60, 300, 60), 1):
        model = adapt_fitted_model(model, features[start : start + 60], labels[start : start + 3])
        design = model.profiles[0].history.sketch.design
        assert len(design) == 3 * month // 2
        rows = np.insert(model.source.standardize_features(features[start : start + 3]), 0, 1, axis=1)
        assert abs(rows - rows @ np.linalg.pinv(design) @ design).max(1).min() > 1e-3
    assert_not_saved(model, features, labels)


def test_subtracting_a_domain_from_the_source_does_not_isolate_a_row():
    random = np.random.default_rng(5)
    features, labels = random.normal(size=(50, 6)), random.normal(size=50)
    model = adapt_fitted_model(fit_model(features, labels), features[1:], labels[1:], key="A", is_search=True)
    source, profile = model.source, model.profiles[1]
    for count in (49, profile.count):
        difference = 50 * source.center - count * (source.center + source.scale * profile.center)
        assert np.linalg.norm(difference - features[0]) > 2


def test_a_source_of_two_rows_saves_neither():
    features = np.random.default_rng(6).normal(size=(2, 5))
    source = fit_model(features, np.array([1.3, 2.9])).source
    assert not np.isclose(source.center + source.scale, features.max(0), atol=1e-3).any()
    assert source.label_means[0] + np.sqrt(source.label_variance) != pytest.approx(2.9)


def test_only_rows_that_cannot_be_enumerated_have_keys():
    random = np.random.default_rng(7)
    assert choose_key_bits(1.0 * random.integers(5, size=(100, 6))) == 0
    assert choose_key_bits(random.normal(size=(100, 6))) == 22
