"""A task's listing: the path, kind and digest of each of its entries."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal

import msgspec

from forgestore.base import checksums
from forgestore.base.digest import Digest, sha256
from forgestore.base.encoding import to_bytes, to_text

MAX_ENTRIES = 500_000
MAX_LISTING_BYTES = 64 << 20
MAX_DIRECTORY_DEPTH = 200
_MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 4095
# These describe the task and do not affect its behavior.
_UNHASHED_ROOT_NAMES = (b"runs", b"GATE.json", checksums.CHECKSUMS_FILENAME)
_SPECIAL_NAMES = (b"", b".", b"..")

EntryKind = Literal["file", "exec", "link", "folder"]


class ListingEntry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A file with a size and a digest, a link with a target, or a directory with neither."""

    path: bytes
    kind: EntryKind
    size: Annotated[int, msgspec.Meta(ge=0)] = 0
    digest: bytes = b""
    target: bytes = b""


type Listing = Sequence[ListingEntry]
"""Entries sorted by path, so that a directory precedes its contents."""

type EntryStreamer = Callable[[ListingEntry], Iterable[bytes | memoryview]]
"""A function that returns the contents of a file entry in chunks."""

_decoder = msgspec.msgpack.Decoder(
    Annotated[list[ListingEntry], msgspec.Meta(max_length=MAX_ENTRIES)]
)


def encode_listing(listing: Listing) -> bytes:
    return msgspec.msgpack.encode(listing)


def decode_listing(data: bytes | memoryview) -> Listing:
    """Decode and validate a listing. Raise `ValueError` if it is invalid.

    Extracting a valid listing cannot write outside the destination directory.
    """
    listing = _decoder.decode(data)
    directories = {b""}
    previous_path = b""
    for entry in listing:
        path = entry.path
        entry_kind = entry.kind
        parent, separator, name = path.rpartition(b"/")
        if (
            path <= previous_path
            or parent not in directories
            or (separator and not parent)
            or name in _SPECIAL_NAMES
            or 0 in path
            or path == b".git"
            or len(name) > _MAX_NAME_BYTES
            or max(len(path), len(entry.target)) > MAX_PATH_BYTES
        ):
            raise ValueError(f"the path {to_text(path)!r} is unsafe or out of order")
        if entry_kind == "folder":
            directories.add(path)
            has_content = entry.digest or entry.target or entry.size
            is_valid = path.count(b"/") < MAX_DIRECTORY_DEPTH and not has_content
        elif entry_kind == "link":
            is_valid = bool(entry.target) and not (0 in entry.target or entry.digest or entry.size)
        else:
            is_valid = len(entry.digest) == 32 and not entry.target
        if not is_valid:
            raise ValueError(f"the entry for {to_text(path)!r} is malformed")
        previous_path = path
    return listing


def get_file_entries(listing: Listing) -> list[ListingEntry]:
    return [entry for entry in listing if entry.digest]


def compute_task_digest(listing: Listing, images: Sequence[str] = ()) -> Digest:
    """Return the digest of the entries and images that determine a task's behavior."""
    hashed_entries = [
        entry for entry in listing if entry.path.partition(b"/")[0] not in _UNHASHED_ROOT_NAMES
    ]
    return sha256(msgspec.msgpack.encode((hashed_entries, images)))


def is_task_id(text: str) -> bool:
    """Return whether `text` is a valid task id: any directory name except `.git`."""
    try:
        name = to_bytes(text)
    except UnicodeEncodeError:
        return False
    is_reserved = name in _SPECIAL_NAMES or name == b".git"
    return not (is_reserved or b"/" in name or 0 in name or len(name) > _MAX_NAME_BYTES)
