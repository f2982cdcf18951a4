"""Held-out curves and threshold metrics, compared with scikit-learn, and the size of their saved bins."""

import numpy as np
import pytest
from fitted_models import adapt_fitted_model, fit_model
from numpy.testing import assert_allclose
from scipy import special
from sklearn import metrics

from s2spark.core.adaptation.anonymization import MIN_SAMPLES
from s2spark.core.adaptation.held_out import HeldOut
from s2spark.core.diagnostics.class_curves import ScoreHistograms
from s2spark.core.diagnostics.label_summaries import summarize_scores
from s2spark.core.diagnostics.score_bins import assign_joint_bins, assign_threshold_bins, choose_thresholds
from s2spark.core.objective.families import Binomial, Multinomial, expand_probabilities
from s2spark.exceptions import InputError
from s2spark.model.schema import FITTED_MODEL
from s2spark.model.threshold_metrics import build_threshold_table


def simulate_held_out(row_count, class_count=2, seed=0, intercept=-2):
    random = np.random.default_rng(seed)
    logits = random.normal(size=(row_count, class_count)) + intercept * (np.arange(class_count) == 1)
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1).astype(float)
    means = special.softmax(logits, axis=1)[:, class_count == 2 :]
    return Binomial().resolve_classes(class_count), HeldOut(labels, means, np.ones(row_count))


def simulate_rows(row_count, seed=0):
    random = np.random.default_rng(seed)
    features = random.normal(size=(row_count, 3))
    return features, 1.0 * (features[:, 0] + random.logistic(size=row_count) > 2)


@pytest.mark.parametrize(("class_count", "class_index"), [(2, 1), (2, 0), (4, 1)])
def test_metrics_equal_those_of_scikit_learn_at_every_threshold(class_count, class_index):
    family, held_out = simulate_held_out(200, class_count)
    curve = ScoreHistograms.from_held_out(family, held_out).get_curve(class_index)
    is_positive, scores = held_out.labels == class_index, expand_probabilities(held_out.means)[:, class_index]
    assert curve.auc == pytest.approx(metrics.roc_auc_score(is_positive, scores))
    assert curve.average_precision == pytest.approx(metrics.average_precision_score(is_positive, scores))
    assert len(curve.thresholds) > 10 and curve.prevalence == pytest.approx(is_positive.mean())
    for index, threshold in enumerate(curve.thresholds):
        is_predicted = held_out.means[:, 0] <= threshold if class_index == 0 else scores > threshold
        expected = metrics.precision_recall_fscore_support(is_positive, is_predicted, average="binary")[:3]
        assert_allclose([curve.precision[index], curve.recall[index], curve.f1[index]], expected)
        assert curve.error_rate[index] == pytest.approx(np.mean(is_predicted != is_positive))
        assert curve.false_positive_rate[index] == pytest.approx(is_predicted[~is_positive].mean())
        assert curve.predicted_fraction[index] == pytest.approx(is_predicted.mean())


def test_weighted_counts_are_accurate_but_hide_which_weights_they_sum():
    family, held_out = simulate_held_out(1000)
    weights = np.random.default_rng(1).lognormal(size=1000)
    histograms = ScoreHistograms.from_held_out(family, HeldOut(held_out.labels, held_out.means, weights))
    curve, scores, is_positive = histograms.get_curve(1), held_out.means[:, 0], held_out.labels == 1
    assert curve.auc == pytest.approx(metrics.roc_auc_score(is_positive, scores, sample_weight=weights))
    recall = [
        np.average(scores[is_positive] > threshold, weights=weights[is_positive])
        for threshold in curve.thresholds
    ]
    assert_allclose(curve.recall, recall, atol=0.5 / is_positive.sum())
    multiples = curve.positives / (weights[is_positive].mean() / weights.mean())
    assert_allclose(multiples, multiples.round(), atol=1e-9)
    assert histograms.get_curve(1, use_weights=False).prevalence == pytest.approx(is_positive.mean())


@pytest.mark.parametrize("seed", range(20))
def test_every_bin_has_the_minimum_sample_count(seed):
    random = np.random.default_rng(seed)
    samples = np.repeat(np.arange(count := random.integers(10, 300)), random.integers(1, 4, count))
    logits = random.normal(size=(count, 3))[samples] + random.normal(size=(len(samples), 3)) / 10
    probabilities = special.softmax(logits.round(seed % 3) * 10 ** random.uniform(-2, 2), axis=1)
    thresholds = choose_thresholds(probabilities[:, 0], samples)
    for bins in (
        assign_threshold_bins(probabilities[:, 0], thresholds),
        assign_joint_bins(probabilities, samples),
    ):
        assert min(len(set(samples[bins == index])) for index in range(bins.max() + 1)) >= MIN_SAMPLES


@pytest.mark.parametrize("class_count", [2, 10])
def test_the_saved_scores_isolate_no_row(class_count):
    scores = summarize_scores(*simulate_held_out(150, class_count))
    bins = np.unique(scores[:, :-2], axis=0, return_inverse=True)[1].ravel()
    assert np.bincount(bins, scores[:, -1]).min() >= MIN_SAMPLES and scores[:, -1].sum() == 150


def test_thresholds_are_round_and_resolve_a_very_rare_class():
    common, rare = (
        ScoreHistograms.from_held_out(*simulate_held_out(4000, intercept=intercept)).get_curve(1)
        for intercept in (0, -7)
    )
    assert {0.1, 0.25, 0.5, 0.9} <= set(common.thresholds) and len(common.thresholds) < 130
    assert np.count_nonzero(rare.thresholds < 0.01) > 20 and len(rare.thresholds) < 130
    predicted, observed, weights = common.compute_calibration(10)
    assert len(weights) == 10 and weights.sum() == 4000
    assert_allclose(observed, predicted, atol=0.06)


