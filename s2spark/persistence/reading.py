"""Read the saved format from any `Storage`, without PySpark. The stages' readers and `load_model` share this code."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from s2spark.exceptions import InputError
from s2spark.model.migrations import FORMAT_VERSION, migrate_state
from s2spark.model.serialization import State
from s2spark.persistence.paths import to_local_path

TYPE_KEY = "$type"
PIPELINE_MODEL = "PipelineModel"


class Storage(Protocol):
    """The read operations on a saved stage, which `LocalStorage` and `SparkStorage` implement."""

    def read_lines(self, directory: str) -> list[str]:
        """Return the lines of the text files in `directory`, or no lines if it does not exist."""

    def read_chunks(self, directory: str) -> Iterable[tuple[int, int, bytes]]:
        """Return the rows (blob index, byte offset, bytes) of the Parquet files in `directory`."""


class LocalStorage:
    """The `Storage` of the local file system."""

    def read_lines(self, directory: str) -> list[str]:
        return [
            line.decode() for file in _list_data_files(directory) for line in file.read_bytes().splitlines()
        ]

    def read_chunks(self, directory: str) -> Iterator[tuple[int, int, bytes]]:
        from pyarrow.parquet import ParquetFile  # deferred: slow import, required only for large models

        for path in _list_data_files(directory):
            with ParquetFile(path) as file:
                for row in file.read().to_pylist():
                    yield row["array"], row["start"], row["bytes"]


def _list_data_files(directory: str) -> list[Path]:
    """Return the files of `directory` that Spark's readers do not skip."""
    return sorted(file for file in to_local_path(directory).glob("[!._]*") if file.is_file())


@dataclass(frozen=True)
class SavedStage:
    """A stage's Params and state as Python values, in the current format. Nested stages are `SavedStage`s too."""

    class_name: str  # the unqualified class name
    uid: str
    explicit_params: dict[str, Any] = field(default_factory=dict)
    default_params: dict[str, Any] = field(default_factory=dict)
    state: State = field(default_factory=dict)  # contains the key "stages" for a `PipelineModel`

    @property
    def params(self) -> dict[str, Any]:
        return self.default_params | self.explicit_params

    def require_state(self, key: str) -> State:
        """Return `state`, or raise `InputError` if its entry `key` is missing or empty, as in an unfitted stage."""
        if not self.state.get(key):
            raise InputError(f"The stage {self.class_name} ({self.uid}) is empty. Get one from fit().")
        return self.state

    @classmethod
    def from_stage(cls, stage: Any) -> SavedStage:
        """Return the Spark stage `stage` as `read_stage` would return it after a save."""

        def convert_value(value: Any) -> Any:
            if isinstance(value, list):
                return [convert_value(item) for item in value]
            if isinstance(value, dict):
                return {key: convert_value(item) for key, item in value.items()}
            return cls.from_stage(value) if hasattr(value, "extractParamMap") else value

        class_name, state = type(stage).__name__, {}
        if class_name == PIPELINE_MODEL:
            state = {"stages": stage.stages}
        elif hasattr(stage, "_get_state"):
            state = stage._get_state()
        explicit_params, default_params = (
            {param.name: value for param, value in param_map.items()}
            for param_map in (stage._paramMap, stage._defaultParamMap)
        )
        return cls(class_name, stage.uid, explicit_params, default_params, convert_value(state))


