"""The columns for intervals and novelty, on Spark. Their mathematics is tested in core/."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from frames import to_frame, to_sparse
from pyspark.sql import functions as F

from s2spark import InputError, S2NetClassifier, S2NetRegressor, S2NetSearch, S2NetSearchModel
from s2spark.core.limits import Limits
from s2spark.datasets import simulate_fleet

pytestmark = pytest.mark.usefixtures("default_sql_settings")

COLUMNS = {"lowerCol": "low", "upperCol": "high", "noveltyCol": "novelty"}
SPECTRA = simulate_fleet(instruments=3, labeled=80, unlabeled=120, wavelengths=20, seed=1)
X, SCHEMA = SPECTRA.filter(like="nm").to_numpy(), "features array<double>, instrument string"


def score_to_pandas(model, rows):
    return pd.DataFrame(row.asDict() for row in model.transform(rows).drop("features").collect())


@pytest.mark.portability
@pytest.mark.slow
def test_adapted_and_saved_model_computes_intervals_and_novelty_by_domain_on_a_stream(spark, tmp_path):
    records = zip(
        X.tolist(), *(SPECTRA[name].tolist() for name in ("instrument", "label", "truth")), strict=True
    )
    rows = spark.createDataFrame(list(records), f"{SCHEMA}, label double, truth double").coalesce(1)
    search = S2NetSearch(estimator=S2NetRegressor(), domainCol="instrument", shift="measurement", **COLUMNS)
    search.fit(rows.where("instrument != 'C'")).adapt(rows.where("instrument = 'C'")).save(tmp_path / "model")
    model = S2NetSearchModel.load(tmp_path / "model")
    scored = score_to_pandas(model, rows)
    assert list(scored)[-4:] == ["prediction", "low", "high", "novelty"]
    assert scored.truth.between(scored.low, scored.high).groupby(scored.instrument).mean().min() > 0.85
    assert (scored.novelty > 1).mean() <= 0.03

    valid_row = X[-1]
    records = [valid_row, 100 * valid_row, 0 * valid_row, valid_row * np.nan]
    records = [
        *((features.tolist(), "C") for features in records),
        (None, "C"),
        (valid_row.tolist(), "unseen"),
    ]
    spark.createDataFrame(records, SCHEMA).coalesce(1).write.parquet(str(tmp_path / "in"))
    stream = spark.readStream.schema(SCHEMA).parquet(str(tmp_path / "in"))
    writer = model.setHandleInvalid("keep").setCoverage(0.5).transform(stream).writeStream.format("memory")
    writer = writer.option("checkpointLocation", str(tmp_path / "log")).queryName("with_intervals")
    writer.trigger(availableNow=True).start().awaitTermination()
    first, *others = spark.table("with_intervals").collect()
    assert first.novelty == pytest.approx(scored.novelty.iloc[-1])
    assert scored.low.iloc[-1] < first.low < first.prediction < first.high < scored.high.iloc[-1]
    assert all(row.novelty > 1 for row in others)
    assert [(row.prediction, row.low, row.high, row.novelty) for row in others[2:4]] == [
        (None, None, None, np.inf)
    ] * 2

    with pytest.raises(InputError, match="already"):
        model.setUpperCol("prediction").transform(rows)
    assert model.setParams(**dict.fromkeys(COLUMNS)).transform(rows).columns == [*rows.columns, "prediction"]


def test_poisson_intervals_reach_their_coverage_with_an_offset_on_distributed_rows(spark):
    rng = np.random.default_rng(0)
    x, offsets = rng.normal(size=(600, 3)), rng.uniform(1, 5, 600)
    rows = to_frame(spark, x, rng.poisson(np.exp(x[:, 0] / 2 + offsets)), offset=offsets).coalesce(1)
    estimator = S2NetRegressor(family="poisson", offsetCol="offset", gamma1=0)
    estimator._limits = Limits(task_elements=100, collected_values=0, fold_assignment_rows=0)
    search = S2NetSearch(estimator=estimator, estimatorParamMaps=[{}], numFolds=2, selector="cv", **COLUMNS)
    scored = score_to_pandas(
        search.fit(rows), rows.withColumn("offset", F.when(F.col("offset") > 1.1, F.col("offset")))
    )
    complete = scored.dropna()
    assert complete.label.between(complete.low, complete.high).mean() == pytest.approx(0.9, abs=0.04)
    assert scored.low.isna().equals(scored.offset.isna())


def test_unseen_category_is_novel_among_wide_sparse_features(spark):
    categories = np.arange(62) % 4
    categories[-1] = 4
    x = np.zeros((62, 5000))
    x[np.arange(62), 1000 * categories], x[:, 7] = 1, np.sin(np.arange(62))
    rows = to_frame(spark, x, categories % 3, vector=to_sparse, id=range(62)).coalesce(1)
    search = S2NetSearch(
        estimator=S2NetClassifier(gamma1=0), estimatorParamMaps=[{}], numFolds=2, noveltyCol="novelty"
    )
    model = search.fit(rows.where("id < 60"))
    assert (score_to_pandas(model, rows.where("id >= 60")).novelty > 1).tolist() == [False, True]
    with pytest.raises(InputError, match="apply only to regression"):
        model.setLowerCol("low").transform(rows)


def test_unavailable_output_columns_raise_input_error(spark):
    rows = to_frame(spark, X[:20, :2], X[:20, 2], X[20:30, :2]).coalesce(1)
    search = S2NetSearch(
        estimator=S2NetRegressor(gamma1=0), estimatorParamMaps=[{}], selector="tri", numFolds=0
    )
    model = search.fit(rows)
    assert "novelty" in model.setNoveltyCol("novelty").transform(rows).columns
    with pytest.raises(InputError, match="numFolds"):
        model.setLowerCol("low").transform(rows)
    with pytest.raises(InputError, match="between 0 and 1"):
        model.setCoverage(90)
    format_1_model = S2NetSearchModel.load(Path(__file__).parent / "saved/format-1/search-model")
    with pytest.raises(InputError, match=r"noveltyCol needs.*Refit"):
        format_1_model.setNoveltyCol("novelty").transform(rows)
