"""Stress tests: concurrent writes, reads, pushes, gc, git repacks, cache deletions and kills."""

import os
import random
import select
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from forgestore import ForgestoreError, Store, verify_folder
from forgestore.storage.history import objects, refs
from tests.helpers.common import make_task, snapshot_directory
from tests.invariants.task_factory import (
    IS_LONG_RUN,
    PROCESS_TIMEOUT_SECONDS,
    add_tasks_separately,
    assert_store_valid,
    make_random_bytes,
    snapshot_checkout,
    start_processes,
)

GIT_MAINTENANCE_COMMANDS = {"repack": "repack -adq"} | ({"gc": "gc --quiet"} if IS_LONG_RUN else {})


@pytest.mark.parametrize("git_command", GIT_MAINTENANCE_COMMANDS)
def test_concurrent_operations_succeed_during_git_maintenance_and_cache_deletion(
    tmp_path, store, pool, concurrent_runner, monkeypatch, git_command
):
    monkeypatch.setattr(objects, "_MAX_SMALL_PACKS", 1)  # make every write merge the git packs
    initial_snapshot = snapshot_directory(pool)
    remote = tmp_path / "remote"
    store.add(pool)
    store.pin("v1")
    store.push(remote)

    def add_and_pin(name):
        for index in range(60 if IS_LONG_RUN else 4):
            add_tasks_separately(store, pool, [f"{name}-{index}"])
            store.pin(f"{name}-{index}", f"{name}-{index}")

    def read_and_verify():
        assert len(store.log()) <= len(store.ls()) - 2
        assert "v1" in [bench.name for bench in store.benches()]
        assert snapshot_checkout(store, tmp_path / "out", "v1") == initial_snapshot
        shutil.rmtree(tmp_path / "out")
        assert store.verify().problems == []

    def run_git_maintenance():  # git may fail if a pack is deleted, but must not corrupt the store
        subprocess.run(
            ["git", "-C", store.path / "git", *GIT_MAINTENANCE_COMMANDS[git_command].split()],
            check=False,
        )

    def delete_caches():
        shutil.rmtree(store.path / "cache", ignore_errors=True)
        time.sleep(0.005)

    writers = [partial(add_and_pin, name) for name in "abc"]
    concurrent_runner(
        writers,
        [
            read_and_verify,
            partial(store.push, remote),
            store.gc,
            run_git_maintenance,
            delete_caches,
        ],
    )
    store.push(remote)
    for checked_store in store, Store.clone(remote, tmp_path / "clone"):
        assert snapshot_checkout(checked_store, tmp_path / "all") == snapshot_directory(pool)
        assert len(checked_store.benches()) == len(checked_store.ls()) - 2
        assert_store_valid(checked_store)


def kill_after_delay(delay_seconds, job, *, kill_worker):
    """Kill `job` or its next worker after a delay, and wait until all its processes have exited."""
    read_fd, write_fd = os.pipe()
    with start_processes(job) as [process], open(read_fd, "rb") as pipe:
        os.close(write_fd)
        time.sleep(delay_seconds)
        children_path = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while (
            kill_worker
            and process.is_alive()
            and not (child_pids := children_path.read_text().split())
        ):
            time.sleep(0.001)
        if process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(int(child_pids[0]) if kill_worker else process.pid, signal.SIGKILL)
        process.join(PROCESS_TIMEOUT_SECONDS)
        assert process.exitcode in (0, -signal.SIGKILL)
        assert select.select([pipe], [], [], PROCESS_TIMEOUT_SECONDS)[0], (
            "a worker process is still running"
        )


def test_random_kills_preserve_data_and_need_no_repair(
    tmp_path, store, forced_process_pool, monkeypatch
):
    monkeypatch.setattr(refs, "_LOCK_TIMEOUT_SECONDS", 0)
    pool = tmp_path / "pool"
    remote = tmp_path / "remote"
    output_directory = tmp_path / "out"
    marker_path = tmp_path / "done"
    mirror = Store.init(tmp_path / "mirror")
    rng = random.Random(0)
    store.remote_add("origin", remote)

    def run_workflow(name):
        store.add(pool / name)
        marker_path.write_text(name)
        store.pin(name, f"{name}-0")
        store.push()
        store.gc(evict=True)
        store.checkout(name, output_directory)
        mirror.pull(remote, benches=name)

    def run_killable_workflow(name):
        try:
            run_workflow(name)
        except ForgestoreError as error:
            assert error.message == "a worker process died"

    duration = 0.1
    for index in range(100 if IS_LONG_RUN else 4):
        name = f"round{index}"
        for task_index in range(3):
            make_task(
                pool / name / f"{name}-{task_index}",
                {"data": make_random_bytes(f"{name}{task_index}", 20_000)},
            )
        kill_after_delay(
            rng.uniform(0, duration), partial(run_killable_workflow, name), kill_worker=index % 2
        )
        added_count = sum(task.task_id.startswith(f"{name}-") for task in store.ls())
        assert added_count == 3 or (
            added_count == 0 and not (marker_path.exists() and marker_path.read_text() == name)
        )
        assert not output_directory.exists() or verify_folder(output_directory).ok
        start_time = time.monotonic()
        run_workflow(name)
        duration = time.monotonic() - start_time
        source_snapshot = snapshot_directory(pool / name / f"{name}-0")
        assert snapshot_directory(output_directory / f"tasks/{name}-0") == source_snapshot
    expected_snapshot = {}
    for batch_directory in pool.iterdir():
        expected_snapshot |= snapshot_directory(batch_directory)
    for checked_store in store, mirror:
        assert snapshot_checkout(checked_store, output_directory) == expected_snapshot
        assert_store_valid(checked_store)
