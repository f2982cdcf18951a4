"""Compute the columns that `s2spark score` adds to a batch, in this process or in a Spark task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from s2spark.cli.contribution_columns import ContributionColumns
from s2spark.core.data.arrow_vectors import find_finite_rows
from s2spark.exceptions import InputError, format_name_list
from s2spark.inference.model_step import ModelStep
from s2spark.model.column_values import Vectors, to_arrow
from s2spark.model.domain_keys import format_domain_key, list_distinct_values
from s2spark.model.preprocessors import PreprocessorStep
from s2spark.model.rows import Rows
from s2spark.table.decoder import ENCODER_NOVELTY, DecoderStep
from s2spark.table.encoder import EncoderStep

ScoreCounts = Counter[str]  # row counts under the keys "unscored" and "flagged" (novel)

MODEL_NOVELTY = "s2spark_novelty"
_MAX_IMPUTED_NOVELTY = 3  # a row with imputed values is not scored above this novelty


@dataclass(frozen=True)
class TableScorer:
    """One label's steps in a pipeline that `train` saved. Unlike `transform`, an empty row gets no prediction."""

    encoder: EncoderStep  # has no input columns if the features are a vector column
    preprocessors: Sequence[PreprocessorStep]
    model: ModelStep
    decoder: DecoderStep
    novelty_col: str | None = None  # output column for the maximum of the encoder and model novelties
    contributions: ContributionColumns | None = None
    masks_imputed_outliers: bool = False
    # The column and table description in the unseen-domain error. If None, unseen domains use the source model.
    domain_description: str | None = None

    @property
    def vector_col(self) -> str | None:
        """The input column of feature vectors, if the encoder does not compute them."""
        if self.encoder.columns:
            return None
        return self.preprocessors[0].input_col if self.preprocessors else self.model.features_col

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        """The type of each added column, in order."""
        decoder, model = self.decoder, self.model
        names = filter(None, [*decoder.probability_cols, model.lower_col, model.upper_col])
        prediction_type = decoder.class_values.type if decoder.classes else pa.float64()
        types = {decoder.prediction_col: prediction_type} | dict.fromkeys(names, pa.float64())
        if self.contributions:
            types |= self.contributions.output_types
        return types | ({self.novelty_col: pa.float64()} if self.novelty_col else {})

    def add_outputs(self, rows: Rows, encoder_novelty: np.ndarray) -> None:
        """Add the columns of `output_types` to `rows`, after `add_features` has returned `encoder_novelty`."""
        self._require_known_domains(rows)
        self.model.apply(rows)
        if self.contributions:
            self.contributions.apply(rows)
        self.decoder.apply(rows)
        if self.masks_imputed_outliers:
            is_outlier = (encoder_novelty != 0) & ~(rows.outputs[MODEL_NOVELTY] <= _MAX_IMPUTED_NOVELTY)
            for name in self.output_types.keys() - {self.novelty_col}:
                indices = pa.array(np.arange(rows.row_count), mask=is_outlier)
                rows.outputs[name] = to_arrow(rows.outputs[name]).take(indices)
        if self.novelty_col:
            rows.outputs[self.novelty_col] = np.fmax(rows.outputs[MODEL_NOVELTY], encoder_novelty)

    def add_features(self, rows: Rows) -> np.ndarray:
        """Add the preprocessed features, which are NaN in an empty row, and return the encoder's novelty."""
        self.encoder.apply(rows)
        novelty = rows.outputs.get(ENCODER_NOVELTY, np.zeros(rows.row_count))
        if (is_empty := np.isinf(novelty)).any():
            features = rows.outputs[self.encoder.features_col].matrix
            rows.outputs[self.encoder.features_col] = Vectors(np.where(is_empty[:, None], np.nan, features))
        for preprocessor in self.preprocessors:
            preprocessor.apply(rows)
        return novelty

    def _require_known_domains(self, rows: Rows) -> None:
        """Raise if a row with valid features has an unseen domain. An empty row has no domain."""
        model = self.model
        if not (self.domain_description and model.domain_col and model.fitted_model):
            return
        if not (is_unseen := model.find_domain_indices(rows) == len(model.fitted_model.keys)).any():
            return
        is_unseen &= find_finite_rows(
            rows.get_vectors(model.features_col, "featuresCol", model.predictor.feature_count).matrix
        )
        if is_unseen.any():
            domains = to_arrow(rows.get_values(model.domain_col, "domainCol")).filter(pa.array(is_unseen))
            keys = sorted({format_domain_key(value) or "" for value in list_distinct_values(domains)[0]})
            raise InputError(describe_unseen_domains(self.domain_description, keys))


def describe_unseen_domains(column_description: str, keys: Sequence[str]) -> str:
    return (
        f"{column_description} has {format_name_list(keys)}, which the model has not seen. "
        "Add such domains with s2spark adapt, or pass --handle-invalid keep to use the source's model for them."
    )
