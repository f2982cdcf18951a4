"""The rows of a table as Spark provides them: typed columns, or raw input that each task decodes.

Spark copies every value at every step, so CSV fields become Spark columns only where a caller needs them.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, DataType, LongType, NumericType, StringType, StructField, StructType

from s2spark.report.row_numbers import ROW_NUMBER, add_row_numbers
from s2spark.spark.aggregate import Aggregator, aggregate
from s2spark.spark.batches import limit_batch_size
from s2spark.spark.messages import Partials
from s2spark.spark.serialization import serialize_task
from s2spark.spark.session import is_spark_3
from s2spark.spark.udfs import create_batch_udf, force_row_input
from s2spark.table import sql
from s2spark.table.column_profile import ColumnProfile
from s2spark.table.source import Batches, BatchSource, LocalSource, Table, take_first_rows
from s2spark.table.text import to_text

T = TypeVar("T")
BatchFunction = Callable[[Batches], Batches]
Predicate = Callable[[pa.RecordBatch], pa.Array]

_PARTIAL_BYTES_PER_COLUMN = 200
# Size limit in bytes of a local relation. Larger query plans are slow to analyze and to serialize.
_MAX_LOCAL_RELATION_BYTES = 2**23
_UDF_RESULT = "s2spark_computed"


class Computation(NamedTuple):
    """Columns that Python computes from a batch that has the columns `inputs`."""

    inputs: Sequence[str]
    types: Mapping[str, DataType]  # maps each output name to its Spark type
    compute: Callable[[pa.RecordBatch], Sequence[pa.Array]]


class SparkSource(BatchSource):
    """Rows that Spark tasks read."""

    @abstractmethod
    def _build_input_frame(self, columns: Sequence[str]) -> tuple[DataFrame, BatchFunction]:
        """Return a DataFrame, and the function that converts its batches to batches that have `columns`."""

    def _count_sent_values(self, columns: Sequence[str]) -> int:
        """Return the number of values per row that Spark sends to Python in order to read `columns`."""
        return len(columns)

    @abstractmethod
    def select(self, columns: Sequence[str], *computations: Computation) -> DataFrame:
        """Return the unchanged `columns`, followed by the outputs of `computations`."""

    @abstractmethod
    def add_row_numbers(self) -> SparkSource:
        """Return a source that also has `ROW_NUMBER`, from 1."""

    @property
    def session(self) -> SparkSession:
        return self._build_input_frame([])[0].sparkSession

    def map_batches(
        self, function: BatchFunction, schema: StructType | str, columns: Sequence[str]
    ) -> DataFrame:
        """Return the DataFrame of `function` applied to each partition's batches, which have at least `columns`."""
        rows, decode = self._build_input_frame(columns)

        def map_partition(batches: Batches) -> Batches:
            return function(decode(batches))

        return rows.mapInArrow(serialize_task(rows.sparkSession, map_partition), schema)

    def aggregate(self, function: Callable[[Batches], T], columns: Sequence[str]) -> T:
        rows, decode = self._build_input_frame(columns)
        with limit_batch_size(rows, self._count_sent_values(columns)):
            return aggregate_batches(rows, lambda batches: function(decode(batches)), len(columns))

    def read_head(self, row_count: int, columns: Sequence[str]) -> pa.Table:
        names = list(dict.fromkeys(columns))
        schema = pa.schema([(f"c{index}", pa.string()) for index in range(len(names))])

        def convert_batches(batches: Batches) -> Batches:
            for batch in take_first_rows(batches, row_count):
                yield pa.record_batch([to_text(batch[name]) for name in names], schema=schema)

        texts = self.map_batches(convert_batches, _build_schema([StringType()] * len(names)), names)
        rows = texts.limit(row_count).collect()
        return pa.table(
            {
                name: pa.array([row[column_index] for row in rows], pa.string())
                for column_index, name in enumerate(names)
            }
        )


