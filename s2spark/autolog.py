"""Log a search's chosen candidate to MLflow, whose autologging does so only for Spark's own tuners."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any

from pyspark.ml.param import Param, Params

from s2spark.exceptions import warn
from s2spark.spark.model_inspection import flatten_stages

_AUTOLOG_MODULE = "mlflow.pyspark.ml"


class AutologMixin(Params):
    """A stage that tunes its `estimator`. Under `mlflow.pyspark.ml.autolog()`, the selected Params are logged."""

    def isDefined(self, param: str | Param) -> bool:
        """Return whether `param` has a value. During an autologged fit, `estimator` is reported as undefined."""
        # Hide `estimator` from MLflow, which would log its untuned Params as immutable values before the fit.
        if self._resolveParam(param).name == "estimator" and self._is_autologged():
            return False
        return super().isDefined(param)

    def _log_choice(self, best_stage: Params, scores: Mapping[str, Any]) -> None:
        """Log the Params of `best_stage` and the numeric `scores`, each as `best_<name>`."""
        if not self._is_autologged() or not (mlflow := sys.modules["mlflow"]).active_run():
            return
        params: dict[str, Any] = {}
        stages = flatten_stages(best_stage, expand_models=True)
        class_names = [type(stage).__name__ for stage in stages]
        for index, (stage, class_name) in enumerate(zip(stages, class_names, strict=True)):
            stage_name = (
                class_name
                if class_names.count(class_name) == 1
                else f"{class_name}_{class_names[: index + 1].count(class_name)}"
            )
            prefix = f"best_{stage_name}." if len(stages) > 1 else "best_"
            params |= {prefix + param.name: value for param, value in stage.extractParamMap().items()}
        metrics = {name: score for name, score in scores.items() if isinstance(score, Real)}
        try:
            mlflow.log_params(params)
            mlflow.log_metrics(
                {f"best_{name}": float(value) for name, value in metrics.items() if math.isfinite(value)}
            )
        except Exception as error:  # as in MLflow's autologging, a logging failure must not fail the fit
            warn(f"MLflow did not log the chosen candidate: {error}")

    def _is_autologged(self) -> bool:
        """Return whether MLflow is logging this fit, alone or in a Pipeline, and not as one of a tuner's fits."""
        # MLflow has no public API for the active autologging session. If these private attributes are missing,
        # `active_estimators` is empty.
        sessions = getattr(sys.modules.get(_AUTOLOG_MODULE), "_SparkTrainingSession", None)
        active_estimators = [session.estimator for session in getattr(sessions, "_session_stack", [])]
        is_outermost = bool(active_estimators) and any(
            stage.uid == self.uid for stage in flatten_stages(active_estimators[0])
        )
        return is_outermost and sum(estimator.uid == self.uid for estimator in active_estimators) <= 1
