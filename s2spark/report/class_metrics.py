"""A classifier's held-out metrics, for the report's headline and tables."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from s2spark.core.arrays import Array
from s2spark.core.diagnostics.class_curves import MAX_BALANCED_PREVALENCE, ClassCurve
from s2spark.core.diagnostics.errors import OWN_LABELS_BASIS, Errors
from s2spark.model import FittedModel
from s2spark.model.threshold_metrics import find_positive_class, get_curves, get_primary_errors
from s2spark.search_result import SearchResult

_LISTED_RECALLS = np.array([0.95, 0.9, 0.75, 0.5, 0.25, 0.1])


class OperatingPoint(NamedTuple):
    """The recall and precision of a binary classifier at one decision threshold."""

    threshold: float
    recall: float
    precision: float

    def describe_metrics(self) -> str:
        if not self.recall:
            return "its recall is 0%"
        return f"its recall is {format_percentage(self.recall)} and its precision {format_percentage(self.precision)}"


@dataclass(frozen=True)
class ClassMetrics:
    """A classifier's held-out curves and error estimates, with the names of its label and classes."""

    label: str
    class_names: list[str]
    errors: Errors  # the error estimates of the source, or of the single target
    curves: list[ClassCurve]  # one curve per class
    # The last two fields apply only to binary classification.
    threshold: float  # the decision threshold on the probability of class 1
    positive_class: int

    @classmethod
    def from_search_result(cls, result: SearchResult, model: FittedModel) -> ClassMetrics | None:
        """Return the metrics of `model`, or None if it has no curves of at least two classes."""
        errors = get_primary_errors(model, result.has_domains)
        if not np.isfinite(errors.histograms.areas).any():
            return None
        threshold = (
            0.5 if model.thresholds is None else round(model.thresholds[1] / sum(model.thresholds), 12)
        )
        return cls(
            result.best.getLabelCol(),
            result.class_names,
            errors,
            get_curves(model, errors),
            threshold,
            find_positive_class(model, result.has_domains),
        )

    @property
    def is_binary(self) -> bool:
        return len(self.curves) == 2

    @property
    def prevalences(self) -> Array:
        return np.array([curve.prevalence for curve in self.curves])

    @property
    def is_imbalanced(self) -> bool:
        return bool(self.prevalences.max() > MAX_BALANCED_PREVALENCE)

    @property
    def positive_curve(self) -> ClassCurve:
        """The curve of a binary model's rare class, or of class 1 if neither class is rare."""
        return self.curves[self.positive_class]

    @property
    def positive_name(self) -> str:
        return self.class_names[self.positive_class]

    @property
    def auc(self) -> float:
        return compute_mean_auc(self.curves)

    @property
    def origin(self) -> str:
        """The rows whose held-out labels the metrics are measured on."""
        return "the target" if self.errors.basis == OWN_LABELS_BASIS else "the source"

    def find_better_point(self) -> OperatingPoint | None:
        """Return the point of `positive_curve` with the best F1, unless it is current or predicts every row."""
        curve, index = self.positive_curve, self.positive_curve.best_index
        if not index or curve.thresholds[index] == self.threshold:
            return None
        return OperatingPoint(curve.thresholds[index], curve.recall[index], curve.precision[index])

    def compute_current_point(self) -> OperatingPoint:
        """Return the point of `positive_curve` at the model's threshold."""
        recalls, precisions = self.compute_recalls_and_precisions()
        return OperatingPoint(self.threshold, recalls[self.positive_class], precisions[self.positive_class])

    def count_labels(self, class_index: int) -> int:
        return round(self.errors.histograms.get_curve(class_index, use_weights=False).positives.sum())

    def compute_recalls_and_precisions(self) -> tuple[Array, Array]:
        """Return each class's recall and precision at the model's thresholds, with NaN where one is undefined."""
        thresholds = self.curves[1].thresholds[1:]
        if self.is_binary and len(thresholds) and thresholds[0] <= self.threshold <= thresholds[-1]:
            recalls, precisions = np.transpose(
                [curve.interpolate_metrics(self.threshold) for curve in self.curves]
            )
            return recalls, precisions
        confusion = build_confusion_matrix(self.errors.pairs, len(self.curves))
        with np.errstate(invalid="ignore"):
            rates = confusion / confusion.sum(0)
            frequencies = np.nan_to_num(rates) * self.prevalences
            return rates.diagonal(), frequencies.diagonal() / frequencies.sum(1)

    def describe_imbalanced_label(self) -> str:
        """Return the headline for an imbalanced label, which reports AUC and recall instead of the error rate."""
        if not self.is_binary:
            majority_class = int(self.prevalences.argmax())
            other_recalls = np.delete(self.compute_recalls_and_precisions()[0], majority_class)
            recall_bounds = dict.fromkeys(
                format_percentage(reduce_recalls(other_recalls)) for reduce_recalls in (np.nanmin, np.nanmax)
            )
            prevalence = format_percentage(self.prevalences[majority_class])
            return (
                f"The mean AUC is {self.auc:.2f} for the classes of {self.label!r} (0.5 is chance). "
                f"{self.class_names[majority_class]!r} makes up {prevalence} of the rows, "
                f"and the recall of the other classes is {' to '.join(recall_bounds)}."
            )
        prevalence = format_percentage(self.positive_curve.prevalence)
        sentences = [
            f"The AUC is {self.auc:.2f} for {self.label!r} (0.5 is chance), "
            f"whose class {self.positive_name!r} makes up {prevalence} of the rows.",
            f"At the threshold {self.threshold:g}, {self.compute_current_point().describe_metrics()}.",
        ]
        if point := self.find_better_point():
            sentences.append(f"At {point.threshold:g}, which has the best F1, {point.describe_metrics()}.")
        if self.positive_class == 0:
            sentences.append(
                f"The threshold applies to the probability of {self.class_names[1]!r}. "
                f"To reverse that, train with --positive-class {self.class_names[0]!r}, or encode that class as 1."
            )
        return " ".join(sentences)

    def describe_basis(self) -> str:
        """Return the sentence with the count and the origin of the labels that the metrics are measured on."""
        text = f"That is measured on {self.errors.histograms.row_count:,} held-out labels of {self.origin}"
        if not self.is_binary:
            return f"{text}."
        return f"{text}, {self.count_labels(self.positive_class):,} of them {self.positive_name!r}."

    def tabulate_thresholds(self) -> pd.DataFrame:
        """Return the metrics of `positive_curve` at the best, the current and a few other thresholds."""
        curve = self.positive_curve
        is_current = curve.thresholds == self.threshold
        nearest_indices = abs(curve.recall - _LISTED_RECALLS[:, None]).argmin(1)
        indices = sorted({*nearest_indices, curve.best_index, *np.flatnonzero(is_current)} - {0})
        fractions = {
            f"rows predicted {self.positive_name!r}": curve.predicted_fraction,
            "recall": curve.recall,
            "precision": curve.precision,
            "error rate": curve.error_rate,
        }
        notes = {"current": is_current, "best F1": np.arange(len(is_current)) == curve.best_index}
        return pd.DataFrame(
            {
                "threshold": [f"{value:g}" for value in curve.thresholds[indices]],
                **{name: list(map(format_percentage, values[indices])) for name, values in fractions.items()},
                "F1": list(map(format_area, curve.f1[indices])),
                "": [", ".join(note for note, mask in notes.items() if mask[index]) for index in indices],
            }
        )

    def tabulate_classes(self) -> pd.DataFrame:
        """Return one row per class, in ascending order of AUC."""
        recalls, precisions = self.compute_recalls_and_precisions()
        table = pd.DataFrame(
            {
                "class": self.class_names,
                "labels": [self.count_labels(curve.class_index) for curve in self.curves],
                "recall": list(map(format_percentage, recalls)),
                "precision": list(map(format_percentage, precisions)),
                "AUC": [format_area(curve.auc) for curve in self.curves],
                "average precision": [format_area(curve.average_precision) for curve in self.curves],
            }
        )
        return table.iloc[np.argsort([curve.auc for curve in self.curves], kind="stable")]


def build_confusion_matrix(pairs: Array, class_count: int) -> Array:
    """Return the counts by predicted class (rows) and actual class, from `pairs` of (predicted, actual, count)."""
    predicted, actual, counts = pairs.T
    matrix = np.zeros((class_count, class_count))
    np.add.at(matrix, (predicted.astype(int), actual.astype(int)), counts)
    return matrix


def compute_mean_auc(curves: list[ClassCurve]) -> float:
    """Return the mean AUC of the classes that have one."""
    return float(np.nanmean([curve.auc for curve in curves]))


def format_percentage(fraction: float) -> str:
    """Return `fraction` as a percentage, with a decimal only near 0 and 100, or "" for NaN."""
    if np.isnan(fraction):
        return ""
    return f"{fraction:.1%}" if 0 < fraction < 0.0995 or 0.99 < fraction < 1 else f"{fraction:.0%}"


def format_area(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.2f}"
