"""A domain's classifier as a weighted mean over alignments, class priors and semi-supervised methods."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.adaptation.class_candidates import compute_magnitude
from s2spark.core.adaptation.class_problem import SUPERVISED, ClassFits, ClassProblem
from s2spark.core.adaptation.class_sample import MAX_VALIDATED_ROWS, ClassSample
from s2spark.core.adaptation.class_shift import ClassShift
from s2spark.core.adaptation.class_weights import CandidateLosses
from s2spark.core.adaptation.domain import sample_row_indices
from s2spark.core.adaptation.ensemble import Ensemble
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.adaptation.source import Source
from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block
from s2spark.core.threads import map_in_threads

SEMI_SUPERVISED = "semi-supervised"
_MIN_WEIGHT = 0.08  # A `ClassProblem` with less weight is not solved.
_NEGLIGIBLE_WEIGHT = 1e-4  # A candidate with less weight is excluded from the disagreement.
# The unaligned supervised model's weight under a shift: by default, and with `shift="measurement"`.
_SUPERVISED_WEIGHT, _SPECIFIED_SUPERVISED_WEIGHT = 0.25, 0.1
# Higher, because with one logit a measurement artifact is indistinguishable from a class-prior shift.
_BINARY_SUPERVISED_WEIGHT = 0.55
# The maximum logit scale factor, so that a model with zero coefficients predicts about the class priors.
_MAX_AMPLIFICATION = 4
_MAX_REASSIGNED_FRACTION = 0.8
_ERROR_PER_BRIER_SCORE = 0.7  # the ratio of error rate to Brier score for a calibrated classifier
_FEW_LABELS_PER_CLASS = 20
# From this many labels per coefficient, the source's error rate measures the overlap of the classes.
_MANY_LABELS_PER_COEFFICIENT = 10
_MAX_CLUSTER_OVERLAP = 0.15  # above that error rate, no low-density region separates the classes


@dataclass(frozen=True)
class ClassEnsemble:
    sample: ClassSample
    candidates: Ensemble  # their models have one output for each of `sample.classes`
    correction: str
    # The ensemble's held-out predictions on the source, if there is no shift.
    source_held_out: HeldOut | None = None

    @classmethod
    def from_sample(cls, sample: ClassSample, class_shift: ClassShift) -> ClassEnsemble | None:
        """Return the ensemble, or None if only the supervised model has a weight."""
        source = sample.target.source
        weights = _compute_problem_weights(sample, class_shift)
        starts = sample.expand_outputs(source.start_models)
        groups, group_weights, held_out = [], [], None
        keys = [(bool(index[0]), bool(index[1])) for index in np.argwhere(weights.any(2))]
        for (ignores_rows, is_aligned), fits in zip(keys, _fit_problems(sample, starts, keys), strict=True):
            rows = None if ignores_rows else source.rows
            names = [f"{name} on aligned features" if is_aligned else name for name in fits.names]
            fitted = [Ensemble(names, models, fits.weights) for models in fits.models]
            groups += (
                fitted
                if rows
                else [_reject_implausible_candidates(sample, group, class_shift) for group in fitted]
            )
            balanced_weight, free_weight = weights[int(ignores_rows), int(is_aligned)]
            reassigned_weight = _MAX_REASSIGNED_FRACTION * fits.label_shift * balanced_weight
            group_weights += [balanced_weight - reassigned_weight, free_weight + reassigned_weight]
            if rows and class_shift.is_negligible and not is_aligned:
                held_out = sample.build_held_out(rows.labels, fits.held_out_logits)
        if not groups:
            return None
        groups.append(Ensemble([SUPERVISED], starts[:1], np.ones(1)))
        candidates = _merge_groups(
            sample, groups, np.append(group_weights, max(1 - weights.sum(), 0)), not weights[:, 1].any()
        )
        correction = SEMI_SUPERVISED if class_shift.is_negligible else "averaged"
        return cls(sample, candidates, "realigned" if weights[:, 1].sum() > 0.5 else correction, held_out)

    @property
    def ensemble(self) -> Ensemble:
        """The candidates with the family's outputs."""
        return replace(self.candidates, models=self.sample.contract_outputs(self.candidates.models))

    def compute_disagreement(self) -> float:
        """Return the weighted mean fraction of the sample on which a candidate and the ensemble differ in class."""
        sample, candidates = self.sample, self.candidates
        classes = sample.predict_classes(candidates.model)
        is_counted = candidates.weights > _NEGLIGIBLE_WEIGHT
        distances = (sample.predict_classes(candidates.models[is_counted]) != classes).mean(1)
        return float(candidates.weights[is_counted] @ distances)

    def reweight(self, rows: Block) -> ClassEnsemble:
        """Return the ensemble calibrated and weighted by the loss on the domain's labeled `rows`."""
        sample, candidates = self.sample, self.candidates
        rows = rows.take(np.isin(rows.labels, sample.classes) & (rows.weights > 0))
        if not len(rows):
            return self
        rows = rows.take(sample_row_indices(rows.features, MAX_VALIDATED_ROWS, rows.labels))
        magnitudes = compute_magnitude(sample.predict_logits(candidates.models))
        models = candidates.models / magnitudes
        losses = CandidateLosses(
            sample.predict_logits(models, rows.features),
            sample.log_priors,
            np.searchsorted(sample.classes, rows.labels),
            candidates.weights + 1 / len(models),
            float(candidates.weights @ magnitudes.ravel()),
        )
        factors, weights = losses.fit_weights()
        return replace(self, candidates=Ensemble(candidates.names, models * factors[:, None, None], weights))


