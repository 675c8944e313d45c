"""Test that an error in `map_in_threads` aborts the running calls."""

import threading

import pytest

from forgestore.base.concurrency.thread_map import map_in_threads


def test_error_aborts_the_running_calls():
    started_event = threading.Event()
    aborted_event = threading.Event()
    wait_results = []
    sized_items = [("fail", 0), ("wait", 0)]

    def fail_or_wait(item):
        if item == "fail":
            started_event.wait(60)
            raise ValueError(item)
        started_event.set()
        wait_results.append(aborted_event.wait(60))

    with pytest.raises(ValueError, match="fail"):
        list(map_in_threads(fail_or_wait, sized_items, 2, abort_calls=aborted_event.set))
    assert wait_results == [True]
