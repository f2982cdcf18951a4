"""`pairCol` and `--pair` on Spark. tests/core/test_transfer_standards.py covers the method."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import FIXED_PARAMS, expect_error, expect_success, write_csv
from pyspark.sql import functions as F

from s2spark import MultiOutputSearch, S2NetRegressor, S2NetSearch, S2NetSearchModel
from s2spark.exceptions import InputError
from s2spark.spark.domain_keys import select_domain_key
from s2spark.spark.pairs import count_shared_pairs

FEATURES, COEFFICIENTS = ["x", "y", "z"], [1.0, 2.0, -1.0]
OFFSETS = {"A": 0.0, "B": 3.0, "C": -2.0}


def make_scans(instrument, row_count, mean=0.0):
    """Return five standards, then `row_count` other samples. Only those of instrument A have a label."""
    random = np.random.default_rng(ord(instrument))
    samples = np.vstack(
        [np.random.default_rng(0).normal(size=(5, 3)), random.normal(mean, 1, (row_count, 3))]
    )
    table = pd.DataFrame(samples + OFFSETS[instrument], columns=FEATURES)
    table = table.assign(instrument=instrument, truth=samples @ COEFFICIENTS, vial=pd.Series(np.arange(5.0)))
    is_labeled = (instrument == "A") & (table.index >= 5)
    return table.assign(label=(table["truth"] + random.normal(0, 0.05, len(table))).where(is_labeled))


def to_frame(spark, *tables):
    return spark.createDataFrame(pd.concat(tables)).withColumn("features", F.array(*FEATURES))


def compute_rmse(model, table):
    predictions = model.fittedModel.predict(
        table[FEATURES].to_numpy(), domains=table["instrument"]
    ).prediction
    return np.sqrt(np.mean((predictions - table["truth"]) ** 2))


def build_search(**params):
    estimator = S2NetRegressor(lambda1=0, lambda2=1e-6)
    return S2NetSearch(estimator=estimator, numFolds=2, pairCol="vial", **params)


@pytest.mark.slow
@pytest.mark.portability
def test_standards_calibrate_in_fit_and_in_adapt(spark, tmp_path):
    source, second, third = make_scans("A", 30), make_scans("B", 30, mean=1), make_scans("C", 30, mean=1)
    corrupt_replicate = second[:1].assign(x=-999.0)
    model = build_search(domainCol="instrument").fit(to_frame(spark, source, second, corrupt_replicate))
    assert compute_rmse(model, second) < 0.1
    assert "calibrates 'B' by 5 transfer standards." in model.summary.explanation
    model.save(str(tmp_path / "model"))
    model = S2NetSearchModel.load(str(tmp_path / "model"))
    assert model.transform(to_frame(spark, second).drop("vial")).count() == len(second)

    with pytest.raises(InputError, match="give the reference's scans"):
        model.adapt(to_frame(spark, third))
    text_ids = F.coalesce(F.concat(F.nanvl("vial", F.lit(None)).cast("int"), F.lit(" ")), F.lit(" "))
    model = model.adapt(to_frame(spark, second[:5], third).withColumn("vial", text_ids))
    model = model.adapt(to_frame(spark, third[5:]).drop("vial", "label"))
    assert compute_rmse(model, third) < 0.1
    domains = model.domains.select("domain", "numUnlabeled", "numStandards", "corrections").collect()
    assert sorted(map(tuple, domains)) == [
        ("A", 5, 0, ""),
        ("B", 35, 5, "standards"),
        ("C", 30, 5, "standards"),
    ]


@pytest.mark.slow
def test_several_labels_share_the_standards(spark):
    second = make_scans("B", 10, mean=1)
    rows = to_frame(spark, make_scans("A", 30), second).withColumn("negated", -F.col("label"))
    search = MultiOutputSearch(search=build_search(domainCol="instrument"), labelCols=["label", "negated"])
    models = search.fit(rows).models
    assert compute_rmse(models["label"], second) < 0.1
    assert compute_rmse(models["negated"], second.assign(truth=-second["truth"])) < 0.1


@pytest.mark.slow
@pytest.mark.portability
def test_pair_sample_is_bounded_and_includes_the_small_strata(spark):
    def build_rows(domain, start, end):
        rows = spark.range(start, end).select(F.struct("id", F.lit("lot").alias("lot")).alias("value"))
        return rows.select(
            select_domain_key(rows, "value").alias("pair"), F.lit(domain).cast("string").alias("domain")
        )

    rows = build_rows("A", 0, 2000).union(build_rows("B", 0, 2003)).union(build_rows(None, 2000, 9000))
    counts = count_shared_pairs(rows.union(build_rows(None, 2000, 2003)), 8)
    assert list(counts.values()).count({"B": 1, None: 2}) == 3
    assert list(counts.values()).count({"A": 1, "B": 1}) == 8 and len(counts) == 11


def test_invalid_pair_columns_are_errors(spark):
    rows = to_frame(spark, make_scans("A", 5))
    for params, message in [
        ({}, "pairCol needs domainCol"),
        ({"domainCol": "vial"}, "is also the label, the domain or one of the features"),
    ]:
        with pytest.raises(InputError, match=message):
            build_search(**params).fit(rows)
    with pytest.raises(InputError, match="pairCol"):
        build_search(domainCol="instrument").fit(rows.drop("vial"))


@pytest.mark.slow
@pytest.mark.usefixtures("spark")
def test_commands_read_the_pair_column(tmp_path):
    def write_scans(name, *tables):
        return write_csv(pd.concat(tables).drop(columns="truth"), tmp_path / f"{name}.csv")

    source, second, third = make_scans("A", 30), make_scans("B", 30, mean=1), make_scans("C", 30, mean=1)
    train = ["train", "--input", write_scans("train", source, second), "--label", "label", "--pair", "Vial"]
    train += ["--model", tmp_path / "model", *FIXED_PARAMS]
    assert "--pair needs --domain" in expect_error(*train)
    assert "5 transfer standards" in expect_success(*train, "--domain", "instrument")
    adapt_input = write_scans("adapt", source[:5], third)
    output = expect_success(
        "adapt", "--model", tmp_path / "model", "--input", adapt_input, "--output", tmp_path / "new"
    )
    assert "numStandards" in output and "'B', 'C' by 5 transfer standards each" in output

    rows = write_csv(pd.concat([second, third]).drop(columns=["vial", "label"]), tmp_path / "rows.csv")
    expect_success("score", "--model", tmp_path / "new", "--input", rows, "--output", tmp_path / "scored.csv")
    scored = pd.read_csv(tmp_path / "scored.csv")
    assert abs(scored["prediction"] - scored["truth"]).max() < 0.3

    standards = write_scans(
        "standards", second[:5].assign(vial=[*"abcde"]), third[:5].assign(vial=[*"ABCDE"])
    )
    paths = ["--model", tmp_path / "new", "--input", standards, "--output", tmp_path / "lab.csv"]
    expect_success("suggest", *paths, "--per-domain", "-n", 3)
    vials = pd.read_csv(tmp_path / "lab.csv")["vial"].str.lower()
    assert sorted(vials) == [*"abcde"]
