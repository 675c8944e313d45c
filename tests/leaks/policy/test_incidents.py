"""Test that the default options detect or remove the leaks that occurred in a real pool."""

import shutil

import pytest

from forgestore import LeakError, audit_target
from tests.leaks.policy.support import (
    PATCH,
    SOLVED_SOURCE,
    STUB_SOURCE,
    contains_solution,
    count_commits,
    get_verdicts,
)
from tests.leaks.seal.repository_builder import run_git


def test_solution_in_head_is_squashed_if_work_tree_has_stubs(
    store, task_factory, unpack_agent_files
):
    original_head_source = run_git(task_factory.root_templates / "head/repo", "show HEAD:ledger.py")
    assert original_head_source + "\n" == SOLVED_SOURCE
    task = task_factory.make_task()
    image = task_factory.make_image("head")
    with pytest.raises(LeakError, match="squash"):
        store.add(task, image=image, seal="history")
    assert store.add(task, image=image).verdicts == {"clean": 1}
    repo = unpack_agent_files() / "repo"
    sealed_head_source = run_git(repo, "show HEAD:ledger.py")
    assert sealed_head_source + "\n" == STUB_SOURCE == (repo / "ledger.py").read_text()
    assert (count_commits(repo), contains_solution(repo)) == (1, False)


@pytest.mark.parametrize(
    "ingest_path", ["archive", "stored", "named", "stored unsealed", "checkout"]
)
def test_every_ingest_path_seals_image(store, task_factory, unpack_agent_files, ingest_path):
    image = task_factory.make_image("future")
    if ingest_path in ("stored", "named", "stored unsealed"):
        store.image_add(image, seal="off" if ingest_path == "stored unsealed" else "auto")
    task = task_factory.make_task(image="app:1")
    if ingest_path == "checkout":
        store.add(task, image=image, seal="off", allow_leaks=True)
        store.checkout("main", task_factory.directory / "out")
        task = task_factory.directory / "out/tasks"
    store.add(task, image={"archive": image, "stored": "app:1"}.get(ingest_path))
    repo = unpack_agent_files() / "repo"
    assert get_verdicts(store) == {"a": "clean"}
    assert count_commits(repo) == 2
    assert not contains_solution(repo)


@pytest.mark.parametrize("is_replaced", [False, True])
@pytest.mark.parametrize("root_name", ["future", "head"])
def test_git_directory_moved_to_root_home_is_removed(
    store, task_factory, unpack_agent_files, root_name, is_replaced
):
    root = task_factory.copy_root(root_name)
    (root / "root").mkdir()
    shutil.move(root / "repo/.git", root / "root/.forge-sealed-git")
    if is_replaced:
        run_git(root / "repo", "init -qb main --template=")
        run_git(root / "repo", "add -A")
        run_git(root / "repo", "commit -qm Sealed")
    task = task_factory.make_task()
    image = task_factory.make_image(root)
    result = audit_target(image, task=task)
    assert result.verdict == "leak"
    assert {finding.path for finding in result.findings} == {"/root/.forge-sealed-git"}
    assert store.add(task, image=image).verdicts == {"clean": 1}
    assert not list(unpack_agent_files().glob("root/.forge-sealed-git/objects/*"))
    assert (unpack_agent_files() / "repo/ledger.py").read_text() == STUB_SOURCE


@pytest.mark.parametrize(
    "script",
    [
        f"patch -R -p1 <<'END'\n{PATCH}END\n",
        f"cat > /tmp/original.py <<'END'\n{SOLVED_SOURCE}END\n",
    ],
    ids=["patch", "file"],
)
def test_setup_script_hidden_in_root_home_is_refused(store, task_factory, script):
    image = task_factory.make_image(
        "nowhere", {"/root/.forge-hidden/setup.sh": f"#!/bin/sh\n{script}"}
    )
    with pytest.raises(LeakError) as exc_info:
        store.add(task_factory.make_task(), image=image)
    assert [problem.path for problem in exc_info.value.problems] == ["/root/.forge-hidden/setup.sh"]
    assert store.ls() == store.image_ls() == []
