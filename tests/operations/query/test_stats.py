"""Tests for recorded results in `stats`, `--where`, `compare`, the ledger, push and pull."""

import json
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forgestore import ForgestoreError, NotFoundError, Store, UsageError
from tests.helpers.common import make_task, run_cli, run_cli_json, run_git

_file_numbers = count()


def record_results(store, run, *rows, **options):
    """Record `rows` under `run`. Each row is (task id, status) or (task id, status, fields)."""
    file = store.path.parent / f"{next(_file_numbers)}.json"
    records = [
        {"task_id": task_id, "status": status, **dict(*extra_fields)}
        for task_id, status, *extra_fields in rows
    ]
    file.write_text(json.dumps({"results": records}))
    return store.runs_add(file, name=run, **options)


def make_attempt_rows(task_id, *statuses):
    return [(task_id, status, {"attempt": index}) for index, status in enumerate(statuses)]


@pytest.fixture
def populated_store(store, tmp_path):
    for name, shape in {"a": "hollow", "b": "hollow", "c": "fix", "d": "fix"}.items():
        make_task(tmp_path / "pool" / name, metadata=f'shape = "{shape}"')
    store.add(tmp_path / "pool", campaign="spring")
    return store


@pytest.fixture
def store_with_results(populated_store):
    record_results(
        populated_store,
        "first",
        *make_attempt_rows("a", "solved", "solved", "solved"),
        *make_attempt_rows("b", "solved", "stopped", "error", "error"),
        *make_attempt_rows("c", "error"),
    )
    return populated_store


def test_attempt_count_excludes_errors_and_includes_budget_stops(store_with_results):
    stats = store_with_results.stats()
    assert (stats.solved, stats.attempted, stats.stopped, stats.errors) == (4, 5, 1, 3)
    assert stats.rate == 0.8
    assert (stats.tasks, stats.unrecorded_ids, stats.pass_at[1]) == (4, ["d"], 0.75)


def test_groups_sum_to_total_and_have_no_rate_without_attempts(store_with_results):
    groups = {
        group.value: (group.solved, group.attempted, group.rate)
        for group in store_with_results.stats(by="shape").groups
    }
    assert groups == {"hollow": (4, 5, 0.8), "fix": (0, 0, None)}
    for key, value in {"campaign": "spring", "run": "first", "model": None}.items():
        key_groups = store_with_results.stats(by=key).groups
        assert [(group.value, group.attempted) for group in key_groups] == [(value, 5)]


def test_stats_rejects_unknown_run_or_field(store_with_results):
    with pytest.raises(NotFoundError, match="first"):
        store_with_results.stats(runs="frist")
    with pytest.raises(ForgestoreError, match="no task has the key"):
        store_with_results.stats(by="nope")


def test_pin_selects_tasks_by_solve_rate(store_with_results):
    store_with_results.pin("medium", where=["solve_rate>=20%", "solve_rate<=0.8"])
    assert [task.task_id for task in store_with_results.ls("medium")] == ["b"]
    # No attempts or only errors means no rate.
    assert store_with_results.ls(where="solve_rate<0.1") == []
    with pytest.raises(UsageError, match="invalid solve_rate"):
        store_with_results.ls(where="solve_rate>=20")


def test_results_belong_to_task_version_that_was_run(store_with_results, tmp_path):
    store_with_results.pin("v1")
    store_with_results.add(make_task(tmp_path / "pool/a", {"instruction.md": "Harder.\n"}))
    assert store_with_results.stats().attempted == 2
    assert store_with_results.stats().stale == 3
    assert store_with_results.stats("v1").attempted == 5
    assert [attempt.stale for attempt in store_with_results.show("a").attempts] == [True] * 3
    with pytest.raises(ForgestoreError, match="task versions that were run are ambiguous"):
        record_results(store_with_results, "second", ("a", "failed"))
    record_results(store_with_results, "second", ("a", "failed"), at="v1")
    assert store_with_results.stats().attempted == 2
    assert store_with_results.stats("v1").attempted == 6


def test_runs_add_is_idempotent_and_lists_unmatched_ids(populated_store):
    rows = ("a", "solved"), ("nobody", "solved")
    first_result = record_results(populated_store, "run", *rows)
    second_result = record_results(populated_store, "run", *rows)
    assert (first_result.added, first_result.unmatched) == (1, ["nobody"])
    assert (second_result.added, second_result.revision) == (0, first_result.revision)


def test_results_of_two_models_in_one_run_are_both_retained(populated_store):
    record_results(populated_store, "run", ("a", "solved", {"model": "x"}))
    record_results(populated_store, "run", ("a", "failed", {"model": "y"}))
    groups = populated_store.stats(by="model").groups
    assert [(group.value, group.rate) for group in groups] == [("x", 1), ("y", 0)]


