"""Fit a `NoveltyModel` to a sample of rows, with limits that about 1% of held-out rows exceed."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.adaptation import SAMPLE_ROWS
from s2spark.core.adaptation.anonymization import MIN_SAMPLES_FOR_MEAN
from s2spark.core.adaptation.covariance import MAX_EIGENVECTOR_ELEMENTS
from s2spark.core.adaptation.domain import sample_row_indices
from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import Block, is_worth_densifying
from s2spark.core.data.folds import hash_rows
from s2spark.core.data.moments import Moments
from s2spark.core.data.unlabeled_replicates import find_samples
from s2spark.core.diagnostics.novelty import INDICATOR_SUM, LOG_NORM, MEASURES, NoveltyModel, NoveltyScaler

_MAX_SHARED_RANK, MAX_DOMAIN_RANK = 32, 8
_NOVEL_FRACTION = 0.003  # the fraction of held-out rows that exceed each limit
_FITTED_ROWS, _FOLD_COUNT = 256, 4
_MIN_SAMPLES = 20  # below this count, a domain's own limits and eigenvectors are mostly sampling error
_PRIOR_ROWS = 5  # the weight of the source's variances as a prior, in rows
_SAMPLES_PER_EIGENVECTOR = 4
_MAX_SPARSE_FEATURES = 1024  # the maximum feature count at which eigenvectors are computed for sparse rows
_MAX_DECOMPOSED_ELEMENTS = 2**22  # the maximum of rows × features from which eigenvectors are computed
_BULK_QUANTILE = 0.85  # the quantile of the deviations that outliers are compared with
_OUTLIER_RATIO, _EXTREME_RATIO = 3, 10  # the outlier thresholds, as multiples of `_BULK_QUANTILE`'s value
_MAX_OUTLIER_FRACTION = 0.02
_MAX_NEW_VALUE_RATE = 0.03  # the maximum rate of new values at which constant features are monitored


def fit_source_novelty(labeled: Moments, sample: Matrix) -> tuple[NoveltyScaler, NoveltyModel]:
    """Return the shared scaling, with the labeled rows' eigenvectors, and the source's novelty model."""
    scaler = NoveltyScaler.from_moments(labeled)
    model = _CalibrationSample.from_features(scaler, sample, _MAX_SHARED_RANK, np.empty(0)).calibrate(
        refits_scaler=True
    )
    constant_mask = _find_constant_features(scaler, labeled, labeled)
    scaler = replace(scaler, eigenvectors=model.eigenvectors)
    return scaler, replace(model, eigenvectors=model.eigenvectors[:0], constant_mask=constant_mask)


def fit_domain_novelty(
    scaler: NoveltyScaler,
    source: NoveltyModel,
    labeled: Moments,
    moments: Moments,
    sample: Matrix,
    max_rank: int,
    in_source: bool,
) -> NoveltyModel:
    """Return a domain's novelty model, with at most `max_rank` eigenvectors besides those of `scaler`.

    `in_source` means that some of its rows determined the shared eigenvectors, so their residuals are too small.
    """
    calibration_sample = _CalibrationSample.from_features(
        scaler, sample, min(max_rank, MAX_DOMAIN_RANK), source.variances
    )
    has_few_samples = calibration_sample.count < _MIN_SAMPLES
    if has_few_samples:
        calibration_sample = replace(calibration_sample, max_rank=0)
    model = calibration_sample.calibrate()
    if in_source or has_few_samples:
        model = replace(
            model, limits=np.maximum(model.limits, source.limits * np.sqrt(1 + 1 / calibration_sample.count))
        )
    if has_few_samples and not source.constant_mask.any():
        return replace(model, constant_mask=source.constant_mask)
    return replace(model, constant_mask=_find_constant_features(scaler, labeled, moments))


@dataclass(frozen=True)
class _CalibrationSample:
    """The rows to which a novelty model is fitted, and on which its limits are cross-validated."""

    scaler: NoveltyScaler
    features: Matrix
    samples: Array  # each row's zero-based sample index; replicates share one and are held out together
    max_rank: int
    prior: Array  # the prior variances along the shared eigenvectors, as in `NoveltyModel.from_rows`

    @classmethod
    def from_features(
        cls, scaler: NoveltyScaler, features: Matrix, max_rank: int, prior: Array
    ) -> _CalibrationSample:
        """Return a sample of `features` that is independent of row order."""
        feature_count = max(len(scaler.columns), 1)
        if feature_count <= _MAX_SPARSE_FEATURES or is_worth_densifying(features):
            max_rows = max(min(SAMPLE_ROWS, _MAX_DECOMPOSED_ELEMENTS // feature_count), 2 * _MIN_SAMPLES)
            max_rank = min(max_rank, MAX_EIGENVECTOR_ELEMENTS // feature_count)
        else:
            max_rows, max_rank = SAMPLE_ROWS, 0
        features = features[sample_row_indices(features, max_rows)]
        features = features[np.argsort(hash_rows(features, 1))]
        _, first_rows, samples = np.unique(find_samples(features), return_index=True, return_inverse=True)
        max_rank = min(max_rank, len(first_rows) // _SAMPLES_PER_EIGENVECTOR)
        return cls(scaler, features, np.argsort(np.argsort(first_rows))[samples], max_rank, prior)

    @property
    def count(self) -> int:
        return int(self.samples.max() + 1)

    def calibrate(self, refits_scaler: bool = False) -> NoveltyModel:
        """Return the novelty model with its limits. With `refits_scaler`, each fold refits the shared scaling too."""
        min_limits = self.scaler.min_limits
        rows, (model, measures) = self, self._cross_validate()
        is_outlier = _find_outliers(abs(measures - _compute_medians(measures)), min_limits)
        if is_outlier.any() and not is_outlier.all():
            # Outliers would inflate `limits`. Up to `MIN_SAMPLES_FOR_MEAN` − 1 more rows are dropped, so that
            # differencing with the full mean cannot disclose an outlier.
            indices = np.flatnonzero(~is_outlier)
            indices = indices[: max(len(indices) - MIN_SAMPLES_FOR_MEAN + 1, MIN_SAMPLES_FOR_MEAN)]
            rows = replace(self, features=self.features[indices], samples=self.samples[indices])
            model, measures = rows._cross_validate()
        deviations = abs(measures - (medians := _compute_medians(measures)))
        limits = np.maximum([_estimate_tail_quantile(column) for column in deviations.T], min_limits)
        # Apply the `INDICATOR_SUM` limit only if the indicators' row sum is nearly constant, as for one-hot columns.
        is_one_hot = (
            np.mean(deviations[:, INDICATOR_SUM] > min_limits[INDICATOR_SUM]) <= _MAX_OUTLIER_FRACTION
        )
        limits[INDICATOR_SUM] = min_limits[INDICATOR_SUM] if is_one_hot else np.inf
        if refits_scaler:
            deviations = abs(rows._cross_validate(refits_scaler=True)[1] - medians)[:, :INDICATOR_SUM]
            limits[:INDICATOR_SUM] = np.maximum(
                limits[:INDICATOR_SUM], [_estimate_tail_quantile(column) for column in deviations.T]
            )
        return replace(model, medians=medians, limits=limits)

    def _cross_validate(self, refits_scaler: bool = False) -> tuple[NoveltyModel, Array]:
        """Return the novelty model, and each row's measures under a model that was fitted without its fold."""
        scaler, scaled = self.scaler, self.scaler.scale_features(self.features)
        has_many_rows = len(self.samples) >= _FITTED_ROWS
        folds = self.samples % (2 if has_many_rows else _FOLD_COUNT)
        measures = np.empty((len(folds), len(MEASURES)))
        for fold in np.unique(folds):
            training_indices = np.flatnonzero(folds != fold) if np.ptp(folds) else np.arange(len(folds))
            if refits_scaler:
                training_rows = Block.from_arrays(self.features[training_indices])
                scaler = NoveltyScaler.from_moments(
                    Moments.from_block(training_rows, full=False, extremes=True)
                )
                scaled = scaler.scale_features(self.features)
            model = NoveltyModel.from_rows(
                scaler, scaled[training_indices[:_FITTED_ROWS]], self.max_rank, self.prior, _PRIOR_ROWS
            )
            measures[folds == fold] = model.compute_measures(
                scaler, self.features[np.flatnonzero(folds == fold)]
            )
        if not (has_many_rows or refits_scaler):
            model = NoveltyModel.from_rows(scaler, scaled, self.max_rank, self.prior, _PRIOR_ROWS)
        return model, measures


