"""Test how files, variables and repositories outside a checkout affect its seal."""

import pytest

from forgestore import ForgestoreError, audit_target, seal_target
from tests.helpers.common import make_tar, make_task
from tests.helpers.images import make_image
from tests.image.layers import make_layer
from tests.leaks.audit.support import (
    GOLD_TASK,
    HIDDEN_TEST,
    LEDGER_PATH,
    ORIGINAL_SOURCE,
    audit_layers,
    summarize_audit,
)
from tests.leaks.seal.images.support import make_unrelated_repository, read_members
from tests.leaks.seal.repository_builder import run_git


def seal_and_get_actions(directory, layers, task=None, mode="auto", **settings):
    make_image(directory / "in.tar", layers, **{"WorkingDir": "/repo"} | settings)
    package = task and make_task(directory / "task", task)
    result = seal_target(
        directory / "in.tar", mode=mode, task=package, output=directory / "out.tar"
    )
    return {repository.path: repository.action for repository in result.repositories}


def test_auto_mode_keeps_commit_named_by_image_file(project, tmp_path):
    task = {"tests/test.sh": '#!/bin/sh\nBASE=$(cat /var/base)\ngit diff "$BASE"..HEAD\n'}
    base_id_layer = make_tar({"var/base": project.base.encode() + b"\n"})
    assert seal_and_get_actions(tmp_path, [project.layer], task) == {"/repo": "squash"}
    actions = seal_and_get_actions(tmp_path, [project.layer, base_id_layer], task)
    assert actions == {"/repo": "history"}


@pytest.mark.parametrize("variable_source", ["verifier", "environment", "image", "alias"])
def test_commit_named_by_variable_is_not_dropped(project, tmp_path, variable_source):
    task = {"tests/test.sh": "#!/bin/sh\ngit checkout $FIX -- tests\n"}
    if variable_source == "alias":
        task = {"tests/test.sh": f'GIT="git -C /repo"\n$GIT checkout {project.fix} -- tests\n'}
    elif variable_source != "image":
        task["task.toml"] = f'[{variable_source}.env]\nFIX = "{project.fix}"\n'
    variables = [f"FIX={project.fix}"] if variable_source == "image" else []
    with pytest.raises(ForgestoreError, match=f"needs the object {project.fix}"):
        seal_and_get_actions(tmp_path, [project.layer], task, Env=variables)


def test_tool_repository_in_workdir_is_not_treated_as_task_checkout(project, tmp_path):
    make_unrelated_repository(tmp_path / "home/root/.pyenv")
    layers = [project.layer, make_layer(*read_members(tmp_path / "home"))]
    expected = {"/repo": "history", "/root/.pyenv": "history"}
    assert seal_and_get_actions(tmp_path, layers, mode="remove", WorkingDir="/root") == expected
    actions = seal_and_get_actions(tmp_path, layers, mode="remove", WorkingDir="/")
    assert actions == expected | {"/repo": "removed"}


@pytest.mark.parametrize("subdirectory", ["shop", ".git"])
def test_part_of_checkout_is_neither_sealed_nor_clean(tmp_path, subdirectory):
    repo = make_unrelated_repository(tmp_path / "repo")
    (repo / "shop").mkdir()
    (repo / "shop/ledger.py").write_text(ORIGINAL_SOURCE)
    run_git(repo, "add -A")
    with pytest.raises(ForgestoreError, match=f"only part of the checkout {repo}"):
        seal_target(repo / subdirectory, in_place=True)
    result = audit_target(repo / subdirectory, task=make_task(tmp_path / "task", GOLD_TASK))
    assert result.verdict == "unproven"


def test_directory_untracked_by_enclosing_checkout_is_sealed(tmp_path):
    outer_repo = make_unrelated_repository(tmp_path / "outer")
    inner_repo = make_unrelated_repository(outer_repo / "work/inner")
    [report] = seal_target(inner_repo.parent, in_place=True).repositories
    assert report.dropped_refs == ["refs/heads/stable"]


def test_worktree_outside_target_is_reported(tmp_path):
    run_git(repo := make_unrelated_repository(tmp_path / "repo"), "worktree add -q ../other stable")
    assert [note.path for note in seal_target(repo).notes] == [f"{tmp_path}/other/.git"]


def test_hidden_tests_directory_in_workdir_leaks(tmp_path):
    task = GOLD_TASK | {"tests/hidden/test_ledger.py": HIDDEN_TEST}
    base_layer = {LEDGER_PATH: ORIGINAL_SOURCE, "app/tests/hidden/test_ledger.py": HIDDEN_TEST}
    result = audit_layers(tmp_path, task=task, base_layer=base_layer)
    assert summarize_audit(result) == ("leak", ["/app/tests/hidden/test_ledger.py"])
