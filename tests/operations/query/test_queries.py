"""Tests for `log`, `show`, `cat`, `diff` and `status`."""

import hashlib
import subprocess

import pytest

from forgestore import NotFoundError
from tests.helpers.common import build_command_line, make_task, snapshot_directory

EDITS = {
    "text": ({"f": "a\n\tb\n"}, {"f": "a\n\tc\n"}),
    "no final newline": ({"f": "a"}, {"f": "b"}),
    "new and removed files": ({"old": "a\n"}, {"new/deep": "b\n"}),
    "CRLF": ({"f": "a\r\nb\r\n"}, {"f": "a\r\nc\r\n"}),
    "a space in a name": ({"my file": "a\n"}, {"my file": "b\n"}),
    "a new empty file": ({"f": "a\n"}, {"f": "b\n", "__init__.py": ""}),
}


@pytest.fixture
def first_revision(store, pool):
    """The first revision. Later revisions change beta, add delta and retire gamma."""
    revision = store.add(pool, note="first", campaign="spring", pipeline="p1").revision
    store.pin("v1")
    make_task(pool / "beta", {"instruction.md": "Anew.\n", "data.bin": b"\0\1"})
    (pool / "beta" / "solution" / "solve.sh").unlink()
    (pool / "beta" / "tests" / "test.sh").chmod(0o644)
    make_task(pool / "delta")
    store.add(pool)
    store.retire("gamma", note="easy")
    return revision


def test_log_lists_newest_revision_first(store, first_revision):
    assert [
        (revision.action, revision.tasks, revision.note, revision.campaign, revision.pipeline)
        for revision in store.log()
    ] == [
        ("retire", 1, "easy", None, None),
        ("add", 2, None, None, None),
        ("add", 3, "first", "spring", "p1"),
    ]


@pytest.mark.parametrize(
    ("task_id", "expected_indexes"),
    [("alpha", [2]), ("beta", [1, 2]), ("gamma", [0, 2]), ("delta", [1])],
)
def test_task_log_lists_only_revisions_that_changed_task(
    store, first_revision, task_id, expected_indexes
):
    assert (
        store.log(task_id)
        == store.show(task_id).history
        == [store.log()[index] for index in expected_indexes]
    )


def test_show_lists_benches_containing_exact_version(store, first_revision):
    assert store.show("beta").benches == []
    assert store.show("beta", at=first_revision).benches == ["v1"]
    assert (store.show("gamma").retired, store.show("gamma", at="v1").retired) == (True, False)


def test_show_includes_long_metadata_and_file_digests(store, tmp_path):
    store.add(make_task(tmp_path / "t", metadata='why = "two\\nlines"'))
    details = store.show("t")
    assert details.metadata == {"why": "two\nlines"}
    digests = {entry.path: entry.digest for entry in details.entries}
    assert digests["instruction.md"] == "sha256:" + hashlib.sha256(b"Solve t.\n").hexdigest()


def test_cat_returns_requested_version(store, first_revision):
    assert store.cat("beta", "./instruction.md") == b"Anew.\n"
    assert store.cat("beta", "instruction.md", at="v1") == b"Solve beta.\n"


@pytest.mark.parametrize("path", ["nope", "tests", "", "../beta/task.toml", "/task.toml"])
def test_cat_rejects_path_that_is_not_a_task_file(store, first_revision, path):
    with pytest.raises(NotFoundError, match="has no file"):
        store.cat("alpha", path)


@pytest.mark.parametrize("query", ["log", "show", "ls"])
def test_query_rejects_unknown_name(store, first_revision, query):
    with pytest.raises(NotFoundError, match="nope"):
        getattr(store, query)("nope")


def test_diff_lists_changed_tasks_and_files(store, first_revision):
    diff = store.diff("v1", "main", patch=True)
    assert (diff.added, diff.removed, diff.changed) == (["delta"], ["gamma"], ["beta"])
    assert {file.path: file.change for file in diff.files["beta"]} == {
        "data.bin": "added",
        "instruction.md": "changed",
        "solution/solve.sh": "removed",
        "tests/test.sh": "mode",
    }
    assert "Binary files" in diff.patch
    empty_diff = store.diff("v1", first_revision)
    assert empty_diff.added + empty_diff.removed + empty_diff.changed == []


@pytest.mark.parametrize("tool", ["git apply", "patch -p1 --batch --binary"])
@pytest.mark.parametrize("edit", EDITS)
def test_diff_patch_transforms_old_task_into_new(store, tmp_path, edit, tool):
    old_task, new_task = (
        make_task(tmp_path / side / "t", files)
        for side, files in zip("ab", EDITS[edit], strict=True)
    )
    revisions = store.add(old_task).revision, store.add(new_task).revision
    script = f'"$@" | {tool}'
    command = build_command_line("--store", store.path, "diff", *revisions, "--patch")
    subprocess.run(
        ["sh", "-c", script, "sh", *command], cwd=old_task.parent, check=True, timeout=60
    )
    assert snapshot_directory(old_task) == snapshot_directory(new_task)


def test_status_counts_tasks_files_and_revisions(store, pool, first_revision, tmp_path):
    status = store.status()
    pool_files = [
        path for path in pool.rglob("*") if path.is_file() and pool / "gamma" not in path.parents
    ]
    assert (status.tasks, status.retired, status.benches) == (3, 1, 1)
    assert status.states == {"unbuilt": 3}
    assert status.files == len(pool_files)
    assert status.bytes_held == sum(path.stat().st_size for path in pool_files)
    assert (status.revisions, status.unpushed, status.absent) == (3, 3, 0)
    store.push(tmp_path / "remote")
    assert store.status().unpushed == 0
