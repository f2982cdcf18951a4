"""The input and output of `s2spark score` for local files: one batch at a time, without Spark."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import pyarrow as pa

from s2spark.cli.combined_scorer import CombinedScorer
from s2spark.cli.destination import PathDestination
from s2spark.cli.output_files import LOCAL_FORMATS, FileWriter, find_output_format, require_output_format
from s2spark.cli.table_scorer import ScoreCounts
from s2spark.persistence.paths import to_local_path
from s2spark.table.files import find_local_format, list_local_files, open_local_table
from s2spark.table.locations import create_empty_directory_error, create_missing_input_error, is_bare_path
from s2spark.table.source import Batches, LocalSource, ReadOptions, Table
from s2spark.table.text import to_mask

# Environment variables that select a cluster, or Spark's default file system for paths without a scheme.
_CLUSTER_VARIABLES = ("PYSPARK_GATEWAY_PORT", "SPARK_REMOTE", "HADOOP_CONF_DIR", "SPARK_CONF_DIR")
_MAX_CACHED_BYTES = 2**27


def can_score_locally(args: Namespace) -> bool:
    """Return whether `args` name only local files in formats that Arrow handles, and no session is selected."""
    if args.master or args.conf or is_spark_selected() or not _has_local_paths(args):
        return False
    if not list_local_files(args.input):
        return "{" not in args.input  # brace patterns such as {a,b} require Spark
    return find_local_format(args.input, ReadOptions.from_arguments(args)) is not None


def has_local_csv_input(args: Namespace) -> bool:
    """Return whether `args` name only local files that Arrow handles, and the input is CSV."""
    return _has_local_paths(args) and find_local_format(args.input, ReadOptions.from_arguments(args)) == "csv"


def _has_local_paths(args: Namespace) -> bool:
    """Return whether no path is a URI or a table, and `FileWriter` can write the output."""
    if args.write_option or not all(map(is_bare_path, [args.model, args.input, args.output])):
        return False
    return find_output_format(args) in (None, *LOCAL_FORMATS)


def is_spark_selected() -> bool:
    """Return whether the environment configures Spark, or the calling program has a session."""
    if any(map(os.environ.get, _CLUSTER_VARIABLES)):
        return True
    if not sys.modules.get("pyspark"):
        return False
    from s2spark.cli.session import find_active_session

    return find_active_session() is not None


@dataclass(frozen=True)
class LocalBackend:
    """Reads, scores and writes local files in this process."""

    args: Namespace

    spark = None

    def read_table(self, expected: Sequence[str]) -> Table:
        location = self.args.input
        if list_local_files(location):
            table = open_local_table(location, expected, ReadOptions.from_arguments(self.args))
            return replace(table, source=_cache_batches(cast(LocalSource, table.source)))
        if to_local_path(location).expanduser().is_dir():
            raise create_empty_directory_error(location)
        raise create_missing_input_error(location)

    def open_output(self, table: Table) -> Callable[[CombinedScorer], ScoreCounts]:
        """Check that the output can be written, and return the function that scores `table` into it."""
        destination = PathDestination(None, self.args.output, self.args.overwrite, may_be_file=True)
        format_name = require_output_format(self.args)
        destination.check_writable([table], [self.args.model])
        return partial(self._write_scores, table, destination, format_name)

    def _write_scores(
        self, table: Table, destination: PathDestination, format_name: str, scorer: CombinedScorer
    ) -> ScoreCounts:
        source = cast(LocalSource, table.source)
        schema = pa.schema([*source.schema, *scorer.output_types.items()], source.schema.metadata)
        writer = FileWriter.from_source(table, schema, self.args.output, format_name)
        with destination.stage_output() as path:
            return self._write_files(source, scorer, writer, to_local_path(path))

    def _write_files(
        self, source: LocalSource, scorer: CombinedScorer, writer: FileWriter, path: Path
    ) -> ScoreCounts:
        (file,) = [path] if writer.is_single_file else writer.create_directory(path, part_count=1)
        return write_scored_batches(source.read_batches(), scorer, writer, file)


def write_scored_batches(
    batches: Batches, scorer: CombinedScorer, writer: FileWriter, path: Path
) -> ScoreCounts:
    """Write `batches` with the outputs of `scorer` to the file `path`, and return the counts of their rows."""
    counts: ScoreCounts = Counter()

    def score_batches() -> Batches:
        for batch in filter(len, batches):
            outputs = scorer.score_batch(batch)
            counts.update(
                {name: int(to_mask(flags).sum()) for name, flags in scorer.build_row_masks(outputs).items()}
            )
            yield pa.record_batch([*batch.columns, *outputs], schema=writer.schema)

    writer.write_batches(score_batches(), path)
    return counts


def _cache_batches(source: LocalSource) -> LocalSource:
    """Return `source`, which is read only once if its batches fit in `_MAX_CACHED_BYTES`. Scoring needs two passes."""
    cache: list[pa.RecordBatch] = []

    def read_batches() -> Batches:
        if cache:
            yield from cache
            return
        batches, byte_count = [], 0
        for batch in source.read_batches():
            batches.append(batch)
            if (byte_count := byte_count + batch.get_total_buffer_size()) > _MAX_CACHED_BYTES:
                batches.clear()
            yield batch
        cache.extend(batches)

    return LocalSource(read_batches, source.schema)
