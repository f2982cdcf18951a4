"""Merge a command's default Spark settings with the user's, which take precedence."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

import pyspark

_JAVA_OPTIONS = "spark.driver.defaultJavaOptions"
_JAVA_OPTION_VARIABLES = (
    "JAVA_TOOL_OPTIONS",
    "JDK_JAVA_OPTIONS",
    "_JAVA_OPTIONS",
    "SPARK_SUBMIT_OPTS",
    "PYSPARK_SUBMIT_ARGS",
)
_JAVA_TUNING_OPTION = re.compile(r"-X(X:|m[sxn])")
_PROPERTY = re.compile(r"^[ \t]*(spark\.[^\s=:]+)[ \t=:]*(.*)", re.MULTILINE)


def merge_settings(defaults: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, str]:
    """Return `settings`, plus the `defaults` that neither they, spark-defaults.conf nor the environment override."""
    user_settings = _read_spark_defaults() | dict(settings)
    overridden = set(user_settings)
    java_options = [
        user_settings.get("spark.driver.extraJavaOptions", ""),
        *(os.environ.get(name, "") for name in _JAVA_OPTION_VARIABLES),
    ]
    # User JVM tuning options replace all default options, because the JVM rejects two garbage collectors.
    if any(map(_JAVA_TUNING_OPTION.search, java_options)):
        overridden.add(_JAVA_OPTIONS)
    if "SPARK_DRIVER_MEMORY" in os.environ:
        overridden.add("spark.driver.memory")
    return {name: value for name, value in defaults.items() if name not in overridden} | dict(settings)


def _read_spark_defaults() -> dict[str, str]:
    """Return the settings of spark-defaults.conf. Spark applies them only where no other source sets the name."""
    spark_home = os.environ.get("SPARK_HOME") or Path(pyspark.__file__).parent
    path = Path(os.environ.get("SPARK_CONF_DIR") or Path(spark_home, "conf"), "spark-defaults.conf")
    return dict(_PROPERTY.findall(path.read_text(errors="replace"))) if path.is_file() else {}
