"""Fit one s2net, or many that share their passes over the rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from pyspark.ml import Estimator
from pyspark.ml.param import Param
from pyspark.sql import DataFrame

from s2spark.core.fitting.fitter import Fitter
from s2spark.core.fitting.plan import Plan
from s2spark.core.fitting.predictor import LinearPredictor
from s2spark.core.fitting.problem import Fits
from s2spark.core.fitting.workload import AUTO, LOCAL, ROW_MATRIX, Request
from s2spark.core.limits import LIMITS
from s2spark.core.objective.settings import Candidates, Penalties
from s2spark.exceptions import format_name_list, warn
from s2spark.persistence import Persistable
from s2spark.s2net.model import S2NetModel, S2NetSummary
from s2spark.s2net.params import S2NetParams
from s2spark.spark.columns import get_class_names
from s2spark.spark.grid import solve_grid
from s2spark.spark.input_columns import InputColumns
from s2spark.spark.input_rows import get_shared_scan
from s2spark.spark.loader import FitContext, TrainingDataLoader
from s2spark.spark.svd import RowMatrixSvd, resolve_svd_solver

M = TypeVar("M", bound=S2NetModel)


class S2NetEstimator(Estimator[M], S2NetParams, Persistable):
    _model_class: type[M]
    _limits = LIMITS

    def fitMultiple(
        self, dataset: DataFrame, paramMaps: Sequence[dict[Param, Any]]
    ) -> Iterator[tuple[int, M]]:
        """Return (index, model) pairs. Fits on the same columns share passes, and with equal settings the SVD too."""
        estimators = [self.copy(extra) for extra in paramMaps]
        groups: dict[tuple[InputColumns, str], list[int]] = {}
        for index, estimator in enumerate(estimators):
            groups.setdefault((estimator._get_input_columns(), estimator.getSvdSolver()), []).append(index)
        models: list[tuple[int, M]] = []
        for indices in groups.values():
            models += zip(
                indices, _fit_together(dataset, [estimators[index] for index in indices]), strict=True
            )
        return iter(models)

    def _fit(self, dataset: DataFrame) -> M:
        return _fit_together(dataset, [self])[0]

    def _get_input_columns(self) -> InputColumns:
        columns = self.getUnlabeledCol(), self.getWeightCol()
        return InputColumns(self.getFeaturesCol(), self.getLabelCol(), self._family, *columns)

    def _build_context(self, dataset: DataFrame, inputs: InputColumns, request: Request) -> FitContext:
        shares_scan, solver = get_shared_scan() is not None, resolve_svd_solver(dataset, self.getSvdSolver())
        # With a shared scan, the moments are on the driver, so the local SVD solver requires no additional Spark job.
        request = replace(
            request, shares_scan=shares_scan, svd_solver=LOCAL if shares_scan and solver == AUTO else solver
        )
        return FitContext(dataset, inputs, request, self._limits)

    def _build_model(
        self,
        loader: TrainingDataLoader,
        plan: Plan,
        fits: Fits,
        index: int,
        predictor: LinearPredictor | None = None,
    ) -> M:
        """Return the model for fit `index`, or for a `predictor` that was derived from it."""
        predictor = predictor or LinearPredictor(fits.coefficients[index], fits.intercepts[index])
        predictor = predictor.expand_features(loader.columns, loader.pass_runner.feature_count)
        summary = S2NetSummary(
            loader.data.labeled.count,
            loader.unlabeled_count,
            float(fits.objectives[index]),
            int(fits.iterations[index]),
            bool(fits.converged[index]),
            plan.svd_solver,
            loader.pass_runner.pass_count,
            plan=str(plan),
        )
        if not summary.converged:
            hint = "Raise maxIter."
            if not self._family.is_quadratic and not (self.getLambda1() or self.getLambda2()):
                hint = "The labels may be separable, and then there is no optimum: set lambda2 above 0."
            warn(f"The fit did not converge in {summary.iterations:,} iterations. {hint}")
        names = get_class_names(loader.context.dataset, self.getLabelCol())
        return self._copyValues(self._model_class._from_predictor(predictor, names, summary))


def _fit_together(dataset: DataFrame, estimators: Sequence[S2NetEstimator[M]]) -> list[M]:
    first, candidates = estimators[0], build_candidates(estimators)

    def fit(loader: TrainingDataLoader) -> list[M]:
        warn_if_supervised(loader, estimators)
        if loader.corrupt_features:
            warn(
                f"Some unlabeled rows look corrupt in {format_name_list(loader.corrupt_features)}, and "
                "they can bias this fit. Correct or drop them, or use S2NetSearch, which excludes them."
            )
        fitter = build_fitter(loader, len(estimators))
        loader.progress.start_step("solving", remaining=0)
        (fits,) = fitter.fit(candidates)
        return [
            estimator._build_model(loader, fitter.plan, fits, index)
            for index, estimator in enumerate(estimators)
        ]

    context = first._build_context(dataset, first._get_input_columns(), Request.from_candidates(candidates))
    return context.run(type(first).__name__, fit)


def build_fitter(loader: TrainingDataLoader, candidate_count: int) -> Fitter:
    """Return a fitter that is planned for `candidate_count` candidates per call."""
    plan = loader.build_plan(candidate_count)
    runner = partial(solve_grid, loader.context.dataset.sparkSession, loader.progress)
    svd = RowMatrixSvd(loader) if plan.svd_solver == ROW_MATRIX else None
    return Fitter(loader.data, loader.family, plan, runner, svd)


def build_candidates(estimators: Sequence[S2NetEstimator]) -> Candidates:
    """Return one candidate for each of `estimators`, with its settings and penalties."""
    penalties = Penalties.from_rows(list(estimator._get_penalties().values()) for estimator in estimators)
    return Candidates([estimator._get_settings() for estimator in estimators], penalties)


def warn_if_supervised(loader: TrainingDataLoader, estimators: Sequence[S2NetEstimator]) -> None:
    if not loader.data.unlabeled.count and any(estimator.getGamma1() for estimator in estimators):
        warn(
            "There are no unlabeled rows, so this is the supervised elastic net. An earlier stage with "
            'handleInvalid="skip" may have dropped them: use "keep". Set gamma1=0 for a supervised fit.',
            command_line_message="A semi-supervised fit needs --unlabeled. "
            "Add it, or pass --param gamma1=0 for a supervised fit.",
        )
