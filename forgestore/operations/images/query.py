"""List stored images with their sizes, and read their files."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

from forgestore.base.digest import Digest, parse_digest
from forgestore.catalog import content_roots
from forgestore.errors import AbsentError
from forgestore.image.names import get_image_tags
from forgestore.image.record import ImageAlias, ImageRecord
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.reader import ContentReader

if TYPE_CHECKING:
    from forgestore.image.view import ImageView


class Listed(msgspec.Struct, frozen=True):
    """A stored image, as `Store.image_ls` returns it.

    `unique` counts the uncompressed bytes that no other image has. It is None while any image is
    not fetched, since it cannot be computed then.
    """

    id: str
    source_id: str
    tags: list[str]
    platform: str
    seal: str
    layers: list[str]
    size: int
    unique: int | None
    tasks: int


def list_images(workspace: Workspace) -> list[Listed]:
    catalog = workspace.catalog
    head = workspace.get_head()
    images = catalog.images.list_rows(head)
    aliases = defaultdict[str, list[ImageAlias]](list)
    for alias in catalog.aliases.list_rows(head):
        aliases[alias.image].append(alias)
    task_counts = Counter(
        image_id for task in catalog.live_tasks.list_rows(head) for image_id in task.image_ids
    )
    try:
        unique_bytes: dict[str, int] | None = _count_unique_bytes(workspace.content, images)
    except AbsentError:
        unique_bytes = None
    return [
        Listed(
            id=image.id,
            source_id=image.source_id,
            tags=get_image_tags(image.id, aliases[image.id]),
            platform=image.platform,
            seal=image.seal,
            layers=list(image.diff_ids),
            size=image.size,
            unique=None if unique_bytes is None else unique_bytes.get(image.id, 0),
            tasks=task_counts[image.id],
        )
        for image in images
    ]


def open_image_view(workspace: Workspace, image: ImageRecord) -> ImageView:
    from forgestore.image.open_image import ImageOpener
    from forgestore.image.view import ImageView

    workspace.fetcher.fetch_images([image])
    with workspace.translate_read_errors(image):
        image_opener = ImageOpener(workspace.temp_directory)
        open_image = image_opener.open_stored_image(workspace.content, image)
        return ImageView(image, open_image.config_file, open_image.file_system)


def _count_unique_bytes(content: ContentReader, images: Sequence[ImageRecord]) -> dict[str, int]:
    owners: dict[Digest, tuple[str | None, int]] = {}
    for file in content_roots.collect_image_roots(images):
        owner = file.images[0].id if len(file.images) == 1 else None
        for digest, object_size in _iter_objects(content, parse_digest(file.digest), file.size):
            is_shared = owners.get(digest, (owner,))[0] != owner
            owners[digest] = None if is_shared else owner, object_size
    bytes_by_image = Counter[str]()
    for owner, object_size in owners.values():
        bytes_by_image[owner or ""] += object_size
    return bytes_by_image


def _iter_objects(
    content: ContentReader, digest: Digest, size: int
) -> Iterator[tuple[Digest, int]]:
    """Yield the digest and size of each stored object that makes up a file."""
    recipe = content.read_recipe(digest)
    if not content.has_file(digest):
        raise content.make_missing_error(digest)
    if recipe is None:
        yield digest, size
    for key in recipe.segments if recipe else ():
        segment = content.read_segment(key)
        yield key, len(segment.inline_bytes)
        yield from ((part.digest, part.size) for part in segment.parts)
