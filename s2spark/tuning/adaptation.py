"""Build a `SearchResult` from a finished search, and adapt it to a target or to domains."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from s2spark.core.adaptation.anonymization import MIN_SAMPLES_FOR_MEAN, coarsen_moments
from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.adapter import Adapter, DomainModel
from s2spark.core.model_selection.cross_validation import CandidateFits
from s2spark.core.model_selection.selectors import Choice
from s2spark.exceptions import InputError, format_name_list, warn
from s2spark.model.fitted_model import FittedModel, validate_domain_count
from s2spark.s2net.model import S2NetModel
from s2spark.search_result import S2NetSearchSummary, SearchResult
from s2spark.spark.domain_keys import find_common_type
from s2spark.spark.domains import Domains
from s2spark.spark.loader import TrainingDataLoader
from s2spark.spark.progress import Progress
from s2spark.tuning.domains import describe_domains, describe_target
from s2spark.tuning.search_params import SearchParams


def build_fitted_model(
    loader: TrainingDataLoader, adapter: Adapter, models: dict[DomainKey, DomainModel]
) -> FittedModel:
    """Return the model with the source of `adapter` and the domains of `models`, which may be empty."""
    # Store the fingerprints before and after outlier exclusion, so that `adapt` detects the source rows in both cases.
    fingerprints = [
        value for value in (loader.compute_labeled_fingerprint(), loader.given_fingerprint) if value
    ]
    model = FittedModel.from_domain_models(adapter.source, adapter.labeled, adapter.reference, models)
    return replace(
        model, fingerprints=fingerprints if loader.data.labeled.count >= MIN_SAMPLES_FOR_MEAN else []
    )


def build_search_result(
    best: S2NetModel,
    model: FittedModel,
    loader: TrainingDataLoader,
    candidate_fits: CandidateFits,
    choice: Choice,
    selector: str,
    varied_params: dict[str, list[Any]],
) -> SearchResult:
    """Return the `SearchResult`. `varied_params` has each candidate's value of each varied non-penalty Param."""
    fits = candidate_fits.fits
    results = pd.DataFrame(candidate_fits.candidates.penalties._asdict() | varied_params | choice.scores)
    results = results.assign(
        converged=fits.converged, selected=results.index == choice.index, sequence=0, index=0
    )
    for path_index, path in enumerate(candidate_fits.list_paths()):
        results.loc[path, "sequence"], results.loc[path, "index"] = path_index, np.arange(len(path))
    summary = S2NetSearchSummary(
        **asdict(best.summary),
        numValidation=loader.data.validation.count,
        numCandidates=len(results),
        selector=selector,
        offset=choice.offset,
        explanation=choice.explanation,
        numSetAside=loader.excluded_count,
        corruptFeatures=tuple(loader.corrupt_features),
    )
    features = _describe_features(
        loader, any(profile.get_domain_summary().count for profile in model.profiles)
    )
    return SearchResult(
        best, summary, list(varied_params), results, fits.coefficients, fits.intercepts, features, model
    )


def discard_source_rows(result: SearchResult) -> SearchResult:
    """Return `result` without the labeled rows that its search used, so that it equals a loaded copy."""
    model = result.require_stored_model("fit")
    return replace(result, stored_model=replace(model, source=replace(model.source, rows=None)))


def require_adaptable(result: SearchResult) -> FittedModel:
    """Return the stored model of `result`, or raise an InputError if it cannot be adapted."""
    model = result.require_stored_model("adapt")
    if result.summary.selector != "auto":
        raise InputError(
            f'A model from selector="{result.summary.selector}" cannot adapt. Refit it with selector="auto".'
        )
    return model


def adapt_domains(
    params: SearchParams,
    result: SearchResult,
    domains: Domains,
    progress: Progress,
    *,
    reset: bool = False,
    is_search: bool = False,
) -> SearchResult:
    """Return `result` with a model for each of `domains`. With `is_search`, they are the search's training rows."""
    model, domain_type = require_adaptable(result), domains.data_type
    kept_keys = model.keys if result.has_domains else []
    domain_count = len({*domains.counts, *kept_keys})
    validate_domain_count(domain_count, model.source.family.outputs * model.source.feature_count)
    is_update = not reset and result.has_domains == (domain_type is not None)
    adapter = Adapter(
        model.source,
        model.labeled,
        model.reference,
        params.getShift(),
        params.getFitOffset(),
        domain_count,
        fingerprints=None if is_search else model.fingerprints,
        earlier=model.get_earlier_domains(domains.counts) if is_update else {},
    )
    if domains.pairs:
        known_domains = model.get_earlier_domains(domains.counts.keys() & kept_keys)
        solved_domains = domains.adapt_paired_domains(
            adapter, known_domains, result.best.numFeatures, result.positions, progress
        )
    else:
        solved_domains = domains.adapt_domains(adapter, result.best.numFeatures, result.positions, progress)
    _warn_of_discarded_standards(adapter, solved_domains.models)
    model = model.update_domains(solved_domains.models, keep_others=result.has_domains)

    corrupt_features = list(result.summary.corruptFeatures) if result.has_domains else []
    feature_names = result.feature_names
    corrupt_features += [feature_names[index] for index in solved_domains.corrupt]
    totals = model.table[["numUnlabeled", "numValidation", "numSetAside"]].sum()
    summary = replace(
        result.summary,
        numUnlabeled=int(totals["numUnlabeled"] + totals["numValidation"]),
        numValidation=int(totals["numValidation"]),
        numSetAside=int(totals["numSetAside"]),
        corruptFeatures=tuple(dict.fromkeys(corrupt_features)),
        numDomains=len(model.keys) if domain_type else 0,
        passes=result.summary.passes + (solved_domains.passes if is_search else 0),
        offset=0.0,
        explanation=describe_domains(model) if domain_type else describe_target(model),
    )
    return replace(
        result,
        best=result.build_stage(model.baseline if domain_type else model.get_predictor(None)),
        summary=summary,
        stored_model=model,
        domain_type=domain_type and find_common_type(result.domain_type or domain_type, domain_type),
        is_adapted=not is_search,
    )


def _warn_of_discarded_standards(adapter: Adapter, models: dict[DomainKey, DomainModel]) -> None:
    calibrated = [key for key, domain in adapter.earlier.items() if domain.model.history.standard_count]
    if keys := [
        key for key in calibrated if key in models and not models[key].adapted.history.standard_count
    ]:
        warn(
            f"The new rows of {format_name_list(keys)} indicate a changed instrument, so its transfer standards no "
            "longer apply. Scan them again, and give those scans with the reference's."
        )


def _describe_features(loader: TrainingDataLoader, has_target_statistics: bool) -> pd.DataFrame:
    """Return `SearchResult.features`. Without `has_target_statistics`, the unlabeled columns are NaN."""
    names, labeled = loader.features.get_names(), coarsen_moments(loader.data.labeled.merge_moments())
    unlabeled = loader.data.unlabeled.merge_moments()
    return pd.DataFrame(
        {
            "position": loader.columns,
            "name": [names.get(position, "") for position in loader.columns.tolist()],
            "labeledMean": labeled.center,
            "labeledSpread": np.where(labeled.find_varying_features(), np.sqrt(labeled.variance), 0.0),
            "unlabeledMean": unlabeled.center if has_target_statistics else np.nan,
            "unlabeledSpread": np.sqrt(unlabeled.variance) if has_target_statistics else np.nan,
        }
    )
