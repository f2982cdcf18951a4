"""Escape text that a spreadsheet would evaluate as a formula with a leading apostrophe, and unescape it."""

from __future__ import annotations

import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from s2spark.table.text import map_distinct

FORMULA_CHARACTERS = "=+-@\t\r"
_FORMULA_START = f"[{re.escape(FORMULA_CHARACTERS)}]"
# Matches a signed number with an optional unit, such as -20°C. Such values are not escaped, because they
# contain no operator or parenthesis.
_SIGNED_NUMBER = "[-+]([0-9., \u00a0\u202f]*([eE][-+]?[0-9]+)?|[0-9][0-9A-Za-z_., °µ%]*)$"
# Formulas with leading apostrophes also match, so that unescaping is the exact inverse of escaping.
FORMULA_PATTERN = f"(?='*(?!{_SIGNED_NUMBER}){_FORMULA_START})"
ESCAPE_PATTERN = f"'{_FORMULA_START}"  # matches in every line that contains an escaped value


def escape_text(text: str) -> str:
    return re.sub(f"^{FORMULA_PATTERN}", "'", text)


def unescape_text(text: str) -> str:
    return re.sub(f"^'{FORMULA_PATTERN}", "", text)


def escape_values(texts: pa.Array) -> pa.Array:
    """Return `escape_text` of each string in `texts`."""
    may_be_formula = pc.match_substring_regex(texts, f"^'*{_FORMULA_START}")
    if pc.any(may_be_formula).as_py():  # exclude signed numbers in Arrow to avoid per-value Python calls
        may_be_formula = pc.and_not(may_be_formula, pc.match_substring_regex(texts, f"^{_SIGNED_NUMBER}"))
    return _convert_where(texts, may_be_formula, escape_text)


def unescape_values(texts: pa.Array) -> pa.Array:
    """Return `unescape_text` of each string in `texts`."""
    return _convert_where(texts, pc.starts_with(texts, "'"), unescape_text)


def _convert_where(texts: pa.Array, mask: pa.Array, convert: Callable[[str], str]) -> pa.Array:
    if not pc.any(mask).as_py():
        return texts
    return pc.replace_with_mask(texts, mask, map_distinct(texts.filter(mask), convert))