def test_a_class_without_labels_has_undefined_areas():
    _, held_out = simulate_held_out(50, 3)
    held_out = HeldOut(np.minimum(held_out.labels, 1), held_out.means, held_out.weights)
    curve = ScoreHistograms.from_held_out(Multinomial(3), held_out).get_curve(2)
    assert np.isnan([curve.auc, curve.average_precision, *curve.recall]).all() and not curve.precision.any()


def test_the_table_predicts_new_rows_also_after_balancing():
    features, labels = simulate_rows(24_000)
    balanced_weights = 1 / np.bincount(labels[:4000].astype(int))[labels[:4000].astype(int)]
    for weights in (None, balanced_weights):
        model = fit_model(features[:4000], labels[:4000], Binomial(), weights=weights)
        model = FITTED_MODEL.decode(FITTED_MODEL.encode(model))
        table = build_threshold_table(model, ["no", "yes"], has_domains=False)
        best = table.loc[table["f1"].idxmax()]
        is_predicted = model.predict(features[4000:]).probability[:, 1] > best["threshold"]
        expected = metrics.precision_recall_fscore_support(labels[4000:], is_predicted, average="binary")[:3]
        assert_allclose(best[["precision", "recall", "f1"]].to_numpy(float), expected, atol=0.06)


@pytest.mark.parametrize("rare_class", [0, 1])
def test_the_table_describes_the_rare_class_at_thresholds_on_class_1(rare_class):
    features = np.random.default_rng(0).normal(size=(600, 2))
    is_rare = 2 * features[:, 0] + np.random.default_rng(1).logistic(size=600) > 3
    model = fit_model(features, 1.0 * (is_rare == rare_class), Binomial())
    table = build_threshold_table(model, ["0", "1"], has_domains=False)
    assert set(table["class"]) == {str(rare_class)}
    probabilities = model.predict(features[is_rare]).probability[:, 1]
    expected = [np.mean((probabilities > threshold) == rare_class) for threshold in table["threshold"]]
    assert_allclose(table["recall"], expected, atol=0.08)


def test_a_rare_class_has_curves_from_all_rows_and_not_from_a_sample():
    random = np.random.default_rng(0)
    features = random.normal(size=(30_000, 2))
    labels = 1.0 * (2 * features[:, 0] + random.logistic(size=30_000) > 7)
    model = fit_model(features, labels, Binomial(), ridges=[1e-5])
    histograms, scores = model.source_profile.errors.histograms, model.predict(features).probability[:, 1]
    curve = histograms.get_curve(1)
    assert histograms.row_count == 30_000 and curve.positives.sum() == labels.sum() < 200
    assert (curve.positives + curve.negatives).min() >= MIN_SAMPLES and len(curve.thresholds) < 130
    assert curve.auc == pytest.approx(metrics.roc_auc_score(labels, scores), abs=0.003)
    assert curve.average_precision == pytest.approx(metrics.average_precision_score(labels, scores), abs=0.02)
    assert_allclose(
        curve.recall, [np.mean(scores[labels == 1] > threshold) for threshold in curve.thresholds], atol=0.03
    )


def test_merged_rows_give_the_metrics_of_the_separate_rows():
    _, held_out = simulate_held_out(3000)
    scores, labels = held_out.means[:, 0].round(2) + 0.0005, held_out.labels
    pairs, row_counts = np.unique(np.column_stack([scores, labels]), axis=0, return_counts=True)
    merged = HeldOut(pairs[:, 1], pairs[:, :1], 2.0 * row_counts)
    histograms = ScoreHistograms.from_merged_rows(merged, 1.0 * row_counts, 3)
    curve = histograms.get_curve(1)
    assert len(histograms.bins) == 1 and (curve.positives + curve.negatives).min() > 3 * (MIN_SAMPLES - 1)
    assert_allclose(curve.precision, [labels[scores > threshold].mean() for threshold in curve.thresholds])
    assert curve.interpolate_metrics(0.3) == pytest.approx(
        (metrics.recall_score(labels, scores > 0.3), metrics.precision_score(labels, scores > 0.3))
    )


def test_only_domains_with_enough_labels_have_their_own_rows():
    features, labels = simulate_rows(900)
    model = source_model = fit_model(features[:300], labels[:300], Binomial())
    for key, label_count in {"many": 150, "few": 20, "none": 0}.items():
        model = adapt_fitted_model(model, features[300:600], labels[300 : 300 + label_count], key)
    table = build_threshold_table(model, ["no", "yes"], has_domains=True)
    assert set(zip(table["domain"], table["basis"], strict=True)) == {
        (None, "source"),
        ("many", "own labels"),
    }
    for label_count, basis in {150: "own labels", 20: "source"}.items():
        target = adapt_fitted_model(source_model, features[600:], labels[600 : 600 + label_count])
        assert set(build_threshold_table(target, ["no", "yes"], has_domains=False)["basis"]) == {basis}


def test_too_few_labels_give_no_table():
    model = fit_model(simulate_rows(8)[0], np.arange(8.0) % 2, Binomial())
    with pytest.raises(InputError, match="need 10 labeled samples; got 8"):
        build_threshold_table(model, ["no", "yes"], has_domains=False)
