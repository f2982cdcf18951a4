"""The Laplace approximation of a small generalized linear model with a normal prior."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from s2spark.core.adaptation.source import Source
from s2spark.core.arrays import Array, group_indices
from s2spark.core.lazy import cached_property

_NOISE_ROWS = 2  # the weight of the source's noise estimate, in samples
_MAX_NEWTON_STEPS, _MAX_HALVINGS, _TOLERANCE = 30, 30, 1e-3


@dataclass(frozen=True)
class LeastSquares:
    """Twice a quadratic loss of the unknowns u: squares − 2 crossᵀ u + uᵀ hessian u."""

    hessian: Array
    cross: Array
    squares: float

    @classmethod
    def from_observations(
        cls, residuals: Array, features: Array, gain: Array, other_squares: float
    ) -> LeastSquares:
        """Return the loss of `residuals` (observations × outputs), with `features` and `gain` as in `Laplace`."""
        design = np.column_stack([np.kron(np.eye(residuals.shape[1]), features), gain.T.ravel()])
        return cls(
            design.T @ design, residuals.T.ravel() @ design, float((residuals**2).sum() + other_squares)
        )

    def evaluate(self, point: Array) -> float:
        return max(float(self.squares + point @ (self.hessian @ point - 2 * self.cross)), 0.0)


@dataclass(frozen=True)
class Laplace:
    """The predictors are start + features · (each output's unknowns) + gain · (the last unknown)."""

    source: Source
    labels: Array  # the encoded labels, as rows × outputs
    weights: Array
    start: Array
    features: Array
    gain: Array
    sample_count: float  # the total sample count of `labels` and `earlier`
    earlier: LeastSquares | None = None  # the loss of a domain's earlier labels

    @property
    def unknown_count(self) -> int:
        return int(self.start.shape[1] * self.features.shape[1] + 1)

    def find_mode(self, point: Array, scales: Array) -> tuple[Array, float]:
        """Return the posterior mode and the log marginal likelihood.

        Newton steps start at `point`. `scales` are the prior standard deviations of the unknowns.
        """
        source = self.source
        scaled_point = np.divide(point, scales, out=np.zeros_like(point), where=scales > 0)

        def compute_cost(scaled_point: Array) -> float:
            return self._compute_deviance(scales * scaled_point) / source.dispersion + float(
                scaled_point @ scaled_point
            )

        cost = compute_cost(scaled_point)
        for _ in range(1 if source.family.is_quadratic else _MAX_NEWTON_STEPS):
            means = self._compute_means(scales * scaled_point)
            residuals = self.weights[:, None] * (self.labels - means)
            score = np.append(residuals.T @ self.features, (residuals * self.gain).sum())
            if self.earlier:
                score += self.earlier.cross - self.earlier.hessian @ (scales * scaled_point)
            negative_gradient = scales * score / source.dispersion - scaled_point
            factor = self._factorize_precision(means, scales)
            step = linalg.cho_solve((factor, True), negative_gradient, check_finite=False)
            if step @ negative_gradient < _TOLERANCE:
                break
            for _ in range(_MAX_HALVINGS):
                if (trial_cost := compute_cost(scaled_point + step)) < cost:
                    scaled_point, cost = scaled_point + step, trial_cost
                    break
                step /= 2
        log_likelihood = -cost / 2
        if source.has_classes:
            # With separable labels the curvature at the mode is near 0, and the marginal likelihood would not
            # penalize a large prior variance. So the curvature is evaluated halfway to `source.label_means`.
            factor = self._factorize_precision((means + source.label_means) / 2, scales)
        else:
            # The noise variance may differ from the source's, so it is marginalized under an inverse gamma prior.
            shapes, rates = (_NOISE_ROWS + np.array([[0, self.sample_count], [0, cost]])) / 2
            log_likelihood = np.diff(special.gammaln(shapes) - shapes * np.log(rates))[0]
        return scales * scaled_point, float(log_likelihood - np.log(factor.diagonal()).sum())

    def predict_held_out(self, point: Array, scales: Array, rows: Array, folds: Array) -> Array:
        """Return the expected labels of `rows`, each with its fold left out, by one Newton step from the mode.

        `folds` has an index from 0 for each of `rows`.
        """
        means, output_count = self._compute_means(point), self.labels.shape[1]
        jacobians = np.einsum("kl,ij->iklj", np.eye(output_count), self.features[rows]).reshape(
            len(rows), output_count, -1
        )
        jacobians = scales * np.concatenate([jacobians, self.gain[rows, :, None]], axis=2)
        whitened = linalg.solve_triangular(
            self._factorize_precision(means, scales), jacobians.reshape(-1, len(point)).T, lower=True
        )
        whitened, means = whitened.T.reshape(jacobians.shape), means[rows]
        weights = self.weights[rows, None] / self.source.dispersion
        curvatures = self._compute_curvatures(means)[:, :, None] * np.eye(output_count)
        if self.source.has_classes:
            curvatures -= means[:, :, None] * means[:, None]
        weighted_jacobians = weights[..., None] * curvatures @ whitened
        residuals = weights * (self.labels[rows] - means)
        steps, order = np.empty_like(means), np.argsort(folds, kind="stable")
        fold_sizes = np.bincount(folds)[folds[order]]
        for positions in group_indices(fold_sizes):  # folds of one size are solved as a batch
            row_indices = order[positions].reshape(-1, fold_sizes[positions[0]])
            left, right = (
                array[row_indices].reshape(len(row_indices), -1, len(point))
                for array in (weighted_jacobians, whitened)
            )
            right = right.transpose(0, 2, 1)
            leverage_complements = (1 + 1e-9) * np.eye(left.shape[1]) - left @ right
            solved = np.linalg.solve(
                leverage_complements, residuals[row_indices].reshape(len(row_indices), -1, 1)
            )
            steps[row_indices] = (right.transpose(0, 2, 1) @ (right @ solved)).reshape(
                *row_indices.shape, output_count
            )
        return self.source.family.compute_mean((self._compute_predictors(point)[rows] - steps).T).T

    def _compute_predictors(self, point: Array) -> Array:
        return (
            self.start + self.features @ point[:-1].reshape(self.start.shape[1], -1).T + point[-1] * self.gain
        )

    def _compute_means(self, point: Array) -> Array:
        return self.source.family.compute_mean(self._compute_predictors(point).T).T

    def _compute_deviance(self, point: Array) -> float:
        losses, _ = self.source.family.evaluate(self.labels.T, self._compute_predictors(point).T)
        return float(2 * losses.sum(0) @ self.weights) + (self.earlier.evaluate(point) if self.earlier else 0)

    def _factorize_precision(self, means: Array, scales: Array) -> Array:
        """Return the Cholesky factor of the posterior precision, for unknowns divided by `scales`."""
        hessian = self._constant_hessian if self.source.family.is_quadratic else self._compute_hessian(means)
        hessian = hessian + self.earlier.hessian if self.earlier else hessian
        precision = hessian * np.outer(scales, scales / self.source.dispersion)
        precision[np.diag_indices_from(precision)] += 1 + 1e-12 * precision.diagonal()
        return linalg.cholesky(precision, lower=True, check_finite=False)

    @cached_property
    def _constant_hessian(self) -> Array:
        return self._compute_hessian(self.start)

    def _compute_curvatures(self, means: Array) -> Array:
        """Return d, where a row's curvature is diag(d), minus means · meansᵀ in classification."""
        return means if self.source.has_classes else self.source.family.compute_variance(means)

    def _compute_hessian(self, means: Array) -> Array:
        weights, feature_count = self.weights[:, None], self.features.shape[1]
        hessian = np.zeros((self.unknown_count, self.unknown_count))
        for output, row_weights in enumerate((weights * self._compute_curvatures(means)).T):
            rows = np.column_stack([self.features, self.gain[:, output]])
            indices = np.append(np.arange(feature_count) + output * feature_count, -1)
            hessian[np.ix_(indices, indices)] += (rows.T * row_weights) @ rows
        if self.source.has_classes:
            rows = (means[:, :, None] * self.features[:, None]).reshape(len(means), -1)
            rows = np.sqrt(weights) * np.column_stack([rows, (means * self.gain).sum(1)])
            hessian -= rows.T @ rows
        return hessian
