"""Tune an s2net's penalties, with or without labels from the target."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from pyspark.ml import Estimator
from pyspark.ml.param import Param
from pyspark.sql import DataFrame

from s2spark.autolog import AutologMixin
from s2spark.core.adaptation.domain_statistics import LABELED_ROW, VALIDATION_ROW, DomainKey
from s2spark.core.adapter import DomainModel
from s2spark.core.data.blocks import Block
from s2spark.core.fitting.fitter import Fitter
from s2spark.core.fitting.workload import NOTHING, Request
from s2spark.core.model_selection.bayes import require_optuna
from s2spark.core.model_selection.cross_validation import CandidateFits
from s2spark.core.model_selection.grid import PenaltyScales, build_default_grid
from s2spark.core.model_selection.samplers import sample_candidate_indices, sample_ratios
from s2spark.core.model_selection.search import Search
from s2spark.core.model_selection.search_adapter import adapt_single_target, build_adapter
from s2spark.core.model_selection.selectors import Choice
from s2spark.core.model_selection.target_evaluation import AdaptationConfig
from s2spark.core.objective.settings import Candidates, Penalties
from s2spark.exceptions import InputError
from s2spark.model.fitted_model import validate_domain_count
from s2spark.params import get_keyword_arguments
from s2spark.persistence import Persistable
from s2spark.s2net.estimator import S2NetEstimator, build_candidates, build_fitter, warn_if_supervised
from s2spark.s2net.model import S2NetModel
from s2spark.spark.domains import Domains, count_target_rows, summarize_single_target
from s2spark.spark.input_columns import InputColumns
from s2spark.spark.loader import TrainingDataLoader
from s2spark.tuning.adaptation import (
    adapt_domains,
    build_fitted_model,
    build_search_result,
    discard_source_rows,
)
from s2spark.tuning.search_model import S2NetSearchModel
from s2spark.tuning.search_params import SearchParams, forward_columns, require_domains_for_pairs


class S2NetSearch(Estimator[S2NetSearchModel], SearchParams, AutologMixin, Persistable):
    """Fits every candidate on every fold, and from them makes a model for the target, or for each domain.

    The rows are read once for the linear loss, whatever the grid and the folds. Without `estimatorParamMaps`
    the grid is made from the data, and penalties that are set on the estimator stay fixed: with gamma1=0 this is
    a tuned supervised elastic net. docs/choosing.md explains the selectors, and docs/domains.md `domainCol`.

    >>> labeled = [([float(x)], 2.0 * x) for x in range(9)]
    >>> rows = spark.createDataFrame([*labeled, ([20.0], None)], ["features", "label"])
    >>> round(S2NetSearch(estimator=S2NetRegressor()).fit(rows).bestModel.predict([10.0]))
    20
    """

    def __init__(
        self,
        *,
        estimator: S2NetEstimator | None = None,
        estimatorParamMaps: list[dict[Param, Any]] | None = None,
        numSamples: int | None = None,
        sampler: str | None = None,
        selector: str | None = None,
        domainCol: str | None = None,
        pairCol: str | None = None,
        shift: str | None = None,
        handleInvalid: str | None = None,
        numFolds: int | None = None,
        foldCol: str | None = None,
        groupCol: str | None = None,
        validationIndicatorCol: str | None = None,
        fitOffset: bool | None = None,
        keepCorruptRows: bool | None = None,
        seed: int | None = None,
        featuresCol: str | None = None,
        labelCol: str | None = None,
        unlabeledCol: str | None = None,
        weightCol: str | None = None,
        offsetCol: str | None = None,
        predictionCol: str | None = None,
        probabilityCol: str | None = None,
        rawPredictionCol: str | None = None,
        lowerCol: str | None = None,
        upperCol: str | None = None,
        coverage: float | None = None,
        noveltyCol: str | None = None,
        contributionsCol: str | None = None,
    ) -> None:
        super().__init__(**get_keyword_arguments(locals()))

    def _fit(self, dataset: DataFrame) -> S2NetSearchModel:
        estimator: S2NetEstimator = forward_columns(self, self._get_required(self.estimator))
        selector, param_maps = self._resolve_selector(), self._get_param_maps(estimator)
        estimators = [estimator.copy(param_map) for param_map in param_maps]
        if any(candidate._get_input_columns() != estimator._get_input_columns() for candidate in estimators):
            raise InputError(
                "estimatorParamMaps cannot change the family or which columns are read. Use CrossValidator for that."
            )

        inputs = self._build_inputs(estimator, selector)
        candidates = build_candidates(estimators) if estimators else self._build_default_candidates(estimator)
        # The "bayes" sampler may draw any value for a penalty that is not fixed.
        possible_candidates = build_candidates([estimator]) if self.getSampler() == "bayes" else candidates
        is_default_grid = not (estimators or self.getNumSamples())
        has_fixed_gammas = any(
            value for name, value in _get_fixed_penalties(estimator).items() if name.startswith("gamma")
        )
        request = replace(
            Request.from_candidates(possible_candidates, self.getNumFolds()),
            is_search=True,
            adapts=selector == "auto",
            has_domains=bool(self.getDomainCol()),
            is_default_grid=is_default_grid,
            has_default_gammas=is_default_grid
            and not (has_fixed_gammas or estimator._get_settings().svd_rank),
            assigns_folds=inputs.assigns_folds,
        )
        domains = None
        if domain_col := self.getDomainCol():
            domains = Domains.from_frame(
                dataset, replace(inputs, domain=domain_col, pair=self.getPairCol(), fold=None)
            )
            self._require_validation_rows(domains.totals[VALIDATION_ROW], selector)
        # A later pass aggregates each domain's rows, so a supervised grid reads only the labeled rows.
        context = replace(
            estimator._build_context(dataset, inputs, request),
            reads_only_labeled=bool(domains and request.unlabeled == NOTHING and domains.totals[LABELED_ROW]),
        )
        return context.run(type(self).__name__, partial(self._run_search, estimator, param_maps, domains))

    def _run_search(
        self,
        estimator: S2NetEstimator,
        param_maps: list[dict[Param, Any]],
        domains: Domains | None,
        loader: TrainingDataLoader,
    ) -> S2NetSearchModel:
        selector = self._resolve_selector()
        estimators = [estimator.copy(param_map) for param_map in param_maps]
        candidates = (
            build_candidates(estimators) if estimators else self._build_default_candidates(estimator, loader)
        )
        config = self._build_adaptation_config(estimator, candidates)
        if domains:
            validate_domain_count(len(domains.counts), loader.family.outputs * loader.data.feature_count)
            config = replace(config, has_single_target=False)
        else:
            self._require_validation_rows(loader.data.validation.count, selector)
            warn_if_supervised(loader, estimators or [estimator])
            config = replace(
                config, domain=summarize_single_target(loader, config.adapts) if selector == "auto" else None
            )
        fitter = build_fitter(loader, candidates.penalties.size)
        loader.progress.start_step(
            f"fitting {candidates.penalties.size:,} candidates", remaining=1 if domains else 0
        )
        search = Search(fitter, selector, self.getFitOffset(), config)
        if self.getSampler() == "bayes":
            self._run_bayesian_search(search, estimator, loader)
        elif fitter.plan.stops_early:
            search.evaluate_paths(candidates)
        else:
            search.evaluate_candidates(candidates)
        candidate_fits, choice = search.finish()

        adapter = build_adapter(
            candidate_fits, choice, _get_calibration_rows(loader), self.getShift(), self.getFitOffset()
        )
        models: dict[DomainKey, DomainModel] = {}
        if not domains:  # the single target's statistics are already on the driver
            target = config.domain or summarize_single_target(loader, adapts=False, reads_labels=False)
            choice, models[None] = adapt_single_target(
                adapter, candidate_fits, choice, target, count_target_rows(loader), loader.excluded_count
            )
        choice = replace(choice, explanation=f"{choice.explanation} {fitter.plan.approximations}".strip())
        best = self._build_best_model(
            estimators[choice.index] if estimators else estimator, loader, fitter, candidate_fits, choice
        )
        model = build_fitted_model(loader, adapter, models)
        result = build_search_result(
            best, model, loader, candidate_fits, choice, selector, _get_varied_params(estimators, param_maps)
        )
        if domains:
            result = adapt_domains(self, result, domains, loader.progress, reset=True, is_search=True)
        return self._copyValues(S2NetSearchModel._from_result(discard_source_rows(result)))

    def _build_best_model(
        self,
        estimator: S2NetEstimator,
        loader: TrainingDataLoader,
        fitter: Fitter,
        candidate_fits: CandidateFits,
        choice: Choice,
    ) -> S2NetModel:
        """Return the selected model as a stage, and log its Params and scores to MLflow."""
        penalties = {
            name: float(values[choice.index])
            for name, values in candidate_fits.candidates.penalties._asdict().items()
        }
        best = estimator.copy().setParams(**penalties)
        model = best._build_model(
            loader, fitter.plan, candidate_fits.fits, choice.index, choice.get_predictor(candidate_fits.fits)
        )
        self._log_choice(best, {name: scores[choice.index] for name, scores in choice.scores.items()})
        return model

    def _resolve_selector(self) -> str:
        selector, validation_col = self.getSelector(), self.getValidationIndicatorCol()
        if selector == "validation" and not validation_col:
            raise InputError(
                'selector="validation" needs validationIndicatorCol, to mark the labeled target rows.'
            )
        if self.getDomainCol() and (selector != "auto" or not self.getNumFolds()):
            raise InputError('domainCol needs selector="auto", with numFolds of at least 2. Unset those two.')
        require_domains_for_pairs(self.getPairCol(), self.getDomainCol())
        if self.getShift() != "auto" and selector not in ("auto", "validation"):
            raise InputError(f'selector="{selector}" makes no use of shift. Unset one of them.')
        # "auto" requires cross-validated errors, so use "validation" if `numFolds` is 0 and `validation_col` is set.
        selector = (
            "validation" if selector == "auto" and validation_col and not self.getNumFolds() else selector
        )
        if not self.getNumFolds() and selector in ("auto", "cv"):
            raise InputError(
                f'selector="{selector}" needs numFolds of at least 2. Only the others work with 0.'
            )
        return selector

    def _get_param_maps(self, estimator: S2NetEstimator) -> list[dict[Param, Any]]:
        """Return estimatorParamMaps, sampled down to numSamples, or an empty list for the default grid."""
        param_maps, sample_count = self.getEstimatorParamMaps(), self.getNumSamples()
        if self.getSampler() == "bayes":
            require_optuna()
            if param_maps is not None or sample_count is None:
                raise InputError(
                    'sampler="bayes" draws numSamples candidates of its own. Set that, to 60 say, and fix Params on '
                    "the estimator instead of in estimatorParamMaps."
                )
        if param_maps is None:
            return []
        if not param_maps:
            raise InputError(
                "estimatorParamMaps is empty. Add candidates, or leave it unset for the default grid."
            )
        if foreign_params := [
            param for param_map in param_maps for param in param_map if param.parent != estimator.uid
        ]:
            raise InputError(
                f"estimatorParamMaps sets {foreign_params[0].name} of {foreign_params[0].parent}, which is not "
                "the search's estimator. Build the grid from the same estimator object."
            )
        if sample_count is None:
            return param_maps
        sampled_indices = sample_candidate_indices(
            build_candidates([estimator.copy(param_map) for param_map in param_maps]),
            sample_count,
            self.getSeed(),
        )
        return [param_maps[index] for index in sampled_indices]

    def _build_inputs(self, estimator: S2NetEstimator, selector: str) -> InputColumns:
        if self.getFoldCol() and self.getGroupCol():
            raise InputError("foldCol already says which rows share a fold. Unset it or groupCol.")
        group = None if self.getFoldCol() else self.getGroupCol() or self.getPairCol()
        return replace(
            estimator._get_input_columns(),
            group=group if self.getNumFolds() else None,
            validation=self.getValidationIndicatorCol(),
            reads_validation_labels=selector in ("auto", "validation"),
            fold=self.getFoldCol() if self.getNumFolds() else None,
            num_folds=self.getNumFolds() or 1,
            keeps_corrupt_rows=self.getKeepCorruptRows(),
            seed=self.getSeed(),
        )

    def _require_validation_rows(self, row_count: int, selector: str) -> None:
        if selector in ("auto", "validation") and self.getValidationIndicatorCol() and not row_count:
            raise InputError(
                f"Column '{self.getValidationIndicatorCol()}' marks no labeled row. "
                "Mark some labeled target rows, or unset validationIndicatorCol."
            )

    def _build_default_candidates(
        self, estimator: S2NetEstimator, loader: TrainingDataLoader | None = None
    ) -> Candidates:
        """Return the default candidates. Without `loader` they are unscaled, which suffices to plan the passes."""
        settings, family = estimator._get_settings(), loader.family if loader else estimator._family
        fixed_penalties = _get_fixed_penalties(estimator)
        is_adapting = (
            self._resolve_selector() == "auto"
            and AdaptationConfig.from_penalties("auto", fixed_penalties).refits
            and settings.fit_intercept
        )
        if is_adapting and self.getDomainCol() and not self.getNumSamples():
            fixed_penalties["gamma1"] = 0.0  # semi-supervised candidates are added later, per domain
        data, plan = (loader.data, loader.build_plan(1)) if loader else (None, None)
        ratios = (
            sample_ratios(sample_count, self.getSeed()) if (sample_count := self.getNumSamples()) else None
        )
        penalties = build_default_grid(data, family, settings, fixed_penalties, is_adapting, plan, ratios)
        return Candidates.from_penalties(settings, penalties)

    def _build_adaptation_config(self, estimator: S2NetEstimator, candidates: Candidates) -> AdaptationConfig:
        user_candidates = candidates.penalties if self.getEstimatorParamMaps() else None
        config = AdaptationConfig.from_penalties(
            self.getShift(), _get_fixed_penalties(estimator), user_candidates
        )
        return replace(config, refits=False) if self.getNumSamples() else config

    def _run_bayesian_search(
        self, search: Search, estimator: S2NetEstimator, loader: TrainingDataLoader
    ) -> None:
        settings, fixed_penalties = estimator._get_settings(), _get_fixed_penalties(estimator)
        scales = PenaltyScales.from_data(loader.data, loader.family, settings)
        search.run_bayesian_search(
            lambda ratios: Candidates.from_penalties(
                settings, scales.scale_ratios(ratios, settings, fixed_penalties)
            ),
            self._get_required(self.numSamples),
            self.getSeed(),
        )


def _get_calibration_rows(loader: TrainingDataLoader) -> Block:
    """Return the labeled rows if they are on the driver, and otherwise their sample from the first pass."""
    assert loader.calibration_sample is not None
    rows = loader.data.labeled.block
    return loader.calibration_sample.sort_rows() if rows is None else rows


def _get_varied_params(
    estimators: list[S2NetEstimator], param_maps: list[dict[Param, Any]]
) -> dict[str, list[Any]]:
    """Return each estimator's value of each Param that `param_maps` set, besides the penalties."""
    names = sorted({param.name for param_map in param_maps for param in param_map} - set(Penalties._fields))
    return {
        name: [estimator._get_optional_param(estimator.getParam(name)) for estimator in estimators]
        for name in names
    }


def _get_fixed_penalties(estimator: S2NetEstimator) -> dict[str, float]:
    return {name: value for name, value in estimator._get_penalties().items() if estimator.isSet(name)}
