"""Build a finished search's `Adapter`, with the source's profile and held-out errors."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from s2spark.core.adaptation import Domain, Shift, Source
from s2spark.core.adaptation.anonymization import anonymize_moments
from s2spark.core.adaptation.domain import StandardizedDomain, sample_row_indices
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.adaptation.replicates import assign_samples
from s2spark.core.adapter import Adapter, DomainModel
from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block
from s2spark.core.diagnostics.errors import Errors
from s2spark.core.diagnostics.profile import Reference
from s2spark.core.model_selection.cross_validation import CandidateFits, compute_linear_predictors
from s2spark.core.model_selection.rare_class_curves import compute_full_histograms, needs_all_rows
from s2spark.core.model_selection.selectors import Choice, apply_adaptation
from s2spark.core.model_selection.source_statistics import summarize_source

_MAX_CALIBRATION_ROWS = 4096
# Above this labeled row count, the selection bias of the cross-validated error is negligible.
_MAX_NESTED_ROWS = 256


def build_adapter(
    candidate_fits: CandidateFits,
    choice: Choice,
    calibration_rows: Block,
    shift: str = "auto",
    fit_offset: bool = True,
) -> Adapter:
    """Return the adapter for one domain. `calibration_rows` are the labeled rows or a sample, with their folds."""
    source = choice.source or summarize_source(candidate_fits)
    labeled = anonymize_moments(candidate_fits.data.labeled.merge_moments())
    rows = calibration_rows.take(
        sample_row_indices(calibration_rows.features, _MAX_CALIBRATION_ROWS, calibration_rows.labels)
    )
    # If `choice.adapted` is set, use the baseline's errors, because adaptation starts from the baseline.
    errors = _estimate_source_errors(
        candidate_fits, source, candidate_fits.baseline if choice.adapted else choice.index, rows
    )
    return Adapter(
        source, labeled, Reference.from_source(source, labeled, rows.features, errors), shift, fit_offset, 1
    )


def adapt_single_target(
    adapter: Adapter,
    candidate_fits: CandidateFits,
    choice: Choice,
    domain: Domain,
    counts: Array,
    excluded_count: int,
) -> tuple[Choice, DomainModel]:
    """Return the final choice and the model of `domain`. `counts` and `excluded_count` are as in `DomainModel`."""
    if (evaluation := choice.target_evaluation) is None:
        target = StandardizedDomain(adapter.source, domain)
        predictor = choice.get_predictor(candidate_fits.fits)
        return choice, adapter.adapt_target(
            target, Shift.from_target(target), counts, excluded_count, fixed_predictor=predictor
        )
    model = adapter.adapt_target(evaluation.target, evaluation.measured_shift, counts, excluded_count)
    return apply_adaptation(choice, model.adapted, adapter.fit_offset), model


def _estimate_source_errors(
    candidate_fits: CandidateFits, source: Source, candidate: int, rows: Block
) -> Errors | None:
    """Return the held-out errors of `candidate` on `rows`, or None if the search had no folds."""
    if not candidate_fits.fold_fits:
        return None
    family = candidate_fits.family
    weights, samples = rows.weights**candidate_fits.weight_exponent, assign_samples(rows, source)[0]
    held_out_means = np.empty((len(rows), family.outputs))
    for fold, index in _choose_by_fold(candidate_fits, candidate, replace(rows, weights=weights)).items():
        in_fold, fit = rows.folds == fold, candidate_fits.fold_fits[fold].take(slice(index, index + 1))
        held_out_means[in_fold] = family.compute_mean(compute_linear_predictors(rows.take(in_fold), fit))[0].T
    training_means = family.compute_mean(
        compute_linear_predictors(rows, candidate_fits.fits.take(slice(candidate, candidate + 1)))
    )[0].T
    held_out, in_sample = (
        HeldOut(rows.labels, means, weights, samples=samples) for means in (held_out_means, training_means)
    )
    variances = source.covariance.eigenvalues
    parameter_count = 1 + (variances / (variances + source.ridge)).sum()
    errors = Errors.from_source(family, held_out, in_sample, parameter_count * len(rows) / source.row_count)
    if needs_all_rows(candidate_fits, held_out):
        fit_by_fold = {
            fold: fits.take(slice(candidate, candidate + 1))
            for fold, fits in candidate_fits.fold_fits.items()
        }
        return replace(errors, histograms=compute_full_histograms(candidate_fits, fit_by_fold, held_out))
    return errors


def _choose_by_fold(candidate_fits: CandidateFits, candidate: int, rows: Block) -> dict[int, int]:
    """Return, for each fold, the candidate to evaluate on it instead of `candidate`.

    The lowest of many cross-validated losses is optimistic. So where cross-validation chose `candidate` from few
    rows, each fold evaluates the choice of the other folds.
    """
    family, fold_fits = candidate_fits.family, candidate_fits.fold_fits
    if candidate != candidate_fits.baseline or len(rows) > _MAX_NESTED_ROWS:
        return dict.fromkeys(fold_fits, candidate)
    losses = {}
    for fold, fits in fold_fits.items():
        block = rows.take(rows.folds == fold)
        predictors = compute_linear_predictors(block, fits)
        row_losses, _ = family.evaluate(family.encode_targets(block.labels), predictors)
        losses[fold] = row_losses.sum(1) @ block.weights
    total = np.where(candidate_fits.is_eligible_baseline, sum(losses.values()), np.inf)
    return {fold: int(np.nanargmin(total - fold_losses)) for fold, fold_losses in losses.items()}
