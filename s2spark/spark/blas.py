"""Limit the driver's BLAS libraries to one thread.

Idle BLAS threads busy-wait. On small matrices they compete with the JVM and with each other, as NumPy and SciPy
each have a thread pool, and a product can take ten times as long as on one thread.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from s2spark.core.data.training import TrainingData
from s2spark.spark.process_local import ProcessLocal

# The operation count up to which a decomposition takes under a second on one thread.
_MAX_SINGLE_THREAD_FLOPS = 2**30


class _SharedLimit:
    """A reference-counted thread limit. It is process-wide, so concurrent fits must share it."""

    def __init__(self) -> None:
        self._lock, self._holder_count, self._limit = threading.Lock(), 0, ExitStack()
        self._controller: Any = None

    def acquire(self) -> None:
        # Deferred import: threadpoolctl may be absent on a Spark Connect server that unpickles a model.
        from threadpoolctl import ThreadpoolController

        with self._lock:
            self._controller = self._controller or ThreadpoolController()
            if not self._holder_count:
                self._limit.enter_context(self._controller.limit(limits=1, user_api="blas"))
            self._holder_count += 1

    def release(self) -> None:
        with self._lock:
            self._holder_count -= 1
            if not self._holder_count:
                self._limit.close()


_LIMIT = ProcessLocal(_SharedLimit)


def has_large_matrices(data: TrainingData) -> bool:
    """Return whether the driver's matrices for `data` are large enough to benefit from BLAS threads."""
    rank = min(data.feature_count, data.labeled.count + data.unlabeled.count)
    return bool(data.labeled.quantized) or data.feature_count * rank**2 > _MAX_SINGLE_THREAD_FLOPS


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread inside the block. The last concurrent block to exit restores the thread count."""
    _LIMIT.value.acquire()
    try:
        yield
    finally:
        _LIMIT.value.release()
