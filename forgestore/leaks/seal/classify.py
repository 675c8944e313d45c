"""Classify repositories as checkouts to seal, copies of them, or unrelated to the task."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from forgestore.base.encoding import to_text
from forgestore.fs.protocol import DirectoryListing, FileSystem, is_within, join_path, read_file
from forgestore.git import bundle, discovery
from forgestore.git.discovery import DOT_GIT
from forgestore.git.objects import BLOB
from forgestore.leaks.seal import external_paths, recovery
from forgestore.leaks.seal.reachability import SourceRepository
from forgestore.leaks.seal.repository_info import (
    get_ancestors,
    get_gitlinks,
    get_head,
    has_common_commit,
    is_tracked,
    list_checked_out_paths,
    list_object_directories,
    read_or_default,
)

_MAX_SAMPLE_FILES = 64
_MAX_SAMPLE_FILE_BYTES = 16 << 20
_MAX_REINITIALIZED_COMMITS = 2  # created by `rm -rf .git; git init` and a setup step


@dataclass
class RepositoryClassification:
    """The repositories of a target, grouped by how they are handled.

    The seal mode applies to the checkouts in `in_scope`. The other `checkouts` keep their history.
    `copies` and `bundles` map each item to the reason for its removal.
    """

    checkouts: list[SourceRepository] = field(default_factory=list)
    in_scope: list[SourceRepository] = field(default_factory=list)
    copies: dict[SourceRepository, str] = field(default_factory=dict)
    unrelated: list[SourceRepository] = field(default_factory=list)
    bundles: dict[str, str] = field(default_factory=dict)
    stale_paths: list[str] = field(default_factory=list)


def classify_repositories(files: FileSystem, root: str, workdir: str) -> RepositoryClassification:
    """Find and classify every repository below `root`.

    Raise a ValueError that names the file if a repository's objects cannot be listed.
    """
    listings = list(files.walk_directories(root))
    stale_paths = list(recovery.find_stale_paths(listings))
    repositories = [
        SourceRepository(files, paths)
        for paths in discovery.find_repositories_in_listings(files, listings)
        if not any(is_within(join_path(paths.path, DOT_GIT), path) for path in stale_paths)
    ]
    shared_git_dirs = {  # the repositories that have linked worktrees
        repository.paths.common_directory
        for repository in repositories
        if repository.paths.work_tree
        and repository.paths.git_directory != repository.paths.common_directory
    }
    work_trees = [
        repository
        for repository in repositories
        if repository.paths.work_tree
        and not (repository.paths.git_directory in shared_git_dirs and _is_bare(repository))
    ]
    # Git searches upward from the workdir, so an enclosing checkout also belongs to the task.
    enclosing_paths = [
        repository.paths.path
        for repository in work_trees
        if is_within(workdir, repository.paths.path)
    ]
    scope = max(enclosing_paths, key=len, default=workdir)
    below_scope = [
        repository for repository in work_trees if is_within(repository.paths.path, scope)
    ]
    in_scope = [repository for repository in below_scope if not _is_hidden(repository, scope)]
    candidates = below_scope if in_scope else work_trees
    task_checkouts = in_scope or [
        repository for repository in work_trees if not _is_hidden(repository, root)
    ]
    detector = _CopyDetector(files, scope, task_checkouts)
    copies = {
        repository: reason
        for repository in candidates
        if repository.paths.path != scope
        and (reason := detector.get_checkout_removal_reason(repository))
    }
    for parent in candidates:
        reason = f"is a submodule of a different commit of {parent.paths.path}"
        copies |= dict.fromkeys(_find_stale_submodules(parent, candidates), reason)
    checkouts = [repository for repository in candidates if repository not in copies]
    detector.task_checkouts = [
        repository for repository in task_checkouts if repository not in copies
    ]
    replaced_paths = [join_path(repository.paths.path, DOT_GIT) for repository in checkouts]
    for checkout in checkouts:
        replaced_paths += external_paths.find_other_vcs_directories(checkout)
    classification = RepositoryClassification(
        checkouts, detector.task_checkouts if in_scope else [], copies, stale_paths=stale_paths
    )
    for repository in repositories:
        is_replaced = not repository.paths.work_tree and any(
            is_within(repository.paths.git_directory, path) for path in replaced_paths
        )
        if repository not in candidates and not is_replaced:
            if reason := detector.get_repository_removal_reason(repository, checkouts):
                copies[repository] = reason
            # A standalone object directory may only resemble a repository.
            elif repository.paths.objects_directory != repository.paths.git_directory:
                classification.unrelated.append(repository)
    handled_repositories = [*checkouts, *copies, *classification.unrelated]
    handled_paths = [*stale_paths, *replaced_paths]
    handled_paths += [repository.paths.common_directory for repository in handled_repositories]
    for path in _find_bundle_paths(listings, handled_paths):
        if any(is_tracked(checkout, path) for checkout in checkouts):
            continue
        if reason := detector.get_bundle_removal_reason(path):
            classification.bundles[path] = reason
    return classification


@dataclass
class _CopyDetector:
    """Detects copies and parts of the task's repositories."""

    files: FileSystem
    scope: str
    task_checkouts: list[SourceRepository]

    def get_checkout_removal_reason(self, checkout: SourceRepository) -> str | None:
        """Return why `checkout` duplicates a checkout and may leak later commits, or None."""
        paths = checkout.paths
        other_checkouts = [
            other_checkout
            for other_checkout in self.task_checkouts
            if other_checkout is not checkout
        ]
        head = get_head(checkout)
        if head is None:
            return None
        if not list_checked_out_paths(checkout):
            is_duplicate = any(
                list_checked_out_paths(other_checkout)
                and has_common_commit(checkout, other_checkout)
                for other_checkout in other_checkouts
            )
            if is_duplicate or self._was_moved(checkout):
                return "is a `.git` that was moved out of its checkout"
        for other_checkout in other_checkouts:
            is_linked = (
                paths.common_directory == other_checkout.paths.git_directory != paths.git_directory
            )
            is_inside = is_within(paths.path, other_checkout.paths.path)
            is_nested = is_inside and not is_tracked(other_checkout, paths.path)
            is_related = (is_linked or is_nested) and has_common_commit(checkout, other_checkout)
            if is_related and head not in get_ancestors(other_checkout):
                return f"is at a commit outside the history of {other_checkout.paths.path}"
        return None

    def get_repository_removal_reason(
        self, repository: SourceRepository, checkouts: Sequence[SourceRepository]
    ) -> str | None:
        """Return why `repository` is a copy or a part of a task's repository, or None."""
        paths = repository.paths
        core_paths = f"{paths.git_directory}/HEAD", paths.objects_directory
        if any(is_tracked(checkout, path) for checkout in checkouts for path in core_paths):
            return None  # tracked test data belongs to the checkout, like any other file
        for task_checkout in self.task_checkouts:
            objects_directory = self.files.resolve_path(paths.objects_directory)
            if objects_directory in list_object_directories(task_checkout):
                is_linked = paths.git_directory != paths.common_directory
                relation = "a linked worktree" if is_linked else "an alternate"
                return f"is {relation} of {task_checkout.paths.path}"
            if has_common_commit(repository, task_checkout):
                return f"shares commits with {task_checkout.paths.path}"
        if self._was_moved(repository):
            return "is a `.git` that was moved out of its checkout"
        return None

    def get_bundle_removal_reason(self, path: str) -> str | None:
        """Return why the bundle at `path` is a copy of a task checkout's history, or None."""

        def shares_commit(checkout: SourceRepository) -> bool:
            commit_ids = bundle.iter_commit_ids(self.files, path, checkout.object_format)
            commits = (checkout.database.peel_tags(commit_id)[1] for commit_id in commit_ids)
            return read_or_default(lambda: any(commits), False)

        checkout = next(filter(shares_commit, self.task_checkouts), None)
        return f"shares commits with {checkout.paths.path}" if checkout else None

    def _was_moved(self, repository: SourceRepository) -> bool:
        """Return whether `repository` tracks the files of a directory that has no history."""
        nearby_directories = [
            self.scope,
            *(join_path(self.scope, name) for name in self.files.list_directory(self.scope)),
        ]
        if is_within(repository.paths.git_directory, self.scope):
            nearby_directories.append(posixpath.dirname(repository.paths.git_directory))
        checkouts_by_path = {checkout.paths.path: checkout for checkout in self.task_checkouts}
        has_no_work_files = not list_checked_out_paths(repository)

        def has_no_history(directory: str) -> bool:
            if task_checkout := checkouts_by_path.get(directory):
                if task_checkout is repository:
                    return False
                return len(get_ancestors(task_checkout)) <= _MAX_REINITIALIZED_COMMITS
            if any(is_within(directory, checkout_path) for checkout_path in checkouts_by_path):
                return False
            return has_no_work_files and not self.files.stat(join_path(directory, DOT_GIT))

        directories = filter(self.files.list_directory, dict.fromkeys(nearby_directories))
        candidates = filter(has_no_history, directories)
        matches = (self._matches_directory(repository, directory) for directory in candidates)
        return read_or_default(lambda: any(matches), False)

    def _matches_directory(self, repository: SourceRepository, directory: str) -> bool:
        """Return whether `directory` has many of HEAD's files, mostly as blobs in `repository`."""
        tree = repository.read_head_tree_id()
        if not tree:
            return False
        sample = islice(repository.database.list_tree_files(tree), _MAX_SAMPLE_FILES)
        names = [to_text(entry.name) for entry in sample]
        contents = list(self._read_sample_files(directory, names))
        blob_ids = (repository.object_format.compute_id(BLOB, data) for data in contents)
        matching_count = sum(map(repository.has_object, blob_ids))
        return 4 * len(contents) >= len(names) and 2 * matching_count >= len(contents) > 0

    def _read_sample_files(self, directory: str, names: list[str]) -> Iterator[bytes]:
        for path in (join_path(directory, name) for name in names):
            file_stat = self.files.stat(path)
            file_size = file_stat.size if file_stat and file_stat.kind == "file" else 0
            if 0 < file_size < _MAX_SAMPLE_FILE_BYTES:
                yield read_file(self.files, path) or b""


