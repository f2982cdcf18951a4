"""Inspect Spark pipelines and fitted models: their stages, input columns and class count."""

from __future__ import annotations

from typing import Any

from pyspark.ml import Pipeline, PipelineModel, Transformer

from s2spark.exceptions import InputError


def flatten_stages(stage: Any, expand_models: bool = False) -> list[Any]:
    """Return `stage` as a flat list, with each Pipeline expanded, and each PipelineModel if `expand_models`."""
    if not isinstance(stage, Pipeline | PipelineModel if expand_models else Pipeline):
        return [stage]
    members = stage.getStages() if isinstance(stage, Pipeline) else stage.stages
    return [inner for member in members for inner in flatten_stages(member, expand_models)]


def get_param_value(stage: Any, name: str) -> Any:
    """Return the value of the Param `name` of `stage`, or None if it has no such Param or no value for it."""
    return stage.getOrDefault(name) if stage.hasParam(name) and stage.isDefined(name) else None


def count_classes(model: Transformer) -> int:
    """Return the class count of `model`, or 0 for a regressor."""
    predictor = require_predictor(model)
    if predictor.hasParam("classifier"):  # only a OneVsRestModel has this Param
        return len(predictor.models)
    return getattr(predictor, "numClasses", 2 if predictor.hasParam("threshold") else 0)


def find_input_columns(model: Any) -> list[str]:
    """Return the columns that the stages of `model` read, except those in which an Imputer replaces a sentinel."""
    if hasattr(model, "bestModel"):
        return find_input_columns(model.bestModel)
    stages = model.stages if isinstance(model, PipelineModel) else []
    imputed_names = {
        name for stage in stages if stage.hasParam("missingValue") for name in find_input_columns(stage)
    }
    names = [name for stage in stages for name in find_input_columns(stage)]
    for param in ("featuresCol", "inputCol", "inputCols"):
        if (value := get_param_value(model, param)) is not None:
            names += value if isinstance(value, list) else [value]
    return [name for name in names if name not in imputed_names]


def require_predictor(model: Transformer) -> Any:
    """Return the last stage of `model` that has a prediction column, or raise InputError."""
    if (predictor := _find_predictor(model)) is None:
        raise InputError(f"{model} makes no predictions: none of its stages has a predictionCol.")
    return predictor


def _find_predictor(model: Any) -> Any:
    """Return the last stage that has a prediction column, searching inside pipelines and tuned models."""
    if isinstance(model, PipelineModel):
        return next(filter(None, map(_find_predictor, reversed(model.stages))), None)
    if hasattr(model, "bestModel"):
        return _find_predictor(model.bestModel)
    return model if model.hasParam("predictionCol") else None
