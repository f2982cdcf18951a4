"""The SQL that computes a row's feature array from the raw columns, as the encoder and the preprocessors do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from s2spark.core.data.outliers import SENTINEL_VALUES
from s2spark.core.preprocessing import MIN_RELATIVE_DEVIATION
from s2spark.export.dialects import Dialect
from s2spark.export.pipeline import LabelPipeline, compute_window_starts, compute_window_weights
from s2spark.inference import PreprocessorStep, SavitzkyGolayStep
from s2spark.model.domain_keys import INTEGER_WITH_ZERO_FRACTION, SPACE_CHARACTERS
from s2spark.table.encoder import EncoderStep
from s2spark.table.number_format import ASCII_CHARACTERS, WIDTH_VARIANTS, normalize_width
from s2spark.table.parsing import Notation, list_spellings


class QueryBuilder:
    """Collects the variables of a query. Wide expressions are arrays, so their depth does not grow with the columns."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self._names_by_value: dict[str, str] = {}

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for value, name in self._names_by_value.items()}

    def add_variable(self, purpose: str, value: str) -> str:
        """Return the name of a variable that holds `value`. Equal values, as of several labels, share a variable."""
        return self._names_by_value.setdefault(value, f"s2spark_{purpose}_{len(self._names_by_value) + 1}")

    def build_finite_predicate(self, value: str) -> str:
        """Return whether `value` is finite. Both engines order NaN above infinity."""
        return f"abs({value}) < {self.dialect.build_double(np.inf)}"

    def build_double_cast(self, name: str, notation: Notation) -> str:
        """Return column `name` as a double, or null if it has text that is not a plain number."""
        column, number_format = self.dialect.quote_identifier(name), notation.get_format(name)
        cast_value = f"TRY_CAST({column} AS DOUBLE)"
        if (number_format or notation).decimal == ".":
            return cast_value
        # Swapping commas and points also rejects 1.234, in which the point may be a thousands separator.
        swapped = f"TRY_CAST(translate({self.dialect.build_text(column)}, ',.', '.,') AS DOUBLE)"
        return f"CASE WHEN {self.dialect.build_is_text(column)} THEN {swapped} ELSE {cast_value} END"

    def build_normalized_text(self, text: str) -> str:
        """Return the string expression `text` without outer whitespace, and with 3.0 as 3."""
        spaces = self.dialect.build_string(SPACE_CHARACTERS)
        spaced = f"translate({text}, {spaces}, '{' ' * len(SPACE_CHARACTERS)}')"
        return self.dialect.build_replace(f"trim(BOTH ' ' FROM {spaced})", INTEGER_WITH_ZERO_FRACTION)


def add_features(
    query: QueryBuilder, pipeline: LabelPipeline, preprocessors: Sequence[PreprocessorStep]
) -> str:
    """Return the variable with the features after `preprocessors`: an array of finite values, or null."""
    if pipeline.encoder:
        features = _add_encoded_features(query, pipeline.encoder)
    else:
        features = _add_assembled_features(query, pipeline)
    for step in preprocessors:
        features = _add_preprocessed_features(query, features, step, pipeline.model.predictor.feature_count)
    return features


def _add_assembled_features(query: QueryBuilder, pipeline: LabelPipeline) -> str:
    """Return the variable with the raw columns as an array, or null if it has a wrong size or an invalid value."""
    dialect = query.dialect
    if pipeline.layout == "array":
        column = dialect.quote_identifier(pipeline.numeric_columns[0])
        array = f"CAST({column} AS {dialect.build_array_type('DOUBLE')})"
    else:
        array = dialect.build_array(
            query.build_double_cast(name, Notation()) for name in pipeline.numeric_columns
        )
    numeric_values = query.add_variable("numbers", array)
    has_size = f"{dialect.build_size(numeric_values)} = {pipeline.model.predictor.feature_count}"
    is_invalid = dialect.build_any(numeric_values, f"x IS NULL OR NOT {query.build_finite_predicate('x')}")
    return query.add_variable(
        "features", f"CASE WHEN {has_size} AND NOT {is_invalid} THEN {numeric_values} END"
    )


def _add_encoded_features(query: QueryBuilder, encoder: EncoderStep) -> str:
    """Return the variable with the feature array that `encoder` computes, or null for an invalid row."""
    arrays: list[str] = []
    invalid_conditions: list[str] = []
    if encoder.means:
        numeric_values, invalid_conditions = _add_numeric_values(query, encoder)
        arrays.append(_build_imputed_values(query, encoder, numeric_values))
    arrays += [_build_indicators(query, name, frequencies) for name, frequencies in encoder.shares.items()]
    features = arrays[0] if len(arrays) == 1 else f"flatten({query.dialect.build_array(arrays)})"
    if invalid_conditions:
        condition = "\n    OR ".join(invalid_conditions)
        features = f"CASE WHEN {condition}\n  THEN NULL ELSE {features} END"
    return query.add_variable("features", features)


