"""TriAdjSelector's default rule: cross-validation, with ADJ for the candidates that extrapolate."""

import numpy as np
from numpy.polynomial import Legendre

from s2spark.core.model_selection import tri_adj
from s2spark.core.model_selection.distances import PairSums, sum_labeled_distances


def simulate_predictions(predict, complexities, seed):
    """Return the labels, the in-sample, held-out and unlabeled predictions, and each candidate's true error."""
    random = np.random.default_rng(seed)
    x, unlabeled, folds = random.random(20), random.random(200), np.arange(20) % 5
    y = (x > 0.5) + random.normal(0, 0.05, 20)

    def predict_all(is_training, points):
        return np.column_stack(
            [predict(x[is_training], y[is_training], points, complexity) for complexity in complexities]
        )

    held_out = np.empty((20, len(complexities)))
    for fold in range(5):
        held_out[folds == fold] = predict_all(folds != fold, x[folds == fold])
    predictions = predict_all(folds >= 0, unlabeled)
    true_errors = np.sqrt(np.mean((predictions - (unlabeled > 0.5)[:, None]) ** 2, axis=0))
    return y, predict_all(folds >= 0, x), held_out, predictions, true_errors


def choose_index(labels, in_sample, held_out, unlabeled):
    sums = (sum_labeled_distances(values, labels, "rmse") for values in (in_sample, held_out))
    return tri_adj.adjust_extrapolators(*sums, PairSums.from_predictions(unlabeled, "rmse"))[1]


def predict_polynomial(x, y, points, degree):
    return Legendre.fit(x, y, degree)(points)


def predict_neighbors(x, y, points, neighbor_count):
    return y[np.argsort(abs(points[:, None] - x))[:, :neighbor_count]].mean(1)


def test_bounded_candidates_are_chosen_by_cross_validation():
    for seed in range(20):
        labels, in_sample, held_out, unlabeled, _ = simulate_predictions(
            predict_neighbors, [12, 6, 3, 1], seed
        )
        expected = ((held_out - labels[:, None]) ** 2).mean(0).argmin()
        assert choose_index(labels, in_sample, held_out, unlabeled) == expected


def test_polynomials_have_a_lower_worst_error_than_cross_validation_in_any_order():
    ratios = []
    for seed in range(60):
        labels, *predictions, true_errors = simulate_predictions(predict_polynomial, range(1, 11), seed)
        index, order = choose_index(labels, *predictions), np.random.default_rng(seed).permutation(10)
        assert order[choose_index(labels, *(values[:, order] for values in predictions))] == index
        cross_validated = ((predictions[1] - labels[:, None]) ** 2).mean(0).argmin()
        ratios.append(true_errors[[index, cross_validated]] / true_errors.min())
    default_worst, cross_validated_worst = np.max(ratios, axis=0)
    assert default_worst < cross_validated_worst / 2
