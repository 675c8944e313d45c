import pytest

from forgestore import Store


@pytest.fixture
def remote(store, pool, tmp_path):
    """The origin of `store`, with the pool and the benches `all` and `one` (only alpha)."""
    store.add(pool)
    store.pin("all")
    store.pin("one", ["alpha"])
    store.remote_add("origin", tmp_path / "remote")
    store.push()
    return tmp_path / "remote"


@pytest.fixture
def clone(remote, tmp_path):
    return Store.clone(remote, tmp_path / "clone")
