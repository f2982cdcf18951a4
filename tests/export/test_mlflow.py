"""A logged model predicts as `load_model` does, also from `mlflow models serve` where PySpark is not installed."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pandas as pd
import psutil
import pytest
from cli_helpers import ROOT
from export_cases import assert_same_outputs, make_multi_label_case, make_multi_label_stages, read_saved_stage
from packaging.requirements import Requirement
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler

from s2spark import InputError, S2NetClassifier
from s2spark.inference import load_model
from s2spark.mlflow import log_model
from s2spark.persistence.writing import write_stages

pytestmark = pytest.mark.slow

SAVED_DIRECTORY = ROOT / "tests" / "saved" / "format-3"
open_url = build_opener(ProxyHandler({})).open


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    monkeypatch.setattr(sys, "path", [*sys.path])  # loading a model adds its code directory to `sys.path`
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    with mlflow.start_run(experiment_id=mlflow.create_experiment("exports")):
        yield mlflow


@pytest.fixture
def model_path(tmp_path):
    write_stages(make_multi_label_stages(), tmp_path / "model")
    return tmp_path / "model"


def get_types(schema):
    return {column["name"]: column["type"] for column in schema.to_dict()}


def create_environment(directory, requirements):
    """Create a virtual environment with links to only `requirements` and their dependencies, and return its Python."""
    venv.create(directory, symlinks=True)
    python = directory / "bin" / "python"
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    pending, visited = list(map(Requirement, requirements)), set()
    while pending:
        requirement = pending.pop()
        if (key := (requirement.name, frozenset(requirement.extras))) in visited:
            continue
        visited.add(key)
        package = distribution(requirement.name)
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            with suppress(FileExistsError):  # several distributions share a namespace package
                (site_packages / name).symlink_to(package.locate_file(name))
        pending += [
            dependency
            for dependency in map(Requirement, package.requires or [])
            if not dependency.marker
            or any(dependency.marker.evaluate({"extra": extra}) for extra in ["", *requirement.extras])
        ]
    (launcher := directory / "bin" / "uvicorn").write_text(f'#!/bin/sh\nexec "{python}" -m uvicorn "$@"\n')
    launcher.chmod(0o755)
    return python


@contextmanager
def serve_model(python, model_directory, timeout_seconds=180):
    """Run `mlflow models serve` on loopback, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = os.pathsep.join([str(python.parent), os.defpath])
    for module in ("pyspark", "s2spark"):
        assert subprocess.run([python, "-c", f"import {module}"], env=environment).returncode == 1
    command = [python, "-m", "mlflow", "models", "serve", "--model-uri", model_directory]
    command += ["--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + timeout_seconds
    with psutil.Popen(command, env=environment) as server:
        try:
            while not is_reachable(f"{url}/ping"):
                assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.2)
            yield f"{url}/invocations"
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*server.children(recursive=True), server]:
                    process.kill()


def is_reachable(url):
    with suppress(OSError), open_url(url, timeout=10):
        return True
    return False


def request_predictions(url, body):
    """Return the response to `body`, which is CSV text or a JSON value. The response must be strict JSON."""
    content_type, text = (
        ("text/csv", body) if isinstance(body, str) else ("application/json", json.dumps(body))
    )
    with open_url(Request(url, text.encode(), {"Content-Type": content_type}), timeout=60) as response:
        return pd.DataFrame(json.load(response, parse_constant=pytest.fail)["predictions"])


def test_model_is_served_without_pyspark(mlflow, model_path, tmp_path):
    columns = {"lowerCol": "lower", "upperCol": "upper", "noveltyCol": "novelty"}
    directory = Path(mlflow.artifacts.download_artifacts(log_model(model_path, **columns).model_uri))
    python = create_environment(
        tmp_path / "environment", (directory / "requirements.txt").read_text().split()
    )
    rows = pd.DataFrame({"a": [1, -2, 0], "b": [0.5, None, 2], "colour": ["red", "blue", "red"]})
    expected = load_model(model_path, probabilityCol="probability", **columns).predict(rows)
    records = json.loads(rows.to_json(orient="records"))

    with serve_model(python, directory) as url:
        for body in [
            {"dataframe_records": records},
            {"dataframe_split": json.loads(rows.to_json(orient="split"))},
            {"instances": records},
            {"inputs": {name: [record[name] for record in records] for name in rows}},
            rows.to_csv(index=False),
        ]:
            actual = request_predictions(url, body)
            assert set(actual) == set(expected)
            assert_same_outputs(actual, expected)
        assert_same_outputs(request_predictions(url, {"dataframe_records": records[1:2]}), expected[1:2])
        unscored = request_predictions(url, "a,b,colour\ninf,1,red\n").iloc[0]
        assert unscored["oil_prediction"] is None and unscored["oil_novelty"] > 1
        with pytest.raises(HTTPError, match="400") as error:
            request_predictions(url, "a,b,colour\n1,1,green\n")
        with error.value as response:
            assert "has the domain 'green'" in response.read().decode()


