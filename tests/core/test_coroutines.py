"""Coroutines in threads."""

import pytest

from s2spark.core.coroutines import Coroutine


def test_requests_and_replies_alternate_until_the_function_returns():
    coroutine = Coroutine(lambda suspend: suspend("first") + suspend("second"))
    for expected_request, reply in [("first", 1), ("second", 2)]:
        assert coroutine.receive_request() == expected_request
        coroutine.resume(reply)
    assert coroutine.receive_request() is None and coroutine.outcome.result() == 3


def test_a_thrown_error_is_raised_at_the_suspension():
    coroutine = Coroutine(lambda suspend: suspend("request"))
    coroutine.receive_request()
    coroutine.throw(KeyError("thrown"))
    assert coroutine.receive_request() is None
    with pytest.raises(KeyError, match="thrown"):
        coroutine.outcome.result()


def test_close_runs_the_cleanup_before_it_returns():
    events = []

    def suspend_with_cleanup(suspend):
        try:
            suspend("request")
            events.append("resumed")
        finally:
            events.append("cleaned up")

    coroutine = Coroutine(suspend_with_cleanup)
    coroutine.receive_request()
    coroutine.close()
    assert events == ["cleaned up"]
