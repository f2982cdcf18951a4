"""Files on any Hadoop path, accessed through DataFrames, because Spark Connect has no file system API."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from s2spark.persistence.filesystem import LocalFileSystem
from s2spark.persistence.paths import escape_glob, require_loadable
from s2spark.spark.private_api import delete_path
from s2spark.spark.session import is_classic

_BLOB_SCHEMA = "array int, start long, bytes binary"
_ROW_BYTES = 2**18
_ROWS_PER_WRITE = 2**7  # 32 MiB per write, below the Spark Connect message size limit
_VOLUME = re.compile(r"(?:dbfs:)?(/Volumes/.+)")


def list_files(spark: SparkSession, path: str) -> list[str]:
    """Return the full paths of the files at or below `path`, excluding hidden files."""
    require_loadable(path)
    reader = spark.read.format("binaryFile").option("recursiveFileLookup", True)
    try:
        # The path is passed twice: for a single path, Spark 4 probes for streaming metadata and logs a stack trace.
        return sorted({unquote(uri) for uri in reader.load([escape_glob(path)] * 2).inputFiles()})
    except AnalysisException as error:
        if "PATH_NOT_FOUND" in str(error):
            return []
        raise


def delete_recursively(spark: SparkSession, path: str) -> None:
    """Delete a file or a directory, if it exists."""
    volume = _VOLUME.fullmatch(path)
    if not volume or is_classic(spark):
        delete_path(spark, path)
    else:
        # The volume's mount is used because the Databricks API accepts only directories and truncates paths at # or ?.
        LocalFileSystem().delete(volume[1])


def append_line(spark: SparkSession, directory: str, line: str) -> None:
    """Add a one-line text file to `directory`, atomically."""
    spark.range(0, 1, 1, numPartitions=1).select(F.lit(line)).write.mode("append").text(directory)


def write_blobs(spark: SparkSession, directory: str, blobs: Sequence[memoryview]) -> None:
    """Write byte strings as Parquet rows of (blob index, byte offset, chunk)."""
    chunk_starts = [
        (blob_index, start)
        for blob_index, blob in enumerate(blobs)
        for start in range(0, len(blob), _ROW_BYTES)
    ]
    for batch_start in range(0, len(chunk_starts), _ROWS_PER_WRITE):
        rows = [
            (blob_index, start, bytearray(blobs[blob_index][start : start + _ROW_BYTES]))
            for blob_index, start in chunk_starts[batch_start : batch_start + _ROWS_PER_WRITE]
        ]
        spark.createDataFrame(rows, _BLOB_SCHEMA).write.mode("append").parquet(directory)


class SparkStorage:
    """The `reading.Storage` of any path that Spark can read."""

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark

    def read_lines(self, directory: str) -> list[str]:
        if not list_files(self._spark, directory):
            return []
        return [line for (line,) in self._spark.read.text(escape_glob(directory)).collect()]

    def read_chunks(self, directory: str) -> Iterable[Any]:
        return self._spark.read.schema(_BLOB_SCHEMA).parquet(escape_glob(directory)).toLocalIterator()
