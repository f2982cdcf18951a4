"""A domain's earlier model, and the tests that decide how new rows update it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.adaptation.anonymization import MIN_SAMPLES, MIN_SAMPLES_FOR_MEAN
from s2spark.core.adaptation.class_ensemble import SEMI_SUPERVISED
from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.adaptation.domain import StandardizedDomain
from s2spark.core.adaptation.gaussian_summary import GaussianSummary
from s2spark.core.adaptation.history import MAX_SKETCH_ROWS, LabelHistory, Sketch
from s2spark.core.adaptation.shift import LOW_VARIANCE, Shift
from s2spark.core.adaptation.source import Source
from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block
from s2spark.core.data.folds import compute_checksum
from s2spark.core.data.row_keys import match_row_keys

# From this row count, a batch's statistics are accurate enough to replace the earlier ones.
SUFFICIENT_ROWS = 40
_LOW_VARIANCES = (LOW_VARIANCE, 1e-4)
_AMBIGUOUS_ARTIFACT_FRACTION = 0.5
_OUTLIER_DEVIATIONS = 3  # the label outlier threshold, in multiples of `EarlierModel.expected_error`
_MIN_CLASS_ERROR = 0.05
_SIGNIFICANT_DISTANCE = 3  # the significance threshold, in multiples of `Shift.sampling_distance`


@dataclass(frozen=True)
class EarlierModel:
    """A domain's model before `adapt`."""

    model: Array  # outputs × (1 + columns), in the layout of `Source.baseline`
    # The summary of the rows that `model` was last adapted to; empty if they were too few.
    rows: GaussianSummary
    history: LabelHistory
    expected_error: float  # the value of `Errors.expected` for `model`
    shift_type: str
    corrections: tuple[str, ...]

    def compare(self, target: StandardizedDomain, shift: str) -> Update:
        """Return how the rows of `target` differ from the earlier ones. `shift` is the user's Param."""
        # Below `MIN_SAMPLES` standards no covariance is saved, so a population shift could be misclassified
        # as an instrument change.
        min_row_count = MIN_SAMPLES if self.history.standard_count else 1
        if self.rows.count < min_row_count or target.count < MIN_SAMPLES_FOR_MEAN:
            return Update(self, 0.0, 0.0)
        relative_target = StandardizedDomain(self.rows.replace_source(target.source), target.domain)
        changes = [Shift.from_target(relative_target, low_variance) for low_variance in _LOW_VARIANCES]
        # Only an instrument change shifts the mean along low-variance directions, which `residual_distance` measures.
        score = max(change.residual_distance for change in changes)
        if score or shift == "measurement":
            score = self._include_unexplained_distance(score, relative_target, changes[0])
        probability, artifact_fraction = float(np.clip(score - 0.5, 0, 1)), min(score, 1.0)
        is_significant = changes[0].distance > _SIGNIFICANT_DISTANCE * changes[0].sampling_distance
        if is_significant and not _has_low_variance_directions(self.rows.covariance):
            # Without low-variance directions the shift type is not identifiable, so the `shift` Param sets it.
            probability, artifact_fraction = float(shift == "measurement"), _AMBIGUOUS_ARTIFACT_FRACTION
        return Update(self, 0.0 if shift == "population" else probability, artifact_fraction)

    def is_superseded(self, source: Source, rows: Block, label_count: int) -> bool:
        """Return whether the labeled `rows` replace the `label_count` earlier ones, instead of adding to them.

        With keys, they do if they include all earlier rows, with other labels. Without keys, a larger batch may be a
        cumulative table, and replacing the earlier labels loses less than counting them twice.
        """
        history = self.history
        if not source.key_bits:
            return 0 < label_count < len(rows)
        repeated = rows.take(match_row_keys(rows.features, history.keys, source.key_bits))
        if not (len(history.checksums) and len(repeated) == len(history.keys) > 0):
            return False
        return compute_checksum(repeated) != int(history.checksums.sum(dtype=np.uint32))

    def discard_labels(self) -> EarlierModel:
        """Return the model without its labels. Its coefficients are the prior mean, if the history stores one."""
        model = self.history.prior_mean if self.history.prior_mean.size else self.model
        return replace(self, model=model, history=self.history.discard_labels())

    def _include_unexplained_distance(
        self, score: float, relative_target: StandardizedDomain, change: Shift
    ) -> float:
        """Return `score`, raised to the distance that a change of the mean label does not explain."""
        coefficients = self.model[:, 1:]
        variances = (
            self.rows.covariance.compute_variance(coefficients)
            + relative_target.covariance.compute_variance(coefficients)
        ) / 2
        squared_shift = ((coefficients @ relative_target.center) ** 2 / np.maximum(variances, 1e-300)).sum()
        unexplained_square = (
            change.distance**2 - 4 * change.sampling_distance**2 - squared_shift / change.dimensions
        )
        score = max(score, float(np.sqrt(max(unexplained_square, 0))))
        # Double `score` if the mean prediction shifted significantly, as an undetected instrument change then
        # adds more error.
        has_shifted = (
            squared_shift > _SIGNIFICANT_DISTANCE**2 * len(coefficients) * relative_target.sampling_variance
        )
        return 2 * score if has_shifted else score