class StateDecoder:
    """Decodes the JSON of `encoding.Encoder`. `load_foreign_stage` takes a class name and an index."""

    def __init__(
        self,
        blobs: Sequence[bytearray],
        load_foreign_stage: Callable[[str, int], Any],
        version: int = FORMAT_VERSION,
    ) -> None:
        self._blobs, self._load_foreign_stage, self._version = blobs, load_foreign_stage, version

    def decode_stage(self, saved: dict[str, Any]) -> Any:
        return SavedStage(
            saved["class"].rpartition(".")[2],
            saved["uid"],
            self.decode_value(saved["paramMap"]),
            self.decode_value(saved["defaultParamMap"]),
            migrate_state(saved["class"], self.decode_value(saved["state"]), self._version),
        )

    def decode_param(self, parent_uid: str, name: str) -> Any:
        return parent_uid, name

    def decode_value(self, saved: Any) -> Any:
        if isinstance(saved, list):
            return [self.decode_value(item) for item in saved]
        if not isinstance(saved, dict):
            return saved
        match saved.get(TYPE_KEY):
            case None:
                return {key: self.decode_value(item) for key, item in saved.items()}
            case "float":
                return float(saved["value"])
            case "tuple":
                return tuple(self.decode_value(saved["items"]))
            case "map":
                return dict(self.decode_value(saved["items"]))
            case "array" if "values" in saved:
                return np.array(self.decode_value(saved["values"]), saved["dtype"]).reshape(saved["shape"])
            case "array":
                return np.frombuffer(self._blobs[saved["index"]], saved["dtype"]).reshape(saved["shape"])
            case "table":
                columns = self.decode_value(saved["columns"])
                return pd.DataFrame(
                    {column["name"]: pd.Series(column["values"], dtype=column["dtype"]) for column in columns}
                )
            case "param":
                return self.decode_param(saved["parent"], saved["name"])
            case "stage":
                return self.decode_stage(saved)
            case "foreign":
                return self._load_foreign_stage(saved["class"], saved["index"])
        raise ValueError(f"unknown {TYPE_KEY} {saved[TYPE_KEY]!r}")


def read_stage(storage: Storage, path: str) -> SavedStage:
    """Return the stage saved at `path`. Other libraries' stages have their Params, and no fitted state."""
    with convert_read_errors(path):
        metadata = parse_metadata(storage.read_lines(f"{path}/metadata"), path)
        if "formatVersion" in metadata:
            decoder = StateDecoder(
                read_blobs(storage, path, metadata),
                lambda _, index: read_stage(storage, get_foreign_stage_path(path, metadata, index)),
                metadata["formatVersion"],
            )
            return decoder.decode_stage(metadata)
        class_name, params, state = metadata["class"].rpartition(".")[2], metadata["paramMap"], {}
        if class_name == PIPELINE_MODEL:
            stage_paths = list_stage_paths(path, params["stageUids"])
            state["stages"] = [read_stage(storage, stage_path) for stage_path in stage_paths]
        return SavedStage(class_name, metadata["uid"], params, metadata.get("defaultParamMap", {}), state)


def parse_metadata(lines: Sequence[str], path: str) -> dict[str, Any]:
    """Return the newest of the JSON `lines` in the metadata directory of `path`."""
    if not lines:
        raise InputError(f"There is no saved model at '{path}': it has no metadata directory with a file.")
    # An interrupted overwrite can leave two metadata lines, so select the line with the latest timestamp.
    metadata = max(map(json.loads, lines), key=lambda saved: saved["timestamp"])
    if metadata.get("formatVersion", 0) > FORMAT_VERSION:
        raise InputError(
            f"The model at '{path}' has format {metadata['formatVersion']}, and this s2spark reads "
            f"up to format {FORMAT_VERSION}. Upgrade s2spark."
        )
    return metadata


def read_blobs(storage: Storage, path: str, metadata: dict[str, Any]) -> list[bytearray]:
    """Return the bytes of each array that `metadata` lists, after verifying their checksums."""
    blobs = [bytearray(array["bytes"]) for array in metadata["arrays"]]
    if blobs:
        for blob_index, start, chunk in storage.read_chunks(f"{path}/{metadata['data']}/arrays"):
            blobs[blob_index][start : start + len(chunk)] = chunk
    if [zlib.crc32(blob) for blob in blobs] != [array["crc32"] for array in metadata["arrays"]]:
        raise ValueError("an array does not match its checksum")
    return blobs


def list_stage_paths(path: str, stage_uids: Sequence[str]) -> list[str]:
    """Return the directory of each stage of the pipeline that Spark saved at `path`."""
    digit_count = len(str(len(stage_uids)))
    return [f"{path}/stages/{index:0{digit_count}}_{uid}" for index, uid in enumerate(stage_uids)]


def get_foreign_stage_path(path: str, metadata: dict[str, Any], index: int) -> str:
    """Return the directory of the third-party stage at `index` in the model at `path`."""
    return f"{path}/{metadata['data']}/stage-{index}"


@contextmanager
def convert_read_errors(path: str) -> Iterator[None]:
    """Raise any failure in the block as an `InputError` that names `path`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a corrupt file can raise from Spark, `json` or any stage constructor
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"The model at '{path}' is damaged or unreadable ({type(error).__name__}: {reason}). "
            "Copy its whole directory again, or save it again."
        ) from error
