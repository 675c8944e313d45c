"""Compress a layer to a single gzip member whose bytes do not depend on the core count."""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from typing import IO

from isal import isal_zlib

from forgestore.base.concurrency import process_pool
from forgestore.base.concurrency.thread_map import map_in_threads
from forgestore.base.digest import format_digest
from forgestore.image.registry.repository import BlobDescriptor

_BLOCK_BYTES = 1 << 20
_COMPRESSION_LEVEL = 2
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # no mtime, file name or OS
_LAST_BLOCK = b"\x03\0"  # an empty final block


def compress_layer(chunks: Iterable[bytes | memoryview], file: IO[bytes]) -> BlobDescriptor:
    """Write the gzip of `chunks` to `file`, and return its digest and size."""
    hasher = hashlib.sha256()
    for chunk in _iter_gzip_chunks(chunks):
        hasher.update(chunk)
        file.write(chunk)
    file.flush()
    return BlobDescriptor(format_digest(hasher.digest()), file.tell())


def _iter_gzip_chunks(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    yield _GZIP_HEADER
    checksum = 0
    uncompressed_size = 0
    blocks = ((block, len(block)) for block in _iter_blocks(chunks))
    for block, compressed_block in map_in_threads(
        _deflate_block, blocks, process_pool.get_core_count()
    ):
        checksum = isal_zlib.crc32(block, checksum)
        uncompressed_size += len(block)
        yield compressed_block
    yield _LAST_BLOCK + struct.pack("<II", checksum, uncompressed_size % (1 << 32))


def _iter_blocks(chunks: Iterable[bytes | memoryview]) -> Iterator[bytearray]:
    """Regroup `chunks` into blocks of `_BLOCK_BYTES`, so that the blob is deterministic."""
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= _BLOCK_BYTES:
            yield buffer[:_BLOCK_BYTES]
            del buffer[:_BLOCK_BYTES]
    if buffer:
        yield buffer


def _deflate_block(block: bytearray) -> bytes:
    """Compress `block`. The sync flush aligns it to a byte, so blocks can be concatenated."""
    compressor = isal_zlib.compressobj(_COMPRESSION_LEVEL, wbits=-isal_zlib.MAX_WBITS)
    return compressor.compress(block) + compressor.flush(isal_zlib.Z_SYNC_FLUSH)
