"""TRI and ADJ (Schuurmans 1997): choose among hypotheses h_0, h_1, … of growing complexity.

`errors[k]` is h_k's distance to the labels. A matrix of distances holds d(h_k, h_l) at [k, l], measured on
the labeled or on the unlabeled rows. A hypothesis whose error or distance to itself is not finite made a NaN
or infinite prediction: it is neither chosen nor the predecessor of another.
"""

from __future__ import annotations

import numpy as np

from s2spark.core.arrays import EPSILON, Array
from s2spark.core.model_selection.distances import PairSums, split_errors_and_distances
from s2spark.exceptions import InputError

METHODS = ("adj", "tri")

_RELATIVE_TOLERANCE = 16 * EPSILON  # allows for rounding error where the triangle inequality is an equality


def find_admissible(errors: Array, unlabeled_distances: Array) -> Array:
    """Return the mask of each h_l that passes TRI's test: d_U(h_k, h_l) ≤ e_k + e_l for every k < l."""
    usable = _find_finite_candidates(errors, unlabeled_distances)
    satisfies_inequality = unlabeled_distances <= np.add.outer(errors, errors) * (1 + _RELATIVE_TOLERANCE)
    return usable & np.all(satisfies_inequality, axis=0, where=_build_predecessor_mask(usable))


def adjust_errors(errors: Array, unlabeled_distances: Array, labeled_distances: Array) -> Array:
    """Return ADJ's estimates e_l · max_{k<l} d_U(h_k, h_l) / d_L(h_k, h_l), or NaN where h_l is unusable.

    The first hypothesis keeps its error. 0/0 is 1, and x/0 makes the estimate infinite even when e_l = 0.
    """
    usable = _find_finite_candidates(errors, unlabeled_distances, labeled_distances)
    precedes = _build_predecessor_mask(usable)
    with np.errstate(all="ignore"):
        ratios = np.where(
            unlabeled_distances == labeled_distances, 1, unlabeled_distances / labeled_distances
        )
        max_ratios = np.where(precedes.any(axis=0), ratios.max(axis=0, where=precedes, initial=0), 1)
        return np.where(usable, np.where(np.isinf(max_ratios), np.inf, errors * max_ratios), np.nan)


def choose_hypothesis(
    method: str, errors: Array, unlabeled_distances: Array, labeled_distances: Array
) -> int:
    """Return the index of TRI's last admissible hypothesis, or of ADJ's first minimal estimate."""
    if not _find_finite_candidates(errors, unlabeled_distances).any():
        raise InputError(
            "Every hypothesis makes a null, NaN or infinite prediction, so none can be chosen. "
            "Drop or complete the rows on which they all fail."
        )
    if method == "tri":
        return int(np.flatnonzero(find_admissible(errors, unlabeled_distances))[-1])
    return int(np.nanargmin(adjust_errors(errors, unlabeled_distances, labeled_distances)))


def sort_by_complexity(training_errors: Array, errors: Array) -> Array:
    """Return the hypotheses' indices by decreasing `training_errors`, which is taken as increasing complexity."""
    return np.lexsort((errors, -training_errors))


def adjust_extrapolators(trained: PairSums, held_out: PairSums, unlabeled: PairSums) -> tuple[Array, int]:
    """Return error estimates and the index of the smallest. Neither depends on the hypotheses' order.

    `trained` and `held_out` are the `sum_labeled_distances` of in-sample and of cross-validated predictions. An
    estimate is the cross-validated error, which ADJ may raise only if the hypothesis predicts, for an unlabeled row,
    a value farther than that error outside the labels' range. Cross-validation cannot detect such extrapolation,
    whereas ADJ's ratio is mostly noise for bounded predictions, such as a tree's.
    """
    training_errors, trained_distances = split_errors_and_distances(trained)
    errors, held_out_distances = split_errors_and_distances(held_out)
    hypothesis_count = len(errors)
    order = sort_by_complexity(training_errors, errors)
    pairs, unlabeled_distances = (
        np.ix_(order, order),
        unlabeled.compute_distances()[:hypothesis_count, :hypothesis_count],
    )
    # Overfitted hypotheses have small `trained_distances`, so use at least `held_out_distances`.
    labeled_distances = np.maximum(trained_distances, held_out_distances)
    estimates = np.empty(hypothesis_count)
    estimates[order] = adjust_errors(errors[order], unlabeled_distances[pairs], labeled_distances[pairs])
    overshoots = np.maximum(
        trained.minima[-1] - unlabeled.minima[:hypothesis_count],
        unlabeled.maxima[:hypothesis_count] - trained.maxima[-1],
    )
    extrapolates = (overshoots > errors) & (unlabeled.metric != "disagreement")
    estimates = np.where(extrapolates | np.isnan(estimates), np.maximum(estimates, errors), errors)
    # Break ties by the higher training error, and then by the smaller sum of `unlabeled_distances`.
    return estimates, int(np.lexsort((np.nansum(unlabeled_distances, 0), -training_errors, estimates))[0])


def _find_finite_candidates(errors: Array, *distances: Array) -> Array:
    return np.isfinite(np.stack([errors, *map(np.diagonal, distances)])).all(0)


def _build_predecessor_mask(usable: Array) -> Array:
    """Return a mask that is true at [k, l] if k < l and both hypotheses are usable."""
    return np.triu(np.outer(usable, usable), k=1)
