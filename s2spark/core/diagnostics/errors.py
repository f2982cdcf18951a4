"""A domain's expected error and the quantiles of its residuals, estimated from held-out labels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import special

from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.arrays import Array
from s2spark.core.data.weights import compute_effective_size
from s2spark.core.diagnostics.class_curves import ScoreHistograms
from s2spark.core.diagnostics.label_summaries import (
    classify_scores,
    compute_error_rate,
    find_label_bounds,
    summarize_pairs,
    summarize_scores,
)
from s2spark.core.objective.families import Family

OWN_LABELS_BASIS, SOURCE_BASIS, WIDENED_BASIS, NO_BASIS = "own labels", "source", "source, widened", "none"
STANDARDS_BASIS = "standards"
COVERAGES = np.array([0.2, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999])
MIN_WIDENED_RATIO = 1.05  # the ratio to the measured error from which an error is reported as widened
# The weight, in labels, of an error estimate that was made without the domain's labels.
_PRIOR_LABELS, _PRIOR_CLASS_LABELS = 2, 5
_PRIOR_POISSON_LABELS = 20  # above `_PRIOR_LABELS`, because a few large counts dominate the squared error
_FITTED_DEGREES = 3  # the degrees of freedom that cross-validated residuals lose, as their fits share rows
# The label count beyond an empirical quantile at which that quantile has weight 0.5, if `prior_factor` is 1.
_TAIL_LABELS = 2


@dataclass(frozen=True)
class Errors:
    """A model's expected error on one domain, and anonymized summaries of its held-out predictions."""

    expected: float  # the root mean squared error; for classes, the error rate
    basis: str
    count: int  # the count of held-out samples
    pairs: Array  # rows of (predicted, actual, count), from `summarize_pairs`
    # The variance-stabilized interval half-width for each of `COVERAGES`. Empty for classes.
    half_widths: Array
    dispersion: float = 0.0  # α, where a count's variance is μ + αμ². 0 for other labels
    optimism: float = 0.0  # the fraction by which the source's training loss is below its held-out loss
    # The binned class log-probabilities, from `summarize_scores`.
    scores: Array = field(default_factory=lambda: np.empty((0, 0)))
    inflation: float = 1.0  # the extrapolation factor included in `expected` and `half_widths`
    # The minimum of an interval's upper bound, and the maximum of its lower bound.
    label_bounds: Array = field(default_factory=lambda: np.array([-np.inf, np.inf]))
    histograms: ScoreHistograms = field(default_factory=ScoreHistograms)

    @classmethod
    def create_unknown(cls) -> Errors:
        return cls(np.nan, NO_BASIS, 0, np.empty((0, 3)), np.empty(0))

    @classmethod
    def from_source(
        cls, family: Family, held_out: HeldOut, in_sample: HeldOut, parameter_count: float
    ) -> Errors:
        """Return the source's errors from `held_out` predictions, and the optimism of the `in_sample` ones."""
        errors = cls.from_held_out(family, held_out, estimate_dispersion(family, held_out, parameter_count))
        power = get_loss_power(family)
        training_ratio = (
            (in_sample.compute_error(family) / errors.expected) ** power if errors.expected else 1.0
        )
        return replace(errors, basis=SOURCE_BASIS, optimism=max(1 - training_ratio, 0.0))

    @classmethod
    def from_held_out(
        cls,
        family: Family,
        held_out: HeldOut,
        dispersion: float,
        prior: Errors | None = None,
        prior_factor: float = 1.0,
    ) -> Errors:
        """Return the errors of `held_out`, shrunk toward `prior` with `prior_factor` times its default weight."""
        power, sample_weights = get_loss_power(family), held_out.sample_weights
        effective_count = compute_effective_size(sample_weights.sum(), float(sample_weights @ sample_weights))
        loss, prior_count = held_out.compute_error(family) ** power, 0.0
        if prior is not None:
            prior_count = prior_factor * get_prior_count(family)
            prior_weight = max(_PRIOR_POISSON_LABELS, prior_count) if dispersion else prior_count
            loss += prior_weight / (effective_count + prior_weight) * (prior.expected**power - loss)
        half_widths = np.empty(0)
        if not family.has_classes:
            weights = held_out.weights / held_out.weights.sum()
            scores = abs(
                stabilize_variance(held_out.labels, dispersion)
                - stabilize_variance(held_out.means[:, 0], dispersion)
            )
            variance, degrees_of_freedom = weights @ scores**2, effective_count - _FITTED_DEGREES
            if prior is not None:
                degrees_of_freedom = effective_count + prior_count
                variance += prior_count / degrees_of_freedom * (prior.deviation**2 - variance)
            parametric_widths = np.sqrt(variance) * special.stdtrit(
                max(degrees_of_freedom, 2), (1 + COVERAGES) / 2
            )
            order, tail_counts = np.argsort(scores), effective_count * (1 - COVERAGES)
            empirical_widths = np.interp(
                COVERAGES, np.cumsum(weights[order]) * effective_count / (effective_count + 1), scores[order]
            )
            empirical_weights = tail_counts / (tail_counts + _TAIL_LABELS * prior_factor)
            half_widths = np.maximum.accumulate(
                parametric_widths + empirical_weights * (empirical_widths - parametric_widths)
            )
        return cls(
            float(loss ** (1 / power)),
            OWN_LABELS_BASIS,
            len(sample_weights),
            summarize_pairs(family, held_out),
            half_widths,
            dispersion,
            scores=summarize_scores(family, held_out),
            label_bounds=find_label_bounds(family, held_out, prior.label_bounds if prior else None),
            histograms=ScoreHistograms.from_held_out(family, held_out),
        )

    def apply_thresholds(self, log_thresholds: Array, source: Errors) -> Errors:
        """Return the errors of predicting the class whose log-probability most exceeds its `log_thresholds` entry.

        If `self.scores` is empty, the error rate changes by as much as that of `source`.
        """
        scores = self.scores if self.scores.size else source.scores
        if not scores.size:
            return Errors.create_unknown()
        default_pairs, pairs = (classify_scores(scores, values) for values in (np.zeros(1), log_thresholds))
        expected = np.clip(
            self.expected + compute_error_rate(pairs) - compute_error_rate(default_pairs), 0, 1
        )
        has_pairs = len(self.pairs) and self.scores.size
        return replace(self, expected=float(expected), pairs=pairs if has_pairs else pairs[:0])

    @property
    def deviation(self) -> float:
        """The standard deviation of the normal distribution that has the same 90% interval."""
        return self.compute_half_width(0.9) / float(special.ndtri(0.95))

    def compute_half_width(self, coverage: float) -> float:
        """Return the interval half-width for `coverage`, interpolated on the normal quantile scale."""
        known_quantiles, quantile = special.ndtri((1 + COVERAGES) / 2), special.ndtri((1 + coverage) / 2)
        return float(quantile * np.interp(quantile, known_quantiles, self.half_widths / known_quantiles))

    def inflate(self, inflation: float) -> Errors:
        """Return the errors rescaled from `self.inflation` to `inflation`."""
        factor = inflation / self.inflation
        return replace(
            self, expected=factor * self.expected, half_widths=factor * self.half_widths, inflation=inflation
        )

    def widen(self, expected: float) -> Errors:
        """Return these errors scaled to `expected`, without the summaries of held-out labels."""
        factor = expected / self.expected if self.expected else 1.0
        basis = WIDENED_BASIS if expected > MIN_WIDENED_RATIO * self.expected else self.basis
        return replace(
            self,
            expected=expected,
            basis=basis,
            pairs=self.pairs[:0],
            half_widths=factor * self.half_widths,
            scores=self.scores[:0],
            histograms=ScoreHistograms(),
        )