def _compute_medians(measures: Array) -> Array:
    return np.where(np.arange(measures.shape[1]) >= LOG_NORM, np.median(measures, axis=0), 0.0)


def _find_outliers(deviations: Array, min_limits: Array) -> Array:
    """Return a mask of the outlying rows. If over `_MAX_OUTLIER_FRACTION` are, it has only the extreme ones."""
    quantiles = np.quantile(deviations, _BULK_QUANTILE, axis=0)
    scales = np.maximum(quantiles, min_limits)
    ratios = (deviations / scales).max(1)
    has_few_outliers = np.count_nonzero(ratios > _OUTLIER_RATIO) <= _MAX_OUTLIER_FRACTION * len(ratios)
    return np.asarray(ratios > (_OUTLIER_RATIO if has_few_outliers else _EXTREME_RATIO))


def _estimate_tail_quantile(values: Array) -> float:
    """Return the value that `_NOVEL_FRACTION` of new values exceed, under an exponential tail."""
    values = np.sort(values)[::-1]
    if not (tail_count := max(len(values) // 20, min(len(values) // 2, 8))):
        return float(values[0])
    excess = (values[:tail_count] - values[tail_count]).sum()
    limit = values[tail_count] + excess * (
        (tail_count / len(values) / _NOVEL_FRACTION) ** (1 / max(tail_count, 8)) - 1
    )
    return float(max(limit, values[int(2 * _NOVEL_FRACTION * len(values))]))


def _find_constant_features(scaler: NoveltyScaler, labeled: Moments, moments: Moments) -> Array:
    """Return a mask of the source's constant features that are constant in all but one of these rows too.

    It is all false if new values are common. By the Good–Turing estimate, their rate is that of singleton features.
    """
    assert moments.extremes is not None
    constant_columns, (minima, maxima) = scaler.constant_columns, moments.extremes
    is_rare = _find_singleton_features(labeled) | ~labeled.find_varying_features()
    is_singleton = _find_singleton_features(moments)
    is_constant = np.isclose(minima[constant_columns], scaler.constants) & (
        np.isclose(maxima[constant_columns], scaler.constants) | is_singleton[constant_columns]
    )
    if np.count_nonzero(is_singleton & is_rare) > _MAX_NEW_VALUE_RATE * moments.count:
        return np.zeros(len(constant_columns), bool)
    return np.asarray(is_constant)


def _find_singleton_features(moments: Moments) -> Array:
    """Return a mask of the features that have their minimum in all rows but one."""
    assert moments.extremes is not None
    minima, maxima = moments.extremes
    return np.asarray(
        (maxima > minima) & ((moments.center - minima) * moments.count < 1.5 * (maxima - minima))
    )
