"""Parse the bytes of a CSV file into Arrow batches, in a Spark task or in the calling process.

Every value is read as a string, so that type inference loses no information.
"""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, InvalidRow, ParseOptions, ReadOptions, read_csv

from s2spark.exceptions import InputError
from s2spark.table.formulas import ESCAPE_PATTERN, unescape_values
from s2spark.table.text import get_data_buffer, to_mask

BOM = "\ufeff"
_QUOTED_CONTENT = '(?:[^"]|"")*'  # matches the content of a quoted field
_CONTEXT_BYTES = 15
_MAX_BATCH_ROWS = 2**14  # limits memory, because one-hot encoding can greatly expand a row
_MAX_FIELD_LINES = 10_000  # a quoted field that spans more lines is treated as unterminated
_ASCII_SEPARATOR = "\x1f"  # substitute for multibyte separators, which Arrow does not support
# The batch size grows with the column count, to amortize the per-column overhead of Arrow calls.
_BATCH_BYTES_PER_COLUMN, _BATCH_BYTE_BOUNDS = 2**14, (2**22, 2**26)


def decode_lines(chunks: Iterable[bytes], encoding: str, display_name: str) -> Iterator[pa.Array]:
    """Yield the lines of the file that consists of `chunks`, as string arrays, without a BOM or line ends."""
    byte_decoder = codecs.getincrementaldecoder(encoding)()
    decoder, pending, is_start = io.IncrementalNewlineDecoder(byte_decoder, translate=True), "", True
    try:
        for chunk in chunks:
            text, line_end, pending = (pending + decoder.decode(chunk)).rpartition("\n")
            if line_end:
                yield _split_lines(text.removeprefix(BOM) if is_start else text)
                is_start = False
        if text := pending + decoder.decode(b"", final=True):
            yield _split_lines(text.removeprefix(BOM).removesuffix("\n"))
    except UnicodeError as error:
        start, data = getattr(error, "start", 0), getattr(error, "object", b"")
        context = data[max(0, start - _CONTEXT_BYTES) : start + _CONTEXT_BYTES].decode(encoding, "replace")
        raise InputError(
            f"{display_name} is not {encoding.upper()} text, near {context!r}. "
            "Pass --encoding, such as windows-1252 or UTF-16, or --input-format if it is not CSV."
        ) from None


def get_code_unit_bytes(encoding: str) -> int:
    """Return the size of a code unit in bytes. Only if it is 1 is every byte 0x0A a line feed."""
    return {"utf-16": 2, "utf-32": 4}.get(encoding[:6], 1)


def _split_lines(text: str) -> pa.Array:
    return pc.split_pattern(pa.array([text], pa.string()), "\n").flatten()


