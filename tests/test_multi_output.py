"""`MultiOutputSearch`: each label's model equals that of its own search, from shared scans."""

import threading

import numpy as np
import pandas as pd
import pytest
from frames import add_row_counter, count_cached_rdds
from numpy.testing import assert_allclose
from pyspark.ml import PipelineModel
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import functions as F

from s2spark import InputError, MultiOutputSearch, S2NetClassifier, S2NetRegressor, S2NetSearch
from s2spark.core.limits import Limits
from s2spark.inference import load_model
from s2spark.spark.session import is_classic

LABELS = ["oil", "starch %.dry", "grade"]
FEATURE_COUNT = 6


def simulate_table(row_count, seed=0, feature_count=FEATURE_COUNT):
    """Return rows of two instruments. Each label is missing on other rows, and on all rows of instrument B."""
    random = np.random.default_rng(seed)
    features = random.normal(size=(row_count, feature_count)) + random.normal(size=(row_count, 1))
    labels = features @ np.random.default_rng(9).normal(size=(feature_count, 3))
    labels += random.normal(size=labels.shape)
    labels[:, 2] = labels[:, 2] > 0
    is_shifted = np.arange(row_count) % 3 == 0
    labels[is_shifted[:, None] | (random.random(labels.shape) < 0.25)] = np.nan
    features[is_shifted] += np.linspace(-2, 2, feature_count)
    table = pd.DataFrame(labels, columns=LABELS)
    return table.assign(features=features.tolist(), instrument=np.where(is_shifted, "B", "A"))


def build_search(limits=None, **params):
    regressor, classifier = S2NetRegressor(), S2NetClassifier()
    if limits:
        regressor._limits = classifier._limits = limits
    return MultiOutputSearch(
        search=S2NetSearch(estimator=regressor, **params),
        labelCols=LABELS,
        labelSearches={"grade": S2NetSearch(estimator=classifier, **params)},
    )


def fit_separately(search, rows):
    return {
        label: search.getLabelSearches().get(label, search.getSearch()).copy().setLabelCol(label).fit(rows)
        for label in search.getLabelCols()
    }


def assert_same_models(actual_models, expected_models):
    assert list(actual_models) == list(expected_models)
    for label, expected_model in expected_models.items():
        actual, expected = actual_models[label].fittedModel, expected_model.fittedModel
        assert actual_models[label].bestParams == pytest.approx(expected_model.bestParams)
        assert_allclose(actual.coefficients, expected.coefficients, atol=1e-6)
        assert_allclose(actual.intercepts, expected.intercepts, atol=1e-6)
        pd.testing.assert_frame_equal(actual.domain_table, expected.domain_table, atol=1e-6)
        test_features = np.random.default_rng(1).normal(size=(20, expected.source.feature_count))
        assert actual.fingerprints == expected.fingerprints
        assert_allclose(
            compute_novelty(actual, test_features), compute_novelty(expected, test_features), atol=1e-5
        )


def compute_novelty(model, features):
    return model.predict(features, domains=model.keys[-1]).novelty


@pytest.fixture(scope="module")
def rows(spark):
    return spark.createDataFrame(simulate_table(120))


@pytest.fixture(scope="module")
def domain_model(rows):
    return build_search(domainCol="instrument", numFolds=2).fit(rows)


@pytest.mark.slow
def test_each_model_equals_its_own_search(rows):
    search = build_search(numFolds=2)
    assert_same_models(search.fit(rows).models, fit_separately(search, rows))


@pytest.mark.portability
@pytest.mark.slow
def test_each_domain_model_and_its_update_equal_those_of_its_own_search(spark, rows, domain_model):
    expected = fit_separately(build_search(domainCol="instrument", numFolds=2), rows)
    assert_same_models(domain_model.models, expected)
    table = simulate_table(45, seed=1).drop(columns="grade").replace({"instrument": {"A": "C"}})
    new_rows = spark.createDataFrame(table)
    adapted = domain_model.adapt(new_rows)
    assert_same_models(adapted.models, {label: model.adapt(new_rows) for label, model in expected.items()})
    assert (adapted.domains.count(), domain_model.domains.count()) == (9, 6)


