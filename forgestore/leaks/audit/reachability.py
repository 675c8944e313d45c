"""Compute which of a repository's data is reachable from HEAD. This needs no solution."""

import hashlib
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from forgestore.base.concurrency import fork_map
from forgestore.base.encoding import to_bytes
from forgestore.fs.protocol import FileSystem, is_within, join_path, walk_paths
from forgestore.git import lfs, objects
from forgestore.git.object_database import ObjectDatabase
from forgestore.git.objects import COMMIT, GITLINK
from forgestore.git.repository import GitRepository, translate_git_errors
from forgestore.leaks.audit.agent_view import AgentView, list_tracked_paths

_MIN_TREES_PER_WORKER = 1000
# The paths in which git stores the text of changes that are not in HEAD.
_SAVED_CHANGES_PATH = re.compile(
    r"(?:worktrees/[^/]+/)?(?:rr-cache/.*image|rebase-(?:apply|merge)/|lost-found/|lfs/(?:objects|tmp)/"
    r"|objects/(?:.*/)?tmp_|objects/pack/.*\.pack$)"
)


@dataclass
class ReachableObjects:
    """The ids of all objects reachable from HEAD, the index and the tags on HEAD's ancestors."""

    commits: set[bytes] = field(default_factory=set)
    trees: set[bytes] = field(default_factory=set)
    blobs_and_tags: set[bytes] = field(default_factory=set)

    def __contains__(self, object_id: bytes) -> bool:
        return (
            object_id in self.blobs_and_tags or object_id in self.trees or object_id in self.commits
        )


def find_reachable_objects(repository: GitRepository) -> ReachableObjects:
    database = repository.database
    reachable_objects = ReachableObjects()
    locations = database.locations
    pending_commits = [repository.head[1]]
    root_trees = list[bytes]()
    while pending_commits:
        object_id = pending_commits.pop()
        if object_id and object_id in locations and object_id not in reachable_objects.commits:
            reachable_objects.commits.add(object_id)
            tree, parents = objects.parse_commit_links(database.read_object(object_id, COMMIT))
            root_trees.append(tree)
            if object_id not in repository.shallow_commits:
                pending_commits += parents
    for object_id in repository.refs.resolve_refs(b"refs/tags/").values():
        tags, commit = database.peel_tags(object_id)
        if commit in reachable_objects.commits:
            reachable_objects.blobs_and_tags.update(tags)
    index_entries = [(entry.mode, entry.id) for entry in repository.index or ()]
    reachable_objects.blobs_and_tags.update(
        object_id for mode, object_id in index_entries if mode not in (stat.S_IFDIR, GITLINK)
    )
    root_trees += [object_id for mode, object_id in index_entries if mode == stat.S_IFDIR]
    sorted_trees = sorted(filter(locations.__contains__, root_trees), key=locations.__getitem__)
    walk_trees = partial(_walk_trees, database)
    worker_results = fork_map.map_in_forks(walk_trees, sorted_trees, _MIN_TREES_PER_WORKER)
    for tree_ids, blob_ids in worker_results:
        reachable_objects.trees |= tree_ids
        reachable_objects.blobs_and_tags |= blob_ids
    return reachable_objects


def _walk_trees(database: ObjectDatabase, trees: Sequence[bytes]) -> tuple[set[bytes], set[bytes]]:
    """Return the ids of `trees` and all their subtrees, and the ids of the blobs in them."""
    locations = database.locations
    object_format = database.object_format
    id_size = object_format.id_size
    pending_trees = set(trees)
    tree_ids = set[bytes]()
    blob_ids = set[bytes]()
    visited_entries = set[bytes]()
    while pending_trees:
        tree_ids |= pending_trees
        entries: set[bytes] = set()
        for location in sorted(locations[object_id] for object_id in pending_trees):
            entries.update(object_format.split_tree(database.read_at_location(location)[1]))
        entries -= visited_entries
        visited_entries |= entries
        # An entry starts with its mode, which is 40000 for a tree and 160000 for a submodule.
        subtree_entries = {entry for entry in entries if entry.startswith((b"4", b"04"))}
        leaf_entries = entries - subtree_entries
        blob_ids.update([entry[-id_size:] for entry in leaf_entries if not entry.startswith(b"16")])
        subtree_ids = {entry[-id_size:] for entry in subtree_entries} - tree_ids
        pending_trees = {object_id for object_id in subtree_ids if object_id in locations}
    return tree_ids, blob_ids


