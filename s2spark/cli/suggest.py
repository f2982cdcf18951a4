"""`s2spark suggest`: select the most informative rows to label (active learning), and write them."""

from __future__ import annotations

from argparse import Namespace
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, StringType

from s2spark.cli.monitoring_input import build_monitoring_rows, mask_heavily_imputed_rows
from s2spark.cli.outputs import TableOutput
from s2spark.cli.saved_pipeline import SavedPipeline
from s2spark.cli.spark_sources import Computation, DecodedSource, get_spark_source
from s2spark.exceptions import InputError, format_count, format_name_list
from s2spark.spark.input_rows import cache_on_disk
from s2spark.table.decoder import ENCODER_NOVELTY
from s2spark.table.parsing import match_names
from s2spark.table.source import Table
from s2spark.table.sql import quote_column

_FIELDS = "s2spark_fields"


def run_command(spark: SparkSession, args: Namespace) -> None:
    pipeline = SavedPipeline.load(spark, args.model, "suggest")
    label, table = _choose_label(pipeline, args.label), pipeline.read_table(spark, args)
    model, output = pipeline.models[label], TableOutput(args, table, [args.model])
    # The fields of a CSV row are carried as one array, because Spark plans and copies each column separately.
    is_text = isinstance(get_spark_source(table), DecodedSource)
    columns, computations = ([], [_pack_fields(table)]) if is_text else (table.columns, [])
    rows, profile = build_monitoring_rows(pipeline, table, args.group, None, columns, computations)
    if profile.count_labels(label) == profile.row_count:
        raise InputError(f"Every row of {table} has a label in {label!r}, so there is none to suggest.")
    # Several queries read the rows, and each would parse the lines of a CSV file again.
    with cache_on_disk(rows, len(table.columns)) if is_text else nullcontext(rows) as rows:
        # Heavily imputed rows are excluded, unless they are the majority and so characterize the target domain.
        may_be_imputed = pipeline.encoder.shares or profile.has_missing_values(pipeline.encoder.means)
        if may_be_imputed and 2 * rows.where(F.col(ENCODER_NOVELTY) > 1).count() < profile.row_count:
            rows = mask_heavily_imputed_rows(pipeline, rows)
        selected = model.suggest(rows, args.count, args.per_domain)

    columns_to_fill = [*pipeline.models, *pipeline.exposure]
    empty_names = [name for name in columns_to_fill if not table.filter_present([name])]
    row_count = _write_rows(output, selected, table, empty_names, is_text)
    print(f"Wrote {format_count(row_count, 'row')} to '{args.output}', best first.")
    print(
        f"Fill in {format_name_list(columns_to_fill)}, and give that file to s2spark adapt or train as --validation, "
        "together with the unlabeled rows."
    )


def _write_rows(
    output: TableOutput, selected: DataFrame, table: Table, empty_names: list[str], is_text: bool
) -> int:
    """Write the `selected` rows of `table`, with the null columns `empty_names`, and return their count."""
    names = [*table.columns, *empty_names]
    if is_text and (csv_format := output.line_format):
        # Spark takes seconds to plan the CSV output of hundreds of columns, so the driver formats the few rows.
        rows = [[*fields, *[None] * len(empty_names)] for (fields,) in selected.select(_FIELDS).collect()]
        columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(len(names))]
        lines = [(line, True) for line in csv_format.format_rows(columns).to_pylist()]
        frame = selected.sparkSession.createDataFrame(lines, "line string, all boolean")
        return output.write_lines(frame.coalesce(1), names)["all"]
    values = [
        f"{_FIELDS}[{index}]" if is_text else quote_column(name) for index, name in enumerate(table.columns)
    ]
    result = selected.selectExpr(*values, *["string(null)"] * len(empty_names)).toDF(*names)
    return output.write(result.coalesce(1), {"all": F.lit(True)})["all"]


def _pack_fields(table: Table) -> Computation:
    """Return the column `_FIELDS`, which lists the strings in all columns of `table`."""
    names = table.columns

    def pack_batch(batch: pa.RecordBatch) -> list[pa.Array]:
        row_major_indices = np.arange(len(names) * len(batch)).reshape(len(names), len(batch)).T.ravel()
        values = pa.concat_arrays(batch.select(names).columns).take(row_major_indices)
        return [pa.ListArray.from_arrays(len(names) * np.arange(len(batch) + 1, dtype=np.int32), values)]

    return Computation(names, {_FIELDS: ArrayType(StringType())}, pack_batch)


def _choose_label(pipeline: SavedPipeline, name: str | None) -> str:
    """Return the label that --label names or, by default, the one that the fewest training rows had."""
    labels = list(pipeline.models)
    if name:
        if not (matches := match_names([name], labels)):
            raise InputError(
                f"The model has no label {name!r}. Set --label to one of {format_name_list(labels, 20)}."
            )
        return matches[name]
    label = min(labels, key=lambda label: pipeline.models[label].summary.numLabeled)
    if len(labels) > 1:
        print(f"Selecting rows for {label!r}, which has the fewest labels. --label names another.")
    return label
