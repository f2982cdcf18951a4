"""Group features for the report: spectra by their axes, categories as contrasts, and the others by name."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pandas as pd

from s2spark.core.adaptation.spectra import MIN_CORRELATION, compute_lagged_correlations, is_spectrum
from s2spark.core.arrays import Array
from s2spark.search_result import SearchResult
from s2spark.table.series import find_numbered_series

_MIN_CHANNELS, _MAX_SPECTRA = 12, 3


@dataclass(frozen=True)
class SpectrumGroup:
    """The features that form one spectrum, with their coordinates `points` on the axis labeled `axis`."""

    indices: Array  # indices into `SearchResult.features`, in the order of `points`
    points: Array
    axis: str


@dataclass(frozen=True)
class FeatureGroups:
    """A model's features, partitioned into spectra and the features that the report lists by name."""

    names: Array  # the feature names of the `SearchResult`
    spectra: list[SpectrumGroup]
    indices: Array  # indices of non-spectrum features, excluding each category's reference level
    references: Array  # for each feature, the index of its category's most frequent level, or −1
    labels: Array  # the names of the contrasts, such as "smoker: yes against no"

    @classmethod
    def from_search_result(cls, result: SearchResult) -> FeatureGroups:
        features = result.features
        names = pd.Series(result.feature_names, dtype=object)
        labels, references = names.to_numpy(object, copy=True), np.full(len(names), -1)
        means = features["labeledMean"].to_numpy()
        for column, members in groupby(
            range(len(names)), [_split_level_name(name)[0] for name in labels].__getitem__
        ):
            level_indices = np.array(list(members))
            if (
                column
                and len(level_indices) > 1
                and means[level_indices].min() >= 0
                and abs(means[level_indices].sum() - 1) < 1e-9
            ):
                references[level_indices] = reference = level_indices[means[level_indices].argmax()]
                reference_level = _split_level_name(labels[reference])[1]
                labels[level_indices] = [
                    f"{column}: {_split_level_name(name)[1]} against {reference_level}"
                    for name in labels[level_indices]
                ]
        spectra = _find_spectra(result, names[references < 0])
        is_listed = references != np.arange(len(names))
        for spectrum in spectra:
            is_listed[spectrum.indices] = False
        return cls(names.to_numpy(), spectra, np.flatnonzero(is_listed), references, labels)

    def compute_contrasts(self, coefficients: Array) -> Array:
        """Return `coefficients` (… × features), shifted so that each category's reference level is 0."""
        baselines = np.where(self.references >= 0, coefficients[..., self.references], 0)
        return coefficients - baselines


def _split_level_name(name: str) -> tuple[str, str]:
    """Return the column and the level in a one-hot feature's `name`, from TableEncoder or OneHotEncoder."""
    return name.partition("=")[::2] if "=" in name else name.rpartition("_")[::2]


def _find_spectra(result: SearchResult, names: pd.Series) -> list[SpectrumGroup]:
    """Return the longest numbered series in `names` whose adjacent features are correlated."""
    spectra = []
    for prefix, suffix, points, indices in find_numbered_series(names, decimal_marks="._,"):
        if len(points) < _MIN_CHANNELS or len(set(points)) < len(points):
            continue
        # Skip one-hot feature names, and matches other than the last number in the name.
        if "=" in prefix + suffix or re.search(r"\d", suffix):
            continue
        if _are_neighbors_correlated(result, feature_indices := names.index.to_numpy()[indices]):
            spectra.append(
                SpectrumGroup(feature_indices, np.array(points), _build_axis_label(prefix, suffix, points[0]))
            )
    return spectra[:_MAX_SPECTRA]


def _are_neighbors_correlated(result: SearchResult, feature_indices: Array) -> bool:
    """Return whether adjacent features of `feature_indices` are as strongly correlated as in a spectrum."""
    source = result.stored_model.source if result.stored_model else None
    # Without a saved covariance, test the smoothness of the feature means instead.
    if source is None or not len(source.eigenvalues):
        means = result.features["labeledMean"].to_numpy()[feature_indices]
        return bool(np.mean(np.diff(means) ** 2) < 2 * (1 - MIN_CORRELATION) * means.var())
    source_indices = np.searchsorted(
        source.columns, feature_indices[np.isin(feature_indices, source.columns)]
    )
    return is_spectrum(compute_lagged_correlations(source.covariance, source_indices))


def _build_axis_label(prefix: str, suffix: str, first_point: float) -> str:
    """Return the axis label of a spectrum whose feature names have a number between `prefix` and `suffix`."""
    # Unwrap a preprocessed feature name such as snv(nm1100).
    if wrapper_match := re.fullmatch(r"\w+\((.*\0.*)\)", f"{prefix}\0{suffix}"):
        inner_prefix, inner_suffix = wrapper_match[1].split("\0", 1)
        return _build_axis_label(inner_prefix, inner_suffix, first_point)
    unit = (prefix + suffix).strip(" _").lower()
    if unit == "nm":
        return "wavelength (nm)"
    if prefix == "feature " or first_point in (0, 1):  # the numbers are feature indices without a unit
        return prefix.strip(" _") or "feature"
    return "wavelength or wavenumber" if len(unit) < 2 else f"{prefix}…{suffix}"
