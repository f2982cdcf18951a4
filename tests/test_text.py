"""Searches on hashed text, through Spark."""

import pytest
from numpy.testing import assert_allclose
from pyspark.ml.feature import HashingTF

from s2spark import S2NetRegressor, S2NetSearch
from s2spark.core.limits import Limits


def make_documents(spark, labeled, unlabeled, feature_count=2**18):
    tokens_sql = "transform(sequence(1, 12), i -> string(pmod(hash(id, i), if(i < 5, 3 * i, 9000))))"
    rows = spark.range(labeled + unlabeled, numPartitions=2).selectExpr(f"{tokens_sql} as tokens", "id")
    rows = rows.selectExpr("id", "tokens", "double(size(filter(tokens, token -> token = '0'))) as truth")
    rows = rows.selectExpr("*", f"if(id < {labeled}, truth + hash(id) / 1e10, null) as label")
    return HashingTF(inputCol="tokens", outputCol="features", numFeatures=feature_count).transform(rows)


@pytest.mark.slow
def test_default_search_skips_and_reports_candidates_that_need_a_large_svd(spark):
    rows = make_documents(spark, 150, 9000)  # 9,000 features are within the limit for a p × p matrix
    model = S2NetSearch(estimator=S2NetRegressor()).fit(rows)
    summary = model.summary
    assert summary.converged and summary.svdSolver is None and summary.numCandidates < 50
    assert "need an SVD" in summary.plan and "need an SVD" in str(summary)
    assert model.transform(rows).selectExpr("mean(abs(prediction - truth))").first()[0] < 0.1


@pytest.mark.slow
def test_explicit_grid_on_narrow_sparse_rows_matches_least_squares(spark):
    rows, estimator = make_documents(spark, 4200, 0, feature_count=1030), S2NetRegressor(gamma1=0)
    param_maps = [{estimator.lambda1: 0.01}, {estimator.lambda2: 0.1}]
    search = S2NetSearch(
        estimator=estimator, estimatorParamMaps=param_maps, selector="cv", foldCol="fold", numFolds=2
    )
    rows = rows.selectExpr("*", "id % 2 as fold")
    iterative = search.fit(rows)
    estimator._limits = Limits(collected_values=1000)  # too small to collect the rows
    exact = search.fit(rows)
    assert "L-BFGS" in iterative.summary.plan and "least squares" in exact.summary.plan
    assert_allclose(*(model.results.select("cvLoss").collect() for model in (iterative, exact)), rtol=2e-3)
    assert_allclose(iterative.bestModel.coefficients, exact.bestModel.coefficients, atol=1e-5)
