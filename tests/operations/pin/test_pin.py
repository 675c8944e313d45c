"""Tests of `pin` and `unpin`."""

import hashlib

import pytest

from forgestore import ConflictError, ForgestoreError, NotFoundError, Store, UsageError
from tests.helpers.common import make_task, run_git

TWENTY_TASK_IDS = [f"t{index:02}" for index in range(20)]


@pytest.fixture(autouse=True)
def first_revision(store, pool):
    return store.add(pool).revision


def list_task_ids(store, ref):
    return [task.task_id for task in store.ls(ref)]


def modify_task(store, directory):
    store.add(make_task(directory, {"instruction.md": "Anew.\n"}))


def test_bench_defaults_to_entire_pool_and_is_immutable(store, pool, first_revision):
    bench = store.pin("v1")
    initial_tasks = store.ls()
    modify_task(store, pool / "beta")
    store.retire("alpha", note="easy")
    assert (bench.name, bench.revision, bench.tasks, bench.unbuilt) == ("v1", first_revision, 3, 3)
    assert (store.benches(), store.ls("v1")) == ([bench], initial_tasks)


def test_repinning_same_selection_is_noop_at_later_revision(store, pool):
    bench = store.pin("v1")
    tag = run_git(store.path / "git", "rev-parse", "v1")
    assert store.pin("v1") == bench
    store.add(make_task(pool / "delta"))
    assert store.pin("v1", ["gamma", "alpha", "beta"]) == bench
    assert run_git(store.path / "git", "rev-parse", "v1") == tag


def test_repinning_different_tasks_or_content_is_rejected(store, pool):
    bench = store.pin("v1")
    with pytest.raises(ConflictError):
        store.pin("v1", ["alpha"])
    modify_task(store, pool / "beta")
    with pytest.raises(ConflictError):
        store.pin("v1")
    assert store.benches() == [bench]


def test_at_pins_earlier_revision_or_subset_of_bench(store, first_revision):
    store.pin("two", ["alpha", "beta"])
    store.retire("alpha", note="easy")
    assert store.pin("old", at=first_revision[:7]).tasks == 3
    store.pin("copy", at="two")
    assert list_task_ids(store, "copy") == ["alpha", "beta"]
    with pytest.raises(NotFoundError, match="gamma"):
        store.pin("more", ["gamma"], at="two")


def test_pin_combines_ids_id_file_and_conditions(store, tmp_path):
    (tmp_path / "ids").write_text("beta\ngamma\n")
    store.pin("v1", ["alpha"], ids_from=tmp_path / "ids", where="task_id!=beta")
    assert list_task_ids(store, "v1") == ["alpha", "gamma"]


@pytest.mark.parametrize(
    "text",
    [
        b"alpha\ngamma",
        b"\xef\xbb\xbfalpha\ngamma\n",
        b"alpha\r\ngamma\r\n",
        b"\n\nalpha\n \t\ngamma\n\n",
        b"  alpha \n\tgamma\t\n",
        b"gamma\nalpha\ngamma\n",
    ],
)
def test_id_file_ignores_whitespace_bom_and_duplicates(store, tmp_path, text):
    (tmp_path / "ids").write_bytes(text)
    assert store.pin("v1", ids_from=tmp_path / "ids").tasks == 2
    assert list_task_ids(store, "v1") == ["alpha", "gamma"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (b"alpah\nbeta\ngama\n", r"(?s)did you mean alpha.*did you mean gamma"),
        (b"", "has no ids"),
        (b"\xef\xbb\xbf\r\n", "has no ids"),
        ("alpha\n".encode("utf-16"), "is not plain text"),
    ],
)
def test_invalid_id_file_pins_nothing(store, tmp_path, text, expected_message):
    (tmp_path / "ids").write_bytes(text)
    with pytest.raises(ForgestoreError, match=expected_message):
        store.pin("v1", ids_from=tmp_path / "ids")
    assert store.benches() == []


