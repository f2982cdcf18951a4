"""`s2spark export`: write a saved model as SQL or as a table of coefficients. It starts no JVM."""

from __future__ import annotations

import codecs
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from s2spark.cli.destination import PathDestination
from s2spark.exceptions import InputError
from s2spark.export.coefficients import CSV_HEADER, describe_coefficients, write_coefficients
from s2spark.export.sql import SQL_HEADER, describe_sql_limits
from s2spark.inference import load_model
from s2spark.persistence.paths import SCHEME, to_local_path

_OPTIONS_BY_FORMAT = {"sql": ("table", "dialect", "handle_invalid"), "csv": ("separator", "decimal")}
# Matches the header line of an exported file. Only files with this header may be overwritten.
_EXPORT_HEADER = re.compile(f"({re.escape(SQL_HEADER)}|{'.'.join(CSV_HEADER)})\r?\n")


def run_command(args: Namespace) -> None:
    format_name = _resolve_format(args)
    model = load_model(args.model, handleInvalid=args.handle_invalid)
    destination = None if args.output is None else _validate_output(args)
    # Without the byte order mark, Excel reads a CSV file in the system's code page.
    encoding = "utf-8-sig" if format_name == "csv" else "utf-8"
    with _open_output(destination, encoding) as file:
        if format_name == "sql":
            file.write(model.to_sql(table=args.table.removeprefix("table:"), dialect=args.dialect or "spark"))
            notes = describe_sql_limits(model)
        else:
            decimal = args.decimal or "."
            write_coefficients(model, file, args.separator or (";" if decimal == "," else ","), decimal)
            notes = describe_coefficients(model)
    for note in notes:
        print(note, file=sys.stdout if destination else sys.stderr)
    if destination:
        print(f"Wrote the {'query' if format_name == 'sql' else 'coefficients'} to '{args.output}'.")


def _resolve_format(args: Namespace) -> str:
    """Return the format that `--format` or the suffix of `--output` names, after checking its options."""
    format_name = args.format or Path(args.output or "").suffix.lower().removeprefix(".")
    if format_name not in _OPTIONS_BY_FORMAT:
        raise InputError("Pass --format sql or --format csv, or end --output in .sql or .csv.")
    for other_format, options in _OPTIONS_BY_FORMAT.items():
        for option in options:
            if other_format != format_name and getattr(args, option) is not None:
                raise InputError(f"--{option.replace('_', '-')} applies only to --format {other_format}.")
    if format_name == "sql" and args.table is None:
        raise InputError("--format sql needs --table, the name of the table that the query reads.")
    return format_name


def _validate_output(args: Namespace) -> PathDestination:
    """Return the destination `--output`, or raise `InputError` if writing it could destroy the user's data."""
    if SCHEME.match(args.output) and not args.output.startswith("file:"):
        raise InputError(f"--output must be a file on this machine; got '{args.output}'.")
    destination = PathDestination(None, args.output, args.overwrite, may_be_file=True)
    if (path := to_local_path(destination.path)).exists() and not _is_earlier_export(path):
        raise InputError(
            f"'{args.output}' exists and s2spark export did not write it, so not even --overwrite replaces it. "
            "Choose another path."
        )
    destination.check_writable([], [args.model])
    return destination


def _is_earlier_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        first_line = file.readline(1000).removeprefix(codecs.BOM_UTF8)
    return bool(_EXPORT_HEADER.fullmatch(first_line.decode(errors="replace")))


@contextmanager
def _open_output(destination: PathDestination | None, encoding: str) -> Iterator[TextIO]:
    """Yield a staging file, which becomes `destination` after the block, or else the standard output."""
    if destination is None:
        yield sys.stdout
        return
    with (
        destination.stage_output() as path,
        to_local_path(path).open("w", encoding=encoding, newline="") as file,
    ):
        yield file
