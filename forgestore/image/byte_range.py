"""A byte range that may span several files, and that any process can open."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from forgestore.fs import atomic
from forgestore.fs.random_access import RandomAccessFile

_COMPARE_BUFFER_BYTES = 256 << 10
_MAX_READ_BYTES = 1 << 30  # one system call returns at most 2 GiB


class ByteRange(NamedTuple):
    """A range of the concatenation of `files`, given as (path, size). `name` is for messages."""

    name: str
    files: tuple[tuple[str, int], ...]
    offset: int
    size: int

    @classmethod
    def from_paths(cls, name: str, paths: Sequence[str]) -> ByteRange:
        files = tuple((path, os.path.getsize(path)) for path in paths)
        return cls(name, files, 0, sum(size for _, size in files))

    @classmethod
    def from_chunks(
        cls, name: str, chunks: Iterable[bytes | memoryview], temp_directory: Path
    ) -> ByteRange:
        """Write `chunks` to a new file in `temp_directory`, and return its range."""
        path = atomic.make_temp_path(temp_directory)
        atomic.write_new_file(path, chunks)
        return cls.from_paths(name, [str(path)])

    def get_subrange(self, name: str, offset: int, size: int) -> ByteRange:
        return ByteRange(name, self.files, self.offset + offset, size)

    def open(self) -> RandomAccessFile:
        return _ByteRangeFile(self)

    def has_same_bytes(self, other_range: ByteRange) -> bool:
        """Return whether this range and `other_range` contain identical bytes.

        A direct comparison is several times faster than hashing.
        """
        if self.size != other_range.size:
            return False
        buffer = bytearray(_COMPARE_BUFFER_BYTES)
        other_buffer = bytearray(_COMPARE_BUFFER_BYTES)
        with self.open() as file, other_range.open() as other_file:
            while bytes_read := file.readinto(buffer):
                if other_file.readinto(other_buffer) != bytes_read or buffer != other_buffer:
                    return False
            return file.tell() == self.size

    def read(self, max_bytes: int) -> bytes:
        with self.open() as file:
            return file.read(max_bytes)


class _ByteRangeFile(RandomAccessFile):
    def __init__(self, byte_range: ByteRange) -> None:
        super().__init__(byte_range.size)
        self._byte_range = byte_range
        self._file_offsets = list(accumulate((size for _, size in byte_range.files), initial=0))
        self._file_index = -1
        self._descriptor = -1

    def read_at(self, offset: int, buffer: memoryview) -> int:
        offset += self._byte_range.offset
        file_index = bisect_right(self._file_offsets, offset) - 1
        if file_index == len(self._byte_range.files):
            return 0
        if file_index != self._file_index:
            self._close_descriptor()
            self._descriptor = os.open(self._byte_range.files[file_index][0], os.O_RDONLY)
            self._file_index = file_index
        target_view = buffer[: self._file_offsets[file_index + 1] - offset]
        return os.preadv(self._descriptor, [target_view], offset - self._file_offsets[file_index])

    def pread(self, offset: int, size: int) -> bytes:
        """Read `size` bytes at `offset`, with one system call if they are in the open file."""
        start = offset + self._byte_range.offset
        size = min(size, self.size - offset)
        file_start = self._file_offsets[self._file_index]
        file_end = self._file_offsets[self._file_index + 1]
        if file_start <= start < start + size <= file_end and size < _MAX_READ_BYTES:
            return os.pread(self._descriptor, size, start - file_start)
        return super().pread(offset, size)

    def close(self) -> None:
        self._close_descriptor()
        super().close()

    def _close_descriptor(self) -> None:
        if self._file_index >= 0:
            os.close(self._descriptor)
            self._file_index = -1
