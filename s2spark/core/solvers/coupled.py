"""The multinomial loss's Hessian: a block-diagonal matrix, with one block per output, minus a low-rank one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from s2spark.core.arrays import Array, group_indices
from s2spark.core.solvers.psd import Dense, Hessian, Solve, compute_ridge_roots


@dataclass(frozen=True)
class CoupledHessian:
    """The matrix blockdiag(R_kᵀ R_k) − CᵀC, with R_k = rows[:, column_outputs == k] and C_k = diag(roots[k]) R_k.

    `roots` has shape (outputs, rows), and the squares of each of its columns sum to 1.
    """

    rows: Array
    column_outputs: Array
    roots: Array

    @property
    def matrix(self) -> Array:
        coupling = self.rows * self.roots[self.column_outputs].T
        matrix = -(coupling.T @ coupling)
        for indices in group_indices(self.column_outputs):
            block = self.rows[:, indices]
            matrix[np.ix_(indices, indices)] += block.T @ block
        return matrix

    def multiply(self, vectors: Array) -> Array:
        mask: Array = self.column_outputs == np.arange(len(self.roots))[:, None]
        scores: Array = np.where(mask, vectors, 0) @ self.rows.T
        scores -= self.roots * (self.roots * scores).sum(0)
        columns = np.arange(len(self.column_outputs))
        return (scores @ self.rows)[self.column_outputs, columns]

    def restrict(self, support: Array) -> Hessian:
        return build_coupled_hessian(self.rows[:, support], self.column_outputs[support], self.roots)

    def factorize(self, ridge: Array | float) -> Solve:
        """Return a function that solves (matrix + diag(ridge)) x = b, by applying Woodbury's identity twice.

        It factorizes one n × n matrix per output, G_k = (I + R_k R_kᵀ)⁻¹, and one for their coupling,
        Σ diag(roots[k]) G_k diag(roots[k]), which is free of cancellation.
        """
        identity: Array = np.eye(len(self.rows))
        scale = compute_ridge_roots(ridge, np.einsum("ij,ij->j", self.rows, self.rows))
        columns: list[Array] = [np.flatnonzero(self.column_outputs == k) for k in range(len(self.roots))]
        blocks: list[Array] = [self.rows[:, indices] / scale[indices] for indices in columns]
        solvers = [Dense(block @ block.T).factorize(1.0, damping=0.0) for block in blocks]
        inverses: Array = np.stack([solve_block(identity) for solve_block in solvers])
        coupling = Dense(np.einsum("ki,kij,kj->ij", self.roots, inverses, self.roots))
        solve_coupling = coupling.factorize(0.0, damping=0.0)

        def apply_inverses(scores: Array) -> Array:
            return (inverses @ scores[:, :, None])[:, :, 0]

        def solve(rhs: Array) -> Array:
            solution: Array = rhs / scale
            scores = [block @ solution[indices] for block, indices in zip(blocks, columns, strict=True)]
            duals = apply_inverses(np.stack(scores))
            totals: Array = (self.roots * duals).sum(0)
            coupled_duals = solve_coupling(totals)
            duals -= apply_inverses(self.roots * coupled_duals)
            for block, indices, dual in zip(blocks, columns, duals, strict=True):
                solution[indices] -= dual @ block
            return solution / scale

        return solve


def build_coupled_hessian(rows: Array, column_outputs: Array, roots: Array) -> Hessian:
    """Return the Hessian in the representation that is cheaper to factorize."""
    (row_count, column_count), hessian = rows.shape, CoupledHessian(rows, column_outputs, roots)
    is_low_rank = row_count**2 * (column_count + 3 * len(roots) * row_count) < column_count**2 * (
        row_count + column_count / 3
    )
    return hessian if is_low_rank else Dense(hessian.matrix)
