"""Test that a seal interrupted at any write leaves a usable checkout, and a rerun completes it."""

import errno
import itertools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from forgestore import ForgestoreError
from forgestore.fs import atomic
from forgestore.git.discovery import SEAL_POINTER_BACKUP, SEAL_TEMP_PREFIX
from tests.helpers.common import snapshot_directory
from tests.leaks.seal.cases import build_case, find_leaks, find_regressions, get_seal_mode
from tests.leaks.seal.repository_builder import run_git
from tests.leaks.seal.support import assert_case_seals, build_or_skip_case, seal_in_place

NOBODY_UID = 65534
EXIT_KILLED = 3
EXIT_FAILED = 4
EXIT_SUCCESS = 5
EXIT_CRASHED = 6
STAGING_WRITE_COUNT = 55  # these only touch the staged `.git`, so one kill covers them all
WRITE_EVENTS = {
    "os.mkdir",
    "os.rename",
    "os.remove",
    "os.rmdir",
    "os.chmod",
    "os.chown",
    "os.utime",
}


def run_in_child_process(job):
    if not (child_pid := os.fork()):
        status = EXIT_CRASHED
        try:
            job()
            status = EXIT_SUCCESS
        except ForgestoreError:
            status = EXIT_FAILED
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


def run_interrupted_seal(directory, write_index, expected_status):
    """Seal with a failure or a kill at the write `write_index`, and return the exit status."""
    write_counter = itertools.count()
    mode = get_seal_mode(directory)

    def intercept_write(event, arguments):
        is_write = event in WRITE_EVENTS or (
            event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        if is_write and next(write_counter) == write_index:
            if expected_status == EXIT_KILLED:
                os._exit(EXIT_KILLED)
            raise OSError(errno.ENOSPC, "No space left on device")

    def run_seal():
        sys.addaudithook(intercept_write)
        seal_in_place(directory, mode)
        if next(write_counter) > write_index:
            raise ForgestoreError("the seal completed despite the injected failure")

    return run_in_child_process(run_seal)


@pytest.mark.parametrize(
    ("name", "can_swap", "expected_status", "step"),
    [
        ("alternates", True, EXIT_FAILED, 3),
        ("worktree-at-fix", True, EXIT_KILLED, 3),
        ("alternates-chained", True, EXIT_KILLED, 5),
        ("past-in-parent", True, EXIT_KILLED, 7),
        ("packed-refs", False, EXIT_KILLED, 3),
        ("separate-git-dir", False, EXIT_KILLED, 3),
        ("submodule", False, EXIT_FAILED, 23),
        ("reftable", False, EXIT_KILLED, 7),
    ],
)
def test_interrupted_seal_is_safe_and_resumable(
    tmp_path, monkeypatch, name, can_swap, expected_status, step
):
    directory = build_or_skip_case(tmp_path / "case", name, monkeypatch)
    backup = tmp_path / "backup"
    monkeypatch.setattr(atomic, "fsync_path", lambda path: None)  # no power loss is simulated
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if not can_swap:
        monkeypatch.setattr(atomic, "swap_directories", lambda *_: False)
    shutil.copytree(directory, backup, symlinks=True)
    mode = get_seal_mode(directory)
    checked_states = [snapshot_visible_files(directory)]
    seal_in_place(directory, mode)
    assert (find_leaks(directory), find_regressions(directory)) == ([], [])
    sealed_snapshot = snapshot_directory(directory)
    first_index = 0 if expected_status == EXIT_FAILED else STAGING_WRITE_COUNT
    for write_index in itertools.count(first_index, step):
        shutil.rmtree(directory)
        shutil.copytree(backup, directory, symlinks=True)
        status = run_interrupted_seal(directory, write_index, expected_status)
        if status == EXIT_SUCCESS:
            break
        assert status == expected_status, write_index
        is_renamed = name == "separate-git-dir" and not (directory / "repo/.git").exists()
        if not is_renamed and (state := snapshot_visible_files(directory)) not in checked_states:
            checked_states.append(state)
            run_git(directory / "repo", "log -p")
            regressions = [
                regression
                for regression in find_regressions(directory)
                if SEAL_TEMP_PREFIX not in regression
            ]
            assert regressions == [], write_index
        seal_in_place(directory, mode)
        assert snapshot_directory(directory) == sealed_snapshot, write_index
    assert write_index > 40


def snapshot_visible_files(directory):
    """Return a snapshot of the files that git reads, so that each state is checked only once."""
    return {
        name: content
        for name, content in snapshot_directory(directory).items()
        if SEAL_TEMP_PREFIX not in name
    }


@pytest.mark.parametrize("name", ["new-workdir", "symlinked-git", "symlinked-parts", "lfs"])
def test_git_dir_contents_are_replaced_if_exchange_is_unsupported(tmp_path, monkeypatch, name):
    monkeypatch.setattr(atomic, "swap_directories", lambda *_: False)
    assert_case_seals(build_or_skip_case(tmp_path, name, monkeypatch))


def test_renamed_gitfile_is_recovered(tmp_path, monkeypatch):
    repo = build_or_skip_case(tmp_path, "separate-git-dir", monkeypatch) / "repo"
    (repo / ".git").rename(repo / SEAL_POINTER_BACKUP)
    assert_case_seals(tmp_path)


@pytest.fixture
def shared_directory():
    """A directory that other users can access, unlike pytest's temporary directories."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory).resolve()


def test_non_root_user_seals_own_read_only_directories(shared_directory, tmp_path):
    seal_in_place(build_case(tmp_path, "alternates"))  # import modules before dropping privileges
    paths = [build_case(shared_directory, "alternates"), *shared_directory.rglob("*")]
    uid = os.geteuid() or NOBODY_UID
    for path in paths:
        os.chown(path, uid, -1)
        if path.is_dir() and "objects" in path.parts:
            path.chmod(0o555)

    def seal_as_user():
        os.setuid(uid)
        seal_in_place(shared_directory)

    assert run_in_child_process(seal_as_user) == EXIT_SUCCESS
    assert (find_leaks(shared_directory), find_regressions(shared_directory)) == ([], [])
    assert {path.stat().st_uid for path in shared_directory.rglob("*")} == {uid}
