"""Tests of remotes whose files have the expected names and sizes, but are corrupt."""

import shutil

import pytest

from forgestore import DamageError, ForgestoreError, Store
from forgestore.base import retry
from tests.helpers.common import make_tar, make_task, snapshot_directory
from tests.invariants.task_factory import make_random_bytes, snapshot_checkout


def flip_bit(remote, suffix, offset):
    path = max(remote.glob(f"packs/*{suffix}"), key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(("suffix", "offset"), [(".pack", 100), (".pack", -5), (".idx", 100)])
def test_push_with_verify_repairs_same_size_corruption(
    store, remote, pool, tmp_path, suffix, offset
):
    make_task(
        pool / "big", {"environment/tree.tar": make_tar({"own": make_random_bytes(1, 300_000)})}
    )
    store.add(pool)
    store.push()
    store.gc()  # so that its packs differ from the remote's
    assert store.push(verify=True).bytes == 0
    flip_bit(remote, suffix, offset)
    assert store.push().bytes == 0
    assert store.push(verify=True).bytes > 0
    clone = Store.clone(remote, tmp_path / "new")
    assert snapshot_checkout(clone, tmp_path / "out") == snapshot_directory(pool)


def test_push_with_verify_reports_pack_that_it_cannot_repair(clone, remote):
    flip_bit(remote, ".pack", 100)
    initial_snapshot = snapshot_directory(remote)
    with pytest.raises(DamageError, match=r"cannot repair\n.*\.pack"):
        clone.push(verify=True)
    assert snapshot_directory(remote) == initial_snapshot


def test_evict_does_not_trust_cached_remote_index(store, remote, pool, tmp_path):
    flip_bit(remote, ".idx", 100)
    assert store.gc(evict=True).spared == 3
    shutil.rmtree(store.path / "cache")
    assert snapshot_checkout(store, tmp_path / "out") == snapshot_directory(pool)


def test_evict_rejects_store_as_remote(store, remote, pool, tmp_path):
    with pytest.raises(ForgestoreError, match="is a store"):
        store.remote_add("itself", store.path)
    store.config("remotes.origin", str(store.path))
    with pytest.raises(ForgestoreError, match="is a store"):
        store.gc(evict=True)
    assert store.verify().absent == 0


def test_unwritable_head_raises_error_without_hanging(store, remote, monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_DELAY_SECONDS", 0)
    (remote / "heads/000000000002").mkdir()
    store.pin("more")
    with pytest.raises(ForgestoreError, match="000000000002 cannot be created"):
        store.push()
