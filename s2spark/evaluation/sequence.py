"""A Transformer that predicts with every hypothesis of a sequence of increasing complexity."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from pyspark.ml import Transformer
from pyspark.ml.linalg import SparseVector, Vector
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.model_selection.distances import predict_from_margins
from s2spark.core.objective.families import OFFSET_FAMILY_SETTINGS, REGRESSION_FAMILIES, Binomial
from s2spark.evaluation.params import HasPredictionsCol
from s2spark.exceptions import InputError
from s2spark.params import HasFeaturesCol, declare_param, get_keyword_arguments, require_one_of
from s2spark.persistence import Persistable
from s2spark.s2net.params import HasOffsetCol
from s2spark.spark.columns import find_column, quote_name, require_new_column, select_numeric
from s2spark.spark.model_inspection import find_input_columns
from s2spark.spark.prediction_arrays import (
    INPUT_COLUMNS_KEY,
    add_model_predictions,
    add_prediction_array,
    impute_offsets,
)
from s2spark.spark.scoring import build_linear_predictions
from s2spark.spark.udfs import force_row_input

# The metadata key under which a search's `coefficients` column stores Param defaults.
PARAM_DEFAULTS_KEY = "s2spark"
_FAMILIES = REGRESSION_FAMILIES | {Binomial.name: Binomial()}


class HypothesisSequence(Transformer, HasFeaturesCol, HasOffsetCol, HasPredictionsCol, Persistable):
    """Adds the array column `predictions`, with one entry per hypothesis, for TriAdjEvaluator.

    Create one with `fromModels` or `fromDataFrame`. `featuresCol`, `offsetCol` and `family` apply to the latter.

    >>> HypothesisSequence.fromModels([shallow_tree, deep_tree]).transform(rows)
    >>> HypothesisSequence.fromDataFrame(search_model.hypotheses.where("sequence = 0")).transform(rows)
    """

    output = declare_param(
        "the value of each entry: 'prediction', 'probability' (of class 1), or 'auto': the probability when all "
        "are binary classifiers that have one.",
        require_one_of("auto", "prediction", "probability"),
        default="auto",
    )
    family = declare_param(
        f"the models' family, one of {', '.join(map(repr, _FAMILIES))}. K > 2 intercepts mean K classes.",
        require_one_of(*_FAMILIES),
        default="gaussian",
    )

    def __init__(
        self,
        *,
        featuresCol: str | None = None,
        offsetCol: str | None = None,
        predictionsCol: str | None = None,
        output: str | None = None,
        family: str | None = None,
    ) -> None:
        super().__init__(**get_keyword_arguments(locals()))
        self._models: list[Transformer] = []
        self._coefficients: Matrix = np.zeros((0, 0))
        self._intercepts: Array = np.zeros(0)

    @classmethod
    def fromModels(cls, models: Iterable[Transformer], **params: Any) -> Self:
        """Return a sequence of fitted Spark `models` or pipelines, which are ordered from the simplest."""
        sequence = cls(**params)
        sequence._models = list(models)
        if not sequence._models:
            raise InputError("fromModels needs at least one fitted model.")
        for model in sequence._models:
            if not isinstance(model, Transformer):
                raise InputError(f"{model} is not a fitted model. Pass the result of fit() to fromModels.")
        return sequence

    @classmethod
    def fromDataFrame(cls, hypotheses: DataFrame, **params: Any) -> Self:
        """Return a sequence of linear models, from rows of `index`, `coefficients` and `intercept`, sorted by index.

        For K > 2 classes, a row has K intercepts, and its coefficients class by class. A search's `hypotheses`
        store their `family` and column names in metadata; for other DataFrames, pass those as `params`.
        """
        sequence = cls(**params)
        sequence._coefficients, sequence._intercepts = _collect_linear_models(hypotheses)
        metadata = find_column(hypotheses, "coefficients", "the coefficients")[1].metadata
        sequence._setDefault(**metadata.get(PARAM_DEFAULTS_KEY, {}))
        return sequence

    @property
    def numHypotheses(self) -> int:
        return len(self._models) or len(self._intercepts)

    def getOutput(self) -> str:
        return self.getOrDefault(self.output)

    def setOutput(self, value: str) -> Self:
        return self.setParams(output=value)

    def getFamily(self) -> str:
        return self.getOrDefault(self.family)

    def setFamily(self, value: str) -> Self:
        return self.setParams(family=value)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        if not self.numHypotheses:
            raise InputError("This HypothesisSequence is empty. Create one with fromModels or fromDataFrame.")
        predictions_col = self.getPredictionsCol()
        require_new_column(dataset, predictions_col, "predictionsCol")
        if self._models:
            scored = add_model_predictions(dataset, self._models, self.getOutput(), predictions_col)
            input_columns = [column for model in self._models for column in find_input_columns(model)]
        else:
            scored = self._add_linear_predictions(dataset, predictions_col)
            input_columns = [self.getFeaturesCol()]
        predictions, field = find_column(scored, predictions_col, "predictionsCol")
        metadata = field.metadata | {INPUT_COLUMNS_KEY: list(dict.fromkeys(input_columns))}
        return scored.select(
            *map(quote_name, dataset.columns), predictions.alias(predictions_col, metadata=metadata)
        )

    def _add_linear_predictions(self, dataset: DataFrame, predictions_col: str) -> DataFrame:
        output_count, output, family = self._intercepts[0].size, self.getOutput(), _FAMILIES[self.getFamily()]
        if output == "probability" and (output_count > 1 or family.link == "log"):
            raise InputError('output="probability" needs two-class models. Use output="prediction".')
        if output_count > 1 or output == "probability":
            family = Binomial().resolve_classes(output_count)
        if self.getOffsetCol() and not family.takes_offsets:
            raise InputError(
                f"offsetCol is for {OFFSET_FAMILY_SETTINGS}. Set that family, or unset offsetCol."
            )
        as_classes = family.has_classes and (output_count > 1 or output == "prediction")
        postprocess = partial(predict_from_margins, family=family, as_classes=as_classes)
        intercepts = self._intercepts.ravel()
        predictions = build_linear_predictions(
            dataset, self.getFeaturesCol(), self._coefficients, intercepts, postprocess
        )
        class_count = max(output_count, 2) if family.has_classes else 0
        rows = add_prediction_array(force_row_input(dataset), predictions_col, predictions, class_count)
        if offset_col := self.getOffsetCol():
            exposure = F.exp(impute_offsets(dataset, offset_col))
            rows = rows.withColumn(
                predictions_col, F.transform(quote_name(predictions_col), lambda rate: rate * exposure)
            )
        return rows

    def _get_state(self) -> dict[str, Any]:
        state = {"models": self._models, "coefficients": self._coefficients, "intercepts": self._intercepts}
        if sparse.issparse(matrix := self._coefficients):
            state |= {"coefficients": (matrix.data, matrix.indices, matrix.indptr), "shape": matrix.shape}
        return state

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        sequence = cls()
        sequence._models = state["models"]
        sequence._coefficients, sequence._intercepts = state["coefficients"], state["intercepts"]
        if "shape" in state:
            sequence._coefficients = sparse.csr_array(state["coefficients"], state["shape"])
        return sequence


def _collect_linear_models(hypotheses: DataFrame) -> tuple[Matrix, Array]:
    """Return the coefficients (hypotheses · outputs × features) and the intercepts, sorted by `index`."""
    column_names = {name.lower() for name in hypotheses.columns}
    if missing_columns := {"index", "coefficients", "intercept"} - column_names:
        raise InputError(
            f"There is no column '{min(missing_columns)}'. Hypotheses are rows of index, coefficients and intercept."
        )
    if "sequence" in column_names and hypotheses.select("sequence").distinct().limit(2).count() > 1:
        raise InputError(
            "Column 'sequence' has several values, but only the hypotheses of one sequence are in order. "
            'Choose one, as in hypotheses.where("sequence = 0").'
        )
    intercept, field = find_column(hypotheses, "intercept", "the intercept")
    is_multiclass = isinstance(field.dataType, ArrayType)
    rows = hypotheses.select(
        select_numeric(hypotheses, "index", "the order"),
        find_column(hypotheses, "coefficients", "the coefficients")[0],
        intercept if is_multiclass else select_numeric(hypotheses, "intercept", "the intercept"),
    ).collect()
    if not rows:
        raise InputError("The DataFrame of hypotheses has no rows.")
    if null_count := sum(any(value is None for value in row) for row in rows):
        raise InputError(
            f"{null_count} hypotheses have a null index, coefficients or intercept. Drop those rows."
        )
    indices, vectors, intercepts = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
    if len(set(indices)) < len(indices):
        raise InputError("Column 'index' repeats a value. Pass one sequence, with unique indices.")
    if is_multiclass and len(intercepts[0]) == 2:
        raise InputError(
            "Column 'intercept' has 2 values, but a binary model has one, for the log-odds of class 1. "
            "Pass it as a double."
        )
    try:
        matrix, intercept_array = _stack_vectors(vectors), np.array(intercepts, float)
        matrix = matrix.reshape(intercept_array.size, -1)
        return sparse.csr_array(matrix) if sparse.issparse(matrix) else matrix, intercept_array
    except (TypeError, ValueError):
        raise InputError(
            "Column 'coefficients' must contain vectors or numeric arrays, all of one size, "
            f"which is a multiple of the intercept count ({np.size(intercepts[0])})."
        ) from None


def _stack_vectors(vectors: Sequence[Any]) -> Matrix:
    """Return a matrix with one row per vector or array, which is sparse if any vector is."""
    if any(isinstance(vector, SparseVector) for vector in vectors):
        return sparse.csr_array(sparse.vstack([_to_sparse_row(vector) for vector in vectors]))
    return np.stack([_to_array(vector) for vector in vectors])


def _to_sparse_row(vector: Any) -> Matrix:
    if isinstance(vector, SparseVector):
        return sparse.csr_array((vector.values, vector.indices, [0, len(vector.values)]), (1, vector.size))
    return sparse.csr_array(_to_array(vector)[None])


def _to_array(vector: Any) -> Array:
    return np.ravel(vector.toArray() if isinstance(vector, Vector) else vector).astype(float)
