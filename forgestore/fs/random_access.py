"""Seekable file objects built on positional reads."""

import io
import os
from abc import abstractmethod
from collections.abc import Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class RandomAccessFile(io.RawIOBase):
    """A read-only file of known size. Subclasses implement `read_at`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._position = 0

    @abstractmethod
    def read_at(self, offset: int, buffer: memoryview) -> int:
        """Read from `offset` into `buffer`, which must not extend past EOF.

        Return the byte count.
        """

    def get_range_key(self, offset: int, size: int) -> Hashable:
        """Return a key that is equal only for ranges with identical bytes, without reading them."""
        return self, offset, size

    def pread(self, offset: int, size: int) -> bytes:
        """Read `size` bytes at `offset`.

        Allocation is capped at EOF, so `size` may be untrusted.
        """
        buffer = memoryview(bytearray(max(min(size, self.size - offset), 0)))
        return bytes(buffer[: self._fill_buffer(offset, buffer)])

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)[: max(self.size - self._position, 0)]
        bytes_read = self._fill_buffer(self._position, view)
        self._position += bytes_read
        return bytes_read

    def _fill_buffer(self, offset: int, view: memoryview) -> int:
        """Read from `offset` until `view` is full or EOF is reached, and return the byte count.

        tarfile would treat a short read as EOF.
        """
        bytes_read = 0
        while bytes_read < len(view):
            chunk_length = self.read_at(offset + bytes_read, view[bytes_read:])
            if not chunk_length:
                break
            bytes_read += chunk_length
        return bytes_read

    def read(self, size: int = -1) -> bytes:
        data = self.pread(self._position, self.size if size < 0 else size)
        self._position += len(data)
        return data

    readall = read

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class FileSlice(RandomAccessFile):
    """A byte range of a parent file. Closing the slice does not close the parent file."""

    def __init__(self, parent: RandomAccessFile, start: int, size: int) -> None:
        super().__init__(size)
        self._parent = parent
        self._start = start

    def read_at(self, offset: int, buffer: memoryview) -> int:
        return self._parent.read_at(self._start + offset, buffer)

    def pread(self, offset: int, size: int) -> bytes:
        return self._parent.pread(self._start + offset, min(size, self.size - offset))


class InMemoryFile(RandomAccessFile):
    def __init__(self, data: bytes) -> None:
        super().__init__(len(data))
        self._data = memoryview(data)

    def read_at(self, offset: int, buffer: memoryview) -> int:
        buffer[:] = self._data[offset : offset + len(buffer)]
        return len(buffer)

    def pread(self, offset: int, size: int) -> bytes:
        return bytes(self._data[offset : offset + size])
