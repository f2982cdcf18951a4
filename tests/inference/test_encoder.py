"""The step that turns scalar columns into features. test_parity.py runs it as a Spark stage."""

import unicodedata
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from s2spark import InputError
from s2spark.inference import DecoderStep, EncoderStep, InferenceModel
from s2spark.table.parsing import Notation

SPECIAL_NAME = "a.b `c` é"
ENCODER = EncoderStep({"x": 1.5, SPECIAL_NAME: -2.0}, {"site": {"it's ${x}\\": 0.25, "São": 0.75}})


def encode_rows(step, records, names, column="features"):
    """Return the output `column` as lists, after checking that pandas and Arrow inputs give the same."""
    frame, model = pd.DataFrame(records, columns=names), InferenceModel((step,))
    from_pandas, from_arrow = (
        [None if value is None else np.asarray(value).tolist() for value in model.predict(data)[column]]
        for data in (frame, pa.Table.from_pandas(frame))
    )
    np.testing.assert_equal(from_pandas, from_arrow)
    return from_pandas


def test_missing_numeric_and_string_values_are_imputed_with_the_mean():
    numeric_rows = [(3, 0.5, "it's ${x}\\"), (None, float("nan"), None), (1, -999.0, "new")]
    string_rows = [("it's ${x}\\", "5e-1", " 3 "), ("", "NaN", None), ("new", " n/a", "1.0")]
    step = replace(ENCODER, notation=Notation(missing=("n/a", "nan", "-999")))
    expected = [[3, 0.5, 1, 0], [1.5, -2, 0.25, 0.75], [1, -2, 0.25, 0.75]]
    assert encode_rows(step, numeric_rows, ["x", SPECIAL_NAME, "site"]) == expected
    assert encode_rows(step, string_rows, ["SITE", SPECIAL_NAME.upper(), "X"]) == expected
    numbers, sites = [row[:2] for row in numeric_rows], [row[2] for row in numeric_rows]
    assert (
        np.stack(InferenceModel((step,)).predict(numbers, {"Site": sites})["features"]).tolist() == expected
    )


def test_an_object_column_may_mix_numbers_and_text():
    frame = pd.DataFrame({"x": [1, "2.5", None, "n/a"], SPECIAL_NAME: 0, "site": ["São", 3, None, 4.5]})
    assert [row[0] for row in InferenceModel((ENCODER,)).predict(frame)["features"]] == [1, 2.5, 1.5, 1.5]


def test_imputed_indices_cover_means_and_categories_but_not_interpolated_values():
    frequencies = {"site": {"a": 0.5, "b": 0.5}, "crop": {"oat": 0.2, "rye": 0.3, "wheat": 0.5}}
    step = EncoderStep(
        {"nm1": 0.0, "x": 0.0, "nm2": 0.0}, frequencies, spectrum=["nm1", "nm2"], novelty_col="novelty"
    )
    rows = [
        (1.0, 1.0, 1.0, "a", "rye"),
        (None, None, 1.0, "b", "rye"),
        (1.0, float("nan"), 1.0, "a", ""),
        (1.0, 1.0, None, "unknown", "oat"),
        (None, None, None, " ", None),
    ]
    names = ["nm1", "x", "nm2", "site", "crop"]
    assert encode_rows(step, rows, names, "s2spark_imputed") == [
        [],
        [1],
        [1, 5, 6, 7],
        [3, 4],
        [1, 3, 4, 5, 6, 7],
    ]
    assert encode_rows(replace(step, missing_count_threshold=4), rows, names, "novelty") == [
        0,
        0.5,
        0.5,
        2,
        np.inf,
    ]


def test_category_matching_ignores_case_whitespace_and_unicode_form():
    spellings = ["São", " SÃO\u00a0", unicodedata.normalize("NFD", "São")]
    assert encode_rows(ENCODER, [(0, 0, site) for site in spellings], ENCODER.columns) == [[0, 0, 0, 1]] * 3


@pytest.mark.parametrize("value", ["12,5", "12F"])
def test_non_numeric_value_is_an_error(value):
    with pytest.raises(InputError, match=f"^Column 'x' holds '{value}', which is not a number.$"):
        encode_rows(ENCODER, [(value, 0, "")], ENCODER.columns)


def test_a_sentinel_outside_the_range_gives_null_features():
    step = EncoderStep({"x": 0.0, "y": 0.0}, ranges={"x": [-100, 998]})
    assert encode_rows(step, [(-999, 0), (-998, -999), (-99, 0), (9999, 0)], ["x", "y"]) == [
        None,
        [-998, -999],
        [-99, 0],
        None,
    ]


def test_the_offset_is_the_logarithm_of_a_positive_exposure():
    step = EncoderStep(exposure_col="years")
    np.testing.assert_equal(
        encode_rows(step, ["1", "NA", None], ["Years"], "s2spark_offset"), [0, np.nan, np.nan]
    )
    for value in ["0", "-2.5", "inf", "long"]:
        with pytest.raises(InputError, match=f"'years' holds '{value}', but an exposure must be above 0"):
            encode_rows(step, ["1", value], ["years"])


def test_column_names_that_differ_by_a_trailing_zero_are_distinct():
    step = EncoderStep({"q1.1": 0.0, "q1.10": 0.0})
    assert encode_rows(step, [(2, 1)], ["Q1.10", "Q1.1"]) == [[1, 2]]
    with pytest.raises(InputError, match=r"no column 'q1\.10'"):
        encode_rows(step, [(1,)], ["q1.1"])


def test_missing_column_raises_input_error():
    with pytest.raises(InputError, match="no column 'site'"):
        encode_rows(ENCODER, [(0, 0)], ["x", SPECIAL_NAME])
    with pytest.raises(InputError, match="The array has 3 columns, but the model has 2 numeric ones"):
        InferenceModel((ENCODER,)).predict(np.zeros((1, 3)))


@pytest.mark.parametrize("seed", range(2))
def test_missing_spectrum_values_interpolate_deviations_from_the_means(seed):
    rng, names = np.random.default_rng(seed), [f"c{index}" for index in range(12)]
    means, values, order = rng.normal(size=12), rng.normal(size=(40, 12)), rng.permutation(12)[:9]
    values[rng.random(values.shape) < np.linspace(0, 1, 40)[:, None]] = np.nan
    step = EncoderStep(dict(zip(names, means.tolist(), strict=True)), spectrum=[names[i] for i in order])
    for row, actual in zip(values, encode_rows(step, values, names), strict=True):
        deviations, expected = (row - means)[order], np.where(np.isnan(row), means, row)
        if len(known := np.flatnonzero(~np.isnan(deviations))):
            expected[order] = means[order] + np.interp(range(9), known, deviations[known])
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("classes", "type_name"), [([3, 7], "int32"), ([3, 2**40], "int64"), (["a", "b"], "string")]
)
def test_the_prediction_has_the_type_of_the_classes(classes, type_name):
    step = DecoderStep(classes)
    assert step.class_values.type == type_name
    actual = encode_rows(step, [1.0, 0.0], ["s2spark_prediction"], "prediction")
    assert actual == classes[::-1]
