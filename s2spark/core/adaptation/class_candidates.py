"""Linear classifiers of a sample of rows, of which few or none have labels.

Logits, probabilities and labels have shape (fits, classes, rows), so that all folds are fitted in one batch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.adaptation.representation import Representation
from s2spark.core.arrays import Array, compute_odds, compute_softmax, multiply_stacked
from s2spark.core.lazy import cached_property

_MIN_LOGIT = -40  # relative to a row's maximum logit, so that no float32 probability is subnormal
_MIN_MEMBERSHIP = 1e-4  # added to every row's class memberships, so that no class has zero weight
# The concentration parameters of the symmetric Dirichlet priors on the class frequencies.
_CONCENTRATIONS = np.array([0.5, 2, 8, 32, 128])
_LOGIT_RIDGE, _LOGIT_MIXTURE_STEPS = 1e-3, 25
_LOGISTIC_RIDGE, _LOGISTIC_STEPS = 0.01, 40  # the ridge is relative to a row's squared norm


@dataclass(frozen=True)
class PartialLabels:
    one_hot: Array  # 0 for an unlabeled or held-out row
    priors: Array  # fits × classes × 1
    is_balanced: Array  # fits × 1 × 1: whether the fit assumes that the rows have the class `priors`

    @cached_property
    def is_labeled(self) -> Array:
        return np.asarray(self.one_hot.any(1, keepdims=True))

    def balance_logits(self, logits: Array, step_count: int) -> Array:
        """Return `logits` with intercepts that match the mean probabilities to `priors`, by Sinkhorn's iteration."""
        factors = self._compute_balancing_factors(compute_odds(logits, _MIN_LOGIT), step_count)
        return np.asarray(logits + np.log(factors))

    def compute_memberships(self, logits: Array, step_count: int, row_weight: float = 1.0) -> Array:
        """Return `one_hot` for labeled rows, and otherwise `row_weight` times the probabilities of `balance_logits`."""
        odds = compute_odds(logits, _MIN_LOGIT)
        odds *= self._compute_balancing_factors(odds, step_count)
        odds *= np.where(self.is_labeled, 0, row_weight / odds.sum(1, keepdims=True))
        odds += self.one_hot
        return odds

    def _compute_balancing_factors(self, odds: Array, step_count: int) -> Array:
        """Return the factor on each class's `odds`, as fits × classes × 1. It is 1 unless `is_balanced`."""
        factors, expected_counts = np.ones_like(self.priors), self.priors * odds.shape[2]
        for _ in range(step_count):
            totals = factors.swapaxes(1, 2) @ odds
            factors = expected_counts / (odds @ (1 / totals).swapaxes(1, 2))
        return np.where(self.is_balanced, factors, 1)


@dataclass(frozen=True)
class _Discriminant:
    """A linear discriminant for each fit, whose logits assume equal class priors."""

    coefficients: Array  # fits × classes × components
    intercepts: Array  # fits × classes × 1
    frequencies: Array  # fits × classes × 1: the class frequencies of the memberships

    @classmethod
    def from_memberships(cls, whitened: Array, memberships: Array, max_between: float) -> _Discriminant:
        """Return the discriminant of the centered rows `whitened`, with the class weights `memberships`.

        The within-class covariance is the identity minus the between-class one, whose eigenvalues `max_between` caps.
        """
        sizes = memberships.sum(2, keepdims=True) + _MIN_MEMBERSHIP * memberships.shape[2]
        frequencies = sizes / sizes.sum(1, keepdims=True)
        means = multiply_stacked(memberships, whitened) / sizes
        center, roots = frequencies.swapaxes(1, 2) @ means, np.sqrt(frequencies)
        factor = roots * (means - center)
        between, eigenvectors = np.linalg.eigh(factor @ factor.swapaxes(1, 2))
        inverse = eigenvectors / (1 - np.minimum(between, max_between))[:, None] @ eigenvectors.swapaxes(1, 2)
        coefficients = inverse / roots @ factor
        return cls(coefficients, (coefficients * (means + center)).sum(2, keepdims=True) / -2, frequencies)

    def predict_logits(self, whitened: Array) -> Array:
        """Return the logits of `whitened`, with `frequencies` as the class priors."""
        logits = multiply_stacked(self.coefficients, whitened.swapaxes(-1, -2))
        logits += self.intercepts + np.log(self.frequencies)
        return logits

    def predict_rescaled_logits(self, whitened: Array, deviation: float, priors: Array) -> Array:
        """Return `rescale_logits` of the equal-prior logits of `whitened`, plus the logarithm of `priors`."""
        logits = multiply_stacked(_center_classes(self.coefficients), whitened.T)
        factors = deviation / compute_magnitude(logits)
        logits *= factors
        logits += factors * _center_classes(self.intercepts) + np.log(priors)
        return logits


