"""The parameters of a fit: its five penalties, and the settings that many fits can share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from s2spark.core.arrays import Array, assign_group_ids

FRAMES = ("extjt", "jt")
PROJECTIONS = ("never", "always", "auto")


@dataclass(frozen=True)
class Settings:
    """The parameters other than the penalties. Fits with equal settings share their scaling and their SVD."""

    frame: str = "extjt"
    projection: str = "never"
    fit_intercept: bool = True
    standardization: bool = True
    svd_rank: int | None = None
    max_iter: int = 2000
    tol: float = 1e-11

    @property
    def keeps_constant_features(self) -> bool:
        return not (self.fit_intercept or self.standardization)


class Penalties(NamedTuple):
    """The penalty weights of a batch of fits. Each array has one entry per fit."""

    lambda1: Array
    lambda2: Array
    gamma1: Array
    gamma2: Array
    gamma3: Array

    @classmethod
    def from_rows(cls, rows: Iterable[Iterable[float]]) -> Penalties:
        """Return the penalties for `rows` of (λ1, λ2, γ1, γ2, γ3)."""
        return cls(*np.array(list(rows), float).reshape(-1, 5).T)

    @property
    def size(self) -> int:
        return len(self.lambda1)

    def take(self, fits: Array) -> Penalties:
        return Penalties(*(values[fits] for values in self))

    def assign_path_ids(self) -> Array:
        """Return each fit's path index. Fits on a path share their γ, and either all or none have λ1 > 0."""
        is_semi_supervised = self.gamma1 > 0
        return assign_group_ids(
            self.gamma1,
            np.where(is_semi_supervised, self.gamma2, 0),
            np.where(is_semi_supervised, self.gamma3, 0),
            self.lambda1 > 0,
        )


@dataclass(frozen=True)
class Candidates:
    settings: Sequence[Settings]  # the settings of each candidate
    penalties: Penalties

    @classmethod
    def from_penalties(cls, settings: Settings, penalties: Penalties) -> Candidates:
        return cls([settings] * penalties.size, penalties)

    def __add__(self, other: Candidates) -> Candidates:
        penalties = Penalties(*np.hstack([self.penalties, other.penalties]))
        return Candidates([*self.settings, *other.settings], penalties)

    def take(self, indices: Array) -> Candidates:
        return Candidates([self.settings[index] for index in indices], self.penalties.take(indices))

    def group_by_settings(self) -> dict[Settings, Array]:
        """Return the candidates' indices, grouped by their settings."""
        indices: dict[Settings, list[int]] = {}
        for index, settings in enumerate(self.settings):
            indices.setdefault(settings, []).append(index)
        return {settings: np.array(members) for settings, members in indices.items()}
