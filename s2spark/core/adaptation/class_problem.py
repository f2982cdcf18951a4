"""Fit every candidate classifier to a domain's sample under one alignment, and weight them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from s2spark.core.adaptation.class_candidates import (
    CLASS_CANDIDATES,
    PartialLabels,
    compute_magnitude,
    compute_probabilities,
    estimate_priors,
    fit_logistic_regression,
    fit_logit_mixture,
    rescale_logits,
)
from s2spark.core.adaptation.class_sample import ClassSample
from s2spark.core.adaptation.class_weights import CandidateLosses
from s2spark.core.adaptation.representation import Representation
from s2spark.core.adaptation.source import ValidatedRows
from s2spark.core.arrays import Array
from s2spark.core.lazy import cached_property
from s2spark.core.threads import map_in_threads

SUPERVISED = "supervised elastic net"
_LOGIT_MIXTURE = "Gaussian mixture of the logits"
# The fraction of the median variance that is added to every variance, to bound its inverse.
_VARIANCE_FLOOR = 0.1
# The range of the effective feature fraction in which unstandardized features are also fitted.
_RAW_SCALE_RANGE = 0.1, 0.9
_START_DEVIATION = 1.5  # the magnitude of the candidates' initial logits, if no labels calibrate them


@dataclass(frozen=True)
class ClassFits:
    names: list[str]
    # 2 × candidates × classes × (1 + columns): for the assumed class priors, and for free ones.
    models: Array
    weights: Array
    held_out_logits: Array  # the candidates' weighted mean logits, as classes × labeled rows
    label_shift: float  # a score in [0, 1] for cluster proportions that differ from the class priors


@dataclass(frozen=True)
class _UncalibratedFits:
    """The candidates on one representation. Fields with the names of those of `ClassFits` have their meaning."""

    names: list[str]
    models: Array
    magnitudes: Array  # 2 × candidates × 1 × 1: `compute_magnitude` of the logits of `models` on the sample
    held_out_logits: Array  # candidates × classes × labeled rows
    label_shift: float


@dataclass(frozen=True)
class _Start:
    """The initial logits of the semi-supervised candidates, and the candidates that were fitted to obtain them."""

    logits: Array
    candidates: list[tuple[str, Array]]  # each candidate's name and logits
    label_shift: float = 0.0  # as in `ClassFits`


@dataclass(frozen=True)
class ClassProblem:
    """`start_models` are supervised classifiers of the aligned features, of which the first is also a candidate."""

    sample: ClassSample
    start_models: Array
    rows: ValidatedRows | None = None
    is_aligned: bool = False  # whether the domain's features are rescaled to the source's means and variances
    prior_model: Array | None = None  # the prior mean, if `rows` are the domain's own labeled rows

    def fit_candidates(self, thread_count: int, supervised_prior: float = 0.15) -> ClassFits:
        """Return the candidates, calibrated and weighted by cross-validation if there are labeled `rows`.

        The first has the prior weight `supervised_prior`, and the others share the remainder.
        """
        sample, fit_indices, scales = self.sample, self._fit_indices, self._list_scales()
        pairs = map_in_threads(self._build_representations, scales, thread_count)
        tasks = [
            (scale, pair[0], representation)
            for scale, pair in zip(scales, pairs, strict=True)
            for representation in pair
        ]
        results = map_in_threads(lambda task: self._fit_representation(*task), tasks, thread_count)
        supervised = self.fit_supervised().models
        names = [SUPERVISED, *(name for result in results for name in result.names)]
        stacked = np.hstack([supervised, *(result.models for result in results)])
        magnitudes = np.hstack(
            [compute_magnitude(sample.predict_logits(supervised)), *(result.magnitudes for result in results)]
        )
        held_out = np.vstack([result.held_out_logits for result in results])
        weights = np.append(supervised_prior, np.full(len(held_out), (1 - supervised_prior) / len(held_out)))
        factors, combined = np.full(len(names), magnitudes[0, 0].item()), held_out[0]
        if self.rows is not None:
            logits = np.stack([self._remove_priors(self.rows.held_out_logits[sample.classes]), *held_out])
            labels = np.searchsorted(sample.classes, self.rows.labels)
            losses = CandidateLosses(
                logits / magnitudes[0], sample.log_priors, labels, weights, float(factors[0])
            )
            # Semi-supervised logits can be far larger than the source's, so the prior on their magnitude is widened.
            if self.prior_model is None:
                losses = replace(losses, prior_magnitude=_START_DEVIATION, prior_deviation=1)
            (factors, weights), combined = losses.fit_weights(), losses.combine_logits(fit_indices)
        calibrated = stacked * factors[:, None, None] / magnitudes
        return ClassFits(
            names, calibrated, weights, combined, float(np.mean([result.label_shift for result in results]))
        )

    def fit_supervised(self) -> ClassFits:
        """Return the first of `start_models`, aligned, as the only candidate."""
        models = self._align_models(self.start_models[[0, 0], None])
        return ClassFits([SUPERVISED], models, np.ones(1), np.empty((len(self.sample.classes), 0)), 0.0)

    def _remove_priors(self, logits: Array) -> Array:
        return np.asarray(logits - logits.mean(-2, keepdims=True) - self.sample.log_priors)

    def _build_representations(self, scale: Array) -> tuple[Representation, Representation]:
        """Return the principal components of `_features` divided by `scale`, and those whitened by their neighbors."""
        rows = self._features - self._feature_means
        rows /= scale
        components = Representation.from_rows(rows, rows.shape[1])
        return components, components.whiten_by_neighbors()

    def _fit_representation(
        self, scale: Array, components: Representation, representation: Representation
    ) -> _UncalibratedFits:
        """Return the candidates on `representation`, which is linear in the `components` of `_features` / `scale`."""
        if self.rows is None:
            start, candidates = self._start_without_labels, []
        else:
            logits = fit_logistic_regression(representation, self._labels, self._prior_logits)
            start, candidates = self._build_start(logits), [("ridge logistic regression", logits)]
        candidates += start.candidates
        for candidate in CLASS_CANDIDATES:
            candidates.append(
                (candidate.name, candidate.fit_logits(representation, self._labels, start.logits))
            )
        row_indices = np.arange(len(self._fit_indices))
        held_out = np.stack([logits[self._fit_indices, :, row_indices].T for _, logits in candidates])
        full_logits = self._remove_priors(np.stack([logits[:2] for _, logits in candidates], axis=1))
        models = self._build_models(components.solve_coefficients(full_logits) / scale, full_logits.mean(-1))
        return _UncalibratedFits(
            [name for name, _ in candidates],
            self._align_models(models),
            compute_magnitude(full_logits[..., len(row_indices) :]),
            self._remove_priors(held_out),
            start.label_shift,
        )

    @cached_property
    def _start_without_labels(self) -> _Start:
        return self._build_start(self._prior_logits)

    def _build_start(self, logits: Array) -> _Start:
        labels = self._labels
        balanced = labels.balance_logits(logits, 10)
        if not self.is_aligned:
            return _Start(balanced, [])
        # Alignment assumes the source's class frequencies, so a class-prior shift is estimated from the clusters.
        mixture, priors = fit_logit_mixture(logits, labels), labels.priors[1]
        step = rescale_logits(mixture[1], _START_DEVIATION) - balanced[1]
        balanced[1] += _measure_cluster_separation(mixture[1], priors) * step
        return _Start(balanced, [(_LOGIT_MIXTURE, mixture)], _measure_label_shift(mixture[1], priors))

    def _list_scales(self) -> list[Array]:
        """Return the divisors of the columns of `_features` that standardize them, and that restore their units."""
        scale = self.sample.target.source.scale[self.sample.dense_columns]
        raw_variances = self._features.var(0) * scale**2
        standardizing = np.sqrt(_add_floor(raw_variances)) / scale
        # Skip the unstandardized scale if `raw_variances` are nearly equal or dominated by a few features.
        effective_count = raw_variances.sum() ** 2 / (raw_variances**2).sum()
        uses_raw = _RAW_SCALE_RANGE[0] < (effective_count - 1) / max(len(scale) - 1, 1) < _RAW_SCALE_RANGE[1]
        return [standardizing, np.sqrt(raw_variances.mean()) / scale] if uses_raw else [standardizing]

    def _build_models(self, coefficients: Array, mean_logits: Array) -> Array:
        models = np.zeros((*mean_logits.shape, self.start_models.shape[-1]))
        models[..., 0] = mean_logits - coefficients @ self._feature_means
        models[..., 1 + self.sample.dense_columns] = coefficients
        return models

    def _align_models(self, models: Array) -> Array:
        """Return `models` of the aligned features as models of the domain's own features."""
        offset, gain = self._alignment
        coefficients = models[..., 1:] * gain
        return np.concatenate([(models[..., 0] - coefficients @ offset)[..., None], coefficients], axis=-1)

    @cached_property
    def _alignment(self) -> tuple[Array, Array]:
        """The offset and the gain of each standardized feature."""
        target = self.sample.target
        if not self.is_aligned:
            return np.zeros_like(target.center), np.ones_like(target.center)
        return target.center, np.sqrt((1 + _VARIANCE_FLOOR) / _add_floor(target.variances))

    @cached_property
    def _features(self) -> Array:
        """The labeled rows, and then the aligned sample."""
        sample = self.sample
        offset, gain = (values[sample.dense_columns] for values in self._alignment)
        features = (sample.dense_rows - offset) * gain if self.is_aligned else sample.dense_rows
        return (
            features if self.rows is None else np.vstack([sample.densify_rows(self.rows.features), features])
        )

    @cached_property
    def _feature_means(self) -> Array:
        return np.asarray(self._features.mean(0))

    @cached_property
    def _prior_logits(self) -> Array:
        """The logits of `_features` in each fit, before its labels are used."""
        sample, logits = self.sample, np.zeros_like(self._labels.one_hot)
        if self.rows is None:
            starts = sample.predict_logits(self._align_models(self.start_models))
            logits += rescale_logits(starts, _START_DEVIATION).mean(0) + sample.log_priors
        elif self.prior_model is not None:
            logits += np.hstack(
                [sample.predict_logits(self.prior_model, rows) for rows in (self.rows.features, None)]
            )
            logits += sample.log_priors
        return logits

    @cached_property
    def _fit_indices(self) -> Array:
        """For each labeled row, the index of the fit that holds it out. The first two fits hold out none."""
        return (
            np.empty(0, int) if self.rows is None else 2 + np.unique(self.rows.folds, return_inverse=True)[1]
        )

    @cached_property
    def _labels(self) -> PartialLabels:
        sample, fit_indices = self.sample, self._fit_indices
        fit_count, row_indices = fit_indices.max(initial=1) + 1, np.arange(len(fit_indices))
        one_hot = np.zeros((fit_count, len(sample.classes), len(self._features)), np.float32)
        if self.rows is None:
            class_counts = np.tile(sample.class_counts, (fit_count, 1, 1))
        else:
            one_hot[:, np.searchsorted(sample.classes, self.rows.labels), row_indices] = 1
            one_hot[fit_indices, :, row_indices] = 0
            class_counts = one_hot.sum(2, keepdims=True)
        # Add one pseudo-count per class, distributed as `prior_model` predicts.
        if self.prior_model is not None:
            predicted = compute_probabilities(
                sample.predict_logits(self.prior_model) + sample.log_priors
            ).mean(1, keepdims=True)
            class_counts = class_counts + len(sample.classes) * predicted
        return PartialLabels(
            one_hot, estimate_priors(class_counts), (np.arange(fit_count) != 1)[:, None, None]
        )


def _measure_cluster_separation(logits: Array, priors: Array) -> float:
    """Return a score in [0, 1] for the cluster separation of a mixture's `logits`, given the class `priors`."""
    probabilities = compute_probabilities(logits)
    entropy_ratio = special.entr(probabilities.mean(1)).sum() / special.entr(priors).sum()
    return float(
        np.interp(probabilities.max(0).mean(), [0.85, 0.97], [0, 1])
        * np.interp(entropy_ratio, [0.2, 0.4], [0, 1])
    )


def _measure_label_shift(logits: Array, priors: Array) -> float:
    """Return a score in [0, 1] for the difference between the cluster proportions of `logits` and `priors`."""
    distance = abs(compute_probabilities(logits).mean(1, keepdims=True) - priors).sum() / 2
    return _measure_cluster_separation(logits, priors) * float(np.interp(distance, [0.03, 0.12], [0, 1]))


def _add_floor(variances: Array) -> Array:
    return np.asarray(variances + _VARIANCE_FLOOR * np.median(variances[variances > 0]))
