"""`predict` equals `transform` in every output column, on irregular rows too."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors

import s2spark
from s2spark import InputError
from s2spark.cli.messages import describe_error
from s2spark.inference import PreprocessorStep, convert_stage, load_model
from s2spark.table import PredictionDecoder, TableEncoder
from s2spark.table.decoder import FEATURES, OFFSET, PREDICTION, PROBABILITY

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


def assert_parity(stage, frame, model=None):
    """Assert that `model`, by default the conversion of `stage`, predicts on `frame` what `stage` does."""
    transformed = stage.transform(frame)
    rows = pd.DataFrame(frame.collect(), columns=frame.columns)
    actual, expected = (model or convert_stage(stage)).predict(rows), transformed.collect()
    assert list(actual) == transformed.columns[len(frame.columns) :]
    for name in actual:
        for value, row in zip(actual[name], expected, strict=True):
            if row[name] is None:
                assert pd.isna(value) is True, name
            elif isinstance(row[name], str):
                assert value == row[name]
            else:
                assert_allclose(value, np.array(row[name], float), rtol=1e-9, atol=1e-12, err_msg=name)
    return actual


@pytest.mark.parametrize(
    ("name", "stage_class", "params"),
    [
        ("fleet-model", s2spark.S2NetSearchModel, {"handleInvalid": "keep"}),
        ("multinomial-search-model", s2spark.S2NetSearchModel, {"thresholds": [1, 2, 9]}),
        ("classification-model", s2spark.S2NetClassificationModel, {"threshold": 0.9}),
        ("poisson-model", s2spark.S2NetRegressionModel, {}),
    ],
)
@pytest.mark.portability
def test_predict_matches_transform_on_irregular_rows(spark, name, stage_class, params):
    stage = stage_class.load(str(SAVED_DIRECTORY / "format-3" / name))
    for param, value in params.items():
        getattr(stage, f"set{param[0].upper()}{param[1:]}")(value)
    vectors = [
        Vectors.dense(pair) for pair in [(0.3, 1), (np.nan, 1), (np.inf, 0), (200, -3), (-1, 0.5), (0.1, 0)]
    ]
    records = zip(
        [*vectors, None, Vectors.sparse(2, {1: 2.0}), Vectors.sparse(2, {})],
        ["red", "blue", "red", " blue", "green", None, "red", "blue", "red"],
        [0.5, 0.0, 1.0, 2.0, None, np.nan, 0.0, -1.0, 0.0],
        strict=True,
    )
    assert_parity(stage, spark.createDataFrame(list(records), ["features", "colour", "a"]))


@pytest.mark.portability
def test_predict_matches_transform_for_table_stages(spark):
    name, levels = "a.b `c` ${é}", {"it's ${x}\\": 0.25, "1.5": 0.75}
    encoder = TableEncoder(
        means={"x": 1.5, name: -2.0},
        shares={"site": levels},
        ranges={"x": [0, 98]},
        exposureCol="x",
        noveltyCol="n",
    )
    frame = spark.createDataFrame(
        [(3, " 5e-1", 1.5), (None, "NA", None), (999, "1", 2.0)], ["x", name, "SITE"]
    )
    assert assert_parity(encoder, frame)["features"][0].tolist() == [3, 0.5, 0, 1]
    schema = encoder.transform(frame).schema
    names = [attribute["name"] for attribute in schema["features"].metadata["ml_attr"]["attrs"]["numeric"]]
    assert schema.names == ["x", name, "SITE", OFFSET, "features", "s2spark_imputed", "n"]
    assert names == ["x", name, "site=it's ${x}\\", "site=1.5"]

    with pytest.raises(InputError, match="no column 'site'"):
        encoder.transform(frame.drop("SITE"))
    with pytest.raises(Exception) as raised:
        encoder.transform(spark.createDataFrame([("12,5", "0", "")], frame.columns)).collect()
    assert describe_error(raised.value) == "Column 'x' holds '12,5', but an exposure must be above 0."


@pytest.mark.slow
@pytest.mark.parametrize("task", [pytest.param("count", marks=pytest.mark.portability), "classes"])
def test_predict_matches_transform_with_imputation_preprocessing_and_domains(spark, tmp_path, task):
    rng, channels = np.random.default_rng(0), [f"nm{index}" for index in range(7)]
    table = pd.DataFrame(rng.normal(size=(90, 9)), columns=[*channels, "x", "years"])
    table = table.assign(
        years=np.exp(table["years"] / 4), crop=rng.choice(["oat", "rye"], 90), site=np.arange(90) % 2
    )
    table["label"] = np.digitize(table["x"] + table["nm3"] + rng.normal(size=90), [-1, 1]).astype(float)
    columns = {"featuresCol": "s2spark_savgol", "predictionCol": PREDICTION}
    estimator, decoder = (
        s2spark.S2NetRegressor(family="poisson", offsetCol=OFFSET, **columns),
        PredictionDecoder(),
    )
    outputs = {"lowerCol": "lower", "upperCol": "upper", "coverage": 0.8}
    if task == "classes":
        estimator = s2spark.S2NetClassifier(probabilityCol=PROBABILITY, **columns)
        decoder, outputs = PredictionDecoder(classes=[10, 20, 30], probabilityCol="p"), {}
    stages = [
        TableEncoder(
            means=dict.fromkeys([*channels, "x"], 0.1),
            shares={"crop": {"oat": 0.5, "rye": 0.5}},
            ranges={"x": [-98, 98]},
            spectrum=channels,
            exposureCol="years",
            featuresCol=FEATURES,
        ),
        s2spark.StandardNormalVariate(inputCol=FEATURES, outputCol="s2spark_snv", indices=list(range(7))),
        s2spark.SavitzkyGolay(
            inputCol="s2spark_snv", outputCol="s2spark_savgol", indices=list(range(7)), window=5
        ),
    ]
    rows = PipelineModel(stages).transform(spark.createDataFrame(table).coalesce(1))
    search = s2spark.S2NetSearch(estimator=estimator, domainCol="site", numSamples=2, numFolds=2).fit(rows)
    pipeline = PipelineModel([*stages, search.setParams(noveltyCol="novelty", **outputs), decoder])
    pipeline.save(str(tmp_path / "model"))

    table = table[:12].astype({"site": float})
    table.loc[1, "x"] = table.loc[2, "nm0"] = table.loc[3, "years"] = np.nan
    table.loc[4, "crop"], table.loc[5, "x"], table.loc[6, channels] = "barley", -999, 1.0
    actual = assert_parity(pipeline, spark.createDataFrame(table).coalesce(1), load_model(tmp_path / "model"))
    assert actual.index[actual["prediction"].isna()].tolist() == ([3, 5, 6] if task == "count" else [5, 6])


@pytest.mark.slow
@pytest.mark.portability
def test_predict_matches_transform_with_an_assembler(spark, tmp_path):
    values = np.random.default_rng(0).normal(size=(40, 5)).tolist()
    records = [
        (a, b > 0, Vectors.dense(vector_values), a + vector_values[0] if b > -0.5 else None)
        for a, b, *vector_values in values
    ]
    frame = spark.createDataFrame(records, ["a", "b", "v", "label"]).coalesce(1)
    stages = [
        VectorAssembler(inputCols=["a", "b", "v"], outputCol="raw"),
        s2spark.SavitzkyGolay(inputCol="raw", outputCol="features", indices=[2, 3, 4], window=3, order=1),
        s2spark.ImportanceWeighter(outputCol="weight"),
        s2spark.S2NetRegressor(weightCol="weight"),
    ]
    pipeline = Pipeline(stages=stages).fit(frame)
    pipeline.save(str(tmp_path / "model"))
    model = load_model(tmp_path / "model")
    actual = assert_parity(pipeline, frame, model)
    raw, (smoother,) = np.stack(actual["raw"]), model.find_steps(PreprocessorStep)
    assert_allclose(model.predict(raw)["prediction"], actual["prediction"])
    assert_allclose(raw @ smoother.build_matrix(5), np.stack(actual["features"]), atol=1e-12)

    incomplete = spark.createDataFrame([(None, True), (1.0, False), (np.nan, True), (2.0, None)], ["a", "b"])
    assembler = VectorAssembler(inputCols=["a", "b"], outputCol="raw")
    assert len(assert_parity(assembler.setHandleInvalid("keep"), incomplete)) == 4
    assert assert_parity(assembler.setHandleInvalid("skip"), incomplete).index.tolist() == [1]
    with pytest.raises(InputError, match="Column 'a' has a missing value"):
        convert_stage(assembler.setHandleInvalid("error")).predict([[np.nan, 1]])
