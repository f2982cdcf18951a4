"""Fit any Spark estimator or Pipeline, once per param map, on rows of which only some are labeled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pyspark import inheritable_thread_target
from pyspark.ml import Estimator, Pipeline, PipelineModel, Transformer
from pyspark.ml.param import Param, Params
from pyspark.sql import DataFrame, SparkSession

from s2spark.exceptions import InputError
from s2spark.params import HasUnlabeledCol
from s2spark.spark.labels import normalize_labels, select_labeled_rows
from s2spark.spark.model_inspection import flatten_stages, get_param_value
from s2spark.spark.session import is_spark_3

ParamMap = dict[Param, Any]


class PipelineSplit:
    """An estimator split into the stages before its final predictor, that predictor, and the stages after it."""

    def __init__(self, estimator: Estimator) -> None:
        stages = flatten_stages(estimator)
        estimator_indices = [index for index, stage in enumerate(stages) if isinstance(stage, Estimator)]
        if not estimator_indices:
            raise InputError("The Pipeline has no estimator to tune. End it with a regressor or classifier.")
        self._is_pipeline = isinstance(estimator, Pipeline)
        self.earlier_stages = stages[: estimator_indices[-1]]
        self.predictor = stages[estimator_indices[-1]]
        self.later_stages = stages[estimator_indices[-1] + 1 :]

    def fit_earlier_stages(self, rows: DataFrame) -> PipelineModel:
        """Return the stages before the predictor, fitted on all `rows`."""
        return Pipeline(stages=self.earlier_stages).fit(rows)

    def prepare_fits(
        self, rows: DataFrame, param_maps: Sequence[ParamMap], label_col: str, unlabeled_col: str | None
    ) -> Callable[[Any], tuple[int, Transformer]]:
        """Return a thread-safe function that fits the next of `param_maps`, and returns its index and its model."""
        earlier_model = self.fit_earlier_stages(rows)
        accepts_unlabeled = any(isinstance(stage, HasUnlabeledCol) for stage in self.iterate_predictors())
        select_rows = normalize_labels if accepts_unlabeled else select_labeled_rows
        models = self.predictor.fitMultiple(
            select_rows(earlier_model.transform(rows), label_col, unlabeled_col), param_maps
        )

        def fit_next(_: Any) -> tuple[int, Transformer]:
            index, model = next(models)
            if self._is_pipeline:
                model = PipelineModel([*earlier_model.stages, model, *self.later_stages])
            return index, model

        return fit_next

    def iterate_predictors(self) -> Iterator[Params]:
        """Yield the predictor, then the predictors nested in it if it is a tuner or a OneVsRest."""
        yield self.predictor
        for name in ("estimator", "classifier"):
            if (nested_estimator := get_param_value(self.predictor, name)) is not None:
                yield from PipelineSplit(nested_estimator).iterate_predictors()

    def get_string_param(self, name: str) -> str | None:
        """Return the predictor's value of the string Param `name`, or None if it has none."""
        return next(filter(None, (get_param_value(stage, name) for stage in self.iterate_predictors())), None)

    @property
    def has_classes(self) -> bool:
        return self.get_string_param("rawPredictionCol") is not None

    def find_input_columns(self, columns: Sequence[str]) -> list[str]:
        """Return the `columns` that the features are computed from, or all if a stage declares no input column."""
        declared_names = [self.get_string_param("featuresCol")]
        for stage in self.earlier_stages:
            declared_names += get_param_value(stage, "inputCols") or [get_param_value(stage, "inputCol")]
        input_names = [name.strip("`").lower() for name in declared_names if name is not None]
        input_names += [
            name.lower() for name in map(self.get_string_param, ["weightCol", "offsetCol"]) if name
        ]
        used_columns = [
            column
            for column in columns
            if any(name == column.lower() or name.startswith(f"{column.lower()}.") for name in input_names)
        ]
        return used_columns if used_columns and None not in declared_names else list(columns)


def fit_candidates(
    estimator: Estimator,
    param_maps: Sequence[ParamMap],
    rows: DataFrame,
    label_col: str,
    unlabeled_col: str | None,
    thread_count: int,
) -> list[Transformer]:
    """Return one model per entry of `param_maps`. If they vary only the predictor, earlier stages are fitted once."""
    split = PipelineSplit(estimator)
    if all(param.parent == split.predictor.uid for param_map in param_maps for param in param_map):
        fit_next = split.prepare_fits(rows, param_maps, label_col, unlabeled_col)
        models = dict(_map_in_threads(fit_next, param_maps, thread_count, rows.sparkSession))
        return [models[index] for index in range(len(param_maps))]

    def fit_separately(param_map: ParamMap) -> Transformer:
        candidate_split = PipelineSplit(estimator.copy(param_map))
        return candidate_split.prepare_fits(rows, [{}], label_col, unlabeled_col)(None)[1]

    return _map_in_threads(fit_separately, param_maps, thread_count, rows.sparkSession)


def _map_in_threads(
    function: Callable[[Any], Any], items: Sequence[Any], thread_count: int, spark: SparkSession
) -> list[Any]:
    """Return `function` of each item, computed in `thread_count` threads that may run Spark jobs."""
    if thread_count == 1:
        return [function(item) for item in items]
    # The threads inherit the caller's job group and tags, so that cancellation also applies to their jobs.
    inherit_job_properties: Any = (
        inheritable_thread_target if is_spark_3(spark) else inheritable_thread_target(spark)
    )
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(inherit_job_properties(function), items))
