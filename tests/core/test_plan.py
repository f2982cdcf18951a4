"""The plan for each shape, family and request, as a table."""

from dataclasses import replace

import pytest

from s2spark.core.fitting.plan import build_plan
from s2spark.core.fitting.solver import SOLVERS
from s2spark.core.fitting.workload import COVARIANCE, MEAN, NOTHING, Request, Shape, Size
from s2spark.core.objective.families import Binomial, Gaussian, Multinomial
from s2spark.exceptions import InputError

LINEAR, LOGISTIC = Gaussian(), Binomial()
SUPERVISED = Request()
FIT = Request(unlabeled=COVARIANCE, svd_solver="auto")
SEARCH = replace(FIT, fits=420, folds=5, is_search=True, assigns_folds=True)
DEFAULT = replace(SEARCH, adapts=True, is_default_grid=True, has_default_gammas=True, min_penalty=3e-8)
DEFAULT_CLASSES = replace(DEFAULT, fits=156, unlabeled=NOTHING, min_penalty=3e-5)
LISTED = replace(SEARCH, unlabeled=NOTHING, min_penalty=1e-3)
RANKED = replace(FIT, svd_rank=20)


def build_shape(labeled, unlabeled, feature_count, nonzeros_per_row=None):
    return Shape(
        feature_count,
        *(
            Size(row_count, row_count * (nonzeros_per_row or feature_count))
            for row_count in (labeled, unlabeled)
        ),
    )


# ruff: noqa: E501
# fmt: off
PLANS = [
    # Each case is (shape, family, request, expected plan: collected roles, folds, SVD, solver and execution mode).
    (build_shape(60, 400, 100), LINEAR, FIT,                             "LU  exact local: least squares on the driver"),
    (build_shape(60, 400, 100), LINEAR, SEARCH,                          "LU folds exact local: least squares in tasks"),
    (build_shape(60, 400, 100), LINEAR, replace(SEARCH, shares_scan=True), "LU folds exact local: least squares on the driver"),
    (build_shape(60, 400, 700), LINEAR, replace(SEARCH, shares_scan=True), "LU folds exact local: least squares in tasks"),
    (build_shape(60, 0, 100), LOGISTIC, SEARCH,                          "L folds None None: FISTA in tasks"),
    (build_shape(60, 0, 100), LOGISTIC, DEFAULT_CLASSES,                 "L folds None None: ADMM on the driver"),
    (build_shape(200, 0, 100), LOGISTIC, DEFAULT_CLASSES,                "L folds None None: FISTA in tasks"),
    (build_shape(200, 10**6, 384), Multinomial(20), DEFAULT_CLASSES,     "L folds None None: ADMM on the driver"),
    (build_shape(60, 400, 100), LOGISTIC, SUPERVISED,                    "L  None None: FISTA on the driver"),
    (build_shape(60, 20_000, 100), LINEAR, FIT,                          "LU  exact rowmatrix: least squares on the driver"),
    (build_shape(10**9, 10**9, 100), LINEAR, SEARCH,                     "  exact rowmatrix: least squares in tasks"),
    (build_shape(10**6, 10**6, 3000), LINEAR, SEARCH,                    "  exact rowmatrix: least squares on the driver"),
    (build_shape(10**6, 0, 100), LOGISTIC, SEARCH,                       "  None None: Newton by passes"),
    (build_shape(60, 10**6, 100), LOGISTIC, FIT,                         "L  exact rowmatrix: Newton by passes"),
    (build_shape(60, 10**6, 100), LOGISTIC, Request(unlabeled=MEAN),     "L  None None: FISTA on the driver"),
    (build_shape(6000, 0, 1000), LOGISTIC, SEARCH,                       "L folds None None: Newton in tasks"),
    (build_shape(6000, 0, 1000), LOGISTIC, SUPERVISED,                   "  None None: Newton by passes"),
    (build_shape(10**6, 0, 300), Multinomial(4), SUPERVISED,             "  None None: Newton from moments by passes"),
    (build_shape(500_000, 0, 2000, 23), LINEAR, SUPERVISED,              "  None None: least squares on the driver"),
    (build_shape(500_000, 0, 2000, 23), LOGISTIC, SUPERVISED,            "L  None None: L-BFGS in the driver's threads"),
    (build_shape(500_000, 0, 2000, 23), LOGISTIC, Request(min_penalty=0), "L  None None: Newton on the driver"),
    (build_shape(300, 2700, 100_000), LINEAR, FIT,                       "LU  exact local: least squares on the driver"),
    (build_shape(100, 100, 5000), LOGISTIC, FIT,                         "LU  exact local: FISTA on the driver"),
    (build_shape(500, 6000, 70_000, 100), LINEAR, FIT,                   "LU  factored local: L-BFGS in the driver's threads"),
    (build_shape(20_000, 180_000, 10**5, 50), LOGISTIC, RANKED,          "LU  leading rowmatrix: L-BFGS in the driver's threads"),
    (build_shape(10**7, 0, 10**5, 50), LINEAR, SUPERVISED,               "  None None: L-BFGS by passes"),
    (build_shape(150, 18_000, 3500, 50), LINEAR, DEFAULT,                "LU folds None None: L-BFGS in the driver's threads"),
    (build_shape(150, 18_000, 3500, 50), LINEAR, SEARCH,                 "L folds exact rowmatrix: least squares in tasks"),
    (build_shape(2000, 18_000, 36_000, 50), LINEAR, DEFAULT,             "LU folds None None: L-BFGS in the driver's threads"),
    (build_shape(2000, 18_000, 36_000, 50), LINEAR, SEARCH,              "LU folds leading rowmatrix: L-BFGS in the driver's threads"),
    (build_shape(10**7, 10**7, 10**5, 50), LINEAR, DEFAULT,              "  None None: L-BFGS by passes"),
    (build_shape(500_000, 0, 2000, 23), LINEAR, LISTED,                  "L  None None: L-BFGS in the driver's threads"),
    (build_shape(500_000, 0, 2000, 23), LINEAR, DEFAULT,                 "  None None: least squares on the driver"),
    (build_shape(10**7, 0, 2000, 23), LINEAR, LISTED,                    "  None None: least squares on the driver"),
]
# fmt: on