@pytest.mark.caching
@pytest.mark.slow
def test_distributed_rows_give_the_same_models(spark):
    table = simulate_table(1200, feature_count=24)
    table.at[3, "features"] = [-999.0] * 24  # an unlabeled row
    table.loc[4, "oil"] = 5000.0
    rows, limits = spark.createDataFrame(table), Limits(task_elements=600, fold_assignment_rows=10)
    search = build_search(limits, numFolds=2, numSamples=3)
    cached_count = is_classic(spark) and count_cached_rdds(spark)
    with pytest.warns(UserWarning, match="'oil'"):
        models, expected = search.fit(rows).models, fit_separately(search, rows)
    assert_same_models(models, expected)
    assert "holds only moments" in models["oil"].summary.plan and models["oil"].summary.numSetAside == 1
    assert cached_count is False or count_cached_rdds(spark) <= cached_count


@pytest.mark.classic
def test_the_features_are_read_once(rows):
    selected = rows.select("features", "oil", F.col("grade").alias("starch"))
    counted, row_count = add_row_counter(selected, FEATURE_COUNT)
    search = S2NetSearch(estimator=S2NetRegressor(), numSamples=3, numFolds=2)
    MultiOutputSearch(search=search, labelCols=["oil", "starch"]).fit(counted)
    assert row_count.value == 120


@pytest.mark.portability
@pytest.mark.slow
def test_saved_model_prefixes_the_output_columns_with_their_label(rows, domain_model, tmp_path):
    PipelineModel([domain_model.copy().setLowerCol("lower").setNoveltyCol("novelty")]).save(
        str(tmp_path / "m")
    )
    scored = PipelineModel.load(str(tmp_path / "m")).transform(rows).toPandas()
    assert {"oil_lower", "grade_novelty", "grade_probability"} < set(scored) and "grade_lower" not in scored
    for label, model in domain_model.models.items():
        expected = model.copy().setNoveltyCol("novelty").transform(rows).toPandas()
        for name in ("prediction", "novelty"):
            assert_allclose(scored[f"{label}_{name}"], expected[name])

    loaded, table = load_model(tmp_path / "m"), simulate_table(120)
    predicted = loaded.predict(table)
    assert list(predicted) == list(scored)[len(rows.columns) :]
    for name in ("oil_lower", "starch %.dry_prediction", "grade_prediction", "grade_novelty"):
        assert_allclose(predicted[name], scored[name], rtol=1e-9)
    assert_allclose(loaded.split_by_label()["oil"].predict(table)["lower"], scored["oil_lower"], rtol=1e-9)


@pytest.mark.slow
def test_metrics_have_a_row_for_each_label_and_domain(rows, domain_model):
    errors = (
        domain_model.evaluate(rows.drop("starch %.dry")).toPandas().query("domain == 'A'").set_index("label")
    )
    assert list(errors.index) == ["oil", "grade"]
    assert errors.at["oil", "rmse"] < 1.3 and errors.at["grade", "errorRate"] < 0.3
    assert domain_model.drift(rows).select("label", "domain").distinct().count() == 6
    with pytest.raises(InputError, match="none of the label columns"):
        domain_model.evaluate(rows.drop(*LABELS))


def test_an_error_names_its_label_and_stops_the_other_searches(rows):
    threads = set(threading.enumerate())
    search = build_search(numFolds=2).setLabelCols(["oil", "grade"])
    with pytest.raises(InputError, match="Label 'grade': There are no labeled rows"):
        search.fit(rows.withColumn("grade", F.lit(None).cast("double")))
    assert not [thread for thread in set(threading.enumerate()) - threads if "_run_function" in thread.name]


def test_invalid_labels_raise_before_any_row_is_read(rows):
    with pytest.raises(InputError, match="'oil' more than once"):
        MultiOutputSearch(labelCols=["oil", "OIL"])
    with pytest.raises(InputError, match="labelSearches has 'grade', which labelCols lacks"):
        build_search().setLabelCols(["oil"]).fit(rows)
    with pytest.raises(InputError, match=r"no column 'oil'\. Set labelCols"):
        build_search().fit(rows.drop("oil"))
    assembled = VectorAssembler(inputCols=["oil"], outputCol="features").transform(rows.drop("features"))
    with pytest.raises(InputError, match="includes 'oil' of labelCols"):
        build_search().fit(assembled)