def _find_bundle_paths(listings: list[DirectoryListing], handled_paths: list[str]) -> list[str]:
    handled_prefixes = tuple(f"{path}/" for path in handled_paths)
    candidates = (
        join_path(path, name)
        for path, names in listings
        for name in names
        if name.endswith(bundle.BUNDLE_SUFFIXES)
    )
    return [path for path in candidates if not f"{path}/".startswith(handled_prefixes)]


def _find_stale_submodules(
    parent: SourceRepository, checkouts: list[SourceRepository]
) -> Iterator[SourceRepository]:
    """Yield the stale submodules of `parent`: those on disk but not in its current commit.

    Their nested submodules are included.
    """
    work_tree = parent.paths.path
    modules_directory = f"{parent.paths.git_directory}/modules"
    submodules = [
        checkout
        for checkout in checkouts
        if is_within(checkout.paths.git_directory, modules_directory)
        and is_within(checkout.paths.path, work_tree)
    ]
    if submodules and (gitmodules := read_or_default(lambda: parent.gitmodules, None)) is not None:
        paths = (path for key, path in gitmodules.items() if key.endswith(".path"))
        registered_paths = {*get_gitlinks(parent), *(join_path(work_tree, path) for path in paths)}
        yield from (
            checkout
            for checkout in submodules
            if not any(is_within(checkout.paths.path, path) for path in registered_paths)
        )


def _is_bare(source: SourceRepository) -> bool:
    """Return whether `source` was never checked out, as when it only backs linked worktrees."""
    if source.file_system.stat(f"{source.paths.git_directory}/index"):
        return False
    is_declared_bare = read_or_default(lambda: source.get_boolean_setting("core.bare"), False)
    return is_declared_bare or not list_checked_out_paths(source)


def _is_hidden(checkout: SourceRepository, root: str) -> bool:
    """Return whether `checkout` is in a dot directory below `root`, like ~/.pyenv or ~/.cargo."""
    return "/." in checkout.paths.path.removeprefix(root.rstrip("/"))
