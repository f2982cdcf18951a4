"""The labeled and unlabeled mean losses as sums over rows, for any family, on the driver or on the cluster."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from s2spark.core.arrays import EPSILON, Array
from s2spark.core.data.blocks import select_columns, to_dense
from s2spark.core.data.folds import NO_FOLD
from s2spark.core.data.training import LABELED, UNLABELED, RoleRows, Sums, TrainingData
from s2spark.core.limits import is_nearly_quadratic
from s2spark.core.objective.families import Family
from s2spark.core.objective.loss_sums import LossSums
from s2spark.core.objective.scaling import Fold
from s2spark.core.objective.settings import Penalties
from s2spark.core.objective.transform import UnlabeledTransform
from s2spark.core.solvers.majorant import Majorant
from s2spark.core.solvers.objective import SmoothLoss, is_in_float32_range
from s2spark.core.solvers.psd import Hessian

_FLOAT32_NOISE, _MIN_NULL_LOSS = 1e-6, 1e-6


@dataclass
class RowLoss(SmoothLoss):
    """The smooth part of the objective, as sums over rows.

    A point holds β in output-major order and then, if `has_intercept`, each intercept minus the null model's.
    """

    data: TrainingData
    family: Family
    has_intercept: bool
    folds: dict[int, Fold]
    penalties: Penalties
    held_out: Array
    centers: Array  # the center of each fold, as folds × features
    unlabeled_center: Array
    null_values: Array
    scales: Array
    relative_noise: float = EPSILON

    @classmethod
    def from_folds(
        cls,
        data: TrainingData,
        family: Family,
        has_intercept: bool,
        folds: dict[int, Fold],
        penalties: Penalties,
        held_out: Array,
    ) -> RowLoss:
        unlabeled = data.unlabeled.merge_moments()
        null_values, feature_count = np.empty(penalties.size), data.feature_count
        scales = np.empty(
            (penalties.size, family.outputs * (feature_count + 1 if has_intercept else feature_count))
        )
        for fold_index, fold in folds.items():
            fold_penalties = penalties.take(fits := np.flatnonzero(held_out == fold_index))
            curvature = family.max_curvature or family.compute_variance(fold.null.targets).max()
            # Optimality gaps are relative to `null_values`, so `floor` keeps them positive if the null model is exact.
            floor = 0.0 if family.max_curvature else _MIN_NULL_LOSS * curvature
            null_values[fits] = np.maximum(fold.compute_null_values(fold_penalties, family), floor)
            diagonals = np.tile(fold.labeled.variance + fold.mean_row**2, (len(fits), 1))
            if fold.transform is not None:
                unlabeled_variances = np.minimum(
                    unlabeled.variance, fold_penalties.gamma2[:, None] / unlabeled.count
                )
                diagonals += fold_penalties.gamma1[:, None] * unlabeled_variances
            diagonals = np.pad(
                np.tile(diagonals, family.outputs),
                [(0, 0), (0, family.outputs if has_intercept else 0)],
                constant_values=1,
            )
            scales[fits] = np.sqrt(curvature * diagonals)
        centers = np.array([fold.center for fold in folds.values()]), unlabeled.center
        return cls(data, family, has_intercept, folds, penalties, held_out, *centers, null_values, scales)

    @property
    def size(self) -> int:
        """The number of coefficients in β."""
        return self.family.outputs * self.data.feature_count

    @property
    def can_diverge(self) -> bool:  # type: ignore[override]
        return not self.family.is_quadratic

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.data.labeled.summed_row_count + (
            2 * self.data.unlabeled.summed_row_count if self.penalties.gamma1.any() else 0
        )

    @property
    def supports_float32(self) -> bool:
        """Whether the weighted sums over the rows stay in the range of float32."""
        has_weights_in_range = all(1e-12 < fold.labeled.weight < 1e18 for fold in self.folds.values())
        return has_weights_in_range and is_in_float32_range(self)

    def take(self, fits: Array) -> RowLoss:
        if np.array_equal(fits, np.arange(self.penalties.size)):
            return self
        return replace(
            self,
            penalties=self.penalties.take(fits),
            held_out=self.held_out[fits],
            null_values=self.null_values[fits],
            scales=self.scales[fits],
        )

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        return self.apply_chain_rule(self.compute_sums(points))

    def to_float32(self) -> RowLoss | None:
        """Return a float32 copy for sparse rows, whose products are memory-bound, or else None."""
        labeled, unlabeled = self.data.labeled, self.data.unlabeled
        is_sparse = labeled.is_sparse or unlabeled.is_sparse
        if not (is_sparse and self.family.max_curvature and self.supports_float32):
            return None
        labeled, unlabeled = _convert_to_float32(labeled), _convert_to_float32(unlabeled)
        data = replace(self.data, labeled=labeled, unlabeled=unlabeled)
        centers, scales = self.centers.astype(np.float32), self.scales.astype(np.float32)
        return replace(self, data=data, centers=centers, scales=scales, relative_noise=_FLOAT32_NOISE)

    def to_surrogate(self) -> RowLoss | None:
        """Return an approximation that reads fewer rows on the cluster, or None if there is none.

        It has the quantized rows that the driver holds, and otherwise pseudo-observations for the unlabeled rows.
        """
        labeled, unlabeled = self.data.labeled, self.data.unlabeled
        is_quantized = bool(labeled.quantized) and self.supports_float32
        has_small_gamma2 = is_nearly_quadratic(self.penalties.gamma2.max(), unlabeled.count)
        has_only_moments = unlabeled.block is None and unlabeled.has_scatter
        if not (is_quantized or (has_only_moments and (labeled.is_small or has_small_gamma2))):
            return None
        data = replace(
            self.data,
            labeled=labeled.attach_dequantized_block(),
            unlabeled=unlabeled.attach_dequantized_block().attach_pseudo_observations(),
        )
        return replace(self, data=data, relative_noise=_FLOAT32_NOISE if is_quantized else EPSILON)

    def compute_sums(
        self, points: Array, hessians: Sequence[int] | None = None, along_predictors: bool = False
    ) -> dict[str, Sums]:
        aggregators = {
            LABELED: replace(
                self._build_labeled_sums(points), hessians=hessians, along_predictors=along_predictors
            )
        }
        if self.penalties.gamma1.any():
            aggregators[UNLABELED] = replace(
                self._build_unlabeled_sums(points), hessians=None if hessians is None else ()
            )
        return self.data.compute_sums(aggregators, 2 * points.nbytes + 8 * len(hessians or ()) * self.size**2)

    def apply_chain_rule(self, sums: dict[str, Sums]) -> tuple[Array, Array]:
        """Return the values and gradients from the result of `compute_sums`."""
        labeled, size = sums[LABELED], self.size
        membership, gradients = self._get_fold_membership(), np.empty_like(self.scales)
        weights = membership @ [fold.labeled.weight for fold in self.folds.values()]
        values, derivatives = labeled["values"] / weights, labeled["derivatives"]
        by_fold = (
            np.where(membership[:, None], derivatives[:, :, None], 0)
            .astype(gradients.dtype)
            .reshape(derivatives.size, -1)
        )
        center_terms = (by_fold @ self.centers).reshape(-1, size)
        np.subtract(labeled["gradients"].reshape(-1, size), center_terms, out=gradients[:, :size])
        if self.has_intercept:
            gradients[:, size:] = derivatives
        gradients *= (1 / weights[:, None]).astype(gradients.dtype)
        for _, transform, fits, rows in self._group_semi_supervised_fits():
            penalties, unlabeled = self.penalties.take(fits), sums[UNLABELED]
            scaled_weights = penalties.gamma1 / self.data.unlabeled.count
            derivatives = unlabeled["derivatives"][rows, :, None]
            centered = unlabeled["gradients"][rows] - derivatives * self.unlabeled_center
            values[fits] += scaled_weights * unlabeled["values"][rows]
            chained = (
                transform.apply_weights(centered, penalties)
                + derivatives * transform.compute_mean_rows(penalties)[:, None]
            )
            gradients[fits, :size] += scaled_weights[:, None] * chained.reshape(-1, size)
        return values, gradients

    def build_majorant(self) -> Majorant:
        """Return the Hessian bounds. The fits must share a fold, and the rows must be in memory."""
        ((fold, _),) = self._group_by_fold()
        block = self.data.labeled.block
        max_curvature = self.family.max_curvature
        assert block is not None and max_curvature is not None
        scaled_weights = (
            max_curvature * np.where(block.folds != self.held_out[0], block.weights, 0) / fold.labeled.weight
        )

        def multiply(vectors: Array) -> Array:
            scores = scaled_weights * (vectors @ block.features.T - (vectors @ fold.center)[:, None])
            return scores @ block.features - np.outer(scores.sum(1), fold.center)

        axes, axis_weights = fold.compute_unlabeled_term(self.penalties)
        # The majorant has low-rank terms (`spiked`) only for one output, because each output would need a copy.
        majorant = Majorant.from_operator(
            multiply, axes, max_curvature * axis_weights, self.rank, spiked=self.family.outputs == 1
        )
        spikes = np.pad(majorant.spikes, [(0, 0), (0, self.scales.shape[1] - self.data.feature_count)])
        return Majorant(
            np.maximum(majorant.isotropic_terms, max_curvature if self.has_intercept else 0.0),
            spikes,
            majorant.spike_weights,
        )

    def compute_hessian(self, fit: int, point: Array, support: Array, unlabeled: bool = True) -> Hessian:
        """Return one fit's Hessian from rows in memory. `support` must include every intercept."""
        fit_loss = self.take(np.array([fit]))
        feature_count = self.data.feature_count
        intercept_count = self.family.outputs if self.has_intercept else 0
        column_outputs, features = np.divmod(support[: len(support) - intercept_count], feature_count)
        columns, column_indices = np.unique(features, return_inverse=True)
        block, fold = self.data.labeled.block, self.folds[fit_loss.held_out[0]]
        assert block is not None
        block = block.take(block.folds != fit_loss.held_out[0])
        rows = [to_dense(select_columns(block.features, columns)) - fold.center[columns]]
        weights = [block.weights / fold.labeled.weight]
        means = [fit_loss._build_labeled_sums(point[None]).predict_means(block)]
        if unlabeled and fit_loss.penalties.gamma1[0]:
            unlabeled_block = self.data.unlabeled.block
            assert unlabeled_block is not None and fold.transform is not None
            rows.append(
                fold.transform.compute_columns(
                    unlabeled_block.features, self.unlabeled_center, fit_loss.penalties, columns
                )
            )
            weights.append(unlabeled_block.weights * fit_loss.penalties.gamma1 / self.data.unlabeled.count)
            means.append(fit_loss._build_unlabeled_sums(point[None]).predict_means(unlabeled_block))
        design = np.zeros((sum(map(len, rows)), len(support)))
        design[:, : len(features)] = np.vstack(rows).take(column_indices, 1)
        design[: len(block), len(features) :] = 1.0  # b0 is fixed, so the unlabeled rows have no intercept
        return self.family.compute_hessian(
            design,
            np.append(column_outputs, np.arange(intercept_count)),
            np.hstack(weights),
            np.hstack(means),
        )

    def _get_coefficients(self, points: Array) -> Array:
        return points[:, : self.size].reshape(len(points), self.family.outputs, self.data.feature_count)

    def _build_labeled_sums(self, points: Array) -> LossSums:
        coefficients = self._get_coefficients(points)
        membership = self._get_fold_membership()
        intercepts: Array = membership @ [fold.null.intercepts for fold in self.folds.values()]
        center_terms = coefficients.reshape(intercepts.size, -1) @ self.centers.T
        intercepts -= center_terms.reshape(*intercepts.shape, -1)[
            np.arange(len(membership)), :, membership.argmax(1)
        ]
        if self.has_intercept:
            intercepts += points[:, self.size :]
        intercepts = intercepts.astype(points.dtype)
        return LossSums(self.family, coefficients, intercepts, self.held_out)

    def _build_unlabeled_sums(self, points: Array) -> LossSums:
        shape = np.count_nonzero(self.penalties.gamma1), self.family.outputs
        weighted = np.empty((*shape, self.data.feature_count))
        intercepts = np.empty(shape)
        targets = np.empty(shape)
        for fold, transform, fits, rows in self._group_semi_supervised_fits():
            penalties, coefficients = self.penalties.take(fits), self._get_coefficients(points[fits])
            weighted[rows] = transform.apply_weights(coefficients, penalties)
            targets[rows] = fold.null.targets
            mean_predictors = np.einsum("fkp,fp->fk", coefficients, transform.compute_mean_rows(penalties))
            intercepts[rows] = fold.compute_unlabeled_intercepts(penalties, self.family) + mean_predictors
        intercepts -= weighted @ self.unlabeled_center
        return LossSums(self.family, weighted, intercepts, np.full(shape[0], NO_FOLD), targets)

    def _get_fold_membership(self) -> Array:
        """Return a mask of shape (fits, folds) that marks each fit's fold."""
        return self.held_out[:, None] == list(self.folds)

    def _group_by_fold(self) -> Iterator[tuple[Fold, Array]]:
        for fold_index, fold in self.folds.items():
            if len(fits := np.flatnonzero(self.held_out == fold_index)):
                yield fold, fits

    def _group_semi_supervised_fits(self) -> Iterator[tuple[Fold, UnlabeledTransform, Array, Array]]:
        """Yield each fold, its T, and the indices of its fits with γ1 > 0 among all fits and among such fits."""
        is_semi_supervised = self.penalties.gamma1 > 0
        for fold, fits in self._group_by_fold():
            if len(fits := fits[is_semi_supervised[fits]]):
                assert fold.transform is not None
                yield fold, fold.transform, fits, np.cumsum(is_semi_supervised)[fits] - 1


def _convert_to_float32(rows: RoleRows) -> RoleRows:
    """Return `rows` with float32 shards. Sparse rows without shards become a single shard."""
    if rows.is_sparse and not rows.shards and rows.block is not None:
        rows = replace(rows, shards=(rows.block,))
    return rows.to_single_precision()
