"""A bounded sample of a domain's rows, and the classifiers that are fitted to it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from s2spark.core.adaptation.class_candidates import estimate_priors
from s2spark.core.adaptation.domain import (
    CLASS_SAMPLE_ROWS,
    MAX_DENSE_ELEMENTS,
    StandardizedDomain,
    sample_row_indices,
)
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import select_columns, to_dense
from s2spark.core.data.folds import hash_rows
from s2spark.core.lazy import cached_property

MAX_VALIDATED_ROWS = 1024  # above this label count, unshifted unlabeled rows reduce the error negligibly
_MAX_COMPONENTS = 1024  # the maximum rank of the sample, which bounds the cost of its decomposition
_MAX_LOGIT_ELEMENTS = 2**17  # the maximum of classes × sampled rows
_MIN_ROWS, _MIN_ROWS_PER_CLASS = 16, 3
_ABSENT_CLASS_LOGIT = -30.0


@dataclass(frozen=True)
class ClassSample:
    """A row sample. Its models have the layout of `Source.models`, with one output for each of `classes`.

    They omit `log_priors`, so that scaling one toward 0 gives the source's class frequencies.
    """

    target: StandardizedDomain
    features: Matrix  # the sampled rows, sorted by hash so that their order is independent of partitioning
    classes: Array  # the indices of the classes that have at least one labeled row
    dense_columns: Array  # the indices into `Source.columns` of the features that new classifiers use

    @classmethod
    def from_target(cls, target: StandardizedDomain) -> ClassSample | None:
        """Return the sample, or None if it is too small or the source does not adapt."""
        source, features = target.source, target.domain.sample
        if features is None or not (source.adapts and source.fit_intercept and source.columns.size):
            return None
        classes = np.flatnonzero(source.class_priors > 0)
        max_rows = CLASS_SAMPLE_ROWS if len(source.columns) <= _MAX_COMPONENTS else _MAX_COMPONENTS
        features = features[sample_row_indices(features, min(max_rows, _MAX_LOGIT_ELEMENTS // len(classes)))]
        features = features[np.argsort(hash_rows(features, 0), kind="stable")]
        source_features = select_columns(features, source.columns)
        nonzero_counts = (
            np.diff(source_features.tocsc().indptr)
            if sparse.issparse(source_features)
            else np.count_nonzero(source_features, axis=0)
        )
        max_columns = MAX_DENSE_ELEMENTS // (features.shape[0] + MAX_VALIDATED_ROWS)
        sample = cls(
            target, features, classes, np.sort(np.argsort(-nonzero_counts, kind="stable")[:max_columns])
        )
        is_large_enough = features.shape[0] >= max(_MIN_ROWS, _MIN_ROWS_PER_CLASS * len(classes))
        return sample if is_large_enough and np.ptp(sample.dense_rows, axis=0).any() else None

    @cached_property
    def class_counts(self) -> Array:
        """The source's label count for each of `classes`, and at least 1, as classes × 1."""
        source = self.target.source
        return np.maximum(source.effective_count * source.class_priors[self.classes, None], 1)

    @cached_property
    def log_priors(self) -> Array:
        log_priors = np.log(estimate_priors(self.class_counts[None])[0])
        return np.asarray(log_priors - log_priors.mean())

    @cached_property
    def _source_columns(self) -> Matrix:
        return select_columns(self.features, self.target.source.columns)

    @cached_property
    def dense_rows(self) -> Array:
        """The standardized `dense_columns` of the sample."""
        return self.densify_rows(self.features)

    def densify_rows(self, features: Matrix) -> Array:
        """Return the standardized `dense_columns` of raw `features`."""
        source, columns = self.target.source, self.dense_columns
        rows = to_dense(select_columns(features, source.columns[columns])) - source.center[columns]
        rows /= source.scale[columns]
        return np.asarray(rows)

    def predict_logits(self, models: Array, features: Matrix | None = None) -> Array:
        """Return the logits of `models` on raw `features`, by default the sample's, with rows on the last axis."""
        source, flat = self.target.source, models.reshape(-1, models.shape[-1])
        coefficients = flat[:, 1:] / source.scale
        rows = self._source_columns if features is None else select_columns(features, source.columns)
        logits = np.ascontiguousarray(coefficients @ rows.T)
        logits += (flat[:, 0] - coefficients @ source.center)[:, None]
        return np.asarray(logits).reshape(*models.shape[:-1], -1)

    def predict_classes(self, models: Array) -> Array:
        """Return the index into `classes` that each of `models` predicts for each row of the sample."""
        return np.asarray((self.predict_logits(models) + self.log_priors).argmax(-2))

    def build_held_out(self, labels: Array, logits: Array) -> HeldOut:
        """Return the `labels` of equally weighted rows, with the probabilities of `logits` (`classes` × rows)."""
        source = self.target.source
        probabilities = np.zeros((len(labels), len(source.class_priors)))
        probabilities[:, self.classes] = special.softmax((logits + self.log_priors).T, axis=1)
        return HeldOut(labels, probabilities[:, -source.family.outputs :], np.ones(len(labels)))

    def expand_outputs(self, models: Array) -> Array:
        """Return the family's models (… × outputs × (1 + columns)) with one centered output for each of `classes`."""
        is_binary = models.shape[-2] == 1
        models = (
            np.concatenate([np.zeros_like(models), models], axis=-2)
            if is_binary
            else models[..., self.classes, :]
        )
        models = models - models.mean(-2, keepdims=True)
        models[..., :1] -= self.log_priors
        return np.asarray(models)

    def contract_outputs(self, models: Array) -> Array:
        """Return `models` with the family's outputs."""
        baseline, models = self.target.source.baseline, models.copy()
        models[..., :1] += self.log_priors
        if len(baseline) == 1:
            return np.diff(models, axis=-2)
        contracted = np.zeros((*models.shape[:-2], *baseline.shape))
        contracted[..., 0] = _ABSENT_CLASS_LOGIT
        contracted[..., self.classes, :] = models
        return contracted
