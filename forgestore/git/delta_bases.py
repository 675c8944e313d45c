"""Select delta bases: each version of a blob or tree uses the next newer version as its base."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from graphlib import TopologicalSorter

from forgestore.git.objects import COMMIT, SHA1, TREE, parse_commit_links

_MAX_CHAIN_DEPTH = 50  # git's default


def select_delta_bases(objects: Mapping[str, tuple[int, bytes]]) -> dict[str, str | None]:
    """Return the id of each object's delta base, ordered so that bases precede their deltas.

    The newest version of a path has no base.
    """
    bases: dict[str, str | None] = {}
    latest_by_path: dict[bytes, tuple[str, int]] = {}
    for path, object_id in _walk_newest_first(objects):
        base, depth = latest_by_path.get(path, (None, 0))
        if base is None or depth == _MAX_CHAIN_DEPTH or objects[base][0] != objects[object_id][0]:
            base = None
            depth = 0
        bases[object_id] = base
        latest_by_path[path] = (object_id, depth + 1)
    return bases | {object_id: None for object_id in objects if object_id not in bases}


def _walk_newest_first(objects: Mapping[str, tuple[int, bytes]]) -> Iterator[tuple[bytes, str]]:
    """Yield the path and id of each reachable tree and blob in `objects`, newest first.

    Paths are only grouping keys, so they are the raw modes and names of tree entries, concatenated.
    """
    unvisited_ids = set(map(bytes.fromhex, objects))
    id_size = SHA1.id_size
    commits = {}
    for object_id, (object_type, data) in objects.items():
        if object_type == COMMIT:
            with suppress(ValueError):  # the pack's reader validates commits
                commits[bytes.fromhex(object_id)] = parse_commit_links(data)
    sorter = TopologicalSorter({object_id: parents for object_id, (_, parents) in commits.items()})
    unvisited_ids -= commits.keys()
    # Parents sort first, so the newest commit is at the top of the stack.
    stack = [
        (b"", commits[object_id][0]) for object_id in sorter.static_order() if object_id in commits
    ]
    while stack:
        path, raw_id = stack.pop()
        if raw_id in unvisited_ids:
            unvisited_ids.remove(raw_id)
            yield path, raw_id.hex()
            object_type, data = objects[raw_id.hex()]
            entries = SHA1.split_tree(data) if object_type == TREE else ()
            stack += [
                (path + entry[:-id_size], entry[-id_size:])
                for entry in entries
                if entry[-id_size:] in unvisited_ids
            ]
