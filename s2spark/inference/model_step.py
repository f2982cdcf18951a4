"""The step of an s2net model or a search model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.arrow_vectors import find_finite_rows
from s2spark.core.data.blocks import select_columns
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.core.lazy import cached_property
from s2spark.core.objective.families import Family, expand_probabilities
from s2spark.exceptions import InputError
from s2spark.model import FittedModel
from s2spark.model.column_values import IndexLists, Vectors, to_arrow
from s2spark.model.domain_keys import DomainMatcher, format_domain_key, list_distinct_values
from s2spark.model.rows import IMPUTED, Rows
from s2spark.model.scorer import Scorer, expand_scores
from s2spark.model.thresholds import classify_margins


@dataclass(frozen=True)
class ModelStep:
    """A linear model for each domain, and its inverse link. An output column whose name is None is not added."""

    family: Family
    # Predictor over the full input vector: the target model, or the source model if there are domains.
    predictor: LinearPredictor
    features_col: str
    label_col: str
    prediction_col: str | None
    offset_col: str | None = None  # regression only
    # `raw_prediction_col`, `probability_col`, `thresholds` and `class_names` apply to classification only.
    raw_prediction_col: str | None = None
    probability_col: str | None = None
    thresholds: Sequence[float] = ()  # one threshold per class
    class_names: Sequence[str] = ()  # empty if the label column had no class names
    # The remaining fields apply to search models only. `fitted_model` is None for saved format 1.
    fitted_model: FittedModel | None = None
    feature_names: Sequence[str | None] = ()  # one name per input feature; None if unknown
    domain_col: str | None = None
    # If True, unknown domains use `fallback_predictor` instead of raising an error.
    keeps_unknown_domains: bool = False
    lower_col: str | None = None
    upper_col: str | None = None
    coverage: float = 0.9
    novelty_col: str | None = None
    contributions_col: str | None = None

    @property
    def domain_predictors(self) -> dict[DomainKey, LinearPredictor]:
        """Each domain's model, on the whole input vector. Without `domain_col`, the only key is None."""
        if not self.domain_col:
            return {None: self.predictor}
        model = self._require_fitted_model()
        return {
            key: self._expand_predictor(LinearPredictor(coefficients, intercepts))
            for key, coefficients, intercepts in zip(
                model.keys, model.coefficients, model.intercepts, strict=True
            )
        }

    @property
    def fallback_predictor(self) -> LinearPredictor:
        """The model of an unknown domain's rows, on the whole input vector."""
        return self._expand_predictor(self._require_fitted_model().baseline)

    @cached_property
    def domain_matcher(self) -> DomainMatcher:
        return DomainMatcher(self._require_fitted_model().keys)

    def apply(self, rows: Rows) -> None:
        features = rows.get_vectors(self.features_col, "featuresCol", self.predictor.feature_count).matrix
        offsets = rows.get_doubles(self.offset_col, "offsetCol") if self.offset_col else None
        if self.domain_col or self.contributions_col or self._has_diagnostics:
            scores = self._compute_scores(rows, features, offsets)
        else:
            scores = {"margin": self.predictor(features)}
        margins, outputs = scores["margin"], rows.outputs
        if self.family.has_classes:
            self._add_class_columns(rows, margins)
        elif self.prediction_col:
            margin = margins[:, 0] if offsets is None else margins[:, 0] + offsets
            # The log link uses `np.exp` to match `transform`, because `Family.compute_mean` clips the margin.
            outputs[self.prediction_col] = (
                np.exp(margin) if self.family.link == "log" else self.family.compute_mean(margin)
            )
        for score, name in (
            ("lower", self.lower_col),
            ("upper", self.upper_col),
            ("novelty", self.novelty_col),
        ):
            if name:
                outputs[name] = scores[score]
        if self.contributions_col:
            outputs[self.contributions_col] = Vectors(scores["contributions"], np.isnan(margins[:, 0]))

    def find_domain_indices(self, rows: Rows) -> Array:
        """Return each row's index in the keys of `fitted_model`, or their count for an unknown domain that is kept."""
        if not self.domain_col:
            return np.zeros(rows.row_count, int)
        column = to_arrow(rows.get_values(self.domain_col, "domainCol"))
        indices = self.domain_matcher.find_indices(column)
        is_unknown = indices == len(self._require_fitted_model().keys)
        if not self.keeps_unknown_domains and is_unknown.any():
            (value,), _ = list_distinct_values(column.slice(int(is_unknown.argmax()), 1))
            key_text = "null" if (key := format_domain_key(value)) is None else f"'{key[:60]}'"
            raise InputError(
                f"Column '{self.domain_col}' has the domain {key_text}, which the model has not seen. "
                'Call adapt() on its rows in Spark, or pass handleInvalid="keep" to load_model.'
            )
        return indices

    def _add_class_columns(self, rows: Rows, margins: Array) -> None:
        """Add the raw prediction, probability and class columns to `rows`, from `margins` (rows × outputs)."""
        is_null, is_binary = np.isnan(margins[:, 0]), margins.shape[1] == 1
        if self.raw_prediction_col:
            raw_predictions = np.concatenate([-margins, margins], axis=1) if is_binary else margins
            rows.outputs[self.raw_prediction_col] = Vectors(raw_predictions, is_null)
        if self.probability_col:
            probabilities = expand_probabilities(self.family.compute_mean(margins.T).T)
            rows.outputs[self.probability_col] = Vectors(probabilities, is_null)
        if self.prediction_col:
            rows.outputs[self.prediction_col] = classify_margins(margins, self.thresholds)

    def _compute_scores(self, rows: Rows, features: Matrix, offsets: Array | None) -> dict[str, Array]:
        """Return the result of `Scorer.score`, with NaN and an infinite novelty in rows with a non-finite feature."""
        imputed_indices: IndexLists | None = rows.outputs.get(IMPUTED)
        has_imputed_values = (
            imputed_indices is not None and self._has_diagnostics and imputed_indices.mask.any()
        )
        scorer = self._imputing_scorer if has_imputed_values else self._scorer
        is_valid = find_finite_rows(features)
        selection = slice(None) if (are_all_valid := is_valid.all()) else np.flatnonzero(is_valid)
        imputed_mask = None
        if imputed_indices is not None and has_imputed_values:
            imputed_mask = sparse.csr_array(
                select_columns(imputed_indices.mask[selection], self._feature_indices), dtype=float
            )
        scores = scorer.score(
            select_columns(features if are_all_valid else features[selection], self._feature_indices),
            self.find_domain_indices(rows)[selection],
            (np.zeros(rows.row_count) if offsets is None else offsets)[selection],
            imputed_mask,
        )
        return scores if are_all_valid else expand_scores(scores, is_valid)

    @property
    def _has_diagnostics(self) -> bool:
        return bool(self.lower_col or self.upper_col or self.novelty_col)

    @cached_property
    def _scorer(self) -> Scorer:
        return self._build_scorer(has_imputed_values=False)

    @cached_property
    def _imputing_scorer(self) -> Scorer:
        return self._build_scorer(has_imputed_values=True)

    def _build_scorer(self, has_imputed_values: bool) -> Scorer:
        coverage = self.coverage if self.lower_col or self.upper_col else None
        model = replace(self._require_fitted_model(), thresholds=self.thresholds)
        return model.build_scorer(
            self._has_diagnostics, coverage, has_imputed_values, bool(self.contributions_col)
        )

    @cached_property
    def _feature_indices(self) -> Array:
        """The index of each feature of `fitted_model` in the input vector."""
        return np.flatnonzero(self._require_fitted_model().feature_mask)

    def _expand_predictor(self, predictor: LinearPredictor) -> LinearPredictor:
        return predictor.expand_features(self._feature_indices, self.predictor.feature_count)

    def _require_fitted_model(self) -> FittedModel:
        if self.fitted_model is None:
            raise InputError(
                "This model lacks the summaries that domains, intervals, novelty and contributions need. "
                "Refit it with S2NetSearch."
            )
        return self.fitted_model
