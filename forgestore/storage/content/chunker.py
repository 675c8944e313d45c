"""Split a file into parts that are likely to be shared with other files."""

import sys
from collections.abc import Iterator
from typing import BinaryIO

from forgestore.fs.tar import splitter
from forgestore.storage.content import git_pack_chunker

MAX_PART_BYTES = 512 << 10
_AVERAGE_CHUNK_BYTES = 128 << 10
_MIN_TAR_BYTES = 16 << 10
# A .pyc header contains its source's mtime, so it differs after each `pip install`.
_BYTECODE_SIGNATURE = b"\r\n\0\0\0\0"
_BYTECODE_HEADER_BYTES = 16
_ZERO_BLOCK = bytes(splitter.BLOCK_SIZE)


def is_stored_unsplit(data: bytes) -> bool:
    size = len(data)
    return size < _MIN_TAR_BYTES or (size <= MAX_PART_BYTES and not splitter.is_header(data))


def split_stream(stream: BinaryIO) -> Iterator[tuple[bytes, bytes, bytes, int]]:
    """Yield (inline bytes, volatile prefix, part, zero count) tuples that concatenate to `stream`.

    Any element may be empty. A tar is split at member boundaries, and a git pack that follows its
    index at entry boundaries. Other large members and non-tar data use content-defined chunking, so
    that an insertion does not shift later boundaries.
    """
    part = b""
    member_chunker = _LargeMemberChunker(stream)
    for inline_bytes, size in splitter.iter_member_data(stream):
        volatile_prefix = b""
        if size <= MAX_PART_BYTES:
            part = stream.read(size)
            if part.startswith(_BYTECODE_SIGNATURE, 2) and len(part) > _BYTECODE_HEADER_BYTES:
                volatile_prefix = part[:_BYTECODE_HEADER_BYTES]
                part = part[_BYTECODE_HEADER_BYTES:]
        else:
            # The member's padding is attached to its last chunk.
            chunks = member_chunker.split_member(size, previous_part=part)
            volatile_prefix, part = next(chunks, (b"", b""))
            for next_chunk in chunks:
                yield inline_bytes, volatile_prefix, part, 0
                inline_bytes = b""
                volatile_prefix, part = next_chunk
        padding = stream.read(-size % splitter.BLOCK_SIZE)
        if _ZERO_BLOCK.startswith(padding):
            yield inline_bytes, volatile_prefix, part, len(padding)
        else:
            yield inline_bytes, volatile_prefix, part, 0
            yield padding, b"", b"", 0
    for chunk in _iter_chunks(stream, sys.maxsize):
        yield b"", b"", chunk, 0


class _LargeMemberChunker:
    """Splits large tar members, buffering any git pack index for use with the next member."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._index_chunks: list[bytes] = []

    def split_member(self, size: int, previous_part: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Read a member of `size` bytes, and yield its (volatile prefix, part) pairs.

        `previous_part` is the previous member's last part.
        """
        pack_index = b"".join(self._index_chunks) or previous_part
        self._index_chunks = []
        if entry_sizes := git_pack_chunker.compute_entry_sizes(pack_index, size):
            runs = git_pack_chunker.iter_entry_runs(self._stream, entry_sizes)
            for volatile_prefix, run, unread_bytes in runs:
                for chunk in _iter_chunks(self._stream, unread_bytes, run):
                    yield volatile_prefix, chunk
                    volatile_prefix = b""
            return
        for chunk_index, chunk in enumerate(_iter_chunks(self._stream, size)):
            starts_index = chunk_index == 0 and git_pack_chunker.may_be_pack_index(chunk, size)
            if starts_index or self._index_chunks:
                self._index_chunks.append(chunk)
            yield b"", chunk


def _iter_chunks(stream: BinaryIO, remaining_bytes: int, buffer: bytes = b"") -> Iterator[bytes]:
    """Yield content-defined chunks of `buffer` followed by up to `remaining_bytes` of `stream`."""
    while block := stream.read(min(remaining_bytes, 4 * MAX_PART_BYTES)):
        remaining_bytes -= len(block)
        buffer += block
        if len(buffer) > MAX_PART_BYTES:
            from pyfastcdc import FastCDC

            chunker = FastCDC(_AVERAGE_CHUNK_BYTES, max_size=MAX_PART_BYTES)
            # The last chunk ends at the block boundary, so it remains in the buffer.
            *chunks, buffer = [bytes(chunk.data) for chunk in chunker.cut_buf(buffer)]
            yield from chunks
    if buffer:
        yield buffer
