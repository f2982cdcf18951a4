"""Adapt domains that share transfer standards: the references first, then the domains that they calibrate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from s2spark.core.adaptation.domain_statistics import LABELED_ROW, VALIDATION_ROW, DomainKey
from s2spark.core.adaptation.pairing import (
    Calibration,
    PairCounts,
    PairPlan,
    Rank,
    choose_max_standards,
    plan_pairs,
    sort_keys,
)
from s2spark.core.adapter import Adapter, DomainModel, EarlierDomain
from s2spark.core.arrays import Array
from s2spark.core.calibration_transfer import ReferenceDomain
from s2spark.exceptions import InputError, format_name_list, warn

_MAX_REPLICATES = 20  # above this row count, a pair value on over half of a domain's rows is an error

# A function that aggregates the given domains with the scans in the plan, and returns the adapter's models of them.
RunPass = Callable[[Adapter, PairPlan, list[DomainKey]], dict[DomainKey, DomainModel]]


@dataclass(frozen=True)
class Pairs:
    """The contents of a pair column."""

    column: str
    counts: PairCounts  # a bounded sample, in pseudo-random order
    domains: Collection[DomainKey]  # the domains that have a non-null value in the pair column

    def validate_counts(self, row_counts: Mapping[DomainKey, int]) -> None:
        """Raise `InputError` if a value such as 0 or "none" marks the rows that are not standards."""
        for value, counts in self.counts.items():
            for key, count in counts.items():
                if len(self.counts) > 1 and count > max(_MAX_REPLICATES, row_counts[key] / 2):
                    raise InputError(
                        f"The pair column '{self.column}' is {value!r} on {count:,} of the {row_counts[key]:,} rows "
                        f"of {key!r}, too many for one sample. Leave it empty on rows that are not standards."
                    )

    def adapt_domains(
        self,
        adapter: Adapter,
        row_counts: Mapping[DomainKey, Array],
        known_domains: Mapping[DomainKey, EarlierDomain],
        run_pass: RunPass,
    ) -> dict[DomainKey, DomainModel]:
        """Return the models of the domains of `row_counts`, except known references that have no other rows.

        `known_domains` has the domains that the model already contains, even if `adapter` resets them.
        """
        scan_counts: Counter[DomainKey] = Counter()
        for counts in self.counts.values():
            scan_counts.update(counts)
        # Keep the earlier model of a `known_domains` domain whose rows are all transfer standards.
        standards_only = {
            key: known_domains[key] for key in known_domains if scan_counts[key] >= row_counts[key].sum()
        }
        earlier = {**adapter.earlier, **standards_only}
        ranks = {
            key: _rank_domain(counts, known_domains.get(key), key in earlier, adapter.fingerprints is None)
            for key, counts in row_counts.items()
        }
        max_standards = choose_max_standards(len(self.domains) or 1, adapter.source.feature_count)
        plan = plan_pairs(self.counts, ranks, max_standards)
        self._validate_plan(plan, ranks, is_search=adapter.fingerprints is None)

        reference_keys = plan.reference_keys
        retained = {
            key: domain
            for key, domain in standards_only.items()
            if key in reference_keys and key not in plan.references
        }
        unchanged = {
            key: domain for key, domain in retained.items() if not row_counts[key][LABELED_ROW:].any()
        }
        adapter = replace(adapter, earlier={**adapter.earlier, **retained}, reference_domains=reference_keys)
        models: dict[DomainKey, DomainModel] = {}
        for keys in [[key for key in row_counts if key not in plan.references], *plan.stages]:
            required_keys = {reference for key in keys for reference in plan.references.get(key, [])}
            domains = {
                key: _build_reference(adapter, models[key], unchanged.get(key)) for key in required_keys
            }
            references = {
                key: [domain for reference in plan.references.get(key, []) if (domain := domains[reference])]
                for key in keys
            }
            models |= run_pass(replace(adapter, references=references), plan, keys)
        self._warn_about_mismatches(plan, models)
        return {key: models[key] for key in sort_keys(models) if key not in unchanged}

    def _validate_plan(self, plan: PairPlan, ranks: Mapping[DomainKey, Rank], is_search: bool) -> None:
        """Raise `InputError` if no standard is usable where one is needed, and warn of domains that use none."""
        if is_search and not self.counts:
            raise InputError(
                f"No value of the pair column '{self.column}' occurs in two domains. Give each domain's scan of a "
                "standard the same value, or name no pair column."
            )
        unused_keys = [key for key in self.domains if key not in plan.indices]
        if not unused_keys:
            return
        sharing_keys = {key for counts in self.counts.values() for key in counts}
        if top_ranked_keys := [
            key for key in unused_keys if key in sharing_keys and ranks[key].calibration != Calibration.NONE
        ]:
            warn(
                f"The standards in '{self.column}' calibrate none of {format_name_list(top_ranked_keys)}, "
                "as no domain that shares them has a more reliable model. "
                "Add their scans from a domain that has the source's labels."
            )
        if not (unmatched_keys := [key for key in unused_keys if key not in top_ranked_keys]):
            return
        message = (
            f"No value of the pair column '{self.column}' in {format_name_list(unmatched_keys)} also occurs in a "
            "domain that has labels or a model, so no transfer standard calibrates it. A model holds no rows: "
            "give the reference's scans of the standards in the same call, or leave the column out."
        )
        if not plan.references and any(ranks[key].calibration == Calibration.NONE for key in unmatched_keys):
            raise InputError(message)
        if any(ranks[key].calibration != Calibration.SOURCE_LABELS for key in unmatched_keys):
            warn(message)

    def _warn_about_mismatches(self, plan: PairPlan, models: Mapping[DomainKey, DomainModel]) -> None:
        keys = [key for key, model in models.items() if model.mismatched_standards]
        if indices := sorted({index for key in keys for index in models[key].mismatched_standards}):
            values = format_name_list([plan.values[index] for index in indices])
            warn(
                f"Ignored the standards {values} of '{self.column}' in {format_name_list(keys)}, as their scans "
                "disagree far more than those of the others. Check that each value names one sample."
            )


def _rank_domain(
    counts: Array, known_domain: EarlierDomain | None, is_updated: bool, is_search: bool
) -> Rank:
    """Return the rank of a domain whose rows have `counts` by role. `is_updated` is false if it is new or reset."""
    source_count = known_domain.counts[LABELED_ROW] if known_domain else 0
    if is_search:
        source_count = counts[LABELED_ROW]
    if source_count:
        return Rank(Calibration.SOURCE_LABELS, int(source_count))
    if known_domain and is_updated and known_domain.model.history.is_calibrated:
        return Rank(Calibration.EARLIER_CALIBRATION)
    if label_count := int(counts[LABELED_ROW] + counts[VALIDATION_ROW]):
        return Rank(Calibration.NEW_LABELS, label_count)
    return Rank(Calibration.UNLABELED_ROWS if is_updated else Calibration.NONE)


def _build_reference(
    adapter: Adapter, model: DomainModel, unchanged: EarlierDomain | None
) -> ReferenceDomain | None:
    """Return the domain as a reference, or None if all its scans of standards were excluded."""
    if model.scans is None:
        return None
    if unchanged:
        return ReferenceDomain(model.scans, unchanged.model.model, unchanged.profile.errors)
    source, adapted = adapter.source, model.adapted
    standardized = source.standardize_models(adapted.coefficients, adapted.intercepts)
    return ReferenceDomain(model.scans, standardized, model.profile.errors)
