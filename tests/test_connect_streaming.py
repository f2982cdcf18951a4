"""`foreachBatch` on a Spark Connect server that has only the executors' libraries."""

import os
import subprocess
import sys

import pytest
from cli_helpers import ROOT, build_subprocess_environment

CLIENT = """
import os, sys
from pathlib import Path
from connect_server import run_connect_server
from pyspark.sql import SparkSession
from spark_settings import DAEMON_DIRECTORY, SESSION_SETTINGS
from s2spark import S2NetRegressor, S2NetSearch

os.chdir(sys.argv[1])
# The server inherits this path, on which three imports fail.
os.environ["PYTHONPATH"] = os.pathsep.join([sys.argv[1], str(DAEMON_DIRECTORY)])
with run_connect_server(SESSION_SETTINGS) as url, SparkSession.builder.remote(url).getOrCreate() as spark:
    rows = spark.range(60).selectExpr("array(sin(id), cos(3 * id)) as features", "sin(id) as label", "id % 2 as site")
    model = S2NetSearch(estimator=S2NetRegressor(), domainCol="site", numSamples=2).fit(rows)
    rows.write.parquet("rows")

    def check_batch(batch, batch_id):
        adapted = model.adapt(batch)
        counts = [adapted.drift(batch).count(), len(adapted.transform(batch).collect())]
        Path("counts").write_text(str(counts))

    writer = spark.readStream.schema(rows.schema).parquet("rows").writeStream.foreachBatch(check_batch)
    writer.option("checkpointLocation", "checkpoint").trigger(availableNow=True).start().awaitTermination()
"""


@pytest.mark.slow
def test_foreach_batch_needs_no_s2spark_on_the_server(tmp_path):
    pytest.importorskip("grpc")
    for name in ("s2spark", "threadpoolctl", "tqdm"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}')")
    environment = build_subprocess_environment(PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
    # -P keeps the working directory, which has the failing modules, off the client's `sys.path`.
    command = [sys.executable, "-P", "-c", CLIENT, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-5000:]
    assert (tmp_path / "counts").read_text() == "[2, 60]"
