"""Tests that content is fetched from any of the store's remotes."""

from forgestore import Store, checkout_from
from tests.helpers.common import snapshot_directory


def test_remote_pulled_by_url_supplies_checkout(store, pool, tmp_path):
    store.add(pool)
    store.push(tmp_path / "first")
    other_store = Store.init(tmp_path / "other")
    other_store.pull(tmp_path / "first")
    other_store.checkout("main", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(pool)


def test_fresh_clone_pushes_all_content_to_second_remote(store, pool, tmp_path):
    store.add(pool)
    store.push(tmp_path / "first")
    Store.clone(tmp_path / "first", tmp_path / "other").push(tmp_path / "second")
    checkout_from(tmp_path / "second", "main", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(pool)


def test_fetch_falls_back_from_corrupt_remote_to_valid_remote(store, pool, tmp_path):
    store.add(pool)
    store.push(tmp_path / "first")
    store.push(tmp_path / "mirror")
    other_store = Store.clone(tmp_path / "first", tmp_path / "other")
    other_store.remote_add("mirror", tmp_path / "mirror")
    next((tmp_path / "first/heads").iterdir()).write_bytes(b"cut")
    other_store.checkout("main", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(pool)
