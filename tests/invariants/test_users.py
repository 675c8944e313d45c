"""Tests for non-root users with a read-only store or a group-shared store."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path

import pytest

from forgestore import Store
from forgestore_cli.main import forgestore
from tests.helpers.common import make_task, snapshot_directory
from tests.invariants import commands, scenarios
from tests.invariants.commands import (
    OUTPUT_COMMANDS,
    READ_COMMANDS,
    WRITE_COMMANDS,
    assert_command_succeeds,
    run_command,
)
from tests.invariants.faults import mount_filesystem
from tests.invariants.task_factory import assert_store_valid, run_concurrently, snapshot_checkout

FIRST_UID = 60001
SECOND_UID = 60002
SHARED_GID = 60000


def iter_command_names(group, prefix=""):
    for name, command in group.commands.items():
        is_group = hasattr(command, "commands")
        yield from iter_command_names(command, f"{name} ") if is_group else [prefix + name]


def test_every_write_command_has_fault_scenario():
    covered_commands = {*scenarios.SCENARIOS.values(), *READ_COMMANDS, *commands.SERVICE_COMMANDS}
    assert set(iter_command_names(forgestore)) == covered_commands, (
        "a command that writes needs a scenario"
    )


@pytest.fixture
def working_directory():
    """A working directory that other users can access, unlike pytest's `tmp_path`."""
    with tempfile.TemporaryDirectory() as temp_directory, chdir(temp_directory):
        Path(temp_directory).chmod(0o777)
        yield Path(temp_directory)


def run_as_user(uid, job, umask=0o022):
    def switch_user_and_run():
        if os.geteuid() == 0:
            os.setgroups([SHARED_GID])
            os.setgid(uid)
            os.setuid(uid)
        os.umask(umask)
        job()

    assert run_concurrently(switch_user_and_run) == [0]


def run_read_commands(directory):
    """Run every command that does not modify the store, and return its output and output files."""
    results = {
        name: run_command(name, arguments)
        for name, arguments in (READ_COMMANDS | OUTPUT_COMMANDS).items()
    }
    command_results = {name: result.exit_code for name, result in results.items()}
    # The output of `status` includes cache sizes.
    command_results |= {name: results[name].output for name in READ_COMMANDS.keys() - {"status"}}
    output_files = snapshot_directory(directory / "output")
    for path in (directory / "output").iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    return (
        command_results,
        output_files.keys(),
        {path: output_files[path] for path in output_files if "report" not in path},
    )


@pytest.fixture(scope="module")
def _imported_modules(tmp_path_factory):
    """Import every module that the commands need, since another user may lack read access."""
    directory = tmp_path_factory.mktemp("loading")
    with chdir(directory):
        commands.populate_store(directory)
        run_read_commands(directory)
        for name, arguments in WRITE_COMMANDS.items():
            assert_command_succeeds(name, arguments)


@pytest.mark.parametrize(
    ("restriction", "has_cache", "expected_message"),
    [
        ("modes", False, "is read-only for this user"),
        ("mount", True, "is on a read-only file system"),
    ],
)
def test_read_only_store_allows_reads_and_rejects_writes(
    _imported_modules, working_directory, restriction, has_cache, expected_message
):
    commands.populate_store(working_directory)
    expected_results = run_read_commands(working_directory)
    store_path = working_directory / "store"
    if not has_cache:
        shutil.rmtree(store_path / "cache")
    subprocess.run(["chmod", "-R", "a+rwX", working_directory], check=True)

    def check_commands():
        assert run_read_commands(working_directory) == expected_results
        assert_command_succeeds("push", "output/remote")
        clone = Store.clone("output/remote", "output/clone")
        clone_snapshot = snapshot_checkout(clone, working_directory / "a")
        assert clone_snapshot == snapshot_checkout(Store(store_path), working_directory / "b")
        for name, arguments in WRITE_COMMANDS.items():
            result = run_command(name, arguments)
            assert result.exit_code == 1, name
            assert f"{store_path} {expected_message}" in result.output, name

    with ExitStack() as exit_stack:
        if restriction == "mount":
            exit_stack.enter_context(mount_filesystem(store_path, "--bind", "-o", "ro", store_path))
        else:
            subprocess.run(["chmod", "-R", "a-w", store_path], check=True)
        run_as_user(FIRST_UID, check_commands)


@pytest.mark.parametrize("umask", [0o077], ids=oct)
def test_two_users_in_one_group_share_store_and_remote(_imported_modules, working_directory, umask):
    if os.geteuid():
        pytest.skip("only root can act as two users")
    for name in ("store", "remote"):
        (working_directory / name).mkdir()
        os.chown(working_directory / name, 0, SHARED_GID)
        (working_directory / name).chmod(0o2770)

    def create_store():
        commands.populate_store(working_directory)
        subprocess.run("chmod -R a+rwX varied more output *.*", shell=True, check=True)

    def run_all_commands():
        run_read_commands(working_directory)
        for name, arguments in [*WRITE_COMMANDS.items(), ("push", "")]:
            assert_command_succeeds(name, arguments)

    def write_and_verify():
        store = Store("store")
        store.add(make_task(working_directory / "last"))
        store.push()
        store.gc(evict=True)
        assert len(snapshot_checkout(store, working_directory / "out")) > 40
        assert_store_valid(store)

    for uid, job in (
        (FIRST_UID, create_store),
        (SECOND_UID, run_all_commands),
        (FIRST_UID, write_and_verify),
    ):
        run_as_user(uid, job, umask)


def test_store_created_in_setgid_directory_respects_umask(working_directory, pool):
    working_directory.chmod(0o2777)
    previous_umask = os.umask(0o077)
    try:
        Store.init("store").add(pool)
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o077 for path in working_directory.rglob("*")} == {0}
