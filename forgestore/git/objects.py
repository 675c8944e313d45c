"""Parse and encode git objects. Ids are raw bytes: 20 for SHA-1, 32 for SHA-256."""

import hashlib
import re
from binascii import hexlify, unhexlify
from typing import NamedTuple

COMMIT = 1
TREE = 2
BLOB = 3
TAG = 4
OBJECT_TYPE_NAMES = {COMMIT: b"commit", TREE: b"tree", BLOB: b"blob", TAG: b"tag"}
GITLINK = 0o160000
MODE_BITS = 0o177777  # the widest mode that `stat` accepts on every platform
MAX_OBJECT_BYTES = 2 << 30
_MAX_NAME_BYTES = 256 << 20
_NAME_OVERHEAD_BYTES = 128

_COMMIT_HEADER = re.compile(rb"tree ([0-9a-f]+)\n((?:parent [0-9a-f]+\n)*)")
_TAG_HEADER = re.compile(rb"object ([0-9a-f]+)\n")
_TIMESTAMP = re.compile(rb"^(?:committer|tagger) .*> +([0-9]{1,18})", re.MULTILINE)


class TreeEntry(NamedTuple):
    name: bytes
    mode: int
    id: bytes


class NameBudget:
    """A limit on the total size of decoded names.

    Trees, indexes and reftables share name prefixes, so a small input can expand without bound.
    """

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._remaining_bytes = _MAX_NAME_BYTES

    def consume_name(self, name: bytes) -> bytes:
        """Deduct `name` from the budget and return it.

        Raise ValueError if the budget is exhausted.
        """
        self._remaining_bytes -= len(name) + _NAME_OVERHEAD_BYTES
        if self._remaining_bytes < 0:
            raise ValueError(
                f"{self._subject} lists names past the limit of {_MAX_NAME_BYTES >> 20} MiB"
            )
        return name


class ObjectFormat:
    """The hash algorithm of a repository's object ids."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.hash = {"sha1": hashlib.sha1, "sha256": hashlib.sha256}[name]
        self.id_size = self.hash().digest_size
        self._find_entries = re.compile(rb"[^\0]+\0.{%d}" % self.id_size, re.DOTALL).findall

    def compute_id(self, object_type: int, data: bytes) -> bytes:
        hasher = self.hash(b"%s %d\0" % (OBJECT_TYPE_NAMES[object_type], len(data)))
        hasher.update(data)
        return hasher.digest()

    def is_checksum_valid(self, data: bytes | memoryview) -> bool:
        """Return whether `data` ends with the hash of its preceding bytes, as a pack does."""
        return self.hash(memoryview(data)[: -self.id_size]).digest() == data[-self.id_size :]

    def split_tree(self, data: bytes) -> list[bytes]:
        """Split a tree into raw entries.

        The search ends at the last complete entry; otherwise it would restart at each trailing
        byte.
        """
        return self._find_entries(data, 0, data.rfind(0, 0, -self.id_size) + 1 + self.id_size)

    def parse_tree_entry(self, raw_entry: bytes) -> TreeEntry:
        mode, _, name = raw_entry[: -self.id_size - 1].partition(b" ")
        return TreeEntry(name, int(mode, 8) & MODE_BITS, raw_entry[-self.id_size :])

    def parse_tree(self, data: bytes) -> list[TreeEntry]:
        """Parse a tree. Unlike dulwich, git accepts modes that are wider than 32 bits."""
        return list(map(self.parse_tree_entry, self.split_tree(data)))


SHA1 = ObjectFormat("sha1")
SHA256 = ObjectFormat("sha256")


def encode_tree(entries: list[TreeEntry]) -> bytes:
    """Encode `entries` in git's sort order, or raise ValueError if two have the same name."""
    # Imported lazily, because some importers of this module never need dulwich.
    from dulwich.objects import ObjectID, serialize_tree, sorted_tree_items

    entries_by_name: dict[bytes, tuple[int, ObjectID]] = {}
    for name, mode, object_id in entries:
        if name in entries_by_name:
            raise ValueError(f"a tree has more than one entry named {name!r}")
        entries_by_name[name] = mode, ObjectID(hexlify(object_id))
    return b"".join(serialize_tree(sorted_tree_items(entries_by_name, name_order=False)))


def parse_commit_links(data: bytes) -> tuple[bytes, list[bytes]]:
    """Return the ids of a commit's tree and parents."""
    match = _COMMIT_HEADER.match(data)
    if match is None:
        raise ValueError("a commit has no tree header")
    return unhexlify(match[1]), list(map(unhexlify, match[2].split()[1::2]))


def parse_tag_target(data: bytes) -> bytes:
    match = _TAG_HEADER.match(data)
    if match is None:
        raise ValueError("a tag has no object header")
    return unhexlify(match[1])


def parse_timestamp(data: bytes) -> int:
    match = _TIMESTAMP.search(data.partition(b"\n\n")[0])
    return int(match[1]) if match else 0
