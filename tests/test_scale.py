"""Fits of wide data and of rows that exceed a task's memory, compared with in-memory fits."""

import threading
import time
import tracemalloc

import numpy as np
import pytest
from frames import count_cached_rdds, get_parameters, to_frame, to_parquet, to_sparse
from numpy.testing import assert_allclose
from pyspark.ml.feature import HashingTF
from pyspark.ml.functions import vector_to_array
from pyspark.sql import functions as F
from reference import Definition, simulate_data, simulate_family
from scipy import sparse

from s2spark import InputError, S2NetClassifier, S2NetRegressor, S2NetSearch
from s2spark.core.adaptation.domain import CLASS_SAMPLE_ROWS
from s2spark.core.data.blocks import Block
from s2spark.core.data.folds import StreamingFoldAssigner
from s2spark.core.data.moments import Moments
from s2spark.core.data.training import TrainingData
from s2spark.core.fitting import fitter
from s2spark.core.fitting.workload import Request
from s2spark.core.limits import ROW_VALUES, TASK_ELEMENTS, Limits
from s2spark.s2net.estimator import build_candidates
from s2spark.spark.domains import summarize_single_target
from s2spark.spark.pass_runner import PassRunner
from s2spark.spark.progress import Progress
from s2spark.spark.query_plans import reads_only_caches
from s2spark.spark.session import cache_frame, is_cached, is_classic

ROW_COUNT, FEATURE_COUNT = 3000, 16
PARAMS = {"lambda1": 0.003, "gamma1": 0.5, "gamma2": 1e5, "gamma3": 0.4}


def create_estimator(estimator_class=S2NetClassifier, **params):
    """Return an estimator whose limits are so low that `ROW_COUNT` dense rows exceed a task's memory."""
    estimator = estimator_class(**params)
    estimator._limits = Limits(task_elements=(ROW_COUNT - 500) * FEATURE_COUNT, fold_assignment_rows=0)
    return estimator


@pytest.fixture(scope="module")
def arrays():
    return simulate_data(0, ROW_COUNT, ROW_COUNT, FEATURE_COUNT, classes=True)


@pytest.fixture(scope="module")
def rows(spark, arrays, tmp_path_factory):
    return to_parquet(spark, tmp_path_factory.mktemp("many"), *arrays)


def fit_in_memory(estimator, x, y, u):
    (fits,) = fitter.fit_candidates(
        TrainingData.from_arrays(x, y, u), estimator._family, build_candidates([estimator])
    )
    return np.append(fits.coefficients, fits.intercepts)


@pytest.mark.parametrize(("estimator_class", "max_passes"), [(S2NetRegressor, 1), (S2NetClassifier, 7)])
@pytest.mark.portability
def test_many_rows_give_the_in_memory_model(spark, rows, arrays, estimator_class, max_passes):
    assert_matches_in_memory_fit(spark, create_estimator(estimator_class, **PARAMS), rows, arrays, max_passes)


@pytest.mark.portability
@pytest.mark.slow
def test_rows_above_the_default_limits_give_the_in_memory_model(spark, tmp_path):
    row_count = TASK_ELEMENTS // 64 + 500
    arrays = simulate_data(0, row_count, row_count, 64, classes=True)
    assert_matches_in_memory_fit(
        spark, S2NetClassifier(**PARAMS), to_parquet(spark, tmp_path, *arrays), arrays, 7
    )


def assert_matches_in_memory_fit(spark, estimator, rows, arrays, max_passes):
    initial_cache_count = is_classic(spark) and count_cached_rdds(spark)
    model = estimator.fit(rows)
    assert_allclose(get_parameters(model), fit_in_memory(estimator, *arrays), atol=1e-5)
    assert model.summary.converged and model.summary.passes <= max_passes
    assert model.summary.svdSolver == ("rowmatrix" if is_classic(spark) else "local")
    assert initial_cache_count is False or count_cached_rdds(spark) <= initial_cache_count


@pytest.mark.parametrize(("estimator_class", "max_passes"), [(S2NetRegressor, 1), (S2NetClassifier, 12)])
@pytest.mark.slow
def test_a_search_on_many_rows_cross_validates_on_hashed_folds(rows, arrays, estimator_class, max_passes):
    x, y, u = arrays
    estimator = create_estimator(estimator_class, svdSolver="local", standardization=False, **PARAMS)
    param_maps = [{estimator.lambda2: 0.001}, {estimator.lambda2: 1.0}]
    model = S2NetSearch(estimator=estimator, estimatorParamMaps=param_maps, numFolds=2, seed=3).fit(rows)
    assigner = StreamingFoldAssigner(2, 3, is_single_pass=estimator._family.is_quadratic)
    folds, losses = assigner.assign_folds(Block.from_arrays(x, y)), []
    for is_held_out in (folds == 0, folds == 1):
        fit = fit_in_memory(estimator.copy(param_maps[0]), x[~is_held_out], y[~is_held_out], u)
        losses.append(estimator._family.evaluate(y[is_held_out], x[is_held_out] @ fit[:-1] + fit[-1])[0])
    assert model.results.first().cvLoss == pytest.approx(np.concatenate(losses).mean(), rel=1e-5)
    assert model.summary.passes <= max_passes


