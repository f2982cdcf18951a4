"""`s2spark score`, and how outputs are written."""

import csv
import json
import shutil
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import pytest
from cli_helpers import (
    ROOT,
    build_subprocess_environment,
    expect_error,
    expect_success,
    make_table,
    run_command,
    write_csv,
)

from s2spark.cli import local_scoring, split_scoring
from s2spark.cli.arguments import parse_arguments
from s2spark.cli.score import score_table
from s2spark.exceptions import InputError
from s2spark.inference import load_model
from s2spark.table.decoder import FEATURES, PREDICTION

SAVED_DIRECTORY = ROOT / "tests" / "saved" / "format-3"
SPARK_OPTIONS = ["--master", "local"]  # makes the command use the active test SparkSession


def write_pipeline(directory, model_name, encoder_state, model_state=None):
    """Save a pipeline as `train` does, around a regression model of tests/saved, without Spark."""

    def read_metadata(pattern):
        (file,) = SAVED_DIRECTORY.glob(f"{pattern}/metadata/part-*")
        return json.loads(file.read_text())

    stages = encoder, model, decoder = list(
        map(read_metadata, ["table-pipeline/stages/0_*", model_name, "table-pipeline/stages/2_*"])
    )
    encoder["state"], decoder["state"], decoder["paramMap"] = encoder_state, {"classes": []}, {}
    model["paramMap"] |= {
        "featuresCol": FEATURES if encoder_state else "features",
        "predictionCol": PREDICTION,
    }
    model["state"] |= model_state or {}
    stages = stages if encoder_state else stages[1:]
    pipeline = read_metadata("table-pipeline") | {
        "paramMap": {"stageUids": [stage["uid"] for stage in stages]}
    }
    for path, metadata in [
        ("", pipeline),
        *((f"stages/{index}_{stage['uid']}", stage) for index, stage in enumerate(stages)),
    ]:
        (directory / path / "metadata").mkdir(parents=True)
        (directory / path / "metadata" / "part-00000").write_text(json.dumps(metadata))
    return directory


@pytest.fixture(scope="module")
def cost_model(tmp_path_factory):
    """The exact model of `make_table`."""
    frequencies = {"site": {"north": 0.25, "São Paulo": 0.5, "east, upper": 0.25}}
    encoder_state = {"means": {"width": 5.0, "mass": 2500.0}, "shares": frequencies}
    model_state = {"coefficients": [2, 0.01, 1, 0, 0], "intercept": 0}
    return write_pipeline(
        tmp_path_factory.mktemp("cost") / "model", "regression-model", encoder_state, model_state
    )


@pytest.fixture(scope="module")
def multi_domain_model(tmp_path_factory):
    """A search model of the columns `a` and `b`, for the domains red and blue in `colour`."""
    encoder_state = {"means": {"a": 0.0, "b": 0.5}, "shares": {}, "ranges": {"a": [-98, 98]}}
    return write_pipeline(tmp_path_factory.mktemp("fleet") / "model", "fleet-model", encoder_state)


@pytest.fixture
def build_score_arguments(cost_model):
    def build_arguments(source, output, *options, model=cost_model):
        return ["score", "--model", model, "--input", source, "--output", output, *options]

    return build_arguments


def read_csv_rows(path, **dialect):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **dialect))


def test_input_values_and_number_format_are_preserved(build_score_arguments, tmp_path_factory, tmp_path):
    table = make_table(20, seed=1).assign(width=lambda table: table["width"] + 1)
    table.loc[[0, 1, 2], "width"] = None
    source = tmp_path_factory.mktemp("input") / "target.csv"
    write_csv(table.iloc[:, ::-1].rename(columns=str.upper), source, sep=";", decimal=",")
    expect_success(*build_score_arguments(source, tmp_path / "out.csv"))
    output_rows = read_csv_rows(tmp_path / "out.csv", delimiter=";")
    assert [row[:-1] for row in output_rows] == read_csv_rows(source, delimiter=";")

    scored = pd.read_csv(tmp_path / "out.csv", sep=";", decimal=",").dropna()
    assert scored["prediction"].to_numpy() == pytest.approx(scored["COST"].to_numpy() + 2, abs=0.01)
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