def get_loss_power(family: Family) -> int:
    """Return the power of the expected error that is a mean over rows."""
    return 1 if family.has_classes else 2


def get_prior_count(family: Family) -> int:
    """Return the weight of a prior error estimate, as a label count."""
    return _PRIOR_CLASS_LABELS if family.has_classes else _PRIOR_LABELS


def estimate_dispersion(family: Family, held_out: HeldOut, parameter_count: float) -> float:
    """Return α of `Errors.dispersion`. It includes the rate's estimation error, which dominates at large exposures."""
    if not family.has_counts:
        return 0.0
    means, dispersion = np.maximum(held_out.means[:, 0], 1e-9), 0.0
    # This is a fixed-point iteration, because `weights` depend on `dispersion`.
    for _ in range(5):
        weights = held_out.weights / (1 + dispersion * means) ** 2
        excess = weights @ ((held_out.labels - means) ** 2 - means) / (weights @ means**2)
        dispersion = float(np.clip(excess, 1e-9, 10))
    rate_variance = parameter_count / max(held_out.labels.sum(), 1)
    return max(dispersion, min(rate_variance, 10))


def stabilize_variance(values: Array, dispersion: Array | float) -> Array:
    """Return `values` after Anscombe's variance-stabilizing transform, or unchanged if `dispersion` is 0."""
    if not np.any(dispersion):
        return values
    scaled_values = dispersion * (values + 3 / 8)
    roots = np.sqrt(scaled_values)
    stabilized = 2 * np.arcsinh(roots)
    return np.asarray(stabilized / np.sqrt(dispersion))
