"""Load the pipeline that `train` saved, and prepare a table for it."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from pyspark.ml import Transformer
from pyspark.sql import SparkSession

from s2spark import MultiOutputSearchModel, S2NetSearchModel
from s2spark.cli.inputs import read_table
from s2spark.cli.labels import require_known_labels
from s2spark.cli.model_inputs import (
    create_foreign_pipeline_error,
    create_missing_summaries_error,
    locate_model,
    profile_inputs,
    select_ranges,
    validate_features,
)
from s2spark.cli.preprocess import Preprocessor
from s2spark.persistence.reading import convert_read_errors, list_stage_paths, parse_metadata
from s2spark.persistence.stage import load_stage
from s2spark.table import MultiOutputDecoder, PredictionDecoder, TableEncoder
from s2spark.table.profiling import TableProfile
from s2spark.table.source import Table


@dataclass(frozen=True)
class SavedPipeline:
    """The Spark stages of a pipeline that `train` or `adapt` saved."""

    stages: list[Transformer]
    encoder: TableEncoder  # a no-op encoder if the pipeline has none
    stage: S2NetSearchModel | MultiOutputSearchModel
    models: dict[str, S2NetSearchModel]  # maps each label to its model in `stage`
    classes: dict[str, list[Any]]  # maps each label to its class values; empty for regression

    @classmethod
    def load(cls, spark: SparkSession, location: str, command: str) -> SavedPipeline:
        """Return the pipeline at `location`, or raise `InputError` if it lacks the statistics that `command` needs."""
        stages = _load_stages(spark, location)
        if not (
            len(stages) > 1 and isinstance(decoder := stages[-1], PredictionDecoder | MultiOutputDecoder)
        ):
            raise create_foreign_pipeline_error(location)
        encoder = stages[0] if isinstance(stages[0], TableEncoder) else TableEncoder()
        if isinstance(decoder, MultiOutputDecoder):
            stage = cast(MultiOutputSearchModel, stages[-2])
            return cls(stages, encoder, stage, stage.models, decoder.classes)
        if not isinstance(model := stages[-2], S2NetSearchModel) or model.searchResult.stored_model is None:
            raise create_missing_summaries_error(command)
        label = model.getLabelCol()
        return cls(stages, encoder, model, {label: model}, {label: decoder.classes})

    @property
    def model(self) -> S2NetSearchModel:
        """The first label's model. All labels have the same features, domains and groups."""
        return next(iter(self.models.values()))

    @property
    def exposure(self) -> list[str]:
        """The exposure column as a list, which is empty if the model has none."""
        return self.encoder.step.exposure_cols

    @property
    def columns(self) -> list[str]:
        """The input columns of the features."""
        return self.encoder.step.columns

    @property
    def is_numeric(self) -> dict[str, bool]:
        """For each feature column, whether it is numeric."""
        return {name: name in self.encoder.means for name in self.columns}

    @property
    def preprocessors(self) -> list[Transformer]:
        """The stages of --preprocess."""
        return [stage for stage in self.stages if isinstance(stage, Preprocessor)]

    @property
    def features_col(self) -> str:
        """The column of the features before preprocessing."""
        if self.preprocessors:
            return self.preprocessors[0].getOrDefault("inputCol")
        return self.model.getFeaturesCol()

    def read_table(self, spark: SparkSession, args: Namespace, location: str | None = None) -> Table:
        """Return the table at `location` (default: `--input`), read with the missing-value strings of training."""
        args.missing += self.encoder.getNotation().missing
        args.labels = list(self.models)  # required to parse --missing LABEL=TEXT
        table = read_table(spark, location or args.input, [*self.columns, *self.exposure], args)
        self.encoder.ranges = select_ranges(self.encoder.step, table, args)
        return table

    def profile_table(self, table: Table) -> TableProfile:
        """Return the profile of `table`, after validating its label, exposure and feature columns."""
        profile = profile_inputs(self.encoder.step, table, table.filter_present(list(self.models)))
        self.validate_labels(profile)
        self.validate_features([profile])
        return profile

    def validate_labels(self, profile: TableProfile) -> None:
        """Raise if a label is not a number or, for classification, not one of the model's classes."""
        for label in filter(profile.count_labels, self.models):
            require_known_labels(profile, label, self.classes[label])

    def validate_features(self, profiles: Sequence[TableProfile]) -> None:
        """Raise on invalid feature values in `profiles`, and print the sentinel values and the imputation counts."""
        validate_features(
            self.encoder.step, profiles, [label for label in self.models if not self.classes[label]]
        )

    def set_model_params(self, **params: Any) -> None:
        for model in self.models.values():
            model.setParams(**params)


def _load_stages(spark: SparkSession, location: str) -> list[Transformer]:
    """Return the stages of the pipeline at `location`, or raise `InputError` unless s2spark defines all of them."""
    storage, path = locate_model(spark, location)

    def read_metadata(directory: str) -> dict[str, Any]:
        return parse_metadata(storage.read_lines(f"{directory}/metadata"), directory)

    stages = []
    with convert_read_errors(location):
        for stage_path in list_stage_paths(path, read_metadata(path)["paramMap"]["stageUids"]):
            if "formatVersion" not in (metadata := read_metadata(stage_path)):
                raise create_foreign_pipeline_error(location)
            stages.append(cast(Transformer, load_stage(spark, storage, stage_path, metadata)))
    return stages