@pytest.mark.portability
def test_a_classifier_samples_many_unlabeled_rows_uniformly_and_keeps_their_moments(spark):
    labels = "if(id < 20, id % 2, null) as label"
    rows = spark.range(20_020, numPartitions=2).selectExpr("array(double(id), id % 2d) as features", labels)
    estimator = create_estimator(gamma1=0)
    estimator._limits = Limits(task_elements=100)
    context = estimator._build_context(rows, estimator._get_input_columns(), Request(is_search=True))
    target = context.run("test", lambda loader: summarize_single_target(loader, adapts=True))
    assert (target.moments.count, target.moments.center[0]) == (20_000, pytest.approx(10_019.5))
    counts = np.histogram(target.sample[:, 0], bins=4, range=(20, 20_020))[0]
    assert counts == pytest.approx([CLASS_SAMPLE_ROWS / 4] * 4, rel=0.12)


def test_labeled_rows_in_the_last_partition_are_collected(spark, tmp_path):
    x, y, _ = simulate_data(0, 10_000, 0, FEATURE_COUNT, classes=True)
    labeled = to_parquet(spark, tmp_path, x, y, x[:0], files=1).coalesce(1)
    estimator = S2NetClassifier(gamma1=0)
    estimator._limits = Limits(task_elements=2 * x.size)
    leading_partitions = spark.range(0, 1, numPartitions=4).select(
        F.array_repeat(F.lit(0.0), FEATURE_COUNT).alias("features"), F.lit(None).alias("label")
    )
    model = estimator.fit(leading_partitions.union(labeled))
    assert_allclose(get_parameters(model), fit_in_memory(estimator, x, y, None), atol=1e-5)
    assert model.summary.passes == 2


@pytest.mark.parametrize("is_rare", [False, True])
def test_the_first_pass_sums_the_labels_unless_a_partition_lacks_the_last_class(spark, tmp_path, is_rare):
    x, y, u, _ = simulate_family(0, 4, 600, 1)
    y[300:] = np.minimum(y[300:], 2 if is_rare else 3)
    params = {"gamma1": 0, "lambda1": 10}  # the null model is optimal at this lambda1
    estimator = S2NetClassifier(**params)
    estimator._limits = Limits(task_elements=100)
    model = estimator.fit(to_parquet(spark, tmp_path, x, y, u[:0]))
    assert model.summary.passes == (3 if is_rare else 2)
    assert_allclose(model.predictProbability(x[0]), np.bincount(y.astype(int)) / len(y))


@pytest.mark.portability
def test_a_rare_class_has_threshold_metrics_from_all_uncollected_rows(spark, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(5000, 2))
    y = 1.0 * (2 * x[:, 0] + random.logistic(size=5000) > 5)
    estimator = S2NetClassifier(gamma1=0, lambda1=0, lambda2=1e-4)
    estimator._limits = Limits(task_elements=100, fold_assignment_rows=0, dense_elements=0)
    model = S2NetSearch(estimator=estimator, numFolds=2).fit(to_parquet(spark, tmp_path, x, y, x[:0]))
    assert "holds the labeled" not in model.summary.plan
    assert model.fittedModel.source_profile.errors.histograms.row_count == len(y)
    assert model.thresholdMetrics.where("threshold = 0").first().precision == pytest.approx(y.mean())


def test_adapt_recognizes_source_rows_that_were_not_collected(spark, tmp_path):
    x, y, u = simulate_data(0, 600, 200)
    estimator = S2NetRegressor()
    estimator._limits = Limits(task_elements=100, fold_assignment_rows=0, dense_elements=0)
    rows = to_parquet(spark, tmp_path, x, y, u + 3)
    model = S2NetSearch(estimator=estimator, shift="measurement").fit(rows)
    assert "labeled" not in model.summary.plan
    assert_allclose(get_parameters(model.adapt(rows).bestModel), get_parameters(model.bestModel), atol=1e-5)