def _add_numeric_values(query: QueryBuilder, encoder: EncoderStep) -> tuple[str, list[str]]:
    """Return the variable with the numeric columns, null where missing, and the conditions that invalidate a row."""
    dialect, notation, names = query.dialect, encoder.notation, list(encoder.means)
    parsed = query.add_variable(
        "parsed", dialect.build_array(query.build_double_cast(name, notation) for name in names)
    )
    is_missing = "isnan(x)"
    if missing_values := notation.get_missing_numbers():
        is_missing += f" OR {dialect.build_contains(dialect.build_double_array(missing_values), 'x')}"
    numeric_values = query.add_variable(
        "numbers", dialect.build_transform(parsed, f"CASE WHEN {is_missing} THEN NULL ELSE x END", "x")
    )
    texts = dialect.build_array(dialect.build_text(dialect.quote_identifier(name)) for name in names)
    missing_texts = dialect.build_string_array(dict.fromkeys(["", *map(str.lower, notation.missing)]))
    is_missing_text = dialect.build_contains(missing_texts, f"lower({query.build_normalized_text('x')})")
    has_invalid_text = dialect.build_any(
        texts, f"CASE WHEN {parsed}[i] IS NULL THEN NOT {is_missing_text} END"
    )
    is_invalid_value = f"NOT {query.build_finite_predicate('x')}"
    if encoder.ranges:
        sentinel_range = SENTINEL_VALUES.min(), SENTINEL_VALUES.max()
        minima, maxima = np.transpose([encoder.ranges.get(name, sentinel_range) for name in names]).clip(
            *sentinel_range
        )
        is_invalid_value += (
            f" OR (abs(x) >= {abs(SENTINEL_VALUES).min():.0f}"
            f" AND {dialect.build_contains(dialect.build_double_array(SENTINEL_VALUES), 'x')}"
            f"\n    AND (x < {dialect.build_double_array(minima)}[i] OR x > {dialect.build_double_array(maxima)}[i]))"
        )
    return numeric_values, [
        # The slow string conversion is evaluated only for rows in which `parsed` contains a null.
        f"CASE WHEN {dialect.build_any(parsed, 'x IS NULL')} THEN {has_invalid_text} ELSE false END",
        dialect.build_any(numeric_values, is_invalid_value),
    ]


def _build_imputed_values(query: QueryBuilder, encoder: EncoderStep, numeric_values: str) -> str:
    """Return the array `numeric_values` with each null replaced by its mean, or interpolated within a spectrum."""
    dialect = query.dialect
    means = dialect.build_double_array(list(encoder.means.values()))
    imputed = f"{means}[i]"
    if encoder.spectrum:
        index_by_name = {name: index for index, name in enumerate(encoder.means)}
        indices = [index_by_name[name] for name in encoder.spectrum]
        deviations = _add_interpolated_deviations(query, numeric_values, means, indices)
        imputed += f" + coalesce({deviations}[{_build_ranks(dialect, indices, len(index_by_name))}[i]], 0e0)"
    return dialect.build_transform(numeric_values, f"coalesce(x, {imputed})")


def _add_interpolated_deviations(
    query: QueryBuilder, numeric_values: str, means: str, indices: list[int]
) -> str:
    """Return the variable with each channel's deviation from its mean, interpolated if the channel is missing.

    It is null for a complete row, and its elements are null if no channel is known.
    """
    dialect = query.dialect
    differences = dialect.build_transform(
        dialect.build_index_array(indices), f"{numeric_values}[j] - {means}[j]", "j"
    )
    deviations = query.add_variable(
        "deviations", f"CASE WHEN {dialect.build_any(numeric_values, 'x IS NULL')} THEN {differences} END"
    )
    known_channels = query.add_variable(
        "known_channels", dialect.build_transform(deviations, "CASE WHEN x IS NOT NULL THEN i END")
    )
    neighbors = dialect.build_array(
        [
            dialect.build_max(dialect.build_filter(known_channels, "k < i", "k")),
            dialect.build_min(dialect.build_filter(known_channels, "k > i", "k")),
        ]
    )
    left_index, right_index = (dialect.build_element("pair", index) for index in range(2))
    left_deviation, right_deviation = f"{deviations}[{left_index}]", f"{deviations}[{right_index}]"
    linear_interpolation = (
        f"(({right_index} - i) * {left_deviation} + (i - {left_index}) * {right_deviation})"
        f" / ({right_index} - {left_index})"
    )
    interpolated = dialect.build_transform(
        dialect.build_array([neighbors]),
        f"coalesce({linear_interpolation}, {left_deviation}, {right_deviation})",
        "pair",
    )
    return query.add_variable(
        "interpolated",
        dialect.build_transform(deviations, f"coalesce(x, {dialect.build_element(interpolated, 0)})"),
    )


