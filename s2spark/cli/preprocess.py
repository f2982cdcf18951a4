"""Find the spectrum among a table's columns, and build the stages of `train --preprocess`."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Sequence

import numpy as np

from s2spark import SavitzkyGolay, StandardNormalVariate
from s2spark.cli.features import FeatureColumns
from s2spark.core.adaptation.spectra import is_spectrum
from s2spark.exceptions import InputError, format_name_list
from s2spark.table import TableEncoder
from s2spark.table.decoder import FEATURES, PREPROCESSED
from s2spark.table.profiling import TableProfile
from s2spark.table.series import find_numbered_series
from s2spark.table.source import Table, split_names

Preprocessor = StandardNormalVariate | SavitzkyGolay

_MIN_WAVELENGTHS = 5  # the minimum length of a spectrum that is detected without --spectrum
_MIN_INTERPOLATION_CORRELATION = 0.955


def build_preprocessors(args: Namespace) -> list[Preprocessor]:
    """Return the stages that `--preprocess` lists, in order, without their input columns set."""
    stages: dict[str, Preprocessor] = {}
    for step in split_names([args.preprocess or ""]):
        if not re.fullmatch(r"(?i)snv|savgol(:\d+){0,3}", step):
            raise InputError(
                f"--preprocess takes snv, savgol or savgol:WINDOW:ORDER:DERIVATIVE, not {step!r}."
            )
        name, *step_arguments = step.lower().split(":")
        if name in stages:
            raise InputError(f"--preprocess has {name} twice. List each step once.")
        stage = StandardNormalVariate() if name == "snv" else SavitzkyGolay()
        settings = dict(zip(["window", "order", "derivative"], map(int, step_arguments), strict=False))
        stages[name] = stage.setParams(outputCol=PREPROCESSED[name], **settings)
        stage.validateParams()
    if args.spectrum and not stages:
        raise InputError(
            "--spectrum names the columns for --preprocess. Add --preprocess, or remove --spectrum."
        )
    return list(stages.values())


def select_spectrum_columns(table: Table, columns: FeatureColumns, patterns: Sequence[str]) -> list[str]:
    """Return the spectrum's columns, sorted by wavelength if their names have one, else in `patterns` order."""
    if columns.vector_col:
        return []
    explicit_names = table.match_columns(patterns)
    series = _find_longest_series(
        explicit_names or [name for name in columns.scalar if name not in columns.categorical]
    )
    if not explicit_names and len(series) < _MIN_WAVELENGTHS:
        raise InputError(
            f"{table} has no series of columns like nm1100, nm1102 to preprocess. Name them with --spectrum."
        )
    return series if len(series) >= len(explicit_names) else explicit_names


def find_interpolable_columns(
    encoder: TableEncoder, explicit_names: Sequence[str], source: TableProfile
) -> list[str]:
    """Return the spectrum's columns if adjacent ones are correlated enough to interpolate, else []."""
    series = [name for name in explicit_names if name in encoder.means] or _find_longest_series(
        list(encoder.means)
    )
    # For two columns with equal variance and correlation r, the expected ratio is √(2 − 2r).
    ratios = [
        source[name].relative_total_variation / source[name].total_variation
        if source[name].total_variation
        else np.inf
        for name in series
    ]
    is_interpolable = is_spectrum(1 - np.square(ratios) / 2, _MIN_INTERPOLATION_CORRELATION)
    return series if len(series) >= _MIN_WAVELENGTHS and is_interpolable else []


def chain_preprocessors(
    stages: Sequence[Preprocessor], spectrum: Sequence[str], encoder: TableEncoder, features: str
) -> str:
    """Chain `stages` to the column `features`, and return the last stage's output column."""
    indices = {name: index for index, name in enumerate(encoder.means)}
    spectrum_features = [name for name in spectrum if name in indices]
    if stages and features == FEATURES:
        if not spectrum_features:
            raise InputError(
                f"{format_name_list(spectrum)} are not numeric features. Name the spectrum with --spectrum."
            )
        other_features = sorted({*encoder.means, *encoder.shares}.difference(spectrum_features))
        exclusion_note = (
            f" Not part of it, unless --spectrum names them: {format_name_list(other_features)}."
            if other_features
            else ""
        )
        print(
            f"Preprocessing the spectrum of {len(spectrum_features):,} columns "
            f"from {spectrum_features[0]!r} to {spectrum_features[-1]!r}.{exclusion_note}"
        )
    for stage in stages:
        stage.setParams(inputCol=features, indices=[indices[name] for name in spectrum_features] or None)
        features = stage.getOutputCol()
    return features


def _find_longest_series(names: Sequence[str]) -> list[str]:
    """Return the longest series of `names` that differ only in one number, sorted by that number."""
    series = find_numbered_series(names)
    return [names[index] for index in series[0].indices] if series else []
