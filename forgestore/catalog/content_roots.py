"""Content roots: the units in which a history's content is fetched, pushed and verified."""

from collections.abc import Iterable, Sequence

import msgspec

from forgestore.base.digest import Digest, parse_digest
from forgestore.catalog.catalog import Catalog, get_task_id
from forgestore.catalog.evidence import BuildRecord, Gate
from forgestore.catalog.records import LogReference
from forgestore.catalog.results import AttemptRecord
from forgestore.catalog.table import CatalogTable
from forgestore.errors import ForgestoreError, Problem
from forgestore.image.loader import read_config
from forgestore.image.record import ImageRecord
from forgestore.storage.content.frame import ObjectKey
from forgestore.storage.content.reachability import ObjectWalker
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.history.revision import Revision
from forgestore.task import listing, loader
from forgestore.task.record import Task

_FILE_OVERHEAD_BYTES = 4 << 10


class FileRoot(msgspec.Struct, frozen=True):
    """A content root for one file: an image config, a layer or a log. `images` reference it."""

    digest: str
    size: int
    images: tuple[ImageRecord, ...]


type ContentRoot = Task | FileRoot


def collect_revision_roots(catalog: Catalog, revisions: Sequence[Revision]) -> list[ContentRoot]:
    """Return the image files, task versions and logs that `revisions` added."""
    revision_pairs = [(catalog.history.read_parent(revision), revision) for revision in revisions]

    def list_changed_rows[Row](table: CatalogTable[Row]) -> list[Row]:
        return [
            row
            for revision_pair in revision_pairs
            for row in table.find_changed_rows(*revision_pair).values()
        ]

    builds = list_changed_rows(catalog.builds)
    logs = collect_log_roots([*builds, *list_changed_rows(catalog.gates)])
    logs += collect_result_roots(list_changed_rows(catalog.results))
    logs += _to_file_roots(envelope.line for envelope in list_changed_rows(catalog.envelopes))
    return [
        *collect_image_roots(list_changed_rows(catalog.images)),
        *collect_task_versions(catalog, revisions),
        *logs,
    ]


def collect_log_roots(records: Sequence[BuildRecord | Gate]) -> list[FileRoot]:
    logs = [record.log for record in records]
    logs += [record.failed_rebuild for record in records if isinstance(record, BuildRecord)]
    return _to_file_roots(logs)


def collect_result_roots(results: Iterable[AttemptRecord]) -> list[FileRoot]:
    return _to_file_roots(log for result in results for log in (result.reason, result.trace))


def _to_file_roots(logs: Iterable[LogReference | None]) -> list[FileRoot]:
    return [FileRoot(log.digest, log.size, ()) for log in dict.fromkeys(logs) if log]


def collect_task_versions(catalog: Catalog, revisions: Iterable[Revision]) -> list[Task]:
    tasks = {}
    for revision in revisions:
        parent = catalog.history.read_parent(revision)
        for task, _ in catalog.find_changed_entries(parent, revision).values():
            tasks[task.task_id, task.listing, task.digest] = task
    return sorted(tasks.values(), key=get_task_id)


def collect_image_roots(images: Iterable[ImageRecord]) -> list[FileRoot]:
    images_by_file: dict[tuple[str, int], dict[ImageRecord, None]] = {}
    for image in images:
        layer_files = [(layer.diff_id, layer.size) for layer in image.layers]
        for file in [(image.id, image.config_size), *layer_files]:
            images_by_file.setdefault(file, {})[image] = None
    return [FileRoot(*file, tuple(file_images)) for file, file_images in images_by_file.items()]


def get_root_digest(content_root: ContentRoot) -> str:
    """Return the digest from which all objects of `content_root` are reachable."""
    return content_root.listing if isinstance(content_root, Task) else content_root.digest


def estimate_cost(content_root: ContentRoot, *, reads_data: bool) -> int:
    """Estimate the cost of reading the data of `content_root`, or only of listing its objects."""
    file_count = content_root.files if isinstance(content_root, Task) else 1
    return content_root.size // (1 if reads_data else 16) + file_count * _FILE_OVERHEAD_BYTES


def list_verified_files(
    content: ContentReader, content_root: ContentRoot
) -> list[tuple[Digest, int]]:
    """Verify a root's listing or image config, and return the digests and sizes of its files."""
    if isinstance(content_root, Task):
        entries = loader.read_verified_listing(content, content_root)
        return [(entry.digest, entry.size) for entry in listing.get_file_entries(entries)]
    for image in content_root.images:
        if image.id == content_root.digest:
            read_config(content, image)
    return [(parse_digest(content_root.digest), content_root.size)]


def collect_required_keys(
    sources: Sequence[ContentReader], content_root: ContentRoot
) -> list[ObjectKey]:
    """Return the object keys that `content_root` needs, as far as `sources` can resolve them."""
    walker = ObjectWalker(sources)
    key = parse_digest(get_root_digest(content_root))
    if not isinstance(content_root, Task):
        return walker.collect_keys([key])
    source = walker.find_source(key)
    files = listing.get_file_entries(loader.read_listing(source, content_root)) if source else []
    return [key, *walker.collect_keys(entry.digest for entry in files)]


def attribute_problems(
    content_root: ContentRoot | ImageRecord, causes: ForgestoreError | Iterable[Problem]
) -> list[Problem]:
    """Return the problems in `causes`, annotated with the task or images of `content_root`."""
    problems = causes.problems if isinstance(causes, ForgestoreError) else causes
    if isinstance(content_root, Task):
        return [problem.with_affected(tasks=[content_root.task_id]) for problem in problems]
    images = content_root.images if isinstance(content_root, FileRoot) else [content_root]
    image_ids = tuple(image.id for image in images)
    return [problem.with_affected(images=image_ids) for problem in problems]