def test_formulas_are_escaped_and_a_new_category_is_reported(build_score_arguments, tmp_path):
    notes = ["=1+1", "@home", "-cmd", "-1.5", ' say "hi",\nthen \\ go ', "NA"]
    table = make_table(6).assign(site="Oslo", **{"=note": notes})
    stdout = expect_success(
        *build_score_arguments(write_csv(table, tmp_path / "in.csv"), tmp_path / "out.csv")
    )
    assert [row[-2] for row in read_csv_rows(tmp_path / "out.csv")] == [
        "'=note",
        "'=1+1",
        "'@home",
        "'-cmd",
        *notes[3:],
    ]
    assert "'Oslo'" in stdout and "6 cells" in stdout


def test_output_keeps_the_input_rows_and_headers(build_score_arguments, tmp_path):
    header = ["", "my  col", "-20C", "width ", "mass", "site", ""]
    rows = [["0", "a", "-20C", "5", "2000", "north", "x"], [""] * 7, ["2", "b", "-2+3", "NA", "", "", ""]]
    rows += [["3", "c", "", "", "2000", "", ""]]
    lines = ["A title", ",,,,,,", *map(",".join, [header, *rows]), ""]
    (tmp_path / "in.csv").write_text("\n".join(lines))
    stdout = expect_success(*build_score_arguments(tmp_path / "in.csv", tmp_path / "out.csv"))
    assert all(
        expected_text in stdout
        for expected_text in ["No prediction for 2 rows", "Imputed 2 missing", "Wrote 4 rows"]
    )

    names, *output_rows = read_csv_rows(tmp_path / "out.csv")
    rows[2][2] = "'-2+3"
    assert names == [*header, "prediction"]
    assert [row[:-1] for row in output_rows] == rows
    assert [bool(row[-1]) for row in output_rows] == [True, False, False, True]


@pytest.mark.parametrize("suffix", ["gz", "bz2"])
def test_many_parquet_files_become_one_compressed_csv_file(build_score_arguments, tmp_path, suffix):
    table = make_table().rename(columns={"cost": "cost\n(euro)"})
    (tmp_path / "in").mkdir()
    for index in range(3):
        table[index::3].to_parquet(tmp_path / "in" / f"{index}.parquet", index=False)
    expect_success(*build_score_arguments(tmp_path / "in", tmp_path / f"out.csv.{suffix}"))
    output_rows = pd.read_csv(tmp_path / f"out.csv.{suffix}", dtype=str)
    assert sorted(output_rows["id"]) == make_table()["id"].tolist() and "cost\n(euro)" in output_rows


def test_a_directory_is_replaced_only_with_overwrite(build_score_arguments, tmp_path):
    arguments = build_score_arguments(write_csv(make_table(), tmp_path / "in.csv"), tmp_path / "out")
    expect_success(*arguments)
    assert pd.read_parquet(tmp_path / "out")["id"].tolist() == make_table()["id"].tolist()
    assert "--overwrite" in expect_error(*arguments)
    expect_success(*arguments, "--overwrite", "--output-format", "orc")
    assert len(pd.read_orc(tmp_path / "out" / "part-00000.orc")) == 40
    expect_success(*arguments, "--overwrite", "--output-format", "json")
    assert len(pd.read_json(tmp_path / "out" / "part-00000.json", lines=True)) == 40

    (tmp_path / "out" / "notes.txt").touch()
    assert "did not write" in expect_error(*arguments, "--overwrite")


@pytest.fixture
def irregular_rows():
    """Rows that are complete, imputed, outlying, imputed and outlying, empty, and with a sentinel value."""
    a, b = [0.5, None, 40, 60, None, -999], [0.2, 0.5, 0.1, None, None, 0]
    return pd.DataFrame({"a": a, "b": b, "Colour": ["red", "blue", "red", "blue", None, "green"]})


def test_score_writes_intervals_and_novelty_and_reports_unscored_rows(
    build_score_arguments, multi_domain_model, irregular_rows, tmp_path
):
    source, options = (
        write_csv(irregular_rows, tmp_path / "in.csv"),
        ["--interval", "0.8", "--novelty-col", "n"],
    )
    stdout = expect_success(
        *build_score_arguments(source, tmp_path / "out.csv", *options, model=multi_domain_model)
    )
    assert "No prediction for 3 rows" in stdout and "Flagged 5 of 6 rows" in stdout
    actual = pd.read_csv(tmp_path / "out.csv")
    assert list(actual)[3:] == ["prediction", "prediction_lower", "prediction_upper", "n"]
    expected = load_model(multi_domain_model).predict(irregular_rows[:3])[["prediction", "lower", "upper"]]
    np.testing.assert_allclose(actual.iloc[:3, 3:6], expected, rtol=1e-12)
    assert actual.iloc[3:, 3:6].isna().all(axis=None) and np.isinf(actual["n"][4:]).all()


