"""Read an image's merged file system without unpacking its layers."""

import io
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from forgestore.errors import NotFoundError
from forgestore.fs.layered import LayeredFileSystem, get_node_stat
from forgestore.fs.overlay import DirectoryNode
from forgestore.fs.protocol import FileKind
from forgestore.fs.tar.members import TarMember
from forgestore.image.record import ImageRecord


class ImageEntry(msgspec.Struct, frozen=True):
    """A file system entry in an image. `layer` is the index of its layer; the base layer is 0."""

    path: str
    kind: FileKind
    mode: int
    uid: int
    gid: int
    size: int
    target: str | None
    layer: int


class ImageView:
    """A read-only view of an image's merged layers.

    Paths are absolute, and symlinks resolve within the image.
    """

    def __init__(self, image: ImageRecord, config: bytes, files: LayeredFileSystem) -> None:
        self.image = image
        self.config = config
        self._file_system = files

    def walk(self) -> Iterator[ImageEntry]:
        """Yield every entry, with each directory before its contents."""
        stack: list[DirectoryNode | TarMember] = [self._file_system.root]
        while stack:
            node = stack.pop()
            if node.path:
                yield self._build_entry(node.path, node)
            if isinstance(node, DirectoryNode):
                stack += [node.children[name] for name in sorted(node.children, reverse=True)]

    def stat(self, path: str, *, follow: bool = True) -> ImageEntry | None:
        """Return the entry at `path`, or None if it is missing.

        With `follow=False`, a final symlink is not followed.
        """
        node = self._file_system.find_node(path, follow=follow)
        return self._build_entry(path, node) if node else None

    def open(self, path: str) -> IO[bytes]:
        """Open the file `path` for reading. Each chunk is verified before it is returned."""
        file: Any = self._file_system.open(path)
        if file is None:
            raise NotFoundError(f"{self.image.id} has no file {path}", "`walk` lists the paths")
        return io.BufferedReader(file)

    def read(self, path: str) -> bytes:
        """Return the verified bytes of the file `path`."""
        with self.open(path) as file:
            return file.read()

    def _build_entry(self, path: str, node: DirectoryNode | TarMember) -> ImageEntry:
        file_kind, mode, uid, gid, _, size, target = get_node_stat(node)
        layer_index = self._file_system.get_layer_index(node)
        return ImageEntry(path, file_kind, mode, uid, gid, size, target, layer_index)
