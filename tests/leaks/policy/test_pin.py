"""Test that `pin` audits tasks without a verdict, refuses leaks, and records the counts."""

import bz2
import gzip
import json
import lzma
import shutil

import pytest
import zstandard

from forgestore import LeakError, Store
from tests.helpers.common import run_git
from tests.leaks.policy.support import (
    COPY_PATH,
    NO_SIGNATURE,
    SOLVED_SOURCE,
    UPLOADED_SOLUTION,
    get_verdicts,
)

FROM_APP = {"environment/Dockerfile": "FROM app:1\n"}


@pytest.fixture
def mixed_pool(store, task_factory):
    store.add(task_factory.make_task("clean"), image=task_factory.make_image("nowhere"))
    store.add(task_factory.make_task("small", NO_SIGNATURE), image="app:1")
    store.add(
        task_factory.make_task("leak"), image=task_factory.make_image("copy"), allow_leaks=True
    )
    store.add(task_factory.make_task("unbuilt"))


def test_pin_refuses_leak_unless_allowed_and_recorded(store, mixed_pool, run_cli):
    stderr = run_cli("pin", "v1", status=4).stderr
    assert COPY_PATH in stderr and "(affects leak)" in stderr and not store.benches()
    result = run_cli("pin", "v1", "--allow-leaks", "--json")
    bench = json.loads(result.stdout)
    assert [bench[key] for key in ("tasks", "unbuilt", "unproven", "leaks")] == [4, 1, 2, 1]
    for count_text in "1 unbuilt task", "2 unproven tasks", "1 task with a leak":
        assert count_text in result.stderr
    assert "Allowed: leaks" in run_git(store.path / "git", "cat-file", "tag", "v1")
    assert json.loads(run_cli("benches", "--json").stdout) == [bench]
    assert json.loads(run_cli("pin", "v1", "--allow-leaks", "--json").stdout) == bench
    assert store.pin("v2", where="verdict!=leak", allow_leaks=True).tasks == 3
    assert "Allowed" not in run_git(store.path / "git", "cat-file", "tag", "v2")


@pytest.mark.parametrize(
    ("ids", "requirements", "status", "expected_paths"),
    [
        ("clean", "frozen,clean", 0, []),
        ("clean small", "frozen", 0, []),
        ("clean small unbuilt", "frozen", 1, ["unbuilt"]),
        ("clean small unbuilt", "clean", 1, ["small", "unbuilt"]),
        ("clean small unbuilt", "frozen, clean", 1, ["small", "unbuilt"]),
        ("clean leak", "clean", 4, ["leak"]),
        ("clean", "claen", 2, []),
    ],
)
def test_pin_enforces_requirements(
    store, mixed_pool, run_cli, ids, requirements, status, expected_paths
):
    arguments = "pin", "v1", *ids.split(), "--require", requirements, "--allow-leaks", "--json"
    result = json.loads(run_cli(*arguments, status=status).stdout)
    assert [problem["path"] for problem in result.get("problems", [])] == expected_paths
    assert len(store.benches()) == (status == 0)


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("tree.tar", bytes),
        ("tree.tar.gz", gzip.compress),
        ("tree.tgz", gzip.compress),
        ("tree.tar.zst", zstandard.compress),
        ("tree.tar.xz", lzma.compress),
        ("tree.txz", lzma.compress),
        ("tree.tar.bz2", bz2.compress),
        ("TREE.TAR", bytes),
    ],
)
def test_pin_refuses_solution_in_build_context_history(store, task_factory, name, compress):
    for root_name in "future", "past", "head", "nowhere":
        archive = compress(task_factory.make_tar(root_name, "repo"))
        task_factory.make_task(root_name, {f"environment/{name}": archive})
    store.add(task_factory.tasks_directory)
    assert set(get_verdicts(store).values()) == {None}
    with pytest.raises(LeakError) as exc_info:
        store.pin("v1")
    assert {problem.tasks[0] for problem in exc_info.value.problems} == {"future", "past", "head"}
    assert (get_verdicts(store)["nowhere"], store.log()[0].action) == ("unproven", "audit")


