"""The steps of VectorAssembler and ImportanceWeighterModel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy import sparse

from s2spark.core.arrays import Array
from s2spark.core.data.arrow_vectors import is_nested_type
from s2spark.core.importance import WeightFunction
from s2spark.exceptions import InputError
from s2spark.model.column_values import Vectors, to_doubles
from s2spark.model.rows import Rows


@dataclass(frozen=True)
class AssemblerStep:
    """Concatenates numeric and vector columns, as VectorAssembler does."""

    input_cols: Sequence[str]
    output_col: str
    # Policy for a row with a missing value: "error" raises, "skip" drops the row, and "keep" outputs NaN.
    handle_invalid: str = "error"

    def apply(self, rows: Rows) -> None:
        if (matrix := rows.pop_array()) is None:
            matrix = rows.read_numeric_columns(self.input_cols)
        if matrix is None:
            columns = [_read_as_vectors(rows, name) for name in self.input_cols]
            is_missing = np.column_stack([np.asarray(column.is_null) for column in columns])
            matrices = [column.matrix for column in columns]
            is_sparse = any(map(sparse.issparse, matrices))
            matrix = (
                sparse.csr_array(sparse.hstack(list(map(sparse.csr_array, matrices))))
                if is_sparse
                else np.hstack(matrices)
            )
        else:
            is_scalar = matrix.shape[1] == len(self.input_cols) and not sparse.issparse(matrix)
            is_missing = np.isnan(matrix) if is_scalar else np.zeros((rows.row_count, 0), bool)
        rows.outputs[self.output_col] = Vectors(matrix)
        if self.handle_invalid != "keep" and is_missing.any():
            self._reject_rows(rows, is_missing)

    def _reject_rows(self, rows: Rows, is_missing: Array) -> None:
        """Drop the rows that have a true value in `is_missing` (rows × `input_cols`), or raise an error."""
        if self.handle_invalid == "error":
            raise InputError(
                f"Column '{self.input_cols[int(is_missing.any(axis=0).argmax())]}' has a missing value, and the "
                'VectorAssembler has handleInvalid="error". Impute those values, or drop their rows.'
            )
        rows.keep_rows(np.flatnonzero(~is_missing.any(axis=1)))


def _read_as_vectors(rows: Rows, name: str) -> Vectors:
    """Return the column `name` of `rows` as vectors. A scalar has size 1, and a missing one is a null vector."""
    values = rows.get_values(name, "inputCols")
    if isinstance(values, Vectors) or (isinstance(values, pa.Array) and is_nested_type(values.type)):
        matrix, is_null = rows.get_vectors(name, "inputCols")
        return Vectors(matrix, np.zeros(rows.row_count, bool) if is_null is None else is_null)
    scalars = to_doubles(values, name, "inputCols")
    return Vectors(scalars[:, None], np.isnan(scalars))


@dataclass(frozen=True)
class WeighterStep:
    """Adds the importance weight of each labeled row, and 1 for the other rows."""

    weights: WeightFunction
    feature_count: int
    features_col: str
    label_col: str
    unlabeled_col: str | None
    output_col: str

    def apply(self, rows: Rows) -> None:
        weights = np.ones(rows.row_count)
        if rows.has_column(self.label_col):
            is_labeled = ~np.isnan(rows.get_doubles(self.label_col, "labelCol"))
            if self.unlabeled_col and rows.has_column(self.unlabeled_col):
                is_labeled &= rows.get_doubles(self.unlabeled_col, "unlabeledCol") != 1
            features, is_null = rows.get_vectors(self.features_col, "featuresCol", self.feature_count)
            weights[is_labeled] = self.weights.compute_weights(features[np.flatnonzero(is_labeled)])
            if is_null is not None:
                weights[is_labeled & is_null] = np.nan
        rows.outputs[self.output_col] = weights
