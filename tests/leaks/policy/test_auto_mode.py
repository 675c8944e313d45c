"""Test that `auto` selects the same mode on ingest and for every kind of TARGET."""

import subprocess

import pytest

from forgestore import ForgestoreError, audit_target, seal_target
from tests.helpers.common import snapshot_directory
from tests.helpers.container_tools import make_shell_layer
from tests.leaks.policy.support import (
    NEEDS_ANCESTORS,
    NO_SIGNATURE,
    contains_solution,
    count_commits,
    get_verdicts,
)
from tests.leaks.seal.images.support import read_images, unpack_layers

parametrize_auto_cases = pytest.mark.parametrize(
    ("root_name", "files", "commit_count", "verdict"),
    [
        pytest.param("nowhere", {}, 2, "clean", id="safe"),
        pytest.param("future", {}, 2, "clean", id="in a later commit"),
        pytest.param("past", {}, 1, "clean", id="in an ancestor"),
        pytest.param("head", {}, 1, "clean", id="in HEAD"),
        pytest.param("future", NO_SIGNATURE, 1, "unproven", id="no signature"),
        pytest.param("future", NO_SIGNATURE | NEEDS_ANCESTORS, 2, "unproven", id="history needed"),
        pytest.param("future", NEEDS_ANCESTORS, 2, "clean", id="history needed and safe"),
    ],
)


def seal_target_of_kind(task_factory, target_type, root_name, task):
    """Seal a target, and return the path to audit and the directory that has its files."""
    source = task_factory.directory / "source.tar"
    output = task_factory.directory / "sealed.tar"
    if target_type == "directory":
        root = task_factory.copy_root(root_name)
        seal_target(root / "repo", task=task, in_place=True)
        return root / "repo", root
    if target_type == "tar":
        source.write_bytes(task_factory.make_tar(root_name))
    seal_target(
        source if target_type == "tar" else task_factory.make_image(root_name),
        task=task,
        output=output,
    )
    layers = [output.read_bytes()] if target_type == "tar" else read_images(output)[0].layers
    return output, unpack_layers(layers, task_factory.directory / "unpacked")


@parametrize_auto_cases
def test_auto_mode_on_ingest(
    store, task_factory, unpack_agent_files, root_name, files, commit_count, verdict
):
    add_result = store.add(
        task_factory.make_task("a", files), image=task_factory.make_image(root_name)
    )
    repo = unpack_agent_files() / "repo"
    assert count_commits(repo) == commit_count
    assert not contains_solution(repo)
    assert get_verdicts(store) == {"a": verdict}
    reaudit = store.audit()
    assert (reaudit.verdict, reaudit.revision) == (verdict, add_result.revision)


@parametrize_auto_cases
@pytest.mark.parametrize("target_type", ["directory", "tar", "image"])
def test_auto_mode_on_target(task_factory, target_type, root_name, files, commit_count, verdict):
    task = task_factory.make_task("a", files)
    target, root = seal_target_of_kind(task_factory, target_type, root_name, task)
    assert (count_commits(root / "repo"), contains_solution(root / "repo")) == (commit_count, False)
    assert audit_target(target, task=task).verdict == verdict


@pytest.mark.parametrize("target_type", ["ingest", "directory", "tar", "image"])
def test_task_that_needs_leaking_ancestors_is_refused(store, task_factory, target_type):
    task = task_factory.make_task("a", NEEDS_ANCESTORS)
    with pytest.raises(ForgestoreError) as exc_info:
        if target_type == "ingest":
            store.add(task, image=task_factory.make_image("past"))
        else:
            seal_target_of_kind(task_factory, target_type, "past", task)
    assert "a: has its solution in the history" in str(exc_info.value)
    assert "a/tests/test.sh:2: needs the commits before HEAD" in str(exc_info.value)
    assert not store.image_ls() and not (task_factory.directory / "sealed.tar").exists()
    if target_type == "directory":
        original_files = snapshot_directory(task_factory.root_templates / "past")
        assert snapshot_directory(task_factory.directory / "past") == original_files


def test_auto_mode_keeps_history_without_task(task_factory):
    root = task_factory.copy_root("past")
    seal_target(root / "repo", in_place=True)
    assert count_commits(root / "repo") == 3


def test_tasks_sharing_image_get_separate_modes(store, task_factory, unpack_agent_files):
    added_lines = "".join(f"+the line number {index} of another solution\n" for index in range(4))
    task_factory.make_task("a")
    task_factory.make_task(
        "b", {"solution/gold.patch": f"--- /dev/null\n+++ b/new\n@@ -0,0 +1,4 @@\n{added_lines}"}
    )
    result = store.add(task_factory.tasks_directory, image=task_factory.make_image("past"))
    assert result.verdicts == {"clean": 2}
    assert [count_commits(unpack_agent_files(name) / "repo") for name in "ab"] == [1, 3]


@pytest.mark.parametrize(("root_name", "commit_count"), [("future", 2), ("past", 1)])
def test_auto_mode_on_engine_image_and_container(
    docker, task_factory, run_cli, root_name, commit_count
):
    task = task_factory.make_task()
    docker.load_image(
        [make_shell_layer(), task_factory.make_tar(root_name)], ["app:1"], WorkingDir="/repo"
    )
    docker("run", "-d", "--pull=never", "--network=none", "--name=box", "app:1", "sleep", "600")
    for target in "docker:app:1", "container:box":
        assert "/repo/.git" in run_cli("audit", "--target", target, "--task", task, status=4).stdout
    run_cli("seal", "container:box", "--task", task, "--in-place")
    run_cli("seal", "docker:app:1", "--task", task, "--tag", "app:sealed")
    for target in "docker:app:sealed", "container:box":
        assert run_cli("audit", "--target", target, "--task", task).stdout == "a: clean\n"
    tar = subprocess.check_output(["docker", "cp", "box:/repo", "-"])
    repo = unpack_layers([tar], task_factory.directory / "out") / "repo"
    assert (count_commits(repo), contains_solution(repo)) == (commit_count, False)
    assert "Audited: 1 clean" in run_cli("add", task, "--image", "docker:app:1").stdout
