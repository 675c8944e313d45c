"""Look up the files of a tar archive or a directory by name, without extracting them."""

import os
import posixpath
import re
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

from forgestore.errors import ForgestoreError, NotFoundError
from forgestore.fs.tar import splitter
from forgestore.fs.tar.members import FILE, HARD_LINK, SYMLINK, iter_members, normalize_path
from forgestore.image.byte_range import ByteRange
from forgestore.image.compression import is_compressed, open_decompressed

_PART_FILENAME = re.compile(r"(.*\.part)([0-9]+)", re.DOTALL)
_MAX_MEMBERS = 100_000
_MAX_LINK_DEPTH = 8
_CHUNK_BYTES = 1 << 20


class ArchiveFiles(Protocol):
    """The files of an image archive or an OCI layout directory."""

    name: str

    def find_file(self, name: str) -> ByteRange | None: ...


class DirectoryFiles:
    def __init__(self, directory: str) -> None:
        self.name = directory

    def find_file(self, name: str) -> ByteRange | None:
        path = f"{self.name}/{_normalize_name(name)}"
        is_inside_root = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.name))
        if not (is_inside_root and os.path.isfile(path)):
            return None
        return ByteRange.from_paths(path, [path])


class TarFiles:
    """The files of a tar.

    A compressed tar is first decompressed into `temp_directory`, for random access.
    """

    def __init__(self, byte_range: ByteRange, temp_directory: Path) -> None:
        self.name = byte_range.name
        self._tar_range = get_uncompressed_tar(byte_range, temp_directory)
        try:
            with self._tar_range.open() as file:
                members = iter_members(file, require_end_marker=True)
                tar_members = list(islice(members, _MAX_MEMBERS + 1))
        except ValueError as error:
            raise make_truncation_error(self.name, error) from None
        if len(tar_members) > _MAX_MEMBERS:
            message = f"{self.name} is not an image archive: it has over {_MAX_MEMBERS} members"
            raise ForgestoreError(message, "create one with `docker save`")
        self._members = {_normalize_name(member.name): member for member in tar_members}

    def find_file(self, name: str) -> ByteRange | None:
        path = _normalize_name(name)
        for _ in range(_MAX_LINK_DEPTH):  # Docker and podman write a repeated layer as a link
            member = self._members.get(path)
            if member and member.type == FILE and not member.is_sparse:
                range_name = f"{name} in {self.name}"
                return self._tar_range.get_subrange(range_name, member.data_offset, member.size)
            if member is None or member.type not in (SYMLINK, HARD_LINK):
                break
            base_directory = posixpath.dirname(path) if member.type == SYMLINK else ""
            path = _normalize_name(posixpath.join(base_directory, member.link_target))
        return None


def locate_archive_parts(path: str) -> ByteRange:
    """Return the byte range of the file `path`, or of all its parts if it is a `.partNN`."""
    match = _PART_FILENAME.fullmatch(os.path.basename(path))
    if not os.path.isfile(path):
        reason = "is not a file or a directory" if os.path.exists(path) else "does not exist"
        hint = "specify an archive, an OCI directory, or docker:NAME"
        raise NotFoundError(f"{path} {reason}", hint)
    if match is None:
        return ByteRange.from_paths(path, [path])
    directory = os.path.dirname(path)
    siblings = filter(None, map(_PART_FILENAME.fullmatch, os.listdir(directory or ".")))
    part_paths = {
        int(sibling[2]): os.path.join(directory, sibling[0])
        for sibling in siblings
        if sibling[1] == match[1]
    }
    for index in range(len(part_paths)):
        if index not in part_paths:
            missing_path = os.path.join(directory, f"{match[1]}{index:0{len(match[2])}}")
            raise NotFoundError(f"{missing_path} is missing", "copy all the parts of the archive")
    return ByteRange.from_paths(part_paths[0], [part_paths[index] for index in sorted(part_paths)])


def get_uncompressed_tar(byte_range: ByteRange, temp_directory: Path) -> ByteRange:
    """Return the range of a tar, first decompressing it into `temp_directory` if needed."""
    tar_range = byte_range
    if is_compressed(byte_range):
        tar_range = _decompress_to_temp_file(byte_range, temp_directory)
    _check_tar_header(byte_range.name, tar_range.read(splitter.BLOCK_SIZE))
    return tar_range


def make_truncation_error(name: str, cause: Exception | None = None) -> ForgestoreError:
    message = f"{name} is truncated or corrupt" + (f": {cause}" if cause else "")
    return ForgestoreError(message, "copy it again; if it comes in parts, the last may be missing")


def _decompress_to_temp_file(byte_range: ByteRange, temp_directory: Path) -> ByteRange:
    with open_decompressed(byte_range) as stream:
        first_chunk = stream.read(_CHUNK_BYTES) or b""
        if len(first_chunk) < splitter.BLOCK_SIZE:  # zstd's reader treats truncation as EOF
            raise make_truncation_error(byte_range.name)
        _check_tar_header(byte_range.name, first_chunk)
        chunks = chain([first_chunk], iter(partial(stream.read, _CHUNK_BYTES), b""))
        return ByteRange.from_chunks(byte_range.name, chunks, temp_directory)


def _check_tar_header(name: str, header: bytes) -> None:
    if not splitter.is_header(header):
        message = f"{name} is not a tar archive (uncompressed, gzip or zstd)"
        hint = "decompress other formats first, or create an image archive with `docker save`"
        raise ForgestoreError(message, hint)


def _normalize_name(name: str) -> str:
    """Return `name` as a normalized relative path. A manifest's names may contain NUL bytes."""
    return normalize_path(name.replace("\0", "")).lstrip("/")
