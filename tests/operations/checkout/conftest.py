import pytest


@pytest.fixture
def output_directory(store, pool, tmp_path):
    """The destination for `v1`, a bench in which alpha has a symlink and an empty directory."""
    (pool / "alpha" / "link").symlink_to("instruction.md")
    (pool / "alpha" / "empty").mkdir()
    store.add(pool)
    store.pin("v1")
    return tmp_path / "parent" / "out"