def test_an_unseen_domain_leaves_the_old_output(
    build_score_arguments, multi_domain_model, irregular_rows, tmp_path
):
    (output := tmp_path / "out.csv").write_text("old")
    source = write_csv(irregular_rows, tmp_path / "in.csv")
    arguments = build_score_arguments(
        source, output, "--overwrite", "--numeric", "a", model=multi_domain_model
    )
    assert f"Column 'colour' of '{source}' has 'green', which" in expect_error(*arguments)
    assert output.read_text() == "old" and sorted(tmp_path.iterdir()) == [source, output]
    expect_success(*arguments, "--handle-invalid", "keep")
    assert pd.read_csv(output)["prediction"].notna()[5]


def test_slices_of_a_batch_give_the_same_output(build_score_arguments, tmp_path, monkeypatch):
    monkeypatch.setattr("s2spark.cli.combined_scorer._MAX_SLICE_VALUES", 35)
    expect_success(*build_score_arguments(write_csv(make_table(), tmp_path / "in.csv"), tmp_path / "out.csv"))
    assert pd.read_csv(tmp_path / "out.csv")["prediction"].tolist() == pytest.approx(
        make_table()["cost"].tolist()
    )


def test_local_files_need_no_pyspark(tmp_path):
    (tmp_path / "in.csv").write_text("a,colour\n-1,red\n1,blue\n")
    script = "import sys; sys.modules['pyspark'] = None; from s2spark.cli import main; sys.exit(main())"
    arguments = [
        "score",
        "--model",
        SAVED_DIRECTORY / "table-pipeline",
        "--input",
        "in.csv",
        "--output",
        "out.csv",
    ]
    environment = build_subprocess_environment(PYTHONPATH=str(ROOT), HADOOP_CONF_DIR="")
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "out.csv").read_text() == "a,colour,prediction\n-1,red,no\n1,blue,yes\n"


@pytest.mark.parametrize(
    "option",
    [
        "--master=local",
        "--conf=spark.sql.session.timeZone=UTC",
        "--input=table:samples",
        "--input=s3a://bucket/in.csv",
        "--input={a,b}.csv",
        "--output=table:scores",
        "--output=out.avro",
        "--model=hdfs:///models/a",
        "--read-option=quote=|",
        "--write-option=quote=|",
    ],
)
def test_options_that_require_spark_disable_local_scoring(tmp_path, monkeypatch, option):
    monkeypatch.setattr(local_scoring, "is_spark_selected", lambda: False)
    arguments = [
        "score",
        "--model=model",
        f"--input={write_csv(make_table(), tmp_path / 'in.csv')}",
        "--output=a.csv",
    ]
    assert local_scoring.can_score_locally(parse_arguments(arguments))
    assert not local_scoring.can_score_locally(parse_arguments([*arguments, option]))


@pytest.mark.slow
@pytest.mark.portability
def test_spark_writes_the_same_csv_file(
    spark, build_score_arguments, multi_domain_model, irregular_rows, tmp_path, monkeypatch
):
    assert local_scoring.is_spark_selected()
    notes = ["=1+1", "-1.5", ' say "hi",\nthen \\ go ', "", "'@a", "é"]
    source = write_csv(irregular_rows.assign(**{"=note": notes}), tmp_path / "in.csv", sep=";", decimal=",")
    results = []
    monkeypatch.setattr("s2spark.cli.inputs.MAX_DRIVER_BYTES", 0)  # forces parsing in Spark tasks
    for options in [[], SPARK_OPTIONS, ["--write-option", "quoteAll=false"]]:
        options = [*options, "--overwrite", "--interval", "0.8", "--novelty-col", "n"]
        stdout = expect_success(
            *build_score_arguments(source, tmp_path / "out.csv", *options, model=multi_domain_model)
        )
        results.append((stdout, (tmp_path / "out.csv").read_text(encoding="utf-8")))
    assert results[1:] == results[:1] * 2


