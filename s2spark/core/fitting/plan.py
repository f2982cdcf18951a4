"""Decide how a fit runs: which rows the driver collects, the SVD method, the solver and the execution mode."""

from __future__ import annotations

from dataclasses import dataclass, replace

from s2spark.core.data.training import LABELED, UNLABELED, VALIDATION
from s2spark.core.fitting.unlabeled_sampling import describe_unlabeled_sample
from s2spark.core.fitting.workload import (
    AUTO,
    COVARIANCE,
    LOCAL,
    MEAN,
    MIN_FIRST_ORDER_PENALTY,
    NOTHING,
    ROW_MATRIX,
    Request,
    Shape,
)
from s2spark.core.limits import (
    BATCH_ELEMENTS,
    GRAM_FEATURES,
    LIMITS,
    TEXT_FEATURES,
    VALUE_BYTES,
    Limits,
    is_nearly_quadratic,
)
from s2spark.core.objective.families import Family
from s2spark.core.objective.svd import EXACT, FACTORED, LEADING
from s2spark.exceptions import InputError

LEAST_SQUARES, FISTA, ACTIVE_SET, ADMM = "least squares", "FISTA", "active-set Newton", "ADMM"
NEWTON, MOMENT_NEWTON, LBFGS = "Newton", "Newton from moments", "L-BFGS"
DRIVER, THREADS, TASKS, PASSES = "on the driver", "in the driver's threads", "in tasks", "by passes"
TOGETHER, BY_FOLD, BY_PENALTY = "together", "by fold", "by penalty"  # how fits are grouped into batches

LOW_PRECISION_GAP = 1e-5  # the relative gap at which a low-precision search compares its fits
TEXT_PENALTY_ERROR = 0.01  # the relative penalty error for text; adjacent grid penalties differ by about 100%
ADMM_LOGIT_ERROR = 0.07  # the estimated RMS error of the logits at which ADMM stops

_MAX_ADMM_ROWS = 1024  # up to this row count, the sampling error of cross-validation far exceeds that of ADMM
_ROWS_PER_FEATURE = 20  # with more labeled rows per feature, replicates cannot cause overfitting
_ROWS_PER_DIRECTION, _CHEAP_KERNEL_ROWS = 10, 1000  # with fewer rows, an exact SVD is faster than LOBPCG
_LBFGS_VECTORS = 20  # the number of vectors that L-BFGS stores per fit
_MAX_MOMENT_NEWTON_OUTPUTS = 16  # each row costs outputs⁴ operations
# Up to this feature count, a least-squares grid on the driver is faster than a Spark job per label.
_DRIVER_FEATURES = 256
_SEARCH_RANK = 20  # a search's SVD rank if an exact SVD exceeds the limits


@dataclass(frozen=True)
class SvdPlan:
    method: str  # one of EXACT, FACTORED and LEADING
    rank: int | None  # the number of directions to compute, or None for all
    solver: str  # ROW_MATRIX or LOCAL


@dataclass(frozen=True)
class TextSearchPlan:
    """The options of a search that runs L-BFGS directly on many sparse features."""

    skips_svd: bool  # whether the grid omits the candidates that need an SVD
    # The maximum nonzero coefficient count for refining the selected fit with Newton steps.
    max_newton_support: int


@dataclass(frozen=True)
class Plan:
    """The result of `build_plan`. Its string form is `model.summary.plan`."""

    # The row roles that the driver collects; other roles are aggregated to moments.
    collected_roles: tuple[str, ...]
    quantized_roles: tuple[str, ...]  # the roles that are collected in 16 bits per value, for a warm start
    assigns_folds: bool  # whether the driver assigns the labeled rows to folds
    unlabeled: str
    svd: SvdPlan | None
    solver: str  # a key of `SOLVERS` in solver.py
    batching: str
    uses_low_precision: bool  # whether a search ranks its candidates by low-precision fits
    text: TextSearchPlan | None
    keeps_scatters: bool  # whether the rows are summarized in p × p moments
    stops_early: bool  # whether a penalty path stops once the validation loss stops decreasing
    execution_mode: str  # DRIVER, THREADS, TASKS or PASSES
    memory_bytes: int  # the approximate peak bytes of the driver's Python process
    approximations: str  # a sentence for the user that lists the search's approximations

    @property
    def svd_solver(self) -> str | None:
        return self.svd.solver if self.svd else None

    def __str__(self) -> str:
        collected = (
            f"holds the {' and '.join(self.collected_roles)} rows"
            if self.collected_roles
            else "holds only moments"
        )
        if self.quantized_roles:
            collected += f", and a quantized copy of the {' and '.join(self.quantized_roles)} rows"
        svd = f"{self.svd.method} SVD ({self.svd.solver}), then " if self.svd else ""
        memory = f"{self.memory_bytes / 1e6:,.0f} MB"
        description = f"The driver {collected}; {svd}{self.solver} {self.execution_mode}; about {memory}."
        return f"{description} {self.approximations}".strip()


