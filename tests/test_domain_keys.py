"""One domain has one key, whatever the column's type and the session's settings."""

import datetime
from contextlib import contextmanager
from decimal import Decimal

import numpy as np
import pytest

from s2spark import S2NetRegressor, S2NetSearch
from s2spark.spark.domain_keys import select_domain_key
from s2spark.spark.session import is_spark_3

pytestmark = [pytest.mark.portability, pytest.mark.usefixtures("default_sql_settings")]


@contextmanager
def override_setting(spark, name, value):
    original = spark.conf.get(name)
    spark.conf.set(name, value)
    try:
        yield
    finally:
        spark.conf.set(name, original)


def get_keys(spark, expressions, known_keys=()):
    """Return the key of each SQL expression, by expression."""
    row = spark.range(1).selectExpr(*(f"{sql} as c{index}" for index, sql in enumerate(expressions)))
    keys = row.select([select_domain_key(row, name, known_keys).alias(name) for name in row.columns]).first()
    return dict(zip(expressions, keys, strict=True))


@pytest.mark.parametrize("ansi", ["true", "false"])
def test_equal_values_have_one_canonical_key(spark, ansi):
    expected = {
        "cast(0 as decimal(38, 10))": "0",
        "cast(-0.00000012 as decimal(20, 12))": "-0.00000012",
        "cast(700 as decimal(9, 0))": "700",
        "0.0005D": "0.0005",
        "float(0.0005)": "0.0005",
        "'0.0005'": "0.0005",
        "12345678.5D": "12345678.5",
        "1e20D": "100000000000000000000",
        "double('-inf')": "-Infinity",
        "' 7.0'": "7",
        "'A\\t'": "A",
        "'1.10'": "1.10",
        "' '": None,
    }
    with override_setting(spark, "spark.sql.ansi.enabled", ansi):
        assert get_keys(spark, expected) == expected


def test_keys_of_older_formats_still_match(spark):
    saved_keys = ["5.0E-4", "0E-10", " 7.0", "7", "B ", "", None, "2026-13-45", "008"]
    expected = {
        "0.0005D": "5.0E-4",
        "'0.0005'": "5.0E-4",
        "cast(0 as decimal(38, 10))": "0E-10",
        "' 7.0'": " 7.0",
        "'7'": "7",
        "'B'": "B ",
        "''": "",
        "string(null)": None,
        "8": "008",
        "'8'": "8",
        "timestamp'2026-01-02 00:00:00Z'": '["2026-01-02T00:00:00.000000Z"]',
    }
    assert get_keys(spark, expected, saved_keys) == expected


def test_a_date_matches_its_midnight_in_the_session_time_zone(spark):
    date_key, instant_key = "2026-01-02", '["2026-03-03T23:00:00.000000Z"]'
    expected = {
        "timestamp'2026-01-02 00:00:00'": date_key,
        "timestamp_ntz'2026-01-02 00:00:00'": date_key,
        "timestamp'2026-01-02 01:00:00'": '["2026-01-02T00:00:00.000000Z"]',
        "date'2026-03-04'": instant_key,
        "'2026-03-04 00:00:00'": instant_key,
        "'not a date'": "not a date",
    }
    with override_setting(spark, "spark.sql.session.timeZone", "Europe/Zurich"):
        assert get_keys(spark, expected, [date_key, instant_key]) == expected


@pytest.mark.slow
def test_model_matches_domains_by_collation_and_canonical_key(spark):
    if is_spark_3(spark):
        pytest.skip("collations need Spark 4")
    sites = ["A", "a", " 7.0", "0.0005", "2026-01-02"]
    features = np.random.default_rng(0).normal(size=(100, 2))
    values = [(row.tolist(), float(row.sum()), sites[index % 5]) for index, row in enumerate(features)]
    uncollated = spark.createDataFrame(values, "features array<double>, label double, site string")
    rows = uncollated.selectExpr("features", "label", "collate(site, 'UTF8_LCASE') as site")
    model = S2NetSearch(estimator=S2NetRegressor(), domainCol="site", numSamples=2).fit(rows)

    row_counts = {row.domain: row.numLabeled for row in model.domains.collect()}
    assert row_counts == {"A": 40, "7": 20, "0.0005": 20, "2026-01-02": 20}
    assert len(model.transform(rows).collect()) == 100
    assert len(model.transform(uncollated.where("site != 'a'")).collect()) == 80
    assert [
        (row.domain, row.isNew) for row in model.drift(rows.where("binary(site) = binary('a')")).collect()
    ] == [("A", False)]
    for value, key in [
        (" 7.0", "7"),
        (Decimal("0.00050"), "0.0005"),
        (datetime.datetime(2026, 1, 2), "2026-01-02"),
    ]:
        assert model.modelFor(value).intercept == model.modelFor(key).intercept
