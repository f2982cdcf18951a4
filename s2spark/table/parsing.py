"""Parse a table's values as numeric, categorical or missing. Training and scoring share these rules."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from s2spark.core.arrays import Array
from s2spark.exceptions import InputError, format_name_list
from s2spark.model.domain_keys import INTEGER_WITH_ZERO_FRACTION, SPACE_CHARACTERS
from s2spark.table.number_format import NumberFormat, normalize_width, normalize_widths
from s2spark.table.text import Values, is_numeric_type, to_array, to_mask, to_text

MISSING = ("na", "n/a", "#n/a", "nan", "null", "?")
_FLOAT_LITERAL = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
_DECIMAL_LITERAL = re.compile(r"-?\d+(\.\d+)?")
_FRACTION = re.compile(r"\d+[.,]\d+(e[-+]?\d+)?")


@dataclass(frozen=True)
class Notation:
    """A file's number formats, and the strings that denote a missing value."""

    decimal: str = "."
    thousands: str = ""
    missing: tuple[str, ...] = MISSING
    # Maps each normalized column name to its number format.
    formats: Mapping[str, NumberFormat] = field(default_factory=dict)
    # Maps each normalized column name to its additional missing-value markers.
    column_missing: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def get_format(self, name: str) -> NumberFormat | None:
        return self.formats.get(normalize_name(name)) if self.formats else None

    def get_missing_texts(self, name: str = "") -> tuple[str, ...]:
        """Return the strings that denote a missing value in column `name`."""
        if not self.column_missing:
            return self.missing
        return (*self.missing, *self.column_missing.get(normalize_name(name), ()))

    def get_missing_numbers(self, name: str = "") -> list[float]:
        """Return the numbers, such as -999, that denote a missing value in column `name`."""
        return [float(text) for text in self.get_missing_texts(name) if _DECIMAL_LITERAL.fullmatch(text)]

    def to_unformatted_text(self, values: Values, name: str) -> pa.Array:
        """Return column `name` as strings, without the unit and the thousands separators of its format."""
        number_format = None if is_numeric_type(values.type) else self.get_format(name)
        texts = to_text(values)
        return number_format.to_unformatted_text(texts, self.decimal) if number_format else texts

    def parse_numbers(self, values: Values, name: str, *, strict: bool = False) -> Array:
        """Return column `name` as doubles, with NaN for missing and non-numeric values. The array may be read-only.

        With `strict`, a non-numeric value raises `InputError`.
        """
        if is_numeric_type(values.type):
            # Arrow's direct cast of a decimal is not correctly rounded.
            exact_values = values.cast(pa.string()) if pa.types.is_decimal(values.type) else to_array(values)
            numbers = exact_values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        else:
            texts = self.to_unformatted_text(values, name)
            numbers = self._parse_floats(texts)
            if strict and np.count_nonzero(is_unparsed := np.isnan(numbers)) > texts.null_count:
                unparsed = texts.filter(pa.array(is_unparsed))
                if len(invalid_texts := unparsed.filter(pa.array(~self.find_missing(unparsed, name)))):
                    raise InputError(
                        f"Column '{name[:60]}' holds '{invalid_texts[0].as_py()[:60]}', which is not a number."
                    )
        sentinels = self.get_missing_numbers(name)
        return np.where(np.isin(numbers, sentinels), np.nan, numbers) if sentinels else numbers

    def _parse_floats(self, texts: pa.Array) -> Array:
        if self.thousands:
            separator = r"[\t\p{Zs}]" if self.thousands.isspace() else re.escape(self.thousands)
            texts = pc.replace_substring_regex(texts, rf"\b{separator}(\d{{3}}(?:\b|[eE]))", r"\1")
        if self.decimal == ",":  # replace points with "_", so that values with a point fail to parse
            texts = pc.replace_substring(pc.replace_substring(texts, ".", "_"), ",", ".")
        try:
            numbers = texts.cast(pa.float64())
        except pa.ArrowInvalid:  # at least one value has surrounding whitespace or is non-numeric
            texts = pc.ascii_trim_whitespace(texts)
            is_number = pc.match_substring_regex(texts, _FLOAT_LITERAL)
            numbers = pc.if_else(is_number, texts, None).cast(pa.float64())
        return numbers.to_numpy(zero_copy_only=False)

    def find_missing(self, values: Values, name: str) -> Array:
        """Return a mask of the `values` of column `name` that are null, blank or a missing-value string."""
        if is_numeric_type(values.type):
            return np.isnan(self.parse_numbers(values, name))
        missing_texts = pc.utf8_lower(pa.array(["", None, *self.get_missing_texts(name)]))
        return to_mask(pc.is_in(pc.utf8_lower(normalize_categories(values)), missing_texts))

    def parse_number(self, text: str) -> float:
        """Return the numeric value of `text`, which must be valid in this notation."""
        return float(re.sub(r"\s", "", text).replace(self.thousands, "").replace(",", "."))

    def is_missing_text(self, text: str, name: str = "") -> bool:
        return not text or text.lower() in map(str.lower, self.get_missing_texts(name))