def build_plan(shape: Shape, family: Family, request: Request, limits: Limits = LIMITS) -> Plan:
    """Return the plan for fitting `request` to data of `shape`. Raise InputError if none is within `limits`."""
    _check_coefficient_limit(shape, family, request, limits)
    request = request if shape.unlabeled.count else replace(request, unlabeled=NOTHING)
    is_text = _is_text(shape, request, limits)
    if skips_svd := is_text and request.has_default_gammas and request.unlabeled == COVARIANCE:
        request = replace(request, unlabeled=MEAN)

    assigns_folds = request.assigns_folds and _can_assign_folds(shape, limits)
    collected = _choose_collected_roles(shape, family, request, assigns_folds, is_text, limits)
    scatters = _keeps_scatters(shape, request, is_text)

    request = _limit_svd_rank(shape, request, collected, limits)
    svd = _choose_svd_method(shape, request, collected, limits)
    rank = request.svd_rank if svd == LEADING else None

    solver = LBFGS if is_text else _choose_solver(shape, family, request, collected, svd, limits)
    execution_mode = _choose_execution_mode(shape, family, request, collected, svd, solver, limits)
    quantized = _choose_quantized_roles(shape, request, collected, solver, limits)
    is_low_precision = _uses_low_precision(shape, family, request, solver, is_text)
    stops_early = is_text and request.is_default_grid
    max_newton_support = (
        0 if execution_mode == PASSES or svd else limits.collected_values // shape.labeled.count
    )
    return Plan(
        collected_roles=collected,
        quantized_roles=quantized,
        assigns_folds=assigns_folds,
        unlabeled=request.unlabeled,
        svd=SvdPlan(svd, rank, _choose_svd_solver(shape, request, collected, svd, limits)) if svd else None,
        solver=solver,
        batching=_choose_batching(shape, request, solver, execution_mode),
        uses_low_precision=is_low_precision,
        text=TextSearchPlan(skips_svd, max_newton_support) if is_text else None,
        keeps_scatters=scatters,
        stops_early=stops_early,
        execution_mode=execution_mode,
        memory_bytes=_estimate_data_bytes(shape, request, collected, svd, scatters, limits)
        + 8 * sum(map(shape.count_elements, quantized))
        + _estimate_solver_bytes(shape, family, request, solver)
        + (12 if is_text else 8) * _count_coefficients(shape, family, request),
        approximations=_describe_approximations(shape, rank, skips_svd, stops_early, is_low_precision)
        if request.is_search
        else "",
    )


def may_skip_scatters(feature_count: int, request: Request) -> bool:
    """Return whether a search's first pass should skip the scatter matrices of sparse labeled rows."""
    return feature_count > TEXT_FEATURES and request.is_well_conditioned and not request.adapts


def check_feature_count(feature_count: int, limits: Limits) -> None:
    if feature_count > limits.features:
        raise InputError(
            f"{feature_count:,} features exceed the limit of {limits.features:,}. Use fewer, as with "
            "HashingTF(numFeatures=2**20)."
        )


def _count_coefficients(shape: Shape, family: Family, request: Request) -> int:
    return request.fits * family.outputs * shape.feature_count


def _check_coefficient_limit(shape: Shape, family: Family, request: Request, limits: Limits) -> None:
    if (coefficients := _count_coefficients(shape, family, request)) > limits.coefficients:
        raise InputError(
            f"{request.fits:,} fits of {shape.feature_count:,} features have {coefficients:,} "
            "coefficients, above the limit of "
            f"{limits.coefficients:,}. Try fewer candidates (numSamples) or fewer folds (numFolds)."
        )


def _is_text(shape: Shape, request: Request, limits: Limits) -> bool:
    """Return whether this is a search that is fastest with L-BFGS directly on its sparse rows."""
    if not (request.is_search and shape.feature_count > TEXT_FEATURES and shape.is_sparse(LABELED)):
        return False
    if shape.is_wide:
        return True
    if shape.labeled.count < shape.feature_count:
        return request.has_default_gammas or request.unlabeled != COVARIANCE
    return request.is_well_conditioned and shape.labeled.values <= limits.collected_values


