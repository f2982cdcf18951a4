"""Read CSV files with Spark, which only splits them into lines of bytes. Each task parses its own lines."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from s2spark.cli.spark_sources import DecodedSource, aggregate_batches
from s2spark.table.csv_parser import CsvParser, get_code_unit_bytes
from s2spark.table.csv_reader import HEAD_LINE_COUNT, TextFiles
from s2spark.table.source import Batches

_LINE_COLUMNS = (
    "binary(value) as line",  # the text reader does not decode bytes
    "xxhash64(_metadata.file_path) as file",
    "_metadata.file_block_start as split_start",
)
_MAX_EXTRA_FIELDS = 20480


class SparkTextFiles(TextFiles):
    """Text files at any path that Spark can read."""

    def __init__(self, spark: SparkSession, path: str, reader_options: Mapping[str, str]) -> None:
        self._spark, self._path, self._options = spark, path, dict(reader_options)
        self._text = spark.read.options(**self._options).text(path)
        self.paths = list(map(unquote, self._text.inputFiles()))

    def read_head(self, encoding: str) -> Iterable[bytes]:
        # On a cluster, `limit` may return the rows of any partition, so later splits of a file are excluded.
        lines = self._read_lines(encoding, is_split=True).where("split_start = 0")
        if get_code_unit_bytes(encoding) == 1:
            lines = lines.where("trim(string(line)) != ''")
        # Unlike a transfer through Arrow, `collect` reads only as many partitions as the limit requires.
        rows = [row.asDict() for row in lines.limit(HEAD_LINE_COUNT).collect()]
        splits = _group_by_split([pa.RecordBatch.from_pylist(rows)], encoding)
        return next((list(chunks) for _, chunks in splits), [])

    def sum_counts(self, function: Callable[[Iterable[bytes]], Counter[str]], encoding: str) -> Counter[str]:
        lines = self._read_lines(encoding, is_split=get_code_unit_bytes(encoding) == 1)
        return aggregate_batches(lines, partial(_sum_split_counts, function, encoding))

    def create_source(self, parser: CsvParser, encoding: str) -> DecodedSource:
        is_split = get_code_unit_bytes(encoding) == 1 and not self._has_open_quotes(parser, encoding)
        if self._options:
            lines, encoding = self._read_with_options(parser, encoding, is_split)
        else:
            lines = self._read_lines(encoding, is_split)
        has_header = self._options.get("header", "").lower() != "true"

        def parse_lines(batches: Batches) -> Batches:
            for split_start, chunks in _group_by_split(batches, encoding):
                yield from parser.parse_chunks(chunks, encoding, is_file_start=has_header and not split_start)

        return DecodedSource(lines, parse_lines, parser.names)

    def _has_open_quotes(self, parser: CsvParser, encoding: str) -> bool:
        """Return whether any line ends inside a quoted field, in which case a file cannot be split at any line."""
        lines = self._text.where(F.col("value").contains('"')).selectExpr(*_LINE_COLUMNS)
        count_open_quotes = partial(parser.count_open_quotes, encoding)
        return aggregate_batches(lines, partial(_sum_split_counts, count_open_quotes, encoding))["open"] > 0

    def _read_lines(self, encoding: str, is_split: bool) -> DataFrame:
        """Return the lines. Without `is_split`, one task gets all lines of a file, in order."""
        text = self._text
        if get_code_unit_bytes(encoding) > 1:
            text = self._spark.read.options(**self._options).text(self._path, lineSep="\n")
        if is_split:
            return text.selectExpr(*_LINE_COLUMNS)
        lines = text.selectExpr(
            *_LINE_COLUMNS, "_metadata.file_path as path", "monotonically_increasing_id() as id"
        )
        lines = lines.repartitionByRange("path").sortWithinPartitions("path", "split_start", "id")
        return lines.selectExpr("line", "file", "0L as split_start")

    def _read_with_options(self, parser: CsvParser, encoding: str, is_split: bool) -> tuple[DataFrame, str]:
        """Return the rows that Spark's CSV reader gives with --read-option as plain CSV lines, and their encoding."""
        field_names = [f"c{index}" for index in range(len(parser.header))]
        is_multibyte = get_code_unit_bytes(encoding) > 1
        dialect = {"sep": parser.separator, "escape": '"'}
        options: dict[str, Any] = {
            **dialect,
            # ISO-8859-1 decodes every byte losslessly.
            "encoding": re.sub("-(?=[bl]e)", "", encoding) if is_multibyte else "iso-8859-1",
            "multiLine": not is_split,
            "ignoreLeadingWhiteSpace": parser.is_padded,
            # This column gets the raw line of a row whose field count differs from the schema's.
            "columnNameOfCorruptRecord": "corrupt_record",
            "maxColumns": len(field_names) + _MAX_EXTRA_FIELDS,
        }
        schema = ", ".join(f"{name} string" for name in [*field_names, "corrupt_record"])
        rows = self._spark.read.schema(schema).options(**options | self._options).csv(self._path)
        verbatim_options = {"ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false"}
        line = F.coalesce("corrupt_record", F.to_csv(F.struct(*field_names), dialect | verbatim_options))
        lines = rows.select(
            F.encode(line, "utf-8" if is_multibyte else "iso-8859-1"), *map(F.expr, _LINE_COLUMNS[1:])
        )
        return lines.toDF("line", "file", "split_start"), "utf-8" if is_multibyte else encoding


def _sum_split_counts(
    function: Callable[[Iterable[bytes]], Counter[str]], encoding: str, batches: Batches
) -> Counter[str]:
    return sum((function(chunks) for _, chunks in _group_by_split(batches, encoding)), Counter())


def _group_by_split(
    batches: Iterable[pa.RecordBatch], encoding: str
) -> Iterator[tuple[int, Iterator[bytes]]]:
    """Yield the byte offset and the chunks of each file split in `batches`, with the line ends restored."""

    def join_lines(batch: pa.RecordBatch) -> Iterator[tuple[tuple[int, int], bytes]]:
        keys = np.column_stack([batch["file"], batch["split_start"]])
        starts = np.flatnonzero(np.append(True, np.diff(keys, axis=0).any(axis=1)))
        runs = pa.ListArray.from_arrays(np.append(starts, len(batch)), batch["line"].cast(pa.binary()))
        return zip(map(tuple, keys[starts].tolist()), pc.binary_join(runs, b"\n").to_pylist(), strict=True)

    def restore_line_ends(chunks: Iterable[bytes]) -> Iterator[bytes]:
        byte_count = 0
        for index, chunk in enumerate(chunks):
            yield (chunk := b"\n" + chunk if index else chunk)
            byte_count += len(chunk)
        # Complete the final code unit of a big-endian line feed.
        if byte_count % get_code_unit_bytes(encoding):
            yield b"\n"

    runs = chain.from_iterable(map(join_lines, filter(len, batches)))
    for (_, split_start), group in groupby(runs, key=itemgetter(0)):
        yield split_start, restore_line_ends(map(itemgetter(1), group))
