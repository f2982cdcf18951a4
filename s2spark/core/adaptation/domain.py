"""The statistics and samples of one domain's rows that adaptation reads."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from s2spark.core.adaptation.covariance import MAX_EIGENVECTOR_ELEMENTS, Covariance
from s2spark.core.adaptation.source import Source
from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import Block
from s2spark.core.data.folds import hash_rows
from s2spark.core.data.moments import Moments
from s2spark.core.data.outliers import OutlierBounds
from s2spark.core.lazy import cached_property

SAMPLE_ROWS = 1024  # the maximum size of a domain's row sample
# The maximum sample size in classification, where candidates are fitted to the sample.
CLASS_SAMPLE_ROWS = 4096
LABELED_ROWS = 16384  # the maximum size of a domain's sample of labeled rows
MAX_DENSE_ELEMENTS = 2**24  # the maximum of rows × features to densify


@dataclass(frozen=True)
class Domain:
    """One instrument, site or batch."""

    moments: Moments  # the feature moments of the labeled and unlabeled rows; the label entries are unused
    # A random row sample, used in classification and if `moments` has no scatter.
    sample: Matrix | None = None
    labeled: Block | None = None
    in_source: bool = False  # whether the source was fitted on `labeled` too
    source_row_count: int = 0  # the count of rows that trained the source, whether in `labeled` or not

    @classmethod
    def from_features(cls, features: Matrix, labeled: Block | None = None, in_source: bool = False) -> Domain:
        """Return the domain of the rows `features`, which include those of `labeled`."""
        row_count, feature_count = features.shape
        moments = Moments.from_block(
            Block.from_arrays(features),
            full=feature_count < row_count and feature_count**2 <= MAX_DENSE_ELEMENTS,
            extremes=True,
        )
        source_row_count = len(labeled) if labeled and in_source else 0
        return cls(
            moments, features[sample_row_indices(features, SAMPLE_ROWS)], labeled, in_source, source_row_count
        )

    def find_outlier_bounds(self, labeled: Moments) -> OutlierBounds | None:
        """Return the bounds of the valid rows, or None if no row is corrupt. `labeled` has the source's moments."""
        return None if self.sample is None else OutlierBounds.from_moments(labeled, self.moments, self.sample)


@dataclass(frozen=True)
class StandardizedDomain:
    """A domain in the source's standardized features."""

    source: Source
    domain: Domain
    thread_count: int = 1  # the thread count for adapting to it, which does not affect the result

    def with_labels(self, labeled: Block | None) -> StandardizedDomain:
        return self.with_domain(self.source, replace(self.domain, labeled=labeled))

    def with_domain(self, source: Source, domain: Domain) -> StandardizedDomain:
        """Return a copy that keeps the cached values. The arguments may differ only in labels and row counts."""
        target = copy(self)
        vars(target).update(source=source, domain=domain)
        return target

    def with_distribution(self, center: Array, covariance: Covariance) -> StandardizedDomain:
        """Return a copy with `center` and `covariance` instead of the statistics of its rows."""
        target = copy(self)
        vars(target).update(center=center, covariance=covariance, class_fits={})
        vars(target).pop("pooled_covariance", None)
        return target

    @property
    def count(self) -> int:
        return self.domain.moments.count

    @cached_property
    def center(self) -> Array:
        source = self.source
        if not self.count:
            return np.zeros_like(source.center)
        return (self.domain.moments.center[source.columns] - source.center) / source.scale

    @cached_property
    def variances(self) -> Array:
        return self.domain.moments.variance[self.source.columns] / self.source.scale**2

    @cached_property
    def dense_rows(self) -> Array:
        """A sample of the rows, centered on the domain's mean."""
        sample, feature_count = self.domain.sample, len(self.source.columns)
        if sample is None:
            return np.empty((0, feature_count))
        indices = sample_row_indices(sample, min(SAMPLE_ROWS, MAX_DENSE_ELEMENTS // max(feature_count, 1)))
        return self.source.standardize_features(sample[indices]) - self.center

    @cached_property
    def covariance(self) -> Covariance:
        source, moments, trace = self.source, self.domain.moments, float(self.variances.sum())
        feature_count = len(source.columns)
        if moments.scatter is not None and (
            feature_count**2 <= MAX_EIGENVECTOR_ELEMENTS or not len(self.dense_rows)
        ):
            scatter = moments.scatter[np.ix_(source.columns, source.columns)]
            return Covariance.from_matrix(
                scatter / np.outer(source.scale, moments.weight * source.scale), trace
            )
        if not len(source.eigenvectors) or not len(self.dense_rows):
            return Covariance.from_eigenpairs(np.empty(0), np.empty((0, feature_count)), trace)
        factor = self.dense_rows / np.sqrt(len(self.dense_rows))
        return Covariance.from_factor(factor, float((factor**2).sum()))

    @cached_property
    def pooled_covariance(self) -> Covariance:
        """The mean of the source's covariance and the domain's, weighted by their row counts."""
        # Capping `weight` at 0.5 preserves the source's low-variance directions.
        weight = min(self.count / (self.count + self.source.effective_count), 0.5)
        return self.source.covariance.add_weighted(self.covariance, 1 - weight, weight)

    @cached_property
    def class_fits(self) -> dict[tuple[bool, bool], Any]:
        """The `ClassFits` that `ClassEnsemble` has computed. They do not depend on the domain's labels."""
        return {}

    @property
    def sampling_variance(self) -> float:
        """The variance of the difference between the two means without a shift, relative to a row's variance."""
        return 1 / self.source.effective_count + 1 / max(self.count, 1)

    def compute_mahalanobis_square(self, ridge: float) -> float:
        """Return the rows' mean squared Mahalanobis distance from their mean, by the source's covariance + `ridge`."""
        reference = self.source.covariance
        projected_variances = self.covariance.compute_variance(reference.eigenvectors)
        residual_trace = (
            max(self.covariance.trace - projected_variances.sum(), 0) if reference.residual_dimension else 0
        )
        return float(np.append(projected_variances, residual_trace) @ (1 / (reference.spectrum + ridge)))

    def compute_mean_square(self, model: Array) -> float:
        """Return the mean square of the linear predictors of `model`, summed over the outputs."""
        return float((self.predict_mean(model) ** 2 + self.covariance.compute_variance(model[:, 1:])).sum())

    def predict_mean(self, models: Array) -> Array:
        """Return the mean linear predictors of `models` on the domain."""
        return models[..., 0] + models[..., 1:] @ self.center


def sample_row_indices(features: Matrix, max_rows: int, labels: Array | None = None) -> Array:
    """Return the indices of at most `max_rows` pseudo-random rows, independent of row order."""
    row_count = features.shape[0]
    if row_count <= max_rows:
        return np.arange(row_count)
    order = np.lexsort([np.zeros(row_count) if labels is None else labels, hash_rows(features, 0)])
    return order[np.linspace(0, row_count - 1, max(max_rows, 1)).astype(int)]
