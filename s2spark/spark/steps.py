"""Run a Spark-free `Step` on a DataFrame's columns, in one UDF."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type

from s2spark.model.column_values import to_arrow
from s2spark.model.rows import Rows, Step
from s2spark.spark.udfs import create_batch_udf, force_row_input

_RESULT = "s2spark_step_result"


@dataclass(frozen=True)
class PackedColumns:
    """Scalar columns of one type, as one array. Spark plans and transfers that faster than a field per column."""

    names: Sequence[str]
    array: Column
    element_type: pa.DataType


def add_step_outputs(
    frame: DataFrame,
    step: Step,
    inputs: Sequence[PackedColumns],
    output_types: Mapping[str, pa.DataType],
    *,
    vector_inputs: Mapping[str, Column] | None = None,
    metadata: Mapping[str, dict[str, Any]] | None = None,
) -> DataFrame:
    """Return `frame` with the columns `output_types` that `step` computes from `inputs` and `vector_inputs`."""
    inputs, vector_inputs = [group for group in inputs if group.names], vector_inputs or {}
    compute = _BatchFunction(
        step, [(group.names, group.element_type) for group in inputs], list(vector_inputs), dict(output_types)
    )
    fields = (
        f"c{index} {from_arrow_type(data_type).simpleString()}"
        for index, data_type in enumerate(output_types.values())
    )
    arguments = [*(group.array for group in inputs), *vector_inputs.values()]
    result = create_batch_udf(frame, compute, ", ".join(fields))(
        F.struct(*(argument.alias(f"c{index}") for index, argument in enumerate(arguments)))
    )
    outputs = [
        F.col(_RESULT)[f"c{index}"].alias(name, metadata=(metadata or {}).get(name, {}))
        for index, name in enumerate(output_types)
    ]
    return force_row_input(frame).withColumn(_RESULT, result).select("*", *outputs).drop(_RESULT)


@dataclass(frozen=True)
class _BatchFunction:
    step: Step
    groups: Sequence[tuple[Sequence[str], pa.DataType]]
    vector_names: Sequence[str]
    output_types: Mapping[str, pa.DataType]

    def __call__(self, batch: pa.RecordBatch) -> pa.Array:
        columns = dict(zip(self.vector_names, batch.columns[len(self.groups) :], strict=True))
        for (names, element_type), lists in zip(self.groups, batch.columns, strict=False):
            column_major_indices = (
                np.arange(len(batch) * len(names)).reshape(len(batch), len(names)).T.ravel()
            )
            values = lists.flatten().cast(element_type).take(column_major_indices)
            columns |= {
                name: values.slice(index * len(batch), len(batch)) for index, name in enumerate(names)
            }
        rows = Rows(pa.RecordBatch.from_pydict(columns))
        with np.errstate(over="ignore", invalid="ignore"):
            self.step.apply(rows)
        outputs = [
            to_arrow(rows.outputs[name]).cast(data_type) for name, data_type in self.output_types.items()
        ]
        return pa.StructArray.from_arrays(outputs, [f"c{index}" for index in range(len(outputs))])
