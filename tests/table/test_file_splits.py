"""Byte ranges of text files, and their division among tasks."""

import gzip

import numpy as np

from s2spark.table.file_splits import FileSplit, partition_splits, split_files


def test_splits_partition_a_file_into_whole_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("s2spark.table.file_splits.CHUNK_BYTES", 3)
    rng, path = np.random.default_rng(0), tmp_path / "in.csv"
    for _ in range(200):
        path.write_bytes(content := bytes(rng.choice(list(b"abcd\r\n"), rng.integers(40)).tolist()))
        splits = split_files([path], max_bytes=int(rng.integers(1, 12)))
        texts = [text for split in splits if (text := b"".join(split.read_chunks()))]
        assert b"".join(texts) == content
        assert all(text.endswith(b"\n") for text in texts[:-1])
        assert [split.is_file_start for split in splits] == [index == 0 for index in range(len(splits))]


def test_partitions_have_similar_byte_counts_and_keep_the_order(tmp_path):
    paths = [tmp_path / f"{index}.csv" for index in range(11)]
    for path, byte_count in zip(paths, [10] * 10 + [300], strict=True):
        path.write_bytes(b"\n" * byte_count)
    splits = split_files(paths, max_bytes=100)
    partitions = partition_splits(splits, partition_bytes=100)
    assert [sum(split.byte_count for split in partition) for partition in partitions] == [100] * 4
    assert [split for partition in partitions for split in partition] == splits
    assert partition_splits([], partition_bytes=100) == [[]]


def test_compressed_file_is_one_split(tmp_path):
    (path := tmp_path / "in.csv.gz").write_bytes(gzip.compress(b"a\nb\n"))
    assert split_files([path], max_bytes=1) == [FileSplit(path)]
    assert b"".join(FileSplit(path).read_chunks()) == b"a\nb\n"
