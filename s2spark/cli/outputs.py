"""Write a command's output table."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping, Sequence

from pyspark.sql import Column, DataFrame, Observation
from pyspark.sql import functions as F
from pyspark.sql.types import AtomicType, BinaryType, FractionalType, StringType, StructField

from s2spark.cli.destination import PathDestination, TableDestination
from s2spark.cli.output_files import (
    concatenate_parts,
    get_compression,
    get_csv_format,
    get_header,
    is_single_file,
    require_output_format,
)
from s2spark.cli.spark_sources import get_spark_source
from s2spark.persistence.filesystem import LocalFileSystem
from s2spark.persistence.paths import to_local_path
from s2spark.spark.session import is_spark_3
from s2spark.table import sql
from s2spark.table.formulas import FORMULA_CHARACTERS, FORMULA_PATTERN, escape_text
from s2spark.table.locations import get_table_name
from s2spark.table.source import Table
from s2spark.table.text_formats import CsvFormat

# Formats whose writers complete an `Observation`. With other formats, reading its metrics may block.
_OBSERVABLE_FORMATS = ("csv", "json", "parquet", "orc")
_ESCAPED_STRINGS = "s2spark_texts"
_VERBATIM_CSV_OPTIONS = {
    "header": "true",
    "escape": '"',
    "emptyValue": "",
    "ignoreLeadingWhiteSpace": "false",
    "ignoreTrailingWhiteSpace": "false",
}


class TableOutput:
    """The `--output` table, derived from `source`. The constructor checks that it can be written."""

    def __init__(self, args: Namespace, source: Table, other_paths: Sequence[str] = ()) -> None:
        spark, location = get_spark_source(source).session, args.output
        self._location, self._source, self._options = location, source, dict(args.write_option)
        self._destination: PathDestination | TableDestination
        self._format = args.output_format and args.output_format.lower()
        if (name := get_table_name(location)) is not None:
            self._destination = TableDestination(spark, name, args.overwrite)
        else:
            self._destination = PathDestination(spark, location, args.overwrite, may_be_file=True)
            self._format = require_output_format(args)
        self._destination.check_writable([source], other_paths)

    def write(self, frame: DataFrame, conditions: Mapping[str, Column] | None = None) -> dict[str, int]:
        """Write `frame`, and return the count of rows that meet each of `conditions`."""
        aggregates = [F.count_if(condition).alias(name) for name, condition in (conditions or {}).items()]
        if (
            aggregates
            and isinstance(self._destination, PathDestination)
            and self._format in _OBSERVABLE_FORMATS
        ):
            observation = Observation()
            self._write_frame(frame.observe(observation, *aggregates))
            return observation.get
        self._write_frame(frame)
        return frame.agg(*aggregates).collect()[0].asDict() if aggregates else {}

    @property
    def line_format(self) -> CsvFormat | None:
        """The format of the lines that `write_lines` takes, or None if the output needs Spark's own writer."""
        is_csv_file = self._format == "csv" and self._is_single_file() and not self._options
        return get_csv_format(self._location, self._source) if is_csv_file else None

    def write_lines(self, frame: DataFrame, names: Sequence[str]) -> dict[str, int]:
        """Write the column "line" of `frame` under the header `names`, and return the sum of each other column."""
        assert isinstance(self._destination, PathDestination) and self.line_format
        aggregates = [F.count_if(name).alias(name) for name in frame.columns if name != "line"]
        (header,) = self.line_format.format_header(get_header(self._source, names)).to_pylist()
        lines = frame.observe(observation := Observation(), *aggregates).select("line")
        with self._destination.stage_output() as staging_path:
            lines.write.text(f"{staging_path}-parts", compression="none")
            _merge_staged_parts(staging_path, self._location, prefix=f"{header}\n".encode())
        return observation.get

    def _write_frame(self, frame: DataFrame) -> None:
        options: dict[str, str] = {}
        if self._format == "csv" and isinstance(self._destination, PathDestination):
            separator = get_csv_format(self._location, self._source).separator
            frame, options = (
                _prepare_csv_columns(frame, self._source),
                {**_VERBATIM_CSV_OPTIONS, "sep": separator},
            )
        elif self._format == "json":
            options = {"ignoreNullFields": "false"}
        if isinstance(self._destination, TableDestination):
            self._destination.write(frame, self._format, options | self._options)
            return
        writer = frame.write.options(**options | self._options)
        is_gzipped = get_compression(self._location) == ".gz"
        with self._destination.stage_output() as staging_path:
            if self._is_single_file():
                writer.save(f"{staging_path}-parts", format=self._format, compression="none")
                has_header = (options | self._options).get("header") == "true"
                _merge_staged_parts(staging_path, self._location, has_header=has_header)
            else:
                writer.save(
                    staging_path, format=self._format, **{"compression": "gzip"} if is_gzipped else {}
                )

    def _is_single_file(self) -> bool:
        is_local = isinstance(self._destination, PathDestination) and isinstance(
            self._destination.file_system, LocalFileSystem
        )
        return is_local and is_single_file(self._location, self._format)


def _prepare_csv_columns(frame: DataFrame, source: Table) -> DataFrame:
    """Return `frame` with formulas escaped, and with binary and nested columns converted to strings."""
    schema, decimal = frame.schema, source.notation.decimal
    header = get_header(source, schema.names)
    if is_spark_3(frame.sparkSession):  # Spark 3 cannot write two unnamed columns
        for index in [index for index, name in enumerate(header) if not name.strip()][1:]:
            header[index] = schema.names[index]
    string_columns = [field.name for field in schema if isinstance(field.dataType, StringType)]
    string_indices = {name: index for index, name in enumerate(string_columns)}
    strings = sql.build_array(map(sql.quote_column, string_columns), "string")
    escaped = f"transform({strings}, x -> {_build_escape_sql('x')})"

    def build_column_sql(field: StructField) -> str:
        expression = sql.quote_column(field.name)
        if field.name in string_indices:
            expression = f"{_ESCAPED_STRINGS}[{string_indices[field.name]}]"
        elif isinstance(field.dataType, FractionalType) and decimal == ",":
            expression = f"translate(string({expression}), '.', ',')"
        elif isinstance(field.dataType, BinaryType):
            expression = f"hex({expression})"
        elif not isinstance(field.dataType, AtomicType):
            expression = f"string({expression})"
        return expression

    names = list(map(escape_text, header))
    return (
        frame.selectExpr("*", f"{escaped} as {_ESCAPED_STRINGS}")
        .selectExpr(*map(build_column_sql, schema))
        .toDF(*names)
    )


def _build_escape_sql(value: str) -> str:
    """Return `escape_text` as SQL. Testing the first character skips the regular expression for most values."""
    code_points = ", ".join(str(ord(character)) for character in f"'{FORMULA_CHARACTERS}")
    is_formula = (
        f"ascii({value}) in ({code_points}) and {value} rlike {sql.build_string(f'^{FORMULA_PATTERN}')}"
    )
    return f"if({is_formula}, chr(39) || {value}, {value})"


def _merge_staged_parts(
    staging_path: str, location: str, *, prefix: bytes = b"", has_header: bool = False
) -> None:
    """Apply `concatenate_parts` to the part files that Spark wrote beside `staging_path`."""
    if (parts_directory := to_local_path(f"{staging_path}-parts")).exists():
        parts, path = sorted(parts_directory.glob("part-*")), to_local_path(staging_path)
        concatenate_parts(parts, path, get_compression(location), prefix=prefix, has_header=has_header)
