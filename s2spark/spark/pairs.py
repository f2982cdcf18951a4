"""Find the values of a pair column that occur in several domains, in a query that reads no features."""

from __future__ import annotations

from collections import defaultdict

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.adaptation.pairing import PairCounts
from s2spark.exceptions import InputError
from s2spark.spark.columns import find_column
from s2spark.spark.input_columns import DOMAIN, PAIR, InputColumns
from s2spark.spark.vectors import FeaturesColumn


def validate_pair_column(dataset: DataFrame, inputs: InputColumns) -> None:
    """Raise `InputError` if the pair column is also the label, the domain or, by the metadata, a feature."""
    assert inputs.pair and inputs.domain
    find_column(dataset, inputs.pair, "pairCol")
    feature_names = FeaturesColumn.from_frame(dataset, inputs.features).get_names().values()
    if inputs.pair.lower() in {name.lower() for name in (inputs.label, inputs.domain, *feature_names)}:
        raise InputError(
            f"Column '{inputs.pair}' (pairCol) is also the label, the domain or one of the features. "
            "Name a column of sample identifiers, and assemble the features without it."
        )


def count_shared_pairs(rows: DataFrame, max_values: int) -> PairCounts:
    """Return each shared value's row count in each domain. Each domain contributes at most `max_values` values.

    A domain's sample is stratified by the set of domains that share a value, so that a small stratum
    is represented even beside a very large one.
    """
    counts = rows.where(F.col(PAIR).isNotNull()).groupBy(PAIR, DOMAIN).count()
    by_value, order = Window.partitionBy(PAIR), [F.xxhash64(PAIR), F.col(PAIR)]
    shared_values = counts.select(
        "*",
        F.count("*").over(by_value).alias("domain_count"),
        F.bit_xor(F.xxhash64(DOMAIN)).over(by_value).alias("stratum"),
    ).where("domain_count > 1")
    for name, window in [
        ("stratum_rank", Window.partitionBy(DOMAIN, "stratum").orderBy(*order)),
        ("domain_rank", Window.partitionBy(DOMAIN).orderBy("stratum_rank", *order)),
    ]:
        shared_values = shared_values.withColumn(name, F.row_number().over(window)).where(
            F.col(name) <= max_values
        )
    sampled_counts = counts.join(F.broadcast(shared_values.select(PAIR)), PAIR, "left_semi")
    pair_counts: dict[str, dict[DomainKey, int]] = defaultdict(dict)
    for _, value, key, row_count in sorted(
        sampled_counts.select(order[0], PAIR, DOMAIN, "count").collect(), key=lambda row: row[:2]
    ):
        pair_counts[value][key] = row_count
    return dict(pair_counts)
