"""Predictions computed from the exported coefficients equal those of `predict`."""

import io

import numpy as np
import pandas as pd
import pytest
from export_cases import CASES, SPECIAL_TEXTS, make_spectrum_case
from scipy import special, stats

from s2spark import InputError
from s2spark.export.coefficients import describe_coefficients, write_coefficients
from s2spark.table.formulas import unescape_text


def export_text(model, **options):
    file = io.StringIO(newline="")
    write_coefficients(model, file, **options)
    return file.getvalue()


def read_coefficients(model):
    table = pd.read_csv(io.StringIO(export_text(model)), dtype=str, keep_default_na=False)
    return table.apply(lambda column: column.map(unescape_text))


def compute_row_margins(table, row):
    """Return the linear predictor of each class for `row`, by the rules in docs/exports.md."""
    margins = []
    for _, terms in table[table["domain"] == row.get("instrument", "")].groupby("class", sort=False):
        snv_columns = terms["column"][terms["term"] == "snv"].tolist()
        normalized = dict(
            zip(snv_columns, stats.zscore([row[name] for name in snv_columns] or [0, 1]), strict=False)
        )
        values = []
        for term in terms.itertuples():
            value = row.get(term.column)
            if term.term == "intercept":
                values.append(1)
            elif term.term == "category":
                is_known = value in terms["category"][terms["column"] == term.column].tolist()
                values.append(value == term.category if is_known else float(term.imputed_value))
            elif term.term == "numeric":
                values.append(float(term.imputed_value) if pd.isna(value) else value)
            else:
                values.append(np.log(value) if term.term == "log" else normalized[term.column])
        margins.append(terms["coefficient"].astype(float) @ np.array(values, float))
    return margins


def compute_margins(table, rows):
    return np.array([compute_row_margins(table, row) for row in rows.to_dict("records")])


@pytest.mark.parametrize("steps", [(), ("savgol",), ("snv",), ("snv", "savgol")], ids="-".join)
def test_preprocessing_is_folded_into_each_domain(steps):
    model, rows = make_spectrum_case(steps)
    # Rows 6 to 11 have no missing spectrum values.
    rows = rows[6:12].assign(instrument=rows["instrument"].astype(int).astype(str))
    table = read_coefficients(model)

    np.testing.assert_allclose(
        compute_margins(table, rows)[:, 0], model.predict(rows)["prediction"], rtol=1e-9
    )
    assert set(table["imputed_value"][table["column"].str.startswith("nm")]) == {""}
    assert ("STDEV.P" in " ".join(describe_coefficients(model))) == ("snv" in steps)


def test_table_has_terms_for_each_class_and_escapes_text():
    model, rows = CASES["special-text"]()
    rows = rows.iloc[[5, 7]].assign(i=1.0, grade="2")
    table = read_coefficients(model)

    expected = model.predict(rows)[[f"probability_{name}" for name in SPECIAL_TEXTS[:3]]]
    np.testing.assert_allclose(special.softmax(compute_margins(table, rows), axis=1), expected, rtol=1e-9)
    assert set(table["link"]) == {"softmax"}
    assert all(set(SPECIAL_TEXTS) <= set(table[name]) for name in ("domain", "column", "category"))
    assert ",=1+1" not in export_text(model) and ",'=1+1," in export_text(model)
    assert "are 0.2, 0.5, 0.3." in describe_coefficients(model)[-1]


def test_two_classes_have_the_log_odds_of_the_second():
    model, rows = CASES["binary"]()
    rows, table = rows[4:6], read_coefficients(model)
    assert set(table["class"]) == {"True"}
    probabilities = special.expit(compute_margins(table, rows)[:, 0])
    np.testing.assert_allclose(probabilities, model.predict(rows)["probability"], rtol=1e-9)


def test_exposure_is_a_logarithmic_term():
    model, rows = CASES["poisson"]()
    rows = rows[:3].assign(b=[1.5, np.nan, 2.0])
    margins = compute_margins(read_coefficients(model), rows)[:, 0]
    np.testing.assert_allclose(np.exp(margins), model.predict(rows)["prediction"], rtol=1e-9)


def test_assembled_columns_and_array_elements_are_named():
    model, rows = CASES["assembler"]()
    probabilities = special.expit(compute_margins(read_coefficients(model), rows[1:4])[:, 0])
    np.testing.assert_allclose(
        probabilities, np.stack(model.predict(rows[1:4])["probability"])[:, 1], rtol=1e-9
    )

    model, rows = CASES["array"]()
    elements = pd.DataFrame(rows["values"][1:4].tolist(), index=[1, 2, 3]).rename(columns="values[{}]".format)
    margins = compute_margins(read_coefficients(model), rows[1:4].join(elements))[:, 0]
    np.testing.assert_allclose(np.exp(margins), model.predict(rows[1:4])["prediction"], rtol=1e-9)


def test_table_has_terms_for_each_label():
    model, rows = CASES["multi-label"]()
    rows, table = rows[:4], read_coefficients(model)
    expected = model.predict(rows)

    oil = compute_margins(table[table["label"] == "oil"], rows.rename(columns={"colour": "instrument"}))
    np.testing.assert_allclose(oil[:, 0], expected["oil_prediction"], rtol=1e-9)
    grade = special.softmax(compute_margins(table[table["label"] == "grade"], rows), axis=1)
    np.testing.assert_allclose(grade, expected.filter(like="grade_probability_"), rtol=1e-9)


def test_decimal_comma_changes_only_the_numbers():
    model, _ = CASES["assembler"]()
    actual = pd.read_csv(io.StringIO(export_text(model, separator=";", decimal=",")), sep=";", decimal=",")
    pd.testing.assert_frame_equal(actual, pd.read_csv(io.StringIO(export_text(model))))


def test_snv_after_a_filter_is_rejected_before_any_output():
    file = io.StringIO()
    with pytest.raises(InputError, match="applies SavitzkyGolay, then StandardNormalVariate"):
        write_coefficients(CASES["savgol-snv"]()[0], file)
    assert file.getvalue() == ""
