"""The package's exception and warning classes, and helpers that format their messages."""

import inspect
import traceback
import warnings
from collections.abc import Sequence


class InputError(ValueError):
    """The data or the settings are invalid. The message names the cause and the fix."""


class S2SparkWarning(UserWarning):
    """The call returned a result, but probably not the intended one."""

    command_line_message: str | None = None  # replaces API-specific messages in command-line output


def warn(message: str, command_line_message: str | None = None) -> None:
    """Issue an `S2SparkWarning`, attributed to the first caller outside s2spark and PySpark."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    level = next((level for level, name in enumerate(packages, 1) if name not in ("s2spark", "pyspark")), 1)
    warning = S2SparkWarning(message)
    warning.command_line_message = command_line_message
    warnings.warn(warning, stacklevel=level)


def format_name_list(names: Sequence[object], limit: int = 5) -> str:
    """Return the first `limit` of `names`, quoted, and the count of the others."""
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(repr(name)[:60] for name in names[:limit]) + suffix


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` with its noun, as in "1 row" or "1,200 rows". `plural` defaults to `singular` + "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
