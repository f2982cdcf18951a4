"""`--preprocess`, and how `score` reports novel and invalid rows."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import FIXED_PARAMS, expect_error, expect_success, make_table, run_command, write_csv
from pyspark.ml import PipelineModel
from scipy.signal import savgol_filter
from scipy.stats import zscore

from s2spark.datasets import simulate_spectra

pytestmark = pytest.mark.usefixtures("spark")


@pytest.mark.slow
def test_spectrum_columns_are_detected_and_preprocessed_in_wavelength_order(tmp_path):
    table = simulate_spectra(labeled=30, unlabeled=10, wavelengths=15).drop(columns=["instrument", "truth"])
    wavelengths, rng = list(table.columns[1:]), np.random.default_rng(0)
    table = table.assign(t1=rng.normal(size=40))
    table = table[rng.permutation(table.columns)]
    table.loc[[0, 39], wavelengths] = 0.5
    path, model = write_csv(table, tmp_path / "rows.csv"), tmp_path / "model"
    steps = ["--preprocess", "snv,savgol:5:2:1"]
    stdout = expect_success(
        "train", "--input", path, "--label", "label", "--model", model, *steps, *FIXED_PARAMS
    )
    assert (
        "15 columns from 'nm1100' to 'nm2500'. Not part of it, unless --spectrum names them: 't1'" in stdout
    )
    assert "Left out 1 labeled row whose spectrum is flat" in stdout

    scaled = table.assign(**100 * table[wavelengths])
    new_path = write_csv(scaled, tmp_path / "new.csv")
    stdout = expect_success("score", "--model", model, "--input", new_path, "--output", tmp_path / "out.csv")
    assert "No prediction for 2 rows" in stdout
    encoder, _, _, search, _ = PipelineModel.load(str(model)).stages
    valid = table[1:39].copy()
    valid[wavelengths] = savgol_filter(zscore(valid[wavelengths].to_numpy(), axis=1), 5, 2, 1)
    expected = (
        valid[encoder.featureNames] @ search.bestModel.coefficients.toArray() + search.bestModel.intercept
    )
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["prediction"], [np.nan, *expected, np.nan])

    coefficients = search.coefficientTable.toPandas().set_index("feature")
    preprocessed = valid.rename(columns={name: f"derivative1(snv({name}))" for name in wavelengths})
    predictions = (
        preprocessed[coefficients.index] @ coefficients["coefficient"] + coefficients["intercept"].iloc[0]
    )
    np.testing.assert_allclose(predictions, expected)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["--preprocess", "msc"], "takes snv, savgol"),
        (["--preprocess", "savgol:4"], "window must be odd"),
        (["--preprocess", "savgol:5:1:2"], "derivative <= order"),
        (["--preprocess", "snv"], "Name them with --spectrum"),
        (["--spectrum", "width"], "for --preprocess"),
    ],
)
def test_invalid_preprocess_options_print_an_error(trained_directory, tmp_path, options, expected_text):
    files = ["--input", trained_directory / "labeled.csv", "--model", tmp_path / "model"]
    assert expected_text in expect_error("train", *files, "--label", "cost", *options)


@pytest.mark.slow
def test_sentinel_unseen_in_training_gets_no_prediction(trained_directory, tmp_path):
    # The value 999 is within the plausible range of `mass`.
    table = make_table(3).assign(width=[-999, 5, 5], mass=[2000, 2000, 999], site="north")
    output_path = tmp_path / "out.csv"
    score_arguments = [
        "score",
        "--model",
        trained_directory / "model",
        "--input",
        write_csv(table, tmp_path / "in.csv"),
        "--output",
        output_path,
    ]

    def collect_predictions(*options):
        stdout = expect_success(*score_arguments, "--overwrite", *options)
        assert ("-999 in 'width'" in stdout) == ("No prediction for 1 row" in stdout) == (not options)
        return pd.read_csv(output_path)["prediction"].tolist()

    assert collect_predictions() == pytest.approx([np.nan, 31, 20.99], abs=0.01, nan_ok=True)
    assert collect_predictions("--missing=-999")[0] == pytest.approx(31.5, abs=0.5)
    assert collect_predictions("--numeric", "WIDTH")[0] == pytest.approx(-1977, abs=1)


@pytest.mark.slow
def test_numeric_domain_column_is_suggested_and_warnings_name_cli_options(tmp_path):
    table = make_table().assign(rig=[7] * 20 + [12] * 20, doors=[2, 4] * 20)
    train_arguments = [
        "train",
        "--label",
        "cost",
        "--model",
        tmp_path / "model",
        "--overwrite",
        *FIXED_PARAMS,
        "--input",
    ]
    mixed = table.assign(cost=table["cost"][:20])
    assert "'rig' may identify instruments" in expect_success(
        *train_arguments, write_csv(mixed, tmp_path / "mixed.csv")
    )
    result = run_command(*train_arguments, write_csv(table, tmp_path / "labeled.csv"), "--param=gamma1=1")
    assert "needs --unlabeled" in result.err and "handleInvalid" not in result.err
    assert (result.out + result.err).count("no unlabeled rows") == 1


@pytest.mark.slow
def test_novelty_flags_each_corruption_and_intervals_cover_the_valid_rows(spark, tmp_path):
    table = simulate_spectra(labeled=260, unlabeled=0, wavelengths=30).drop(columns=["instrument", "truth"])
    wavelengths = list(table.columns[1:])
    table["crop"] = ["wheat", "rye"] * 130
    # The training rows have missing values in the same columns.
    table.loc[::10, wavelengths[:4]] = np.nan
    model = tmp_path / "model"
    expect_success(
        "train", "--input", write_csv(table[:100], tmp_path / "old.csv"), "--label", "label", "--model", model
    )

    valid_row = table[wavelengths].iloc[101].to_numpy()
    is_odd = np.arange(30) % 2 == 1
    corrupt = [
        100 * valid_row,
        0 * valid_row,
        np.nan * valid_row,
        np.where(is_odd, np.nan, valid_row),
        valid_row[::-1],
    ]
    corrupt += [valid_row + (np.arange(30) == 7), np.where(np.arange(30) == 7, -999, valid_row), valid_row]
    novel = pd.DataFrame(corrupt, columns=wavelengths).assign(crop=["rye"] * 7 + ["oats"])
    score_arguments = [
        "score",
        "--model",
        model,
        "--input",
        write_csv(pd.concat([novel, table[100:]]), tmp_path / "new.csv"),
    ]
    options = ["--interval", "0.9", "--novelty-col", "how.odd"]
    stdout = expect_success(*score_arguments, *options, "--output", tmp_path / "out.csv")

    scored = pd.read_csv(tmp_path / "out.csv")
    flagged, clean = scored["how.odd"] > 1, scored[8:]
    assert list(scored)[-4:] == ["prediction", "prediction_lower", "prediction_upper", "how.odd"]
    assert flagged[:8].all() and flagged[8:].mean() <= 0.03
    assert 0.8 < clean["label"].between(clean["prediction_lower"], clean["prediction_upper"]).mean() < 0.99
    for text in [stdout, expect_success(*score_arguments, *options, "--output", "table:cli_flagged")]:
        assert f"Flagged {flagged.sum()} of 168 rows" in text
    assert "missing values that cannot be imputed" in expect_success(
        *score_arguments, "--output", tmp_path / "plain.csv"
    )
    default_predictions = pd.read_csv(tmp_path / "plain.csv")["prediction"]
    assert np.isnan(default_predictions[3]) and default_predictions[8:].notna().all()
    assert "--novelty-col" in expect_error(
        *score_arguments, "--novelty-col", "Prediction", "--output", tmp_path / "no.csv"
    )


@pytest.mark.slow
def test_missing_values_are_interpolated_in_a_spectrum_and_mean_imputed_elsewhere(spark, tmp_path):
    rng, model = np.random.default_rng(0), tmp_path / "model"
    concentrations, wavelengths = rng.normal(size=(60, 3)), np.linspace(0, 1, 40)
    table = (
        pd.DataFrame(concentrations @ [wavelengths**0, wavelengths, wavelengths**2])
        .add_prefix("nm")
        .assign(cost=concentrations[:, 2])
    )
    incomplete = table.mask(np.eye(*table.shape, dtype=bool) & (table.columns != "cost"))[:38]
    train_arguments = ["train", "--label", "cost", "--model", model, "--overwrite", "--input"]
    assert "by interpolating the spectrum" in expect_success(
        *train_arguments, write_csv(pd.concat([incomplete[1:], table[38:]]), tmp_path / "a.csv")
    )
    scored = PipelineModel.load(str(model)).transform(
        spark.read.csv(str(write_csv(incomplete[1:], tmp_path / "b.csv")), header=True)
    )
    assert [row.prediction for row in scored.collect()] == pytest.approx(concentrations[1:38, 2], abs=0.05)
    unrelated = incomplete + rng.normal(size=incomplete.shape)
    assert "with the training mean" in expect_success(
        *train_arguments, write_csv(unrelated, tmp_path / "c.csv"), *FIXED_PARAMS
    )
