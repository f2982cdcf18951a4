"""The operations of `LocalFileSystem` on a Hadoop file system."""

from __future__ import annotations

from pyspark.sql import SparkSession

from s2spark.persistence.paths import SCHEME
from s2spark.spark.private_api import delete_path, get_hadoop_configuration, get_hadoop_package
from s2spark.spark.session import is_classic


class HadoopFileSystem:
    """File operations on the Hadoop file system of `location`. They require classic Spark."""

    def __init__(self, spark: SparkSession, location: str) -> None:
        self._spark, self._hadoop = spark, get_hadoop_package(spark)
        self._path_class = self._hadoop.Path
        self._file_system = self._path_class(location if SCHEME.match(location) else "/").getFileSystem(
            get_hadoop_configuration(spark)
        )

    def resolve(self, location: str) -> str:
        """Return the absolute path or URI of `location`."""
        return self._file_system.makeQualified(self._path_class(location)).toString()

    def exists(self, path: str) -> bool:
        return self._file_system.exists(self._path_class(path))

    def is_file(self, path: str) -> bool:
        return self._file_system.isFile(self._path_class(path))

    def list_directory(self, path: str) -> list[str] | None:
        if not self._file_system.isDirectory(self._path_class(path)):
            return None
        return sorted(
            child.getPath().getName() for child in self._file_system.listStatus(self._path_class(path))
        )

    def make_directory(self, path: str) -> None:
        self._file_system.mkdirs(self._path_class(path))

    def get_mode(self, path: str) -> int:
        return self._file_system.getFileStatus(self._path_class(path)).getPermission().toShort()

    def set_mode(self, path: str, mode: int) -> None:
        self._file_system.setPermission(
            self._path_class(path), self._hadoop.permission.FsPermission(f"{mode:03o}")
        )

    def write(self, path: str, text: str) -> None:
        stream = self._file_system.create(self._path_class(path))
        stream.write(bytearray(text.encode()))
        stream.close()

    def rename(self, source: str, target: str) -> None:
        if not self._file_system.rename(self._path_class(source), self._path_class(target)):
            raise OSError(f"Could not rename {source} to {target}")

    def delete(self, path: str) -> None:
        delete_path(self._spark, path)


def is_local_location(spark: SparkSession, location: str) -> bool:
    """Return whether `location` is a file URI, or a bare path on a session whose default file system is local."""
    if SCHEME.match(location):
        return location.startswith("file:")
    return not is_classic(spark) or get_hadoop_configuration(spark).get("fs.defaultFS").startswith("file:")


def open_hadoop_file_system(spark: SparkSession, location: str) -> HadoopFileSystem | None:
    """Return the file system of `location`, or None on Spark Connect, which has no file system API."""
    return HadoopFileSystem(spark, location) if is_classic(spark) else None
