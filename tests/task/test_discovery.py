"""Test package discovery, and the rejection of incomplete packages."""

import pytest

from forgestore import ForgestoreError
from tests.helpers.common import make_task, snapshot_directory
from tests.task.support import assert_rejected, checkout_tasks


def list_task_ids(store):
    return [task.task_id for task in store.ls()]


def test_discovery_finds_packages_at_any_depth_except_in_packages(store, tmp_path):
    outer_task = make_task(tmp_path / "pool/outer")
    make_task(outer_task / "environment/inner")
    make_task(tmp_path / "pool/.hidden/dotted")
    make_task(tmp_path / "pool" / ("d/" * 250) / "deep")
    store.add(tmp_path / "pool")
    assert list_task_ids(store) == ["deep", "dotted", "outer"]
    assert snapshot_directory(checkout_tasks(store) / "outer") == snapshot_directory(outer_task)


@pytest.mark.parametrize("path", [".", "./", "../alpha/", "tests/..", "../beta/../alpha"])
def test_task_id_is_directory_name_for_any_path_spelling(store, pool, monkeypatch, path):
    monkeypatch.chdir(pool / "alpha")
    store.add(path)
    assert list_task_ids(store) == ["alpha"]


def test_package_passed_twice_is_added_once(store, pool):
    assert store.add([pool, pool / "alpha", pool]).added == 3


def test_linked_package_is_added_only_when_passed_explicitly(store, pool, tmp_path):
    (pool / "linked").symlink_to(make_task(tmp_path / "elsewhere"))
    assert [note.path for note in store.add(pool).notes] == [str(pool / "linked")]
    assert list_task_ids(store) == ["alpha", "beta", "gamma"]
    store.add(pool / "linked")
    checked_out_files = snapshot_directory(checkout_tasks(store) / "linked")
    assert checked_out_files == snapshot_directory(tmp_path / "elsewhere")


@pytest.mark.parametrize(
    "files",
    [{}, {"instruction.md": None, "steps/one/instruction.md": "", "steps/one/tests/test.sh": ""}],
    ids=["one step", "several steps"],
)
def test_package_without_config_is_rejected(store, pool, files):
    make_task(pool / "lost", {"task.toml": None, **files})
    (problem,) = assert_rejected(store, pool)
    assert problem.path.startswith(str(pool / "lost"))
    assert "no task.toml" in problem.reason


def test_duplicate_id_error_names_both_packages(store, pool):
    duplicate = make_task(pool / "more/beta")
    (problem,) = assert_rejected(store, pool)
    assert str(duplicate) in str(problem)
    assert str(pool / "beta") in str(problem)


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("alpha/tests", "no package"),
        ("nowhere", "not exist"),
        ("alpha/task.toml", "not a directory"),
    ],
)
def test_path_without_package_is_rejected(store, pool, path, reason):
    (problem,) = assert_rejected(store, pool / "beta", pool / path)
    assert problem.path == str(pool / path)
    assert reason in problem.reason


def test_empty_path_is_not_working_directory(store, pool, monkeypatch):
    monkeypatch.chdir(pool)
    assert [problem.reason for problem in assert_rejected(store, "")] == ["does not exist"]


@pytest.mark.parametrize("prefix", ["../", "org/", "p" * 251])
def test_prefix_that_makes_invalid_id_is_rejected(store, pool, prefix):
    with pytest.raises(ForgestoreError, match="cannot have the id"):
        store.add(pool / "alpha", prefix=prefix)


def test_all_invalid_packages_are_reported_and_skippable(store, pool):
    make_task(pool / "broken", {"task.toml": "["})
    make_task(pool / "lost", {"task.toml": None})
    make_task(pool / "stale", {"SHA256SUMS": f"{'0' * 64}  task.toml\n"})
    problems = assert_rejected(store, pool)
    assert len(problems) == 3
    assert store.add(pool, skip_invalid=True).skipped == problems
    assert list_task_ids(store) == ["alpha", "beta", "gamma"]
