"""The last stage of a pipeline that `s2spark train` saves for several labels."""

from __future__ import annotations

from typing import Any, Self

from pyspark.ml import Transformer
from pyspark.ml.param import TypeConverters
from pyspark.sql import DataFrame

from s2spark.params import HasPredictionCol, declare_param
from s2spark.persistence import Persistable
from s2spark.table.decoder import PREDICTION, PROBABILITY, RAW_PREDICTION
from s2spark.table.stages import PredictionDecoder


class MultiOutputDecoder(Transformer, HasPredictionCol, Persistable):
    """Runs a `PredictionDecoder` for each label, whose input and output columns are prefixed with the label.

    `classes` has each label's classes, which are empty for regression.
    """

    probabilityCol = declare_param(
        "the suffix of the probability columns to add for each label that has classes.",
        TypeConverters.toString,
    )

    def __init__(self, *, classes: dict[str, list[Any]] | None = None, **params: Any) -> None:
        super().__init__(**params)
        self.classes = classes or {}

    def getProbabilityCol(self) -> str | None:
        return self._get_optional_param(self.probabilityCol)

    def setProbabilityCol(self, value: str | None) -> Self:
        return self.setParams(probabilityCol=value)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        for label, classes in self.classes.items():
            decoder = PredictionDecoder(classes=classes, predictionCol=f"{label}_{self.getPredictionCol()}")
            # If no label has classes, set `probabilityCol` anyway, so that `PredictionDecoder` raises the error.
            if (suffix := self.getProbabilityCol()) and (classes or not any(self.classes.values())):
                decoder.setProbabilityCol(f"{label}_{suffix}")
            for name in (PREDICTION, PROBABILITY, RAW_PREDICTION):
                dataset = dataset.withColumnRenamed(f"{label}_{name}", name)
            dataset = decoder.transform(dataset)
        return dataset

    def _get_state(self) -> dict[str, Any]:
        return {"labels": list(self.classes), "classes": list(self.classes.values())}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(classes=dict(zip(state["labels"], state["classes"], strict=True)))
