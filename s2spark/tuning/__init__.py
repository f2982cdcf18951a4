"""Hyperparameter search and model selection that use unlabeled rows."""

from s2spark.tuning.multi_output import MultiOutputSearch
from s2spark.tuning.multi_output_model import MultiOutputSearchModel
from s2spark.tuning.search import S2NetSearch
from s2spark.tuning.search_model import S2NetSearchModel
from s2spark.tuning.selector import TriAdjSelector, TriAdjSelectorModel

__all__ = [
    "MultiOutputSearch",
    "MultiOutputSearchModel",
    "S2NetSearch",
    "S2NetSearchModel",
    "TriAdjSelector",
    "TriAdjSelectorModel",
]
