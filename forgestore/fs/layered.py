"""The merged file system of a stack of image layers, read without extracting them."""

import mmap
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import IO

from forgestore.fs import overlay
from forgestore.fs.overlay import DirectoryNode, LayerTree
from forgestore.fs.protocol import DirectoryListing, Stat
from forgestore.fs.tar.members import TarMember

_IMPLICIT_DIRECTORY_STAT = Stat("folder", 0o755, 0, 0, 0)
_MAX_HOLE_BYTES = 1 << 30  # copying a sparse file fills its holes


class LayeredFileSystem:
    """A read-only view of `layers`, merged with overlay semantics."""

    def __init__(self, layers: Sequence[LayerTree]) -> None:
        self.layers = layers
        layer_roots = [layer.root for layer in layers]
        self.root = reduce(overlay.apply_layer, layer_roots, DirectoryNode(None, ""))
        self._layer_indexes = {layer.file: index for index, layer in enumerate(layers)}

    def find_node(self, path: str, *, follow: bool = False) -> DirectoryNode | TarMember | None:
        return overlay.resolve_node(self.root, path, follow=follow)

    def get_layer_index(self, node: DirectoryNode | TarMember) -> int:
        """Return the index of the layer that contains `node`. The lowest layer is 0."""
        return self._layer_indexes[node.file] if node.file else 0

    def is_visible(self, member: TarMember) -> bool:
        """Return whether `member` is in the merged view, neither overwritten nor deleted."""
        node = self.find_node(member.path)
        return node is member or (isinstance(node, DirectoryNode) and node.member is member)

    def stat(self, path: str) -> Stat | None:
        node = self.find_node(path)
        return get_node_stat(node) if node else None

    def resolve_path(self, path: str) -> str | None:
        node = self.find_node(path, follow=True)
        return (node.path or "/") if node else None

    def list_directory(self, path: str) -> list[str]:
        node = self.find_node(path, follow=True)
        return sorted(node.children) if isinstance(node, DirectoryNode) else []

    def walk_directories(self, root: str) -> Iterator[DirectoryListing]:
        node = self.find_node(root, follow=True)
        return overlay.iter_listings(node) if isinstance(node, DirectoryNode) else iter(())

    def open(self, path: str) -> IO[bytes] | None:
        node = self.find_node(path, follow=True)
        return node.open() if isinstance(node, TarMember) else None

    def map_file(self, path: str) -> mmap.mmap:
        node = self.find_node(path, follow=True)
        if not isinstance(node, TarMember) or (source := node.open()) is None:
            raise ValueError(f"{path} is not a file")
        if node.stat().size > (node.origin or node).size + _MAX_HOLE_BYTES:
            raise ValueError(
                f"{path} has holes that exceed the limit of {_MAX_HOLE_BYTES >> 30} GiB"
            )
        with source, tempfile.TemporaryFile() as temp_file:
            shutil.copyfileobj(source, temp_file, 1 << 20)
            temp_file.flush()
            return mmap.mmap(temp_file.fileno(), 0, access=mmap.ACCESS_READ)


def get_node_stat(node: DirectoryNode | TarMember) -> Stat:
    member = node.member if isinstance(node, DirectoryNode) else node
    return member.stat() if member else _IMPLICIT_DIRECTORY_STAT
