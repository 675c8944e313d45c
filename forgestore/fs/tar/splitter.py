"""Locate the data of each tar member, without validating the tar.

A parsing error only increases storage use: every byte is either yielded or remains in the stream.
"""

from collections.abc import Iterator
from typing import BinaryIO

BLOCK_SIZE = 512
VOLATILE_COLUMNS = range(136, 156)
"""The offsets of the mtime and checksum fields in a header."""

_TYPES_WITHOUT_DATA = b"123456"  # links, devices, directories and FIFOs
_EXTENSION_TYPES = b"xgLK"  # PAX records and GNU long names for the next member
_SPARSE = ord("S")
_MIN_MEMBER_BYTES = 64  # a digest reference to less data would save nothing
_MAX_INLINE_BYTES = 1 << 20


def is_header(block: bytes) -> bool:
    return block[257:262] == b"ustar" and len(block) >= BLOCK_SIZE


def iter_member_data(stream: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield the inline bytes (headers, small members) before each member's data, and its size.

    The caller must read the data and its padding before the next iteration. Iteration stops at the
    first block that is not a header, and the remainder of `stream` is not read.
    """
    read = stream.read
    inline_bytes = bytearray()
    while True:
        header = read(BLOCK_SIZE)
        inline_bytes += header
        size = _parse_data_size(header)
        if size < 0:
            break
        if header[156] == _SPARSE:
            inline_bytes += _read_sparse_map(header, stream)
        is_inline_extension = header[156] in _EXTENSION_TYPES and size < _MAX_INLINE_BYTES
        if size < _MIN_MEMBER_BYTES or is_inline_extension:
            inline_bytes += read(size + -size % BLOCK_SIZE)
            if len(inline_bytes) >= _MAX_INLINE_BYTES:
                yield bytes(inline_bytes), 0
                inline_bytes.clear()
        else:
            yield bytes(inline_bytes), size
            inline_bytes.clear()
    yield bytes(inline_bytes), 0


def _parse_data_size(header: bytes) -> int:
    """Return the size of the data after `header`, or a negative number if it is not a header."""
    if not is_header(header):
        return -1
    if header[156] in _TYPES_WITHOUT_DATA:
        return 0
    if header[124] == 0x80:  # GNU base-256 encoding, for 8 GiB and more
        return int.from_bytes(header[125:136])
    try:
        return int(header[124:136].rstrip(b"\0 ") or b"0", 8)
    except ValueError:
        return -1


def _read_sparse_map(header: bytes, stream: BinaryIO) -> bytes:
    """Read the extension blocks of a GNU sparse map."""
    blocks = bytearray()
    extension_flag = header[482:483]
    while extension_flag == b"\1" and len(blocks) < _MAX_INLINE_BYTES:
        block = stream.read(BLOCK_SIZE)
        blocks += block
        extension_flag = block[504:505]
    return bytes(blocks)