@pytest.mark.classic
@pytest.mark.portability
@pytest.mark.parametrize(
    ("note", "encoding", "output"),
    [
        ("a, b", "utf-8", "out.csv.gz"),
        pytest.param("a, b", "utf-8", "out.parquet", marks=pytest.mark.slow),
        pytest.param("a\nb", "utf-8", "out.json", marks=pytest.mark.slow),
        pytest.param("\u010a", "utf-16", "out.csv", marks=pytest.mark.slow),
    ],
)
def test_tasks_that_read_file_splits_write_the_same_rows(
    spark, build_score_arguments, tmp_path, monkeypatch, capsys, note, encoding, output
):
    table = make_table().assign(note=note)
    table.loc[30, ["width", "mass", "site"]] = None
    source = write_csv(table, tmp_path / "in.csv", encoding=encoding)
    arguments = build_score_arguments(source, tmp_path / output, "--overwrite", "--encoding", encoding)
    read_output = {"parquet": pd.read_parquet, "json": partial(pd.read_json, lines=True)}.get(
        output.partition(".")[2], pd.read_csv
    )
    expected_stdout, expected = expect_success(*arguments), read_output(tmp_path / output)

    monkeypatch.setattr(split_scoring, "_MAX_TASK_BYTES", source.stat().st_size // 2 + 1)
    args = parse_arguments(list(map(str, arguments)))
    score_table(split_scoring.SplitBackend(args, spark.sparkContext), args)
    assert capsys.readouterr().out == expected_stdout
    pd.testing.assert_frame_equal(read_output(tmp_path / output), expected)


@pytest.mark.classic
def test_file_splits_infer_compression_from_the_symlink_name_and_reject_an_empty_file(
    spark, build_score_arguments, tmp_path
):
    def read_table(path, *options):
        args = parse_arguments(list(map(str, build_score_arguments(path, tmp_path / "out.csv", *options))))
        return split_scoring.SplitBackend(args, spark.sparkContext).read_table(["width"])

    (link := tmp_path / "in.csv.gz").symlink_to(
        write_csv(make_table(), tmp_path / "blob", compression="gzip")
    )
    assert list(read_table(link).columns) == list(make_table())
    (empty_path := tmp_path / "empty.csv").touch()
    with pytest.raises(InputError, match="is empty"):
        read_table(empty_path, "--encoding", "windows-1252")


@pytest.mark.slow
@pytest.mark.portability
def test_spark_and_local_writers_format_typed_columns_equally(spark, build_score_arguments, tmp_path):
    from pyspark.ml.linalg import Vectors

    model, instant = (
        write_pipeline(tmp_path / "model", "fleet-model", {}),
        datetime(2026, 1, 2, 3, tzinfo=UTC),
    )
    columns = {
        "features": [Vectors.dense(1, 1e-4), Vectors.sparse(2, {1: 2.5}), None],
        "colour": ["red", "blue", "red"],
        "real\n(g)": [1e7, float("nan"), None],
        "amount": [Decimal("1.50"), Decimal("-2"), None],
        "flag": [True, False, None],
        "day": [date(2026, 1, 2), None, None],
        "time": [instant, None, None],
        "bytes": [bytearray(b"\x00a"), None, None],
        "texts": [["=a", None], [], None],
        "counts": [{"a": 1, "b": None}, {}, None],
        "pair": [(1, 'x"'), (2, None), None],
    }
    rows = spark.createDataFrame(list(zip(*columns.values(), strict=True)), list(columns))
    rows.repartition(2).write.parquet(str(tmp_path / "in"))
    for name in ["out.csv", "out.json"]:
        lines = []
        for options in [[], SPARK_OPTIONS]:
            expect_success(
                *build_score_arguments(tmp_path / "in", tmp_path / name, "--overwrite", *options, model=model)
            )
            lines.append(sorted((tmp_path / name).read_text().splitlines()))
        assert lines[0] == lines[1]
    expect_success(*build_score_arguments(tmp_path / "in", tmp_path / "out", model=model))
    scored, original = (spark.read.parquet(str(tmp_path / name)) for name in ["out", "in"])
    assert scored.dtypes == [*original.dtypes, ("prediction", "double")]
    assert sorted(map(str, scored.drop("prediction").collect())) == sorted(map(str, original.collect()))


@pytest.mark.slow
def test_score_writes_other_spark_formats_and_overwrites_a_directory(spark, build_score_arguments, tmp_path):
    make_table().to_json(tmp_path / "in.data", orient="records")
    arguments = build_score_arguments(tmp_path / "in.data", tmp_path / "out", "--input-format", "json")
    arguments += ["--read-option", "multiLine=true"]
    expect_success(*arguments)
    assert pd.read_parquet(tmp_path / "out")["id"].tolist() == make_table()["id"].tolist()
    expect_success(*arguments, "--overwrite", "--output-format", "orc")
    assert spark.read.orc(str(tmp_path / "out")).count() == 40


def test_overwrite_rejects_inputs_and_unrelated_directories(build_score_arguments, cost_model, tmp_path):
    (tmp_path / "data").mkdir()
    source = write_csv(make_table(), tmp_path / "data" / "in.csv")
    (tmp_path / "link.csv").symlink_to(source)
    for output in [tmp_path / "link.csv", tmp_path / "data", cost_model]:
        assert "would change" in expect_error(
            *build_score_arguments(tmp_path / "data" / "*.csv", output, "--overwrite")
        )
    assert "did not write" in expect_error(
        *build_score_arguments(
            write_csv(make_table(), tmp_path / "other.csv"), tmp_path / "data", "--overwrite"
        )
    )


def test_a_failed_write_leaves_the_old_output(spark, build_score_arguments, tmp_path_factory, tmp_path):
    source = write_csv(make_table(), tmp_path_factory.mktemp("input") / "in.csv")
    (output := tmp_path / "out.csv").write_text("old")
    result = run_command(
        *build_score_arguments(source, output, "--overwrite", "--write-option", "quote=too long")
    )
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "old")]


