"""FISTA's bound on the Hessian, and its step."""

import numpy as np
import pytest

from s2spark.core.solvers.fista import run_fista
from s2spark.core.solvers.majorant import Majorant
from s2spark.core.solvers.objective import ElasticNet, Solution
from s2spark.core.solvers.psd import Dense
from s2spark.core.solvers.quadratic import Quadratic

FEATURE_COUNT, FIT_COUNT = 160, 5


def build_spiked_quadratic(seed):
    random = np.random.default_rng(seed)
    rows = (
        random.normal(size=(400, FEATURE_COUNT))
        + random.normal(size=(400, 3)) @ random.normal(size=(3, FEATURE_COUNT)) * 3
    )
    axes = np.vstack(
        [np.linalg.qr(random.normal(size=(FEATURE_COUNT, 6)))[0].T, random.normal(size=FEATURE_COUNT)]
    )
    axis_weights = random.random((FIT_COUNT, 7)) * [500, 100, 1, 1, 1, 1, 5]
    linear_terms = random.normal(size=(FIT_COUNT, 400)) @ rows / 400
    return Quadratic.from_terms(
        Dense(rows.T @ rows / 400), axes, axis_weights, linear_terms, np.ones(FIT_COUNT)
    )


@pytest.mark.parametrize("seed", range(5))
def test_majorant_bounds_each_hessian_with_a_level_far_below_its_largest_eigenvalue(seed):
    quadratic = build_spiked_quadratic(seed)
    majorant = quadratic.build_majorant()
    for fit, (isotropic_term, spike_weights) in enumerate(
        zip(majorant.isotropic_terms, majorant.spike_weights, strict=True)
    ):
        hessian = quadratic.compute_hessian(fit, None, np.arange(FEATURE_COUNT)).matrix
        upper_bound = (
            isotropic_term * np.eye(FEATURE_COUNT) + majorant.spikes.T * spike_weights @ majorant.spikes
        )
        assert np.linalg.eigvalsh(upper_bound - hessian).min() > -0.02 * isotropic_term
        assert isotropic_term < np.linalg.eigvalsh(hessian).max() / 100


def test_a_flat_spectrum_gets_no_spikes():
    majorant = Majorant.from_operator(
        lambda rows: 2 * rows, np.empty((0, FEATURE_COUNT)), np.empty((1, 0)), FEATURE_COUNT
    )
    assert not len(majorant.spikes) and 2 <= majorant.isotropic_terms[0] <= 2.3


@pytest.mark.parametrize("seed", range(5))
def test_fista_converges_at_the_rate_that_the_level_implies(seed):
    penalty = ElasticNet(np.geomspace(1e-3, 0.1, FIT_COUNT), np.full(FIT_COUNT, 1e-3), FEATURE_COUNT)
    start = Solution.from_start(np.zeros((FIT_COUNT, FEATURE_COUNT)))
    solution = run_fista(build_spiked_quadratic(seed), penalty, start, 1e-10, 120, lambda points: np.inf)
    assert solution.gaps.max() <= 1e-10
