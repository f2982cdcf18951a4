"""The losses ℓ(y, η). Each family is one class, and other code uses only the `Family` interface.

Linear predictors η, their means and the targets y have shape (…, outputs, rows).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from s2spark.core.arrays import Array
from s2spark.core.data.moments import Moments
from s2spark.core.solvers.coupled import build_coupled_hessian
from s2spark.core.solvers.psd import Hessian, build_gram

MAX_CLASSES = 1000
_MIN_CLASS_PRIOR = 1e-15  # the prior probability of a class that has no rows
_MAX_PREDICTOR = 100.0  # the upper clip of η, so that a large trial step does not overflow e^η


@dataclass(frozen=True)
class Family(ABC):
    outputs: int = 1

    name: ClassVar[str]  # the value of the `family` Param, which is also saved
    link: ClassVar[str]  # the name of the link function, as in Spark and R
    prediction_description: ClassVar[str] = "a number"  # the report's term for a prediction
    label_rule: ClassVar[str] = ""  # the description of a valid label, for error messages
    label_hint: ClassVar[str] = ""  # the remedy for an invalid label, for error messages
    min_label: ClassVar[float] = -np.inf
    is_quadratic: ClassVar[bool] = False
    has_classes: ClassVar[bool] = False
    has_counts: ClassVar[bool] = False  # whether intervals, metrics and outlier tests treat labels as counts
    takes_offsets: ClassVar[bool] = False  # whether rows may have an offset in the linear predictor
    moments_suffice: ClassVar[bool] = False  # whether the label's moments determine the null model
    max_curvature: ClassVar[float | None] = None  # the upper bound of ∂²ℓ/∂η², or None if it is unbounded

    @abstractmethod
    def evaluate(self, targets: Array, predictors: Array) -> tuple[Array, Array]:
        """Return each output's non-negative term of ℓ, and ∂ℓ/∂η."""

    @abstractmethod
    def compute_mean(self, predictors: Array) -> Array:
        """Return the expected target: the inverse link of `predictors`."""

    @abstractmethod
    def apply_link(self, means: Array) -> Array:
        """Return the linear predictors whose expected targets are `means`."""

    @abstractmethod
    def compute_variance(self, means: Array) -> Array:
        """Return the diagonal of ∂²ℓ/∂η²."""

    def is_valid_label(self, labels: Array) -> Array:
        return labels >= self.min_label

    def resolve_classes(self, class_count: int) -> Family:
        """Return the family to fit when the labels have `class_count` classes."""
        return self

    def describe_missing_rows(self, labeled: Moments) -> str | None:
        """Return a description of the rows that `labeled` needs for a null model to exist, or None."""
        return None

    def encode_targets(self, labels: Array) -> Array:
        return labels[None]

    def compute_curvature(self, means: Array) -> Array:
        """Return ∂²ℓ/∂η², with shape (…, outputs, outputs, rows)."""
        return self.compute_variance(means)[..., None, :]

    def compute_hessian(self, rows: Array, column_outputs: Array, weights: Array, means: Array) -> Hessian:
        """Return the Hessian of Σ weights · ℓ, overwriting `rows`, whose column j is for column_outputs[j]."""
        rows *= np.sqrt(weights * self.compute_variance(means[0]))[:, None]
        return build_gram(rows)

    def center_outputs(self, values: Array) -> Array:
        """Return the canonical form of `values` (fits, outputs, …) among those that give the same means."""
        return values


class Gaussian(Family):
    """The squared loss, (y − η)² / 2."""

    name, link = "gaussian", "identity"
    is_quadratic, moments_suffice, max_curvature = True, True, 1.0

    def evaluate(self, targets: Array, predictors: Array) -> tuple[Array, Array]:
        residuals = predictors - targets
        return residuals**2 / 2, residuals

    def compute_mean(self, predictors: Array) -> Array:
        return predictors

    def apply_link(self, means: Array) -> Array:
        return means

    def compute_variance(self, means: Array) -> Array:
        return np.ones_like(means)


class _ClassificationFamily(Family):
    label_rule = f"a class number from 0 to {MAX_CLASSES - 1}"
    label_hint = "Number the classes from 0, as StringIndexer does, and give unlabeled rows null."
    min_label, has_classes = 0.0, True

    def is_valid_label(self, labels: Array) -> Array:
        return super().is_valid_label(labels) & (labels < MAX_CLASSES) & (labels == np.rint(labels))

    def resolve_classes(self, class_count: int) -> Family:
        return Multinomial(class_count) if class_count > 2 else Binomial()

    def compute_variance(self, means: Array) -> Array:
        return means * (1 - means)


