"""Parse numbers that are formatted with a unit, thousands separators or full-width digits."""

from __future__ import annotations

import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from s2spark.table.text import map_distinct

# Full-width ASCII forms, the typographic minus and apostrophe, and the spaces used as digit group separators.
WIDTH_VARIANTS = "".join(map(chr, range(0xFF01, 0xFF5F))) + "\u2212\u2019\u3000\u00a0\u202f\u2009"
ASCII_CHARACTERS = "".join(map(chr, range(0x21, 0x7F))) + "-'    "
_TO_ASCII = str.maketrans(WIDTH_VARIANTS, ASCII_CHARACTERS)


def normalize_width(text: str) -> str:
    return text.translate(_TO_ASCII)


def normalize_widths(texts: pa.Array) -> pa.Array:
    """Return `normalize_width` of each string in `texts`."""
    return texts if pc.all(pc.string_is_ascii(texts)).as_py() else map_distinct(texts, normalize_width)


class NumberFormat(NamedTuple):
    """A column's decimal mark and unit. The other mark, a space or an apostrophe may group the digits."""

    decimal: str = "."
    prefix: str = ""
    suffix: str = ""

    @property
    def unit(self) -> str:
        return self.prefix + self.suffix

    @property
    def group_separators(self) -> str:
        return " '" + ("," if self.decimal == "." else ".")

    @property
    def digits_pattern(self) -> str:
        """A regular expression, for Python and RE2, of a number without its sign and unit."""
        separator = f"[{self.group_separators}]"
        grouped = f"[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{2,3}})*{separator}[0-9]{{3}}"
        return f"(?:{grouped}|[1-9][0-9]*|0)(?:[{self.decimal}][0-9]+)?(?:[eE][-+]?[0-9]+)?"

    def to_unformatted_text(self, texts: pa.Array, decimal: str) -> pa.Array:
        """Return `texts` as unformatted numbers with the mark `decimal`. Values in another format are unchanged."""
        prefix, suffix = re.escape(self.prefix), re.escape(self.suffix)
        pattern = rf"^\s*([-+]?){prefix} *([-+]?)({self.digits_pattern}) *{suffix}\s*$"
        normalized = normalize_widths(texts)
        unformatted = pc.replace_substring_regex(normalized, pattern, r"\1\2\3")
        unformatted = pc.replace_substring_regex(unformatted, f"[{self.group_separators}]", "")
        unformatted = pc.replace_substring(unformatted, self.decimal, decimal)
        return pc.if_else(pc.match_substring_regex(normalized, pattern), unformatted, texts)
