"""Moments and folds that several labels share."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from s2spark.core.data.blocks import Block
from s2spark.core.data.folds import NO_FOLD, StreamingFoldAssigner
from s2spark.core.data.moments import Moments
from s2spark.core.data.sampling import RowSample, RowSampler
from s2spark.core.data.shared_moments import SharedMoments


@pytest.mark.parametrize("label_count", [1, 3, 8])
def test_each_labels_moments_equal_those_of_its_rows(label_count):
    random = np.random.default_rng(label_count)
    features, labels = 1e6 + random.normal(size=(600, 4)), random.normal(size=(label_count, 600))
    labels[random.random(labels.shape) < 0.4] = np.nan
    folds = np.tile(random.integers(3, size=600), (label_count, 1))
    folds[0, :50] += 1
    folds[np.isnan(labels)] = NO_FOLD
    is_eligible, shared = random.random(600) < 0.9, SharedMoments(4, label_count)
    is_added = np.concatenate(
        [
            shared.add_rows(features[rows], labels[:, rows], folds[:, rows], is_eligible[rows])
            for rows in np.array_split(np.arange(600), 3)
        ]
    )
    assert not is_added[~is_eligible].any() and is_added.sum() > 200
    # With 8 labels the stratum count exceeds its limit, so some eligible rows are not added.
    assert label_count == 8 or is_added[50:][is_eligible[50:]].all()

    totals = defaultdict(lambda: Moments.empty(4))
    for index, fold, moments in shared.pop_moments():
        totals[index, fold] += moments
    assert sum(moments.count for moments in totals.values()) == label_count * is_added.sum()
    for (index, fold), actual in totals.items():
        mask = is_added & (folds[index] == fold)
        expected = Moments.from_block(
            Block.from_arrays(features[mask], np.nan_to_num(labels[index, mask])), True, True
        )
        for name, value in vars(expected).items():
            assert_allclose(getattr(actual, name), value, rtol=1e-7, atol=1e-7, err_msg=name)


@pytest.mark.parametrize(
    ("feature_count", "is_single_pass", "ignores_labels"),
    [(21, True, True), (20, True, False), (21, False, False)],
)
def test_only_rows_with_many_nonzeros_have_one_fold_for_all_labels(
    feature_count, is_single_pass, ignores_labels
):
    random = np.random.default_rng(0)
    block = Block.from_arrays(random.normal(size=(200, feature_count)), random.normal(size=200))
    first, second = (
        StreamingFoldAssigner(5, 0, is_single_pass=is_single_pass).assign_folds(rows)
        for rows in (block, replace(block, labels=random.normal(size=200)))
    )
    assert np.array_equal(first, second) == ignores_labels


@pytest.mark.parametrize("batch_count", [1, 7, 100])
def test_a_streamed_sample_has_the_rows_with_the_lowest_keys(batch_count):
    keys = np.random.default_rng(0).random(1000)
    rows = Block.from_arrays(keys[:, None])
    sampler = RowSampler(RowSample.from_keys(keys[:5], rows.take(slice(5)), 30))
    for indices in np.array_split(np.arange(5, 1000), batch_count):
        sampler.add_rows(keys[indices], rows, indices)
    assert_array_equal(sampler.merge_rows().sort_rows().features[:, 0], np.sort(keys)[:30])
