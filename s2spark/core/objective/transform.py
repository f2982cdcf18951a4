"""The transformed unlabeled rows T, as an operator that is never materialized.

Both frames give T β = (Z_U − 1μᵀ) W β + (mean row of T) · β. Under `extjt` W comes from the centered rows' SVD
and the mean row is γ3 μ. Under `jt` W comes from the uncentered rows' SVD and the mean row is W μ.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from scipy import linalg

from s2spark.core.arrays import Array, Matrix
from s2spark.core.objective.settings import Penalties, Settings
from s2spark.core.objective.svd import Spectrum


@dataclass(frozen=True)
class UnlabeledTransform:
    """T for one training fold. `shift` (μ) is the unlabeled rows' mean minus the fold's center."""

    spectrum: Spectrum
    shift: Array
    is_extended: bool
    _scores: list[Array] = field(default_factory=list)  # (Z_U − 1μᵀ) V, cached on first use

    @classmethod
    def from_spectrum(
        cls, settings: Settings, spectrum: Spectrum, shift: Array, gradients: Array
    ) -> UnlabeledTransform:
        shift = _project_shift(shift, gradients, settings.projection)
        is_extended = settings.frame == "extjt"
        return cls(spectrum if is_extended else spectrum.add_mean(shift), shift, is_extended)

    def compute_mean_rows(self, penalties: Penalties) -> Array:
        if self.is_extended:
            return np.outer(penalties.gamma3, self.shift)
        return self.spectrum.apply_weights(np.tile(self.shift, (penalties.size, 1)), penalties.gamma2)

    def apply_weights(self, vectors: Array, penalties: Penalties) -> Array:
        """Return W v for `vectors` of shape (fits, outputs, features)."""
        rows = vectors.reshape(-1, vectors.shape[-1])
        return self.spectrum.apply_weights(rows, penalties.gamma2.repeat(vectors.shape[1])).reshape(
            vectors.shape
        )

    def compute_columns(
        self, unlabeled: Matrix, center: Array, penalties: Penalties, features: Array
    ) -> Array:
        """Return the columns `features` of T for a single fit. The spectrum must be complete."""
        directions = self.spectrum.directions
        if not self._scores:
            self._scores.append(unlabeled @ directions.T - directions @ center)
        centered = (self._scores[0] * self.spectrum.compute_weights(penalties.gamma2)) @ directions.take(
            features, 1
        )
        return centered + self.compute_mean_rows(penalties)[:, features]

    def stack_axes(self) -> Array:
        """Return A with TᵀT / n_U = Aᵀ diag(axis weights) A: the spectrum's directions, then μ."""
        return np.vstack([self.spectrum.directions, self.shift])

    def compute_axis_weights(self, penalties: Penalties) -> Array:
        return np.c_[
            self.spectrum.compute_variances(penalties.gamma2),
            penalties.gamma3**2 if self.is_extended else np.zeros(penalties.size),
        ]


def _project_shift(shift: Array, gradients: Array, projection: str) -> Array:
    """Return `shift` minus its component in the span of `gradients`, if `projection` calls for that."""
    if projection == "never":
        return shift
    span = linalg.orth(gradients.T, rcond=1e-8)
    component = span @ (shift @ span)
    return shift if projection == "auto" and 2 * component @ component <= shift @ shift else shift - component
