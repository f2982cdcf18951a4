"""A call does not modify the user's settings, Python workers or library state."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import pytest
from pyspark import cloudpickle

from s2spark import S2NetRegressor
from s2spark.cli.session import QUICK_START
from s2spark.cli.user_settings import merge_settings
from s2spark.report.plots import render_image
from s2spark.spark.first_pass import NarrowFirstPass
from s2spark.spark.input_columns import BatchReader, InputColumns

JAVA_OPTIONS = "spark.driver.defaultJavaOptions"


@pytest.fixture
def conf_directory(tmp_path, monkeypatch):
    for name in ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "SPARK_SUBMIT_OPTS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    return tmp_path


def test_user_java_options_override_the_command_defaults(conf_directory, monkeypatch):
    assert JAVA_OPTIONS in merge_settings(QUICK_START, {"spark.driver.extraJavaOptions": "-Dname=value"})
    assert JAVA_OPTIONS not in merge_settings(QUICK_START, {"spark.driver.extraJavaOptions": "-XX:+UseG1GC"})
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:+UseZGC")
    assert JAVA_OPTIONS not in merge_settings(QUICK_START, {})


def test_user_settings_override_the_command_defaults(conf_directory):
    (conf_directory / "spark-defaults.conf").write_text("spark.driver.memory 3g\n# spark.ui.enabled true\n")
    defaults = {
        "spark.driver.memory": "1g",
        "spark.ui.enabled": "false",
        "spark.sql.adaptive.enabled": "false",
    }
    settings = {"spark.sql.adaptive.enabled": "true"}
    assert merge_settings(defaults, settings) == {"spark.ui.enabled": "false", **settings}


def test_fit_does_not_freeze_the_workers_garbage_collector(spark):
    rows = spark.range(20, numPartitions=2).selectExpr("array(double(id)) as features", "id % 3 as label")
    S2NetRegressor(gamma1=0).fit(rows)

    def get_freeze_count(batches):
        # worker/preloading_daemon.py sets this variable.
        count = gc.get_freeze_count() - int(os.environ["DAEMON_FREEZE_COUNT"])
        yield from (batch.assign(id=count) for batch in batches)

    counts = spark.range(4, numPartitions=4).mapInPandas(get_freeze_count, "id long").collect()
    assert max(row.id for row in counts) <= 0


@pytest.mark.slow
def test_a_worker_unpickles_the_first_pass_without_importing_pyspark_ml():
    program = "import pickle, sys; pickle.load(sys.stdin.buffer); assert 'pyspark.ml' not in sys.modules"
    payload = cloudpickle.dumps((NarrowFirstPass, BatchReader, InputColumns))
    subprocess.run([sys.executable, "-c", program], input=payload, check=True)


def test_overlapping_plots_leave_rcparams_unchanged():
    original = dict(matplotlib.rcParams.copy())
    first_started, second_started, first_finished = (threading.Event() for _ in range(3))

    def draw_first_figure(figure):
        first_started.set()
        second_started.wait(timeout=0.5)

    def draw_second_figure(figure):
        second_started.set()
        first_finished.wait(timeout=10)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(render_image, draw_first_figure)
        first_started.wait(timeout=10)
        second = pool.submit(render_image, draw_second_figure)
        first.result()
        first_finished.set()
        second.result()
    assert dict(matplotlib.rcParams.copy()) == original
