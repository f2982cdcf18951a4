"""Read local files as a table, without Spark. All formats but .xlsx are streamed in bounded memory."""

from __future__ import annotations

import glob
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from s2spark.exceptions import InputError
from s2spark.table.csv_parser import CsvParser, decode_lines
from s2spark.table.csv_reader import TextFiles, open_csv_table
from s2spark.table.file_splits import CHUNK_BYTES, HADOOP_CODECS, FileSplit
from s2spark.table.json_lines import build_batch, infer_schema, parse_records
from s2spark.table.locations import (
    infer_common_format,
    infer_input_format,
    is_bare_path,
    require_readable_name,
)
from s2spark.table.source import Batches, LocalSource, ReadOptions, Table, get_type_name
from s2spark.table.spreadsheet import convert_to_csv, infer_decimal_mark, read_sheet

_LOCAL_FORMATS = ("csv", "xlsx", "json", "parquet", "orc")
_HIDDEN_NAME = re.compile(r"[.]|_[^=]*$|~[$]")  # the prefix ~$ matches Excel lock files
_BATCH_VALUES, _MIN_BATCH_ROWS = 2**20, 256


def list_local_files(location: str) -> list[Path]:
    """Return the data files of a local file, directory or pattern, sorted. As in Spark, hidden ones are skipped."""
    if not is_bare_path(location):
        return []
    if (path := Path(location).expanduser()).is_file():
        return [path]
    return _list_visible_files(path.iterdir() if path.exists() else map(Path, glob.glob(str(path))))  # noqa: PTH207


def _list_visible_files(paths: Iterable[Path]) -> list[Path]:
    files = []
    for path in sorted(paths):
        if not _HIDDEN_NAME.match(path.name):
            files += _list_visible_files(path.iterdir()) if path.is_dir() else [path]
    return files


def find_local_format(location: str, options: ReadOptions) -> str | None:
    """Return the format in which `open_local_table` reads `location`, or None if only Spark can read it."""
    paths = list_local_files(location)
    if (
        not paths
        or Path(location, "_delta_log").exists()
        or any(path.suffix in HADOOP_CODECS for path in paths)
    ):
        return None
    require_readable_name(location, options.input_format, is_file=Path(location).expanduser().is_file())
    format_name = (
        options.input_format or infer_input_format(location) or infer_common_format(location, map(str, paths))
    )
    is_partitioned = any(
        "=" in part for path in paths for part in path.parent.parts[len(Path(location).parts) :]
    )
    if format_name == "xlsx":
        return format_name
    needs_spark = options.reader_options or (is_partitioned and format_name in ("csv", "json"))
    return format_name if format_name in _LOCAL_FORMATS and not needs_spark else None


def open_local_table(location: str, expected: Sequence[str], options: ReadOptions) -> Table:
    """Return the table at `location`, with a `LocalSource`. The `expected` column names locate a CSV header."""
    paths, format_name = list_local_files(location), find_local_format(location, options)
    if not format_name:
        raise InputError(f"'{location}' does not exist, or only Spark can read it.")
    if format_name == "csv":
        return open_csv_table(location, LocalTextFiles(paths), expected, options)
    resolved_paths = [str(path.resolve()) for path in paths]
    if format_name == "xlsx":
        return open_workbooks(
            location, dict(zip(resolved_paths, map(Path.read_bytes, paths), strict=True)), expected, options
        )
    source = (
        _open_json(location, paths) if format_name == "json" else _open_columnar(location, paths, format_name)
    )
    types = {field.name: get_type_name(field.type) for field in source.schema}
    return Table(
        location,
        source,
        types,
        options.build_notation(),
        bool(options.explicit_decimal),
        input_files=resolved_paths,
    )


