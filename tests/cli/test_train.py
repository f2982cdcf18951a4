"""`s2spark train`."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from cli_helpers import FIXED_PARAMS, expect_error, expect_success, make_table, write_csv
from pyspark.ml import PipelineModel
from pyspark.ml.linalg import Vectors

pytestmark = pytest.mark.usefixtures("spark")


@pytest.fixture
def build_train_arguments(tmp_path):
    """A function that returns the arguments of `s2spark train` for a table or a path."""

    def build_arguments(table, *options):
        path = write_csv(table, tmp_path / "labeled.csv") if isinstance(table, pd.DataFrame) else table
        return [
            "train",
            "--input",
            path,
            "--label",
            "cost",
            "--model",
            tmp_path / "model",
            *FIXED_PARAMS,
            *options,
        ]

    return build_arguments


@pytest.mark.portability
def test_output_reports_the_role_of_each_column(trained_directory):
    stdout = (trained_directory / "stdout.txt").read_text(encoding="utf-8")
    assert "5 features: numeric 'mass', 'width'; categorical 'site'." in stdout
    assert "Left out 'id': an id" in stdout
    assert "Left out 'note': too many distinct values" in stdout
    assert "Left out 'origin': the same text" in stdout
    assert "Imputed 3 missing values" in stdout
    assert "Ignored 20 labels" in stdout and "--validation" in stdout
    # Rows with an empty or NA label count as unlabeled.
    assert "38 labeled rows and 22 unlabeled" in stdout


@pytest.mark.portability
def test_the_saved_pipeline_scores_a_raw_frame(spark, trained_directory):
    pipeline = PipelineModel.load(str(trained_directory / "model"))
    frame = spark.createDataFrame([("north", 2000, 5.0), ("north", 2000, None)], ["site", "mass", "width"])
    complete, imputed = pipeline.transform(frame).collect()

    mean_width = pd.concat([make_table()["width"], make_table(20, seed=1)["width"][3:] + 1]).mean()
    assert complete.asDict() == {
        "site": "north",
        "mass": 2000,
        "width": 5,
        "prediction": pytest.approx(31, abs=0.01),
    }
    assert imputed.prediction == pytest.approx(21 + 2 * mean_width, abs=0.01)


@pytest.mark.parametrize(
    ("table", "options", "expected_texts"),
    [
        (make_table().assign(cost=""), [], ["'cost' is empty in every row"]),
        (make_table(), ["--exposure", "width", "--task", "regression"], ["--task count"]),
        (make_table(), ["--balance", "--task", "count"], ["--task classification"]),
        (make_table(), ["--param", "gama1=0"], ["no setting 'gama1'", "gamma1"]),
        (make_table(), ["--param", "gamma1=0,5"], ["gamma1 cannot be '0,5'"]),
        (make_table(), ["--selector", "validation"], ["--validation"]),
        ("nowhere.csv", [], ["'nowhere.csv' does not exist"]),
        ("table:nowhere", [], ["'table:nowhere' does not exist"]),
        ("book.xls", [], ["CSV, .xlsx or Parquet"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) and value else "",
)
def test_invalid_input_prints_an_error_and_saves_no_model(
    build_train_arguments, tmp_path, table, options, expected_texts
):
    message = expect_error(*build_train_arguments(table, *options))
    assert all(text in message for text in expected_texts), message
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
def test_id_and_categorical_columns_are_inferred_from_their_values(spark, build_train_arguments, tmp_path):
    rng, rows = np.random.default_rng(0), np.arange(60)
    samples, postcodes = rows // 3, rng.choice(["01001", "02134", "90210"], 60)
    table = pd.DataFrame(
        {
            "rownames": np.sort(rng.choice(100, 60, replace=False)),
            "sample_no": rng.permutation(60) + 500,
            "account": [f"9{value:031d}" for value in rng.integers(10**17, size=60)],
            "specimen": [f"S-{sample}" for sample in samples],
            "vial": samples + 1,
            "postcode": postcodes,
            "age": [f"{age:02d}" for age in rng.integers(1, 30, 60)],
            "area": np.sort(rng.choice(5000, 60, replace=False)),
            "1100": rng.normal(size=60),
            "cost": samples**2,
        }
    )
    target = table.drop(columns="cost").rename(columns={"1100": "1100.0"}).assign(postcode="00501")
    options = [
        "--unlabeled",
        write_csv(target, tmp_path / "target.csv"),
        "--report",
        tmp_path / "report.html",
    ]
    stdout = expect_success(*build_train_arguments(table, "--numeric", "age", *options))

    encoder = PipelineModel.load(str(tmp_path / "model")).stages[0]
    assert encoder.featureNames == [
        "1100",
        "age",
        "area",
        "postcode=01001",
        "postcode=02134",
        "postcode=90210",
    ]
    assert "Left out 'account', 'rownames', 'sample_no': an id" in stdout
    assert "Left out 'specimen', 'vial': an id of samples" in stdout
    assert "same 'specimen' share a fold" in stdout and "integers are treated as continuous" in stdout
    for text in [stdout, (tmp_path / "report.html").read_text(encoding="utf-8")]:
        assert "60 of the 60 target rows have a category that no labeled row has" in text

    resaved = spark.createDataFrame([(1, 2, 3, 2134)], ["age", "area", "1100,00", "postcode"])
    assert encoder.transform(resaved).first().s2spark_features == [3, 1, 2, 0, 1, 0]


@pytest.mark.slow
def test_group_column_defines_the_folds_and_is_not_a_feature(build_train_arguments, tmp_path):
    # The two days have opposite slopes, so the held-out MSE is 4 times the MSE of predicting the mean.
    x = np.linspace(-1, 1, 40)
    table = pd.DataFrame(
        {"x": x, "day": [date(2024, 1, 1), date(2024, 1, 2)] * 20, "cost": x * ([1, -1] * 20)}
    )
    table["z"] = np.cos(9 * x)
    table.to_parquet(tmp_path / "days.parquet")
    target = write_csv(table[["x", "z"]], tmp_path / "target.csv")
    expect_success(
        *build_train_arguments(
            tmp_path / "days.parquet", "--group", "Day", "--unlabeled", target, "--selector", "cv"
        )
    )
    encoder, search, _ = PipelineModel.load(str(tmp_path / "model")).stages
    assert encoder.featureNames == ["x", "z"]
    assert search.results.first().cvLoss == pytest.approx(4 * np.mean(x**2) / 2, rel=0.05)


def test_missing_label_marker_does_not_apply_to_features(build_train_arguments, tmp_path):
    table = make_table().assign(cost=[0, 1, -1, 1] * 10, sign=[-1, 1] * 20, side=["up", "up."] * 20)
    # The sentinel-like values in `depth` and `speed` must be accepted as valid feature values.
    table = table.assign(depth=[-999, 3, 1, 2, 2] * 8, speed=[70.5, 99, 80, 90, 85] * 8)
    stdout = expect_success(*build_train_arguments(table, "--missing", "cost=-1", "--numeric", "depth"))
    assert "as 0 or 1" in stdout and "30 labeled rows and 10 unlabeled" in stdout
    assert "Completed" not in stdout
    assert "'up', 'up.' are different categories" in stdout


def test_numeric_option_keeps_a_label_that_resembles_a_sentinel(build_train_arguments):
    stdout = expect_success(
        *build_train_arguments(make_table().assign(cost=[1, 2, 999, 3] * 10), "--numeric", "Cost")
    )
    assert "40 labeled rows" in stdout


@pytest.mark.slow
def test_rows_equal_to_a_numeric_header_are_scored(build_train_arguments, tmp_path):
    table = pd.DataFrame({"0": [0, 1, 0, 1] * 3, "1": [1, 0, 0, 1] * 3})
    expect_success(*build_train_arguments(table.assign(cost=table["0"] + 2.5 * table["1"])))
    new_data, output_path = write_csv(table, tmp_path / "new.csv"), tmp_path / "out.csv"
    expect_success("score", "--model", tmp_path / "model", "--input", new_data, "--output", output_path)
    assert pd.read_csv(output_path)["prediction"].tolist() == pytest.approx([2.5, 1, 0, 3.5] * 3, abs=0.01)


@pytest.mark.portability
def test_string_labels_are_predicted_as_strings(build_train_arguments, tmp_path):
    table = make_table().assign(cost=lambda table: (table["mass"] > 2500).map({True: "yes", False: "no"}))
    table.loc[[0, 1], "cost"] = ["", table["cost"][1].upper()]
    assert "as 'no' or 'yes'" in expect_success(
        *build_train_arguments(table, "--features", "ma*", "--param", "lambda2=0.001")
    )

    new_data = write_csv(pd.DataFrame({"mass": [1000, 4000]}), tmp_path / "new.csv")
    output_path = tmp_path / "out.csv"
    model = (tmp_path / "model").rename(tmp_path / "model [2]")
    expect_success(
        "score", "--model", model, "--input", new_data, "--output", output_path, "--probability-col", "p"
    )
    assert pd.read_csv(output_path)["prediction"].tolist() == ["no", "yes"]
    assert pd.read_csv(output_path)["p"].round(1).tolist() == [0, 1]


@pytest.mark.slow
def test_predicted_counts_are_proportional_to_the_exposure(spark, build_train_arguments, tmp_path):
    table = pd.DataFrame({"site": ["a", "b"] * 10, "years": np.arange(1, 21) / 2})
    table["cost"] = table["years"] * table["site"].map({"a": 2, "b": 6})
    target = write_csv(table[["site"]], tmp_path / "target.csv")
    assert "Poisson regression of 'cost' per 'years'" in expect_success(
        *build_train_arguments(table, "--exposure", "years", "--unlabeled", target)
    )

    new_data, output_path = pd.DataFrame({"site": [*"aba"], "years": [100, 0.5, None]}), tmp_path / "out.csv"
    score_arguments = ["score", "--model", tmp_path / "model", "--output", output_path, "--input"]
    assert "no column 'years'" in expect_error(*score_arguments, target)
    assert "must be above 0" in expect_error(
        *score_arguments, write_csv(new_data.fillna(-1), tmp_path / "new.csv")
    )
    assert "No prediction for 1 row" in expect_success(
        *score_arguments, write_csv(new_data, tmp_path / "new.csv", sep=";", decimal=",")
    )
    scored = pd.read_csv(output_path, sep=";", decimal=",")
    assert list(scored) == ["site", "years", "prediction"]
    assert scored["prediction"].tolist() == pytest.approx([200, 3, np.nan], rel=1e-3, nan_ok=True)

    with pytest.raises(Exception, match="holds '0', but an exposure"):
        PipelineModel.load(str(tmp_path / "model")).transform(
            spark.createDataFrame([("a", 0)], list(new_data))
        ).collect()


@pytest.mark.slow
def test_multiclass_probabilities_reflect_weights_and_balancing(build_train_arguments, tmp_path):
    # The class weights are (1, 2, 12) for site a and (3, 2, 4) for site b, so the class totals are (4, 4, 16).
    table = pd.DataFrame(
        {"site": [*"aaabbb"], "cost": ["high", "low", "mid.1"] * 2, "times": [1, 2, 12, 3, 2, 4]}
    )
    assert "as 'high', 'low' or 'mid.1'" in expect_success(
        *build_train_arguments(pd.concat([table] * 12), "--weight", "times", "--balance")
    )

    new_data, output_path = (
        write_csv(pd.DataFrame({"site": [*"ab"]}), tmp_path / "new.csv"),
        tmp_path / "out.csv",
    )
    expect_success(
        "score",
        "--model",
        tmp_path / "model",
        "--input",
        new_data,
        "--output",
        output_path,
        "--probability-col",
        "p",
    )
    scored = pd.read_csv(output_path)
    assert scored["prediction"].tolist() == ["mid.1", "high"]
    assert scored[["p_high", "p_low", "p_mid.1"]].to_numpy() == pytest.approx(
        np.array([[1, 2, 3], [3, 2, 1]]) / 6, abs=1e-3
    )


@pytest.mark.slow
def test_train_and_score_accept_catalog_tables_with_vectors_and_numeric_classes(
    spark, build_train_arguments, tmp_path
):
    rows = [(Vectors.sparse(3, {1: x}), 1 if x > 0 else -1) for x in range(-9, 10, 2)]
    spark.createDataFrame(rows, ["features", "cost"]).write.saveAsTable("cli_vectors")
    expect_success(*build_train_arguments("table:cli_vectors", "--param", "lambda2=0.001"))

    score_arguments = ["score", "--model", tmp_path / "model", "--input", "table:cli_vectors", "--output"]
    expect_success(*score_arguments, "table:cli_scored")
    scored = spark.table("cli_scored")
    assert scored.columns == ["features", "cost", "prediction"]
    assert all(row.prediction == row.cost for row in scored.collect())
    assert "--overwrite" in expect_error(*score_arguments, "table:cli_scored")
    assert "would change" in expect_error(*score_arguments, "table:default.CLI_vectors", "--overwrite")
    expect_success(*score_arguments, "table:cli_scored", "--overwrite", "--prediction-col", "estimate")
    assert spark.table("cli_scored").columns[-1] == "estimate"


@pytest.mark.slow
def test_validation_rows_shift_the_intercept_and_the_report_names_the_features(
    build_train_arguments, tmp_path
):
    validation = tmp_path / "validation.parquet"
    make_table(10, seed=2).assign(cost=lambda table: table["cost"] + 100).to_parquet(validation)
    report = tmp_path / "report.html"
    expect_success(*build_train_arguments(make_table(), "--validation", validation, "--report", report))

    assert PipelineModel.load(str(tmp_path / "model")).stages[1].bestModel.intercept == pytest.approx(
        100, abs=1
    )
    assert "site: north against" in report.read_text(encoding="utf-8")
    assert "--overwrite" in expect_error(*build_train_arguments(make_table()))