def test_extra_requirements_are_not_dropped_beside_explicit_ones(mlflow, model_path):
    with pytest.raises(ValueError, match="Only one of"):
        log_model(model_path, pip_requirements=["numpy"], extra_pip_requirements=["tqdm"])


def test_signature_passes_unity_catalog_validation_and_no_user_file_is_stored(mlflow, model_path, tmp_path):
    from mlflow.store._unity_catalog.registry.rest_store import UcModelRegistryStore

    for path in (model_path / "training.csv", tmp_path / "uv.lock", tmp_path / "pyproject.toml"):
        path.write_text("")
    info = log_model(model_path, name="grain", extra_pip_requirements=["tqdm"])
    directory = Path(mlflow.artifacts.download_artifacts(info.model_uri))

    UcModelRegistryStore._validate_model_signature(None, str(directory))  # reads only the local MLmodel file
    assert get_types(info.signature.inputs) == {"a": "double", "b": "double", "colour": "string"}
    assert get_types(info.signature.outputs) == {
        "oil_prediction": "double",
        "grade_prediction": "string",
        **{f"grade_probability_{name}": "double" for name in ("low", "medium", "high")},
    }
    names = {path.name for path in directory.rglob("*")}
    assert not names & {"training.csv", "uv.lock", "input_example.json", "serving_input_example.json"}
    requirements = {Requirement(line).name for line in (directory / "requirements.txt").read_text().split()}
    assert requirements == {"mlflow", "numpy", "pandas", "pyarrow", "scipy", "threadpoolctl", "tqdm"}


def test_example_keeps_only_the_input_columns_and_accepts_integers(mlflow, model_path):
    model, rows = make_multi_label_case()
    example = rows[:3].assign(a=[1, 2, 3], oil=4.5).rename(columns={"b": "B"})
    info = log_model(model_path, input_example=example)
    loaded = mlflow.pyfunc.load_model(info.model_uri)

    assert list(loaded.input_example) == ["a", "b", "colour"]
    for inputs in (rows, rows.assign(a=np.arange(len(rows)))):
        assert_same_outputs(loaded.predict(inputs), model.predict(inputs))


def test_categories_that_are_integers_need_no_example(mlflow, tmp_path):
    encoder, *others = read_saved_stage("table-pipeline").state["stages"]
    state = encoder.state | {"shares": {"line": {"1": 0.3, "2": 0.7}}}
    write_stages([replace(encoder, state=state), *others], path := tmp_path / "lines")
    rows = pd.DataFrame({"a": [0.5, np.nan, 1.0], "line": [1, 2, 3]})
    loaded = mlflow.pyfunc.load_model(log_model(path).model_uri)
    assert_same_outputs(loaded.predict(rows), load_model(path).predict(rows))


def test_array_column_is_the_input_of_a_single_stage(mlflow):
    path = SAVED_DIRECTORY / "multinomial-search-model"
    rows = pd.DataFrame({"features": [[0.5, 1.0], [2, -1], [1.0, None]]})
    loaded = mlflow.pyfunc.load_model(log_model(path, contributionsCol="contributions").model_uri)
    actual = loaded.predict(rows)
    assert list(actual) == ["prediction", "probability", "novelty", "contributions"]
    expected = load_model(path, contributionsCol="contributions").predict(rows)
    assert_same_outputs(actual.drop(columns="novelty"), expected)


@pytest.mark.portability
def test_fitted_pipeline_gives_null_for_a_row_with_a_missing_value(spark, mlflow):
    values = np.random.default_rng(0).normal(size=20).tolist()
    rows = spark.createDataFrame(
        [(x, index, float(x > 0)) for index, x in enumerate(values)], "x double, n long, label double"
    )
    assembler = VectorAssembler(inputCols=["x", "n"], outputCol="features")
    pipeline = Pipeline(stages=[assembler, S2NetClassifier()]).fit(rows)
    loaded = mlflow.pyfunc.load_model(log_model(pipeline, input_example=rows).model_uri)

    inputs = pd.DataFrame({"x": [*values[:3], np.nan], "n": range(4)})
    expected = [(row.prediction, list(row.probability)) for row in pipeline.transform(rows).head(3)]
    assert len(loaded.input_example) == 5
    assert_same_outputs(
        loaded.predict(inputs), pd.DataFrame([*expected, (None, None)], columns=["prediction", "probability"])
    )


def test_invalid_arguments_fail_before_anything_is_logged(mlflow, model_path):
    for model, options, message in [
        (S2NetClassifier(), {}, "must be a fitted stage"),
        (SAVED_DIRECTORY / "wide-pipeline", {}, "HashingTF .* cannot run without Spark"),
        (SAVED_DIRECTORY / "multinomial-search-model", {"lowerCol": "lower"}, "Intervals"),
        (
            model_path,
            {"input_example": pd.DataFrame({"a": [1.0]})},
            "input_example has no column 'b', 'colour'",
        ),
        (model_path, {"input_example": np.ones((1, 2))}, "must be a pandas or Spark DataFrame"),
    ]:
        with pytest.raises(InputError, match=message):
            log_model(model, **options)
    assert not mlflow.search_logged_models([mlflow.active_run().info.experiment_id], output_format="list")