class ClassCandidate(ABC):
    """A semi-supervised classification method."""

    name: str

    @abstractmethod
    def fit_logits(self, representation: Representation, labels: PartialLabels, start: Array) -> Array:
        """Return logits that are linear in the scores. `start` has the logits of a supervised classifier."""


class LabelPropagation(ClassCandidate):
    """Propagates the labels and initial probabilities over a nearest-neighbor graph, then fits a discriminant."""

    name = "label propagation"
    _DAMPING, _STEP_COUNT, _LABEL_WEIGHT, _RIDGE = 0.8, 10, 10, 0.03

    def fit_logits(self, representation: Representation, labels: PartialLabels, start: Array) -> Array:
        graph = representation.build_graph()
        seeds = np.where(
            labels.is_labeled, self._LABEL_WEIGHT * labels.one_hot, compute_probabilities(2 * start)
        )
        seeds = mass = np.ascontiguousarray(seeds.reshape(-1, start.shape[2]).T)
        for _ in range(self._STEP_COUNT):
            mass = self._DAMPING * (graph @ mass) + seeds
        mass = np.ascontiguousarray(mass.T).reshape(start.shape)
        memberships = labels.compute_memberships(3 * np.log(mass + 1e-9), 2)
        whitened = representation.whiten_scores(self._RIDGE)
        return _Discriminant.from_memberships(whitened, memberships, 0.98).predict_logits(whitened)


@dataclass(frozen=True)
class GaussianMixture(ClassCandidate):
    """EM for one Gaussian per class. They share a covariance, with a `ridge` in units of a feature's variance."""

    ridge: float
    name = "Gaussian mixture"
    _BALANCING_STEPS = 10, 1, 1, 1, 1, 1, 0, 0  # the count of Sinkhorn iterations before each EM step
    _LOGIT_DEVIATION = 4  # the magnitude to which the logits are rescaled, as `ridge` shrinks them
    _MAX_UNLABELED_RATIO = 10  # the maximum ratio of the unlabeled to the labeled rows' total weight

    def fit_logits(self, representation: Representation, labels: PartialLabels, start: Array) -> Array:
        whitened = representation.whiten_scores(self.ridge)
        row_weight = min(self._MAX_UNLABELED_RATIO * float(labels.is_labeled[0].mean()), 1) or 1
        logits = rescale_logits(start, self._LOGIT_DEVIATION)
        for step_count in self._BALANCING_STEPS:
            memberships = labels.compute_memberships(logits, step_count, row_weight)
            discriminant = _Discriminant.from_memberships(whitened, memberships, 0.9)
            priors = np.where(labels.is_balanced, labels.priors, discriminant.frequencies)
            logits = discriminant.predict_rescaled_logits(whitened, self._LOGIT_DEVIATION, priors)
        return logits


CLASS_CANDIDATES = (LabelPropagation(), GaussianMixture(1), GaussianMixture(10))


