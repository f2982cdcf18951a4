"""Solve a grid of candidates on the cluster: the grid is a DataFrame, and each partition is one batch of fits."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from s2spark.core.arrays import Array
from s2spark.core.fitting.plan import TASKS, THREADS
from s2spark.core.fitting.problem import Fits, Problem
from s2spark.core.objective.settings import Penalties
from s2spark.core.threads import get_thread_count
from s2spark.spark.blas import limit_blas_threads
from s2spark.spark.progress import Progress
from s2spark.spark.serialization import serialize_task
from s2spark.spark.session import estimate_core_count

_GRID_SCHEMA = (
    "array<array<struct<fit:int,held_out:int,"
    + ",".join(f"{name}:double" for name in Penalties._fields)
    + ">>>"
)
_FITS_SCHEMA = (
    "fit int, coefficients binary, intercepts binary, objectives double, iterations long, converged boolean"
)
_FITS_PER_TASK = 16
_CONNECT_TASKS = 6


def solve_grid(
    spark: SparkSession, progress: Progress, problem: Problem, penalties: Penalties, held_out: Array
) -> Fits:
    """Return `problem.solve`, run in tasks, threads or serially as planned. A single fit never starts a job."""
    if problem.plan.execution_mode == TASKS and penalties.size > 1:
        return _solve_in_tasks(spark, problem, penalties, held_out)
    if problem.plan.execution_mode != THREADS:
        return problem.solve(penalties, held_out, advance=progress.advance)
    with limit_blas_threads():
        return problem.solve(penalties, held_out, get_thread_count(), progress.advance)


def _solve_in_tasks(spark: SparkSession, problem: Problem, penalties: Penalties, held_out: Array) -> Fits:
    def solve(batches: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        grid = pd.concat(batches)
        fits = problem.solve(
            Penalties.from_rows(grid[list(Penalties._fields)].to_numpy()), grid["held_out"].to_numpy()
        )
        columns = vars(fits) | {
            name: [row.tobytes() for row in vars(fits)[name]] for name in ("coefficients", "intercepts")
        }
        yield pd.DataFrame({"fit": grid["fit"].to_numpy()} | columns)

    grid = _build_grid(spark, penalties, held_out)
    rows = sorted(grid.mapInPandas(serialize_task(spark, solve), _FITS_SCHEMA).collect())
    _, coefficients, intercepts, *other_fields = zip(*rows, strict=True)
    shape = len(rows), problem.family.outputs
    return Fits(
        np.frombuffer(bytearray().join(coefficients)).reshape(*shape, -1),
        np.frombuffer(bytearray().join(intercepts)).reshape(shape),
        *map(np.array, other_fields),
    )


def _build_grid(spark: SparkSession, penalties: Penalties, held_out: Array) -> DataFrame:
    """Return a row for each fit. Fits of one fold and penalty path share work, so they share a partition."""
    task_count = int(np.clip(penalties.size // _FITS_PER_TASK, 1, estimate_core_count(spark, _CONNECT_TASKS)))
    batches = np.array_split(np.lexsort((penalties.assign_path_ids(), held_out)), task_count)
    rows = pd.DataFrame({"fit": np.arange(penalties.size), "held_out": held_out} | penalties._asdict())
    partitions = json.dumps([rows.iloc[indices].to_dict("records") for indices in batches])
    return spark.range(len(batches), numPartitions=len(batches)).select(
        F.inline(F.from_json(F.lit(partitions), _GRID_SCHEMA)[F.col("id").cast("int")])
    )
