"""Count a column's categories, merging the spellings of each."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from s2spark.table.parsing import list_spellings, normalize_text


def find_near_duplicates(texts: Sequence[str]) -> list[str]:
    """Return the `texts` that differ from another only in trailing punctuation or character width."""
    keys = [unicodedata.normalize("NFKC", normalize_text(text)).rstrip(".,;") for text in texts]
    key_counts = Counter(keys)
    return [text for text, key in zip(texts, keys, strict=True) if key_counts[key] > 1]


def count_categories(value_counts: Counter[str]) -> dict[str, int]:
    """Return the count of each category, sorted, with its spellings merged under the most frequent one."""
    names: dict[str, str] = {}
    category_counts: Counter[str] = Counter()
    for text, count in sorted(value_counts.items(), key=lambda item: (-item[1], item[0])):
        if text:
            category_counts[names.setdefault(normalize_text(text), text)] += count
    return {names[key]: category_counts[names[key]] for key in sorted(names)}


def count_unseen_categories(value_counts: Counter[str], known_categories: Iterable[str]) -> Counter[str]:
    """Return the counts of the categories in `value_counts` that match none of `known_categories`."""
    known_spellings = {
        normalize_text(spelling) for text in known_categories for spelling in list_spellings(text)
    }
    return Counter(
        {
            text: count
            for text, count in count_categories(value_counts).items()
            if normalize_text(text) not in known_spellings
        }
    )
