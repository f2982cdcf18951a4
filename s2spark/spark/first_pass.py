"""The first pass of a fit: the moments of each role and fold, the rows while they are few, and random samples."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from scipy import sparse

from s2spark.core.arrays import Array
from s2spark.core.data.accumulator import Accumulator
from s2spark.core.data.blocks import Block
from s2spark.core.data.moments import Moments, WideMoments
from s2spark.core.data.outliers import sample_for_bounds
from s2spark.core.data.sampling import RowSample, RowSampler, choose_sample_size
from s2spark.core.data.training import LABELED, UNLABELED, VALIDATION
from s2spark.core.limits import ROW_VALUES
from s2spark.core.objective.null_model import sum_labels
from s2spark.spark.aggregate import Totals, add_partial
from s2spark.spark.aggregators import (
    CALIBRATION_SAMPLE,
    LABEL_SUMS,
    MOMENTS,
    ROWS,
    UNLABELED_SAMPLE,
    RowAggregator,
)
from s2spark.spark.input_columns import ParsedBatch, ParsedFeatures, PartitionReader, RowStatistics
from s2spark.spark.label_outliers import LabelSampler
from s2spark.spark.messages import Partials, get_partition_id

_CALIBRATION_VALUES, _MIN_CALIBRATION_ROWS, _MAX_CALIBRATION_ROWS = 2**18, 256, 2048
# The lower bound on `max_values`, above which a partition sends moments instead of rows.
_MIN_SHARED_VALUES = 2**17


@dataclass(frozen=True)
class FirstPassOptions:
    """What a first pass collects besides the means and variances of each role and fold."""

    full_roles: Collection[str] = ()  # roles for which the fit requires more than means and variances
    # Whether to collect the column extremes and `UNLABELED_SAMPLE`, for outlier detection.
    checks_values: bool = False
    # Whether to collect the rows of `pop_label_sample`, for label outlier detection.
    samples_labels: bool = False
    # Whether to collect `CALIBRATION_SAMPLE`, the labeled rows that calibrate prediction intervals.
    samples_calibration: bool = False
    # Maximum count of sparse values that a partition sends as `ROWS`. Prefetching avoids a second pass.
    prefetch_values: int = 0
    # The roles that are known to exceed a task's memory, so that no partition needs to keep their rows.
    large_roles: Collection[str] = ()


@dataclass(frozen=True)
class FirstPass(RowAggregator):
    options: FirstPassOptions


@dataclass(frozen=True)
class NarrowFirstPass(FirstPass):
    """Returns an `Accumulator` for each role and fold: the rows while they fit in a task, else their moments."""

    # Whether to aggregate sparse labeled rows into a scatter matrix instead of prefetching.
    labeled_scatter: bool
    task_values: int
    max_scatter_values: int = 25_000_000  # limits task memory to 1 GB, including temporary arrays

    def aggregate_rows(self, batches: Iterator[pa.RecordBatch], statistics: RowStatistics) -> Partials:
        collector = NarrowCollector(self, statistics)
        for batch in batches:
            yield from collector.add_rows(collector.read_batch(batch))
        yield from collector.pop_partials()


class WideFirstPass(FirstPass):
    """Returns `WideMoments` for each role and fold, and prefetches sparse rows."""

    def aggregate_rows(self, batches: Iterator[pa.RecordBatch], statistics: RowStatistics) -> Partials:
        collector = _SampleCollector(self, statistics, self.options.full_roles)
        for batch in batches:
            for role, block in collector.read_batch(batch).split_by_role():
                collector.prefetch_rows(role, block)
                for fold, rows in block.split_by_fold().items():
                    moments = WideMoments.from_block(rows, self.options.checks_values)
                    add_partial(collector.partials, (MOMENTS, role, fold), moments)
        return collector.pop_partials()


class _SampleCollector:
    """Reads one partition, and collects the requested samples and the prefetched rows."""

    def __init__(
        self, first_pass: FirstPass, statistics: RowStatistics, prefetched_roles: Collection[str]
    ) -> None:
        self.partials: Totals = {}
        self._options, self._prefetched_roles = first_pass.options, prefetched_roles
        self._reader = PartitionReader(first_pass.reader, statistics)
        self._label_sampler = LabelSampler()
        self._samplers: dict[str, RowSampler] = {}
        # One random generator per role makes the samples independent of the batch boundaries.
        self._labeled_random, self._unlabeled_random = (
            np.random.default_rng([first_pass.reader.inputs.seed % 2**64, get_partition_id(), stream])
            for stream in range(2)
        )
        self._prefetched: Totals = {}
        self._prefetch_capacity = first_pass.options.prefetch_values

    def read_batch(self, batch: pa.RecordBatch, features: ParsedFeatures | None = None) -> ParsedBatch:
        """Return `PartitionReader.read_batch`, after sampling its rows."""
        parsed, options = self._reader.read_batch(batch, features), self._options
        labeled, unlabeled = (np.flatnonzero(parsed.role_masks[role]) for role in (LABELED, UNLABELED))
        if len(unlabeled) and options.checks_values:
            self._sample_unlabeled_rows(Block.from_arrays(parsed.block.features), unlabeled)
        if len(labeled) and options.samples_calibration:
            self._sample_calibration_rows(parsed.block, labeled)
        if len(labeled) and options.samples_labels:
            self._label_sampler.add_rows(parsed.block, labeled)
        return parsed

    def prefetch_rows(self, role: str, block: Block) -> None:
        """Keep the rows of the prefetched roles, as long as all are sparse and fit in `prefetch_values`."""
        if role not in self._prefetched_roles:
            return
        self._prefetch_capacity -= block.features.size + ROW_VALUES * len(block)
        if self._prefetch_capacity >= 0 and sparse.issparse(block.features):
            self._prefetched[ROWS, role, (get_partition_id(), len(self._prefetched))] = block
        else:
            self._prefetched, self._prefetch_capacity = {}, -1

    def pop_partials(self) -> Partials:
        """Return the partial aggregates, after the last batch."""
        samples: Totals = {key: sampler.merge_rows() for key, sampler in self._samplers.items()}
        return (self.partials | samples | self._label_sampler.build_partials() | self._prefetched).items()

    def _sample_unlabeled_rows(self, block: Block, indices: Array) -> None:
        keys = self._unlabeled_random.random(len(indices))
        if sampler := self._samplers.get(UNLABELED_SAMPLE):
            sampler.add_rows(keys, block, indices)
        else:
            self._samplers[UNLABELED_SAMPLE] = RowSampler(sample_for_bounds(block.take(indices), keys))

    def _sample_calibration_rows(self, block: Block, indices: Array) -> None:
        keys = self._labeled_random.random(len(indices))
        if sampler := self._samplers.get(CALIBRATION_SAMPLE):
            sampler.add_rows(keys, block, indices)
        else:
            rows = block.take(indices)
            size = choose_sample_size(rows, _CALIBRATION_VALUES, _MIN_CALIBRATION_ROWS, _MAX_CALIBRATION_ROWS)
            self._samplers[CALIBRATION_SAMPLE] = RowSampler(RowSample.from_keys(keys, rows, size))


class NarrowCollector(_SampleCollector):
    """The state of `NarrowFirstPass` on one partition."""

    def __init__(self, first_pass: NarrowFirstPass, statistics: RowStatistics) -> None:
        super().__init__(first_pass, statistics, () if first_pass.labeled_scatter else (LABELED,))
        self._pass, self._inputs = first_pass, first_pass.reader.inputs
        self._feature_count = first_pass.reader.selected_feature_count
        # Above `max_scatter_values`, rows are forwarded to the merge tasks, which compute one scatter matrix at a time.
        scatter_values = (self._inputs.num_folds + 1) * self._feature_count**2
        self._forwards_rows = scatter_values > first_pass.max_scatter_values
        self._by_role: dict[str, dict[int, Accumulator]] = defaultdict(dict)
        self._dense_value_counts: Counter[str] = Counter()

    def add_rows(self, parsed: ParsedBatch, is_included: Array | bool = True) -> Partials:
        """Accumulate the rows of `parsed` in the mask `is_included`. Yield the rows that are forwarded instead."""
        for role, block in parsed.split_by_role(is_included):
            self.prefetch_rows(role, block)
            by_fold = self._by_role[role]
            if role == LABELED:
                self._add_label_sums(block)
            for fold, rows in block.split_by_fold().items():
                if role != UNLABELED and self._forwards_rows:
                    yield (MOMENTS, role, fold), self._create_accumulator(role, rows)
                else:
                    add_partial(by_fold, fold, self._create_accumulator(role, rows))
            has_moments = any(partial.moments.count for partial in by_fold.values())
            is_large = (
                role in self._options.large_roles or _count_stored_values(by_fold) > self._pass.task_values
            )
            if has_moments or is_large:
                self._by_role[role] = {
                    fold: partial if partial.moments.count else partial.flush_buffer()
                    for fold, partial in by_fold.items()
                }

    def find_summarized_rows(self, parsed: ParsedBatch) -> tuple[Array, Array]:
        """Return the masks of the labeled and the unlabeled rows of which the fit needs only unweighted moments.

        `parsed` must be dense. A role qualifies once the partition has too many of its rows to send them.
        """
        masks, task_values = parsed.role_masks, self._pass.task_values
        max_values = max(task_values // (get_partition_id() + 1), min(task_values, _MIN_SHARED_VALUES))
        is_summarized = {}
        for role in (LABELED, UNLABELED):
            self._dense_value_counts[role] += int(masks[role].sum()) * self._feature_count
            is_summarized[role] = (
                role in self._options.full_roles and self._dense_value_counts[role] > max_values
            )
        needs_labeled_rows = self._forwards_rows or not self._inputs.family.is_quadratic
        return (
            masks[LABELED]
            & (parsed.block.weights == 1)
            & (is_summarized[LABELED] and not needs_labeled_rows),
            masks[UNLABELED] & ~masks[VALIDATION] & is_summarized[UNLABELED],
        )

    def add_moments(self, role: str, fold: int, moments: Moments) -> None:
        """Add the `moments` of rows that `find_summarized_rows` returned, and that `add_rows` did not include."""
        accumulator = replace(Accumulator.from_moments(moments), extremes=self._options.checks_values)
        add_partial(self._by_role[role], fold, accumulator)

    def pop_partials(self) -> Partials:
        # Sparse rows use the dense row limit if they were prefetched or if the fit requires only their moments.
        inputs = self._inputs
        counts_as_dense = self._prefetched or (inputs.family.is_quadratic and not inputs.assigns_folds)
        for role, by_fold in self._by_role.items():
            row_count = sum(partial.count for partial in by_fold.values())
            value_count = (
                row_count * self._feature_count if counts_as_dense else _count_stored_values(by_fold)
            )
            # To limit the shuffle size, estimate the cumulative value count by assuming equally large preceding
            # partitions. If the actual total is within `task_values`, the driver collects the rows in a second
            # pass.
            fits_in_task = value_count * (get_partition_id() + 1) <= self._pass.task_values
            for fold in list(by_fold):
                partial = by_fold.pop(fold)
                keeps_rows = fits_in_task and not partial.moments.count
                yield (MOMENTS, role, fold), partial if keeps_rows else partial.minimize_storage()
        yield from super().pop_partials()

    def _add_label_sums(self, block: Block) -> None:
        """Add the sums for the null model, which save a pass if every block contains the highest class."""
        family = self._inputs.family.resolve_classes(int(block.labels.max()) + 1)
        if not family.moments_suffice:
            for name, value in sum_labels(family, block).items():
                add_partial(self.partials, (LABEL_SUMS, family.outputs, name), value)

    def _create_accumulator(self, role: str, rows: Block) -> Accumulator:
        if role in self._options.full_roles:
            return Accumulator.from_block(
                rows, self._pass.labeled_scatter or role != LABELED, self._options.checks_values
            )
        return Accumulator.from_moments(Moments.from_block(rows, False, self._options.checks_values))


def _count_stored_values(by_fold: Mapping[int, Accumulator]) -> int:
    return sum(accumulator.stored_value_count for accumulator in by_fold.values())
