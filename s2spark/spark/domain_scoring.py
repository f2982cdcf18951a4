"""Score each row with its domain's model, in one UDF."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow.compute import list_parent_indices
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from scipy import sparse

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.arrow_vectors import read_matrix, to_list_array
from s2spark.core.data.blocks import select_columns
from s2spark.model.rows import IMPUTED
from s2spark.model.scorer import Scorer
from s2spark.spark.domain_keys import find_key_indices, select_domain_key
from s2spark.spark.scoring import MARGIN, Step, build_checked_features
from s2spark.spark.udfs import create_batch_udf, force_row_input

SCORES = "s2spark_scores"


@dataclass(frozen=True)
class BatchScorer:
    """Applies `scorer` to an Arrow batch of flat features, with optional domains, offsets and imputed indices."""

    scorer: Scorer
    keys: Sequence[DomainKey]
    feature_count: int  # the size of the input vector
    columns: Array  # the indices of the scorer's features in the input vector

    @property
    def null_scores(self) -> dict[str, Array]:
        """The scores of a row that is null or has a NaN."""
        output_count = self.scorer.intercepts.shape[1]
        null_scores = {"margin": np.full(output_count, np.nan)}
        if self.scorer.novelty_models is not None:
            null_scores["novelty"] = np.array([np.inf])
        if self.scorer.intervals is not None:
            null_scores["lower"] = null_scores["upper"] = np.array([np.nan])
        if self.scorer.contributions is not None:
            null_scores["contributions"] = np.full(self.feature_count, np.nan)
        return null_scores

    def is_list(self, name: str) -> bool:
        """Return whether the score `name` is a list in each row, rather than a number."""
        return name == "contributions" or (name == "margin" and self.scorer.intercepts.shape[1] > 1)

    def __call__(self, batch: pa.RecordBatch) -> pa.Array:
        """Return a struct per row, with its scores and whether its domain is "known"."""
        domain_indices, offsets = np.zeros(len(batch), int), np.zeros(len(batch))
        if "domain" in batch.schema.names:
            domain_indices = find_key_indices(batch["domain"], self.keys)
        if "offset" in batch.schema.names:
            offsets = batch["offset"].to_numpy(zero_copy_only=False)
        scores = {name: np.tile(null_score, (len(batch), 1)) for name, null_score in self.null_scores.items()}
        if (batch["size"].to_numpy() == self.feature_count).any():
            features, row_indices = read_matrix(batch, self.feature_count, Counter())
            features = select_columns(features, self.columns)
            is_imputed = (
                self._read_imputed(batch["imputed"])[row_indices] if "imputed" in batch.schema.names else None
            )
            row_scores = (
                self.scorer.score(features, domain_indices[row_indices], offsets[row_indices], is_imputed)
                if len(row_indices)
                else {}
            )
            for name, values in row_scores.items():
                scores[name][row_indices] = values.reshape(len(row_indices), -1)
        columns = [
            to_list_array(values) if self.is_list(name) else values[:, 0] for name, values in scores.items()
        ]
        return pa.StructArray.from_arrays([domain_indices < len(self.keys), *columns], ["known", *scores])

    def _read_imputed(self, indices: pa.Array) -> Matrix:
        """Return a sparse mask over `columns` from each row's list of imputed feature indices."""
        if not pa.types.is_integer(indices.type.value_type):  # pandas infers no type for empty lists
            indices = indices.cast(pa.list_(pa.int64()))
        coordinates = list_parent_indices(indices).to_numpy(), indices.flatten().to_numpy()
        mask = sparse.csr_array(
            (np.ones(len(coordinates[0])), coordinates), (len(indices), self.feature_count)
        )
        return select_columns(mask, self.columns)


def build_domain_scoring(
    frame: DataFrame,
    batch_scorer: BatchScorer,
    features_col: str,
    domain_col: str | None,
    offset: Column | None,
    keep_unknown_domains: bool,
) -> Step:
    """Return the step that adds the struct `SCORES` and `MARGIN`.

    An unknown domain fails the job unless `keep_unknown_domains` is set.
    Without `domain_col`, all rows use the first domain's model.
    """
    field_types = [
        f"{name} {'array<double>' if batch_scorer.is_list(name) else 'double'}"
        for name in batch_scorer.null_scores
    ]
    udf = create_batch_udf(frame, batch_scorer, ", ".join(["known boolean", *field_types]))
    extra_columns = [] if offset is None else [offset.alias("offset")]
    if batch_scorer.scorer.imputation is not None:
        extra_columns.append(F.col(IMPUTED).alias("imputed"))
    if domain_col:
        extra_columns.append((key := select_domain_key(frame, domain_col, batch_scorer.keys)).alias("domain"))
    udf_result = udf(build_checked_features(frame, features_col, batch_scorer.feature_count, *extra_columns))
    scores = F.col(SCORES)  # referenced by name, so that the query plan contains the UDF only once
    if domain_col and not keep_unknown_domains:
        error_message = F.concat(
            F.lit(f"Column '{domain_col}' has the domain "),
            F.coalesce(F.concat(F.lit("'"), F.substring(key, 1, 60), F.lit("'")), F.lit("null")),
            F.lit(
                ', which the model has not seen. Call model.adapt() on its rows, or set handleInvalid="keep".'
            ),
        )
        scores = F.when(scores["known"], scores).otherwise(F.raise_error(error_message))

    def add_scores(rows: DataFrame) -> DataFrame:
        rows = force_row_input(rows).withColumn(SCORES, udf_result)
        return rows.withColumns({SCORES: scores, MARGIN: scores["margin"]})

    return add_scores
