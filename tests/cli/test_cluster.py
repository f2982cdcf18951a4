"""docker/compose.yaml's commands on a standalone cluster on loopback, whose executors lack s2spark."""

import json
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import yaml
from cli_helpers import ROOT, build_subprocess_environment, expect_success, write_csv
from pyspark.ml import PipelineModel
from spark_settings import CLASS_PATH, DAEMON_DIRECTORY, JAVA_OPTIONS, write_spark_defaults

from s2spark.datasets import simulate_spectra

pytestmark = [pytest.mark.slow, pytest.mark.classic]

LOOPBACK = "127.0.0.1"
SERVICES = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())["services"]


def create_python_without_s2spark(directory):
    venv.create(directory, symlinks=True)
    (packages,) = directory.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "s2spark" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    python = directory / "bin" / "python"
    assert subprocess.run([python, "-c", "import s2spark"], cwd=directory, capture_output=True).returncode
    return python


def build_command(service, directory, port):
    """Return the command of the Compose `service`, with local addresses and paths."""
    text = SERVICES[service]["command"]
    for container_value, local_value in {
        "--host master": f"--host {LOOPBACK}",
        "//master": f"//{LOOPBACK}",
        "7077": str(port),
        "${LABEL:-label}": "label",
        "/data/": f"{directory}/",
        "/tmp/spark-work": f"{directory}/work",
        "jobs/": f"{ROOT}/jobs/",
    }.items():
        text = text.replace(container_value, local_value)
    return text.split()


@contextmanager
def run_process(arguments, log, environment):
    """Run a process in the block, then kill it and its descendants."""
    with log.open("w") as output:
        process = psutil.Popen(arguments, cwd=log.parent, env=environment, stdout=output, stderr=output)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for descendant in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
        process.wait()


def find_executor(worker):
    """Return the executor among the child processes of `worker`, which include its launch script."""
    for child in worker.children():
        with suppress(psutil.NoSuchProcess):
            if any(argument.endswith("ExecutorBackend") for argument in child.cmdline()):
                return child
    pytest.fail("the worker has no executor")


def read_events(directory, substring=""):
    """Return the completely written events whose JSON text contains `substring`."""
    lines = [line for log in directory.glob("app-*") for line in log.read_text().splitlines(keepends=True)]
    return [json.loads(line) for line in lines if substring in line and line.endswith("\n")]


def is_search_job_start(event):
    description = event.get("Properties", {}).get("spark.job.description", "")
    return event["Event"] == "SparkListenerJobStart" and description.startswith("S2NetSearch")


def test_executor_loss_during_a_fit_gives_the_same_model(spark, tmp_path):
    spectra = simulate_spectra(unlabeled=30_000, wavelengths=21).drop(columns=["truth", "instrument"])
    write_csv(spectra.dropna(), tmp_path / "labeled.csv")
    write_csv(spectra[spectra["label"].isna()], tmp_path / "unlabeled.csv")
    with socket.socket() as free_socket:
        free_socket.bind((LOOPBACK, 0))
        port = free_socket.getsockname()[1]
    settings = {
        "spark.driver.host": LOOPBACK,
        "spark.driver.bindAddress": LOOPBACK,
        "spark.driver.extraClassPath": CLASS_PATH,
        "spark.driver.extraJavaOptions": JAVA_OPTIONS,
        "spark.executor.extraClassPath": CLASS_PATH,
        "spark.executor.extraJavaOptions": JAVA_OPTIONS,
        "spark.sql.codegen.factoryMode": "NO_CODEGEN",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.shuffle.partitions": 2,
        "spark.ui.enabled": "false",
        "spark.master.rest.enabled": "false",
        "spark.master.ui.port": 0,
        "spark.worker.ui.port": 0,
        "spark.pyspark.driver.python": sys.executable,
        "spark.pyspark.python": create_python_without_s2spark(tmp_path / "executor-python"),
        "spark.scheduler.minRegisteredResourcesRatio": 1,
        "spark.cores.max": 2,
        "spark.eventLog.enabled": "true",
        "spark.eventLog.dir": tmp_path.as_uri(),
        "spark.eventLog.compress": "false",
        "spark.eventLog.rolling.enabled": "false",
    }
    environment = build_subprocess_environment(
        SPARK_CONF_DIR=write_spark_defaults(tmp_path, settings),
        SPARK_DAEMON_JAVA_OPTS=JAVA_OPTIONS,
        PYTHONPATH=str(DAEMON_DIRECTORY),
    )

    with ExitStack() as cluster:
        _, *workers, job = (
            cluster.enter_context(
                run_process(build_command(name, tmp_path, port), tmp_path / f"{index}.log", environment)
            )
            for index, name in enumerate(["master", "worker", "worker", "train"])
        )
        while not any(map(is_search_job_start, read_events(tmp_path, "S2NetSearch"))):
            assert job.poll() is None, (tmp_path / "3.log").read_text()[-3000:]
            time.sleep(0.1)
        find_executor(workers[0]).kill()
        assert job.wait(timeout=600) == 0, (tmp_path / "3.log").read_text()[-3000:]

    events = read_events(tmp_path)
    removal_index = [event["Event"] for event in events].index("SparkListenerExecutorRemoved")
    assert any(map(is_search_job_start, events[removal_index:])), (
        "the fit was over before the executor was lost"
    )

    arguments = build_command("train", tmp_path, port)
    expect_success("train", *arguments[arguments.index("--input") : -1], tmp_path / "undisturbed")
    with_failure, without_failure = (
        PipelineModel.load(str(tmp_path / name)).stages[1] for name in ["model", "undisturbed"]
    )
    assert with_failure.bestParams == pytest.approx(without_failure.bestParams)
    expected = without_failure.bestModel.coefficients.toArray()
    assert with_failure.bestModel.coefficients.toArray() == pytest.approx(
        expected, abs=1e-6 * abs(expected).max()
    )
