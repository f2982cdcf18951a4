"""Drift detection: whether a domain's new rows differ from those that its model was adapted to.

The mean is tested in three projections: all features, the low-variance directions, and the linear predictor. A fourth
test counts novel rows, which detects a change of variance. A fifth finds stuck features.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from s2spark.core.adaptation import SAMPLE_ROWS, Domain, Shift, Source
from s2spark.core.adaptation.class_balance import compute_balancing_shift
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.arrays import Array
from s2spark.core.data.unlabeled_replicates import estimate_replicate_count
from s2spark.core.diagnostics.beta_binomial import compute_upper_tail
from s2spark.core.diagnostics.novelty import NoveltyScaler
from s2spark.core.diagnostics.profile import Profile
from s2spark.core.diagnostics.stuck_features import find_stuck_features

FALSE_POSITIVE_RATE = 0.01  # the family-wise false positive rate, over all tests and domains
_RIDGES = (1.0, 1e-4)  # ridge penalties, relative to a feature's variance
_TEST_COUNT = len(_RIDGES) + 3
# The largest mean shift that is never reported as drift, in units of the rows' root mean square distance from
# their mean.
_NEGLIGIBLE_DISTANCE = 0.15
_EXPECTED_NOVEL_FRACTION, _NEGLIGIBLE_NOVEL_FRACTION = 0.03, 0.1
_LIMIT_ERROR = 4  # the relative error of a novelty limit, times the square root of the old row count
_MAX_PROJECTED_ROWS = 256


@dataclass(frozen=True)
class DriftDetector:
    """The drift tests for one domain."""

    source: Source
    scaler: NoveltyScaler
    profile: Profile
    coefficients: Array  # outputs × features
    extremes: Array | None = None  # the labeled rows' minima and maxima. None disables the stuck-feature test

    def compute_metrics(
        self, domain: Domain, excluded_count: int = 0, replicate_count: float = 1.0, domain_count: int = 1
    ) -> dict[str, Any]:
        """Return the domain's row of the `drift` table.

        `excluded_count` rows were excluded from `domain`. `replicate_count` is the known count of rows per sample. The
        significance level is divided by `domain_count`.
        """
        source, profile, row_count = self.source, self.profile, domain.moments.count
        target = StandardizedDomain(profile.replace_source(source), domain)
        if not profile.center.any():
            # The old rows are the source's, whose mean is weighted, unlike that of the new rows.
            center = target.center - compute_balancing_shift(source, target.center)
            target = target.with_distribution(center, target.covariance)
        coefficients = source.standardize_coefficients(self.coefficients)
        replicate_count = max(
            replicate_count, profile.replicate_count, estimate_replicate_count(domain.sample, row_count)
        )
        sample_counts = max(profile.count / replicate_count, 1), max(row_count / replicate_count, 1)

        novelty, p_values = np.zeros(1), []
        if (sample := domain.sample) is not None:
            novelty = profile.novelty_model.compute_novelty(self.scaler, sample)
            p_values = [
                projection.compute_p_value(*sample_counts)
                for projection in _build_projections(target, coefficients)
            ]

        def compute_novel_fraction(limit: float) -> float:
            return float(row_count * np.mean(novelty > limit) + excluded_count) / (row_count + excluded_count)

        # Raise the novelty limit by its estimation error, which decreases with the old sample count.
        novel_fraction = compute_novel_fraction(
            1 + _LIMIT_ERROR / np.sqrt(min(sample_counts[0], SAMPLE_ROWS))
        )
        sample_count = min(len(novelty) + excluded_count, SAMPLE_ROWS) / replicate_count
        p_values.append(_compute_novelty_p_value(novel_fraction, sample_count, sample_counts[0]))

        significance, stuck_features = FALSE_POSITIVE_RATE / _TEST_COUNT / domain_count, []
        if sample is not None and self.extremes is not None:
            stuck_features = find_stuck_features(
                source, self.extremes, profile, coefficients, sample, replicate_count, significance
            )

        prediction_shifts = coefficients @ target.center
        return {
            "numRows": row_count + excluded_count,
            "numSetAside": excluded_count,
            **Shift.from_target(target).metrics,
            "predictionShift": float(
                prediction_shifts[0] if len(prediction_shifts) == 1 else np.linalg.norm(prediction_shifts)
            ),
            "novelShare": compute_novel_fraction(1),
            "drifted": bool(min(p_values) < significance or stuck_features),
            "stuckFeatures": stuck_features,
        }


@dataclass(frozen=True)
class _Projection:
    """A projection that depends only on the old rows, so the new rows estimate its variance without bias."""

    mean_shift: Array  # the new rows' mean minus the old rows' mean
    rows: Array  # a sample of the new rows
    old_square: float  # the old rows' mean squared distance from their mean
    new_square: float

    def compute_p_value(self, old_count: float, new_count: float) -> float:
        """Return the p-value of the difference between the means, by Dempster's test."""
        # Use at least `old_square`, because a small sample without rare categories or tail values
        # underestimates the variance.
        square = max(self.new_square * new_count / max(new_count - 1, 1), self.old_square)
        if (
            not square
            or self.mean_shift @ self.mean_shift <= _NEGLIGIBLE_DISTANCE**2 * square
            or old_count < 2
        ):
            return 1.0
        dimension = self._estimate_dimension(old_count, new_count)
        residual_degrees = max(min(len(self.rows), new_count) - 1, 1)
        ratio = self.mean_shift @ self.mean_shift / square / (1 / old_count + 1 / new_count)
        return float(special.fdtrc(dimension, dimension * residual_degrees, ratio))

    def _estimate_dimension(self, old_count: float, new_count: float) -> float:
        """Return the effective dimension. It uses products of distinct rows, as Chen and Qin do, to resist outliers."""
        row_count, rows = len(self.rows), self.rows - self.rows.mean(0)
        products = rows @ rows.T * row_count / max(row_count - 1, 1)
        squares = products.diagonal()
        if row_count < 4 or not squares.any():
            return 1.0
        pair_products = (products + (squares[:, None] + squares - squares.mean()) / row_count)[
            ~np.eye(row_count, dtype=bool)
        ]
        # Add the estimation variance of the old rows' mean square, and treat `missing_variance` as one direction.
        estimation_variance = (
            squares.var() * (1 / row_count + 1 / old_count) / (1 + old_count / new_count) ** 2 / 2
        )
        missing_variance = max(self.new_square - squares.mean(), 0)
        variance = max(np.mean(pair_products**2) + estimation_variance + missing_variance**2, 1e-300)
        return float(np.clip((squares.mean() + missing_variance) ** 2 / variance, 1, len(self.mean_shift)))


