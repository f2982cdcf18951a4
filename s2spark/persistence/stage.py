"""The reader and the writer of every stage.

A save writes a new data directory, adds the metadata file that names it, and only then deletes the previous model.
So the path always contains a complete model, without a rename, which Spark Connect lacks and which is not atomic
on object stores.
"""

from __future__ import annotations

import json
import os
import re
import time
import uuid
from contextlib import suppress
from typing import Any, Self, TypeVar, cast

from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from s2spark.exceptions import InputError
from s2spark.model.migrations import FORMAT_VERSION
from s2spark.persistence import paths, storage
from s2spark.persistence.encoding import Decoder, Encoder, Stateful, find_class
from s2spark.persistence.reading import (
    Storage,
    convert_read_errors,
    get_foreign_stage_path,
    parse_metadata,
    read_blobs,
)

_DATA_DIRECTORY = "data-[0-9a-f]{12}"
_SPARK_DIRECTORIES = (
    r"data|stages|bestModel|estimator|evaluator|subModels|classifier|model_\d+|\w+(Metadata|Factors)"
)
_S2SPARK_METADATA = '{"formatVersion":'
_SPARK_METADATA = re.compile(r'\{"class": ?"[\w.]+", ?"timestamp":')

Stage = TypeVar("Stage", bound="Persistable")


class Persistable(Stateful, MLReadable, MLWritable):
    """Saves and loads a stage's Params. A stage with fitted state also overrides `_get_state` and `_from_state`."""

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader[Self]:
        return _Reader(cls)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls.read().load(path)  # type: ignore[arg-type]


class _Writer(MLWriter):
    def __init__(self, stage: Persistable) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str | os.PathLike[str]) -> None:
        path = paths.validate_path(path)
        files = storage.list_files(self.sparkSession, path)
        old_entries, old_timestamp = self._find_existing_model(path, files) if files else ([], 0)
        if files and not self.shouldOverwrite:
            raise InputError(f"'{path}' already exists. Use write().overwrite().save(path) to replace it.")
        self.saveImpl(path, old_timestamp)
        for entry in old_entries:
            storage.delete_recursively(self.sparkSession, f"{path}/{entry}")

    def saveImpl(self, path: str, previous_timestamp: int = 0) -> None:
        spark, encoder, data_directory = self.sparkSession, Encoder(), f"data-{uuid.uuid4().hex[:12]}"
        # The timestamp must exceed `previous_timestamp`, even under clock skew.
        metadata = {
            "formatVersion": FORMAT_VERSION,
            "timestamp": max(time.time_ns() // 10**6, previous_timestamp + 1),
            "sparkVersion": spark.version,
            **encoder.encode_stage(self._stage),
            "data": data_directory,
            "arrays": encoder.describe_blobs(),
        }
        line = json.dumps(metadata, allow_nan=False, separators=(",", ":"))
        if encoder.foreign_stages:
            paths.require_loadable(path, spark.version)
        try:
            storage.write_blobs(spark, f"{path}/{data_directory}/arrays", encoder.blobs)
            for index, stage in enumerate(encoder.foreign_stages):
                stage.write().session(spark).save(get_foreign_stage_path(path, metadata, index))
        except BaseException:
            with suppress(Exception):  # a cleanup error must not mask the original exception
                storage.delete_recursively(spark, f"{path}/{data_directory}")
            raise
        storage.append_line(spark, f"{path}/metadata", line)

    def _find_existing_model(self, path: str, files: list[str]) -> tuple[list[str], int]:
        """Return the directories and files of the model among `files`, with its metadata last, and its timestamp."""
        spark = self.sparkSession
        if all(re.search(rf"/{_DATA_DIRECTORY}/(arrays|stage-\d+)/", file) for file in files):
            return [], 0  # an initial save was interrupted before writing its metadata
        metadata_files = storage.list_files(spark, f"{path}/metadata")
        is_written_by_spark = metadata_files and all(
            re.search(f"/metadata/{paths.PART_FILE}$", file) for file in metadata_files
        )
        lines = storage.SparkStorage(spark).read_lines(f"{path}/metadata") if is_written_by_spark else []
        foreign_lines = [line for line in lines if not line.startswith(_S2SPARK_METADATA)]
        if not is_written_by_spark or not all(map(_SPARK_METADATA.match, foreign_lines)):
            raise InputError(
                f"'{path}' already exists and is not a saved model, so not even overwrite() replaces it. "
                "Choose another path."
            )
        root = metadata_files[0].rpartition("/metadata/")[0]
        names = [file.removeprefix(f"{root}/") for file in files]
        directory_pattern = f"{_DATA_DIRECTORY}|{_SPARK_DIRECTORIES}" if foreign_lines else _DATA_DIRECTORY
        model_file_pattern = re.compile(f"({directory_pattern})/(.+/)?{paths.PART_FILE}")
        directories = {name.partition("/")[0] for name in names}
        directories -= {name.partition("/")[0] for name in names if not model_file_pattern.fullmatch(name)}
        timestamps = [int(match[1]) for line in lines if (match := re.search(r'"timestamp": ?(\d+)', line))]
        metadata_names = [file.removeprefix(f"{root}/") for file in metadata_files]
        return [*directories, *metadata_names], max(timestamps, default=0)


class _Reader(MLReader[Stage]):
    def __init__(self, cls: type[Stage]) -> None:
        super().__init__()
        self._cls = cls

    def load(self, path: str | os.PathLike[str]) -> Stage:
        original_path = paths.validate_path(path)
        # Spark's `Pipeline` reader requires a glob-escaped path and passes the escaped path to each stage reader.
        path = paths.unescape_glob(original_path)
        if path != original_path and storage.list_files(self.sparkSession, f"{original_path}/metadata"):
            path = original_path
        spark_storage = storage.SparkStorage(self.sparkSession)
        with convert_read_errors(path):
            metadata = parse_metadata(spark_storage.read_lines(f"{path}/metadata"), path)
            self._require_class(path, metadata)
            return cast(Stage, load_stage(self.sparkSession, spark_storage, path, metadata))

    def _require_class(self, path: str, metadata: dict[str, Any]) -> None:
        """Raise `InputError` unless the class in `metadata` is this reader's class or a subclass of it."""
        class_name = metadata["class"].replace("org.apache.spark", "pyspark")
        if "formatVersion" not in metadata or not issubclass(find_class(class_name, Stateful), self._cls):
            saved_class = class_name.rpartition(".")[2]
            raise InputError(
                f"'{path}' contains a {saved_class}, not a {self._cls.__name__}. Use {saved_class}.load(path)."
            )


def load_stage(spark: SparkSession, source: Storage, path: str, metadata: dict[str, Any]) -> Stateful:
    """Return the s2spark stage at `path`, given its `metadata`. Its arrays are read from `source`."""

    def load_foreign_stage(class_name: str, index: int) -> Any:
        reader = find_class(class_name, MLReadable).read().session(spark)
        return reader.load(paths.escape_glob(get_foreign_stage_path(path, metadata, index)))

    decoder = Decoder(read_blobs(source, path, metadata), load_foreign_stage, metadata["formatVersion"])
    return decoder.decode_stage(metadata)
