"""gzip and zstd compression of archives and layers, with a limit against decompression bombs."""

import io
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zstandard
from isal import igzip, isal_zlib

from forgestore.errors import ForgestoreError, UsageError
from forgestore.fs import atomic
from forgestore.fs.random_access import RandomAccessFile
from forgestore.image.byte_range import ByteRange

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BASE_EXPANSION_BYTES = 2 << 30
MAX_EXPANSION_RATIO = 100
"""The limit on output bytes per input byte, beyond `BASE_EXPANSION_BYTES`.

The ratio of a typical image is 3.
"""

_DECOMPRESSION_ERRORS: Any = (EOFError, igzip.BadGzipFile, isal_zlib.error, zstandard.ZstdError)
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_SKIPPABLE_FRAME_MAGIC = b"\x2a\x4d\x18"  # the first byte varies; pzstd starts with this frame


class DecompressionBombError(ForgestoreError):
    """A stream exceeded the expansion limit. This error aborts the entire batch."""


def is_compressed(byte_range: ByteRange) -> bool:
    magic = byte_range.read(4)
    return magic.startswith((_GZIP_MAGIC, _ZSTD_MAGIC)) or magic[1:] == _SKIPPABLE_FRAME_MAGIC


@contextmanager
def open_decompressed(byte_range: ByteRange) -> Iterator[io.RawIOBase]:
    with byte_range.open() as source:
        yield _DecompressingReader(byte_range, source) if is_compressed(byte_range) else source


def write_archive_file(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Write an archive atomically, compressed according to the suffix of `path`."""
    if path.suffix in (".gz", ".tgz"):
        chunks = _compress_chunks(zlib.compressobj(wbits=31), chunks)
    elif path.suffix == ".zst":
        compressor = zstandard.ZstdCompressor(write_checksum=True).compressobj()
        chunks = _compress_chunks(compressor, chunks)
    elif path.suffix in (".xz", ".txz", ".bz2", ".tbz", ".zip"):
        hint = "use the suffix .tar, .tar.gz or .tar.zst"
        raise UsageError(f"unsupported output format {path.suffix}", hint)
    atomic.write_output_file(resolve_output_path(path), chunks)


def resolve_output_path(path: Path) -> Path:
    """Return `path` with symlinks resolved, or raise if it cannot be a regular output file.

    A rename onto the unresolved path would replace a symlink or a device.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ForgestoreError(f"{path} is not a regular file", "name a file to write")
    if not target.parent.is_dir():
        raise ForgestoreError(f"directory {path.parent} does not exist", "create it first")
    return target


def _compress_chunks(compressor: Any, chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


class _DecompressingReader(io.RawIOBase):
    def __init__(self, byte_range: ByteRange, source: RandomAccessFile) -> None:
        self._name = byte_range.name
        self._source = source
        self._output_bytes = 0
        self._stream: Any
        if byte_range.read(2) == _GZIP_MAGIC:
            self._stream = igzip.open(source)  # type: ignore[no-untyped-call]
        else:
            reader: Any = zstandard.ZstdDecompressor().stream_reader
            self._stream = reader(source, read_across_frames=True, closefd=False)

    def readinto(self, buffer: WriteableBuffer) -> int:
        try:
            bytes_read: int = self._stream.readinto(buffer)
        except _DECOMPRESSION_ERRORS as error:
            message = f"{self._name} is truncated or corrupt: {error}"
            raise ForgestoreError(message, "copy it again, with all its parts") from None
        self._output_bytes += bytes_read
        if self._output_bytes > BASE_EXPANSION_BYTES + MAX_EXPANSION_RATIO * self._source.tell():
            reason = f"expands over {MAX_EXPANSION_RATIO} times, like a decompression bomb"
            hint = "if it is valid, add the image uncompressed"
            raise DecompressionBombError(f"{self._name} {reason}", hint)
        return bytes_read
