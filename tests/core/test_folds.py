"""Replicates of one sample share a fold, and categories do not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from s2spark.core.data.blocks import Block
from s2spark.core.data.folds import NO_GROUP, StreamingFoldAssigner, assign_folds


def count_folds_by_key(folds, keys):
    return np.array([len(set(folds[keys == key])) for key in np.unique(keys)])


def simulate_labels(label_type, signal, random, noise):
    values = signal + noise * random.normal(size=len(signal))
    return {"continuous": values, "rounded": np.rint(values / 3), "classes": 1.0 * (values > 0)}[label_type]


@pytest.mark.parametrize(
    "storage", ["dense", "sparse", "standardized", "first dropped", "with a numeric feature"]
)
@pytest.mark.parametrize(("label_type", "noise"), [("continuous", 0.5), ("continuous", 0), ("classes", 0.5)])
@pytest.mark.parametrize(("category_count", "row_count"), [(8, 800), (8, 40), (100, 800)])
def test_every_category_occurs_in_several_folds(category_count, row_count, label_type, noise, storage):
    random = np.random.default_rng(category_count)
    category = np.arange(row_count) % category_count
    one_hot = np.eye(category_count)[category]
    labels = simulate_labels(label_type, 4 * random.normal(size=category_count)[category], random, noise)
    features = {
        "dense": one_hot,
        "sparse": sparse.csr_array(one_hot),
        "standardized": (one_hot - one_hot.mean(0)) / one_hot.std(0),
        "first dropped": one_hot[:, 1:],
        "with a numeric feature": np.c_[one_hot, random.normal(size=row_count)],
    }[storage]
    folds = assign_folds(features, labels, 5, 0, label_type == "classes")
    assert count_folds_by_key(folds, category).min() >= 2 and np.ptp(np.bincount(folds)) <= row_count / 20


@pytest.mark.parametrize("label_type", ["continuous", "rounded", "classes"])
@pytest.mark.parametrize("jitter", [0, 0.05])
@pytest.mark.parametrize("feature_count", [60, 5000])
def test_replicates_share_a_fold(feature_count, jitter, label_type):
    random, sample = np.random.default_rng(0), np.arange(50).repeat(3)
    spectra = random.normal(size=(50, feature_count))
    features = np.c_[
        spectra[sample] + jitter * random.normal(size=(150, feature_count)), np.eye(4)[sample % 4]
    ]
    labels = simulate_labels(label_type, 4 * spectra[:, 0], random, 1)[sample]
    folds = assign_folds(features, labels, 5, 0, label_type == "classes")
    assert count_folds_by_key(folds, sample).max() == 1 and np.bincount(folds).min() >= 21
    order = random.permutation(150)
    assert_array_equal(
        assign_folds(features[order], labels[order], 5, 0, label_type == "classes"), folds[order]
    )


def test_equal_continuous_labels_identify_replicates_with_different_features():
    random, sample = np.random.default_rng(0), np.arange(50).repeat(3)
    folds = assign_folds(random.normal(size=(150, 4)), random.normal(size=50)[sample], 5, 0, False)
    assert count_folds_by_key(folds, sample).max() == 1


def test_equal_counts_do_not_imply_replicates():
    random = np.random.default_rng(0)
    counts = 1.0 * random.poisson(np.exp(random.normal(3, 0.5, 200)))
    assert (np.bincount(assign_folds(random.normal(size=(200, 4)), counts, 5, 0, False)) == 40).all()


def test_copies_of_a_document_share_a_fold():
    documents, document_indices = (
        sparse.csr_array(sparse.random(60, 9000, 0.004, random_state=0)),
        np.arange(120) % 60,
    )
    assert (
        count_folds_by_key(
            assign_folds(documents[document_indices], document_indices % 2.0, 5, 0, True), document_indices
        ).max()
        == 1
    )


def test_a_class_that_is_one_tight_cluster_occurs_in_several_folds():
    random, labels = np.random.default_rng(0), np.arange(84.0) % 14
    features = random.normal(size=(14, 30))[labels.astype(int)] + 0.01 * random.normal(size=(84, 30))
    assert count_folds_by_key(assign_folds(features, labels, 5, 0, True), labels).min() >= 2


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_stratified_and_keep_duplicates_together(seed):
    features, classes = np.random.default_rng(seed).normal(size=(23, 2)), (np.arange(23) < 3) * 1.0
    folds = assign_folds(np.tile(features, (2, 1)), np.tile(classes, 2), 5, seed, True)
    assert_array_equal(folds[:23], folds[23:])
    assert np.ptp(np.bincount(folds[:23])) <= 1
    assert len(set(folds[:3])) == 3


def test_groups_share_a_fold_and_ungrouped_rows_fill_all_folds():
    random = np.random.default_rng(0)
    groups = np.append(np.arange(300) % 6 - 2**62, np.full(50, NO_GROUP))
    block = Block(random.normal(size=(350, 3)), random.normal(size=350), np.ones(350), np.zeros(350), groups)
    streamed = StreamingFoldAssigner(5, 0).assign_folds(block, np.unique(groups[:300]))
    for folds in (assign_folds(block.features, block.labels, 5, 0, False, groups), streamed):
        assert count_folds_by_key(folds, groups).tolist() == [1] * 6 + [5]
    assert len(set(streamed[:300])) == 5


def test_streamed_folds_are_balanced_on_indicator_features():
    features = (np.arange(2**14)[:, None] >> np.arange(14) & 1).astype(float)
    assert_allclose(
        np.bincount(StreamingFoldAssigner(4, 0).assign_folds(Block.from_arrays(features))), 2**12, rtol=0.05
    )


@pytest.mark.parametrize(("partitions", "batch"), [(1, 7), (2, 1000), (20, 1000)])
def test_streamed_categories_are_assigned_round_robin(partitions, batch):
    category, folds = np.arange(2000) % 100, []
    for partition, block in enumerate(
        Block.from_arrays(np.eye(100)[category], category % 2).split_by_rows(2000 // partitions)
    ):
        folds += map(StreamingFoldAssigner(5, 0, partition).assign_folds, block.split_by_rows(batch))
    assert (np.bincount(5 * category + np.concatenate(folds)) == 4).all()
