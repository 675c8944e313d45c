import os

import pytest

from tests.formats.taskforge import TaskforgeBuilder


@pytest.fixture(autouse=True)
def _disabled_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def pool_builder(tmp_path):
    return TaskforgeBuilder(tmp_path / "forge")
