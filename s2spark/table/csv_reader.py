"""Infer the layout of CSV files from their first lines, validate it, and build their parser."""

from __future__ import annotations

import codecs
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import pyarrow.compute as pc

from s2spark.exceptions import InputError, format_count, format_name_list
from s2spark.table.csv_layout import Layout
from s2spark.table.csv_parser import BOM, CsvParser, decode_lines
from s2spark.table.parsing import normalize_categories, normalize_name, normalize_text
from s2spark.table.source import BatchSource, ReadOptions, Table

HEAD_LINE_COUNT = 100
_SEPARATORS = ",;\t|"


class TextFiles(ABC):
    """The bytes of one or more text files, which this process or Spark reads."""

    paths: Sequence[str]

    @abstractmethod
    def read_head(self, encoding: str) -> Iterable[bytes]:
        """Return chunks with at least `HEAD_LINE_COUNT` non-blank lines of a file, if it has that many."""

    @abstractmethod
    def sum_counts(self, function: Callable[[Iterable[bytes]], Counter[str]], encoding: str) -> Counter[str]:
        """Return the sum of `function` over all the text. Each call gets chunks that form whole lines."""

    @abstractmethod
    def create_source(self, parser: CsvParser, encoding: str) -> BatchSource:
        """Return the rows of all the files."""


def open_csv_table(location: str, files: TextFiles, expected: Sequence[str], options: ReadOptions) -> Table:
    """Return the table in `files`, whose header is the row with the most `expected` column names."""
    display_name, encoding = f"'{location}'", options.encoding
    if encoding != "utf-8" and options.prefers_utf8 and _is_utf8(files, encoding):
        print(f"Read {display_name} as UTF-8 instead of {encoding}: it is valid UTF-8.")
        encoding = "utf-8"
    if not (head := read_head_lines(files, encoding, display_name)):
        raise InputError(f"{display_name} is empty.")
    layout = Layout.from_lines(head, options.separator or _SEPARATORS, expected, options.build_notation())
    _require_samples_in_rows(files, layout, expected, encoding, display_name)
    parser = CsvParser(
        display_name,
        layout.separator,
        layout.is_padded,
        _get_column_names(layout, display_name),
        layout.header,
        layout.preamble,
        layout.annotations,
        has_positional_header=layout.has_numeric_header and not layout.preamble and len(files.paths) == 1,
        keeps_empty_rows=options.keeps_empty_rows,
    )
    decimal = options.explicit_decimal or layout.infer_decimal_mark(display_name)
    if layout.preamble:
        print(f"Skipped {format_count(len(layout.preamble), 'line')} above the header of {display_name}.")
    for row in layout.annotations:
        print(
            f"Skipped the row of units or types under the header of {display_name}: {format_name_list(row)}."
        )
    return Table(
        location,
        files.create_source(parser, encoding),
        dict.fromkeys(parser.names, "string"),
        options.build_notation(decimal),
        bool(decimal),
        layout.separator,
        layout.names,
        files.paths,
    )


def read_head_lines(files: TextFiles, encoding: str, display_name: str) -> list[str]:
    """Return the first `HEAD_LINE_COUNT` non-blank lines of `files`."""
    line_arrays = decode_lines(files.read_head(encoding), encoding, display_name)
    lines: Iterator[str] = (line.as_py() for array in line_arrays for line in array)
    return list(islice((line for line in lines if line.strip(f"{BOM} ")), HEAD_LINE_COUNT))


def _is_utf8(files: TextFiles, encoding: str) -> bool:
    """Return whether `files` are valid UTF-8 that `encoding` would decode differently."""

    def count_chunks(chunks: Iterable[bytes]) -> Counter[str]:
        try:
            texts = codecs.iterdecode(chunks, "utf-8")
            return Counter(
                "invalid" if "\0" in text else "ascii" if text.isascii() else "other" for text in texts
            )
        except UnicodeDecodeError:
            return Counter(invalid=1)

    chunk_counts = files.sum_counts(count_chunks, "utf-8")
    return not chunk_counts["invalid"] and (chunk_counts["other"] > 0 or encoding.startswith("utf-"))


def _require_samples_in_rows(
    files: TextFiles, layout: Layout, expected: Sequence[str], encoding: str, display_name: str
) -> None:
    """Raise if the table is transposed. The files are scanned only if the header lacks most `expected` names."""
    names, separator = set(map(normalize_name, expected)), layout.separator

    def count_names(chunks: Iterable[bytes]) -> Counter[str]:
        name_counts: Counter[str] = Counter()
        for lines in decode_lines(chunks, encoding, display_name):
            first_fields = pc.list_element(pc.split_pattern(lines, separator, max_splits=1), 0)
            texts = normalize_categories(pc.utf8_lower(pc.utf8_trim(first_fields.unique(), '"')))
            name_counts.update(names.intersection(texts.to_pylist()))
        return name_counts

    if layout.has_transposed_header(expected) or (
        2 * layout.match_count <= len(names)
        and len(files.sum_counts(count_names, encoding)) > layout.match_count
    ):
        raise InputError(
            f"{display_name} seems to have one sample in each column, with names such as "
            f"{format_name_list(expected, 2)} down its first column. Transpose it, so that each sample is a row."
        )


def _get_column_names(layout: Layout, display_name: str) -> list[str]:
    names = [name.strip() or f"_c{index}" for index, name in enumerate(layout.names[: layout.column_count])]
    if duplicates := [name for name, count in Counter(map(normalize_text, names)).items() if count > 1]:
        raise InputError(
            f"{display_name} has several columns named {format_name_list(duplicates)}. "
            "The header must name each column once."
        )
    return names
