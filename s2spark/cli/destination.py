"""Output destinations. An output is written to a staging location, and moved only when it is complete."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from s2spark.cli.messages import describe_error
from s2spark.exceptions import InputError
from s2spark.persistence.filesystem import (
    FileSystem,
    LocalFileSystem,
    get_file_system,
    paths_overlap,
    resolve_path,
    walk_files,
)
from s2spark.persistence.paths import PART_FILE, require_loadable, validate_path
from s2spark.table.locations import get_table_name
from s2spark.table.source import Table

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

# --overwrite replaces only a directory that has this file. Spark's readers ignore names with a leading `_`.
_MARKER_FILE = "_s2spark"
_AUXILIARY_FILE = r"_(s2spark|SUCCESS|(committed|started)_\w+)|\..*\.crc|\.DS_Store"
_MODEL_FILE = re.compile(rf"(.+/)?({_AUXILIARY_FILE})|(metadata|stages/.+)/{PART_FILE}")
_TABLE_FILE = re.compile(rf"{_AUXILIARY_FILE}|{PART_FILE}|_delta_log/.+")

_TABLE_NAME = re.compile(r"(\w+|`[^`]+`)(\.(\w+|`[^`]+`))*")
_ATOMIC_FORMATS = ("delta", "iceberg")  # table formats that support replacement in a single commit


class PathDestination:
    """The output path of a model or, if `may_be_file`, of a table or a report. Without `spark`, it is local."""

    def __init__(
        self, spark: SparkSession | None, location: str, overwrite: bool, *, may_be_file: bool
    ) -> None:
        self._spark, self._location = spark, location
        self._overwrite, self._may_be_file = overwrite, may_be_file
        self.path, self.file_system = resolve_path(spark, location), get_file_system(spark, location)
        if spark and not may_be_file:
            require_loadable(self.path, spark.version)
        if self.file_system is None and overwrite:
            raise InputError(
                f"Spark Connect cannot replace '{location}' safely. Write to a new path or a table."
            )

    def check_writable(self, tables: Sequence[Table], other_paths: Sequence[str] = ()) -> None:
        """Raise if the output overlaps `tables` or `other_paths`, or would replace files that it must not."""
        paths = [table.location for table in tables if not get_table_name(table.location)]
        input_paths = [resolve_path(self._spark, path) for path in [*other_paths, *paths]]
        input_paths += [file for table in tables for file in table.input_files]
        for path in input_paths:
            if paths_overlap(self.path, path):
                raise InputError(
                    f"Writing '{self._location}' would change '{path}'. "
                    "Choose an output path that neither contains it nor lies inside it."
                )
        self._require_replaceable()

    def _require_replaceable(self) -> None:
        if self.file_system is None or not self.file_system.exists(self.path):
            return
        children = self.file_system.list_directory(self.path)
        if children is None:
            is_replaceable = self._may_be_file and self.file_system.is_file(self.path)
        else:
            expected_pattern = _TABLE_FILE if self._may_be_file else _MODEL_FILE
            is_replaceable = _MARKER_FILE in children and all(
                map(expected_pattern.fullmatch, walk_files(self.file_system, self.path))
            )
        if children != [] and not is_replaceable:
            raise InputError(
                f"'{self._location}' exists and has files that this command did not write, so not even "
                "--overwrite replaces it. Choose another path."
            )
        if children != [] and not self._overwrite:
            raise InputError(f"'{self._location}' already exists. Pass --overwrite to replace it.")

    @contextmanager
    def stage_output(self) -> Iterator[str]:
        """Yield a staging path, and move it to the output path after the block. Its directory is temporary."""
        if (file_system := self.file_system) is None:
            yield self.path  # without a `FileSystem`, Spark writes directly to `self.path`
            return
        temporary_directory = f"{self.path.rpartition('/')[0]}/s2spark-partial-{uuid.uuid4().hex[:8]}"
        staging_path = f"{temporary_directory}/new"
        file_system.make_directory(temporary_directory)
        try:
            if file_system.exists(self.path) and not file_system.get_mode(self.path) & 0o077:
                # Mode 0o700 restricts the staged output to its owner, because the existing output may be private.
                file_system.set_mode(temporary_directory, 0o700)
            yield staging_path
            if not file_system.exists(staging_path):
                raise create_unshared_path_error(self._location)
            if not file_system.is_file(staging_path):
                file_system.write(f"{staging_path}/{_MARKER_FILE}", "")
            self._require_replaceable()
            if file_system.exists(self.path) and file_system.is_file(self.path) == file_system.is_file(
                staging_path
            ):
                file_system.set_mode(staging_path, file_system.get_mode(self.path))
        except BaseException:
            _delete_temporary_directory(file_system, temporary_directory)
            raise
        self._replace_output(file_system, staging_path, f"{temporary_directory}/old")
        _delete_temporary_directory(file_system, temporary_directory)

    def _replace_output(self, file_system: FileSystem, new_path: str, old_path: str) -> None:
        """Replace the output by `new_path`. A failure deletes nothing, as an object store's rename is not atomic."""
        is_atomic = (
            isinstance(file_system, LocalFileSystem)
            and file_system.is_file(new_path)
            and file_system.is_file(self.path)
        )
        try:
            if file_system.exists(self.path) and not is_atomic:
                file_system.rename(self.path, old_path)
            file_system.rename(new_path, self.path)
        except Exception as error:
            raise InputError(
                f"Could not move the output to '{self._location}': {describe_error(error, hint='')}. Nothing was "
                f"deleted: the remaining new files are in '{new_path}', and the earlier output's in '{old_path}'."
            ) from error
        finally:
            with suppress(Exception):  # a rollback error must not mask the original exception
                if not file_system.exists(self.path) and file_system.exists(old_path):
                    file_system.rename(old_path, self.path)