def open_workbooks(
    location: str, contents: dict[str, bytes], expected: Sequence[str], options: ReadOptions
) -> Table:
    """Return the table in the .xlsx workbooks whose `contents` are given by path."""
    display_name, sheet_name = f"'{location}'", options.reader_options.get("sheet")
    sheets = [read_sheet(content, display_name, expected, sheet_name) for content in contents.values()]
    decimal = options.explicit_decimal or infer_decimal_mark(sheets[0], display_name)
    readers = [partial(_split_chunks, convert_to_csv(sheet, decimal or ".")) for sheet in sheets]
    options = replace(options, separator=",", decimal=decimal or ".", encoding="utf-8")
    table = open_csv_table(location, _StreamedTextFiles(list(contents), readers), expected, options)
    return replace(table, is_decimal_known=bool(decimal))


def _split_chunks(content: bytes) -> Iterator[bytes]:
    return (content[start : start + CHUNK_BYTES] for start in range(0, len(content), CHUNK_BYTES))


class _StreamedTextFiles(TextFiles):
    """Text files that this process reads in chunks."""

    def __init__(self, paths: Sequence[str], readers: Sequence[Callable[[], Iterator[bytes]]]) -> None:
        """`readers` has a function for each of `paths`, which yields the file's bytes."""
        self.paths, self._readers = paths, readers

    def read_head(self, encoding: str) -> Iterable[bytes]:
        for read_chunks in self._readers:
            if first_chunk := next(chunks := read_chunks(), None):
                return chain([first_chunk], chunks)
        return []

    def sum_counts(self, function: Callable[[Iterable[bytes]], Counter[str]], encoding: str) -> Counter[str]:
        return sum((function(read_chunks()) for read_chunks in self._readers), Counter())

    def create_source(self, parser: CsvParser, encoding: str) -> LocalSource:
        def read_batches() -> Batches:
            for read_chunks in self._readers:
                yield from parser.parse_chunks(read_chunks(), encoding)

        return LocalSource(read_batches, parser.schema)


class LocalTextFiles(_StreamedTextFiles):
    """Text files on the local file system. The suffix of each path, not of a link's target, sets its compression."""

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(
            [str(path.resolve()) for path in paths], [FileSplit(path).read_chunks for path in paths]
        )


def _open_json(location: str, paths: Sequence[Path]) -> LocalSource:
    def read_records() -> Iterator[list[dict[str, Any]]]:
        for path in paths:
            for lines in decode_lines(FileSplit(path).read_chunks(), "utf-8", f"'{location}'"):
                yield parse_records(lines, f"'{location}'")

    schema = infer_schema(read_records())
    return LocalSource(
        lambda: (build_batch(records, schema) for records in read_records() if records), schema
    )


def _open_columnar(location: str, paths: Sequence[Path], format_name: str) -> LocalSource:
    from pyarrow import dataset  # deferred: the import takes about 0.1 s

    # Read Spark's INT96 timestamps as microseconds, because nanoseconds overflow after the year 2262.
    parquet_format = dataset.ParquetFileFormat(read_options={"coerce_int96_timestamp_unit": "us"})
    try:
        files = dataset.dataset(
            list(map(str, paths)),
            format=parquet_format if format_name == "parquet" else format_name,
            partitioning="hive" if Path(location).expanduser().is_dir() else None,
            partition_base_dir=str(Path(location).expanduser()),
        )
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"'{location}' cannot be read as {format_name}: {error}") from None
    schema = files.schema
    if format_name == "parquet":  # INT96 timestamps are UTC instants, but Arrow reads them as naive
        for column in next(files.get_fragments()).metadata.schema:
            if column.physical_type == "INT96" and (index := schema.get_field_index(column.path)) >= 0:
                schema = schema.set(index, schema.field(index).with_type(pa.timestamp("us", "UTC")))
    batch_size = max(_MIN_BATCH_ROWS, _BATCH_VALUES // max(1, len(schema)))

    def read_batches() -> Batches:
        # Read one fragment at a time, because a dataset scan has unbounded read-ahead with a slow consumer.
        for file in files.get_fragments():
            for fragment in file.split_by_row_group() if format_name == "parquet" else [file]:
                yield from filter(len, fragment.to_batches(schema, batch_size=batch_size, use_threads=False))

    return LocalSource(read_batches, schema)
