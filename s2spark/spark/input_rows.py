"""The rows that the passes of a fit read: from a scan of their own, or from one that several fits share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from s2spark.core.data.training import LABELED, VALIDATION
from s2spark.core.limits import LIMITS
from s2spark.spark.aggregate import Finalize, Totals, aggregate
from s2spark.spark.aggregators import RowAggregator
from s2spark.spark.input_columns import DRAW, InputColumns
from s2spark.spark.process_local import ProcessLocal
from s2spark.spark.query_plans import reads_only_caches
from s2spark.spark.session import cache_frame, is_cached

_THREAD_STATE = ProcessLocal(threading.local)


@dataclass(frozen=True)
class PassRequest:
    """The arguments of `InputRows.aggregate`."""

    rows: InputRows
    aggregator: RowAggregator
    nbytes: int
    fetch_bytes: int
    finalize: Finalize | None
    key_count: int


@dataclass(frozen=True)
class SharedScan:
    """A fit's connection to `run_with_shared_scans`."""

    # Blocks until every other fit has requested a pass or finished.
    run_pass: Callable[[PassRequest], Totals]
    fit_count: int


@contextmanager
def use_shared_scan(scan: SharedScan) -> Iterator[None]:
    """Send to `scan` the passes over the `InputRows` that this thread creates inside the block."""
    _THREAD_STATE.value.scan = scan
    try:
        yield
    finally:
        del _THREAD_STATE.value.scan


def get_shared_scan() -> SharedScan | None:
    return getattr(_THREAD_STATE.value, "scan", None)


@dataclass(frozen=True, eq=False)
class InputRows:
    """The `frame` of `inputs.select_columns(dataset)`, with the steps from which a shared scan can rebuild it."""

    dataset: DataFrame
    inputs: InputColumns
    frame: DataFrame
    scan: SharedScan | None = None
    condition: Column | None = None
    partition_count: int | None = None
    cached_rows: InputRows | None = None  # the superset of these rows that `scan` should cache
    values_per_row: int = 1  # determines the batch size of the `cached_rows` cache

    @classmethod
    def from_dataset(cls, dataset: DataFrame, inputs: InputColumns, may_share: bool = True) -> InputRows:
        return cls(dataset, inputs, inputs.select_columns(dataset), get_shared_scan() if may_share else None)

    def where(self, condition: Column) -> InputRows:
        """Return the rows that satisfy `condition`, which refers to the columns of `frame` by name."""
        combined = condition if self.condition is None else self.condition & condition
        return replace(self, frame=self.frame.where(condition), condition=combined)

    def count_by_role(self) -> tuple[int, int, int]:
        """Return the counts of the rows without a label, the labeled rows and the validation rows."""
        conditions = F.col("label").isNull(), *map(self.inputs.has_role, (LABELED, VALIDATION))
        ((unlabeled, labeled, validation),) = self.frame.agg(*map(F.count_if, conditions)).collect()
        return unlabeled, labeled, validation

    def sample(self, unlabeled_fraction: float, labeled_fraction: float = 1.0) -> InputRows:
        """Return random fractions of the rows without and with a label. A smaller sample is a subset of a larger."""
        if unlabeled_fraction == labeled_fraction == 1:
            return self
        inputs = replace(self.inputs, has_draws=True)
        rows = replace(self, inputs=inputs, frame=self.frame.select("*", inputs.build_draw_column()))
        return rows.where(F.expr(f"{DRAW} < if(label is null, {unlabeled_fraction}d, {labeled_fraction}d)"))

    def coalesce(self, partition_count: int) -> InputRows:
        return replace(self, frame=self.frame.coalesce(partition_count), partition_count=partition_count)

    def cache(self, values_per_row: int, resources: ExitStack) -> InputRows:
        """Return the rows, cached at least until `resources` is closed."""
        if is_cached(self.dataset) or reads_only_caches(self.frame):
            return self
        if self.scan:
            return replace(self, cached_rows=self, values_per_row=values_per_row)
        return replace(self, frame=resources.enter_context(cache_on_disk(self.frame, values_per_row)))

    def aggregate(
        self,
        aggregator: RowAggregator,
        nbytes: int,
        *,
        fetch_bytes: int = LIMITS.fetch_bytes,
        finalize: Finalize | None = None,
        key_count: int = 1,
    ) -> Totals:
        """Run one pass, and return its totals. The arguments are those of the function `aggregate`."""
        if self.scan:
            return self.scan.run_pass(PassRequest(self, aggregator, nbytes, fetch_bytes, finalize, key_count))
        return aggregate(
            self.frame, aggregator, nbytes, fetch_bytes=fetch_bytes, finalize=finalize, key_count=key_count
        )


@contextmanager
def cache_on_disk(frame: DataFrame, values_per_row: int) -> Iterator[DataFrame]:
    """Yield `frame`, cached. Rows that filled the memory store would leave too little of a small heap for reading."""
    with cache_frame(frame, max(values_per_row, 1), on_disk=True) as cached:
        yield cached
