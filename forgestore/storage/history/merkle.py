"""Git trees with a SHA256SUMS file in each directory, so that no read depends on SHA-1.

A directory's SHA256SUMS lists its files and the SHA256SUMS of its subdirectories. The digest of the
top-level SHA256SUMS is the revision's root.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from forgestore.base.digest import Digest, sha256
from forgestore.errors import DamageError, make_corruption_error
from forgestore.git.objects import BLOB, SHA1, TREE
from forgestore.storage.history.objects import HistoryObjectStore

_CHECKSUMS_NAME = "SHA256SUMS"
_CHECKSUMS_ENTRY = b"100644 SHA256SUMS\0"
_PATH_OFFSET = 66  # in a checksum line, after the digest and two spaces
_FILE_MODE = 0o100644
_DIRECTORY_MODE = 0o40000
_NAME_PATTERN = re.compile(r"[a-z0-9]+(\.jsonl)?")
_MAX_CHILDREN = 64
_TREE_DEPTH = 3  # the table and two levels of shards
_MAX_CACHED_DIRECTORIES = 2000  # bounds memory during a history traversal


class MerkleNode(NamedTuple):
    """The git id and SHA-256 digest of a directory or a file. File names end in `.jsonl`."""

    id: str
    digest: Digest


class _MerkleDirectory(NamedTuple):
    children: dict[str, MerkleNode]
    checksums_id: str


class NodeChange(NamedTuple):
    path: str
    old_node: MerkleNode | None
    new_node: MerkleNode | None


def is_file(name: str) -> bool:
    return name.endswith(".jsonl")


class MerkleTrees:
    """Reads, compares and updates trees, verifying each read against its SHA-256 digest."""

    def __init__(self, objects: HistoryObjectStore) -> None:
        self._objects = objects
        self._directory_cache: dict[MerkleNode, _MerkleDirectory] = {}

    def read_file(self, file: MerkleNode) -> bytes:
        data = self._objects.read_object(file.id, BLOB)
        if sha256(data) != file.digest:
            raise self._make_mismatch_error(file)
        return data

    def get_children(self, directory: MerkleNode | None) -> Mapping[str, MerkleNode]:
        return self._get_directory(directory).children if directory else {}

    def find_node(self, root: MerkleNode | None, path: str) -> MerkleNode | None:
        for name in path.split("/"):
            root = self.get_children(root).get(name)
        return root

    def iter_changes(
        self, old_root: MerkleNode | None, new_root: MerkleNode | None, prefix: str = ""
    ) -> Iterator[NodeChange]:
        """Yield the files and directories that differ between `old_root` and `new_root`."""
        old_children = self.get_children(old_root)
        new_children = self.get_children(new_root)
        for name in sorted({name for name, _ in old_children.items() ^ new_children.items()}):
            change = NodeChange(prefix + name, old_children.get(name), new_children.get(name))
            if is_file(name) != (change.path.count("/") == _TREE_DEPTH - 1):
                reason = f"{change.path} is at the wrong depth"
                raise make_corruption_error(str(self._objects.directory), reason)
            yield change
            if not is_file(name):
                yield from self.iter_changes(change.old_node, change.new_node, f"{change.path}/")

    def iter_new_objects(
        self, old_root: MerkleNode | None, new_root: MerkleNode
    ) -> Iterator[tuple[str, int]]:
        """Yield the id and type of each git object that `new_root` adds to `old_root`."""
        root_change = NodeChange("", old_root, new_root)
        for path, _, node in [root_change, *self.iter_changes(old_root, new_root)]:
            if node and is_file(path):
                yield node.id, BLOB
            elif node:
                yield node.id, TREE
                yield self._get_directory(node).checksums_id, BLOB

    def update_files(
        self, directory: MerkleNode | None, files: Mapping[str, bytes]
    ) -> MerkleNode | None:
        """Return `directory` with `files` replaced. Empty files and directories are removed."""
        children = dict(self.get_children(directory))
        files_by_subdirectory = dict[str, dict[str, bytes]]()
        for path, data in files.items():
            name, _, subpath = path.partition("/")
            if subpath:
                files_by_subdirectory.setdefault(name, {})[subpath] = data
            elif data:
                children[name] = MerkleNode(self._objects.add_object(BLOB, data), sha256(data))
            else:
                children.pop(name, None)
        for name, nested_files in files_by_subdirectory.items():
            if updated_node := self.update_files(children.pop(name, None), nested_files):
                children[name] = updated_node
        if not children:
            return None
        names = sorted(children, key=_get_checksum_path)
        checksums = b"".join([_encode_checksum_line(name, children[name]) for name in names])
        checksums_id = self._objects.add_object(BLOB, checksums)
        ids = {name: child.id for name, child in children.items()} | {_CHECKSUMS_NAME: checksums_id}
        entry_names = sorted(ids, key=_get_checksum_path)
        tree = b"".join([_encode_tree_entry(name, ids[name]) for name in entry_names])
        node = MerkleNode(self._objects.add_object(TREE, tree), sha256(checksums))
        self._directory_cache[node] = _MerkleDirectory(children, checksums_id)
        return node

    def _get_directory(self, node: MerkleNode) -> _MerkleDirectory:
        if node not in self._directory_cache:
            if len(self._directory_cache) > _MAX_CACHED_DIRECTORIES:
                self._directory_cache.clear()
            self._directory_cache[node] = self._read_directory(node)
        return self._directory_cache[node]

    def _read_directory(self, node: MerkleNode) -> _MerkleDirectory:
        """Read a directory, which must be byte-identical to what `update_files` would write."""
        tree = self._objects.read_object(node.id, TREE)
        entries = SHA1.split_tree(tree)
        try:
            checksums_index = [entry.startswith(_CHECKSUMS_ENTRY) for entry in entries].index(True)
            checksums_id = entries.pop(checksums_index)[-SHA1.id_size :].hex()
            lines = self.read_file(MerkleNode(checksums_id, node.digest)).splitlines(keepends=True)
            children = dict(map(_parse_child, entries, lines, strict=True))
        except ValueError:
            raise self._make_mismatch_error(node) from None
        paths = [line[_PATH_OFFSET:] for line in lines]
        entries.insert(checksums_index, _encode_tree_entry(_CHECKSUMS_NAME, checksums_id))
        paths.insert(checksums_index, _CHECKSUMS_NAME.encode())
        is_valid = len(lines) == len(children) <= _MAX_CHILDREN and paths == sorted(paths)
        if not is_valid or tree != b"".join(entries):
            raise self._make_mismatch_error(node)
        return _MerkleDirectory(children, checksums_id)

    def _make_mismatch_error(self, node: MerkleNode) -> DamageError:
        reason = f"the git object {node.id} does not match the revision's SHA-256 root"
        return make_corruption_error(str(self._objects.directory), reason)


@lru_cache(maxsize=1 << 15)  # successive versions of a directory share most children
def _parse_child(entry: bytes, line: bytes) -> tuple[str, MerkleNode]:
    """Parse a tree entry and its checksum line, or raise ValueError if they are inconsistent."""
    raw_name, _, target = SHA1.parse_tree_entry(entry)
    name = raw_name.decode()
    node = MerkleNode(target.hex(), bytes.fromhex(line[:64].decode()))
    expected_encoding = _encode_tree_entry(name, node.id), _encode_checksum_line(name, node)
    if not _NAME_PATTERN.fullmatch(name) or (entry, line) != expected_encoding:
        raise ValueError(f"the tree entry {name!r} is invalid or does not match its checksum line")
    return name, node


def _get_checksum_path(name: str) -> str:
    """Return the path listed for `name` in SHA256SUMS. These paths sort in git tree order."""
    return name if is_file(name) or name == _CHECKSUMS_NAME else f"{name}/{_CHECKSUMS_NAME}"


def _encode_checksum_line(name: str, node: MerkleNode) -> bytes:
    return f"{node.digest.hex()}  {_get_checksum_path(name)}\n".encode()


def _encode_tree_entry(name: str, object_id: str) -> bytes:
    mode = _FILE_MODE if is_file(name) or name == _CHECKSUMS_NAME else _DIRECTORY_MODE
    return b"%o %s\0%s" % (mode, name.encode(), bytes.fromhex(object_id))
