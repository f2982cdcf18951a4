"""Move Spark's archives to the end of `sys.path` in each Python process that has this directory on PYTHONPATH.

The archives contain no bytecode, so a worker would compile PySpark at every start.
"""

import sys

SPARK_ARCHIVES = ("pyspark.zip", "-src.zip", ".jar")

sys.path.sort(key=lambda entry: entry.endswith(SPARK_ARCHIVES))
