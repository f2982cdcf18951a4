"""Summarize a search's rows and fits as the `Source` and `Domain` that adaptation reads."""

from __future__ import annotations

import numpy as np

from s2spark.core.adaptation import SAMPLE_ROWS, Domain, Source
from s2spark.core.adaptation.anonymization import (
    anonymize_covariance,
    anonymize_label_covariances,
    coarsen_moments,
    find_rare_features,
)
from s2spark.core.adaptation.class_sample import MAX_VALIDATED_ROWS
from s2spark.core.adaptation.covariance import MAX_EIGENVECTOR_ELEMENTS, Covariance
from s2spark.core.adaptation.domain import CLASS_SAMPLE_ROWS, sample_row_indices
from s2spark.core.adaptation.source import ValidatedRows, compute_ridge_statistics, standardize_models
from s2spark.core.arrays import Array
from s2spark.core.data.folds import hash_rows
from s2spark.core.data.row_keys import choose_key_bits, compute_row_keys
from s2spark.core.data.training import RoleRows, TrainingData
from s2spark.core.data.unlabeled_replicates import find_samples
from s2spark.core.limits import MAX_COLLECTED_VALUES
from s2spark.core.model_selection.cross_validation import CandidateFits, compute_linear_predictors
from s2spark.core.model_selection.spectral_candidates import add_spectral_candidates
from s2spark.core.objective.svd import compute_full_svd