def _can_assign_folds(shape: Shape, limits: Limits) -> bool:
    if shape.is_wide:
        return _can_collect_wide_rows(shape, LABELED, limits)
    has_few_rows = shape.labeled.count <= max(
        limits.fold_assignment_rows, _ROWS_PER_FEATURE * shape.feature_count
    )
    return shape.count_elements(LABELED) <= limits.task_elements or (
        has_few_rows and shape.labeled.values <= limits.dense_elements
    )


def _can_collect_wide_rows(shape: Shape, role: str, limits: Limits) -> bool:
    return shape.get_size(role).values <= limits.collected_values or _can_form_kernel(shape, role, limits)


def _can_form_kernel(shape: Shape, role: str, limits: Limits) -> bool:
    return (
        shape.get_size(role).count <= limits.kernel_rows
        and shape.count_elements(role) <= limits.kernel_elements
    )


def _choose_collected_roles(
    shape: Shape, family: Family, request: Request, assigns_folds: bool, is_text: bool, limits: Limits
) -> tuple[str, ...]:
    roles = [role for role in request.roles_in_full if shape.get_size(role).count]
    if shape.is_wide or is_text:
        collected = {role for role in roles if _can_collect_wide_rows(shape, role, limits)}
    else:
        collected = {
            role
            for role in roles
            if shape.count_elements(role) <= limits.task_elements or (assigns_folds and role == LABELED)
        }
        # A quadratic loss needs only moments. Other losses need many passes, which are fastest on collected rows.
        remaining = set(roles) - collected - {VALIDATION}
        is_small = (
            shape.is_sparse(role) and shape.get_size(role).values <= limits.collected_values
            for role in remaining
        )
        if not family.is_quadratic and all(is_small):
            collected |= remaining
    is_collected = {role: shape.get_size(role).is_collected for role in roles}
    return tuple(
        role for role in roles if (role in collected if is_collected[role] is None else is_collected[role])
    )


def _keeps_scatters(shape: Shape, request: Request, is_text: bool) -> bool:
    return not shape.is_wide and (
        not is_text or (request.adapts and shape.labeled.count >= shape.feature_count)
    )


def _limit_svd_rank(shape: Shape, request: Request, collected: tuple[str, ...], limits: Limits) -> Request:
    """Return `request`, with a default `svd_rank` if it is a search whose exact SVD exceeds `limits`."""
    if request.is_search and shape.is_wide and not _can_compute_exact_svd(shape, collected, limits):
        return replace(request, svd_rank=request.svd_rank or _SEARCH_RANK)
    return request


def _can_compute_exact_svd(shape: Shape, collected: tuple[str, ...], limits: Limits) -> bool:
    """Return whether wide unlabeled rows can be decomposed through their kernel matrix."""
    return UNLABELED in collected and _can_form_kernel(shape, UNLABELED, limits)


def _choose_svd_method(
    shape: Shape, request: Request, collected: tuple[str, ...], limits: Limits
) -> str | None:
    row_count, rank = shape.unlabeled.count, request.svd_rank
    if request.unlabeled != COVARIANCE:
        return None
    if not shape.is_wide:
        return EXACT
    has_kernel = _can_compute_exact_svd(shape, collected, limits)
    if rank and not (has_kernel and row_count <= max(_CHEAP_KERNEL_ROWS, _ROWS_PER_DIRECTION * rank)):
        return LEADING
    if not has_kernel:
        raise InputError(
            f"An exact SVD of {row_count:,} unlabeled rows by {shape.feature_count:,} varying features "
            f"exceeds the limit ({GRAM_FEATURES:,} features, or {limits.kernel_rows:,} rows and "
            f"{limits.kernel_elements:,} elements). Set svdRank, for example to 20, to approximate it."
        )
    return (
        FACTORED
        if shape.is_sparse(UNLABELED) and shape.count_elements(UNLABELED) > limits.dense_elements
        else EXACT
    )


def _choose_svd_solver(
    shape: Shape, request: Request, collected: tuple[str, ...], svd: str, limits: Limits
) -> str:
    is_possible = svd == LEADING or not shape.is_wide
    if request.svd_solver == AUTO:
        has_few_rows = UNLABELED in collected and shape.unlabeled.count <= limits.local_svd_rows
        return ROW_MATRIX if is_possible and not has_few_rows else LOCAL
    if request.svd_solver == ROW_MATRIX and not is_possible:
        raise InputError(
            f"RowMatrix gives an exact SVD of at most {GRAM_FEATURES:,} features here. "
            'Set svdSolver to "auto", or set svdRank.'
        )
    return request.svd_solver


