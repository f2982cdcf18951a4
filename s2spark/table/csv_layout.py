"""Infer a CSV file's separator, header and decimal mark from its first lines."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, starmap, zip_longest
from operator import gt, lt

from s2spark.exceptions import InputError, format_name_list
from s2spark.table.csv_parser import BOM
from s2spark.table.formulas import unescape_text
from s2spark.table.number_format import NumberFormat
from s2spark.table.number_inference import is_censored, match_quantity
from s2spark.table.parsing import Notation, normalize_name

_NUMBER = re.compile(r"\s*[-+]?\d+(?:([.,])\d+)?([eE][-+]?\d+)?\s*")
# Matches a number whose point cannot be a thousands separator.
_DECIMAL_POINT = re.compile(r"-?(0\.[0-9]+|[1-9][0-9]*\.([0-9]{1,2}|[0-9]{4,}))")
_TYPE_OR_UNIT = re.compile(
    r"(?i)[<(\[].*[>)\]]|(u?int(eger)?|float|double|real|num(eric|ber)?|decimal|continuous)\d*"
    r"|a\.?u\.?|abs(orbance)?|counts?|pp[mb]|[kcmµn]?[mglv]|°.|%|\w+/\w+"
)
_MAX_ANNOTATION_ROWS = 3
_MAX_LIST_VALUES = 10


@dataclass(frozen=True)
class Layout:
    """The first rows of a CSV file, split into fields and classified."""

    separator: str
    preamble: list[list[str]]  # the rows above the header
    header: list[str]
    data_rows: list[list[str]]
    is_padded: bool  # whether a space follows each separator
    match_count: int  # the number of expected column names present in `header`
    annotations: list[list[str]]  # the rows of units or types between the header and `data_rows`

    @classmethod
    def from_lines(
        cls, head: list[str], separators: str, expected: Sequence[str], notation: Notation
    ) -> Layout:
        """Return the layout of the lines `head`. The header is the row with the most `expected` column names."""
        text, expected_names = "\n".join(head).lstrip(BOM), set(map(normalize_name, expected))
        csv.field_size_limit(max(len(text), csv.field_size_limit()))
        rows_by_separator = {
            candidate: list(
                csv.reader(io.StringIO(text), delimiter=candidate, skipinitialspace=candidate != " ")
            )
            for candidate in separators
        }

        def score_header(row: list[str], index: int) -> tuple[int, int]:
            matches = len(expected_names.intersection(normalize_name(unescape_text(field)) for field in row))
            return matches, len(row) if matches or index == 0 else 0

        (separator, index), best_score = (separators[0], 0), (0, 0)
        for candidate, rows in rows_by_separator.items():
            for row_index, row in enumerate(rows):
                # `score_header` is slow, so a row is scored only if its upper bound `max_score` exceeds `best_score`.
                max_score = min(len(row), len(expected_names)), len(row)
                if max_score > best_score and (score := score_header(row, row_index)) > best_score:
                    (separator, index), best_score = (candidate, row_index), score
        rows = rows_by_separator[separator]
        raw_header = next(islice(csv.reader(io.StringIO(text), delimiter=separator), index, None), [])
        is_padded = len(raw_header) > 1 and raw_header[1].startswith(" ")
        data_rows = rows[index + 1 :]
        annotation_count = _count_annotation_rows(data_rows, notation)
        return cls(
            separator,
            rows[:index],
            rows[index],
            data_rows[annotation_count:],
            is_padded,
            best_score[0],
            data_rows[:annotation_count],
        )

    @property
    def names(self) -> list[str]:
        return list(map(unescape_text, self.header))

    @property
    def column_count(self) -> int:
        """The number of columns, without the empty ones that result from a separator at the end of each line."""
        rows = [self.header, *self.data_rows]
        candidate_counts = range(len(self.header), 0, -1)
        return next(
            (
                column_count
                for column_count in candidate_counts
                if any(field.strip() for row in rows for field in row[column_count - 1 : column_count])
            ),
            0,
        )

    @property
    def has_numeric_header(self) -> bool:
        return bool(_parse_numbers(self.header))

    def has_transposed_header(self, expected: Sequence[str]) -> bool:
        """Return whether the header is the label row of a transposed table, with one sample per column.

        `protein,1100,1102` and `protein,12.1,9.8` differ only in their context, so two of three tests must agree.
        """
        first_field, *other_fields = self.header[: self.column_count] or [""]
        has_label_values = len(other_fields) > 1 and (
            _parse_numbers(other_fields) or len(set(other_fields)) <= len(other_fields) / 2
        )
        if not (
            has_label_values
            and self.match_count == 1
            and normalize_name(first_field) in map(normalize_name, expected)
        ):
            return False
        has_sample_names_above = any(sum(map(bool, row)) >= len(other_fields) for row in self.preamble)
        has_wavelengths_below = _is_monotonic([row[0] for row in self.data_rows if any(row)])
        return sum([has_sample_names_above, has_wavelengths_below, not _is_monotonic(other_fields)]) >= 2

    def infer_decimal_mark(self, display_name: str) -> str | None:
        """Return the decimal mark of the first rows, or None. A later value with another mark is non-numeric."""
        fields = dict.fromkeys(field for row in self.data_rows for field in row)
        if self.separator == "," and any(map(_DECIMAL_POINT.fullmatch, fields)):
            return "."
        matches = map(match_quantity, fields)
        digit_texts = [
            match["digits"] for match in matches if match and not (match["prefix"] or match["suffix"])
        ]
        valid_texts = {
            mark: set(filter(re.compile(NumberFormat(mark).digits_pattern).fullmatch, digit_texts))
            for mark in ".,"
        }
        point_texts, comma_texts = valid_texts["."] - valid_texts[","], valid_texts[","] - valid_texts["."]
        if self.separator == ",":  # a few values such as "1,2" may be lists, not decimals
            is_comma = not point_texts and (
                len(comma_texts) > _MAX_LIST_VALUES or any({*".,"} <= {*text} for text in comma_texts)
            )
            return "," if is_comma else "." if point_texts else None
        if point_texts or comma_texts:
            return "," if len(comma_texts) > len(point_texts) else "."
        for text in digit_texts:
            if text in valid_texts["."] and (mark := text[-4:-3]) in (
                [",", "."] if self.separator == ";" else [","]
            ):
                raise InputError(
                    f"{display_name}: '{text}' could have a decimal or a thousands mark. "
                    f"Pass --decimal {mark} or --thousands {mark}"
                )
        return None


def _count_annotation_rows(rows: list[list[str]], notation: Notation) -> int:
    """Return the count of leading `rows` with units or type names: no number, and text in the numeric columns."""
    first_data_index = next((index for index, row in enumerate(rows) if any(map(match_quantity, row))), 0)
    if not 0 < first_data_index <= _MAX_ANNOTATION_ROWS:
        return 0
    numeric_indices = []
    for index, column in enumerate(zip_longest(*rows[first_data_index:], fillvalue="")):
        values = [text for text in column if not notation.is_missing_text(text.strip())]
        if 2 * sum(bool(match_quantity(text)) for text in values) > len(values):
            numeric_indices.append(index)
    annotation_count = 0
    for row in rows[:first_data_index]:
        texts = [row[index].strip() for index in numeric_indices if index < len(row)]
        texts = [text for text in texts if not notation.is_missing_text(text)]
        if not texts or any(map(is_censored, texts)):
            break
        if len(set(texts)) == 1 and not _TYPE_OR_UNIT.fullmatch(texts[0]):
            if len(texts) == 1:
                break
            raise InputError(
                f"The row {format_name_list(row)} under the header has text in the numeric columns. If "
                "it contains units or "
                f"types, delete it. If {texts[0]!r} denotes a missing value, pass --missing={texts[0]!r}."
            )
        annotation_count += 1
    return annotation_count


def _parse_numbers(fields: Sequence[str]) -> list[float]:
    """Return the non-empty `fields` as floats, or an empty list unless all are numeric."""
    non_empty_fields = list(filter(None, fields))
    if not all(map(_NUMBER.fullmatch, non_empty_fields)):
        return []
    return [float(field.replace(",", ".")) for field in non_empty_fields]


def _is_monotonic(fields: Sequence[str]) -> bool:
    """Return whether `fields` are strictly monotonic numbers, as wavelengths are."""
    pairs = list(pairwise(_parse_numbers(fields)))
    return not fields or (bool(pairs) and (all(starmap(lt, pairs)) or all(starmap(gt, pairs))))
