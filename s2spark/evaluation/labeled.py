"""Spark's evaluators, on the labeled rows only."""

from __future__ import annotations

from typing import Any, Self

from pyspark.ml.evaluation import Evaluator
from pyspark.ml.param import Param
from pyspark.sql import DataFrame

from s2spark.exceptions import InputError
from s2spark.params import HasUnlabeledCol, declare_param, get_keyword_arguments, require_instance
from s2spark.persistence import Persistable
from s2spark.spark.labels import select_labeled_rows
from s2spark.spark.model_inspection import get_param_value


class LabeledEvaluator(Evaluator, HasUnlabeledCol, Persistable):
    """Passes only the labeled rows to a Spark evaluator, which fails on null labels and miscounts NaN labels.

    Use it in CrossValidator and TrainValidationSplit. The label column is the wrapped evaluator's.

    >>> LabeledEvaluator(evaluator=RegressionEvaluator(metricName="mae")).evaluate(model.transform(rows))
    """

    evaluator: Param[Evaluator] = declare_param(
        "the evaluator for the labeled rows.", require_instance(Evaluator)
    )

    def __init__(self, *, evaluator: Evaluator | None = None, unlabeledCol: str | None = None) -> None:
        super().__init__(**get_keyword_arguments(locals()))

    def getEvaluator(self) -> Evaluator:
        return self._get_required(self.evaluator)

    def setEvaluator(self, value: Evaluator) -> Self:
        return self.setParams(evaluator=value)

    def getMetricName(self) -> str:
        """Return the wrapped evaluator's metric name, which MLflow reads when it logs a CrossValidator."""
        return get_param_value(self.getEvaluator(), "metricName") or "metric"

    def isLargerBetter(self) -> bool:
        return self.getEvaluator().isLargerBetter()

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        """Return a copy, with `extra` also applied to the wrapped evaluator."""
        copied = super().copy(extra)
        return (
            copied.setEvaluator(copied.getEvaluator().copy(extra))
            if copied.isSet(copied.evaluator)
            else copied
        )

    def _evaluate(self, dataset: DataFrame) -> float:
        evaluator = self.getEvaluator()
        label_col = get_param_value(evaluator, "labelCol") or "label"
        rows = select_labeled_rows(dataset, label_col, self.getUnlabeledCol())
        if rows.isEmpty():
            raise InputError(
                f"No row to evaluate has a label in column '{label_col}'. "
                "In cross-validation, use fewer folds or assign the labeled rows to folds with foldCol."
            )
        return evaluator.evaluate(rows)