def _get_summed_roles(request: Request) -> tuple[str, ...]:
    """Return the roles over whose rows a non-quadratic loss is summed."""
    return (LABELED, UNLABELED) if request.unlabeled == COVARIANCE else (LABELED,)


def _choose_solver(
    shape: Shape,
    family: Family,
    request: Request,
    collected: tuple[str, ...],
    svd: str | None,
    limits: Limits,
) -> str:
    if svd in (LEADING, FACTORED):  # these SVD methods provide T only through matrix-vector products
        return LBFGS
    roles = _get_summed_roles(request)
    in_memory, row_count = set(roles) <= set(collected), sum(shape.get_size(role).count for role in roles)
    coefficient_count = family.outputs * shape.feature_count
    flops = (
        row_count * coefficient_count * min(row_count, coefficient_count)
        + (family.outputs - 1) * min(row_count, coefficient_count) ** 3
    )
    is_cheap = (
        in_memory
        and row_count * coefficient_count <= limits.collected_values
        and flops <= limits.hessian_flops
    )
    if is_cheap and _can_rank_by_admm(shape, family, request, limits):
        return ADMM
    in_memory_solver = FISTA if family.max_curvature else ACTIVE_SET
    if shape.is_wide:
        stays_small = not shape.is_sparse(LABELED) or shape.count_elements(LABELED) <= limits.collected_values
        if (
            family.is_quadratic
            and LABELED in collected
            and _can_form_kernel(shape, LABELED, limits)
            and stays_small
        ):
            return LEAST_SQUARES
        return in_memory_solver if is_cheap else LBFGS
    if family.is_quadratic:
        return LEAST_SQUARES
    large_roles = [role for role in roles if shape.count_elements(role) > limits.task_elements]
    if is_cheap and not large_roles:
        return in_memory_solver
    if family.outputs * coefficient_count > GRAM_FEATURES:  # a Hessian has a block for each pair of outputs
        has_scatter = LABELED not in collected and not shape.is_sparse(LABELED)
        return MOMENT_NEWTON if has_scatter and family.outputs <= _MAX_MOMENT_NEWTON_OUTPUTS else LBFGS
    # A Hessian of sparse rows costs as much as hundreds of gradients.
    is_sparse = in_memory and any(map(shape.is_sparse, large_roles))
    return LBFGS if is_sparse and request.min_penalty >= MIN_FIRST_ORDER_PENALTY else NEWTON


def _can_rank_by_admm(shape: Shape, family: Family, request: Request, limits: Limits) -> bool:
    """Return whether this is a supervised classifier's default search, with fewer rows than coefficients."""
    is_supervised = request.unlabeled == NOTHING and request.is_well_conditioned
    return (
        family.has_classes
        and request.is_default_grid
        and request.is_standardized
        and is_supervised
        and shape.labeled.count <= min(family.outputs * shape.feature_count, _MAX_ADMM_ROWS)
        and shape.count_elements(LABELED) <= limits.task_elements
    )


def _choose_quantized_roles(
    shape: Shape, request: Request, collected: tuple[str, ...], solver: str, limits: Limits
) -> tuple[str, ...]:
    """Return the roles to quantize, to save passes of Newton from moments. A search has none."""
    roles = tuple(role for role in _get_summed_roles(request) if role not in collected)
    if is_nearly_quadratic(request.max_gamma2, shape.unlabeled.count):
        roles = tuple(role for role in roles if role != UNLABELED)
    is_small = sum(map(shape.count_elements, roles)) <= limits.dense_elements
    return roles if solver == MOMENT_NEWTON and is_small and not request.is_search else ()


