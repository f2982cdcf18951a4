"""Summary statistics of the labeled rows and of the candidates fitted to them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import Block, to_dense
from s2spark.core.lazy import cached_property
from s2spark.core.objective.families import Family, expand_probabilities

# A relative tolerance, because rows excluded from training make balanced class weights slightly unequal.
_BALANCE_TOLERANCE = 0.01


@dataclass(frozen=True)
class ValidatedRows:
    """A classifier's labeled rows, on which the semi-supervised candidates are cross-validated."""

    features: Matrix
    labels: Array
    folds: Array
    held_out_logits: Array  # the supervised model's held-out logits, as classes × rows


@dataclass(frozen=True)
class Source:
    """All statistics refer to the standardized features z = (x[columns] − center) / scale.

    A *model* is an array of outputs × (1 + columns): the linear predictor at z = 0, then the coefficients.
    """

    family: Family
    feature_count: int
    columns: Array  # the indices of the features that can have a coefficient
    center: Array
    scale: Array
    row_count: int
    effective_count: float  # the effective sample size, (Σw)² / Σw²
    fit_intercept: bool
    # The correlation matrix after `anonymize_covariance`, as in `Covariance`.
    eigenvalues: Array
    eigenvectors: Array
    residual_variance: float
    # The label statistics have an entry per output. Class labels are one-hot encoded.
    label_means: Array
    label_covariances: Array  # the covariances with z, or 0 for a rare feature
    label_variance: float  # the label variance, summed over the outputs
    # The next five fields have an entry per candidate. Index 0 is the baseline: the supervised candidate with
    # the lowest cross-validated error.
    models: Array
    errors: Array  # the cross-validated mean squared errors; for classes, the Brier scores
    ridges: Array  # the diagonal term of a supervised ridge fit's Hessian in z; 0 for other fits
    training_errors: Array  # the mean squared residual of a supervised ridge fit with the linear loss; else 0
    degrees_of_freedom: Array  # the trace of a supervised ridge fit's hat matrix; 0 for other fits
    key_bits: int  # the key length for `compute_row_keys`, or 0 if rows have no keys
    row_keys: Array  # the sorted keys of the labeled rows
    adapts: bool  # false for a supervised model, which unlabeled rows do not change
    refits: bool  # whether s2net paths are fitted per domain and added to the candidates
    # Ridge paths on a spectrum's `FILTERS`, each in two scalings. Empty unless a regression has a spectrum.
    # The shape is paths × ridges × (1 + columns).
    spectral_models: Array = field(default_factory=lambda: np.empty((0, 0, 0)))
    spectral_errors: Array = field(default_factory=lambda: np.empty((0, 0)))
    rows: ValidatedRows | None = None  # set only during a search with few labels, and never saved

    @property
    def has_classes(self) -> bool:
        return self.family.has_classes

    @property
    def has_linear_dependencies(self) -> bool:
        """Whether a direction without variance is a linear dependency, such as one-hot columns that sum to 1."""
        return not self.residual_variance and self.row_count > len(self.columns)

    @property
    def has_balanced_weights(self) -> bool:
        """Whether the labeled rows have unequal weights that give every class the same total."""
        if not self.has_classes or np.isclose(self.effective_count, self.row_count):
            return False
        return bool(np.ptp(self.class_priors) < _BALANCE_TOLERANCE * self.class_priors.mean())

    @property
    def baseline(self) -> Array:
        return self.models[0]

    @property
    def start_models(self) -> Array:
        """The baseline, and the mean of the ridge path, which a change in a few features affects less."""
        path = self.models[self.ridges > 0] if self.ridges.any() else self.models[:1]
        return np.stack([self.baseline, path.mean(0)])

    @property
    def raw_origin(self) -> Array:
        """The value of z at which all raw features are 0."""
        return -self.center / self.scale

    @property
    def class_priors(self) -> Array:
        return expand_probabilities(self.label_means[None])[0]

    @cached_property
    def covariance(self) -> Covariance:
        return Covariance(self.eigenvalues, self.eigenvectors, self.residual_variance)

    @cached_property
    def curvature(self) -> float:
        """The loss's mean second derivative: its Hessian is about this times the covariance."""
        if self.has_classes:
            return max(float(self.errors[0]) / len(self.label_means), 1 / self.effective_count)
        return float(self.family.compute_variance(self.label_means)[0])

    @cached_property
    def noise_variances(self) -> Array:
        """Each candidate's cross-validated squared error, on the scale of the linear predictor."""
        return self.compute_noise_variances(self.errors)

    @cached_property
    def predictor_noise_variance(self) -> float:
        """The variance of the baseline's residuals on the scale of the linear predictor, or 1 for classes."""
        return 1.0 if self.has_classes else self._baseline_noise_variance

    @property
    def _baseline_noise_variance(self) -> float:
        variance = self.noise_variances[0]
        return float(variance if self.family.is_quadratic else np.log1p(variance))

    @cached_property
    def dispersion(self) -> float:
        """The noise variance of a label, divided by the family's variance function."""
        return 1.0 if self.has_classes else float(self.noise_variances[0] * self.curvature)

    @cached_property
    def ridge(self) -> float:
        """The best cross-validated ridge, in units of the covariance."""
        indices = np.flatnonzero(self.ridges)
        best_ridge = (
            self.ridges[indices[self.errors[indices].argmin()]] / self.curvature if len(indices) else 0
        )
        return float(best_ridge or len(self.columns) / self.effective_count or 1)

    @cached_property
    def baseline_label_variance(self) -> float:
        """The value of `compute_label_variance` for the baseline."""
        return self.compute_label_variance(self.baseline)

    def compute_label_variance(self, model: Array) -> float:
        """Return the variance that `model` explains plus the noise, on the scale of the linear predictor."""
        return float(self.covariance.compute_variance(model[0, 1:]) + self._baseline_noise_variance)

    def compute_noise_variances(self, errors: Array) -> Array:
        """Return the mean squared `errors` on the scale of the linear predictor, with a positive lower bound."""
        return np.maximum(errors, 1e-16 * (self.label_variance or 1)) / self.curvature**2

    def compute_coefficient_variances(self, covariance: Covariance, ridge: float) -> Array:
        """Return the coefficients' posterior variances, aligned with the `spectrum` of the features' `covariance`."""
        return self.dispersion / self.curvature / self.effective_count / (covariance.spectrum + ridge)

    def standardize_features(self, features: Matrix) -> Array:
        """Return z (rows × columns) for the raw `features`, as a dense array."""
        return (to_dense(features[:, self.columns]) - self.center) / self.scale

    def standardize_coefficients(self, coefficients: Array) -> Array:
        """Return the coefficients of z (… × columns) for `coefficients` of the raw features (… × features)."""
        return np.asarray(coefficients[..., self.columns] * self.scale)

    def compute_probabilities(self, logits: Array) -> Array:
        """Return a classifier's probabilities (rows × classes) for `logits` (rows × outputs)."""
        return expand_probabilities(self.family.compute_mean(logits.T).T)

    def predict_means(self, model: Array, rows: Block) -> Array:
        """Return the expected labels of `rows` under `model`, as outputs × rows."""
        coefficients, intercepts = self.unstandardize_model(model)
        return self.family.compute_mean(
            (rows.features @ coefficients.T + intercepts).T + rows.get_offsets_or_zeros()
        )

    def standardize_models(self, coefficients: Array, intercepts: Array) -> Array:
        """Return the models (… × outputs × (1 + columns)) that have these coefficients on the raw features."""
        return standardize_models(coefficients, intercepts, self.columns, self.center, self.scale)

    def unstandardize_model(self, model: Array) -> tuple[Array, Array]:
        """Return the coefficients (outputs × features) and the intercepts of `model` on the raw features."""
        coefficients = np.zeros((len(model), self.feature_count))
        coefficients[:, self.columns] = unscaled = model[:, 1:] / self.scale
        intercepts = model[:, 0] - unscaled @ self.center if self.fit_intercept else np.zeros(len(model))
        return coefficients, self.family.center_outputs(intercepts[None])[0]


def compute_predictors(model: Array, rows: Array) -> Array:
    """Return the linear predictors (rows × outputs) of `model` for the standardized `rows`."""
    return np.asarray(rows @ model[:, 1:].T + model[:, 0])


def compute_ridge_statistics(
    covariance: Covariance, label_covariances: Array, label_variance: float, ridges: Array
) -> tuple[Array, Array]:
    """Return the mean squared residual and the degrees of freedom for each of `ridges`, or 0 where it is 0."""
    variances, is_ridge = covariance.eigenvalues, ridges > 0
    shrinkage = variances / (variances + ridges[:, None])
    explained_variances = (covariance.eigenvectors @ label_covariances) ** 2 / variances
    training_errors = label_variance - (shrinkage * (2 - shrinkage)) @ explained_variances
    return np.where(is_ridge, training_errors, 0.0), np.where(is_ridge, shrinkage.sum(1), 0.0)


def standardize_models(
    coefficients: Array, intercepts: Array, columns: Array, center: Array, scale: Array
) -> Array:
    """Return models (… × outputs × (1 + columns)) as in `Source`, from coefficients on the raw features."""
    selected = coefficients[..., columns]
    return np.concatenate([(intercepts + selected @ center)[..., None], selected * scale], axis=-1)
