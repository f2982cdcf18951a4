"""`--label` given several times, through every command."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import FIXED_PARAMS, expect_error, expect_success, make_table, run_command, write_csv
from numpy.testing import assert_allclose
from pyspark.ml import PipelineModel

from s2spark.inference import load_model

pytestmark = pytest.mark.slow

LABELS = ["cost", "fat %.dry", "grade"]
FEATURES = ["width", "mass", "site"]


def make_labeled_table(row_count=60, seed=0):
    """Return rows of two instruments. `cost` is missing on 6 rows, and `grade` on 12."""
    table = make_table(row_count, seed).drop(columns="id")
    table["instrument"] = np.resize(["A", "B"], row_count)
    table["fat %.dry"] = (10 - table["width"] + np.random.default_rng(seed).normal(0, 0.1, row_count)).round(
        2
    )
    table["grade"] = np.where(table["mass"] > 2600, "heavy", "light")
    table.loc[:5, "cost"], table.loc[3:14, "grade"] = None, None
    return table


@pytest.fixture(scope="module")
def directory(spark, tmp_path_factory):
    """A directory with the `model` of all `LABELS`, its report, its training file, and the output of `train`."""
    directory = tmp_path_factory.mktemp("labels")
    path = write_csv(make_labeled_table().fillna({"cost": -1}), directory / "labeled.csv")
    options = [f"--label={label.upper()}" for label in LABELS]
    options += ["--missing", "cost=-1.0", "--domain", "instrument", "--balance", *FIXED_PARAMS]
    stdout = expect_success(
        "train",
        "--input",
        path,
        "--model",
        directory / "model",
        "--report",
        directory / "report.html",
        *options,
    )
    (directory / "stdout.txt").write_text(stdout, encoding="utf-8")
    write_csv(make_labeled_table(40, seed=1).drop(columns=LABELS), directory / "new.csv")
    return directory


def test_train_gives_each_label_its_task_and_uses_no_label_as_a_feature(directory):
    stdout, page = ((directory / name).read_text(encoding="utf-8") for name in ("stdout.txt", "report.html"))
    assert "Task: regression of 'fat %.dry'.\nTask: classification of 'grade'" in stdout
    assert "5 features: numeric 'mass', 'width'; categorical 'site'." in stdout
    assert all(f"Label {label!r}" in stdout and f"<h1>{label}</h1>" in page for label in LABELS)
    models = PipelineModel.load(str(directory / "model")).stages[-2].models
    assert [model.summary.numLabeled for model in models.values()] == [54, 60, 48]
    assert [bool(model.bestModel.getWeightCol()) for model in models.values()] == [False, False, True]


@pytest.mark.connect
def test_the_pipeline_predict_and_score_give_equal_outputs(spark, directory, tmp_path):
    rows, truth = pd.read_csv(directory / "new.csv"), make_labeled_table(40, seed=1)[15:]
    pipeline = PipelineModel.load(str(directory / "model"))
    pipeline.stages[-1].setProbabilityCol("p")
    expected = pipeline.transform(spark.createDataFrame(rows)).toPandas().drop(columns=list(rows))
    assert list(expected) == ["cost_prediction", "fat %.dry_prediction", "grade_prediction", "grade_p"]
    assert_allclose(expected["cost_prediction"][15:], truth["cost"], atol=0.1)
    assert (expected["grade_prediction"][15:] == truth["grade"]).mean() > 0.8
    predicted = load_model(directory / "model", probabilityCol="p").predict(rows)
    pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, rtol=1e-9)

    rows.to_parquet(tmp_path / "new.parquet")
    for input_path, backend in [
        (directory / "new.csv", []),
        (directory / "new.csv", ["--master", "local"]),
        (tmp_path / "new.parquet", ["--master", "local"]),
    ]:
        options = ["--probability-col", "p", "--interval", 0.9, "--novelty-col", "novelty", "--overwrite"]
        files = ["--model", directory / "model", "--input", input_path, "--output", tmp_path / "scored.csv"]
        assert "Wrote 40 rows" in expect_success("score", *files, *options, *backend, "--threshold", 0.5)
        scored = pd.read_csv(tmp_path / "scored.csv")
        pd.testing.assert_frame_equal(scored[list(expected)], expected, check_dtype=False, rtol=1e-9)
        assert {"cost_prediction_lower", "cost_novelty", "grade_novelty"} < set(scored)
        assert "grade_prediction_lower" not in scored and "cost_p" not in scored


def test_adapt_accepts_a_table_without_one_label_column(directory, tmp_path):
    table = make_labeled_table(30, seed=2).drop(columns="fat %.dry").assign(instrument="C")
    table["cost"] += 5
    files = ["--input", write_csv(table, tmp_path / "month.csv"), "--output", tmp_path / "adapted"]
    stdout = expect_success("adapt", "--model", directory / "model", *files)
    assert "Training on the 24 labels in 'cost' too.\nTraining on the 18 labels in 'grade' too." in stdout
    predicted = load_model(tmp_path / "adapted").predict(table)
    assert abs((predicted["cost_prediction"] - table["cost"]).mean()) < 0.5
    assert predicted["fat %.dry_prediction"].notna().all()


def test_check_reports_each_label_and_one_exit_status(directory, tmp_path):
    table = make_labeled_table(60, seed=3).assign(**{"fat %.dry": None})
    table.loc[table["instrument"] == "B", "width"] += 10
    files = ["--input", write_csv(table, tmp_path / "month.csv"), "--output", tmp_path / "drift.csv"]
    result = run_command("check", "--model", directory / "model", *files)
    assert result.status == 3 and "Drift in 1 of 2 domains: 'B'." in result.out, result.err
    assert "Errors on the 48 labels in 'grade'" in result.out and "in 'fat %.dry'" not in result.out
    metrics = pd.read_csv(tmp_path / "drift.csv").set_index(["label", "domain"])
    assert len(metrics) == 6 and metrics.at[("cost", "A"), "rmse"] < 0.1 < metrics.at[("cost", "B"), "rmse"]


def test_suggest_defaults_to_the_label_with_the_fewest_values_and_adds_all_label_columns(directory, tmp_path):
    files = [
        "--model",
        directory / "model",
        "--input",
        directory / "new.csv",
        "--output",
        tmp_path / "next.csv",
    ]
    assert "Set --label to one of 'cost'" in expect_error("suggest", *files, "--label", "oil")
    assert "Selecting rows for 'grade'" in expect_success("suggest", *files, "-n", 3)
    selected = pd.read_csv(tmp_path / "next.csv")
    assert list(selected) == [*FEATURES, "instrument", *LABELS] and len(selected) == 3
