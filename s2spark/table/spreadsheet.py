"""Convert a sheet of an .xlsx workbook to CSV, so that both get the same layout inference."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from itertools import chain
from typing import Any

from s2spark.exceptions import InputError, format_name_list
from s2spark.table.csv_layout import Layout
from s2spark.table.csv_reader import HEAD_LINE_COUNT
from s2spark.table.parsing import normalize_name

Sheet = list[list[Any]]


def read_sheet(content: bytes, display_name: str, expected: Sequence[str], sheet_name: str | None) -> Sheet:
    """Return the cells of one sheet of the workbook `content`.

    Without `sheet_name`, it is the visible sheet with the most `expected` column names.
    """
    try:
        from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum
    except ImportError:
        raise InputError(f"{display_name} needs the excel extra. Run: pip install python-calamine") from None
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        if sheet_name and sheet_name not in workbook.sheet_names:
            raise InputError(
                f"{display_name} has no sheet {sheet_name!r}. It has {format_name_list(workbook.sheet_names, 12)}."
            )
        visible_names = [
            sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible
        ]
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False)
            for name in ([sheet_name] if sheet_name else visible_names)
        }
    except CalamineError as error:
        raise InputError(f"{display_name} cannot be read as an .xlsx workbook: {error}") from None

    expected_names = set(map(normalize_name, expected))
    match_counts = {}
    for name, sheet in sheets.items():
        if cells := set(map(_format_cell, chain(*sheet.to_python(nrows=HEAD_LINE_COUNT)))):
            match_counts[name] = len(expected_names.intersection(map(normalize_name, cells)))
    names = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    if len(names) > 1:
        raise InputError(
            f"{display_name} has the sheets {format_name_list(names)}. "
            f"Select one, as in --read-option {f'sheet={names[0]}'!r}."
        )
    return sheets[names[0]].to_python() if names else []


def infer_decimal_mark(sheet: Sheet, display_name: str) -> str | None:
    """Return the decimal mark of the numbers that the first rows of `sheet` store as text, or None."""
    texts = [[cell for cell in row if isinstance(cell, str)] for row in sheet[:HEAD_LINE_COUNT]]
    return Layout(",", [], [], texts, False, 0, []).infer_decimal_mark(display_name)


def convert_to_csv(sheet: Sheet, decimal: str) -> bytes:
    """Return `sheet` as comma-separated UTF-8, with numeric cells at full precision and with the mark `decimal`."""
    text = io.StringIO()
    csv.writer(text).writerows((_format_cell(cell, decimal) for cell in row) for row in sheet)
    return text.getvalue().encode()


def _format_cell(value: Any, decimal: str = ".") -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return repr(value).removesuffix(".0").replace(".", decimal) if isinstance(value, float) else str(value)
