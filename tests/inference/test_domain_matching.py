"""Without Spark, a value gets the key that tests/test_domain_keys.py expects of Spark."""

import time
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from s2spark.model.domain_keys import DomainMatcher


def find_key(value, keys):
    """Return the key that a column of `value` matches, or "unknown"."""
    first, second = DomainMatcher(keys).find_indices(pa.array([value, value]))
    assert first == second
    return [*keys, "unknown"][first]


@pytest.mark.parametrize(
    ("value", "key"),
    [
        (Decimal("0E-10"), "0"),
        (Decimal("-0.000000120000"), "-0.00000012"),
        (Decimal(700), "700"),
        (0.0005, "0.0005"),
        (np.float32(0.0005), "0.0005"),
        (12345678.5, "12345678.5"),
        (1e20, "100000000000000000000"),
        (-np.inf, "-Infinity"),
        (np.nan, None),
        (7.0, "7"),
        (" 7.0", "7"),
        ("A\t", "A"),
        ("1.10", "1.10"),
        (" ", None),
        (True, "true"),
        (b"ab", '["YWI="]'),
        ([1, 2], "[[1,2]]"),
        ({"line": 2, "note": None, "site": "é"}, '[{"line":2,"site":"é"}]'),
        (datetime(2026, 1, 2, 3), '["2026-01-02T03:00:00.000000"]'),
    ],
)
def test_equal_values_have_one_canonical_key(value, key):
    assert find_key(value, ["other", key]) == key


@pytest.mark.parametrize(
    ("value", "key"),
    [
        (0.0005, "5.0E-4"),
        ("0.0005", "5.0E-4"),
        (Decimal("0E-10"), "0E-10"),
        (" 7.0", " 7.0"),
        ("7", "7"),
        ("B", "B "),
        ("", ""),
        (None, None),
        (8, "008"),
        ("8", "unknown"),
    ],
)
def test_keys_of_older_formats_still_match(value, key):
    assert find_key(value, ["5.0E-4", "0E-10", " 7.0", "7", "B ", "", None, "2026-13-45", "008"]) == key


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="needs time.tzset")
def test_a_date_matches_its_midnight_in_the_local_time_zone(request):
    keys = date_key, instant_key = "2026-01-02", '["2026-03-03T23:00:00.000000Z"]'
    request.addfinalizer(time.tzset)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        assert find_key(datetime(2026, 1, 1, 23, tzinfo=UTC), keys) == date_key
        assert find_key(datetime(2026, 1, 2), keys) == date_key
        assert find_key(datetime(2026, 1, 2, tzinfo=UTC), keys) == "unknown"
        for value in [date(2026, 3, 4), "2026-03-04 00:00:00", "2026-3-4", datetime(2026, 3, 4)]:
            assert find_key(value, keys) == instant_key
        assert find_key("not a date", keys) == "unknown"
