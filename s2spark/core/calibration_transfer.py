"""Calibrate a domain by its transfer standards. The result is the earlier model, which its labels then update."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.adaptation import Shift, Source
from s2spark.core.adaptation.anonymization import MIN_SAMPLES_FOR_MEAN
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.gaussian_summary import GaussianSummary
from s2spark.core.adaptation.history import LabelHistory
from s2spark.core.adaptation.method import adapt_target
from s2spark.core.adaptation.source import compute_predictors
from s2spark.core.adaptation.standards import STANDARDS, Standards, Transfer, fit_transfer
from s2spark.core.adaptation.standards_averaging import average_classifiers
from s2spark.core.adaptation.update import EarlierModel
from s2spark.core.arrays import Array
from s2spark.core.data.paired_scans import PairedScans
from s2spark.core.diagnostics.errors import Errors
from s2spark.core.diagnostics.transfer_errors import estimate_transfer_errors

# The minimum mean square of a measurement shift, relative to the source's noise variance.
_MIN_ARTIFACT_RATIO = 0.25
_SIGNIFICANT_DEVIATIONS = 3


@dataclass(frozen=True)
class ReferenceDomain:
    """A domain whose predictions for its `scans` other domains reproduce."""

    scans: PairedScans
    model: Array  # the coefficients, in the layout of `Source.models`
    errors: Errors


@dataclass(frozen=True)
class CalibratedDomain:
    """A domain's model and errors after calibration transfer, before its new labels update them."""

    model: EarlierModel
    errors: Errors
    is_continued: bool  # whether the instrument is unchanged since the domain's earlier rows
    mismatched: Array  # the indices of the standards that were excluded


