"""Test the warnings about history that sealing does not remove."""

from tests.helpers.common import snapshot_directory
from tests.leaks.seal.cases import build_case
from tests.leaks.seal.repository_builder import run_git, write_file
from tests.leaks.seal.support import seal_in_place


def seal_and_get_notes(directory):
    return [
        (note.path.removeprefix(f"{directory}/"), note.reason)
        for note in seal_in_place(directory).notes
    ]


def test_mismatched_submodule_is_reported(tmp_path):
    repo = build_case(tmp_path, "submodule") / "repo"
    run_git(repo / "lib", "checkout -q origin/main")
    assert run_git(repo, "submodule status").startswith("+")
    assert [path for path, _ in seal_and_get_notes(repo)] == ["lib"]
    run_git(repo, "submodule -q update")
    assert seal_and_get_notes(repo) == []


def test_lfs_cache_shared_with_unrelated_repository_is_preserved(tmp_path):
    repo = build_case(tmp_path, "branch") / "repo"
    unrelated_repo = tmp_path / "tool.git"
    run_git(tmp_path, "init -q --bare --template=", unrelated_repo)
    write_file(tmp_path / "cache/objects/ab/cd" / ("abcd" * 16), "large")
    for repository in (repo, unrelated_repo):
        run_git(repository, "config lfs.storage", tmp_path / "cache")
    initial_snapshot = snapshot_directory(tmp_path / "cache")
    assert [path for path, _ in seal_and_get_notes(tmp_path)] == ["cache/objects"]
    assert snapshot_directory(tmp_path / "cache") == initial_snapshot


def test_external_worktree_with_relative_path_is_reported(tmp_path):
    repo = build_case(tmp_path, "branch") / "repo"
    run_git(repo, "worktree add -q ../review next")
    write_file(repo / ".git/worktrees/review/gitdir", "../../../../review/.git\n")
    assert [path for path, _ in seal_and_get_notes(repo)] == [f"{tmp_path}/review/.git"]


def test_other_vcs_history_without_git_dir_is_preserved(tmp_path):
    write_file(tmp_path / ".hg/store/00changelog.i", "history")
    assert [path for path, _ in seal_and_get_notes(tmp_path)] == [".hg"]
    assert (tmp_path / ".hg").exists()