@pytest.mark.parametrize(
    ("table", "output", "expected_text"),
    [
        (make_table().drop(columns="mass"), "out.csv", "has no column 'mass'"),
        (make_table().assign(mass="heavy"), "out.csv", "'mass' of"),
        (make_table().assign(Prediction=0), "out.csv", "--prediction-col"),
        (make_table(), "out.xlsx", "--output-format"),
        (make_table(), "out.csv.lz4", "can be compressed as .gz"),
    ],
    ids=[
        "a missing column",
        "a non-numeric value",
        "an existing column name",
        "an unknown suffix",
        "an unsupported codec",
    ],
)
def test_invalid_input_prints_an_error_and_writes_nothing(
    build_score_arguments, tmp_path, table, output, expected_text
):
    assert expected_text in expect_error(
        *build_score_arguments(write_csv(table, tmp_path / "in.csv"), tmp_path / output)
    )
    assert not (tmp_path / output).exists()


def test_missing_or_corrupt_model_prints_an_error(cost_model, tmp_path):
    arguments = ["score", "--model", tmp_path / "model", "--input", "in.csv", "--output", "out.csv"]
    assert "There is no model" in expect_error(*arguments)
    shutil.copytree(cost_model, tmp_path / "model", ignore=shutil.ignore_patterns("1_*"))
    assert "cannot be read" in run_command(*arguments).err


def test_a_missing_input_or_another_pipeline_prints_an_error(build_score_arguments, tmp_path):
    assert "does not exist. For a table" in expect_error(
        *build_score_arguments(tmp_path / "absent", "out.csv")
    )
    assert "contains no data files" in expect_error(*build_score_arguments(tmp_path, "out.csv"))
    arguments = build_score_arguments("in.csv", "out.csv", model=SAVED_DIRECTORY / "wide-pipeline")
    assert "s2spark train did not write" in expect_error(*arguments)


def test_several_labels_get_the_columns_of_their_own_models(multi_domain_model, tmp_path):
    shutil.copytree(multi_domain_model, tmp_path / "model")
    for index, class_name in [(1, "tuning.MultiOutputSearchModel"), (2, "table.MultiOutputDecoder")]:
        (file,) = tmp_path.glob(f"model/stages/{index}_*/metadata/part-*")
        stage = json.loads(file.read_text())
        state = {
            "labels": ["oil", "starch"],
            "models": [{"$type": "stage", **stage}] * 2,
            "classes": [[], []],
        }
        file.write_text(
            json.dumps(stage | {"class": f"s2spark.{class_name}", "paramMap": {}, "state": state})
        )
    (tmp_path / "rows.csv").write_text("a,b,colour\n0.1,0.4,red\n,0.6,blue\n50,0,red\n,,red\n")
    options = [
        "--input",
        tmp_path / "rows.csv",
        "--interval",
        0.8,
        "--novelty-col",
        "n",
        "--contributions",
        1,
    ]
    expect_success("score", "--model", multi_domain_model, "--output", tmp_path / "one.csv", *options)
    arguments = ["score", "--model", tmp_path / "model", *options, "--output"]
    stdout = expect_success(*arguments, tmp_path / "two.csv")
    assert "No prediction for 1 row" in stdout and "'oil_n' or 'starch_n' is above 1" in stdout
    single_label, multi_label = (pd.read_csv(tmp_path / name).iloc[:, 3:] for name in ("one.csv", "two.csv"))
    expected = pd.concat([single_label.add_prefix("oil_"), single_label.add_prefix("starch_")], axis=1)
    pd.testing.assert_frame_equal(multi_label, expected)
    assert "only to classification" in expect_error(*arguments, tmp_path / "three.csv", "--threshold", 0.3)
