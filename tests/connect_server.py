"""A Spark Connect server in its own process, so that the tests' process has no JVM to fall back on."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def run_connect_server(settings):
    """Serve on a free loopback port inside the block, and yield the URL."""
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        port = free_socket.getsockname()[1]
    settings = {
        **settings,
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
    }
    # The authentication token is read by both the client and the server subprocess.
    os.environ["SPARK_CONNECT_AUTHENTICATE_TOKEN"] = secrets.token_hex()
    command = [sys.executable, __file__, json.dumps(settings)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert "ready\n" in iter(server.stdout.readline, ""), "the Spark Connect server did not start"
        yield f"sc://localhost:{port}"


if __name__ == "__main__":
    from pyspark.sql import SparkSession

    spark = SparkSession.builder.config(map=json.loads(sys.argv[1])).getOrCreate()
    print("ready", flush=True)
    sys.stdout = sys.stderr
    sys.stdin.read()  # blocks until the parent process closes the pipe or exits
    spark.stop()
