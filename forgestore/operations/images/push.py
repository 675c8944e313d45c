"""Push an image to an OCI registry: first the missing blobs, and then the manifest."""

import io
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from forgestore.base.concurrency import process_pool
from forgestore.base.concurrency.thread_map import map_in_threads
from forgestore.base.digest import parse_digest
from forgestore.base.encoding import from_json, to_json
from forgestore.fs import atomic
from forgestore.image import archive_writer
from forgestore.image.loader import read_config
from forgestore.image.record import ImageRecord, LayerRecord
from forgestore.image.registry.blob_cache import BlobCache
from forgestore.image.registry.gzip import compress_layer
from forgestore.image.registry.reference import ImageReference
from forgestore.image.registry.repository import BlobDescriptor, RegistryRepository
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.reader import ContentReader

_LAYER_MEDIA_TYPE = "application/vnd.oci.image.layer.v1.tar+gzip"
_MAX_CONCURRENT_LOOKUPS = 8
_MAX_CONCURRENT_LAYERS = 4


class Published(msgspec.Struct, frozen=True):
    """The result of `Store.image_push`.

    `name` is `REPOSITORY@DIGEST`, which is immutable, unlike `tag`. `digest` is the manifest's
    digest. `sent` counts the layers that the registry did not have, and `bytes` is their compressed
    size.
    """

    id: str
    name: str
    tag: str
    digest: str
    layers: int
    sent: int
    bytes: int


def push_image(workspace: Workspace, image: ImageRecord, reference: str) -> Published:
    target = ImageReference.from_text(reference)
    repository = RegistryRepository(target)
    cache = BlobCache(workspace.cache_directory / "blobs")
    workspace.fetcher.fetch_files([parse_digest(image.id)])
    with workspace.translate_read_errors(image):
        config = read_config(workspace.content, image)
    # Upload the config first, so that a rejection comes before any layer is fetched or compressed.
    repository.put_blob(BlobDescriptor(image.id, len(config)), io.BytesIO(config))
    blobs = _find_existing_blobs(repository, cache, image)
    missing_layers = sorted(set(image.layers).difference(blobs), key=lambda layer: -layer.size)
    workspace.fetcher.fetch_files(parse_digest(layer.diff_id) for layer in missing_layers)
    sent_sizes = []
    with workspace.translate_read_errors(image):
        for layer, blob, was_sent in _upload_layers(workspace, repository, cache, missing_layers):
            blobs[layer] = blob
            if was_sent:
                sent_sizes.append(blob.size)
    digest = repository.put_manifest(target.tag, _encode_manifest(image, blobs))
    name = f"{target.repository}@{digest}"
    tag = f"{target.repository}:{target.tag}"
    return Published(
        image.id, name, tag, digest, len(image.layers), len(sent_sizes), sum(sent_sizes)
    )


def _find_existing_blobs(
    repository: RegistryRepository, cache: BlobCache, image: ImageRecord
) -> dict[LayerRecord, BlobDescriptor]:
    """Return the blobs of the layers that the registry already has, without reading any layer."""
    cached_blobs = {
        layer: blob for layer in image.layers if (blob := cache.load_descriptor(layer.diff_id))
    }
    lookups = ((layer, 0) for layer in cached_blobs)
    responses = map_in_threads(
        lambda layer: repository.has_blob(cached_blobs[layer]), lookups, _MAX_CONCURRENT_LOOKUPS
    )
    return {layer: cached_blobs[layer] for layer, exists in responses if exists}


class _CompressedLayer(NamedTuple):
    layer: LayerRecord
    blob: BlobDescriptor
    path: Path


def _compress_to_file(
    content: ContentReader, directory: Path, layer: LayerRecord
) -> _CompressedLayer:
    """Buffer a layer's blob in a file, so that it is compressed once and verified before upload."""
    path = atomic.make_temp_path(directory)
    with path.open("wb") as file:
        blob = compress_layer(content.stream_file(parse_digest(layer.diff_id), layer.size), file)
    return _CompressedLayer(layer, blob, path)


def _upload_layers(
    workspace: Workspace,
    repository: RegistryRepository,
    cache: BlobCache,
    layers: Sequence[LayerRecord],
) -> Iterator[tuple[LayerRecord, BlobDescriptor, bool]]:
    """Yield each layer with its blob, and whether the blob had to be sent.

    Worker processes compress. Threads upload, so that the credentials remain in this process.
    """
    if not layers:
        return

    def upload_blob(upload: tuple[_CompressedLayer, IO[bytes]]) -> bool:
        compressed, file = upload
        cache.save_descriptor(compressed.layer.diff_id, compressed.blob)
        with file:
            compressed.path.unlink()
            return repository.put_blob(compressed.blob, file)

    done_bytes = 0
    total_bytes = sum(layer.size for layer in layers)
    workspace.progress("Pushing", done_bytes, total_bytes)
    with ExitStack() as exit_stack:
        parent = Path(tempfile.gettempdir())
        if atomic.is_writable(workspace.path):
            parent = workspace.temp_directory
            exit_stack.enter_context(workspace.acquire_write_lock())  # `gc` would delete the blobs
        directory = exit_stack.enter_context(atomic.create_temp_directory(parent))
        compress = partial(_compress_to_file, workspace.content, directory)
        results = process_pool.map_in_processes(compress, layers, _MAX_CONCURRENT_LAYERS)
        exit_stack.enter_context(closing(results))
        open_files = exit_stack.enter_context(ExitStack())
        # Each blob has size 1, so that the limit on pending bytes counts blobs.
        queue = (
            ((compressed, open_files.enter_context(compressed.path.open("rb"))), 1)
            for _, compressed in filter(None, results)
        )
        # On an error or an interrupt, closing the files aborts the uploads that are in progress.
        uploads = map_in_threads(
            upload_blob,
            queue,
            _MAX_CONCURRENT_LAYERS,
            _MAX_CONCURRENT_LAYERS,
            abort_calls=open_files.close,
        )
        for (compressed, _), was_sent in exit_stack.enter_context(closing(uploads)):
            done_bytes += compressed.layer.size
            workspace.progress("Pushing", done_bytes, total_bytes)
            yield compressed.layer, compressed.blob, was_sent


def _encode_manifest(image: ImageRecord, blobs: Mapping[LayerRecord, BlobDescriptor]) -> bytes:
    """Return the image's archive manifest, with compressed layers substituted."""
    layers = [
        {"mediaType": _LAYER_MEDIA_TYPE, **msgspec.structs.asdict(blobs[layer])}
        for layer in image.layers
    ]
    manifest = from_json(archive_writer.encode_oci_manifest(image), dict[str, Any])
    return to_json(manifest | {"layers": layers})
