"""Calibration transfer: fit a domain's model so that it reproduces a reference's predictions on shared samples.

With η the reference's linear predictor of a standard, z the domain's scan of it, and m a prior mean,

    η = m(z) + offset + gain · m(z) + δᵀz + noise.

The offset has a flat prior, and the other terms normal ones. The result is the posterior mean over several prior means
and a grid of variances. η needs no label, and is on the scale of the linear predictor, so all families share this code.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, special

from s2spark.core.adaptation.sketching import mask_rare_values
from s2spark.core.adaptation.source import Source
from s2spark.core.arrays import Array
from s2spark.core.lazy import cached_property

STANDARDS = "standards"  # the entry in `AdaptedModel.corrections` for calibration transfer
_MIN_STANDARDS_FOR_COEFFICIENTS = 3  # coefficients fitted to fewer standards would disclose their scans
_MIN_STANDARDS_FOR_FEATURE_GAINS = 4
# The prior variances of δᵀz on the standards, relative to the noise variance.
_COEFFICIENT_VARIANCES = np.array([0, 1, 10, 100, 1000])
_COEFFICIENT_PRIORS = np.array([0.3, 0.3, 0.3, 0.07, 0.03])
_GAIN_VARIANCES, _GAIN_PRIORS = np.array([0, 0.1, 1]), np.array([0.9, 0.07, 0.03])
_FEATURE_GAIN_VARIANCE = 0.25
_MIN_NOISE_FRACTION = 0.01  # the minimum noise variance, relative to the source's residual variance
_NOISE_GRID_SIZE = 24
_MISMATCH_PRIOR = 0.02  # the probability that the two scans of a standard are of different samples
_SWAP_PRIOR = 0.002  # the probability that the identifiers of two given standards are swapped
_MAX_EXCLUSION_STEPS = 8


@dataclass(frozen=True)
class Standards:
    """Samples that a domain and its references have scanned. Scans are in the source's standardized features."""

    scans: Array  # the domain's scans, as standards × columns
    reference_scans: Array
    predictors: Array  # standards × outputs: the linear predictors of the references' models
    reference_model: Array  # the mean of the reference domains' models, in the layout of `Source.baseline`

    def __len__(self) -> int:
        return len(self.scans)

    def take(self, indices: Array) -> Standards:
        return Standards(
            self.scans[indices], self.reference_scans[indices], self.predictors[indices], self.reference_model
        )

    def compute_residuals(self, model: Array) -> Array:
        """Return the references' linear predictors minus those of `model` on the domain's scans."""
        return np.asarray(self.predictors - self.scans @ model[:, 1:].T - model[:, 0])


@dataclass(frozen=True)
class Transfer:
    """A calibrated model, and the standards that it was fitted to."""

    model: Array  # outputs × (1 + columns), in the layout of `Source.baseline`
    is_used: Array  # false for each standard that was excluded as a mismatch
    residuals: Array  # used standards × outputs: the leave-one-out residuals. Empty for one standard


