"""The default search on a sample of many unlabeled rows, compared with the same search on all of them."""

from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import pytest
from frames import get_parameters, to_parquet
from numpy.testing import assert_allclose
from pyspark.sql import functions as F

from s2spark import InputError, MultiOutputSearch, S2NetClassifier, S2NetRegressor, S2NetSearch
from s2spark.core.limits import Limits
from s2spark.spark.query_plans import estimate_columnar_bytes
from s2spark.spark.session import cache_frame

LABELED_COUNT, UNLABELED_COUNT, SAMPLE_SIZE, FEATURE_COUNT = 60, 30_000, 5000, 6


def create_search(estimator_class=S2NetRegressor, is_sampled=True, **params):
    estimator = estimator_class()
    estimator._limits = Limits(
        task_elements=2000, sampled_rows=SAMPLE_SIZE if is_sampled else UNLABELED_COUNT, sampled_bytes=1
    )
    return S2NetSearch(estimator=estimator, **params)


@pytest.fixture(scope="module")
def arrays():
    """Return labeled rows, their labels, and shifted unlabeled rows that are sorted by their first feature."""
    random = np.random.default_rng(0)
    x = random.normal(size=(LABELED_COUNT, FEATURE_COUNT))
    u = random.normal(0.5, 2, size=(UNLABELED_COUNT, FEATURE_COUNT))
    return x, x @ np.arange(FEATURE_COUNT) + random.normal(size=LABELED_COUNT), u[np.argsort(u[:, 0])]


@pytest.fixture(scope="module")
def rows(spark, arrays, tmp_path_factory):
    return to_parquet(spark, tmp_path_factory.mktemp("sampled"), *arrays)


@pytest.fixture(scope="module")
def model(rows):
    return create_search().fit(rows)


@pytest.mark.portability
def test_sample_gives_the_model_of_all_rows_within_its_stated_error(rows, arrays, model):
    full_model, u = create_search(is_sampled=False).fit(rows), arrays[2]
    assert "random" not in full_model.summary.plan
    assert "a standard error of 1.3% of its standard deviation" in model.summary.explanation
    assert (model.summary.numUnlabeled, model.summary.passes) == (UNLABELED_COUNT, 1)
    mean_errors = (model.searchResult.features["unlabeledMean"] - u.mean(0)) / u.std(0)
    assert 0 < abs(mean_errors).max() < 4 * 0.013
    assert_allclose(get_parameters(model.bestModel), get_parameters(full_model.bestModel), atol=0.15)
    # The penalties refer to all rows, so the same candidates have nearly the same losses.
    results, full_results = (fitted.results.toPandas() for fitted in (model, full_model))
    assert_allclose(results["gamma2"], full_results["gamma2"])
    assert_allclose(results["cvLoss"], full_results["cvLoss"], rtol=0.1)


def test_sample_is_independent_of_a_column_from_the_same_seed(rows):
    search = create_search()
    with_draws = rows.withColumn("features", F.array_append("features", F.rand(search.getSeed())))
    model = search.fit(with_draws)
    assert "random" in model.summary.plan
    assert model.searchResult.features["unlabeledMean"].iloc[-1] == pytest.approx(0.5, abs=0.02)


def test_corrupt_and_invalid_rows_are_counted_among_all_rows(spark, arrays, tmp_path):
    x, y, u = arrays
    corrupt = u.copy()
    corrupt[::100, 1], corrupt[1, 2] = -999, 1e12
    rows = to_parquet(spark, tmp_path, x, y, corrupt)
    summary = create_search().fit(rows).summary
    assert (summary.numSetAside, summary.numUnlabeled) == (301, UNLABELED_COUNT - 301)
    assert "random" not in summary.plan
    with_nulls = rows.withColumn("features", F.when(F.col("features")[1] != -999, F.col("features")))
    with pytest.raises(InputError, match="is null on 300 rows"):
        create_search().fit(with_nulls)


@pytest.mark.connect
def test_each_of_several_labels_has_the_sample_of_its_own_search(rows, model):
    rows = rows.withColumn("class", F.expr("if(isnan(label), null, double(label > 0))"))
    class_search = create_search(S2NetClassifier, labelCol="class")
    multi_model = MultiOutputSearch(
        search=create_search(), labelCols=["label", "class"], labelSearches={"class": class_search}
    ).fit(rows)
    for label, expected in [("label", model), ("class", class_search.fit(rows))]:
        assert "random" in expected.summary.plan
        assert_allclose(
            get_parameters(multi_model.models[label].bestModel), get_parameters(expected.bestModel), rtol=1e-6
        )


@pytest.mark.portability
def test_only_selections_from_caches_and_columnar_files_are_cheap_to_count(rows):
    file_bytes = sum(Path(urlparse(uri).path).stat().st_size for uri in rows.inputFiles())
    assert estimate_columnar_bytes(rows.where("label > 0").union(rows)) == pytest.approx(
        2 * file_bytes, rel=0.05
    )
    assert estimate_columnar_bytes(rows.repartition(3)) == 0
    assert estimate_columnar_bytes(rows.mapInArrow(lambda batches: batches, rows.schema)) == 0
    with cache_frame(rows.repartition(3)) as cached:
        assert estimate_columnar_bytes(cached.select("label").union(rows.select("label"))) > 1.5 * file_bytes
