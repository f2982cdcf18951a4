"""S2NetSearch on Spark. The selection rules are tested in core/test_selection.py."""

import numpy as np
import pandas as pd
import pytest
from frames import add_row_counter, get_parameters, to_frame, to_sparse
from numpy.testing import assert_allclose
from pyspark.ml.tuning import ParamGridBuilder
from pyspark.sql import functions as F
from reference import PENALTIES, Definition, simulate_data

from s2spark import HypothesisSequence, InputError, S2NetClassifier, S2NetRegressor, S2NetSearch

X, Y, U = simulate_data(5)
TARGET_LABELS = U @ np.linalg.lstsq(np.c_[X, np.ones(60)], Y, rcond=None)[0][:8] + 40


@pytest.fixture(scope="module")
def rows(spark):
    return to_frame(spark, X, Y, U, id=range(140))


@pytest.fixture(scope="module")
def default_model(rows):
    return S2NetSearch(estimator=S2NetRegressor()).fit(rows)


def make_frame_with_target_labels(spark, labels):
    return to_frame(spark, np.vstack([X, U[:20]]), [*Y, *labels[:20]], U[20:], id=range(140)).withColumn(
        "target", F.expr("id between 60 and 79")
    )


def to_pandas(frame):
    return pd.DataFrame(frame.collect(), columns=frame.columns)


def make_small_search(estimator, **params):
    grid = ParamGridBuilder().addGrid(estimator.lambda2, [1.0, 1e-3]).addGrid(estimator.gamma1, [0.0, 0.5])
    return S2NetSearch(estimator=estimator, estimatorParamMaps=grid.build(), **params)


def test_best_params_reproduce_the_selected_candidate(rows, default_model):
    selected, results = default_model.hypotheses.where("selected").first(), to_pandas(default_model.results)
    refitted = S2NetRegressor(**default_model.bestParams).fit(rows)
    assert_allclose(refitted.coefficients, selected.coefficients, atol=1e-5)
    assert refitted.intercept == pytest.approx(selected.intercept, abs=1e-5)
    assert results.loc[results.selected, list(PENALTIES)].to_dict("records") == [default_model.bestParams]
    assert results.converged.all() and {"cvLoss", "targetRisk"} <= set(results)
    assert (default_model.summary.passes, default_model.summary.numCandidates) == (1, len(results))
    assert "unlabeled rows" in str(default_model.summary)


def test_hypotheses_are_sequences_of_the_candidates(rows, default_model):
    path = default_model.hypotheses.where("sequence = 0")
    hypotheses = to_pandas(path).sort_values("index")
    assert hypotheses.lambda2.is_monotonic_decreasing
    first = HypothesisSequence.fromDataFrame(path).transform(default_model.transform(rows)).first()
    assert_allclose(first.predictions, np.stack(hypotheses.coefficients) @ X[0] + hypotheses.intercept)
    assert first.prediction == pytest.approx(default_model.bestModel.predict(X[0]))


@pytest.mark.parametrize("partitions", [1, 40])
def test_result_is_invariant_to_partitioning_order_and_sparsity(spark, default_model, partitions):
    shuffled = to_frame(spark, X[::-1], Y[::-1], U[::-1], to_sparse).repartition(partitions, "label")
    model = S2NetSearch(estimator=S2NetRegressor()).fit(shuffled)
    assert model.bestParams == pytest.approx(default_model.bestParams)
    assert_allclose(to_pandas(model.results).cvLoss, to_pandas(default_model.results).cvLoss, rtol=1e-5)


def test_cross_validation_on_a_fold_column_matches_the_reference(rows):
    search = make_small_search(S2NetRegressor(gamma3=0.5), selector="cv", numFolds=3, foldCol="fold")
    results = to_pandas(search.fit(rows.withColumn("fold", F.expr("if(id < 60, id % 3, null)"))).results)
    for candidate in results.itertuples():
        errors = []
        for is_held_out in np.arange(60) % 3 == np.arange(3)[:, None]:
            fold = Definition(
                X[~is_held_out], Y[~is_held_out], U, gamma1=candidate.gamma1, gamma3=0.5, scale=X.std(0)
            )
            design, targets = fold.build_augmented_rows()
            beta = np.linalg.solve(design.T @ design + 2 * candidate.lambda2 * np.eye(8), design.T @ targets)
            coefficients, intercept = fold.unscale_coefficients(beta)
            errors += list(X[is_held_out] @ coefficients + intercept - Y[is_held_out])
        assert candidate.cvLoss == pytest.approx(np.mean(np.square(errors)) / 2)
    assert results.selected[results.cvLoss.idxmin()]


@pytest.mark.classic
def test_the_features_are_read_once(spark, rows):
    arrays = spark.createDataFrame(
        [(row.features.tolist(), row.label) for row in rows.collect()], ["features", "label"]
    )
    counted, row_count = add_row_counter(arrays, 8)
    assert (
        S2NetSearch(estimator=S2NetRegressor(svdSolver="rowmatrix")).fit(counted).summary.svdSolver
        == "rowmatrix"
    )
    assert row_count.value == 140


