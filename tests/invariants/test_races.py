"""Tests in which several processes use one store or one remote concurrently."""

import shutil
from functools import partial

import pytest

from forgestore import ConflictError, Store, checkout_from, verify_folder
from forgestore.storage.history.refs import HistoryRefStore
from tests.helpers.common import run_git, snapshot_directory
from tests.invariants.task_factory import (
    add_tasks_separately,
    assert_store_valid,
    run_concurrently,
    snapshot_checkout,
)


def test_concurrent_adds_during_gc_are_all_committed(tmp_path, store, concurrent_runner):
    pool = tmp_path / "pool"
    writers = [
        partial(
            add_tasks_separately,
            store,
            pool,
            [f"{writer_index}-{task_index}" for task_index in range(3)],
        )
        for writer_index in range(8)
    ]
    concurrent_runner(writers, [store.gc])
    assert len(store.log()) == 24
    assert snapshot_checkout(store, tmp_path / "out") == snapshot_directory(pool)
    assert_store_valid(store)


@pytest.mark.parametrize("reader", ["checkout", "verify"])
def test_reader_is_unaffected_by_concurrent_writes_and_gc(
    tmp_path, store, edge_case_pool, concurrent_runner, reader
):
    store.add(edge_case_pool)
    store.pin("v1")

    def add_and_run_gc():
        for index in range(30):
            add_tasks_separately(store, tmp_path / "more", [f"task-{index}"])
            store.gc()

    def check_checkout():
        assert snapshot_checkout(store, tmp_path / "out", "v1") == snapshot_directory(
            edge_case_pool
        )
        shutil.rmtree(tmp_path / "out")

    def verify_store():
        assert store.verify().problems == []

    concurrent_runner(
        [add_and_run_gc], [{"checkout": check_checkout, "verify": verify_store}[reader]]
    )


@pytest.mark.parametrize("reader", ["checkout", "verify"])
def test_reader_finds_new_packs_after_gc_rewrites_them(tmp_path, store, edge_case_pool, reader):
    for task in edge_case_pool.iterdir():
        store.add(task)
    gc_results = []

    def run_gc_once(stage, completed_count, total):
        if not gc_results:
            gc_results.append(store.gc())

    racing_store = Store(store.path, progress=run_gc_once)
    if reader == "checkout":
        assert snapshot_checkout(racing_store, tmp_path / "out") == snapshot_directory(
            edge_case_pool
        )
    else:
        assert racing_store.verify().problems == []
    assert gc_results[0].rewritten == 3


def test_concurrent_pushes_with_pull_and_retry_preserve_all_tasks(tmp_path):
    remote = tmp_path / "remote"
    pool = tmp_path / "pool"

    def add_and_push(name):
        store = Store.init(tmp_path / name)
        for index in range(3):
            add_tasks_separately(store, pool, [f"{name}-{index}"])
            store.pin(f"{name}-{index}")
            while True:
                try:
                    store.push(remote)
                    break
                except ConflictError:
                    store.pull(remote)

    assert run_concurrently(*[partial(add_and_push, name) for name in "abcd"]) == [0] * 4
    clone = Store.clone(remote, tmp_path / "clone")
    assert snapshot_checkout(clone, tmp_path / "out") == snapshot_directory(pool)
    task_ids = sorted(task_directory.name for task_directory in pool.iterdir())
    assert [bench.name for bench in clone.benches()] == task_ids
    assert_store_valid(clone)


def test_exactly_one_concurrent_pin_of_same_name_succeeds(store, pool):
    store.add(pool)
    names = ["alpha", "beta", "gamma"]
    exit_codes = run_concurrently(*[partial(store.pin, "v1", name) for name in names])
    assert sorted(exit_codes) == [0, 1, 1]
    assert [task.task_id for task in store.ls("v1")] == [names[exit_codes.index(0)]]


def test_concurrent_init_returns_usable_store_in_every_process(tmp_path):
    def init_and_add(name):
        add_tasks_separately(Store.init(tmp_path / "store"), tmp_path / "pool", [name])

    assert run_concurrently(*[partial(init_and_add, name) for name in "abcdef"]) == [0] * 6
    store = Store(tmp_path / "store")
    assert [task.task_id for task in store.ls()] == list("abcdef")
    assert_store_valid(store)


@pytest.mark.parametrize("targets", ["abcdef", "aaaaaa"])
def test_concurrent_remote_checkouts_share_new_cache(tmp_path, store, edge_case_pool, targets):
    store.add(edge_case_pool)
    store.pin("v1")
    store.push(tmp_path / "remote")
    output_root = tmp_path / "outs"
    jobs = [
        partial(checkout_from, tmp_path / "remote", "v1", output_root / name) for name in targets
    ]
    assert run_concurrently(*jobs) == [0] * 6
    assert {path.name for path in output_root.iterdir()} == set(targets)
    for name in set(targets):
        assert snapshot_directory(output_root / name / "tasks") == snapshot_directory(
            edge_case_pool
        )
        assert verify_folder(output_root / name).ok


def test_git_repack_between_object_write_and_ref_update_is_safe(store, pool, monkeypatch):
    store.add(pool / "alpha")
    original_update = HistoryRefStore.update_refs

    def repack_then_update(refs, changes):
        run_git(store.path / "git", "repack", "-adq")
        original_update(refs, changes)

    monkeypatch.setattr(HistoryRefStore, "update_refs", repack_then_update)
    store.add(pool)
    assert len(store.ls()) == 3
    assert_store_valid(store)
