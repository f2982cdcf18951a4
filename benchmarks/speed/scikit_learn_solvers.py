"""Solve the linear s2net with scikit-learn.

It uses the fastest setup: one SVD for the whole grid, T reduced to the rows Σ W Vᵀ and μ, closed forms for ridge, and
warm-started paths wherever candidates differ only in the size of their penalty.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import enet_path, ridge_regression

from s2spark.core.arrays import Array, group_indices
from s2spark.core.objective.settings import Penalties

# Maps (features, labels, λ1 per candidate, λ1 + 2 λ2 per candidate) to the coefficients.
PathSolver = Callable[[Array, Array, Array, Array], Array]


@dataclass
class Task:
    """Standardized rows and centered labels."""

    labeled: Array
    labels: Array
    unlabeled: Array

    @classmethod
    def from_arrays(cls, labeled: Array, labels: Array, unlabeled: Array) -> Task:
        center, scale = labeled.mean(0), labeled.std(0)
        return cls(
            (labeled - center) / scale, (labels - labels.mean()) / labels.std(), (unlabeled - center) / scale
        )

    def compute_svd(self) -> tuple[Array, Array]:
        return np.linalg.svd(self.unlabeled - self.unlabeled.mean(0), full_matrices=False)[1:]

    def augment_rows(
        self, svd: tuple[Array, Array], gamma1: float, gamma2: float, gamma3: float
    ) -> tuple[Array, Array]:
        """Return the rows and targets whose half squared error is the objective's labeled and unlabeled loss."""
        (singular_values, right_vectors), sqrt_row_count = svd, np.sqrt(len(self.labels))
        blocks = [self.labeled / sqrt_row_count, np.sqrt(gamma1) * gamma3 * self.unlabeled.mean(0)]
        if gamma1 and gamma2:
            axis_weights = (
                gamma1 * gamma2 * singular_values**2 / (singular_values**2 + gamma2) / len(self.unlabeled)
            )
            blocks.append(np.sqrt(axis_weights)[:, None] * right_vectors)
        rows = np.vstack(blocks)
        return rows, np.pad(self.labels / sqrt_row_count, (0, len(rows) - len(self.labels)))

    def compute_objectives(self, grid: Penalties, coefficients: Array) -> Array:
        svd, losses = self.compute_svd(), np.empty(grid.size)
        for members in group_into_paths(grid):
            rows, targets = self.augment_rows(svd, *(gamma[members[0]] for gamma in grid[2:]))
            losses[members] = ((coefficients[members] @ rows.T - targets) ** 2).sum(1) / 2
        return losses + grid.lambda1 * np.abs(coefficients).sum(1) + grid.lambda2 * (coefficients**2).sum(1)


def group_into_paths(grid: Penalties) -> list[Array]:
    """Return the indices of each group of candidates with equal γ and λ1 / λ2, by decreasing penalty."""
    total = grid.lambda1 + 2 * grid.lambda2
    keys = grid.gamma1, grid.gamma2, grid.gamma3, np.round(grid.lambda1 / total, 10)
    return [members[np.argsort(-total[members])] for members in group_indices(*keys)]


def solve_with_scikit_learn(
    task: Task, svd: tuple[Array, Array], grid: Penalties, solve: PathSolver
) -> Array:
    coefficients = np.empty((grid.size, task.labeled.shape[1]))
    for members in group_into_paths(grid):
        rows, targets = task.augment_rows(svd, *(gamma[members[0]] for gamma in grid[2:]))
        lambda1 = grid.lambda1[members]
        coefficients[members] = solve(rows, targets, lambda1, lambda1 + 2 * grid.lambda2[members])
    return coefficients


def solve_ridge_path(rows: Array, targets: Array, _: Array, total_penalties: Array, solver: str) -> Array:
    """Return the ridge coefficients for each penalty in `total_penalties`, from one Gram matrix or one SVD."""
    return ridge_regression(
        rows, np.tile(targets[:, None], len(total_penalties)), total_penalties, solver=solver
    )


def solve_elastic_net_path(
    rows: Array, targets: Array, lambda1: Array, total_penalties: Array, tol: float, gram: bool
) -> Array:
    options = {"l1_ratio": lambda1[0] / total_penalties[0], "tol": tol, "max_iter": 10**5, "precompute": gram}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return enet_path(np.asfortranarray(rows), targets, alphas=total_penalties / len(rows), **options)[1].T
