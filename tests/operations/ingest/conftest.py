import os

import pytest

from tests.operations.ingest.support import store_image


@pytest.fixture(autouse=True)
def _no_engine_or_fsync(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def app_image(store):
    """The id of the stored image app:1."""
    return store_image(store, "app", "app:1")


@pytest.fixture
def db_image(store):
    """The id of the stored image db:1."""
    return store_image(store, "db", "db:1")
