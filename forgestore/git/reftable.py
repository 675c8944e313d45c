"""Read the refs of one reftable. dulwich's reader silently stops after the first block."""

import zlib
from collections.abc import Iterator

from forgestore.git.objects import NameBudget, ObjectFormat
from forgestore.git.pack_format import decode_offset_varint

SYMREF_PREFIX = b"ref: "

_HEADER_SIZES = {1: 24, 2: 28}
_FOOTER_EXTRA_BYTES = 44
_DELETION_RECORD, _DIRECT_RECORD, _PEELED_RECORD, _SYMREF_RECORD = range(4)


def iter_ref_records(
    data: bytes, object_format: ObjectFormat
) -> Iterator[tuple[bytes, bytes | None]]:
    """Yield each ref's name and its value in loose ref format, or None for a deletion."""
    header_size = _HEADER_SIZES.get(data[4]) if data.startswith(b"REFT") else None
    if header_size is None:
        raise ValueError(f"reftable has unsupported signature or version {data[:5]!r}")
    footer_offset = len(data) - header_size - _FOOTER_EXTRA_BYTES
    if zlib.crc32(data[footer_offset:-4]) != int.from_bytes(data[-4:]):
        raise ValueError("a reftable does not match its checksum")
    block_size = int.from_bytes(data[5:8])
    block_offset = 0
    offset = header_size
    budget = NameBudget("a reftable")
    while offset < footer_offset and data[offset] == ord("r"):
        end = block_offset + int.from_bytes(data[offset + 1 : offset + 4])
        if not offset < end <= footer_offset:
            raise ValueError(
                f"reftable block at offset {block_offset} has invalid length {end - block_offset}"
            )
        restart_count = int.from_bytes(data[end - 2 : end])
        records = data[offset + 4 : end - 2 - 3 * restart_count]
        yield from _iter_block_records(records, object_format, budget)
        # Zeros are padding.
        offset = block_offset = end if data[end] else max(end, block_offset + block_size)


def _iter_block_records(
    data: bytes, object_format: ObjectFormat, budget: NameBudget
) -> Iterator[tuple[bytes, bytes | None]]:
    name = b""
    offset = 0
    while offset < len(data):
        prefix_length, offset = decode_offset_varint(data, offset)
        length_and_type, offset = decode_offset_varint(data, offset)
        length, value_type = divmod(length_and_type, 8)
        name = budget.consume_name(name[:prefix_length] + data[offset : offset + length])
        _update_index, offset = decode_offset_varint(data, offset + length)
        if value_type == _DELETION_RECORD:
            yield name, None
        elif value_type in (_DIRECT_RECORD, _PEELED_RECORD):
            yield name, data[offset : offset + object_format.id_size].hex().encode()
            offset += object_format.id_size * (2 if value_type == _PEELED_RECORD else 1)
        elif value_type == _SYMREF_RECORD:
            length, offset = decode_offset_varint(data, offset)
            yield name, SYMREF_PREFIX + data[offset : offset + length]
            offset += length
        else:
            raise ValueError(f"reftable record has unknown value type {value_type}")
