"""Test the conditions under which a child process is forked."""

import pytest

from tests.helpers.workers import run_script

COUNT_FORKS = """
from forgestore.base.concurrency.fork_map import map_in_forks

forks = []
os.register_at_fork(before=lambda: forks.append(1))
assert sorted(filter(None, process_pool.map_in_processes(abs, [-1, -2], 2))) == [(0, 1), (1, 2)]
assert sum(map_in_forks(sum, range(10), 1)) == 45
print(len(forks))
"""
SAFE_SETUPS = {
    "default": "",
    "spawn start method": "import multiprocessing; multiprocessing.set_start_method('spawn')",
}
UNSAFE_SETUPS = {
    "Python thread": "import threading, time\n"
    "threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
    "native thread": "import ctypes\n"
    "libc = ctypes.CDLL(None)\n"
    "assert not libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)",
    "SIGCHLD ignored": "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
}


@pytest.mark.parametrize("setup", SAFE_SETUPS)
def test_single_threaded_process_forks(tmp_path, setup):
    assert run_script(tmp_path, SAFE_SETUPS[setup] + COUNT_FORKS) == "3\n"


@pytest.mark.parametrize("setup", UNSAFE_SETUPS)
def test_fork_unsafe_process_returns_same_results_without_forking(tmp_path, setup):
    assert run_script(tmp_path, UNSAFE_SETUPS[setup] + COUNT_FORKS) == "0\n"