def _build_indicators(query: QueryBuilder, name: str, frequencies: Mapping[str, float]) -> str:
    """Return the one-hot array of column `name`, which holds `frequencies` for a missing or unknown category."""
    dialect = query.dialect
    text = dialect.build_text(dialect.quote_identifier(name))
    narrow_text = (
        f"translate({text}, {dialect.build_string(WIDTH_VARIANTS)}, {dialect.build_string(ASCII_CHARACTERS)})"
    )
    lookups = []
    for value, convert in ((text, str), (narrow_text, normalize_width)):
        # Maps each spelling to its category index. Primary spellings are inserted first and take precedence.
        indices: dict[str, int] = {}
        for position, spelling in enumerate(chain(*zip(*map(list_spellings, frequencies), strict=True))):
            indices.setdefault(convert(spelling), position % len(frequencies))
        # Both operands are lowercased in SQL, because the engine's case mapping differs from Python's for some letters.
        spellings = dialect.build_transform(dialect.build_string_array(indices), "lower(x)", "x")
        position_sql = dialect.build_position(spellings, f"lower({query.build_normalized_text(value)})")
        lookups.append(f"{dialect.build_index_array(indices.values())}[{position_sql}]")
    index = query.add_variable("category", "coalesce(" + ",\n    ".join(lookups) + ")")
    return dialect.build_transform(
        dialect.build_double_array(list(frequencies.values())),
        f"CASE WHEN {index} IS NULL THEN x WHEN i = {index} THEN 1e0 ELSE 0e0 END",
    )


def _add_preprocessed_features(
    query: QueryBuilder, features: str, step: PreprocessorStep, feature_count: int
) -> str:
    """Return the variable with the array `features`, of size `feature_count`, after the preprocessor `step`."""
    dialect, indices = query.dialect, list(step.indices or ())
    spectrum, is_whole_vector = features, indices == list(range(feature_count))
    if not is_whole_vector:
        gathered = dialect.build_transform(dialect.build_index_array(indices), f"{features}[j]", "j")
        spectrum = query.add_variable("spectrum", f"CASE WHEN {features} IS NOT NULL THEN {gathered} END")
    if isinstance(step, SavitzkyGolayStep):
        preprocessed = _add_filtered_spectrum(query, spectrum, step, len(indices))
    else:
        preprocessed = _add_normalized_spectrum(query, spectrum, len(indices))
    if is_whole_vector:
        return preprocessed
    ranks = _build_ranks(dialect, indices, feature_count)
    scattered = dialect.build_transform(features, f"coalesce({preprocessed}[{ranks}[i]], x)")
    return query.add_variable("features", f"CASE WHEN {preprocessed} IS NOT NULL THEN {scattered} END")


def _add_normalized_spectrum(query: QueryBuilder, spectrum: str, channel_count: int) -> str:
    """Return the variable with the standard normal variate of `spectrum`, which is null for a constant one."""
    dialect = query.dialect
    mean = query.add_variable("mean", f"{dialect.build_sum(spectrum)} / {channel_count}")
    # Test min = max for a constant spectrum, because SQL's sequential sum is less accurate than NumPy's pairwise sum.
    is_constant = f"{dialect.build_min(spectrum)} = {dialect.build_max(spectrum)}"
    squares = dialect.build_transform(spectrum, f"(x - {mean}) * (x - {mean})", "x")
    deviation = query.add_variable(
        "standard_deviation",
        f"CASE WHEN {is_constant} THEN 0e0 ELSE sqrt({dialect.build_sum(squares)} / {channel_count}) END",
    )
    is_valid = f"{deviation} > {dialect.build_double(MIN_RELATIVE_DEVIATION)} * abs({mean})"
    normalized = dialect.build_transform(spectrum, f"(x - {mean}) / {deviation}", "x")
    return query.add_variable("snv", f"CASE WHEN {is_valid} THEN {normalized} END")


def _add_filtered_spectrum(
    query: QueryBuilder, spectrum: str, step: SavitzkyGolayStep, channel_count: int
) -> str:
    """Return the variable with the Savitzky-Golay filter `step` applied to the array `spectrum`."""
    dialect, starts = query.dialect, compute_window_starts(step, channel_count)
    # Subtracting the baseline gives exact zeros for a constant spectrum, so that SNV cannot amplify rounding error.
    baseline = dialect.build_element(spectrum, 0)
    shifted = query.add_variable("shifted", dialect.build_transform(spectrum, f"x - {baseline}", "x"))
    window = dialect.build_slice(shifted, f"{dialect.build_index_array(starts)}[i]", step.window)
    positions = dialect.build_index_array(np.arange(channel_count) - starts)
    weights = f"{dialect.build_double_array(compute_window_weights(step))}[{positions}[i]]"
    filtered = dialect.build_dot_product(window, weights) + ("" if step.derivative else f" + {baseline}")
    return query.add_variable("savgol", dialect.build_transform(shifted, filtered))


def _build_ranks(dialect: Dialect, indices: Sequence[int], feature_count: int) -> str:
    """Return an array with each feature's position in `indices`, or null for a feature that is not in them."""
    ranks = {index: rank for rank, index in enumerate(indices)}
    return dialect.build_index_array(map(ranks.get, range(feature_count)))
