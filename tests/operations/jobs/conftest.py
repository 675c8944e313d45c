import os
import shutil

import pytest

from tests.operations.jobs.support import BuildHarness


@pytest.fixture
def harness(tmp_path, docker):
    return BuildHarness(tmp_path)


@pytest.fixture(params=["buildkit", "legacy"])
def builder(request, tmp_path, monkeypatch):
    """The Docker builder to test. `legacy` simulates a client without buildx."""
    if request.param == "legacy":
        script = tmp_path / "bin/docker"
        script.parent.mkdir()
        script.write_text(
            f'#!/bin/sh\n[ "$DOCKER_BUILDKIT" = 1 ] && exit 1\nexec {shutil.which("docker")} "$@"\n'
        )
        script.chmod(0o755)
        other_directories = (
            directory
            for directory in os.get_exec_path()
            if not shutil.which("docker", path=directory)
        )
        monkeypatch.setenv("PATH", os.pathsep.join([str(script.parent), *other_directories]))
    return request.param
