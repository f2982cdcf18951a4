"""Build a domain's model and profile from the source's statistics and the domain's."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from s2spark.core.adaptation import AdaptedModel, Domain, Shift, Source
from s2spark.core.adaptation.anonymization import MIN_SAMPLES_FOR_MEAN
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.domain_statistics import (
    LABELED_ROW,
    ROW_ROLES,
    UNLABELED_ROW,
    VALIDATION_ROW,
    DomainKey,
    DomainStatistics,
)
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.adaptation.method import adapt_target
from s2spark.core.adaptation.replicates import assign_samples
from s2spark.core.adaptation.standards import STANDARDS
from s2spark.core.adaptation.update import EarlierModel, Update, are_labels_changed
from s2spark.core.arrays import Array, assign_group_ids
from s2spark.core.calibration_transfer import MatchedStandards, ReferenceDomain
from s2spark.core.data.blocks import Block
from s2spark.core.data.folds import NO_GROUP
from s2spark.core.data.moments import Moments
from s2spark.core.data.outliers import OutlierBounds
from s2spark.core.data.paired_scans import PairedScans
from s2spark.core.data.row_keys import match_row_keys
from s2spark.core.diagnostics.profile import Profile, Reference
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.core.threads import call_in_threads


@dataclass(frozen=True)
class DomainModel:
    adapted: AdaptedModel
    profile: Profile
    # The counts of unlabeled rows, labeled rows that trained the source, and other labeled rows.
    counts: Array
    excluded_count: int  # the count of corrupt rows
    fingerprint: int = 0  # the sum of the hashes of the rows that trained the source
    repeated_source_rows: int = 0  # the count of rows that the source has too, with the same labels
    scans: PairedScans | None = None  # a reference domain's scans of the transfer standards; never saved
    mismatched_standards: tuple[int, ...] = ()


@dataclass(frozen=True)
class EarlierDomain:
    """A domain of the model that `adapt` updates."""

    model: EarlierModel
    profile: Profile
    counts: Array  # the row counts, as in `DomainModel.counts`

    def discard_superseded_labels(self, source: Source, rows: Block) -> EarlierDomain:
        """Return the domain without its earlier labels, if the labeled `rows` replace them."""
        if not self.model.is_superseded(source, rows, self.counts[VALIDATION_ROW]):
            return self
        return replace(self, model=self.model.discard_labels(), counts=np.zeros_like(self.counts))


@dataclass(frozen=True)
class Adapter:
    """Builds every domain's model: a search's single target on the driver, and all others in Spark tasks."""

    source: Source
    labeled: Moments  # the moments of the source's rows, with their extremes
    reference: Reference
    shift: str
    fit_offset: bool
    domain_count: int  # the model's total domain count, which divides the profiles' memory budget
    # The hash sum of each domain's rows that trained the source. None during the search, where all labeled
    # rows except validation rows trained it.
    fingerprints: Collection[int] | None = None
    earlier: Mapping[DomainKey, EarlierDomain] = field(default_factory=dict)
    # The reference domains of each domain that transfer standards calibrate.
    references: Mapping[DomainKey, Sequence[ReferenceDomain]] = field(default_factory=dict)
    reference_domains: Collection[DomainKey] = ()  # the domains whose `DomainModel.scans` is set

    def adapt_target(
        self,
        target: StandardizedDomain,
        measured_shift: Shift,
        counts: Array,
        excluded_count: int,
        *,
        earlier: EarlierDomain | None = None,
        update: Update | None = None,
        fixed_predictor: LinearPredictor | None = None,
    ) -> DomainModel:
        """Return the model and the profile of `target`. `update` is the comparison of its rows with `earlier`.

        A `fixed_predictor`, from a selector other than "auto", is kept as the model and only profiled.
        """

        def fit_model() -> AdaptedModel:
            if fixed_predictor is None:
                return adapt_target(target, measured_shift, self.shift, self.fit_offset, update)
            return _evaluate_predictor(target, measured_shift, fixed_predictor)

        summarize_rows = partial(self.reference.summarize_rows, target, self.labeled, self.domain_count)
        adapted, row_profile = call_in_threads(fit_model, summarize_rows, target.thread_count)
        if adapted.history.standard_count and STANDARDS not in adapted.corrections:
            adapted = replace(adapted, corrections=(STANDARDS, *adapted.corrections))
        earlier_profile = earlier.profile if earlier else None
        profile = self.reference.build_profile(
            target, row_profile, adapted, self.domain_count, earlier_profile, update
        )
        if earlier and adapted.retention > 0.5:
            counts = counts.copy()
            counts[LABELED_ROW] = max(counts[LABELED_ROW], earlier.counts[LABELED_ROW])
            counts[VALIDATION_ROW] += earlier.counts[VALIDATION_ROW]
        # Drop `held_out` and `source_held_out`, so that the task's result contains no labels.
        return DomainModel(
            replace(adapted, held_out=None, source_held_out=None), profile, counts, excluded_count
        )

    def adapt_rows(
        self, rows: DomainStatistics, detect_outliers: bool, key: DomainKey = None
    ) -> DomainModel | OutlierBounds:
        """Return the model of the domain `key`, from its aggregated `rows`.

        If `detect_outliers` finds corrupt rows, return instead the bounds within which to aggregate them again.
        """
        domain, source, earlier = rows.to_domain(), self.source, self.earlier.get(key)
        # The bounds use only this domain and the source, so that a small, strongly shifted domain is not
        # excluded as outliers.
        if detect_outliers and (bounds := domain.find_outlier_bounds(self.labeled)):
            return bounds
        if earlier and domain.labeled and not earlier.counts[LABELED_ROW]:
            earlier = earlier.discard_superseded_labels(source, domain.labeled)
        target = StandardizedDomain(source, domain)
        mismatched: tuple[int, ...] = ()
        if standards := self._match_new_standards(rows.scans, key, earlier):
            earlier, mismatched = self._apply_standards(target, standards, earlier)
            update: Update | None = Update(earlier.model, 0.0, 0.0)
        else:
            update = earlier.model.compare(target, self.shift) if earlier else None
        matches_source = self.fingerprints is None or rows.fingerprint in self.fingerprints
        domain, counts, repeated_source_rows = self._select_labels(
            domain, rows.counts, matches_source, update
        )
        if domain.in_source and domain.labeled is not None and counts[LABELED_ROW] >= source.row_count:
            # `domain.labeled` is a sample of all the source's labeled rows, so `row_count` is set to its size.
            source = replace(source, row_count=len(domain.labeled))
        target = target.with_domain(source, domain)
        model = self.adapt_target(
            target, Shift.from_target(target), counts, rows.excluded_count, earlier=earlier, update=update
        )
        # A fingerprint of fewer than `MIN_SAMPLES_FOR_MEAN` rows could be inverted by brute force.
        has_fingerprint = matches_source and rows.counts[LABELED_ROW] >= MIN_SAMPLES_FOR_MEAN
        fingerprint = rows.fingerprint if has_fingerprint else 0
        return replace(
            model,
            fingerprint=fingerprint,
            repeated_source_rows=repeated_source_rows,
            scans=rows.scans if key in self.reference_domains else None,
            mismatched_standards=mismatched,
        )

    def _match_new_standards(
        self, scans: PairedScans | None, key: DomainKey, earlier: EarlierDomain | None
    ) -> MatchedStandards | None:
        """Return the transfer standards of the domain `key`, or None if it has none that `earlier` has not used."""
        standards = (
            MatchedStandards.from_scans(self.source, scans, self.references.get(key, ())) if scans else None
        )
        return None if standards and earlier and standards.is_repeated(earlier.model.history) else standards

    def _apply_standards(
        self, target: StandardizedDomain, standards: MatchedStandards, earlier: EarlierDomain | None
    ) -> tuple[EarlierDomain, tuple[int, ...]]:
        """Return the domain as `standards` calibrate it, and the indices of those that are mismatched."""
        profile, counts = self.reference.profile, np.zeros(len(ROW_ROLES), int)
        calibrated = standards.calibrate(
            target, earlier.model if earlier else None, (earlier.profile if earlier else profile).errors
        )
        if earlier and calibrated.is_continued:
            profile, counts = earlier.profile, earlier.counts
        domain = EarlierDomain(calibrated.model, replace(profile, errors=calibrated.errors), counts)
        return domain, tuple(calibrated.mismatched.tolist())

    def _select_labels(
        self, domain: Domain, counts: Array, matches_source: bool, update: Update | None
    ) -> tuple[Domain, Array, int]:
        """Return `domain` with only the labels to train on, and its model's `counts` and `repeated_source_rows`."""
        source, rows = self.source, domain.labeled
        new_counts = np.zeros_like(counts)
        new_counts[UNLABELED_ROW] = counts[UNLABELED_ROW]
        if rows is None:
            return domain, new_counts, 0
        assert rows.roles is not None
        in_source = match_row_keys(rows.features, source.row_keys, source.key_bits)
        if matches_source:
            in_source |= rows.roles == LABELED_ROW
        is_corrected = self._are_labels_corrected(rows.take(in_source), update)
        is_used = np.ones(len(rows), bool)
        if update:
            is_used = ~update.find_repeated_labels(source, rows)
            if update.earlier.history.sample_count:
                is_used[in_source] = is_corrected
            is_counted = in_source | match_row_keys(
                rows.features, update.earlier.history.keys, source.key_bits
            )
            is_used &= ~_find_rescans(source, rows, is_counted & ~is_used, update)
        # `multiplicities` is the inverse sampling rate of each row's role.
        multiplicities = counts[rows.roles] / np.bincount(rows.roles)[rows.roles]
        new_counts[LABELED_ROW] = round(multiplicities @ (is_used & in_source))
        new_counts[VALIDATION_ROW] = round(multiplicities @ (is_used & ~in_source))
        # Exclude `in_source` rows if there are validation rows, so that the errors are out of sample.
        if new_counts[VALIDATION_ROW] and not is_corrected:
            is_used &= ~in_source
        domain = replace(
            domain,
            labeled=rows.take(is_used) if is_used.any() else None,
            in_source=bool((is_used & in_source).any()),
            source_row_count=round(multiplicities @ in_source),
        )
        return domain, new_counts, 0 if is_corrected else domain.source_row_count

    def _are_labels_corrected(self, rows: Block, update: Update | None) -> bool:
        """Return whether the labels of these source rows differ from those that the model was trained on."""
        source = self.source
        if self.fingerprints is None or not are_labels_changed(
            source, source.baseline, source.errors[0], rows
        ):
            return False
        return update is None or update.is_contradicted(source, rows)


