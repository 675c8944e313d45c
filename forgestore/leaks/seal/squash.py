"""Squash the current tracked files into one root commit that has the nearest version tag."""

import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from forgestore.base.encoding import to_bytes, to_text
from forgestore.fs.protocol import join_path, read_file
from forgestore.git import lfs, objects
from forgestore.git.index import GitIndexEntry
from forgestore.git.objects import BLOB, COMMIT, GITLINK, TAG, TREE, TreeEntry
from forgestore.leaks.seal import reachability
from forgestore.leaks.seal.reachability import (
    TAG_PREFIX,
    PeeledTag,
    RetainedState,
    SourceRepository,
)

_FILE_MODE = 0o100644
_EXECUTABLE_MODE = 0o100755
_MAX_CANDIDATE_TAGS = 10  # as in `git describe`


def squash_history(source: SourceRepository, new_heads: Mapping[str, bytes]) -> RetainedState:
    """Create the squashed commit, and return the state to retain.

    `new_heads` maps the checkouts that are already sealed, including submodules, to their new
    HEADs.
    """
    database = source.database
    old_head = source.head[1]
    current_entries = (
        _refresh_entry(source, entry, new_heads) for entry in _list_tracked_entries(source)
    )
    index = sorted(filter(None, current_entries))
    tree = _store_trees(source, index)
    timestamp = objects.parse_timestamp(database.read_object(old_head, COMMIT)) if old_head else 0
    identity = b"forgestore <forgestore@localhost> %d +0000" % timestamp
    commit_template = b"tree %s\nauthor %s\ncommitter %s\n\nInitial commit\n"
    head = database.add_object(COMMIT, commit_template % (tree.hex().encode(), identity, identity))
    tags = {}
    for name, old_tag in _find_nearest_version_tag(source):
        short_name = name.removeprefix(TAG_PREFIX)
        tag_template = b"object %s\ntype commit\ntag %s\ntagger %s\n\n%s\n"
        data = tag_template % (head.hex().encode(), short_name, identity, short_name)
        tags[name] = PeeledTag([database.add_object(TAG, data)] if old_tag.objects else [], head)
    object_ids = [head, *(tag.id for tag in tags.values())]
    locations, _ = reachability.find_reachable_locations(source, [tree], object_ids)
    return RetainedState(head, 1, tags, index, locations=locations)


def _list_tracked_entries(source: SourceRepository) -> Iterator[GitIndexEntry]:
    entries = source.index
    if entries is None:
        tree = source.read_head_tree_id()
        entries = [GitIndexEntry.from_mode(b"", stat.S_IFDIR, tree)] if tree else []
    for entry in {entry.path: entry for entry in entries}.values():  # one stage per conflict
        if not stat.S_ISDIR(entry.mode):
            yield entry
        elif source.file_system.stat(join_path(source.paths.path, to_text(entry.path))):
            yield from (
                GitIndexEntry.from_mode(*tree_entry)
                for tree_entry in source.database.list_tree_files(entry.id, entry.path)
            )


def _refresh_entry(
    source: SourceRepository, old_entry: GitIndexEntry, new_heads: Mapping[str, bytes]
) -> GitIndexEntry | None:
    """Return an index entry for the current state of a tracked path, or None if it is deleted."""
    files = source.file_system
    path = join_path(source.paths.path, to_text(old_entry.path))
    directory = posixpath.dirname(path)
    # Git does not follow symlinks in parent directories.
    file_stat = files.stat(path) if files.resolve_path(directory) == directory else None
    if file_stat and file_stat.kind == "folder" and old_entry.mode == GITLINK:
        mode = GITLINK
        object_id = new_heads.get(path, old_entry.id)
    elif file_stat and file_stat.target is not None:
        mode = stat.S_IFLNK
        object_id = source.database.add_object(BLOB, to_bytes(file_stat.target))
    elif file_stat and file_stat.kind == "file":
        config_key = "core.filemode" if stat.S_ISREG(old_entry.mode) else "core.symlinks"
        if source.get_boolean_setting(config_key, default=True) or old_entry.mode == GITLINK:
            mode = _EXECUTABLE_MODE if file_stat.mode & stat.S_IXUSR else _FILE_MODE
        else:
            mode = old_entry.mode
        object_id = _store_blob(source, path, old_entry.id)
    else:
        return None
    if (mode, object_id) == (old_entry.mode, old_entry.id) and not old_entry.stage:
        return GitIndexEntry(old_entry.path, object_id, old_entry.stat_data)
    return GitIndexEntry.from_mode(old_entry.path, mode, object_id)


