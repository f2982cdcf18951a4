"""The HTML elements of the report: the page, figures and tables. All text is escaped in `build_tag`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from html import escape
from numbers import Integral, Real
from typing import Any

import pandas as pd

from s2spark.report import plots, text

MAX_VISIBLE_ROWS, MAX_TABLE_ROWS = 15, 500  # row limits without and with the collapsed rows
_MAX_NOWRAP_LENGTH, _MAX_CELL_LENGTH = 22, 200  # in characters
_STYLE = """
.s2spark{font:15px/1.5 system-ui,sans-serif;color:#1d2430;background:#fff;max-width:900px;margin:auto;padding:16px}
.s2spark h1{margin:8px 0}.s2spark h2{font-size:19px;margin:32px 0 2px}.s2spark p{margin:6px 0 10px}
.s2spark h1,.s2spark p{overflow-wrap:anywhere}.s2spark img{width:100%}.s2spark summary{cursor:pointer;margin:6px 0}
.s2spark .headline{font-size:18px;background:#eef4fb;border-left:4px solid #2f6fb3;padding:10px 14px}
.s2spark .table{overflow-x:auto;margin:10px 0}.s2spark table{border-collapse:collapse;font-size:14px}
.s2spark td,.s2spark th{padding:3px 9px;text-align:left;border-bottom:1px solid #e3e6ea;vertical-align:top}
.s2spark td{max-width:400px;overflow-wrap:break-word}.s2spark .bar{height:10px;margin-top:6px}
.s2spark section{margin-top:40px;border-top:2px solid #1d2430}.s2spark td:has(span){max-width:none}
.s2spark .short{white-space:nowrap}
.s2spark .number{text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums}
"""
Section = Iterator[str]  # each item is HTML markup or paragraph text


class Html(str):
    """A string that is already markup, and must not be escaped."""


def render_page(title: str, body: Sequence[Html]) -> str:
    content = build_tag("div", build_tag("h1", title), *body, css_class="s2spark")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"{build_tag('title', title)}<style>{_STYLE}</style>{content}</html>"
    )


def build_tag(name: str, *content: str, css_class: str = "") -> Html:
    """Return the element `name` around `content`, whose items are escaped unless they are `Html`."""
    inner = "".join(item if isinstance(item, Html) else escape(item) for item in content)
    return Html(f'<{name} class="{css_class}">{inner}</{name}>' if css_class else f"<{name}>{inner}</{name}>")


def render_figure(description: str, plot_function: Callable[..., None], *plot_arguments: Any) -> Html:
    """Return an image of the figure that `plot_function` draws, with the alternative text `description`."""
    return Html(
        f'<img alt="{escape(description)}" src="{plots.render_image(plot_function, *plot_arguments)}">'
    )


def render_bar(fraction: float) -> Html:
    """Return a horizontal bar for `fraction`, from −1 to 1. Its color shows the sign."""
    color = "#2f6fb3" if fraction > 0 else "#c23b3b"
    return Html(f'<div class="bar" style="width:{160 * abs(fraction):.0f}px;background:{color}"></div>')


def render_collapsible_table(table: pd.DataFrame, row_count: int, full_table_source: str) -> Section:
    """Yield the first rows of `table`, and further ones in a collapsed element.

    `full_table_source` is the Python expression that returns all `row_count` rows.
    """
    yield render_table(table[:MAX_VISIBLE_ROWS])
    if len(collapsed_rows := table[MAX_VISIBLE_ROWS:MAX_TABLE_ROWS]):
        title = f"{len(collapsed_rows):,} more"
        if row_count > MAX_TABLE_ROWS:
            title += f", of the {row_count:,} in {full_table_source}"
        yield build_tag("details", build_tag("summary", title), render_table(collapsed_rows))


def render_table(table: pd.DataFrame) -> Html:
    css_classes = [_get_column_class(column) for _, column in table.items()]
    rows = [
        build_tag(
            "tr",
            *(
                build_tag(tag, _format_cell(value), css_class=css_class)
                for value, css_class in zip(row, css_classes, strict=True)
            ),
        )
        for tag, row in [("th", table.columns), *(("td", row) for row in table.itertuples(False, None))]
    ]
    return build_tag("div", build_tag("table", *rows), css_class="table")


def _get_column_class(column: pd.Series) -> str:
    if column.dtype.kind in "if" or all(re.fullmatch(r"[\d.,%]*", str(value)) for value in column):
        return "number"
    return "short" if max(len(str(value)) for value in column) <= _MAX_NOWRAP_LENGTH else ""


def _format_cell(value: Any) -> str:
    if isinstance(value, Html):
        return value
    if pd.isna(value):
        return ""
    if isinstance(value, Real) and not isinstance(value, Integral):
        return text.format_number(float(value))
    return text.truncate_text(str(value), _MAX_CELL_LENGTH)
