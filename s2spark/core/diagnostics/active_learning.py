"""Active learning: greedily choose the rows whose labels most reduce the mean posterior variance of the predictions.

The prior is that of the Bayesian update, under which the posterior variance does not depend on the labels' values.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from s2spark.core.adaptation import Source
from s2spark.core.adaptation.bayesian_update import DEFAULT_CLASS_PRIOR_VARIANCES, DEFAULT_PRIOR_VARIANCES
from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.adaptation.history import LabelHistory
from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import Block, select_columns, stack_blocks, standardize_matrix, to_dense
from s2spark.core.data.folds import NO_GROUP
from s2spark.core.data.moments import Moments
from s2spark.core.data.outliers import OutlierBounds
from s2spark.core.data.row_keys import match_row_keys
from s2spark.core.data.unlabeled_replicates import find_samples
from s2spark.core.diagnostics.novelty_thresholds import MAX_DOMAIN_RANK, fit_domain_novelty
from s2spark.core.diagnostics.profile import Profile, Reference
from s2spark.core.fitting.predictor import LinearPredictor

MAX_SUGGESTED_ROWS = 1000
_MAX_POOL_ELEMENTS, _MIN_POOL_SIZE, _MAX_POOL_SIZE = 2**23, 64, 2048
_UNSHIFTED_FACTOR = 0.1  # the factor on the default prior variances for a domain without a shift
_MAX_NOVELTY_RATIO = 3  # the maximum novelty of a candidate row, in multiples of max(median novelty, 1)


def compute_pool_size(requested_count: int, values_per_row: int, domain_count: int) -> int:
    """Return the candidate row count for one of `domain_count` domains, from which `requested_count` are chosen."""
    return max(
        min(_MAX_POOL_ELEMENTS // (domain_count * values_per_row), _MAX_POOL_SIZE),
        _MIN_POOL_SIZE,
        2 * requested_count,
    )


def allocate_counts(row_counts: Mapping[DomainKey, int], total_count: int) -> dict[DomainKey, int]:
    """Return the count of rows to choose in each domain, so that the best `total_count` overall are among them."""
    total = sum(row_counts.values())
    fractions = {key: max(row_count / total, 1 / len(row_counts)) for key, row_count in row_counts.items()}
    return {
        key: min(total_count, max(int(4 * total_count * fraction), _MIN_POOL_SIZE // 2))
        for key, fraction in fractions.items()
    }


def rank_choices(
    choices: Mapping[DomainKey, tuple[Array, Array, Array]],
    row_counts: Mapping[DomainKey, int],
    max_counts: Mapping[DomainKey, int],
) -> list[tuple[DomainKey, int]]:
    """Return (domain, row key) pairs by decreasing reduction of the total error, keeping each domain's order.

    `choices` has each domain's row keys, variance reductions and groups. The result has one row of a group across
    all domains, and at most `max_counts` rows of each domain.
    """
    candidates = [
        (-reduction * row_counts[domain], rank, key, group, domain)
        for domain, (keys, reductions, groups) in choices.items()
        for rank, (key, reduction, group) in enumerate(
            zip(keys.tolist(), np.minimum.accumulate(reductions), groups.tolist(), strict=True)
        )
    ]
    ranked, remaining_counts, chosen_groups = [], dict(max_counts), set()
    for _, _, key, group, domain in sorted(candidates, key=lambda candidate: candidate[:3]):
        if remaining_counts[domain] and (group == NO_GROUP or group not in chosen_groups):
            ranked.append((domain, key))
            chosen_groups.add(group)
            remaining_counts[domain] -= 1
    return ranked


@dataclass(frozen=True)
class ActiveLearner:
    """The greedy choice of rows to label in one domain."""

    source: Source
    labeled: Moments  # the moments of the source's labeled rows, with extremes
    reference: Reference
    profile: Profile
    predictor: LinearPredictor
    is_shifted: bool = True

    def choose_rows(
        self, rows: Block, requested_count: int, excludes_outliers: bool = True
    ) -> tuple[Array, Array]:
        """Return the indices of at most `requested_count` of `rows`, best first, and their variance reductions.

        At most one row of each sample is chosen. `rows.groups` identifies the samples, where it is set.
        """
        indices = np.flatnonzero(self._find_valid_rows(rows)) if excludes_outliers else np.arange(len(rows))
        if not len(indices):
            return indices, np.empty(0)
        rows = rows.take(indices)
        samples = find_samples(rows.features)
        if rows.groups is not None:
            samples = np.where(rows.groups == NO_GROUP, samples, rows.groups)
        is_labeled = match_row_keys(rows.features, self.profile.history.keys, self.source.key_bits)
        is_available = ~np.isin(samples, samples[is_labeled])
        covariances, noise_variances, weights = self._compute_posterior(rows)
        chosen_indices: list[int] = []
        reductions = []
        while len(chosen_indices) < requested_count and is_available.any():
            row_reductions = np.einsum("ij,ij,j->i", covariances, covariances, weights) / (
                covariances.diagonal() + noise_variances
            )
            best_index = int(np.where(is_available, row_reductions, -1).argmax())
            _condition_on_label(covariances, best_index, noise_variances[best_index])
            is_available &= samples != samples[best_index]
            chosen_indices.append(best_index)
            reductions.append(row_reductions[best_index])
        return indices[chosen_indices], np.array(reductions)

    def _find_valid_rows(self, rows: Block) -> Array:
        """Return a mask of the rows that are not outliers, relative to the batch or to the domain's novelty model."""
        reference, is_valid = self.reference, np.ones(len(rows), bool)
        if bounds := OutlierBounds.from_moments(
            self.labeled, Moments.from_block(rows, full=False, extremes=True), rows.features
        ):
            is_valid = bounds.contains_rows(rows.features)
        if is_valid.any():
            novelty = self.profile.novelty_model.compute_novelty(reference.scaler, rows.features)
            is_valid &= novelty <= _MAX_NOVELTY_RATIO * max(np.median(novelty[is_valid]), 1)
            valid_rows = rows.take(is_valid)
            moments = Moments.from_block(valid_rows, full=False, extremes=True)
            scaler, novelty_model = reference.scaler, reference.profile.novelty_model
            batch_model = fit_domain_novelty(
                scaler,
                novelty_model,
                self.labeled,
                moments,
                valid_rows.features,
                MAX_DOMAIN_RANK,
                in_source=False,
            )
            is_valid &= batch_model.compute_novelty(scaler, rows.features) <= 1
        return is_valid

    def _compute_posterior(self, rows: Block) -> tuple[Array, Array, Array]:
        """Return the linear predictors' posterior covariance, the labels' noise variances, and the rows' weights."""
        source, row_count = self.source, len(rows)
        fractions = rows.weights / rows.weights.sum()
        earlier_rows, intercept_terms = _get_pseudo_observations(self.profile.history, source.curvature)
        coefficients = source.standardize_coefficients(self.predictor.coefficients)
        gain_kernel, coefficient_kernel = _compute_gram_matrices(
            source, rows.features, fractions, earlier_rows, intercept_terms, coefficients
        )
        mean_variance = fractions @ coefficient_kernel.diagonal()[:row_count]
        leverages = coefficient_kernel.diagonal()[:row_count] / (mean_variance or 1)

        label_variance = 1.0 if source.has_classes else source.baseline_label_variance
        offset_variance, gain_variance, coefficient_variance = np.multiply(
            DEFAULT_CLASS_PRIOR_VARIANCES if source.has_classes else DEFAULT_PRIOR_VARIANCES,
            1 if self.is_shifted else _UNSHIFTED_FACTOR,
        )
        coefficient_kernel *= 1 + coefficient_variance * label_variance / (mean_variance or np.inf)
        intercept_terms = np.append(np.ones(row_count), intercept_terms)
        covariances = (
            coefficient_kernel
            + gain_variance * gain_kernel
            + offset_variance * label_variance * np.outer(intercept_terms, intercept_terms)
        )

        # The model may be overconfident, so each row's curvature is averaged with the mean curvature.
        means = source.family.compute_mean(
            self.predictor.coefficients @ rows.features.T + self.predictor.intercepts[:, None]
        )
        curvatures = source.family.compute_variance(means).mean(0)
        curvatures = source.curvature * (1 + curvatures / (fractions @ curvatures or 1)) / 2
        for index in range(row_count, len(covariances)):
            _condition_on_label(covariances, index, 2 * source.dispersion / source.curvature)
        # Misspecification grows with the leverage, so distant rows get a larger noise variance.
        noise_variances = source.dispersion / curvatures * (1 + leverages / (np.median(leverages) or 1))
        return covariances[:row_count, :row_count].copy(), noise_variances, fractions * curvatures


