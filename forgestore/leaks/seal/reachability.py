"""Find the objects to retain: HEAD's ancestors, their tags, and all their trees and blobs."""

import stat
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from forgestore.base.concurrency import fork_map
from forgestore.base.encoding import to_text
from forgestore.fs.protocol import join_path
from forgestore.git import config, objects
from forgestore.git.index import GitIndexEntry
from forgestore.git.object_database import ObjectLocation
from forgestore.git.objects import COMMIT, GITLINK, TREE
from forgestore.git.repository import GitRepository

TAG_PREFIX = b"refs/tags/"

_FILE_TYPES_BY_MODE = {b"100644": stat.S_IFREG, b"40000 ": stat.S_IFDIR}
_FILE_TYPE_MASK = 0o170000
_MIN_TREES_PER_WORKER = 1000


class PeeledTag(NamedTuple):
    """A tag's commit, and the tag `objects` that point to it. A lightweight tag has none."""

    objects: list[bytes]
    commit: bytes

    @property
    def id(self) -> bytes:
        return self.objects[0] if self.objects else self.commit


@dataclass
class RetainedState:
    """The refs, index and objects that a new `.git` will contain.

    `is_partial` is true for a partial clone in which some objects were never fetched.
    """

    head: bytes | None
    commit_count: int
    tags: dict[bytes, PeeledTag]
    index: list[GitIndexEntry] | None
    shallow: set[bytes] = field(default_factory=set)
    locations: set[ObjectLocation] = field(default_factory=set)
    is_partial: bool = False


class SourceRepository(GitRepository):
    """A repository to seal. Ancestry follows parents, never dates, grafts or replace refs."""

    @cached_property
    def ancestors(self) -> dict[bytes, tuple[bytes, list[bytes]]]:
        """The tree and the parents of HEAD and of each of its ancestors, by commit id."""
        get_object = self.database.read_object
        parse_links = objects.parse_commit_links
        shallow = self.shallow_commits
        grafts = to_text(self.read_common_file("info/grafts") or b"")
        commits: dict[bytes, tuple[bytes, list[bytes]]] = {}
        pending_commits = list(filter(None, [self.head[1]]))
        while pending_commits:
            commit = pending_commits.pop()
            if commit not in commits:
                tree, parents = parse_links(get_object(commit, COMMIT))
                if grafts and commit.hex() in grafts and not all(map(self.has_object, parents)):
                    shallow.add(commit)  # grafts truncated history before shallow clones existed
                commits[commit] = tree, [] if commit in shallow else parents
                pending_commits += commits[commit][1]
        return commits

    @cached_property
    def gitmodules(self) -> config.GitSettings:
        path = join_path(self.paths.path, ".gitmodules")
        return dict(config.read_config_entries(self.file_system, path))

    def clear_caches(self) -> None:
        """Free the cached data, since a directory may contain hundreds of repositories."""
        for name in ("database", "ancestors", "index", "refs"):
            vars(self).pop(name, None)

    def has_object(self, object_id: bytes) -> bool:
        return object_id in self.database.locations

    def find_ancestor_tags(self) -> dict[bytes, PeeledTag]:
        peeled_tags = {
            name: self.database.peel_tags(object_id)
            for name, object_id in self.refs.resolve_refs(TAG_PREFIX).items()
        }
        return {
            name: PeeledTag(tag_objects, commit)
            for name, (tag_objects, commit) in peeled_tags.items()
            if commit and commit in self.ancestors
        }


def collect_history(source: SourceRepository) -> RetainedState:
    """Return the refs, index and objects of `source` that `history` mode retains."""
    ancestors = source.ancestors
    index = source.index
    retained = RetainedState(
        source.head[1],
        len(ancestors),
        source.find_ancestor_tags(),
        index,
        source.shallow_commits & ancestors.keys(),
    )
    index_entries = [
        entry for entry in index or () if not entry.is_intent_to_add or source.has_object(entry.id)
    ]
    trees = [entry.id for entry in index_entries if stat.S_ISDIR(entry.mode)]
    trees += [tree for tree, _ in ancestors.values()]
    object_ids = list(ancestors)
    object_ids += [object_id for tag in retained.tags.values() for object_id in tag.objects]
    object_ids += [entry.id for entry in index_entries if entry.mode != GITLINK]
    retained.locations, missing_ids = find_reachable_locations(source, trees, object_ids)
    if missing_ids and not source.is_partial:
        message = f"{len(missing_ids)} objects are missing, such as {min(missing_ids).hex()}"
        raise ValueError(message)
    retained.is_partial = bool(missing_ids)
    return retained


def find_reachable_locations(
    source: SourceRepository, trees: Collection[bytes], object_ids: Collection[bytes]
) -> tuple[set[ObjectLocation], set[bytes]]:
    """Return the locations of `trees`, their contents and `object_ids`, and the missing ids."""
    locations, missing_ids = _walk_trees(source, [], object_ids)
    # Trees that are adjacent in a pack share the most entries.
    sorted_trees = sorted(trees, key=lambda object_id: source.database.locations.get(object_id, 0))
    walk_trees = partial(_walk_trees, source)
    worker_results = fork_map.map_in_forks(walk_trees, sorted_trees, _MIN_TREES_PER_WORKER)
    for worker_locations, worker_missing_ids in worker_results:
        locations.update(worker_locations)
        missing_ids.update(worker_missing_ids)
    return locations, missing_ids


def _walk_trees(
    source: SourceRepository, trees: Collection[bytes], object_ids: Collection[bytes] = ()
) -> tuple[set[ObjectLocation], set[bytes]]:
    """Walk `trees` breadth-first, and return the reachable locations and the missing ids.

    Nearly every entry also occurs in another tree, so set operations remove duplicates before the
    per-entry loop. Each level is read in pack order, in which a delta follows its base.
    """
    read_object = source.database.read_at_location
    locations = source.database.locations
    object_format = source.object_format
    split_tree = object_format.split_tree
    id_size = object_format.id_size
    reachable_locations = set[ObjectLocation]()
    visited_trees = set[ObjectLocation]()
    visited_entries = set[bytes]()
    missing_ids = set[bytes]()

    def locate_objects(ids: Collection[bytes]) -> set[ObjectLocation]:
        resolved_locations: set[Any] = set(map(locations.get, ids))
        if None in resolved_locations:
            missing_ids.update(object_id for object_id in ids if object_id not in locations)
            resolved_locations.remove(None)
        return resolved_locations

    while trees or object_ids:
        reachable_locations |= locate_objects(object_ids)
        pending_trees = locate_objects(trees) - visited_trees
        entries = set[bytes]()
        visited_trees |= pending_trees
        for object_type, data in map(read_object, sorted(pending_trees)):
            if object_type != TREE or (data and data[-id_size - 1]):
                raise ValueError("a tree is malformed")
            entries.update(split_tree(data))
        entries -= visited_entries
        visited_entries |= entries
        subtree_ids = list[bytes]()
        blob_ids = list[bytes]()
        for entry in entries:
            file_type = _FILE_TYPES_BY_MODE.get(entry[:6])
            if file_type is None:
                file_type = int(entry[: entry.find(b" ")], 8) & _FILE_TYPE_MASK
            if file_type == stat.S_IFDIR:
                subtree_ids.append(entry[-id_size:])
            elif file_type != GITLINK:
                blob_ids.append(entry[-id_size:])
        trees = subtree_ids
        object_ids = blob_ids
    return reachable_locations | visited_trees, missing_ids
