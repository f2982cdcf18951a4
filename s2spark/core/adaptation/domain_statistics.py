"""The mergeable statistics of one domain's rows: their moments, and random samples."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.adaptation import LABELED_ROWS, SAMPLE_ROWS, Domain
from s2spark.core.adaptation.covariance import MAX_EIGENVECTOR_ELEMENTS
from s2spark.core.adaptation.domain import CLASS_SAMPLE_ROWS, MAX_DENSE_ELEMENTS
from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block, stack_blocks
from s2spark.core.data.folds import hash_rows
from s2spark.core.data.moments import Moments
from s2spark.core.data.outliers import OutlierBounds
from s2spark.core.data.paired_scans import PairedScans
from s2spark.core.data.row_keys import match_row_keys

DomainKey = str | None  # a domain's value, as a string
# The values of `Block.roles`. Validation rows have labels, but are not part of the source.
ROW_ROLES = UNLABELED_ROW, LABELED_ROW, VALIDATION_ROW = range(3)

# The outlier-detection sample size: the total value count, and the minimum row count per domain.
_SAMPLE_VALUES, _MIN_SAMPLE_ROWS = 2**22, 64
# The value budget of all domains' classification samples; each has a limit of at least `SAMPLE_ROWS`.
_CLASS_SAMPLE_VALUES = 2**25
_MOMENT_VECTORS = 5


def needs_sample(has_classes: bool, feature_count: int) -> bool:
    """Return whether adaptation needs a sample of a domain's rows in addition to their moments."""
    return has_classes or not _has_scatter(feature_count)


