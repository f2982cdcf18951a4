"""A linear sketch of a domain's labeled rows, from which `adapt` continues training. It stores none of the rows.

The sketch consists of orthonormal linear combinations of the rows and of their labels. Under a linear model those
are observations like the rows themselves, but there are at most half as many, so the rows cannot be solved for.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.adaptation.gaussian_summary import GaussianSummary
from s2spark.core.arrays import Array

MIN_SKETCHED_SAMPLES = 3
MAX_SKETCH_ROWS = 64
_MAX_KEYS = 4096


def _create_empty_keys() -> Array:
    return np.empty(0, np.uint32)


def _create_empty_matrix() -> Array:
    return np.empty((0, 0))


@dataclass(frozen=True)
class Sketch:
    """Observations residuals ≈ design · (model − prior mean)ᵀ, each with the noise of one label."""

    design: Array = field(default_factory=_create_empty_matrix)  # observations × (1 + standardized features)
    residuals: Array = field(default_factory=_create_empty_matrix)  # observations × outputs
    # The count of observations dropped by `compress`, still used to estimate the noise.
    discarded_count: float = 0.0
    discarded_squares: float = 0.0  # the sum of the dropped observations' squared residuals

    @classmethod
    def from_summary(cls, summary: GaussianSummary, weight: float, output_count: int) -> Sketch:
        """Return a sketch with the mean and covariance of `summary`, a total `weight`, and residuals of 0."""
        design = np.vstack(
            [np.append(1, summary.center), np.pad(summary.covariance.factor, [(0, 0), (1, 0)])]
        )
        return cls(np.sqrt(weight) * design, np.zeros((len(design), output_count)))

    @property
    def count(self) -> float:
        return len(self.design) + self.discarded_count

    def append(self, other: Sketch) -> Sketch:
        if not len(self.design):
            return other
        return Sketch(
            np.vstack([self.design, other.design]),
            np.vstack([self.residuals, other.residuals]),
            self.discarded_count + other.discarded_count,
            self.discarded_squares + other.discarded_squares,
        )

    def shift_prior(self, step: Array) -> Sketch:
        """Return the same observations, relative to the prior mean plus `step`, which has the shape of a model."""
        return replace(self, residuals=self.residuals - self.design @ step.T)

    def remove_mean(self) -> Sketch:
        """Return the contrasts between the observations, which an offset does not change."""
        direction = self._get_mean_direction()
        design: Array = self.design - np.outer(direction, direction @ self.design)
        residuals: Array = self.residuals - np.outer(direction, direction @ self.residuals)
        design[:, 0] = 0
        return replace(self, design=design, residuals=residuals, discarded_count=self.discarded_count - 1)

    def compress(self, prior: Covariance, change: Array, max_rows: int) -> Sketch:
        """Return the mean and the contrasts that vary most under `prior`, a covariance of the coefficients.

        `change` is the fitted model minus the prior mean. The result has at most `max_rows` observations.
        """
        contrasts = self.remove_mean().design[:, 1:]
        whitened = prior.scale_vectors(contrasts, np.sqrt(prior.spectrum))
        leading_eigenvectors = Covariance.from_factor(whitened.T, 0.0).eigenvectors[: max(max_rows - 1, 0)]
        basis = np.vstack([self._get_mean_direction(), leading_eigenvectors])
        fit_residuals = self.shift_prior(change).residuals
        return Sketch(
            basis @ self.design,
            basis @ self.residuals,
            self.count - len(basis),
            self.discarded_squares
            + max(float((fit_residuals**2).sum() - ((basis @ fit_residuals) ** 2).sum()), 0),
        )

    def truncate(self, max_rows: int) -> Sketch:
        """Return the first `max_rows` observations of a compressed sketch, which are the most informative."""
        return replace(self, design=self.design[:max_rows].copy(), residuals=self.residuals[:max_rows])

    def _get_mean_direction(self) -> Array:
        return np.asarray(self.design[:, 0] / (np.linalg.norm(self.design[:, 0]) or 1))


@dataclass(frozen=True)
class LabelHistory:
    """The labels that a domain's model has been trained on."""

    sample_count: int = 0
    sketch: Sketch = field(default_factory=Sketch)
    sketched_count: int = 0  # the count of samples whose rows are combined into `sketch`
    # The coefficients of the prior mean, or an empty matrix if it equals the domain's model.
    prior_mean: Array = field(default_factory=_create_empty_matrix)
    prior_row_count: int = 0  # the count of rows that `prior_mean` was adapted to
    # The labeled rows' keys from `compute_row_keys`, oldest first.
    keys: Array = field(default_factory=_create_empty_keys)
    # The keys of the labeled rows that precede a change of instrument.
    obsolete_keys: Array = field(default_factory=_create_empty_keys)
    # The `compute_checksum` value of each labeled batch.
    checksums: Array = field(default_factory=_create_empty_keys)
    standard_count: int = 0  # the count of transfer standards that last calibrated the model
    # The row keys of all transfer standards used so far, oldest first.
    standard_keys: Array = field(default_factory=_create_empty_keys)

    @property
    def is_calibrated(self) -> bool:
        """Whether labels or transfer standards have trained the model."""
        return bool(self.sample_count or self.standard_count)

    def add_standards(self, standard_count: int, keys: Array) -> LabelHistory:
        """Return the history after a calibration by `standard_count` standards with the row `keys`.

        Later unlabeled rows are not averaged into its prior mean.
        """
        keys = np.append(self.standard_keys, np.setdiff1d(keys, self.standard_keys))[-_MAX_KEYS:]
        return replace(self, standard_count=standard_count, standard_keys=keys, prior_row_count=0)

    def add_keys(self, keys: Array, checksums: Array) -> LabelHistory:
        """Return the history with the row `keys` and the batch `checksums` appended, and the oldest ones dropped."""
        return replace(
            self,
            keys=np.append(self.keys, keys)[-max(_MAX_KEYS, len(keys)) :],
            checksums=np.append(self.checksums, checksums)[-_MAX_KEYS:],
        )

    def replace_prior(self, prior_mean: Array) -> LabelHistory:
        """Return the same labels with a `prior_mean` that later rows are not averaged into."""
        sketch = (
            self.sketch.shift_prior(prior_mean - self.prior_mean) if len(self.sketch.design) else self.sketch
        )
        return replace(self, sketch=sketch, prior_mean=prior_mean, prior_row_count=0)

    def restart(self) -> LabelHistory:
        """Return the history after a change of instrument."""
        obsolete_keys = np.append(self.obsolete_keys, self.keys)[-_MAX_KEYS:]
        return LabelHistory(obsolete_keys=obsolete_keys, standard_keys=self.standard_keys)

    def discard_labels(self) -> LabelHistory:
        """Return the history without its labels, but with its transfer standards."""
        return replace(self.restart(), obsolete_keys=self.obsolete_keys, standard_count=self.standard_count)
