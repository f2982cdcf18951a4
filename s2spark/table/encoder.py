"""Encode table columns as features, without Spark. `TableEncoder` runs this step in its tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from s2spark.core.arrays import Array
from s2spark.core.data.blocks import to_dense
from s2spark.core.data.outliers import SENTINEL_VALUES
from s2spark.core.lazy import cached_property
from s2spark.exceptions import InputError, format_name_list
from s2spark.model.column_values import IndexLists, Vectors, to_arrow
from s2spark.model.rows import IMPUTED, Rows
from s2spark.table.decoder import OFFSET
from s2spark.table.number_format import NumberFormat
from s2spark.table.parsing import Notation, find_category_indices, find_columns, normalize_categories

_MAX_MISSING_FRACTION = 0.1  # `max_missing_count` is at least this fraction of the column count
_MAX_LOOKUP_ROWS = 100
_UNKNOWN_CATEGORY_NOVELTY = 2.0


@dataclass(frozen=True)
class EncoderStep:
    """The computation of `TableEncoder`, whose docstring describes it."""

    means: Mapping[str, float] = field(default_factory=dict)  # maps each numeric column to its mean
    # Maps each column to the frequency of each of its categories.
    shares: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # Maps each numeric column to its [minimum, maximum].
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    notation: Notation = field(default_factory=Notation)
    spectrum: Sequence[str] = ()
    missing_count_threshold: float = 0.0
    features_col: str = "features"
    exposure_col: str | None = None
    novelty_col: str | None = None

    @classmethod
    def from_saved(cls, params: Mapping[str, Any], state: Mapping[str, Any]) -> EncoderStep:
        """Return the step of a `TableEncoder` with these Params and this saved state."""
        formats = {
            name: NumberFormat(*format_fields) for name, format_fields in state.get("formats", {}).items()
        }
        return cls(
            state["means"],
            state["shares"],
            state.get("ranges", {}),
            Notation(params["decimal"], params["thousands"], tuple(params["missing"]), formats),
            params.get("spectrum") or (),
            params.get("usualGaps", 0.0),
            params["featuresCol"],
            params.get("exposureCol") or None,
            params.get("noveltyCol") or None,
        )

    @property
    def columns(self) -> list[str]:
        """The input columns of the features: the numeric ones, then the categorical ones."""
        return [*self.means, *self.shares]

    @property
    def exposure_cols(self) -> list[str]:
        """The exposure column as a list, which is empty if there is none."""
        return [self.exposure_col] if self.exposure_col else []

    @property
    def output_types(self) -> dict[str, pa.DataType]:
        """The type of each column that `apply` adds."""
        types = {OFFSET: pa.float64()} if self.exposure_col else {}
        if self.columns:
            types |= {self.features_col: pa.list_(pa.float64()), IMPUTED: pa.list_(pa.int32())}
            if self.novelty_col:
                types[self.novelty_col] = pa.float64()
        return types

    @property
    def feature_names(self) -> list[str]:
        one_hot_names = (
            f"{name}={category}" for name, categories in self.shares.items() for category in categories
        )
        return [*self.means, *one_hot_names]

    @property
    def feature_metadata(self) -> dict[str, Any]:
        """The column metadata in which Spark ML keeps `feature_names`."""
        attributes = [{"idx": index, "name": name} for index, name in enumerate(self.feature_names)]
        return {"ml_attr": {"attrs": {"numeric": attributes}, "num_attrs": len(attributes)}}

    @property
    def max_missing_count(self) -> float:
        """The count of missing values at which a row's novelty is 1."""
        return max(self.missing_count_threshold, _MAX_MISSING_FRACTION * (len(self.means) + len(self.shares)))

    def apply(self, rows: Rows) -> None:
        if self.exposure_col:
            (column,) = _read_columns(rows, [self.exposure_col])
            rows.outputs[OFFSET] = self._compute_offsets(column, self.exposure_col)
        if not (self.means or self.shares):
            return
        numeric_values, categories = self._read_inputs(rows)
        is_missing = np.isnan(numeric_values)
        features, is_imputed = numeric_values, is_missing
        if is_missing.any():
            features = self._impute_values(numeric_values, is_missing)
            is_imputed = is_missing & ~self._spectrum_mask
        category_indices = list(map(self._find_category_indices, self.shares, categories))
        if categories:
            one_hot, is_one_hot_imputed = self._encode_categories(category_indices)
            features, is_imputed = np.hstack([features, one_hot]), np.hstack([is_imputed, is_one_hot_imputed])
        if (has_sentinel := self._find_sentinel_rows(numeric_values)) is not None:
            features = np.where(has_sentinel[:, None], np.nan, features)
        rows.outputs[self.features_col] = Vectors(features, has_sentinel)
        rows.outputs[IMPUTED] = IndexLists(is_imputed)
        if self.novelty_col:
            rows.outputs[self.novelty_col] = self._compute_novelty(is_missing, categories, category_indices)

    def _read_inputs(self, rows: Rows) -> tuple[Array, list[pa.Array]]:
        """Return the numeric columns as a matrix with NaN for missing values, and the categorical columns."""
        if (numeric_values := rows.pop_array()) is not None:
            if numeric_values.shape[1] != len(self.means):
                raise InputError(
                    f"The array has {numeric_values.shape[1]:,} columns, but the model has {len(self.means):,} numeric "
                    f"ones: {format_name_list(list(self.means))}. Pass other columns by name, or pass a DataFrame."
                )
            return self._mask_missing_values(to_dense(numeric_values)), _read_columns(rows, list(self.shares))
        names = find_columns(self.columns, rows.names)
        numeric_names, categories = names[: len(self.means)], _read_columns(rows, list(self.shares))
        if (numeric_values := rows.read_numeric_columns(numeric_names)) is not None:
            return self._mask_missing_values(numeric_values), categories
        columns = np.empty((len(numeric_names), rows.row_count))
        for index, (name, column_name) in enumerate(zip(self.means, numeric_names, strict=True)):
            values = to_arrow(rows.get_values(column_name, "means"))
            columns[index] = self.notation.parse_numbers(values, name, strict=True)
        return np.ascontiguousarray(columns.T), categories

    def _mask_missing_values(self, numeric_values: Array) -> Array:
        """Return `numeric_values` with NaN for the values that the notation lists as missing."""
        if not self._has_numeric_missing_texts:
            return numeric_values
        return self.notation.parse_numbers(pa.array(numeric_values.ravel()), "").reshape(numeric_values.shape)

    def _impute_values(self, numeric_values: Array, is_missing: Array) -> Array:
        features = np.where(is_missing, self._mean_array, numeric_values)
        if len(channels := self._spectrum_indices):
            block = np.ix_(np.flatnonzero(is_missing[:, channels].any(axis=1)), channels)
            means = self._mean_array[channels]
            interpolated = means + _interpolate_rows(numeric_values[block] - means)
            features[block] = np.where(is_missing[block], interpolated, numeric_values[block])
        return features

    def _find_category_indices(self, name: str, column: pa.Array) -> Array:
        """Return `find_category_indices` of `column`. A few exact matches use a dictionary, which has less overhead."""
        if len(column) <= _MAX_LOOKUP_ROWS and pa.types.is_string(column.type):
            with suppress(KeyError):
                return np.array([self._exact_indices[name][text] for text in column.to_pylist()], int)
        return find_category_indices(column, list(self.shares[name]))

    @cached_property
    def _exact_indices(self) -> dict[str, dict[str, int]]:
        """The result of `find_category_indices` for each category's exact spelling, by column."""
        return {
            name: dict(
                zip(
                    categories,
                    find_category_indices(pa.array(list(categories), pa.string()), list(categories)).tolist(),
                    strict=True,
                )
            )
            for name, categories in self.shares.items()
        }

    def _encode_categories(self, category_indices: Sequence[Array]) -> tuple[Array, Array]:
        """Return the one-hot features and the mask of the imputed ones. The index −1 gets the category frequencies."""
        blocks, masks = [], []
        for indices, frequencies in zip(category_indices, self.shares.values(), strict=True):
            masks.append(np.repeat(indices[:, None] < 0, len(frequencies), axis=1))
            blocks.append(
                np.where(
                    masks[-1], list(frequencies.values()), indices[:, None] == np.arange(len(frequencies))
                )
            )
        return np.hstack(blocks), np.hstack(masks)

    def _find_sentinel_rows(self, numeric_values: Array) -> Array | None:
        """Return the mask of the rows with a sentinel value outside `ranges`, or None if there is none."""
        if not self.ranges:
            return None
        lows, highs = self._bounds
        if not (is_outside := (numeric_values < lows) | (numeric_values > highs)).any():
            return None
        is_outside[is_outside] = np.isin(numeric_values[is_outside], SENTINEL_VALUES)
        return is_outside.any(axis=1) if is_outside.any() else None

    def _compute_novelty(
        self, is_missing: Array, categories: Sequence[pa.Array], category_indices: Sequence[Array]
    ) -> Array:
        missing_counts, has_unknown_category = is_missing.sum(axis=1), np.zeros(len(is_missing), bool)
        for column, indices in zip(categories, category_indices, strict=True):
            is_blank = normalize_categories(column).fill_null("").to_numpy(zero_copy_only=False) == ""
            missing_counts += is_blank
            has_unknown_category |= (indices < 0) & ~is_blank
        novelty = np.where(
            missing_counts < len(self.columns), missing_counts / self.max_missing_count, np.inf
        )
        return np.where(has_unknown_category, np.maximum(novelty, _UNKNOWN_CATEGORY_NOVELTY), novelty)

    def _compute_offsets(self, column: pa.Array, name: str) -> Array:
        """Return the logarithm of the exposures in `column`, with NaN for missing values."""
        exposures = self.notation.parse_numbers(column, name)
        is_valid = (exposures > 0) & (exposures < np.inf)
        if not is_valid.all() and (is_invalid := ~is_valid & ~self.notation.find_missing(column, name)).any():
            text = normalize_categories(column.slice(int(is_invalid.argmax()), 1))[0].as_py()
            raise InputError(f"Column '{name[:60]}' holds '{text[:60]}', but an exposure must be above 0.")
        return np.log(np.where(is_valid, exposures, np.nan))

    @cached_property
    def _mean_array(self) -> Array:
        return np.array(list(self.means.values()), float)

    @cached_property
    def _spectrum_indices(self) -> Array:
        indices = {name: index for index, name in enumerate(self.means)}
        return np.array([indices[name] for name in self.spectrum], int)

    @cached_property
    def _spectrum_mask(self) -> Array:
        return np.isin(np.arange(len(self.means)), self._spectrum_indices)

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        """The lower and the upper end of each numeric column's range."""
        lows, highs = np.reshape([self.ranges.get(name, (-np.inf, np.inf)) for name in self.means], (-1, 2)).T
        return lows.copy(), highs.copy()

    @cached_property
    def _has_numeric_missing_texts(self) -> bool:
        return any(character.isdigit() for text in self.notation.missing for character in text)


