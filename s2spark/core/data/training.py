"""The training data of a fit: always the moments, and also the rows if they fit on the driver."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.accumulator import Accumulator
from s2spark.core.data.blocks import Block, stack_blocks, standardize_matrix
from s2spark.core.data.folds import NO_FOLD, assign_folds
from s2spark.core.data.moments import Moments
from s2spark.core.data.outliers import OutlierBounds, sample_for_bounds
from s2spark.core.data.quantization import QuantizedBlock, dequantize_blocks
from s2spark.core.limits import GRAM_FEATURES, MAX_COLLECTED_VALUES, TASK_ELEMENTS
from s2spark.core.threads import map_in_threads

LABELED, UNLABELED, VALIDATION = ROLES = ("labeled", "unlabeled", "validation")
_SHARD_VALUES = 2**19

Sums = dict[str, Array]
SumFunction = Callable[[Block], Sums]  # must be additive over any partition of the rows
PassFunction = Callable[[Mapping[str, SumFunction], int], dict[str, Sums]]


@dataclass(frozen=True)
class RoleRows:
    """The rows of one role: their moments by fold, and the `block` of rows if it is on the driver."""

    feature_count: int
    fold_moments: dict[int, Moments]
    block: Block | None = None
    shards: tuple[Block, ...] = ()  # the rows of `block`, partitioned across threads
    label_sums: Sums | None = None  # the result of `sum_labels`, if the first pass computed it
    quantized: tuple[QuantizedBlock, ...] = ()  # all rows, quantized, if they do not fit at full precision

    @classmethod
    def from_block(cls, block: Block) -> RoleRows:
        is_narrow = block.feature_count <= GRAM_FEATURES
        block = block.to_dense() if is_narrow and len(block) * block.feature_count <= TASK_ELEMENTS else block
        has_scatter = is_narrow and len(block) > block.feature_count
        fold_moments: dict[int, Moments] = {}
        for chunk in block.split_by_values(MAX_COLLECTED_VALUES):
            for fold, rows in chunk.split_by_fold().items():
                moments = Moments.from_block(rows, has_scatter, extremes=True)
                fold_moments[fold] = fold_moments[fold] + moments if fold in fold_moments else moments
        return cls(block.feature_count, fold_moments, block)

    @classmethod
    def from_accumulators(
        cls, feature_count: int, folds: Mapping[int, Accumulator], task_values: int
    ) -> RoleRows:
        """Return the moments of `folds`, with the rows if all of them are still buffered."""
        blocks = [block for accumulator in folds.values() for block in accumulator.blocks]
        rows = (
            stack_blocks(blocks)
            if blocks and not any(accumulator.moments.count for accumulator in folds.values())
            else None
        )
        if rows is not None and len(rows) * feature_count <= task_values:
            return cls.from_block(rows)
        return cls(
            feature_count,
            {fold: accumulator.flush_buffer().moments for fold, accumulator in folds.items()},
            rows,
        )

    def attach_block(self, block: Block) -> RoleRows:
        """Return a copy with `block` as its rows. The moments of a small block are recomputed from it."""
        is_small = self.feature_count <= GRAM_FEATURES and len(block) * self.feature_count <= TASK_ELEMENTS
        return RoleRows.from_block(block) if is_small else replace(self, block=block)

    @property
    def count(self) -> int:
        return sum(moments.count for moments in self.fold_moments.values())

    @property
    def summed_row_count(self) -> int:
        """The number of rows that a sum iterates over, which may be pseudo-observations."""
        return self.count if self.block is None else len(self.block)

    @property
    def has_scatter(self) -> bool:
        return bool(self.fold_moments) and all(
            moments.scatter is not None for moments in self.fold_moments.values()
        )

    @property
    def is_sparse(self) -> bool:
        """Whether the rows are on the driver and sparse."""
        return self.block is not None and sparse.issparse(self.block.features)

    @property
    def is_small(self) -> bool:
        """Whether the rows are on the driver and fit in a task."""
        return self.block is not None and len(self.block) * self.feature_count <= TASK_ELEMENTS

    def merge_moments(self, held_out: int = NO_FOLD, scatter: bool = False) -> Moments:
        """Return the moments outside fold `held_out`. Folds are merged, as subtraction would cause cancellation."""
        by_fold = (self if scatter else self.drop_scatter()).fold_moments
        return reduce(
            add,
            (by_fold[fold] for fold in sorted(by_fold) if fold != held_out),
            Moments.empty(self.feature_count),
        )

    def compute_sums(self, function: SumFunction) -> Sums:
        """Return the sums of `function` over the rows on the driver."""
        assert self.block is not None
        blocks = self.shards or (self.block,)
        return reduce(add_sums, map_in_threads(function, blocks, len(blocks)))

    def split_into_shards(self, thread_count: int) -> RoleRows:
        """Return a copy with sparse rows split among threads. BLAS already parallelizes dense products."""
        block = self.block
        if block is None or not sparse.issparse(block.features) or block.features.nnz < _SHARD_VALUES:
            return self
        shard_count = min(thread_count, block.features.nnz // _SHARD_VALUES)
        return replace(self, shards=tuple(block.split_by_rows(1 + len(block) // shard_count)))

    def to_single_precision(self) -> RoleRows:
        """Return a copy with single-precision shards, on which sums are faster."""
        return replace(self, shards=tuple(shard.cast_values(np.float32) for shard in self.shards))

    def attach_dequantized_block(self) -> RoleRows:
        return replace(self, block=dequantize_blocks(self.quantized)) if self.quantized else self

    def drop_scatter(self) -> RoleRows:
        return replace(
            self, fold_moments={fold: moments.drop_scatter() for fold, moments in self.fold_moments.items()}
        )

    def collapse_to_mean(self) -> RoleRows:
        """Return a copy whose only row is the mean with the total weight, for sums that are linear in the rows."""
        moments = self.merge_moments()
        return replace(
            self.drop_scatter(),
            block=Block.from_arrays(moments.center[None], weights=np.array([moments.weight])),
        )

    def attach_pseudo_observations(self) -> RoleRows:
        """Return a copy with pseudo-observations in place of rows that are not on the driver."""
        if self.block is not None or not self.has_scatter:
            return self
        return replace(
            self,
            block=stack_blocks(
                [moments.build_pseudo_observations(fold) for fold, moments in self.fold_moments.items()]
            ),
        )


@dataclass(frozen=True)
class TrainingData:
    """The labeled, unlabeled and validation rows. The validation rows' features are among the unlabeled rows too.

    `run_pass` computes sums, by role, over the rows that are not on the driver, in one pass.
    """

    labeled: RoleRows
    unlabeled: RoleRows
    validation: RoleRows
    run_pass: PassFunction | None = None
    unlabeled_fraction: float = 1.0  # below 1 if `unlabeled` is a random sample of that fraction of the rows

    @classmethod
    def from_arrays(
        cls,
        features: Matrix,
        labels: Array,
        unlabeled: Matrix | None = None,
        validation: tuple[Matrix, Array] | None = None,
        weights: Array | None = None,
        offsets: Array | None = None,
    ) -> TrainingData:
        empty = np.empty((0, features.shape[1]))
        validation_rows = Block.from_arrays(*validation) if validation else Block.from_arrays(empty)
        target = stack_blocks(
            [
                Block.from_arrays(empty if unlabeled is None else unlabeled),
                Block.from_arrays(validation_rows.features),
            ]
        )
        labeled = replace(Block.from_arrays(features, labels, weights), offsets=offsets)
        return cls(
            RoleRows.from_block(labeled), RoleRows.from_block(target), RoleRows.from_block(validation_rows)
        )

    @property
    def feature_count(self) -> int:
        return self.labeled.feature_count

    @property
    def folds(self) -> list[int]:
        return sorted(self.labeled.fold_moments)

    def get_role_rows(self, role: str) -> RoleRows:
        return {LABELED: self.labeled, UNLABELED: self.unlabeled, VALIDATION: self.validation}[role]

    def assign_folds(self, fold_count: int, seed: int, stratified: bool) -> TrainingData:
        """Return a copy with the labeled rows, which must be on the driver, assigned to at most `fold_count` folds."""
        block = self.labeled.block
        assert block is not None
        folds = assign_folds(block.features, block.labels, fold_count, seed, stratified, block.groups)
        return replace(self, labeled=RoleRows.from_block(replace(block, folds=folds, groups=None)))

    def find_outlier_bounds(self, sample: Matrix | None = None) -> OutlierBounds | None:
        """Return the unlabeled rows' bounds, if any are corrupt. Rows that are not on the driver need a `sample`."""
        if not self.unlabeled.count:
            return None
        if self.unlabeled.block is not None:
            sample = sample_for_bounds(self.unlabeled.block).rows.features
        return OutlierBounds.from_moments(
            self.labeled.merge_moments(), self.unlabeled.merge_moments(), sample
        )

    def drop_outliers(self, bounds: OutlierBounds) -> TrainingData:
        """Return a copy without the unlabeled and validation rows outside `bounds`, which must be on the driver."""
        unlabeled, validation = (
            rows if rows.block is None else RoleRows.from_block(bounds.select_inliers(rows.block))
            for rows in (self.unlabeled, self.validation)
        )
        return replace(self, unlabeled=unlabeled, validation=validation)

    def attach_pseudo_observations(self) -> TrainingData:
        """Return a copy on which quadratic sums are exact and need no pass."""
        return replace(
            self,
            labeled=self.labeled.attach_pseudo_observations(),
            unlabeled=self.unlabeled.attach_pseudo_observations(),
            validation=self.validation.attach_pseudo_observations(),
        )

    def split_into_shards(self, thread_count: int) -> TrainingData:
        return replace(
            self,
            labeled=self.labeled.split_into_shards(thread_count),
            unlabeled=self.unlabeled.split_into_shards(thread_count),
        )

    def compute_sums(self, functions: Mapping[str, SumFunction], nbytes: int = 0) -> dict[str, Sums]:
        """Return, for each role, the sums of its function over all its rows. `nbytes` estimates their size."""
        local_roles = [role for role in functions if self.get_role_rows(role).block is not None]
        sums = {role: self.get_role_rows(role).compute_sums(functions[role]) for role in local_roles}
        if remote := {role: function for role, function in functions.items() if role not in sums}:
            assert self.run_pass is not None
            sums |= self.run_pass(remote, nbytes)
        return sums

    def standardize_features(self, columns: Array, origin: Array, scale: Array) -> TrainingData:
        """Return the labeled and unlabeled rows with the features (features[:, `columns`] − `origin`) / `scale`."""
        run_pass = self.run_pass

        def convert(block: Block) -> Block:
            return replace(
                block, features=standardize_matrix(block.select_features(columns).features, origin, scale)
            )

        def convert_role(rows: RoleRows) -> RoleRows:
            by_fold = {
                fold: moments.standardize_features(columns, origin, scale)
                for fold, moments in rows.fold_moments.items()
            }
            block = None if rows.block is None else convert(rows.block)
            quantized = tuple(chunk.standardize_features(columns, origin, scale) for chunk in rows.quantized)
            return RoleRows(len(columns), by_fold, block, quantized=quantized)

        def wrap_function(function: SumFunction) -> SumFunction:
            return lambda block: function(convert(block))

        def run_converted_pass(functions: Mapping[str, SumFunction], nbytes: int) -> dict[str, Sums]:
            assert run_pass is not None
            return run_pass({role: wrap_function(function) for role, function in functions.items()}, nbytes)

        roles = convert_role(self.labeled), convert_role(self.unlabeled), RoleRows(len(columns), {})
        return TrainingData(*roles, run_converted_pass)


def add_sums(total: Sums, other: Sums) -> Sums:
    return total | {name: total[name] + value if name in total else value for name, value in other.items()}
