"""Tune any Spark estimator by TRI or ADJ."""

from __future__ import annotations

from typing import Any, Self

import pandas as pd
from pyspark.ml import Estimator, Model, Transformer
from pyspark.ml.param import Param, TypeConverters
from pyspark.sql import DataFrame, SparkSession

from s2spark.autolog import AutologMixin
from s2spark.evaluation.triadj import TriAdjEvaluator, build_scores_frame, get_selected_index
from s2spark.exceptions import InputError
from s2spark.params import (
    HasGroupCol,
    HasSeed,
    declare_param,
    get_keyword_arguments,
    require_instance,
    require_integer,
    require_one_of,
    to_fold_count,
    to_param_maps,
)
from s2spark.persistence import Persistable
from s2spark.spark.progress import report_progress
from s2spark.tuning.pipeline_fitting import ParamMap, PipelineSplit
from s2spark.tuning.selection_run import DEFAULT_FOLDS, SelectionRun


class _SelectorParams(HasGroupCol, HasSeed, Persistable):
    estimator: Param[Estimator] = declare_param(
        "the estimator or Pipeline to tune.", require_instance(Estimator)
    )
    estimatorParamMaps = declare_param(
        "the candidates. The published rules need them from the simplest to the most complex.", to_param_maps
    )
    evaluator: Param[TriAdjEvaluator] = declare_param(
        "the rule and the distance. By default ADJ, with the final predictor's label column.",
        require_instance(TriAdjEvaluator),
    )
    numFolds = declare_param(
        "the number of folds for estimating each candidate's error. 0 takes the training error, as published. "
        "By default 5 for ADJ and 0 for TRI.",
        to_fold_count,
    )
    rule = declare_param(
        "'auto' cross-validates, and applies ADJ only to candidates that extrapolate beyond the labels' range. "
        "'published' applies the evaluator's method as it is, as does setting that method, or numFolds=0.",
        require_one_of("auto", "published"),
        default="auto",
    )
    keepCorruptRows = declare_param(
        "whether to keep rows with a mistyped label, and unlabeled rows with corrupt features.",
        TypeConverters.toBoolean,
        default=False,
    )

    def getRule(self) -> str:
        return self.getOrDefault(self.rule)

    def getKeepCorruptRows(self) -> bool:
        return self.getOrDefault(self.keepCorruptRows)

    def getEstimator(self) -> Estimator:
        return self._get_required(self.estimator)

    def getEstimatorParamMaps(self) -> list[ParamMap]:
        return self._get_required(self.estimatorParamMaps)

    def getEvaluator(self) -> TriAdjEvaluator:
        return self._get_optional_param(self.evaluator) or TriAdjEvaluator()

    def getNumFolds(self) -> int:
        # TRI defaults to 0 folds (training errors), because a large held-out error would make an overfitted
        # candidate admissible.
        default = 0 if self.getEvaluator().getMethod() == "tri" else DEFAULT_FOLDS
        return self.getOrDefault(self.numFolds) if self.isDefined(self.numFolds) else default


