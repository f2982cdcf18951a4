"""The input and output of `s2spark score` on Spark. The tasks run the same `CombinedScorer` as the local command."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type

from s2spark.cli.combined_scorer import CombinedScorer
from s2spark.cli.domains import DOMAIN
from s2spark.cli.inputs import read_table
from s2spark.cli.outputs import TableOutput
from s2spark.cli.spark_sources import Computation, FrameSource, get_spark_source
from s2spark.cli.table_scorer import ScoreCounts
from s2spark.spark.columns import quote_name
from s2spark.spark.domain_keys import select_domain_key
from s2spark.spark.steps import add_step_outputs
from s2spark.spark.vectors import FeaturesColumn
from s2spark.table.source import Batches, Table
from s2spark.table.stages import pack_columns
from s2spark.table.text_formats import CsvFormat


@dataclass(frozen=True)
class SparkBackend:
    """Reads, scores and writes a table as a DataFrame."""

    spark: SparkSession
    args: Namespace

    def read_table(self, expected: Sequence[str]) -> Table:
        return read_table(self.spark, self.args.input, expected, self.args)

    def open_output(self, table: Table) -> Callable[[CombinedScorer], ScoreCounts]:
        """Check that the output can be written, and return the function that scores `table` into it."""
        return partial(_write_scores, table, TableOutput(self.args, table, [self.args.model]))


def _write_scores(table: Table, output: TableOutput, scorer: CombinedScorer) -> ScoreCounts:
    source = get_spark_source(table)
    if isinstance(source, FrameSource):
        scored = _score_frame(table, scorer)
    elif csv_format := output.line_format:
        # The tasks return formatted CSV lines, because Spark's CSV writer copies each field several times.
        format_lines = partial(_format_scored_lines, scorer, csv_format)
        lines = source.map_batches(
            format_lines, "line string, unscored boolean, flagged boolean", table.columns
        )
        return Counter(output.write_lines(lines, [*table.columns, *scorer.output_types]))
    else:
        types = {name: from_arrow_type(data_type) for name, data_type in scorer.output_types.items()}
        scored = source.select(table.columns, Computation(table.columns, types, scorer.score_batch))
    conditions = {
        "unscored": reduce(or_, (F.col(quote_name(name)).isNull() for name in scorer.prediction_cols))
    }
    if scorer.novelty_cols:
        conditions["flagged"] = reduce(or_, (F.col(quote_name(name)) > 1 for name in scorer.novelty_cols))
    return Counter(output.write(scored, conditions))


def _format_scored_lines(scorer: CombinedScorer, csv_format: CsvFormat, batches: Batches) -> Batches:
    for batch in filter(len, batches):
        outputs = scorer.score_batch(batch)
        lines = csv_format.format_rows([*batch.columns, *outputs])
        yield pa.RecordBatch.from_pydict({"line": lines, **scorer.build_row_masks(outputs)})


def _score_frame(table: Table, scorer: CombinedScorer) -> DataFrame:
    """Return the typed columns of `table` with the outputs of `scorer`. Only its inputs leave the JVM."""
    frame, encoder, model = table.frame, scorer.first_scorer.encoder, scorer.first_scorer.model
    names, vectors = table.find_columns([*encoder.columns, *encoder.exposure_cols]), {}
    # Spark computes the domain key, which can depend on the column's collation and the session time zone.
    if model.domain_col and model.fitted_model:
        frame = frame.withColumn(DOMAIN, select_domain_key(frame, model.domain_col, model.fitted_model.keys))
        names, scorer = [*names, DOMAIN], scorer.replace_domain_col(DOMAIN)
    if name := scorer.first_scorer.vector_col:
        features = FeaturesColumn.from_frame(frame, name)
        vectors[name] = F.struct(*features.to_flat_columns()) if features.is_vector else features.column
    inputs = pack_columns(frame.schema, names, table.find_columns(encoder.shares))
    return add_step_outputs(frame, scorer, inputs, scorer.output_types, vector_inputs=vectors).drop(DOMAIN)
