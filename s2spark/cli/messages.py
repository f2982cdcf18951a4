"""Print errors and warnings as one line each, without stack traces."""

from __future__ import annotations

import io
import logging
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from s2spark.exceptions import InputError, S2SparkWarning

# Matches the message of an `InputError` raised in a Python worker.
_TASK_ERROR = re.compile(r"^[\w.]*InputError: (.+)", re.MULTILINE)
_CAUSE = re.compile(r"^(?:Caused by: |: )?[\w.]+(?:Exception|Error): (.+)", re.MULTILINE)


def print_error(message: object) -> None:
    print("s2spark:", " ".join(str(message).split()), file=sys.stderr)


def describe_error(error: Exception, hint: str = " (--verbose shows the trace)") -> str:
    """Return the root cause of `error` without Spark's stack trace. `hint` is appended to unexpected errors."""
    if isinstance(error, InputError):
        return str(error)
    text = str(error).strip() or type(error).__name__
    if input_error := _TASK_ERROR.search(text):
        return input_error[1]
    if "OutOfMemoryError" in text:
        return "Spark ran out of memory. Raise spark.driver.memory, or spark.executor.memory on a cluster."
    root_cause = [text.partition("\n")[0], *_CAUSE.findall(text)][-1].partition(" SQLSTATE")[0]
    return textwrap.shorten(root_cause, 400, placeholder=" ...") + hint


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    replacement = message.command_line_message if isinstance(message, S2SparkWarning) else None
    print_error(f"warning: {replacement or message}")


@contextmanager
def configure_output(verbose: bool) -> Iterator[None]:
    """Inside the block, print each s2spark warning as one line. Other warnings and logs need `verbose`."""
    with warnings.catch_warnings(), ExitStack() as exit_stack:
        if isinstance(sys.stdout, io.TextIOWrapper):
            exit_stack.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)
            # Escape characters in column names that the terminal's encoding cannot represent.
            sys.stdout.reconfigure(errors="backslashreplace")
        if not verbose:
            warnings.simplefilter("ignore")
            exit_stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable()  # PySpark logs a stack trace for each failed query
        warnings.simplefilter("default", S2SparkWarning)
        warnings.showwarning = _print_warning
        yield
