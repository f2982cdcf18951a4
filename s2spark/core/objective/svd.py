"""The SVD of the unlabeled rows, and the weights of its singular vectors for each γ2."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import linalg as sparse_linalg

from s2spark.core.arrays import EPSILON, Array, Matrix
from s2spark.core.data.blocks import Block, subtract_origin, to_dense
from s2spark.core.data.training import UNLABELED, RoleRows, Sums, TrainingData
from s2spark.core.limits import BATCH_ELEMENTS

EXACT, FACTORED, LEADING = "exact", "factored", "leading"  # the SVD methods, which `Spectrum` describes

# Returns (σ², the rows of Vᵀ) of the centered, scaled unlabeled rows. Given a rank, it may return only that
# many approximate leading directions.
Decompose = Callable[[int | None], tuple[Array, Array]]

_REORTHOGONALIZE_BELOW = 1e-4
_EXTRA_DIRECTIONS = 4
_LOBPCG_ITERATIONS = 40
_JITTER = 0.01


@dataclass(frozen=True)
class Spectrum:
    """The SVD Z = U Σ Vᵀ of `count` rows: the descending `squares` σ², and the rows `directions` of Vᵀ.

    With a `rank`, all later directions get the weight of their mean σ², which follows from `trace`, and may be
    omitted. If V would be too large for sparse rows, it is factored as Vᵀ = `directions` · `basis`.
    """

    squares: Array
    directions: Array
    count: int
    trace: float
    dimension: int
    rank: int | None = None
    is_complete: bool = True
    basis: Matrix | None = None

    def project(self, vectors: Array) -> Array:
        """Return vectors · V."""
        return (vectors if self.basis is None else vectors @ self.basis.T) @ self.directions.T

    def reconstruct(self, scores: Array) -> Array:
        """Return scores · Vᵀ."""
        return scores @ self.directions if self.basis is None else scores @ self.directions @ self.basis

    def compute_weights(self, gamma2: Array) -> Array:
        """Return √(γ2 / (σ² + γ2)), with a row for each γ2 and a column for each direction."""
        squares = self.squares.copy()
        if self.rank is not None:
            squares[self.rank :] = self._average_tail_squares()
        return _compute_shrinkage(squares, gamma2[:, None])

    def apply_weights(self, vectors: Array, gamma2: Array) -> Array:
        """Return W v for each row v of `vectors`, using that row's `gamma2`."""
        tail_weight = (
            0.0
            if self.is_complete
            else _compute_shrinkage(np.array(self._average_tail_squares()), gamma2[:, None])
        )
        scores = self.project(vectors) * (self.compute_weights(gamma2) - tail_weight)
        return self.reconstruct(scores) + tail_weight * vectors

    def compute_variances(self, gamma2: Array) -> Array:
        """Return the mean square of Z W along each direction."""
        return self.squares * self.compute_weights(gamma2) ** 2 / self.count

    def add_mean(self, mean: Array) -> Spectrum:
        """Return the spectrum of Z + 1 meanᵀ for centered Z, by a rank-one update in the span of V and `mean`."""
        span, residual = self, mean
        for _ in range(2):  # one projection loses orthogonality if `mean` is almost in the span
            residual = residual - self.reconstruct(self.project(residual))
        if (length := np.linalg.norm(residual)) > 1e-12 * np.linalg.norm(mean):
            span = self._append_direction(residual / length)
        factor = np.eye(len(self.squares), len(span.directions)) * np.sqrt(self.squares)[:, None]
        squares, rotation = _decompose_rows(np.vstack([factor, np.sqrt(self.count) * span.project(mean)]))
        return replace(
            span,
            squares=squares,
            directions=rotation @ span.directions,
            trace=self.trace + self.count * float(mean @ mean),
            dimension=min(self.count, len(mean)),
        )

    def _append_direction(self, direction: Array) -> Spectrum:
        if self.basis is None:
            return replace(self, directions=np.vstack([self.directions, direction]))
        basis = sparse.csr_array(
            sparse.vstack([sparse.csr_array(rows) for rows in (self.basis, direction[None])])
        )
        return replace(self, directions=linalg.block_diag(self.directions, 1.0), basis=basis)

    def _average_tail_squares(self) -> float:
        assert self.rank is not None
        return max(self.trace - self.squares[: self.rank].sum(), 0.0) / max(self.dimension - self.rank, 1)