@dataclass(frozen=True)
class MatchedStandards:
    """The standards that a domain and at least one of its references have valid scans of."""

    standards: Standards
    indices: Array
    keys: Array  # the row keys that identify repeated scans, or empty if the source has none
    reference_errors: Errors

    @classmethod
    def from_scans(
        cls, source: Source, scans: PairedScans, references: Sequence[ReferenceDomain]
    ) -> MatchedStandards | None:
        """Return the standards among `scans`, or None. A standard's predictors are averaged over its references."""
        matches = np.array([np.isin(scans.indices, reference.scans.indices) for reference in references])
        if not matches.any():
            return None
        is_matched = matches.any(0)
        indices, hashes, matches = scans.indices[is_matched], scans.hashes[is_matched], matches[:, is_matched]
        domain_scans = source.standardize_features(scans.means[is_matched])
        reference_scans = np.zeros_like(domain_scans)
        predictors = np.zeros((len(indices), source.family.outputs))
        for reference, has_scan in zip(references, matches, strict=True):
            scan_indices = np.searchsorted(reference.scans.indices, indices[has_scan])
            rows = source.standardize_features(reference.scans.means[scan_indices])
            reference_scans[has_scan] += rows
            predictors[has_scan] += compute_predictors(reference.model, rows)
            hashes[has_scan] += reference.scans.hashes[scan_indices]
        reference_counts, weights = matches.sum(0)[:, None], matches.sum(1)
        model = np.average([reference.model for reference in references], 0, weights)
        keys = hashes >> np.uint64(64 - source.key_bits) if source.key_bits else hashes[:0]
        return cls(
            Standards(domain_scans, reference_scans / reference_counts, predictors / reference_counts, model),
            indices,
            keys.astype(np.uint32),
            references[int(weights.argmax())].errors,
        )

    def is_repeated(self, history: LabelHistory) -> bool:
        """Return whether `history` has the keys of all these scans."""
        return bool(len(self.keys) and np.isin(self.keys, history.standard_keys).all())

    def calibrate(
        self, target: StandardizedDomain, earlier: EarlierModel | None, errors: Errors
    ) -> CalibratedDomain:
        """Return the calibration of `target`. `errors` are those of its `earlier` model, if it has one."""
        source, unpaired_models = target.source, _fit_unpaired_models(target)
        prior_means = [source.baseline, *unpaired_models]
        history = earlier.history if earlier else LabelHistory()
        # If `earlier.model` was fitted to any of `self.keys`, its leave-one-out residuals would be biased low.
        is_independent = len(self.keys) and not np.isin(self.keys, history.standard_keys).any()
        if earlier and (is_independent or history.sample_count):
            prior_means.append(earlier.model)
        transfer = fit_transfer(source, self.standards, prior_means)
        if source.has_classes:
            transfer = average_classifiers(target, self.standards, transfer, unpaired_models)
        used_standards = self.standards.take(transfer.is_used)

        is_continued = earlier is not None and not earlier.compare(target, "auto").is_changed
        model, rows = transfer.model, GaussianSummary.create_empty()
        if earlier and is_continued and history.sample_count >= len(used_standards):
            step = _estimate_drift(source, earlier, used_standards)
            model, rows = earlier.model + step, earlier.rows
            if history.prior_mean.size:
                history = replace(history, prior_mean=history.prior_mean + step)
            if step.any():
                added_variance = (
                    self._estimate_errors(target, transfer).expected ** 2 - self.reference_errors.expected**2
                )
                errors = errors.widen(
                    float(np.sqrt(errors.expected**2 + added_variance / len(used_standards)))
                )
        else:
            errors = self._estimate_errors(target, transfer)
            if earlier and is_continued and _estimate_drift(source, earlier, used_standards).any():
                is_continued = False
            if earlier and is_continued:
                rows = earlier.rows
                if history.prior_mean.size:
                    history = history.replace_prior(model)
            else:
                history = history.restart()

        mean_squared_residual = (used_standards.compute_residuals(source.baseline) ** 2).mean()
        is_artifact = mean_squared_residual > _MIN_ARTIFACT_RATIO * source.predictor_noise_variance
        calibrated = EarlierModel(
            model,
            rows,
            history.add_standards(len(used_standards), self.keys),
            errors.expected,
            "measurement" if is_artifact else "population",
            (STANDARDS, "labels") if history.sample_count else (STANDARDS,),
        )
        return CalibratedDomain(calibrated, errors, is_continued, self.indices[~transfer.is_used])

    def _estimate_errors(self, target: StandardizedDomain, transfer: Transfer) -> Errors:
        return estimate_transfer_errors(target, self.standards, transfer, self.reference_errors)


def _fit_unpaired_models(target: StandardizedDomain) -> list[Array]:
    """Return the domain's models without labels or standards for either type of shift."""
    source, unlabeled = target.source, target.with_labels(None)
    if target.count < MIN_SAMPLES_FOR_MEAN:
        # A model adapted to fewer rows would disclose their features.
        return []
    measured_shift = Shift.from_target(unlabeled)
    adapted_models = [
        adapt_target(unlabeled, measured_shift, shift) for shift in ("population", "measurement")
    ]
    return [source.standardize_models(adapted.coefficients, adapted.intercepts) for adapted in adapted_models]


def _estimate_drift(source: Source, earlier: EarlierModel, standards: Standards) -> Array:
    """Return the change of the intercept since `earlier`, estimated from `standards`, or 0 if insignificant.

    The result has the shape of a model. Labels may have corrected `earlier` relative to its reference, so the drift
    is measured against the calibration by the earlier standards, if the history stores it.
    """
    history, step = earlier.history, np.zeros_like(earlier.model)
    has_calibration = history.standard_count and history.prior_mean.size
    residuals = standards.compute_residuals(history.prior_mean if has_calibration else earlier.model)
    drift = residuals.mean(0)
    variance = (((residuals - drift) ** 2).mean(1).sum() + source.predictor_noise_variance) / len(
        standards
    ) ** 2
    if source.fit_intercept and (drift**2).mean() > _SIGNIFICANT_DEVIATIONS**2 * variance:
        step[:, 0] = drift
    return step
