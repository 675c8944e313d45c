"""Find the paths outside a repository's `.git` that store its history."""

from collections.abc import Collection

from forgestore.fs.protocol import is_within, join_path
from forgestore.git import discovery, lfs
from forgestore.git.discovery import DOT_GIT
from forgestore.leaks.seal.reachability import SourceRepository
from forgestore.leaks.seal.repository_info import is_tracked, read_or_default

OTHER_VCS_DIRECTORIES = (".jj", ".sl", ".hg", ".bzr", "_darcs", ".pijul", ".git-rewrite")
"""Directories that store a work tree's history. `git filter-branch` creates `.git-rewrite`."""

_SYMLINKABLE_NAMES = ("objects", "refs", "logs", "packed-refs", "reftable", "rr-cache", "svn")


def find_history_paths(source: SourceRepository) -> list[str]:
    """Return the paths that store the history of `source`, except a checkout's own `.git`."""
    files = source.file_system
    paths = source.paths
    names = files.list_directory(paths.git_directory)
    if paths.objects_directory == paths.git_directory:
        object_names = list(filter(discovery.is_object_subdirectory, names))
        if len(object_names) < len(names):
            return [join_path(paths.git_directory, name) for name in object_names]
    symlink_targets = [
        files.resolve_path(f"{paths.git_directory}/{name}") for name in _SYMLINKABLE_NAMES
    ]
    history_paths = [
        paths.git_directory,
        paths.common_directory,
        *filter(None, [*symlink_targets, find_lfs_cache(source)]),
    ]
    own_git_dir = join_path(paths.work_tree, DOT_GIT) if paths.work_tree else None
    return [
        path
        for path in remove_nested_paths(history_paths + find_other_vcs_directories(source))
        if not (own_git_dir and is_within(path, own_git_dir))
    ]


def find_other_vcs_directories(source: SourceRepository) -> list[str]:
    if not source.paths.work_tree:
        return []
    paths = (join_path(source.paths.work_tree, name) for name in OTHER_VCS_DIRECTORIES)
    return [
        path
        for path in paths
        if source.file_system.list_directory(path) and not is_tracked(source, path)
    ]


def find_lfs_cache(source: SourceRepository) -> str | None:
    """Return the LFS cache of `source`, or None.

    The config can name any directory, so the directory must also have the layout of a cache.
    """
    files = source.file_system
    directory = read_or_default(lambda: files.resolve_path(lfs.get_cache_directory(source)), None)
    if not directory:
        return None
    if not any(map(discovery.is_object_subdirectory, files.list_directory(directory))):
        return None
    is_internal = is_within(directory, source.paths.common_directory)
    return directory if is_internal or not is_tracked(source, directory) else None


def remove_nested_paths(paths: Collection[str]) -> list[str]:
    outermost_paths: list[str] = []
    for path in sorted(set(paths), key=lambda path: path.split("/")):
        if not (outermost_paths and is_within(path, outermost_paths[-1])):
            outermost_paths.append(path)
    return outermost_paths
