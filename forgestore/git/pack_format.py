"""Encode and decode git pack indexes and pack entry headers (gitformat-pack).

dulwich makes several Python calls per index entry. This module converts whole tables at once.
"""

import re
import struct
import zlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forgestore.git.objects import ObjectFormat

OFFSET_DELTA = 6
REF_DELTA = 7
HEADER_SIZE = 12
SIGNATURES = (b"PACK\0\0\0\2", b"PACK\0\0\0\3")

INDEX_MAGIC = b"\377tOc\0\0\0\2"
_FANOUT_BYTES = 256 * 4
_LARGE_OFFSET_FLAG = 1 << 31
_INPUT_CHUNK_BYTES = 1 << 14  # expands to at most 16 MiB
_SIZE_VARINT = re.compile(rb"[\x80-\xff]{0,9}[\0-\x7f]")


class GitPackIndex(NamedTuple):
    ids: Sequence[bytes]
    offsets: Sequence[int]
    pack_checksum: bytes


def decode_pack_index(data: bytes, object_format: ObjectFormat) -> GitPackIndex:
    """Decode a version 1 or 2 pack index, or raise ValueError."""
    id_size = object_format.id_size
    start = len(INDEX_MAGIC) if data.startswith(INDEX_MAGIC) else 0
    entry_count = int.from_bytes(data[start + _FANOUT_BYTES - 4 : start + _FANOUT_BYTES])
    table_offset = start + _FANOUT_BYTES
    min_size = table_offset + entry_count * (id_size + 4) + 2 * id_size
    if len(data) < min_size or not object_format.is_checksum_valid(data):
        raise ValueError("does not match its checksum")
    if start:
        ids = struct.Struct(f"{id_size}s" * entry_count).unpack_from(data, table_offset)
        offsets_start = table_offset + entry_count * (id_size + 4)
        offsets = struct.unpack_from(f">{entry_count}I", data, offsets_start)
        if large_offset_table := data[table_offset + entry_count * (id_size + 8) : -2 * id_size]:
            large_offsets = struct.unpack(f">{len(large_offset_table) // 8}Q", large_offset_table)
            flag = _LARGE_OFFSET_FLAG
            offsets = tuple(
                offset if offset < flag else large_offsets[offset - flag] for offset in offsets
            )
    elif data.startswith(INDEX_MAGIC[:4]):
        raise ValueError(f"has unsupported version {int.from_bytes(data[4:8])}")
    else:
        rows = struct.Struct(">" + f"I{id_size}s" * entry_count).unpack_from(data, table_offset)
        offsets = rows[::2]
        ids = rows[1::2]
    return GitPackIndex(ids, offsets, data[-2 * id_size : -id_size])


def encode_pack_index(
    index: GitPackIndex, crcs: Sequence[int], object_format: ObjectFormat
) -> bytes:
    """Encode a version 2 pack index. `index.ids` must be sorted."""
    ids = index.ids
    offsets = list(index.offsets)
    large_offsets = list[int]()
    if max(offsets, default=0) >= _LARGE_OFFSET_FLAG:
        for entry_index, offset in enumerate(offsets):
            if offset >= _LARGE_OFFSET_FLAG:
                offsets[entry_index] = _LARGE_OFFSET_FLAG + len(large_offsets)
                large_offsets.append(offset)
    fan_out = [*(bisect_left(ids, bytes([first_byte])) for first_byte in range(1, 256)), len(ids)]
    tables = struct.pack(f">{2 * len(ids)}I{len(large_offsets)}Q", *crcs, *offsets, *large_offsets)
    body = b"".join(
        [INDEX_MAGIC, struct.pack(">256I", *fan_out), *ids, tables, index.pack_checksum]
    )
    return body + object_format.hash(body).digest()


def encode_pack_header(entry_count: int) -> bytes:
    return SIGNATURES[0] + entry_count.to_bytes(4)


def encode_entry_header(object_type: int, size: int) -> bytes:
    first_byte = object_type << 4 | size & 15
    return bytes([first_byte | 128]) + encode_size(size >> 4) if size > 15 else bytes([first_byte])


def encode_size(size: int) -> bytes:
    """Encode `size` as a little-endian base-128 varint."""
    varint_bytes = bytearray()
    while size > 127:
        varint_bytes.append(size & 127 | 128)
        size >>= 7
    return bytes([*varint_bytes, size])


def encode_offset_varint(value: int) -> bytes:
    """Encode `value` in git's offset encoding, a bijective big-endian base-128 varint."""
    varint_bytes = [value & 127]
    while value := value >> 7:
        value -= 1
        varint_bytes.append(value & 127 | 128)
    return bytes(varint_bytes[::-1])


def decode_offset_varint(data: bytes | memoryview, offset: int) -> tuple[int, int]:
    """Decode git's offset varint at `offset`, and return its value and its end offset.

    Indexes and reftables also use this encoding.
    """
    byte = data[offset]
    value = byte & 127
    while byte & 128:
        if value >> 64:
            raise ValueError(f"varint at offset {offset} exceeds 64 bits")
        offset += 1
        byte = data[offset]
        value = (value + 1) << 7 | byte & 127
    return value, offset + 1


def iter_pack_entries(
    data: bytes | memoryview, id_size: int, max_object_bytes: int
) -> Iterator[tuple[int, bytes]]:
    """Yield the type and data of each pack entry, without an index. Deltas are not resolved."""
    offset = HEADER_SIZE
    for _ in range(int.from_bytes(data[offset - 4 : offset])):
        object_type, _, offset = decode_entry_header(data, offset)
        if object_type == OFFSET_DELTA:
            _, offset = decode_offset_varint(data, offset)
        elif object_type == REF_DELTA:
            offset += id_size
        stream = zlib.decompressobj()
        content = bytearray()
        while not stream.eof and len(content) <= max_object_bytes:
            if not (chunk := data[offset : offset + _INPUT_CHUNK_BYTES]):
                raise ValueError(f"the pack is truncated at offset {offset}")
            content += stream.decompress(chunk)
            offset += len(chunk) - len(stream.unused_data)
        resolved_size = parse_delta_result_size(content) if object_type >= OFFSET_DELTA else 0
        if max(resolved_size, len(content)) > max_object_bytes:
            raise ValueError(f"the pack has an object of more than {max_object_bytes >> 20} MiB")
        yield object_type, bytes(content)


def decode_entry_header(data: bytes | memoryview, offset: int) -> tuple[int, int, int]:
    """Return a pack entry's type, its declared size, and the end offset of the size field."""
    value, end = _decode_size(data, offset)
    return value >> 4 & 7, value >> 7 << 4 | value & 15, end


def parse_delta_result_size(delta: bytes | bytearray) -> int:
    """Return the size of a delta's result, which follows the size of its base."""
    _, offset = _decode_size(delta, 0)
    return _decode_size(delta, offset)[0]


def _decode_size(data: bytes | bytearray | memoryview, offset: int) -> tuple[int, int]:
    if not (match := _SIZE_VARINT.match(data, offset)):
        raise ValueError(f"invalid size varint at offset {offset}")
    return sum((byte & 127) << 7 * index for index, byte in enumerate(bytes(match[0]))), match.end()