def normalize_categories(values: Values) -> pa.Array:
    """Return `values` as strings without outer whitespace, and with 3.0 as 3. Nulls stay null."""
    texts = pc.utf8_trim(pc.replace_substring_regex(to_text(values), f"[{SPACE_CHARACTERS}]", " "), " ")
    return pc.replace_substring_regex(texts, INTEGER_WITH_ZERO_FRACTION, r"\1")


def find_category_indices(values: Values, categories: Sequence[str]) -> Array:
    """Return the index in `categories` of each value, in any letter case, width and spelling, or -1."""
    encoded = to_text(values).dictionary_encode()
    # Primary spellings are listed first, so that they take precedence over alternative spellings.
    spellings = list(chain(*zip(*map(list_spellings, categories), strict=True)))

    def find_spellings(texts: pa.Array, known_spellings: Iterable[str]) -> pa.Array:
        lowered = (text and text.lower() for text in normalize_categories(texts).to_pylist())
        return pc.index_in(
            pa.array(lowered, pa.string()), pa.array(map(str.lower, known_spellings), pa.string())
        )

    indices = find_spellings(encoded.dictionary, spellings)
    if indices.null_count:
        normalized_indices = find_spellings(
            normalize_widths(encoded.dictionary), map(normalize_width, spellings)
        )
        indices = pc.coalesce(indices, normalized_indices)
    indices = indices.take(encoded.indices).fill_null(-1).to_numpy()
    return np.where(indices < 0, -1, indices % max(1, len(categories)))


def normalize_text(text: str) -> str:
    """Return `text` in lower case, with normalized character width and Unicode composition."""
    return normalize_width(unicodedata.normalize("NFC", text)).lower()


def list_spellings(text: str) -> list[str]:
    """Return the equivalent forms of a category: NFC, NFD, and without leading zeros or a formula escape."""
    unpadded = re.sub(r"^0+(?=\d+$)|^'(?=[-=+@])", "", text)
    return [*(unicodedata.normalize(form, text) for form in ("NFC", "NFD")), unpadded]


def normalize_name(name: str) -> str:
    """Return a column name with normalized case, whitespace and decimal numbers (1100.0 as 1100)."""
    name = " ".join(normalize_text(name).split())
    return _FRACTION.sub(lambda number: f"{float(number[0].replace(',', '.')):.12g}", name)


def get_sort_key(name: str) -> tuple[list[str | float], str]:
    """Return a key that orders names alphabetically, and the numbers in them by value: nm900 before nm1100."""
    parts = re.split(r"([0-9]+(?:[.,][0-9]+)?)", normalize_name(name))
    tokens = [float(part.replace(",", ".")) if index % 2 else part for index, part in enumerate(parts)]
    return tokens, normalize_text(name)


def match_names(names: Iterable[str], columns: Sequence[str]) -> dict[str, str]:
    """Return the matching column for each of `names` that has one. The most exact match takes precedence."""
    matches: dict[str, str] = {}
    for normalize in (str, normalize_text, normalize_name):
        if names := [name for name in names if name not in matches]:
            # Exclude matched columns, so that the name 1.1 does not also match the column 1.10.
            matched_columns = set(matches.values()) if normalize is normalize_name else ()
            columns_by_name = {
                normalize(column): column for column in columns if column not in matched_columns
            }
            matches |= {
                name: columns_by_name[normalize(name)] for name in names if normalize(name) in columns_by_name
            }
    return matches


def find_columns(names: Iterable[str], columns: Sequence[str], subject: str = "The table") -> list[str]:
    """Return the `columns` that match the distinct `names`, or raise an `InputError` that starts with `subject`."""
    names = list(dict.fromkeys(names))
    matches = match_names(names, columns)
    if missing_names := [name for name in names if name not in matches]:
        raise InputError(
            f"{subject} has no column {format_name_list(missing_names)}. It has {format_name_list(columns, 12)}."
        )
    return [matches[name] for name in names]
