"""Intercept the system calls that modify the file system, and inject faults into them."""

import errno
import itertools
import os
import subprocess
from contextlib import contextmanager

import pytest

from forgestore import ForgestoreError
from forgestore.fs import atomic
from tests.invariants.task_factory import start_processes, wait_for_exit_codes

_WRITE_CALLS = "write fsync replace rename link symlink unlink mkdir rmdir chmod open".split()  # noqa: SIM905
_CRASH_EXIT_CODE = 77


@contextmanager
def intercept_writes(before_call):
    """Call `before_call` with the name and arguments of each call that modifies the file system."""

    def wrap_call(name, original):
        def call_with_hook(*arguments, **options):
            if name != "open" or arguments[1] & os.O_CREAT:
                before_call(name, arguments)
            return original(*arguments, **options)

        return call_with_hook

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in _WRITE_CALLS:
            monkeypatch.setattr(os, name, wrap_call(name, getattr(os, name)))
        monkeypatch.setattr(
            atomic, "swap_directories", wrap_call("exchange", atomic.swap_directories)
        )
        yield


@contextmanager
def mount_filesystem(mount_point, *arguments):
    """Mount a file system at `mount_point` for the block, or skip the test if that fails."""
    result = subprocess.run(["mount", *arguments, mount_point], capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"mount failed: {result.stderr.strip()}")
    try:
        yield mount_point
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=True)


def inject_enospc(command, call_index):
    """Fail call `call_index` with ENOSPC. Return whether it was reached and the command failed."""
    call_counter = itertools.count()

    def fail_call(name, arguments):
        if next(call_counter) == call_index:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    try:
        with intercept_writes(fail_call):
            command()
    except ForgestoreError as error:
        assert os.strerror(errno.ENOSPC) in str(error)
        return True, True
    return next(call_counter) > call_index, False


def inject_crash(command, call_index):
    """Run `command` in a process that exits at call `call_index`, after half of any write.

    Return whether the call was reached, and whether the command failed.
    """
    call_counter = itertools.count()
    original_write = os.write

    def exit_at_call(name, arguments):
        if next(call_counter) == call_index:
            if name == "write":
                original_write(arguments[0], arguments[1][: len(arguments[1]) // 2])
            os._exit(_CRASH_EXIT_CODE)

    def run_child():
        with intercept_writes(exit_at_call):
            command()

    with start_processes(run_child) as processes:
        [exit_code] = wait_for_exit_codes(processes)
    assert exit_code in (0, _CRASH_EXIT_CODE)
    return exit_code == _CRASH_EXIT_CODE, exit_code == _CRASH_EXIT_CODE
