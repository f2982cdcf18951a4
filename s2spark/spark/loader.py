"""Load a DataFrame into the core's `TrainingData`, stored as the plan specifies."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import TypeVar

import numpy as np
from pyspark.sql import DataFrame

from s2spark.core.adaptation.domain_statistics import sum_row_hashes
from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import Block, stack_blocks
from s2spark.core.data.label_outliers import describe_label_outliers, find_label_outliers
from s2spark.core.data.moments import WideMoments
from s2spark.core.data.outliers import SENTINEL_HINT, OutlierBounds, find_corrupt_labeled_values
from s2spark.core.data.sampling import RowSample
from s2spark.core.data.training import LABELED, ROLES, UNLABELED, VALIDATION, RoleRows, TrainingData
from s2spark.core.fitting.plan import Plan, build_plan, may_skip_scatters
from s2spark.core.fitting.workload import ROW_MATRIX, Request, Shape
from s2spark.core.limits import GRAM_FEATURES, TASK_ELEMENTS, Limits
from s2spark.exceptions import InputError, format_name_list, warn
from s2spark.spark.aggregate import Totals, pop_by_prefix
from s2spark.spark.aggregators import CALIBRATION_SAMPLE, LABEL_SUMS, MOMENTS, ROWS, UNLABELED_SAMPLE
from s2spark.spark.blas import has_large_matrices, limit_blas_threads
from s2spark.spark.columns import ONE_VS_REST_LABEL, get_class_names
from s2spark.spark.first_pass import FirstPassOptions, NarrowFirstPass, WideFirstPass
from s2spark.spark.input_columns import BatchReader, InputColumns
from s2spark.spark.input_rows import InputRows
from s2spark.spark.label_outliers import RowExclusion, pop_label_sample
from s2spark.spark.messages import RowsChangedError
from s2spark.spark.pass_runner import PassRunner, create_no_rows_error
from s2spark.spark.progress import Progress, report_progress

T = TypeVar("T")


@dataclass(frozen=True)
class FitContext:
    """The inputs and settings of a fit, which are known before its rows are read."""

    dataset: DataFrame
    inputs: InputColumns
    request: Request
    limits: Limits
    reads_only_labeled: bool = False

    def run(self, title: str, action: Callable[[TrainingDataLoader], T]) -> T:
        """Load the rows and return the result of `action`. Caches are released afterward."""
        with report_progress(self.dataset.sparkSession, title) as progress, ExitStack() as resources:
            # `RowMatrix` reads the partial aggregates of the first pass, so that pass cannot be shared with other fits.
            rows = InputRows.from_dataset(self.dataset, self.inputs, not self.request.may_use_row_matrix)
            if self.reads_only_labeled:
                rows = rows.where(self.inputs.has_role(LABELED))
            pass_runner = PassRunner(rows, self.limits, progress, resources)
            if self.request.may_sample_unlabeled_rows:
                pass_runner.sample_unlabeled_rows(self.limits)

            def run_action() -> T:
                with limit_blas_threads():
                    loader = TrainingDataLoader(self, pass_runner, progress)
                with nullcontext() if has_large_matrices(loader.data) else limit_blas_threads():
                    return action(loader)

            try:
                return run_action()
            except RowsChangedError:
                # Retry on the cached rows. Caching starts at the second pass, so the first pass may have read
                # different rows.
                return run_action()


@dataclass(frozen=True)
class _FirstPassResult:
    roles: dict[str, RoleRows]
    sample: Matrix | None  # a sample of the unlabeled rows
    # The `LABEL_SUMS` totals, whose keys depend on the class count.
    other_totals: Totals = field(default_factory=dict)


class TrainingDataLoader:
    """Loads the rows of `context` into `data`. For a search, corrupt rows are excluded."""

    def __init__(self, context: FitContext, pass_runner: PassRunner, progress: Progress) -> None:
        self.context, self.pass_runner, self.progress = context, pass_runner, progress
        self.features = pass_runner.features
        self.corrupt_features: list[str] = []  # names of features with corrupt values in unlabeled rows
        self.excluded_count = 0  # the number of unlabeled rows that a search excluded
        self.bounds: OutlierBounds | None = None  # the outlier bounds applied to the unlabeled rows
        # The labeled rows on which a search calibrates prediction intervals.
        self.calibration_sample: RowSample | None = None
        # The fingerprint of the labeled rows before outlier exclusion; 0 if none were excluded.
        self.given_fingerprint = 0
        self.family = context.inputs.family
        # Labeled rows that a search excluded as feature or label outliers.
        self.excluded_labeled_rows: Block | None = None
        # The latest first pass's sample for label outlier detection, or None if detection is disabled.
        self._label_sample: Block | None = None
        self._reader = BatchReader(context.inputs, pass_runner.feature_count)
        self.data, storage_plan, sample = self._load_data()
        if (
            context.inputs.group
            and not storage_plan.assigns_folds
            and (groups := pass_runner.statistics.list_groups()) is not None
        ):
            # Assign the groups round-robin, because hashing could assign all groups to one fold.
            self._reader = replace(self._reader, groups=groups)
            self.data, storage_plan, sample = self._load_data()
        if not context.inputs.keeps_corrupt_rows:
            storage_plan, sample = self._exclude_corrupt_rows(storage_plan, sample)
        if sample is not None and self.bounds:
            sample = self.bounds.select_inliers(Block.from_arrays(sample)).features
        self.sample = sample  # a sample of the unlabeled rows
        if storage_plan.assigns_folds:
            self.data = self.data.assign_folds(
                context.inputs.num_folds, context.inputs.seed, self.family.has_classes
            )

    @property
    def columns(self) -> Array:
        """The indices of the features in `data`. Wide data omits those that can have no coefficient."""
        return (
            np.arange(self.pass_runner.feature_count)
            if self._reader.columns is None
            else self._reader.columns
        )

    @property
    def unlabeled_count(self) -> int:
        """The number of unlabeled and validation rows, of which `data` may hold a sample."""
        return self.pass_runner.unlabeled_count or self.data.unlabeled.count

    def compute_labeled_fingerprint(self) -> int:
        """Return `sum_row_hashes` of the labeled rows, whether or not they are on the driver."""
        if self.data.labeled.block is None and self._reader.columns is None:
            excluded = self.excluded_labeled_rows
            excluded_sum = 0 if excluded is None else sum_row_hashes(excluded)
            return (self.pass_runner.statistics.hash_sums[LABELED] - excluded_sum) % 2**64
        sums = self.data.compute_sums(
            {LABELED: lambda rows: {"hashes": np.array([sum_row_hashes(rows)], np.uint64)}}
        )
        return int(sums[LABELED]["hashes"][0])

    def build_plan(self, candidate_count: int) -> Plan:
        request = replace(self.context.request, fits=candidate_count * (self.context.request.folds + 1))
        return build_plan(Shape.from_data(self.data), self.family, request, self.context.limits)

    def _get_column_names(self, indices: Array) -> list[str]:
        """Return the names of the columns of `data` at `indices`. The label follows the last feature."""
        names = self.features.get_names() | {-1: self.context.inputs.label}
        columns = np.append(self.columns, [-1])
        return [names.get(column, f"feature {column}") for column in columns[indices].tolist()]

    def _exclude_corrupt_rows(self, storage_plan: Plan, sample: Matrix | None) -> tuple[Plan, Matrix | None]:
        """Warn of corrupt rows, and exclude them from a search. Return the arguments, updated if rows were reloaded."""
        request, labeled = self.context.request, self.data.labeled
        rows = self._label_sample if labeled.block is None else labeled.block
        if rows is not None and (is_excluded := self._find_corrupt_labeled_rows(rows)).any():
            excluded = rows.take(is_excluded)
            if request.is_search:
                self.given_fingerprint = self.compute_labeled_fingerprint()
                self.excluded_labeled_rows = excluded
                self._reader = replace(self._reader, exclusion=RowExclusion(excluded, self.columns))
            if labeled.block is not None:
                labeled = RoleRows.from_block(rows.take(~is_excluded))
            elif request.is_search:
                self.data, storage_plan, sample = self._load_data()
                labeled = self.data.labeled
        self.data = replace(self.data, labeled=labeled) if request.is_search else self.data
        bounds = (
            replace(self.data, labeled=labeled).find_outlier_bounds(sample) if request.checks_values else None
        )
        if bounds and self.data.unlabeled_fraction < 1:  # read all rows, to find and count every corrupt one
            self.pass_runner.stop_sampling()
            self.data, storage_plan, sample = self._load_data()
            bounds = self.data.find_outlier_bounds(sample)
        if bounds:
            self._handle_corrupt_rows(bounds, storage_plan)
        return storage_plan, sample

    def _find_corrupt_labeled_rows(self, rows: Block) -> Array:
        """Return the mask of the corrupt or mistyped `rows` (the labeled rows or the label sample), and warn."""
        is_corrupt, labeled = np.zeros(len(rows), bool), self.data.labeled
        if self.context.request.checks_values and labeled.block is not None:
            is_corrupt = self._find_rows_with_corrupt_values(rows)
        if not self.family.has_classes:
            is_count, valid_rows = self.family.has_counts, rows.take(~is_corrupt)
            is_outlier = find_label_outliers(valid_rows, is_count, labeled.count)
            is_corrupt[np.flatnonzero(~is_corrupt)[is_outlier]] = True
            if is_outlier.any():
                hint = (
                    "The search excludes those rows. Correct the labels, or set keepCorruptRows=True if they are real."
                    if self.context.request.is_search
                    else "That can bias this fit. Correct the labels, or use S2NetSearch, which excludes those rows."
                )
                warn(
                    f"{describe_label_outliers(valid_rows.labels[is_outlier], self.context.inputs.label)} {hint}"
                )
        return is_corrupt

    def _find_rows_with_corrupt_values(self, rows: Block) -> Array:
        """Return the mask of the `rows` that have a corrupt value, and warn. It is all false if most rows do."""
        indices, value_mask = find_corrupt_labeled_values(rows)
        if not (corrupt_count := int(value_mask.any(1).sum())):
            return value_mask.any(1)
        names = format_name_list(self._get_column_names(indices))
        finding = f"Corrupt values in {names} affect {corrupt_count:,} of the labeled rows"
        is_minority = 2 * corrupt_count <= len(rows)
        consequence = (
            "The search excludes those rows"
            if is_minority and self.context.request.is_search
            else "That can bias the model"
        )
        warn(f"{finding}. {consequence}. {SENTINEL_HINT} or --missing.")
        return value_mask.any(1) if is_minority else np.zeros(len(rows), bool)

    def _handle_corrupt_rows(self, bounds: OutlierBounds, storage_plan: Plan) -> None:
        columns, unlabeled_count = self.columns[bounds.columns], self.data.unlabeled.count
        self.corrupt_features = self._get_column_names(bounds.columns)
        if not self.context.request.is_search:
            return
        self.bounds = bounds
        roles = {role for role in (UNLABELED, VALIDATION) if self.data.get_role_rows(role).count}
        if roles <= set(storage_plan.collected_roles) and storage_plan.svd_solver != ROW_MATRIX:
            self.data = self.data.drop_outliers(bounds)
        else:
            self._reader = replace(self._reader, bounds=replace(bounds, columns=columns))
            self.data = self._load_data()[0]
        self.excluded_count = unlabeled_count - self.data.unlabeled.count

    def _load_data(self) -> tuple[TrainingData, Plan, Matrix | None]:
        """Return the data, its storage plan, and a sample of the unlabeled rows."""
        self._reader = replace(self._reader, columns=None)
        request, is_wide = self.context.request, self.pass_runner.feature_count > GRAM_FEATURES
        needs_scatters = request.is_search or self.family.is_quadratic
        defers_scatters = is_wide or (
            request.is_search and may_skip_scatters(self.pass_runner.feature_count, request)
        )
        result = (
            self._run_wide_pass()
            if is_wide
            else self._run_narrow_pass(needs_scatters and not defers_scatters)
        )
        shape, storage_plan = self._plan_storage(result.roles)
        if defers_scatters and storage_plan.keeps_scatters and not result.roles[LABELED].has_scatter:
            result = self._run_narrow_pass(needs_scatters)
            shape, storage_plan = self._plan_storage(result.roles)
        roles = self._apply_storage_plan(result.roles, shape, storage_plan)
        sums = pop_by_prefix(result.other_totals, LABEL_SUMS, self.family.outputs)
        if sums.get("rows") == roles[LABELED].count:
            roles[LABELED] = replace(roles[LABELED], label_sums=sums)
        run_pass = partial(self.pass_runner.compute_sums, self._reader)
        total_count = self.pass_runner.unlabeled_count
        fraction = roles[UNLABELED].count / total_count if total_count else 1.0
        data = TrainingData(roles[LABELED], roles[UNLABELED], roles[VALIDATION], run_pass, fraction)
        return data, storage_plan, result.sample

    def _apply_storage_plan(
        self, roles: dict[str, RoleRows], shape: Shape, storage_plan: Plan
    ) -> dict[str, RoleRows]:
        """Return `roles` with exactly the rows that `storage_plan` keeps on the driver. Missing ones are fetched."""
        if missing_roles := [role for role in storage_plan.collected_roles if roles[role].block is None]:
            fetched = self.pass_runner.fetch_rows(
                self._reader, missing_roles, sum(shape.get_size(role).values for role in missing_roles)
            )
            roles |= {
                role: roles[role].attach_block(stack_blocks(fetched.pop(role))) for role in missing_roles
            }
        roles |= {
            role: replace(roles[role], block=None)
            for role in ROLES
            if role not in storage_plan.collected_roles
        }
        if storage_plan.quantized_roles:
            value_count = sum(map(shape.count_elements, storage_plan.quantized_roles))
            fetched = self.pass_runner.fetch_rows(
                self._reader, storage_plan.quantized_roles, value_count, quantizes=True
            )
            roles |= {role: replace(roles[role], quantized=tuple(blocks)) for role, blocks in fetched.items()}
        return roles

    def _plan_storage(self, roles: dict[str, RoleRows]) -> tuple[Shape, Plan]:
        data = TrainingData(roles[LABELED], roles[UNLABELED], roles[VALIDATION])
        self._require_labels(data)
        shape = Shape.from_data(data, is_final=False)
        return shape, build_plan(
            shape, self.family, replace(self.context.request, fits=1), self.context.limits
        )

    def _build_first_pass_options(self, prefetch_values: int) -> FirstPassOptions:
        request = self.context.request
        return FirstPassOptions(
            full_roles=request.roles_in_full,
            checks_values=request.checks_values,
            samples_labels=not (self.family.has_classes or self.context.inputs.keeps_corrupt_rows),
            samples_calibration=request.is_search,
            prefetch_values=prefetch_values,
            large_roles=(UNLABELED,) if self.pass_runner.unlabeled_fraction < 1 else (),
        )

    def _run_narrow_pass(self, labeled_scatter: bool) -> _FirstPassResult:
        request = self.context.request
        inputs = self.context.inputs
        task_values = self.context.limits.task_elements
        feature_count = self._reader.selected_feature_count
        scatter_count = inputs.num_folds + sum(
            [UNLABELED in request.roles_in_full, inputs.reads_validation_labels]
        )
        nbytes = 8 * max(scatter_count * (feature_count + 1) ** 2, TASK_ELEMENTS // 4)
        # Disable prefetching for `RowMatrix`, because prefetched rows would enlarge the cached partial aggregates.
        options = self._build_first_pass_options(
            0 if request.may_use_row_matrix else self.pass_runner.prefetch_capacity
        )
        aggregator = NarrowFirstPass(self._reader, options, labeled_scatter, task_values)
        totals = self.pass_runner.run_first_pass(
            aggregator, nbytes, caches_partials=request.may_use_row_matrix
        )
        self.calibration_sample, self._label_sample = totals.get(CALIBRATION_SAMPLE), pop_label_sample(totals)
        roles = {
            role: RoleRows.from_accumulators(feature_count, pop_by_prefix(totals, MOMENTS, role), task_values)
            for role in ROLES
        }
        prefetched = _pop_prefetched_blocks(totals, LABELED, roles[LABELED].count)
        if prefetched and roles[LABELED].block is None:
            roles[LABELED] = roles[LABELED].attach_block(stack_blocks(prefetched))
        sample = totals.get(UNLABELED_SAMPLE)
        return _FirstPassResult(roles, sample.sort_rows().features if sample else None, totals)

    def _run_wide_pass(self) -> _FirstPassResult:
        """Also drop, from the result and from later passes, the features that can have no coefficient."""
        nbytes = (
            48
            * (self.context.inputs.num_folds + len(ROLES))
            * min(self.pass_runner.feature_count, TASK_ELEMENTS // 4)
        )
        options = self._build_first_pass_options(self.pass_runner.prefetch_capacity)
        totals = self.pass_runner.run_first_pass(WideFirstPass(self._reader, options), nbytes)
        moments = {role: pop_by_prefix(totals, MOMENTS, role) for role in ROLES}
        columns = self._find_usable_columns(moments)
        self._reader = replace(self._reader, columns=columns)
        if (label_sample := pop_label_sample(totals)) is not None:
            self._label_sample = label_sample.select_features(columns)
        if calibration_sample := totals.get(CALIBRATION_SAMPLE):
            self.calibration_sample = replace(
                calibration_sample, rows=calibration_sample.rows.select_features(columns)
            )
        roles = {}
        for role, by_fold in moments.items():
            rows = RoleRows(
                len(columns), {fold: wide.select_features(columns) for fold, wide in by_fold.items()}
            )
            if prefetched := _pop_prefetched_blocks(totals, role, rows.count):
                rows = replace(
                    rows, block=stack_blocks([block.select_features(columns) for block in prefetched])
                )
            roles[role] = rows
        sample = totals.get(UNLABELED_SAMPLE)
        return _FirstPassResult(
            roles, sample.sort_rows().select_features(columns).features if sample else None
        )

    def _find_usable_columns(self, moments: dict[str, dict[int, WideMoments]]) -> Array:
        """Return the features that can have a coefficient, or feature 0 if none can. `moments` is by role and fold."""
        keeps_constants = self.context.request.constant_features
        roles = ROLES if keeps_constants else (LABELED,)
        if partials := [wide for role in roles for wide in moments[role].values()]:
            total = reduce(WideMoments.__add__, partials)
            is_usable = total.moments.find_varying_features()
            if keeps_constants:
                is_usable |= total.moments.center != 0
            if is_usable.any():
                return total.columns[is_usable]
        return np.zeros(1, int)

    def _require_labels(self, data: TrainingData) -> None:
        labeled, inputs = data.labeled.merge_moments(), self.context.inputs
        if not labeled.count and not data.unlabeled.count and not inputs.weight:
            raise create_no_rows_error()
        if not labeled.count:
            weighted = f" with a weight above 0 in '{inputs.weight}'" if inputs.weight else ""
            raise InputError(
                f"There are no labeled rows{weighted} to train on. Give some rows a label in '{inputs.label}'."
            )
        if self.family.has_classes and not labeled.label_variance:
            hint = "Label rows of another class too."
            if inputs.label.startswith(ONE_VS_REST_LABEL):
                hint = "OneVsRest needs rows of every class from 0 to the largest label; give unlabeled rows null."
            raise InputError(
                f"All {labeled.count:,} labeled rows have class {labeled.label_mean:.0f} in '{inputs.label}'. {hint}"
            )
        if self.family.has_classes:
            self.family = self.family.resolve_classes(self._count_classes())
        if missing_labels := self.family.describe_missing_rows(labeled):
            raise InputError(
                f"There is no labeled row {missing_labels} in '{inputs.label}', and so nothing to learn."
            )

    def _count_classes(self) -> int:
        """Return the class count. For more than two classes, it includes those that the label's metadata names."""
        classes, name = self.pass_runner.statistics.classes, self.context.inputs.label
        named_count = len(get_class_names(self.context.dataset, name))
        if absent_classes := [index for index in range(named_count, max(classes)) if index not in classes]:
            warn(
                f"Column '{name}' has class {max(classes)}, but no labeled row of class "
                f"{format_name_list(absent_classes)}. "
                "Number the classes from 0, and if one of them stands for unknown, make it null."
            )
        return max(max(classes) + 1, named_count if max(classes) > 1 else 2)


def _pop_prefetched_blocks(totals: Totals, role: str, row_count: int) -> list[Block]:
    """Remove the prefetched blocks of `role`. Return them if they hold all `row_count` rows, else an empty list."""
    blocks = list(pop_by_prefix(totals, ROWS, role).values())
    return blocks if sum(map(len, blocks)) == row_count else []
