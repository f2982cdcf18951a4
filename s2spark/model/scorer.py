"""Compute each row's margins, novelty and prediction interval with its domain's model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.diagnostics.imputation import ImputationModel
from s2spark.core.diagnostics.intervals import Intervals
from s2spark.core.diagnostics.novelty import NoveltyModels
from s2spark.model.contributions import ContributionModel


@dataclass(frozen=True)
class Scorer:
    """The arrays of a `FittedModel` that one set of outputs needs. Spark tasks receive only these.

    A domain index refers to the model's `keys`, and the index `len(keys)` refers to the source.
    """

    coefficients: Array  # (domains + 1) × outputs × features
    intercepts: Array
    accepts_source_rows: Array  # for each domain, whether its model is also valid on the source's rows
    novelty_models: NoveltyModels | None
    intervals: Intervals | None
    imputation: ImputationModel | None
    contributions: ContributionModel | None = None

    def compute_margins(self, features: Matrix, domain_indices: Array) -> Array:
        """Return the linear predictors without offsets (rows × outputs)."""
        margins, row_count = self.intercepts.take(domain_indices, 0), len(domain_indices)
        for output in range(margins.shape[1]):
            coefficients = self.coefficients[:, output]
            if sparse.issparse(features):
                row_indices = np.repeat(np.arange(row_count), np.diff(features.indptr))
                terms = features.data * coefficients[domain_indices[row_indices], features.indices]
                margins[:, output] += np.bincount(row_indices, terms, row_count)
            else:
                margins[:, output] += np.einsum("ij,ij->i", features, coefficients.take(domain_indices, 0))
        return margins

    def compute_novelty(self, features: Matrix, domain_indices: Array) -> Array:
        """Return each row's novelty, which exceeds 1 outside the distribution of its model's training rows."""
        assert self.novelty_models is not None
        novelty = self.novelty_models.compute_novelty(features, domain_indices)
        if len(row_indices := ((novelty > 1) & self.accepts_source_rows[domain_indices]).nonzero()[0]):
            source_indices = np.full(len(row_indices), len(self.intercepts) - 1)
            novelty[row_indices] = np.minimum(
                novelty[row_indices],
                self.novelty_models.compute_novelty(features[row_indices], source_indices),
            )
        return novelty

    def score(
        self, features: Matrix, domain_indices: Array, offsets: Array, is_imputed: Matrix | None = None
    ) -> dict[str, Array]:
        """Return "margin", with "novelty" if `novelty_models` is set, and "lower" and "upper" if `intervals` is.

        It also has "contributions" if that field is set.
        `is_imputed` is a sparse mask of the values in `features` that were missing.
        """
        scores = {"margin": self.compute_margins(features, domain_indices)}
        if self.contributions is not None:
            scores["contributions"] = self.contributions.compute_contributions(
                features, self.coefficients, domain_indices, scores["margin"]
            )
        if self.novelty_models is None:
            return scores
        scores["novelty"] = novelty = self.compute_novelty(features, domain_indices)
        imputation_errors = np.zeros(len(domain_indices))
        if self.imputation is not None and is_imputed is not None:
            imputation_errors = self.imputation.compute_errors(
                features, is_imputed, self.coefficients, domain_indices
            )
            imputation_novelty = self.imputation.compute_novelty(imputation_errors, domain_indices)
            scores["novelty"] = np.hypot(novelty, imputation_novelty)
        if self.intervals is not None:
            scores["lower"], scores["upper"] = self.intervals.compute_bounds(
                scores["margin"][:, 0] + offsets, domain_indices, novelty, imputation_errors
            )
        return scores


def expand_scores(scores: dict[str, Array], is_scored: Array) -> dict[str, Array]:
    """Return `scores` with a row for each entry of `is_scored`. Unscored rows have NaN, and an infinite novelty."""
    expanded_scores = {}
    for name, values in scores.items():
        fill_value = np.inf if name == "novelty" else np.nan
        expanded_scores[name] = np.full((len(is_scored), *values.shape[1:]), fill_value)
        expanded_scores[name][is_scored] = values
    return expanded_scores