class TableDestination:
    """A table in Spark's catalog."""

    def __init__(self, spark: SparkSession, name: str, overwrite: bool) -> None:
        if not _TABLE_NAME.fullmatch(name):
            raise InputError(
                f"'{name}' is not a valid table name. Write it as name, schema.name or `a name`."
            )
        self._spark, self._name, self._overwrite = spark, name, overwrite

    def check_writable(self, tables: Sequence[Table], other_paths: Sequence[str] = ()) -> None:
        """Raise if the table exists and is one of `tables`, is a view, or needs --overwrite."""
        if not self._spark.catalog.tableExists(self._name):
            return
        existing_table = self._spark.table(self._name)
        for table in tables:
            if existing_table.sameSemantics(table.frame) or {*existing_table.inputFiles()} & {
                *table.frame.inputFiles()
            }:
                raise InputError(f"Writing the table {self._name} would change {table}. Choose another name.")
        if self._spark.catalog.getTable(self._name).tableType in ("VIEW", "TEMPORARY"):
            raise InputError(
                f"{self._name} is a view, which not even --overwrite replaces. Choose another name."
            )
        if not self._overwrite:
            raise InputError(f"The table {self._name} already exists. Pass --overwrite to replace it.")

    def write(self, frame: DataFrame, format_name: str | None, options: dict[str, str]) -> None:
        """Write `frame` to the table. No table is renamed, as some catalogs do not support that."""
        from s2spark.persistence.storage import list_files  # deferred: imports PySpark

        spark, name = self._spark, self._name
        if not (self._overwrite and spark.catalog.tableExists(name)):
            frame.write.options(**options).saveAsTable(name, format_name)
            return
        if any(key.lower() == "path" and list_files(spark, validate_path(options[key])) for key in options):
            raise InputError(f"Replacing {name} would delete the files at its path option. Pass a new path.")
        details = {key: value for key, value, _ in spark.sql(f"describe extended {name}").collect()}
        existing_format = details.get("Provider", "").lower()
        if existing_format in _ATOMIC_FORMATS and format_name in (None, existing_format):
            self._replace_table(frame, existing_format, options)
            return
        # For non-atomic formats, Spark drops the old table before computing the new rows, so use a staging table.
        staging_suffix = f"_partial_{uuid.uuid4().hex[:8]}"
        staging_name = f"{name[:-1]}{staging_suffix}`" if name.endswith("`") else name + staging_suffix
        staging_options = {key: value for key, value in options.items() if key.lower() != "path"}
        try:
            frame.write.options(**staging_options).saveAsTable(staging_name, format_name)
        except BaseException:
            with suppress(Exception):
                spark.sql(f"drop table if exists {staging_name}")
            raise
        try:
            self._replace_table(spark.table(staging_name), format_name, options)
        except Exception as error:
            raise InputError(
                f"Could not replace {name}: {describe_error(error, hint='')}. All new rows are in {staging_name}."
            ) from error
        spark.sql(f"drop table {staging_name}")

    def _replace_table(self, frame: DataFrame, format_name: str | None, options: dict[str, str]) -> None:
        schema_options = {"overwriteSchema": "true"} if format_name == "delta" else {}
        frame.write.options(**schema_options | options).saveAsTable(self._name, format_name, "overwrite")


def _delete_temporary_directory(file_system: FileSystem, directory: str) -> None:
    with suppress(OSError):  # a cleanup error must not fail the command or mask its exception
        file_system.delete(directory)


def create_unshared_path_error(location: str) -> InputError:
    return InputError(f"Spark's executors and this process do not share the path '{location}'. Pass a URI.")
