"""Decompose each row's linear predictor, relative to that at the labeled mean, into a term per feature or column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from s2spark.core.arrays import Array, Matrix
from s2spark.core.data.blocks import to_dense
from s2spark.exceptions import InputError
from s2spark.model.thresholds import classify_margins

MAX_CONTRIBUTION_FEATURES = 2**14  # at this size, a dense column takes 1.3 GB per batch of 10,000 rows


def validate_contribution_count(feature_count: int) -> None:
    """Raise InputError if `feature_count` exceeds `MAX_CONTRIBUTION_FEATURES`."""
    if feature_count > MAX_CONTRIBUTION_FEATURES:
        raise InputError(
            f"Contributions are dense, and are limited to {MAX_CONTRIBUTION_FEATURES:,} features; the model has "
            f"{feature_count:,}. Fit it on fewer features, or read its coefficients instead."
        )


@dataclass(frozen=True)
class ContributionModel:
    """The labeled means and the thresholds from which each feature's contribution is computed."""

    means: Array  # the labeled rows' mean of each of the model's features
    input_mask: Array  # a mask of the input vector's entries that are the model's features
    # One per class; with more than two classes, they determine the class that is explained.
    thresholds: Sequence[float]

    def __post_init__(self) -> None:
        validate_contribution_count(len(self.input_mask))

    def compute_contributions(
        self, features: Matrix, coefficients: Array, domain_indices: Array, margins: Array
    ) -> Array:
        """Return βⱼ (xⱼ − meanⱼ) for each row and each entry j of the input vector.

        β is the row's entry of `coefficients` (domains × outputs × features): that of its domain and, where `margins`
        (rows × outputs) has several outputs, of its predicted class.
        """
        output_indices = np.zeros(len(margins), int)
        if margins.shape[1] > 1:
            output_indices = np.nan_to_num(classify_margins(margins, self.thresholds)).astype(int)
        contributions = np.zeros((len(margins), len(self.input_mask)))
        terms = (to_dense(features) - self.means) * coefficients[domain_indices, output_indices]
        # Adding to zeros converts −0.0 to 0.0, unlike an assignment.
        contributions[:, self.input_mask] += terms
        return contributions


@dataclass(frozen=True)
class LargestContributions:
    """The columns that contribute most to each row, in descending order of magnitude."""

    names: Array  # rows × max_count. None where the contribution is 0 or NaN
    values: Array  # rows × max_count
    remainder: Array  # the sum over all other columns


def find_largest_contributions(
    contributions: Array, feature_columns: Sequence[str], max_count: int
) -> LargestContributions:
    """Return the `max_count` largest sums of `contributions` (rows × features) by column, or all if there are fewer.

    `feature_columns` names the input column of each feature, which a category's indicators share.
    """
    column_indices, names = pd.factorize(np.array(feature_columns, object))
    if len(names) < len(column_indices):
        coordinates = np.arange(len(column_indices)), column_indices
        contributions = contributions @ sparse.csr_array((np.ones(len(column_indices)), coordinates))
    order = np.argsort(-abs(contributions), axis=1, kind="stable")
    sorted_contributions = np.take_along_axis(contributions, order, axis=1)
    values, sorted_names = sorted_contributions[:, :max_count], names[order[:, :max_count]]
    sorted_names[(values == 0) | np.isnan(values)] = None
    remainder = np.where(np.isnan(values[:, 0]), np.nan, sorted_contributions[:, max_count:].sum(1))
    return LargestContributions(sorted_names, values, remainder)
