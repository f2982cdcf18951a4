"""The step of a model with several labels, and the single-label stages that it is built from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from s2spark.model.column_values import Values
from s2spark.model.rows import Rows, Step
from s2spark.persistence.reading import SavedStage

MULTI_OUTPUT_MODEL, MULTI_OUTPUT_DECODER = "MultiOutputSearchModel", "MultiOutputDecoder"


@dataclass(frozen=True)
class MultiOutputStep:
    """Runs the steps of each label on the same columns, and prefixes their outputs with the label."""

    label_steps: Mapping[str, tuple[Step, ...]]

    def apply(self, rows: Rows) -> None:
        shared_outputs = rows.outputs
        label_outputs: dict[str, Values] = {}
        for label, steps in self.label_steps.items():
            rows.outputs = dict(shared_outputs)
            for step in steps:
                step.apply(rows)
            for name, values in rows.outputs.items():
                if shared_outputs.get(name) is not values:
                    label_outputs[f"{label}_{name}"] = values
        # Omit the shared outputs that a `DecoderStep` removed from `rows.outputs`.
        rows.outputs = {
            name: values for name, values in shared_outputs.items() if name in rows.outputs
        } | label_outputs


def split_stage(stage: SavedStage) -> dict[str, SavedStage]:
    """Return the single-label stage of each label of a `MultiOutputSearchModel` or a `MultiOutputDecoder`."""
    labels = stage.require_state("labels")["labels"]
    stages = _split_model(stage) if stage.class_name == MULTI_OUTPUT_MODEL else _split_decoder(stage)
    return dict(zip(labels, stages, strict=True))


def _split_model(stage: SavedStage) -> list[SavedStage]:
    """Return the search models with the Params of `stage`. Intervals apply only to the regression labels, if any."""
    models = stage.state["models"]
    is_classifier = [model.state["best"].class_name == "S2NetClassificationModel" for model in models]
    unset_interval_params = {} if all(is_classifier) else {"lowerCol": None, "upperCol": None}
    return [
        replace(
            model,
            explicit_params=model.explicit_params
            | stage.explicit_params
            | (unset_interval_params if has_classes else {}),
        )
        for model, has_classes in zip(models, is_classifier, strict=True)
    ]


def _split_decoder(stage: SavedStage) -> list[SavedStage]:
    """Return the decoders with the Params of `stage`. Probabilities apply only to the class labels, if any."""
    unset_probability_params = {"probabilityCol": None} if any(stage.state["classes"]) else {}
    return [
        replace(
            stage,
            class_name="PredictionDecoder",
            explicit_params=stage.explicit_params | ({} if classes else unset_probability_params),
            state={"classes": classes},
        )
        for classes in stage.state["classes"]
    ]
