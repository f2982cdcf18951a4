"""The Spark session of a command: the caller's, spark-submit's, a named cluster's, or an embedded one."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import pyspark
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession
from pyspark.sql.utils import is_remote

from s2spark.cli.process_state import restore_process_state
from s2spark.cli.user_settings import merge_settings
from s2spark.exceptions import InputError
from s2spark.spark.private_api import has_local_default_file_system, has_spark_context
from s2spark.table.locations import get_table_name

if TYPE_CHECKING:
    from pyspark import SparkContext

SparkT = TypeVar("SparkT", SparkSession, "SparkContext")

_LOOPBACK = "127.0.0.1"
# Maps each older Spark version to its supported Java versions.
_JAVA_BY_SPARK_VERSION = {"3.5": "Java 8, 11 or 17", "4.0": "Java 17 or 21", "4.1": "Java 17 or 21"}
_SUPPORTED_JAVA = _JAVA_BY_SPARK_VERSION.get(
    ".".join(pyspark.__version__.split(".")[:2]), "Java 17, 21 or 25"
)
_IS_CLIENT_ONLY = not hasattr(pyspark, "SparkContext")  # pyspark-client has no JVM
_MAX_SMALL_INPUT_BYTES = 2**25

# JVM and Spark settings for small inputs. Compile time exceeds query time, so only the C1 compiler is enabled
# and Spark SQL is interpreted. Class loading dominates the remaining startup time, so bytecode verification is
# disabled. -Xms448m satisfies Spark's minimum heap size.
QUICK_START = {
    "spark.driver.defaultJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xms448m -XX:MetaspaceSize=256m "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.artifact.isolation.enabled": "false",
    "spark.sql.ui.explainMode": "simple",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.sql.shuffle.partitions": str(min(8, os.cpu_count() or 1)),
}


@contextmanager
def open_session(args: Namespace) -> Iterator[SparkSession]:
    """Yield the caller's session, or start one. A session started here is stopped on exit, with its settings."""
    if active_session := find_active_session():
        yield active_session
        return
    with _run_spark(args, _create_session) as spark:
        yield spark


@contextmanager
def open_context(args: Namespace) -> Iterator[SparkContext | None]:
    """Start and yield a SparkContext without a session, for tasks that open local paths themselves.

    Yield None if the caller has a session, with Spark Connect, or if paths without a scheme are not local.
    """
    if find_active_session() or _IS_CLIENT_ONLY or is_remote() or _is_remote(_get_master(args)):
        yield None
        return
    with _run_spark(args, _create_context) as context:
        yield context if has_local_default_file_system(context) else None


@contextmanager
def _run_spark(args: Namespace, create: Callable[[dict[str, str]], SparkT]) -> Iterator[SparkT]:
    with restore_process_state():
        spark = _start_spark(args, create)
        try:
            yield spark
        finally:
            with suppress(Exception):  # an error from a terminated JVM must not mask the command's exception
                spark.stop()


def _create_session(settings: dict[str, str]) -> SparkSession:
    return SparkSession.builder.config(map=dict(settings)).getOrCreate()


def _create_context(settings: dict[str, str]) -> SparkContext:
    return pyspark.SparkContext(conf=pyspark.SparkConf().setAll(list(settings.items())))


def find_active_session() -> SparkSession | None:
    """Return the caller's session from any thread, or a new one on the caller's SparkContext, or None."""
    with suppress(PySparkRuntimeError):
        return SparkSession.active()
    return SparkSession.builder.getOrCreate() if has_spark_context() else None


def _get_master(args: Namespace) -> str:
    return args.master or dict(args.conf).get("spark.master") or os.environ.get("SPARK_REMOTE") or "local[*]"


def _is_remote(master: str) -> bool:
    return master.startswith("sc://") or master == os.environ.get("SPARK_REMOTE")


