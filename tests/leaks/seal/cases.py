"""Test cases for the 48 common locations in which a repository can contain a task's solution.

A case is a directory that represents an image's file system. It has the checkout in `repo/` and
the oracle's expected values in `case.json`. Some cases contain absolute paths, so they must be
sealed where they were built.
"""

import hashlib
import json
import random
import shutil
import tempfile
from pathlib import Path

from tests.leaks.seal.oracle import describe_work_tree, find_leaks, find_regressions, get_seal_mode
from tests.leaks.seal.repository_builder import (
    CALC_SOURCE,
    REFLOG_OPTION,
    STATE_COMMANDS,
    RepositoryBuilder,
    commit_files,
    list_object_ids,
    run_git,
    run_git_raw,
    write_file,
)

__all__ = ["CASES", "build_case", "find_leaks", "find_regressions", "get_seal_mode"]

TAG_RELEASE_COMMAND = "tag -am {message} v2.0"
NEXT_BRANCH_REFSPEC = "main:refs/heads/next"


def add_dated_tag(builder, day):
    run_git(builder.upstream, "checkout -q --detach", builder.base)
    commit_files(
        builder.upstream, builder.markers["message"], {"src/calc.py": builder.solution}, day=day
    )
    builder.fetch_release_tag("tag v2.0")


def add_submodule(builder):
    submodule_builder = builder.create_nested_project("lib").fetch_refspec(
        "main:refs/remotes/origin/main"
    )
    builder.run_commands(
        "submodule -q add https://example.invalid/lib.git lib", "submodule -q absorbgitdirs"
    )
    commit_files(builder.repo, "Add lib", {})
    builder.expect_unchanged("submodule status")
    return submodule_builder


def add_alternate(builder):
    builder.run_commands("clone -q --bare --no-local {upstream} ../mirror.git")
    builder.add_file(".git/objects/info/alternates", "../../../mirror.git/objects\n")
    builder.run_commands("repack -qadl")
    for directory in (builder.repo / ".git/objects").glob("??"):
        shutil.rmtree(directory)


def add_stale_worktree(builder):
    builder.add_loose_objects().run_commands("worktree add -q --detach ../review {fix}")
    shutil.rmtree(builder.repo.parent / "review")


def run_failing_am(builder):
    patches = [
        run_git_raw(builder.upstream, "format-patch", "-1", "--stdout", revision)
        for revision in (builder.tip, builder.fix)
    ]
    run_git_raw(builder.repo, "am", data=b"".join(patches), check=False)


def add_lfs_object(builder, content):
    """Write `content` to the LFS cache, and return the pointer file that references it."""
    oid = hashlib.sha256(content.encode()).hexdigest()
    builder.add_file(f".git/lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}", content.encode())
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(content)}\n"


def remove_solution_from_source(builder, *, is_committed):
    """Remove the solution from the work tree only, or in a new commit if `is_committed`.

    HEAD or its parent still contains the solution, so a seal must squash but keep the tag.
    """
    builder.add_loose_objects()
    builder.run_commands("reset -q --hard {fix}")
    builder.add_file("src/calc.py", CALC_SOURCE)
    if is_committed:
        commit_files(builder.repo, "Remove the implementation", {}, day=12)
    builder.overrides |= {"history": "drop", **dict.fromkeys(STATE_COMMANDS)}
    builder.expect_unchanged("describe --tags --abbrev=0")


