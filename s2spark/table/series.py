"""Find series of names that differ only in one number, such as the channels nm1100, nm1102, … of a spectrum."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from s2spark.table.parsing import normalize_text


class NumberedSeries(NamedTuple):
    prefix: str
    suffix: str
    values: list[float]  # the number in each name, ascending
    indices: list[int]  # the indices of the names, in the order of `values`


def find_numbered_series(names: Iterable[str], decimal_marks: str = ".,") -> list[NumberedSeries]:
    """Return every series in `names`, the longest first. A name with several numbers is in several series."""
    pattern = re.compile(rf"(?:^-)?\d+(?:[{decimal_marks}]\d+)?")
    groups = defaultdict(list)
    for index, name in enumerate(names):
        for match in pattern.finditer(name):
            prefix, suffix = name[: match.start()], name[match.end() :]
            value = float(re.sub(f"[{decimal_marks}]", ".", match[0]))
            groups[normalize_text(prefix), normalize_text(suffix)].append(
                (value, name, index, prefix, suffix)
            )
    series = []
    for members in sorted(groups.values(), key=len, reverse=True):
        values, _, indices, prefixes, suffixes = zip(*sorted(members), strict=True)
        series.append(NumberedSeries(prefixes[0], suffixes[0], list(values), list(indices)))
    return series
