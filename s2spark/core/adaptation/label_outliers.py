"""Detect a domain's labels that are too far from every prior model to be valid."""

from __future__ import annotations

import numpy as np

from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.arrays import Array
from s2spark.core.data.outliers import SENTINEL_VALUES

_OUTLIER_DEVIATIONS = 10  # the outlier threshold, in standard deviations of the source's labels


def find_outlying_labels(target: StandardizedDomain, models: list[Array], is_intercept_known: bool) -> Array:
    """Return a mask of the labeled rows of `target` that are far from all `models` and from the other labels.

    A single label is an outlier only if `is_intercept_known`, because it may otherwise indicate a large offset.
    """
    source, rows = target.source, target.domain.labeled
    assert rows is not None
    if source.has_classes or not source.label_variance:
        return np.zeros(len(rows), bool)
    means = np.concatenate([source.predict_means(model, rows) for model in models])
    residuals = (rows.labels - means) / np.sqrt(source.label_variance)
    deviations = abs(residuals - np.median(residuals, axis=1, keepdims=True))
    scale = np.maximum(1, np.median(deviations, axis=1, keepdims=True)) if len(rows) > 2 else 1
    is_isolated = (
        (deviations > _OUTLIER_DEVIATIONS * scale / 2).all(0) if len(rows) > 1 else is_intercept_known
    )
    is_distant = (abs(residuals) > _OUTLIER_DEVIATIONS).all(0)
    return np.asarray(is_distant & (is_isolated | np.isin(rows.labels, SENTINEL_VALUES)))
