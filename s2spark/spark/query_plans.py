"""Inspect the text of a DataFrame's optimized plan, to decide whether another scan of it is cheap."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from pyspark.sql import DataFrame

from s2spark.spark.private_api import describe_optimized_plan, is_deterministic

_CACHE = "InMemoryRelation"
_ROW_WISE_OPERATORS = ("Project", "Filter", "Union")
_COLUMNAR_FILES = re.compile(r"Relation.*\] (parquet|orc), Statistics\(", re.IGNORECASE)
_SIZE = re.compile(r"Statistics\(sizeInBytes=([\d.E+]+) (\w)")
_SIZE_UNITS = "BKMGTPE"


@dataclass(frozen=True)
class _Operator:
    """One line of a plan, without the characters that draw the tree."""

    text: str

    @property
    def is_row_wise(self) -> bool:
        return self.text.startswith(_ROW_WISE_OPERATORS)

    @property
    def is_cache(self) -> bool:
        return self.text.startswith(_CACHE)

    @property
    def is_columnar_source(self) -> bool:
        return self.is_cache or bool(_COLUMNAR_FILES.match(self.text))

    @property
    def nbytes(self) -> float:
        """Spark's estimate of the operator's output size, or 0 if the plan has none."""
        match = _SIZE.search(self.text)
        return float(match[1]) * 1024 ** _SIZE_UNITS.index(match[2]) if match else 0.0


def reads_only_caches(frame: DataFrame) -> bool:
    """Return whether `frame` is a union of cached rows, under deterministic projections and filters without UDFs."""
    return _reads_only(frame, lambda source: source.is_cache)


def reads_only_columnar_sources(frame: DataFrame) -> bool:
    """Return `reads_only_caches`, with Parquet and ORC files counted as caches."""
    return _reads_only(frame, lambda source: source.is_columnar_source)


def estimate_columnar_bytes(frame: DataFrame) -> float:
    """Return the size of the caches and the Parquet or ORC files that `frame` selects from, or 0 if it does more.

    Spark counts the rows of such a frame without reading its features, and returns them in a reproducible order.
    """
    sources = [operator for operator in _list_operators(frame) if not operator.is_row_wise]
    is_columnar = all(source.is_columnar_source for source in sources)
    return sum(source.nbytes for source in sources) if is_columnar else 0.0


def _reads_only(frame: DataFrame, is_accepted: Callable[[_Operator], bool]) -> bool:
    operators = _list_operators(frame) if is_deterministic(frame) else []
    return bool(operators) and all(
        is_accepted(operator) or (operator.is_row_wise and "UDF" not in operator.text)
        for operator in operators
    )


def _list_operators(frame: DataFrame) -> list[_Operator]:
    """Return the operators of `frame`, without those below a cache. The list is empty if the plan is unavailable."""
    operators: list[_Operator] = []
    cache_depth = None
    for line in (describe_optimized_plan(frame) or "").splitlines():
        operator = _Operator(line.lstrip(" :+-"))
        depth = len(line) - len(operator.text)
        if operator.text and (cache_depth is None or depth <= cache_depth):
            operators.append(operator)
            cache_depth = depth if operator.is_cache else None
    return operators