class Binomial(_ClassificationFamily):
    """The logistic loss, log(1 + e^η) − yη."""

    name, link = "binomial", "logit"
    moments_suffice, max_curvature = True, 0.25

    def evaluate(self, targets: Array, predictors: Array) -> tuple[Array, Array]:
        values = np.maximum(predictors, 0) - targets * predictors
        values += np.log1p(np.exp(-np.abs(predictors)))
        return values, self.compute_mean(predictors) - targets

    def compute_mean(self, predictors: Array) -> Array:
        # NumPy's exp is vectorized, which makes this several times faster than scipy.special.expit.
        return 1 / (1 + np.exp(np.minimum(-predictors, 700 if predictors.dtype == float else 80)))

    def apply_link(self, means: Array) -> Array:
        return special.logit(means)

    def describe_missing_rows(self, labeled: Moments) -> str | None:
        return None if 0 < labeled.label_mean < 1 else f"of class {1 - labeled.label_mean:.0f}"


class Multinomial(_ClassificationFamily):
    """The cross-entropy loss, log Σ e^η − yᵀη, for a one-hot y."""

    name, link = "multinomial", "logit"
    max_curvature = 0.5

    def evaluate(self, targets: Array, predictors: Array) -> tuple[Array, Array]:
        deficits = predictors.max(-2, keepdims=True) - predictors
        means = np.exp(-deficits)
        totals = means.sum(-2, keepdims=True)
        means /= totals
        return targets * (deficits + np.log(totals)), means - targets

    def compute_mean(self, predictors: Array) -> Array:
        return special.softmax(predictors, axis=-2)

    def apply_link(self, means: Array) -> Array:
        return np.log(np.maximum(means, _MIN_CLASS_PRIOR))

    def encode_targets(self, labels: Array) -> Array:
        return (labels == np.arange(self.outputs)[:, None]).astype(float)

    def compute_curvature(self, means: Array) -> Array:
        differences = np.eye(self.outputs)[:, :, None] - means[..., None, :, :]
        return means[..., None, :] * differences

    def compute_hessian(self, rows: Array, column_outputs: Array, weights: Array, means: Array) -> Hessian:
        rows *= np.sqrt(weights * means)[column_outputs].T
        return build_coupled_hessian(rows, column_outputs, np.sqrt(means))

    def center_outputs(self, values: Array) -> Array:
        return values - values.mean(1, keepdims=True)


class Poisson(Family):
    """The Poisson loss, e^η − yη, minus its minimum over η."""

    name, link, prediction_description = "poisson", "log", "a count"
    label_rule, label_hint = "a count of 0 or more", 'Give unlabeled rows null, or use family="gaussian".'
    min_label, has_counts, takes_offsets = 0.0, True, True

    def evaluate(self, targets: Array, predictors: Array) -> tuple[Array, Array]:
        predictors = np.minimum(predictors, _MAX_PREDICTOR)
        means, log_ratios = np.exp(predictors), predictors - np.log(np.where(targets > 0, targets, 1))
        # `expm1` avoids the catastrophic cancellation of the direct formula for counts in the thousands.
        return np.where(targets > 0, targets * (np.expm1(log_ratios) - log_ratios), means), means - targets

    def compute_mean(self, predictors: Array) -> Array:
        return np.exp(np.minimum(predictors, _MAX_PREDICTOR))

    def apply_link(self, means: Array) -> Array:
        return np.log(means)

    def compute_variance(self, means: Array) -> Array:
        return means

    def describe_missing_rows(self, labeled: Moments) -> str | None:
        return None if labeled.label_mean > 0 else "with a count above 0"


# Listing a family here adds it to the `family` Params and to the saved format.
REGRESSION_FAMILIES: dict[str, Family] = {family.name: family for family in [Gaussian(), Poisson()]}
OFFSET_FAMILY_SETTINGS = " or ".join(
    f'family="{name}"' for name, family in REGRESSION_FAMILIES.items() if family.takes_offsets
)


def expand_probabilities(means: Array) -> Array:
    """Return rows × classes from a classifier's `means` (rows × outputs, so one column if binary)."""
    return np.hstack([1 - means, means]) if means.shape[1] == 1 else means