@dataclass(frozen=True)
class FrameSource(SparkSource):
    """The typed columns of a catalog table, or of files in any format but CSV."""

    rows: DataFrame

    @property
    def frame(self) -> DataFrame:
        return self.rows

    def _build_inputs(self, columns: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the distinct `columns`, and SQL for each as a number or, for any other type, as a string."""
        names = list(dict.fromkeys(columns))
        types = {field.name: field.dataType for field in self.rows.schema}

        def build_input(index: int, name: str) -> str:
            needs_no_cast = isinstance(types[name], NumericType) or types[name] == StringType()
            # The cast to binary removes a collation.
            template = "{}" if needs_no_cast else "string(binary(string({})))"
            return f"{template.format(sql.quote_column(name))} as c{index}"

        if not names:  # a batch without columns has no row count
            return [_UDF_RESULT], ["0 as c0"]
        return names, [build_input(index, name) for index, name in enumerate(names)]

    def _build_input_frame(self, columns: Sequence[str]) -> tuple[DataFrame, BatchFunction]:
        names, expressions = self._build_inputs(columns)
        return self.rows.selectExpr(*expressions), lambda batches: (
            pa.record_batch(batch.columns, names=names) for batch in batches
        )

    def _apply_udf(self, function: Predicate, return_type: str, columns: Sequence[str]) -> Column:
        names, expressions = self._build_inputs(columns)
        udf = create_batch_udf(
            self.rows, lambda batch: function(pa.record_batch(batch.columns, names=names)), return_type
        )
        # `asNondeterministic` prevents Spark from duplicating the UDF call in each pushed-down filter.
        return udf.asNondeterministic()(F.expr(f"struct({', '.join(expressions)})"))  # type: ignore[attr-defined]

    def select(self, columns: Sequence[str], *computations: Computation) -> DataFrame:
        column_references = list(map(sql.quote_column, columns))
        if not computations:
            return self.rows.selectExpr(*column_references)
        inputs, types, compute = _combine_computations(computations)
        schema = _build_schema(list(types.values()))
        field_names = schema.names
        result = self._apply_udf(
            lambda batch: pa.StructArray.from_arrays(compute(batch), field_names),
            schema.simpleString(),
            inputs,
        )
        rows = force_row_input(self.rows).withColumn(_UDF_RESULT, result)
        return rows.selectExpr(*column_references, f"{_UDF_RESULT}.*").toDF(*columns, *types)

    def filter(self, predicate: Predicate, columns: Sequence[str]) -> FrameSource:
        rows = force_row_input(self.rows).withColumn(
            _UDF_RESULT, self._apply_udf(predicate, "boolean", columns)
        )
        return FrameSource(rows.where(_UDF_RESULT).drop(_UDF_RESULT))

    def add_row_numbers(self) -> FrameSource:
        return FrameSource(add_row_numbers(self.rows))


@dataclass(frozen=True)
class DecodedSource(SparkSource):
    """String columns that `decode` parses from each partition of `raw_rows`, such as the lines of CSV files."""

    raw_rows: DataFrame
    decode: BatchFunction
    names: Sequence[str]

    @cached_property
    def frame(self) -> DataFrame:
        return self.select(self.names)

    def _build_input_frame(self, columns: Sequence[str]) -> tuple[DataFrame, BatchFunction]:
        return self.raw_rows, self.decode

    def _count_sent_values(self, columns: Sequence[str]) -> int:
        return len(self.names)

    def select(self, columns: Sequence[str], *computations: Computation) -> DataFrame:
        _, types, compute = _combine_computations(computations)
        column_types = [LongType() if name == ROW_NUMBER else StringType() for name in columns]
        schema = _build_schema([*column_types, *types.values()])
        field_names = schema.names

        def select_columns(batches: Batches) -> Batches:
            for batch in batches:
                yield pa.record_batch([*batch.select(columns).columns, *compute(batch)], names=field_names)

        return self.map_batches(select_columns, schema, self.names).toDF(*columns, *types)

    def filter(self, predicate: Predicate, columns: Sequence[str]) -> DecodedSource:
        decode = self.decode
        return replace(
            self,
            decode=lambda raw_batches: filter(
                len, (batch.filter(predicate(batch)) for batch in decode(raw_batches))
            ),
        )

    def add_row_numbers(self) -> DecodedSource:
        decode = self.decode
        partition_sizes = self.aggregate(
            lambda batches: [(_get_partition_index(), sum(map(len, batches)))], self.names
        )

        def append_row_numbers(raw_batches: Batches) -> Batches:
            start = 1 + sum(
                row_count for index, row_count in partition_sizes if index < _get_partition_index()
            )
            for batch in decode(raw_batches):
                row_numbers, start = np.arange(start, start + len(batch), dtype=np.int64), start + len(batch)
                yield pa.record_batch([*batch.columns, row_numbers], names=[*batch.schema.names, ROW_NUMBER])

        return replace(self, decode=append_row_numbers, names=[*self.names, ROW_NUMBER])


class DriverSource(DecodedSource):
    """A small table in the driver's memory, so that profiling it runs no Spark job. `decode` ignores its input."""

    @classmethod
    def from_local(cls, spark: SparkSession, source: LocalSource) -> DriverSource:
        batches = list(source.read_batches())
        return cls(spark.range(1, numPartitions=1), lambda _: iter(batches), source.schema.names)

    def aggregate(self, function: Callable[[Batches], T], columns: Sequence[str]) -> T:
        return function(self.decode(iter([])))

    def read_head(self, row_count: int, columns: Sequence[str]) -> pa.Table:
        return pa.Table.from_batches(take_first_rows(self.decode(iter([])), row_count)).select(columns)

    def map_batches(
        self, function: BatchFunction, schema: StructType | str, columns: Sequence[str]
    ) -> DataFrame:
        spark, results, byte_count = self.raw_rows.sparkSession, [], 0
        if not is_spark_3(spark):  # Spark 3 cannot create a DataFrame from an Arrow table
            for batch in function(self.decode(iter([]))):
                results.append(batch)
                if (byte_count := byte_count + batch.nbytes) > _MAX_LOCAL_RELATION_BYTES:
                    break
        if results and byte_count <= _MAX_LOCAL_RELATION_BYTES:
            return spark.createDataFrame(pa.Table.from_batches(results), schema)
        return super().map_batches(function, schema, columns)


def get_spark_source(table: Table) -> SparkSource:
    assert isinstance(table.source, SparkSource)
    return table.source


def get_type_name(data_type: DataType) -> str:
    """Return the `Field.type_name` of a Spark type."""
    element_type = data_type.elementType if isinstance(data_type, ArrayType) else None
    if isinstance(data_type, VectorUDT) or isinstance(element_type, NumericType):
        return "vector"
    return "number" if isinstance(data_type, NumericType) else data_type.typeName()


def aggregate_batches(rows: DataFrame, function: Callable[[Batches], T], column_count: int = 1) -> T:
    """Return the sum of `function` over the partitions of `rows`."""
    totals = aggregate(rows, _FunctionAggregator(function), _PARTIAL_BYTES_PER_COLUMN * column_count)
    return totals[None] if totals else function(iter([]))


@dataclass(frozen=True)
class _FunctionAggregator(Aggregator):
    function: Callable[[Batches], object]

    partial_classes = (ColumnProfile,)

    def aggregate_partition(self, batches: Batches) -> Partials:
        return [(None, self.function(batches))]


def _combine_computations(computations: Sequence[Computation]) -> Computation:
    functions = [computation.compute for computation in computations]
    return Computation(
        [name for computation in computations for name in computation.inputs],
        {name: data_type for computation in computations for name, data_type in computation.types.items()},
        lambda batch: [array for compute in functions for array in compute(batch)],
    )


def _build_schema(types: Sequence[DataType]) -> StructType:
    """Return a schema with positional names, as the table's own names may have any characters."""
    return StructType([StructField(f"c{index}", data_type) for index, data_type in enumerate(types)])


def _get_partition_index() -> int:
    return context.partitionId() if (context := TaskContext.get()) else 0