@pytest.mark.caching
@pytest.mark.slow
def test_nondeterministic_rows_are_cached_or_rejected(rows, has_cache):
    weights = F.expr("reflect('java.lang.Math', 'random')").cast("double")  # only the weights vary
    nondeterministic = rows.where("not isnan(label)").withColumn("w", weights)
    estimator = create_estimator(gamma1=0, weightCol="w")
    if not has_cache:
        with pytest.raises(InputError, match="different rows when it was read again"):
            estimator.fit(nondeterministic)
    else:
        summary = estimator.fit(nondeterministic).summary
        deterministic_summary = estimator.fit(nondeterministic.withColumn("w", F.lit(1))).summary
        assert summary.converged and summary.passes > deterministic_summary.passes


@pytest.mark.slow
def test_narrow_sparse_rows_give_the_in_memory_model_in_one_pass(spark):
    rows = spark.range(ROW_COUNT, numPartitions=2).selectExpr(
        "transform(sequence(1, 12), i -> string(hash(id, i) % 400)) tokens",
        "double(hash(id, 1) % 2 = 0) label",
    )
    rows = HashingTF(inputCol="tokens", outputCol="features", numFeatures=300).transform(rows)
    x, y = zip(*rows.select(vector_to_array("features"), "label").toPandas().to_numpy(), strict=True)
    for estimator in (create_estimator(S2NetRegressor, gamma1=0), create_estimator(gamma1=0)):
        model = estimator.fit(rows)
        assert_allclose(
            get_parameters(model), fit_in_memory(estimator, np.array(x), np.array(y), None), atol=1e-5
        )
        assert model.summary.passes == 1 or not is_classic(spark)


@pytest.mark.parametrize("estimator_class", [S2NetRegressor, S2NetClassifier])
def test_wide_dense_rows_are_fitted_exactly(spark, tmp_path, estimator_class):
    x, y, u = simulate_data(1, 30, 20, 5000, classes=True)
    model = estimator_class(**PARAMS).fit(to_parquet(spark, tmp_path, x, y, u))
    definition = Definition(x, y, u, estimator_class is S2NetClassifier, **PARAMS)
    assert definition.compute_violation(model.coefficients.toArray(), model.intercept) < 1e-5


def make_documents(spark, labeled, unlabeled, feature_count=2**18, has_topics=False):
    """Return hashed random tokens. Two topics add a spectral gap, without which ARPACK runs hundreds of jobs."""
    tokens_sql = "transform(sequence(1, 12), i -> string(pmod(hash(id, i), if(i < 5, 3 * i, 9000))))"
    if has_topics:
        tokens_sql = f"concat({tokens_sql}, transform(sequence(1, 100), i -> concat(id % 2, '-', i)))"
    rows = spark.range(labeled + unlabeled, numPartitions=2).selectExpr(f"{tokens_sql} as tokens", "id")
    rows = rows.selectExpr("tokens", f"if(id < {labeled}, double(tokens[0] = '0'), null) as label")
    return HashingTF(inputCol="tokens", outputCol="features", numFeatures=feature_count).transform(rows)


@pytest.fixture(scope="module")
def sparse_and_dense_rows(spark):
    """The same narrow, mostly zero rows as sparse vectors and as arrays. Only the sparse ones fit in a task."""
    rows = make_documents(spark, 2000, 2000, feature_count=200)
    return rows, rows.withColumn("features", vector_to_array("features"))


@pytest.mark.parametrize("estimator_class", [S2NetRegressor, S2NetClassifier])
@pytest.mark.slow
def test_narrow_sparse_fit_matches_the_dense_fit_in_one_pass(sparse_and_dense_rows, estimator_class):
    from_sparse, from_dense = (
        create_estimator(estimator_class, **PARAMS).fit(rows) for rows in sparse_and_dense_rows
    )
    assert_allclose(get_parameters(from_sparse), get_parameters(from_dense), atol=1e-5)
    assert (from_sparse.summary.passes, from_sparse.summary.converged) == (1, True)


@pytest.mark.slow
def test_narrow_sparse_search_matches_the_dense_search(sparse_and_dense_rows):
    estimator = create_estimator(svdSolver="local", **PARAMS)
    param_maps = [{estimator.lambda2: 0.01, estimator.gamma1: 0.0}, {estimator.lambda2: 1.0}]
    search = S2NetSearch(estimator=estimator, estimatorParamMaps=param_maps, numFolds=2)
    from_sparse, from_dense = (
        search.fit(rows).results.select("cvLoss", "targetRisk").collect() for rows in sparse_and_dense_rows
    )
    assert_allclose(from_sparse, from_dense, rtol=1e-4)


