"""Save one small stage of each class with its expected outputs, or check such a directory.

    python tests/saved/make.py tests/saved/format-4
    python tests/saved/make.py tests/saved/format-4 --check

A released directory is never written again: every later release must load it. Write it on the
oldest Spark that is supported, because some stages contain Spark's own models.
"""

import argparse
import importlib
import json
import math
import os
import sys
from pathlib import Path

import numpy as np
from pyspark.ml import Pipeline, PipelineModel, Transformer
from pyspark.ml.evaluation import Evaluator, RegressionEvaluator
from pyspark.ml.feature import HashingTF
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import Vector
from pyspark.ml.param import Params
from pyspark.ml.regression import LinearRegression
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import s2spark
from s2spark.table import PredictionDecoder, TableEncoder
from s2spark.table.decoder import FEATURES, PREDICTION, PROBABILITY

EXPECTED = "expected.json"


def make_rows(spark):
    """Return 30 rows, the last 10 unlabeled. The saved directories depend on them, so they must not change."""
    i = F.col("id")
    a, b, label = F.sin(i), F.cos(3 * i) + i / 30, 2 * F.sin(i) + F.sin(7 * i) / 2
    return spark.range(0, 30, 1, numPartitions=1).select(
        a.alias("a"),
        F.when(i % 3 == 0, "red").otherwise("blue").alias("colour"),
        F.array((i % 4).cast("string"), (i % 7).cast("string")).alias("words"),
        array_to_vector(F.array(a, b)).alias("features"),
        F.when(i < 20, label).alias("label"),
        F.when(i < 20, (label > 0.3).cast("double")).alias("class"),
        F.array(b, a, 2 * a).alias("guesses"),
    )


def make_stages(rows):
    """Return a stage of each class, by directory name."""
    regressor = s2spark.S2NetRegressor(lambda1=0.01, gamma2=math.inf)
    classifier = s2spark.S2NetClassifier(labelCol="class", threshold=0.4)
    grid = [{regressor.lambda2: 1.0, regressor.frame: "jt"}, {regressor.lambda2: 0.01}]
    search = s2spark.S2NetSearch(estimator=regressor, estimatorParamMaps=grid, numFolds=2)
    ridge = LinearRegression()
    selector = s2spark.TriAdjSelector(
        estimator=ridge,
        estimatorParamMaps=[{ridge.regParam: 9.0}, {ridge.regParam: 0.0}],
        evaluator=s2spark.TriAdjEvaluator(metric="mae"),
        numFolds=0,
    )
    regression, search_model, selector_model = regressor.fit(rows), search.fit(rows), selector.fit(rows)
    # 2**14 features exceed the inline array limit, so the coefficients are saved as Parquet.
    hashing = HashingTF(inputCol="words", outputCol="counts", numFeatures=2**14)
    encoder = TableEncoder(
        means={"a": 0.1}, shares={"colour": {"red": 0.3, "blue": 0.7}}, featuresCol=FEATURES
    )
    table_classifier = s2spark.S2NetClassifier(
        labelCol="class",
        featuresCol=FEATURES,
        predictionCol=PREDICTION,
        probabilityCol=PROBABILITY,
        rawPredictionCol="",
    )
    decoder = PredictionDecoder(classes=["no", "yes"], probabilityCol="probability")
    shifted = array_to_vector(F.array(F.col("a") + 0.1, F.col("guesses")[0]))
    multi_output = s2spark.MultiOutputSearch(
        search=s2spark.S2NetSearch(estimator=regressor, numSamples=2, numFolds=2),
        labelCols=["label", "class"],
        labelSearches={"class": s2spark.S2NetSearch(estimator=classifier, numSamples=2, numFolds=2)},
    )
    return {
        "multi-output-search": multi_output,
        "multi-output-model": multi_output.fit(rows).setNoveltyCol("novelty"),
        "ensemble-model": s2spark.S2NetSearch(
            estimator=s2spark.S2NetClassifier(labelCol="class"), numFolds=2
        ).fit(rows.union(rows.withColumn("class", F.lit(None)))),
        "regressor": regressor,
        "regression-model": regression,
        "classifier": classifier,
        "classification-model": classifier.fit(rows),
        "multinomial-search-model": s2spark.S2NetSearch(
            estimator=s2spark.S2NetClassifier(labelCol="kind", thresholds=[1, 2, 1]),
            numSamples=3,
            numFolds=2,
            noveltyCol="novelty",
        ).fit(rows.withColumn("kind", F.floor((F.col("label") + 3) / 2))),
        "poisson-model": s2spark.S2NetRegressor(family="poisson", labelCol="class", offsetCol="a").fit(rows),
        "fleet-model": s2spark.S2NetSearch(estimator=regressor, numSamples=3, numFolds=2, domainCol="colour")
        .fit(rows)
        .adapt(rows.where("colour = 'red'").select("features", "colour"))
        .setParams(lowerCol="lower", upperCol="upper", coverage=0.8, noveltyCol="novelty"),
        "updated-model": s2spark.S2NetSearch(estimator=regressor, numSamples=3, numFolds=2)
        .fit(rows)
        .adapt(rows.withColumns({"features": shifted, "label": F.when(F.col("a") > 0, F.col("label") + 1)}))
        .setParams(lowerCol="lower", upperCol="upper", noveltyCol="novelty"),
        "search": search,
        "search-model": search_model,
        "selector": selector,
        "selector-model": selector_model,
        "sequence-of-models": s2spark.HypothesisSequence.fromModels([selector_model.bestModel, regression]),
        "sequence-of-coefficients": s2spark.HypothesisSequence.fromDataFrame(
            search_model.hypotheses.where("sequence = 0"), output="probability"
        ),
        "tri-adj-evaluator": s2spark.TriAdjEvaluator(method="tri", predictionsCol="guesses"),
        "labeled-evaluator": s2spark.LabeledEvaluator(evaluator=RegressionEvaluator(predictionCol="a")),
        "snv": s2spark.StandardNormalVariate(inputCol="guesses", outputCol="snv"),
        "savgol": s2spark.SavitzkyGolay(
            inputCol="features", outputCol="smooth", indices=[1, 0], window=1, order=0
        ),
        "weighter": s2spark.ImportanceWeighter(minEffectiveShare=0.5),
        "weighter-model": s2spark.ImportanceWeighter().fit(rows),
        "wide-pipeline": Pipeline(stages=[hashing, s2spark.S2NetRegressor(featuresCol="counts")]).fit(rows),
        "table-pipeline": Pipeline(stages=[encoder, table_classifier, decoder]).fit(rows),
    }


