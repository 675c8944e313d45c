"""Tests of `add`, `retire` and `restore`."""

from contextlib import suppress

import pytest

from forgestore import ForgestoreError, NotFoundError, UsageError
from tests.helpers.common import make_task, snapshot_directory


def list_task_ids(store, ref="main"):
    return [task.task_id for task in store.ls(ref)]


def get_counts(result):
    return result.added, result.replaced, result.unchanged


def test_add_counts_new_replaced_and_unchanged_tasks(store, pool):
    assert get_counts(store.add(pool)) == (3, 0, 0)
    make_task(pool / "delta")
    make_task(pool / "beta", {"instruction.md": "Anew.\n"})
    result = store.add(pool)
    assert get_counts(result) == (1, 1, 2)
    assert (store.log()[0].revision, store.log()[0].tasks) == (result.revision, 2)


def test_add_without_changes_creates_no_revision(store, pool):
    first_result = store.add(pool, campaign="one")
    second_result = store.add(pool, note="again", campaign="two")
    assert second_result.revision == first_result.revision
    assert get_counts(second_result) == (0, 0, 3)
    assert len(store.log()) == 1


def test_partial_add_keeps_other_tasks(store, pool):
    store.add([pool / "alpha", pool / "beta"])
    store.add(pool / "gamma")
    assert list_task_ids(store) == ["alpha", "beta", "gamma"]


def test_labels_accumulate_without_changing_digest(store, pool):
    store.add(pool / "alpha", labels={"split": "train", "tier": "1"})
    [old_task] = store.ls()
    assert get_counts(store.add(pool / "alpha", labels={"tier": "2"})) == (0, 1, 0)
    assert get_counts(store.add(pool / "alpha")) == (0, 0, 1)
    [new_task] = store.ls()
    assert (new_task.labels, new_task.digest) == ({"split": "train", "tier": "2"}, old_task.digest)


@pytest.mark.parametrize("key", ["", "a b", "a<b", "state", "metadata.x", "labels.x"])
def test_label_key_unusable_in_condition_is_rejected(store, pool, key):
    with pytest.raises(UsageError):
        store.add(pool, labels={key: "x"})


def test_lone_surrogate_in_label_does_not_corrupt_catalog(store, pool):
    store.add(pool)
    with suppress(UsageError):
        store.add(pool, labels={"title": "cut \ud83d"})
    assert list_task_ids(store) == ["alpha", "beta", "gamma"]


def test_prefix_changes_id_but_not_digest(store, pool):
    store.add(pool / "alpha")
    store.add(pool / "alpha", prefix="x-")
    assert list_task_ids(store) == ["alpha", "x-alpha"]
    assert len({task.digest for task in store.ls()}) == 1


@pytest.mark.parametrize("prefix", ["team/", "../", "x" * 255], ids=["slash", "parent", "long"])
def test_prefix_that_produces_invalid_directory_name_is_rejected(store, pool, prefix):
    with pytest.raises(ForgestoreError):
        store.add(pool, prefix=prefix)
    assert store.log() == []


def test_dry_run_reports_same_counts_and_stores_nothing(store, pool):
    store.add([pool / "alpha", pool / "beta"])
    make_task(pool / "beta", {"instruction.md": "Anew.\n"})
    git_snapshot = snapshot_directory(store.path / "git")
    packs_snapshot = snapshot_directory(store.path / "packs")
    assert get_counts(store.add(pool, dry_run=True)) == (1, 1, 1)
    assert snapshot_directory(store.path / "git") == git_snapshot
    assert snapshot_directory(store.path / "packs") == packs_snapshot
    assert get_counts(store.add(pool)) == (1, 1, 1)


def test_invalid_packages_fail_batch_unless_skipped(store, pool):
    for name in ("bad1", "bad2"):
        make_task(pool / name, {"task.toml": "= broken"})
    with pytest.raises(ForgestoreError) as exc_info:
        store.add(pool)
    assert (len(exc_info.value.problems), store.log()) == (2, [])
    result = store.add(pool, skip_invalid=True)
    assert (result.added, tuple(result.skipped)) == (3, exc_info.value.problems)
    with pytest.raises(ForgestoreError, match="nothing was added"):
        store.add(pool / "bad1", skip_invalid=True)


def test_retired_task_remains_retired_until_it_changes(store, pool):
    store.add(pool)
    retire_result = store.retire("beta", note="flaky")
    second_result = store.add(pool, labels={})
    assert second_result.revision == retire_result.revision
    assert second_result.still_retired == ["beta"]
    make_task(pool / "beta", {"runs/1/result.json": "{}"})
    assert store.add(pool).still_retired == ["beta"]
    make_task(pool / "beta", {"tests/test.sh": "mended\n"})
    assert get_counts(store.add(pool)) == (1, 0, 2)
    assert (list_task_ids(store), store.status().retired) == (["alpha", "beta", "gamma"], 0)


def test_retire_affects_only_new_revision_and_reports_benches(store, pool):
    first_revision = store.add(pool).revision
    store.pin("all")
    store.pin("other", ["gamma"])
    result = store.retire(["beta", "alpha", "beta"], note="flaky")
    assert (result.retired, result.benches) == (2, {"all": ["alpha", "beta"]})
    assert list_task_ids(store) == ["gamma"]
    assert (
        list_task_ids(store, "all")
        == list_task_ids(store, first_revision)
        == ["alpha", "beta", "gamma"]
    )


def test_entire_pool_can_be_retired_and_restored(store, pool):
    store.add(pool, campaign="c", labels={"k": "v"})
    initial_tasks = store.ls()
    store.retire(where="task_id~*", note="all")
    assert store.ls() == []
    assert store.restore(["alpha", "beta", "gamma"]).restored == 3
    assert store.ls() == initial_tasks


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({}, "no task was specified"),
        ({"ids": "alpha", "note": " "}, "the note is empty"),
        ({"where": "task_id=none"}, "no task matches"),
        ({"ids": ["alpha", "gama"]}, "did you mean gamma"),
        ({"ids": ["alpha", "beta"]}, "beta: is retired"),
    ],
)
def test_rejected_retire_changes_nothing(store, pool, arguments, expected_message):
    store.add(pool)
    store.retire("beta", note="first")
    with pytest.raises(ForgestoreError, match=expected_message):
        store.retire(**{"note": "why"} | arguments)
    assert list_task_ids(store) == ["alpha", "gamma"]


def test_restore_from_ref_restores_earlier_version_idempotently(store, pool):
    first_revision = store.add(pool).revision
    make_task(pool / "beta", {"instruction.md": "Anew.\n"})
    store.add(pool)
    first_result = store.restore("beta", source=first_revision[:8])
    assert store.cat("beta", "instruction.md") == b"Solve beta.\n"
    second_result = store.restore("beta", source=first_revision)
    assert (first_result.restored, second_result.restored) == (1, 0)
    assert second_result.revision == first_result.revision
    assert get_counts(store.add(pool)) == (0, 1, 2)


def test_restore_rejects_live_and_unknown_ids(store, pool):
    store.add(pool)
    store.retire("beta", note="flaky")
    with pytest.raises(ForgestoreError, match="alpha: is not retired"):
        store.restore(["alpha", "beta"])
    with pytest.raises(NotFoundError, match="nope"):
        store.restore(["nope", "beta"])
    assert list_task_ids(store) == ["alpha", "gamma"]


def test_restore_suggests_similar_retired_id(store, pool):
    store.add(pool)
    store.retire("gamma", note="flaky")
    with pytest.raises(NotFoundError, match="did you mean gamma"):
        store.restore("gama")
