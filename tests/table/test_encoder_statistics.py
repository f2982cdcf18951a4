"""The statistics that `train` saves in its encoder disclose no training row."""

from collections import Counter

import numpy as np
import pytest

from s2spark.cli.encoder_statistics import compute_imputation_mean, fit_encoder, round_range
from s2spark.cli.features import FeatureColumns
from s2spark.core.data.outliers import SENTINEL_VALUES
from s2spark.table.column_profile import ColumnProfile
from s2spark.table.parsing import Notation
from s2spark.table.profiling import TableProfile
from s2spark.table.source import Table


def profile_values(values):
    return ColumnProfile(len(values), len(values), sum(values), len(values), 0, min(values), max(values))


def build_encoder(labeled, unlabeled):
    table, row_count = Table("rows.csv", None, {}, Notation()), labeled.row_count + unlabeled.row_count
    profile = TableProfile(
        table, {"x": labeled}, {"x": unlabeled}, Counter(), labeled.row_count, row_count, False
    )
    return fit_encoder(FeatureColumns(["x"], [], set(), set()), profile, [])


def test_a_rounded_range_contains_the_same_sentinel_values():
    bounds = sorted(
        [0.0, 98.5, -1e12, 1e12, *SENTINEL_VALUES, *(SENTINEL_VALUES + 0.25), *(SENTINEL_VALUES - 0.25)]
    )
    for index, low in enumerate(bounds):
        for high in bounds[index:]:
            rounded_low, rounded_high = round_range(low, high)
            expected = [low <= value <= high for value in SENTINEL_VALUES]
            assert [rounded_low <= value <= rounded_high for value in SENTINEL_VALUES] == expected


def test_the_saved_range_does_not_depend_on_the_exact_extremes():
    for values in np.random.default_rng(0).uniform(0.2, 0.9, (3, 20)).tolist():
        assert build_encoder(profile_values(values), ColumnProfile()).ranges == {"x": [-98, 98]}


@pytest.mark.parametrize(("target_count", "expected"), [(1, 2.5), (4, 2.5), (5, 5.0)])
def test_the_mean_excludes_fewer_than_five_target_rows(target_count, expected):
    labeled = profile_values([0.5, 1.5, 2.5, 3.5, 4.5])
    assert build_encoder(labeled, profile_values([7.5] * target_count)).means == {"x": expected}


def test_the_category_frequencies_exclude_a_single_target_row():
    labeled = ColumnProfile(row_count=10, string_counts=Counter(a=5, b=5))
    encoder = build_encoder(labeled, ColumnProfile(row_count=1, string_counts=Counter(a=1)))
    assert encoder.shares == {"x": {"a": 0.5, "b": 0.5}}


def test_the_mean_of_fewer_than_five_values_is_rounded():
    means = {compute_imputation_mean(profile_values([1.3, value])) for value in (2.71, 2.83, 3.14)}
    assert means == {2.5}
