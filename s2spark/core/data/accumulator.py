"""A mergeable aggregate that keeps its rows while they fit in a task, and only their moments beyond that."""

from __future__ import annotations

from dataclasses import dataclass, replace

from scipy import sparse

from s2spark.core.data.blocks import Block, stack_blocks
from s2spark.core.data.moments import Moments
from s2spark.core.limits import TASK_ELEMENTS

_ROWS_PER_FEATURE = 4  # with a smaller buffer, merging p × p matrices would cost as much as computing them
_MIN_BUFFER_VALUES = 2**17


@dataclass(frozen=True)
class Accumulator:
    """The buffered rows in `blocks`, and the `moments` of all other rows."""

    moments: Moments
    blocks: tuple[Block, ...] = ()
    count: int = 0  # the total row count
    # The value count of `blocks`, cached because there can be thousands of blocks.
    stored_value_count: int = 0
    # Whether to compute the scatter of sparse rows, at the cost of hundreds of gradient evaluations.
    sparse_scatter: bool = True
    extremes: bool = False

    @classmethod
    def from_block(cls, block: Block, sparse_scatter: bool = True, extremes: bool = False) -> Accumulator:
        return cls(
            Moments.empty(block.feature_count),
            (block,),
            len(block),
            _count_stored_values(block),
            sparse_scatter,
            extremes,
        )

    @classmethod
    def from_moments(cls, moments: Moments) -> Accumulator:
        return cls(moments, count=moments.count)

    def __add__(self, other: Accumulator) -> Accumulator:
        merged = Accumulator(
            self.moments + other.moments,
            self.blocks + other.blocks,
            self.count + other.count,
            self.stored_value_count + other.stored_value_count,
            self.sparse_scatter,
            self.extremes,
        )
        capacity = merged._buffer_capacity if merged.moments.count else TASK_ELEMENTS
        return merged.flush_buffer() if merged.stored_value_count > capacity else merged

    def flush_buffer(self) -> Accumulator:
        """Return an accumulator with all buffered rows merged into `moments`."""
        moments, pending, pending_value_count = self.moments, [], 0
        for position, block in enumerate(self.blocks, 1):
            pending.append(block)
            pending_value_count += _count_stored_values(block)
            if pending_value_count >= self._buffer_capacity or position == len(self.blocks):
                rows, pending, pending_value_count = stack_blocks(pending), [], 0
                has_scatter = self.sparse_scatter or not sparse.issparse(rows.features)
                moments += Moments.from_block(rows, has_scatter, self.extremes)
        return replace(self, moments=moments, blocks=(), stored_value_count=0)

    def minimize_storage(self) -> Accumulator:
        """Return the smaller representation, rows or moments, for when individual rows are not needed."""
        is_small = self.stored_value_count <= max(_MIN_BUFFER_VALUES, self._moments_size)
        return self if is_small and not self.moments.count else self.flush_buffer()

    @property
    def _moments_size(self) -> int:
        has_scatter = self.sparse_scatter or not all(sparse.issparse(block.features) for block in self.blocks)
        return len(self.moments.mean) ** (2 if has_scatter else 1)

    @property
    def _buffer_capacity(self) -> int:
        """The number of values to convert to moments at a time."""
        return min(max(_MIN_BUFFER_VALUES, _ROWS_PER_FEATURE * len(self.moments.mean) ** 2), TASK_ELEMENTS)


def _count_stored_values(block: Block) -> int:
    return max(int(block.features.size), len(block))
