"""Read local text files in byte ranges that consist of whole lines, so that separate tasks can parse them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from s2spark.exceptions import InputError

CHUNK_BYTES = 2**20
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
# Arrow can neither read nor write Hadoop's framing format for these codecs.
HADOOP_CODECS = (".lz4", ".snappy", ".deflate")


@dataclass(frozen=True)
class FileSplit:
    """The lines of the file `path` that start at a byte offset in `offsets`. None selects the whole file."""

    path: Path
    offsets: range | None = None

    @property
    def is_file_start(self) -> bool:
        return self.offsets is None or self.offsets.start == 0

    @property
    def byte_count(self) -> int:
        """The size on disk, without the end of the last line."""
        return self.path.stat().st_size if self.offsets is None else len(self.offsets)

    def read_chunks(self) -> Iterator[bytes]:
        """Yield the bytes of the lines, decompressed."""
        try:
            if self.offsets is None:
                with pa.input_stream(self.path, CODECS.get(self.path.suffix.lower())) as stream:
                    yield from iter(partial(stream.read, CHUNK_BYTES), b"")
            else:
                with self.path.open("rb") as file:
                    yield from _read_line_range(file, self.offsets)
        except OSError as error:
            raise InputError(f"'{self.path}' cannot be read: {error}") from None


def split_files(paths: Sequence[Path], max_bytes: int) -> list[FileSplit]:
    """Return the splits of `paths` in order, each of at most `max_bytes` offsets. A compressed file is one split."""
    splits = []
    for path in paths:
        if path.suffix.lower() in CODECS:
            splits.append(FileSplit(path))
        else:
            offsets = range(path.stat().st_size)
            splits += [FileSplit(path, offsets[start : start + max_bytes]) for start in offsets[::max_bytes]]
    return splits


def partition_splits(splits: Sequence[FileSplit], partition_bytes: int) -> list[list[FileSplit]]:
    """Return runs of consecutive `splits` of about `partition_bytes` each. There is always at least one run."""
    partitions, start = defaultdict(list), 0
    for split in splits:
        byte_count = split.byte_count
        partitions[(start + byte_count // 2) // partition_bytes].append(split)
        start += byte_count
    return list(partitions.values()) or [[]]


def _read_line_range(file: BinaryIO, offsets: range) -> Iterator[bytes]:
    if offsets.start:
        # The line that includes the preceding byte belongs to an earlier split.
        file.seek(offsets.start - 1)
        while (chunk := file.readline(CHUNK_BYTES)) and not chunk.endswith(b"\n"):
            if file.tell() >= offsets.stop:
                return
    is_line_complete = True
    while file.tell() < offsets.stop and (chunk := file.read(min(CHUNK_BYTES, offsets.stop - file.tell()))):
        is_line_complete = chunk.endswith(b"\n")
        yield chunk
    while not is_line_complete and (chunk := file.readline(CHUNK_BYTES)):
        is_line_complete = chunk.endswith(b"\n")
        yield chunk
