"""`--domain` and `s2spark adapt`."""

import pandas as pd
import pytest
from cli_helpers import FIXED_PARAMS, ROOT, expect_error, expect_success, make_table, write_csv
from pyspark.ml import PipelineModel

from s2spark.datasets import simulate_fleet

pytestmark = pytest.mark.usefixtures("spark")


@pytest.mark.slow
def test_reset_discards_the_labels_that_an_update_keeps(spark, trained_directory, tmp_path):
    def adapt_and_measure_bias(model, table, output, *options):
        path = write_csv(table, tmp_path / "rows.csv")
        expect_success("adapt", "--model", model, "--input", path, "--output", tmp_path / output, *options)
        scored = PipelineModel.load(str(tmp_path / output)).transform(spark.createDataFrame(make_table()))
        return scored.selectExpr("avg(prediction - cost)").first()[0]

    labeled, unlabeled = make_table(seed=2), make_table(seed=3).drop(columns="cost")
    biases = [
        adapt_and_measure_bias(
            trained_directory / "model", labeled.assign(cost=labeled["cost"] + 10), "labeled", "--group", "id"
        ),
        adapt_and_measure_bias(tmp_path / "labeled", unlabeled, "updated"),
        adapt_and_measure_bias(tmp_path / "labeled", unlabeled, "reset", "--reset"),
    ]
    assert biases == pytest.approx([10, 10, 0], abs=1)


@pytest.mark.slow
def test_multi_domain_model_is_trained_scored_and_adapted(tmp_path):
    table = simulate_fleet(instruments=3, labeled=40, unlabeled=40, wavelengths=12, seed=1).drop(
        columns="truth"
    )
    table["instrument"] = table["instrument"].map({"A": "1", "B": "2.0", "C": " new "})
    source_path = write_csv(table[:120], tmp_path / "first.csv")
    target_path = write_csv(table[120:].drop(columns="label").rename(columns=str.upper), tmp_path / "new.csv")
    all_path = write_csv(table.reindex(range(len(table) + 1)), tmp_path / "all.csv")  # the last row is empty
    train_arguments = [
        "train",
        "--label",
        "label",
        "--domain",
        "Instrument",
        "--shift",
        "measurement",
        "--param=lambda1=0",
    ]

    def build_score_arguments(model):
        return [
            "score",
            "--model",
            tmp_path / model,
            "--input",
            all_path,
            "--output",
            tmp_path / f"{model}.csv",
        ]

    stdout = expect_success(*train_arguments, "--input", source_path, "--model", tmp_path / "old")
    assert "12 features" in stdout and "each of 2 domains" in stdout
    assert "has 'new', which the model has not seen. Add such domains with s2spark adapt" in expect_error(
        *build_score_arguments("old")
    )
    expect_success(
        "adapt", "--model", tmp_path / "old", "--input", target_path, "--output", tmp_path / "adapted"
    )
    expect_success(
        *train_arguments,
        "--input",
        write_csv(table, tmp_path / "second.csv"),
        "--model",
        tmp_path / "retrained",
    )
    for model in ("adapted", "retrained"):
        expect_success(*build_score_arguments(model))
    adapted, retrained = (pd.read_csv(tmp_path / f"{model}.csv") for model in ("adapted", "retrained"))
    pd.testing.assert_frame_equal(adapted, retrained)
    assert list(adapted) == [*table, "prediction"] and adapted["prediction"].isna().tolist() == [
        False
    ] * 160 + [True]


@pytest.mark.slow
def test_train_suggests_the_domain_option_and_adapt_reads_labels(tmp_path):
    table = simulate_fleet(instruments=3, labeled=30, unlabeled=10, wavelengths=5)
    table["grade"] = table.pop("truth").map(lambda value: "high" if value > 30 else "low")
    is_labeled = table.pop("label").notna()
    path = write_csv(table.assign(grade=table["grade"].where(is_labeled)), tmp_path / "rows.csv")
    stdout = expect_success(
        "train", "--input", path, "--label", "grade", "--model", tmp_path / "model", *FIXED_PARAMS
    )
    assert "pass --domain 'instrument'" in stdout

    adapt_arguments = [
        "adapt",
        "--model",
        tmp_path / "model",
        "--output",
        tmp_path / "by-domain",
        "--domain",
        "instrument",
    ]
    assert "has 'mid', but the model's classes" in expect_error(
        *adapt_arguments, "--input", write_csv(table[40:].assign(grade="mid"), tmp_path / "wrong.csv")
    )
    stdout = expect_success(*adapt_arguments, "--input", write_csv(table[40:], tmp_path / "labeled.csv"))
    assert "the 20 labels" in stdout and "each of 2 domains" in stdout
    adapt_arguments[2], adapt_arguments[4] = ROOT / "tests/saved/format-1/table-pipeline", tmp_path / "other"
    assert "Refit it" in expect_error(*adapt_arguments, "--input", path)