def _build_projections(target: StandardizedDomain, coefficients: Array) -> Iterator[_Projection]:
    """Yield the projection on the linear predictors, and then a whitening one for each of `_RIDGES`."""
    old, new = target.source.covariance, target.covariance
    center, rows = target.center, target.dense_rows[:_MAX_PROJECTED_ROWS]
    predictor_variance = old.compute_variance(coefficients).sum()
    # A truncated covariance lacks the correlations of rare features, which contribute to the fit.
    if old.is_residual_dominated:
        predictor_variance = max(
            predictor_variance, target.source.label_variance / target.source.curvature**2
        )
    yield _Projection(
        coefficients @ center,
        rows @ coefficients.T,
        predictor_variance,
        new.compute_variance(coefficients).sum(),
    )
    for ridge in _RIDGES:
        factors = (old.spectrum + ridge) ** -0.5
        old_square = (
            old.spectrum * factors**2 @ np.append(np.ones(len(old.eigenvectors)), old.residual_dimension)
        )
        yield _Projection(
            old.scale_vectors(center, factors),
            old.scale_vectors(rows, factors),
            old_square,
            target.compute_mahalanobis_square(ridge),
        )


def _compute_novelty_p_value(fraction: float, row_count: float, old_count: float) -> float:
    """Return the p-value of a novel `fraction` of `row_count` rows, for limits that were set on `old_count` rows."""
    if fraction <= _NEGLIGIBLE_NOVEL_FRACTION:
        return 1.0
    row_count = max(int(row_count), 1)
    return compute_upper_tail(
        int(fraction * row_count + 1e-9), row_count, 1 + _EXPECTED_NOVEL_FRACTION * old_count, old_count
    )
