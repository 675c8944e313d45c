"""Fixtures for podman and skopeo, the reference implementations for image tests."""

import os
import shutil
import tempfile
from functools import partial

import pytest

from tests.helpers.common import PROJECT_ROOT
from tests.helpers.container_tools import run_offline


@pytest.fixture
def skopeo():
    if not shutil.which("skopeo"):
        pytest.skip("skopeo is not installed")
    return partial(run_offline, "skopeo")


@pytest.fixture
def podman():
    """A podman runner with its own storage. podman rejects a long path for its run directory."""
    program = PROJECT_ROOT / "build/containers/bin/podman"
    if not program.exists():
        pytest.skip("`make containers` installs podman")
    with tempfile.TemporaryDirectory() as directory:
        path_options = [
            f"--{option}={directory}/{option}" for option in ("root", "runroot", "tmpdir")
        ]
        driver_options = (
            "--storage-driver=vfs",
            "--events-backend=none",
            "--cgroup-manager=cgroupfs",
        )
        path_variable = f"PATH={program.parent}:{os.environ['PATH']}"  # for conmon and crun
        yield partial(run_offline, "env", path_variable, program, *path_options, *driver_options)
