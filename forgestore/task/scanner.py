"""Walk a directory and read its files, without following links or opening special files."""

import io
import os
import stat
from collections.abc import Container
from contextlib import suppress
from operator import itemgetter
from typing import TYPE_CHECKING

from forgestore.base.digest import sha256
from forgestore.base.encoding import to_text
from forgestore.errors import Problem, ProblemCode
from forgestore.storage.content.chunker import MAX_PART_BYTES
from forgestore.storage.content.writer import ContentSink
from forgestore.task.listing import MAX_DIRECTORY_DEPTH, MAX_ENTRIES, Listing, ListingEntry

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_SPECIAL_KINDS = {stat.S_IFSOCK: "a socket", stat.S_IFIFO: "a FIFO"}
_CHANGED_REASON = "changed while it was read"

type FileStat = tuple[int, int, int, int, int]
"""Mode, size, mtime, ctime and inode: the fields that git also uses to detect a change."""

_DIRECTORY_STAT: FileStat = (stat.S_IFDIR, 0, 0, 0, 0)


class DirectoryScan:
    """A snapshot of a directory's entries. `problems` accumulates the read errors."""

    def __init__(self, directory: bytes, exclude: Container[bytes] = ()) -> None:
        self._prefix = directory + b"/"
        self.file_stats: list[tuple[bytes, FileStat]] = []
        self.excluded_paths: list[bytes] = []
        self.problems: list[Problem] = []
        self._cached_contents: dict[bytes, bytes] = {}
        stack = [b""]
        while stack and len(self.file_stats) <= MAX_ENTRIES:
            parent = stack.pop()
            try:
                stack += self._scan_directory(parent, exclude)
            except OSError as error:
                self.add_problem(parent.rstrip(b"/"), _describe_read_error(error))
        if len(self.file_stats) > MAX_ENTRIES:
            self.add_problem(b"", f"has more than the limit of {MAX_ENTRIES} files and directories")
            self.file_stats = []
        self.file_stats.sort(key=itemgetter(0))

    def read_files(self, sink: ContentSink, cached_paths: Container[bytes] = ()) -> Listing:
        """Write each file to `sink`. Files in `cached_paths` are cached for `reread_file`."""
        listing = []
        for path, file_stat in self.file_stats:
            file_type = stat.S_IFMT(file_stat[0])
            try:
                if file_type == stat.S_IFREG:
                    listing.append(self._read_file(path, file_stat, sink, path in cached_paths))
                elif file_type == stat.S_IFDIR:
                    listing.append(ListingEntry(path, "folder"))
                elif file_type == stat.S_IFLNK:
                    listing.append(ListingEntry(path, "link", target=self._read_link(path)))
                else:
                    self.add_problem(path, f"is {_SPECIAL_KINDS.get(file_type, 'a device')}")
            except _UnreadableError as error:
                self.add_problem(path, str(error))
        return listing

    def reread_file(self, entry: ListingEntry) -> bytes:
        """Return the contents of a file that was read. Record a problem if it has changed."""
        if entry.path not in self._cached_contents:
            path = self._prefix + entry.path
            self._cached_contents[entry.path] = b""
            with suppress(OSError), open(os.open(path, _READ_FLAGS), "rb") as file:
                self._cached_contents[entry.path] = file.read(entry.size) or b""
            if sha256(self._cached_contents[entry.path]) != entry.digest:
                self.add_problem(entry.path, _CHANGED_REASON)
        return self._cached_contents[entry.path]

    def add_problem(self, path: bytes, reason: str, code: ProblemCode | None = None) -> None:
        self.problems.append(self.make_problem(path, reason, code))

    def make_problem(self, path: bytes, reason: str, code: ProblemCode | None = None) -> Problem:
        return Problem(to_text((self._prefix + path).rstrip(b"/")), reason, code=code)

    def _scan_directory(self, parent: bytes, exclude: Container[bytes]) -> list[bytes]:
        """Record the entries of the directory `parent`, and return its subdirectories."""
        subdirectories = []
        with os.scandir(self._prefix + parent) as children:
            for child in children:
                path = parent + child.name
                if path in exclude:
                    self.excluded_paths.append(path)
                elif not child.is_dir(follow_symlinks=False):
                    self.file_stats.append((path, _to_file_stat(child.stat(follow_symlinks=False))))
                elif path.count(b"/") < MAX_DIRECTORY_DEPTH:
                    self.file_stats.append((path, _DIRECTORY_STAT))
                    subdirectories.append(path + b"/")
                else:
                    reason = f"is nested deeper than the limit of {MAX_DIRECTORY_DEPTH} levels"
                    self.add_problem(path, reason)
        return subdirectories

    def _read_link(self, path: bytes) -> bytes:
        try:
            return os.readlink(self._prefix + path)
        except OSError:
            raise _UnreadableError(_CHANGED_REASON) from None

    def _read_file(
        self, path: bytes, file_stat: FileStat, sink: ContentSink, should_cache: bool
    ) -> ListingEntry:
        mode, file_size = file_stat[:2]
        try:
            descriptor = os.open(self._prefix + path, _READ_FLAGS)
        except OSError as error:
            raise _UnreadableError(_describe_read_error(error)) from None
        try:
            if file_size <= MAX_PART_BYTES:
                data = _read_descriptor(descriptor, file_size + 1)
                digest = sink.put(data)
                bytes_read = len(data)
                if should_cache:
                    self._cached_contents[path] = data
            else:
                digest, bytes_read = sink.put_stream(_DescriptorReader(descriptor), file_size + 1)
            if bytes_read != file_size or _to_file_stat(os.fstat(descriptor)) != file_stat:
                raise _UnreadableError(_CHANGED_REASON)
        finally:
            os.close(descriptor)
        return ListingEntry(path, "exec" if mode & stat.S_IXUSR else "file", file_size, digest)


class _UnreadableError(Exception):
    """Raised for an unreadable source file. Unlike a sink's `OSError`, it does not end the job."""


class _DescriptorReader(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def readinto(self, buffer: WriteableBuffer) -> int:
        try:
            return os.readv(self._descriptor, [buffer])
        except OSError as error:
            raise _UnreadableError(_describe_read_error(error)) from None


def _describe_read_error(error: OSError) -> str:
    return f"cannot be read: {error.strerror}"


def _read_descriptor(descriptor: int, max_bytes: int) -> bytes:
    try:
        return os.read(descriptor, max_bytes)
    except OSError as error:
        raise _UnreadableError(_describe_read_error(error)) from None


def _to_file_stat(result: os.stat_result) -> FileStat:
    mtime = result.st_mtime_ns % (1 << 64)  # mtime is arbitrary, but is stored in 64 bits
    return result.st_mode, result.st_size, mtime, result.st_ctime_ns, result.st_ino
