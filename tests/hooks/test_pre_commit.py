"""Tests for hooks/pre-commit, run by git and by the pre-commit framework."""

import os
import shutil
import subprocess

import pytest

from tests.helpers.common import PROJECT_ROOT, make_task, run_git


def run_command(directory, *command):
    process = subprocess.run(command, cwd=directory, capture_output=True, errors="replace")
    return process.returncode, process.stdout + process.stderr


def run_git_commit(directory, *options):
    return run_command(directory, "git", "commit", "-qm", "change", *options)


def init_repository(directory):
    run_git(directory, "init")
    run_git(directory, "add", ".")
    run_git(directory, "commit", "-m", "first")
    shutil.copy(PROJECT_ROOT / "hooks/pre-commit", directory / ".git/hooks")
    return directory


@pytest.fixture
def work_tree(pool):
    """A repository where gamma was invalid before the hook existed, and beta has SHA256SUMS."""
    (pool / "gamma/task.toml").write_text("[")
    checksums = run_command(pool / "beta", "sha256sum", "tests/test.sh")[1]
    (pool / "beta/SHA256SUMS").write_text(checksums)
    return init_repository(pool)


def test_hook_validates_staged_content_of_modified_packages(work_tree):
    task_file = work_tree / "alpha/task.toml"
    valid_text = task_file.read_text()
    task_file.write_text("[")
    run_git(work_tree, "add", ".")
    task_file.write_text(valid_text + "# more\n")
    exit_status, output = run_git_commit(work_tree / "beta")
    assert exit_status == 1
    assert output.startswith("alpha")
    assert "gamma" not in output
    run_git(work_tree, "add", ".")
    task_file.write_text("[")
    assert run_git_commit(work_tree) == (0, "1 package: all valid\n")
    assert run_git_commit(work_tree, "-a")[0] == 1


@pytest.mark.parametrize(
    ("deleted_path", "expected_status"),
    [("alpha/task.toml", 1), ("beta/tests", 1), ("alpha", 0), (".", 0)],
)
def test_hook_validates_packages_with_deleted_files(work_tree, deleted_path, expected_status):
    run_git(work_tree, "rm", "-r", "--cached", deleted_path)
    assert run_git_commit(work_tree)[0] == expected_status


def test_hook_ignores_files_outside_packages(work_tree):
    (work_tree / "gamma.md").write_text("Notes.\n")
    run_git(work_tree, "add", ".")
    assert run_git_commit(work_tree) == (0, "")


@pytest.mark.parametrize("quote_path", ["true", "false"])
def test_hook_handles_special_characters_in_names(work_tree, quote_path):
    run_git(work_tree, "config", "core.quotePath", quote_path)
    special_names = ["a\nb", 'a"', "a\\", "$(a) *", os.fsdecode(b"\xff"), "é"]
    task = make_task(
        work_tree / '-a "b"\n*' / "é 1", {f"tests/{name}": "x" for name in special_names}
    )
    checksums = subprocess.check_output(
        ["sha256sum", *(f"tests/{name}" for name in special_names)], cwd=task
    )
    (task / "SHA256SUMS").write_bytes(checksums)
    run_git(work_tree, "add", ".")
    assert run_git_commit(work_tree)[0] == 0
    (task / "tests/a\nb").write_text("changed")
    exit_status, output = run_git_commit(work_tree, "-a")
    assert (exit_status, output.count("does not match"), output.count("missing")) == (1, 1, 0)


def test_hook_validates_package_at_repository_root(tmp_path):
    work_tree = init_repository(make_task(tmp_path / "solo"))
    (work_tree / "instruction.md").write_text("Anew.\n")
    assert run_git_commit(work_tree, "-a") == (0, "1 package: all valid\n")


def test_hook_validates_complete_package_in_sparse_checkout(work_tree):
    run_git(work_tree, "sparse-checkout", "set", "alpha/solution")
    (work_tree / "alpha/instruction.md").write_text("Anew.\n")
    assert run_git_commit(work_tree, "-a") == (0, "1 package: all valid\n")


def test_pre_commit_framework_runs_hook(work_tree, tmp_path):
    if not shutil.which("pre-commit"):
        pytest.skip("pre-commit is not installed")
    source = tmp_path / "source"
    shutil.copytree(PROJECT_ROOT / "hooks", source / "hooks")
    shutil.copy(PROJECT_ROOT / ".pre-commit-hooks.yaml", source)
    revision = run_git(init_repository(source), "rev-parse", "HEAD").strip()
    (work_tree / ".pre-commit-config.yaml").write_text(
        f"repos: [{{repo: '{source}', rev: '{revision}', hooks: [{{id: forgestore-check}}]}}]\n"
    )
    run_git(work_tree, "add", ".")
    assert run_command(work_tree, "pre-commit", "install", "--overwrite")[0] == 0
    exit_status, output = run_command(work_tree, "pre-commit", "run", "--all-files")
    assert (exit_status, "gamma" in output) == (1, True)
    run_git(work_tree, "rm", "beta/tests/test.sh")
    exit_status, output = run_git_commit(work_tree)
    assert (exit_status, "beta" in output, "gamma" in output) == (1, True, False)
