"""The Spark stage that holds one search model for each label."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, Self, TypeVar

from pyspark.ml import Model
from pyspark.ml.param import Param
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from s2spark.exceptions import InputError, format_name_list
from s2spark.persistence import Persistable
from s2spark.report import require_matplotlib
from s2spark.search_result import DIAGNOSTIC_PARAMS, PREDICTION_PARAMS
from s2spark.spark.columns import has_column
from s2spark.spark.shared_scan import run_with_shared_scans
from s2spark.tuning.inference_input import add_null_labels
from s2spark.tuning.search_model import S2NetSearchModel
from s2spark.tuning.search_params import DiagnosticColumns

T = TypeVar("T")


class MultiOutputSearchModel(Model, DiagnosticColumns, Persistable):
    """Adds the output columns of each label's model, prefixed with the label, as in `oil_prediction`.

    Its own Params override those of the labels' models: `setLowerCol("lower")` adds `oil_lower` and so on.
    """

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        self._models: dict[str, S2NetSearchModel] = {}

    @property
    def models(self) -> dict[str, S2NetSearchModel]:
        """The model of each label, in the order of `labelCols`. Their output columns have no prefix."""
        if not self._models:
            raise InputError(
                "This MultiOutputSearchModel is empty. Get one from MultiOutputSearch.fit() or load()."
            )
        return dict(self._models)

    @property
    def domains(self) -> DataFrame:
        """The `domains` of all labels' models, after a column `label`."""
        return _concatenate_tables({label: model.domains for label, model in self.models.items()})

    @property
    def coefficientTable(self) -> DataFrame:
        """The `coefficientTable` of all labels' models, after a column `label`."""
        return _concatenate_tables({label: model.coefficientTable for label, model in self.models.items()})

    def adapt(self, rows: DataFrame, reset: bool = False) -> Self:
        """Return a new model with `S2NetSearchModel.adapt` applied to each label. `rows` may lack any label column."""
        adapted_model = self.copy()
        adapted_model._models = self._run_on_shared_scans(
            "adapt", rows, partial(S2NetSearchModel.adapt, reset=reset)
        )
        return adapted_model

    def evaluate(self, rows: DataFrame) -> DataFrame:
        """Return `S2NetSearchModel.evaluate` for each label that is a column of `rows`, after a column `label`."""
        labels = [label for label, model in self.models.items() if has_column(rows, model.getLabelCol())]
        if not labels:
            raise InputError(
                f"The rows have none of the label columns {format_name_list(list(self.models))}."
            )
        return _concatenate_tables({label: self._models[label].evaluate(rows) for label in labels})

    def drift(self, rows: DataFrame) -> DataFrame:
        """Return `S2NetSearchModel.drift` for each label, after a column `label`."""
        return _concatenate_tables(self._run_on_shared_scans("drift", rows, S2NetSearchModel.drift))

    def toHtml(self, featureNames: Sequence[str] | None = None, rows: DataFrame | None = None) -> str:
        """Return one HTML report on all labels, with the arguments of `S2NetSearchModel.toHtml`."""
        require_matplotlib()
        # Deferred import: matplotlib is optional and slow to import.
        from s2spark.report.page import render_combined_html

        return render_combined_html(self.models, rows, feature_names=featureNames)

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        """Return a copy, with `extra` also applied to each label's model."""
        copied = super().copy(extra)
        copied._models = {label: model.copy(extra) for label, model in self._models.items()}
        return copied

    def _transform(self, dataset: DataFrame) -> DataFrame:
        for label in self.models:
            dataset = self._build_prefixed_model(label)._transform(dataset)
        return dataset

    def _build_prefixed_model(self, label: str) -> S2NetSearchModel:
        """Return a copy of the model of `label` with this stage's Params, and with prefixed output columns."""
        overrides = {param.name: self.getOrDefault(param) for param in self.params if self.isSet(param)}
        model = self._models[label].copy().setParams(**overrides)
        if model.bestModel._family.has_classes and not self._has_only_classifiers:
            model.setParams(lowerCol=None, upperCol=None)
        output_params = *PREDICTION_PARAMS, *DIAGNOSTIC_PARAMS
        columns = {name: model._get_optional_param(model.getParam(name)) for name in output_params}
        return model.setParams(**{name: f"{label}_{column}" for name, column in columns.items() if column})

    @property
    def _has_only_classifiers(self) -> bool:
        return all(model.bestModel._family.has_classes for model in self._models.values())

    def _run_on_shared_scans(
        self, title: str, rows: DataFrame, method: Callable[[S2NetSearchModel, DataFrame], T]
    ) -> dict[str, T]:
        """Return the result of `method` on `rows` for each label's model. The calls share their passes over `rows`."""
        rows = add_null_labels(rows)  # the per-label calls can share a scan only on the same DataFrame object
        calls = {label: partial(method, model, rows) for label, model in self.models.items()}
        return run_with_shared_scans(rows.sparkSession, title, calls)

    def _get_state(self) -> dict[str, Any]:
        return {"labels": list(self._models), "models": list(self._models.values())}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls._from_models(dict(zip(state["labels"], state["models"], strict=True)))

    @classmethod
    def _from_models(cls, models: dict[str, S2NetSearchModel]) -> Self:
        model = cls()
        model._models = models
        return model


def _concatenate_tables(tables: Mapping[str, DataFrame]) -> DataFrame:
    """Return the union of `tables`, with their keys as the column `label`. A column that a table lacks is null."""
    labeled_tables = (table.select(F.lit(label).alias("label"), "*") for label, table in tables.items())
    return reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), labeled_tables)
