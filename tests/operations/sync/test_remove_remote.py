"""Tests that removing a remote never leaves a store without a source for its content."""

import shutil

import pytest

from forgestore import ForgestoreError, NotFoundError
from tests.helpers.common import snapshot_directory


def test_remote_rm_removes_only_the_name(store, remote):
    initial_snapshot = snapshot_directory(remote)
    assert store.remote_rm("origin") == str(remote)
    assert (store.remotes(), snapshot_directory(remote)) == ({}, initial_snapshot)
    assert (store.path / "config.toml").read_text().startswith("# Set keys")
    with pytest.raises(ForgestoreError, match="was pushed"):
        store.unpin("one")
    with pytest.raises(NotFoundError, match="no remote origin"):
        store.remote_rm("origin")


def test_remote_rm_is_rejected_until_evicted_content_is_fetched(store, remote, pool, tmp_path):
    store.gc(evict=True)
    with pytest.raises(ForgestoreError, match=r"still needed.* 3 tasks"):
        store.remote_rm("origin")
    store.pull("origin", everything=True)
    shutil.rmtree(remote)
    store.remote_rm("origin")
    store.checkout("all", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(pool)


def test_remote_rm_is_rejected_when_only_listings_are_fetched(clone):
    for task in clone.ls():
        clone.show(task.task_id)
    with pytest.raises(ForgestoreError, match="still needed"):
        clone.remote_rm("origin")


def test_remote_rm_succeeds_once_another_remote_has_the_content(store, clone, pool, tmp_path):
    clone.remote_add("mirror", tmp_path / "mirror")
    with pytest.raises(ForgestoreError, match="still needed"):
        clone.remote_rm("origin")
    store.push(tmp_path / "mirror")
    clone.remote_rm("origin")
    clone.checkout("all", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(pool)


def test_forced_remote_rm_leaves_valid_store_that_can_add_remote_again(clone, remote, tmp_path):
    clone.remote_rm("origin", force=True)
    assert clone.verify().ok
    clone.remote_add("origin", remote)
    assert clone.checkout("all", tmp_path / "out").tasks == 3
