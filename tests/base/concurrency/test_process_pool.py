"""Test which processes run a function, and the calls from workers to their parent."""

import multiprocessing
import os
import threading

import pytest

from forgestore import NotFoundError
from forgestore.base.concurrency import process_pool, start, worker


@pytest.fixture(params=["forked", "spawned"])
def start_method(request, monkeypatch):
    monkeypatch.setattr(start, "can_fork", lambda: request.param == "forked")


def collect_results(function, items, max_workers, **options):
    results = process_pool.map_in_processes(function, items, max_workers, **options)
    return [result for _, result in sorted(filter(None, results))]


def get_pid(item):
    return os.getpid()


def is_run_in_own_process(item):
    return set(collect_results(get_pid, "ab", 2)) == {os.getpid()}


def read_standard_input(item):
    return os.read(0, 1)


def call_parent_or_catch(item):
    try:
        return worker.call_parent(item)
    except NotFoundError as error:
        return error.hint


@pytest.mark.usefixtures("start_method")
def test_worker_starts_no_workers():
    assert collect_results(is_run_in_own_process, "a", 1, isolate=True) == [True]


def test_daemonic_process_starts_no_workers():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(is_run_in_own_process, "a") == [True]


@pytest.mark.usefixtures("start_method")
def test_workers_are_separate_processes_with_no_input():
    assert len({os.getpid(), *collect_results(get_pid, "abcd", 2)}) == 3
    assert collect_results(read_standard_input, "ab", 2) == [b"", b""]


@pytest.mark.usefixtures("start_method")
def test_call_runs_in_parent_and_returns_its_result_or_error():
    def handle_call(item):
        if item == "missing":
            raise NotFoundError("not found", "the hint")
        return item, os.getpid()

    large_item = "x" * 1_000_000  # larger than a pipe's buffer
    items = ["a", "missing", large_item]
    results = collect_results(call_parent_or_catch, items, 2, handle_call=handle_call)
    assert results == [("a", os.getpid()), "the hint", (large_item, os.getpid())]


def create_lock(item):
    return threading.Lock()


@pytest.mark.usefixtures("start_method")
def test_unpicklable_result_raises_its_own_error():
    with pytest.raises(TypeError, match="cannot pickle"):
        collect_results(create_lock, "ab", 2)
