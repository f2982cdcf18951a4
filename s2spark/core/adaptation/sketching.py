"""Add a batch of labels to a domain's history, once they have trained its model."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from s2spark.core.adaptation.bayesian_update import DomainLabels, Posterior
from s2spark.core.adaptation.history import MAX_SKETCH_ROWS, MIN_SKETCHED_SAMPLES, LabelHistory, Sketch
from s2spark.core.arrays import Array
from s2spark.core.data.folds import compute_checksum
from s2spark.core.data.row_keys import compute_row_keys

# The IRLS weights have this minimum, so that a row with a probability near 1 still constrains the model.
_MIN_CLASS_CURVATURE = 0.05


def extend_history(history: LabelHistory, labels: DomainLabels, posterior: Posterior) -> LabelHistory:
    """Return `history`, which has a `prior_mean`, with `labels` added."""
    is_sketched = not labels.target.domain.in_source and (
        history.sketched_count > 0 or labels.sample_count >= MIN_SKETCHED_SAMPLES
    )
    history = replace(
        _add_keys(history, labels, posterior),
        sample_count=history.sample_count + labels.sample_count,
        sketched_count=history.sketched_count + labels.sample_count if is_sketched else 0,
    )
    if not is_sketched:
        # A sketch would disclose the rows, so the fitted model becomes the prior mean.
        return replace(history, sketch=Sketch(), prior_mean=np.empty((0, 0)))
    change = posterior.model - history.prior_mean
    sketch = history.sketch.append(_linearize_loss(labels, posterior).shift_prior(-change))
    max_rows = min(history.sample_count // 2, MAX_SKETCH_ROWS)
    return replace(history, sketch=sketch.compress(labels.coefficient_prior, change, max_rows))


def _linearize_loss(labels: DomainLabels, posterior: Posterior) -> Sketch:
    """Return the rows as least-squares observations about the posterior mean, as in a step of IRLS."""
    family = labels.target.source.family
    means = family.compute_mean(labels.predict(posterior.model).T).T
    curvatures = family.compute_variance(means).sum(1, keepdims=True) / max(family.outputs - 1, 1)
    curvatures = np.maximum(curvatures, _MIN_CLASS_CURVATURE if family.has_classes else 1e-12)
    root_weights = np.sqrt(posterior.weights[:, None] * curvatures)
    design = np.insert(mask_rare_values(labels.rows), 0, 1, axis=1)
    return Sketch(
        root_weights * design,
        root_weights * (labels.values - means) / curvatures,
        labels.sample_count - len(design),
    )


def mask_rare_values(rows: Array) -> Array:
    """Return `rows` with each feature set to its mean where only one or two of many rows differ from the median."""
    differing_counts = np.count_nonzero(rows != np.sort(rows, axis=0)[len(rows) // 2], axis=0)
    is_rare = differing_counts < min(MIN_SKETCHED_SAMPLES, len(rows) / 2)
    return np.where(is_rare, rows.mean(0), rows)


def _add_keys(history: LabelHistory, labels: DomainLabels, posterior: Posterior) -> LabelHistory:
    """Return `history` with the row keys and the checksum of `labels`, where they disclose no row."""
    key_bits, rows, keys = labels.target.source.key_bits, labels.block, np.empty(0, np.uint32)
    if key_bits:
        # Down-weighted outliers get no key, so that a row with a corrected label is not detected as a duplicate.
        rows = rows.take(posterior.weights == labels.weights)
        keys = compute_row_keys(rows.features, key_bits)
    elif labels.sample_count < MIN_SKETCHED_SAMPLES:
        # A checksum of so few rows could be inverted by brute force.
        return history
    return history.add_keys(keys, np.array([compute_checksum(rows)], np.uint32))