def find_task_repositories(view: AgentView) -> Iterator[tuple[GitRepository, list[GitRepository]]]:
    """Yield each of the task's repositories, with the checkouts that may reference its objects."""
    for repository in view.repositories:
        is_submodule = any(
            is_within(repository.paths.git_directory, f"{checkout.paths.git_directory}/modules")
            for checkout in view.checkouts
        )
        if repository in view.checkouts or is_submodule:
            yield repository, [repository]
        elif f"{repository.paths.git_directory}/HEAD" not in view.tracked_paths:
            related_checkouts = [
                checkout for checkout in view.checkouts if _are_related(repository, checkout)
            ]
            if related_checkouts or _was_moved_from_workdir(repository, view):
                yield repository, related_checkouts


def build_parent_lines(view: AgentView) -> Iterator[bytes]:
    """Yield, for each checkout, the `parent` header line that every child of its HEAD contains."""
    for checkout in view.checkouts:
        with suppress(ValueError), translate_git_errors():
            if head := checkout.head[1]:
                yield b"\nparent %s\n" % head.hex().encode()


def find_saved_changes(
    repository: GitRepository, reachable_sets: list[ReachableObjects]
) -> Iterator[str]:
    """Yield the paths of the files in which git stores changes outside its object database."""
    common_directory = repository.paths.common_directory
    indexed_packs = {pack.path for pack in repository.database.packs}
    referenced_lfs_paths = {
        path
        for reachable_objects in reachable_sets
        for _, path in lfs.find_referenced_files(repository, reachable_objects.__contains__)
    }
    for path in walk_paths(repository.file_system, common_directory):
        if (
            _SAVED_CHANGES_PATH.match(path, len(common_directory) + 1)
            and path not in indexed_packs
            and path not in referenced_lfs_paths
        ):
            file_stat = repository.file_system.stat(path)
            if file_stat and file_stat.size:
                yield path


def compute_set_digest(byte_strings: list[bytes]) -> bytes:
    return hashlib.sha256(b"".join(sorted(byte_strings))).digest()


def compute_listing_digest(files: FileSystem, paths: Iterable[str]) -> bytes:
    """Return the digest of each file's path and size, a cheap substitute for hashing its content.

    A history may be too large to read, and any new commit changes a path or a size.
    """
    entries = [
        b"%s\0%d\0" % (to_bytes(path), file_stat.size)
        for path in paths
        if (file_stat := files.stat(path)) and file_stat.kind == "file"
    ]
    return compute_set_digest(entries)


def compute_repository_digest(repository: GitRepository) -> bytes:
    """Return the listing digest of the files of `repository`, which need not be valid."""
    files = repository.file_system
    paths = repository.paths
    directories = {paths.git_directory, paths.common_directory, paths.objects_directory}
    file_paths = {path for directory in directories for path in walk_paths(files, directory)}
    return compute_listing_digest(files, file_paths)


def _are_related(repository: GitRepository, checkout: GitRepository) -> bool:
    with suppress(ValueError), translate_git_errors():
        # A reinitialized repository has different commits but the same tree.
        tree = checkout.read_head_tree_id() if checkout.index else None
        head = checkout.head[1]
        if head in repository.database.locations or tree in repository.database.locations:
            return True
    with suppress(ValueError), translate_git_errors():
        return repository.head[1] in checkout.database.locations
    return False


def _was_moved_from_workdir(repository: GitRepository, view: AgentView) -> bool:
    """Return whether the tracked files of `repository` are in a workdir that has no `.git`."""
    paths = list_tracked_paths(repository)[:64]
    files = view.files
    if view.checkouts or not paths:
        return False

    def contains_most_paths(directory: str) -> bool:
        return 2 * sum(bool(files.stat(join_path(directory, path))) for path in paths) > len(paths)

    if contains_most_paths(repository.paths.path):
        return False
    children = [join_path(view.workdir, name) for name in files.list_directory(view.workdir)]
    return any(map(contains_most_paths, filter(files.list_directory, [view.workdir, *children])))
