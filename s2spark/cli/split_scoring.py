"""The input and output of `s2spark score` for CSV files that the driver and the executors share.

Each task reads its own byte ranges and writes its own part file. No row passes through the JVM, and Spark SQL is not
initialized, which would take longer than scoring tens of megabytes.
"""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from math import ceil
from operator import add
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa

from s2spark.cli.combined_scorer import CombinedScorer
from s2spark.cli.destination import create_unshared_path_error
from s2spark.cli.local_scoring import LocalBackend, write_scored_batches
from s2spark.cli.output_files import FileWriter, concatenate_parts
from s2spark.cli.table_scorer import ScoreCounts
from s2spark.spark.messages import Codec
from s2spark.table.column_profile import ColumnProfile
from s2spark.table.csv_parser import CsvParser, get_code_unit_bytes
from s2spark.table.csv_reader import open_csv_table
from s2spark.table.file_splits import FileSplit, partition_splits, split_files
from s2spark.table.files import LocalTextFiles, list_local_files
from s2spark.table.source import Batches, LocalSource, ReadOptions, Table

if TYPE_CHECKING:
    from pyspark import SparkContext

T = TypeVar("T")

# The bounds on the input size of a task, which are those of Spark's file readers.
_MIN_TASK_BYTES, _MAX_TASK_BYTES = 2**22, 2**27


@dataclass(frozen=True)
class SplitBackend(LocalBackend):
    """Scores local CSV files in the tasks of `context`."""

    context: SparkContext

    def read_table(self, expected: Sequence[str]) -> Table:
        location = self.args.input
        files = _SplitTextFiles(self.context, [path.absolute() for path in list_local_files(location)])
        return open_csv_table(location, files, expected, ReadOptions.from_arguments(self.args))

    def _write_files(
        self, source: LocalSource, scorer: CombinedScorer, writer: FileWriter, path: Path
    ) -> ScoreCounts:
        assert isinstance(source, _SplitSource)
        (parts_directory := path.with_name("parts")).mkdir()
        location = self.args.output
        part_writer = replace(writer, compression="") if writer.is_single_file else writer

        def write_part(batches: Batches) -> tuple[Path, ScoreCounts]:
            if not parts_directory.is_dir():
                raise create_unshared_path_error(location)
            # The name is unique to this attempt, because Spark may run a task twice.
            part = parts_directory / uuid.uuid4().hex
            return part, write_scored_batches(batches, scorer, part_writer, part)

        parts, counts = zip(*source.map_partitions(write_part), strict=True)
        if writer.is_single_file:
            concatenate_parts(parts, path, writer.compression, has_header=writer.format_name == "csv")
        else:
            for part, target in zip(parts, writer.create_directory(path, len(parts)), strict=True):
                part.rename(target)
        return sum(counts, Counter())


@dataclass(frozen=True)
class _Partitions:
    """The consecutive file splits of each task."""

    context: SparkContext
    task_splits: Sequence[Sequence[FileSplit]]

    @property
    def splits(self) -> list[FileSplit]:
        return list(chain.from_iterable(self.task_splits))

    def map_splits(self, function: Callable[[Iterable[FileSplit]], T]) -> list[T]:
        """Return the result of `function` for the splits of each task, in order."""
        codec = Codec((ColumnProfile,))

        def run_task(splits: Iterable[FileSplit]) -> bytes:
            return codec.serialize(function(splits)).to_pybytes()

        payloads = self.context.parallelize(self.task_splits, len(self.task_splits)).map(run_task)
        return [codec.deserialize(memoryview(payload)) for payload in payloads.collect()]


@dataclass(frozen=True)
class _SplitSource(LocalSource):
    partitions: _Partitions
    parse_splits: Callable[[Iterable[FileSplit]], Batches]

    def map_partitions(self, function: Callable[[Batches], T]) -> list[T]:
        """Return the result of `function` for the batches of each task, in order."""
        parse_splits = self.parse_splits
        return self.partitions.map_splits(lambda splits: function(parse_splits(splits)))

    def aggregate(self, function: Callable[[Batches], T], columns: Sequence[str]) -> T:
        results: list[Any] = self.map_partitions(function)
        return reduce(add, results)


class _SplitTextFiles(LocalTextFiles):
    """The driver reads only the first lines, and tasks read all others."""

    def __init__(self, context: SparkContext, paths: Sequence[Path]) -> None:
        super().__init__(paths)
        self._context, self._file_paths = context, paths

    def sum_counts(self, function: Callable[[Iterable[bytes]], Counter[str]], encoding: str) -> Counter[str]:
        def count_splits(splits: Iterable[FileSplit]) -> Counter[str]:
            return sum((function(split.read_chunks()) for split in splits), Counter())

        return sum(self._partition_files(encoding).map_splits(count_splits), Counter())

    def create_source(self, parser: CsvParser, encoding: str) -> _SplitSource:
        partitions = self._partition_files(encoding)
        has_split_files = not all(split.is_file_start for split in partitions.splits)
        # A quoted field with a line break must not be divided between two tasks.
        if has_split_files and self.sum_counts(partial(parser.count_open_quotes, encoding), encoding):
            partitions = self._partition_files(encoding, may_split=False)
        parse_splits = partial(_parse_splits, parser, encoding)
        return _SplitSource(partial(parse_splits, partitions.splits), parser.schema, partitions, parse_splits)

    def _partition_files(self, encoding: str, may_split: bool = True) -> _Partitions:
        """Return the tasks' splits. Files are never split if `encoding` has code units of several bytes."""
        may_split = may_split and get_code_unit_bytes(encoding) == 1
        paths = self._file_paths
        total_bytes = sum(path.stat().st_size for path in paths)
        bytes_per_core = ceil(total_bytes / self._context.defaultParallelism)
        task_bytes = min(max(bytes_per_core, _MIN_TASK_BYTES), _MAX_TASK_BYTES)
        splits = split_files(paths, task_bytes) if may_split else list(map(FileSplit, paths))
        return _Partitions(self._context, partition_splits(splits, task_bytes))


def _parse_splits(parser: CsvParser, encoding: str, splits: Iterable[FileSplit]) -> Iterator[pa.RecordBatch]:
    return chain.from_iterable(
        parser.parse_chunks(split.read_chunks(), encoding, split.is_file_start) for split in splits
    )
