"""Start real servers on loopback."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.helpers.common import PROJECT_ROOT


def require_program(name):
    """Return the path of the program `name`, or skip the test if it is not installed."""
    path = shutil.which(
        name, path=f"{PROJECT_ROOT}/build/servers/bin{os.pathsep}{os.environ['PATH']}"
    )
    if path is None:
        pytest.skip(f"{name} is not installed; `make servers` installs most servers")
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def run_server(command, port, log_path, **options):
    """Run a server for the duration of the block, which starts once `port` is open."""
    with log_path.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        deadline = time.monotonic() + 90
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.05)
        yield process
    finally:
        process.kill()
        process.wait()