def _read_columns(rows: Rows, names: Sequence[str]) -> list[pa.Array]:
    """Return the columns that match `names`, in any letter case and spelling."""
    return (
        [to_arrow(rows.get_values(name, "columns")) for name in find_columns(names, rows.names)]
        if names
        else []
    )


def _interpolate_rows(values: Array) -> Array:
    """Return `np.interp` of each row over its NaN values. A row with no other value becomes zero."""
    is_known, positions = ~np.isnan(values), np.arange(column_count := values.shape[1])
    previous_indices = np.maximum.accumulate(np.where(is_known, positions, -1), axis=1)
    next_indices = np.minimum.accumulate(np.where(is_known, positions, column_count)[:, ::-1], axis=1)[
        :, ::-1
    ]
    previous_indices, next_indices = (
        np.where(previous_indices < 0, next_indices, previous_indices),
        np.where(next_indices == column_count, previous_indices, next_indices),
    )
    # The indices −1 and `column_count` both select the zero padding.
    padded = np.pad(values, [(0, 0), (0, 1)])
    left = np.take_along_axis(padded, previous_indices, axis=1)
    right = np.take_along_axis(padded, next_indices, axis=1)
    return left + (right - left) * (positions - previous_indices) / np.maximum(
        next_indices - previous_indices, 1
    )
