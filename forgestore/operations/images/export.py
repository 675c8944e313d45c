"""Export stored images to an archive or to the engine."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

import msgspec

from forgestore.base.concurrency import process_pool
from forgestore.base.digest import parse_digest
from forgestore.errors import AbsentError, DamageError, ForgestoreError
from forgestore.fs import atomic
from forgestore.image import archive_writer
from forgestore.image.archive_writer import ArchiveSection
from forgestore.image.compression import resolve_output_path
from forgestore.image.engine import DockerEngine
from forgestore.image.loader import read_config
from forgestore.image.names import get_frozen_name
from forgestore.image.record import ImageRecord, LayerRecord
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.reader import ContentReader


class Saved(msgspec.Struct, frozen=True):
    """The result of `Store.image_save`. `name` is the image's tag in the archive."""

    id: str
    name: str
    path: str
    bytes: int


class Loaded(msgspec.Struct, frozen=True):
    """An image that `Store.image_load` loaded.

    `sent` counts the layers that the engine did not have, and `bytes` is the size of the transfer.
    """

    id: str
    name: str
    layers: int
    sent: int
    bytes: int


def save_image(workspace: Workspace, image: ImageRecord, path: Path) -> Saved:
    """Write an image archive, which is renamed to `path` only after every layer is verified."""
    output_path = resolve_output_path(path)
    workspace.fetcher.fetch_images([image])
    with workspace.translate_read_errors(image), atomic.stage_output_file(output_path) as temp_path:
        members = list_archive_members(workspace.content, image, [get_frozen_name(image.id)])
        member_sizes = [member.size for member in members]
        members_by_offset = list(zip(accumulate(member_sizes, initial=0), members, strict=False))
        writer = _MemberWriter(workspace.content, temp_path)
        report_progress = partial(workspace.progress, "Writing")
        for _ in process_pool.map_batches(writer, members_by_offset, member_sizes, report_progress):
            pass
    return Saved(image.id, get_frozen_name(image.id), str(output_path), sum(member_sizes))


@dataclass
class _MemberWriter:
    content: ContentReader
    path: Path

    def __call__(self, members: Sequence[tuple[int, ArchiveSection]]) -> None:
        with self.path.open("r+b", buffering=0) as file:
            for offset, member in members:
                file.seek(offset)
                for chunk in stream_member(self.content, member):
                    atomic.write_all(file.fileno(), chunk)


def load_images(workspace: Workspace, images: Sequence[ImageRecord]) -> list[Loaded]:
    if not images:
        return []
    with closing(DockerEngine()) as engine:
        workspace.fetcher.fetch_images([image for image in images if not _is_loaded(engine, image)])
        return [_load_image(workspace, engine, image) for image in images]


def _is_loaded(engine: DockerEngine, image: ImageRecord) -> bool:
    return archive_writer.is_same_image(engine.inspect_image(get_frozen_name(image.id)), image)


def list_archive_members(
    content: ContentReader,
    image: ImageRecord,
    names: Sequence[str],
    omitted_layers: Collection[LayerRecord] = (),
) -> list[ArchiveSection]:
    # The archive's layout depends on these sizes.
    for layer in set(image.layers).difference(omitted_layers):
        content.check_size(parse_digest(layer.diff_id), layer.size)
    entry = archive_writer.TaggedImage(image, read_config(content, image), names)
    return archive_writer.build_archive_sections([entry], omitted_layers)


def stream_member(content: ContentReader, member: ArchiveSection) -> Iterator[bytes | memoryview]:
    return member.iter_chunks(
        lambda layer: content.stream_file(parse_digest(layer.diff_id), layer.size)
    )


def _load_image(workspace: Workspace, engine: DockerEngine, image: ImageRecord) -> Loaded:
    name = get_frozen_name(image.id)
    members = [] if _is_loaded(engine, image) else load_image_as(workspace, engine, image, name)
    sent_count = sum(member.layer is not None for member in members)
    return Loaded(
        image.id, name, len(image.layers), sent_count, sum(member.size for member in members)
    )


def load_image_as(
    workspace: Workspace, engine: DockerEngine, image: ImageRecord, name: str
) -> list[ArchiveSection]:
    """Load an image into the engine as `name`, and return the archive members that were sent."""
    existing_layer_count = engine.count_reusable_layers(image.diff_ids)
    with workspace.translate_read_errors(image):
        try:
            existing_layers = set(image.layers[:existing_layer_count])
            omitted_layers = existing_layers.difference(image.layers[existing_layer_count:])
            members = list_archive_members(workspace.content, image, [name], omitted_layers)
            engine.load_archive(_stream_archive(workspace, members))
        except ForgestoreError as error:
            if not existing_layer_count or isinstance(error, AbsentError | DamageError):
                raise
            # The omitted layers may have been deleted from the engine since, so send all of them.
            members = list_archive_members(workspace.content, image, [name])
            engine.load_archive(_stream_archive(workspace, members))
    if not archive_writer.is_same_image(engine.inspect_image(name), image):
        hint = "check whether another process is changing the engine's tags"
        raise ForgestoreError(f"after loading, {name} refers to a different image", hint)
    return members


def _stream_archive(workspace: Workspace, members: Sequence[ArchiveSection]) -> Iterator[bytes]:
    sent_bytes = 0
    total_bytes = sum(member.size for member in members)
    for member in members:
        for chunk in filter(None, stream_member(workspace.content, member)):
            workspace.progress("Loading", sent_bytes, total_bytes)
            sent_bytes += len(chunk)
            yield bytes(chunk)