def _fit_problems(sample: ClassSample, starts: Array, keys: list[tuple[bool, bool]]) -> list[ClassFits]:
    """Return the fits for each of `keys`: whether to ignore the source's rows, and whether to align the sample."""
    target, cache = sample.target, sample.target.class_fits
    new_keys = [key for key in keys if key not in cache]
    inner_thread_count = max(target.thread_count // max(len(new_keys), 1), 1)

    def fit_problem(key: tuple[bool, bool]) -> ClassFits:
        ignores_rows, is_aligned = key
        problem = ClassProblem(sample, starts, None if ignores_rows else target.source.rows, is_aligned)
        if _has_overlapping_classes(target.source):
            return problem.fit_supervised()
        return problem.fit_candidates(inner_thread_count)

    cache.update(zip(new_keys, map_in_threads(fit_problem, new_keys, target.thread_count), strict=True))
    return [cache[key] for key in keys]


def _has_overlapping_classes(source: Source) -> bool:
    """Return whether many labels show that the classes are not clusters, as the semi-supervised candidates assume."""
    min_count = max(_MANY_LABELS_PER_COEFFICIENT * source.baseline.size, MAX_VALIDATED_ROWS)
    return source.effective_count > min_count and _estimate_error_rate(source) > _MAX_CLUSTER_OVERLAP


def _estimate_error_rate(source: Source) -> float:
    """Return the supervised model's error rate on the source, from its cross-validated Brier score."""
    brier_score = source.errors[0] * (2 if source.family.outputs == 1 else 1)
    return float(_ERROR_PER_BRIER_SCORE * brier_score + 1 / source.effective_count)


def _compute_problem_weights(sample: ClassSample, class_shift: ClassShift) -> Array:
    """Return 2 × 2 × 2 weights: with the source's rows and without, by `ClassShift.probabilities`.

    The remainder to 1 is the weight of the supervised model.
    """
    source = sample.target.source
    # The weight of cross-validation on `source.rows` decreases with `class_shift.significance`.
    validation_weight = 0.0 if source.rows is None else 1 - class_shift.significance / 2
    weights = np.multiply.outer([validation_weight, 1 - validation_weight], class_shift.probabilities)
    if source.rows is None:
        # Unaligned candidates only compensate for a small label count, so their weight decreases with that count.
        weights[1, 0] *= _measure_label_scarcity(sample)
    total_weight = weights.sum()
    weights[weights.sum(2) < _MIN_WEIGHT] = 0
    # Scale `supervised_weight` by `varying_fraction`, which is near 0 if an artifact makes the logits nearly constant.
    logits = sample.predict_logits(sample.expand_outputs(source.baseline))
    varying_fraction = compute_magnitude(logits - logits.mean(1, keepdims=True)) / compute_magnitude(logits)
    supervised_weight = _SPECIFIED_SUPERVISED_WEIGHT if class_shift.is_specified else _SUPERVISED_WEIGHT
    supervised_weight *= min(varying_fraction.item(), 1)
    if len(sample.classes) == 2 and not class_shift.is_specified:
        supervised_weight += (1 - class_shift.measurement_probability) * (
            _BINARY_SUPERVISED_WEIGHT - supervised_weight
        )
    supervised_weight *= class_shift.significance
    return np.asarray(weights * total_weight / (weights.sum() or 1) * (1 - supervised_weight))


def _measure_label_scarcity(sample: ClassSample) -> float:
    """Return a value in [0, 1] that decreases with the source's labels per class, or 0 if row weights differ."""
    source = sample.target.source
    if not np.isclose(source.effective_count, source.row_count):
        return 0.0
    return min(_FEW_LABELS_PER_CLASS * len(sample.classes) / source.row_count, 1.0)


def _reject_implausible_candidates(sample: ClassSample, group: Ensemble, class_shift: ClassShift) -> Ensemble:
    """Return `group` with the weight of implausible candidates reassigned to the first, which is supervised.

    By the triangle inequality, a better classifier differs from it on at most twice its error rate. Under a shift that
    rate is unknown, and a candidate must only agree with it far more often than by chance.
    """
    class_count = len(sample.classes)
    classes = sample.predict_classes(group.models)
    distances = (classes != classes[0]).mean(1)
    frequencies = np.stack([np.bincount(row, minlength=class_count) for row in classes]) / classes.shape[1]
    chance_distances = np.maximum(1 - frequencies @ frequencies[0], 1e-9)
    error_rate = _estimate_error_rate(sample.target.source)
    factors = np.maximum(np.interp(distances / error_rate, [1, 1.5], [1, 0]), class_shift.significance)
    # With many labels and a small `class_shift.size`, the weight goes to the supervised candidate.
    if not class_shift.is_specified:
        factors *= max(_measure_label_scarcity(sample), class_shift.size)
    weights = group.weights * factors * np.interp(distances / chance_distances, [0.6, 0.85], [1, 0])
    weights[0] += 1 - weights.sum()
    return replace(group, weights=weights)


def _merge_groups(
    sample: ClassSample, groups: list[Ensemble], weights: Array, is_population_shift: bool
) -> Ensemble:
    """Return the union of `groups`, of which the last is the supervised model, with their logits at one scale.

    A model whose logits a shift has inflated would otherwise dominate the mean, whatever its weight.
    """
    logits = sample.predict_logits(np.stack([group.model for group in groups]))
    magnitudes = compute_magnitude(logits).ravel()
    factors = np.minimum(
        magnitudes[weights.argmax() if is_population_shift else weights[:-1].argmax()] / magnitudes,
        _MAX_AMPLIFICATION,
    )
    scaled = [
        replace(group, models=factor * group.models) for factor, group in zip(factors, groups, strict=True)
    ]
    return Ensemble.from_mixture(scaled, weights)
