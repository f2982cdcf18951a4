"""The temporary columns that identify a row in the report without exposing its values."""

from __future__ import annotations

from itertools import accumulate

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from s2spark.table import sql

ROW_NUMBER, TABLE_NAME = "s2spark_row_number", "s2spark_table_name"
_PARTITION_STRIDE = 2**33  # the step of monotonically_increasing_id between partitions


def add_row_numbers(rows: DataFrame) -> DataFrame:
    """Return `rows` with `ROW_NUMBER`, from 1 in the order of `collect`. It runs one count, and shuffles no rows."""
    partition_sizes: dict[int, int] = dict(
        rows.select(F.spark_partition_id().alias("partition")).groupBy("partition").count().collect()
    )
    first_row_numbers = accumulate(
        (partition_sizes.get(index, 0) for index in range(max(partition_sizes, default=0))), initial=1
    )
    string_array = sql.build_string_array(map(str, first_row_numbers))
    first_row_number = f"get(cast({string_array} as array<bigint>), spark_partition_id())"
    return rows.withColumn(
        ROW_NUMBER, F.expr(f"{first_row_number} + monotonically_increasing_id() % {_PARTITION_STRIDE}")
    )