@pytest.mark.slow
def test_sparse_rows_that_exceed_task_memory_are_collected_in_a_second_pass(sparse_and_dense_rows):
    estimator, rows = create_estimator(gamma1=0), sparse_and_dense_rows[0]
    expected = get_parameters(estimator.fit(rows))
    estimator._limits = Limits(task_elements=1000, fetch_bytes=2**17)  # too small to prefetch the rows
    model = estimator.fit(rows)
    assert_allclose(get_parameters(model), expected, atol=1e-5)
    assert model.summary.passes == 2


def test_dense_labeled_feature_increases_the_footprint_of_sparse_unlabeled_rows():
    labeled = Moments.from_block(Block.from_arrays(np.array([[5.0, 0], [6, 0], [7, 1]])), full=False)
    unlabeled = Moments.from_block(
        Block.from_arrays(sparse.csr_array(([1.0], ([0], [1])), (1000, 2))), full=False
    )
    assert unlabeled.count_sparse_values(labeled.choose_origin()) == 1 + 1000 * (1 + ROW_VALUES)


@pytest.mark.slow
def test_separable_sparse_rows_without_a_penalty_warn(sparse_and_dense_rows):
    rows = sparse_and_dense_rows[0].withColumn("label", F.expr("double(tokens[0] = '0')"))
    rows = HashingTF(inputCol="first", outputCol="one_hot", numFeatures=200).transform(
        rows.withColumn("first", F.slice("tokens", 1, 1))
    )
    with pytest.warns(match="separable"):
        model = create_estimator(featuresCol="one_hot", lambda2=0, gamma1=0, maxIter=400).fit(rows)
    assert not model.summary.converged


@pytest.mark.portability
def test_wide_sparse_rows_are_prefetched_or_collected_in_a_second_pass(spark, monkeypatch):
    rows, estimator = make_documents(spark, 1500, 0), S2NetClassifier(gamma1=0)
    prefetched = estimator.fit(rows)
    # This simulates a Spark version that lacks the private API.
    monkeypatch.setattr("s2spark.spark.pass_runner.get_partition_count", lambda frame: None)
    fetched = estimator.fit(rows)
    assert (prefetched.summary.passes, fetched.summary.passes) == (1 if is_classic(spark) else 2, 2)
    assert_allclose(get_parameters(prefetched), get_parameters(fetched), atol=1e-9)


@pytest.mark.slow
def test_a_default_classifier_search_needs_no_svd_of_many_documents(spark):
    estimator = S2NetClassifier(lambda1=0, lambda2=0.1)
    estimator._limits = Limits(kernel_rows=200)  # too small for an exact SVD of the unlabeled rows
    rows = make_documents(spark, 700, 300)
    model = S2NetSearch(estimator=estimator, numFolds=2).fit(rows)
    assert model.summary.svdSolver is None and model.summary.converged


@pytest.mark.slow
def test_memory_scales_with_the_used_features_up_to_the_feature_limit(spark):
    tracemalloc.start()
    model = S2NetRegressor().fit(make_documents(spark, 100, 100, feature_count=2**24))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.summary.converged and peak < 1.5 * 8 * 2**24
    with pytest.raises(InputError, match="268,435,456 features exceed the limit"):
        S2NetRegressor().fit(make_documents(spark, 100, 100, feature_count=2**28))


@pytest.mark.slow
def test_few_labeled_documents_need_no_svd_rank(spark):
    model = S2NetClassifier().fit(make_documents(spark, 30, 9000))
    assert (model.numFeatures, model.summary.converged) == (2**18, True)
    assert 0 < np.count_nonzero(model.coefficients.toArray()) <= 30 * 12


@pytest.mark.slow
def test_many_documents_need_svd_rank_and_either_solver_gives_the_model(spark):
    with pytest.raises(InputError, match="svdRank"):
        S2NetClassifier().fit(make_documents(spark, 1500, 9000))
    rows = make_documents(spark, 1500, 1100, feature_count=2**14, has_topics=True)
    estimator = S2NetClassifier(svdRank=1, tol=1e-13)
    estimator._limits = Limits(kernel_rows=1000)  # too small for an exact SVD of the unlabeled rows
    default, local = (
        estimator.fit(rows, {estimator.svdSolver: solver})
        for solver in ("rowmatrix" if is_classic(spark) else "auto", "local")
    )
    assert default.summary.converged and default.summary.svdSolver == (
        "rowmatrix" if is_classic(spark) else "local"
    )
    assert_allclose(get_parameters(default), get_parameters(local), atol=1e-5)
    assert default.transform(rows).where("label = prediction").count() > 1400


