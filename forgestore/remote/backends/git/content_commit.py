"""Read and create commits of the `content` branch. `packs/NAME` is a pointer at `packs/NA/NAME`."""

import re
import stat
import time
from binascii import unhexlify
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from dulwich.objects import parse_tree

from forgestore.base.encoding import to_bytes, to_text
from forgestore.errors import ForgestoreError
from forgestore.git import lfs
from forgestore.git.objects import (
    BLOB,
    COMMIT,
    SHA1,
    TREE,
    TreeEntry,
    encode_tree,
    parse_commit_links,
)
from forgestore.git.pack_stream import GitObject
from forgestore.remote.backends.git.lfs import LfsPointer

_ATTRIBUTES_FILENAME = b".gitattributes"
_LFS_RULE = b"/*/*/* filter=lfs diff=lfs merge=lfs -text\n"
_COMPLETION_FILENAME = b"COMPLETE"
_FILE_MODE = stat.S_IFREG | 0o644
_POINTER_VERSION_LINE = b"version https://git-lfs.github.com/spec/v1\n"
_POINTER_PATTERN = re.compile(
    re.escape(_POINTER_VERSION_LINE) + rb"oid sha256:([0-9a-f]{64})\nsize ([0-9]{1,18})\n"
)


@dataclass(frozen=True)
class ContentSnapshot:
    """A commit and all objects of its tree. `tip` is None if the branch does not exist yet."""

    tip: str | None = None
    objects: Mapping[str, GitObject] = field(default_factory=dict)

    def check_created_by_forgestore(self, url: str) -> None:
        if _LFS_RULE not in self._read_root_file(_ATTRIBUTES_FILENAME):
            message = f"{url} has a branch `content` that forgestore did not create"
            raise ForgestoreError(message, "rename that branch, or use a new, empty repository")

    def list_pointers(self, group: str) -> dict[str, LfsPointer]:
        """Return the LFS pointers in `group` by file name, ignoring all other files."""
        shards = self._read_tree_entries(self._read_root_entries().get(to_bytes(group)))
        pointers = {}
        for shard in {shard_entry.id: shard_entry for shard_entry in shards.values()}.values():
            for name, entry in self._read_tree_entries(shard).items():
                match = _POINTER_PATTERN.fullmatch(self._read_object(entry.id, BLOB))
                if match and name[:2] == shard.name:
                    pointers[to_text(name)] = LfsPointer(match[1].decode(), int(match[2]))
        return pointers

    def read_completion_marker(self) -> tuple[str, str]:
        """Return the revision id and the digest of pack names in the `COMPLETE` file."""
        marker = to_text(self._read_root_file(_COMPLETION_FILENAME))
        main_id, _, packs_digest = marker.strip().partition(" ")
        return main_id, packs_digest

    def commit_files(self, files: Mapping[str, LfsPointer]) -> ContentSnapshot:
        """Return a child snapshot that adds the pointers in `files`."""
        blobs: dict[tuple[bytes, ...], bytes] = {}
        for path, (oid, size) in files.items():
            group, _, name = to_bytes(path).partition(b"/")
            blobs[group, name[:2], name] = lfs.format_pointer(oid, size)
        return self._create_commit(blobs, f"store {len(files)} files")

    def commit_completion_marker(self, main_id: str, packs_digest: str) -> ContentSnapshot:
        """Return a child snapshot with a new completion marker."""
        marker = f"{main_id} {packs_digest}\n".encode()
        return self._create_commit({(_COMPLETION_FILENAME,): marker}, f"complete {main_id}")

    def _create_commit(
        self, blobs: Mapping[tuple[bytes, ...], bytes], subject: str
    ) -> ContentSnapshot:
        objects = dict(self.objects)

        def add_object(object_type: int, data: bytes) -> bytes:
            git_object = GitObject(object_type, data)
            objects[object_id := git_object.id] = git_object
            return bytes.fromhex(object_id)

        def write_tree(
            entries: dict[bytes, TreeEntry], files: Mapping[tuple[bytes, ...], bytes]
        ) -> bytes:
            files_by_directory = defaultdict[bytes, dict[tuple[bytes, ...], bytes]](dict)
            for (name, *subpath), data in files.items():
                if subpath:
                    files_by_directory[name][tuple(subpath)] = data
                else:
                    entries[name] = TreeEntry(name, _FILE_MODE, add_object(BLOB, data))
            for name, child_files in files_by_directory.items():
                tree_id = write_tree(self._read_tree_entries(entries.get(name)), child_files)
                entries[name] = TreeEntry(name, stat.S_IFDIR, tree_id)
            return add_object(TREE, encode_tree(list(entries.values())))

        if not self.tip:
            blobs = {(_ATTRIBUTES_FILENAME,): _LFS_RULE, **blobs}
        root_id = write_tree(self._read_root_entries(), blobs)
        author = f"forgestore <forgestore@localhost> {int(time.time())} +0000"
        parent = f"parent {self.tip}\n" if self.tip else ""
        commit = f"tree {root_id.hex()}\n{parent}author {author}\ncommitter {author}\n\n{subject}\n"
        return ContentSnapshot(add_object(COMMIT, commit.encode()).hex(), objects)

    def _read_root_entries(self) -> dict[bytes, TreeEntry]:
        if self.tip is None:
            return {}
        tree_id = parse_commit_links(self.objects[self.tip].data)[0]
        return self._read_tree_entries(TreeEntry(b"", stat.S_IFDIR, tree_id))

    def _read_tree_entries(self, directory: TreeEntry | None) -> dict[bytes, TreeEntry]:
        data = self._read_object(directory.id, TREE) if directory else b""
        entries = parse_tree(data, SHA1.id_size)
        return {name: TreeEntry(name, mode, unhexlify(hex_id)) for name, mode, hex_id in entries}

    def _read_root_file(self, name: bytes) -> bytes:
        entry = self._read_root_entries().get(name)
        return self._read_object(entry.id, BLOB) if entry else b""

    def _read_object(self, object_id: bytes, object_type: int) -> bytes:
        """Return an object's data, or empty bytes if it is missing or is not of `object_type`."""
        git_object = self.objects.get(object_id.hex())
        return git_object.data if git_object and git_object.object_type == object_type else b""
