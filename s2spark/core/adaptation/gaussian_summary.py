"""The anonymized mean and covariance of a domain's rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.adaptation.anonymization import (
    MIN_SAMPLES,
    MIN_SAMPLES_FOR_MEAN,
    anonymize_covariance,
    find_rare_features,
)
from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.source import Source
from s2spark.core.arrays import Array
from s2spark.core.data.folds import hash_rows


@dataclass(frozen=True)
class GaussianSummary:
    """The count, mean and covariance of a set of rows, in the source's standardized features."""

    count: int
    center: Array
    covariance: Covariance

    @classmethod
    def from_target(
        cls, target: StandardizedDomain, replicate_count: float, max_rank: int
    ) -> GaussianSummary:
        """Return the anonymized summary of the rows of `target`, which is empty if they are too few."""
        moments, sample = target.domain.moments, target.domain.sample
        sample_count = moments.count / replicate_count
        if sample is not None and sample.shape[0] == moments.count:
            sample_count = min(sample_count, len(np.unique(hash_rows(sample, 0))))
        if sample_count < MIN_SAMPLES_FOR_MEAN:
            return cls.create_empty()
        covariance = target.source.covariance
        if sample_count >= MIN_SAMPLES:
            is_rare = find_rare_features(moments)[target.source.columns]
            covariance = anonymize_covariance(target.covariance, is_rare, sample_count)
        return cls(target.count, target.center, covariance.truncate(max_rank))

    def replace_source(self, source: Source) -> Source:
        """Return `source` with the mean, the covariance and the count of these rows instead of the labeled rows'.

        These rows have no labels, so the label covariances are 0.
        """
        center = source.center + source.scale * self.center
        return replace(
            source,
            center=center,
            effective_count=self.count,
            label_covariances=np.zeros_like(source.label_covariances),
            **vars(self.covariance),
        )

    @classmethod
    def create_empty(cls) -> GaussianSummary:
        return cls(0, np.empty(0), Covariance(np.empty(0), np.empty((0, 0))))
