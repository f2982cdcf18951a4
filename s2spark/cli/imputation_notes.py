"""Print which values of a table an encoder imputes or rejects."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from s2spark.exceptions import format_count, format_name_list
from s2spark.table.categories import count_categories, count_unseen_categories
from s2spark.table.column_profile import MAX_DISTINCT_STRINGS
from s2spark.table.encoder import EncoderStep
from s2spark.table.profiling import TableProfile


def print_sentinel_values(encoder: EncoderStep, profile: TableProfile) -> None:
    """Print the sentinel values, such as −999, whose rows the encoder gives null features."""
    sentinels = {
        name: sentinel
        for name, (low, high) in encoder.ranges.items()
        for sentinel in profile[name].sentinels
        if not low <= sentinel <= high
    }
    if sentinels:
        name, sentinel = next(iter(sentinels.items()))
        print(
            f"Rows with a sentinel value such as {sentinel:.0f} in {format_name_list(list(sentinels))} "
            "are not used: it is far outside the training range. "
            f"If it denotes a missing value, pass --missing={sentinel:.0f}. If it is real, pass --numeric {name!r}."
        )


def print_imputation_counts(
    encoder: EncoderStep, profiles: Sequence[TableProfile], empty_row_count: int = 0
) -> None:
    """Print how many values the encoder imputes, excluding `empty_row_count` entirely empty rows."""
    missing_counts = Counter(dict.fromkeys([*encoder.means, *encoder.shares], -empty_row_count))
    unseen_counts_by_column: dict[str, Counter[str]] = defaultdict(Counter)
    for profile in profiles:
        missing_counts.update(
            {name: profile.row_count - profile[name].numeric_count for name in encoder.means}
        )
        for name, frequencies in encoder.shares.items():
            category_counts = count_categories(profile[name].string_counts)
            if len(category_counts) <= MAX_DISTINCT_STRINGS:
                missing_counts[name] += profile.row_count - sum(category_counts.values())
            unseen_counts_by_column[name] += count_unseen_categories(profile[name].string_counts, frequencies)
    if missing_counts := +missing_counts:
        names = format_name_list([name for name, _ in missing_counts.most_common()])
        methods = dict.fromkeys(
            "by interpolating the spectrum" if name in encoder.spectrum else "with the training mean"
            for name in missing_counts
        )
        print(
            f"Imputed {format_count(missing_counts.total(), 'missing value')} {' or '.join(methods)}, in {names}."
        )
    for name, unseen_counts in unseen_counts_by_column.items():
        if unseen_counts:
            print(
                f"Read {format_count(unseen_counts.total(), 'cell')} of {name!r} as missing: "
                f"no labeled row had {format_name_list(list(unseen_counts))}."
            )
