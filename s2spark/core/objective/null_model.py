"""The null model (β = 0): the solvers' starting point, and the target of the unlabeled term."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from s2spark.core.arrays import Array
from s2spark.core.data.blocks import Block
from s2spark.core.data.folds import NO_FOLD
from s2spark.core.data.moments import Moments
from s2spark.core.data.training import LABELED, Sums, TrainingData, add_sums
from s2spark.core.objective.families import Family


@dataclass(frozen=True)
class NullModel:
    """The null model of a set of labeled rows with scaled features."""

    targets: Array  # ȳ, for each output
    intercepts: Array
    log_exposure: float  # the offset of a row of mean exposure
    value: float  # the mean loss
    residuals: Array  # the mean of y − prediction, which is 0 with an intercept
    covariances: Array  # cov(y − prediction, features), for each output


@dataclass(frozen=True)
class LabelStatistics:
    """Moments of the targets and exposures of a set of labeled rows."""

    means: Array  # the mean target of each output
    variance: float  # the targets' variance, summed over the outputs
    covariances: Array  # cov(target, features), for each output
    exposure: float  # the mean of e^offset, which is assigned to unlabeled rows
    exposure_covariances: Array
    excess_loss: float  # the mean loss minus the loss of the mean target, for any intercept


def sum_labels(family: Family, block: Block) -> Sums:
    """Return, by fold, the sums of targets, exposures, squared targets and losses at η = 0.

    The products of the first two with the features are summed too.
    """
    sums = {"rows": np.array(len(block))}
    for fold, rows in block.split_by_fold().items():
        targets, offsets = family.encode_targets(rows.labels), rows.get_offsets_or_zeros()
        losses = family.evaluate(targets, np.zeros_like(targets) + offsets)[0].sum(0)
        columns = np.vstack([targets, np.exp(offsets), (targets**2).sum(0), losses]) * rows.weights
        sums |= {f"sums {fold}": columns.sum(1), f"products {fold}": columns[:-2] @ rows.features}
    return sums


@dataclass(frozen=True)
class LabelSums:
    """The sums by fold that determine the null model of any training fold."""

    family: Family
    by_fold: dict[int, Sums]

    @classmethod
    def from_data(cls, data: TrainingData, family: Family) -> LabelSums:
        """Return the sums. This costs a pass, unless the first pass computed them or the moments suffice."""
        if family.moments_suffice:
            return cls(family, {})
        nbytes = 8 * len(data.folds) * (family.outputs + 1) * data.feature_count
        sums = (
            data.labeled.label_sums
            or data.compute_sums({LABELED: partial(sum_labels, family)}, nbytes)[LABELED]
        )
        names = "sums", "products"
        return cls(family, {fold: {name: sums[f"{name} {fold}"] for name in names} for fold in data.folds})

    def standardize(self, columns: Array, origin: Array, scale: Array) -> LabelSums:
        """Return the sums for the features (features[:, columns] − origin) / scale."""

        def scale_sums(sums: Array, products: Array) -> Sums:
            origin_products = np.outer(sums[:-2], origin)
            return {"sums": sums, "products": (products[:, columns] - origin_products) / scale}

        return LabelSums(
            self.family,
            {
                fold: scale_sums(fold_sums["sums"], fold_sums["products"])
                for fold, fold_sums in self.by_fold.items()
            },
        )

    def compute_label_statistics(self, labeled: Moments, held_out: int = NO_FOLD) -> LabelStatistics:
        """Return the statistics of the rows outside the fold `held_out`, whose moments are `labeled`."""
        family, variance = self.family, labeled.label_variance
        if family.moments_suffice:
            moments = np.array([labeled.label_mean]), variance, labeled.label_covariance[None]
            return LabelStatistics(
                *moments, 1.0, np.zeros_like(labeled.center), variance / 2 if family.is_quadratic else 0.0
            )
        sums = reduce(add_sums, (fold_sums for fold, fold_sums in self.by_fold.items() if fold != held_out))
        means = sums["sums"] / labeled.weight
        targets, (exposure, square, loss) = means[:-3], means[-3:]
        mean_products = np.outer(means[:-2], labeled.center)
        covariances = sums["products"] / labeled.weight - mean_products
        excess_loss = (
            loss - family.evaluate(targets[:, None], np.full((len(targets), 1), np.log(exposure)))[0].sum()
        )
        variance = float(max(square - targets @ targets, 0))
        return LabelStatistics(
            targets, variance, covariances[:-1], exposure, covariances[-1], max(excess_loss, 0.0)
        )

    def build_null_model(self, labeled: Moments, fit_intercept: bool, held_out: int = NO_FOLD) -> NullModel:
        family, labels = self.family, self.compute_label_statistics(labeled, held_out)
        targets, offset = labels.means[:, None], float(np.log(labels.exposure))
        intercepts = family.apply_link(targets) - offset if fit_intercept else np.zeros_like(targets)
        values, derivatives = family.evaluate(targets, intercepts + offset)
        covariances: Array = (
            labels.covariances - family.compute_mean(intercepts) * labels.exposure_covariances
        )
        value = float(values.sum() + labels.excess_loss)
        return NullModel(labels.means, intercepts[:, 0], offset, value, -derivatives[:, 0], covariances)
