"""All calls into Spark's private API, which another version or vendor of Spark may lack.

A function that only saves time is `optional`: it returns None on failure, and its caller uses the public API.
"""

from __future__ import annotations

import base64
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import pyarrow as pa
import pyspark
from pyspark.ml.wrapper import JavaWrapper
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from s2spark.core.arrays import Array
from s2spark.spark.process_local import ProcessLocal
from s2spark.spark.session import is_classic

P = ParamSpec("P")
T = TypeVar("T")

_PYTHON_OPERATOR = re.compile("Arrow|Pandas|Python")
_CHUNK_VALUES = 2**19
_OBJECT_EXPRESSIONS = "sql.catalyst.expressions.objects"
_UNSAFE_ARRAY = "org.apache.spark.sql.catalyst.expressions.UnsafeArrayData"
_UTF8_STRING = "org.apache.spark.unsafe.types.UTF8String"
_PROBE_VALUES = 0.1, -2.5, 3e300
# Maps (JVM, column name) to the result of `_build_double_bytes`, which takes about a hundred calls to the JVM.
_DOUBLE_BYTES_COLUMNS: ProcessLocal[dict[tuple[Any, str], Column | None]] = ProcessLocal(dict)


def optional(function: Callable[P, T]) -> Callable[P, T | None]:
    @wraps(function)
    def call_or_none(*args: P.args, **kwargs: P.kwargs) -> T | None:
        with suppress(Exception):  # py4j and the JVM raise various exception types for a missing member
            return function(*args, **kwargs)
        return None

    return call_or_none


@optional
def get_partition_count(frame: DataFrame) -> int | None:
    """Return the partition count, or None if determining it would run part of the query."""
    query = frame._jdf.queryExecution()
    is_adaptive = query.executedPlan().nodeName() == "AdaptiveSparkPlan"
    return None if is_adaptive else int(query.toRdd().getNumPartitions())


@optional
def runs_no_python(frame: DataFrame) -> bool:
    """Return whether computing `frame` runs no Python UDF. UDFs below a materialized cache do not count."""
    plan = frame._jdf.queryExecution().optimizedPlan()
    operator_count, leaves = len(_PYTHON_OPERATOR.findall(plan.toString())), plan.collectLeaves()
    for leaf in map(leaves.apply, range(leaves.size() if operator_count else 0)):
        if leaf.nodeName() == "InMemoryRelation" and leaf.cacheBuilder().isCachedColumnBuffersLoaded():
            operator_count -= len(_PYTHON_OPERATOR.findall(leaf.toString()))
    return operator_count <= 0


@optional
def describe_optimized_plan(frame: DataFrame) -> str:
    """Return the optimized plan with its size estimates, as `explain("cost")` prints it."""
    if is_classic(frame.sparkSession):
        plans = frame._jdf.queryExecution().stringWithStats()
    else:
        plans = frame._explain_string(mode="cost")  # type: ignore[operator]
    return str(plans.partition("== Optimized Logical Plan ==")[2].partition("\n== Physical Plan ==")[0])


@optional
def is_deterministic(frame: DataFrame) -> bool:
    return bool(frame._jdf.queryExecution().optimizedPlan().deterministic())


@optional
def select_double_bytes(spark: SparkSession, name: str) -> Column | None:
    """Return the bytes of the column `name`, of double arrays without null elements, or None if Spark cannot."""
    if not is_classic(spark):
        return None
    if (key := (spark._jvm, name)) not in (columns := _DOUBLE_BYTES_COLUMNS.value):
        columns[key] = _build_double_bytes(spark, name)
    return columns[key]


@optional
def _build_double_bytes(spark: SparkSession, name: str) -> Column | None:
    """Return a Catalyst expression that copies the array's memory, if it is correct for `_PROBE_VALUES`."""
    jvm: Any = spark._jvm

    def get_class(class_name: str) -> Any:
        return getattr(jvm, f"org.apache.spark.{class_name}")

    def load_class(class_name: str) -> Any:
        return get_class("util.Utils").classForName(class_name, True, False)

    def to_object_type(class_name: str) -> Any:
        return get_class("sql.types.ObjectType")(load_class(class_name))

    def to_expression(sql: str) -> Any:
        return spark._jsparkSession.expression(F.expr(sql)._jc)

    to_sequence, types = jvm.PythonUtils.toSeq, get_class("sql.types.DataTypes")
    # The input types, and the flags propagateNull, returnNullable and isDeterministic.
    options = to_sequence([]), True, False, True

    def invoke(target: Any, method: str, result_type: Any) -> Any:
        return get_class(f"{_OBJECT_EXPRESSIONS}.Invoke")(
            target, method, result_type, to_sequence([]), *options
        )

    def invoke_factory(class_name: str, method: str, *arguments: Any) -> Any:
        signature = load_class(class_name), to_object_type(class_name), method, to_sequence(list(arguments))
        return get_class(f"{_OBJECT_EXPRESSIONS}.StaticInvoke")(
            *signature, *options, jvm.scala.Option.empty()
        )

    def to_java_array(sql: str) -> Any:
        return invoke(to_expression(sql), "toDoubleArray", to_object_type("[D"))

    # The size of a Java array's header depends on the JVM's options, so each executor evaluates it.
    probe_array = invoke_factory(_UNSAFE_ARRAY, "fromPrimitiveArray", to_java_array("array(0d)"))
    header_size = invoke(probe_array, "getBaseOffset", types.LongType)
    byte_count = to_expression(f"8 * array_size(`{name}`)")
    memory = invoke_factory(_UTF8_STRING, "fromAddress", to_java_array(f"`{name}`"), header_size, byte_count)
    column = Column(
        get_class("sql.classic.ExpressionUtils").column(invoke(memory, "getBytes", types.BinaryType))
    )
    # The optimizer evaluates a query on literal rows, so this starts no job.
    probe = spark.sql(
        f"values (array({', '.join(f'{value}d' for value in _PROBE_VALUES)})) as probe(`{name}`)"
    )
    return column if probe.select(column).collect()[0][0] == np.array(_PROBE_VALUES).tobytes() else None


