"""Queries on the repositories that sealing finds. Most return a default on corruption."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from forgestore.base.encoding import to_bytes, to_text
from forgestore.fs.protocol import is_within, join_path, read_file, walk_paths
from forgestore.git import objects
from forgestore.git.discovery import DOT_GIT
from forgestore.git.objects import BLOB, COMMIT, GITLINK, TREE
from forgestore.git.repository import translate_git_errors
from forgestore.leaks.seal.reachability import SourceRepository


def list_checked_out_paths(source: SourceRepository) -> list[str]:
    """Return the top-level paths of a checkout that exist both on disk and in HEAD."""

    def read_head_names() -> list[bytes]:
        tree = source.read_head_tree_id()
        data = source.database.read_object(tree, TREE) if tree else b""
        return [entry.name for entry in source.object_format.parse_tree(data)]

    work_tree = source.paths.work_tree
    existing_names = set(source.file_system.list_directory(work_tree)) if work_tree else set()
    if not existing_names:
        return []
    tracked_names = map(to_text, read_or_default(read_head_names, list[bytes]()))
    return [join_path(source.paths.path, name) for name in tracked_names if name in existing_names]


def find_uncommitted_files(
    source: SourceRepository, paths: Sequence[str], copies: Iterable[SourceRepository]
) -> Iterator[str]:
    """Yield the files at or below `paths` whose content is not in HEAD.

    Submodules that are in `copies` are skipped, because they are checked separately.
    """
    excluded_submodules = get_gitlinks(source).keys() & {copy.paths.path for copy in copies}
    excluded_prefixes = tuple(f"{path}/" for path in excluded_submodules)
    files = source.file_system
    tree = source.read_head_tree_id()
    committed_ids = {entry.id for entry in source.database.list_tree_files(tree)} if tree else set()
    descendants = (path for root in paths for path in [root, *walk_paths(files, root)])
    for path in descendants:
        if "/.git/" in path:
            continue
        file_stat = files.stat(path)
        is_exempt = path.startswith(excluded_prefixes) or path.endswith((".pyc", f"/{DOT_GIT}"))
        if file_stat and file_stat.kind == "file" and not is_exempt:
            data = read_file(files, path, objects.MAX_OBJECT_BYTES) or b""
            if source.object_format.compute_id(BLOB, data) not in committed_ids:
                yield path


def get_head(source: SourceRepository) -> bytes | None:
    return read_or_default(lambda: source.head[1], None)


def list_object_directories(source: SourceRepository) -> list[str]:
    """Return the repository's own object directory, followed by its alternates."""
    return read_or_default(lambda: source.object_directories, list[str]())


def get_ancestors(source: SourceRepository) -> set[bytes]:
    return read_or_default(lambda: set(source.ancestors), set[bytes]())


def has_common_commit(repository: SourceRepository, task_checkout: SourceRepository) -> bool:
    """Return whether `repository` and `task_checkout` have a commit in common."""
    with translate_git_errors():
        locations = repository.database.locations
    if any(commit in locations for commit in get_ancestors(task_checkout)):
        return True
    ref_targets = read_or_default(
        lambda: list(repository.refs.resolve_refs().values()), list[bytes]()
    )
    ref_targets += read_or_default(lambda: _list_shallow_parents(repository), list[bytes]())
    commits = (task_checkout.database.peel_tags(ref_target)[1] for ref_target in ref_targets)
    return read_or_default(lambda: any(commits), False)


def _list_shallow_parents(source: SourceRepository) -> list[bytes]:
    """Return the parent commits that are missing from a shallow clone."""
    boundary_commits = (
        source.database.read_object(commit_id, COMMIT)
        for commit_id in source.shallow_commits
        if source.has_object(commit_id)
    )
    return [parent for data in boundary_commits for parent in objects.parse_commit_links(data)[1]]


def is_tracked(checkout: SourceRepository, path: str) -> bool:
    """Return whether the index of `checkout` contains `path` or any path below it."""
    if not is_within(path, checkout.paths.path):
        return False
    relative_path = to_bytes(posixpath.relpath(path, checkout.paths.path))
    entries = read_or_default(lambda: checkout.index, None) or ()
    prefix = relative_path + b"/"
    return any(entry.path == relative_path or entry.path.startswith(prefix) for entry in entries)


def get_gitlinks(checkout: SourceRepository) -> dict[str, bytes]:
    """Return the commit id of each submodule in the index, by path."""
    entries = read_or_default(lambda: checkout.index, None) or ()
    return {
        join_path(checkout.paths.path, to_text(entry.path)): entry.id
        for entry in entries
        if entry.mode == GITLINK
    }


def read_or_default[T](read_value: Callable[[], T], default: T) -> T:
    """Return `read_value()`, or `default` if the repository is corrupt.

    Corruption in a checkout is reported when it is sealed. In other repositories it is ignored.
    """
    with suppress(ValueError), translate_git_errors():
        return read_value()
    return default