@pytest.mark.parametrize("selector", ["auto", "validation"])
def test_validation_rows_select_a_candidate_and_fit_an_offset(spark, selector):
    flagged = make_frame_with_target_labels(spark, TARGET_LABELS)
    search = make_small_search(S2NetRegressor(), selector=selector, validationIndicatorCol="target")
    with_offset, without_offset = search.fit(flagged), search.copy().setFitOffset(False).fit(flagged)

    def compute_bias(model):
        return np.mean([model.bestModel.predict(row) for row in U[20:]] - TARGET_LABELS[20:])

    assert abs(compute_bias(with_offset)) < 1 < abs(compute_bias(without_offset))
    summary = with_offset.summary
    assert (summary.selector, summary.numValidation, summary.numUnlabeled) == (selector, 20, 80)
    assert without_offset.summary.offset == 0


@pytest.mark.parametrize("selector", ["auto", "cv", "tri", "adj"])
def test_only_validation_reads_target_labels(spark, selector):
    column_params = {"unlabeledCol" if selector == "auto" else "validationIndicatorCol": "target"}
    search = make_small_search(S2NetRegressor(), selector=selector, **column_params)
    permuted_labels = np.random.default_rng(0).permutation(TARGET_LABELS) * -7
    with_true_labels, with_permuted_labels = (
        search.fit(make_frame_with_target_labels(spark, labels))
        for labels in (TARGET_LABELS, permuted_labels)
    )
    pd.testing.assert_frame_equal(
        to_pandas(with_true_labels.results), to_pandas(with_permuted_labels.results)
    )
    assert_allclose(
        get_parameters(with_true_labels.bestModel), get_parameters(with_permuted_labels.bestModel)
    )


def test_without_folds_adj_uses_the_training_error(rows):
    model = make_small_search(S2NetRegressor(), selector="adj", numFolds=0).fit(rows)
    simplest = to_pandas(model.hypotheses).query("index == 0").iloc[0]
    residuals = X @ simplest.coefficients + simplest.intercept - Y
    assert simplest.adjustedDistance == pytest.approx(np.sqrt(np.mean(residuals**2)))


def test_set_params_stay_fixed_and_samples_are_counted(rows):
    supervised = to_pandas(S2NetSearch(estimator=S2NetRegressor(gamma1=0), selector="cv").fit(rows).results)
    assert not supervised.gamma1.any() and (supervised.lambda1 > 0).any() and (supervised.lambda1 == 0).any()
    sampled = to_pandas(
        S2NetSearch(estimator=S2NetRegressor(gamma2=float("inf")), numSamples=9).fit(rows).results
    )
    assert len(sampled) == 9 and np.isinf(sampled.gamma2).all()


def test_a_grid_may_vary_more_than_penalties_and_columns_are_forwarded(rows):
    estimator = S2NetRegressor(gamma1=1)
    grid = (
        ParamGridBuilder()
        .addGrid(estimator.frame, ["jt", "extjt"])
        .addGrid(estimator.fitIntercept, [True, False])
    )
    search = S2NetSearch(
        estimator=estimator, estimatorParamMaps=grid.build(), labelCol="y", predictionCol="estimate"
    )
    model = search.fit(renamed := rows.withColumnRenamed("label", "y"), {estimator.lambda1: 0.01})
    assert to_pandas(model.results).cvLoss.nunique() == 4
    assert (model.bestParams["lambda1"], model.bestParams["frame"]) == (0.01, model.bestModel.getFrame())
    assert model.transform(renamed).columns[-1] == "estimate"


def test_search_fits_a_two_row_class_with_fewer_rows_than_folds(spark):
    rows = to_frame(spark, [[0.0], [1.0], [5.0], [6.0]], [0, 0, 1, 1], [[0.5], [5.5]])
    model = S2NetSearch(estimator=S2NetClassifier()).fit(rows)
    assert [row.prediction for row in model.transform(rows).collect()] == [0, 0, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("x", "y"), [([[1.0]] * 2 + [[2.0]] * 2, [3.0] * 4), ([[1.0], [2.0], [3.0]], [3.0, 3.0, 4.0])]
)
def test_search_accepts_a_label_that_is_constant_overall_or_in_a_fold(spark, x, y):
    model = S2NetSearch(estimator=S2NetRegressor()).fit(to_frame(spark, x, y, [[2.0], [2.5]]))
    assert 3 <= model.bestModel.predict([2.0]) <= np.mean(y) + 1e-9


def test_invalid_input_raises_input_error(spark, rows):
    unrelated_grid = [{S2NetRegressor().lambda1: 1.0}]
    for params, frame, message in [
        ({"estimator": None}, rows, "no estimator"),
        ({"selector": "validation"}, rows, "needs validationIndicatorCol"),
        ({"numFolds": 0}, rows, "at least 2"),
        ({"estimatorParamMaps": unrelated_grid}, rows, "not the search's estimator"),
        ({"foldCol": "id"}, rows, "'id' is not one of 0 to 4 on 55 rows"),
        ({"validationIndicatorCol": "v"}, rows.withColumn("v", F.lit(False)), "'v' marks no labeled row"),
        ({}, rows.where("id = 0 or id > 60"), "at least two folds"),
        (
            {"estimator": S2NetClassifier()},
            to_frame(spark, X, np.arange(60) == 0, U),
            "class 1 fall in one fold",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            S2NetSearch(**{"estimator": S2NetRegressor()} | params).fit(frame)
