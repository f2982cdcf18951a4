"""Decide which domains are references for which others, from the transfer standards that they share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from s2spark.core.adaptation.domain_statistics import DomainKey
from s2spark.core.arrays import Array

# The lower and upper bound of the per-domain limit on the standard count.
_MIN_STANDARDS, _MAX_STANDARDS = 8, 256
# The limits on the standard count and on the scan value count, summed over all domains.
_MAX_TOTAL_STANDARDS, _MAX_TOTAL_VALUES = 2**16, 2**22

# For each pair value that occurs in several domains, its row count in each.
PairCounts = Mapping[str, Mapping[DomainKey, int]]


class Calibration(IntEnum):
    """The basis of a domain's model without the standards, from the least reliable to the most."""

    NONE = 0
    UNLABELED_ROWS = 1  # an earlier adaptation without labels or standards
    NEW_LABELS = 2
    EARLIER_CALIBRATION = 3  # earlier labels or standards
    SOURCE_LABELS = 4


class Rank(NamedTuple):
    """The reliability of a domain's model. Domains with the highest rank are references for the others."""

    calibration: Calibration
    label_count: int = 0  # the secondary sort key, for domains with `NEW_LABELS` or `SOURCE_LABELS`

    def is_comparable(self, best: Rank) -> bool:
        """Return whether this rank has the `calibration` of `best`, and over half of its `label_count`."""
        has_enough_labels = 2 * self.label_count > best.label_count or not best.label_count
        return self.calibration == best.calibration and has_enough_labels


@dataclass(frozen=True)
class PairPlan:
    """The standards that each domain reads, and the order in which the domains are calibrated."""

    values: list[str]  # the pair value of each standard index
    indices: dict[DomainKey, Array]  # the standards whose scans are read in each domain
    # The reference domains of each domain that standards calibrate.
    references: dict[DomainKey, list[DomainKey]]
    # The keys of `references` in calibration order; each reference is in the previous stage or in no stage.
    stages: list[list[DomainKey]]

    @property
    def reference_keys(self) -> set[DomainKey]:
        return {key for keys in self.references.values() for key in keys}


def choose_max_standards(domain_count: int, feature_count: int = 1) -> int:
    """Return the limit on the count of one domain's standards."""
    total = min(_MAX_TOTAL_STANDARDS, _MAX_TOTAL_VALUES // max(feature_count, 1))
    return min(max(total // domain_count, _MIN_STANDARDS), _MAX_STANDARDS)


def plan_pairs(pair_counts: PairCounts, ranks: Mapping[DomainKey, Rank], max_standards: int) -> PairPlan:
    """Return the plan that calibrates each domain through the shortest chain of standards to the best `ranks`.

    Beyond `max_standards`, a domain uses the values that come first in `pair_counts`.
    """
    values, domain_counts = list(pair_counts), list(pair_counts.values())
    indices_by_domain = defaultdict(list)
    for index, keys in enumerate(domain_counts):
        for key in keys:
            indices_by_domain[key].append(index)

    def search_breadth_first(roots: Collection[DomainKey]) -> Iterator[dict[DomainKey, list[int]]]:
        """Yield the domains at each distance from `roots`, with the standards that they share with nearer ones."""
        visited, frontier = set(roots), roots
        while frontier:
            reached = defaultdict(list)
            for index in sorted({index for key in frontier for index in indices_by_domain[key]}):
                for key in domain_counts[index].keys() - visited:
                    reached[key].append(index)
            visited.update(frontier := list(reached))
            yield reached

    roots: list[DomainKey] = []
    remaining = set(indices_by_domain)
    for best in sorted(indices_by_domain, key=ranks.__getitem__, reverse=True):
        if best in remaining and ranks[best].calibration != Calibration.NONE:
            component = [best, *(key for stage in search_breadth_first([best]) for key in stage)]
            roots += [key for key in component if ranks[key].is_comparable(ranks[best])]
            remaining.difference_update(component)

    indices: dict[DomainKey, set[int]] = defaultdict(set)
    references, stages, previous = {}, [], set(roots)
    for stage in filter(None, search_breadth_first(roots)):
        used_standards = {key: stage_indices[:max_standards] for key, stage_indices in stage.items()}
        reference_domains = {
            index: previous & domain_counts[index].keys() for index in set().union(*used_standards.values())
        }
        for index, reference_keys in reference_domains.items():
            for key in reference_keys:
                indices[key].add(index)
        for key, used_indices in used_standards.items():
            indices[key].update(used_indices)
            references[key] = sort_keys(set().union(*(reference_domains[index] for index in used_indices)))
        stages.append(sort_keys(stage))
        previous = set(stage)
    return PairPlan(
        values,
        {key: np.array(sorted(standard_indices)) for key, standard_indices in indices.items()},
        references,
        stages,
    )


def sort_keys(keys: Collection[DomainKey]) -> list[DomainKey]:
    """Return `keys` in order, with None last."""
    return sorted(keys, key=lambda key: (key is None, key or ""))