def collect_batches(frame: DataFrame) -> list[pa.RecordBatch]:
    """Return the rows as Arrow batches, several times faster than `collect`. Spark 3 has no public API for it."""
    if hasattr(frame, "toArrow"):
        return frame.toArrow().to_batches()
    if hasattr(frame, "_collect_as_arrow"):
        return frame._collect_as_arrow()  # type: ignore[operator]
    return pa.Table.from_pandas(frame.toPandas()).to_batches()


def create_java_object(name: str, *arguments: Any) -> Any:
    """Construct the JVM class `name`. Spark's models have no public constructors."""
    return JavaWrapper._new_java_obj(name, *arguments)


def transform_in_jvm(model: Any, frame: DataFrame) -> DataFrame:
    """Apply the JVM `model` directly. A Python wrapper would transfer all its Params on each call."""
    return DataFrame(model.transform(frame._jdf), frame.sparkSession)


@optional
def cache_rows(matrix: Any) -> Callable[[], Any]:
    """Cache a RowMatrix's rows in the JVM, and return the call that releases them."""
    rows = matrix._java_matrix_wrapper._java_model.rows().cache()
    return lambda: rows.unpersist(False)


@optional
def fetch_right_vectors(svd: Any) -> Array:
    """Return the values of V."""
    return _fetch_doubles(svd._java_model.V().values())


@optional
def fetch_gram_matrix(matrix: Any) -> Array:
    """Return the values of the RowMatrix's `computeGramianMatrix`."""
    return _fetch_doubles(matrix._java_matrix_wrapper._java_model.computeGramianMatrix().values())


def _fetch_doubles(array: Any) -> Array:
    """Return the JVM's `array`, transferred as Base64 in chunks, because py4j decodes bytes one at a time."""
    # py4j searches the class path for each part of a dotted name, so the classes are looked up by their full names.
    byte_buffer, charsets, encoders = (
        getattr(SparkSession.active()._jvm, f"java.{name}")
        for name in ("nio.ByteBuffer", "nio.charset.StandardCharsets", "util.Base64")
    )
    values = np.empty(len(array))
    for start in range(0, len(values), _CHUNK_VALUES):
        chunk = values[start : start + _CHUNK_VALUES]
        buffer = byte_buffer.allocate(chunk.nbytes)
        buffer.asDoubleBuffer().put(array, start, len(chunk))
        text = charsets.US_ASCII.decode(encoders.getEncoder().encode(buffer))
        chunk[:] = np.frombuffer(base64.b64decode(text.toString()), ">f8")
    return values


def has_jvm() -> bool:
    """Return whether this process is connected to a JVM. The connection persists after `SparkSession.stop`."""
    return hasattr(pyspark, "SparkContext") and pyspark.SparkContext._gateway is not None


def has_spark_context() -> bool:
    return has_jvm() and pyspark.SparkContext._active_spark_context is not None


def disconnect_jvm() -> None:
    """Disconnect from the JVM, so that the next session launches another. One that PySpark launched then exits."""
    gateway: Any = pyspark.SparkContext._gateway
    pyspark.SparkContext._gateway = pyspark.SparkContext._jvm = None
    gateway.shutdown()
    if gateway.proc is not None:
        gateway.proc.stdin.close()  # the gateway server exits on EOF on stdin
        # Reap the JVM process without blocking the caller.
        threading.Thread(target=gateway.proc.wait, daemon=True).start()


def get_hadoop_configuration(spark: SparkSession) -> Any:
    """Return the Hadoop configuration of Spark's readers, including session settings such as storage keys."""
    return spark._jsparkSession.sessionState().newHadoopConf()


def has_local_default_file_system(context: Any) -> bool:
    """Return whether the SparkContext `context` resolves a path without a scheme on the local file system."""
    return bool(context._jsc.hadoopConfiguration().get("fs.defaultFS").startswith("file:"))


def get_hadoop_package(spark: SparkSession) -> Any:
    return spark._jvm.org.apache.hadoop.fs  # type: ignore[union-attr]


def delete_path(spark: SparkSession, path: str) -> None:
    """Delete a file or a directory, if it exists, as Spark's own writers do before they overwrite."""
    if is_classic(spark):
        classes = get_hadoop_package(spark)
        classes.Path(path).getFileSystem(get_hadoop_configuration(spark)).delete(classes.Path(path), True)
    else:
        # Deferred import: requires the optional grpc package.
        from pyspark.ml.connect.readwrite import RemoteMLWriter

        RemoteMLWriter.handleOverwrite(path, True)
