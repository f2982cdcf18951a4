"""Aggregate each domain's rows, and fit its model in the task that merges its aggregate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from s2spark.core.adaptation import AdaptedModel, Domain, Shift, Source
from s2spark.core.adaptation.covariance import Covariance
from s2spark.core.adaptation.domain import CLASS_SAMPLE_ROWS
from s2spark.core.adaptation.domain_statistics import (
    LABELED_ROW,
    VALIDATION_ROW,
    DomainKey,
    DomainStatistics,
    Sampling,
    choose_sample_sizes,
    needs_sample,
)
from s2spark.core.adaptation.history import LabelHistory, Sketch
from s2spark.core.adaptation.pairing import PairPlan, choose_max_standards, sort_keys
from s2spark.core.adapter import Adapter, DomainModel, EarlierDomain
from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block, stack_blocks
from s2spark.core.data.moments import Moments
from s2spark.core.data.outliers import OutlierBounds
from s2spark.core.data.paired_scans import PairedScans
from s2spark.core.data.training import LABELED, UNLABELED, VALIDATION
from s2spark.core.diagnostics.class_curves import ScoreHistograms
from s2spark.core.diagnostics.errors import Errors
from s2spark.core.diagnostics.novelty import NoveltyModel
from s2spark.core.diagnostics.profile import Profile, estimate_profile_bytes
from s2spark.core.limits import GRAM_FEATURES, MAX_DOMAINS
from s2spark.core.model_selection.source_statistics import summarize_target
from s2spark.core.paired_adaptation import Pairs
from s2spark.exceptions import InputError
from s2spark.model.fitted_model import validate_domain_count
from s2spark.spark.aggregators import RowAggregator
from s2spark.spark.batches import limit_batch_size
from s2spark.spark.by_domain import aggregate_by_domain
from s2spark.spark.domain_keys import find_key_indices, get_domain_type
from s2spark.spark.input_columns import DOMAIN, PAIR, BatchReader, InputColumns, RowStatistics
from s2spark.spark.input_rows import InputRows
from s2spark.spark.loader import TrainingDataLoader
from s2spark.spark.messages import Partials, get_partition_id
from s2spark.spark.pairs import count_shared_pairs, validate_pair_column
from s2spark.spark.pass_runner import create_no_rows_error
from s2spark.spark.progress import Progress
from s2spark.spark.session import estimate_core_count

_PARTIAL_CLASSES: tuple[type, ...] = (Block, OutlierBounds, DomainStatistics, Moments, RowStatistics)
_PARTIAL_CLASSES += (
    AdaptedModel,
    Sketch,
    Covariance,
    DomainModel,
    Errors,
    ScoreHistograms,
    LabelHistory,
    PairedScans,
    Profile,
    NoveltyModel,
    Shift,
)
_TASK_VALUES = 2**24  # maximum value count of a task's buffered rows, and of its partial aggregates
# Minimum rows per feature, task and domain, so that a scatter matrix is much smaller than its input rows.
_ROWS_PER_FEATURE = 8


@dataclass(frozen=True)
class DomainResults:
    models: dict[DomainKey, DomainModel]
    corrupt: list[int]  # indices of the adapter's features in which excluded rows are outliers
    passes: int


@dataclass(frozen=True)
class Domains:
    """The domains of a DataFrame. Without a domain column, all its rows form one domain."""

    inputs: InputColumns
    rows: InputRows
    counts: dict[DomainKey, Array]  # the counts of unlabeled, labeled and validation rows
    data_type: DataType | None = None  # the type of the domain column
    sampling: Sampling = field(default_factory=Sampling)  # the settings that all domains share
    pairs: Pairs | None = None  # the transfer standards whose replicate rows are collected
    pair_plan: PairPlan | None = None  # the standards whose scans a pass collects

    @classmethod
    def from_frame(cls, dataset: DataFrame, inputs: InputColumns) -> Domains:
        """Count the rows of each domain by role, in a query that reads no features."""
        if inputs.pair:
            validate_pair_column(dataset, inputs)
        rows = InputRows.from_dataset(dataset, inputs)
        has_weight = F.col("weight") > 0 if inputs.weight else F.lit(True)
        role_conditions = (
            F.col("label").isNull(),
            inputs.has_role(LABELED) & has_weight,
            inputs.has_role(VALIDATION) & has_weight,
            F.col(PAIR).isNotNull() if inputs.pair else F.lit(False),
        )
        key = F.col(DOMAIN) if inputs.domain else F.lit(None).cast("string")
        domain_rows = (
            rows.frame.groupBy(key).agg(*map(F.count_if, role_conditions)).limit(MAX_DOMAINS + 1).collect()
        )
        if not domain_rows:
            raise create_no_rows_error()
        validate_domain_count(len(domain_rows))
        data_type = get_domain_type(dataset, inputs.domain) if inputs.domain else None
        domains = cls(inputs, rows, {row[0]: np.array(row[1:-1]) for row in domain_rows}, data_type)
        if not inputs.pair:
            return domains
        keys = sort_keys([row[0] for row in domain_rows if row[-1]])
        shared_counts = (
            count_shared_pairs(rows.frame, choose_max_standards(len(keys))) if len(keys) > 1 else {}
        )
        pairs = Pairs(inputs.pair, shared_counts, keys)
        pairs.validate_counts(domains.sizes)
        return replace(domains, pairs=pairs)

    @property
    def sizes(self) -> dict[DomainKey, int]:
        return {key: int(counts.sum()) for key, counts in self.counts.items()}

    @property
    def totals(self) -> Array:
        return np.sum(list(self.counts.values()), axis=0)

    def adapt_domains(
        self, adapter: Adapter, feature_count: int, columns: Array, progress: Progress
    ) -> DomainResults:
        """Run `adapter` on each domain in Spark tasks. Its features are the `columns` of `feature_count` inputs."""
        progress.start_step(f"adapting to {len(self.counts):,} domains", remaining=0)
        reader, source = BatchReader(self.inputs, feature_count, columns), adapter.source
        model_bytes = 8 * source.family.outputs * len(columns) + estimate_profile_bytes(
            len(columns), adapter.domain_count
        )
        models, bounds = self.aggregate_without_outliers(
            reader, source.has_classes, partial(_solve_domain, adapter), model_bytes, progress
        )
        if error_message := next((result for result in models.values() if isinstance(result, str)), None):
            raise InputError(error_message)
        if not self.inputs.domain:
            target = models[None]
            if 0 < target.repeated_source_rows < self.totals.sum() - target.excluded_count:
                return self._exclude_source(source, target).adapt_domains(
                    adapter, feature_count, columns, progress
                )
        corrupt_columns = {
            column for domain_bounds in bounds.values() for column in domain_bounds.columns.tolist()
        }
        return DomainResults(models, sorted(corrupt_columns), 3 if bounds else 2)

    def adapt_paired_domains(
        self,
        adapter: Adapter,
        known: Mapping[DomainKey, EarlierDomain],
        feature_count: int,
        columns: Array,
        progress: Progress,
    ) -> DomainResults:
        """Run `adapt_domains` on the references, then on the domains that they calibrate, as `Pairs` orders them."""
        assert self.pairs is not None
        results = []

        def run_pass(adapter: Adapter, plan: PairPlan, keys: list[DomainKey]) -> dict[DomainKey, DomainModel]:
            domains = self if len(keys) == len(self.counts) else self._select_domains(keys)
            results.append(
                replace(domains, pair_plan=plan).adapt_domains(adapter, feature_count, columns, progress)
            )
            return results[-1].models

        models = self.pairs.adapt_domains(adapter, self.counts, known, run_pass)
        corrupt_columns = sorted({column for result in results for column in result.corrupt})
        return DomainResults(models, corrupt_columns, sum(result.passes for result in results))

    def aggregate_without_outliers(
        self,
        reader: BatchReader,
        has_classes: bool,
        finalize: Callable[[bool, DomainKey, DomainStatistics], Any],
        nbytes: int,
        progress: Progress,
    ) -> tuple[dict[DomainKey, Any], dict[DomainKey, OutlierBounds]]:
        """Return `finalize(detects_outliers, key, rows)` for each domain, and the bounds of those that have outliers.

        If `finalize` returns `OutlierBounds`, that domain is aggregated again without the rows outside them.
        """
        detects_outliers = not self.inputs.keeps_corrupt_rows
        results = self._aggregate_domains(
            reader, has_classes, {}, partial(finalize, detects_outliers), nbytes
        )
        if bounds := {key: result for key, result in results.items() if isinstance(result, OutlierBounds)}:
            progress.start_step("excluding corrupt rows", remaining=0)
            results |= self._select_domains(list(bounds))._aggregate_domains(
                reader, has_classes, bounds, partial(finalize, False), nbytes
            )
        return results, bounds

    def _exclude_source(self, source: Source, model: DomainModel) -> Domains:
        """Return the single target without the source's rows, which `model` found in it."""
        domains = self._drop_labeled_rows() if model.fingerprint else self
        return replace(domains, sampling=Sampling(excluded_keys=source.row_keys, key_bits=source.key_bits))

    def _drop_labeled_rows(self) -> Domains:
        """Return the domains without their labeled rows. Validation rows remain."""
        counts = {key: role_counts * [1, 0, 1] for key, role_counts in self.counts.items()}
        return replace(self, rows=self.rows.where(self.inputs.has_role(UNLABELED)), counts=counts)

    def _select_domains(self, keys: list[DomainKey]) -> Domains:
        if not self.inputs.domain:
            return self
        column = F.col(DOMAIN)
        is_selected = column.isin([key for key in keys if key is not None]) | (
            column.isNull() & F.lit(None in keys)
        )
        return replace(
            self, rows=self.rows.where(is_selected), counts={key: self.counts[key] for key in keys}
        )

    def _aggregate_domains(
        self,
        reader: BatchReader,
        has_classes: bool,
        bounds: Mapping[DomainKey, OutlierBounds | None],
        finalize: Callable[[DomainKey, DomainStatistics], Any],
        nbytes: int,
    ) -> dict[DomainKey, Any]:
        """Return `finalize(key, rows)` for each domain, from one pass. `nbytes` estimates the size of one result."""
        rows, domain_count, feature_count = self.rows, len(self.counts), reader.selected_feature_count
        values_per_row = reader.feature_count
        if values_per_row > GRAM_FEATURES and (
            first_row := rows.frame.selectExpr("array_size(values)").first()
        ):
            values_per_row = first_row[0] or 1
        sample_sizes = choose_sample_sizes(has_classes, feature_count, values_per_row, domain_count)
        standards, pair_values = (
            (self.pair_plan.indices, self.pair_plan.values) if self.pair_plan else ({}, [])
        )
        samplings = {
            key: replace(
                self.sampling.fit_to_counts(role_counts, sample_sizes),
                bounds=bounds.get(key),
                standards=standards.get(key),
            )
            for key, role_counts in self.counts.items()
        }
        # Each task may emit one partial aggregate per domain, so the task count decreases with `domain_count`.
        core_count = estimate_core_count(rows.frame.sparkSession)
        rows_per_task = domain_count * _ROWS_PER_FEATURE * feature_count
        rows = rows.coalesce(core_count * (1 + int(self.totals.sum()) // (core_count * rows_per_task)))
        with limit_batch_size(self.rows.frame, reader.feature_count, values_per_row):
            return aggregate_by_domain(
                rows,
                _DomainAggregator(reader, samplings, pair_values),
                finalize,
                domain_count,
                domain_count * nbytes,
            )


def summarize_single_target(loader: TrainingDataLoader, adapts: bool, reads_labels: bool = True) -> Domain:
    """Return a search's unlabeled and validation rows as one domain.

    A Spark pass runs only if the driver lacks the sample that `adapts` needs, or the labels of `reads_labels`.
    """
    data = loader.data
    target = summarize_target(data.unlabeled, data.validation, loader.family.has_classes)
    lacks_sample = target.sample is None and data.unlabeled.count > 0
    lacks_labels = reads_labels and target.labeled is None and data.validation.count > 0
    reads_sample = lacks_sample and adapts and needs_sample(loader.family.has_classes, data.feature_count)
    if lacks_labels or (reads_sample and target.moments.scatter is None):
        return _read_target(loader)
    if reads_sample:  # the moments are known, so Spark sends only a fraction of the rows to Python
        fraction = min(CLASS_SAMPLE_ROWS / loader.unlabeled_count, 1.0)
        return replace(target, sample=_read_target(loader, fraction).sample)
    return replace(target, sample=loader.sample) if lacks_sample else target


def _read_target(loader: TrainingDataLoader, fraction: float = 1.0) -> Domain:
    """Return the domain of a random `fraction` of the unlabeled and validation rows.

    If the first pass read a sample, the rows are among it, because no others were checked for corrupt values.
    """
    inputs, dataset = replace(loader.context.inputs, fold=None), loader.context.dataset
    loader.pass_runner.begin_pass("sampling the unlabeled rows")
    unlabeled_fraction = min(fraction, loader.pass_runner.unlabeled_fraction)
    counts = np.ceil(count_target_rows(loader) * [unlabeled_fraction, 0, fraction]).astype(int)
    sample = InputRows.from_dataset(dataset, inputs).sample(unlabeled_fraction, fraction)
    rows = Domains(inputs, sample, {None: counts})._drop_labeled_rows()
    reader = BatchReader(inputs, loader.pass_runner.feature_count, loader.columns)
    has_classes = loader.family.has_classes
    return rows._aggregate_domains(
        reader, has_classes, {None: loader.bounds}, lambda _, statistics: statistics, 0
    )[None].to_domain()


def count_target_rows(loader: TrainingDataLoader) -> Array:
    """Return the single target's row count for each role, as in `Domains.counts`."""
    return np.array([loader.unlabeled_count - loader.data.validation.count, 0, loader.data.validation.count])


def _solve_domain(
    adapter: Adapter, detects_outliers: bool, key: DomainKey, rows: DomainStatistics
) -> DomainModel | OutlierBounds | str:
    try:
        return adapter.adapt_rows(rows, detects_outliers, key)
    except InputError as error:  # the driver raises the returned message without a Java stack trace
        return str(error)


@dataclass(frozen=True)
class _DomainAggregator(RowAggregator):
    """Returns the `DomainStatistics` of each domain."""

    samplings: Mapping[DomainKey, Sampling]
    pair_values: Sequence[str]  # see `PairPlan`

    partial_classes = _PARTIAL_CLASSES

    def aggregate_rows(self, batches: Iterator[pa.RecordBatch], statistics: RowStatistics) -> Partials:
        partials: dict[DomainKey, DomainStatistics] = {}
        random = np.random.default_rng([get_partition_id(), self.reader.inputs.seed % 2**64])
        for blocks, key_indices, keys in self._buffer_batches(batches, statistics):
            rows = stack_blocks(blocks)
            blocks.clear()
            order = np.argsort(key_indices, kind="stable")
            boundaries = np.cumsum(np.bincount(key_indices, minlength=len(keys)))[:-1]
            for key, indices in zip(keys, np.split(order, boundaries), strict=True):
                domain_rows = DomainStatistics.from_block(
                    rows.take(indices), self.samplings.get(key, Sampling()), random
                )
                partials[key] = (
                    partials[key] + domain_rows if key in partials else domain_rows.minimize_storage()
                )
            del rows
            if sum(domain_rows.stored_value_count for domain_rows in partials.values()) > _TASK_VALUES:
                yield from (((DOMAIN, key), partials.pop(key)) for key in list(partials))
        yield from (((DOMAIN, key), domain_rows) for key, domain_rows in partials.items())

    def _buffer_batches(
        self, batches: Iterator[pa.RecordBatch], statistics: RowStatistics
    ) -> Iterator[tuple[list[Block], Array, list[DomainKey]]]:
        """Yield blocks, each row's index into the keys, and the keys. One batch has too few rows of each domain."""
        blocks: list[Block] = []
        key_indices: list[Array] = []
        index_by_key: dict[DomainKey, int] = {}
        value_count = 0
        for batch in batches:
            parsed = self.reader.parse_batch(batch, statistics)
            column = batch[DOMAIN] if self.reader.inputs.domain else pa.nulls(len(batch), pa.string())
            encoded = column.dictionary_encode(null_encoding="encode")
            batch_keys = encoded.dictionary.to_pylist()
            index_by_code = np.array(
                [index_by_key.setdefault(key, len(index_by_key)) for key in batch_keys], int
            )
            masks = parsed.role_masks
            roles = LABELED_ROW * masks[LABELED] + VALIDATION_ROW * masks[VALIDATION]
            is_used = masks[LABELED] | masks[UNLABELED]
            key_indices.append(index_by_code[encoded.indices.to_numpy()[parsed.indices[is_used]]])
            pairs = (
                find_key_indices(batch[PAIR], self.pair_values)[parsed.indices] if self.pair_values else None
            )
            blocks.append(
                self.reader.select_features(replace(parsed.block, roles=roles, pairs=pairs).take(is_used))
            )
            value_count += blocks[-1].features.size + 4 * len(batch)
            if value_count > _TASK_VALUES:
                yield blocks, np.concatenate(key_indices), list(index_by_key)
                blocks, key_indices, index_by_key, value_count = [], [], {}, 0
        if blocks:
            yield blocks, np.concatenate(key_indices), list(index_by_key)
