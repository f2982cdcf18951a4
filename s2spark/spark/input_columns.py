"""Convert the input columns to blocks of labeled, unlabeled and validation rows, and count invalid rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.arrays import Array
from s2spark.core.data.arrow_vectors import NOT_FINITE, NULL, WRONG_SIZE, read_matrix
from s2spark.core.data.blocks import Block
from s2spark.core.data.folds import NO_GROUP, RowDigests, StreamingFoldAssigner, compute_fingerprint
from s2spark.core.data.outliers import OutlierBounds
from s2spark.core.data.training import LABELED, UNLABELED, VALIDATION
from s2spark.core.limits import TEXT_FEATURES
from s2spark.core.objective.families import Family
from s2spark.exceptions import InputError, format_count
from s2spark.spark.columns import select_flag, select_group_key, select_label, select_numeric
from s2spark.spark.domain_keys import add_collated_keys, select_domain_key
from s2spark.spark.label_outliers import RowExclusion
from s2spark.spark.messages import get_partition_id
from s2spark.spark.vectors import FeaturesColumn

DOMAIN, PAIR, DRAW = "domain", "pair", "draw"
_INFINITE_LABEL, _INVALID_LABEL = "infinite label", "invalid label"
_INVALID_WEIGHT, _INVALID_FOLD, _INVALID_OFFSET = "invalid weight", "invalid fold", "invalid offset"
_MAX_OFFSET = 50
_MAX_LISTED_GROUPS = 64  # above this group count, groups are assigned to folds by hash
# With the user's own seed, the draws would equal any column that the user made with `rand(seed)`.
_DRAW_SEED_OFFSET = 0x2545F4914F6CDD1D


@dataclass(frozen=True)
class RowStatistics:
    """What a `BatchReader` counts during a pass. It merges with `+`."""

    violations: Counter[str] = field(default_factory=Counter)  # maps each failed check to its row count
    # A sample of invalid label values, formatted for the error message.
    invalid_labels: Counter[str] = field(default_factory=Counter)
    classes: Counter[int] = field(default_factory=Counter)
    # Row count per group. Incomplete if there are more than `_MAX_LISTED_GROUPS` groups.
    groups: Counter[int] = field(default_factory=Counter)
    # Maps each role to the fingerprint of all fields of its rows.
    fingerprints: Counter[str] = field(default_factory=Counter)
    # Maps each role to the sum of its feature hashes.
    hash_sums: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: RowStatistics) -> RowStatistics:
        return RowStatistics(**{name: counts + vars(other)[name] for name, counts in vars(self).items()})

    def add_groups(self, groups: Array | None) -> None:
        if groups is not None and len(self.groups) <= _MAX_LISTED_GROUPS:
            self.groups.update(np.setdiff1d(groups, NO_GROUP)[: _MAX_LISTED_GROUPS + 1].tolist())

    def list_groups(self) -> Array | None:
        """Return the sorted groups of the labeled rows, or None if there are none or too many to list."""
        return np.array(sorted(self.groups)) if 0 < len(self.groups) <= _MAX_LISTED_GROUPS else None


@dataclass(frozen=True)
class ParsedFeatures:
    """The valid features of an Arrow batch. The readers of several labels can share them."""

    digests: RowDigests
    indices: Array  # the index of each row in the batch
    violations: Counter[str]  # the counts of invalid rows, by failed check

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, feature_count: int) -> ParsedFeatures:
        violations: Counter[str] = Counter()
        matrix, indices = read_matrix(batch, feature_count, violations)
        return cls(RowDigests(matrix), indices, violations)


@dataclass(frozen=True)
class ParsedBatch:
    """The rows of an Arrow batch that have valid features."""

    block: Block
    indices: Array  # the index of each row in the batch
    role_masks: dict[str, Array]  # maps each role to a row mask over `block`; unlabeled includes validation

    def split_by_role(self, is_included: Array | bool = True) -> Iterator[tuple[str, Block]]:
        """Yield (role, block) for each role that has rows in the mask `is_included`."""
        for role, role_mask in self.role_masks.items():
            if (mask := role_mask & is_included).any():
                rows = self.block.take(mask)
                yield role, Block.from_arrays(rows.features) if role == UNLABELED else rows


@dataclass(frozen=True)
class InputColumns:
    """The names of the columns that a fit reads, and the settings for reading them."""

    features: str
    label: str
    family: Family
    unlabeled: str | None = None
    weight: str | None = None
    offset: str | None = None
    validation: str | None = None
    reads_validation_labels: bool = False
    fold: str | None = None
    group: str | None = None
    domain: str | None = None
    pair: str | None = None
    keeps_corrupt_rows: bool = False
    num_folds: int = 1
    seed: int = 0
    known_domains: tuple[DomainKey, ...] = ()  # the domain keys of the fitted model
    has_draws: bool = False  # whether the columns include `build_draw_column`

    @property
    def assigns_folds(self) -> bool:
        """Whether the fit assigns the folds, as there is no fold column."""
        return self.num_folds > 1 and not self.fold

    def select_columns(self, frame: DataFrame) -> DataFrame:
        """Return the columns that `BatchReader` parses, under fixed names."""
        scalars = self.build_scalar_columns(frame)
        return frame.select(*FeaturesColumn.from_frame(frame, self.features).to_flat_columns(), *scalars)

    def build_scalar_columns(self, frame: DataFrame) -> list[Column]:
        """Return the columns of `select_columns` other than the features."""
        label = select_label(frame, self.label, self.unlabeled)
        if self.validation and not self.reads_validation_labels:
            label = F.when(~self._build_validation_flag(frame), label)
        columns = [label.alias("label")]
        if self.reads_validation_labels:
            columns.append(self._build_validation_flag(frame).alias("validation"))
        if self.weight:
            columns.append(select_numeric(frame, self.weight, "weightCol").alias("weight"))
        if self.offset:
            columns.append(select_numeric(frame, self.offset, "offsetCol").alias("offset"))
        if self.fold:
            columns.append(select_numeric(frame, self.fold, "foldCol").alias("fold"))
        if self.group:
            columns.append(select_group_key(frame, self.group, "groupCol").alias("group"))
        if self.domain:
            columns.append(self.build_domain_key(frame))
        if self.pair:
            columns.append(select_domain_key(frame, self.pair, param="pairCol").alias(PAIR))
        if self.has_draws:
            columns.append(self.build_draw_column())
        return columns

    def build_draw_column(self) -> Column:
        """Return the column `DRAW`, of uniform random numbers that are equal for all labels of one DataFrame."""
        return F.rand((self.seed + _DRAW_SEED_OFFSET) % 2**62).alias(DRAW)

    def build_domain_key(self, frame: DataFrame) -> Column:
        """Return the column `DOMAIN`, in which equal values have one spelling."""
        assert self.domain
        keys = add_collated_keys(frame, self.domain, self.known_domains)
        return select_domain_key(frame, self.domain, keys).alias(DOMAIN)

    def select_unlabeled_rows(self, frame: DataFrame) -> DataFrame:
        """Return the rows of `frame` that have no label or are validation rows."""
        return frame.where(
            select_label(frame, self.label, self.unlabeled).isNull() | self._build_validation_flag(frame)
        )

    def _build_validation_flag(self, frame: DataFrame) -> Column:
        return select_flag(frame, self.validation, "validationIndicatorCol")

    def has_role(self, role: str) -> Column:
        """Return the condition that a row of `select_columns` has `role`."""
        is_validation = "validation" if self.reads_validation_labels else "false"
        # Each operator of a `Column` takes several calls to the JVM, and a SQL expression takes one.
        conditions = {
            LABELED: f"label is not null and not {is_validation}",
            UNLABELED: f"label is null or {is_validation}",
            VALIDATION: f"label is not null and {is_validation}",
        }
        return F.expr(conditions[role])

    def validate_rows(self, statistics: RowStatistics, feature_count: int) -> None:
        """Raise `InputError` for the first check that some rows failed."""
        examples = ", ".join(sorted(statistics.invalid_labels)[:3])
        messages = {
            NULL: (self.features, "is null", "Drop those rows or fill them in."),
            NOT_FINITE: (
                self.features,
                "has NaN, null or infinite values",
                "Drop those rows, or use Imputer.",
            ),
            WRONG_SIZE: (
                self.features,
                f"does not have {feature_count:,} values",
                "Give all vectors one size.",
            ),
            _INFINITE_LABEL: (self.label, "is infinite", "Drop those rows, or make their label null."),
            _INVALID_LABEL: (
                self.label,
                f"is not {self.family.label_rule} (such as {examples})",
                self.family.label_hint,
            ),
            _INVALID_OFFSET: (
                self.offset,
                f"is missing, or beyond ±{_MAX_OFFSET},",
                "Labeled rows need the logarithm of their exposure there, not the exposure itself.",
            ),
            _INVALID_WEIGHT: (
                self.weight,
                "is negative, infinite or missing",
                "Labeled rows need a weight of 0 or more.",
            ),
            _INVALID_FOLD: (
                self.fold,
                f"is not one of 0 to {self.num_folds - 1}",
                "Renumber the folds, or set numFolds.",
            ),
        }
        for violation, (column, message, hint) in messages.items():
            if row_count := statistics.violations[violation]:
                raise InputError(f"Column '{column}' {message} on {format_count(row_count, 'row')}. {hint}")


@dataclass(frozen=True)
class LenientInputColumns(InputColumns):
    """Skips rows with null or infinite features, as `transform` does, instead of raising an error."""

    def validate_rows(self, statistics: RowStatistics, feature_count: int) -> None:
        violations = Counter({WRONG_SIZE: statistics.violations[WRONG_SIZE]})
        super().validate_rows(RowStatistics(violations), feature_count)


@dataclass(frozen=True)
class BatchReader:
    """Parses Arrow batches of `inputs.select_columns` on the executors."""

    inputs: InputColumns
    feature_count: int
    columns: Array | None = None  # indices of the features to select; None selects all
    bounds: OutlierBounds | None = None  # unlabeled and validation rows outside these bounds are skipped
    groups: Array | None = None  # sorted group keys; None above `_MAX_LISTED_GROUPS` groups
    exclusion: RowExclusion | None = None  # labeled rows to skip

    @property
    def selected_feature_count(self) -> int:
        return self.feature_count if self.columns is None else len(self.columns)

    def read_blocks(
        self, batches: Iterable[pa.RecordBatch], statistics: RowStatistics
    ) -> Iterator[tuple[str, Block]]:
        """Yield (role, block) for the valid rows of one partition, and update `statistics`."""
        reader = PartitionReader(self, statistics)
        for batch in batches:
            yield from reader.read_batch(batch).split_by_role()

    def select_features(self, block: Block) -> Block:
        return block if self.columns is None else block.select_features(self.columns)

    def parse_batch(
        self, batch: pa.RecordBatch, statistics: RowStatistics, parsed_features: ParsedFeatures | None = None
    ) -> ParsedBatch:
        """Return the rows of `batch` with all their features, and count its violations in `statistics`."""
        parsed_features = parsed_features or ParsedFeatures.from_batch(batch, self.feature_count)
        features, indices = parsed_features.digests.features, parsed_features.indices
        statistics.violations.update(parsed_features.violations)

        def read_column(name: str, default: float) -> Array:
            if name not in batch.schema.names:
                return np.full(len(indices), default)
            return batch[name].to_numpy(zero_copy_only=False)[indices]

        labels, weights = read_column("label", np.nan), read_column("weight", 1.0)
        folds, offsets = read_column("fold", 0), read_column("offset", 0.0)
        has_label, is_validation = ~np.isnan(labels), read_column("validation", False)
        is_valid = self._check_fields(labels, weights, offsets, np.where(is_validation, 0, folds), statistics)
        is_usable = has_label & is_valid & (weights > 0)
        if self.inputs.family.has_classes:
            statistics.classes.update(np.flatnonzero(np.bincount(labels[is_usable].astype(int))).tolist())
        role_masks = {
            LABELED: is_usable & ~is_validation,
            UNLABELED: ~has_label | is_validation,
            VALIDATION: is_usable & is_validation,
        }
        block = Block(
            features,
            labels,
            weights,
            np.where(role_masks[LABELED], folds, 0).astype(int),
            read_column("group", NO_GROUP) if self.inputs.group else None,
            offsets if self.inputs.offset else None,
        )
        return ParsedBatch(block, indices, role_masks)

    def _check_fields(
        self, labels: Array, weights: Array, offsets: Array, folds: Array, statistics: RowStatistics
    ) -> Array:
        """Return the mask of the rows that pass all checks, and count the others in `statistics`."""
        has_label = ~np.isnan(labels)
        is_fold_index = (folds >= 0) & (folds < self.inputs.num_folds) & (folds == np.floor(folds))
        masks = {
            _INFINITE_LABEL: np.abs(labels) > 1e150,
            _INVALID_LABEL: has_label & ~self.inputs.family.is_valid_label(labels),
            _INVALID_OFFSET: has_label & ~(np.abs(offsets) <= _MAX_OFFSET),
            _INVALID_WEIGHT: has_label & ~(np.isfinite(weights) & (weights >= 0)),
            _INVALID_FOLD: has_label & ~is_fold_index,
        }
        statistics.violations.update({violation: int(mask.sum()) for violation, mask in masks.items()})
        statistics.invalid_labels.update(
            f"{label:g}" for label in np.unique(labels[masks[_INVALID_LABEL]])[:3]
        )
        return ~np.logical_or.reduce(list(masks.values()))


class PartitionReader:
    """Applies `reader` to the batches of one partition, in order, and updates `statistics`."""

    def __init__(self, reader: BatchReader, statistics: RowStatistics) -> None:
        self._reader, self._statistics, inputs = reader, statistics, reader.inputs
        # With a quadratic loss and at most `TEXT_FEATURES` features, the moments suffice, so no later pass has
        # to reproduce the fold assignment.
        is_single_pass = inputs.family.is_quadratic and reader.feature_count <= TEXT_FEATURES
        self._fold_assigner = (
            StreamingFoldAssigner(inputs.num_folds, inputs.seed, get_partition_id(), is_single_pass)
            if inputs.assigns_folds
            else None
        )

    def read_batch(self, batch: pa.RecordBatch, features: ParsedFeatures | None = None) -> ParsedBatch:
        """Return the rows with their folds and selected features. A row that the reader skips has no role."""
        reader = self._reader
        features = features or ParsedFeatures.from_batch(batch, reader.feature_count)
        parsed = reader.parse_batch(batch, self._statistics, features)
        self._add_fingerprints(parsed, features.digests.compute_hashes(0))
        block, masks = parsed.block, parsed.role_masks
        if reader.exclusion and masks[LABELED].any():
            indices = np.flatnonzero(masks[LABELED])
            masks[LABELED][indices] = ~reader.exclusion.match_rows(block.take(indices))
        if reader.bounds:
            is_inlier = reader.bounds.contains_rows(block.features)
            masks[UNLABELED] &= is_inlier
            masks[VALIDATION] &= is_inlier
        if self._fold_assigner and (is_labeled := masks[LABELED]).any():
            block.folds[is_labeled] = self._fold_assigner.assign_folds(
                block, reader.groups, is_labeled, features.digests
            )
            self._statistics.add_groups(None if block.groups is None else block.groups[is_labeled])
        return replace(parsed, block=reader.select_features(block))

    def _add_fingerprints(self, parsed: ParsedBatch, hashes: Array) -> None:
        without_features = replace(parsed.block, features=np.empty((len(hashes), 0)))
        for role, block in replace(parsed, block=without_features).split_by_role():
            role_hashes = hashes[parsed.role_masks[role]]
            self._statistics.fingerprints[role] += compute_fingerprint(block, role_hashes)
            self._statistics.hash_sums[role] += int(role_hashes.sum())
