"""Each feature's term of a row's linear predictor, and the largest terms by input column."""

from dataclasses import replace

import numpy as np
import pytest
from fitted_models import adapt_fitted_model, fit_model
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from s2spark.core.objective.families import Binomial, Gaussian, Multinomial
from s2spark.exceptions import InputError
from s2spark.model.contributions import MAX_CONTRIBUTION_FEATURES, find_largest_contributions

FEATURES = np.random.default_rng(0).normal(size=(160, 4)) + np.arange(4)


@pytest.mark.parametrize(
    ("family", "edges"), [(Gaussian(), None), (Binomial(), [0]), (Multinomial(3), [-1, 1])]
)
def test_contributions_use_the_domain_and_the_predicted_class(family, edges):
    signal = FEATURES[:, 0] - FEATURES[:, 1] + 1
    labels = signal if edges is None else 1.0 * np.digitize(signal, edges)
    model = fit_model(FEATURES[:100], labels[:100], family)
    model = adapt_fitted_model(model, 2 * FEATURES[100:], labels[100:130], "other")
    model = replace(model, input_mask=np.array([1, 0, 1, 1, 1], bool))
    scorer, domain_indices = model.build_scorer(False, with_contributions=True), np.arange(160) % 3
    scores = scorer.score(FEATURES, domain_indices, np.zeros(160))
    mean_margins = scorer.compute_margins(np.tile(FEATURES[:100].mean(0), (160, 1)), domain_indices)
    expected = (scores["margin"] - mean_margins)[np.arange(160), scores["margin"].argmax(1)]
    assert_allclose(scores["contributions"].sum(1), expected, atol=1e-12)
    assert not scores["contributions"][:, 1].any()
    sparse_scores = scorer.score(sparse.csr_array(FEATURES), domain_indices, np.zeros(160))
    assert_allclose(sparse_scores["contributions"], scores["contributions"])

    with pytest.raises(InputError, match="limited to 16,384 features"):
        replace(model, input_mask=np.arange(MAX_CONTRIBUTION_FEATURES + 1) < 4).build_scorer(
            with_contributions=True
        )


def test_indicators_are_summed_before_the_largest_are_chosen():
    contributions = np.array([[1, 5, -4.5, -2], [0, 1, 1, 0], [np.nan] * 4])
    largest = find_largest_contributions(contributions, ["age", "plan", "plan", "spend"], 2)
    assert largest.names.tolist() == [["spend", "age"], ["plan", None], [None, None]]
    assert_array_equal(largest.values, [[-2, 1], [2, 0], [np.nan, np.nan]])
    assert_array_equal(largest.remainder, [0.5, 0, np.nan])
    every_column = find_largest_contributions(contributions, ["age", "plan", "plan", "spend"], 9)
    assert every_column.values.shape == (3, 3)
    assert_array_equal(every_column.remainder, [0, 0, np.nan])
