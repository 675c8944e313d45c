"""Test that unreadable files and exceeded limits are rejected with their paths."""

import os
import socket
import stat
import subprocess
import sys

import pytest

from forgestore import ForgestoreError, Store
from forgestore.storage.content.writer import ContentWriter
from forgestore.task import listing, scanner
from tests.helpers.common import make_task, snapshot_directory
from tests.task.support import assert_rejected, assert_round_trips, checkout_tasks

ADD_WITHOUT_PRIVILEGE = """
import sys, forgestore
try:
    forgestore.Store(sys.argv[1]).add(sys.argv[2])
except forgestore.ForgestoreError as error:
    print(*error.problems, sep="\\n")
"""


def make_socket(name):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name)


def make_device(name):
    try:
        os.mknod(name, stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    except PermissionError:
        pytest.skip("making a device needs root")


@pytest.mark.parametrize("name", ["special", "task.toml", "SHA256SUMS"])
@pytest.mark.parametrize(
    ("create_file", "file_type"),
    [(os.mkfifo, "FIFO"), (make_socket, "socket"), (make_device, "device")],
)
def test_special_file_is_rejected(store, tmp_path, monkeypatch, create_file, file_type, name):
    task = make_task(tmp_path / "task", {name: None})
    monkeypatch.chdir(task)  # a socket's path must be short
    create_file(name)
    assert list(map(str, assert_rejected(store, task))) == [f"{task / name}: is a {file_type}"]


def test_all_unreadable_paths_are_reported(store, pool):
    (pool / "closed").mkdir()
    unreadable_paths = [pool / "closed", pool / "alpha/instruction.md", pool / "beta/tests"]
    for path in unreadable_paths:
        path.chmod(0)
    # Without capabilities, root is subject to file modes but can still run this interpreter.
    drop_privileges = [] if os.geteuid() else ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    arguments = [*drop_privileges, sys.executable, "-c", ADD_WITHOUT_PRIVILEGE, store.path, pool]
    output = subprocess.check_output(arguments, text=True)
    for path in unreadable_paths:
        path.chmod(0o700)
    assert output.splitlines() == [
        f"{path}: cannot be read: Permission denied" for path in unreadable_paths
    ]
    assert store.log() == []


def rewrite_file(file):
    file.write_bytes(b"y" * file.stat().st_size)
    os.utime(file, (1, 1))  # simulate a different clock tick


def make_replacer(create_file):
    def replace_file(file):
        file.unlink()
        create_file(file)

    return replace_file


CHANGES = {
    "rewritten": rewrite_file,
    "grown": lambda file: os.truncate(file, 2 << 20),
    "truncated": lambda file: os.truncate(file, 5),
    "removed": os.unlink,
    "now a FIFO": make_replacer(os.mkfifo),
    "now a directory": make_replacer(os.mkdir),
    "now a link": make_replacer(lambda file: file.symlink_to("instruction.md")),
}


def inject_change(monkeypatch, method, change):
    """Call `change` once, just before the first call of the writer's `method`."""
    original_method = getattr(ContentWriter, method)
    pending_changes = [change]

    def change_and_call(*arguments):
        while pending_changes:
            pending_changes.pop()()
        return original_method(*arguments)

    monkeypatch.setattr(ContentWriter, method, change_and_call)


@pytest.mark.parametrize("file_size", [100, 1 << 20])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_file_changed_between_scan_and_read_is_rejected(
    store, tmp_path, monkeypatch, change, file_size
):
    task = make_task(tmp_path / "task", {"z-last": b"x" * file_size})
    inject_change(monkeypatch, "put", lambda: change(task / "z-last"))
    with pytest.raises(ForgestoreError) as exc_info:
        store.add(task)
    assert [problem.path for problem in exc_info.value.problems] == [str(task / "z-last")]
    assert store.log() == []


@pytest.mark.parametrize("change", ["rewritten", "grown", "truncated"])
def test_file_changed_while_open_is_rejected(store, tmp_path, monkeypatch, change):
    task = make_task(tmp_path / "task", {"large": b"x" * (1 << 20)})
    inject_change(monkeypatch, "put_stream", lambda: CHANGES[change](task / "large"))
    with pytest.raises(ForgestoreError, match="large: changed while it was read"):
        store.add(task)


def test_ignore_file_deleted_after_read_does_not_block_other_tasks(store, pool, monkeypatch):
    make_task(pool / "alpha", {".gitignore": "*.log\n"})
    (pool / "alpha/large").write_bytes(bytes(1 << 20))  # read after .gitignore
    inject_change(monkeypatch, "put_stream", (pool / "alpha/.gitignore").unlink)
    store.add(pool, skip_invalid=True)
    assert {"beta", "gamma"} <= {task.task_id for task in store.ls()}


def test_directory_depth_limit_is_enforced(store, tmp_path):
    deepest_path = "d/" * listing.MAX_DIRECTORY_DEPTH
    task = make_task(tmp_path / "task", {deepest_path + "file": "deep"})
    assert_round_trips(store, task)
    (task / deepest_path / "more").mkdir()
    (problem,) = assert_rejected(store, task)
    assert problem.path == str(task / deepest_path / "more")
    assert f"limit of {listing.MAX_DIRECTORY_DEPTH}" in problem.reason


def test_path_near_system_length_limit_round_trips(store, tmp_path):
    available_length = 4000 - len(str(tmp_path))
    assert_round_trips(
        store,
        make_task(tmp_path / "task", {("d" * 99 + "/") * (available_length // 100) + "f": ""}),
    )


@pytest.mark.parametrize(
    ("module", "limit_name", "value"),
    [(scanner, "MAX_ENTRIES", 8), (listing, "MAX_LISTING_BYTES", 1000)],
)
def test_package_with_too_many_files_is_rejected_with_limit(
    store, tmp_path, monkeypatch, module, limit_name, value
):
    monkeypatch.setattr(module, limit_name, value)
    assert store.add(make_task(tmp_path / "task")).added == 1
    task = make_task(tmp_path / "task", {f"file{index}": "" for index in range(30)})
    (problem,) = assert_rejected(store, task)
    assert problem.path == str(task)
    assert "limit" in problem.reason


def test_store_inside_package_is_excluded(tmp_path):
    task = make_task(tmp_path / "task")
    expected = snapshot_directory(task)
    inner_store = Store.init(task / ".forgestore")
    assert [note.path for note in inner_store.add(task).notes] == [str(inner_store.path)]
    assert snapshot_directory(checkout_tasks(inner_store) / "task") == expected
