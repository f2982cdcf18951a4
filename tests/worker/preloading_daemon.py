"""Spark's daemon for Python workers, with the libraries imported before it forks. It imports no s2spark."""

import gc
import os
import sys
from importlib import import_module

from sitecustomize import SPARK_ARCHIVES

PRELOADED_MODULES = [
    "pandas",
    "pyarrow.compute",
    "pyspark.ml.linalg",
    "scipy.linalg",
    "scipy.optimize",
    "scipy.sparse.csgraph",
    "scipy.sparse.linalg",
    "scipy.spatial",
    "scipy.special",
    "scipy.stats",
]

if __name__ == "__main__":
    os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"  # no thread may start before a fork
    from pyspark import daemon

    for name in PRELOADED_MODULES:
        import_module(name)
    # Spark 3.5 rereads the index of each cached archive before each task.
    for entry in [entry for entry in sys.path_importer_cache if entry.endswith(SPARK_ARCHIVES)]:
        del sys.path_importer_cache[entry]

    gc.freeze()  # excludes the preloaded modules from the garbage collection that Spark runs after each task
    os.environ["DAEMON_FREEZE_COUNT"] = str(gc.get_freeze_count())
    daemon.manager()
