"""Tune one model for each of several labels, from shared scans of the rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from pyspark.ml import Estimator
from pyspark.ml.param import Param, TypeConverters
from pyspark.sql import DataFrame

from s2spark.exceptions import InputError, format_name_list
from s2spark.params import KeywordParams, declare_param, get_keyword_arguments, require_instance
from s2spark.persistence import Persistable
from s2spark.spark.columns import find_column
from s2spark.spark.shared_scan import run_with_shared_scans
from s2spark.spark.vectors import FeaturesColumn
from s2spark.tuning.multi_output_model import MultiOutputSearchModel
from s2spark.tuning.search import S2NetSearch
from s2spark.tuning.search_params import forward_columns


def _to_label_names(value: Any) -> list[str]:
    names = TypeConverters.toListString(value)
    if not names:
        raise InputError("must name at least one column.")
    name_counts = Counter(name.lower() for name in names)
    if duplicates := [name for name in names if name_counts[name.lower()] > 1]:
        raise InputError(f"names the column {duplicates[0]!r} more than once.")
    return names


def _to_label_searches(value: Any) -> dict[str, S2NetSearch]:
    if not isinstance(value, Mapping):
        raise TypeError(f"Expected a dict from label to S2NetSearch, not {value!r}.")
    return {
        TypeConverters.toString(label): require_instance(S2NetSearch)(search)
        for label, search in value.items()
    }


class MultiOutputSearch(Estimator[MultiOutputSearchModel], KeywordParams, Persistable):
    """Runs `search` for each of `labelCols`. Each pass over the rows serves up to eight labels.

    A row whose label is null is unlabeled for that label only. Each label's model equals that of its own search.

    >>> labeled = [([float(x)], 2.0 * x, 9.0 - x) for x in range(9)]
    >>> rows = spark.createDataFrame([*labeled, ([4.0], None, 5.0)], ["features", "oil", "starch"])
    >>> search = S2NetSearch(estimator=S2NetRegressor())
    >>> MultiOutputSearch(search=search, labelCols=["oil", "starch"]).fit(rows).transform(rows).columns[3:]
    ['oil_prediction', 'starch_prediction']
    """

    search: Param[S2NetSearch] = declare_param(
        "the S2NetSearch to run for each label. Its labelCol is ignored.", require_instance(S2NetSearch)
    )
    labelCols = declare_param("the label columns.", _to_label_names)
    labelSearches = declare_param(
        "a dict from label to the S2NetSearch that replaces `search` for it, such as a classifier's.",
        _to_label_searches,
    )

    def __init__(
        self,
        *,
        search: S2NetSearch | None = None,
        labelCols: list[str] | None = None,
        labelSearches: dict[str, S2NetSearch] | None = None,
    ) -> None:
        super().__init__(**get_keyword_arguments(locals()))

    def getSearch(self) -> S2NetSearch | None:
        return self._get_optional_param(self.search)

    def setSearch(self, value: S2NetSearch | None) -> Self:
        return self.setParams(search=value)

    def getLabelCols(self) -> list[str] | None:
        return self._get_optional_param(self.labelCols)

    def setLabelCols(self, value: list[str] | None) -> Self:
        return self.setParams(labelCols=value)

    def getLabelSearches(self) -> dict[str, S2NetSearch] | None:
        return self._get_optional_param(self.labelSearches)

    def setLabelSearches(self, value: dict[str, S2NetSearch] | None) -> Self:
        return self.setParams(labelSearches=value)

    def copy(self, extra: dict[Param, Any] | None = None) -> Self:
        """Return a copy, with `extra` also applied to the searches."""
        copied = super().copy(extra)
        if (search := copied.getSearch()) is not None:
            copied.setSearch(search.copy(extra))
        if searches := copied.getLabelSearches():
            copied.setLabelSearches({label: search.copy(extra) for label, search in searches.items()})
        return copied

    def _fit(self, dataset: DataFrame) -> MultiOutputSearchModel:
        searches = self._build_searches()
        _validate_columns(dataset, searches)
        # Call `_fit`, because MLflow's autologging patches `fit` and would log every label's search into one run.
        fits = {label: partial(search._fit, dataset) for label, search in searches.items()}
        return MultiOutputSearchModel._from_models(
            run_with_shared_scans(dataset.sparkSession, type(self).__name__, fits)
        )

    def _build_searches(self) -> dict[str, S2NetSearch]:
        labels, overrides = self._get_required(self.labelCols), self.getLabelSearches() or {}
        if unknown_labels := [label for label in overrides if label not in labels]:
            raise InputError(f"labelSearches has {format_name_list(unknown_labels)}, which labelCols lacks.")
        return {
            label: (overrides.get(label) or self._get_required(self.search)).copy().setLabelCol(label)
            for label in labels
        }


def _validate_columns(dataset: DataFrame, searches: Mapping[str, S2NetSearch]) -> None:
    """Raise `InputError` if a label is not a column, or if the metadata of the features lists it as a feature."""
    for label in searches:
        find_column(dataset, label, "labelCols")
    estimators = [
        forward_columns(search, search._get_required(search.estimator)) for search in searches.values()
    ]
    for features_col in {estimator.getFeaturesCol() for estimator in estimators}:
        names = {
            name.lower() for name in FeaturesColumn.from_frame(dataset, features_col).get_names().values()
        }
        if leaked_labels := [label for label in searches if label.lower() in names]:
            raise InputError(
                f"Column '{features_col}' (featuresCol) includes {format_name_list(leaked_labels)} of labelCols. "
                "Assemble the features without the labels."
            )
