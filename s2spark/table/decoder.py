"""Convert a model's output to the label's original values, without Spark. `PredictionDecoder` runs this step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from s2spark.core.data.blocks import to_dense
from s2spark.core.lazy import cached_property
from s2spark.exceptions import InputError
from s2spark.model.rows import IMPUTED, Rows

# Names of the intermediate pipeline columns. The `s2spark_` prefix avoids collisions with input columns.
FEATURES = "s2spark_features"
PREPROCESSED = {"snv": "s2spark_snv", "savgol": "s2spark_savgol"}
ENCODER_NOVELTY = "s2spark_doubt"
OFFSET = "s2spark_offset"
PREDICTION = "s2spark_prediction"
PROBABILITY = "s2spark_probability"
RAW_PREDICTION = "s2spark_raw_prediction"
WORKING_COLUMNS = (FEATURES, *PREPROCESSED.values(), IMPUTED, OFFSET, PREDICTION, PROBABILITY, RAW_PREDICTION)


@dataclass(frozen=True)
class DecoderStep:
    """Replaces the `WORKING_COLUMNS` by the prediction: a number, or one of the `classes`."""

    classes: Sequence[Any] = ()  # empty for regression
    prediction_col: str = "prediction"
    probability_col: str | None = None

    @classmethod
    def from_saved(cls, params: Mapping[str, Any], state: Mapping[str, Any]) -> DecoderStep:
        """Return the step of a `PredictionDecoder` with these Params and this saved state."""
        return cls(state["classes"], params["predictionCol"], params.get("probabilityCol") or None)

    @property
    def probability_cols(self) -> dict[str, int]:
        """The columns that `probability_col` adds, each with the index of its class."""
        if not (name := self.probability_col):
            return {}
        if not self.classes:
            raise InputError("probabilityCol and --probability-col apply only to classification.")
        if len(self.classes) == 2:
            return {name: 1}
        return {f"{name}_{label}": index for index, label in enumerate(self.classes)}

    @cached_property
    def class_values(self) -> pa.Array:
        """`classes`, in the type of the prediction column. As in Spark's literals, small integers have 32 bits."""
        values = pa.array(self.classes)
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.int32()) if pa.types.is_integer(values.type) else values
        return values

    def apply(self, rows: Rows) -> None:
        prediction = rows.get_doubles(PREDICTION, "predictionCol")
        added_columns = {self.prediction_col: prediction}
        if self.classes:
            is_null = np.isnan(prediction)
            indices = pa.array(np.where(is_null, 0, prediction).astype(int), mask=is_null)
            added_columns[self.prediction_col] = self.class_values.take(indices)
        if probability_cols := self.probability_cols:
            probabilities = to_dense(
                rows.get_vectors(PROBABILITY, "probabilityCol", len(self.classes)).matrix
            )
            for name, class_index in probability_cols.items():
                added_columns[name] = np.where(np.isnan(prediction), np.nan, probabilities[:, class_index])
        rows.outputs = {
            name: values for name, values in rows.outputs.items() if name not in WORKING_COLUMNS
        } | added_columns
