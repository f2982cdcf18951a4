"""The file operations that Spark's readers and writers lack, on the local or a Hadoop file system."""

from __future__ import annotations

import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import unquote

from s2spark.persistence.paths import to_local_path, validate_path

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from s2spark.persistence.hadoop import HadoopFileSystem


class LocalFileSystem:
    """File operations on local paths and file URIs. `HadoopFileSystem` has the same methods."""

    def resolve(self, location: str) -> str:
        """Return the absolute path. A URI stays a URI, as Spark resolves a bare path on `fs.defaultFS`."""
        if location.startswith("file:/"):
            return unquote(to_local_path(unquote(location)).resolve().as_uri())
        return Path(location).expanduser().resolve().as_posix()

    def exists(self, path: str) -> bool:
        return to_local_path(path).exists()

    def is_file(self, path: str) -> bool:
        return to_local_path(path).is_file()

    def list_directory(self, path: str) -> list[str] | None:
        """Return the sorted entry names of a directory, or None if `path` is not a directory."""
        directory = to_local_path(path)
        return sorted(child.name for child in directory.iterdir()) if directory.is_dir() else None

    def make_directory(self, path: str) -> None:
        to_local_path(path).mkdir(parents=True)

    def get_mode(self, path: str) -> int:
        return stat.S_IMODE(to_local_path(path).stat().st_mode)

    def set_mode(self, path: str, mode: int) -> None:
        if self.get_mode(path) != mode:  # a network mount may have fixed modes and reject chmod
            to_local_path(path).chmod(mode)

    def write(self, path: str, text: str) -> None:
        to_local_path(path).write_text(text, encoding="utf-8")

    def rename(self, source: str, target: str) -> None:
        to_local_path(source).replace(to_local_path(target))

    def delete(self, path: str) -> None:
        """Delete a file or a directory tree, if it exists."""
        if (target := to_local_path(path)).is_dir():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)


FileSystem: TypeAlias = "LocalFileSystem | HadoopFileSystem"


def get_file_system(spark: SparkSession | None, location: str) -> FileSystem | None:
    """Return the file system of `location`, or None if it is remote and the session uses Spark Connect.

    Without `spark`, every location is local, and PySpark is not imported.
    """
    if spark is None:
        return LocalFileSystem()
    from s2spark.persistence.hadoop import is_local_location, open_hadoop_file_system

    return (
        LocalFileSystem() if is_local_location(spark, location) else open_hadoop_file_system(spark, location)
    )


def resolve_path(spark: SparkSession | None, location: str) -> str:
    """Return the absolute path or URI of `location`."""
    file_system = get_file_system(spark, location)
    return file_system.resolve(validate_path(location)) if file_system else validate_path(location)


def walk_files(file_system: FileSystem, directory: str) -> Iterator[str]:
    """Yield the path of each file below `directory`, relative to it. Hidden files are included."""
    for name in file_system.list_directory(directory) or []:
        if file_system.list_directory(f"{directory}/{name}") is None:
            yield name
        else:
            yield from (f"{name}/{path}" for path in walk_files(file_system, f"{directory}/{name}"))


def paths_overlap(first: str, second: str) -> bool:
    """Return whether two resolved paths are equal, or one contains the other."""
    first, second = (
        f"{to_local_path(path).resolve().as_posix() if path.startswith('file:/') else path}/"
        for path in (first, second)
    )
    return first.startswith(second) or second.startswith(first)
