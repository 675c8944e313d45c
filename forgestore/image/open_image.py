"""An image with open layers, which may be in an archive, a temporary directory or the store."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from forgestore.base.digest import format_digest, sha256
from forgestore.errors import ForgestoreError
from forgestore.fs.layered import LayeredFileSystem
from forgestore.fs.overlay import LayerTree
from forgestore.fs.random_access import RandomAccessFile
from forgestore.image import record
from forgestore.image.archive import ArchivedImage
from forgestore.image.byte_range import ByteRange
from forgestore.image.compression import is_compressed, open_decompressed
from forgestore.image.record import ImageConfig, ImageRecord
from forgestore.image.source import iter_layer_chunks

if TYPE_CHECKING:
    from forgestore.storage.content.reader import ContentReader


@dataclass(eq=False)
class OpenLayer:
    """An uncompressed layer. `byte_range` is None if it is in the store, which verifies reads.

    `is_temporary` is true if `byte_range` is a temporary file written by this package.
    """

    diff_id: str
    file: RandomAccessFile
    byte_range: ByteRange | None
    is_temporary: bool = False

    @cached_property
    def tree(self) -> LayerTree:
        try:
            return LayerTree(self.file)
        except ValueError as error:
            self.verify_digest()
            message = f"the layer {self.diff_id} cannot be unpacked: {error}"
            raise ForgestoreError(message, "no engine can load it; rebuild the image") from None

    def verify_digest(self) -> None:
        if self.byte_range:
            for _ in iter_layer_chunks(self.byte_range, self.diff_id):
                pass


@dataclass
class OpenImage:
    """An image's config and its open layers, base layer first."""

    config_file: bytes
    layers: Sequence[OpenLayer]

    @cached_property
    def id(self) -> str:
        return format_digest(sha256(self.config_file))

    @cached_property
    def config(self) -> ImageConfig:
        return ImageConfig.from_bytes(self.config_file)

    @cached_property
    def file_system(self) -> LayeredFileSystem:
        return LayeredFileSystem([open_layer.tree for open_layer in self.layers])

    def to_record(self, source_id: str) -> ImageRecord:
        layers = tuple(
            record.LayerRecord(open_layer.diff_id, open_layer.file.size)
            for open_layer in self.layers
        )
        return ImageRecord(self.id, source_id, self.config.platform, len(self.config_file), layers)


class ImageOpener:
    """Opens images and shares their common layers, decompressing them into `temp_directory`."""

    def __init__(self, temp_directory: Path) -> None:
        self._temp_directory = temp_directory
        self._open_layers: dict[str, OpenLayer] = {}

    def open_archived_image(self, image: ArchivedImage) -> OpenImage:
        for layer_range, diff_id in zip(image.layers, image.config.diff_ids, strict=True):
            if diff_id not in self._open_layers:
                is_temporary = is_compressed(layer_range)
                tar_range = self._decompress_layer(layer_range) if is_temporary else layer_range
                open_layer = OpenLayer(diff_id, tar_range.open(), tar_range, is_temporary)
                self._open_layers[diff_id] = open_layer
        layers = [self._open_layers[diff_id] for diff_id in image.config.diff_ids]
        return OpenImage(image.config_file, layers)

    def open_stored_image(self, content: ContentReader, image: ImageRecord) -> OpenImage:
        from forgestore.image import loader

        for layer in image.layers:
            if layer.diff_id not in self._open_layers:
                open_layer = OpenLayer(layer.diff_id, loader.open_layer(content, layer), None)
                self._open_layers[layer.diff_id] = open_layer
        layers = [self._open_layers[diff_id] for diff_id in image.diff_ids]
        return OpenImage(loader.read_config(content, image), layers)

    def _decompress_layer(self, layer_range: ByteRange) -> ByteRange:
        with open_decompressed(layer_range) as stream:
            chunks = iter(partial(stream.read, 1 << 20), b"")
            return ByteRange.from_chunks(layer_range.name, chunks, self._temp_directory)
