"""Test how worker processes start, and how the death of a worker or its parent is handled."""

import fcntl
import os
import pickle
import select
import signal
import time

import pytest

from forgestore import ForgestoreError
from forgestore.base.concurrency import process_pool, start, worker
from tests.helpers.common import snapshot_directory
from tests.helpers.workers import run_script
from tests.invariants import scenarios
from tests.invariants.fault_runner import prepare_scenario, read_state, restore_initial_state
from tests.invariants.task_factory import (
    IS_LONG_RUN,
    PROCESS_TIMEOUT_SECONDS,
    assert_store_valid,
    run_concurrently,
    start_processes,
    wait_for_exit_codes,
)

pytestmark = pytest.mark.usefixtures("forced_process_pool")


def run_before_worker_writes(monkeypatch, action):
    """Make each forked worker call `action` before it writes to a file."""
    write = os.write

    def patched_write(descriptor, data):
        if worker.is_worker():
            action(write)
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", patched_write)


SCRIPT = """
import multiprocessing

print("started")

def add_and_check_out(name):
    Store("store").add(f"varied/{name}" if name in ("small", "tarred") else "varied")
    Store("store").checkout("main", name)

"""
SCRIPT_ENDINGS = {
    method: f"multiprocessing.set_start_method({method!r}); add_and_check_out('out')"
    for method in (("fork", "spawn", "forkserver") if IS_LONG_RUN else ("forkserver",))
} | {
    "threads": "from concurrent.futures import ThreadPoolExecutor\n"
    "del os.fork\n"
    "list(ThreadPoolExecutor().map(add_and_check_out, ['small', 'out']))"
}


@pytest.mark.parametrize("script_variant", SCRIPT_ENDINGS)
def test_script_needs_no_main_guard_and_may_have_threads(
    tmp_path, store, edge_case_pool, script_variant
):
    assert run_script(tmp_path, SCRIPT + SCRIPT_ENDINGS[script_variant]) == "started\n"
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(edge_case_pool)
    assert_store_valid(store)


@pytest.mark.parametrize(
    "scenario", scenarios.SCENARIOS if IS_LONG_RUN else [scenarios.set_up_pull_with_merge]
)
@pytest.mark.usefixtures("deterministic_revisions")
def test_spawned_workers_match_forked_workers(tmp_path, scenario, monkeypatch):
    root, command, _, expected_state = prepare_scenario(tmp_path, scenario)
    restore_initial_state(root)
    with monkeypatch.context() as patch:
        patch.setattr(start, "can_fork", lambda: False)
        command()
    assert read_state(root) == expected_state


def lock_and_kill_parent(path):
    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(2 * PROCESS_TIMEOUT_SECONDS)


def test_spawned_worker_exits_with_its_parent(tmp_path, monkeypatch):
    monkeypatch.setattr(start, "can_fork", lambda: False)

    def run_parent():
        paths = [tmp_path / "lock"]
        list(process_pool.map_in_processes(lock_and_kill_parent, paths, 1, isolate=True))

    assert run_concurrently(run_parent) == [-signal.SIGKILL]
    assert run_concurrently(lambda: fcntl.flock((tmp_path / "lock").open(), fcntl.LOCK_EX)) == [0]


def test_killed_parent_leaves_no_worker_and_no_lock(store, pool, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()

    def signal_and_sleep(write):
        write(write_descriptor, b"!")
        time.sleep(2 * PROCESS_TIMEOUT_SECONDS)
        os._exit(1)

    def run_parent():
        run_before_worker_writes(monkeypatch, signal_and_sleep)
        store.add(pool)

    with start_processes(run_parent) as [parent], open(read_descriptor, "rb", buffering=0) as pipe:
        os.close(write_descriptor)
        assert pipe.read(1) == b"!"
        parent.kill()
        while True:  # the pipe closes when the last process that inherited it exits
            readable, _, _ = select.select([pipe], [], [], PROCESS_TIMEOUT_SECONDS)
            assert readable, "a worker is still running"
            if not pipe.read(1):
                break

    def acquire_lock():
        with (store.path / "lock").open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)

    assert run_concurrently(acquire_lock) == [0]
    assert store.add(pool).added == 3
    assert_store_valid(store)


@pytest.mark.parametrize("command", ["add", "checkout"])
def test_killed_worker_raises_error_and_changes_nothing(
    tmp_path, store, pool, edge_case_pool, monkeypatch, command
):
    store.add(pool)

    def run_parent():
        run_before_worker_writes(monkeypatch, lambda write: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(ForgestoreError, match="a worker process died") as exc_info:
            if command == "add":
                store.add(edge_case_pool)
            else:
                store.checkout("main", tmp_path / "to/out")
        assert "again" in exc_info.value.hint

    assert run_concurrently(run_parent) == [0]
    assert len(store.log()) == 1
    assert snapshot_directory(tmp_path / "to") == {}
    assert_store_valid(store)


def die_while_sending_result(batch):
    def write_half(descriptor, message):
        data = pickle.dumps(message)
        os.write(descriptor, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    worker._write_message = write_half
    return bytes(1000)


def test_worker_killed_while_sending_its_result_does_not_hang_the_parent():
    def run_parent():
        with pytest.raises(ForgestoreError, match="a worker process died"):
            list(process_pool.map_in_processes(die_while_sending_result, "ab", 2))

    with start_processes(run_parent) as processes:
        assert wait_for_exit_codes(processes, 15) == [0]
