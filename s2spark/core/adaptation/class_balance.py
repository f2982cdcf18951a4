"""Separate the effect of class-balancing weights from a shift of a domain.

The source's mean is weighted. If the weights balance the classes, it differs even from the mean of the same rows.
"""

from __future__ import annotations

import numpy as np

from s2spark.core.adaptation.source import Source
from s2spark.core.arrays import Array

_RIDGE = 0.01  # relative to a feature's variance
_STEP_COUNT = 200


def compute_balancing_shift(source: Source, mean_shift: Array) -> Array:
    """Return the component of the standardized `mean_shift` that class-balancing weights on `source` explain.

    The unweighted class frequencies f are not saved, but Σ prior² / f is at most the ratio of the row count to the
    effective count. The result is 0 unless `source.has_balanced_weights`.
    """
    if not source.has_balanced_weights:
        return np.zeros_like(mean_shift)
    priors, covariances = source.class_priors, source.label_covariances
    class_covariances = np.vstack([-covariances, covariances]) if len(covariances) == 1 else covariances
    class_means = class_covariances / priors[:, None]
    whitened_means = source.covariance.solve(class_means, _RIDGE)
    # The class means sum to 0, so the frequency changes of least norm do too.
    changes = np.linalg.lstsq(whitened_means @ class_means.T, whitened_means @ mean_shift, rcond=1e-9)[0]
    steps = np.linspace(0, 1, _STEP_COUNT + 1)
    frequencies = np.maximum(priors + np.outer(steps, changes), 1e-12)
    is_feasible = (priors**2 / frequencies).sum(1) <= source.row_count / source.effective_count
    return steps[is_feasible].max(initial=0) * changes @ class_means
