"""Fit, cross-validate and compare a TriAdjSelector's candidates."""

from __future__ import annotations

import operator
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pyspark.ml import Transformer
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from s2spark.core.data.label_outliers import describe_label_outliers, find_label_outliers
from s2spark.core.model_selection import tri_adj
from s2spark.core.model_selection.distances import PairSums, split_errors_and_distances
from s2spark.core.objective.families import REGRESSION_FAMILIES, Gaussian
from s2spark.evaluation.triadj import get_selected_index, is_interpolating
from s2spark.exceptions import InputError, warn
from s2spark.spark.columns import has_column, select_label, select_numeric
from s2spark.spark.corrupt_rows import build_corruption_condition
from s2spark.spark.distances import DistanceSums
from s2spark.spark.label_outliers import collect_label_sample
from s2spark.spark.model_inspection import count_classes
from s2spark.spark.prediction_arrays import add_model_predictions
from s2spark.spark.progress import Progress
from s2spark.spark.row_folds import FOLD, IS_GROUPED, ROW_KEY, add_folds, add_row_keys
from s2spark.spark.session import cache_frame
from s2spark.spark.vectors import FeaturesColumn
from s2spark.tuning.pipeline_fitting import PipelineSplit, fit_candidates

if TYPE_CHECKING:
    from s2spark.tuning.selector import TriAdjSelector

DEFAULT_FOLDS = 5
_PREDICTIONS = "s2spark_predictions"


