"""The commands give the same result for a laboratory or spreadsheet export as for the clean table."""

import re

import numpy as np
import pandas as pd
import pytest
from cli_helpers import FIXED_PARAMS, expect_error, expect_success, make_table, run_command, write_csv
from pyspark.ml import PipelineModel

pytestmark = pytest.mark.usefixtures("spark")

FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}


def load_stages(path):
    return PipelineModel.load(str(path)).stages


@pytest.mark.slow
def test_spreadsheet_export_gives_the_same_model_and_predictions_as_the_clean_table(spark, tmp_path):
    rng = np.random.default_rng(0)
    clean = (
        make_table(48)
        .drop(columns="id")
        .assign(price=rng.normal(10, 2, 48).round(1), depth=rng.random(48).round(2))
    )
    clean["cost"] = (clean["cost"] + clean["price"] + rng.normal(size=48)).round().where(clean.index < 40)
    is_odd = clean.index % 2 == 1
    export = clean.assign(
        cost=clean["cost"].map("{:.0f} ppm".format, na_action="ignore"),
        price=clean["price"].map("{} CHF".format),
        mass=clean["mass"].map("{:,}".format),
        width=clean["width"].astype(str).mask(is_odd, lambda texts: texts.str.translate(FULL_WIDTH)),
        site=clean["site"].mask(clean.index % 5 == 0, clean["site"].str.translate(FULL_WIDTH)),
        month=[f"2024-{month:02d}-01" for month in rng.integers(1, 13, 48)],
        sample_date=rng.integers(45_000, 45_300, 48),
        oil=clean["cost"] / 7,
    ).iloc[:, ::-1]
    type_row, blank_row = pd.DataFrame([dict.fromkeys(export, "float")]), pd.DataFrame([{"site": "north"}])
    paths = {
        "clean": write_csv(clean, tmp_path / "clean.csv"),
        "export": write_csv(pd.concat([type_row, export, blank_row]), tmp_path / "export.csv"),
    }
    stdout = {
        name: expect_success(
            "train", "--input", path, "--label", "cost", "--model", tmp_path / name, *FIXED_PARAMS
        )
        for name, path in paths.items()
    }
    for message in [
        "row of units or types",
        "'month', 'sample_date': a date",
        "'oil': empty in all 8 target rows",
        "Ignored 1 row",
    ]:
        assert message in stdout["export"]
    summaries = [text[text.index("features:") : text.index("Saved")] for text in stdout.values()]
    assert summaries[0] == summaries[1]

    expected = PipelineModel.load(str(tmp_path / "clean")).transform(spark.createDataFrame(clean[:4]))
    expected = pytest.approx([row.prediction for row in expected.collect()])
    raw = PipelineModel.load(str(tmp_path / "export")).transform(spark.createDataFrame(export[:4]))
    assert [row.prediction for row in raw.collect()] == expected

    european = clean[:4].assign(
        mass=[
            f"{value:,}".replace(",", separator).replace(".", ",").replace("_", ".")
            for value, separator in zip(clean["mass"], "_ _ ", strict=False)
        ],
        price=clean["price"][:4].map("{} CHF".format).str.replace(".", ","),
    )
    score_arguments = [
        "score",
        "--model",
        tmp_path / "export",
        "--output",
        tmp_path / "out.csv",
        "--overwrite",
        "--input",
    ]
    expect_success(*score_arguments, write_csv(european, tmp_path / "new.csv", sep=";", decimal=","))
    scored = pd.read_csv(tmp_path / "out.csv", sep=";", decimal=",")
    assert scored["prediction"].tolist() == expected
    assert scored[["mass", "price"]].to_numpy().tolist() == european[["mass", "price"]].to_numpy().tolist()
    european.assign(price="3.5 EUR").to_parquet(tmp_path / "new.parquet")
    assert re.search(
        "'price'.* the unit 'EUR'.* 'CHF'", expect_error(*score_arguments, tmp_path / "new.parquet")
    )


@pytest.mark.slow
def test_special_names_and_values_round_trip_through_train_suggest_and_adapt(tmp_path):
    label, domain, group = "${env:HOME}", "${domain}", "${sample}"
    table = make_table(60).rename(columns={"cost": label, "width": "${q1}", "mass": "=mass", "id": group})
    table = table.assign(**{domain: ["lab"] * 40 + ["@home", "+ve"] * 10, "site": ["-ve", "+ve", "+ve"] * 20})
    labels = table.set_index(group)[label]
    table["patient"] = [f"Patient {index}" for index in range(60)]
    table["vial"] = [f"Vial {index}" for index in range(60)]
    table.loc[40:, label], table.loc[44, "${q1}"] = None, 50
    path, model, report = (
        write_csv(table, tmp_path / "rows.csv"),
        tmp_path / "model",
        tmp_path / "report.html",
    )
    roles = ["--label", label, "--domain", domain, "--group", group, "--exclude", "vial"]
    expect_success(
        "train",
        "--input",
        path,
        *roles,
        "--model",
        model,
        "--report",
        report,
        "--report-columns",
        "vial",
        *FIXED_PARAMS,
    )
    page = report.read_text(encoding="utf-8")
    assert "rows.csv 45 @home Vial 44" in " ".join(re.sub("<.*?>", " ", page).split())
    assert "patient" not in page.lower() and ">0044<" not in page

    sheet_path = tmp_path / "sheet.csv"
    expect_success(
        "suggest", "--model", model, "--input", path, "--output", sheet_path, "-n", 2, "--per-domain"
    )
    sheet = pd.read_csv(sheet_path, dtype=str)
    assert list(sheet) == [name.replace("=", "'=") for name in table]
    assert sorted(sheet[domain]) == ["'+ve", "'+ve", "'@home", "'@home"]
    write_csv(sheet.assign(**{label: sheet[group].map(labels)}), sheet_path)
    target = write_csv(table[40:], tmp_path / "target.csv")
    expect_success(
        "adapt",
        "--model",
        model,
        "--input",
        target,
        "--validation",
        sheet_path,
        "--output",
        tmp_path / "next",
    )
    adapted = load_stages(tmp_path / "next")[1]
    assert {row.domain: row.numLabeled for row in adapted.domains.collect()} == {
        "lab": 40,
        "@home": 2,
        "+ve": 2,
    }
    assert adapted.getGroupCol() == group


def test_check_reports_a_feature_that_is_empty_in_every_row(trained_directory, tmp_path):
    path = write_csv(make_table().drop(columns="cost").assign(mass=None), tmp_path / "new.csv")
    assert run_command("check", "--model", trained_directory / "model", "--input", path).status == 3
