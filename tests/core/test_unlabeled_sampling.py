"""The size of a default search's sample of the unlabeled rows."""

import pytest

from s2spark.core.fitting.unlabeled_sampling import choose_unlabeled_fraction
from s2spark.core.limits import LIMITS


@pytest.mark.parametrize(
    ("unlabeled_count", "labeled_count", "validation_count", "feature_count", "expected_size"),
    [
        (10**9, 200, 0, 384, 65_536),
        (10**9, 10**5, 0, 384, 10**6),
        (10**9, 200, 2000, 384, 200_000),
        (10**9, 200, 0, 4000, 400_000),
        (10**9, 200, 0, 10, 440_402),
        (131_000, 200, 0, 384, 131_000),
        (0, 200, 0, 384, 0),
    ],
)
def test_sample_size_grows_with_the_labels_and_features(
    unlabeled_count, labeled_count, validation_count, feature_count, expected_size
):
    fraction = choose_unlabeled_fraction(
        unlabeled_count, labeled_count, validation_count, feature_count, LIMITS
    )
    assert round(fraction * unlabeled_count) == expected_size
