"""Helpers that round-trip packages through a store and check the result."""

import subprocess

import pytest

from forgestore import ForgestoreError, check
from tests.helpers.common import snapshot_directory


def create_symlinks(directory, links):
    for path, target in links.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).symlink_to(target)
    return directory


def run_sha256sum_check(directory):
    arguments = ["sha256sum", "--check", "--strict", "--quiet", "SHA256SUMS"]
    process = subprocess.run(arguments, cwd=directory, capture_output=True)
    assert process.returncode == 0, process.stdout + process.stderr


def checkout_tasks(store):
    """Check out `main`, verify it with `sha256sum`, and return its tasks directory."""
    directory = store.path.parent / "out"
    store.checkout("main", directory)
    run_sha256sum_check(directory)
    return directory / "tasks"


def assert_round_trips(store, task):
    result = store.add(task)
    assert snapshot_directory(checkout_tasks(store) / task.name) == snapshot_directory(task)
    return result


def assert_rejected(store, *paths):
    """Assert that `add` and `check` reject `paths` and store nothing. Return the problems."""
    initial_state = store.log(), snapshot_directory(store.path / "packs")
    with pytest.raises(ForgestoreError) as exc_info:
        store.add(paths)
    assert (store.log(), snapshot_directory(store.path / "packs")) == initial_state
    check_result = check(paths)
    assert not check_result.ok
    assert check_result.problems == list(exc_info.value.problems)
    return check_result.problems
