"""Every stage class round-trips through `save` and `load`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import PolynomialExpansion
from saved import make

import s2spark
from s2spark import S2NetRegressor, TriAdjSelector
from s2spark.persistence import Persistable

FORMAT_DIRECTORIES = sorted(file.parent for file in Path(make.__file__).parent.glob(f"*/{make.EXPECTED}"))


@pytest.fixture(scope="module")
def saved_directory(spark, tmp_path_factory):
    path = tmp_path_factory.mktemp("stages")
    make.write_stages(spark, path)
    return path


@pytest.mark.slow
def test_every_public_stage_is_covered_and_named_by_its_public_module(saved_directory):
    names = {json.loads(file.read_text())["class"] for file in saved_directory.glob("*/metadata/part-*")}
    public = [getattr(s2spark, name) for name in s2spark.__all__]
    stages = {
        stage_class.__name__
        for stage_class in public
        if isinstance(stage_class, type) and issubclass(stage_class, Persistable)
    }
    class_paths = [name.split(".") for name in names if name.startswith("s2spark")]
    assert {stage_class for _, _, stage_class in class_paths} == stages
    assert {module for _, module, _ in class_paths} == {
        "regression",
        "classification",
        "tuning",
        "evaluation",
        "reweighting",
        "spectra",
    }


@pytest.mark.slow
def test_only_json_and_parquet_are_written(saved_directory):
    for file in saved_directory.rglob("part-*"):
        if file.suffix != ".parquet":
            json.loads(file.read_text(), parse_constant=pytest.fail)


def test_loaded_grid_applies_to_the_stages_of_its_pipeline(spark, tmp_path):
    expansion, regressor = PolynomialExpansion(inputCol="features", outputCol="powers"), S2NetRegressor()
    grid = [{expansion.degree: 3, regressor.featuresCol: "powers"}]
    selector = TriAdjSelector(
        estimator=Pipeline(stages=[expansion, regressor]), estimatorParamMaps=grid, numFolds=0
    )
    Pipeline(stages=[selector]).save(str(tmp_path / "pipeline"))
    fitted = Pipeline.load(str(tmp_path / "pipeline")).fit(make.make_rows(spark))
    assert fitted.stages[0].bestModel.stages[1].numFeatures == 9


# Migrations do not use Spark, so non-classic sessions load only the oldest and the newest saved format.
@pytest.mark.slow
@pytest.mark.parametrize(
    "format_directory",
    [
        pytest.param(FORMAT_DIRECTORIES[0], marks=pytest.mark.portability),
        *FORMAT_DIRECTORIES[1:-1],
        pytest.param(FORMAT_DIRECTORIES[-1], marks=pytest.mark.portability),
    ],
    ids=lambda path: path.name,
)
def test_models_of_earlier_formats_reproduce_their_recorded_outputs(spark, format_directory):
    make.check_stages(spark, format_directory)


@pytest.mark.slow
def test_every_stage_behaves_the_same_after_loading_in_a_new_process(saved_directory, subprocess_settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SPARK_CONNECT")}
    environment["PYTHONPATH"] += os.pathsep + str(Path(s2spark.__file__).parents[1])
    command = [sys.executable, make.__file__, saved_directory, "--check"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0 and "Exception" not in process.stderr, process.stderr
