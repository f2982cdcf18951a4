"""Run passes over a DataFrame, and verify that each reads the same rows as the first."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import reduce
from typing import Any

from s2spark.core.data.quantization import QUANTIZED_DTYPE
from s2spark.core.data.training import ROLES, SumFunction, Sums
from s2spark.core.fitting.plan import check_feature_count
from s2spark.core.fitting.unlabeled_sampling import choose_unlabeled_fraction
from s2spark.core.lazy import cached_property
from s2spark.core.limits import GRAM_FEATURES, VALUE_BYTES, Limits
from s2spark.exceptions import InputError
from s2spark.spark.aggregate import FAN_IN, PartialAggregates, Totals, aggregate_lazily, pop_by_prefix
from s2spark.spark.aggregators import ROWS, STATISTICS, SUMS, FetchPass, RowAggregator, SumPass
from s2spark.spark.batches import limit_batch_size
from s2spark.spark.first_pass import FirstPass
from s2spark.spark.input_columns import BatchReader, RowStatistics
from s2spark.spark.input_rows import InputRows
from s2spark.spark.messages import RowsChangedError
from s2spark.spark.private_api import get_partition_count
from s2spark.spark.progress import Progress
from s2spark.spark.query_plans import estimate_columnar_bytes, reads_only_columnar_sources
from s2spark.spark.vectors import FeaturesColumn

_MAX_FILE_PASSES = 4  # most fits end within this pass count, and a search by passes exceeds it


class PassRunner:
    """Runs the passes of one fit. Its caches and settings last until `resources` is closed."""

    def __init__(self, rows: InputRows, limits: Limits, progress: Progress, resources: ExitStack) -> None:
        self.pass_count = 0  # the number of passes that have started
        self.statistics = RowStatistics()  # the statistics of the first pass
        self.cached_partials: PartialAggregates | None = None  # the first pass's partial aggregates
        self._inputs, self._progress, self._resources = rows.inputs, progress, resources
        self._rows, self._is_cached = rows, False
        self.features = FeaturesColumn.from_frame(rows.dataset, rows.inputs.features)
        self._fetch_bytes = limits.fetch_bytes
        self.feature_count, self._values_per_row = self._measure_rows()
        check_feature_count(self.feature_count, limits)
        resources.enter_context(limit_batch_size(rows.frame, self.feature_count, self._values_per_row))
        self._all_rows = rows
        self.unlabeled_fraction = 1.0  # the probability with which the passes read a row without a label
        self.unlabeled_count: int | None = None  # the unlabeled and validation rows, while they are sampled

    def sample_unlabeled_rows(self, limits: Limits) -> None:
        """Make the passes read a sample of the unlabeled rows, if they are many and cheap to count."""
        if (
            self.feature_count > GRAM_FEATURES
            or estimate_columnar_bytes(self._rows.frame) < limits.sampled_bytes
        ):
            return
        self._progress.start_step("counting the rows")
        unlabeled, labeled, validation = self._rows.count_by_role()
        fraction = choose_unlabeled_fraction(unlabeled, labeled, validation, self.feature_count, limits)
        if fraction < 1:
            self._rows = self._rows.sample(fraction)
            self.unlabeled_fraction, self.unlabeled_count = fraction, unlabeled + validation

    def stop_sampling(self) -> None:
        """Make the passes read all rows again. The next pass must be a first pass."""
        self._rows, self._is_cached = self._all_rows, False
        self.unlabeled_fraction, self.unlabeled_count = 1.0, None

    @property
    def prefetch_capacity(self) -> int:
        """The number of sparse values that each partition can send directly to the driver in the first pass."""
        partition_count = get_partition_count(self._rows.frame)
        fit_count = self._rows.scan.fit_count if self._rows.scan else 1
        return (
            self._fetch_bytes // VALUE_BYTES // (partition_count * fit_count)
            if partition_count and partition_count <= FAN_IN
            else 0
        )

    def run_first_pass(self, aggregator: FirstPass, nbytes: int, caches_partials: bool = False) -> Totals:
        """Return the totals of `aggregator`, and record the `statistics` that later passes must match."""
        self.begin_pass("summarizing the rows")
        if caches_partials:
            partials = aggregate_lazily(self._rows.frame, aggregator, nbytes, self._fetch_bytes)
            self.cached_partials = self._resources.enter_context(partials.cache())
            totals = self.cached_partials.collect()
        else:
            totals = self._rows.aggregate(aggregator, nbytes, fetch_bytes=self._fetch_bytes)
        if self.unlabeled_fraction < 1 and totals.get(STATISTICS, RowStatistics()).violations.total():
            self.stop_sampling()  # the error states the number of all invalid rows
            return self.run_first_pass(aggregator, nbytes)
        self.statistics = aggregator.pop_statistics(totals)
        return totals

    def fetch_rows(
        self, reader: BatchReader, roles: Collection[str], value_count: int, quantizes: bool = False
    ) -> dict[str, list[Any]]:
        """Return each role's blocks, of about `value_count` values in total. They are quantized if `quantizes`."""
        if quantizes:  # full-precision passes follow
            self._cache_rows_if_cheaper()
        self.begin_pass("fetching rows")
        nbytes = value_count * (QUANTIZED_DTYPE.itemsize if quantizes else VALUE_BYTES)
        totals = self._run_later_pass(FetchPass(reader, roles, quantizes), roles, nbytes)
        return {role: list(pop_by_prefix(totals, ROWS, role).values()) for role in roles}

    def compute_sums(
        self, reader: BatchReader, functions: Mapping[str, SumFunction], nbytes: int
    ) -> dict[str, Sums]:
        """Return, for each role, the sums of its function over all its rows."""
        self._cache_rows_if_cheaper()
        self.begin_pass(f"pass {self.pass_count + 1} over the rows")
        totals = self._run_later_pass(SumPass(reader, functions), functions, nbytes)
        return {role: pop_by_prefix(totals, SUMS, role) for role in functions}

    def begin_pass(self, description: str) -> None:
        """Count a pass, and report it as a step."""
        self.pass_count += 1
        self._progress.start_step(description)

    def _measure_rows(self) -> tuple[int, int]:
        """Return the feature count, and the number of values that a row stores."""
        declared_count = self.features.declared_feature_count
        if declared_count and declared_count <= GRAM_FEATURES:
            return declared_count, declared_count
        sizes = self._rows.frame.selectExpr("size", "array_size(values)")
        if (first_row := sizes.first()) is None:
            raise create_no_rows_error()
        if first_row[0] <= 0 and (first_row := sizes.where("size > 0").first()) is None:
            raise InputError(
                f"Column '{self._inputs.features}' is null or empty on all {sizes.count():,} rows."
            )
        return declared_count or first_row[0], first_row[1]

    def _run_later_pass(self, aggregator: RowAggregator, roles: Collection[str], nbytes: int) -> Totals:
        """Return the totals of `aggregator`. Raise `RowsChangedError` if the `roles` differ from the first pass's."""
        rows, expected = self._rows, self.statistics.fingerprints
        if any(expected[role] for role in ROLES if role not in roles):
            rows = rows.where(reduce(operator.or_, map(self._inputs.has_role, roles)))
        totals = rows.aggregate(aggregator, nbytes, fetch_bytes=self._fetch_bytes)
        actual = totals.pop(STATISTICS, RowStatistics()).fingerprints
        if any(actual[role] != expected[role] for role in roles):
            self._cache_rows()
            raise RowsChangedError
        return totals

    def _cache_rows_if_cheaper(self) -> None:
        """Cache the rows, unless a few more scans of their files cost less than writing the cache."""
        if self.pass_count >= _MAX_FILE_PASSES or self.unlabeled_fraction < 1 or not self._is_cheap_to_scan:
            self._cache_rows()

    @cached_property
    def _is_cheap_to_scan(self) -> bool:
        return reads_only_columnar_sources(self._all_rows.frame)

    def _cache_rows(self) -> None:
        if not self._is_cached:
            self._rows = self._rows.cache(self._values_per_row, self._resources)
        self._is_cached = True


def create_no_rows_error() -> InputError:
    return InputError("The DataFrame has no rows. Check the filters and the path that made it.")
