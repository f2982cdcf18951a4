"""Gram matrices, chunks and fingerprints of blocks."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from s2spark.core.data import folds
from s2spark.core.data.blocks import Block, compute_gram


def compute_block_fingerprint(block):
    return folds.compute_fingerprint(block, folds.hash_rows(block.features, 0))


def simulate_sparse_rows(seed, row_count=9000, feature_count=80):
    """Return a dense array whose rows range from all zero to no zeros."""
    random = np.random.default_rng(seed)
    densities = random.random((row_count, 1)) ** 3
    return random.normal(size=(row_count, feature_count)) * (
        random.random((row_count, feature_count)) < densities
    )


@pytest.mark.parametrize("seed", range(3))
def test_sparse_rows_have_the_gram_matrix_and_the_chunks_of_dense_ones(seed):
    rows = simulate_sparse_rows(seed)
    assert_allclose(compute_gram(sparse.csr_array(rows)), rows.T @ rows, atol=1e-9)
    chunks = Block.from_arrays(sparse.csr_array(rows)).split_by_rows(1234 + seed)
    assert_array_equal(*(folds.hash_rows(form, seed) for form in (rows, sparse.csr_array(rows))))
    assert_array_equal(np.vstack([chunk.features.toarray() for chunk in chunks]), rows)


def test_a_fingerprint_ignores_only_order_partitioning_and_storage():
    random, rows = np.random.default_rng(0), np.sign(simulate_sparse_rows(0, 50))
    block = replace(
        Block.from_arrays(rows, *random.random((2, 50))), offsets=random.random(50), groups=np.arange(50)
    )
    block = replace(block, roles=np.arange(50) % 3, pairs=np.arange(50) % 7)
    shuffled = replace(block, features=sparse.csr_array(rows)).take(random.permutation(50))
    assert sum(map(compute_block_fingerprint, shuffled.split_by_rows(7))) == compute_block_fingerprint(block)
    for name, column in vars(block).items():
        changed = column.copy()
        changed.flat[3] += 1
        others = [changed] if name == "folds" else [changed, np.roll(column, 1, -1)]
        assert all(
            compute_block_fingerprint(replace(block, **{name: other})) != compute_block_fingerprint(block)
            for other in others
        )


@pytest.mark.parametrize("max_count", [1, 10**6])
def test_the_gram_matrix_of_counts_is_exact(max_count):
    rows = (
        (simulate_sparse_rows(0) != 0)
        * np.random.default_rng(1).integers(-max_count, max_count + 1, (9000, 80))
        * 1.0
    )
    assert_array_equal(compute_gram(sparse.csr_array(rows)), rows.T @ rows)


def test_chunks_of_sparse_rows_share_their_values_even_when_transposed():
    matrix = sparse.csr_array(simulate_sparse_rows(0))
    for chunk in Block.from_arrays(matrix).split_by_rows(1000):
        assert np.shares_memory(chunk.features.T.data, matrix.data)
