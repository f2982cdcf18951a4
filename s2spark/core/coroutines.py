"""Coroutines that run in threads, so that they can suspend anywhere in their call stack."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Suspend = Callable[[Any], Any]  # sends a request other than None to the caller, and returns its reply


class Coroutine(Generic[T]):
    """A thread that runs `function(suspend)`. The caller alternates `receive_request` with `resume` or `throw`."""

    def __init__(self, function: Callable[[Suspend], T]) -> None:
        self.outcome: Future[T] = Future()
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._replies: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._is_suspended = False
        self._thread = Thread(target=self._run_function, args=(function,), daemon=True)
        self._thread.start()

    def receive_request(self) -> Any:
        """Block until the function suspends, and return its request. Return None once `outcome` is set."""
        request = self._requests.get()
        self._is_suspended = request is not None
        return request

    def resume(self, reply: Any = None) -> None:
        """Make the pending call of `suspend` return `reply`."""
        self._is_suspended = False
        self._replies.put((reply, None))

    def throw(self, error: BaseException) -> None:
        """Make the pending call of `suspend` raise `error`."""
        self._is_suspended = False
        self._replies.put((None, error))

    def close(self) -> None:
        """Raise `GeneratorExit` in the function at its next suspension. If it is suspended, wait until it exits."""
        is_suspended = self._is_suspended
        self.throw(GeneratorExit())
        if is_suspended:
            self._thread.join()

    def _run_function(self, function: Callable[[Suspend], T]) -> None:
        try:
            self.outcome.set_result(function(self._suspend))
        except BaseException as error:
            self.outcome.set_exception(error)
        self._requests.put(None)

    def _suspend(self, request: Any) -> Any:
        self._requests.put(request)
        # Without this reference, `request` can be freed while this thread is suspended.
        del request
        reply, error = self._replies.get()
        if error is not None:
            raise error
        return reply
