"""Serialize a task's code and data. The code is pickled by value, so executors need no copy of s2spark."""

from __future__ import annotations

import hashlib
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pyspark import cloudpickle
from pyspark.sql import SparkSession

from s2spark.spark.session import is_classic

T = TypeVar("T")
R = TypeVar("R")

# Spark Connect limits a request to 128 MiB, and one query plan may contain several serialized tasks.
MAX_INLINE_BYTES = 2**25


def serialize_task(spark: SparkSession, task: Callable[[T], R]) -> Callable[[T], R]:
    """Return a function that unpickles `task` on its first call, and delegates to it.

    On Spark Connect, a task above `MAX_INLINE_BYTES` is uploaded as an artifact of the session, outside the plan.
    """
    payload = cloudpickle.dumps(task)
    source: bytes | str = payload
    if len(source) > MAX_INLINE_BYTES and not is_classic(spark):
        # If the server rejects the artifact with a gRPC error, fall back to inlining the task in the query plan.
        with suppress(Exception):
            source = _upload_artifact(spark, payload)
    loaded_tasks: list[Callable[[T], R]] = []

    def run_task(argument: T) -> R:
        if not loaded_tasks:
            loaded_tasks.append(pickle.loads(_read_artifact(source) if isinstance(source, str) else source))
        return loaded_tasks[0](argument)

    return run_task


def _upload_artifact(spark: SparkSession, payload: bytes) -> str:
    """Return the artifact's file name. It depends only on `payload`, so the server stores equal tasks once."""
    file_name = f"s2spark-{hashlib.sha256(payload).hexdigest()}.pickle"
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, file_name)).write_bytes(payload)
        spark.addArtifact(str(path), file=True)
    return file_name


def _read_artifact(file_name: str) -> bytes:
    from pyspark import SparkFiles  # deferred: available on executors, but not in pyspark-client

    return Path(SparkFiles.get(file_name)).read_bytes()
