"""The head: a small file that describes a remote's current state."""

from typing import Annotated

import msgspec

from forgestore.base.digest import sha256
from forgestore.base.encoding import from_json, to_json
from forgestore.errors import check_format_version

FORMAT_VERSION = 1

_GitId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40}\Z")]


class HistoryPack(msgspec.Struct, frozen=True):
    """A git pack with the objects that `main` and `tags` need beyond the preceding packs."""

    name: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: int
    main: _GitId
    tags: list[_GitId]


class RemoteHead(msgspec.Struct, frozen=True):
    """A remote's state. `packs` is the digest of the content pack names at the time of writing."""

    format: int = FORMAT_VERSION
    number: int = 0
    main: _GitId | None = None
    tags: dict[str, _GitId] = {}
    history: list[HistoryPack] = []
    packs: str = ""


class _HeadVersion(msgspec.Struct):
    format: int


def encode_head(head: RemoteHead) -> bytes:
    line = to_json(head) + b"\n"
    return line + _compute_checksum_line(line)


def decode_head(data: bytes) -> RemoteHead:
    """Decode a head and verify its checksum, or raise ValueError."""
    line, newline, checksum = data.partition(b"\n")
    if checksum != _compute_checksum_line(line + newline):
        raise ValueError("does not match its checksum")
    check_format_version("the remote", from_json(line, _HeadVersion).format, FORMAT_VERSION)
    return from_json(line, RemoteHead)


def _compute_checksum_line(line: bytes) -> bytes:
    return sha256(line).hex().encode() + b"\n"
