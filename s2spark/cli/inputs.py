"""Open the table at a command-line location, for a command that runs on Spark."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from s2spark.cli.spark_csv import SparkTextFiles
from s2spark.cli.spark_sources import DriverSource, FrameSource, get_type_name
from s2spark.persistence.filesystem import LocalFileSystem, get_file_system
from s2spark.persistence.paths import escape_glob
from s2spark.table.csv_reader import open_csv_table
from s2spark.table.files import find_local_format, list_local_files, open_local_table, open_workbooks
from s2spark.table.locations import (
    create_missing_input_error,
    get_suffix,
    get_table_name,
    infer_common_format,
    infer_input_format,
    require_readable_name,
)
from s2spark.table.source import LocalSource, ReadOptions, Table

# Up to this CSV size in bytes, parsing on the driver is faster than the Spark jobs that locate and profile the rows.
MAX_DRIVER_BYTES = 2**25


def read_table(spark: SparkSession, location: str, expected: Sequence[str], args: Namespace) -> Table:
    """Return the table at `location`, with a `SparkSource`. The `expected` column names locate a CSV header."""
    options = ReadOptions.from_arguments(args)
    try:
        table = _open_table(spark, location, expected, options)
    except AnalysisException as error:
        if not re.search("(PATH|TABLE_OR_VIEW)_NOT_FOUND", str(error)):
            raise
        raise create_missing_input_error(location) from None
    if isinstance(table.source, LocalSource):
        return replace(table, source=DriverSource.from_local(spark, table.source))
    return table


def _open_table(spark: SparkSession, location: str, expected: Sequence[str], options: ReadOptions) -> Table:
    if name := get_table_name(location):
        return _create_table(location, spark.read.options(**options.reader_options).table(name), options)
    if isinstance(get_file_system(spark, location), LocalFileSystem) and _is_read_by_driver(
        location, options
    ):
        return open_local_table(location, expected, options)
    path, format_name = _resolve_input(spark, location, options.input_format)
    if format_name == "csv":
        return open_csv_table(
            location, SparkTextFiles(spark, path, options.reader_options), expected, options
        )
    if format_name == "xlsx":
        files = spark.read.format("binaryFile").load(path).select("path", "content").collect()
        return open_workbooks(
            location, {unquote(uri): content for uri, content in sorted(files)}, expected, options
        )
    strict_options = {"mode": "FAILFAST"} if format_name == "json" else {}
    reader = spark.read.options(**{**strict_options, **options.reader_options})
    return _create_table(location, reader.format(format_name).load(path), options)


def _is_read_by_driver(location: str, options: ReadOptions) -> bool:
    """Return whether `location` is a local workbook, or local CSV that is small and not compressed."""
    format_name, paths = find_local_format(location, options), list_local_files(location)
    return format_name == "xlsx" or (
        format_name == "csv"
        and all(path.suffix.lower() == f".{get_suffix(path.name)}" for path in paths)
        and sum(path.stat().st_size for path in paths) <= MAX_DRIVER_BYTES
    )


def _create_table(location: str, frame: DataFrame, options: ReadOptions) -> Table:
    return Table(
        location,
        FrameSource(frame),
        {field.name: get_type_name(field.dataType) for field in frame.schema},
        options.build_notation(),
        bool(options.explicit_decimal),
        input_files=list(map(unquote, frame.inputFiles())),
    )


def _resolve_input(spark: SparkSession, location: str, explicit_format: str | None) -> tuple[str, str]:
    """Return the path to pass to Spark's reader, and its format."""
    path, children, is_file = location, None, False
    if (files := get_file_system(spark, location)) and files.exists(resolved := files.resolve(location)):
        path, children = escape_glob(resolved), files.list_directory(resolved)
        is_file = children is None
    require_readable_name(location, explicit_format, is_file=is_file)
    if format_name := explicit_format or (
        "delta" if "_delta_log" in (children or []) else infer_input_format(location)
    ):
        return path, format_name
    file_paths = spark.read.format("binaryFile").option("recursiveFileLookup", True).load(path).inputFiles()
    return path, infer_common_format(location, file_paths)
