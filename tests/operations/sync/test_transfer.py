"""Tests of what push, pull, clone and `checkout --from` transfer."""

import os
import random
import shutil

import pytest

from forgestore import AbsentError, ForgestoreError, NotFoundError, Store, checkout_from
from forgestore.remote.remote import Remote
from tests.helpers.common import make_tar, make_task, snapshot_directory

BLOB_SIZE = 200_000


def make_large_task(directory, seed):
    return make_task(directory, {"blob": random.Random(seed).randbytes(BLOB_SIZE)})


def count_pack_bytes(directory):
    return sum(path.stat().st_size for path in directory.glob("packs/*"))


def test_clone_has_history_and_no_content(store, clone, remote):
    assert (clone.log(), clone.benches(), clone.ls()) == (store.log(), store.benches(), store.ls())
    assert (count_pack_bytes(clone.path), clone.status().absent) == (0, 3)
    assert clone.remotes() == {"origin": str(remote)}
    assert (clone.verify().ok, clone.verify().absent) == (True, 3)


def test_push_and_pull_transfer_nothing_when_up_to_date(store, clone, remote):
    clone.pull(everything=True)
    initial_snapshot = snapshot_directory(remote)
    for result in (store.push(), clone.push(), store.pull(), clone.pull(everything=True)):
        assert (result.revisions, result.benches, result.bytes) == (0, [], 0)
    assert snapshot_directory(remote) == initial_snapshot


def test_push_and_pull_transfer_only_new_bytes(store, clone, pool):
    store.add(make_large_task(pool / "big", 1))
    assert store.push().bytes > BLOB_SIZE
    assert clone.pull(everything=True).bytes > BLOB_SIZE
    store.add(make_large_task(pool / "twin", 1))
    store.pin("v2")
    for result in (store.push(), clone.pull(everything=True)):
        assert (result.revisions, result.benches) == (1, ["v2"])
        assert 0 < result.bytes < BLOB_SIZE / 20


def test_checkout_fetches_only_its_tasks(store, clone, pool, tmp_path):
    store.add([make_large_task(pool / f"big{index}", index) for index in range(4)])
    store.push()
    clone.pull()
    clone.checkout("main", tmp_path / "out", tasks="big2")
    expected = snapshot_directory(pool / "big2")
    assert snapshot_directory(tmp_path / "out" / "tasks" / "big2") == expected
    assert BLOB_SIZE < count_pack_bytes(clone.path) < 1.2 * BLOB_SIZE


def test_queries_and_checkout_fetch_content_on_demand(store, clone, pool, tmp_path):
    files = {"tree.tar": make_tar({"f": random.Random(0).randbytes(BLOB_SIZE)})}
    store.add(make_task(pool / "beta", files | {"instruction.md": "Anew.\n"}, 'why = "a\\nb"'))
    store.push()
    clone.pull()
    assert [task.task_id for task in clone.ls(where="metadata.why~a*")] == ["beta"]
    assert clone.cat("beta", "instruction.md") == b"Anew.\n"
    assert clone.show("beta") == store.show("beta")
    assert count_pack_bytes(clone.path) < BLOB_SIZE / 20
    assert clone.diff("all", "main", patch=True) == store.diff("all", "main", patch=True)
    clone.checkout("main", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out" / "tasks") == snapshot_directory(pool)


def test_pulled_bench_needs_no_remote_and_unpulled_bench_reports_remote(clone, remote, tmp_path):
    assert clone.pull(benches="one").tasks == 1
    shutil.rmtree(remote)
    assert clone.checkout("one", tmp_path / "out").tasks == 1
    with pytest.raises(NotFoundError, match=str(remote)):
        clone.checkout("all", tmp_path / "out")
    assert os.listdir(tmp_path / "out" / "tasks") == ["alpha"]


def test_pull_everything_fetches_retired_and_replaced_versions(
    store, clone, pool, remote, tmp_path
):
    initial_snapshot = snapshot_directory(pool)
    store.add(make_large_task(pool / "alpha", 1))
    store.retire("beta", note="easy")
    store.push()
    clone.pull(everything=True)
    shutil.rmtree(remote)
    clone.checkout("all", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out" / "tasks") == initial_snapshot


def test_partial_clone_edits_pins_and_pushes(store, clone, pool, tmp_path):
    assert clone.add(pool / "alpha").unchanged == 1
    clone.add(make_task(pool / "delta"))
    clone.retire("beta", note="oops")
    clone.restore("beta")
    clone.pin("v2")
    clone.gc()
    assert clone.push().revisions == 3
    store.pull()
    store.checkout("v2", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out" / "tasks") == snapshot_directory(pool)


def test_second_remote_gets_head_only_after_all_content(clone, pool, tmp_path):
    mirror = tmp_path / "mirror"
    try:
        clone.push(mirror)
    except AbsentError as error:
        assert "--all" in error.hint
        assert not list(mirror.glob("heads/*"))
        clone.pull(everything=True)
        clone.push(mirror)
    checkout_from(mirror, "all", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out" / "tasks") == snapshot_directory(pool)


def test_fetch_uses_second_remote_when_first_is_missing(clone, remote, tmp_path):
    clone.remote_add("backup", remote.rename(tmp_path / "backup"))
    assert clone.cat("beta", "instruction.md") == b"Solve beta.\n"


def test_history_pack_count_remains_bounded_after_many_pushes(store, clone, pool, remote, tmp_path):
    for index in range(36):
        store.add(pool / "alpha", labels={"round": str(index)})
        if index % 5 == 0:
            store.pin(f"v{index}")
        store.push()
        if index % 11 == 0:
            clone.pull()
    assert len(Remote(remote).read_head().history) <= 16
    clone.pull()
    for synced_store in (clone, Store.clone(remote, tmp_path / "late")):
        assert (synced_store.log(), synced_store.benches()) == (store.log(), store.benches())


def test_checkout_from_reuses_cache_that_follows_remote(store, remote, pool, tmp_path):
    assert checkout_from(remote, "main", tmp_path / "out").tasks == 3
    store.add(make_task(pool / "delta"))
    store.push()
    checkout_from(remote.as_uri(), "main", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out" / "tasks") == snapshot_directory(pool)
    assert len(os.listdir(os.path.join(os.environ["XDG_CACHE_HOME"], "forgestore"))) == 1


def test_checkout_from_preserves_history_of_existing_store(remote, pool, tmp_path):
    local_store = Store.init(tmp_path / "mine")
    local_store.add(make_task(tmp_path / "delta"))
    local_store.pin("all")
    initial_state = local_store.log(), local_store.benches()
    checkout_from(remote, "all", tmp_path / "out", store=local_store.path)
    assert snapshot_directory(tmp_path / "out" / "tasks") == snapshot_directory(pool)
    assert (local_store.log(), local_store.benches()) == initial_state


def test_checkout_from_rejects_redefined_bench(remote, pool, tmp_path):
    checkout_from(remote, "all", tmp_path / "out")
    shutil.rmtree(remote)
    other_store = Store.init(tmp_path / "other")
    other_store.add(pool / "beta")
    other_store.pin("all")
    other_store.push(remote)
    with pytest.raises(ForgestoreError, match="all: refers to both"):
        checkout_from(remote, "all", tmp_path / "out")


def test_content_of_unconfigured_remote_is_absent_not_corrupt(remote, tmp_path):
    unconfigured_store = Store.init(tmp_path / "bare")
    unconfigured_store.pull(remote)
    (unconfigured_store.path / "config.toml").write_text("")
    with pytest.raises(AbsentError):
        unconfigured_store.checkout("all", tmp_path / "out")
