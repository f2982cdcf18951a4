"""TRI and ADJ as a Spark evaluator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from pyspark.ml.evaluation import Evaluator
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import BooleanType, DataType, DoubleType, IntegerType, LongType, StringType, StructType

from s2spark.core.arrays import Array
from s2spark.core.model_selection import tri_adj
from s2spark.core.model_selection.distances import METRICS, split_errors_and_distances
from s2spark.evaluation.params import HasPredictionsCol
from s2spark.exceptions import InputError, warn
from s2spark.params import HasLabelCol, HasUnlabeledCol, declare_param, get_keyword_arguments, require_one_of
from s2spark.persistence import Persistable
from s2spark.spark.columns import find_column, get_class_names, select_label
from s2spark.spark.corrupt_rows import drop_sentinel_rows
from s2spark.spark.distances import DistanceSums, sum_distances
from s2spark.spark.labels import create_no_labels_error
from s2spark.spark.prediction_arrays import CLASS_COUNT_KEY, INPUT_COLUMNS_KEY
from s2spark.spark.progress import report_progress

_SPARK_TYPES: dict[str, tuple[type, DataType]] = {
    "boolean": (bool, BooleanType()),
    "integer": (int, LongType()),
    "floating": (float, DoubleType()),
    "mixed-integer-float": (float, DoubleType()),
}
_INTERPOLATION_TOLERANCE = 1e-6  # relative to the error of the simplest hypothesis


class TriAdjEvaluator(Evaluator, HasPredictionsCol, HasLabelCol, HasUnlabeledCol, Persistable):
    """Chooses among hypotheses h_0, h_1, … of growing complexity by how they differ on the unlabeled rows.

    With e_k the distance from h_k to the labels, and d_L and d_U distances on the labeled and unlabeled rows:

        TRI: the last h_l with d_U(h_k, h_l) ≤ e_k + e_l for every k < l
        ADJ: the h_l with the smallest e_l · max_{k<l} d_U(h_k, h_l) / d_L(h_k, h_l)

    A hypothesis with a null, NaN or infinite prediction is excluded. So is an unlabeled row with a sentinel value such
    as −999 in the columns that the hypotheses read, or in `features` if the predictions were made elsewhere.

    >>> TriAdjEvaluator(method="tri").select(HypothesisSequence.fromModels(models).transform(rows))
    """

    method = declare_param("the rule: 'adj' or 'tri'.", require_one_of(*tri_adj.METHODS), default="adj")
    metric = declare_param(
        "the distance: 'rmse', 'mae', or 'disagreement', the fraction of rows with differing classes, "
        "where a probability above one half counts as class 1. That is the default for more than two classes.",
        require_one_of(*METRICS),
        default="rmse",
    )

    def __init__(
        self,
        *,
        method: str | None = None,
        metric: str | None = None,
        predictionsCol: str | None = None,
        labelCol: str | None = None,
        unlabeledCol: str | None = None,
    ) -> None:
        super().__init__(**get_keyword_arguments(locals()))

    def getMethod(self) -> str:
        return self.getOrDefault(self.method)

    def setMethod(self, value: str) -> Self:
        return self.setParams(method=value)

    def getMetric(self) -> str:
        return self.getOrDefault(self.metric)

    def setMetric(self, value: str) -> Self:
        return self.setParams(metric=value)

    def isLargerBetter(self) -> bool:
        return False

    def select(self, dataset: DataFrame) -> int:
        """Return the index of the selected hypothesis in `predictionsCol`."""
        return get_selected_index(self._compute_scores(dataset))

    def scores(self, dataset: DataFrame) -> DataFrame:
        """Return one row per hypothesis: index, labeledDistance, adjustedDistance, admissible, selected."""
        return build_scores_frame(dataset.sparkSession, self._compute_scores(dataset), {})

    def _evaluate(self, dataset: DataFrame) -> float:
        scores = self._compute_scores(dataset)
        column = "adjustedDistance" if self.getMethod() == "adj" else "labeledDistance"
        return float(scores[column][get_selected_index(scores)])

    def _compute_scores(self, dataset: DataFrame) -> pd.DataFrame:
        with report_progress(dataset.sparkSession, type(self).__name__) as progress:
            progress.start_step("measuring distances", remaining=0)
            input_columns = self._get_predictions_metadata(dataset).get(INPUT_COLUMNS_KEY)
            labels = select_label(dataset, self.getLabelCol(), self.getUnlabeledCol())
            return self._apply_rule(
                self._measure_distances(drop_sentinel_rows(dataset, input_columns or ["features"], labels))
            )

    def _get_predictions_metadata(self, dataset: DataFrame) -> dict[str, Any]:
        return find_column(dataset, self.getPredictionsCol(), "predictionsCol")[1].metadata

    def _measure_distances(self, dataset: DataFrame) -> DistanceSums:
        label_col, predictions_col = self.getLabelCol(), self.getPredictionsCol()
        predicted_class_count = self._get_predictions_metadata(dataset).get(CLASS_COUNT_KEY, 0)
        metric = self._get_metric_for_classes(predicted_class_count)
        class_count = max(predicted_class_count, len(get_class_names(dataset, label_col)))
        if class_count > 2 and metric != "disagreement":
            raise InputError(
                f"Column '{label_col}' has {class_count} classes, so metric='{metric}' does not apply. "
                'Set metric="disagreement".'
            )
        return sum_distances(dataset, predictions_col, label_col, self.getUnlabeledCol(), metric)

    def _get_metric_for_classes(self, class_count: int) -> str:
        return "disagreement" if class_count > 2 and not self.isSet(self.metric) else self.getMetric()

    def _apply_rule(
        self, sums: DistanceSums, errors: Array | None = None, warn_on_interpolation: bool = True
    ) -> pd.DataFrame:
        """Return the table of scores, from the cross-validated `errors` if given, else from those in `sums`."""
        if sums.labeled is None:
            raise create_no_labels_error(self.getLabelCol())
        training_errors, labeled_distances = split_errors_and_distances(sums.labeled)
        all_labeled_message = f"Every row has a label in column '{self.getLabelCol()}'"
        if sums.unlabeled is not None:
            method, unlabeled_distances = self.getMethod(), sums.unlabeled.compute_distances()
        elif errors is not None:
            # All distance ratios equal 1, so ADJ selects by `errors`.
            method, unlabeled_distances = "adj", labeled_distances
            warn(
                f"{all_labeled_message}, so cross-validation alone chose the model. "
                'If there should be unlabeled rows, note that handleInvalid="skip" drops them.'
            )
        else:
            raise InputError(
                f"{all_labeled_message}, but TRI and ADJ need unlabeled rows. "
                "Add rows with a null label, or set unlabeledCol."
            )
        errors = training_errors if errors is None else np.where(np.isfinite(training_errors), errors, np.nan)
        chosen_index = tri_adj.choose_hypothesis(method, errors, unlabeled_distances, labeled_distances)
        scores = pd.DataFrame(
            {
                "index": np.arange(len(errors)),
                "labeledDistance": errors,
                "adjustedDistance": tri_adj.adjust_errors(errors, unlabeled_distances, labeled_distances),
                "admissible": tri_adj.find_admissible(errors, unlabeled_distances),
                "selected": np.arange(len(errors)) == chosen_index,
            }
        )
        if warn_on_interpolation and errors is training_errors and is_interpolating(scores):
            warn(
                f"The chosen hypothesis, {chosen_index}, fits the labels exactly. If it was trained on them, this "
                "error is uninformative: let TriAdjSelector cross-validate the errors, or evaluate on held-out labels."
            )
        return scores


def get_selected_index(scores: pd.DataFrame) -> int:
    return int(scores["selected"].to_numpy().argmax())


def is_interpolating(scores: pd.DataFrame) -> bool:
    """Return whether the selected hypothesis fits the labels exactly."""
    errors = scores["labeledDistance"].to_numpy()
    return bool(
        errors[get_selected_index(scores)] <= _INTERPOLATION_TOLERANCE * errors[np.isfinite(errors)][0]
    )


def build_scores_frame(
    spark: SparkSession, scores: pd.DataFrame, param_values: Mapping[str, list[Any]]
) -> DataFrame:
    """Return `scores` as a DataFrame, plus one column per entry of `param_values`.

    A column has the string type unless its values are all numeric or all boolean.
    """
    schema, columns = StructType(), []
    for name, values in [*((name, scores[name].tolist()) for name in scores), *param_values.items()]:
        inferred_type = infer_dtype([value for value in values if value is not None], skipna=False)
        convert, data_type = _SPARK_TYPES.get(inferred_type, (str, StringType()))
        schema.add(name, IntegerType() if name == "index" else data_type)
        columns.append([None if value is None else convert(value) for value in values])
    return spark.createDataFrame(list(zip(*columns, strict=True)), schema)
