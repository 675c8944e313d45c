"""List the files of a git objects directory, and decompress their data."""

import re
import zlib
from collections.abc import Iterator

from forgestore.base.encoding import to_text
from forgestore.fs.protocol import FileSystem, join_path, read_file
from forgestore.git import objects
from forgestore.git.objects import OBJECT_TYPE_NAMES, ObjectFormat

_MAX_ALTERNATES = 1000
_INPUT_CHUNK_BYTES = 1 << 16  # zlib expands by at most about 1000x
_MAX_BUFFERED_BYTES = 64 << 20
_OBJECT_TYPE_BY_NAME = {name: object_type for object_type, name in OBJECT_TYPE_NAMES.items()}
_HEX = re.compile("[0-9a-f]+")


def inflate_object(data: bytes | memoryview, start: int) -> bytes:
    """Decompress the zlib stream at `start`, without relying on its declared size."""
    try:
        return zlib.decompress(data[start : start + _INPUT_CHUNK_BYTES])
    except zlib.error:  # the stream is longer than one chunk, or corrupt
        stream = zlib.decompressobj()
    chunks = list[bytes]()
    inflated_size = 0
    for offset in range(start, len(data), _INPUT_CHUNK_BYTES):
        chunks.append(stream.decompress(data[offset : offset + _INPUT_CHUNK_BYTES]))
        inflated_size += len(chunks[-1])
        if inflated_size > objects.MAX_OBJECT_BYTES:
            raise ValueError(f"an object is past the limit of {objects.MAX_OBJECT_BYTES >> 30} GiB")
        if inflated_size > _MAX_BUFFERED_BYTES:  # measure first, so that a zip bomb uses no memory
            chunks.clear()
        if stream.eof:
            if chunks:
                return b"".join(chunks)
            return zlib.decompress(data[start:], bufsize=inflated_size)
    raise ValueError(f"the object at offset {start} is truncated")


def read_loose_object(file_system: FileSystem, path: str) -> tuple[int, bytes]:
    try:
        compressed_data = read_file(file_system, path, objects.MAX_OBJECT_BYTES) or b""
        header, _, data = inflate_object(compressed_data, 0).partition(b"\0")
        return _OBJECT_TYPE_BY_NAME[header.partition(b" ")[0]], data
    except (zlib.error, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not a valid git object: {error}") from None


def iter_pack_paths(file_system: FileSystem, directories: list[str]) -> Iterator[str]:
    """Yield the path of each pack in `directories` that has an index, as git requires."""
    for directory in directories:
        names = set(file_system.list_directory(f"{directory}/pack"))
        stems = (name.removesuffix(".pack") for name in sorted(names) if name.endswith(".pack"))
        yield from (f"{directory}/pack/{stem}.pack" for stem in stems if f"{stem}.idx" in names)


def list_loose_objects(
    file_system: FileSystem, directories: list[str], object_format: ObjectFormat
) -> list[tuple[bytes, str]]:
    return sorted(
        (bytes.fromhex(id_prefix + id_suffix), f"{directory}/{id_prefix}/{id_suffix}")
        for directory in directories
        for id_prefix in file_system.list_directory(directory)
        if len(id_prefix) == 2
        for id_suffix in file_system.list_directory(f"{directory}/{id_prefix}")
        if len(id_suffix) == 2 * object_format.id_size - 2 and _HEX.fullmatch(id_prefix + id_suffix)
    )


def resolve_alternates(file_system: FileSystem, directory: str) -> list[str]:
    """Return an objects directory and its transitive alternates, with symlinks resolved."""
    directories = list(filter(None, [file_system.resolve_path(directory)]))
    for current_directory in directories:  # grows during iteration
        lines = (read_file(file_system, f"{current_directory}/info/alternates") or b"").split(b"\n")
        alternate_paths = (
            to_text(_unquote_path(line)) for line in lines if line and not line.startswith(b"#")
        )
        for path in alternate_paths:
            real_path = file_system.resolve_path(join_path(current_directory, path))
            if real_path and real_path not in directories:
                directories.append(real_path)
            if len(directories) > 1 + _MAX_ALTERNATES:
                raise ValueError(f"its alternates are past the limit of {_MAX_ALTERNATES:,}")
    return directories


def _unquote_path(line: bytes) -> bytes:
    """Decode git's C-style quoting of a path with special characters."""
    if line.startswith(b'"') and line.endswith(b'"'):
        return line[1:-1].decode("unicode_escape").encode("latin-1")
    return line