@dataclass(frozen=True)
class CsvParser:
    """Converts lines to rows. A Spark task may start anywhere in a file, so the header is matched by content."""

    display_name: str
    separator: str
    is_padded: bool  # whether a space follows each separator
    names: Sequence[str]  # column names, excluding empty columns created by trailing separators
    header: Sequence[str]
    preamble: Sequence[Sequence[str]]  # the rows above the header
    annotations: Sequence[Sequence[str]]  # the rows of units or types under the header
    # If True, the header is identified by position (first line), because a numeric header may equal a data row.
    has_positional_header: bool
    keeps_empty_rows: bool

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(name, pa.string()) for name in self.names])

    @property
    def open_quote_pattern(self) -> str:
        """A regular expression, for RE2, of a line that ends inside a quoted field."""
        separator, quote = re.escape(self.separator), ' *"' if self.is_padded else '"'
        start = f' *[^ "{separator}]' if self.is_padded else f'[^"{separator}]'
        field = f'(?:{quote}{_QUOTED_CONTENT}"(?:[^"{separator}][^{separator}]*)?|{start}[^{separator}]*| *)'
        return f"^(?:{field}{separator})*{quote}{_QUOTED_CONTENT}$"

    def count_open_quotes(self, encoding: str, chunks: Iterable[bytes]) -> Counter[str]:
        """Return the count of lines that end inside a quoted field, under the key "open"."""
        line_arrays = decode_lines(chunks, encoding, self.display_name)
        return Counter(open=sum(int(self._find_open_quotes(lines).sum()) for lines in line_arrays))

    def parse_chunks(
        self, chunks: Iterable[bytes], encoding: str, is_file_start: bool = True
    ) -> Iterator[pa.RecordBatch]:
        """Yield the data rows in `chunks`, which form whole lines of one file. Raise on a wrong field count."""
        line_arrays = decode_lines(chunks, encoding, self.display_name)
        skips_first_row = self.has_positional_header and is_file_start
        for records in self._join_quoted_lines(self._coalesce_lines(line_arrays)):
            records = records.filter(pc.not_equal(pc.utf8_ltrim(records, " "), ""))
            if skips_first_row and len(records):
                records, skips_first_row = records[1:], False
            if len(records := self._select_data_records(records)):
                batch = self._parse_records(records)
                yield from (
                    batch.slice(start, _MAX_BATCH_ROWS) for start in range(0, len(batch), _MAX_BATCH_ROWS)
                )

    def _coalesce_lines(self, line_arrays: Iterable[pa.Array]) -> Iterator[pa.Array]:
        min_bytes = np.clip(_BATCH_BYTES_PER_COLUMN * len(self.names), *_BATCH_BYTE_BOUNDS)
        pending, byte_count = [], 0
        for lines in line_arrays:
            pending.append(lines)
            if (byte_count := byte_count + lines.nbytes) >= min_bytes:
                yield pa.concat_arrays(pending)
                pending, byte_count = [], 0
        if pending:
            yield pa.concat_arrays(pending)

    def _join_quoted_lines(self, line_arrays: Iterable[pa.Array]) -> Iterator[pa.Array]:
        """Yield records: lines, joined where a quoted field has a line break."""
        pending = pa.array([], pa.string())
        for lines in line_arrays:
            records, pending = self._split_records(pa.concat_arrays([pending, lines]), is_last=False)
            yield records
        if len(pending):
            yield self._split_records(pending, is_last=True)[0]

    def _split_records(self, lines: pa.Array, is_last: bool) -> tuple[pa.Array, pa.Array]:
        """Return the complete records of `lines`, and the lines of a record that later lines may complete.

        A quote that no later line closes at the end of a field is closed at the end of its own line.
        """
        if not (is_open := self._find_open_quotes(lines)).any():
            return lines, lines[:0]
        # Prepend an opening quote to parse each line as the continuation of a quoted field.
        continued_lines = pc.binary_join_element_wise('"', lines, "")
        is_inside = to_mask(pc.match_substring_regex(lines, f"^{_QUOTED_CONTENT}$"))
        closes_quote = to_mask(
            pc.match_substring_regex(lines, f'^{_QUOTED_CONTENT}" *({re.escape(self.separator)}|$)')
        )
        continues_field = is_inside | (closes_quote & self._find_open_quotes(continued_lines))
        end_indices = np.append(np.flatnonzero(~continues_field), len(lines))
        texts, records, start = lines.to_pylist(), [], 0
        while start < len(texts):
            end = end_indices[end_indices.searchsorted(start, "right")] if is_open[start] else start
            is_within_limit = end - start <= _MAX_FIELD_LINES
            if end == len(texts) and is_within_limit and not is_last:
                break
            if is_open[start] and not (is_within_limit and end < len(texts) and closes_quote[end]):
                texts[start], end = f'{texts[start]}"', start
            records.append("\n".join(texts[start : end + 1]))
            start = end + 1
        return pa.array(records, pa.string()), lines[start:]

    def _find_open_quotes(self, lines: pa.Array) -> np.ndarray:
        """Return a mask of the `lines` that end inside a quoted field."""
        if b'"' not in get_data_buffer(lines).to_pybytes():
            return np.zeros(len(lines), bool)
        return to_mask(pc.match_substring_regex(lines, self.open_quote_pattern))

    def _select_data_records(self, records: pa.Array) -> pa.Array:
        """Return `records` without the header, the preamble and the annotations, wherever they recur.

        Empty rows are dropped or, with `keeps_empty_rows`, padded to the header's field count.
        """
        header = () if self.has_positional_header else self._build_row_key(self.header)
        skipped_rows = [*self.preamble, *self.annotations, *([self.header] if header else [])]
        skipped_keys = set(map(self._build_row_key, skipped_rows))
        # Only records whose first non-empty field matches `start_keys` are split in Python.
        starts = [*map(self.separator.join, skipped_rows), *(self.header if header else [])]
        start_keys = self._build_start_keys(pa.array(starts, pa.string()))
        keys = self._build_start_keys(records)
        is_empty = to_mask(pc.equal(pc.utf8_ltrim(records, self._padding_characters), ""))
        is_kept = ~is_empty | self.keeps_empty_rows
        for index in np.flatnonzero(to_mask(pc.is_in(keys, start_keys)) & ~is_empty):
            key = self._build_row_key(self._split_record(records[index].as_py()))
            if key == header:  # drop empty preamble rows, even if `keeps_empty_rows` is set
                preamble = slice(max(0, index - len(self.preamble)), index)
                is_kept[preamble] &= ~is_empty[preamble]
            if key in skipped_keys:
                is_kept[index] = False
            elif sorted(key) == sorted(header):
                raise InputError(
                    f"The files of {self.display_name} have their columns in different orders. Reorder them."
                )
        if is_empty.any():
            records = pc.if_else(is_empty, '""' + self.separator * (len(self.header) - 1), records)
        return records if is_kept.all() else records.filter(pa.array(is_kept))

    @property
    def _padding_characters(self) -> str:
        return f'{BOM}" \t\n{self.separator}'

    def _build_start_keys(self, records: pa.Array) -> pa.Array:
        """Return each record's first non-empty field, normalized at least as much as by `_build_row_key`."""
        fields = pc.split_pattern(
            pc.utf8_ltrim(records, self._padding_characters), self.separator, max_splits=1
        )
        first_fields = pc.replace_substring_regex(pc.list_element(fields, 0), rf'[.]0+\b|[\s"{BOM}]', "")
        return pc.utf8_lower(first_fields)

    def _build_row_key(self, fields: Iterable[str]) -> tuple[str, ...]:
        """Return the non-empty `fields` in lower case, without whitespace, quotes or a zero fraction."""
        keys = (re.sub(rf'(?<=[0-9])[.]0+\b|[\s"{BOM}]', "", field).lower() for field in fields)
        return tuple(filter(None, keys))

    def _split_record(self, record: str) -> list[str]:
        csv.field_size_limit(max(len(record), csv.field_size_limit()))
        return next(csv.reader([record], delimiter=self.separator, skipinitialspace=self.separator != " "))

    def _parse_records(self, records: pa.Array) -> pa.RecordBatch:
        delimiter, canonical = self.separator if self.separator.isascii() else _ASCII_SEPARATOR, records
        if self.is_padded or delimiter != self.separator:
            separator, padding = re.escape(self.separator), " *" if self.is_padded else ""
            # Each match consumes a following quoted field, so that separators inside quotes are not replaced.
            canonical = pc.replace_substring_regex(
                pc.binary_join_element_wise(self.separator, records, ""),
                f'{separator}{padding}("{_QUOTED_CONTENT}")?',
                rf"{delimiter}\1",
            )
            canonical = pc.utf8_replace_slice(canonical, 0, 1, "")
        content = get_data_buffer(pc.binary_join_element_wise(canonical, "", "\n"))
        names, invalid_rows = list(map(str, range(len(self.header)))), []

        def record_invalid_row(row: InvalidRow) -> str:
            invalid_rows.append(row.text)
            return "skip"

        columns = read_csv(
            pa.BufferReader(content),
            ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                invalid_row_handler=record_invalid_row,
            ),
            ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        ).columns
        columns = [column.combine_chunks() for column in columns]
        columns, extra_columns = columns[: len(self.names)], columns[len(self.names) :]
        for column in extra_columns:
            if not invalid_rows:  # a skipped row would misalign `column` and `records`
                invalid_rows += records.filter(column.is_valid())[:1].to_pylist()
        if invalid_rows:
            raise InputError(
                f"The row '{invalid_rows[0].replace(delimiter, self.separator)[:60]}' of {self.display_name} "
                f"does not have the header's {len(self.names)} cells. Correct or delete it, "
                f"put quotes around cells that contain {self.separator!r}, or pass --separator."
            )
        if pc.any(pc.match_substring_regex(records, ESCAPE_PATTERN)).as_py():
            columns = list(map(unescape_values, columns))
        return pa.record_batch(columns, names=self.names)
