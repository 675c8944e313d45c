import pytest

from tests.operations.gate.support import add_image, write_task


@pytest.fixture
def add_task(docker, store, tmp_path, monkeypatch):
    """A function that adds a frozen task to the store, which the CLI uses by default."""
    monkeypatch.setenv("FORGESTORE_STORE", str(store.path))
    add_image(store)
    return lambda name, **task_options: store.add(
        write_task(tmp_path / "pool" / name, **task_options)
    )
