"""Helpers that create test pools, check stores and checkouts, and run functions in processes."""

import multiprocessing
import os
import random
from contextlib import contextmanager
from functools import partial

from tests.helpers.common import make_tar, make_task, run_git, snapshot_directory

IS_LONG_RUN = bool(os.environ.get("FORGESTORE_TEST_LONG"))
"""Whether to inject every fault and run races for longer, as `make faults` does."""

PROCESS_TIMEOUT_SECONDS = 600 if IS_LONG_RUN else 60
"""The time after which a process is considered hung."""


def make_random_bytes(seed, size):
    return random.Random(seed).randbytes(size)


def make_edge_case_pool(pool):
    """Write a small task, a task with a tar and a task with a large file to `pool`."""
    members = {f"src/{index}.py": make_random_bytes(index, 6000) for index in range(4)}
    make_task(pool / "small")
    make_task(pool / "tarred", {"environment/tree.tar": make_tar(members)})
    make_task(pool / "chunked", {"environment/data.bin": make_random_bytes("data", 7001) * 80})
    return pool


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def snapshot_checkout(store, output_directory, ref="main"):
    """Check out `ref` into `output_directory`, and return a snapshot of its tasks."""
    store.checkout(ref, output_directory)
    return snapshot_directory(output_directory / "tasks")


def assert_store_valid(store):
    """Assert that `store` passes `verify` and `git fsck --strict`."""
    problems = store.verify().problems
    assert not problems, problems
    run_git(store.path / "git", "fsck", "--strict")


@contextmanager
def start_processes(*jobs):
    """Run each function in its own process, and kill any that is still alive after the block."""
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def wait_for_exit_codes(processes, timeout=PROCESS_TIMEOUT_SECONDS):
    for process in processes:
        process.join(timeout)
    return [process.exitcode for process in processes]


def run_concurrently(*jobs):
    """Start `jobs` simultaneously, each in its own process, and return their exit codes."""
    barrier = multiprocessing.get_context("fork").Barrier(len(jobs))

    def run_after_barrier(job):
        barrier.wait(PROCESS_TIMEOUT_SECONDS)
        job()

    with start_processes(*[partial(run_after_barrier, job) for job in jobs]) as processes:
        return wait_for_exit_codes(processes)


def add_tasks_separately(store, pool, names):
    """Create a task for each of `names` in `pool`, and add each as its own revision."""
    for name in names:
        store.add(make_task(pool / name, {"tests/shared.bin": make_random_bytes("shared", 20_000)}))