def fit_transfer(source: Source, standards: Standards, prior_means: list[Array]) -> Transfer:
    """Return the model calibrated by `standards`. `prior_means` are models of the domain that do not depend on them.

    Mismatched standards are excluded by backward elimination, which keeps a majority of them and at least three.
    """
    indices, posterior = np.arange(len(standards)), _Posterior(source, standards, prior_means)
    min_count = max(len(standards) // 2 + 1, _MIN_STANDARDS_FOR_COEFFICIENTS)
    for _ in range(_MAX_EXCLUSION_STEPS):
        excluded = _find_mismatches(posterior, prior_means, len(indices) - min_count)
        if not len(excluded):
            break
        indices = np.delete(indices, excluded)
        posterior = _Posterior(source, standards.take(indices), prior_means)
    is_used = np.isin(np.arange(len(standards)), indices)
    return Transfer(posterior.compute_model(), is_used, posterior.compute_held_out_residuals())


def _find_mismatches(posterior: _Posterior, prior_means: list[Array], max_count: int) -> Array:
    """Return the indices of at most `max_count` standards that are more probably mismatched than not."""
    if max_count < 1:
        return np.empty(0, int)
    log_odds = posterior.compute_mismatch_log_odds()
    # A mismatch biases the other standards' `log_odds`, so each step excludes only the top half of the positive ones.
    mismatch_indices = np.argsort(-log_odds)[: min(((log_odds > 0).sum() + 1) // 2, max_count)]
    if max_count < 2 or len(mismatch_indices) > 1:
        return mismatch_indices
    # Leave-one-out tests can miss two swapped identifiers, so also test the swap that most reduces the residuals.
    standards = posterior.standards
    products = standards.predictors @ posterior.gain_inputs[0].T
    reductions = products + products.T - products.diagonal() - products.diagonal()[:, None]
    swap_indices, order = (
        np.array(np.unravel_index(reductions.argmax(), reductions.shape)),
        np.arange(len(standards)),
    )
    order[swap_indices] = swap_indices[::-1]
    swapped = _Posterior(posterior.source, replace(standards, scans=standards.scans[order]), prior_means)
    swap_log_odds = special.logit(_SWAP_PRIOR) + swapped.log_likelihood - posterior.log_likelihood
    return swap_indices if swap_log_odds > max(log_odds.max(), 0) else mismatch_indices


class _Posterior:
    """The posterior over a grid of hypotheses, with the axes prior mean × coefficient variance × noise × gain variance.

    Q is the precision matrix of δᵀz + noise + offset at a noise variance of 1, r are a prior mean's residuals, and g
    its predictions. One eigendecomposition gives Q for all coefficient variances, and the gain is a rank-one update.
    """

    def __init__(self, source: Source, standards: Standards, prior_means: list[Array]) -> None:
        self.source, self.standards = source, standards
        standard_count, self.output_count = standards.predictors.shape
        models = [standards.reference_model, *prior_means]
        models = [
            model
            for index, model in enumerate(models)
            if not any(np.allclose(model[:, 1:], other[:, 1:], 1e-9, 0) for other in models[:index])
        ]
        residuals = [standards.compute_residuals(model) for model in models]
        if standard_count >= _MIN_STANDARDS_FOR_FEATURE_GAINS and source.fit_intercept:
            model, held_out_residuals = _fit_feature_gains(standards)
            models, residuals = [*models, model], [*residuals, held_out_residuals]
        self.coefficients = np.array(models)[:, :, 1:]
        # The point at which a change of coefficients does not change the linear predictor.
        self.pivot = standards.scans.mean(0) if source.fit_intercept else source.raw_origin
        self.basis, eigenvalues, self.directions = self._decompose_kernel()
        self.inverse_variances = 1 / (1 + _COEFFICIENT_VARIANCES[:, None] * eigenvalues)
        # `residuals` and `gain_inputs` have the shape prior means × standards × outputs.
        self.residuals = np.array(residuals)
        self.gain_inputs = (standards.scans - self.pivot) @ self.coefficients.transpose(0, 2, 1)
        if standard_count < _MIN_STANDARDS_FOR_COEFFICIENTS:
            self.gain_inputs = np.zeros_like(self.gain_inputs)
        self.weighted_residuals = self._multiply_precision(self.residuals)
        self.weighted_inputs = self._multiply_precision(self.gain_inputs)
        # The products rᵀQr, gᵀQr and gᵀQg, each prior means × coefficient variances.
        self.products = np.array(
            [
                np.einsum("mio,mvio->mv", left, right)
                for left, right in [
                    (self.residuals, self.weighted_residuals),
                    (self.gain_inputs, self.weighted_residuals),
                    (self.gain_inputs, self.weighted_inputs),
                ]
            ]
        )
        self.log_determinants = -np.log(self.inverse_variances).sum(1)
        min_noise = _MIN_NOISE_FRACTION * source.predictor_noise_variance
        max_noise = 4 * max(source.predictor_noise_variance, float(self.residuals.var(1).mean(1).max()))
        self.noise_variances = np.geomspace(min_noise, max_noise, _NOISE_GRID_SIZE)
        self.log_weights, self.gains = self._evaluate_hypotheses(
            self.products, self.log_determinants, self.basis.shape[1]
        )
        self.log_likelihood = float(special.logsumexp(self.log_weights))

    def compute_model(self) -> Array:
        """Return the posterior mean."""
        weights = special.softmax(self.log_weights)
        mean_weights, mean_gains = weights.sum((2, 3)), (weights * self.gains).sum((2, 3))
        duals = np.einsum("mv,v,mvio->oi", mean_weights, _COEFFICIENT_VARIANCES, self.weighted_residuals)
        duals -= np.einsum("mv,v,mvio->oi", mean_gains, _COEFFICIENT_VARIANCES, self.weighted_inputs)
        coefficients = np.tensordot((mean_weights + mean_gains).sum(1), self.coefficients, 1)
        coefficients += duals @ self.basis @ self.directions
        mean_predictors = self.standards.predictors.mean(0) if self.source.fit_intercept else 0
        return np.column_stack([mean_predictors - coefficients @ self.pivot, coefficients])

    def compute_held_out_residuals(self) -> Array:
        """Return each standard's residual (standards × outputs) under the posterior mean of the others."""
        if not self.basis.shape[1]:
            return np.empty((0, self.output_count))
        log_weights, gains = self._held_out_hypotheses
        weights = special.softmax(log_weights, axis=(1, 2, 3, 4))
        scaled_weights = weights / self._precision_diagonals.T[:, None, :, None, None]
        return np.asarray(
            np.einsum("imv,mvio->io", scaled_weights.sum((3, 4)), self.weighted_residuals)
            - np.einsum("imv,mvio->io", (scaled_weights * gains).sum((3, 4)), self.weighted_inputs)
        )

    def compute_mismatch_log_odds(self) -> Array:
        """Return, for each standard, the posterior log odds that its reference scan is of an unrelated sample."""
        source, standards = self.source, self.standards
        log_densities = self.log_likelihood - special.logsumexp(
            self._held_out_hypotheses[0], axis=(1, 2, 3, 4)
        )
        # Model an unrelated sample's predictors as normal, with the larger of the source's and the standards' variance.
        variance = max(
            source.covariance.compute_variance(source.baseline[:, 1:]).mean()
            + source.predictor_noise_variance,
            standards.predictors.var(0).mean(),
        )
        squares = ((standards.predictors - standards.predictors.mean(0)) ** 2).sum(1)
        mismatch_log_densities = -(squares / variance + self._free_output_count * np.log(variance)) / 2
        return np.asarray(special.logit(_MISMATCH_PRIOR) + mismatch_log_densities - log_densities)

    @property
    def _free_output_count(self) -> int:
        """The count of independent outputs: multinomial logits sum to 0."""
        return max(self.output_count - 1, 1)

    @cached_property
    def _precision_diagonals(self) -> Array:
        """The diagonal of Q, as coefficient variances × standards."""
        return np.asarray(self.inverse_variances @ self.basis.T**2)

    @cached_property
    def _held_out_hypotheses(self) -> tuple[Array, Array]:
        """The result of `_evaluate_hypotheses` without each standard, which is the first axis."""
        residuals, inputs = self.weighted_residuals, self.weighted_inputs
        diagonals = self._precision_diagonals
        removed_products = np.array(
            [
                np.einsum("mvio,mvio->imv", left, right) / diagonals.T[:, None]
                for left, right in [(residuals, residuals), (inputs, residuals), (inputs, inputs)]
            ]
        )
        log_determinants = (self.log_determinants + np.log(diagonals).T)[:, None]
        return self._evaluate_hypotheses(
            self.products[:, None] - removed_products, log_determinants, self.basis.shape[1] - 1
        )

    def _evaluate_hypotheses(
        self, products: Array, log_determinants: Array, degrees_of_freedom: int
    ) -> tuple[Array, Array]:
        """Return each hypothesis's log prior plus log marginal likelihood, and its posterior mean of the gain.

        `degrees_of_freedom` is the count of observations of each output that remain once the offset is fitted.
        """
        noise_variances = self.noise_variances[:, None]
        squares, cross, input_squares = products[..., None, None] / noise_variances
        inflation = 1 + _GAIN_VARIANCES * np.maximum(input_squares, 0)
        gains = _GAIN_VARIANCES * cross / inflation
        normalizers = self._free_output_count * (
            log_determinants[..., None, None] + degrees_of_freedom * np.log(noise_variances)
        )
        deviances = squares - gains * cross + np.log(inflation) + normalizers
        return np.log(_COEFFICIENT_PRIORS)[:, None, None] + np.log(_GAIN_PRIORS) - deviances / 2, gains

    def _multiply_precision(self, values: Array) -> Array:
        """Return Q times `values` (prior means × standards × outputs), with axis 1 for the coefficient variance."""
        return np.asarray(
            self.basis @ (self.inverse_variances[:, :, None] * (self.basis.T @ values)[:, None])
        )

    def _decompose_kernel(self) -> tuple[Array, Array, Array]:
        """Return the eigendecomposition of the covariance of δᵀz, and each eigenvector's covariance with δ.

        The eigenvectors are standards × contrasts. The prior of δ is proportional to the posterior covariance of the
        source's coefficients.
        """
        source, standard_count = self.source, len(self.standards)
        contrasts = linalg.helmert(standard_count) if source.fit_intercept else np.eye(standard_count)
        rows = contrasts @ (mask_rare_values(self.standards.scans) - self.pivot)
        directions = source.covariance.solve(rows, source.ridge)
        trace = float((rows * directions).sum())
        if standard_count < _MIN_STANDARDS_FOR_COEFFICIENTS or trace <= 1e-20:
            return contrasts.T, np.zeros(len(rows)), np.zeros_like(rows)
        directions *= len(rows) / trace
        eigenvalues, eigenvectors = np.linalg.eigh(rows @ directions.T)
        is_retained = eigenvalues > 1e-10
        # Limit the rank to `standard_count // 2`, so that the scans cannot be recovered from the coefficients.
        if self._free_output_count > standard_count // 2:
            is_retained[: -(standard_count // 2)] = False
        return (
            contrasts.T @ eigenvectors,
            np.where(is_retained, eigenvalues, 0),
            np.where(is_retained[:, None], eigenvectors.T @ directions, 0),
        )


def _fit_feature_gains(standards: Standards) -> tuple[Array, Array]:
    """Return the reference's model after a linear regression of each reference feature on the domain's.

    Also return its leave-one-out residuals, scaled to the size that residuals about their own mean have.
    """
    standard_count, coefficients = len(standards), standards.reference_model[:, 1:]
    scans, reference_scans = (
        values - values.mean(0) for values in (mask_rare_values(standards.scans), standards.reference_scans)
    )
    products = np.array([scans**2, scans * reference_scans, reference_scans**2])

    def estimate_gains(sums: Array, degrees_of_freedom: int) -> Array:
        squares, cross, reference_squares = sums
        residual_squares = np.maximum(reference_squares - cross**2 / np.maximum(squares, 1e-12), 0)
        ridges = residual_squares / degrees_of_freedom / _FEATURE_GAIN_VARIANCE + 1e-9
        return np.asarray((cross + ridges) / (np.maximum(squares, 0) + ridges))

    sums = products.sum(1)
    held_out_gains = estimate_gains(
        sums[:, None] - products * standard_count / (standard_count - 1), standard_count - 3
    )
    deviations = standards.scans - standards.scans.mean(0)
    residuals = (
        standards.predictors - standards.predictors.mean(0) - (held_out_gains * deviations) @ coefficients.T
    )
    return np.insert(coefficients * estimate_gains(sums, standard_count - 2), 0, 0, axis=1), residuals
