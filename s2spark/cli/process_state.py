"""Undo what starting a Spark session changes in this process, so that a later session inherits nothing."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from s2spark.spark.private_api import disconnect_jvm, has_jvm, has_spark_context


@contextmanager
def restore_process_state() -> Iterator[None]:
    """After the block, restore Spark's environment variables and the SIGINT handler, and end a JVM launched in it.

    A JVM keeps its options, and gives the settings that it was launched with to every later session.
    """
    had_jvm, variables, handler = has_jvm(), _get_spark_variables(), signal.getsignal(signal.SIGINT)

    def owns_jvm() -> bool:
        return has_jvm() and not (had_jvm or has_spark_context() or "PYSPARK_GATEWAY_PORT" in variables)

    try:
        yield
    except Exception as error:
        if not (owns_jvm() and type(error).__module__.startswith(("py4j.", "pyspark."))):
            raise
        # Copy the message into a `RuntimeError`, because `str(error)` requires the JVM to be running.
        raise RuntimeError(str(error)).with_traceback(error.__traceback__) from None
    finally:
        if owns_jvm():
            disconnect_jvm()
        for name in _get_spark_variables().keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)  # PySpark's handler refers to the stopped context


def _get_spark_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(("SPARK_", "PYSPARK_"))}
