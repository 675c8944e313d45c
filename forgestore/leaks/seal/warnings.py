"""Warnings about history that sealing does not remove."""

from collections.abc import Iterator, Sequence

from forgestore.base.encoding import to_text
from forgestore.base.seal_mode import Mode
from forgestore.errors import Problem
from forgestore.fs.protocol import FileSystem, is_within, join_path
from forgestore.git.discovery import DOT_GIT
from forgestore.leaks.seal.classify import RepositoryClassification
from forgestore.leaks.seal.external_paths import OTHER_VCS_DIRECTORIES
from forgestore.leaks.seal.reachability import SourceRepository
from forgestore.leaks.seal.repository_info import (
    get_ancestors,
    get_gitlinks,
    get_head,
    list_object_directories,
)

_MAX_COMPARED_CHECKOUTS = 16
_UNCHANGED_SUFFIX = "and is left unchanged"


def find_classification_warnings(
    files: FileSystem, classification: RepositoryClassification, workdir: str, mode: Mode
) -> Iterator[Problem]:
    if classification.checkouts and not classification.in_scope and mode != "history":
        yield Problem(workdir, "contains no checkout, so all checkouts keep their history")
    names = files.list_directory(workdir)
    for name in OTHER_VCS_DIRECTORIES:
        if name in names and DOT_GIT not in names:
            reason = "is the history of another version control system, and is not sealed"
            yield Problem(join_path(workdir, name), reason)
    yield from _find_descendant_checkouts(classification.checkouts)
    for parent in classification.checkouts:
        yield from _find_mismatched_submodules(parent, classification.checkouts)


def find_external_warnings(
    source: SourceRepository, root: str, preserved_paths: Sequence[str]
) -> Iterator[Problem]:
    """Warn about `preserved_paths`, and about alternates and linked worktrees outside `root`."""
    files = source.file_system
    paths = source.paths
    for path in preserved_paths:
        yield Problem(path, f"contains history of {paths.path}, {_UNCHANGED_SUFFIX}")
    for alternate in list_object_directories(source)[1:]:
        if not is_within(alternate, root):
            yield Problem(alternate, f"is an alternate of {paths.path}, {_UNCHANGED_SUFFIX}")
    if paths.git_directory != paths.common_directory:
        return
    worktrees_directory = f"{paths.common_directory}/worktrees"
    for name in files.list_directory(worktrees_directory):
        pointer = to_text(source.read_common_file(f"worktrees/{name}/gitdir") or b"").strip()
        real_path = files.resolve_path(join_path(f"{worktrees_directory}/{name}", pointer))
        if real_path and not is_within(real_path, root):
            reason = f"is a linked worktree of {paths.path}, and loses its repository"
            yield Problem(real_path, reason)


def _find_descendant_checkouts(checkouts: list[SourceRepository]) -> Iterator[Problem]:
    if 1 < len(checkouts) <= _MAX_COMPARED_CHECKOUTS:
        heads = {checkout.paths.path: get_head(checkout) for checkout in checkouts}
        for checkout in checkouts:
            ancestors = get_ancestors(checkout) - {heads[checkout.paths.path]}
            for path, head in heads.items():
                if head in ancestors:
                    reason = f"is sealed separately, and contains later commits of {path}"
                    yield Problem(checkout.paths.path, reason)


def _find_mismatched_submodules(
    parent: SourceRepository, checkouts: list[SourceRepository]
) -> Iterator[Problem]:
    """Warn about submodules that are not at the commit that `parent` records.

    `git reset --hard` and `git checkout` do not update submodules.
    """
    work_tree = parent.paths.path
    nested_checkouts = [
        checkout
        for checkout in checkouts
        if checkout is not parent and is_within(checkout.paths.path, work_tree)
    ]
    gitlinks = get_gitlinks(parent) if nested_checkouts else {}
    for checkout in nested_checkouts:
        path = checkout.paths.path
        if path in gitlinks and gitlinks[path] != get_head(checkout):
            reason = f"is not at the commit that {work_tree} records, and may expose later commits"
            yield Problem(path, f"{reason}; run `git submodule update` before sealing")
