"""The steps that preprocess spectra. The Spark stages in `spectra.py` run them in their tasks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.data.blocks import to_dense
from s2spark.core.preprocessing import apply_savitzky_golay, apply_snv
from s2spark.exceptions import InputError
from s2spark.model.column_values import Vectors
from s2spark.model.rows import Rows


@dataclass(frozen=True)
class PreprocessorStep(ABC):
    """Transforms the spectrum in each vector of `input_col`, and copies the other features."""

    input_col: str
    output_col: str
    indices: Sequence[int] | None  # the spectrum's features, by wavelength. None means the whole vector

    stage_name: ClassVar[str]
    is_linear: ClassVar[bool]

    @property
    @abstractmethod
    def function_name(self) -> str:
        """The name that wraps each transformed feature's name, as in snv(nm1100)."""

    @property
    @abstractmethod
    def min_wavelength_count(self) -> int: ...

    @abstractmethod
    def _transform_spectra(self, spectra: Array) -> Array: ...

    @property
    def min_feature_count(self) -> int:
        return max(self.indices) + 1 if self.indices else self.min_wavelength_count

    def transform(self, features: Array) -> Array:
        """Return a copy of `features` (rows × features) with the spectrum preprocessed."""
        if self.indices is None:
            return self._transform_spectra(features)
        transformed, indices = features.copy(), np.asarray(self.indices)
        transformed[:, indices] = self._transform_spectra(features[:, indices])
        return transformed

    def build_matrix(self, feature_count: int) -> Array | None:
        """Return the matrix M for which `transform(X)` is X @ M, or None if the step is not linear."""
        return self.transform(np.eye(feature_count)) if self.is_linear else None

    def validate_feature_count(self, feature_count: int | None) -> None:
        """Raise `InputError` if vectors of `feature_count` values are too short for the spectrum. None is unknown."""
        wavelength_count = len(self.indices) if self.indices else feature_count
        if wavelength_count and wavelength_count < self.min_wavelength_count:
            raise InputError(
                f"{self.stage_name} needs {self.min_wavelength_count} wavelengths or more, not {wavelength_count}."
            )
        if self.indices and feature_count and max(self.indices) >= feature_count:
            raise InputError(
                f"indices has {max(self.indices)}, but column '{self.input_col}' has {feature_count:,} features."
            )

    def apply(self, rows: Rows) -> None:
        matrix, is_null = rows.get_vectors(self.input_col, "inputCol")
        self.validate_feature_count(matrix.shape[1])
        rows.outputs[self.output_col] = Vectors(
            self.transform(to_dense(matrix)) if matrix.shape[1] else matrix, is_null
        )


@dataclass(frozen=True)
class SnvStep(PreprocessorStep):
    """(x − mean) / standard deviation within each spectrum, or NaN for a constant one."""

    stage_name, is_linear = "StandardNormalVariate", False

    @property
    def function_name(self) -> str:
        return "snv"

    @property
    def min_wavelength_count(self) -> int:
        return 2

    def _transform_spectra(self, spectra: Array) -> Array:
        return apply_snv(spectra)


@dataclass(frozen=True)
class SavitzkyGolayStep(PreprocessorStep):
    """The `derivative` of a polynomial of degree `order` that is fitted to each `window` of wavelengths."""

    window: int
    order: int
    derivative: int

    stage_name, is_linear = "SavitzkyGolay", True

    def __post_init__(self) -> None:
        if not self.derivative <= self.order < self.window:
            raise InputError(
                "Savitzky-Golay needs derivative <= order < window; got "
                f"derivative={self.derivative}, order={self.order} and window={self.window}."
            )

    @property
    def function_name(self) -> str:
        return f"derivative{self.derivative}" if self.derivative else "smoothed"

    @property
    def min_wavelength_count(self) -> int:
        return self.window

    def _transform_spectra(self, spectra: Array) -> Array:
        return apply_savitzky_golay(spectra, self.window, self.order, self.derivative)
