"""A Bayesian update of a domain's model by its labels.

The model is a prior mean plus an offset, and changes of the gain and coefficients. The result averages over the prior
means and over several prior variances, weighted by their marginal likelihood.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.adaptation.domain import (
    LABELED_ROWS,
    MAX_DENSE_ELEMENTS,
    StandardizedDomain,
    sample_row_indices,
)
from s2spark.core.adaptation.ensemble import Ensemble
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.adaptation.history import LabelHistory, Sketch
from s2spark.core.adaptation.laplace import Laplace, LeastSquares
from s2spark.core.adaptation.regression_candidates import build_supervised_ensemble
from s2spark.core.adaptation.replicates import assign_samples
from s2spark.core.adaptation.source import compute_predictors
from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block
from s2spark.core.lazy import cached_property
from s2spark.exceptions import InputError

# Prior variances that the offset, gain and coefficients add to the linear predictor, relative to the label variance
# (in classification, in logits). The posterior variance of the source's fit is added to them.
_PRIOR_VARIANCES = [
    (0, 0, 0),
    (0.1, 0, 0),
    (1, 0.1, 0),
    (1, 0.1, 0.003),
    (1, 0.1, 0.03),
    (1, 0.1, 0.3),
    (100, 1, 3),
]
_CLASS_PRIOR_VARIANCES = [(0, 0, 0), (1, 0.1, 0), (1, 0.1, 1), (4, 0.1, 10), (10, 0.3, 100)]
# The prior variances that active learning uses.
DEFAULT_PRIOR_VARIANCES = _PRIOR_VARIANCES[4]
DEFAULT_CLASS_PRIOR_VARIANCES = _CLASS_PRIOR_VARIANCES[2]
# The decrease of the log prior probability between consecutive entries of the prior variance lists.
_LOG_PRIOR_STEP, _GAUSSIAN_LOG_PRIOR_STEP = 0.5, 0.25
# The maximum prediction variance from the source fit's posterior on spectra, in noise variances. Without this
# cap, the very small ridge penalty would make every hypothesis interpolate the labels.
_MAX_SPECTRAL_POSTERIOR_VARIANCE = 3
_MAX_UNKNOWNS = 512
_MIN_ROBUST_SAMPLES, _OUTLIER_DEVIATIONS = 8, 5
_MAX_HELD_OUT_ROWS = 512  # the maximum row count for which held-out predictions are computed
_MAX_FOLD_OUTPUTS = 1024  # the maximum rows × outputs of a group that is held out as one fold
# Coefficients fitted to a single label would be proportional to that row's features.
_MIN_SAMPLES_FOR_COEFFICIENTS = 2


@dataclass(frozen=True)
class PriorMean:
    """A prior mean for the update."""

    model: Array
    probability: float
    sketch: Sketch | None = None  # the sketch of the earlier labels, with residuals relative to `model`
    ensemble: Ensemble | None = None  # the candidates of `model`


@dataclass(frozen=True)
class Posterior:
    """The result of the update: the posterior mean, and the posterior probability of each prior mean."""

    model: Array
    prior_mean_probabilities: Array
    held_out: HeldOut  # predictions for a sample of the rows
    weights: Array  # the weight of each row, reduced for outliers


@dataclass(frozen=True)
class _Hypothesis:
    """The posterior mode under one prior mean and one set of prior variances."""

    model: Array
    log_likelihood: float  # the log marginal likelihood of the new and the earlier labels
    earlier_log_likelihood: float
    laplace: Laplace
    point: Array
    scales: Array


@dataclass(frozen=True)
class DomainLabels:
    """A domain's labeled rows, in the source's standardized features."""

    target: StandardizedDomain
    block: Block  # the labeled rows that are used
    rows: Array  # the standardized features of `block`
    values: Array  # the encoded labels, as rows × outputs
    weights: Array  # the row weights, which sum to 1 over an average sample's replicates
    samples: Array  # each row's zero-based sample index, shared by replicates
    folds: Array  # each row's zero-based fold index
    history: LabelHistory  # the domain's earlier labels

    @classmethod
    def from_target(cls, target: StandardizedDomain, history: LabelHistory) -> DomainLabels:
        """Return a sample of the labeled rows of `target`, or raise `InputError` if a label is an unknown class."""
        source, block = target.source, target.domain.labeled
        assert block is not None
        block = block.take(block.weights > 0)
        max_rows = min(LABELED_ROWS, MAX_DENSE_ELEMENTS // max(len(source.columns), 1))
        block = block.take(sample_row_indices(block.features, max_rows, block.labels))
        if source.has_classes and (max_label := block.labels.max()) >= max(source.family.outputs, 2):
            raise InputError(
                f"Class {max_label:.0f} is not among the classes that the model was trained on. "
                "Drop those rows' labels, or train again with some of them as ordinary labeled rows."
            )
        samples, folds = assign_samples(block, source, target.domain.sample)
        if np.bincount(folds).max() * source.family.outputs > _MAX_FOLD_OUTPUTS:
            folds = samples
        weights = block.weights / np.bincount(samples)[samples]
        weights *= (samples.max() + 1) / weights.sum()
        values = source.family.encode_targets(block.labels).T
        return cls(
            target,
            block,
            source.standardize_features(block.features),
            values,
            weights,
            samples,
            folds,
            history,
        )

    @property
    def sample_count(self) -> int:
        return int(self.samples.max() + 1)

    @property
    def fits_coefficients(self) -> bool:
        return self.sample_count >= _MIN_SAMPLES_FOR_COEFFICIENTS or self.history.sketched_count > 0

    def compute_posterior(
        self, prior_means: Sequence[PriorMean], fit_offset: bool, weight_factors: Array
    ) -> Posterior:
        """Return the posterior mean over `prior_means` and the prior variances, with weights times `weight_factors`.

        For the Gaussian family with 8 to 512 labels, rows whose held-out residual exceeds 5 robust standard
        deviations are down-weighted and the model is refitted. The error estimate keeps the original weights.
        """
        source, weights = self.target.source, self.weights * weight_factors
        posterior = replace(self, weights=weights)._average_hypotheses(prior_means, fit_offset)
        if len(self.rows) > _MAX_HELD_OUT_ROWS:
            return posterior
        if (
            source.family.is_quadratic
            and self.sample_count + self.history.sample_count >= _MIN_ROBUST_SAMPLES
        ):
            residuals = abs(posterior.held_out.compute_residuals(source.family)[:, 0])
            scale = max(np.median(residuals) / special.ndtri(0.75), np.sqrt(source.noise_variances[0]))
            if (is_outlier := residuals > _OUTLIER_DEVIATIONS * scale).any():
                weights = weights * (scale / np.where(is_outlier, residuals, scale)) ** 2
                posterior = replace(self, weights=weights)._average_hypotheses(prior_means, fit_offset)
        return replace(posterior, held_out=replace(posterior.held_out, weights=self.weights))

    def _average_hypotheses(self, prior_means: Sequence[PriorMean], fit_offset: bool) -> Posterior:
        hypotheses = [list(self._fit_hypotheses(prior, fit_offset)) for prior in prior_means]
        log_likelihoods = np.array(
            [[(fit.log_likelihood, fit.earlier_log_likelihood) for fit in fits] for fits in hypotheses]
        )
        step = _GAUSSIAN_LOG_PRIOR_STEP if self.target.source.family.is_quadratic else _LOG_PRIOR_STEP
        log_likelihoods -= step * np.arange(log_likelihoods.shape[1])[:, None]
        # Weight each of `prior_means` by the likelihood of the new labels, conditional on its earlier labels.
        log_priors = np.log([prior.probability for prior in prior_means]) - special.logsumexp(
            log_likelihoods[..., 1], axis=1
        )
        weights = special.softmax(log_likelihoods[..., 0] + log_priors[:, None])
        model = np.tensordot(weights, [[fit.model for fit in fits] for fits in hypotheses], 2)
        best_hypothesis = [fit for fits in hypotheses for fit in fits][weights.argmax()]
        row_indices = self._sample_whole_folds()
        labels = self.values.argmax(1) if self.values.shape[1] > 1 else self.values[:, 0]
        folds, samples = (
            np.unique(indices[row_indices], return_inverse=True)[1] for indices in (self.folds, self.samples)
        )
        means = best_hypothesis.laplace.predict_held_out(
            best_hypothesis.point, best_hypothesis.scales, row_indices, folds
        )
        is_out_of_sample = not self.target.domain.in_source
        held_out = HeldOut(labels[row_indices], means, self.weights[row_indices], is_out_of_sample, samples)
        return Posterior(model, weights.sum(1), held_out, self.weights)

    def _sample_whole_folds(self) -> Array:
        """Return the indices of about `_MAX_HELD_OUT_ROWS` rows, which make up whole folds."""
        fold_sizes = np.bincount(self.folds)
        first_rows = np.unique(self.folds, return_index=True)[1]
        fold_indices = sample_row_indices(
            self.rows[first_rows], max(int(_MAX_HELD_OUT_ROWS / fold_sizes.mean()), 1)
        )
        return np.flatnonzero(np.isin(self.folds, fold_indices))

    def _fit_hypotheses(self, prior: PriorMean, fit_offset: bool) -> Iterator[_Hypothesis]:
        """Yield the posterior mode and marginal likelihood for the mean `prior`, for each set of prior variances."""
        source, directions, prior_model = self.target.source, self._directions, prior.model
        changes = np.vstack([np.zeros(prior_model.shape[1]), directions])
        changes[0, 0] = 1 if fit_offset else 0
        gain = (
            self._add_intercepts(prior_model[:, 1:]) if self.fits_coefficients else np.zeros_like(prior_model)
        )
        predictors = self.predict(prior_model)
        features, gains = (compute_predictors(model, self.rows) for model in (changes, gain))
        laplace = Laplace(source, self.values, self.weights, predictors, features, gains, self.sample_count)
        # The offset's prior variance grows with the mean residual, so that any offset can be corrected.
        mean_residual = (
            np.average(self.values - predictors, 0, self.weights)[0] if source.family.is_quadratic else 0
        )
        earlier_only = None
        if sketch := prior.sketch:
            earlier = LeastSquares.from_observations(
                sketch.residuals, sketch.design @ changes.T, sketch.design @ gain.T, sketch.discarded_squares
            )
            laplace = replace(laplace, earlier=earlier, sample_count=self.sample_count + sketch.count)
            earlier_only = replace(laplace, weights=np.zeros_like(self.weights), sample_count=sketch.count)
        label_variance = 1.0 if source.has_classes else source.compute_label_variance(prior_model)
        # The prediction variance due to the posterior covariance of the source's coefficients.
        posterior_variance = float(self.target.covariance.compute_variance(directions[:, 1:]).sum()) or np.inf
        # If `in_source`, the source's posterior already includes these labels, so its variance is not added
        # to the prior.
        source_variance = 0.0 if self.target.domain.in_source else 1.0
        if len(source.spectral_models):
            source_variance *= min(
                _MAX_SPECTRAL_POSTERIOR_VARIANCE * source.noise_variances[0] / posterior_variance, 1
            )
        point = np.zeros(laplace.unknown_count)
        for offset_variance, gain_variance, coefficient_variance in (
            _CLASS_PRIOR_VARIANCES if source.has_classes else _PRIOR_VARIANCES
        ):
            variances = [
                offset_variance * max(label_variance, mean_residual**2),
                *[source_variance + coefficient_variance * label_variance / posterior_variance]
                * len(directions),
            ]
            scales = np.sqrt(np.append(np.tile(variances, len(prior_model)), gain_variance))
            point, log_likelihood = laplace.find_mode(point, scales)
            earlier_log_likelihood = earlier_only.find_mode(point, scales)[1] if earlier_only else 0.0
            model = prior_model + point[:-1].reshape(len(prior_model), -1) @ changes + point[-1] * gain
            yield _Hypothesis(model, log_likelihood, earlier_log_likelihood, laplace, point, scales)

    def predict(self, model: Array) -> Array:
        """Return the linear predictors of the rows (rows × outputs), with their offsets."""
        return compute_predictors(model, self.rows) + self.block.get_offsets_or_zeros()[:, None]

    @cached_property
    def coefficient_prior(self) -> Covariance:
        """The posterior covariance of the source's coefficients.

        In classification it uses the domain's covariance, as the classes must be separated along its directions too.
        """
        source, domain_covariance = self.target.source, self.target.covariance
        covariance, ridge = source.covariance, source.ridge
        if source.has_classes and domain_covariance.trace and covariance.trace:
            ratio = domain_covariance.trace / covariance.trace
            covariance, ridge = domain_covariance.add_weighted(covariance, 0.9, 0.1 * ratio), ridge * ratio
        variances = source.compute_coefficient_variances(covariance, ridge)
        return Covariance(variances[:-1], covariance.eigenvectors, variances[-1])

    @cached_property
    def _directions(self) -> Array:
        """Coefficient changes in the span of the labeled rows, each 1 standard deviation of `coefficient_prior`."""
        prior, rows = self.coefficient_prior, np.sqrt(self.weights)[:, None] * (self.rows - self._pivot)
        if len(design := self.history.sketch.design):
            rows = np.vstack([rows, design[:, 1:] - design[:, :1] * self._pivot])
        source, deviations = self.target.source, np.sqrt(prior.spectrum)
        max_count = max(_MAX_UNKNOWNS // len(source.baseline), 1) if self.fits_coefficients else 0
        eigenvectors = Covariance.from_factor(prior.scale_vectors(rows, deviations), 0.0).eigenvectors[
            :max_count
        ]
        coefficients = prior.scale_vectors(eigenvectors, deviations)
        if len(coefficients) and len(source.spectral_models):
            coefficients = self._add_candidate_directions(coefficients, rows)
        return self._add_intercepts(coefficients)

    def _add_candidate_directions(self, coefficients: Array, rows: Array) -> Array:
        """Return `coefficients` and the directions in which the source's candidates differ on `rows`, as equal halves.

        The update can then increase the weight of the spectral filters that fit the domain's labels best.
        """
        covariance, ensemble = self.target.covariance, build_supervised_ensemble(self.target.source)
        deviations = np.sqrt(ensemble.weights)[:, None] * (ensemble.models - ensemble.model)[:, 0, 1:]
        added_directions = Covariance.from_factor(rows @ deviations.T, 0.0).eigenvectors @ deviations
        variance, added_variance = (
            covariance.compute_variance(directions).sum() for directions in (coefficients, added_directions)
        )
        if not added_variance:
            return coefficients
        return np.vstack([coefficients, np.sqrt(variance / added_variance) * added_directions]) / np.sqrt(2)

    @property
    def _pivot(self) -> Array:
        """The point at which a change of coefficients does not change the linear predictor."""
        source = self.target.source
        return self.target.center if source.fit_intercept else source.raw_origin

    def _add_intercepts(self, coefficients: Array) -> Array:
        return np.column_stack([-coefficients @ self._pivot, coefficients])
