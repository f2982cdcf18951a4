"""The summary statistics, novelty model and errors that a model saves for each domain."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.adaptation import AdaptedModel, Domain, Source
from s2spark.core.adaptation.anonymization import MIN_SAMPLES_FOR_MEAN
from s2spark.core.adaptation.covariance import MAX_EIGENVECTOR_ELEMENTS
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.gaussian_summary import GaussianSummary
from s2spark.core.adaptation.history import LabelHistory
from s2spark.core.adaptation.update import SUFFICIENT_ROWS, Update
from s2spark.core.arrays import Matrix
from s2spark.core.data.folds import hash_rows
from s2spark.core.data.moments import Moments
from s2spark.core.data.unlabeled_replicates import estimate_replicate_count
from s2spark.core.diagnostics.domain_errors import estimate_domain_errors, update_errors
from s2spark.core.diagnostics.errors import Errors
from s2spark.core.diagnostics.novelty import NoveltyModel, NoveltyScaler
from s2spark.core.diagnostics.novelty_thresholds import fit_domain_novelty, fit_source_novelty

_MAX_ELEMENTS = 2**22  # the maximum element count of all domains' eigenvectors


def estimate_profile_bytes(feature_count: int, domain_count: int) -> int:
    """Return the approximate size in bytes of one profile, for `feature_count` features and `domain_count` domains."""
    return 8 * (
        3 * feature_count + 2 * min(_MAX_ELEMENTS // domain_count, feature_count**2, MAX_EIGENVECTOR_ELEMENTS)
    )


@dataclass(frozen=True)
class Profile(GaussianSummary):
    """A domain's mean and covariance, and its diagnostics. With too few rows, the source's moments are used."""

    replicate_count: float  # the mean replicate count of a row's sample
    history: LabelHistory
    novelty_model: NoveltyModel
    errors: Errors

    def get_domain_summary(self) -> GaussianSummary:
        """Return the mean and covariance, or an empty summary if they are the source's."""
        if not self.center.any():
            return GaussianSummary.create_empty()
        return GaussianSummary(self.count, self.center, self.covariance)


@dataclass(frozen=True)
class Reference:
    """The source's profile, and the scaling that all domains' novelty models share."""

    scaler: NoveltyScaler
    profile: Profile

    @classmethod
    def from_source(
        cls, source: Source, labeled: Moments, sample: Matrix, errors: Errors | None
    ) -> Reference:
        errors = errors or Errors.create_unknown()
        scaler, novelty_model = fit_source_novelty(labeled, sample)
        summary = source.row_count, np.zeros_like(source.center), source.covariance
        replicate_count = estimate_replicate_count(sample, source.row_count)
        return cls(scaler, Profile(*summary, replicate_count, LabelHistory(), novelty_model, errors))

    def build_profile(
        self,
        target: StandardizedDomain,
        row_profile: Profile,
        adapted: AdaptedModel,
        domain_count: int,
        earlier_profile: Profile | None = None,
        update: Update | None = None,
    ) -> Profile:
        """Return the profile of `target`: `row_profile`, from `summarize_rows`, with the errors of `adapted`.

        `update` compares its rows with those of `earlier_profile`.
        """
        if not target.count:
            return self.profile
        max_rank = _get_max_rank(target, domain_count)
        is_continued = earlier_profile is not None and adapted.retention > 0.5
        if (
            earlier_profile
            and is_continued
            and target.count < min(earlier_profile.get_domain_summary().count, SUFFICIENT_ROWS)
        ):
            profile = earlier_profile
        else:
            profile = row_profile
        if earlier_profile and update and is_continued:
            errors = update_errors(target, adapted, earlier_profile.errors, self.profile.errors, update)
        else:
            errors = estimate_domain_errors(target, adapted, self.profile.errors)
        history = replace(adapted.history, sketch=adapted.history.sketch.truncate(max(max_rank // 2, 1)))
        return replace(profile, history=history, errors=errors)

    def summarize_rows(self, target: StandardizedDomain, labeled: Moments, domain_count: int) -> Profile:
        """Return the source's profile with the moments and the novelty model of the rows of `target`."""
        if not target.count:
            return self.profile
        target, max_rank = _drop_rows_against_differencing(target), _get_max_rank(target, domain_count)
        domain = target.domain
        replicate_count = estimate_replicate_count(domain.sample, target.count)
        summary = GaussianSummary.from_target(target, replicate_count, max_rank)
        if not summary.count:
            return replace(self.profile, covariance=self.profile.covariance.truncate(max_rank))
        profile = replace(self.profile, **vars(summary), replicate_count=replicate_count)
        if domain.sample is None:
            return profile
        is_in_source = domain.in_source and domain.labeled is not None
        novelty_model = fit_domain_novelty(
            self.scaler,
            profile.novelty_model,
            labeled,
            domain.moments,
            domain.sample,
            max_rank // 2,
            is_in_source,
        )
        return replace(profile, novelty_model=novelty_model)


def _get_max_rank(target: StandardizedDomain, domain_count: int) -> int:
    return _MAX_ELEMENTS // domain_count // max(len(target.center), 1)


def _drop_rows_against_differencing(target: StandardizedDomain) -> StandardizedDomain:
    """Return `target` without `MIN_SAMPLES_FOR_MEAN` − 1 of its rows, if nearly all are labeled.

    The source and the sketch summarize labeled rows. The difference from such a domain's summary would otherwise
    isolate the few rows that only one of the two has.
    """
    domain = target.domain
    labeled_count = domain.source_row_count + (
        len(domain.labeled) if domain.labeled and not domain.in_source else 0
    )
    if domain.sample is None or labeled_count <= max(target.count - MIN_SAMPLES_FOR_MEAN, 0):
        return target
    indices = np.argsort(hash_rows(domain.sample, 2))[MIN_SAMPLES_FOR_MEAN - 1 :]
    return StandardizedDomain(
        target.source, Domain.from_features(domain.sample[indices], domain.labeled, domain.in_source)
    )