def summarize_source(candidate_fits: CandidateFits, adapts: bool = True, refits: bool = True) -> Source:
    """Return the statistics of the labeled rows and the candidates. `adapts` and `refits` are as in `Source`.

    With `refits`, each domain fits its own s2net paths, so only the supervised candidates are kept.
    """
    exact_moments = candidate_fits.data.labeled.merge_moments()
    penalties = candidate_fits.candidates.penalties
    labeled = coarsen_moments(exact_moments)
    fits, family, labels = candidate_fits.fits, candidate_fits.family, candidate_fits.labels
    settings = candidate_fits.candidates.settings
    fit_intercept = settings[candidate_fits.baseline].fit_intercept

    # If `is_dominated`, the moments give an unreliable covariance.
    adapts = adapts and not candidate_fits.is_dominated
    is_varying = labeled.find_varying_features()
    columns = np.flatnonzero(is_varying | fits.coefficients.any((0, 1)))
    scale = np.where(is_varying, np.sqrt(labeled.variance), 1.0)[columns]
    covariance = _compute_correlations(candidate_fits.data, columns, scale, trace=float(is_varying.sum()))

    is_standardized = np.array([setting.standardization and setting.fit_intercept for setting in settings])
    ridges = np.where(
        candidate_fits.supervised & is_standardized & (penalties.lambda1 == 0), 2 * penalties.lambda2, 0.0
    )
    has_default_path = refits and adapts and family.is_quadratic and len(np.unique(ridges[ridges > 0])) > 1
    refits = bool(
        refits and adapts and family.is_quadratic and ridges.any() and not covariance.residual_variance
    )
    is_eligible = np.array([setting.fit_intercept == fit_intercept for setting in settings])
    if refits:
        is_eligible &= candidate_fits.supervised
    order = np.argsort(candidate_fits.held_out.losses, kind="stable")
    kept_indices = np.append(
        candidate_fits.baseline, order[is_eligible[order] & (order != candidate_fits.baseline)]
    )
    kept_indices = kept_indices[: max(MAX_EIGENVECTOR_ELEMENTS // max(len(columns) * family.outputs, 1), 1)]
    models = standardize_models(
        fits.coefficients[kept_indices],
        fits.intercepts[kept_indices],
        columns,
        labeled.center[columns],
        scale,
    )
    label_covariances = labels.covariances[:, columns] / scale
    training_errors, degrees_of_freedom = compute_ridge_statistics(
        covariance,
        label_covariances[0],
        labels.variance,
        ridges[kept_indices] if refits else np.zeros(len(kept_indices)),
    )
    covariance = anonymize_covariance(
        covariance, find_rare_features(exact_moments)[columns], _count_samples(candidate_fits)
    )
    is_exact = labeled is exact_moments or family.has_classes
    block = candidate_fits.data.labeled.block
    key_bits = choose_key_bits(block.features) if block and len(block) == exact_moments.count else 0
    row_keys = (
        np.unique(compute_row_keys(block.features, key_bits))
        if block and key_bits
        else np.empty(0, np.uint32)
    )
    source = Source(
        family=family,
        feature_count=candidate_fits.data.feature_count,
        columns=columns,
        center=labeled.center[columns],
        scale=scale,
        row_count=labeled.count,
        effective_count=labeled.effective_count,
        fit_intercept=fit_intercept,
        eigenvalues=covariance.eigenvalues,
        eigenvectors=covariance.eigenvectors,
        residual_variance=covariance.residual_variance,
        label_means=labels.means if is_exact else np.array([labeled.label_mean]),
        label_variance=labels.variance if is_exact else labeled.label_variance,
        label_covariances=anonymize_label_covariances(label_covariances, exact_moments, columns),
        models=models,
        errors=candidate_fits.held_out.errors[kept_indices],
        ridges=ridges[kept_indices],
        training_errors=training_errors,
        degrees_of_freedom=degrees_of_freedom,
        key_bits=key_bits,
        row_keys=row_keys,
        adapts=adapts,
        refits=refits,
        rows=_collect_validated_rows(candidate_fits),
    )
    return add_spectral_candidates(source, block) if has_default_path and block else source


def summarize_target(unlabeled: RoleRows, validation: RoleRows, has_classes: bool = False) -> Domain:
    """Return the unlabeled and validation rows as one domain, with a sample and labels if they are on the driver."""
    rows, max_rows = unlabeled.block, CLASS_SAMPLE_ROWS if has_classes else SAMPLE_ROWS
    sample = None if rows is None else rows.features[sample_row_indices(rows.features, max_rows)]
    return Domain(unlabeled.merge_moments(scatter=True), sample, validation.block)


def _collect_validated_rows(candidate_fits: CandidateFits) -> ValidatedRows | None:
    """Return a classifier's labeled rows, if they are few, on the driver, and have folds and equal weights."""
    labeled, family, baseline = candidate_fits.data.labeled, candidate_fits.family, candidate_fits.baseline
    if not (family.has_classes and candidate_fits.fold_fits and (rows := labeled.block)):
        return None
    if not len(rows) == labeled.count <= MAX_VALIDATED_ROWS or np.ptp(rows.weights):
        return None
    rows = rows.take(np.lexsort([rows.folds, rows.labels, hash_rows(rows.features, 0)]))
    logits = np.zeros((max(family.outputs, 2), len(rows)))
    for fold, fits in candidate_fits.fold_fits.items():
        in_fold, fit = rows.folds == fold, fits.take(slice(baseline, baseline + 1))
        logits[-family.outputs :, in_fold] = compute_linear_predictors(rows.take(in_fold), fit)[0]
    return ValidatedRows(rows.features, rows.labels, rows.folds, logits)


def _count_samples(candidate_fits: CandidateFits) -> int:
    """Return the count of labeled rows, in which replicates count once if the rows are on the driver."""
    labeled = candidate_fits.data.labeled
    if labeled.block is None or len(labeled.block) != labeled.count or labeled.count > SAMPLE_ROWS:
        return labeled.count
    return len(np.unique(find_samples(labeled.block.features)))


def _compute_correlations(data: TrainingData, columns: Array, scale: Array, trace: float) -> Covariance:
    """Return the labeled rows' correlation matrix, without eigenvectors if the rows are too large for an SVD."""
    labeled = data.labeled
    is_svd_feasible = labeled.has_scatter or (
        labeled.block is not None and labeled.count * len(columns) <= MAX_COLLECTED_VALUES
    )
    if not (is_svd_feasible and len(columns)):
        return Covariance.from_eigenpairs(np.empty(0), np.empty((0, len(columns))), trace)
    no_rows, moments = RoleRows(data.feature_count, {}), labeled.merge_moments()
    scaled = TrainingData(labeled, no_rows, no_rows).standardize_features(
        columns, moments.choose_origin()[columns], scale
    )
    squared_singular_values, eigenvectors = compute_full_svd(scaled.labeled)
    return Covariance.from_eigenpairs(squared_singular_values / moments.weight, eigenvectors, trace)