@pytest.mark.parametrize(("rows", "family", "request_", "expected"), PLANS)
def test_plan_matches_the_table(rows, family, request_, expected):
    plan = build_plan(rows, family, request_)
    collected = "".join(role[0].upper() for role in plan.collected_roles)
    folds = "folds" if plan.assigns_folds else ""
    assert (
        f"{collected} {folds} {plan.svd and plan.svd.method} {plan.svd_solver}: {plan.solver} {plan.execution_mode}"
        == expected
    )
    assert plan.solver in SOLVERS


@pytest.mark.parametrize(
    ("rows", "family", "request_", "expected"),
    [
        (build_shape(200_000, 0, 300), Multinomial(4), SUPERVISED, ("labeled",)),
        (build_shape(100_000, 100_000, 300), Multinomial(4), FIT, ("labeled", "unlabeled")),
        (build_shape(100_000, 100_000, 300), Multinomial(4), replace(FIT, max_gamma2=100), ("labeled",)),
        (build_shape(10**6, 0, 300), Multinomial(4), SUPERVISED, ()),
        (build_shape(200_000, 0, 300), Multinomial(4), SEARCH, ()),
        (build_shape(200_000, 0, 300), LOGISTIC, SUPERVISED, ()),
    ],
)
def test_only_a_single_moment_newton_fit_collects_quantized_rows(rows, family, request_, expected):
    assert build_plan(rows, family, request_).quantized_roles == expected


@pytest.mark.parametrize(
    ("rows", "request_", "expected_phrases"),
    [
        (build_shape(60, 400, 100), DEFAULT, []),
        (build_shape(2000, 18_000, 36_000, 50), RANKED, []),
        (build_shape(2000, 18_000, 36_000, 50), DEFAULT, ["leaves out", "ends each", "low-precision"]),
        (build_shape(2000, 18_000, 36_000, 50), SEARCH, ["keeps 20", "low-precision"]),
        (build_shape(2000, 18_000, 5000), DEFAULT, ["keeps 20", "low-precision"]),
    ],
)
def test_a_search_plan_describes_its_approximations(rows, request_, expected_phrases):
    text = str(build_plan(rows, LINEAR, request_))
    assert [
        phrase for phrase in ("keeps 20", "leaves out", "ends each", "low-precision") if phrase in text
    ] == expected_phrases


def test_memory_grows_with_the_rows_only_while_they_are_collected():
    small, medium, large, largest = (
        build_plan(build_shape(row_count, row_count, 100), LINEAR, SEARCH).memory_bytes
        for row_count in (10**3, 10**4, 10**6, 10**9)
    )
    assert small < medium and large == largest < small


@pytest.mark.parametrize(
    ("rows", "request_", "message"),
    [
        (build_shape(1000, 9000, 5000, 12), FIT, "Set svdRank"),
        (
            build_shape(100, 100, 5000),
            replace(FIT, svd_solver="rowmatrix"),
            "RowMatrix gives an exact SVD of at most",
        ),
        (build_shape(10**5, 0, 10**6, 50), SEARCH, "420 fits of 1,000,000 features"),
    ],
)
def test_plan_raises_past_the_limits(rows, request_, message):
    with pytest.raises(InputError, match=message):
        build_plan(rows, LINEAR, request_)