def _choose_execution_mode(
    shape: Shape,
    family: Family,
    request: Request,
    collected: tuple[str, ...],
    svd: str | None,
    solver: str,
    limits: Limits,
) -> str:
    roles = _get_summed_roles(request)
    if solver == LEAST_SQUARES:
        has_scatter = not shape.is_wide and shape.labeled.count > shape.feature_count
        task_bytes = (
            _estimate_scatter_bytes(shape) * max(request.folds, 1)
            if has_scatter
            else _estimate_row_bytes(shape, LABELED, limits)
        )
    elif set(roles) <= set(collected):
        task_bytes = sum(_estimate_row_bytes(shape, role, limits) for role in roles)
    else:
        return PASSES
    # ADMM solves all folds together, and its paths take less time than a Spark job and the transfer of its fits.
    if solver == ADMM:
        return DRIVER
    # Use threads for a text search: its fits share warm starts, and serializing one takes as long as solving it.
    if _is_text(shape, request, limits):
        return THREADS
    largest = max(
        task_bytes + _estimate_svd_bytes(shape, request, svd), 8 * _count_coefficients(shape, family, request)
    )
    is_cheaper_than_job = (
        request.shares_scan and solver == LEAST_SQUARES and shape.feature_count <= _DRIVER_FEATURES
    )
    if request.fits > 1 and largest <= limits.message_bytes and not is_cheaper_than_job:
        return TASKS
    # BLAS parallelizes dense products, but not sparse ones.
    return THREADS if _sums_sparse_rows(shape, request, solver) else DRIVER


def _sums_sparse_rows(shape: Shape, request: Request, solver: str) -> bool:
    return solver == LBFGS and any(map(shape.is_sparse, _get_summed_roles(request)))


def _choose_batching(shape: Shape, request: Request, solver: str, execution_mode: str) -> str:
    if execution_mode == PASSES or solver == ADMM:
        return TOGETHER
    return BY_PENALTY if _sums_sparse_rows(shape, request, solver) else BY_FOLD


def _uses_low_precision(shape: Shape, family: Family, request: Request, solver: str, is_text: bool) -> bool:
    is_slow = solver in (LBFGS, MOMENT_NEWTON) and (is_text or shape.is_wide or family.outputs > 1)
    return request.is_search and (is_slow or solver == ADMM)


def _describe_approximations(
    shape: Shape, rank: int | None, skips_svd: bool, stops_early: bool, is_low_precision: bool
) -> str:
    shortcuts = {
        f"keeps {rank} directions of the SVD": rank,
        "leaves out the candidates that need an SVD of the unlabeled rows": skips_svd,
        "ends each penalty path where cross-validation stops improving": stops_early,
        "compares low-precision fits, and then refits the best at full precision": is_low_precision,
    }
    clauses = [text for text, is_used in shortcuts.items() if is_used]
    if shape.unlabeled_fraction < 1:
        clauses.insert(0, describe_unlabeled_sample(shape.unlabeled.count, shape.unlabeled_fraction))
    description = "; it ".join(clauses)
    return description and f"To save time, the search {description}."


def _estimate_data_bytes(
    shape: Shape,
    request: Request,
    collected: tuple[str, ...],
    svd: str | None,
    scatters: bool,
    limits: Limits,
) -> int:
    """Return the bytes of three copies of the rows and moments: unscaled, scaled and temporary."""
    rows = sum(_estimate_row_bytes(shape, role, limits) for role in collected)
    moments = _estimate_scatter_bytes(shape) * (request.folds + 2) if scatters else 0
    return 3 * (rows + moments + _estimate_svd_bytes(shape, request, svd))


def _estimate_solver_bytes(shape: Shape, family: Family, request: Request, solver: str) -> int:
    coefficient_count = family.outputs * shape.feature_count
    row_count = sum(shape.get_size(role).count for role in _get_summed_roles(request))
    if solver in (LBFGS, MOMENT_NEWTON):
        return (
            _LBFGS_VECTORS * 8 * min(request.fits * coefficient_count, max(coefficient_count, BATCH_ELEMENTS))
        )
    if solver == NEWTON or (solver == LEAST_SQUARES and not shape.is_wide):
        return 3 * 8 * coefficient_count**2
    # Three float64 copies of the densified rows.
    return 3 * 8 * coefficient_count * (shape.labeled.count if solver == LEAST_SQUARES else row_count)


def _estimate_row_bytes(shape: Shape, role: str, limits: Limits) -> int:
    stays_sparse = shape.is_sparse(role) and (
        shape.is_wide or shape.count_elements(role) > limits.task_elements
    )
    return VALUE_BYTES * shape.get_size(role).values if stays_sparse else 8 * shape.count_elements(role)


def _estimate_scatter_bytes(shape: Shape) -> int:
    return 8 * shape.feature_count**2


def _estimate_svd_bytes(shape: Shape, request: Request, svd: str | None) -> int:
    row_count, feature_count = shape.unlabeled.count, shape.feature_count
    element_counts = {
        EXACT: min(row_count, feature_count) * feature_count,
        FACTORED: row_count**2,
        LEADING: (request.svd_rank or 0) * feature_count,
    }
    return 8 * element_counts[svd] if svd else 0
