"""Test that an unreadable repository is refused unchanged, and that sealing runs no code."""

import os

import pytest

from forgestore import ForgestoreError, seal_target
from forgestore.fs.local import LocalFileSystem
from forgestore.leaks.seal.planner import SealPlanner
from tests.helpers.common import snapshot_directory
from tests.leaks.seal.cases import build_case, find_leaks, find_regressions
from tests.leaks.seal.repository_builder import run_git, write_file
from tests.leaks.seal.support import build_or_skip_case, seal_in_place


def make_file_corruptor(pattern, transform):
    def corrupt_file(directory):
        path = min(directory.glob(pattern))
        data = transform(path.read_bytes())
        path.unlink()
        if data is not None:
            path.write_bytes(data)

    return corrupt_file


def make_bit_flipper(pattern, offset):
    return make_file_corruptor(
        pattern, lambda data: data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]
    )


def make_object_corruptor(revision, transform):
    def corrupt_object(directory):
        object_id = run_git(directory.parent, "rev-parse", revision)
        make_file_corruptor(f"objects/{object_id[:2]}/{object_id[2:]}", transform)(directory)

    return corrupt_object


def make_config_appender(text):
    return make_file_corruptor("config", lambda data: data + text.encode())


def delete_content(_):
    return None


PACK_GLOB = "objects/pack/*.pack"
INDEX_GLOB = "objects/pack/*.idx"
FORMAT_VERSION_PREFIX = "[core]\nrepositoryformatversion="
CORRUPTIONS = {
    "format": ("branch", make_config_appender(f"{FORMAT_VERSION_PREFIX}2\n"), "format version 2"),
    "extension": (
        "branch",
        make_config_appender(f"{FORMAT_VERSION_PREFIX}1\n[extensions]\nnew=1\n"),
        "extensions.new",
    ),
    "hash": (
        "branch",
        make_config_appender(f"{FORMAT_VERSION_PREFIX}1\n[extensions]\nobjectFormat=b3\n"),
        "objectformat",
    ),
    "config": ("branch", make_config_appender("[unclosed\n"), "config is malformed"),
    "include-loop": ("branch", make_config_appender("[include]\npath=config\n"), "too deeply"),
    "files-elsewhere": (
        "branch",
        make_config_appender("[core]\nworktree=../src\n"),
        "core.worktree",
    ),
    "no-head": ("branch", make_file_corruptor("HEAD", delete_content), "HEAD is missing"),
    "invalid-head": (
        "branch",
        make_file_corruptor("HEAD", lambda _: b"ref: ../../x\n"),
        "not a valid branch name",
    ),
    "emptied-branch": (
        "branch",
        make_file_corruptor("refs/heads/main", lambda _: b""),
        "does not point to a commit",
    ),
    "ref-cycle": (
        "branch",
        make_file_corruptor("refs/heads/main", lambda _: b"ref: HEAD\n"),
        "does not point to a commit",
    ),
    "packed-refs": (
        "packed-refs",
        make_file_corruptor("packed-refs", lambda data: data + b"junk\n"),
        "not a valid ref",
    ),
    "index": ("branch", make_bit_flipper("index", 30), "checksum"),
    "index-version": ("branch", make_bit_flipper("index", 6), "unsupported .* version 258"),
    "index-empty": (
        "branch",
        make_file_corruptor("index", lambda _: b""),
        "unsupported signature",
    ),
    "index-extension": (
        "branch",
        make_file_corruptor("index", lambda data: data[:-20] + b"next" + bytes(24)),
        "extension b'next'",
    ),
    "shared-index": (
        "sha256-split-index",
        make_file_corruptor("sharedindex.*", lambda data: data[:-1]),
        "checksum",
    ),
    "no-commit": ("branch", make_object_corruptor("HEAD~", delete_content), "is missing"),
    "no-blob": (
        "branch",
        make_object_corruptor("HEAD:README", delete_content),
        "1 objects are missing",
    ),
    "short-blob": (
        "branch",
        make_object_corruptor("HEAD:README", lambda data: data[:9]),
        "is not a valid git object",
    ),
    "pack": ("pack-unreachable", make_bit_flipper(PACK_GLOB, 200), "checksum"),
    "pack-version": (
        "pack-unreachable",
        make_bit_flipper(PACK_GLOB, 6),
        "unsupported pack",
    ),
    "pack-short": (
        "pack-unreachable",
        make_file_corruptor(PACK_GLOB, lambda data: data[:300]),
        "does not match",
    ),
    "pack-empty": ("pack-unreachable", make_file_corruptor(PACK_GLOB, lambda _: b""), "empty"),
    "idx": ("pack-unreachable", make_bit_flipper(INDEX_GLOB, 1100), "checksum"),
    "no-idx": ("pack-unreachable", make_file_corruptor(INDEX_GLOB, delete_content), "is missing"),
    "no-alternate": (
        "alternates",
        make_file_corruptor("objects/info/alternates", lambda _: b"/gone\n"),
        "missing",
    ),
    "shallow": ("shallow", make_file_corruptor("shallow", lambda _: b"junk\n"), "shallow"),
    "reftable": ("reftable", make_bit_flipper("reftable/*.ref", -9), "checksum"),
    "no-reftable": (
        "reftable",
        make_file_corruptor("reftable/*.ref", delete_content),
        "is missing",
    ),
    "git-crypt": (
        "branch",
        make_config_appender("[filter.c]\nclean=git-crypt clean\n"),
        "filter.c.clean",
    ),
    "filter": ("branch", make_config_appender("[filter.c]\nsmudge=sh .git/c\n"), "filter.c.smudge"),
    "annex": (
        "branch",
        lambda directory: write_file(directory / "annex/objects/a", "a"),
        "git-annex",
    ),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruption_and_unknown_formats_are_refused(tmp_path_factory, monkeypatch, name):
    case, apply_corruption, reason = CORRUPTIONS[name]
    directory = build_or_skip_case(tmp_path_factory.mktemp("case"), case, monkeypatch)
    apply_corruption(directory / "repo/.git")
    initial_snapshot = snapshot_directory(directory)
    with pytest.raises(ForgestoreError, match=reason) as exc_info:
        seal_in_place(directory)
    assert "nothing was changed" in exc_info.value.hint
    assert snapshot_directory(directory) == initial_snapshot
    seal_in_place(directory, "remove")
    assert not (directory / "repo/.git").exists()


def test_one_corrupt_checkout_leaves_all_checkouts_unchanged(tmp_path):
    build_case(tmp_path, "nested-repo")
    make_bit_flipper("index", 30)(tmp_path / "repo/.git")
    initial_snapshot = snapshot_directory(tmp_path)
    with pytest.raises(ForgestoreError):
        seal_in_place(tmp_path)
    assert snapshot_directory(tmp_path) == initial_snapshot


@pytest.mark.parametrize("mode", ["history", "squash", "remove"])
def test_seal_runs_no_programs(tmp_path, monkeypatch, mode):
    repo = build_case(tmp_path / "case", "keep-dirty") / "repo"
    bin_directory = tmp_path / "bin"
    for key in ("core.fsmonitor", "filter.x.clean", "filter.x.process", "core.pager"):
        run_git(repo, "config", key, bin_directory / "git")
    write_file(repo / ".git/info/attributes", "* filter=x\n")
    hooks = ("reference-transaction", "post-index-change", "pre-commit", "post-checkout")
    for path in [bin_directory / "git", *(repo / ".git/hooks" / name for name in hooks)]:
        write_file(path, f"#!/bin/sh\n: > {tmp_path}/ran\n")
        path.chmod(0o755)
    monkeypatch.setenv("PATH", str(bin_directory), prepend=os.pathsep)
    seal_in_place(repo, mode)
    assert not (tmp_path / "ran").exists()
    assert list(repo.glob(".git/hooks/*")) == []


def test_unrelated_repositories_and_files_are_unchanged(tmp_path):
    directory = build_case(tmp_path / "case", "branch")
    unrelated_repo = tmp_path / "other"
    write_file(unrelated_repo / "tool.py", "print()\n")
    for command in ("init -qb main", "add -A", "commit -qm Tool", "branch spare"):
        run_git(unrelated_repo, command)
    run_git(unrelated_repo, "clone -q --bare --no-local .", directory / "opt/tool.git")
    run_git(unrelated_repo, "bundle create -q", directory / "opt/tool.bundle", "--all")
    write_file(
        directory / "opt/truncated.bundle", (directory / "opt/tool.bundle").read_bytes()[:-150]
    )
    write_file(directory / "opt/webpack/0.pack", "no pack of git's")
    write_file(directory / "opt/empty.bundle", "")
    initial_snapshot = snapshot_directory(directory / "opt")
    result = seal_in_place(directory)
    assert [repository.action for repository in result.repositories] == ["kept", "history"]
    assert snapshot_directory(directory / "opt") == initial_snapshot
    assert find_leaks(directory) == []
    assert find_regressions(directory) == []


def test_alternate_outside_target_is_only_reported(tmp_path):
    initial_snapshot = snapshot_directory(build_case(tmp_path, "alternates") / "mirror.git")
    result = seal_in_place(tmp_path / "repo")
    assert [note.path for note in result.notes] == [str(tmp_path / "mirror.git/objects")]
    assert snapshot_directory(tmp_path / "mirror.git") == initial_snapshot
    assert find_regressions(tmp_path) == []


def test_plan_records_commits_of_deleted_bundle(tmp_path, monkeypatch):
    directory = build_or_skip_case(tmp_path / "case", "bundle-thin", monkeypatch)
    tip = run_git(directory / "repo", "bundle list-heads ../new.bundle").split()[0]
    root = str(directory)

    def create_staging_path(work_tree):
        return tmp_path / "staging"

    planner = SealPlanner(LocalFileSystem(), root, root, "history", create_staging_path, [tip])
    plan = planner.build_plan()
    assert plan.ids_before == {tip}
    assert plan.ids_after == set()
    assert plan.paths_to_delete == [f"{root}/new.bundle"]


def test_partial_clone_without_remote_is_sealed(tmp_path, monkeypatch):
    directory = build_or_skip_case(tmp_path, "partial-trees", monkeypatch)
    run_git(directory / "repo", "remote remove origin")
    seal_in_place(tmp_path)
    assert (find_leaks(tmp_path), find_regressions(tmp_path)) == ([], [])


@pytest.mark.parametrize("mode", ["history", "squash", "remove"])
def test_seal_without_in_place_changes_nothing(tmp_path, mode):
    initial_snapshot = snapshot_directory(build_case(tmp_path, "alternates"))
    dry_run_result = seal_target(tmp_path, mode=mode)
    assert (dry_run_result.applied, snapshot_directory(tmp_path)) == (False, initial_snapshot)
    assert dry_run_result.repositories == seal_in_place(tmp_path, mode).repositories
