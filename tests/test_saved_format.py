"""The saved format, tested on a stage that stores every supported value type."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel, Transformer
from pyspark.ml.feature import Binarizer, PolynomialExpansion
from pyspark.ml.param import Params
from pyspark.ml.tuning import ParamGridBuilder
from pyspark.ml.util import MLWritable

from s2spark import InputError
from s2spark.params import HasLabelCol, declare_param, require_at_least, require_instance, to_param_maps
from s2spark.persistence import Persistable
from s2spark.persistence.encoding import Decoder, Encoder


class StateHolder(Transformer, HasLabelCol, Persistable):
    size = declare_param("a number.", require_at_least(0), default=1.0)
    inner = declare_param("a stage.", require_instance(Params))
    grid = declare_param("a grid.", to_param_maps)

    def __init__(self, state=None, **params):
        super().__init__(**params)
        self.state = state or {}

    def _transform(self, dataset):
        return dataset

    def _get_state(self):
        return self.state

    @classmethod
    def _from_state(cls, state):
        return cls(state)


class FailingWritable(Params, MLWritable):
    def write(self):
        raise OSError("The disk is full")


def round_trip_json(value):
    encoder = Encoder()
    text = json.dumps(encoder.encode_value(value), allow_nan=False)
    return Decoder([bytearray(blob) for blob in encoder.blobs], None).decode_value(json.loads(text))


def edit_metadata(path, edit):
    (file,) = (path / "metadata").glob("part-*")
    file.write_text(edit(file.read_text()))
    for checksum in file.parent.glob(".*.crc"):
        checksum.unlink()


@pytest.mark.parametrize(
    "value",
    [None, True, 2**70, 0.1, -math.inf, math.nan, "é\n", [1, (2, "a")], {"$type": "float"}, {1: {"a": None}}],
)
def test_builtin_values_round_trip(value):
    assert repr(round_trip_json(value)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.array([0.1, np.nan, -np.inf]),
        np.zeros((0, 3)),
        np.array([True, False]),
        np.array(["a", "bc"]),
        np.arange(60_000, dtype=np.float32).reshape(200, 300).T,
        np.arange(60_000)[::2],
    ],
)
def test_arrays_keep_their_type_and_shape(array):
    loaded = round_trip_json(array)
    np.testing.assert_array_equal(loaded, array)
    assert (loaded.dtype, loaded.shape, loaded.flags.writeable) == (array.dtype, array.shape, True)


def test_tables_keep_their_column_types():
    table = pd.DataFrame(
        {
            "x": [0.5, np.nan],
            "n": [1, 2],
            "flag": [True, False],
            "text": ["a", None],
            "nullable": pd.array([True, None], dtype="boolean"),
        }
    )
    pd.testing.assert_frame_equal(round_trip_json(table), table)


@pytest.mark.portability
def test_params_state_and_nested_stages_round_trip_in_a_pipeline(spark, tmp_path):
    expansion = PolynomialExpansion(inputCol="x", outputCol="powers")
    grid = ParamGridBuilder().addGrid(expansion.degree, [1, 3]).build()
    state = {"large": np.random.default_rng(0).normal(size=(300, 300)), "child": StateHolder(size=7)}
    stage = StateHolder(state, size=math.inf, inner=Pipeline(stages=[expansion]), grid=grid)
    PipelineModel([stage]).save(str(tmp_path / "model"))

    (loaded,) = PipelineModel.load(str(tmp_path / "model")).stages
    assert (loaded.uid, loaded.getOrDefault("size"), loaded.getOrDefault("grid")) == (
        stage.uid,
        math.inf,
        grid,
    )
    assert loaded.getLabelCol() == "label" and not loaded.isSet("labelCol")
    assert loaded.getOrDefault("inner").copy(loaded.getOrDefault("grid")[1]).getStages()[0].getDegree() == 3
    assert loaded.state["child"].getOrDefault("size") == 7
    np.testing.assert_array_equal(loaded.state["large"], state["large"])


@pytest.mark.portability
def test_overwrite_is_atomic(spark, tmp_path):
    path = tmp_path / "50% of é"
    StateHolder(size=1, inner=Binarizer()).save(path)
    before = sorted(path.rglob("*"))
    with pytest.raises(InputError, match="already exists"):
        StateHolder().save(path)
    with pytest.raises(InputError, match="A set cannot be saved"):
        StateHolder({"value": {1}}).write().overwrite().save(path)
    with pytest.raises(OSError, match="disk is full"):
        StateHolder({"first": Binarizer(), "second": FailingWritable()}, size=2).write().overwrite().save(
            path
        )
    assert sorted(path.rglob("*")) == before
    assert StateHolder.load(path).getOrDefault("size") == 1

    StateHolder(size=3).write().overwrite().save(path)
    assert StateHolder.load(path).getOrDefault("size") == 3
    assert [entry.name for entry in path.iterdir()] == ["metadata"]
    assert len(list(path.glob("metadata/part-*"))) == 1


def test_overwrite_interrupted_before_cleanup_loads_the_new_model(spark, tmp_path):
    StateHolder(size=1).save(tmp_path)
    StateHolder(size=2).write().saveImpl(str(tmp_path))
    assert StateHolder.load(tmp_path).getOrDefault("size") == 2


def test_other_model_class_is_reported_and_can_be_overwritten(spark, tmp_path):
    path = str(tmp_path / "model")
    with pytest.raises(InputError, match="no saved model"):
        StateHolder.load(path)
    PipelineModel([Binarizer()]).save(path)
    with pytest.raises(InputError, match=r"Use PipelineModel\.load"):
        StateHolder.load(path)
    StateHolder().write().overwrite().save(path)
    assert [entry.name for entry in (tmp_path / "model").iterdir()] == ["metadata"]


@pytest.fixture(scope="module")
def saved_directory(spark, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    StateHolder({"large": np.arange(100_000.0)}).save(path)
    return path


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda path: edit_metadata(path, lambda text: text.replace('atVersion":', 'atVersion":9')),
            "Upgrade",
        ),
        (lambda path: edit_metadata(path, lambda text: text[:50]), "damaged"),
        (
            lambda path: edit_metadata(path, lambda text: text.replace(".StateHolder", ".Missing")),
            "needs the class",
        ),
        (lambda path: max(path.rglob("part-*.parquet")).unlink(), "damaged"),
    ],
)
def test_newer_or_corrupt_model_raises_a_one_line_error(saved_directory, tmp_path, corrupt, message):
    corrupt(shutil.copytree(saved_directory, tmp_path / "model"))
    with pytest.raises(InputError, match=message) as caught:
        StateHolder.load(tmp_path / "model")
    assert "\n" not in str(caught.value)
