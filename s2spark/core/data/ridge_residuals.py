"""Held-out residuals of a ridge path in closed form, from one eigendecomposition."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import Block, standardize_matrix, to_dense
from s2spark.core.data.moments import Moments

_RELATIVE_PENALTIES = np.logspace(1, -7, 17)  # the ridge penalties, as multiples of the largest eigenvalue


def standardize_features(features: Matrix) -> Matrix:
    """Return the non-constant columns with unit variance. Sparse rows stay sparse, so means are not removed."""
    block = Block.from_arrays(features)
    moments = Moments.from_block(block, full=False)
    columns = np.flatnonzero(moments.find_varying_features())
    scales = np.sqrt(moments.variance[columns])
    return standardize_matrix(
        block.select_features(columns).features, moments.choose_origin()[columns], scales
    )


@dataclass(frozen=True)
class RidgePath:
    """Ridge regressions with an intercept. For each penalty, I − H = I − basis · diag(shrinkages) · basisᵀ."""

    basis: Array  # rows × directions, orthonormal
    shrinkages: Array  # penalties × directions
    diagonals: Array  # the diagonal of I − H, as penalties × rows

    @classmethod
    def from_features(cls, features: Matrix) -> RidgePath:
        row_count, feature_count = features.shape
        if feature_count < row_count:
            centered = to_dense(features) - to_dense(features).mean(0)
            eigenvalues, eigenvectors = np.linalg.eigh(centered.T @ centered)
            basis = centered @ eigenvectors
        else:
            kernel = to_dense(features @ features.T)
            means = kernel.mean(0)
            eigenvalues, basis = np.linalg.eigh(kernel - means - means[:, None] + means.mean())
        penalties = eigenvalues.max(initial=0) * _RELATIVE_PENALTIES
        is_kept = eigenvalues > 1e-4 * penalties[-1]
        basis, eigenvalues = basis[:, is_kept], eigenvalues[is_kept]
        basis = np.column_stack([np.ones(row_count), basis])
        basis /= np.linalg.norm(basis, axis=0)
        shrinkages = np.column_stack(
            [np.ones(len(penalties)), eigenvalues / np.add.outer(penalties, eigenvalues)]
        )
        return cls(basis, shrinkages, 1 - shrinkages @ (basis**2).T)

    def compute_residuals(self, targets: Array, excluded: Array) -> tuple[Array, Array]:
        """Return each row's held-out residual, and its variance relative to the noise variance, as penalties × rows.

        No fit is trained on the rows at the indices `excluded`. Each other row is also left out of its own fit.
        """
        is_excluded = np.isin(np.arange(len(targets)), excluded)
        # Zero the excluded targets: they do not affect the fits, but a large value would cause catastrophic
        # cancellation.
        deviations = targets - np.median(targets)
        included = np.where(is_excluded, 0, deviations)
        residuals = included - (self.shrinkages * (included @ self.basis)) @ self.basis.T
        rows = -(self.shrinkages[:, None] * self.basis[excluded]) @ self.basis.T  # rows of I − H
        rows[:, np.arange(len(excluded)), excluded] += 1
        inverses = np.linalg.inv(rows[:, :, excluded])
        offsets = np.einsum("pij,pj->pi", inverses, residuals[:, excluded])
        diagonals = self.diagonals - (rows * (inverses @ rows)).sum(1)
        variances = 1 / np.maximum(diagonals, 1e-12)
        residuals = (residuals - np.einsum("pi,pin->pn", offsets, rows)) * variances
        residuals[:, excluded] = offsets + deviations[excluded]
        variances[:, excluded] = np.einsum("pii->pi", inverses)
        return residuals, variances
