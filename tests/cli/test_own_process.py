"""The commands in subprocesses, each of which starts its own Spark."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pandas as pd
import pytest
from cli_helpers import ROOT, build_subprocess_environment, make_table, write_csv
from spark_settings import JAVA_OPTIONS

TRAIN_ARGUMENTS = ["train", "--input", "in.csv", "--label", "cost", "--model", "model"]


def run_process(*command, directory=None, **variables):
    environment = build_subprocess_environment(**variables)
    return subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, check=False
    )


def run_checked(*command, directory=None):
    result = run_process(*command, directory=directory)
    assert result.returncode == 0, result.stderr
    return result


def test_missing_java_prints_a_one_line_error(tmp_path):
    result = run_process(sys.executable, "-m", "s2spark", "demo", PATH=str(tmp_path), JAVA_HOME="")
    assert result.returncode == 1
    assert re.fullmatch(r"s2spark: Spark needs Java .* no java on PATH.*\n", result.stderr)


@pytest.mark.slow
def test_jvm_launch_failure_prints_a_one_line_error():
    result = run_process(sys.executable, "-m", "s2spark", "demo", "--conf", "spark.driver.memory=lots")
    assert re.fullmatch(r"s2spark: Java did not start .*-Xmxlots.*\n", result.stderr)


COMMAND_END = "The command has ended."
SESSION_AFTER_A_COMMAND = f"""
import os, signal, sys
import psutil
import threadpoolctl  # sets an environment variable on import, so it must precede the copy of os.environ
from pyspark.sql import SparkSession
from s2spark.cli import main

environment, handler = dict(os.environ), signal.getsignal(signal.SIGINT)
assert main(sys.argv[1:]) == 0
assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == (environment, handler)
assert not psutil.wait_procs(psutil.Process().children(), timeout=30)[1]
print({COMMAND_END!r}, file=sys.stderr, flush=True)

os.environ["JAVA_TOOL_OPTIONS"] = {JAVA_OPTIONS!r}  # saves CPU time, and is not part of the command line
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
assert spark.conf.get("spark.sql.adaptive.enabled") == spark.conf.get("spark.sql.codegen.wholeStage") == "true"
assert not spark.sparkContext.getConf().contains("spark.python.daemon.module")
assert not any("TieredStopAtLevel" in " ".join(child.cmdline()) for child in psutil.Process().children())
assert spark.range(3).count() == 3
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with `in.csv`, the `model` that a new process trained on it, and that process's standard error."""
    directory = tmp_path_factory.mktemp("own-process")
    write_csv(make_table(), directory / "in.csv")
    result = run_checked(
        sys.executable,
        "-c",
        SESSION_AFTER_A_COMMAND,
        *TRAIN_ARGUMENTS,
        "--param=gamma1=0",
        directory=directory,
    )
    (directory / "stderr.txt").write_text(result.stderr, encoding="utf-8")
    return directory


@pytest.mark.slow
def test_command_restores_settings_and_writes_nothing_to_standard_error(directory):
    stderr = (directory / "stderr.txt").read_text(encoding="utf-8")
    assert stderr.startswith(COMMAND_END) and "Traceback" not in stderr


@pytest.mark.slow
def test_spark_submit_scores_a_model_trained_in_a_new_process(directory, tmp_path):
    submit_command = [
        "spark-submit",
        "--master",
        "local[2]",
        "--conf",
        "spark.ui.enabled=false",
        f"--driver-java-options={JAVA_OPTIONS}",
        ROOT / "jobs/score.py",
    ]
    file_arguments = ["--input", directory / "in.csv", "--model", directory / "model"]
    run_checked(*submit_command, *file_arguments, "--output", "scored.csv", directory=tmp_path)
    scored = pd.read_csv(tmp_path / "scored.csv")
    assert scored["prediction"].tolist() == pytest.approx(scored["cost"].tolist(), abs=0.1)


@pytest.mark.slow
def test_spark_starts_with_a_configured_garbage_collector_and_a_failure_prints_one_line(tmp_path):
    with write_csv(make_table(), tmp_path / "in.csv").open("a") as file:
        file.write("a short row\n")
    gc_option = f"--conf=spark.driver.extraJavaOptions={JAVA_OPTIONS.replace('UseSerialGC', 'UseG1GC')}"
    result = run_process("s2spark", *TRAIN_ARGUMENTS, gc_option, directory=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"s2spark: The row 'a short row' .*\n", result.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_outside_the_checkout_and_the_demo_outperforms_the_supervised_model(tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    venv.create(tmp_path / "venv", symlinks=True)
    scripts = tmp_path / "venv" / "bin"
    pip = [scripts / "python", "-m", "pip"]
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    # Append this environment's site-packages to `sys.path`, to avoid downloading PySpark.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_checked(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("s2spark-*.whl")
    run_checked(*pip, "install", "--no-deps", "--ignore-installed", requirement)

    import_result = run_checked(
        scripts / "python", "-c", "import s2spark; print(s2spark.__file__)", directory=tmp_path
    )
    assert Path(import_result.stdout.strip()).is_relative_to(packages)
    for name in ["py.typed", "cli/log4j2.properties"]:
        assert (packages / "s2spark" / name).exists()
    # pip builds the same wheel from both sources, so the "git" case checks only --version.
    if source == "git":
        assert run_checked(scripts / "s2spark", "--version", directory=tmp_path).stdout.startswith("s2spark ")
    else:
        demo = run_checked(scripts / "s2spark", "demo", directory=tmp_path)
        assert "semi-supervised elastic net" in demo.stdout
        assert not demo.stderr
        supervised_rmse, adapted_rmse, supervised_rate, ensemble_rate = (
            float(line.split()[-1].rstrip("%")) for line in demo.stdout.splitlines() if line.startswith("  ")
        )
        assert adapted_rmse < 0.8 * supervised_rmse and ensemble_rate < 0.8 * supervised_rate