def fit_logistic_regression(representation: Representation, labels: PartialLabels, offsets: Array) -> Array:
    """Return the logits of a ridge logistic regression that adds to `offsets`, by accelerated gradient descent."""
    is_labeled = labels.is_labeled[0, 0]
    design = representation.scores - representation.scores[is_labeled].mean(0)
    design /= np.sqrt((design[is_labeled] ** 2).sum(1).mean()) or 1
    design = np.insert(design, 0, 1, axis=1)
    gram = Covariance.from_factor(design[is_labeled].astype(float), 0.0)
    eigenvectors = gram.eigenvectors.astype(np.float32)
    rows = design[is_labeled] @ eigenvectors.T
    # Unlike a mask index, `compress` keeps the rows contiguous, which the reductions over classes need.
    one_hot, mask, labeled_offsets = (
        values.compress(is_labeled, -1) for values in (labels.one_hot, labels.is_labeled, offsets)
    )
    step_sizes = 1 / (gram.eigenvalues.astype(np.float32) / 2 + _LOGISTIC_RIDGE)
    coefficients = extrapolated = np.zeros((*one_hot.shape[:2], len(eigenvectors)), np.float32)
    for step in range(_LOGISTIC_STEPS):
        probabilities = compute_probabilities(labeled_offsets + multiply_stacked(extrapolated, rows.T))
        gradients = multiply_stacked(mask * probabilities - one_hot, rows) + _LOGISTIC_RIDGE * extrapolated
        previous, coefficients = coefficients, extrapolated - step_sizes * gradients
        extrapolated = coefficients + step / (step + 3) * (coefficients - previous)
    return np.asarray(offsets + multiply_stacked(multiply_stacked(coefficients, eigenvectors), design.T))


def fit_logit_mixture(start: Array, labels: PartialLabels) -> Array:
    """Return the logits of a Gaussian mixture that EM fits to the logits `start`, from their balanced classes.

    With one dimension per class, EM needs no ridge. It shifts the decision boundaries to low-density regions.
    """
    start = rescale_logits(start, 2)
    centered = start - start.mean(2, keepdims=True)
    variances, eigenvectors = np.linalg.eigh(centered @ centered.swapaxes(1, 2) / start.shape[2])
    whitened = centered.swapaxes(1, 2) @ (eigenvectors / np.sqrt(variances + _LOGIT_RIDGE)[:, None])
    memberships = replace(labels, is_balanced=np.ones_like(labels.is_balanced)).compute_memberships(start, 10)
    for _ in range(_LOGIT_MIXTURE_STEPS):
        logits = _Discriminant.from_memberships(whitened, memberships, 0.99).predict_logits(whitened)
        memberships = labels.compute_memberships(logits, 2)
    return labels.balance_logits(logits, 2)


def estimate_priors(counts: Array) -> Array:
    """Return the class priors for `counts` (fits × classes × 1), shrunk toward equality by empirical Bayes."""
    concentrations, total = _CONCENTRATIONS[:, None, None, None], counts.sum(1, keepdims=True)
    total_concentrations = counts.shape[1] * concentrations
    log_evidence = (special.gammaln(counts + concentrations) - special.gammaln(concentrations)).sum(
        2, keepdims=True
    )
    log_evidence -= special.gammaln(total + total_concentrations) - special.gammaln(total_concentrations)
    means = (counts + concentrations) / (total + total_concentrations)
    priors = np.where(counts > 0, (special.softmax(log_evidence, axis=0) * means).sum(0), 1e-6)
    return np.asarray(priors / priors.sum(1, keepdims=True), np.float32)


def compute_probabilities(logits: Array) -> Array:
    return compute_softmax(logits, _MIN_LOGIT)


def compute_magnitude(logits: Array) -> Array:
    """Return the rows' mean of the root mean square of `logits` over the classes, with shape (…, 1, 1)."""
    mean_squares = np.einsum("...kn,...kn->...n", logits, logits) / logits.shape[-2]
    return np.asarray(np.sqrt(mean_squares).sum(-1)[..., None, None] / logits.shape[-1] + 1e-6)


def rescale_logits(logits: Array, deviation: float) -> Array:
    """Return `logits`, centered over the classes and scaled so that their magnitude about their mean is `deviation`."""
    logits = _center_classes(logits)
    logits *= deviation / compute_magnitude(logits - logits.mean(-1, keepdims=True))
    return np.asarray(logits)


def _center_classes(values: Array) -> Array:
    return np.asarray(values - values.sum(-2, keepdims=True) / values.shape[-2])
