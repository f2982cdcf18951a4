"""The default candidates. Their penalties are relative to the data, so they are invariant to units and row count."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from s2spark.core.adaptation.regression_candidates import GAMMAS
from s2spark.core.arrays import Array
from s2spark.core.data.training import TrainingData
from s2spark.core.fitting.plan import Plan
from s2spark.core.objective.families import Family
from s2spark.core.objective.null_model import LabelSums
from s2spark.core.objective.scaling import Fold, Scaling
from s2spark.core.objective.settings import Penalties, Settings

_Lambdas = tuple[float, float]  # λ1 and λ2


@dataclass(frozen=True)
class PenaltyScales:
    """The data-dependent scales that convert ratios to penalties."""

    lambda1: float = 1.0  # the smallest λ1 that zeroes every coefficient
    lambda2: float = 1.0  # the mean feature variance, times the null curvature if that is unbounded
    gamma2: float = 1.0  # the σ² of a feature with the mean variance, on the unlabeled rows

    @classmethod
    def from_data(cls, data: TrainingData, family: Family, settings: Settings) -> PenaltyScales:
        scaling = Scaling.from_moments(labeled := data.labeled.merge_moments(), settings)
        labeled = scaling.scale_moments(labeled)
        labels = LabelSums.from_data(data, family).standardize(scaling.columns, scaling.origin, scaling.scale)
        null_model = labels.build_null_model(labeled, settings.fit_intercept)
        fold = Fold.from_moments(labeled, null_model, scaling, settings)
        variance = float(fold.labeled.variance.sum()) / max(len(scaling.columns), 1) or 1.0
        curvature = 1.0 if family.max_curvature else float(family.compute_variance(null_model.targets).max())
        max_gradient = float(np.abs(fold.negative_gradient).max(initial=0.0))
        unlabeled_count = data.unlabeled.count / data.unlabeled_fraction
        return cls(max_gradient, curvature * variance, variance * unlabeled_count)

    def scale_distinct_ratios(
        self, ratios: Array, settings: Settings, fixed: Mapping[str, float]
    ) -> Penalties:
        """Return the distinct penalties for the rows of `ratios`."""
        grid = self.scale_ratios(ratios, settings, fixed)
        return grid.take(np.sort(np.unique(np.column_stack(grid), axis=0, return_index=True)[1]))

    def scale_ratios(self, ratios: Array, settings: Settings, fixed: Mapping[str, float]) -> Penalties:
        """Return the penalties for each row of `ratios`, with the user's `fixed` values substituted by name."""
        grid = Penalties.from_rows(ratios * [self.lambda1, self.lambda2, 1, self.gamma2, 1])
        grid = grid._replace(**{name: np.full(grid.size, value) for name, value in fixed.items()})
        # Zero the γ that have no effect, so that candidates with the same model compare equal.
        has_term = (grid.gamma2 > 0) | ((grid.gamma3 > 0) & (settings.frame != "jt"))
        is_semi_supervised = (grid.gamma1 > 0) & has_term & bool(self.gamma2)
        unused = {
            "gamma1": ~is_semi_supervised,
            "gamma2": ~is_semi_supervised,
            "gamma3": ~is_semi_supervised | (settings.frame == "jt"),
        }
        return grid._replace(
            **{
                name: np.where(mask, 0.0, getattr(grid, name))
                for name, mask in unused.items()
                if name not in fixed
            }
        )


def build_default_grid(
    data: TrainingData | None,
    family: Family,
    settings: Settings,
    fixed: Mapping[str, float],
    adapting: bool = False,
    plan: Plan | None = None,
    ratios: Array | None = None,
) -> Penalties:
    """Return the penalties for `ratios`, or the default ones, scaled for `data` unless it is None.

    `fixed` maps the names of user-set penalties to their values.
    """
    scales = PenaltyScales.from_data(data, family, settings) if data else PenaltyScales()
    ratios = build_default_ratios(family, adapting, plan) if ratios is None else ratios
    return scales.scale_distinct_ratios(ratios, settings, fixed)


def build_default_ratios(family: Family, adapting: bool = False, plan: Plan | None = None) -> Array:
    """Return rows of (λ1, λ2, γ1, γ2, γ3) in `PenaltyScales`.

    If `adapting`, the intercept is adapted later, so γ3 is 0. A `plan` for text search selects the text grid.
    """
    ridge, sparse = _build_penalty_paths(family, bool(plan and plan.text))
    has_svd = not (plan and plan.text and plan.text.skips_svd)
    rows = [(*lambdas, 0.0, 0.0, 0.0) for lambdas in ridge + sparse]
    # Unlabeled terms are combined only with ridge: with λ1 > 0 they are many times slower and no more accurate.
    terms = [gammas for gammas in _list_unlabeled_terms(family, adapting) if has_svd or not gammas[1]]
    rows += [(*lambdas, *gammas) for gammas in terms for lambdas in ridge]
    return np.array(rows)


def _build_penalty_paths(family: Family, is_text: bool) -> tuple[list[_Lambdas], list[_Lambdas]]:
    """Return the (λ1, λ2) of ridge, and of the lasso and elastic net. Only least squares needs very weak ones."""
    ridges = np.logspace(1.5, -7.5, 19) if family.is_quadratic else np.logspace(0.5, -4.5, 11)
    fractions = np.logspace(-0.25, -4, 16) if family.is_quadratic else np.logspace(-0.25, -2.5, 10)
    # A small λ2 makes the lasso's optimum unique. If `is_text`, L-BFGS needs a larger λ2 to converge.
    lasso = [(fraction, (1e-2 if is_text else 1e-5) * fraction) for fraction in fractions.tolist()]
    elastic_net = [(fraction, fraction / 4) for fraction in fractions[1::2].tolist()]
    if is_text:  # rare terms are often collinear, and a larger λ2 equalizes their coefficients
        elastic_net += [(fraction, 2 * fraction) for fraction in fractions[2::2].tolist()]
    return [(0.0, ridge) for ridge in ridges.tolist()], lasso + elastic_net


def _list_unlabeled_terms(family: Family, adapting: bool) -> list[tuple[float, float, float]]:
    """Return the (γ1, γ2, γ3) to try. The term that shrinks the mean prediction to ȳ has weight γ1 γ3²."""
    if adapting:
        return [(gamma1, 1e3, 0.0) for gamma1 in GAMMAS] if family.is_quadratic else []
    if not family.is_quadratic:
        # Keep γ2 = 0: the covariance term shrinks predictions to ȳ, and few target labels cannot validate
        # that shrinkage.
        return [(1.0, 0.0, math.sqrt(mean_weight)) for mean_weight in (0.01, 0.1, 1, 10)]
    return [(1.0, 0.0, math.sqrt(mean_weight)) for mean_weight in (0.001, 0.01, 0.1, 1)] + [
        (gamma1, gamma2, math.sqrt(mean_weight / gamma1))
        for gamma1, gamma2 in [(0.003, 1e3), (0.03, 1e3), (0.3, 1e3), (0.3, 0.01)]
        for mean_weight in (0, 0.01, 1)
    ]
