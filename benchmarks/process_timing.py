"""Time commands in new processes, and print the results as rows of a Markdown table."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

SPARK_SUBMIT = ["spark-submit", "--driver-memory", "4g", "--conf", "spark.ui.enabled=false"]


def run_process(command: Sequence[str], working_directory: str) -> str:
    """Run `command` in a new process, and return its standard output. Exit if it fails."""
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": sys.executable,
    }
    result = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
    if result.returncode not in (0, 3):  # `s2spark check` exits with 3 if it finds drift
        sys.exit(result.stderr[-3000:])
    return result.stdout


def time_process(command: Sequence[str], working_directory: str) -> float:
    """Return the seconds that `run_process` takes."""
    start = time.perf_counter()
    run_process(command, working_directory)
    return time.perf_counter() - start


def time_commands(
    commands: Mapping[str, Sequence[str]], working_directory: str, run_count: int
) -> dict[str, list[float]]:
    """Return the seconds of `run_count` runs of each of `commands`, which alternate."""
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(run_count):
        for name, command in commands.items():
            seconds[name].append(time_process(command, working_directory))
    return seconds


def print_comparison(seconds: Mapping[str, Sequence[float]]) -> None:
    """Print each program's median time and its range, and the ratio of that median to the first program's."""
    first_median = statistics.median(next(iter(seconds.values())))
    print("\n| Program | Median time | Range | Ratio |\n|---|--:|--:|--:|")
    for name, times in seconds.items():
        median = statistics.median(times)
        time_range = f"{min(times):.1f} to {max(times):.1f} s"
        print(f"| {name} | {median:.1f} s | {time_range} | {median / first_median:.2f}× |", flush=True)