def record_behavior(stage, rows):
    """Return the Params and outputs of `stage` on `rows`, as JSON values."""
    actual = {"uid": stage.uid, "params": get_explicit_params(stage)}
    if isinstance(stage, Evaluator):
        actual["metric"] = stage.evaluate(rows)
    if isinstance(stage, Transformer):
        scored = stage.transform(rows).drop(*rows.columns, "counts")
        actual["output"] = to_column_dict(scored.columns, scored.collect()[18:22])
    for name in ("results", "scores") if isinstance(stage, Transformer) else ():
        if (table := getattr(stage, name, None)) is not None:
            actual[name] = to_column_dict(table.columns, table.collect())
    if isinstance(stage, s2spark.S2NetSearchModel) and stage.getDomainCol():
        actual["domains"] = to_column_dict(stage.domains.columns, stage.domains.collect())
    return actual


def to_column_dict(names, rows):
    return {name: [to_json_value(row[name]) for row in rows] for name in names}


def get_explicit_params(stage):
    if not type(stage).__module__.startswith("s2spark"):
        return {}  # `isSet` for the Params of a Spark stage depends on how the stage was loaded
    return {
        param.name: to_json_value(stage.getOrDefault(param)) for param in stage.params if stage.isSet(param)
    }


def to_json_value(value):
    if isinstance(value, Params):
        return {"uid": value.uid, "params": get_explicit_params(value)}
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | Vector):
        return [to_json_value(item) for item in value]
    return float(value) if isinstance(value, float) else value


def assert_same(actual, expected, path):
    """Assert that `actual` equals `expected`, except that its dictionaries may have additional keys."""
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert_same(actual[key], item, f"{path}.{key}")
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same(actual_item, expected_item, path)
    elif isinstance(expected, float):
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12, err_msg=path)
    else:
        assert actual == expected, f"{path} is {actual!r}, not {expected!r}"


def write_stages(spark, directory):
    rows, expected = make_rows(spark), {}
    for name, stage in make_stages(rows).items():
        stage.save(str(directory / name))
        module = "pyspark.ml" if isinstance(stage, PipelineModel) else "s2spark"
        expected[name] = {
            "class": f"{module}.{type(stage).__name__}",
            "behaviour": record_behavior(stage, rows),
        }
    (directory / EXPECTED).write_text(json.dumps(expected, indent=1) + "\n")
    for marker in [*directory.rglob("*.crc"), *directory.rglob("_SUCCESS")]:
        marker.unlink()


def check_stages(spark, directory):
    rows = make_rows(spark)
    for name, expected in json.loads((directory / EXPECTED).read_text()).items():
        module, _, class_name = expected["class"].rpartition(".")
        stage = getattr(importlib.import_module(module), class_name).load(str(directory / name))
        assert_same(record_behavior(stage, rows), expected["behaviour"], name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": False,
        "spark.sql.shuffle.partitions": 2,
    }
    spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    (check_stages if options.check else write_stages)(spark, options.directory.resolve())


if __name__ == "__main__":
    main()
