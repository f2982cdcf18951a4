"""The sums of losses, gradients and Hessians that one pass over the rows computes for the solvers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import sparse

from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block, compute_gram, scale_rows
from s2spark.core.data.folds import NO_FOLD
from s2spark.core.data.training import Sums, add_sums
from s2spark.core.limits import BATCH_ELEMENTS, CACHED_VALUES
from s2spark.core.objective.families import Family


def compute_linear_predictors(block: Block, coefficients: Array, intercepts: Array) -> Array:
    """Return η with shape (fits, outputs, rows), for `coefficients` of shape (fits, outputs, features)."""
    products = coefficients.reshape(intercepts.size, -1) @ block.features.T
    values = np.ascontiguousarray(products).reshape(*intercepts.shape, len(block))
    values += intercepts[:, :, None]
    if block.offsets is not None:
        values += block.offsets
    return values


@dataclass(frozen=True)
class LossSums:
    """Sums the losses of linear predictors, and their derivatives, over a block, in the dtype of its features."""

    family: Family
    coefficients: Array
    intercepts: Array
    held_out: Array
    targets: Array | None = None  # the constant targets (fits × outputs) that replace the rows' labels
    # The fits whose Hessians are summed. Unless `hessians` is None, the curvatures of all fits are summed too.
    hessians: Sequence[int] | None = None
    along_predictors: bool = False  # whether to sum each fit's Hessian for the rows [η, 1]

    def __call__(self, block: Block) -> Sums:
        family, dtype, is_sparse = self.family, block.features.dtype, sparse.issparse(block.features)
        coefficients, predictor_count = self.coefficients.astype(dtype, copy=False), self.intercepts.size
        total: Sums = {}
        hessian_fits, row_means = list(self.hessians or ()), []
        chunk_size = max(1024, (BATCH_ELEMENTS if is_sparse else CACHED_VALUES) // predictor_count)
        elements_per_row = predictor_count * (1 if self.hessians is None else family.outputs)
        for chunk in block.split_by_rows(max(1, min(chunk_size, BATCH_ELEMENTS // elements_per_row))):
            targets = (
                family.encode_targets(chunk.labels) if self.targets is None else self.targets[:, :, None]
            ).astype(dtype)
            weights = chunk.weights.astype(dtype)[None, None]
            if (self.held_out != NO_FOLD).any():
                is_training = chunk.folds != self.held_out.reshape(-1, 1, 1)
                weights = np.where(is_training, weights, 0)
            scores = compute_linear_predictors(chunk, coefficients, self.intercepts)
            values, derivatives = family.evaluate(targets, scores)
            sums = {}
            if self.hessians is not None:
                means = derivatives + targets
                np.maximum(means, 0, out=means)
                curvature_weights = weights[:, None]
                curvatures = family.compute_curvature(means) * curvature_weights
                sums["curvatures"] = curvatures.sum(-1)
                if self.along_predictors:
                    sums["along predictors"] = _sum_predictor_hessians(scores, curvatures)
                row_means.append(means[hessian_fits])
            values *= weights
            derivatives *= weights
            sums |= {
                "values": values.sum((1, 2), dtype=float),
                "derivatives": derivatives.sum(-1, dtype=float),
            }
            gradients = derivatives.reshape(predictor_count, -1) @ chunk.features
            total = add_sums(total, sums | {"gradients": gradients.reshape(self.coefficients.shape)})
        for index, fit in enumerate(hessian_fits):
            curvatures = family.compute_curvature(
                np.hstack([chunk_means[index] for chunk_means in row_means])
            )
            curvatures *= np.where(block.folds != self.held_out[fit], block.weights, 0)
            total[f"hessian {fit}"] = _sum_hessian(block, curvatures)
        return total

    def predict_means(self, block: Block) -> Array:
        """Return the first fit's expected targets, with shape (outputs, rows)."""
        return self.family.compute_mean(
            compute_linear_predictors(block, self.coefficients[:1], self.intercepts[:1])[0]
        )


def _sum_predictor_hessians(scores: Array, curvatures: Array) -> Array:
    """Return each fit's `_sum_hessian` for the rows [scores, 1]."""
    fit_count, output_count, row_count = scores.shape
    rows = np.concatenate([scores, np.ones((fit_count, 1, row_count))], 1)
    products = (rows[:, :, None] * rows[:, None]).reshape(fit_count, -1, row_count)
    sums = curvatures.reshape(fit_count, -1, row_count) @ products.swapaxes(1, 2)
    shape = fit_count, output_count, output_count, output_count + 1, output_count + 1
    return sums.reshape(shape).swapaxes(2, 3)


def _sum_hessian(block: Block, curvatures: Array) -> Array:
    """Return the array whose [k, :, l, :] is Σ curvatures[k, l] · x xᵀ over the rows x = [features, 1]."""
    outputs, length = len(curvatures), block.feature_count + 1

    def sum_outer_products(weights: Array) -> Array:
        gram_block = np.empty((length, length))
        gram_block[:-1, :-1] = compute_gram(scale_rows(block.features, np.sqrt(weights)))
        gram_block[-1] = gram_block[:, -1] = np.append(weights @ block.features, weights.sum())
        return gram_block

    if outputs == 1:
        return sum_outer_products(np.abs(curvatures[0, 0]))[None, :, None]
    # Class probabilities sum to 1, so each diagonal block is minus the sum of its off-diagonal blocks.
    hessian = np.zeros((outputs, length) * 2)
    for first, second in combinations(range(outputs), 2):
        gram_block = sum_outer_products(np.abs(curvatures[first, second]))
        for output, other in (first, second), (second, first):
            hessian[output, :, output] += gram_block
            hessian[output, :, other] -= gram_block
    return hessian