def _compute_shrinkage(squares: Array, gamma2: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(gamma2 > 0, 1 / np.sqrt(1 + squares / gamma2), 0.0)


def compute_spectrum(
    data: TrainingData, method: str, rank: int | None = None, decompose: Decompose | None = None
) -> Spectrum:
    """Return the spectrum of the centered unlabeled rows, or only its `rank` leading directions."""
    role_rows, basis = data.unlabeled, None
    dimension = min(role_rows.count - 1, role_rows.feature_count)
    if rank:
        squares, directions = _compute_leading_eigenpairs(data, min(rank, dimension), decompose)
    elif method == FACTORED:
        squares, directions, basis = _decompose_kernel(role_rows)
    else:
        squares, directions = decompose(None) if decompose else compute_full_svd(role_rows)
    trace = float(role_rows.merge_moments().squares[:-1].sum())
    return Spectrum(squares, directions, role_rows.count, trace, dimension, is_complete=not rank, basis=basis)


def compute_full_svd(role_rows: RoleRows) -> tuple[Array, Array]:
    """Return σ² and the rows of Vᵀ for the centered, weighted rows, from their scatter or else their kernel."""
    if (scatter := role_rows.merge_moments(scatter=True).scatter) is not None:
        return compute_eigenpairs(scatter[:-1, :-1].copy())
    squares, left_vectors, rows = _decompose_kernel(role_rows)
    directions = np.ascontiguousarray(left_vectors @ rows)
    if len(squares) and squares[-1] < _REORTHOGONALIZE_BELOW * squares[0]:
        # Reorthogonalize in place by Cholesky QR, because rounding error makes directions with small σ² non-orthogonal.
        factor = np.linalg.cholesky(directions @ directions.T)
        directions = linalg.blas.dtrsm(1.0, factor, directions.T, side=1, lower=1, trans_a=1, overwrite_b=1).T
    return squares, directions


def _decompose_kernel(role_rows: RoleRows) -> tuple[Array, Array, Matrix]:
    """Return σ² and two factors of Vᵀ = Σ⁻¹ Uᵀ Z. Centering the n × n kernel keeps sparse rows sparse."""
    moments, block = role_rows.merge_moments(), role_rows.block
    assert block is not None
    origin = moments.choose_origin()
    root_weights = np.sqrt(block.weights)
    normalized_weights = block.weights / moments.weight
    rows = subtract_origin(block.features, origin) if origin.any() else block.features
    if sparse.issparse(rows):
        # The product is computed in chunks, because its sparse form would be larger than the kernel.
        chunk_size, columns = max(1, BATCH_ELEMENTS // len(block)), sparse.csr_array(rows.T)
        kernel = np.vstack(
            [
                to_dense(rows[start : start + chunk_size] @ columns)
                for start in range(0, len(block), chunk_size)
            ]
        )
    else:
        kernel = rows @ rows.T
    kernel -= normalized_weights @ kernel
    kernel -= (kernel @ normalized_weights)[:, None]
    kernel *= root_weights
    kernel *= root_weights[:, None]
    squares, left_vectors = compute_eigenpairs(kernel)
    left_vectors *= root_weights / np.sqrt(squares)[:, None]
    left_vectors -= np.outer(left_vectors.sum(1), normalized_weights)
    return squares, left_vectors, rows


def _decompose_rows(rows: Array) -> tuple[Array, Array]:
    if not rows.size:
        return np.empty(0), np.empty((0, rows.shape[1]))
    _, values, directions = np.linalg.svd(rows, full_matrices=False)
    is_kept = values > max(rows.shape) * EPSILON * values[0]
    return values[is_kept] ** 2, directions[is_kept]


def compute_eigenpairs(gram: Array) -> tuple[Array, Array]:
    """Return the descending eigenvalues and their eigenvectors as rows, overwriting `gram`."""
    driver = "evd" if len(gram) > 1 else "ev"  # SciPy 1.11's "evd" fails on a 1 × 1 matrix
    values, vectors = linalg.eigh(gram.T, overwrite_a=True, check_finite=False, driver=driver)
    return drop_negligible_eigenpairs(values[::-1], vectors.T[::-1])


def drop_negligible_eigenpairs(squares: Array, directions: Array) -> tuple[Array, Array]:
    """Return the eigenpairs of a Gram matrix whose eigenvalues `squares` exceed its rounding error."""
    is_kept = squares > 32 * EPSILON * squares.max(initial=0.0)
    return squares[is_kept], directions[is_kept]


def _compute_leading_eigenpairs(
    data: TrainingData, rank: int, decompose: Decompose | None
) -> tuple[Array, Array]:
    """Return the scatter's `rank` leading eigenpairs, by LOBPCG with one pass over the rows per iteration."""
    center, feature_count = data.unlabeled.merge_moments().center, data.feature_count

    def multiply_scatter(vectors: Array) -> Array:
        vectors = vectors.reshape(feature_count, -1)

        def sum_products(block: Block) -> Sums:
            scores = block.features @ vectors - center @ vectors
            return {"image": block.features.T @ scores, "scores": scores.sum(0)}

        sums = data.compute_sums({UNLABELED: sum_products}, vectors.nbytes)[UNLABELED]
        return sums["image"] - np.outer(center, sums["scores"])

    start = np.random.default_rng(0).normal(size=(rank + _EXTRA_DIRECTIONS, feature_count))
    if decompose:
        # `decompose` does not center the rows, so the mean adds one direction.
        initial_vectors = decompose(rank + 1)[1]
        # Add jitter, because the errors of `initial_vectors` are parallel to the mean, and LOBPCG fails on linearly
        # dependent residuals.
        start[: len(initial_vectors)] = (
            initial_vectors + _JITTER / np.sqrt(feature_count) * start[: len(initial_vectors)]
        )
    scatter = sparse_linalg.LinearOperator(
        (feature_count, feature_count), multiply_scatter, matmat=multiply_scatter, dtype=float
    )
    tolerance = 1e-7 * data.unlabeled.merge_moments().squares[:-1].max()
    with warnings.catch_warnings():
        # Ignore convergence warnings: only directions with nearly equal σ², and so nearly equal weights,
        # converge slowly.
        warnings.simplefilter("ignore", UserWarning)
        values, vectors = sparse_linalg.lobpcg(scatter, start.T, tol=tolerance, maxiter=_LOBPCG_ITERATIONS)
    order = np.argsort(-values)[:rank]
    return drop_negligible_eigenpairs(values[order], vectors.T[order])
