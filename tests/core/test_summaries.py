"""Moments, accumulators and hashes do not depend on the partitioning, order or storage of the rows."""

from functools import reduce
from operator import add

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from s2spark.core.data.accumulator import Accumulator
from s2spark.core.data.blocks import Block, compute_column_extremes
from s2spark.core.data.folds import hash_rows
from s2spark.core.data.moments import Moments, WideMoments
from s2spark.core.limits import TASK_ELEMENTS


def simulate_block(random, row_count=60):
    features = (
        random.normal(size=(row_count, 6)) * (random.random((row_count, 6)) < 0.4) * [1, 1e-9, 1e6, 1, 1, 1]
    )
    features[:, 3] += 1e7
    return Block.from_arrays(features, random.normal(size=row_count) + 50, random.uniform(0.1, 3, row_count))


def compute_exact_moments(block):
    rows = np.c_[block.features, block.labels].astype(np.longdouble)
    mean = block.weights @ rows / block.weights.sum()
    return mean.astype(float), ((block.weights * (rows - mean).T) @ (rows - mean)).astype(float)


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_merged_moments_are_the_moments_of_all_rows(seed, full):
    random = np.random.default_rng(seed)
    block = simulate_block(random)
    chunks = [
        block.take(rows) for rows in np.split(random.permutation(60), np.sort(random.integers(0, 61, 5)))
    ]
    chunks[::2] = [
        Block.from_arrays(sparse.csr_array(chunk.features), chunk.labels, chunk.weights)
        for chunk in chunks[::2]
    ]
    merged = reduce(add, (Moments.from_block(chunk, full) for chunk in chunks))
    mean, scatter = compute_exact_moments(block)
    scale = np.sqrt(np.outer(scatter.diagonal(), scatter.diagonal()))
    assert (merged.count, merged.weight) == (60, pytest.approx(block.weights.sum()))
    assert_allclose(merged.mean, mean, rtol=1e-11)
    assert_allclose(merged.squares, scatter.diagonal(), rtol=1e-7)
    assert_allclose(merged.cross / scale[-1], scatter[-1] / scale[-1], atol=1e-7)
    if full:
        assert_allclose(merged.scatter / scale, scatter / scale, atol=1e-7)


@pytest.mark.parametrize("row_count", [1, 3, 60])
def test_pseudo_observations_have_the_same_moments(row_count):
    block = simulate_block(np.random.default_rng(row_count), row_count)
    mean, scatter = compute_exact_moments(Moments.from_block(block, full=True).build_pseudo_observations())
    assert_allclose(mean, compute_exact_moments(block)[0], rtol=1e-9, atol=1e-20)
    assert_allclose(scatter.diagonal(), compute_exact_moments(block)[1].diagonal(), rtol=1e-7, atol=1e-14)


@pytest.mark.parametrize("shape", [(1, 3), (700, 3), (1001, 7), (5, 2000)])
def test_column_extremes_match_numpy(shape):
    rows = np.random.default_rng(0).normal(size=shape).round()
    for storage in (np.asfortranarray, sparse.csr_array):
        assert_array_equal(compute_column_extremes(storage(rows)), [rows.min(0), rows.max(0)])


def test_an_accumulator_keeps_its_rows_up_to_the_task_limit():
    block = Block.from_arrays(np.random.default_rng(0).normal(size=(TASK_ELEMENTS // 8, 4)))
    below_limit = Accumulator.from_block(block) + Accumulator.from_block(block)
    above_limit = below_limit + Accumulator.from_block(block)
    assert (len(below_limit.blocks), below_limit.moments.count) == (2, 0)
    assert (len(above_limit.blocks), above_limit.moments.count) == (0, 3 * len(block))
    assert_allclose(above_limit.moments.scatter, 3 * Moments.from_block(block, full=True).scatter)


def test_hashes_depend_on_content_alone():
    features = simulate_block(np.random.default_rng(0)).features
    hashes = hash_rows(features, 7)
    assert_array_equal(hash_rows(sparse.csr_array(features), 7), hashes)
    assert_array_equal(hash_rows(np.where(features == 0, -0.0, features)[::-1], 7), hashes[::-1])
    assert (hash_rows(features, 8) != hashes).all()


@pytest.mark.parametrize("seed", range(5))
def test_wide_moments_of_the_used_columns_merge_to_those_of_all(seed):
    random = np.random.default_rng(seed)
    rows = sparse.csr_array(
        sparse.random(30, 9000, density=0.002, random_state=seed) * random.choice([-1, 1])
    )
    block, columns = Block.from_arrays(rows, random.normal(size=30)), np.arange(0, 9000, 2)
    merged = reduce(add, (WideMoments.from_block(chunk, extremes=True) for chunk in block.split_by_rows(7)))
    assert len(merged.columns) <= rows.nnz
    expected = Moments.from_block(block.select_features(columns).to_dense(), full=False, extremes=True)
    for name in ("mean", "squares", "cross", "extremes"):
        assert_allclose(getattr(merged.select_features(columns), name), getattr(expected, name), atol=1e-12)
