"""Stages that are written without Spark load as the stages that Spark saved."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from cli_helpers import ROOT
from export_cases import read_saved_stage

from s2spark.inference import load_model
from s2spark.persistence.reading import LocalStorage, read_stage
from s2spark.persistence.writing import write_stages


@pytest.mark.parametrize("name", ["format-1/search-model", "format-2/poisson-model", "format-3/fleet-model"])
def test_rewritten_stage_predicts_as_the_original(name, tmp_path):
    original = load_model(path := ROOT / "tests" / "saved" / name)
    write_stages([read_stage(LocalStorage(), str(path))], tmp_path / "copy")

    (step,) = original.steps
    features = np.random.default_rng(0).normal(size=(4, step.predictor.feature_count))
    columns = {step.domain_col: next(iter(step.domain_predictors)), step.offset_col: 0.5}
    columns.pop(None, None)
    pd.testing.assert_frame_equal(
        load_model(tmp_path / "copy").predict(features, columns), original.predict(features, columns)
    )


def test_large_arrays_are_written_as_parquet(tmp_path):
    stage = read_saved_stage("regression-model")
    coefficients = np.random.default_rng(0).normal(size=20_000)
    write_stages([replace(stage, state=stage.state | {"coefficients": coefficients})], tmp_path / "wide")

    assert len(list((tmp_path / "wide").rglob("*.parquet"))) == 1
    (step,) = load_model(tmp_path / "wide").steps
    np.testing.assert_array_equal(step.predictor.coefficients[0], coefficients)
