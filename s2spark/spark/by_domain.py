"""Aggregate the rows of each domain, and compute each domain's result in the task that merges its aggregate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.spark.aggregate import pop_by_prefix
from s2spark.spark.aggregators import STATISTICS, RowAggregator
from s2spark.spark.input_columns import DOMAIN
from s2spark.spark.input_rows import InputRows


def aggregate_by_domain(
    rows: InputRows,
    aggregator: RowAggregator,
    finalize: Callable[[DomainKey, Any], Any],
    domain_count: int,
    nbytes: int,
) -> dict[DomainKey, Any]:
    """Return `finalize(domain, total)` for each domain, in sorted order. `nbytes` estimates the size of all results.

    The keys of `aggregator` are `(DOMAIN, domain)`. Raise `InputError` if some rows are invalid.
    """

    def finalize_total(key: Any, total: Any) -> Any:
        return total if key == STATISTICS else finalize(key[1], total)

    totals = rows.aggregate(aggregator, nbytes, finalize=finalize_total, key_count=domain_count)
    aggregator.pop_statistics(totals)
    return pop_by_prefix(totals, DOMAIN)
