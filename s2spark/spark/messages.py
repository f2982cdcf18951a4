"""Encode partial aggregates as DataFrame rows, and decode them.

Partial aggregates are pickled and split into small rows, because Spark 3 limits an Arrow batch only by its row count
and Spark Connect limits the size of a message.
"""

from __future__ import annotations

import io
import itertools
import json
import pickle
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext

from s2spark.exceptions import InputError

PartialKey = str | int | None | tuple["PartialKey", ...]
Partials = Iterable[tuple[PartialKey, Any]]

# Each row contains one chunk of a pickled partial aggregate, at byte offset `start`. `sender` and `sequence`
# identify the partial aggregate.
MESSAGE_SCHEMA = (
    "key string, sender int, sequence long, checksum long, checksum_sum long, "
    "length long, start long, bytes binary"
)
ROW_BYTES = 2**13
_BATCH_BYTES = 2**23
# Reserved keys. They are invalid JSON, so they cannot collide with a JSON-encoded key.
MANIFEST, ROW_COUNT = "manifest", "row count"


class RowsChangedError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "The DataFrame returned different rows when it was read again, for another pass or after a lost executor. "
            "Write it to a table or to Parquet first, and use that."
        )


def decode_key(encoded_key: str) -> PartialKey:
    def restore_tuples(value: Any) -> PartialKey:
        return tuple(map(restore_tuples, value)) if isinstance(value, list) else value

    return restore_tuples(json.loads(encoded_key))


@dataclass
class Message:
    """A decoded partial aggregate. `checksum_sum` is the sum of the checksums of the partials merged into it."""

    key: str  # the partial's key, encoded as JSON
    sender: int
    sequence: int
    checksum_sum: int
    partial: Any


@dataclass(frozen=True)
class Codec:
    """Converts partial aggregates to rows and back.

    A class is pickled as its index in `classes`: an executor cannot import it by name, and a copy by value would
    overwrite the methods of the driver's class.
    """

    classes: tuple[type, ...]

    def pack(
        self, key: str, sequence: int, partial: Any, checksum_sum: int | None = None
    ) -> Generator[pa.RecordBatch, None, int]:
        """Yield the rows that encode `partial`. Return `checksum_sum`, which defaults to the checksum of `partial`."""
        payload = self.serialize(partial)
        checksum = 1 + zlib.crc32(payload)  # add 1, because `Counter` addition drops zero values
        checksum_sum = checksum if checksum_sum is None else checksum_sum
        header = [
            key,
            pa.scalar(get_partition_id(), pa.int32()),
            sequence,
            checksum,
            checksum_sum,
            len(payload),
        ]
        for start in range(0, len(payload), _BATCH_BYTES):
            # Copy the slice, because a view would retain the entire payload in memory.
            chunk = payload[start : start + _BATCH_BYTES].to_pybytes()
            offsets = np.append(np.arange(0, len(chunk), ROW_BYTES), len(chunk)).astype(np.int32)
            row_count = len(offsets) - 1
            row_payloads = pa.Array.from_buffers(
                pa.binary(), row_count, [None, *map(pa.py_buffer, (offsets, chunk))]
            )
            yield pa.record_batch(
                [
                    *(pa.repeat(value, row_count) for value in header),
                    start + offsets[:-1].astype(np.int64),
                    row_payloads,
                ],
                names=[field.split()[0] for field in MESSAGE_SCHEMA.split(", ")],
            )
        return checksum_sum

    def unpack(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Message]:
        """Yield each message once all its rows have arrived. Raise `RowsChangedError` if any stays incomplete."""
        buffers: dict[tuple[Any, ...], memoryview] = {}
        missing_bytes: dict[tuple[Any, ...], int] = {}
        rows = _join_contiguous_rows(batches)
        for key, sender, sequence, checksum, checksum_sum, length, start, row_payload in rows:
            if (message_id := (key, sender, sequence, checksum, length)) not in buffers:
                buffers[message_id], missing_bytes[message_id] = np.empty(length, np.uint8).data, length
            buffers[message_id][start : start + len(row_payload)] = row_payload
            missing_bytes[message_id] -= len(row_payload)
            if not missing_bytes[message_id]:
                yield Message(key, sender, sequence, checksum_sum, self.deserialize(buffers.pop(message_id)))
        if buffers:
            raise RowsChangedError

    def decode(self, batches: Iterable[pa.RecordBatch]) -> Partials:
        """Yield the (key, partial aggregate) pairs in the rows of `batches`, without the manifests."""
        return (
            (decode_key(message.key), message.partial)
            for message in self.unpack(batches)
            if message.key != MANIFEST
        )

    def serialize(self, partial: Any) -> pa.Buffer:
        """Return the pickled `partial`. Large arrays are stored in the smallest exact dtype."""
        class_indices = {id(cls): index for index, cls in enumerate(self.classes)}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return class_indices.get(id(value))

            def reducer_override(self, value: Any) -> Any:
                downcast = _downcast_losslessly(value) if type(value) is np.ndarray else value
                return NotImplemented if downcast is value else (np.asarray, (downcast, value.dtype.str))

        stream = io.BytesIO()
        Pickler(stream, protocol=5).dump(partial)
        return pa.py_buffer(stream.getbuffer())

    def deserialize(self, payload: memoryview) -> Any:
        classes = self.classes

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> type:
                return classes[index]

        return Unpickler(pa.BufferReader(payload)).load()


def _join_contiguous_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[Any, ...]]:
    """Yield the fields of each row. Consecutive rows that continue one message are joined."""
    for batch in filter(len, batches):
        *header, starts, row_payloads = batch.columns
        row_payloads = row_payloads.cast(pa.large_binary())
        offsets = np.frombuffer(row_payloads.buffers()[1], np.int64)[row_payloads.offset :][: len(batch) + 1]
        is_boundary = np.diff(starts.to_numpy()) != np.diff(offsets)[:-1]
        for column in header:
            is_boundary |= pc.not_equal(column[1:], column[:-1]).to_numpy(zero_copy_only=False)
        content = memoryview(row_payloads.buffers()[2]).cast("B")
        for start_index, end_index in itertools.pairwise(
            [0, *(np.flatnonzero(is_boundary) + 1).tolist(), len(batch)]
        ):
            yield (
                *(column[start_index].as_py() for column in (*header, starts)),
                content[offsets[start_index] : offsets[end_index]],
            )


def _downcast_losslessly(array: np.ndarray) -> np.ndarray:
    """Return `array` in the smallest dtype that is exact. Sparse counts and their indices shrink to a quarter."""
    if array.nbytes < ROW_BYTES or array.dtype.kind not in "if":
        return array
    with np.errstate(all="ignore"):
        for dtype in map(np.dtype, ("u1", "u2", "f4")):
            is_head_exact = (
                dtype.itemsize < array.itemsize and ((head := array.flat[:64]).astype(dtype) == head).all()
            )
            if is_head_exact and ((downcast := array.astype(dtype)).astype(array.dtype) == array).all():
                return downcast
    return array


def get_partition_id() -> int:
    """Return the partition index of the running task."""
    task = TaskContext.get()
    assert task is not None, "called outside a task"
    return task.partitionId()
