"""Helpers for the tests of the command line."""

import contextlib
import io
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from spark_settings import DAEMON_DIRECTORY

from s2spark.cli import main

ROOT = Path(__file__).parents[1]

# Fixes the Params to a single candidate, for tests that do not cover tuning.
FIXED_PARAMS = [f"--param={setting}" for setting in ["lambda1=0", "lambda2=1e-6", "gamma1=0", "numFolds=2"]]


@dataclass
class Result:
    status: int
    out: str
    err: str


def run_command(*arguments):
    """Run a command, and return its exit status and output.

    It uses the tests' Spark session where it would start one by itself, so `score` uses none for local files.
    """
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("s2spark.cli.local_scoring.is_spark_selected", lambda: False)
        status = main([str(argument) for argument in arguments])
    return Result(status, out.getvalue(), err.getvalue())


def expect_success(*arguments):
    """Return the standard output of a command that must succeed."""
    result = run_command(*arguments)
    assert result.status == 0, result.err
    return result.out


def expect_error(*arguments):
    """Return the one-line error message of a command that must fail."""
    result = run_command(*arguments)
    assert result.status == 1, result.out
    assert result.err.count("\n") == 1
    assert "--verbose" not in result.err, "the command raised an unhandled exception"
    return result.err


def make_table(row_count=40, seed=0):
    """Return a table whose `cost` is exactly linear in `width`, `mass` and `site`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "id": [f"{row:04d}" for row in range(row_count)],
            "width": rng.normal(5, 1, row_count).round(2),
            "mass": rng.normal(2500, 400, row_count).round(1),
            "site": rng.choice(["north", "São Paulo", "east, upper"], row_count),
        }
    )
    return table.assign(cost=(2 * table["width"] + table["mass"] / 100 + (table["site"] == "north")).round(3))


def write_csv(table, path, **options):
    table.to_csv(path, index=False, **options)
    return path


def build_subprocess_environment(**variables):
    """Return the environment for a subprocess that starts its own Spark, with this Python's scripts first on PATH."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("SPARK_", "PYSPARK_"))
    }
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    python_path = os.pathsep.join(filter(None, [str(DAEMON_DIRECTORY), os.environ.get("PYTHONPATH")]))
    return {**inherited, "PATH": path, "PYTHONPATH": python_path, "SPARK_LOCAL_IP": "127.0.0.1", **variables}