class SelectionRun:
    """The state of one `TriAdjSelector.fit` call."""

    def __init__(self, selector: TriAdjSelector, progress: Progress) -> None:
        self._selector, self._progress = selector, progress
        self._estimator, self._param_maps = selector.getEstimator(), selector.getEstimatorParamMaps()
        if not self._param_maps:
            raise InputError("estimatorParamMaps is empty. Build it with ParamGridBuilder, simplest first.")
        self._splits = [PipelineSplit(self._estimator.copy(param_map)) for param_map in self._param_maps]
        self._evaluator = selector.getEvaluator().copy().setPredictionsCol(_PREDICTIONS)
        for name in ("labelCol", "unlabeledCol"):
            if not self._evaluator.isSet(name):
                self._evaluator.setParams(**{name: self._splits[0].get_string_param(name)})
        self._label_col = self._evaluator.getLabelCol()
        self._unlabeled_col = self._evaluator.getUnlabeledCol()

    def select_model(self, dataset: DataFrame) -> tuple[Transformer, pd.DataFrame]:
        """Return the selected candidate, fitted on all of `dataset`, and the scores of all candidates."""
        fold_count = self._selector.getNumFolds()
        self._progress.start_step("reading the labels", remaining=fold_count + 1)
        with cache_frame(dataset) as rows:
            stages = self._splits[0].fit_earlier_stages(rows)
            rows = self._drop_mistyped_rows(rows, stages)
            keyed_rows, labeled = self._prepare_labeled_rows(rows, stages, self._selector.getGroupCol())
            self._progress.start_step("fitting the candidates", remaining=fold_count)
            models = self._fit_candidates(rows)
            # Resolve the metric from the full class count, because a fold may lack a class.
            self._evaluator.setMetric(self._evaluator._get_metric_for_classes(count_classes(models[0])))
            evaluation_rows = (
                rows if self._selector.getKeepCorruptRows() else self._drop_corrupt_rows(rows, stages)
            )
            scores = self._score_candidates(
                self._measure_models(models, evaluation_rows), keyed_rows, labeled
            )
        return models[get_selected_index(scores)], scores

    def _score_candidates(
        self, distance_sums: DistanceSums, keyed_rows: DataFrame, labeled: DataFrame
    ) -> pd.DataFrame:
        """Return one row of scores per candidate, from `distance_sums` and, if the rule needs it, cross-validation."""
        selector, evaluator = self._selector, self._evaluator
        may_add_folds = not selector.isDefined("numFolds")
        if selector.getNumFolds() or (may_add_folds and distance_sums.unlabeled is None):
            held_out_sums = self._cross_validate(keyed_rows, labeled)
            scores = evaluator._apply_rule(distance_sums, split_errors_and_distances(held_out_sums)[0])
            if (
                selector.getRule() == "auto"
                and not evaluator.isSet("method")
                and evaluator.getMethod() == "adj"
            ):
                assert distance_sums.labeled is not None
                unlabeled = distance_sums.unlabeled or distance_sums.labeled
                estimates, index = tri_adj.adjust_extrapolators(
                    distance_sums.labeled, held_out_sums, unlabeled
                )
                return scores.assign(adjustedDistance=estimates, selected=scores["index"] == index)
        else:
            scores = evaluator._apply_rule(distance_sums, warn_on_interpolation=not may_add_folds)
        self._warn_if_order_dependent(distance_sums, scores)
        is_in_sample = may_add_folds and not selector.getNumFolds() and distance_sums.unlabeled is not None
        if is_in_sample and is_interpolating(scores) and scores["admissible"].sum() > 1:
            # An interpolating fit's training error is uninformative, so cross-validate the admissible candidates.
            errors = split_errors_and_distances(self._cross_validate(keyed_rows, labeled))[0]
            errors = np.where(scores["admissible"], errors, np.nan)
            scores["selected"] = scores["index"] == np.argsort(errors, kind="stable")[0]
        return scores

    def _warn_if_order_dependent(self, distance_sums: DistanceSums, scores: pd.DataFrame) -> None:
        """Warn if sorting the candidates changes the choice: TRI and ADJ assume increasing complexity."""
        if distance_sums.labeled is None or distance_sums.unlabeled is None:
            return
        training_errors, labeled_distances = split_errors_and_distances(distance_sums.labeled)
        errors, method = scores["labeledDistance"].to_numpy(), self._evaluator.getMethod()
        order = tri_adj.sort_by_complexity(training_errors, np.arange(len(errors)))
        pair_indices = np.ix_(order, order)
        sorted_choice = order[
            tri_adj.choose_hypothesis(
                method,
                errors[order],
                distance_sums.unlabeled.compute_distances()[pair_indices],
                labeled_distances[pair_indices],
            )
        ]
        if sorted_choice != get_selected_index(scores):
            warn(
                f"The selection depends on the order of estimatorParamMaps: {method.upper()} chose index "
                f"{get_selected_index(scores)}, but chooses {sorted_choice} if the candidates are sorted by decreasing "
                "training error. List the simplest first, or use the default rule, which ignores their order."
            )

    def _drop_mistyped_rows(self, rows: DataFrame, stages: Transformer) -> DataFrame:
        """Return `rows` without those whose regression label is mistyped. Raise if the labels are unusable."""
        keyed_rows, labeled = self._prepare_labeled_rows(rows, stages, None)
        sample, row_count = collect_label_sample(labeled, self._label_col)
        if sample is None or self._splits[0].has_classes or self._selector.getKeepCorruptRows():
            return rows
        family = REGRESSION_FAMILIES.get(self._splits[0].get_string_param("family") or "", Gaussian())
        outliers = sample.take(find_label_outliers(sample, family.has_counts, row_count))
        if not len(outliers):
            return rows
        warn(
            f"{describe_label_outliers(outliers.labels, self._label_col)} The selector excludes those rows. "
            "Correct the labels, or set keepCorruptRows=True if they are valid."
        )
        assert outliers.groups is not None
        return keyed_rows.where(
            F.col(ROW_KEY).isNull() | ~F.col(ROW_KEY).isin(outliers.groups.tolist())
        ).drop(ROW_KEY, IS_GROUPED)

    def _add_row_keys(self, rows: DataFrame, group_col: str | None) -> DataFrame:
        """Return `rows` with the keys of `add_row_keys`, hashed from the candidates' input columns or `group_col`."""
        non_label_columns = [
            name for name in rows.columns if name not in (self._label_col, self._unlabeled_col)
        ]
        inputs = sorted(
            {name for split in self._splits for name in split.find_input_columns(non_label_columns)}
        )
        return add_row_keys(rows, inputs, group_col, self._selector.getSeed())

    def _drop_corrupt_rows(self, rows: DataFrame, stages: Transformer) -> DataFrame:
        """Return `rows` without the unlabeled ones whose features are corrupt after the first candidate's `stages`."""
        keyed_rows, name = self._add_row_keys(rows, None), self._splits[0].get_string_param("featuresCol")
        transformed_rows = stages.transform(keyed_rows)
        if not (name and has_column(transformed_rows, name) and ROW_KEY in transformed_rows.columns):
            return rows
        features = FeaturesColumn.from_frame(transformed_rows, name)
        is_corrupt = build_corruption_condition(
            transformed_rows, features, self._get_label_column(transformed_rows)
        )
        if is_corrupt is None:
            return rows
        return keyed_rows.join(transformed_rows.where(is_corrupt).select(ROW_KEY), ROW_KEY, "left_anti").drop(
            ROW_KEY, IS_GROUPED
        )

    def _prepare_labeled_rows(
        self, rows: DataFrame, stages: Transformer, group_col: str | None
    ) -> tuple[DataFrame, DataFrame]:
        """Return `rows` with their keys, and the labeled ones as `add_folds` and `collect_label_sample` read them."""
        keyed_rows = self._add_row_keys(rows, group_col)
        # Otherwise a pipeline stage, such as StringIndexer, creates the label column.
        if has_column(rows, self._label_col):
            label = self._get_label_column(rows)
            key = F.when(F.col(IS_GROUPED), F.col(ROW_KEY)).otherwise(F.xxhash64(ROW_KEY, label))
            # Unlabeled rows get a null key and no fold, so they are in the training set of every fold.
            keyed_rows = keyed_rows.withColumn(ROW_KEY, F.when(label.isNotNull(), key))
        transformed_rows = stages.transform(keyed_rows)
        if ROW_KEY not in transformed_rows.columns:  # a stage has dropped the key column
            transformed_rows = keyed_rows
        features = F.array(F.col(ROW_KEY).cast("double"))
        if (name := self._splits[0].get_string_param("featuresCol")) and has_column(transformed_rows, name):
            features = FeaturesColumn.from_frame(transformed_rows, name).column
        labeled = transformed_rows.select(
            ROW_KEY,
            IS_GROUPED,
            self._get_label_column(transformed_rows).alias("label"),
            features.alias("features"),
            self._get_numeric_column(transformed_rows, "weightCol", 1.0).alias("weight"),
            self._get_numeric_column(transformed_rows, "offsetCol", 0.0).alias("offset"),
        )
        return keyed_rows, labeled.dropna(subset="label")

    def _get_numeric_column(self, rows: DataFrame, param_name: str, default: float) -> Column:
        name = self._splits[0].get_string_param(param_name)
        return select_numeric(rows, name, param_name) if name and has_column(rows, name) else F.lit(default)

    def _get_label_column(self, rows: DataFrame) -> Column:
        return select_label(rows, self._label_col, self._unlabeled_col)

    def _fit_candidates(self, rows: DataFrame) -> list[Transformer]:
        thread_count = self._selector.getParallelism()
        return fit_candidates(
            self._estimator, self._param_maps, rows, self._label_col, self._unlabeled_col, thread_count
        )

    def _measure_models(self, models: list[Transformer], rows: DataFrame) -> DistanceSums:
        output = "prediction" if self._evaluator.getMetric() == "disagreement" else "auto"
        return self._evaluator._measure_distances(add_model_predictions(rows, models, output, _PREDICTIONS))

    def _cross_validate(self, keyed_rows: DataFrame, labeled: DataFrame) -> PairSums:
        """Return the `sum_labeled_distances` of held-out predictions. Every stage is refitted on each fold."""
        fold_count, seed = self._selector.getNumFolds() or DEFAULT_FOLDS, self._selector.getSeed()
        folded_rows, fold_count = add_folds(
            keyed_rows, labeled, fold_count, seed, self._splits[0].has_classes
        )
        sums = []
        with cache_frame(folded_rows, on_disk=True) as folded_rows:
            for fold in range(fold_count):
                self._progress.start_step(f"fold {fold + 1} of {fold_count}", remaining=fold_count - fold - 1)
                is_held_out = F.col(FOLD).eqNullSafe(fold)
                models = self._fit_candidates(folded_rows.where(~is_held_out).drop(FOLD))
                sums.append(self._measure_models(models, folded_rows.where(is_held_out).drop(FOLD)).labeled)
        return reduce(operator.add, filter(None, sums))
