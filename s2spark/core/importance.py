"""Importance weights under covariate shift: a labeled row at x has the weight P_pooled(x) / P_labeled(x)."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import Block, select_columns, stack_blocks, to_dense
from s2spark.core.data.folds import hash_rows
from s2spark.core.data.outliers import find_corrupt_labeled_values
from s2spark.core.data.sampling import DistinctRowSample, choose_sample_size
from s2spark.core.data.training import TrainingData
from s2spark.core.data.weights import find_tempering_power
from s2spark.core.model_selection.search import run_search
from s2spark.core.objective.families import Binomial
from s2spark.core.objective.settings import Candidates, Penalties, Settings

_MAX_SAMPLED_ROWS, MAX_SAMPLED_VALUES = 10_000, 2**21  # the sample size of each role for the logistic fit
_MAX_DISTINCT_ROWS = 10_000  # above this distinct row count, row frequencies are not counted
_MIN_MEAN_FREQUENCY = 5  # the minimum mean count per distinct row for a `CountedRatio`
_MAX_QUADRATIC_FEATURES = 32  # the maximum feature count for which the logistic fit tries squared terms
_FOLD_COUNT = 5
_RIDGE_PENALTIES = np.logspace(2, -4, 13)


@dataclass(frozen=True)
class ImportanceSample:
    """A uniform sample of `count` rows, and the row frequencies if few rows are distinct. It merges with `+`."""

    count: int
    sample: DistinctRowSample
    frequencies: Counter[int] | None  # the count of each distinct row, by its content hash

    @classmethod
    def from_features(cls, features: Matrix, random: np.random.Generator) -> ImportanceSample:
        row_count, frequencies = features.shape[0], Counter(hash_rows(features, 0).tolist())
        return cls._from_keys(row_count, random.random(row_count), Block.from_arrays(features), frequencies)

    def __add__(self, other: ImportanceSample) -> ImportanceSample:
        frequencies = self.frequencies + other.frequencies if self.frequencies and other.frequencies else None
        keys, rows = np.append(self.sample.keys, other.sample.keys), stack_blocks([self.rows, other.rows])
        return self._from_keys(self.count + other.count, keys, rows, frequencies)

    @property
    def rows(self) -> Block:
        return self.sample.rows

    @classmethod
    def _from_keys(
        cls, row_count: int, keys: Array, rows: Block, frequencies: Counter[int] | None
    ) -> ImportanceSample:
        sample_size = choose_sample_size(rows, MAX_SAMPLED_VALUES, 2 * _FOLD_COUNT, _MAX_SAMPLED_ROWS)
        if not frequencies or len(frequencies) > _MAX_DISTINCT_ROWS:
            frequencies = None
        return cls(row_count, DistinctRowSample.from_keys(keys, rows, sample_size), frequencies)


@dataclass(frozen=True)
class CountedRatio:
    """The density ratio (n(x, L) + n(x, U)) / n(x, L), from the counts n of each distinct labeled row x."""

    method: ClassVar[str] = "count"

    hashes: Array  # the sorted content hashes of the distinct labeled rows
    log_ratios: Array

    def compute_log_ratios(self, features: Matrix) -> Array:
        """Return the log ratio of each row of `features`, or NaN for a row that was not counted."""
        hashes = hash_rows(features, 0)
        indices = np.searchsorted(self.hashes, hashes) % len(self.hashes)
        return np.where(self.hashes[indices] == hashes, self.log_ratios[indices], np.nan)


@dataclass(frozen=True)
class LogisticRatio:
    """The density ratio 1 / (1 − P(unlabeled | x)), from a logistic regression."""

    method: ClassVar[str] = "logistic"

    columns: Array
    center: Array  # the origin of the squared terms, or empty if there are none
    coefficients: Array
    intercept: float

    def compute_log_ratios(self, features: Matrix) -> Array:
        terms = _expand_features(select_columns(features, self.columns), self.center)
        return np.logaddexp(0, terms @ self.coefficients + self.intercept)


Ratio = CountedRatio | LogisticRatio


@dataclass(frozen=True)
class WeightFunction:
    """The weight function scale · (ratio / max ratio) ^ power, capped at the largest weight in the sample."""

    ratio: Ratio
    power: float
    max_log_ratio: float
    scale: float = 1.0

    def compute_weights(self, features: Matrix) -> Array:
        """Return the weight of each row of `features`, which is 1 for a row without a ratio."""
        log_ratios = self.ratio.compute_log_ratios(features)
        weights = self.scale * np.exp(self.power * np.minimum(log_ratios - self.max_log_ratio, 0))
        return np.where(np.isnan(log_ratios), 1.0, weights)


def drop_corrupt_rows(labeled: ImportanceSample) -> tuple[ImportanceSample, dict[int, list[float]]]:
    """Return `labeled` without the sampled rows that have corrupt values, and those values by feature.

    One such value would set its feature's scale, and its row's ratio would be the maximum that scales all others.
    """
    columns, value_mask = find_corrupt_labeled_values(labeled.rows)
    is_valid = ~value_mask.any(1)
    if 2 * is_valid.sum() < len(is_valid):
        return labeled, {}
    values = {
        int(column): np.unique(to_dense(labeled.rows.features[:, [column]])[mask]).tolist()
        for column, mask in zip(columns, value_mask.T, strict=True)
    }
    sample = replace(labeled.sample, keys=labeled.sample.keys[is_valid], rows=labeled.rows.take(is_valid))
    return replace(labeled, sample=sample), values


def estimate_importance_weights(
    labeled: ImportanceSample, unlabeled: ImportanceSample | None, min_effective_fraction: float, seed: int
) -> WeightFunction:
    """Return a weight function with mean 1 on the `labeled` sample.

    The weights are tempered until the effective sample size is at least `min_effective_fraction` of the row count.
    """
    ratio: Ratio = _create_constant_ratio()
    if unlabeled:
        ratio = _count_ratio(labeled, unlabeled) or _fit_ratio(labeled, unlabeled, seed)
    if isinstance(ratio, CountedRatio):
        assert labeled.frequencies is not None
        log_ratios = ratio.log_ratios
        frequencies = np.array([labeled.frequencies[key] for key in ratio.hashes.tolist()], float)
    else:
        log_ratios, frequencies = ratio.compute_log_ratios(labeled.rows.features), np.ones(len(labeled.rows))
    relative_log_ratios = log_ratios - log_ratios.max()
    power = find_tempering_power(relative_log_ratios, min_effective_fraction * frequencies.sum(), frequencies)
    scale = frequencies.sum() / (frequencies @ np.exp(power * relative_log_ratios))
    return WeightFunction(ratio, power, float(log_ratios.max()), float(scale))


def _count_ratio(labeled: ImportanceSample, unlabeled: ImportanceSample) -> CountedRatio | None:
    """Return the ratio of the row counts, or None if too few unlabeled rows equal a labeled row to estimate it."""
    labeled_counts, unlabeled_counts = labeled.frequencies, unlabeled.frequencies
    if not (labeled_counts and unlabeled_counts):
        return None
    matched_count = sum(unlabeled_counts[key] for key in labeled_counts)
    mean_frequency = min(labeled.count / len(labeled_counts), unlabeled.count / len(unlabeled_counts))
    if not (
        2 * matched_count >= unlabeled.count or (matched_count and mean_frequency >= _MIN_MEAN_FREQUENCY)
    ):
        return None
    keys = sorted(labeled_counts)
    return CountedRatio(
        np.array(keys, np.uint64), np.log1p([unlabeled_counts[key] / labeled_counts[key] for key in keys])
    )


def _fit_ratio(labeled: ImportanceSample, unlabeled: ImportanceSample, seed: int) -> LogisticRatio:
    """Return the ratio from a logistic regression of the row's role on its features, and on their squares if few."""
    labeled_rows, unlabeled_rows = labeled.rows, unlabeled.rows
    odds_factor = (unlabeled.count / len(unlabeled_rows)) / (labeled.count / len(labeled_rows))
    features = stack_blocks([labeled_rows, unlabeled_rows]).features
    columns = (
        np.unique(features.indices) if sparse.issparse(features) else np.arange(labeled_rows.feature_count)
    )
    if not len(columns):
        return _create_constant_ratio()
    labeled_rows = labeled_rows.select_features(columns)
    unlabeled_rows = unlabeled_rows.select_features(columns)
    if bounds := TrainingData.from_arrays(
        labeled_rows.features, labeled_rows.labels, unlabeled_rows.features
    ).find_outlier_bounds():
        # A single sentinel such as −999 would dominate a feature's scale.
        unlabeled_rows = bounds.select_inliers(unlabeled_rows)
    features = stack_blocks([labeled_rows, unlabeled_rows]).features
    is_unlabeled = np.repeat([0.0, 1.0], [len(labeled_rows), len(unlabeled_rows)])
    centers = [np.empty(0)]
    if len(columns) <= _MAX_QUADRATIC_FEATURES:
        # Only squared terms can detect a change of variance.
        centers.append(to_dense(features).mean(0))
    fits = [_fit_ridge_logistic(_expand_features(features, center), is_unlabeled, seed) for center in centers]
    if not (valid_fits := [(fit, center) for fit, center in zip(fits, centers, strict=True) if fit]):
        return _create_constant_ratio()
    (_, coefficients, intercept), center = min(valid_fits, key=lambda pair: pair[0][0])
    return LogisticRatio(columns, center, coefficients, intercept + float(np.log(odds_factor)))


