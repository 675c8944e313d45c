"""Start child processes, by forking or by spawning a new interpreter.

A child is forked whenever that is safe, because a fork takes about 1 ms, and a new interpreter
takes about 200 ms to import forgestore. The start method of `multiprocessing` is not used:
`spawn` and `forkserver` import the user's script again, and `fork` ignores native threads.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

_THREAD_EXIT_CHECKS = 4
_THREAD_EXIT_DELAY_SECONDS = 0.0005


def can_fork() -> bool:
    """Return whether this process has exactly one thread, and can wait for its children.

    A forked child would deadlock on any lock that another thread holds. Native threads count too,
    such as those of the S3 client, which `threading` does not list.
    """
    if sys.platform != "linux" or threading.active_count() > 1:
        return False
    if signal.getsignal(signal.SIGCHLD) != signal.SIG_DFL:  # a handler could reap the child
        return False
    return _has_one_kernel_thread()


def _has_one_kernel_thread() -> bool:
    for _ in range(_THREAD_EXIT_CHECKS):
        try:
            if len(os.listdir("/proc/self/task")) == 1:
                return True
        except OSError:
            return False
        time.sleep(_THREAD_EXIT_DELAY_SECONDS)  # the kernel lists a joined thread a little longer
    return False


def fork_child(function: Callable[[], object], exit_stack: ExitStack) -> None:
    """Call `function` in a forked child, which `exit_stack` kills. Check `can_fork` first."""
    pid = os.fork()
    if pid == 0:
        try:
            function()
        finally:
            os._exit(0)
    exit_stack.callback(os.waitpid, pid, 0)
    exit_stack.callback(os.kill, pid, signal.SIGKILL)


def spawn_child(
    function: Callable[..., object], descriptors: Sequence[int], exit_stack: ExitStack
) -> None:
    """Call `function(*descriptors)` in a new interpreter, which `exit_stack` kills.

    `function` must be defined at the top level of a module.
    """
    import subprocess

    code = (
        "import sys; sys.path[:] = sys.argv[1:]; "
        f"from {function.__module__} import {function.__name__} as main; main(*{list(descriptors)})"
    )
    process = subprocess.Popen([sys.executable, "-c", code, *sys.path], pass_fds=descriptors)
    exit_stack.enter_context(process)
    exit_stack.callback(process.kill)
