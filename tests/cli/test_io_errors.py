"""Tests that commands report I/O errors with a message and leave no partial output."""

import subprocess

import pytest

from forgestore import DamageError, ForgestoreError, Store
from tests.helpers.common import build_command_line, run_cli, snapshot_directory


@pytest.mark.parametrize("command", ["ls --json", "cat alpha task.toml", "runs trace night alpha"])
def test_output_to_full_device_reports_error(store, pool, tmp_path, command):
    store.add(pool)
    (tmp_path / "trace").write_text("short")
    (tmp_path / "night.json").write_text('{"task_id": "alpha", "reward": 1, "trace": "trace"}')
    store.runs_add(tmp_path / "night.json")
    with open("/dev/full", "w") as full_device:
        argv = build_command_line("--store", store.path, *command.split())
        result = subprocess.run(argv, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr == "error: the output cannot be written: No space left on device\n"


def test_checkout_into_symlink_loop_reports_error(store, pool, tmp_path):
    store.add(pool)
    (tmp_path / "loop").symlink_to("loop")
    result = run_cli("--store", store.path, "checkout", "main", tmp_path / "loop", status=1)
    assert "loop" in result.stderr


def test_checkout_preserves_lost_and_found_directory(store, pool, tmp_path):
    store.add(pool)
    (tmp_path / "out/lost+found").mkdir(parents=True)
    (tmp_path / "out/lost+found/mine").write_text("kept")
    store.checkout("main", tmp_path / "out")
    assert (tmp_path / "out/lost+found/mine").read_text() == "kept"
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(pool)


def test_failed_clone_leaves_no_store(store, pool, tmp_path):
    store.add(pool)
    store.push(tmp_path / "remote")
    next((tmp_path / "remote/history").iterdir()).write_bytes(b"cut")
    with pytest.raises(DamageError):
        Store.clone(tmp_path / "remote", tmp_path / "clone")
    assert not (tmp_path / "clone").exists()


def test_retire_rejects_filter_on_field_that_no_task_has(store, pool):
    store.add(pool)
    with pytest.raises(ForgestoreError, match="no task has the key campaign"):
        store.retire(where="campaign!=keep", note="tidy up")
