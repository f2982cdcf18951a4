"""`evaluate`, `coefficientTable`, thresholds, `suggest` and `drift` on a search's model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import functions as F
from scipy import stats
from sklearn.metrics import average_precision_score, precision_recall_fscore_support

from s2spark import InputError, S2NetClassifier, S2NetRegressor, S2NetSearch, S2NetSearchModel, S2SparkWarning
from s2spark.inference import convert_stage
from s2spark.spark.metrics import compute_regression_metrics

NAMES = ["a", "b", "c"]


def simulate_table(row_count, seed, sites=(1, 2)):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=NAMES)
    table = table.assign(
        id=np.arange(row_count), site=np.resize(sites, row_count), weight=rng.integers(0, 3, row_count)
    )
    signal = table["a"] - table["b"] / 2
    return table.assign(
        protein=signal + rng.normal(size=row_count) / 2,
        grade=np.digitize(signal + rng.normal(size=row_count), [-0.5, 0.5]),
        passed=(signal + rng.normal(size=row_count) > 0).astype(int),
        exposure=(exposure := rng.normal(size=row_count) / 3),
        visits=rng.poisson(np.exp(signal / 2 + exposure)),
    )


def to_assembled_frame(spark, table):
    assembler = VectorAssembler(inputCols=NAMES, outputCol="features", handleInvalid="keep")
    return assembler.transform(spark.createDataFrame(table).coalesce(2))


@pytest.fixture(scope="module")
def models(spark):
    """Fitted search models by label column. The regression and multinomial models have domains."""
    fixed_params = {"lambda1": 0, "lambda2": 0.01, "gamma1": 0}
    rows = to_assembled_frame(spark, simulate_table(200, 0))
    searches = {
        "protein": (S2NetRegressor(weightCol="weight", **fixed_params), "site"),
        "grade": (S2NetClassifier(**fixed_params), "site"),
        "passed": (S2NetClassifier(**fixed_params), None),
        "visits": (S2NetRegressor(family="poisson", offsetCol="exposure", **fixed_params), None),
    }
    return {
        label: S2NetSearch(estimator=estimator.setLabelCol(label), domainCol=domain, numFolds=2).fit(rows)
        for label, (estimator, domain) in searches.items()
    }


def compute_expected_metrics(label, rows):
    truth, predicted = rows[label].to_numpy(), rows["prediction"].to_numpy()
    if "probability" in rows:
        probabilities = np.stack([vector.toArray() for vector in rows["probability"]])
        score_pairs = [(scores[truth == k], scores[truth != k]) for k, scores in enumerate(probabilities.T)]
        classes = [1] if label == "passed" else [0, 1, 2]
        precision, recall, f1, _ = precision_recall_fscore_support(
            truth, predicted, labels=classes, average="macro", zero_division=0
        )
        return {
            "precision": precision,
            "recall": recall,
            "f1": f1,
            "areaUnderPR": np.mean(
                [average_precision_score(truth == k, probabilities[:, k]) for k in classes]
            ),
            "errorRate": np.mean(truth != predicted),
            "auc": np.mean([stats.mannwhitneyu(a, b).statistic / len(a) / len(b) for a, b in score_pairs]),
            "logLoss": -np.log(probabilities[np.arange(len(truth)), truth.astype(int)]).mean(),
        }
    if label == "protein":
        truth, predicted = np.repeat([truth, predicted], rows["weight"], axis=1)
    residuals = predicted - truth
    metrics = {"rmse": np.sqrt(np.mean(residuals**2)), "mae": abs(residuals).mean(), "bias": residuals.mean()}
    metrics["r2"] = 1 - np.mean(residuals**2) / truth.var()
    if label == "visits":
        metrics["deviance"] = 2 * np.mean(
            stats.poisson.logpmf(truth, truth) - stats.poisson.logpmf(truth, predicted)
        )
    return metrics | {"numLabeled": np.count_nonzero(rows["weight"]) if label == "protein" else len(truth)}


@pytest.mark.parametrize("label", ["protein", "grade", "passed", "visits"])
@pytest.mark.portability
def test_evaluate_returns_metrics_by_domain(spark, models, label):
    table, model = simulate_table(120, 1), models[label]
    table.loc[:9, label], table.loc[10:12, "a"] = np.nan, np.nan
    scored = model.transform(to_assembled_frame(spark, table))
    valid = pd.DataFrame(scored.where("id > 12").collect(), columns=scored.columns)
    metrics = model.evaluate(scored).collect()
    assert [row.domain for row in metrics] == ([1, 2] if model.getDomainCol() else [None])
    for row in metrics:
        expected = compute_expected_metrics(
            label, valid[valid["site"] == row.domain] if row.domain else valid
        )
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_r2_is_accurate_for_labels_with_a_large_mean(spark):
    table = simulate_table(50, 3).assign(domain="all", label=lambda frame: frame["protein"] + 1e8)
    table["prediction"] = table["label"] + table["c"] / 2
    (metrics,) = compute_regression_metrics(spark.createDataFrame(table), has_counts=False).collect()
    assert metrics.r2 == pytest.approx(
        compute_expected_metrics("protein", table.assign(protein=table["label"]))["r2"]
    )


def test_evaluate_rejects_unknown_domains_and_invalid_labels(spark, models):
    rows = to_assembled_frame(spark, simulate_table(12, 2, sites=[1, 3]))
    with pytest.raises(InputError, match="has '3', which the model has not seen"):
        models["protein"].evaluate(rows)
    assert models["protein"].copy().setHandleInvalid("keep").evaluate(rows).count() == 2
    with pytest.raises(InputError, match="not a class number"):
        models["passed"].evaluate(rows.withColumn("passed", F.lit(0.5)))
    with pytest.raises(InputError, match="No row has both a label"):
        models["visits"].evaluate(rows.withColumn("visits", F.lit(None)))


def test_coefficients_are_listed_by_name(models):
    table = models["grade"].coefficientTable.toPandas()
    assert list(table) == [
        "domain",
        "class",
        "position",
        "feature",
        "coefficient",
        "standardized",
        "intercept",
    ]
    matrix = table[table["domain"] == 2].pivot(index="class", columns="feature", values="coefficient")
    np.testing.assert_allclose(matrix[NAMES], models["grade"].modelFor(2).coefficientMatrix.toArray())
    table = models["passed"].coefficientTable.toPandas()
    assert table["feature"].tolist() == NAMES and "class" not in table
    coefficients = models["passed"].bestModel.coefficients.toArray()
    np.testing.assert_allclose(
        table["standardized"], coefficients * simulate_table(200, 0)[NAMES].std(ddof=0)
    )


@pytest.mark.portability
def test_threshold_metrics_are_saved_with_the_model(models, tmp_path):
    models["grade"].save(str(tmp_path / "model"))
    loaded = S2NetSearchModel.load(str(tmp_path / "model")).thresholdMetrics
    assert loaded.dtypes[:4] == [
        ("domain", "bigint"),
        ("basis", "string"),
        ("class", "string"),
        ("threshold", "double"),
    ]
    rows = loaded.collect()
    assert rows == models["grade"].thresholdMetrics.collect()
    assert {row["class"] for row in rows} == {"0", "1", "2"} and (rows[0].domain, rows[0].basis) == (
        None,
        "source",
    )

    model = models["passed"]
    (default,) = model.thresholdMetrics.where("threshold = 0.5").collect()
    assert default["class"] == "1"
    assert default.errorRate == pytest.approx(model.fittedModel.source_profile.errors.expected)
    with pytest.raises(InputError, match="only to classification"):
        _ = models["protein"].thresholdMetrics


def test_threshold_metrics_of_an_earlier_format_raise_input_error(spark):
    model = S2NetSearchModel.load(Path(__file__).parent / "saved" / "format-3" / "multinomial-search-model")
    with pytest.raises(InputError, match=r"release before 0\.4.*Refit"):
        _ = model.thresholdMetrics


@pytest.mark.parametrize("label", ["protein", "grade", "visits"])
@pytest.mark.portability
def test_contributions_sum_to_the_predictor_less_that_of_the_labeled_mean(spark, models, label):
    table, model = simulate_table(12, 4), models[label].copy().setContributionsCol("contributions")
    table.loc[0, "a"] = np.nan
    if label == "grade":
        model.setThresholds([3, 1, 2])
    rows = model.transform(to_assembled_frame(spark, table)).orderBy("id").collect()
    local_predictions = convert_stage(model).predict(table.assign(features=list(table[NAMES].to_numpy())))
    assert rows[0].contributions is None and local_predictions["contributions"][0] is None

    labeled = simulate_table(200, 0)
    means = np.average(labeled[NAMES], axis=0, weights=labeled["weight"] if label == "protein" else None)
    for row in rows[1:]:
        predictor = model.fittedModel.get_predictor(str(row.site) if model.getDomainCol() else None)
        output = int(row.prediction) if label == "grade" else 0
        features = row.features.toArray()
        np.testing.assert_allclose(row.contributions, predictor.coefficients[output] * (features - means))
        np.testing.assert_allclose(local_predictions["contributions"][row.id], row.contributions)
        margin = row.rawPrediction[output] if label == "grade" else row.prediction
        if label == "visits":
            margin = np.log(margin) - row.exposure
        assert sum(row.contributions) == pytest.approx(margin - predictor(means)[output], abs=1e-12)


def test_thresholds_apply_to_scoring_saving_and_the_spark_model(spark, models, tmp_path):
    rows = to_assembled_frame(spark, simulate_table(40, 3))
    models["passed"].copy().setThreshold(0.8).save(str(tmp_path / "strict"))
    high_threshold_model = S2NetSearchModel.load(str(tmp_path / "strict"))
    assert (high_threshold_model.getThreshold(), models["passed"].getThreshold()) == (0.8, 0.5)
    for model in (high_threshold_model, high_threshold_model.toSparkModel(tmp_path / "spark")):
        assert all(row.prediction == (row.probability[1] > 0.8) for row in model.transform(rows).collect())
    multinomial = models["grade"].copy().setThresholds([1, 1e-9, 1])
    assert {row.prediction for row in multinomial.transform(rows).collect()} == {1}
    for call, message in [
        (lambda: multinomial.setThreshold(0.3), "for two classes"),
        (lambda: models["protein"].setThreshold(0.3), "is a regression model"),
        (multinomial.toSparkModel, "modelFor"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.portability
@pytest.mark.slow
def test_suggest_returns_complete_valid_rows_for_any_partitioning(spark, models):
    table = simulate_table(3000, 4).drop(columns="protein")
    table.loc[:4, "a"], table.loc[5:9, "b"] = np.nan, -999
    table.loc[10:14, NAMES] *= 100
    rows = to_assembled_frame(spark, pd.concat([table, table.assign(id=-1)]))
    # An ambiguous local time: the second 01:30 when daylight saving time ends in New York.
    rows = rows.select(
        "*", F.timestamp_seconds(F.lit(1730615400)).alias("at"), F.create_map("id", "c").alias("map")
    )
    suggested = models["protein"].suggest(rows.withColumn("random", F.rand()), 8)
    first = suggested.collect()
    assert suggested.columns == [*rows.columns, "random"] and suggested.collect() == first
    assert (
        suggested.where("unix_seconds(at) = 1730615400 and map[id] = c and features is not null").count() == 8
    )
    row_indices = [int(np.flatnonzero(table["c"] == row.c)[0]) for row in first]
    assert len(set(row_indices)) == 8 and min(row_indices) > 14

    per_domain = models["protein"].suggest(rows.repartition(3), 8, perDomain=True).collect()
    assert sorted(row.site for row in per_domain) == [1] * 8 + [2] * 8
    assert [row.c for row in per_domain[:8]] == [row.c for row in first]


@pytest.mark.slow
def test_suggest_selects_a_sample_once_if_several_domains_measured_it(spark, models):
    table = simulate_table(12, 5, sites=[1]).drop(columns="protein")
    rows = to_assembled_frame(spark, pd.concat([table, table.assign(site=2)]))
    suggested = models["protein"].copy().setGroupCol("id").suggest(rows, 4, perDomain=True).collect()
    assert sorted(row.site for row in suggested) == [1] * 4 + [2] * 4
    assert len({row.id for row in suggested}) == 8


@pytest.mark.caching
def test_suggest_skips_groups_that_have_labels(spark, models):
    table = simulate_table(12, 5).assign(sample=np.arange(12) // 3, passed=[1.0, *[np.nan] * 11])
    model, rows = models["passed"].copy().setGroupCol("sample"), to_assembled_frame(spark, table)
    with pytest.warns(S2SparkWarning, match="Only 3 rows"):
        assert sorted(row["sample"] for row in model.suggest(rows, 5).collect()) == [1, 2, 3]
    with pytest.raises(InputError, match="none to suggest"):
        model.suggest(rows.where("id = 0"), 5)
    with pytest.raises(InputError, match="from 1 to 1,000"):
        model.suggest(rows, 0)


@pytest.mark.portability
def test_drift_detects_shifted_invalid_and_new_domains(spark, models):
    table = simulate_table(180, 6, sites=[1, 2, 3])[["site", *NAMES]]
    table.loc[table["site"] == 2, "c"] += 2
    table.loc[0, "a"], table.loc[3, "b"] = np.nan, -999
    unchanged, shifted, new_domain = models["grade"].drift(to_assembled_frame(spark, table)).collect()
    assert (unchanged.domain, unchanged.numRows, unchanged.numSetAside, unchanged.drifted) == (
        1,
        60,
        2,
        False,
    )
    assert shifted.drifted and shifted.distance > 3 * shifted.noise and not shifted.isNew
    assert new_domain.drifted and new_domain.isNew

    table.loc[table["site"] == 1, "a"] = np.nan
    keep_model = models["grade"].copy().setHandleInvalid("keep").setGroupCol("c")
    all_missing, _, new_domain = keep_model.drift(to_assembled_frame(spark, table)).collect()
    assert all_missing.drifted and all_missing.novelShare == 1 and not new_domain.drifted


@pytest.mark.portability
@pytest.mark.slow
def test_streaming_input_requires_foreach_batch(spark, models, tmp_path):
    rows, model = to_assembled_frame(spark, simulate_table(40, 7)), models["visits"]
    rows.write.parquet(str(tmp_path / "rows"))
    stream = spark.readStream.schema(rows.schema).parquet(str(tmp_path / "rows"))
    for call in (model.adapt, model.evaluate, model.drift, lambda rows: model.suggest(rows, 2)):
        with pytest.raises(InputError, match="foreachBatch"):
            call(stream)

    def monitor_batch(batch, _):
        tables = model.evaluate(batch), model.drift(batch), model.suggest(batch.drop("visits"), 2)
        (tmp_path / "counts").write_text(str([table.count() for table in tables]))

    writer = stream.writeStream.foreachBatch(monitor_batch).option(
        "checkpointLocation", str(tmp_path / "checkpoint")
    )
    writer.trigger(availableNow=True).start().awaitTermination()
    assert (tmp_path / "counts").read_text() == "[1, 1, 2]"
