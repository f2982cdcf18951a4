"""`score --threshold` and `score --contributions`."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import FIXED_PARAMS, expect_error, expect_success, make_table, write_csv
from numpy.testing import assert_allclose
from scipy import special

from s2spark.cli.arguments import parse_arguments
from s2spark.core.preprocessing import apply_snv
from s2spark.inference import ModelStep, load_model

pytestmark = pytest.mark.slow  # the classifier takes several seconds to train

CHANNELS = [f"nm{1100 + 2 * index}" for index in range(6)]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 6)).round(3), columns=CHANNELS)
    table["=grade"], table["site"] = rng.choice(list("abc"), 200), np.repeat(["east", "west"], 100)
    table.loc[100:, CHANNELS[0]] += 1
    log_odds = table[CHANNELS[1]] + 2 * (table["=grade"] == "a") - 2.5
    return table.assign(fault=np.where(log_odds > rng.logistic(size=200), "broken", "intact"))


@pytest.fixture(scope="module")
def classifier(spark, table, tmp_path_factory):
    """The directory of a classifier with domains, preprocessing and a category."""
    directory = tmp_path_factory.mktemp("classifier")
    source = write_csv(table, directory / "labeled.csv")
    options = ["--label", "fault", "--domain", "site", "--preprocess", "snv", *FIXED_PARAMS]
    options += ["--positive-class", "broken"]
    assert "The AUC is" in expect_success(
        "train", "--input", source, "--model", directory / "model", *options
    )
    return directory / "model"


def score_table(model, table, directory, *options):
    source, output = write_csv(table, directory / "in.csv"), directory / "out.csv"
    expect_success("score", "--model", model, "--input", source, "--output", output, "--overwrite", *options)
    return pd.read_csv(output, float_precision="round_trip")


def test_the_threshold_applies_to_the_positive_class(classifier, table, tmp_path):
    scored = score_table(classifier, table, tmp_path, "--threshold", 0.2, "--probability-col", "risk")
    assert (scored["prediction"] == "broken").equals(scored["risk"] > 0.2)
    assert scored["risk"].between(0.2, 0.5).sum() > 10
    mean_risks = scored.groupby("fault")["risk"].mean()
    assert mean_risks["broken"] > mean_risks["intact"]


def test_contributions_by_column_sum_to_the_centered_log_odds(classifier, table, tmp_path):
    scored = score_table(classifier, table, tmp_path, "--contributions", 2, "--probability-col", "risk")
    (step,) = load_model(classifier).find_steps(ModelStep)
    indicators = pd.get_dummies(table["=grade"])[[name[-1] for name in step.feature_names[6:]]]
    features = np.hstack([apply_snv(table[CHANNELS].to_numpy()), indicators])
    predictors = [step.domain_predictors[site] for site in table["site"]]
    terms = (features - features.mean(0)) * [predictor.coefficients[0] for predictor in predictors]
    by_column = np.column_stack([terms[:, :6], terms[:, 6:].sum(1)])
    names, order = np.array([*CHANNELS, "'=grade"]), np.argsort(-abs(by_column), axis=1)
    for rank in range(2):
        assert scored[f"prediction_feature_{rank + 1}"].tolist() == names[order[:, rank]].tolist()
        assert_allclose(scored[f"prediction_contribution_{rank + 1}"], by_column[table.index, order[:, rank]])
    mean_margins = [predictor(features.mean(0))[0] for predictor in predictors]
    total = scored.filter(like="prediction_contribution").sum(axis=1)
    assert_allclose(total, special.logit(scored["risk"]) - mean_margins, atol=1e-9)


@pytest.mark.spark3
def test_spark_writes_the_same_columns(classifier, table, tmp_path):
    rows = table[95:105].copy()
    rows.loc[95, CHANNELS] = 1.0  # a constant spectrum is not scored
    options = ["--contributions", 99, "--threshold", 0.2, "--novelty-col", "novelty"]
    local = score_table(classifier, rows, tmp_path, *options)
    assert local.filter(like="prediction").shape[1] == 1 + 2 * 7 + 1
    assert local.filter(like="prediction").isna().sum(axis=1).tolist() == [16] + [0] * 9
    pd.testing.assert_frame_equal(
        score_table(classifier, rows, tmp_path, *options, "--master", "local"), local
    )

    rows.to_parquet(tmp_path / "in.parquet", index=False)
    files = ["--input", tmp_path / "in.parquet", "--output", tmp_path / "out.parquet"]
    expect_success("score", "--model", classifier, *files, *options, "--master", "local")
    typed = pd.read_parquet(tmp_path / "out.parquet")
    assert_allclose(typed.filter(like="contribution"), local.filter(like="contribution"))
    assert (
        typed["prediction_feature_1"][1:].tolist()
        == local["prediction_feature_1"][1:].str.lstrip("'").tolist()
    )


def test_invalid_option_error_names_the_option(classifier, trained_directory, table, tmp_path, capsys):
    def build_arguments(model, rows):
        source = write_csv(rows, tmp_path / "in.csv")
        return ["score", "--model", model, "--input", source, "--output", tmp_path / "out.csv"]

    arguments = build_arguments(trained_directory / "model", make_table(3))
    assert "--threshold applies only to classification" in expect_error(*arguments, "--threshold", 0.2)
    arguments = build_arguments(classifier, table.assign(prediction_feature_1=1))
    assert "'prediction_feature_1'. Name the new one with" in expect_error(*arguments, "--contributions", 1)
    for option, value in [("--contributions", "0"), ("--threshold", "20")]:
        with pytest.raises(SystemExit):
            parse_arguments([*map(str, arguments), option, value])
        assert f"argument {option}: expected" in capsys.readouterr().err
