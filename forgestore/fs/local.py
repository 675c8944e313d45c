"""A read-only view of the local file system."""

import errno
import mmap
import os
import stat
from collections.abc import Iterator
from typing import IO

from forgestore.fs.protocol import DirectoryListing, FileKind, Stat

_KIND_BY_FILE_TYPE: dict[int, FileKind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
    stat.S_IFIFO: "fifo",
}
_NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_KERNEL_MOUNTS = ("/proc", "/sys", "/dev")


class LocalFileSystem:
    """The local file system. An unreadable path raises an error and is never treated as missing."""

    def stat(self, path: str) -> Stat | None:
        try:
            path_stat = os.lstat(path)
        except OSError as error:
            if error.errno not in _NOT_FOUND_ERRNOS:
                raise
            return None
        file_kind = _KIND_BY_FILE_TYPE.get(stat.S_IFMT(path_stat.st_mode), "device")
        return Stat(
            file_kind,
            stat.S_IMODE(path_stat.st_mode),
            path_stat.st_uid,
            path_stat.st_gid,
            path_stat.st_mtime_ns // 10**9,
            path_stat.st_size if file_kind == "file" else 0,
            os.readlink(path) if file_kind == "link" else None,
        )

    def resolve_path(self, path: str) -> str | None:
        real_path = os.path.realpath(path)
        path_stat = self.stat(real_path)
        return real_path if path_stat and path_stat.kind != "link" else None

    def list_directory(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(path))
        except OSError as error:
            if error.errno not in _NOT_FOUND_ERRNOS:
                raise
            return []

    def walk_directories(self, root: str) -> Iterator[DirectoryListing]:
        stack = [root] if os.path.isdir(root) else []
        while stack:
            directory = stack.pop()
            with os.scandir(directory) as scanner:
                children = {entry.name: entry for entry in scanner}
            names = sorted(children)
            yield directory, names
            entries = (children[name] for name in names)
            subdirectories = (
                entry.path for entry in entries if entry.is_dir(follow_symlinks=False)
            )
            stack += [path for path in subdirectories if path not in _KERNEL_MOUNTS][::-1]

    def open(self, path: str) -> IO[bytes] | None:
        path_stat = self.stat(path)
        return open(path, "rb") if path_stat and os.path.isfile(path) else None

    def map_file(self, path: str) -> mmap.mmap:
        if not os.path.isfile(path):
            raise ValueError(f"{path} is not a file")
        with open(path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
