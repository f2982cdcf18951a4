"""The aggregators that parse training rows with a `BatchReader`. Those of the first pass are in first_pass.py."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import pyarrow as pa
from scipy import sparse

from s2spark.core.data.accumulator import Accumulator
from s2spark.core.data.blocks import Block, is_worth_densifying
from s2spark.core.data.moments import Moments, WideMoments
from s2spark.core.data.quantization import QuantizedBlock
from s2spark.core.data.sampling import RowSample
from s2spark.core.data.training import SumFunction
from s2spark.spark.aggregate import Aggregator, Totals, sum_by_key
from s2spark.spark.input_columns import BatchReader, RowStatistics
from s2spark.spark.messages import Partials, get_partition_id

# Keys, or first elements of tuple keys, of the partial aggregates.
MOMENTS = "moments"  # full key: (MOMENTS, role, fold)
ROWS = "rows"  # full key: (ROWS, role, (partition, sequence))
SUMS = "sums"  # full key: (SUMS, role, name)
LABEL_SUMS = "label sums"  # full key: (LABEL_SUMS, output count, name)
UNLABELED_SAMPLE, CALIBRATION_SAMPLE = "unlabeled sample", "calibration sample"
STATISTICS = "statistics"

_CHUNK_VALUES = 2**20


@dataclass(frozen=True)
class RowAggregator(Aggregator):
    """Adds the reader's `RowStatistics` to the partial aggregates of `aggregate_rows`."""

    reader: BatchReader

    partial_classes: ClassVar[tuple[type, ...]] = (
        Accumulator,
        Block,
        Moments,
        QuantizedBlock,
        RowSample,
        RowStatistics,
        WideMoments,
    )

    def aggregate_partition(self, batches: Iterator[pa.RecordBatch]) -> Partials:
        statistics = RowStatistics()
        yield from self.aggregate_rows(batches, statistics)
        yield STATISTICS, statistics

    @abstractmethod
    def aggregate_rows(self, batches: Iterator[pa.RecordBatch], statistics: RowStatistics) -> Partials:
        """As `aggregate_partition`. Pass `statistics` to the reader, which updates it."""

    def pop_statistics(self, totals: Totals) -> RowStatistics:
        """Remove and return the statistics of `totals`. Raise `InputError` if they count invalid rows."""
        statistics = totals.pop(STATISTICS, RowStatistics())
        self.reader.inputs.validate_rows(statistics, self.reader.feature_count)
        return statistics


@dataclass(frozen=True)
class FetchPass(RowAggregator):
    """Returns the rows of `roles` as `Block` or `QuantizedBlock` objects, under keys that sort in row order."""

    roles: Collection[str]
    quantizes: bool

    collects_rows = True

    def aggregate_rows(self, batches: Iterator[pa.RecordBatch], statistics: RowStatistics) -> Partials:
        sequence = itertools.count()
        for role, block in self.reader.read_blocks(batches, statistics):
            if role in self.roles:
                if not (self.quantizes or is_worth_densifying(block.features)):
                    block = replace(block, features=sparse.csr_array(block.features))
                for chunk in block.split_by_values(_CHUNK_VALUES):
                    key = ROWS, role, (get_partition_id(), next(sequence))
                    yield key, QuantizedBlock.from_block(chunk) if self.quantizes else chunk


@dataclass(frozen=True)
class SumPass(RowAggregator):
    """Returns the sums that `functions` compute over the blocks of each role."""

    functions: Mapping[str, SumFunction]

    def aggregate_rows(self, batches: Iterator[pa.RecordBatch], statistics: RowStatistics) -> Partials:
        return sum_by_key(
            ((SUMS, role, name), value)
            for role, block in self.reader.read_blocks(batches, statistics)
            if role in self.functions
            for name, value in self.functions[role](block).items()
        )