class TriAdjSelector(Estimator["TriAdjSelectorModel"], _SelectorParams, AutologMixin):
    """Fits one model per param map, and keeps the one that `rule` chooses (for TRI and ADJ, see TriAdjEvaluator).

    A final predictor that cannot take unlabeled rows is fitted on the labeled ones; earlier stages use all.

    >>> tree = DecisionTreeRegressor()
    >>> depths = ParamGridBuilder().addGrid(tree.maxDepth, [1, 2, 4, 8]).build()
    >>> TriAdjSelector(estimator=tree, estimatorParamMaps=depths).fit(rows).bestParams
    """

    parallelism = declare_param("the number of candidates to fit in parallel.", require_integer(1), default=1)

    def __init__(
        self,
        *,
        estimator: Estimator | None = None,
        estimatorParamMaps: list[ParamMap] | None = None,
        evaluator: TriAdjEvaluator | None = None,
        numFolds: int | None = None,
        rule: str | None = None,
        keepCorruptRows: bool | None = None,
        groupCol: str | None = None,
        parallelism: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(**get_keyword_arguments(locals()))

    def setEstimator(self, value: Estimator) -> Self:
        return self.setParams(estimator=value)

    def setEstimatorParamMaps(self, value: list[ParamMap]) -> Self:
        return self.setParams(estimatorParamMaps=value)

    def setEvaluator(self, value: TriAdjEvaluator | None) -> Self:
        return self.setParams(evaluator=value)

    def setNumFolds(self, value: int | None) -> Self:
        return self.setParams(numFolds=value)

    def setRule(self, value: str) -> Self:
        return self.setParams(rule=value)

    def setKeepCorruptRows(self, value: bool) -> Self:
        return self.setParams(keepCorruptRows=value)

    def getParallelism(self) -> int:
        return self.getOrDefault(self.parallelism)

    def setParallelism(self, value: int) -> Self:
        return self.setParams(parallelism=value)

    def copy(self, extra: ParamMap | None = None) -> Self:
        """Return a copy, with `extra` also applied to the estimator and the evaluator."""
        copied = super().copy(extra)
        for name in filter(copied.isSet, ["estimator", "evaluator"]):
            copied.setParams(**{name: copied.getOrDefault(name).copy(extra)})
        return copied

    def _fit(self, dataset: DataFrame) -> TriAdjSelectorModel:
        with report_progress(dataset.sparkSession, type(self).__name__) as progress:
            best_model, scores = SelectionRun(self, progress).select_model(dataset)
        index = get_selected_index(scores)
        best_estimator = self.getEstimator().copy(self.getEstimatorParamMaps()[index])
        self._log_choice(best_estimator, scores.iloc[index].to_dict())
        return self._copyValues(TriAdjSelectorModel(bestModel=best_model, scores=scores))

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        """Return a selector whose default rule is "published", as in formats 1 and 2. A saved default overrides it."""
        return cls()._setDefault(rule="published")


class TriAdjSelectorModel(Model, _SelectorParams):
    """The model that a TriAdjSelector selected, and the scores of all candidates."""

    def __init__(self, *, bestModel: Transformer | None = None, scores: pd.DataFrame | None = None) -> None:
        super().__init__()
        self._best_model, self._scores = bestModel, scores

    @property
    def bestModel(self) -> Transformer:
        """The chosen candidate, fitted on all rows."""
        return self._require_fitted(self._best_model)

    @property
    def bestIndex(self) -> int:
        """The selected candidate's index in estimatorParamMaps."""
        return get_selected_index(self._require_fitted(self._scores))

    @property
    def bestParams(self) -> dict[str, Any]:
        """The chosen candidate's value of each Param in estimatorParamMaps, by name."""
        index = self.bestIndex
        return {name: values[index] for name, values in self._get_param_values().items()}

    @property
    def scores(self) -> DataFrame:
        """One row per candidate: index, labeledDistance, adjustedDistance, admissible, selected, and its Params."""
        return build_scores_frame(
            SparkSession.active(), self._require_fitted(self._scores), self._get_param_values()
        )

    def _get_param_values(self) -> dict[str, list[Any]]:
        """Return each candidate's value of each Param, by name. An ambiguous name is prefixed with its stage's uid."""
        param_maps, split = self.getEstimatorParamMaps(), PipelineSplit(self.getEstimator())
        stages = [*split.earlier_stages, *split.iterate_predictors(), *split.later_stages]
        base_values = {param: value for stage in stages for param, value in stage.extractParamMap().items()}
        params = list(dict.fromkeys(param for param_map in param_maps for param in param_map))
        names = [*(param.name for param in params), *self._require_fitted(self._scores)]
        return {
            param.name if names.count(param.name) == 1 else str(param): [
                param_map.get(param, base_values.get(param)) for param_map in param_maps
            ]
            for param in params
        }

    def copy(self, extra: ParamMap | None = None) -> Self:
        """Return a copy, with `extra` also applied to the best model."""
        copied = super().copy(extra)
        copied._best_model = self._best_model and self._best_model.copy(extra)
        return copied

    def _require_fitted(self, value: Any) -> Any:
        if value is None:
            raise InputError("This TriAdjSelectorModel is empty. Get one from TriAdjSelector.fit or load.")
        return value

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return self.bestModel.transform(dataset)

    def _get_state(self) -> dict[str, Any]:
        return {"bestModel": self._best_model, "scores": self._scores}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)._setDefault(rule="published")  # saved formats 1 and 2 used rule="published"
