"""The semi-supervised elastic net, and model selection from unlabeled data, for Spark ML."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from s2spark.exceptions import InputError, S2SparkWarning

if TYPE_CHECKING:
    from s2spark.classification import S2NetClassificationModel, S2NetClassifier
    from s2spark.evaluation import HypothesisSequence, LabeledEvaluator, TriAdjEvaluator
    from s2spark.regression import S2NetRegressionModel, S2NetRegressor
    from s2spark.reweighting import ImportanceWeighter, ImportanceWeighterModel
    from s2spark.spectra import SavitzkyGolay, StandardNormalVariate
    from s2spark.tuning import (
        MultiOutputSearch,
        MultiOutputSearchModel,
        S2NetSearch,
        S2NetSearchModel,
        TriAdjSelector,
        TriAdjSelectorModel,
    )

__version__ = "0.4.1"

__all__ = [
    "HypothesisSequence",
    "ImportanceWeighter",
    "ImportanceWeighterModel",
    "InputError",
    "LabeledEvaluator",
    "MultiOutputSearch",
    "MultiOutputSearchModel",
    "S2NetClassificationModel",
    "S2NetClassifier",
    "S2NetRegressionModel",
    "S2NetRegressor",
    "S2NetSearch",
    "S2NetSearchModel",
    "S2SparkWarning",
    "SavitzkyGolay",
    "StandardNormalVariate",
    "TriAdjEvaluator",
    "TriAdjSelector",
    "TriAdjSelectorModel",
]

# The stages are imported on first access, so that `s2spark.model` and `s2spark.core` work without PySpark.
_STAGE_MODULES = {
    "S2NetClassificationModel": "s2spark.classification",
    "S2NetClassifier": "s2spark.classification",
    "HypothesisSequence": "s2spark.evaluation",
    "LabeledEvaluator": "s2spark.evaluation",
    "TriAdjEvaluator": "s2spark.evaluation",
    "S2NetRegressionModel": "s2spark.regression",
    "S2NetRegressor": "s2spark.regression",
    "ImportanceWeighter": "s2spark.reweighting",
    "ImportanceWeighterModel": "s2spark.reweighting",
    "SavitzkyGolay": "s2spark.spectra",
    "StandardNormalVariate": "s2spark.spectra",
    "MultiOutputSearch": "s2spark.tuning",
    "MultiOutputSearchModel": "s2spark.tuning",
    "S2NetSearch": "s2spark.tuning",
    "S2NetSearchModel": "s2spark.tuning",
    "TriAdjSelector": "s2spark.tuning",
    "TriAdjSelectorModel": "s2spark.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _STAGE_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_STAGE_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