def _find_rescans(source: Source, rows: Block, is_counted: Array, update: Update) -> Array:
    """Return a mask of the new `rows` that have the group and the label of a row that `is_counted` already.

    Rescans that contradict the model show a drift, so they are not included. Groups are not saved, as their
    identifiers could be enumerated, so both scans must be among `rows`.
    """
    if rows.groups is None or update.is_changed:
        return np.zeros(len(rows), bool)
    samples = assign_group_ids(rows.groups, rows.labels)
    is_rescan = ~is_counted & (rows.groups != NO_GROUP) & np.isin(samples, samples[is_counted])
    return np.asarray(is_rescan & (not update.is_contradicted(source, rows.take(is_rescan))))


def _evaluate_predictor(
    target: StandardizedDomain, measured_shift: Shift, predictor: LinearPredictor
) -> AdaptedModel:
    """Return `predictor` with an error estimate: the adapted model's error, and the distance between the two."""
    source, rows = target.source, target.domain.labeled
    adapted = adapt_target(target.with_labels(None), measured_shift)
    coefficient_changes = source.standardize_coefficients(predictor.coefficients - adapted.coefficients)
    intercept_changes = (
        predictor.intercepts - adapted.intercepts + coefficient_changes @ (source.center / source.scale)
    )
    squared_distance = target.compute_mean_square(np.column_stack([intercept_changes, coefficient_changes]))
    held_out = None
    if rows is not None and rows.weights.any():
        means = source.family.compute_mean(predictor(rows.features).T + rows.get_offsets_or_zeros()).T
        # `is_out_of_sample` is False, because `rows` were used for model selection and possibly for the intercept.
        held_out = HeldOut(rows.labels, means, rows.weights, False, assign_samples(rows, source)[0])
    return replace(
        adapted,
        coefficients=predictor.coefficients,
        intercepts=predictor.intercepts,
        corrections=(),
        error=float(np.sqrt(adapted.error**2 + squared_distance * source.curvature**2)),
        held_out=held_out,
    )
