"""Linear predictions as columns. They are null where the features are null or have a NaN."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.classification import LogisticRegressionModel
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.regression import LinearRegressionModel
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.arrow_vectors import read_matrix, to_list_array
from s2spark.core.data.blocks import to_dense
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.model.rows import require_feature_count
from s2spark.spark.export import create_java_model
from s2spark.spark.private_api import optional, transform_in_jvm
from s2spark.spark.session import is_classic, is_spark_3
from s2spark.spark.udfs import create_batch_udf, force_row_input
from s2spark.spark.vectors import FeaturesColumn

Output = tuple[Column, str, dict[str, Any]]  # (column, name, metadata)
Step = Callable[[DataFrame], DataFrame]

MARGIN = "s2spark_margin"
_VECTOR = "s2spark_vector"


class StepCache:
    """The last `Step` that a model built. Building one takes longer than scoring a small batch.

    A model's copies share its cache. A pickled or deep-copied cache is empty.
    """

    def __init__(self) -> None:
        self._entry: tuple[object, object, Step] | None = None

    def get_or_build(self, state: object, key: object, build_step: Callable[[], Step]) -> Step:
        """Return the cached step if `state` is the same object and `key` is equal, and otherwise `build_step()`."""
        entry = self._entry
        if entry is None or entry[0] is not state or entry[1] != key:
            entry = self._entry = state, key, build_step()
        return entry[2]

    def __reduce__(self) -> tuple[type[StepCache], tuple[()]]:
        return StepCache, ()


def build_linear_predictions(
    frame: DataFrame,
    features_col: str,
    coefficients: Matrix,
    intercepts: Array,
    postprocess: Callable[[Array], Array] = np.asarray,
) -> Column:
    """Return an array of one prediction per row of `coefficients`, computed in Python. Invalid rows get NaNs.

    `postprocess` maps the rows × predictions matrix to the output values.
    """
    feature_count = coefficients.shape[1]
    used_columns = np.unique(coefficients.indices) if sparse.issparse(coefficients) else slice(None)
    used_coefficients = np.ascontiguousarray(to_dense(coefficients[:, used_columns]).T)

    def predict_rows(matrix: Matrix) -> Array:
        if len(used_coefficients) == feature_count:
            return postprocess(matrix @ used_coefficients + intercepts)
        nan_terms = 0 * matrix.sum(1).reshape(-1, 1)  # propagates NaNs in unused features
        return postprocess(matrix[:, used_columns] @ used_coefficients + nan_terms + intercepts)

    return map_feature_rows(
        frame, features_col, feature_count, postprocess(intercepts[None]).shape[1], predict_rows
    )


def map_feature_rows(
    frame: DataFrame,
    features_col: str,
    feature_count: int,
    output_count: int,
    compute: Callable[[Matrix], Array],
) -> Column:
    """Return an array column of the `output_count` values that `compute` returns per row. Null rows get NaNs."""

    def predict_batch(batch: pa.RecordBatch) -> pa.Array:
        values = np.full((len(batch), output_count), np.nan)
        if (batch["size"].to_numpy() == feature_count).any():
            matrix, indices = read_matrix(batch, feature_count, Counter(), finite=False)
            values[indices] = compute(matrix)
        return to_list_array(values)

    return create_batch_udf(frame, predict_batch, "array<double>")(
        build_checked_features(frame, features_col, feature_count)
    )


def build_checked_features(
    frame: DataFrame, features_col: str, feature_count: int, *extra_columns: Column
) -> Column:
    """Return a struct of the flat features and `extra_columns`. A row without `feature_count` values fails the job."""
    features = _require_features(frame, features_col, feature_count)
    return F.when(
        features.select_size() != feature_count, _build_size_error(features_col, feature_count)
    ).otherwise(F.struct(*features.to_flat_columns(), *extra_columns))


def build_margin_step(frame: DataFrame, features_col: str, predictor: LinearPredictor) -> Step:
    """Return a step that adds `MARGIN`: the linear predictor, or an array of them. Invalid rows get NaN or null."""
    jvm_step = (
        _build_jvm_margin_step(frame, features_col, predictor) if is_classic(frame.sparkSession) else None
    )
    return jvm_step or _build_python_margin_step(frame, features_col, predictor)


def build_scoring_step(frame: DataFrame, add_margin: Step, outputs: Sequence[Output]) -> Step:
    """Return a step that adds `outputs`, which may read `MARGIN`, to frames with the schema of `frame`."""

    def build_columns() -> list[Column]:
        return [column.alias(name, metadata=metadata) for column, name, metadata in outputs]

    # Spark 3 assigns alias expression IDs eagerly and cannot join frames that share an ID, so skip the cache.
    get_columns = build_columns if is_spark_3(frame.sparkSession) else cache(build_columns)

    def add_outputs(rows: DataFrame) -> DataFrame:
        rows = add_margin(rows)
        return rows.select(rows.colRegex(f"`(?s)(?!({MARGIN}|{_VECTOR})$).*`"), *get_columns())

    return add_outputs


def _build_python_margin_step(frame: DataFrame, features_col: str, predictor: LinearPredictor) -> Step:
    margins = build_linear_predictions(frame, features_col, predictor.coefficients, predictor.intercepts)
    margin = margins if predictor.outputs > 1 else margins[0]
    return lambda rows: force_row_input(rows).withColumn(MARGIN, margin)


def _build_jvm_margin_step(frame: DataFrame, features_col: str, predictor: LinearPredictor) -> Step | None:
    """Return a step that uses an MLlib model, which is faster than a UDF, or None if it cannot be constructed."""
    feature_count, is_multinomial = predictor.feature_count, predictor.outputs > 1
    model_class = LogisticRegressionModel if is_multinomial else LinearRegressionModel
    if (scorer := optional(create_java_model)(model_class, predictor)) is None:
        return None
    features = _require_features(frame, features_col, feature_count)
    is_missing = features.column.isNull()
    if not features.is_vector and features.field.dataType.containsNull:  # type: ignore[attr-defined]
        is_missing = F.array_contains(features.column, float("nan")).isNull()  # null if an element is null
    # The array size is row-dependent to prevent constant folding, which would inline all values in the query plan.
    nan_vector = array_to_vector(F.array_repeat(F.lit(float("nan")), F.when(is_missing, feature_count)))
    vector = F.when(is_missing, nan_vector).otherwise(features.to_vector())
    # A declared feature count has already been validated.
    if features.declared_feature_count is None:
        vector = F.when(
            features.select_size() != feature_count, _build_size_error(features_col, feature_count)
        ).otherwise(vector)
    scorer.setFeaturesCol(_VECTOR).setPredictionCol("" if is_multinomial else MARGIN)
    if is_multinomial:
        scorer.setProbabilityCol("").setRawPredictionCol(MARGIN)

    def add_margin(rows: DataFrame) -> DataFrame:
        rows = transform_in_jvm(scorer, rows.withColumn(_VECTOR, vector))
        return rows.withColumn(MARGIN, vector_to_array(F.col(MARGIN))) if is_multinomial else rows

    return add_margin


def _require_features(frame: DataFrame, name: str, feature_count: int) -> FeaturesColumn:
    features = FeaturesColumn.from_frame(frame, name)
    if features.declared_feature_count is not None:
        require_feature_count(name, features.declared_feature_count, feature_count)
    return features


def _build_size_error(name: str, feature_count: int) -> Column:
    return F.raise_error(F.lit(f"Column '{name}' has a row without the model's {feature_count:,} features."))
