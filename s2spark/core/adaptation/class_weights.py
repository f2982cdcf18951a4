"""Calibrate and weight classifiers by their log-loss on labels that did not train them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from s2spark.core.adaptation.class_candidates import compute_probabilities
from s2spark.core.arrays import Array
from s2spark.core.lazy import cached_property

_LEARNING_RATE = 0.3  # Candidate weights are proportional to exp(−`_LEARNING_RATE` × the summed log-loss).
_MAGNITUDES = np.geomspace(0.05, 16, 28)  # the calibration grid of `compute_magnitude` values
_PRIOR_MAGNITUDE_RANGE = 0.1, 3


@dataclass(frozen=True)
class CandidateLosses:
    logits: Array  # candidates × classes × rows, with a magnitude near 1
    offsets: Array  # classes × 1, added to the calibrated logits
    labels: Array  # each row's class index
    prior_weights: Array
    prior_magnitude: float  # the median of the log-normal prior on each calibrated magnitude
    prior_deviation: float = 0.5  # the standard deviation of the log magnitude under that prior

    def fit_weights(self, rows: Array | slice = slice(None)) -> tuple[Array, Array]:
        """Return each candidate's calibrated magnitude and its weight, from its loss on `rows`."""
        total_losses = self._losses[..., rows].sum(2)
        penalties = np.log(_MAGNITUDES / np.clip(self.prior_magnitude, *_PRIOR_MAGNITUDE_RANGE)) ** 2
        penalties /= 2 * self.prior_deviation**2
        best_indices = (total_losses + penalties[:, None]).argmin(0)
        log_weights = (
            np.log(self.prior_weights)
            - _LEARNING_RATE * total_losses[best_indices, np.arange(len(best_indices))]
        )
        return _MAGNITUDES[best_indices], special.softmax(log_weights)

    def combine_logits(self, folds: Array) -> Array:
        """Return the weighted mean of the logits (classes × rows), with each fold's weights from the other folds."""
        combined = np.empty(self.logits.shape[1:])
        for fold in np.unique(folds):
            magnitudes, weights = self.fit_weights(folds != fold)
            combined[:, folds == fold] = np.tensordot(
                magnitudes * weights, self.logits[..., folds == fold], 1
            )
        return combined

    @cached_property
    def _losses(self) -> Array:
        """The log-loss for each of `_MAGNITUDES`, each candidate and each row."""
        _, class_count, row_count = self.logits.shape
        logits, offsets = self.logits.astype(np.float32), self.offsets.astype(np.float32)
        label_indices = slice(None), self.labels, np.arange(row_count)
        probabilities = np.array(
            [
                compute_probabilities(magnitude * logits + offsets)[label_indices]
                for magnitude in _MAGNITUDES.tolist()
            ],
            float,
        )
        # Smoothing bounds the loss of a mislabeled row, or of a class that is absent from the training folds.
        return np.asarray(-np.log(probabilities + (1 / class_count - probabilities) / (row_count + 1)))
