"""Write images that are not in a store to an archive or the engine, verifying each layer."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from forgestore.errors import ForgestoreError
from forgestore.image import archive_writer
from forgestore.image.compression import write_archive_file
from forgestore.image.engine import DockerEngine
from forgestore.image.open_image import OpenImage
from forgestore.image.record import LayerRecord
from forgestore.image.source import iter_layer_chunks


def write_images(images: Sequence[tuple[OpenImage, list[str]]], path: Path | None) -> None:
    """Write `(image, tags)` pairs to the archive `path`, or to the engine if `path` is None."""
    layer_ranges = {
        open_layer.diff_id: open_layer.byte_range
        for image, _ in images
        for open_layer in image.layers
        if open_layer.byte_range
    }

    def stream_layer(layer: LayerRecord) -> Iterator[bytes]:
        return iter_layer_chunks(layer_ranges[layer.diff_id], layer.diff_id)

    entries = [
        archive_writer.TaggedImage(image.to_record(image.id), image.config_file, tags)
        for image, tags in images
    ]
    sections = archive_writer.build_archive_sections(entries)
    chunks = (chunk for section in sections for chunk in section.iter_chunks(stream_layer))
    if path:
        write_archive_file(path, chunks)
        return
    with closing(DockerEngine()) as engine:
        engine.load_archive(map(bytes, filter(None, chunks)))
        for image, _, tags in entries:
            for tag in tags:
                if not archive_writer.is_same_image(engine.inspect_image(tag), image):
                    hint = "check whether another process is changing the engine's tags"
                    message = f"after loading, the engine's {tag} is a different image"
                    raise ForgestoreError(message, hint)
