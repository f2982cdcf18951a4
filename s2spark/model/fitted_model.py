"""The linear model of each domain, and the source statistics from which more domains can be adapted."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from s2spark.core.adaptation import Source
from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.adaptation.ensemble import describe_weights
from s2spark.core.adaptation.method import OUTLIERS_IGNORED
from s2spark.core.adaptation.update import EarlierModel
from s2spark.core.adapter import DomainModel, EarlierDomain
from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.arrow_vectors import find_finite_rows
from s2spark.core.data.blocks import select_columns
from s2spark.core.data.moments import Moments
from s2spark.core.diagnostics.imputation import MAX_IMPUTATION_RANK, ImputationModel
from s2spark.core.diagnostics.intervals import Intervals, validate_coverage
from s2spark.core.diagnostics.novelty import NoveltyModels
from s2spark.core.diagnostics.profile import Profile, Reference
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.core.limits import MAX_DOMAIN_COEFFICIENTS, MAX_DOMAINS
from s2spark.core.objective.families import OFFSET_FAMILY_SETTINGS, expand_probabilities
from s2spark.exceptions import InputError, format_name_list
from s2spark.model.contributions import ContributionModel
from s2spark.model.domain_keys import DomainMatcher, format_domain_key
from s2spark.model.scorer import Scorer, expand_scores
from s2spark.model.thresholds import classify_margins


@dataclass(frozen=True)
class Predictions:
    """One entry per row. A row with a non-finite feature has NaN outputs and an infinite novelty."""

    prediction: Array  # the expected label, or the class index
    novelty: Array  # above 1 for a row outside the training distribution of its domain's model
    probability: Array | None = None  # rows × classes, for a classifier
    lower: Array | None = None  # the bounds of the prediction interval, if `coverage` was given
    upper: Array | None = None


@dataclass(frozen=True)
class FittedModel:
    """The coefficients and statistics of each domain, with no training row. A single target has the key None."""

    source: Source
    labeled: Moments  # the moments of the source's rows, with their extremes
    reference: Reference
    fingerprints: list[int]  # the row hash sums, as in `Adapter.fingerprints`
    keys: list[DomainKey]
    table: pd.DataFrame  # one row per key: its row counts, shift, corrections and estimated error
    coefficients: Array  # keys × outputs × features
    intercepts: Array  # keys × outputs
    profiles: list[Profile]
    # A mask of the input vector's entries that are this model's features. None selects all entries.
    input_mask: Array | None = None
    thresholds: Sequence[float] | None = None  # set by `apply_thresholds`

    @classmethod
    def from_domain_models(
        cls, source: Source, labeled: Moments, reference: Reference, models: Mapping[DomainKey, DomainModel]
    ) -> FittedModel:
        """Return the model whose domains are the keys of `models`, in that order."""
        shape = len(models), source.family.outputs
        return cls(
            source,
            labeled,
            reference,
            fingerprints=[model.fingerprint for model in models.values() if model.fingerprint],
            keys=list(models),
            table=pd.DataFrame(map(_build_domain_row, models.values())),
            coefficients=np.reshape(
                [model.adapted.coefficients for model in models.values()], (*shape, source.feature_count)
            ),
            intercepts=np.reshape([model.adapted.intercepts for model in models.values()], shape),
            profiles=[model.profile for model in models.values()],
        )

    @property
    def baseline(self) -> LinearPredictor:
        """The source's supervised model."""
        return LinearPredictor(*self.source.unstandardize_model(self.source.baseline))

    @property
    def source_profile(self) -> Profile:
        return self.reference.profile

    @property
    def domain_table(self) -> pd.DataFrame:
        """`table`, with the keys in a first column "domain"."""
        return pd.concat([pd.Series(self.keys, name="domain", dtype=object), self.table], axis=1)

    @property
    def feature_mask(self) -> Array:
        """`input_mask`, or an all-true mask if that is None."""
        return np.ones(self.coefficients.shape[2], bool) if self.input_mask is None else self.input_mask

    def get_predictor(self, key: DomainKey) -> LinearPredictor:
        index = self.keys.index(key)
        return LinearPredictor(self.coefficients[index], self.intercepts[index])

    def predict(
        self,
        features: Matrix,
        *,
        domains: DomainKey | Sequence[DomainKey] = None,
        offsets: ArrayLike = 0.0,
        coverage: float | None = None,
        allow_unknown_domains: bool = False,
    ) -> Predictions:
        """Return the predictions for `features` (rows × input features, dense or sparse).

        `domains` and `offsets` hold one value for all rows, or one per row. With `allow_unknown_domains`, a
        domain that is not in `keys` gets the source's model. With `coverage`, the result has intervals.
        """
        features, is_finite = self._prepare_features(features)
        family, row_count = self.source.family, len(is_finite)
        domain_indices = self._find_domain_indices(domains, row_count, allow_unknown_domains)[is_finite]
        row_offsets = _broadcast_to_rows(np.asarray(offsets, float), row_count, "offsets")
        if row_offsets[is_finite].any() and not family.takes_offsets:
            raise InputError(f"offsets require a model with {OFFSET_FAMILY_SETTINGS}.")
        scorer = self.build_scorer(coverage=coverage)
        scores = expand_scores(scorer.score(features, domain_indices, row_offsets[is_finite]), is_finite)
        margins, novelty = scores["margin"], scores["novelty"]
        means = family.compute_mean(margins.T + row_offsets).T
        if family.has_classes:
            probability = expand_probabilities(means)
            classes = classify_margins(margins, self.thresholds or [1.0] * probability.shape[1])
            return Predictions(classes, novelty, probability)
        return Predictions(means[:, 0], novelty, lower=scores.get("lower"), upper=scores.get("upper"))

    def build_scorer(
        self,
        with_novelty: bool = True,
        coverage: float | None = None,
        has_imputed_values: bool = False,
        with_contributions: bool = False,
    ) -> Scorer:
        """Return a scorer of the margins and the requested outputs. `coverage` adds intervals and the novelty."""
        profiles, baseline = [*self.profiles, self.source_profile], self.baseline
        novelty_models = intervals = None
        if coverage is not None:
            self._validate_coverage(coverage)
            intervals = Intervals.from_errors(
                self.source.family, [profile.errors for profile in profiles], coverage
            )
        if with_novelty or coverage:
            novelty_models = NoveltyModels.from_models(
                self.reference.scaler, [profile.novelty_model for profile in profiles]
            )
        is_recalibrated = (self.table["shift"] == "measurement") & (self.table["corrections"] != "")
        return Scorer(
            np.concatenate([self.coefficients, baseline.coefficients[None]]),
            np.concatenate([self.intercepts, baseline.intercepts[None]]),
            np.append(~is_recalibrated, False),
            novelty_models,
            intervals,
            self._build_imputation_model(profiles) if has_imputed_values else None,
            self._build_contribution_model() if with_contributions else None,
        )

    def apply_thresholds(self, thresholds: Sequence[float]) -> FittedModel:
        """Return a copy that predicts the class with the largest probability / threshold, with its error rates."""
        if not np.ptp(thresholds):
            return self
        log_thresholds, source_errors = np.log(np.maximum(thresholds, 1e-300)), self.source_profile.errors
        source_profile, *profiles = (
            replace(profile, errors=profile.errors.apply_thresholds(log_thresholds, source_errors))
            for profile in [self.source_profile, *self.profiles]
        )
        return replace(
            self,
            reference=replace(self.reference, profile=source_profile),
            profiles=profiles,
            table=self.table.assign(
                estimatedError=[profile.errors.expected for profile in profiles],
                errorBasis=[profile.errors.basis for profile in profiles],
            ),
            thresholds=thresholds,
        )

    def get_earlier_domains(self, keys: Container[DomainKey]) -> dict[DomainKey, EarlierDomain]:
        """Return the domains among `keys`, in the form that `Adapter` updates."""
        source, domains = self.source, {}
        for index, (key, row) in enumerate(zip(self.keys, self.table.to_dict("records"), strict=True)):
            if key not in keys:
                continue
            profile, corrections = self.profiles[index], row["corrections"].split(", ")
            model = EarlierModel(
                source.standardize_models(self.coefficients[index], self.intercepts[index]),
                profile.get_domain_summary(),
                profile.history,
                profile.errors.expected,
                row["shift"],
                tuple(name for name in corrections if name not in ("", OUTLIERS_IGNORED)),
            )
            counts = [row["numUnlabeled"], row["numLabeled"] - row["numValidation"], row["numValidation"]]
            domains[key] = EarlierDomain(model, profile, np.array(counts))
        return domains

    def update_domains(self, models: Mapping[DomainKey, DomainModel], keep_others: bool) -> FittedModel:
        """Return a copy with the domains of `models` added or replaced. The others remain only with `keep_others`."""
        added_model = FittedModel.from_domain_models(self.source, self.labeled, self.reference, models)
        kept_indices = [index for index, key in enumerate(self.keys) if keep_others and key not in models]
        return replace(
            self,
            fingerprints=sorted({*self.fingerprints, *added_model.fingerprints}),
            keys=[self.keys[index] for index in kept_indices] + added_model.keys,
            table=pd.concat([self.table.iloc[kept_indices], added_model.table], ignore_index=True)
            if kept_indices
            else added_model.table,
            coefficients=np.concatenate([self.coefficients[kept_indices], added_model.coefficients]),
            intercepts=np.concatenate([self.intercepts[kept_indices], added_model.intercepts]),
            profiles=[self.profiles[index] for index in kept_indices] + added_model.profiles,
        )

    def _prepare_features(self, features: Matrix) -> tuple[Matrix, Array]:
        """Return the model's columns of the rows whose values are all finite, and the mask of those rows."""
        is_sparse = sparse.issparse(features)
        features = sparse.csr_array(features, dtype=float) if is_sparse else np.asarray(features, float)
        mask = self.feature_mask
        if features.ndim != 2 or features.shape[1] != len(mask):
            raise InputError(f"features must have shape (rows, {len(mask)}); got {features.shape}.")
        is_finite = find_finite_rows(features)
        finite_rows = features if is_finite.all() else features[is_finite]
        return select_columns(finite_rows, np.flatnonzero(mask)), is_finite

    def _find_domain_indices(
        self, domains: DomainKey | Sequence[DomainKey], row_count: int, allow_unknown: bool
    ) -> Array:
        """Return each row's index in `keys`. With `allow_unknown`, an unknown domain has the index `len(keys)`."""
        values = _broadcast_to_rows(np.asarray(domains, object), row_count, "domains")
        value_indices, distinct_values = pd.factorize(values, use_na_sentinel=False)
        domain_values = [None if pd.isna(value) else value for value in distinct_values]
        indices = np.array(list(map(DomainMatcher(self.keys).find_index, domain_values)), int)
        if not allow_unknown and len(unknown_indices := np.flatnonzero(indices == len(self.keys))):
            unknown_keys = [format_domain_key(domain_values[index]) for index in unknown_indices]
            raise InputError(
                f"The model has no domain {format_name_list(unknown_keys)}: it has {format_name_list(self.keys)}. "
                "Pass those as domains, or set allow_unknown_domains=True to use the source's model."
            )
        return indices[value_indices]

    def _validate_coverage(self, coverage: float) -> None:
        """Raise `InputError` unless the model can compute prediction intervals at `coverage`."""
        validate_coverage(coverage)
        if self.source.has_classes:
            raise InputError(
                "Intervals apply only to regression. Unset lowerCol and upperCol, and read probabilityCol."
            )
        if not self.source_profile.errors.count:
            raise InputError(
                "Intervals need held-out labels, and this model had no folds. Refit with numFolds of 2 or more."
            )

    def _build_contribution_model(self) -> ContributionModel:
        thresholds = self.thresholds or [1.0] * self.source.family.outputs
        return ContributionModel(self.labeled.center, self.feature_mask, thresholds)

    def _build_imputation_model(self, profiles: list[Profile]) -> ImputationModel:
        source = self.source
        errors = np.array([profile.errors.expected for profile in profiles]) / source.curvature
        if source.has_classes or not np.isfinite(errors).all():
            errors = np.full(len(profiles), 1.0 if source.has_classes else np.sqrt(source.noise_variances[0]))
        means = source.center + source.scale * np.stack([profile.center for profile in profiles])
        return ImputationModel(
            source.columns, source.scale, source.covariance.truncate(MAX_IMPUTATION_RANK), means, errors
        )


