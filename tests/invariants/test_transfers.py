"""Tests that only missing content is transferred, including after an interruption."""

import os
from pathlib import Path

import pytest

from forgestore import Store, checkout_from
from forgestore.storage.backend import LocalBackend
from tests.helpers.common import make_tar, make_task, snapshot_directory
from tests.invariants.faults import intercept_writes
from tests.invariants.task_factory import (
    list_files,
    make_random_bytes,
    snapshot_checkout,
    start_processes,
    wait_for_exit_codes,
)

PACK_SIZE = 100_000


@pytest.fixture(params=["plain", "tarred"])
def distinct_pool(request, tmp_path, store):
    """A pool of 40 tasks that share no significant content, already added to the store."""
    for index in range(40):
        data = make_random_bytes(index, 70_000)
        data = make_tar({"member": data}) if request.param == "tarred" else data
        make_task(tmp_path / f"wide/task-{index:02}", {"environment/data": data})
    store.add(tmp_path / "wide")
    return tmp_path / "wide"


@pytest.fixture
def read_sizes(tmp_path, monkeypatch):
    """A list that records the size of each read from the remote."""
    sizes = []
    original_read = LocalBackend.read_range

    def record_read(backend, *arguments):
        data = original_read(backend, *arguments)
        if backend.root == tmp_path / "remote":
            sizes.append(len(data))
        return data

    monkeypatch.setattr(LocalBackend, "read_range", record_read)
    return sizes


def get_directory_size(directory):
    return sum(path.stat().st_size for path in list_files(directory))


def kill_at_directory_size(directory, threshold_bytes, command):
    """Run `command` in a process that exits once `directory` exceeds `threshold_bytes`."""

    def exit_if_over_threshold(name, arguments):
        if (
            name == "replace"
            and Path(arguments[1]).parent == directory
            and get_directory_size(directory) > threshold_bytes
        ):
            os._exit(9)

    def run_child():
        with intercept_writes(exit_if_over_threshold):
            command()

    with start_processes(run_child) as processes:
        assert wait_for_exit_codes(processes) == [9]


def test_interrupted_push_resumes(tmp_path, store, distinct_pool, monkeypatch):
    monkeypatch.setattr(LocalBackend, "pack_size", PACK_SIZE)
    remote = tmp_path / "remote"
    total_bytes = get_directory_size(store.path / "packs")
    kill_at_directory_size(remote / "packs", 0.7 * total_bytes, lambda: store.push(remote))
    assert 0 < store.push(remote).bytes < 0.4 * total_bytes
    assert store.push(remote).bytes == 0
    clone = Store.clone(remote, tmp_path / "clone")
    assert snapshot_checkout(clone, tmp_path / "out") == snapshot_directory(distinct_pool)


@pytest.mark.parametrize("command", ["pull", "checkout"])
def test_interrupted_fetch_resumes(
    tmp_path, store, distinct_pool, read_sizes, monkeypatch, command
):
    monkeypatch.setattr(LocalBackend, "pack_size", PACK_SIZE)
    total_bytes = store.push(tmp_path / "remote").bytes
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone")

    def fetch_content():
        if command == "pull":
            clone.pull(everything=True)
        else:
            clone.checkout("main", output_directory)

    output_directory = tmp_path / "out"
    kill_at_directory_size(clone.path / "packs", 0.7 * total_bytes, fetch_content)
    read_sizes.clear()
    fetch_content()
    assert 0 < sum(read_sizes) < 0.45 * total_bytes
    read_sizes.clear()
    assert snapshot_checkout(clone, tmp_path / "again") == snapshot_directory(distinct_pool)
    assert read_sizes == []


def test_partial_checkout_reads_small_fraction_of_remote(
    tmp_path, store, distinct_pool, read_sizes
):
    store.push(tmp_path / "remote")
    read_sizes.clear()
    checkout_from(tmp_path / "remote", "main", tmp_path / "out", tasks=["task-07", "task-30"])
    assert 2 * 70_000 < sum(read_sizes) < 0.1 * get_directory_size(tmp_path / "remote")
    expected = snapshot_directory(distinct_pool / "task-30")
    assert snapshot_directory(tmp_path / "out/tasks/task-30") == expected


@pytest.mark.parametrize("map_state", ["valid", "missing", "corrupt"])
def test_checkout_of_one_task_after_many_pushes_reads_few_indexes(
    tmp_path, store, read_sizes, map_state
):
    for index in range(45):
        files = {"data": make_tar({"x": make_random_bytes(index, 20_000)})}
        store.add(make_task(tmp_path / f"pool/task-{index}", files))
        store.push(tmp_path / "remote")
    for path in (tmp_path / "remote/packs").glob("*.map"):
        if map_state == "missing":
            path.unlink()
        elif map_state == "corrupt":
            path.write_bytes(b"\x80")
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone")
    for task_id in ("task-7", "task-38", "task-44"):
        read_sizes.clear()
        clone.checkout("main", tmp_path / task_id, tasks=task_id)
        expected = snapshot_directory(tmp_path / "pool" / task_id)
        assert snapshot_directory(tmp_path / task_id / "tasks" / task_id) == expected
        assert len(read_sizes) < 15 or map_state != "valid"
