"""Build the steps of a saved stage, or of a Spark stage in memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.core.objective.families import REGRESSION_FAMILIES, Binomial
from s2spark.exceptions import InputError, format_name_list
from s2spark.inference.model import InferenceModel
from s2spark.inference.model_step import ModelStep
from s2spark.inference.multi_output import (
    MULTI_OUTPUT_DECODER,
    MULTI_OUTPUT_MODEL,
    MultiOutputStep,
    split_stage,
)
from s2spark.inference.steps import AssemblerStep, WeighterStep
from s2spark.model.fitted_model import create_no_domains_error
from s2spark.model.preprocessors import SavitzkyGolayStep, SnvStep
from s2spark.model.rows import Step
from s2spark.model.schema import FITTED_MODEL
from s2spark.model.thresholds import resolve_thresholds
from s2spark.model.weight_schema import WEIGHT_FUNCTION
from s2spark.persistence.paths import SCHEME, validate_path
from s2spark.persistence.reading import (
    PIPELINE_MODEL,
    LocalStorage,
    SavedStage,
    convert_read_errors,
    read_stage,
)
from s2spark.table.decoder import DecoderStep
from s2spark.table.encoder import EncoderStep


def load_model(
    path: str | os.PathLike[str],
    *,
    lowerCol: str | None = None,
    upperCol: str | None = None,
    coverage: float | None = None,
    noveltyCol: str | None = None,
    contributionsCol: str | None = None,
    probabilityCol: str | None = None,
    handleInvalid: str | None = None,
) -> InferenceModel:
    """Return the model or pipeline that is saved in the local directory `path`, in any format.

    The keyword arguments override the saved Params of the same names.
    """
    params = {name: value for name, value in locals().items() if name != "path" and value is not None}
    stage = read_local_stage(path)
    with convert_read_errors(os.fspath(path)):
        return build_model(stage, params)


def read_local_stage(path: str | os.PathLike[str]) -> SavedStage:
    """Return the stage saved at `path`, which must be a local directory or a file URI."""
    location = validate_path(path)
    if SCHEME.match(location) and not location.startswith("file:"):
        raise InputError(f"path must be a local directory; got '{location}'. Copy the model to this machine.")
    # `os.path.expanduser` is used because `Path` would normalize a URI.
    return read_stage(LocalStorage(), os.path.expanduser(location))  # noqa: PTH111


def convert_stage(stage: Any, **params: Any) -> InferenceModel:
    """Return the model of `stage`, a fitted Spark stage or PipelineModel. `params` are the keywords of `load_model`."""
    return build_model(SavedStage.from_stage(stage), params)


def build_model(stage: SavedStage, params: dict[str, Any] | None = None) -> InferenceModel:
    """Return the model of `stage`, with `params` set on the stages that write those columns."""
    stages = flatten_stages(stage)
    for name, value in (params or {}).items():
        if name == "handleInvalid" and value not in ("error", "keep"):
            raise InputError(f'handleInvalid must be "error" or "keep"; got {value!r}.')
        owner_classes = _PARAM_OWNER_CLASSES.get(name, ())
        indices = [index for index, leaf in enumerate(stages) if leaf.class_name in owner_classes]
        if not indices:
            raise InputError(
                f"{name} does not apply to the stages {format_name_list([leaf.class_name for leaf in stages])}."
            )
        owner = stages[indices[-1]]
        stages[indices[-1]] = replace(owner, explicit_params=owner.explicit_params | {name: value})
    steps: list[Step] = []
    for leaf in stages:
        if leaf.class_name == MULTI_OUTPUT_DECODER and steps and isinstance(steps[-1], MultiOutputStep):
            steps[-1] = _build_multi_output_step(leaf, steps[-1].label_steps)
        else:
            steps += STEP_BUILDERS[leaf.class_name](leaf)
    return InferenceModel(tuple(steps))


def flatten_stages(stage: SavedStage) -> list[SavedStage]:
    """Return the stages inside pipelines and selector models, or raise `InputError` for an unsupported stage."""
    if stage.class_name == PIPELINE_MODEL:
        return [leaf for inner in stage.state["stages"] for leaf in flatten_stages(inner)]
    if stage.class_name == "TriAdjSelectorModel" and stage.state["bestModel"]:
        return flatten_stages(stage.state["bestModel"])
    if stage.class_name not in STEP_BUILDERS:
        raise InputError(
            f"The stage {stage.class_name} ({stage.uid}) cannot run without Spark. These can, alone or in a "
            f"PipelineModel: {', '.join(sorted(STEP_BUILDERS))}."
        )
    return [stage]


def _require_param(stage: SavedStage, name: str = "inputCol") -> Any:
    """Return the value of the Param `name` of `stage`, or raise `InputError` if it is unset."""
    if not (value := stage.params.get(name)):
        raise InputError(
            f"The stage {stage.class_name} ({stage.uid}) has no {name}. Set it, and save it again."
        )
    return value


def build_s2net_step(stage: SavedStage) -> ModelStep:
    """Return the step of a saved S2NetRegressionModel or S2NetClassificationModel."""
    state, params = stage.require_state("summary"), stage.params
    predictor = LinearPredictor(np.atleast_2d(state["coefficients"]), np.atleast_1d(state["intercept"]))
    columns = params["featuresCol"], params["labelCol"], params["predictionCol"] or None
    if stage.class_name == "S2NetRegressionModel":
        family = REGRESSION_FAMILIES[params.get("family", "gaussian")]
        return ModelStep(family, predictor, *columns, offset_col=params.get("offsetCol") or None)
    class_count = max(predictor.outputs, 2)
    return ModelStep(
        Binomial().resolve_classes(class_count),
        predictor,
        *columns,
        raw_prediction_col=params["rawPredictionCol"] or None,
        probability_col=params["probabilityCol"] or None,
        thresholds=resolve_thresholds(params["threshold"], params.get("thresholds"), class_count),
        class_names=state["classNames"],
    )


def build_search_step(stage: SavedStage) -> ModelStep:
    """Return the step of a saved S2NetSearchModel: that of its best model, with the domains and diagnostics."""
    state, params = stage.require_state("summary"), stage.params
    best: SavedStage = state["best"]
    columns = {name: value for name, value in stage.explicit_params.items() if name.endswith("Col")}
    step = build_s2net_step(replace(best, explicit_params=best.explicit_params | columns))
    if params.get("domainCol") and state["domainType"] is None:
        raise create_no_domains_error()
    positions, names = state["features"]["position"].to_numpy(), state["features"]["name"]
    input_mask = np.zeros(step.predictor.feature_count, bool)
    feature_names = np.full(step.predictor.feature_count, None)
    input_mask[positions] = True
    feature_names[positions] = [name if isinstance(name, str) and name else None for name in names]
    return replace(
        step,
        fitted_model=state["fleet"] and replace(FITTED_MODEL.decode(state["fleet"]), input_mask=input_mask),
        feature_names=feature_names.tolist(),
        domain_col=_require_param(stage, "domainCol") if state["domainType"] else None,
        keeps_unknown_domains=params.get("handleInvalid") == "keep",
        lower_col=params.get("lowerCol") or None,
        upper_col=params.get("upperCol") or None,
        coverage=params.get("coverage", ModelStep.coverage),
        novelty_col=params.get("noveltyCol") or None,
        contributions_col=params.get("contributionsCol") or None,
    )


def _build_multi_output_step(
    stage: SavedStage, earlier_steps: Mapping[str, tuple[Step, ...]] | None = None
) -> MultiOutputStep:
    """Return the step that runs each label's `earlier_steps`, and then its sub-stage of `stage`."""
    return MultiOutputStep(
        {
            label: (*(earlier_steps or {}).get(label, ()), *STEP_BUILDERS[inner.class_name](inner))
            for label, inner in split_stage(stage).items()
        }
    )


