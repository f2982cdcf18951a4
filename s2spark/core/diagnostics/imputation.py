"""The error that imputed values add to a row's linear predictors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import to_dense

MAX_IMPUTATION_RANK = 64


@dataclass(frozen=True)
class ImputationModel:
    """The distribution of the values that were missing: each domain's mean, and the source's covariance."""

    columns: Array  # the feature indices, as in `Source.columns`
    scale: Array
    covariance: Covariance  # the covariance of the standardized features
    means: Array  # domains × columns, in the features' own units
    reference_errors: Array  # each domain's error without imputation, on the scale of the linear predictor

    def compute_errors(
        self, features: Matrix, is_imputed: Matrix, coefficients: Array, domain_indices: Array
    ) -> Array:
        """Return each row's root mean squared error from imputation, over all outputs.

        `is_imputed` is a sparse mask like `features`, and `domain_indices` indexes `coefficients` for each row.
        """
        errors, row_indices = np.zeros(len(domain_indices)), np.flatnonzero(np.diff(is_imputed.indptr))
        mask = to_dense(is_imputed[row_indices])[:, self.columns] != 0
        differences = (
            self.means[domain_indices[row_indices]] - to_dense(features[row_indices])[:, self.columns]
        )
        for output in range(coefficients.shape[1]):
            row_coefficients = coefficients[domain_indices[row_indices], output][:, self.columns]
            imputed_coefficients = np.where(mask, row_coefficients, 0)
            errors[row_indices] += (
                self.covariance.compute_variance(imputed_coefficients * self.scale)
                + (imputed_coefficients * differences).sum(1) ** 2
            )
        return np.sqrt(errors / coefficients.shape[1])

    def compute_novelty(self, errors: Array, domain_indices: Array) -> Array:
        """Return a novelty below 2, which exceeds 1 where `errors` exceed the domain's `reference_errors`."""
        totals: Array = errors + self.reference_errors[domain_indices]
        return 2 * errors / totals.clip(1e-300)
