"""Positive semidefinite matrices, stored in full (`Dense`) or as the factor R of RᵀR (`LowRank`)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from s2spark.core.arrays import EPSILON, Array, group_indices

Solve = Callable[[Array], Array]

# A relative increase of the diagonal, so that singular matrices can be factorized. It shortens the Newton
# steps slightly, and does not change the optimum.
_DAMPING = 1e-12
# Woodbury's identity divides by the ridge, so the ridge has a floor: a fraction of the trace, or of the diagonal
# entry for a coordinate whose ridge is 0.
_MIN_RIDGE, _ZERO_RIDGE_FALLBACK = 1e-12, 1e-7
_CHOLESKYS_PER_EIGH = 12


class Hessian(Protocol):
    """The matrix operations that a Newton step needs."""

    @property
    def matrix(self) -> Array: ...

    def multiply(self, vectors: Array) -> Array: ...

    def restrict(self, support: Array) -> Hessian: ...

    def factorize(self, ridge: Array | float) -> Solve: ...


@dataclass(frozen=True)
class Dense:
    matrix: Array

    @property
    def rank(self) -> int:
        """The rank of a `LowRank` matrix whose products cost as much."""
        return len(self.matrix) // 2

    def get_diagonal(self) -> Array:
        return self.matrix.diagonal()

    def to_float32(self) -> Dense:
        return Dense(self.matrix.astype(np.float32))

    def multiply(self, vectors: Array) -> Array:
        return vectors @ self.matrix

    def restrict(self, support: Array) -> Dense:
        return (
            self if len(support) == len(self.matrix) else Dense(self.matrix.take(support, 0).take(support, 1))
        )

    def add_gram(self, rows: Array) -> Dense:
        """Return matrix + rowsᵀ rows."""
        return Dense(self.matrix + rows.T @ rows) if len(rows) else self

    def factorize(self, ridge: Array | float, damping: float = _DAMPING) -> Solve:
        """Return a function that solves (matrix + diag(ridge)) x = b, by Cholesky factorization."""
        diagonal = self.get_diagonal() + ridge
        diagonal[diagonal <= 0] = 1.0
        while True:
            damped = self.matrix.copy()
            np.fill_diagonal(damped, diagonal * (1 + damping))
            factor, failed = lapack.dpotrf(damped.T, lower=1, overwrite_a=1, clean=0)
            if not failed or damping > 1:
                return lambda rhs: lapack.dpotrs(factor, rhs, lower=1)[0]
            damping = max(100 * damping, _DAMPING)

    def solve_for_ridges(self, ridges: Array, rhs: Array) -> Array:
        """Return the solution of (matrix + ridges[i] I) x = b for each row b of rhs[i]."""
        ridge_groups, flat = group_indices(ridges), rhs.reshape(-1, rhs.shape[-1])
        if len(ridge_groups) >= _CHOLESKYS_PER_EIGH:
            values, vectors = np.linalg.eigh(self.matrix)
            divisors = np.maximum(values, 0) + ridges.repeat(rhs.shape[1])[:, None]
            return ((flat @ vectors / divisors) @ vectors.T).reshape(rhs.shape)
        solutions = np.empty_like(rhs)
        for indices in ridge_groups:
            solved = self.factorize(ridges[indices[0]])(rhs[indices].reshape(-1, rhs.shape[-1]).T)
            solutions[indices] = solved.T.reshape(len(indices), *rhs.shape[1:])
        return solutions

    def compute_root(self) -> Array:
        """Return independent rows R with RᵀR = matrix. Scaling to a unit diagonal keeps small features accurate."""
        scale = np.sqrt(np.maximum(self.get_diagonal(), 0))
        inverse = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
        correlations = self.matrix * inverse
        correlations *= inverse[:, None]
        factor, pivots, rank, _ = lapack.dpstrf(
            correlations.T, tol=8 * len(correlations) * EPSILON, overwrite_a=1
        )
        factor *= np.tri(len(factor), dtype=bool).T  # zeroing in place avoids a p × p copy
        root = factor[:rank, np.argsort(pivots)]
        return np.multiply(root, scale, out=root)

    def solve_least_norm(self, rhs: Array) -> Array:
        root = self.compute_root()
        return self.factorize(0.0)(rhs) if len(root) == len(rhs) else LowRank(root).solve_least_norm(rhs)


@dataclass(frozen=True)
class LowRank:
    rows: Array

    @property
    def rank(self) -> int:
        return len(self.rows)

    def get_diagonal(self) -> Array:
        return np.einsum("ij,ij->j", self.rows, self.rows)

    @property
    def matrix(self) -> Array:
        return self.rows.T @ self.rows

    def to_float32(self) -> LowRank:
        return LowRank(self.rows.astype(np.float32))

    def multiply(self, vectors: Array) -> Array:
        return (vectors @ self.rows.T) @ self.rows

    def restrict(self, support: Array) -> Psd:
        return self if len(support) == self.rows.shape[1] else build_gram(self.rows.take(support, 1))

    def add_gram(self, rows: Array) -> Psd:
        return build_gram(np.concatenate([self.rows, rows])) if len(rows) else self

    def factorize(self, ridge: Array | float) -> Solve:
        """Return a function that solves (RᵀR + diag(ridge)) x = b as an n × n system, by Woodbury's identity."""
        root = compute_ridge_roots(ridge, self.get_diagonal())
        rows = self.rows / root
        inner = Dense(rows @ rows.T).factorize(1.0, damping=0.0)

        def solve(rhs: Array) -> Array:
            whitened = rhs / root
            return (whitened - inner(rows @ whitened) @ rows) / root

        return solve

    def solve_least_norm(self, rhs: Array) -> Array:
        inverse = linalg.pinv(self.rows)
        return inverse @ (rhs @ inverse)


Psd = Dense | LowRank


def compute_ridge_roots(ridge: Array | float, diagonal: Array) -> Array:
    """Return the square roots of `ridge`, raised to the minimum that Woodbury's identity needs."""
    ridge = np.where(ridge, ridge, _ZERO_RIDGE_FALLBACK * diagonal)
    return np.sqrt(np.maximum(ridge, _MIN_RIDGE * diagonal.sum() or 1.0))


def build_gram(rows: Array) -> Psd:
    """Return rowsᵀ rows, in the representation that is cheaper to factorize."""
    return LowRank(rows) if 3 * len(rows) < 2 * rows.shape[1] else Dense(rows.T @ rows)


def estimate_largest_eigenvalue(multiply: Callable[[Array], Array], size: int) -> float:
    """Return a slight overestimate of the largest eigenvalue of the operator `multiply`, by power iteration."""
    vector = np.random.default_rng(0).uniform(-0.5, 1, (1, size))
    estimate = 0.0
    for _ in range(30):
        product = multiply(vector / np.linalg.norm(vector))
        previous, estimate, vector = estimate, float(np.linalg.norm(product)), product
        if estimate - previous <= 2e-3 * estimate:
            break
    return 1.1 * estimate
