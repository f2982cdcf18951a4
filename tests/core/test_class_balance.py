"""Weights that balance the classes are not a shift of the unweighted rows."""

import numpy as np
import pytest
from fitted_models import fit_model

from s2spark.core.adaptation import Domain
from s2spark.core.diagnostics.drift import DriftDetector
from s2spark.core.objective.families import Binomial


@pytest.mark.parametrize("frequencies", [[0.85, 0.15], [0.7, 0.2, 0.1]])
def test_balancing_weights_are_neither_a_shift_nor_a_drift(frequencies):
    random, class_count = np.random.default_rng(0), len(frequencies)
    labels = random.choice(class_count, 800, p=frequencies)
    class_means = 2 * np.eye(class_count, 5)
    features = class_means[labels] + random.normal(size=(800, 5))
    model = fit_model(
        features[:400],
        labels[:400].astype(float),
        Binomial().resolve_classes(class_count),
        ridges=(0.03,),
        unlabeled=features[400:],
        weights=1 / np.bincount(labels[:400])[labels[:400]],
    )
    assert model.table["shift"][0] == "none"

    detector = DriftDetector(
        model.source, model.reference.scaler, model.source_profile, model.baseline.coefficients
    )
    assert not detector.compute_metrics(Domain.from_features(features[400:]))["drifted"]
    for offset in [class_means[0] - class_means[1], np.eye(5)[4]]:
        assert detector.compute_metrics(Domain.from_features(features[400:] + offset / 2))["drifted"]
