"""Report the progress of a long call, and cancel its jobs when the user interrupts it."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyspark.sql import SparkSession

from s2spark.spark.session import is_classic, set_local_property

_JOB_DESCRIPTION_PROPERTY = "spark.job.description"
_BAR_DELAY_SECONDS = 1


class Progress:
    """A progress bar over the steps of a call. Each step also sets the job description in the Spark UI."""

    def __init__(self, spark: SparkSession, title: str) -> None:
        self._spark, self._title = spark, title
        self._bar = _create_bar(title)
        self._step_count = 0

    def start_step(self, description: str, remaining: int = 1) -> None:
        """Start a step, after which at least `remaining` more are expected."""
        text = f"{self._title}: {description}"
        if is_classic(self._spark):
            self._spark.sparkContext.setJobDescription(text)
        if self._bar is not None:
            self._bar.total = self._step_count + 1 + remaining
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(self._step_count - self._bar.n)
        self._step_count += 1

    def advance(self, fraction: float) -> None:
        """Advance the bar by `fraction` of the current step."""
        if self._bar is not None:
            self._bar.update(max(0.0, min(fraction, self._step_count - 0.01 - self._bar.n)))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _create_bar(title: str) -> Any:
    """Return a tqdm bar, or None outside a terminal or a notebook."""
    in_notebook = "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None
    if not (in_notebook or sys.stderr.isatty()):
        return None
    from tqdm.auto import tqdm  # deferred: tqdm may be absent on a Connect server that runs `foreachBatch`

    bar_format = "{desc} |{bar}| {elapsed}"
    return tqdm(desc=title, total=1, delay=_BAR_DELAY_SECONDS, leave=False, miniters=0, bar_format=bar_format)


@contextmanager
def report_progress(spark: SparkSession, title: str) -> Iterator[Progress]:
    """Show progress inside the block. The caller's job group is unchanged, so it can still be canceled."""
    progress = Progress(spark, title)
    try:
        with (
            set_local_property(spark, _JOB_DESCRIPTION_PROPERTY, title)
            if is_classic(spark)
            else _cancel_jobs_on_interrupt(spark)
        ):
            yield progress
    finally:
        progress.close()


@contextmanager
def _cancel_jobs_on_interrupt(spark: SparkSession) -> Iterator[None]:
    """Cancel the block's jobs on Ctrl-C. Classic PySpark does so itself, but a Connect server needs a request."""
    tag = f"s2spark-{uuid.uuid4().hex}"
    spark.addTag(tag)
    try:
        yield
    except KeyboardInterrupt:
        spark.interruptTag(tag)
        raise
    finally:
        spark.removeTag(tag)
