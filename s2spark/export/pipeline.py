"""Reduce a loaded model's steps to the form that every export needs: raw columns, preprocessing and a linear model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal

import numpy as np
from scipy import sparse

from s2spark.core.arrays import Array
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.exceptions import InputError, format_name_list
from s2spark.inference import (
    AssemblerStep,
    InferenceModel,
    ModelStep,
    PreprocessorStep,
    SavitzkyGolayStep,
    SnvStep,
)
from s2spark.model.rows import Step, unquote_name
from s2spark.table.decoder import DecoderStep
from s2spark.table.encoder import EncoderStep
from s2spark.table.parsing import Notation

# Layout of the numeric input columns: all scalars, a single array, or a mixture with unknown sizes.
InputLayout = Literal["scalars", "array", "mixed"]


@dataclass(frozen=True)
class LabelPipeline:
    """The steps that one label's prediction depends on."""

    model: ModelStep
    numeric_columns: list[str]
    layout: InputLayout
    # The steps are in execution order, and their `indices` refer to the model's feature vector.
    preprocessors: list[PreprocessorStep]
    encoder: EncoderStep | None  # None unless an encoder builds the feature vector
    exposure_col: str | None
    notation: Notation  # the number format of the encoder's input
    decoder: DecoderStep | None
    prefix: str = ""  # output column name prefix, for a multi-label model

    @property
    def label(self) -> str:
        return self.prefix.removesuffix("_") or self.model.label_col

    @property
    def categories(self) -> Mapping[str, Mapping[str, float]]:
        """For each categorical column, the frequency of each category. Their indicators follow the numeric features."""
        return self.encoder.shares if self.encoder else {}

    @property
    def offset_col(self) -> str | None:
        """The input column that is added to the linear predictor, or None if the model has an exposure."""
        name = self.model.offset_col
        return unquote_name(name) if name and not self.exposure_col else None

    @property
    def exposure_or_offset_col(self) -> str | None:
        return self.exposure_col or self.offset_col

    @property
    def has_snv(self) -> bool:
        return any(isinstance(step, SnvStep) for step in self.preprocessors)

    @property
    def domain_col(self) -> str | None:
        return self.model.domain_col and unquote_name(self.model.domain_col)

    @property
    def classes(self) -> list[Any]:
        """The value of the prediction for each class, or no values for regression."""
        if self.decoder:
            return list(self.decoder.classes)
        return [float(index) for index in range(len(self.model.thresholds))]

    @property
    def prediction_col(self) -> str | None:
        name = (self.decoder or self.model).prediction_col
        return name and self.prefix + name

    @property
    def probability_cols(self) -> dict[str, int | None]:
        """The class index of each probability column. None means an array with all classes."""
        if not self.classes:
            return {}
        if not self.decoder:
            return {self.prefix + self.model.probability_col: None} if self.model.probability_col else {}
        probability_cols = enable_probabilities(self.decoder).probability_cols
        return {self.prefix + name: index for name, index in probability_cols.items()}

    def require_known_layout(self) -> None:
        """Raise `InputError` if the features cannot be mapped to input columns, as `layout` is "mixed"."""
        if self.layout == "mixed":
            raise InputError(
                f"The model has {self.model.predictor.feature_count:,} features from the columns "
                f"{format_name_list(self.numeric_columns)}, so some of those are vectors of unknown size. Fit it on "
                "a VectorAssembler of scalar columns, or on a single array column."
            )

    def fold_preprocessors(
        self, predictors: Sequence[LinearPredictor]
    ) -> tuple[list[PreprocessorStep], Array, Array]:
        """Return the preprocessors up to the last nonlinear one, and the coefficients and intercepts on their result.

        The coefficients are predictors × outputs × features, and the intercepts are predictors × outputs.
        """
        coefficients = np.stack([predictor.coefficients for predictor in predictors])
        unfolded_steps = list(self.preprocessors)
        coefficient_rows = coefficients.reshape(-1, coefficients.shape[2])
        while unfolded_steps and isinstance(step := unfolded_steps[-1], SavitzkyGolayStep):
            indices = np.asarray(unfolded_steps.pop().indices)
            coefficient_rows[:, indices] = (
                _build_filter_matrix(step, len(indices)).T @ coefficient_rows[:, indices].T
            ).T
        intercepts = np.stack([predictor.intercepts for predictor in predictors])
        return unfolded_steps, coefficient_rows.reshape(coefficients.shape), intercepts


