"""Read a stored image's config and layers, with verification."""

from forgestore.base.digest import parse_digest
from forgestore.errors import make_corruption_error
from forgestore.fs.random_access import InMemoryFile, RandomAccessFile
from forgestore.image.record import MAX_DOCUMENT_BYTES, ImageConfig, ImageRecord, LayerRecord
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.content.seekable import SplitFile


def read_config(content: ContentReader, image: ImageRecord) -> bytes:
    """Return the image's config, verifying its layers and platform against the catalog."""
    try:
        if image.config_size > MAX_DOCUMENT_BYTES:
            raise ValueError("it is too large")
        data = content.read_file(parse_digest(image.id), image.config_size)
        config = ImageConfig.from_bytes(data)
        if (config.diff_ids, config.platform) != (image.diff_ids, image.platform):
            raise ValueError("its layers or platform differ")
    except ValueError as error:
        reason = f"has a config that contradicts the catalog: {error}"
        raise make_corruption_error(image.id, reason) from None
    return data


def open_layer(content: ContentReader, layer: LayerRecord) -> RandomAccessFile:
    digest = parse_digest(layer.diff_id)
    if recipe := content.read_recipe(digest):
        return SplitFile(content, recipe)
    return InMemoryFile(content.read_file(digest, layer.size))
