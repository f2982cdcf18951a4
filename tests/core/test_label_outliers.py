"""Mistyped labels are detected, and skewed or heavy-tailed ones are kept."""

import numpy as np
import pytest
from scipy import sparse

from s2spark.core.data.blocks import Block
from s2spark.core.data.label_outliers import find_label_outliers
from s2spark.core.data.outliers import find_corrupt_labeled_values
from s2spark.core.data.ridge_residuals import RidgePath


def simulate_rows(row_count=120, feature_count=8):
    random = np.random.default_rng(0)
    latent = random.normal(size=(row_count, 4))
    features = latent @ random.normal(size=(4, feature_count)) + random.normal(
        0, 0.05, (row_count, feature_count)
    )
    return features, 13 + latent[:, 0] + random.normal(0, 0.2, row_count)


def find_outlier_indices(features, labels, is_count=False):
    return np.flatnonzero(find_label_outliers(Block.from_arrays(features, labels), is_count)).tolist()


@pytest.mark.parametrize("shape", [(120, 8), (60, 300), (5000, 8)])
@pytest.mark.parametrize("factors", [[], [10], [100], [0.1], [-1], [1e9], [10, 10], [100, 0.1, -1]])
def test_typos_are_detected(shape, factors):
    features, labels = simulate_rows(*shape)
    labels[: len(factors)] *= factors
    assert find_outlier_indices(features, labels) == list(range(len(factors)))


def test_typos_are_detected_in_sparse_rows_counts_and_replicates():
    random = np.random.default_rng(0)
    term_counts = sparse.csr_array(1.0 * random.poisson(0.02, (120, 1000)))
    typo = np.where(np.arange(120) == 5, 10, 1)
    assert find_outlier_indices(
        term_counts, (13 + term_counts.sum(1) / 10 + random.normal(0, 0.2, 120)) * typo
    ) == [5]
    features, labels = simulate_rows(feature_count=300)
    assert find_outlier_indices(features, random.poisson(np.exp(labels / 4)) * typo, is_count=True) == [5]
    replicates = features.repeat(3, 0) + random.normal(0, 0.001, (360, 300))
    assert find_outlier_indices(replicates, (labels * typo).repeat(3)) == [15, 16, 17]


VALID_LABELS = {
    "lognormal": lambda x, random: np.exp(x[:, 0] + random.normal(size=len(x))),
    "Student's t": lambda x, random: 10 + x[:, 0] + random.standard_t(2, len(x)),
    "Pareto": lambda x, random: 1 + random.pareto(1.2, len(x)),
    "zero-inflated": lambda x, random: random.lognormal(size=len(x)) * (random.random(len(x)) > 0.95),
    "constant": lambda x, random: np.ones(len(x)),
    "far feature": lambda x, random: 10 + 5 * x[:, 1] + random.normal(size=len(x)),
    "rare category": lambda x, random: 10 + 90 * x[:, 2] + random.normal(size=len(x)),
    "rare step": lambda x, random: 10 + 90 * (x[:, 0] > np.sort(x[:, 0])[-4]) + random.normal(size=len(x)),
}


@pytest.mark.parametrize("name", VALID_LABELS)
def test_valid_labels_are_kept(name):
    random = np.random.default_rng(1)
    for _ in range(10):
        features = random.normal(size=(120, 8))
        features[0, 1], features[:, 2] = 30, np.isin(np.arange(120), [1, 2, 3])
        assert find_outlier_indices(features, VALID_LABELS[name](features, random)) == []


@pytest.mark.parametrize("feature_count", [4, 40])
def test_held_out_residuals_equal_those_of_refits(feature_count):
    features, labels = simulate_rows(20, feature_count)
    residuals = RidgePath.from_features(features).compute_residuals(labels, np.array([0, 1]))[0][2]
    penalty = np.linalg.norm(features - features.mean(0), 2) ** 2  # the penalty at index 2 of the ridge path
    for index in (0, 7):
        x, y = (np.delete(values, [0, 1, index], axis=0) for values in (features, labels))
        centered = x - x.mean(0)
        coefficients = np.linalg.solve(
            centered.T @ centered + penalty * np.eye(feature_count), centered.T @ y
        )
        assert residuals[index] == pytest.approx(
            labels[index] - y.mean() - (features[index] - x.mean(0)) @ coefficients
        )


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_extreme_values_are_detected_in_pairs_and_in_indicators(convert):
    features, labels = simulate_rows()
    features[:, 1] = features[:, 1] > 0
    features[3, 0], features[4, 0], features[9, 1] = 1e6, 2e6, 1e6
    value_mask = find_corrupt_labeled_values(Block.from_arrays(convert(features), labels))[1]
    assert np.flatnonzero(value_mask.any(1)).tolist() == [3, 4, 9]