def list_label_pipelines(model: InferenceModel) -> list[LabelPipeline]:
    """Return the pipeline of each label of `model`."""
    if label_models := model.split_by_label():
        return [
            replace(_build_pipeline(label_model), prefix=f"{label}_")
            for label, label_model in label_models.items()
        ]
    return [_build_pipeline(model)]


def enable_probabilities(decoder: DecoderStep) -> DecoderStep:
    """Return `decoder` with a `probability_col` if it has classes. `train` saves it without one."""
    return (
        replace(decoder, probability_col=decoder.probability_col or "probability")
        if decoder.classes
        else decoder
    )


def compute_window_weights(step: SavitzkyGolayStep) -> Array:
    """Return the matrix whose row i maps a window's values to the filtered value at its position i."""
    return replace(step, indices=None).transform(np.eye(step.window)).T


def compute_window_starts(step: SavitzkyGolayStep, channel_count: int) -> Array:
    """Return the first channel of each channel's window. The channels at an edge share one window."""
    return np.clip(np.arange(channel_count) - step.window // 2, 0, channel_count - step.window)


def _build_filter_matrix(step: SavitzkyGolayStep, channel_count: int) -> sparse.csr_array:
    """Return the banded matrix that maps a spectrum, as a column vector, to the filtered spectrum."""
    starts = compute_window_starts(step, channel_count)
    weights = compute_window_weights(step)[np.arange(channel_count) - starts]
    columns, row_starts = starts[:, None] + np.arange(step.window), np.arange(channel_count + 1) * step.window
    return sparse.csr_array((weights.ravel(), columns.ravel(), row_starts), (channel_count, channel_count))


def _build_pipeline(model: InferenceModel) -> LabelPipeline:
    """Return the pipeline of the single-label `model`, which must have exactly one `ModelStep`."""
    if len(model_steps := model.find_steps(ModelStep)) != 1:
        raise InputError(
            f"An export needs exactly one s2net or search model among the stages; got {len(model_steps)}."
        )
    (model_step,) = model_steps
    encoder = next(iter(model.find_steps(EncoderStep)), None)
    decoder = next(iter(model.find_steps(DecoderStep)), None)
    producers: dict[str, Step] = {}
    for step in takewhile(lambda step: step is not model_step, model.steps):
        if isinstance(step, EncoderStep) and (step.means or step.shares):
            producers[step.features_col.lower()] = step
        elif name := getattr(step, "output_col", None):
            producers[name.lower()] = step
    tracer = _FeatureTracer(producers)
    traced_count = tracer.trace_column(model_step.features_col)
    feature_count = model_step.predictor.feature_count
    layout: InputLayout = "scalars"
    if traced_count != feature_count or tracer.has_array_input:
        layout = "array" if traced_count == 1 else "mixed"
    preprocessors = []
    for step, start, stop in tracer.preprocessors if layout != "mixed" else ():
        input_size = feature_count if layout == "array" else stop - start
        step.validate_feature_count(input_size)
        preprocessors.append(
            replace(step, indices=[start + index for index in step.indices or range(input_size)])
        )
    exposure_col = encoder.exposure_col if encoder and model_step.offset_col else None
    notation = encoder.notation if encoder else Notation()
    return LabelPipeline(
        model_step, tracer.columns, layout, preprocessors, tracer.encoder, exposure_col, notation, decoder
    )


class _FeatureTracer:
    """Traces a vector column to the raw columns that it is computed from. Each raw column counts as one feature."""

    def __init__(self, producers: dict[str, Step]) -> None:
        self._producers = producers  # maps each lowercase output column name to its step
        self.columns: list[str] = []
        # Each entry is (step, start index, end index) of the step's input range.
        self.preprocessors: list[tuple[PreprocessorStep, int, int]] = []
        self.encoder: EncoderStep | None = None
        self.has_array_input = False

    def trace_column(self, name: str, start: int = 0, is_assembled: bool = False) -> int:
        """Record the sources of column `name`, whose features begin at index `start`, and return their end."""
        match step := self._producers.get(name.lower()):
            case None:
                self.columns.append(unquote_name(name))
                self.has_array_input |= not is_assembled
                return start + 1
            case AssemblerStep():
                for input_col in step.input_cols:
                    start = self.trace_column(input_col, start, is_assembled=True)
                return start
            case PreprocessorStep():
                stop = self.trace_column(step.input_col, start, is_assembled)
                self.preprocessors.append((step, start, stop))
                return stop
            case EncoderStep() if not is_assembled:
                self.encoder, self.columns = step, list(step.means)
                return len(step.means) + sum(map(len, step.shares.values()))
        raise InputError(
            f"The model's features include the column {name!r}, which an export cannot compute from the raw columns. "
            "Use load_model(path).predict instead."
        )
