"""The suite's options, and one Spark session for each process: classic or Connect."""

import os
import sys
from contextlib import ExitStack

import pytest
from connect_server import run_connect_server
from spark_settings import DAEMON_DIRECTORY, FAST_SQL_SETTINGS, SESSION_SETTINGS, write_spark_defaults

os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # idle BLAS threads busy-wait, which slows parallel test processes
# With huge pages for malloc, the JVMs and the Python subprocesses have fewer page faults and TLB misses.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")

MAX_PROCESS_COUNT = 4  # each process starts a JVM


def pytest_addoption(parser):
    parser.addoption("--spark", choices=["classic", "connect"], default="classic")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_xdist_auto_num_workers(config):
    """Run the whole suite in parallel, and paths that are named on the command line in this process."""
    if config.args_source == pytest.Config.ArgsSource.ARGS:
        return 0
    return min(os.cpu_count() or 1, MAX_PROCESS_COUNT)


def pytest_generate_tests(metafunc):
    """On Spark Connect, run each `caching` test with and without a cache."""
    if (
        metafunc.definition.get_closest_marker("caching")
        and metafunc.config.getoption("--spark") == "connect"
    ):
        cases = [
            pytest.param(True, id="cache"),
            pytest.param(False, id="no cache", marks=pytest.mark.connect),
        ]
        metafunc.parametrize("has_cache", cases, indirect=True)


@pytest.hookimpl(tryfirst=True)  # the markers must be added before -m selects by them
def pytest_collection_modifyitems(config, items):
    # pytest-xdist schedules whole files in this order, so files that contain a `last` test are sorted last.
    last_paths = {item.path for item in items if item.get_closest_marker("last")}
    items.sort(key=lambda item: (item.path in last_paths, bool(item.get_closest_marker("last"))))
    for item in items:
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.spark)
        if item.get_closest_marker("classic") and config.getoption("--spark") != "classic":
            item.add_marker(pytest.mark.skip(reason="needs classic Spark"))
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory):
    from pyspark.sql import SparkSession

    mode = request.config.getoption("--spark")
    settings = {
        **SESSION_SETTINGS,
        "spark.local.dir": str(tmp_path_factory.mktemp("spark-local")),
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("PYTHONPATH", str(DAEMON_DIRECTORY), prepend=os.pathsep)
        if mode == "classic":
            builder = SparkSession.builder.config(map=settings)
            builder.config("spark.sql.artifact.isolation.enabled", "false")
        else:
            builder = SparkSession.builder.remote(stack.enter_context(run_connect_server(settings)))
        session = builder.getOrCreate()
        stack.callback(session.stop)
        yield session


@pytest.fixture(autouse=True)
def has_cache(request, tmp_path_factory):
    """Whether DataFrames can be cached. It is False in the "no cache" case of a `caching` test."""
    if getattr(request, "param", True):
        yield True
        return
    with pytest.MonkeyPatch.context() as patch:
        disable_cache(patch)
        # Without caching, Spark's tuners and `OneVsRest` require a temporary directory.
        patch.setenv("SPARKML_TEMP_DFS_PATH", str(tmp_path_factory.mktemp("spark-ml")))
        yield False


@pytest.fixture
def subprocess_settings(tmp_path_factory, monkeypatch):
    """Give the tests' settings to each Spark session that a subprocess starts with this process's environment."""
    monkeypatch.setenv("SPARK_CONF_DIR", write_spark_defaults(tmp_path_factory.mktemp("spark-conf")))
    monkeypatch.setenv("PYTHONPATH", str(DAEMON_DIRECTORY), prepend=os.pathsep)


@pytest.fixture(scope="module")
def default_sql_settings(spark):
    """Run a module with code generation and adaptive query execution, as a user's session does."""
    original_settings = {name: spark.conf.get(name) for name in FAST_SQL_SETTINGS}
    for name in original_settings:
        spark.conf.unset(name)
    yield
    for name, value in original_settings.items():
        spark.conf.set(name, value)


def disable_cache(patch):
    """Make caching raise, as on serverless Databricks. An open-source server has no such setting."""
    from pyspark.errors import AnalysisException
    from pyspark.sql.connect.dataframe import DataFrame

    def raise_unsupported(*args, **kwargs):
        raise AnalysisException(
            "[NOT_SUPPORTED_WITH_SERVERLESS] PERSIST TABLE is not supported on serverless compute."
        )

    for method in ["cache", "persist", "unpersist", "checkpoint", "localCheckpoint"]:
        patch.setattr(DataFrame, method, raise_unsupported)
