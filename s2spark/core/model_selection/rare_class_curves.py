"""Compute a rare class's curves from all labeled rows, as the calibration sample has too few of that class."""

from __future__ import annotations

import numpy as np

from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.data.blocks import Block
from s2spark.core.data.training import LABELED, Sums
from s2spark.core.data.unlabeled_replicates import extrapolate_replicate_count
from s2spark.core.diagnostics.class_curves import MAX_BALANCED_PREVALENCE, ScoreHistograms
from s2spark.core.diagnostics.score_bins import assign_threshold_bins, build_threshold_grid
from s2spark.core.fitting.problem import Fits
from s2spark.core.model_selection.cross_validation import CandidateFits, compute_linear_predictors


def needs_all_rows(candidate_fits: CandidateFits, sample: HeldOut) -> bool:
    """Return whether `sample` is only a part of the labeled rows, and one of two classes is rare in it."""
    family, prevalence = candidate_fits.family, sample.labels.mean()
    return (
        family.has_classes
        and family.outputs == 1
        and len(sample) < candidate_fits.data.labeled.count
        and max(prevalence, 1 - prevalence) > MAX_BALANCED_PREVALENCE
    )


def compute_full_histograms(
    candidate_fits: CandidateFits, fit_by_fold: dict[int, Fits], sample: HeldOut
) -> ScoreHistograms:
    """Return the histograms of all labeled rows, each predicted by the one fit of its fold. It takes one pass."""
    family, grid = candidate_fits.family, build_threshold_grid()

    def sum_block(block: Block) -> Sums:
        sums = np.zeros((3, 2 * len(grid)))
        for fold, fit in fit_by_fold.items():
            rows = block.take(block.folds == fold)
            probabilities = family.compute_mean(compute_linear_predictors(rows, fit))[0, 0]
            bins = 2 * assign_threshold_bins(probabilities, grid) + rows.labels.astype(int)
            sums += [
                np.bincount(bins, values, 2 * len(grid)) for values in (None, rows.weights, probabilities)
            ]
        return {"sums": sums}

    row_counts, weights, probability_sums = candidate_fits.sum_over_rows(LABELED, sum_block)["sums"].reshape(
        3, -1, 2
    )
    indices, labels = np.nonzero(row_counts)
    probabilities = probability_sums.sum(1)[indices] / row_counts.sum(1)[indices]
    # Clip each mean probability to its bin's upper threshold, which rounding error can exceed.
    probabilities = np.minimum(probabilities, np.append(grid[1:], 1.0)[indices])
    return ScoreHistograms.from_merged_rows(
        HeldOut(labels, probabilities[:, None], weights[indices, labels]),
        row_counts[indices, labels],
        round(extrapolate_replicate_count(sample.sample_indices, candidate_fits.data.labeled.count)),
    )
