"""Build a deterministic image archive: a tar that is both an OCI layout and a Docker archive."""

import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from forgestore.base.digest import format_digest, sha256
from forgestore.base.encoding import to_json
from forgestore.fs.tar import splitter
from forgestore.image.engine import EngineImage
from forgestore.image.names import qualify_tag
from forgestore.image.record import NAME_ANNOTATIONS, ImageRecord, LayerRecord, get_blob_path

type LayerStreamer = Callable[[LayerRecord], Iterable[bytes | memoryview]]

_MEDIA_TYPE_PREFIX = "application/vnd.oci.image"


class TaggedImage(NamedTuple):
    image: ImageRecord
    config: bytes
    tags: Sequence[str]


class ArchiveSection(NamedTuple):
    """A section of the archive: a tar header followed by a layer, or only precomputed bytes."""

    prefix: bytes
    layer: LayerRecord | None = None

    @property
    def size(self) -> int:
        layer_size = self.layer.size if self.layer else 0
        return len(self.prefix) + layer_size + -layer_size % splitter.BLOCK_SIZE

    def iter_chunks(self, stream_layer: LayerStreamer) -> Iterator[bytes | memoryview]:
        yield self.prefix
        if self.layer:
            yield from stream_layer(self.layer)
            yield bytes(-self.layer.size % splitter.BLOCK_SIZE)


def encode_oci_manifest(image: ImageRecord) -> bytes:
    layers = [
        _build_descriptor("layer.v1.tar", layer.diff_id, layer.size) for layer in image.layers
    ]
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_MEDIA_TYPE_PREFIX}.manifest.v1+json",
        "config": _build_descriptor("config.v1+json", image.id, image.config_size),
        "layers": layers,
    }
    return to_json(manifest)


def compute_engine_ids(image: ImageRecord) -> tuple[str, str]:
    """Return the ids of `image` in Docker's classic store and in the containerd store."""
    return image.id, format_digest(sha256(encode_oci_manifest(image)))


def is_same_image(engine_image: EngineImage | None, image: ImageRecord) -> bool:
    """Return whether `engine_image` has the id and the layers of `image`."""
    return (
        engine_image is not None
        and engine_image.id in compute_engine_ids(image)
        and engine_image.layers == image.diff_ids
    )


def build_archive_sections(
    entries: Sequence[TaggedImage], omitted_layers: Collection[LayerRecord] = ()
) -> list[ArchiveSection]:
    """Return the archive's sections. Manifests come last, so a truncated archive loads nothing."""
    files = dict[str, bytes]()
    manifests = []
    docker_entries = []
    for image, config, tags in entries:
        oci_manifest = encode_oci_manifest(image)
        manifest_id = format_digest(sha256(oci_manifest))
        files |= {get_blob_path(image.id): config, get_blob_path(manifest_id): oci_manifest}
        descriptor = _build_descriptor("manifest.v1+json", manifest_id, len(oci_manifest))
        annotations = (dict.fromkeys(NAME_ANNOTATIONS, qualify_tag(tag)) for tag in tags)
        named_descriptors = [
            descriptor | {"annotations": tag_annotations} for tag_annotations in annotations
        ]
        manifests += named_descriptors or [descriptor]
        layer_paths = list(map(get_blob_path, image.diff_ids))
        docker_entries.append(
            {"Config": get_blob_path(image.id), "RepoTags": tags, "Layers": layer_paths}
        )
    index = {
        "schemaVersion": 2,
        "mediaType": f"{_MEDIA_TYPE_PREFIX}.index.v1+json",
        "manifests": manifests,
    }
    files |= {
        "oci-layout": to_json({"imageLayoutVersion": "1.0.0"}),
        "index.json": to_json(index),
        "manifest.json": to_json(docker_entries),
    }
    layers = {
        layer: None
        for entry in entries
        for layer in entry.image.layers
        if layer not in omitted_layers
    }
    directory_headers = _encode_tar_header("blobs", None) + _encode_tar_header("blobs/sha256", None)
    sections = [ArchiveSection(directory_headers)]
    for layer in layers:
        header = _encode_tar_header(get_blob_path(layer.diff_id), layer.size)
        sections.append(ArchiveSection(header, layer))
    for path, data in files.items():
        padding = bytes(-len(data) % splitter.BLOCK_SIZE)
        sections.append(ArchiveSection(_encode_tar_header(path, len(data)) + data + padding))
    return [*sections, ArchiveSection(bytes(2 * splitter.BLOCK_SIZE))]


def _build_descriptor(media_type_suffix: str, digest: str, size: int) -> dict[str, object]:
    return {
        "mediaType": f"{_MEDIA_TYPE_PREFIX}.{media_type_suffix}",
        "digest": digest,
        "size": size,
    }


def _encode_tar_header(name: str, size: int | None) -> bytes:
    """Return a file header, or a directory header if `size` is None, with no mtime or owner."""
    tar_info = tarfile.TarInfo(name)
    tar_info.size = size or 0
    if size is None:
        tar_info.type = tarfile.DIRTYPE
        tar_info.mode = 0o755
    return tar_info.tobuf(tarfile.PAX_FORMAT)