def _is_submitted() -> bool:
    """Return whether spark-submit has started the JVM, with the submitter's settings."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def _is_embedded(args: Namespace) -> bool:
    master = _get_master(args)
    return master.startswith("local") and not (_is_remote(master) or _is_submitted())


def _start_spark(args: Namespace, create: Callable[[dict[str, str]], SparkT]) -> SparkT:
    """Return the session or context that `create` starts from the settings for `args`."""
    settings = dict(args.conf)
    if _is_remote(master := _get_master(args)):
        return create(settings | {"spark.remote": master})
    if _IS_CLIENT_ONLY:
        raise InputError(
            "pyspark-client cannot start Spark. Pass --master sc://host:15002, or install pyspark."
        )
    if _is_submitted():
        if args.master or settings:
            raise InputError("Give --master and --conf to spark-submit, before the name of the job's file.")
        return create({})

    java_home = os.environ.get("JAVA_HOME")
    if not shutil.which("java", path=str(Path(java_home, "bin")) if java_home else None):
        search_location = f"in JAVA_HOME ({java_home})" if java_home else "on PATH"
        raise InputError(
            f"Spark needs {_SUPPORTED_JAVA}, and there is no java {search_location}. Install it, or set JAVA_HOME."
        )
    required_settings, defaults = {"spark.master": master}, {"spark.app.name": f"s2spark {args.command}"}
    if _is_embedded(args):
        required_settings |= {"spark.driver.host": _LOOPBACK, "spark.driver.bindAddress": _LOOPBACK}
        defaults |= _build_embedded_settings(args)
        os.environ.setdefault("SPARK_LOCAL_IP", _LOOPBACK)
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    # Spark's launch scripts locate the pyspark package with this interpreter.
    os.environ.setdefault("PYSPARK_DRIVER_PYTHON", sys.executable)
    if not args.verbose:
        log_config_uri = Path(__file__).with_name("log4j2.properties").as_uri()
        defaults["spark.driver.extraJavaOptions"] = f"-Dlog4j2.configurationFile={log_config_uri}"
    with nullcontext() if args.verbose else _capture_launch_output():
        return create(required_settings | merge_settings(defaults, settings))


def _build_embedded_settings(args: Namespace) -> dict[str, str]:
    settings = {
        # Half of the available memory, in MiB. The remainder is reserved for Python processes.
        "spark.driver.memory": f"{max(1024, _get_memory_bytes() // 2**21)}m",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.icu.caseMappings.enabled": "false",  # ICU initialization takes about 1 second
    }
    if any(map(get_table_name, [*_get_inputs(args), vars(args).get("output") or ""])):
        # The Hive catalog persists tables, unlike the default in-memory catalog.
        settings["spark.sql.catalogImplementation"] = "hive"
    return settings | QUICK_START if _has_small_inputs(args) else settings


def _get_inputs(args: Namespace) -> list[str]:
    return [location for role in ("input", "unlabeled", "validation") if (location := vars(args).get(role))]


def _has_small_inputs(args: Namespace) -> bool:
    return sum(map(_get_size_bytes, _get_inputs(args))) < _MAX_SMALL_INPUT_BYTES


def _get_memory_bytes() -> int:
    """Return the physical memory in bytes, or the container's limit if that is lower."""
    limits = []
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for file in ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits, default=2**33)


def _get_size_bytes(location: str) -> float:
    path = Path(location)
    if not path.exists():  # `location` may be a URI, a glob pattern or a table name
        return float("inf")
    return sum(file.stat().st_size for file in [path, *path.rglob("*")])


@contextmanager
def _capture_launch_output() -> Iterator[None]:
    """Redirect the output of a JVM launched in the block to a temporary file, and quote it if the launch fails."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        original_descriptors = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        for descriptor in original_descriptors:
            os.dup2(log.fileno(), descriptor)
        try:
            yield
        except Exception as error:
            if "JAVA_GATEWAY_EXITED" not in str(error):
                raise
            log.seek(0)
            error_lines = [line for line in log if line.strip() and not line.startswith(("\tat ", "WARNING"))]
            raise InputError(
                f"Java did not start (Spark needs {_SUPPORTED_JAVA}): {''.join(error_lines[:2])[:300]}"
            ) from None
        finally:
            for descriptor, original in original_descriptors.items():
                os.dup2(original, descriptor)
                os.close(original)
