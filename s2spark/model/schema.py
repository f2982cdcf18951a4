"""The saved keys of a `FittedModel`. They are literals, so renaming an attribute does not change the format.

To save another attribute, add its line here and a default for older models in `migrations.py`.
"""

from __future__ import annotations

from s2spark.core.adaptation import Source
from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.adaptation.history import LabelHistory, Sketch
from s2spark.core.data.moments import Moments
from s2spark.core.diagnostics.class_curves import ScoreHistograms
from s2spark.core.diagnostics.errors import Errors
from s2spark.core.diagnostics.novelty import NoveltyModel, NoveltyScaler
from s2spark.core.diagnostics.profile import Profile, Reference
from s2spark.core.objective.families import REGRESSION_FAMILIES, Binomial
from s2spark.model.fitted_model import FittedModel
from s2spark.model.serialization import AS_ARRAY, Field, define_schema, pack_item, pack_list


def _build_source(field: Field[Source]) -> Source:
    family_name = field("family", lambda source: source.family.name, AS_ARRAY)
    label_means = field("label_means", lambda source: source.label_means, AS_ARRAY)
    return Source(
        family=REGRESSION_FAMILIES.get(family_name, Binomial().resolve_classes(len(label_means))),
        feature_count=field("width", lambda source: source.feature_count, AS_ARRAY),
        columns=field("columns", lambda source: source.columns, AS_ARRAY),
        center=field("centre", lambda source: source.center, AS_ARRAY),
        scale=field("scale", lambda source: source.scale, AS_ARRAY),
        row_count=field("rows", lambda source: source.row_count, AS_ARRAY),
        effective_count=field("count", lambda source: source.effective_count, AS_ARRAY),
        fit_intercept=field("fit_intercept", lambda source: source.fit_intercept, AS_ARRAY),
        eigenvalues=field("variances", lambda source: source.eigenvalues, AS_ARRAY),
        eigenvectors=field("axes", lambda source: source.eigenvectors, AS_ARRAY),
        residual_variance=field("rest", lambda source: source.residual_variance, AS_ARRAY),
        label_means=label_means,
        label_covariances=field("label_covariances", lambda source: source.label_covariances, AS_ARRAY),
        label_variance=field("label_variance", lambda source: source.label_variance, AS_ARRAY),
        models=field("models", lambda source: source.models, AS_ARRAY),
        errors=field("errors", lambda source: source.errors, AS_ARRAY),
        ridges=field("ridges", lambda source: source.ridges, AS_ARRAY),
        training_errors=field("training_errors", lambda source: source.training_errors, AS_ARRAY),
        degrees_of_freedom=field("degrees_of_freedom", lambda source: source.degrees_of_freedom, AS_ARRAY),
        key_bits=field("key_bits", lambda source: source.key_bits, AS_ARRAY),
        row_keys=field("row_keys", lambda source: source.row_keys, AS_ARRAY),
        adapts=field("adapts", lambda source: source.adapts, AS_ARRAY),
        refits=field("refits", lambda source: source.refits, AS_ARRAY),
        spectral_models=field("spectral_models", lambda source: source.spectral_models, AS_ARRAY),
        spectral_errors=field("spectral_errors", lambda source: source.spectral_errors, AS_ARRAY),
    )


SOURCE = define_schema(_build_source)


def _build_moments(field: Field[Moments]) -> Moments:
    return Moments(
        count=field("count", lambda moments: moments.count),
        weight=field("weight", lambda moments: moments.weight),
        mean=field("mean", lambda moments: moments.mean),
        squares=field("squares", lambda moments: moments.squares),
        cross=field("cross", lambda moments: moments.cross),
        scatter=field("scatter", lambda moments: moments.scatter),
        values=field("values", lambda moments: moments.values),
        weight_squares=field("weight_squares", lambda moments: moments.weight_squares),
        extremes=field("extremes", lambda moments: moments.extremes),
    )


MOMENTS = define_schema(_build_moments)


def _build_covariance(field: Field[Covariance]) -> Covariance:
    return Covariance(
        eigenvalues=field("variances", lambda covariance: covariance.eigenvalues),
        eigenvectors=field("axes", lambda covariance: covariance.eigenvectors),
        residual_variance=field("rest", lambda covariance: covariance.residual_variance),
    )


COVARIANCE = define_schema(_build_covariance)


def _build_sketch(field: Field[Sketch]) -> Sketch:
    return Sketch(
        design=field("design", lambda sketch: sketch.design),
        residuals=field("residuals", lambda sketch: sketch.residuals),
        discarded_count=field("discarded_count", lambda sketch: sketch.discarded_count),
        discarded_squares=field("discarded_squares", lambda sketch: sketch.discarded_squares),
    )


SKETCH = define_schema(_build_sketch)