@pytest.mark.parametrize(
    "selection",
    [{"ids": []}, {"where": "task_id=x"}, {"exclude": "main"}, {"sample": 4}, {"sample": 0}],
    ids=str,
)
def test_empty_or_impossible_selection_is_rejected(store, selection):
    with pytest.raises(ForgestoreError):
        store.pin("v1", **selection)
    assert store.benches() == []


def test_exclude_drops_edited_and_renamed_copies(store, pool):
    store.pin("eval", ["alpha", "beta"])
    store.add(pool / "alpha", prefix="copy-")
    modify_task(store, pool / "beta")
    store.pin("train", exclude="eval")
    assert list_task_ids(store, "train") == ["gamma"]


@pytest.mark.parametrize("name", ["v1.0", "team/v1", "基准", "a@b", "beef", "x" * 200], ids=len)
def test_valid_git_tag_name_is_valid_bench_name(store, name):
    store.pin(name, ["alpha"])
    assert list_task_ids(store, name) == ["alpha"]
    assert run_git(store.path / "git", "tag") == f"{name}\n"


@pytest.mark.parametrize(
    "name", ["", "main", "HEAD", "a b", "a..b", "../x", "-x", "x.lock", "x/", "a\nb", "0" * 40]
)
def test_invalid_bench_name_raises_usage_error(store, name):
    with pytest.raises(UsageError):
        store.pin(name)


@pytest.mark.parametrize("names", [("a", "a/b"), ("a/b", "a")])
def test_bench_name_cannot_be_path_prefix_of_another(store, names):
    store.pin(names[0])
    with pytest.raises(ConflictError):
        store.pin(names[1])


def test_sample_is_determined_by_seed(store, tmp_path):
    store.add([make_task(tmp_path / name) for name in TWENTY_TASK_IDS])
    store.pin("v1", where="task_id~t*", sample=5, seed=7)
    assert " ".join(list_task_ids(store, "v1")) == "t11 t13 t15 t16 t17"
    for seed in (0, 7, "7", "spring"):
        ranked_ids = sorted(
            TWENTY_TASK_IDS,
            key=lambda task_id: hashlib.sha256(f"{seed}\0{task_id}".encode()).digest(),
        )
        store.pin(f"s{seed}", TWENTY_TASK_IDS[::-1], sample=8, seed=seed)
        assert list_task_ids(store, f"s{seed}") == sorted(ranked_ids[:8])


def test_sample_is_drawn_after_exclusions(store):
    store.pin("eval", ["beta"])
    store.pin("train", exclude="eval", sample=2)
    assert list_task_ids(store, "train") == ["alpha", "gamma"]


def test_equal_selections_have_equal_digests_in_unrelated_stores(store, pool, tmp_path):
    other_store = Store.init(tmp_path / "other")
    other_store.add(pool / "beta", campaign="c", labels={"k": "v"})
    other_store.add(pool / "alpha")
    assert other_store.pin("theirs").digest == store.pin("ours", ["alpha", "beta"]).digest


def test_task_id_file_mode_and_gate_record_change_bench_digest(store, pool):
    digests = {store.pin("plain", "alpha").digest}
    store.add(pool / "alpha", prefix="x")
    digests.add(store.pin("id", "xalpha").digest)
    (pool / "alpha" / "instruction.md").chmod(0o755)
    store.add(pool)
    digests.add(store.pin("mode", "alpha").digest)
    (pool / "alpha" / "GATE.json").write_text("{}")
    store.add(pool)
    digests.add(store.pin("record", "alpha").digest)
    assert len(digests) == 4


def test_unpin_frees_local_name(store):
    assert store.pin("v1") == store.unpin("v1")
    with pytest.raises(NotFoundError):
        store.unpin("v1")
    assert store.pin("v1", ["alpha"]).tasks == 1


def test_pushed_bench_cannot_be_unpinned_in_either_store(store, tmp_path):
    store.pin("v1")
    store.push(tmp_path / "remote")
    for synced_store in (store, Store.clone(tmp_path / "remote", tmp_path / "clone")):
        with pytest.raises(ForgestoreError, match="was pushed"):
            synced_store.unpin("v1")
