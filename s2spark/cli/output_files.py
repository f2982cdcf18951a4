"""The format of an `--output` path, and writers for local files that need no Spark."""

from __future__ import annotations

import gzip
import json
import shutil
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from s2spark.exceptions import InputError
from s2spark.table.file_splits import CODECS, HADOOP_CODECS
from s2spark.table.locations import get_suffix, infer_format
from s2spark.table.source import Table
from s2spark.table.text import get_data_buffer
from s2spark.table.text_formats import CsvFormat, format_json_rows

TEXT_FORMATS = ("csv", "json")
LOCAL_FORMATS = (*TEXT_FORMATS, "parquet", "orc")
_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
_SPARK_TYPE_NAMES = {"int32": "integer", "int64": "long", "bool": "boolean"}


def find_output_format(args: Namespace) -> str | None:
    """Return the format of the path `--output`, or None if its suffix is unknown."""
    if args.output_format:
        return args.output_format.lower()
    return infer_format(args.output) if get_suffix(args.output) else "parquet"


def require_output_format(args: Namespace) -> str:
    """Return the format of the path `--output`, or raise `InputError` if its suffix cannot be written."""
    if not (format_name := find_output_format(args)):
        raise InputError(
            f"--output must end in .csv, .tsv, .json, .parquet or .orc; got '{args.output}'. "
            "For another Spark format, pass --output-format."
        )
    if args.output.lower().endswith(HADOOP_CODECS) and is_single_file(args.output, format_name):
        raise InputError(f"--output can be compressed as {', '.join(CODECS)}; got '{args.output}'.")
    return format_name


def get_csv_format(location: str, source: Table) -> CsvFormat:
    """Return the CSV format of `source` for the output `location`, unless the suffixes imply another separator."""
    separator = source.separator or ","
    if get_suffix(location) == "tsv":
        separator = "\t"
    elif get_suffix(source.location) == "tsv":
        separator = ","
    return CsvFormat(separator, source.notation.decimal)


def get_header(source: Table, names: Sequence[str]) -> list[str]:
    """Return `names`, with the columns of `source` spelled as in its header."""
    spellings = dict(zip(source.columns, source.header, strict=False))
    return [spellings.get(name, name) for name in names]


def get_compression(location: str) -> str:
    """Return the compression suffix of `location`, such as ".gz", or "" if it has none."""
    return suffix if (suffix := Path(location).suffix.lower()) in CODECS else ""


def is_single_file(location: str, format_name: str | None) -> bool:
    """Return whether the local output `location` is one file. Otherwise it is a directory, as Spark writes."""
    return format_name in TEXT_FORMATS and bool(get_suffix(location))


@dataclass(frozen=True)
class FileWriter:
    """Writes the batches of a local output, to its single file or to a part file of its directory."""

    format_name: str
    schema: pa.Schema
    is_single_file: bool
    compression: str  # the value of `get_compression`
    csv_format: CsvFormat
    header: Sequence[str]

    @classmethod
    def from_source(cls, source: Table, schema: pa.Schema, location: str, format_name: str) -> FileWriter:
        """Return the writer of the output `location`, whose rows have `schema` and derive from `source`."""
        is_file, compression = is_single_file(location, format_name), get_compression(location)
        return cls(
            format_name,
            schema,
            is_file,
            compression if is_file or compression == ".gz" else "",
            get_csv_format(location, source),
            get_header(source, schema.names),
        )

    def create_directory(self, path: Path, part_count: int) -> list[Path]:
        """Create the output directory `path`, and return the paths for its part files."""
        path.mkdir()
        (path / "_SUCCESS").touch()
        suffix = self.format_name + (self.compression if self.format_name in TEXT_FORMATS else "")
        return [path / f"part-{index:05d}.{suffix}" for index in range(part_count)]

    def write_batches(self, batches: Iterable[pa.RecordBatch], path: Path) -> None:
        if self.format_name not in TEXT_FORMATS:
            with _open_columnar_writer(path, self.schema, self.format_name, bool(self.compression)) as writer:
                for batch in batches:
                    writer.write(pa.Table.from_batches([batch]))
            return
        with _open_text_file(path, self.compression) as file:
            if self.format_name == "csv":
                _write_lines(file, self.csv_format.format_header(self.header))
            for batch in batches:
                _write_lines(file, self._format_rows(batch))

    def _format_rows(self, batch: pa.RecordBatch) -> pa.Array:
        if self.format_name == "csv":
            return self.csv_format.format_rows(batch.columns)
        return format_json_rows(self.schema.names, batch.columns)


def concatenate_parts(
    parts: Iterable[Path], path: Path, compression: str, *, prefix: bytes = b"", has_header: bool = False
) -> None:
    """Write `prefix` and the uncompressed files `parts` to `path`. With `has_header`, only the first header is kept."""
    with _open_text_file(path, compression) as output_file:
        byte_count = output_file.write(prefix)
        for part in parts:
            with part.open("rb") as part_file:
                header = part_file.readline() if has_header and byte_count else b""
                # An odd quote count in `header` indicates a line break inside a quoted column name.
                while header.count(b'"') % 2 and (continuation := part_file.readline()):
                    header += continuation
                shutil.copyfileobj(part_file, output_file)
            byte_count += part.stat().st_size


def _open_text_file(path: Path, compression: str) -> IO[bytes]:
    if compression == ".gz":
        return gzip.open(path, "wb", compresslevel=6)  # type: ignore[return-value]
    return pa.output_stream(path, CODECS.get(compression))


def _write_lines(file: IO[bytes], lines: pa.Array) -> None:
    file.write(get_data_buffer(pc.binary_join_element_wise(lines, "", "\n")))


def _open_columnar_writer(path: Path, schema: pa.Schema, format_name: str, is_gzipped: bool) -> Any:
    # The writer imports are deferred to reduce startup time.
    if format_name == "orc":
        from pyarrow.orc import ORCWriter

        return ORCWriter(str(path), compression="zlib" if is_gzipped else "snappy")
    from pyarrow.parquet import ParquetWriter

    return ParquetWriter(
        path,
        schema.with_metadata(_build_spark_metadata(schema)),
        compression="gzip" if is_gzipped else "snappy",
        coerce_timestamps="us",  # Spark cannot read nanosecond timestamps
        allow_truncated_timestamps=True,
    )


def _build_spark_metadata(schema: pa.Schema) -> dict[bytes, str]:
    """Return the Spark schema in the input's metadata, which marks its vectors, extended to all of `schema`."""
    if not (saved_schema := (schema.metadata or {}).get(_SPARK_SCHEMA_KEY)):
        return {}
    saved_fields = {field["name"]: field for field in json.loads(saved_schema)["fields"]}
    fields = [
        saved_fields.get(field.name)
        or {
            "name": field.name,
            "type": _SPARK_TYPE_NAMES.get(str(field.type), str(field.type)),
            "nullable": True,
            "metadata": {},
        }
        for field in schema
    ]
    return {_SPARK_SCHEMA_KEY: json.dumps({"type": "struct", "fields": fields})}
