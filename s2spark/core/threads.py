"""Threads for the work that BLAS does not parallelize."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 8


def get_thread_count() -> int:
    """Return the core count of this machine, up to `_MAX_THREADS`."""
    return min(os.cpu_count() or 1, _MAX_THREADS)


def call_in_threads(first: Callable[[], T], second: Callable[[], R], threads: int) -> tuple[T, R]:
    """Return the results of both functions, which run concurrently if `threads` is at least 2."""
    functions: list[Callable[[], Any]] = [first, second]
    first_result, second_result = map_in_threads(lambda function: function(), functions, threads)
    return first_result, second_result


def map_in_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Return `function` of each item. An interrupt cancels the pending items and does not wait for running ones."""
    if min(threads, len(items)) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
