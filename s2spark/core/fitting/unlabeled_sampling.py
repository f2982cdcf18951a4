"""Decide which fraction of many unlabeled rows a default search reads."""

from __future__ import annotations

import math

from s2spark.core.limits import Limits

# The minimum sample size per labeled row. The sample then adds at most 5% to the standard error of a mean shift.
_ROWS_PER_LABELED_ROW = 10
# Validation rows are all read, so they must be a negligible part of the target's sample.
_ROWS_PER_VALIDATION_ROW = 100
_ROWS_PER_FEATURE = 100
# The sample must exceed `task_elements` despite its random size, or the plan would collect it in another pass.
_TASK_SIZE_FACTOR = 1.05
_MAX_FRACTION = 0.5  # a larger sample saves too little time


def choose_unlabeled_fraction(
    unlabeled_count: int, labeled_count: int, validation_count: int, feature_count: int, limits: Limits
) -> float:
    """Return the probability with which each of the `unlabeled_count` rows without a label is read."""
    sample_size = max(
        limits.sampled_rows,
        _ROWS_PER_LABELED_ROW * labeled_count,
        _ROWS_PER_VALIDATION_ROW * validation_count,
        _ROWS_PER_FEATURE * feature_count,
        _TASK_SIZE_FACTOR * limits.task_elements / feature_count,
    )
    return sample_size / unlabeled_count if sample_size <= _MAX_FRACTION * unlabeled_count else 1.0


def describe_unlabeled_sample(row_count: int, fraction: float) -> str:
    """Return the approximation of a search that read `row_count` unlabeled rows, as a clause."""
    standard_error = math.sqrt((1 - fraction) / row_count)
    return (
        f"reads a random {row_count:,} of the unlabeled rows, which gives each feature's mean a standard error of "
        f"{standard_error:.1%} of its standard deviation"
    )
