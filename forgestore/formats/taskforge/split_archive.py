"""Write an image as `image.tar.gz`, split into parts if it exceeds `PART_SIZE`."""

import hashlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from forgestore.base.digest import Digest
from forgestore.formats.taskforge.tarball import TARBALL_FILENAME
from forgestore.image.record import ImageRecord
from forgestore.image.registry.gzip import compress_layer
from forgestore.operations.images.export import list_archive_members, stream_member
from forgestore.operations.workspace import Workspace

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

PART_SIZE = 2_000_000_000


def write_archive(
    workspace: Workspace, image: ImageRecord, tags: Sequence[str], directory: Path
) -> dict[str, Digest]:
    """Write `image` to the new `directory`, and return the digest of each file."""
    content = workspace.content
    writer = _SplitFileWriter(directory)
    directory.mkdir()
    workspace.fetcher.fetch_images([image])
    with workspace.translate_read_errors(image), io.BufferedWriter(writer) as file:
        members = list_archive_members(content, image, tags)
        chunks = (chunk for member in members for chunk in stream_member(content, member))
        compress_layer(chunks, file)
    digests = {name: hasher.digest() for name, hasher in writer.hashers.items()}
    if len(digests) > 1:
        return digests
    [(name, digest)] = digests.items()
    (directory / name).rename(directory / TARBALL_FILENAME)
    return {TARBALL_FILENAME: digest}


class _SplitFileWriter(io.RawIOBase):
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._bytes_written = 0
        self.hashers: dict[str, hashlib._Hash] = {}

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._bytes_written

    def write(self, data: ReadableBuffer) -> int:
        part_index, part_offset = divmod(self._bytes_written, PART_SIZE)
        name = f"{TARBALL_FILENAME}.part{part_index:02}"
        chunk = memoryview(data)[: PART_SIZE - part_offset]
        with (self._directory / name).open("ab") as file:
            file.write(chunk)
        self.hashers.setdefault(name, hashlib.sha256()).update(chunk)
        self._bytes_written += len(chunk)
        return len(chunk)