def add_uncommitted_changes(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    builder.add_file("README", "staged\n")
    builder.add_file("new.txt", "staged\n")
    builder.run_commands("add README new.txt")
    builder.add_file("README", "staged, then edited\n").add_file("notes é.txt", "untracked\n")
    builder.add_file("build/ext.so", "ignored\n").expect_unchanged("diff --cached --full-index")
    (builder.repo / "tests/test_calc.py").unlink()


def add_special_file_modes(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    builder.add_file("run.sh", "#!/bin/sh\n")
    builder.add_file("build/tracked", "x")
    builder.run_commands("add -f build")
    (builder.repo / "run.sh").chmod(0o755)
    (builder.repo / "link").symlink_to("src/calc.py")
    (builder.repo / "dangling").symlink_to("/no/such/file")
    commit_files(builder.repo, "Add tools", {})
    builder.expect_unchanged("ls-files --stage")


def add_merge_commit(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC).run_commands("checkout -qb side v0.1")
    commit_files(builder.repo, "Side work", {"side.txt": "side\n"})
    builder.run_commands(
        "tag v0.2", "checkout -q main", "merge -q --no-ff -m Merge side", "branch -qd side"
    )
    builder.expect_unchanged(
        "rev-list --parents HEAD", "log -p --full-index --no-abbrev", "tag --merged HEAD"
    )


def add_clock_skewed_tag(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    commit_files(builder.repo, "Made on a fast clock", {"a.txt": "a\n"}, day=5)
    builder.run_commands("tag v1.1")
    commit_files(builder.repo, "Made on a true clock", {"b.txt": "b\n"}, day=4)


def add_local_settings(builder):
    builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
    builder.run_commands("config core.fileMode false")
    builder.add_file(".git/info/exclude", "venv/\n")
    builder.add_file("venv/pyvenv.cfg", "home = /usr\n")
    (builder.repo / "README").chmod(0o755)


CASES = {
    "clean": lambda builder: None,
    "clone-reset": lambda builder: (
        builder.run_in_upstream(TAG_RELEASE_COMMAND)
        .clone_upstream("--no-local")
        .run_commands("reset -q --hard {base}")
    ),
    "clone-detached": lambda builder: (
        builder.run_in_upstream(TAG_RELEASE_COMMAND)
        .clone_upstream("--no-local")
        .run_commands("checkout -q {base}")
    ),
    "branch": lambda builder: builder.fetch_refspec(NEXT_BRANCH_REFSPEC),
    "remote-tracking": lambda builder: builder.fetch_refspec("main:refs/remotes/upstream/main"),
    "tag-lightweight": lambda builder: builder.fetch_release_tag("tag v2.0"),
    "tag-annotated": lambda builder: builder.fetch_release_tag(TAG_RELEASE_COMMAND),
    "tag-nested": lambda builder: builder.fetch_release_tag(
        "tag -am {message} inner", "tag -am Outer v2.0 inner"
    ),
    "tag-backdated": lambda builder: add_dated_tag(builder, day=1),
    "tag-same-second": lambda builder: add_dated_tag(builder, day=2),
    "tag-blob": lambda builder: builder.fetch_release_tag("tag v2.0 {fix}:src/calc.py"),
    "packed-refs": lambda builder: builder.fetch_refspec("main:refs/heads/{name}").run_commands(
        "pack-refs --all"
    ),
    "reflog": lambda builder: builder.add_loose_objects().run_commands(
        *(f"{REFLOG_OPTION} checkout -q {revision}" for revision in ("{fix}", "main"))
    ),
    "stash": lambda builder: builder.add_file("src/calc.py", "{solution}").run_commands(
        "stash -qm {message}"
    ),
    "orig-head": lambda builder: builder.add_loose_objects().run_commands(
        "reset -q --hard {fix}", "reset -q --hard {base}"
    ),
    "fetch-head": lambda builder: builder.run_in_upstream("branch {name}").run_commands(
        "fetch -q --no-tags {upstream} {name}"
    ),
    "merge-head": lambda builder: builder.add_loose_objects().run_commands(
        "merge -q --no-commit --no-ff -s ours {fix}"
    ),
    "loose-dangling": lambda builder: builder.add_loose_objects(),
    "pack-unreachable": lambda builder: builder.fetch_refspec(NEXT_BRANCH_REFSPEC).run_commands(
        "repack -qadfn", "branch -qD next"
    ),
    "pack-keep": lambda builder: builder.add_packed_objects("--keep"),
    "pack-cruft": lambda builder: builder.add_loose_objects().run_commands("repack -qdn --cruft"),
    "pack-tmp": lambda builder: builder.add_file(
        ".git/objects/pack/tmp_pack_Zq81xa", builder.pack_later_objects()[:-20]
    ),
    "commit-graph": lambda builder: builder.add_packed_objects().run_commands("commit-graph write"),
    "multi-pack-index": lambda builder: builder.add_packed_objects().run_commands(
        "repack -qdn", "multi-pack-index write"
    ),
    "notes": lambda builder: builder.run_commands("notes add -m {solution} HEAD"),
    "refs-replace": lambda builder: builder.add_loose_objects().run_commands("replace v0.1 {fix}"),
    "refs-pull": lambda builder: builder.fetch_refspec("main:refs/pull/7/head"),
    "refs-original": lambda builder: builder.fetch_refspec("main:refs/original/refs/heads/main"),
    "worktree-stale": add_stale_worktree,
    "submodule": add_submodule,
    "nested-repo": lambda builder: builder.create_nested_project("build/dep").fetch_refspec(
        NEXT_BRANCH_REFSPEC
    ),
    "alternates": add_alternate,
    "rebase-apply": run_failing_am,
    "commit-editmsg": lambda builder: builder.add_file(".git/COMMIT_EDITMSG", "{message}\n"),
    "rr-cache": lambda builder: builder.add_file(
        f".git/rr-cache/{'5e' * 20}/postimage", "{solution}"
    ),
    "lost-found": lambda builder: builder.add_file("f", "{solution}").run_commands(
        "add f", "rm -qf f", "fsck --lost-found", "prune"
    ),
    "lfs-cache": lambda builder: add_lfs_object(builder, builder.solution),
    "config-names": lambda builder: builder.run_commands(
        "remote add fork https://example.invalid/{name}.git",
        "config branch.{name}.description {message}",
    ),
    "shallow": lambda builder: (
        builder.run_in_upstream("branch old {base}")
        .clone_upstream("--no-local --depth 2 -b old")
        .fetch_refspec(f"--depth 1 {NEXT_BRANCH_REFSPEC}")
    ),
    "past-in-head": lambda builder: remove_solution_from_source(builder, is_committed=False),
    "past-in-parent": lambda builder: remove_solution_from_source(builder, is_committed=True),
    "keep-tags": lambda builder: builder.fetch_release_tag(TAG_RELEASE_COMMAND).expect_unchanged(
        "describe", "show-ref --tags v0.1 v1.0"
    ),
    "keep-late-ancestor-tag": add_clock_skewed_tag,
    "keep-dirty": add_uncommitted_changes,
    "keep-modes": add_special_file_modes,
    "keep-merges": add_merge_commit,
    "keep-local-settings": add_local_settings,
    "keep-branch-name": lambda builder: (
        builder.fetch_refspec(NEXT_BRANCH_REFSPEC)
        .run_commands("branch -m dev/1.x")
        .expect_unchanged("symbolic-ref HEAD")
    ),
}


def build_case(directory, name, seed=0, cases=CASES):
    """Build the case `name` in a new or empty `directory`, and return the directory."""
    rng = random.Random(f"{seed}/{name}")
    markers = {
        marker_type: f"{marker_type}-{rng.randbytes(12).hex()}"
        for marker_type in ("code", "message", "name")
    }
    with tempfile.TemporaryDirectory() as temp_directory:
        builder = RepositoryBuilder(
            directory / "repo", Path(temp_directory, "up"), markers
        ).create_history()
        cases[name](builder)
        non_ancestor_ids = {
            object_id
            for upstream, base_ids in builder.base_object_ids.items()
            for object_id in list_object_ids(upstream) - base_ids
        }
    case = {
        "name": name,
        "history": "keep",
        "markers": markers,
        "future_ids": sorted(non_ancestor_ids),
        "worktree": describe_work_tree(builder.repo),
        "probes": [
            [str(path.relative_to(directory)), command, run_git(path, command)]
            for path, command in builder.probes
        ],
        **{
            state_key: run_git(builder.repo, command)
            for state_key, command in STATE_COMMANDS.items()
            if state_key not in builder.overrides
        },
        **builder.overrides,
    }
    write_file(directory / "case.json", json.dumps(case, indent=1) + "\n")
    return directory
