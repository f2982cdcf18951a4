"""`FittedModel.predict` and the saved schema, without Spark."""

import pickle
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
from fitted_models import adapt_fitted_model, fit_model
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import sparse

from s2spark import InputError
from s2spark.core.objective.families import REGRESSION_FAMILIES, Binomial, Family, Multinomial, Poisson
from s2spark.model.schema import FITTED_MODEL

FEATURES = np.random.default_rng(0).normal(size=(120, 4))
LABELS = FEATURES[:, 0] + np.random.default_rng(1).normal(size=120) / 3


@pytest.fixture(scope="module")
def model():
    return adapt_fitted_model(fit_model(FEATURES, LABELS), FEATURES + 2, LABELS[:20], key="7")


class Proportion(Family):
    """The logistic loss for labels between 0 and 1."""

    name, link, max_curvature = "proportion", "logit", 0.25
    evaluate, compute_mean = Binomial.evaluate, Binomial.compute_mean
    apply_link, compute_variance = Binomial.apply_link, Binomial.compute_variance


def test_a_registered_family_is_fitted_saved_and_scored(monkeypatch):
    monkeypatch.setitem(REGRESSION_FAMILIES, Proportion.name, Proportion())
    proportions = 1 / (1 + np.exp(-LABELS))
    loaded = FITTED_MODEL.decode(FITTED_MODEL.encode(fit_model(FEATURES, proportions, Proportion())))
    result = loaded.predict(FEATURES, coverage=0.9)
    assert loaded.source.family == Proportion()
    assert np.mean(abs(result.prediction - 1 / (1 + np.exp(-FEATURES[:, 0])))) < 0.02
    assert np.mean((result.lower <= proportions) & (proportions <= result.upper)) > 0.85


def test_import_and_predict_do_not_load_pyspark(model):
    script = (
        "import pickle, sys, s2spark.model, s2spark.model.schema, s2spark.model.migrations\n"
        "pickle.load(sys.stdin.buffer).predict([[0, 0, 0, 0]], coverage=0.9)\n"
        "assert 'pyspark' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(model), check=True, timeout=600)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_each_row_uses_its_domains_model(model, convert):
    rows = np.vstack([FEATURES[:3], [np.nan, 0, 0, 0]])
    result = model.predict(
        convert(rows), domains=[None, 7, "new", None], coverage=0.9, allow_unknown_domains=True
    )
    predictors = [model.get_predictor(None), model.get_predictor("7"), model.baseline]
    expected = [predictor(rows[index])[0] for index, predictor in enumerate(predictors)]
    assert_allclose(result.prediction, [*expected, np.nan])
    assert (result.lower[:3] < expected).all() and (result.upper[:3] > expected).all()
    assert np.isnan(result.lower[3]) and result.novelty[3] == np.inf


@pytest.mark.parametrize("domains", [7.0, " 7", [np.int64(7)] * 3, np.full(3, 7.0)])
def test_domain_values_match_their_key_in_any_spelling(model, domains):
    result = model.predict(FEATURES[:3], domains=domains, allow_unknown_domains=True)
    assert_allclose(result.prediction, model.get_predictor("7")(FEATURES[:3])[:, 0])


@pytest.mark.parametrize("rows", [FEATURES[:0], np.full((2, 4), np.nan)])
def test_input_without_finite_rows_gives_nan(model, rows):
    assert_array_equal(model.predict(rows, coverage=0.9).prediction, np.full(len(rows), np.nan))


def test_input_mask_selects_the_features(model):
    masked = replace(model, input_mask=np.array([True, False, True, True, True]))
    assert_allclose(
        masked.predict(np.insert(FEATURES, 1, 9, axis=1)).prediction, model.predict(FEATURES).prediction
    )


@pytest.mark.parametrize(
    ("family", "thresholds"), [(Binomial(), [0.8, 0.2]), (Multinomial(3), [0.1, 0.6, 0.3])]
)
def test_classes_follow_the_probabilities_and_thresholds(family, thresholds):
    model = fit_model(FEATURES, 1.0 * np.digitize(LABELS, [-0.4, 0.4][: len(thresholds) - 1]), family)
    result = model.predict(FEATURES)
    assert_allclose(result.probability.sum(1), 1)
    assert_array_equal(result.prediction, result.probability.argmax(1))
    expected = (result.probability / thresholds).argmax(1)
    assert_array_equal(model.apply_thresholds(thresholds).predict(FEATURES).prediction, expected)
    assert FITTED_MODEL.decode(FITTED_MODEL.encode(model)).source.family == family


def test_offsets_scale_the_expected_counts():
    model = fit_model(FEATURES, np.rint(np.exp(LABELS)), Poisson())
    assert_allclose(
        model.predict(FEATURES, offsets=np.log(3)).prediction, 3 * model.predict(FEATURES).prediction
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": FEATURES[:, :3]}, r"shape \(rows, 4\)"),
        ({"domains": "new"}, "no domain 'new'"),
        ({"domains": ["7"]}, "domains must be a scalar"),
        ({"offsets": 1.0}, "poisson"),
        ({"coverage": 90}, "between 0 and 1"),
    ],
)
def test_invalid_arguments_raise_input_error(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.predict(**{"features": FEATURES} | arguments)


def test_schema_restores_every_attribute(model):
    restored = FITTED_MODEL.decode(FITTED_MODEL.encode(model))
    assert restored.table.equals(model.table)
    assert_equal(asdict(replace(restored, table=None)), asdict(replace(model, table=None)))
