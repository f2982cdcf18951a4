"""TRI, ADJ and their distances, without Spark."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from s2spark import InputError
from s2spark.core.model_selection import tri_adj
from s2spark.core.model_selection.distances import (
    METRICS,
    PairSums,
    split_errors_and_distances,
    sum_labeled_distances,
)

DEFINITIONS = {
    "rmse": lambda a, b: np.sqrt(np.mean((a - b) ** 2)),
    "mae": lambda a, b: np.mean(np.abs(a - b)),
    "disagreement": lambda a, b: np.mean((a > 0.5) != (b > 0.5)),
}


def compute_pairwise_distances(*positions):
    return np.abs(np.subtract.outer(positions, positions)).astype(float)


@pytest.mark.parametrize("seed", range(20))
def test_the_rules_equal_their_definitions(seed):
    rng = np.random.default_rng(seed)
    errors = rng.random(7)
    unlabeled = compute_pairwise_distances(*rng.random(7) * 2)
    labeled = compute_pairwise_distances(*rng.random(7))
    is_admissible = [all(unlabeled[k, j] <= errors[k] + errors[j] for k in range(j)) for j in range(7)]
    ratios = [max((unlabeled[k, j] / labeled[k, j] for k in range(j)), default=1) for j in range(7)]

    assert tri_adj.find_admissible(errors, unlabeled).tolist() == is_admissible
    np.testing.assert_allclose(tri_adj.adjust_errors(errors, unlabeled, labeled), errors * ratios)
    assert tri_adj.choose_hypothesis("tri", errors, unlabeled, labeled) == max(
        j for j in range(7) if is_admissible[j]
    )
    assert tri_adj.choose_hypothesis("adj", errors, unlabeled, labeled) == np.argmin(errors * ratios)


def test_tri_skips_an_inadmissible_hypothesis_and_allows_equality():
    assert tri_adj.find_admissible(np.array([1, 0.5, 2.0]), compute_pairwise_distances(0, 2, 3)).tolist() == [
        True,
        False,
        True,
    ]


def test_adj_defines_zero_over_zero_as_one_and_breaks_ties_by_index():
    errors, zero_distances = np.array([0.5, 0.5]), compute_pairwise_distances(0, 0)
    assert tri_adj.adjust_errors(errors, zero_distances, zero_distances).tolist() == [0.5, 0.5]
    assert tri_adj.choose_hypothesis("adj", errors, zero_distances, zero_distances) == 0


def test_adj_is_infinite_for_a_difference_on_unlabeled_rows_only():
    assert tri_adj.adjust_errors(
        np.zeros(2), compute_pairwise_distances(0, 1), compute_pairwise_distances(0, 0)
    ).tolist() == [0, np.inf]


@pytest.mark.parametrize("method", tri_adj.METHODS)
@pytest.mark.parametrize("invalid_index", range(4))
@pytest.mark.parametrize(("row", "value"), [(0, np.nan), (-1, np.nan), (-1, np.inf)])
def test_a_hypothesis_that_is_not_finite_counts_as_absent(method, invalid_index, row, value):
    def select_index(predictions):
        errors, labeled = split_errors_and_distances(
            sum_labeled_distances(predictions[:10], truth[:10], "rmse")
        )
        return tri_adj.choose_hypothesis(
            method, errors, PairSums.from_predictions(predictions[10:], "rmse").compute_distances(), labeled
        )

    rng = np.random.default_rng(0)
    truth = rng.normal(size=30)
    predictions = truth[:, None] + rng.normal(size=(30, 4)) * [1, 0.5, 0.2, 0.1]
    predictions[row, invalid_index] = value
    finite_indices = np.delete(np.arange(4), invalid_index)
    assert select_index(predictions) == finite_indices[select_index(predictions[:, finite_indices])]


def test_no_finite_hypothesis_is_an_error():
    all_nan = np.full((2, 2), np.nan)
    with pytest.raises(InputError, match="Every hypothesis"):
        tri_adj.choose_hypothesis("adj", np.ones(2), all_nan, all_nan)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("size", [1, 5])
def test_merged_sums_equal_the_definition(metric, size):
    predictions = np.random.default_rng(0).random((1500, size))
    first, *other_sums = (
        PairSums.from_predictions(block, metric) for block in np.split(predictions, [0, 1, 700])
    )
    expected = [[DEFINITIONS[metric](a, b) for a in predictions.T] for b in predictions.T]
    np.testing.assert_allclose(sum(other_sums, first).compute_distances(), expected, rtol=1e-13)


def test_distances_are_accurate_for_near_ties_large_offsets_and_huge_values():
    rng = np.random.default_rng(0)
    base, noise = 1e9 + rng.normal(size=600), rng.normal(size=(3, 600))
    predictions = np.column_stack([1e12 * noise[0], base, base + 1e-6 * noise[1], base, base + noise[2]])
    distances = PairSums.from_predictions(predictions, "rmse").compute_distances()
    for i, j in itertools.combinations(range(5), 2):
        exact = sum((Fraction(a) - Fraction(b)) ** 2 for a, b in predictions[:, [i, j]]) / 600
        assert distances[i, j] == pytest.approx(float(exact) ** 0.5, rel=1e-13, abs=0)
