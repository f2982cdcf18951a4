"""`load_model` opens every saved format, and predicts what `transform` gave when the model was saved."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from s2spark import InputError
from s2spark.inference import ModelStep, load_model
from s2spark.persistence.reading import LocalStorage, read_stage

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
SPARK_ONLY_MODELS = (
    "selector-model",
    "sequence-of-models",
    "sequence-of-coefficients",
    "wide-pipeline",
)
EXPECTED_OUTPUTS = {
    f"{file.parent.name}/{name}": entry["behaviour"]["output"]
    for file in sorted(SAVED_DIRECTORY.glob("*/expected.json"))
    for name, entry in json.loads(file.read_text()).items()
    if "output" in entry["behaviour"] and name not in SPARK_ONLY_MODELS
}


@pytest.fixture
def rows():
    """Rows 18 to 21 of `make_rows` in tests/saved/make.py."""
    i = np.arange(18, 22)
    a, b, label = np.sin(i), np.cos(3 * i) + i / 30, 2 * np.sin(i) + np.sin(7 * i) / 2
    columns = {
        "a": a,
        "colour": np.where(i % 3 == 0, "red", "blue"),
        "features": list(np.column_stack([a, b])),
        "label": np.where(i < 20, label, np.nan),
        "guesses": list(np.column_stack([b, a, 2 * a])),
    }
    return pd.DataFrame(columns, index=i)


def load_saved_model(name, **params):
    return load_model(SAVED_DIRECTORY / name, **params)


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_predict_equals_the_recorded_transform(rows, name):
    model = load_saved_model(name)
    for data in (rows, pa.Table.from_pandas(rows)):
        actual = model.predict(data)
        assert list(actual) == list(EXPECTED_OUTPUTS[name])
        for column, expected in EXPECTED_OUTPUTS[name].items():
            if isinstance(expected[0], str):
                assert actual[column].tolist() == expected
            else:
                assert_allclose(actual[column].tolist(), expected, rtol=1e-10, atol=1e-12)


def test_repr_names_the_steps_without_their_arrays():
    assert repr(load_saved_model("format-3/fleet-model")) == "InferenceModel(ModelStep)"


def test_every_input_type_gives_the_same_predictions(rows):
    model, features = load_saved_model("format-3/fleet-model"), np.stack(rows["features"])
    expected = model.predict(rows)
    assert expected.index.equals(rows.index)
    fixed_size_lists = pa.FixedSizeListArray.from_arrays(features.ravel(), 2)
    vectors = [{"type": 0, "size": 2, "indices": [0, 1], "values": row} for row in features.tolist()]
    categories = pa.array(rows["colour"].tolist()).dictionary_encode()
    for actual in [
        model.predict(features, {"colour": rows["colour"]}),
        model.predict(features.tolist(), {"COLOUR": rows["colour"].tolist()}),
        model.predict(sparse.csr_matrix(features), {"colour": categories}),
        model.predict(pa.table({"Features": fixed_size_lists, "colour": categories})),
        model.predict(pa.RecordBatch.from_pydict({"features": vectors, "colour": categories})),
        pickle.loads(pickle.dumps(model)).predict(rows),
    ]:
        assert_allclose(actual, expected, rtol=1e-12)
    assert_allclose(model.predict(features[:1], {"colour": "red"}), expected[:1], rtol=1e-12)
    assert list(model.predict(rows[:0])) == list(expected)


def test_results_are_independent_and_writable(rows):
    model = load_saved_model("format-3/regression-model")
    first = model.predict(rows)
    first.columns.name, first.iloc[0, 0] = "changed", 0.0
    assert model.predict(rows).columns.name is None


def test_an_unknown_domain_is_an_error_unless_it_is_kept(rows):
    rows["colour"] = ["red", "green", None, "blue"]
    with pytest.raises(
        InputError, match="Column 'colour' has the domain 'green', which the model has not seen"
    ):
        load_saved_model("format-3/fleet-model").predict(rows)
    model = load_saved_model("format-3/fleet-model", handleInvalid="keep")
    (step,) = model.find_steps(ModelStep)
    predictors = [step.domain_predictors.get(key, step.fallback_predictor) for key in rows["colour"]]
    expected = [predictor(row)[0] for predictor, row in zip(predictors, rows["features"], strict=True)]
    assert_allclose(model.predict(rows)["prediction"], expected)


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("format-3/wide-pipeline", {}, r"The stage HashingTF \(HashingTF_\w+\) cannot run without Spark"),
        ("format-3/selector-model", {}, "The stage LinearRegressionModel"),
        ("format-3/search", {}, "The stage S2NetSearch "),
        ("format-3/absent", {}, "There is no saved model at"),
        ("format-3/regression-model", {"noveltyCol": "novelty"}, "noveltyCol does not apply"),
        ("format-3/fleet-model", {"handleInvalid": "skip"}, "handleInvalid must be"),
    ],
)
def test_load_errors_name_the_cause(name, params, message):
    with pytest.raises(InputError, match=message):
        load_saved_model(name, **params)


def test_a_remote_path_is_rejected():
    with pytest.raises(InputError, match="must be a local directory"):
        load_model("s3://bucket/model")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros(2), r"shape \(rows, features\)"),
        (np.zeros((1, 3)), "has 3 features, but the model has 2"),
        ([["a", "b"]], "2-D array of numbers"),
        (np.zeros((1, 2)), r"no column 'a' \(offsetCol\). Pass it beside the array"),
        (pd.DataFrame({"x": [1.0]}), r"no column 'features' \(featuresCol\). The data has 'x'"),
        (pd.DataFrame({"features": [1.0]}), "not a vector or a list of numbers"),
        (pd.DataFrame({"features": [[1.0], [1.0, 2.0]]}), "vectors of the sizes 1, 2"),
        (pd.DataFrame({"features": [[1.0, 2.0]], "a": ["1"]}), r"'a' \(offsetCol\) is .*string, not numeric"),
        (pd.DataFrame([[[1.0, 2.0], 1, 2]], columns=["features", "a", "a"]), "2 columns are named 'a'"),
    ],
)
def test_input_errors_name_the_cause(data, message):
    with pytest.raises(InputError, match=message):
        load_saved_model("format-3/poisson-model").predict(data)


def test_format_1_has_no_novelty(rows):
    with pytest.raises(InputError, match="lacks the summaries"):
        load_saved_model("format-1/search-model", noveltyCol="novelty").predict(rows)


def test_arrays_in_parquet_are_read_and_verified(tmp_path):
    (source,) = (SAVED_DIRECTORY / "format-2/wide-pipeline/stages").glob("1_*")
    path = shutil.copytree(source, tmp_path / "a [b] #1")
    coefficients = read_stage(LocalStorage(), str(path)).state["coefficients"].ravel()
    indices = np.flatnonzero(coefficients)
    rows = sparse.csr_array(
        (np.ones(len(indices)), (np.arange(len(indices)), indices)), (len(indices), 2**14)
    )
    predictions = load_model(f"file:{path}").predict(rows)["prediction"]
    assert_allclose(np.diff(predictions), np.diff(coefficients[indices]), atol=1e-12)

    max(path.rglob("*.parquet"), key=lambda file: file.stat().st_size).unlink()
    with pytest.raises(InputError, match=r"damaged or unreadable .* checksum"):
        load_model(path)


def test_no_pyspark_is_imported():
    script = (
        "import sys; sys.modules['pyspark'] = None; from s2spark.inference import load_model;"
        "print(list(load_model(sys.argv[1]).predict([[0, 1]], {'colour': 'red'})))"
    )
    command = [sys.executable, "-c", script, SAVED_DIRECTORY / "format-3/fleet-model"]
    assert (
        subprocess.check_output(command, text=True).strip() == "['prediction', 'lower', 'upper', 'novelty']"
    )
