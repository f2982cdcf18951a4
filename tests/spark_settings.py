"""The Spark settings of the tests' sessions, which minimize the CPU time of queries on small data."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

DAEMON_DIRECTORY = Path(__file__).with_name("worker")
JAR_DIRECTORY = Path(find_spec("pyspark").origin).with_name("jars")

# The JVM searches the class path in order, so the most frequently used jars are listed first.
JAR_PREFIXES = [
    "spark-catalyst",
    "spark-sql",
    "scala-library",
    "spark-core",
    "scala-reflect",
    "log4j-",
    "hadoop-client-",
    "jackson-databind",
    "arrow-",
    "janino",
    "spark-",
    "parquet-",
    "breeze",
    "antlr4-",
    "netty-common",
]
CLASS_PATH = os.pathsep.join(
    str(path) for prefix in JAR_PREFIXES for path in sorted(JAR_DIRECTORY.glob(f"{prefix}*.jar"))
)
JAVA_OPTIONS = " ".join(
    [
        "-XX:TieredStopAtLevel=1",
        "-XX:ReservedCodeCacheSize=256m",  # a long session exhausts the C1-only default of 48 MB
        "-XX:+UseSerialGC",
        "-XX:MetaspaceSize=512m",
        "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote",
        # Spark's classes have many times more symbols than the default table has buckets.
        "-XX:+UnlockExperimentalVMOptions -XX:SymbolTableSize=1048576",
        *(["-XX:+UseTransparentHugePages"] if sys.platform == "linux" else []),
    ]
)
# Code generation and adaptive execution are disabled, because their overhead exceeds the query time on small data.
FAST_SQL_SETTINGS = {
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.adaptive.enabled": "false",
}
SESSION_SETTINGS = {
    "spark.master": "local[2]",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.memory": "2g",
    "spark.driver.extraClassPath": CLASS_PATH,
    # A small young generation reuses its memory pages, which avoids page faults.
    "spark.driver.extraJavaOptions": f"{JAVA_OPTIONS} -Xms2g -Xmn256m",
    "spark.python.daemon.module": "preloading_daemon",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.broadcast.checksum": "false",
    "spark.broadcast.compress": "false",
    "spark.sql.dataFrameQueryContext.enabled": "false",
    "spark.sql.lightweightPlanChangeValidation": "false",
    "spark.sql.shuffle.partitions": "2",
    "spark.sql.ui.explainMode": "simple",
    "spark.sql.ui.retainedExecutions": "20",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    **FAST_SQL_SETTINGS,
}


def write_spark_defaults(directory, settings=SESSION_SETTINGS):
    """Write `settings` to spark-defaults.conf in `directory`, and return it as a value for SPARK_CONF_DIR."""
    lines = [f"{name} {value}\n" for name, value in settings.items()]
    (directory / "spark-defaults.conf").write_text("".join(lines))
    return str(directory)
