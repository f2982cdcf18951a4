"""Corrupt unlabeled rows are distinguished from shifted, rescaled, skewed and rare ones."""

import numpy as np
import pytest
from scipy import sparse

from s2spark.core.data.blocks import Block
from s2spark.core.data.outliers import find_corrupt_labeled_values
from s2spark.core.data.training import TrainingData


def count_valid_rows(x, u):
    data = TrainingData.from_arrays(x, np.arange(x.shape[0]), u)
    bounds = data.find_outlier_bounds()
    return (data.drop_outliers(bounds) if bounds else data).unlabeled.count


@pytest.mark.parametrize("row_count", [3, 30, 3000])
@pytest.mark.parametrize("fraction", [0, 0.03, 0.3])
@pytest.mark.parametrize(("value", "scale"), [(-999, 0.01), (-999, 3), (1e9, 1e4)])
def test_sentinels_are_detected_in_shifted_rows(value, scale, fraction, row_count):
    random = np.random.default_rng(0)
    x, u = scale * random.normal(size=(60, 5)), scale * random.normal(2, 1, (row_count, 5))
    u[: (corrupt_count := max(1, int(fraction * row_count))), 2] = value
    assert count_valid_rows(x, u) == row_count - corrupt_count


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "change",
    ["shifted", "rescaled", "two instruments", "rare categories", "term counts", "bursts", "heavy tails"],
)
def test_valid_rows_are_kept(change, seed):
    random = np.random.default_rng(seed)
    x, u = random.normal(size=(60, 20)), random.normal(size=(500, 20))
    x, u = {
        "shifted": (x, u + 1000),
        "rescaled": (x, u * 100),
        "two instruments": (x, u + 50 * (np.arange(500) < 120)[:, None]),
        "rare categories": (np.eye(50)[random.integers(0, 50, 60)], np.eye(50)[random.integers(0, 9, 500)]),
        "bursts": [
            random.lognormal(0, 1.5, (row_count, 50)) * (random.random((row_count, 50)) < 0.05)
            for row_count in (60, 500)
        ],
        "heavy tails": (random.lognormal(0, 1, (60, 400)), random.lognormal(0, 1.7, (500, 400))),
        "term counts": [
            sparse.csr_array(1.0 * random.poisson(0.01, (row_count, 5000))) for row_count in (60, 500)
        ],
    }[change]
    assert count_valid_rows(x, u) == 500


@pytest.mark.parametrize("seed", range(5))
def test_labeled_values_are_corrupt_only_if_sentinels_or_extreme_outliers(seed):
    random = np.random.default_rng(seed)
    ages = random.integers(18, 80, 60)
    skewed = random.lognormal(0, 1.5, (2, 60))
    years = random.integers(2000, 2010, 60)
    x = np.c_[ages, skewed[0], years * (np.arange(60) > 3), np.arange(60) == 0, random.normal(size=60)]
    y = np.append(skewed[1, 1:], 1e6)
    assert not find_corrupt_labeled_values(Block.from_arrays(x, y))[1].any()
    x[:9, 0], x[20, 4], y[30] = 999, 1e9, -9999
    columns, value_mask = find_corrupt_labeled_values(Block.from_arrays(x, np.minimum(y, 100)))
    assert columns.tolist() == [0, 4, 5] and np.flatnonzero(value_mask.any(1)).tolist() == [*range(9), 20, 30]


def test_several_sentinels_and_sentinels_in_binary_labels_are_detected():
    x, y = np.random.default_rng(0).normal(size=(60, 2)), np.arange(60.0) % 2
    x[:20, 0], x[20, 0], y[21:23] = -999, -9999, -999
    assert np.flatnonzero(find_corrupt_labeled_values(Block.from_arrays(x, y))[1].any(1)).tolist() == [
        *range(23)
    ]


@pytest.mark.parametrize("corrupt_count", [1, 14, 20])
def test_sentinels_are_corrupt_even_as_the_majority(corrupt_count):
    x, u = np.split(np.random.default_rng(0).normal(size=(80, 3)), [60])
    u[:corrupt_count] = -999
    assert count_valid_rows(x, u) == 20 - corrupt_count