def validate_domain_count(domain_count: int, coefficients_per_domain: int = 1) -> None:
    """Raise an InputError if the domains or their coefficients exceed the limits."""
    if domain_count > MAX_DOMAINS:
        raise InputError(
            f"There are more than {MAX_DOMAINS:,} domains, which is the limit. Name a column with fewer values, "
            "such as an instrument or a site, or fit a model for each subset of the domains."
        )
    if domain_count > 1 and domain_count * coefficients_per_domain > MAX_DOMAIN_COEFFICIENTS:
        raise InputError(
            f"{domain_count:,} domains of {coefficients_per_domain:,} coefficients each exceed the limit of "
            f"{MAX_DOMAIN_COEFFICIENTS:,} in total. Use fewer features, or fit a model for each subset of the domains."
        )


def create_no_domains_error() -> InputError:
    """Return the error for a domainCol that is set on a model with a single target."""
    return InputError(
        "This model has one target, and no domains. Call adapt() to add them, or unset domainCol."
    )


def _broadcast_to_rows(values: Array, row_count: int, name: str) -> Array:
    """Return the scalar or per-row `values` with the shape (`row_count`,). An error names the argument `name`."""
    if values.shape not in ((), (row_count,)):
        raise InputError(f"{name} must be a scalar or have shape ({row_count},); got {values.shape}.")
    return np.broadcast_to(values, row_count)


def _build_domain_row(model: DomainModel) -> dict[str, Any]:
    """Return the domain's row of `FittedModel.table`."""
    adapted, (unlabeled_count, source_count, validation_count) = model.adapted, model.counts.tolist()
    return {
        "numLabeled": source_count + validation_count,
        "numUnlabeled": unlabeled_count,
        "numValidation": validation_count,
        "numStandards": adapted.history.standard_count,
        "numSetAside": model.excluded_count,
        **adapted.shift.metrics,
        "shift": adapted.shift_type,
        "corrections": ", ".join(adapted.corrections),
        "estimatedError": model.profile.errors.expected,
        "errorBasis": model.profile.errors.basis,
        "candidates": describe_weights(adapted.candidate_weights) if adapted.corrections else "",
    }
