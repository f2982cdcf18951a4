"""Convert a classifier's margins to class indices, with one threshold per class."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from s2spark.core.arrays import Array
from s2spark.exceptions import InputError


def resolve_thresholds(threshold: float, thresholds: list[float] | None, class_count: int) -> list[float]:
    """Return one threshold per class, from the Params `threshold` and `thresholds`."""
    if thresholds is None and class_count > 2 and threshold != 0.5:
        raise InputError(
            f"threshold={threshold} is for two classes, but the model has {class_count}. Set thresholds instead."
        )
    if thresholds is not None and len(thresholds) != class_count:
        raise InputError(
            f"thresholds has {len(thresholds)} values for {class_count} classes. Pass one per class."
        )
    return thresholds or ([1 - threshold, threshold] if class_count == 2 else [1.0] * class_count)


def compute_log_thresholds(thresholds: Sequence[float]) -> Array:
    """Return the amount that `thresholds` subtract from each margin. Two classes have one margin."""
    log_thresholds = [math.log(threshold) if threshold else -math.inf for threshold in thresholds]
    return np.array(log_thresholds if len(log_thresholds) > 2 else [log_thresholds[1] - log_thresholds[0]])


def classify_margins(margins: Array, thresholds: Sequence[float]) -> Array:
    """Return each row's class with the largest probability / threshold, as a float that is NaN for NaN `margins`."""
    log_thresholds = compute_log_thresholds(thresholds)
    classes = (
        (margins - log_thresholds).argmax(axis=1) if len(thresholds) > 2 else margins[:, 0] > log_thresholds
    )
    return np.where(np.isnan(margins[:, 0]), np.nan, classes)