@pytest.mark.parametrize("repository_layout", ["directory", "bundle"])
def test_pin_refuses_solution_in_repository_next_to_dockerfile(
    store, task_factory, repository_layout
):
    context_directory = task_factory.make_task() / "environment"
    if repository_layout == "directory":
        shutil.copytree(task_factory.root_templates / "past/repo", context_directory / "repo")
    else:
        repo = task_factory.root_templates / "past/repo"
        run_git(repo, "bundle", "create", context_directory / "repo.bundle", "--all")
    store.add(task_factory.tasks_directory)
    with pytest.raises(LeakError):
        store.pin("v1")


def test_solution_in_base_image_history_leaks_until_built(store, task_factory, run_cli):
    store.image_add(task_factory.make_image("past"))
    store.add(task_factory.make_task("a", FROM_APP))
    assert "forgestore build" in run_cli("pin", "v1", status=4).stderr
    store.add(task_factory.tasks_directory, image="app:1")
    assert store.pin("v1", require=["frozen", "clean"]).tasks == 1


def test_file_that_build_may_delete_does_not_leak(store, task_factory):
    store.image_add(task_factory.make_image("copy"))
    store.add(task_factory.make_task("a", FROM_APP | {"environment/fixed.py": SOLVED_SOURCE}))
    bench = store.pin("v1")
    assert (bench.unbuilt, bench.unproven, bench.leaks) == (1, 1, 0)
    assert {finding.strength for finding in store.show("a").audit.findings} == {"note"}


def test_uploaded_solution_leaks_with_any_image(store, task_factory):
    store.add(task_factory.make_task("a", UPLOADED_SOLUTION, image="elsewhere:1"))
    with pytest.raises(LeakError, match=r"notes/ledger\.txt"):
        store.pin("v1")


def test_pin_audits_only_selected_tasks_once(store, task_factory):
    task_factory.make_unbuilt_task("a", "nowhere")
    task_factory.make_unbuilt_task("b", "past")
    store.add(task_factory.tasks_directory)
    bench = store.pin("v1", "a")
    log = store.log()
    assert get_verdicts(store) == {"a": "unproven", "b": None}
    shutil.rmtree(store.path / "packs")
    assert (store.pin("v1", "a"), store.log()) == (bench, log)


@pytest.mark.parametrize("where", ["verdict!=leak", "verdict=unproven"])
def test_pin_audits_before_filtering_by_verdict(store, task_factory, where):
    task_factory.make_unbuilt_task("a", "nowhere")
    task_factory.make_unbuilt_task("b", "past")
    store.add(task_factory.tasks_directory)
    bench = store.pin("v1", where=where)
    assert get_verdicts(store, "v1") == {"a": "unproven"}
    assert (get_verdicts(store)["b"], store.pin("v1", where=where)) == ("leak", bench)


def test_pin_counts_unproven_tasks_alongside_unbuilt_leak(store, task_factory, run_cli):
    store.add(task_factory.make_unbuilt_task("a", "past"))
    store.add(task_factory.make_task("b", NO_SIGNATURE), image=task_factory.make_image("nowhere"))
    assert "1 unproven task" in run_cli("pin", "v1", "--allow-leaks").stderr


def test_pin_does_not_fetch_content_of_tasks_that_cannot_leak(store, pool, tmp_path):
    revision = store.add(pool).revision
    store.push(tmp_path / "remote")
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone")
    shutil.rmtree(tmp_path / "remote")
    for name, where in ("v1", ()), ("v2", "verdict!=leak"):
        bench = clone.pin(name, where=where)
        assert (bench.revision, bench.unbuilt, bench.unproven) == (revision, 3, 3)
    assert len(clone.log()) == 1


@pytest.mark.parametrize("is_built", [False, True])
def test_pin_refuses_restored_leak(store, task_factory, run_cli, is_built):
    if is_built:
        image = task_factory.make_image("copy")
        old_revision = store.add(task_factory.make_task(), image=image, allow_leaks=True).revision
    else:
        old_revision = store.add(task_factory.make_unbuilt_task("a", "past")).revision
    store.add(task_factory.make_task(), image=task_factory.make_image("nowhere"))
    store.pin("repaired", require="clean")
    store.restore("a", source=old_revision)
    run_cli("pin", "v1", status=4)
    store.retire("a", note="it leaks")
    store.restore("a")
    run_cli("pin", "v1", status=4)
    run_cli("pin", "v1", "--at", old_revision, status=4)
    run_cli("pin", "v1", "--at", "repaired")