@settings(max_examples=15)
@given(
    st.lists(
        st.dictionaries(
            st.tuples(st.sampled_from("ab"), st.integers(1, 2)),
            st.sampled_from(["solved", "failed", "stopped", "error"]),
            min_size=1,
        ),
        max_size=3,
    )
)
def test_latest_record_of_each_attempt_is_counted_once(tmp_path_factory, batches):
    directory = tmp_path_factory.mktemp("merge")
    store = Store.init(directory / "store")
    latest_statuses = {}
    store.add([make_task(directory / name) for name in "ab"])
    for batch in batches:
        record_results(
            store,
            "run",
            *(
                (task_id, status, {"attempt": attempt})
                for (task_id, attempt), status in batch.items()
            ),
        )
        latest_statuses |= batch
    stats = store.stats()
    statuses = list(latest_statuses.values())
    assert [stats.solved, stats.failed, stats.stopped, stats.errors] == [
        statuses.count(status) for status in ("solved", "failed", "stopped", "error")
    ]


def test_compare_reports_status_reason_and_missing_tasks(populated_store):
    reason_fields = {"reason": "test_x failed"}
    record_results(
        populated_store,
        "old",
        ("a", "solved"),
        ("b", "failed", reason_fields),
        ("c", "failed"),
        ("d", "failed"),
    )
    record_results(
        populated_store, "new", ("b", "failed", {"reason": "no such file"}), ("c", "failed")
    )
    comparison = populated_store.compare("old", "new")
    assert [
        (change.task_id, change.after.status, change.after.reason) for change in comparison.changed
    ] == [
        ("a", "missing", None),
        ("b", "failed", "no such file"),
        ("d", "missing", None),
    ]
    assert (comparison.regressions, comparison.missing, comparison.unchanged) == (
        ["a"],
        ["a", "d"],
        1,
    )
    run_cli("--store", populated_store.path, "compare", "old", "new", status=4)
    reversed_comparison = run_cli_json("--store", populated_store.path, "compare", "new", "old")
    assert len(reversed_comparison["changed"]) == 3


def test_ledger_records_shapes_and_solve_counts(store_with_results):
    store_with_results.retire("a", note="too easy")
    assert [
        (row.action, row.shapes, row.solved, row.attempted) for row in store_with_results.log()
    ] == [
        ("retire", {"hollow": 1}, 3, 3),
        ("runs add", {}, 4, 5),
        ("add", {"hollow": 2, "fix": 2}, 0, 0),
    ]
    assert "4/5" in run_cli("--store", store_with_results.path, "log").stdout


def test_reasons_and_traces_are_not_in_git_and_survive_gc_and_clone(populated_store, tmp_path):
    (tmp_path / "trace.txt").write_text("the ANSWER")
    record_results(
        populated_store, "run", ("a", "failed", {"reason": "no ANSWER", "trace": "trace.txt"})
    )
    assert "ANSWER" not in run_git(populated_store.path / "git", "log", "-p")
    populated_store.gc()
    populated_store.push(tmp_path / "remote")
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone")
    assert clone.show("a").attempts[0].reason == "no ANSWER"
    with clone.trace("run", "a") as trace:
        assert trace.read() == b"the ANSWER"


def test_pull_merges_results_of_two_stores(populated_store, tmp_path):
    populated_store.push(remote := tmp_path / "remote")
    clone = Store.clone(remote, tmp_path / "clone")
    record_results(populated_store, "run", ("a", "solved"), ("c", "solved"))
    record_results(clone, "run", ("b", "failed"), ("c", "error"))
    populated_store.push(remote)
    clone.pull()
    assert (clone.stats().solved, clone.stats().attempted, clone.stats().errors) == (2, 3, 0)


def test_results_apply_to_renamed_task_but_not_to_duplicate(store_with_results, tmp_path):
    store_with_results.add(tmp_path / "pool/a", prefix="twin-")
    assert [task.attempted for task in store_with_results.ls(where="task_id~*a")] == [3, 0]
    assert [task.attempted for task in store_with_results.ls(where="task_id=twin-a")] == [0]
    assert store_with_results.stats(where="task_id=twin-a").attempted == 0
    assert store_with_results.show("twin-a").attempts == []
    store_with_results.retire("a", note="renamed")
    assert (
        len(store_with_results.show("twin-a").attempts)
        == len(store_with_results.show("a").attempts)
        == 3
    )
    assert [task.attempted for task in store_with_results.ls(where="task_id=twin-a")] == [3]
    assert store_with_results.stats(where="task_id=twin-a").attempted == 3


def test_duplicate_task_has_no_results_in_bench_or_ledger(store_with_results, tmp_path):
    store_with_results.add(tmp_path / "pool/a", prefix="twin-")
    store_with_results.pin("twin", ["twin-a"])
    assert store_with_results.stats("twin").attempted == 0
    assert store_with_results.stats("twin").stale == 0
    store_with_results.retire("twin-a", note="a copy")
    assert store_with_results.log()[0].attempted == 0