def _store_blob(source: SourceRepository, path: str, staged_id: bytes) -> bytes:
    """Store the file at `path` as a blob without running filters, and return its id.

    If CRLF conversion or an LFS pointer reproduces `staged_id`, that blob is stored instead.
    """
    read_content = partial(read_file, source.file_system, path, objects.MAX_OBJECT_BYTES)
    data = read_content() or b""
    compute_blob_id = partial(source.object_format.compute_id, BLOB)
    object_id = compute_blob_id(data)
    if object_id != staged_id:
        for cleaned_data in data.replace(b"\r\n", b"\n"), lfs.compute_pointer(data):
            if compute_blob_id(cleaned_data) == staged_id:
                return source.database.add_object(BLOB, cleaned_data)
    return source.database.add_lazy_object(object_id, lambda: (BLOB, read_content() or b""))


def _store_trees(source: SourceRepository, index: list[GitIndexEntry]) -> bytes:
    entries_by_directory: dict[bytes, list[TreeEntry]] = defaultdict(list)
    for entry in index:
        directory, name = posixpath.split(entry.path)
        if not {b"", b".", b"..", b".git"}.isdisjoint(entry.path.split(b"/")):
            raise ValueError(f"the index contains the invalid path {to_text(entry.path)!r}")
        entries_by_directory[directory].append(TreeEntry(name, entry.mode, entry.id))
        while directory and (directory := posixpath.dirname(directory)) not in entries_by_directory:
            entries_by_directory[directory] = []
    for path in sorted(filter(None, entries_by_directory), reverse=True):
        directory, name = posixpath.split(path)
        tree = source.database.add_object(TREE, objects.encode_tree(entries_by_directory[path]))
        entries_by_directory[directory].append(TreeEntry(name, stat.S_IFDIR, tree))
    return source.database.add_object(TREE, objects.encode_tree(entries_by_directory[b""]))


def _find_nearest_version_tag(source: SourceRepository) -> list[tuple[bytes, PeeledTag]]:
    """Return the tag containing a digit that `git describe --tags` would select, or None."""
    version_tags = {
        name: tag for name, tag in source.find_ancestor_tags().items() if re.search(b"[0-9]", name)
    }
    tagged_commits = {tag.commit for tag in version_tags.values()}

    def walk_ancestors(start: bytes | None, stop_commits: set[bytes]) -> set[bytes]:
        visited_commits = set[bytes]()
        pending_commits = [start] if start else []
        while pending_commits:
            if (commit := pending_commits.pop()) not in visited_commits:
                visited_commits.add(commit)
                pending_commits += () if commit in stop_commits else source.ancestors[commit][1]
        return visited_commits

    def get_timestamp(object_id: bytes, object_type: int) -> int:
        return objects.parse_timestamp(source.database.read_object(object_id, object_type))

    frontier = sorted(
        walk_ancestors(source.head[1], tagged_commits) & tagged_commits,
        key=lambda commit: (-get_timestamp(commit, COMMIT), commit),
    )
    nearest_commit = max(
        frontier[:_MAX_CANDIDATE_TAGS],
        key=lambda commit: len(walk_ancestors(commit, set())),
        default=None,
    )
    candidates = [(name, tag) for name, tag in version_tags.items() if tag.commit == nearest_commit]
    # Sort the newest annotated tag first, and lightweight tags last.
    candidates.sort(
        key=lambda tag_item: -get_timestamp(tag_item[1].id, TAG) if tag_item[1].objects else 1
    )
    return candidates[:1]