def _has_low_variance_directions(covariance: Covariance) -> bool:
    if covariance.residual_variance:
        return bool((covariance.spectrum < LOW_VARIANCE).any())
    # A small `residual_dimension` indicates linear dependencies, such as one-hot columns that sum to 1.
    return bool(
        (covariance.eigenvalues < LOW_VARIANCE).any()
        or covariance.residual_dimension > 2 * len(covariance.eigenvectors)
    )


@dataclass(frozen=True)
class Update:
    """An earlier model, and how a new batch of rows differs from the rows that it was adapted to."""

    earlier: EarlierModel
    change_probability: float  # the probability that the instrument was replaced
    artifact_fraction: float  # the largest fraction of the change in the mean prediction that is an artifact

    @property
    def is_changed(self) -> bool:
        return self.change_probability > 0.5

    def keeps_model(self, row_count: int, shift: str) -> bool:
        """Return whether `row_count` new rows without new labels leave the earlier model unchanged."""
        earlier = self.earlier
        if self.is_changed or earlier.history.is_calibrated:
            return not self.is_changed
        if not earlier.corrections or shift not in ("auto", earlier.shift_type):
            return False
        if row_count < min(earlier.rows.count, SUFFICIENT_ROWS):
            return True
        # With `artifact_fraction` 0, keep the earlier model, because a refit could treat a population shift
        # as an artifact.
        return (
            not self.artifact_fraction
            and (earlier.shift_type == "measurement" or SEMI_SUPERVISED in earlier.corrections)
            and earlier.rows.count >= min(row_count, SUFFICIENT_ROWS)
        )

    def complete_target(self, target: StandardizedDomain) -> StandardizedDomain:
        """Return `target`, with the earlier rows' mean and covariance if it has too few rows to estimate them."""
        rows = self.earlier.rows
        if self.is_changed or target.count >= min(rows.count, SUFFICIENT_ROWS):
            return target
        return target.with_distribution(rows.center, rows.covariance)

    def resume_history(self, target: StandardizedDomain, new_prior_mean: Array) -> LabelHistory:
        """Return the label history with an explicit sketch and prior mean.

        `new_prior_mean` is adapted to the rows of `target` alone. It is averaged with the earlier one.
        """
        earlier, history = self.earlier, self.earlier.history
        if not history.sample_count:
            row_count = 0 if history.standard_count else earlier.rows.count
            return replace(history, prior_mean=earlier.model, prior_row_count=row_count)
        if not history.prior_mean.size:
            source, rows = target.source, earlier.rows
            rows = rows if rows.count else GaussianSummary(1, target.center, source.covariance)
            rows = replace(
                rows, covariance=rows.covariance.truncate(min(history.sample_count // 2, MAX_SKETCH_ROWS))
            )
            sketch = Sketch.from_summary(rows, history.sample_count * source.curvature, len(earlier.model))
            # The residuals of these pseudo-observations are unknown, so `sketch.count` is set to 0 for the
            # noise estimate.
            sketch = replace(sketch, discarded_count=-len(sketch.design))
            return replace(history, sketch=sketch, prior_mean=earlier.model, prior_row_count=0)
        has_enough_rows = target.count >= max(MIN_SAMPLES, min(history.prior_row_count, SUFFICIENT_ROWS))
        if self.is_changed or not (history.prior_row_count and has_enough_rows):
            return history
        row_count = history.prior_row_count + target.count
        step = target.count / row_count * (new_prior_mean - history.prior_mean)
        return replace(
            history,
            sketch=history.sketch.shift_prior(step),
            prior_mean=history.prior_mean + step,
            prior_row_count=row_count,
        )

    def compute_weight_factors(self, source: Source, rows: Block, samples: Array) -> Array:
        """Return a factor for the weight of each labeled row, below 1 if its sample alone contradicts the model.

        One mistyped label would otherwise be fitted as a new offset. It still raises `expected_error`, so that the next
        label which agrees with it is accepted.
        """
        earlier, factors = self.earlier, np.ones(len(rows))
        has_reliable_error = (
            earlier.history.sample_count >= MIN_SAMPLES_FOR_MEAN and earlier.expected_error > 0
        )
        if source.has_classes or self.is_changed or not has_reliable_error:
            return factors
        means = source.predict_means(earlier.model, rows)[0]
        scales = earlier.expected_error * np.sqrt(
            np.maximum(source.family.compute_variance(means) / source.curvature, 1)
        )
        residuals = (rows.labels - means) / scales
        for signed_residuals in (residuals, -residuals):
            if len(np.unique(samples[signed_residuals > _OUTLIER_DEVIATIONS * 2 / 3])) == 1:
                factors = np.where(
                    signed_residuals > _OUTLIER_DEVIATIONS, 1 / np.maximum(signed_residuals, 1) ** 4, factors
                )
        return factors

    def find_repeated_labels(self, source: Source, rows: Block) -> Array:
        """Return a mask of the labeled `rows` that must not train the model again."""
        history = self.earlier.history
        is_duplicate = match_row_keys(rows.features, history.keys, source.key_bits)
        is_duplicate |= compute_checksum(rows) in history.checksums
        if self.is_changed:
            return is_duplicate
        is_obsolete = match_row_keys(rows.features, history.obsolete_keys, source.key_bits) & ~is_duplicate
        # If their residuals are too large, `is_duplicate` rows have corrected labels and are used again, and
        # `is_obsolete` rows come from the previous instrument and are skipped.
        if self.is_contradicted(source, rows.take(is_duplicate)):
            is_duplicate[:] = False
        if self.is_contradicted(source, rows.take(is_obsolete)):
            return np.asarray(is_duplicate | is_obsolete)
        return is_duplicate

    def is_contradicted(self, source: Source, rows: Block) -> bool:
        """Return whether the residuals of the labeled `rows` are too large for the earlier model's expected error."""
        error = self.earlier.expected_error
        mean_square = 2 * max(error, _MIN_CLASS_ERROR) if source.has_classes else error**2
        return are_labels_changed(source, self.earlier.model, mean_square, rows)


def are_labels_changed(source: Source, model: Array, mean_square: float, rows: Block) -> bool:
    """Return whether `model`, whose held-out error is `mean_square`, cannot have been trained on these labels.

    The old labels are not saved, so this is a test of the residuals' mean and of their size.
    """
    if not len(rows):
        return False
    residuals = source.family.encode_targets(rows.labels) - source.predict_means(model, rows)
    error, standard_error = np.sqrt(mean_square), 1 / np.sqrt(len(rows))
    bias = np.linalg.norm(np.median(residuals, axis=1) if source.family.is_quadratic else residuals.mean(1))
    is_biased = bias > error * (0.25 + 3 * standard_error)
    median_residual = np.median(np.linalg.norm(residuals, axis=0))
    return bool(is_biased or median_residual > error * (1.25 + 2 * standard_error))