def _get_pseudo_observations(history: LabelHistory, curvature: float) -> tuple[Array, Array]:
    """Return pseudo-observations, and their intercept terms, with the information of the domain's earlier labels."""
    if not len(history.sketch.design):
        return np.empty((0, 0)), np.empty(0)
    design = history.sketch.design / np.sqrt(curvature)
    return design[:, 1:], design[:, 0]


def _compute_gram_matrices(
    source: Source,
    features: Matrix,
    fractions: Array,
    earlier_rows: Array,
    intercept_terms: Array,
    coefficients: Array,
) -> tuple[Array, Array]:
    """Return the prior covariances of the linear predictors that the gain and the coefficients contribute.

    Both are Gram matrices of the centered `features`, followed by `earlier_rows`. Sparse rows are not densified.
    """
    origin = np.zeros_like(source.center) if sparse.issparse(features) else source.center
    rows = standardize_matrix(select_columns(features, source.columns), origin, source.scale)
    center, covariance = fractions @ rows, source.covariance
    earlier_rows = earlier_rows.reshape(len(intercept_terms), len(center)) + np.outer(
        intercept_terms, (source.center - origin) / source.scale
    )
    intercept_terms = np.append(np.ones(len(fractions)), intercept_terms)
    rows = stack_blocks([Block.from_arrays(rows), Block.from_arrays(earlier_rows)]).features

    def project_rows(vectors: Array) -> Array:
        return rows @ vectors.T - np.outer(intercept_terms, vectors @ center)

    variances = source.compute_coefficient_variances(covariance, source.ridge)
    residual_variance = variances[-1] if covariance.residual_dimension else 0
    projections = project_rows(covariance.eigenvectors)
    predictors = project_rows(coefficients)
    coefficient_kernel = projections * (variances[:-1] - residual_variance) @ projections.T
    if residual_variance:
        cross_terms = np.outer(rows @ center - intercept_terms * (center @ center) / 2, intercept_terms)
        coefficient_kernel += residual_variance * (to_dense(rows @ rows.T) - cross_terms - cross_terms.T)
    return predictors @ predictors.T / len(coefficients), coefficient_kernel


def _condition_on_label(covariances: Array, index: int, noise_variance: float) -> None:
    """Condition `covariances`, in place, on a label of the row `index` with variance `noise_variance`."""
    column = covariances[index] / np.sqrt(max(covariances[index, index], 0) + noise_variance)
    covariances -= np.outer(column, column)
