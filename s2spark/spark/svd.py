"""The SVD of the unlabeled rows on a distributed RowMatrix."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.feature import ElementwiseProduct
from pyspark.ml.linalg import Vectors
from pyspark.sql import DataFrame
from pyspark.sql.types import StructField, StructType

from s2spark.core.arrays import Array
from s2spark.core.data.arrow_vectors import to_vector_array
from s2spark.core.data.moments import Moments
from s2spark.core.data.training import UNLABELED
from s2spark.core.fitting.workload import LOCAL, ROW_MATRIX
from s2spark.core.objective.scaling import Scaling
from s2spark.core.objective.svd import compute_eigenpairs, drop_negligible_eigenpairs
from s2spark.exceptions import InputError
from s2spark.spark.aggregators import MOMENTS
from s2spark.spark.loader import TrainingDataLoader
from s2spark.spark.messages import Codec
from s2spark.spark.private_api import cache_rows, fetch_gram_matrix, fetch_right_vectors
from s2spark.spark.serialization import serialize_task
from s2spark.spark.session import is_classic

# Up to this feature count, RowMatrix's public API transfers the Gram matrix faster than `fetch_gram_matrix`.
_MAX_PICKLED_FEATURES = 128


def resolve_svd_solver(dataset: DataFrame, solver: str) -> str:
    if is_classic(dataset.sparkSession):
        return solver
    if solver == ROW_MATRIX:
        raise InputError(
            'Spark Connect has no RowMatrix. Set svdSolver to "auto" or "local": the model is the same.'
        )
    return LOCAL


class RowMatrixSvd:
    """Implements the core's `ExternalSvd`: returns squared singular values and right singular vectors."""

    def __init__(self, loader: TrainingDataLoader) -> None:
        self._loader = loader

    def __call__(self, scaling: Scaling, rank: int | None) -> tuple[Array, Array]:
        self._loader.progress.start_step("SVD of the unlabeled rows")
        if rank is None:
            return self._compute_complete_svd(scaling)
        return drop_negligible_eigenpairs(*self._compute_truncated_svd(scaling, rank))

    def _compute_complete_svd(self, scaling: Scaling) -> tuple[Array, Array]:
        """Decompose the partitions' Cholesky factors: at most p + 1 rows each, with the same Σ and V as the data."""
        partials, feature_count = self._loader.pass_runner.cached_partials, len(scaling.columns)
        assert partials is not None
        codec = partials.codec
        center = scaling.scale_moments(self._loader.data.unlabeled.merge_moments()).center
        task = serialize_task(partials.frame.sparkSession, partial(_factor_partition, codec, scaling, center))
        factors = partials.select_by_prefix(MOMENTS, UNLABELED).mapInArrow(task, _build_row_schema())
        matrix = _build_row_matrix(factors, feature_count)
        # `computeSVD` would decompose this Gram matrix in the JVM, which takes 4 to 20 times as long.
        values = fetch_gram_matrix(matrix) if feature_count > _MAX_PICKLED_FEATURES else None
        values = matrix.computeGramianMatrix().values if values is None else values
        return compute_eigenpairs(np.array(values).reshape(feature_count, feature_count))

    def _compute_truncated_svd(self, scaling: Scaling, rank: int) -> tuple[Array, Array]:
        """Decompose the uncentered rows, which stay sparse."""
        from pyspark.mllib.util import MLUtils  # deferred: not available in pyspark-client

        loader = self._loader
        columns = loader.columns[scaling.columns]
        factors = np.zeros(loader.pass_runner.feature_count)
        factors[columns] = 1 / scaling.scale
        rows = loader.context.inputs.select_unlabeled_rows(loader.context.dataset).select(
            loader.features.to_vector().alias("raw")
        )
        scaler = ElementwiseProduct(scalingVec=Vectors.dense(factors), inputCol="raw", outputCol="row")
        rows = MLUtils.convertVectorColumnsFromML(scaler.transform(rows).select("row"))
        matrix = _build_row_matrix(rows, loader.pass_runner.feature_count)
        release_cache = cache_rows(matrix)  # ARPACK reads the rows once per iteration
        try:
            squares, singular_vectors = _compute_svd(matrix, rank)
        finally:
            if release_cache:
                release_cache()
        return squares, singular_vectors[:, columns]


def _factor_partition(
    codec: Codec, scaling: Scaling, center: Array, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    partials = (accumulator.flush_buffer().moments for _, accumulator in codec.decode(batches))
    if (moments := reduce(add, partials, Moments.empty(0))).count:
        factor = scaling.scale_moments(moments).factor_scatter_about(center)
        yield pa.record_batch([to_vector_array(factor)], names=["row"])


def _build_row_schema() -> StructType:
    from pyspark.mllib.linalg import VectorUDT  # deferred: not available in pyspark-client

    return StructType([StructField("row", VectorUDT())])


def _build_row_matrix(rows: DataFrame, feature_count: int) -> Any:
    from pyspark.mllib.linalg.distributed import RowMatrix  # deferred: not available in pyspark-client

    return RowMatrix(rows, numCols=feature_count)


def _compute_svd(matrix: Any, rank: int) -> tuple[Array, Array]:
    svd = matrix.computeSVD(rank, computeU=False, rCond=0.0)
    values = fetch_right_vectors(svd)
    return svd.s.toArray() ** 2, (svd.V.values if values is None else values).reshape(-1, matrix.numCols())
