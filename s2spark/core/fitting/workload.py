"""The inputs of a plan: the `Shape` of the rows, and the `Request` of the candidates."""

from __future__ import annotations

import math
from dataclasses import dataclass

from s2spark.core.data.training import LABELED, ROLES, UNLABELED, VALIDATION, RoleRows, TrainingData
from s2spark.core.limits import GRAM_FEATURES, MIN_DENSE_FRACTION
from s2spark.core.objective.settings import Candidates

# The statistic of the unlabeled rows that fits use.
NOTHING, MEAN, COVARIANCE = "nothing", "mean", "covariance"
SVD_SOLVERS = AUTO, ROW_MATRIX, LOCAL = "auto", "rowmatrix", "local"
MIN_FIRST_ORDER_PENALTY = 1e-6  # with a smaller penalty, only Newton steps reach full precision


@dataclass(frozen=True)
class Size:
    """The size of the rows of one role."""

    count: int = 0
    values: int = 0  # the count of stored values in a sparse representation
    is_collected: bool | None = None  # whether the driver has the rows; None if `build_plan` decides


@dataclass(frozen=True)
class Shape:
    feature_count: int
    labeled: Size
    unlabeled: Size = Size()
    validation: Size = Size()
    unlabeled_fraction: float = 1.0  # see `TrainingData`

    @classmethod
    def from_data(cls, data: TrainingData, is_final: bool = True) -> Shape:
        """Return the shape of `data`. Unless `is_final`, the plan may still collect or drop rows."""
        origin = data.labeled.merge_moments().choose_origin()

        def measure_rows(rows: RoleRows) -> Size:
            values = rows.merge_moments().count_sparse_values(origin)
            return Size(rows.count, values, rows.block is not None if is_final else None)

        labeled, unlabeled, validation = (measure_rows(data.get_role_rows(role)) for role in ROLES)
        return cls(data.feature_count, labeled, unlabeled, validation, data.unlabeled_fraction)

    @property
    def is_wide(self) -> bool:
        return self.feature_count > GRAM_FEATURES

    def get_size(self, role: str) -> Size:
        return {LABELED: self.labeled, UNLABELED: self.unlabeled, VALIDATION: self.validation}[role]

    def count_elements(self, role: str) -> int:
        return self.get_size(role).count * self.feature_count

    def is_sparse(self, role: str) -> bool:
        return self.get_size(role).values < MIN_DENSE_FRACTION * self.count_elements(role)


@dataclass(frozen=True)
class Request:
    """The requirements of the candidates, which are known before any row is read."""

    fits: int = 1  # candidates × (folds + 1)
    folds: int = 0
    # Whether this is a hyperparameter search, which needs full statistics of every row role.
    is_search: bool = False
    adapts: bool = False  # whether the search estimates the shift from the labeled covariance
    has_domains: bool = False
    is_default_grid: bool = False  # whether the grid is the default one, whose paths may stop early
    has_default_gammas: bool = False  # whether the candidates that need an SVD may be omitted
    assigns_folds: bool = False  # whether the fit assigns the cross-validation folds
    unlabeled: str = NOTHING
    svd_rank: int | None = None  # the truncated SVD's rank, or None for an exact SVD
    svd_solver: str = LOCAL
    constant_features: bool = False  # whether constant features get coefficients
    is_standardized: bool = True  # whether every fit standardizes its features and has an intercept
    min_penalty: float = 1.0
    max_gamma2: float = math.inf
    shares_scan: bool = False  # whether the fits of other labels run concurrently, in the driver's threads

    @classmethod
    def from_candidates(cls, candidates: Candidates, folds: int = 0) -> Request:
        penalties = candidates.penalties
        decomposing = (penalties.gamma1 > 0) & (penalties.gamma2 > 0)
        ranks = {
            settings.svd_rank
            for settings, needs_svd in zip(candidates.settings, decomposing, strict=True)
            if needs_svd
        }
        return cls(
            fits=penalties.size * (folds + 1),
            folds=folds,
            unlabeled=COVARIANCE if ranks else MEAN if penalties.gamma1.any() else NOTHING,
            svd_rank=None if None in ranks else max(filter(None, ranks), default=None),
            constant_features=any(settings.keeps_constant_features for settings in candidates.settings),
            is_standardized=all(
                settings.standardization and settings.fit_intercept for settings in candidates.settings
            ),
            min_penalty=float((penalties.lambda1 + penalties.lambda2).min()),
            max_gamma2=float(penalties.gamma2.max()),
        )

    @property
    def checks_values(self) -> bool:
        """Whether the rows are checked for corrupt values."""
        return self.is_search or self.unlabeled != NOTHING

    @property
    def is_well_conditioned(self) -> bool:
        """Whether a first-order method converges quickly: no fit needs an SVD or has a negligible penalty."""
        return self.unlabeled != COVARIANCE and self.min_penalty >= MIN_FIRST_ORDER_PENALTY

    @property
    def may_use_row_matrix(self) -> bool:
        return self.unlabeled == COVARIANCE and self.svd_solver != LOCAL

    @property
    def may_sample_unlabeled_rows(self) -> bool:
        """Whether this is the default search of a single target, for which a sample of many rows suffices."""
        return self.is_default_grid and self.adapts and not self.has_domains

    @property
    def roles_in_full(self) -> tuple[str, ...]:
        """The roles that need rows or full moments. For the others, means and variances suffice."""
        return ROLES if self.is_search or self.unlabeled == COVARIANCE else (LABELED, VALIDATION)
