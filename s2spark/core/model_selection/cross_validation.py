"""The input of the selection rules: the candidates' fits, and sums of their predictions over rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial.distance import pdist, squareform

from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block
from s2spark.core.data.training import LABELED, UNLABELED, SumFunction, Sums, TrainingData, add_sums
from s2spark.core.data.weights import find_tempering_power
from s2spark.core.fitting.problem import Fits
from s2spark.core.limits import BATCH_ELEMENTS
from s2spark.core.objective.families import Family
from s2spark.core.objective.loss_sums import compute_linear_predictors as linear_predictors
from s2spark.core.objective.null_model import LabelStatistics, LabelSums
from s2spark.core.objective.settings import Candidates

_MIN_EFFECTIVE_ROWS = 20


def compute_linear_predictors(block: Block, fits: Fits, intercept_offsets: Array | float = 0.0) -> Array:
    """Return η with shape (fits, outputs, rows), with `intercept_offsets` added to the intercepts."""
    return linear_predictors(block, fits.coefficients, fits.intercepts + intercept_offsets)


@dataclass(frozen=True)
class CrossValidation:
    """Each candidate's held-out mean loss and mean squared error, which for classes is the Brier score."""

    losses: Array
    errors: Array


@dataclass(frozen=True)
class CandidateFits:
    """The fitted candidates of a search, and their data.

    For the linear loss, `data` has pseudo-observations in place of uncollected rows, so only quadratic sums are
    exact.
    """

    data: TrainingData
    family: Family
    candidates: Candidates
    fits: Fits  # the fits on all labeled rows
    fold_fits: dict[int, Fits]  # keyed by held-out fold; empty where the selector needs none

    def sum_over_rows(self, role: str, sum_block: SumFunction) -> Sums:
        """Return `sum_block` summed over all rows of `role`. It may run on executors, so it must not capture `self`."""
        chunk_size = max(1, BATCH_ELEMENTS // self.fits.intercepts.size)

        def sum_chunks(block: Block) -> Sums:
            sums: Sums = {}
            for chunk in block.split_by_rows(chunk_size):
                sums = add_sums(sums, sum_block(chunk))
            return sums

        return self.data.compute_sums({role: sum_chunks})[role]

    def list_paths(self) -> list[Array]:
        """Return the candidate indices of each penalty path, from the strongest penalty to the weakest."""
        penalties = self.candidates.penalties
        label_deviation = np.sqrt(self.data.labeled.merge_moments().label_variance) or 1.0
        strengths = penalties.lambda1 / label_deviation + penalties.lambda2
        path_ids = penalties.assign_path_ids()
        ordered = [
            indices[np.argsort(-strengths[indices], kind="stable")]
            for indices in self.candidates.group_by_settings().values()
        ]
        return [
            indices[path_ids[indices] == path_id]
            for indices in ordered
            for path_id in np.unique(path_ids[indices])
        ]

    @cached_property
    def supervised(self) -> Array:
        """A mask of the candidates that have no unlabeled term."""
        penalties = self.candidates.penalties
        is_extended = np.array([settings.frame == "extjt" for settings in self.candidates.settings])
        has_term = (penalties.gamma1 > 0) & ((penalties.gamma2 > 0) | (is_extended & (penalties.gamma3 > 0)))
        return ~has_term | (not self.data.unlabeled.count)

    @property
    def is_eligible_baseline(self) -> Array:
        """A mask of the supervised candidates, or of all candidates if none is supervised."""
        return self.supervised | ~self.supervised.any()

    @cached_property
    def baseline(self) -> int:
        """The index of the best cross-validated supervised candidate, or of the best overall if none is supervised."""
        return int(np.where(self.is_eligible_baseline, self.held_out.losses, np.inf).argmin())

    @cached_property
    def labels(self) -> LabelStatistics:
        return LabelSums.from_data(self.data, self.family).compute_label_statistics(
            self.data.labeled.merge_moments()
        )

    @property
    def is_dominated(self) -> bool:
        """Whether a few large weights leave too few effective labeled rows."""
        return self.data.labeled.merge_moments().effective_count < self._min_effective_rows

    @property
    def _min_effective_rows(self) -> float:
        return min(_MIN_EFFECTIVE_ROWS, self.data.labeled.count / 4)

    @cached_property
    def weight_exponent(self) -> float:
        """The exponent that tempers the weights in cross-validation, so that a few rows do not dominate it."""
        block = self.data.labeled.block
        if self.is_dominated and block is not None and len(block) == self.data.labeled.count:
            return find_tempering_power(np.log(np.maximum(block.weights, 1e-300)), self._min_effective_rows)
        return 1.0

    @cached_property
    def held_out(self) -> CrossValidation:
        """The cross-validation scores, or the training scores if there are no folds."""
        family, fold_fits = self.family, self.fold_fits or dict.fromkeys(self.data.folds, self.fits)
        exponent = self.weight_exponent

        def sum_block(block: Block) -> Sums:
            block = replace(block, weights=block.weights**exponent)
            losses, squares = [], []
            for fold, fits in fold_fits.items():
                rows = block.take(block.folds == fold)
                values, residuals = family.evaluate(
                    family.encode_targets(rows.labels), compute_linear_predictors(rows, fits)
                )
                losses.append(values.sum(1) @ rows.weights)
                squares.append((residuals**2).sum(1) @ rows.weights)
            return {
                "losses": np.sum(losses, axis=0),
                "squares": np.sum(squares, axis=0),
                "weight": block.weights.sum(),
            }

        sums = self.sum_over_rows(LABELED, sum_block)
        return CrossValidation(sums["losses"] / sums["weight"], sums["squares"] / sums["weight"])

    def compute_distances(self, role: str) -> list[Array]:
        """Return, for each penalty path, the matrix of RMS differences between predictions on the rows of `role`."""
        family, fits, paths = self.family, self.fits, self.list_paths()
        offset = np.log(self.labels.exposure) if role == UNLABELED else 0.0

        def sum_block(block: Block) -> Sums:
            weighted = family.compute_mean(compute_linear_predictors(block, fits, offset)) * np.sqrt(
                block.weights
            )
            weighted = weighted.reshape(len(weighted), -1)
            return {
                str(path_id): pdist(weighted[indices], "sqeuclidean") for path_id, indices in enumerate(paths)
            }

        sums = self.sum_over_rows(role, sum_block)
        total_weight = self.data.get_role_rows(role).merge_moments().weight
        return [
            np.sqrt(squareform(sums[str(path_id)] / total_weight, checks=False))
            for path_id in range(len(paths))
        ]
