"""A stuck feature is a drift if the model depends on it, and a rare category or term is not."""

from dataclasses import replace

import numpy as np
import pytest
from monitoring_fixtures import SIMULATORS, Model, fit_simulated_model

from s2spark.core.adaptation import Domain


def build_stuck_detector(model, domain=None):
    return replace(model.build_detector(domain), extremes=model.labeled.extremes)


@pytest.fixture(scope="module")
def model():
    random = np.random.default_rng(0)
    features = random.normal(20, 3, (400, 12))
    return Model.from_rows(features, features[:, :3] @ [3, 1, 1] + random.normal(size=400))


@pytest.mark.parametrize("is_adapted", [False, True])
@pytest.mark.parametrize(
    ("offset", "noise", "fraction", "row_count"),
    [(0, 0, 1, 30), (1, 0, 1, 30), (-20, 0, 1, 30), (0, 0.1, 1, 30), (0, 0, 0.6, 300)],
    ids=["at the mean", "near the mean", "at zero", "nearly constant", "partly imputed"],
)
def test_a_stuck_feature_is_reported(model, is_adapted, offset, noise, fraction, row_count):
    random = np.random.default_rng(1)
    detector = build_stuck_detector(
        model, Domain.from_features(random.normal(20, 3, (400, 12))) if is_adapted else None
    )
    rows, stuck_count = random.normal(20, 3, (row_count, 12)), int(fraction * row_count)
    rows[:stuck_count, 0] = model.labeled.center[0] + random.normal(offset, noise, stuck_count)
    rows[:, 11] = model.labeled.center[11]  # the model does not use this feature
    metrics = detector.compute_metrics(Domain.from_features(rows))
    assert metrics["drifted"] and metrics["stuckFeatures"] == [0]


def test_a_feature_that_was_constant_in_the_adapted_rows_is_not_stuck(model):
    old, new = np.random.default_rng(2).normal(20, 3, (2, 200, 12))
    old[:, 0] = new[:, 0] = 20.5
    assert (
        build_stuck_detector(model, Domain.from_features(old)).compute_metrics(Domain.from_features(new))[
            "stuckFeatures"
        ]
        == []
    )


@pytest.mark.parametrize("simulator_name", ["categories", "text", "skewed", "heavy tails", "replicates"])
def test_unchanged_rows_have_no_stuck_feature(simulator_name):
    random = np.random.default_rng(3)
    detector = build_stuck_detector(fit_simulated_model(simulator_name, random))
    for row_count in (1, 3, 10, 30, 30, 300):
        assert (
            detector.compute_metrics(Domain.from_features(SIMULATORS[simulator_name](random, row_count)))[
                "stuckFeatures"
            ]
            == []
        )
