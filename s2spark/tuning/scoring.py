"""Add a search model's predictions, intervals, novelty and contributions to a DataFrame."""

from __future__ import annotations

from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from s2spark.model.rows import IMPUTED
from s2spark.s2net.model import S2NetModel
from s2spark.s2net.params import HasOffsetCol
from s2spark.search_result import SearchResult
from s2spark.spark.columns import require_new_column, select_numeric
from s2spark.spark.domain_scoring import SCORES, BatchScorer, build_domain_scoring
from s2spark.spark.scoring import Step
from s2spark.tuning.inference_input import get_domain_column
from s2spark.tuning.search_params import SearchParams, forward_columns


def add_predictions(params: SearchParams, result: SearchResult, dataset: DataFrame) -> DataFrame:
    """Return `dataset` with the predictions of each row's domain, and the diagnostic columns that `params` name."""
    best = forward_columns(params, result.best)
    column_params = {
        "lower": params.getLowerCol(),
        "upper": params.getUpperCol(),
        "novelty": params.getNoveltyCol(),
        "contributions": params.getContributionsCol(),
    }
    score_columns = {score: name for score, name in column_params.items() if name}
    domain_col = get_domain_column(params, result)
    if not (domain_col or score_columns):
        return best.transform(dataset)
    cache_key = dataset.sparkSession, dataset.schema, best.extractParamMap(), params.extractParamMap()
    rows = best._step_cache.get_or_build(
        result.stored_model,
        cache_key,
        lambda: _build_step(params, result, best, dataset, domain_col, score_columns),
    )(dataset)
    for score, name in score_columns.items():
        require_new_column(rows, name, f"{score}Col")
        rows = rows.withColumn(name, _select_score(score))
    return rows.drop(SCORES)


def _select_score(score: str) -> Column:
    """Return the field `score` of `SCORES`, with null in place of NaN. The contributions become a vector."""
    values = F.col(SCORES)[score]
    if score == "contributions":
        return F.when(F.nanvl(values[0], F.lit(None)).isNotNull(), array_to_vector(values))
    return F.nanvl(values, F.lit(None))


def _build_step(
    params: SearchParams,
    result: SearchResult,
    best: S2NetModel,
    dataset: DataFrame,
    domain_col: str | None,
    score_columns: dict[str, str],
) -> Step:
    """Return the step that adds `SCORES` and the outputs of `best`. `score_columns` maps each score to its column."""
    model = result.require_fitted_model(f"{next(iter(score_columns))}Col" if score_columns else "transform")
    coverage = params.getCoverage() if score_columns.keys() & {"lower", "upper"} else None
    offset_col = best.getOffsetCol() if coverage and isinstance(best, HasOffsetCol) else None
    with_novelty = bool(coverage) or "novelty" in score_columns
    scorer = model.build_scorer(
        with_novelty, coverage, with_novelty and IMPUTED in dataset.columns, "contributions" in score_columns
    )
    add_scores = build_domain_scoring(
        dataset,
        BatchScorer(scorer, model.keys, best.numFeatures, result.positions),
        best.getFeaturesCol(),
        domain_col,
        select_numeric(dataset, offset_col, "offsetCol") if offset_col else None,
        keep_unknown_domains=params.getHandleInvalid() == "keep",
    )
    return best._build_scoring_step(dataset, add_scores)
