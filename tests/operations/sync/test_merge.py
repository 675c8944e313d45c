"""Tests of merging diverged histories, and of conflicting benches."""

import random

import pytest

from forgestore import ConflictError, Store
from tests.helpers.common import make_task, run_git, snapshot_directory


@pytest.fixture
def add_version(tmp_path):
    def add_task(store, task_id, text):
        store.add(make_task(tmp_path / "work" / task_id, {"instruction.md": text}, f"v = '{text}'"))

    return add_task


def get_versions(store):
    return {task.task_id: task.metadata.get("v") for task in store.ls()}


def test_outdated_store_pushes_bench_and_fast_forwards(store, clone, add_version):
    add_version(store, "delta", "new")
    newest_revision = store.push().revision
    clone.pin("mine", ["beta"])
    push_result = clone.push()
    pull_result = clone.pull()
    assert (push_result.revision, push_result.benches) == (newest_revision, ["mine"])
    assert (pull_result.revision, pull_result.merged) == (newest_revision, False)


def test_diverged_histories_are_merged_not_rebased(store, clone, remote, add_version):
    add_version(store, "alpha", "theirs")
    clone.retire("beta", note="easy")
    parents = clone.log()[0].revision, store.push().revision
    initial_snapshot = snapshot_directory(remote)
    with pytest.raises(ConflictError, match="this store does not have"):
        clone.push()
    assert snapshot_directory(remote) == initial_snapshot
    assert clone.pull().merged
    assert (clone.log()[0].action, clone.log()[0].parents) == ("merge", parents)
    clone.push()
    assert not store.pull().merged
    assert get_versions(store) == get_versions(clone) == {"alpha": "theirs", "gamma": None}
    assert [row.action for row in store.log("alpha")] == ["add", "add"]


@pytest.mark.parametrize(
    ("prefer", "expected"),
    [("ours", {"alpha": "ours"}), ("theirs", {"alpha": "theirs", "beta": "theirs"})],
)
def test_task_changed_on_both_sides_requires_prefer(store, clone, add_version, prefer, expected):
    for task_id in ("alpha", "beta", "gamma"):
        add_version(store, task_id, "theirs")
    store.pin("late")
    store.push()
    add_version(clone, "alpha", "ours")
    add_version(clone, "delta", "ours")
    clone.retire("beta", note="easy")
    initial_state = clone.log(), clone.benches()
    with pytest.raises(ConflictError) as exc_info:
        clone.pull()
    assert [problem.path for problem in exc_info.value.problems] == ["alpha", "beta"]
    assert (clone.log(), clone.benches()) == initial_state
    clone.pull(prefer=prefer)
    assert get_versions(clone) == expected | {"gamma": "theirs", "delta": "ours"}
    assert clone.cat("alpha", "instruction.md", at="late") == b"theirs"


def test_unrelated_stores_with_equal_tasks_merge_without_conflict(remote, pool, tmp_path):
    other_store = Store.init(tmp_path / "other")
    other_store.add([pool / "alpha", make_task(tmp_path / "delta")], campaign="elsewhere")
    assert other_store.pull(remote).merged
    assert list(get_versions(other_store)) == ["alpha", "beta", "delta", "gamma"]


def test_one_sided_change_after_criss_cross_merge_is_not_conflict(
    store, clone, add_version, tmp_path
):
    second_remote = tmp_path / "second"
    clone.pull(everything=True)
    add_version(store, "alpha", "one")
    add_version(clone, "beta", "one")
    store.push()
    clone.push(second_remote)
    assert store.pull(second_remote).merged
    assert clone.pull().merged
    add_version(store, "alpha", "two")
    store.pull(second_remote, everything=True)
    store.push()
    clone.pull()
    assert get_versions(clone) == {"alpha": "two", "beta": "one", "gamma": None}


def test_conflicting_bench_blocks_push_and_pull_until_unpinned(store, clone):
    remote_bench = store.pin("v2", ["alpha"])
    store.push()
    clone.pin("v2", ["beta"])
    for command in (clone.push, clone.pull, lambda: clone.pull(prefer="theirs")):
        with pytest.raises(ConflictError, match="v2: refers to both"):
            command()
    clone.unpin("v2")
    assert clone.pull().benches == ["v2"]
    assert remote_bench in clone.benches()


def test_same_bench_pinned_on_both_sides_is_not_conflict(store, clone, add_version):
    add_version(store, "delta", "new")
    digest = store.pin("v2", ["alpha"]).digest
    store.push()
    clone.pin("v2", ["alpha"])
    assert clone.pull().benches == clone.push().benches == store.pull().benches == []
    assert clone.benches()[-1].digest == digest


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_in_clones_match_three_way_merge_model(remote, add_version, tmp_path, seed):
    rng = random.Random(seed)
    clones = [Store.clone(remote, tmp_path / f"clone{index}") for index in range(3)]
    remote_model = dict.fromkeys(["alpha", "beta", "gamma"], (None, True))  # (version, is_live)
    bases = [dict(remote_model) for _ in clones]
    models = [dict(remote_model) for _ in clones]

    def get_live_versions(model):
        return {task_id: version for task_id, (version, is_live) in model.items() if is_live}

    def sync_clone(index):
        clone = clones[index]
        base = bases[index]
        local_model = models[index]
        incoming_ids = {
            task_id
            for task_id in remote_model
            if base.get(task_id) != remote_model[task_id] != local_model.get(task_id)
        }
        conflicts = {
            task_id for task_id in incoming_ids if local_model.get(task_id) != base.get(task_id)
        }
        prefer = rng.choice(["ours", "theirs"]) if conflicts else None
        if conflicts:
            with pytest.raises(ConflictError) as exc_info:
                clone.pull()
            assert {problem.path for problem in exc_info.value.problems} == conflicts
        clone.pull(prefer=prefer)
        local_model |= {
            task_id: remote_model[task_id]
            for task_id in incoming_ids
            if task_id not in conflicts or prefer == "theirs"
        }
        if rng.random() < 0.7:
            clone.push()
            remote_model.update(local_model)
        base |= remote_model

    for step in range(40):
        index = rng.randrange(3)
        task_id = rng.choice(["alpha", "beta", "delta", "omega"])
        clone = clones[index]
        model = models[index]
        random_value = rng.random()
        if random_value < 0.4:
            sync_clone(index)
        elif random_value < 0.75 or task_id not in model:
            add_version(clone, task_id, f"v{step}")
            model[task_id] = f"v{step}", True
        else:
            version, is_live = model[task_id]
            if is_live:
                clone.retire(task_id, note="out")
            else:
                clone.restore(task_id)
            model[task_id] = version, not is_live
        assert get_versions(clone) == get_live_versions(model)

    final_clone = Store.clone(remote, tmp_path / "last")
    final_clone.pull(everything=True)
    assert get_versions(final_clone) == get_live_versions(remote_model)
    assert (final_clone.verify().ok, final_clone.verify().absent) == (True, 0)
    assert [run_git(clone.path / "git", "fsck", "--strict") for clone in clones] == [""] * 3