def _build_assembler_step(stage: SavedStage) -> AssemblerStep:
    params = stage.params
    return AssemblerStep(
        _require_param(stage, "inputCols"), params["outputCol"], params.get("handleInvalid", "error")
    )


def _build_preprocessor_step(stage: SavedStage) -> SnvStep | SavitzkyGolayStep:
    params = stage.params
    arguments = _require_param(stage), params["outputCol"], params.get("indices")
    if stage.class_name == SnvStep.stage_name:
        return SnvStep(*arguments)
    return SavitzkyGolayStep(*arguments, params["window"], params["order"], params["derivative"])


def _build_weighter_step(stage: SavedStage) -> WeighterStep:
    state, params = stage.require_state("summary"), stage.params
    return WeighterStep(
        WEIGHT_FUNCTION.decode(state["weights"]),
        state["width"],
        params["featuresCol"],
        params["labelCol"],
        params.get("unlabeledCol") or None,
        params["outputCol"],
    )


# Maps each stage class name to the function that builds the stage's steps.
STEP_BUILDERS: dict[str, Callable[[SavedStage], Sequence[Step]]] = {
    "ImportanceWeighterModel": lambda stage: [_build_weighter_step(stage)],
    MULTI_OUTPUT_DECODER: lambda stage: [_build_multi_output_step(stage)],
    MULTI_OUTPUT_MODEL: lambda stage: [_build_multi_output_step(stage)],
    "PredictionDecoder": lambda stage: [DecoderStep.from_saved(stage.params, stage.state)],
    "S2NetClassificationModel": lambda stage: [build_s2net_step(stage)],
    "S2NetRegressionModel": lambda stage: [build_s2net_step(stage)],
    "S2NetSearchModel": lambda stage: [build_search_step(stage)],
    "SavitzkyGolay": lambda stage: [_build_preprocessor_step(stage)],
    "StandardNormalVariate": lambda stage: [_build_preprocessor_step(stage)],
    "TableEncoder": lambda stage: [EncoderStep.from_saved(stage.params, stage.state)],
    "VectorAssembler": lambda stage: [_build_assembler_step(stage)],
}
# Maps each Param that `load_model` can override to the stage classes that declare it. The override applies to
# the last matching stage.
_PARAM_OWNER_CLASSES = {
    **dict.fromkeys(
        ["lowerCol", "upperCol", "coverage", "noveltyCol", "contributionsCol", "handleInvalid"],
        ("S2NetSearchModel", MULTI_OUTPUT_MODEL),
    ),
    "probabilityCol": (
        "S2NetClassificationModel",
        "S2NetSearchModel",
        "PredictionDecoder",
        MULTI_OUTPUT_MODEL,
        MULTI_OUTPUT_DECODER,
    ),
}