def _build_label_history(field: Field[LabelHistory]) -> LabelHistory:
    return LabelHistory(
        sample_count=field("sample_count", lambda history: history.sample_count),
        sketch=field("sketch", lambda history: history.sketch, SKETCH),
        sketched_count=field("sketched_count", lambda history: history.sketched_count),
        prior_mean=field("prior_mean", lambda history: history.prior_mean),
        prior_row_count=field("prior_row_count", lambda history: history.prior_row_count),
        keys=field("keys", lambda history: history.keys),
        obsolete_keys=field("obsolete_keys", lambda history: history.obsolete_keys),
        checksums=field("checksums", lambda history: history.checksums),
        standard_count=field("standard_count", lambda history: history.standard_count),
        standard_keys=field("standard_keys", lambda history: history.standard_keys),
    )


LABEL_HISTORY = define_schema(_build_label_history)


def _build_novelty_model(field: Field[NoveltyModel]) -> NoveltyModel:
    return NoveltyModel(
        center=field("centre", lambda model: model.center),
        eigenvectors=field("axes", lambda model: model.eigenvectors),
        variances=field("variances", lambda model: model.variances),
        medians=field("usual", lambda model: model.medians),
        limits=field("limits", lambda model: model.limits),
        constant_mask=field("watched", lambda model: model.constant_mask),
    )


NOVELTY_MODEL = define_schema(_build_novelty_model)


def _build_score_histograms(field: Field[ScoreHistograms]) -> ScoreHistograms:
    return ScoreHistograms(
        bins=field("bins", lambda histograms: histograms.bins),
        areas=field("areas", lambda histograms: histograms.areas),
    )


SCORE_HISTOGRAMS = define_schema(_build_score_histograms)


def _build_errors(field: Field[Errors]) -> Errors:
    return Errors(
        expected=field("expected", lambda errors: errors.expected),
        basis=field("basis", lambda errors: errors.basis),
        count=field("count", lambda errors: errors.count),
        pairs=field("pairs", lambda errors: errors.pairs),
        half_widths=field("widths", lambda errors: errors.half_widths),
        dispersion=field("dispersion", lambda errors: errors.dispersion),
        optimism=field("flattery", lambda errors: errors.optimism),
        scores=field("scores", lambda errors: errors.scores),
        inflation=field("inflation", lambda errors: errors.inflation),
        label_bounds=field("label_bounds", lambda errors: errors.label_bounds),
        histograms=field("histograms", lambda errors: errors.histograms, SCORE_HISTOGRAMS),
    )


ERRORS = define_schema(_build_errors)


def _build_profile(field: Field[Profile]) -> Profile:
    return Profile(
        count=field("count", lambda profile: profile.count),
        center=field("centre", lambda profile: profile.center),
        covariance=field("covariance", lambda profile: profile.covariance, COVARIANCE),
        replicate_count=field("scans", lambda profile: profile.replicate_count),
        history=field("history", lambda profile: profile.history, LABEL_HISTORY),
        novelty_model=field("region", lambda profile: profile.novelty_model, NOVELTY_MODEL),
        errors=field("errors", lambda profile: profile.errors, ERRORS),
    )


PROFILE = define_schema(_build_profile)


def _build_novelty_scaler(field: Field[NoveltyScaler]) -> NoveltyScaler:
    return NoveltyScaler(
        columns=field("columns", lambda scaler: scaler.columns),
        origin=field("origin", lambda scaler: scaler.origin),
        scale=field("scale", lambda scaler: scaler.scale),
        indicators=field("indicators", lambda scaler: scaler.indicators),
        has_rare_categories=field("has_rare_categories", lambda scaler: scaler.has_rare_categories),
        constants=field("constants", lambda scaler: scaler.constants),
        eigenvectors=field("axes", lambda scaler: scaler.eigenvectors),
    )


NOVELTY_SCALER = define_schema(_build_novelty_scaler)


def _build_reference(field: Field[Reference]) -> Reference:
    return Reference(
        scaler=field("space", lambda reference: reference.scaler, NOVELTY_SCALER),
        profile=field("profile", lambda reference: reference.profile, PROFILE),
    )


REFERENCE = define_schema(_build_reference)


def _build_fitted_model(field: Field[FittedModel]) -> FittedModel:
    return FittedModel(
        source=field("source", lambda model: model.source, SOURCE),
        labeled=field("labeled", lambda model: model.labeled, MOMENTS),
        reference=field("reference", lambda model: model.reference, pack_item(REFERENCE)),
        fingerprints=field("fingerprints", lambda model: model.fingerprints),
        keys=field("keys", lambda model: model.keys),
        table=field("table", lambda model: model.table),
        coefficients=field("coefficients", lambda model: model.coefficients),
        intercepts=field("intercepts", lambda model: model.intercepts),
        profiles=field("profiles", lambda model: model.profiles, pack_list(PROFILE)),
    )


FITTED_MODEL = define_schema(_build_fitted_model)