def choose_sample_sizes(
    has_classes: bool, feature_count: int, values_per_row: int, domain_count: int
) -> tuple[int, int]:
    """Return the sample sizes for all rows of a domain, and for its labeled rows."""
    row_count = MAX_DENSE_ELEMENTS // max(values_per_row, 1)
    if not needs_sample(has_classes, feature_count):
        row_count = _SAMPLE_VALUES // (domain_count * feature_count)
    max_rows = SAMPLE_ROWS
    if has_classes:
        max_rows = int(
            np.clip(_CLASS_SAMPLE_VALUES // (domain_count * feature_count), max_rows, CLASS_SAMPLE_ROWS)
        )
    labeled_size = min(max(MAX_DENSE_ELEMENTS // feature_count, 1), LABELED_ROWS)
    return min(max(row_count, _MIN_SAMPLE_ROWS), max_rows), labeled_size


@dataclass(frozen=True)
class Sampling:
    """The sampling fractions and filters for one domain's rows."""

    fraction: float = 1.0  # the sampling rate for all rows
    labeled_fraction: float = 1.0
    validation_fraction: float = 1.0
    bounds: OutlierBounds | None = None  # rows outside these bounds are excluded
    excluded_keys: Array | None = None  # the keys of labeled rows to exclude
    key_bits: int = 0
    standards: Array | None = None  # the values of `Block.pairs` whose scans are kept

    def fit_to_counts(self, counts: Array, sizes: tuple[int, int]) -> Sampling:
        """Return a copy whose fractions sample `sizes`, from `choose_sample_sizes`, of `counts` rows by role."""
        totals = np.array([sum(counts), *counts[LABELED_ROW:]]).clip(min=1)
        fractions = np.array([sizes[0], sizes[1], sizes[1]]) / totals
        return replace(
            self, fraction=fractions[0], labeled_fraction=fractions[1], validation_fraction=fractions[2]
        )


@dataclass(frozen=True)
class DomainStatistics:
    """Each row is in one of `sample`, `buffered` and `moments`."""

    moments: Moments
    buffered: tuple[Block, ...]  # blocks buffered while they need less memory than their `Moments`
    sample: tuple[Block, ...]
    labeled: tuple[Block, ...]  # a sample of the labeled and validation rows
    counts: Array  # the row count of each role
    excluded_count: int
    fingerprint: int  # the sum of the labeled rows' hashes
    scans: PairedScans | None = None  # the summed scans of the transfer standards

    @classmethod
    def from_block(cls, block: Block, sampling: Sampling, random: np.random.Generator) -> DomainStatistics:
        """Return the statistics of `block`, which must have `roles`."""
        if sampling.excluded_keys is not None:
            is_excluded = match_row_keys(block.features, sampling.excluded_keys, sampling.key_bits)
            block = block.take(~is_excluded | (block.roles == UNLABELED_ROW))
        row_count, block = len(block), sampling.bounds.select_inliers(block) if sampling.bounds else block
        assert block.roles is not None
        roles, draws = block.roles, random.random(len(block))
        fractions = np.array([0, sampling.labeled_fraction, sampling.validation_fraction])
        rows, is_sampled = Block.from_arrays(block.features), draws < sampling.fraction
        counts = np.bincount(roles, minlength=len(ROW_ROLES))
        fingerprint = sum_row_hashes(block.take(roles == LABELED_ROW)) if counts[LABELED_ROW] else 0
        samples = _select_rows(rows, is_sampled), _select_rows(block, draws < fractions[roles])
        empty = Moments.empty(block.feature_count)
        scans, buffered = _sum_scans(block, sampling.standards), _select_rows(rows, ~is_sampled)
        return cls(empty, buffered, *samples, counts, row_count - len(block), fingerprint, scans)

    def __add__(self, other: DomainStatistics) -> DomainStatistics:
        return DomainStatistics(
            self.moments + other.moments,
            self.buffered + other.buffered,
            self.sample + other.sample,
            self.labeled + other.labeled,
            self.counts + other.counts,
            self.excluded_count + other.excluded_count,
            (self.fingerprint + other.fingerprint) % 2**64,
            self.scans + other.scans if self.scans and other.scans else self.scans or other.scans,
        ).minimize_storage()

    @property
    def stored_value_count(self) -> int:
        """The approximate number of stored values."""
        moments_size = self._moments_size if self.moments.count else 0
        scans_size = self.scans.sums.size if self.scans else 0
        return _count_stored_values(self.buffered + self.sample + self.labeled) + moments_size + scans_size

    def minimize_storage(self) -> DomainStatistics:
        """Return the statistics with `buffered` merged into `moments`, if that needs less memory."""
        if _count_stored_values(self.buffered) < self._moments_size:
            return self
        return replace(self, moments=self._merge_moments(self.buffered), buffered=())

    def to_domain(self) -> Domain:
        """Return the domain. Its labeled rows have `roles`."""
        sample = stack_blocks(self.sample).features if self.sample else None
        labeled = stack_blocks(self.labeled) if self.labeled else None
        return Domain(self._merge_moments(self.buffered + self.sample), sample, labeled)

    def _merge_moments(self, blocks: tuple[Block, ...]) -> Moments:
        if not blocks:
            return self.moments
        rows = stack_blocks(blocks)
        return self.moments + Moments.from_block(rows, _has_scatter(rows.feature_count), extremes=True)

    @property
    def _moments_size(self) -> int:
        feature_count = len(self.moments.center)
        scatter_size = feature_count**2 if _has_scatter(feature_count) else 0
        return _MOMENT_VECTORS * feature_count + scatter_size


def sum_row_hashes(rows: Block) -> int:
    """Return the sum of the content hashes of `rows` modulo 2⁶⁴, which is independent of order and partitioning."""
    return int(hash_rows(rows.features, 0).sum())


def _sum_scans(block: Block, standards: Array | None) -> PairedScans | None:
    if block.pairs is None or standards is None:
        return None
    rows = np.flatnonzero(np.isin(block.pairs, standards))
    return PairedScans.from_rows(block.pairs[rows], block.features[rows]) if len(rows) else None


def _has_scatter(feature_count: int) -> bool:
    return feature_count**2 <= MAX_EIGENVECTOR_ELEMENTS


def _select_rows(block: Block, mask: Array) -> tuple[Block, ...]:
    return (block.take(mask),) if mask.any() else ()


def _count_stored_values(blocks: tuple[Block, ...]) -> int:
    return sum(int(block.features.size) + len(block) for block in blocks)
