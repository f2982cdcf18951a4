"""The driver's BLAS thread limit, which concurrent fits share."""

from contextlib import ExitStack

from threadpoolctl import threadpool_info, threadpool_limits

from s2spark.spark.blas import limit_blas_threads


def get_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_the_last_of_two_overlapping_limits_restores_the_thread_count():
    with threadpool_limits(2, "blas"), ExitStack() as first, ExitStack() as second:
        first.enter_context(limit_blas_threads())
        second.enter_context(limit_blas_threads())
        first.close()
        assert get_thread_counts() == {1}
        second.close()
        assert get_thread_counts() == {2}
