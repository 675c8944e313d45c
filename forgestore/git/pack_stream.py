"""Encode and decode self-contained git packs in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from dulwich.pack import apply_delta, read_pack_header_at, unpack_object_at
from isal import isal_zlib

from forgestore.errors import ForgestoreError, make_corruption_error
from forgestore.git import delta, delta_bases, pack_format
from forgestore.git.objects import OBJECT_TYPE_NAMES, SHA1

MAX_OBJECT_BYTES = 256 << 20
BASE_EXPANSION_BYTES = 512 << 20
MAX_EXPANSION_RATIO = 100
"""The limit on a pack's decompressed bytes per input byte, beyond `BASE_EXPANSION_BYTES`."""

_ZLIB_BUFFER_BYTES = 1 << 12  # small, since bytes read past an entry's end are copied


class GitObject(NamedTuple):
    object_type: int
    data: bytes

    @property
    def id(self) -> str:
        return SHA1.compute_id(*self).hex()


class _PackEntry(NamedTuple):
    """A pack entry. For a delta, `base` is the offset or the id of its base object."""

    offset: int
    object_type: int
    data: bytes
    base: int | str | None


@contextmanager
def translate_parse_errors(path: str, subject: str) -> Iterator[None]:
    """Convert any exception from parsing `subject` to a `DamageError` for `path`.

    dulwich has no single exception type for malformed input.
    """
    try:
        yield
    except ForgestoreError, PermissionError:
        raise
    except Exception as error:
        reason = f"{subject} cannot be read ({type(error).__name__}: {error})"
        raise make_corruption_error(path, reason) from error


def encode_pack(objects: Mapping[str, GitObject]) -> tuple[bytes, list[tuple[bytes, int, int]]]:
    """Encode `objects` as a git pack. Also return the id, offset and CRC of each entry."""
    chunks = [pack_format.encode_pack_header(len(objects))]
    entries = []
    offset = pack_format.HEADER_SIZE
    offsets: dict[str, int] = {}
    for object_id, base in delta_bases.select_delta_bases(objects).items():
        object_type, data = objects[object_id]
        distance = b""
        delta_data = base and delta.compute_verified_delta(objects[base].data, data, object_type)
        if base and delta_data:
            object_type = pack_format.OFFSET_DELTA
            data = delta_data
            distance = pack_format.encode_offset_varint(offset - offsets[base])
        header = pack_format.encode_entry_header(object_type, len(data))
        entry = header + distance + isal_zlib.compress(data)
        entries.append((bytes.fromhex(object_id), offset, isal_zlib.crc32(entry)))
        chunks.append(entry)
        offsets[object_id] = offset
        offset += len(entry)
    body = b"".join(chunks)
    return body + SHA1.hash(body).digest(), entries


def decode_pack(pack: bytes, path: str) -> dict[str, GitObject]:
    """Decode a pack that contains the base of each delta. Object ids are computed from the data."""
    with translate_parse_errors(path, "the git pack"):
        if not SHA1.is_checksum_valid(pack):
            raise ValueError("the pack does not match its checksum")
        entries_by_base = defaultdict[int | str | None, list[_PackEntry]](list)
        for entry in _iter_entries(pack):
            entries_by_base[entry.base].append(entry)
        base_entries = entries_by_base.pop(None, [])
        stack = [(entry.offset, GitObject(entry.object_type, entry.data)) for entry in base_entries]
        objects = {}
        while stack:
            offset, base = stack.pop()
            object_id = base.id
            objects[object_id] = base
            for entry in entries_by_base.pop(offset, []) + entries_by_base.pop(object_id, []):
                data = b"".join(apply_delta(base.data, entry.data))
                stack.append((entry.offset, GitObject(base.object_type, data)))
        if entries_by_base:
            raise ValueError("a delta has no base")
        return objects


def _iter_entries(pack: bytes) -> Iterator[_PackEntry]:
    """Yield the decompressed entries of `pack`, or raise ValueError if a size limit is exceeded.

    Each declared size is checked before allocation, and dulwich enforces it.
    """
    offset = pack_format.HEADER_SIZE
    remaining_bytes = BASE_EXPANSION_BYTES + MAX_EXPANSION_RATIO * len(pack)

    def reserve_bytes(size: int) -> None:
        nonlocal remaining_bytes
        if size > MAX_OBJECT_BYTES:
            raise ValueError(f"the pack has an object of more than {MAX_OBJECT_BYTES >> 20} MiB")
        remaining_bytes -= size
        if remaining_bytes < 0:
            limit = f"{BASE_EXPANSION_BYTES >> 20} MiB and {MAX_EXPANSION_RATIO} times its size"
            raise ValueError(f"the pack expands to more than {limit}")

    for _ in range(read_pack_header_at(pack)[1]):
        object_type, size, header_end = pack_format.decode_entry_header(pack, offset)
        reserve_bytes(size)
        base: int | str | None = None
        if object_type == pack_format.OFFSET_DELTA:
            base = offset - pack_format.decode_offset_varint(pack, header_end)[0]
        elif object_type == pack_format.REF_DELTA:
            base = pack[header_end : header_end + SHA1.id_size].hex()
        elif object_type not in OBJECT_TYPE_NAMES:
            raise ValueError(f"the object at offset {offset} has unknown type {object_type}")
        unpacked_object, end = unpack_object_at(
            pack, offset, SHA1.hash, zlib_bufsize=_ZLIB_BUFFER_BYTES
        )
        data = b"".join(unpacked_object.decomp_chunks)
        if base is not None:
            reserve_bytes(pack_format.parse_delta_result_size(data))
        yield _PackEntry(offset, object_type, data, base)
        offset = end
