"""`s2spark suggest` and `s2spark check`, in one monitoring cycle."""

import pandas as pd
import pytest
from cli_helpers import expect_error, expect_success, make_table, run_command, write_csv

pytestmark = pytest.mark.usefixtures("spark")


@pytest.mark.slow
def test_drift_is_detected_then_corrected_with_suggested_labels(trained_directory, tmp_path):
    shifted = make_table(80, seed=2)
    # `cost` exceeds the model's prediction by 4.
    shifted = shifted.assign(width=shifted["width"] + 5, cost=shifted["cost"] + 14)
    unlabeled = shifted.drop(columns="cost").assign(note="=1+1")
    unlabeled.loc[0, "width"], unlabeled.loc[1, "site"] = 5000, "nowhere"
    path, sheet_path = (
        write_csv(unlabeled, tmp_path / "month.csv", sep=";", decimal=","),
        tmp_path / "lab.csv",
    )
    result = run_command("check", "--model", trained_directory / "model", "--input", path)
    assert result.status == 3 and "Drift." in result.out and "rmse" not in result.out

    expect_success(
        "suggest", "--model", trained_directory / "model", "--input", path, "--output", sheet_path, "-n", 6
    )
    sheet = pd.read_csv(sheet_path, sep=";", dtype=str)
    assert (
        list(sheet) == [*unlabeled, "cost"] and sheet["cost"].isna().all() and set(sheet["note"]) == {"'=1+1"}
    )
    assert sheet["id"].nunique() == 6 and not {"0000", "0001"} & set(sheet["id"])

    sheet["cost"] = sheet["id"].map(shifted.set_index("id")["cost"])
    write_csv(sheet, sheet_path, sep=";", decimal=",")
    expect_success(
        "adapt",
        "--model",
        trained_directory / "model",
        "--input",
        path,
        "--validation",
        sheet_path,
        "--output",
        tmp_path / "next",
    )
    next_batch = make_table(40, seed=3)
    next_batch = write_csv(
        next_batch.assign(width=next_batch["width"] + 5, cost=next_batch["cost"] + 14), tmp_path / "later.csv"
    )
    stdout = expect_success(
        "check", "--model", tmp_path / "next", "--input", next_batch, "--output", tmp_path / "check.csv"
    )
    (metrics,) = pd.read_csv(tmp_path / "check.csv").itertuples()
    assert "No drift." in stdout and "Errors on the 40 labels" in stdout
    assert not metrics.drifted and metrics.rmse < 1
    assert "none to suggest" in expect_error(
        "suggest", "--model", tmp_path / "next", "--input", next_batch, "--output", tmp_path / "more.csv"
    )
