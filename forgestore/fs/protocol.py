"""The read-only file system interface. Paths are absolute, and symlinks resolve within its root."""

import mmap
import os
from collections.abc import Iterator
from typing import IO, Literal, NamedTuple, Protocol

FileKind = Literal["file", "folder", "link", "device", "fifo"]

type DirectoryListing = tuple[str, list[str]]
"""A directory's path and the names of its entries."""


class Stat(NamedTuple):
    kind: FileKind
    mode: int
    uid: int
    gid: int
    mtime: int
    size: int = 0
    target: str | None = None


class FileSystem(Protocol):
    def stat(self, path: str) -> Stat | None:
        """Return the metadata of `path` like `lstat`, or None if it is missing."""

    def resolve_path(self, path: str) -> str | None:
        """Return `path` with all symlinks resolved, or None if the target is missing."""

    def list_directory(self, path: str) -> list[str]:
        """Return the sorted entry names of `path`, or an empty list if it is not a directory."""

    def walk_directories(self, root: str) -> Iterator[DirectoryListing]:
        """Yield `root` and every directory below it, parents first, without following symlinks."""

    def open(self, path: str) -> IO[bytes] | None:
        """Open `path` for reading, or return None if it is not a regular file."""

    def map_file(self, path: str) -> mmap.mmap:
        """Memory-map a non-empty file, or raise ValueError."""


def read_file(file_system: FileSystem, path: str, max_bytes: int = 1 << 30) -> bytes | None:
    """Return a file's bytes, or None if it is missing.

    Raise ValueError if it exceeds `max_bytes`.
    """
    file = file_system.open(path)
    if file is None:
        return None
    with file:
        file_size = file.seek(0, os.SEEK_END)
        if file_size > max_bytes:
            raise ValueError(f"{path} is past the limit of {max_bytes >> 20} MiB")
        file.seek(0)
        return file.read(file_size)


def join_path(directory: str, path: str) -> str:
    """Join `path` to `directory`, preserving `..` because its target depends on symlinks."""
    return path if path.startswith("/") else f"{directory.rstrip('/')}/{path}"


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def is_directory(file_system: FileSystem, path: str) -> bool:
    path_stat = file_system.stat(path + "/.")
    return path_stat is not None and path_stat.kind == "folder"


def walk_paths(file_system: FileSystem, root: str) -> Iterator[str]:
    return (
        join_path(directory, name)
        for directory, names in file_system.walk_directories(root)
        for name in names
    )
