"""Parse a command-line location as a catalog table name, or as a path with a file format."""

from __future__ import annotations

import re
from collections.abc import Iterable

from s2spark.exceptions import InputError
from s2spark.persistence.paths import SCHEME

_FORMATS = {
    "csv": "csv",
    "tsv": "csv",
    "txt": "csv",
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
    "parquet": "parquet",
    "pq": "parquet",
    "orc": "orc",
    "avro": "avro",
}
_UNSUPPORTED_SUFFIXES = {"xls", "ods", "zip"}


def get_table_name(location: str) -> str | None:
    return location.removeprefix("table:") if location.startswith("table:") else None


def is_bare_path(location: str) -> bool:
    """Return whether `location` is neither a URI nor a catalog table."""
    return not SCHEME.match(location) and get_table_name(location) is None


def get_suffix(location: str) -> str:
    """Return the file extension in lower case, ignoring a compression suffix: csv for DATA.CSV.gz."""
    match = re.search(r"[^/\\.]\.([a-z]+)(\.(gz|bz2|zst|lz4|snappy|deflate))?/*$", location.lower())
    return match[1] if match else ""


def infer_format(location: str) -> str | None:
    return _FORMATS.get(get_suffix(location))


def infer_input_format(location: str) -> str | None:
    """Return `infer_format`, or the format of a workbook, which is never written."""
    return "xlsx" if get_suffix(location) == "xlsx" else infer_format(location)


def infer_common_format(location: str, paths: Iterable[str]) -> str:
    """Return the format of the files `paths` of the directory or pattern `location`. The default is CSV."""
    format_names = {infer_input_format(path) or "csv" for path in paths}
    if not format_names:
        raise create_empty_directory_error(location)
    if len(format_names) > 1:
        raise InputError(
            f"'{location}' contains {' and '.join(sorted(format_names))} files. "
            f"Select one format, as in '{location}/*.csv'."
        )
    return format_names.pop()


def create_missing_input_error(location: str) -> InputError:
    may_be_table = not (get_table_name(location) or get_suffix(location))
    hint = f" For a table, write table:{location}." if may_be_table else ""
    return InputError(f"'{location}' does not exist.{hint}")


def create_empty_directory_error(location: str) -> InputError:
    return InputError(f"'{location}' contains no data files.")


def require_readable_name(location: str, explicit_format: str | None, *, is_file: bool) -> None:
    """Raise if `location` has the suffix of an unsupported format, or is a file that Spark would skip."""
    if not explicit_format and (suffix := get_suffix(location)) in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"'{location}' is a .{suffix} file. Save its table as CSV, .xlsx or Parquet.")
    if is_file and re.split(r"[/\\]", location)[-1].startswith(("_", ".")):
        raise InputError(f"Spark skips files whose name starts with _ or a dot. Rename '{location}'.")
