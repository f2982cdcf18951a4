"""Describe a search model's domains, and look them up by value."""

from __future__ import annotations

from datetime import date
from decimal import Decimal
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.exceptions import format_name_list
from s2spark.model import FittedModel
from s2spark.spark.domain_keys import decode_domain_key, select_domain_key
from s2spark.tuning.tables import convert_to_spark_frame

_SHIFT_DESCRIPTIONS = {
    "measurement": "a measurement shift",
    "population": "a population shift",
    "none": "no shift",
}


def find_matching_keys(model: FittedModel, data_type: DataType, value: Any) -> list[DomainKey]:
    """Return the keys of the domains that equal the Python `value`. A missing `value` matches the key None."""
    is_missing = value is None or (isinstance(value, float) and value != value)
    if (text := None if is_missing else str(value)) in model.keys:
        return [text]
    if not is_missing and isinstance(value, str | int | float | Decimal | date):
        row = SparkSession.active().range(1).select(F.lit(value).alias("domain"))
        if (key := row.select(select_domain_key(row, "domain", model.keys)).collect()[0][0]) in model.keys:
            return [key]
    # Keys of the remaining data types are decoded in Spark.
    keys = convert_to_spark_frame(model.domain_table[["domain"]])
    pairs = keys.select("domain", decode_domain_key(F.col("domain"), data_type)).collect()
    return [key for key, key_value in pairs if key_value == value]


def describe_domains(model: FittedModel) -> str:
    """Return the sentences of the summary on the domains: their shifts, standards and leading candidates."""
    table = model.table
    shift_counts = table["shift"].value_counts()
    shifts = "; ".join(
        f"{shift_counts[name]:,} as {description}"
        for name, description in _SHIFT_DESCRIPTIONS.items()
        if name in shift_counts
    )
    domains = f"each of {len(table):,} domains" if len(table) > 1 else "1 domain"
    text = f"It has a model for {domains}, and treats {shifts}."
    if unchanged_count := int((table["corrections"] == "").sum()):
        verb = "keeps" if unchanged_count == 1 else "keep"
        text += f" {unchanged_count:,} of them {verb} the source's model."
    standard_counts = table["numStandards"][table["numStandards"] > 0]
    if len(standard_counts):
        keys = format_name_list([model.keys[index] for index in standard_counts.index])
        counts_text = " to ".join(
            f"{count:,}" for count in sorted({standard_counts.min(), standard_counts.max()})
        )
        noun = "transfer standard" if standard_counts.max() == 1 else "transfer standards"
        text += f" It calibrates {keys} by {counts_text} {noun}{' each' if len(standard_counts) > 1 else ''}."
    if len(leading_counts := table["candidates"].str.extract(r"^(.*?) \d+%")[0].value_counts()):
        text += f" The leading candidate in {leading_counts.iloc[0]:,} of them is: {leading_counts.index[0]}."
    return text


def describe_target(model: FittedModel) -> str:
    """Return the sentences of the summary on a single target after `adapt`."""
    target = model.table.iloc[0]
    candidates = f" Its leading candidates are: {target['candidates']}." if target["candidates"] else ""
    return (
        f"It was then adapted to other rows, centered {target['distance']:,.1f} times as far from the labeled rows' "
        f"center as a typical row is. That is treated as {_SHIFT_DESCRIPTIONS[target['shift']]}.{candidates}"
    )