def _fit_ridge_logistic(features: Matrix, labels: Array, seed: int) -> tuple[float, Array, float] | None:
    """Return the cross-validated loss, coefficients and intercept of the best fit, or None for too few rows."""
    data = TrainingData.from_arrays(features, labels).assign_folds(_FOLD_COUNT, seed, True)
    assert data.labeled.block is not None
    if any(len(np.unique(data.labeled.block.folds[labels == label])) < 2 for label in (0, 1)):
        return None
    penalties = Penalties.from_rows((0, ridge * labels.var(), 0, 0, 0) for ridge in _RIDGE_PENALTIES)
    result, choice = run_search(
        data, Binomial(), Candidates.from_penalties(Settings(tol=1e-8), penalties), "cv"
    )
    coefficients, intercept = result.fits.coefficients[choice.index], result.fits.intercepts[choice.index]
    return choice.scores["cvLoss"][choice.index], coefficients[0], intercept.item()


def _create_constant_ratio() -> LogisticRatio:
    return LogisticRatio(np.empty(0, int), np.empty(0), np.empty(0), 0.0)


def _expand_features(features: Matrix, center: Array) -> Matrix:
    """Return `features` with the columns (x − center)² appended, or unchanged if `center` is empty."""
    return np.hstack([to_dense(features), (to_dense(features) - center) ** 2]) if len(center) else features
