"""Tests on real file systems that run out of space."""

import itertools
import os
import shutil

import pytest

from forgestore import ForgestoreError, Store, verify_folder
from tests.helpers.common import make_task, run_cli, snapshot_directory
from tests.invariants import scenarios
from tests.invariants.fault_runner import prepare_scenario, read_state, restore_initial_state
from tests.invariants.faults import mount_filesystem
from tests.invariants.task_factory import (
    IS_LONG_RUN,
    assert_store_valid,
    make_random_bytes,
    snapshot_checkout,
)


@pytest.fixture
def small_disk(tmp_path):
    directory = tmp_path / "disk"
    directory.mkdir()
    with mount_filesystem(directory, "-t", "tmpfs", "-o", "size=1m", "tmpfs"):
        yield directory


@pytest.fixture
def large_task(tmp_path):
    return make_task(tmp_path / "large", {"environment/data": make_random_bytes(0, 2 << 20)})


def test_add_to_full_disk_reports_error_and_preserves_store(tmp_path, small_disk, pool, large_task):
    store = Store.init(small_disk / "store")
    store.add(pool)
    source_snapshot = snapshot_directory(large_task)
    result = run_cli("--store", store.path, "add", large_task, status=1)
    assert "No space left on device" in result.stderr
    assert str(store.path) in result.stderr
    assert snapshot_directory(large_task) == source_snapshot
    assert snapshot_checkout(store, tmp_path / "out") == snapshot_directory(pool)
    assert store.add(make_task(tmp_path / "small")).added == 1
    assert_store_valid(store)


@pytest.mark.parametrize("target", ["out", "."], ids=["in a subdirectory", "at the mount point"])
def test_checkout_to_full_disk_preserves_previous_checkout(
    small_disk, store, pool, large_task, target
):
    store.add(pool)
    store.checkout("main", small_disk / target)
    previous_snapshot = snapshot_directory(small_disk)
    store.add(large_task)
    result = run_cli("--store", store.path, "checkout", "main", small_disk / target, status=1)
    assert "No space left on device" in result.stderr
    assert snapshot_directory(small_disk) == previous_snapshot
    assert verify_folder(small_disk / target).ok
    assert_store_valid(store)


def test_store_on_full_disk_is_readable(tmp_path, small_disk, pool):
    store = Store.init(small_disk / "store")
    store.add(pool)
    shutil.rmtree(store.path / "cache")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(2 << 20))
    assert snapshot_checkout(store, tmp_path / "out") == snapshot_directory(pool)
    assert_store_valid(store)


@pytest.mark.parametrize(
    "scenario", scenarios.SCENARIOS if IS_LONG_RUN else [scenarios.set_up_incremental_push]
)
@pytest.mark.usefixtures("deterministic_revisions")
def test_command_succeeds_on_retry_after_space_is_freed(tmp_path, scenario):
    (tmp_path / "disk").mkdir()
    with mount_filesystem(tmp_path / "disk", "-t", "tmpfs", "-o", "size=8m", "tmpfs") as directory:
        root, command, old_state, new_state = prepare_scenario(directory, scenario)
        for available_bytes in itertools.count(0, 4096):
            restore_initial_state(root)
            free_bytes = shutil.disk_usage(directory).free
            with (directory / "filler").open("wb") as filler:
                os.posix_fallocate(filler.fileno(), 0, free_bytes - available_bytes)
            try:
                command()
                break
            except ForgestoreError as error:
                assert "No space left on device" in str(error)
            finally:
                (directory / "filler").unlink()
            for actual_value, old_value, new_value in zip(
                read_state(root), old_state, new_state, strict=True
            ):
                assert actual_value in (old_value, new_value), available_bytes
            command()
            assert read_state(root) == new_state, available_bytes
        assert read_state(root) == new_state
