"""Tests that gc keeps exactly the content that some revision references."""

import random
import shutil

import pytest

from forgestore import Store
from tests.helpers.common import make_tar, make_task, snapshot_directory


@pytest.fixture
def store_with_garbage(store, pool, tmp_path):
    """A store with unreferenced packs, which simulate a killed `add`."""
    store.add(pool)
    other_store = Store.init(tmp_path / "other")
    other_store.add(make_task(tmp_path / "lost", {"blob": random.Random(0).randbytes(100_000)}))
    shutil.copytree(other_store.path / "packs", store.path / "packs", dirs_exist_ok=True)
    return store


def test_gc_drops_unreferenced_content_and_is_idempotent(store_with_garbage, pool, tmp_path):
    assert store_with_garbage.gc().freed > 100_000
    second_result = store_with_garbage.gc()
    assert (second_result.dropped, second_result.rewritten, second_result.freed) == (0, 0, 0)
    assert sum(path.stat().st_size for path in store_with_garbage.path.glob("packs/*")) < 10_000
    store_with_garbage.checkout("main", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out" / "tasks") == snapshot_directory(pool)


def test_dry_run_predicts_result_and_changes_nothing(store_with_garbage):
    initial_snapshot = snapshot_directory(store_with_garbage.path / "packs")
    dry_run_result = store_with_garbage.gc(dry_run=True)
    assert snapshot_directory(store_with_garbage.path / "packs") == initial_snapshot
    gc_result = store_with_garbage.gc()
    assert (dry_run_result.dropped, dry_run_result.rewritten) == (
        gc_result.dropped,
        gc_result.rewritten,
    )
    assert dry_run_result.freed == pytest.approx(gc_result.freed, rel=0.2)


def test_gc_compacts_and_keeps_replaced_and_retired_versions(store, tmp_path):
    expected = {}
    for seed in range(5):
        tar = make_tar({"f": random.Random(seed).randbytes(100_000)})
        task = make_task(tmp_path / "t", {"tree.tar": tar})
        expected[store.add(task).revision] = snapshot_directory(task)
    store.retire("t", note="easy")
    store.gc()
    assert len(list(store.path.glob("packs/*.pack"))) == 1
    for revision, files in expected.items():
        store.checkout(revision, tmp_path / "out")
        assert snapshot_directory(tmp_path / "out" / "tasks" / "t") == files


def test_gc_in_partial_clone_fetches_nothing_and_keeps_fetched_content(store, pool, tmp_path):
    store.add(pool)
    store.push(tmp_path / "remote")
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone")
    clone.checkout("main", tmp_path / "out", tasks="alpha")
    shutil.rmtree(tmp_path / "remote")
    assert clone.gc().dropped == 0
    assert clone.checkout("main", tmp_path / "again", tasks="alpha").tasks == 1


def test_gc_of_empty_store_frees_nothing(store):
    assert store.gc().freed == 0
