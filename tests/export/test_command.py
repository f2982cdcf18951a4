"""`s2spark export`: its options, and the files that it may replace."""

import subprocess
import sys

import pandas as pd
import pytest
from cli_helpers import ROOT, expect_error, expect_success, run_command
from export_cases import make_multi_label_stages

from s2spark.inference import load_model
from s2spark.persistence.writing import write_stages


@pytest.fixture
def model_path(tmp_path):
    write_stages(make_multi_label_stages(), tmp_path / "model")
    return tmp_path / "model"


def test_sql_goes_to_the_standard_output_and_its_limits_to_the_standard_error(model_path):
    result = run_command(
        "export", "--model", model_path, "--format", "sql", "--table", "table:plant.readings"
    )
    assert result.out == load_model(model_path).to_sql(table="plant.readings")
    assert "null for a row with" in result.err and "a domain that the model has not seen" in result.err


def test_options_are_applied_to_the_query(model_path, tmp_path):
    options = ["--table", "readings", "--dialect", "duckdb", "--handle-invalid", "keep"]
    stdout = expect_success("export", "--model", model_path, "--output", tmp_path / "new" / "q.SQL", *options)
    expected = load_model(model_path, handleInvalid="keep").to_sql("readings", "duckdb")
    assert (tmp_path / "new" / "q.SQL").read_text(encoding="utf-8") == expected
    assert "has not seen" not in stdout


def test_csv_with_a_decimal_comma_has_semicolons_and_a_byte_order_mark(model_path, tmp_path):
    stdout = expect_success("export", "--model", model_path, "--output", tmp_path / "c.csv", "--decimal", ",")
    assert (tmp_path / "c.csv").read_bytes().startswith(b"\xef\xbb\xbflabel;domain;")
    table = pd.read_csv(tmp_path / "c.csv", sep=";", decimal=",")
    assert table["coefficient"].dtype == float and set(table["label"]) == {"oil", "grade"}
    assert "The prediction of 'oil' is the intercept plus" in stdout


@pytest.mark.parametrize(
    "options", [["--format", "csv"], ["--format", "sql", "--table", "t"]], ids=["csv", "sql"]
)
def test_overwrite_replaces_only_an_earlier_export(model_path, tmp_path, options):
    arguments = ["export", "--model", model_path, *options, "--output"]
    expect_success(*arguments, output := tmp_path / "export")
    output.chmod(0o600)
    assert "Pass --overwrite" in expect_error(*arguments, output)
    expect_success(*arguments, output, "--overwrite")
    assert output.stat().st_mode & 0o777 == 0o600

    (user_file := tmp_path / "data.csv").write_text("label,domain\n1,2\n")
    (empty_directory := tmp_path / "empty").mkdir()
    for path in (user_file, empty_directory):
        assert "not even --overwrite" in expect_error(*arguments, path, "--overwrite")
    assert user_file.read_text() == "label,domain\n1,2\n"
    assert "lies inside it" in expect_error(*arguments, model_path / "metadata" / "export", "--overwrite")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.csv", "empty", "export", "model"]


def test_failure_keeps_the_earlier_export(model_path, tmp_path):
    arguments = ["export", "--model", model_path, "--output", output := tmp_path / "q.sql", "--overwrite"]
    expect_success(*arguments, "--table", "t")
    earlier_text = output.read_text()
    assert "table must be a name" in expect_error(*arguments, "--table", "a..b")
    assert output.read_text() == earlier_text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "q.sql"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Pass --format sql or --format csv"),
        (["--format", "sql"], "needs --table"),
        (["--format", "csv", "--dialect", "duckdb"], "--dialect applies only to --format sql"),
        (["--format", "sql", "--decimal", ","], "--decimal applies only to --format csv"),
        (["--output", "hdfs:///c.csv"], "must be a file on this machine"),
        (["--format", "csv", "--model", "absent"], "There is no saved model at 'absent'"),
    ],
)
def test_invalid_options_are_named(model_path, options, message):
    assert message in expect_error("export", "--model", model_path, *options)


@pytest.mark.slow
def test_command_runs_without_pyspark():
    script = "import sys; sys.modules['pyspark'] = None; from s2spark.cli import main; sys.exit(main())"
    model_path = ROOT / "tests" / "saved" / "format-1" / "table-pipeline"
    command = [sys.executable, "-c", script, "export", "--model", model_path, "--format", "csv"]
    assert ",category,colour,red," in subprocess.check_output(command, cwd=ROOT, text=True)
