"""Open an image SOURCE and read its layers, verifying every diff id."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from forgestore.base.digest import format_digest
from forgestore.errors import DamageError, Problem
from forgestore.fs import atomic
from forgestore.image import names
from forgestore.image.archive import ImageArchive
from forgestore.image.archive_files import DirectoryFiles, TarFiles, locate_archive_parts
from forgestore.image.byte_range import ByteRange
from forgestore.image.compression import is_compressed, open_decompressed
from forgestore.image.engine import DockerEngine

if TYPE_CHECKING:
    from forgestore.storage.content.writer import ContentSink

ENGINE_PREFIX = "docker:"
_CHUNK_BYTES = 1 << 20


def get_source_key(source: str) -> str:
    """Return a key shared by all parts of one archive, so that a shell glob adds it only once."""
    if source.startswith(ENGINE_PREFIX) or os.path.isdir(source):
        return source
    return locate_archive_parts(source).name


def needs_temp_directory(source: str) -> bool:
    if source.startswith(ENGINE_PREFIX):
        return True
    return not os.path.isdir(source) and is_compressed(locate_archive_parts(source))


def open_source(source: str, temp_directory: Path, platform: str | None = None) -> ImageArchive:
    """Open an archive, OCI directory or `docker:NAME`. The result may use `temp_directory`."""
    if os.path.isdir(source) and not source.startswith(ENGINE_PREFIX):
        return ImageArchive(DirectoryFiles(source), platform)
    if not source.startswith(ENGINE_PREFIX):
        return ImageArchive(TarFiles(locate_archive_parts(source), temp_directory), platform)
    path = atomic.make_temp_path(temp_directory)
    with closing(DockerEngine()) as engine:
        engine_image = engine.export_image(source.removeprefix(ENGINE_PREFIX), path)
    files = TarFiles(ByteRange.from_paths(source, [str(path)]), temp_directory)
    archive = ImageArchive(files, platform)
    aliases = names.collect_aliases([*engine_image.names, engine_image.id])
    for image_id in archive.primary_ids:
        archive.images[image_id].aliases |= aliases
    return archive


def read_layer(layer_range: ByteRange, diff_id: str, sink: ContentSink) -> int:
    """Write a layer to `sink`, verify it against `diff_id`, and return its size."""
    with open_decompressed(layer_range) as stream:
        digest, size = sink.put_stream(stream)
    _check_diff_id(layer_range, digest, diff_id)
    return size


def iter_layer_chunks(layer_range: ByteRange, diff_id: str) -> Iterator[bytes]:
    """Yield a layer's bytes. They are verified only once the iterator ends without an error."""
    hasher = hashlib.sha256()
    with open_decompressed(layer_range) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            hasher.update(chunk)
            yield chunk
    _check_diff_id(layer_range, hasher.digest(), diff_id)


def _check_diff_id(layer_range: ByteRange, digest: bytes, diff_id: str) -> None:
    if format_digest(digest) != diff_id:
        reason = f"has the diff id {format_digest(digest)}, but its config declares {diff_id}"
        problem = Problem(layer_range.name, reason)
        raise DamageError("image verification failed", "save it again", [problem])
