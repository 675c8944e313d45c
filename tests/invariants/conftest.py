"""Fixtures for the invariant tests."""

import os
import time
from functools import partial

import pytest

from forgestore.storage.history import refs
from tests.invariants.task_factory import make_edge_case_pool, run_concurrently


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    """Make `os.fsync` a no-op. The tests check only the order of the calls, not their effect."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def deterministic_revisions(monkeypatch):
    """Freeze the clock to make revision ids deterministic, and set the git lock timeout to 0."""
    monkeypatch.setattr(refs, "_LOCK_TIMEOUT_SECONDS", 0)
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)


@pytest.fixture
def edge_case_pool(tmp_path):
    return make_edge_case_pool(tmp_path / "varied")


def repeat_until_complete(marker_directory, marker_count, job):
    """Run `job` at least once, and repeat until `marker_directory` has `marker_count` entries."""
    job()
    while len(list(marker_directory.iterdir())) < marker_count:
        job()


def run_and_mark_complete(marker_directory, name, job):
    """Run `job`, then create the marker file `name`, even if the job failed."""
    try:
        job()
    finally:
        (marker_directory / name).touch()


@pytest.fixture
def concurrent_runner(tmp_path):
    """A function that runs `jobs` once while `background_jobs` repeat. All must succeed."""

    def run_jobs(jobs, background_jobs):
        marker_directory = tmp_path / "done"
        marker_directory.mkdir()
        single_runs = [
            partial(run_and_mark_complete, marker_directory, str(index), job)
            for index, job in enumerate(jobs)
        ]
        loops = [
            partial(repeat_until_complete, marker_directory, len(jobs), job)
            for job in background_jobs
        ]
        assert run_concurrently(*single_runs, *loops) == [0] * len(single_runs + loops)

    return run_jobs
