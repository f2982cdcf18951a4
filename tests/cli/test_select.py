"""`s2spark select`."""

import pandas as pd
import pytest
from cli_helpers import expect_error, expect_success, write_csv

pytestmark = pytest.mark.usefixtures("default_sql_settings")

# `overfit` has the lowest labeled error, but diverges from the other columns on the unlabeled rows.
PREDICTIONS = pd.DataFrame(
    {
        "y": [1, 2, 3, None, None],
        "flat": [2, 2, 2, 2, 2],
        "line": [1.1, 2.1, 3.1, 1.5, 2.5],
        "incomplete": [1, 2, 3, None, float("inf")],
        "overfit": [1.05, 2.05, 3.05, 90, -90],
    }
)


def build_select_arguments(path, columns, *options):
    return ["select", "--input", path, "--label", "y", "--predictions", columns, *options]


@pytest.mark.parametrize("method", ["tri", "adj"])
@pytest.mark.portability
def test_chooses_a_column_by_name(tmp_path, method):
    path = write_csv(PREDICTIONS, tmp_path / "in.csv", sep=";", decimal=",")
    stdout = expect_success(
        *build_select_arguments(
            path, "FLAT,line,incomplete,overfit", "--method", method, "--output", tmp_path / "out.json"
        )
    )
    assert stdout.endswith(f"{method.upper()} chooses line\n")
    assert "'incomplete' has 2 empty or infinite cells" in stdout

    scores = pd.read_json(tmp_path / "out.json", lines=True).set_index("column")
    assert scores.loc["line", "labeledDistance"] == pytest.approx(0.1)
    assert scores["admissible"].tolist() == [True, True, False, False]


def test_text_classes_are_compared_by_disagreement(tmp_path):
    table = pd.DataFrame({"y": [*"abca", "", "NA"], "m1": [*"aaaaaa"], "m2": [*"ABCBAB"]})
    stdout = expect_success(*build_select_arguments(write_csv(table, tmp_path / "in.csv"), "m*"))
    assert [line.split()[:2] for line in stdout.splitlines()[-4:-1]] == [
        ["column", "disagreement"],
        ["m1", "0.5"],
        ["m2", "0.25"],
    ]


def test_probabilities_are_those_of_the_second_class(tmp_path):
    table = pd.DataFrame({"y": ["yes", "no", ""], "m1": [0.5, 0.5, 0.5], "m2": [0.9, 0.1, 0.6]})
    stdout = expect_success(*build_select_arguments(write_csv(table, tmp_path / "in.csv"), "m1,m2"))
    assert "probability of 'yes'" in stdout
    assert stdout.splitlines()[-2].split()[:2] == ["m2", "0.1"]


@pytest.mark.parametrize(("metric", "errors"), [("mae", ["0.4", "0.133333"]), ("disagreement", ["0.5", "0"])])
def test_select_accepts_one_probability_column_per_class(tmp_path, metric, errors):
    rows = [
        ["a", 0.5, 0.3, 0.2, 0.8, 0.1, 0.1],
        ["B", 0.5, 0.3, 0.2, 0.1, 0.8, 0.1],
        ["", 0.5, 0.3, 0.2, 0, 0, 1],
    ]
    table = pd.DataFrame(
        rows, columns=["y", *(f"{model}_{class_name}" for model in ["m1", "m2"] for class_name in "abc")]
    )
    stdout = expect_success(
        *build_select_arguments(write_csv(table, tmp_path / "in.csv"), "m1,m2", "--metric", metric)
    )
    assert [line.split()[1] for line in stdout.splitlines()[-3:-1]] == errors


@pytest.mark.parametrize(
    ("table", "columns", "expected_text"),
    [
        (PREDICTIONS.dropna(), "flat,line", "need unlabeled rows"),
        (PREDICTIONS, "flat", "two or more"),
        (PREDICTIONS.assign(y=[1, 2, "3,5", "", ""]), "flat,line", "'3,5'"),
        (PREDICTIONS.assign(line="#DIV/0!"), "flat,line", "'#DIV/0!'"),
    ],
    ids=["all labeled", "one column", "a label in another notation", "non-numeric predictions"],
)
def test_invalid_input_prints_an_error(tmp_path, table, columns, expected_text):
    assert expected_text in expect_error(
        *build_select_arguments(write_csv(table, tmp_path / "in.csv"), columns)
    )
