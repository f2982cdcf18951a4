"""The `s2spark` command."""

from __future__ import annotations

import threading
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from s2spark.cli.arguments import parse_arguments
from s2spark.cli.messages import configure_output, describe_error, print_error

# Serializes commands, which modify process-wide state: warning filters, logging and the Spark session.
_COMMAND_LOCK = threading.Lock()


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, in the active Spark session if there is one, and return its exit status."""
    args = parse_arguments(argv)
    try:
        with _COMMAND_LOCK, configure_output(args.verbose):
            return _run_command(args) or 0
    except KeyboardInterrupt:
        print_error("Interrupted.")
        return 130
    except Exception as error:
        if args.verbose:
            raise
        print_error(describe_error(error))
        return 1


def _run_command(args: Namespace) -> int | None:
    """Run the command of `args`. PySpark is imported only if it needs a session."""
    if args.command in ("export", "score"):
        return import_module(f"{__name__}.{args.command}").run_command(args)
    from s2spark.cli.session import open_session

    with open_session(args) as spark:
        return import_module(f"{__name__}.{args.command}").run_command(spark, args)
