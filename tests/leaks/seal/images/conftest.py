import os
import shutil

import pytest

from tests.leaks.seal.images.support import SampleProject


@pytest.fixture(autouse=True)
def _disabled_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """The sample project. It is shared between tests, so they must not modify it."""
    return SampleProject(tmp_path_factory.mktemp("project"))


@pytest.fixture
def root(project, tmp_path):
    """A modifiable file system with a checkout in /repo whose branch `next` has the solution."""
    return shutil.copytree(project.root, tmp_path / "root")