def test_wide_search_reports_coefficients_at_their_original_indices(spark):
    x, y, u = (array if array.ndim == 1 else np.pad(array, [(0, 0), (4992, 0)]) for array in simulate_data(2))
    model = S2NetSearch(estimator=S2NetRegressor(), numSamples=3).fit(to_frame(spark, x, y, u, to_sparse))
    selected = model.hypotheses.where("selected").first()
    assert_allclose(selected.coefficients, model.bestModel.coefficients)
    assert np.flatnonzero(selected.coefficients).min() >= 4992


@pytest.mark.classic
def test_canceled_fit_restores_the_job_description_and_releases_its_cache(spark, rows, monkeypatch):
    context, initial_cache_count, descriptions = spark.sparkContext, count_cached_rdds(spark), []
    store = context._jsc.sc().statusStore()

    def delay_block(block):
        time.sleep(60)  # blocks the second pass until the job is canceled

    def run_delayed_pass(runner, reader, functions, nbytes):
        return compute_sums(runner, reader, dict.fromkeys(functions, delay_block), nbytes)

    compute_sums = PassRunner.compute_sums
    monkeypatch.setattr(PassRunner, "compute_sums", run_delayed_pass)

    def cancel_the_second_pass():
        for _ in range(3000):
            for job in context.statusTracker().getActiveJobsIds():
                descriptions.append(store.job(job).description().toString())
                if "pass 2" in descriptions[-1]:
                    return context.cancelJobGroup("fit")
            time.sleep(0.01)

    cancel_thread = threading.Thread(target=cancel_the_second_pass)
    cancel_thread.start()
    context.setJobGroup("fit", "user description")
    try:
        with pytest.raises(Exception, match="cancelled"):
            create_estimator(gamma1=0).fit(rows.coalesce(2))
        assert context.getLocalProperty("spark.job.description") == "user description"
    finally:
        context._jsc.clearJobGroup()
        cancel_thread.join()
    assert any("S2NetClassifier: summarizing" in text for text in descriptions)
    assert count_cached_rdds(spark) <= initial_cache_count


@pytest.mark.caching
def test_an_interrupted_fit_releases_its_cache(rows, has_cache, monkeypatch):
    start_step, persist, persisted_frames, cache_states = Progress.start_step, type(rows).persist, [], []

    def interrupt_third_pass(progress, description, **options):
        if description.startswith("pass 3"):
            cache_states.append(any(map(is_cached, persisted_frames)))
            raise KeyboardInterrupt
        start_step(progress, description, **options)

    monkeypatch.setattr(Progress, "start_step", interrupt_third_pass)
    monkeypatch.setattr(
        type(rows), "persist", lambda frame, level: persisted_frames.append(frame) or persist(frame, level)
    )
    with pytest.raises(KeyboardInterrupt):
        create_estimator(gamma1=0).fit(rows.coalesce(2))  # `coalesce` makes the second pass cache the rows
    assert cache_states == [has_cache]
    assert not any(map(is_cached, persisted_frames))


@pytest.mark.classic
@pytest.mark.portability
def test_parquet_rows_are_cached_from_the_fifth_pass(spark, rows, monkeypatch):
    begin_pass, persist, events = PassRunner.begin_pass, type(rows).persist, []
    monkeypatch.setattr(PassRunner, "begin_pass", lambda *args: events.append("pass") or begin_pass(*args))
    monkeypatch.setattr(type(rows), "persist", lambda *args: events.append("cache") or persist(*args))
    initial_cache_count = count_cached_rdds(spark)
    # Without an intercept there is no warm start, so the fit takes more passes.
    model = create_estimator(gamma1=0, lambda2=1e-4, fitIntercept=False).fit(rows)
    assert events == ["pass"] * 4 + ["cache"] + ["pass"] * (model.summary.passes - 4)
    assert count_cached_rdds(spark) <= initial_cache_count


@pytest.mark.classic
@pytest.mark.portability
def test_reads_only_caches_is_true_only_for_filters_unions_and_simple_projections(rows):
    with cache_frame(rows) as cached:
        assert reads_only_caches(cached.where("label > 0").union(cached.withColumn("label", F.lit(None))))
        assert reads_only_caches(cached.withColumn("label", F.rand())) is False
        assert reads_only_caches(cached.select(vector_to_array("features"))) is False
        assert reads_only_caches(cached.repartition(3)) is False
    assert reads_only_caches(rows) is False


def test_progress_bar_advances_with_the_passes_on_a_terminal(rows, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("s2spark.spark.progress._BAR_DELAY_SECONDS", 0)
    create_estimator(gamma1=0).fit(rows)
    stderr = capsys.readouterr().err
    assert "S2NetClassifier: pass 3 over the rows |" in stderr and "█" in stderr
