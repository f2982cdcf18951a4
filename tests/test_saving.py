"""Saving modifies only the given path, and under it only a model's files."""

import re
import shutil

import pytest
from pyspark.ml import PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import Binarizer

from s2spark import InputError, LabeledEvaluator, S2NetRegressor
from s2spark.persistence import paths, storage


def read_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def write_file(file, text="user data"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def overwrite_and_verify(path, lambda1):
    S2NetRegressor(lambda1=lambda1).write().overwrite().save(path)
    assert S2NetRegressor.load(path).getLambda1() == lambda1


@pytest.fixture(scope="module")
def model(spark):
    return S2NetRegressor(gamma1=0).fit(
        spark.createDataFrame([([0.0], 1.0), ([1.0], 3.0)], ["features", "label"])
    )


@pytest.mark.parametrize("path", ["", " ", "/", "//", "/.", "/tmp/..", "file:/", "file:///", "s3a://bucket"])
def test_empty_or_root_path_is_rejected_before_storage_access(model, monkeypatch, path):
    for name in ["list_files", "delete_recursively", "append_line", "write_blobs"]:
        monkeypatch.setattr(storage, name, lambda *_: pytest.fail("storage was touched"))
    for call in [model.write().overwrite().save, model.load, model.toSparkModel]:
        with pytest.raises(InputError, match="empty or the root"):
            call(path)


def test_relative_path_with_a_colon_is_not_parsed_as_a_uri():
    assert [paths.validate_path(path) for path in ["at-12:30/", "hdfs:/a:b"]] == ["./at-12:30", "hdfs:/a:b"]


@pytest.mark.portability
def test_glob_characters_in_a_path_are_literal(spark, tmp_path):
    overwrite_and_verify(tmp_path / "run1", 1)
    before = read_files(tmp_path / "run1")
    for name in ["run[1]", "r*n?", "{run1,b}", r"run\1", "_at 12:30, 5%41#"]:
        S2NetRegressor().save(tmp_path / name)
        overwrite_and_verify(tmp_path / name, 2)
        assert len(list((tmp_path / name / "metadata").glob("part-*"))) == 1
    assert read_files(tmp_path / "run1") == before


def test_nested_stages_and_spark_models_round_trip_at_a_path_with_brackets(model, tmp_path):
    directory = tmp_path / "run[1]"
    evaluator = LabeledEvaluator(evaluator=RegressionEvaluator(metricName="mae"))
    evaluator.save(directory / "nesting")
    assert LabeledEvaluator.load(directory / "nesting").getEvaluator().getMetricName() == "mae"
    with pytest.raises(InputError, match="without ':'"):
        evaluator.save(directory / "12:30")
    assert not (directory / "12:30").exists()

    PipelineModel([model]).save(str(directory / "pipeline"))
    (loaded,) = PipelineModel.load(paths.escape_glob(str(directory / "pipeline"))).stages
    assert loaded.coefficients == model.toSparkModel(directory / "mllib").coefficients == model.coefficients
    with pytest.raises(InputError, match="already exists"):
        model.toSparkModel(directory)


@pytest.mark.parametrize(
    "file", ["", "notes.txt", "data/part-00000", "metadata/samples.csv", "metadata/part-00000"]
)
def test_non_model_path_is_never_overwritten(spark, tmp_path, file):
    write_file(tmp_path / "existing" / file, '{"class":"tall"}')
    before = read_files(tmp_path)
    with pytest.raises(InputError, match="not a saved model"):
        overwrite_and_verify(tmp_path / "existing", 1)
    assert read_files(tmp_path) == before


def test_overwriting_through_a_symlink_keeps_user_files(spark, tmp_path):
    PipelineModel([Binarizer()]).save(str(directory := tmp_path / "model"))
    (link := tmp_path / "latest").symlink_to(directory)
    added = [
        write_file(directory / name) for name in ["README.md", ".git/HEAD", "scored/part-00000", "data/a.csv"]
    ]
    overwrite_and_verify(link, 1)
    added.append(write_file(directory / "estimator" / "part-00000"))
    overwrite_and_verify(link, 2)
    assert link.is_symlink() and all(file.exists() for file in added)
    assert not (directory / "stages").exists()


def test_overwrite_succeeds_after_an_interrupted_save_and_after_clock_skew(spark, tmp_path, monkeypatch):
    write_file(tmp_path / "data-0123456789ab" / "arrays" / "part-00000")
    with monkeypatch.context() as patch:
        patch.setattr("s2spark.persistence.stage.time", type("Clock", (), {"time_ns": lambda: 10**19}))
        overwrite_and_verify(tmp_path, 1)
    monkeypatch.setattr(storage, "delete_recursively", lambda *_: None)
    overwrite_and_verify(tmp_path, 2)


@pytest.mark.portability
def test_overwrite_deletes_old_files_on_a_databricks_volume(spark, tmp_path, monkeypatch):
    if not type(spark).__module__.startswith("pyspark.sql.connect"):
        pytest.skip("needs Spark Connect")
    monkeypatch.setattr(storage, "_VOLUME", re.compile(f"({re.escape(str(tmp_path))}/.+)"))
    PipelineModel([Binarizer()]).save(str(directory := tmp_path / "model"))
    # Simulate Databricks Connect, which deletes under /Volumes with `rmtree` and fails on a file path.
    patched = "pyspark.ml.connect.readwrite.RemoteMLWriter.handleOverwrite"
    monkeypatch.setattr(patched, lambda path, _: shutil.rmtree(path))
    overwrite_and_verify(directory, 1)
    assert [file.parent for file in directory.rglob("part-*")] == [directory / "metadata"]
