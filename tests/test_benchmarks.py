"""The benchmarks are too slow to run as tests, so only their imports are checked."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
def test_every_benchmark_imports():
    names = {path.stem for path in BENCHMARK_DIRECTORY.glob("*.py")}
    names.remove("accuracy_baselines")  # imports libraries that are not test dependencies
    modules = ", ".join(sorted(names))
    for arguments in ["-c", f"import {modules}"], ["speed", "--help"]:
        result = subprocess.run(
            [sys.executable, *arguments], cwd=BENCHMARK_DIRECTORY, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
