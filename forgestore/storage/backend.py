"""The interface for storing immutable files, and its implementation on a local directory."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from forgestore.errors import make_corruption_error
from forgestore.fs import atomic

DEFAULT_PACK_BYTES = 16 << 20


class StorageBackend(Protocol):
    """The interface to immutable files named `GROUP/NAME`. A file is either complete or absent."""

    concurrency: int
    """The number of requests to run concurrently."""
    pack_size: int

    def get_location(self, name: str) -> str:
        """Return the path or URL of a file, for use in messages."""

    def list_sizes(self, group: str) -> dict[str, int]:
        """Return the size of each complete file in `group`, by its name within the group."""

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        """Return `length` bytes of the file `name` at `offset`, or fewer at EOF.

        Raise FileNotFoundError if the file is missing.
        """

    def put_file(self, name: str, chunks: Sequence[bytes]) -> None:
        """Write `chunks` as the complete file `name`.

        Files may be invisible until `publish_files`, but appear in write order.
        """

    def publish_files(self) -> None:
        """Make all written files durable and visible."""


class LocalBackend:
    """A `StorageBackend` on a local directory."""

    concurrency = 1
    pack_size = DEFAULT_PACK_BYTES

    def __init__(self, root: Path) -> None:
        self.root = root

    def get_location(self, name: str) -> str:
        return f"{self.root}/{name}"

    def list_sizes(self, group: str) -> dict[str, int]:
        while True:
            try:
                with os.scandir(self.root / group) as entries:
                    files = [
                        entry
                        for entry in entries
                        if entry.is_file() and not entry.name.startswith(atomic.TEMP_PREFIX)
                    ]
            except FileNotFoundError:
                return {}
            # Retry if a file was deleted: the listing may have missed its replacement.
            with suppress(FileNotFoundError):
                return {entry.name: entry.stat().st_size for entry in files}

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        descriptor = os.open(self.get_location(name), os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)

    def put_file(self, name: str, chunks: Sequence[bytes]) -> None:
        atomic.write_file(self._prepare_path(name), chunks)

    def publish_files(self) -> None:
        """Do nothing: `put_file` already makes each file durable."""

    def create_file(self, name: str, data: bytes) -> bool:
        path = self._prepare_path(name)
        # A killed writer may have left unsynced directory entries that this file depends on.
        for group in self.root.iterdir():
            if group.is_dir() and os.access(group, os.W_OK):
                atomic.fsync_path(group)
        return atomic.create_file(path, data)

    def _prepare_path(self, name: str) -> Path:
        path = self.root / name
        if path.parent.is_symlink():
            reason = "is a symlink, which would redirect the write"
            raise make_corruption_error(str(path.parent), reason)
        atomic.make_directory(path.parent)
        return path
