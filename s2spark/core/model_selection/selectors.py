"""The rules that select among a search's candidates."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.adaptation import AdaptedModel, Source
from s2spark.core.arrays import Array
from s2spark.core.data.training import LABELED, UNLABELED
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.core.fitting.problem import Fits
from s2spark.core.model_selection import tri_adj
from s2spark.core.model_selection.cross_validation import CandidateFits
from s2spark.core.model_selection.target_evaluation import TargetEvaluation
from s2spark.core.model_selection.validation import Validation

SELECTORS = ("auto", "cv", "validation", "tri", "adj")
_NO_TARGET_EXPLANATION = "There are no unlabeled rows, so the chosen model is a supervised elastic net."

Scores = dict[str, Array]


@dataclass(frozen=True)
class Choice:
    index: int  # the index of the selected candidate, or of the top-ranked one if the model is adapted
    offsets: Array  # the change in each mean linear predictor due to the validation rows
    scores: Scores  # the columns of the search's `results`, with one entry per candidate
    explanation: str  # a description of the unlabeled rows' shift and of the applied corrections
    source: Source | None = None
    target_evaluation: TargetEvaluation | None = None  # only for "auto" with a single target
    adapted: AdaptedModel | None = None  # the single target's adapted model, set by `apply_adaptation`

    @property
    def offset(self) -> float:
        return float(_get_largest_offsets(self.offsets))

    def get_predictor(self, fits: Fits) -> LinearPredictor:
        """Return the adapted model if it has corrections, and otherwise the selected one of `fits`."""
        if self.adapted is not None and self.adapted.corrections:
            return LinearPredictor(self.adapted.coefficients, self.adapted.intercepts)
        return LinearPredictor(fits.coefficients[self.index], fits.intercepts[self.index] + self.offsets)


def select_candidate(
    candidate_fits: CandidateFits, evaluation: TargetEvaluation | None, selector: str, fit_offset: bool
) -> Choice:
    """Return the choice of `selector`. "auto" selects the baseline, from which each domain is then adapted.

    `evaluation` is None for "auto" with a domain column, and for "cv" without unlabeled rows.
    """
    scores = {"cvLoss" if candidate_fits.fold_fits else "trainingLoss": candidate_fits.held_out.losses}
    index, offsets = int(candidate_fits.held_out.losses.argmin()), np.zeros(candidate_fits.family.outputs)
    if selector == "auto":
        if evaluation is not None and evaluation.target.count:
            scores["targetRisk"] = evaluation.estimate_risks()
        return Choice(
            candidate_fits.baseline, offsets, scores, _NO_TARGET_EXPLANATION, target_evaluation=evaluation
        )
    if evaluation is None:
        return Choice(index, offsets, scores, _NO_TARGET_EXPLANATION)
    selector_scores: Scores = {}
    if selector == "validation":
        index, offsets, selector_scores = _select_by_validation(candidate_fits, evaluation, fit_offset)
    elif selector in tri_adj.METHODS:
        index, selector_scores = _select_by_metric(candidate_fits, selector)
    description = _describe_candidate(candidate_fits, index, float(_get_largest_offsets(offsets)))
    explanation = f"{evaluation.describe_shift()} The chosen model {description}."
    return Choice(index, offsets, scores | selector_scores, explanation)


def apply_adaptation(choice: Choice, adapted: AdaptedModel, fit_offset: bool) -> Choice:
    """Return the `choice` of "auto" with its target's model, and that model's leading candidate and explanation."""
    evaluation = choice.target_evaluation
    assert evaluation is not None
    offsets = evaluation.compute_label_offsets(adapted) if fit_offset else choice.offsets
    choice = replace(choice, offsets=offsets, adapted=adapted)
    if not evaluation.target.count:
        return choice
    index = evaluation.find_leading_candidate(adapted, choice.scores["targetRisk"])
    return replace(choice, index=index, explanation=evaluation.describe_adaptation(adapted))


def _select_by_validation(
    candidate_fits: CandidateFits, evaluation: TargetEvaluation, fit_offset: bool
) -> tuple[int, Array, Scores]:
    validation = Validation.from_fits(candidate_fits, fit_offset)
    risks = (
        validation.blend_risks(evaluation.estimate_risks()) if candidate_fits.fold_fits else validation.errors
    )
    scores = {
        "validationLoss": validation.losses,
        "offset": _get_largest_offsets(validation.offsets),
        "targetRisk": risks,
    }
    index = int(risks.argmin())
    # Class labels give noisier risk estimates, so keep the baseline unless candidate `index` is significantly better.
    if (
        candidate_fits.family.has_classes
        and candidate_fits.fold_fits
        and not validation.is_better_than_baseline(candidate_fits, index)
    ):
        return candidate_fits.baseline, np.zeros(candidate_fits.family.outputs), scores
    return index, validation.offsets[index], scores


def _select_by_metric(candidate_fits: CandidateFits, method: str) -> tuple[int, Scores]:
    """Return the index and the scores from TRI or ADJ on each path. Cross-validation selects among TRI's choices."""
    errors, distances = np.sqrt(candidate_fits.held_out.errors), candidate_fits.compute_distances(UNLABELED)
    labeled_distances = candidate_fits.compute_distances(LABELED) if method == "adj" else []
    admissible, adjusted, path_choices = np.empty(len(errors), bool), np.empty(len(errors)), []
    for path_index, path in enumerate(candidate_fits.list_paths()):
        admissible[path] = tri_adj.find_admissible(errors[path], distances[path_index])
        path_choices.append(path[admissible[path]][-1])
        if method == "adj":
            adjusted[path] = tri_adj.adjust_errors(
                errors[path], distances[path_index], labeled_distances[path_index]
            )
    if method == "adj":
        return int(np.nanargmin(adjusted)), {"adjustedDistance": adjusted, "admissible": admissible}
    best_path = candidate_fits.held_out.losses[path_choices].argmin()
    return int(path_choices[best_path]), {"admissible": admissible}


def _describe_candidate(candidate_fits: CandidateFits, index: int, offset: float) -> str:
    """Return a verb phrase for how the candidate uses the unlabeled rows."""
    penalties = candidate_fits.candidates.penalties
    if candidate_fits.supervised[index]:
        text = "is a supervised elastic net, fitted without them"
    elif not penalties.gamma2[index]:
        text = "uses their mean"
    else:
        text = "uses their mean and covariance" if penalties.gamma3[index] else "uses their covariance"
    if offset:
        text += f", and the validation rows move its intercept by {offset:+.3g}"
    return text


def _get_largest_offsets(offsets: Array) -> Array:
    """Return the entry of largest magnitude along the last axis, which indexes the outputs."""
    return np.take_along_axis(offsets, np.abs(offsets).argmax(-1)[..., None], -1)[..., 0]
