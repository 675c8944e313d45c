"""Add packages to the pool as one revision, or only validate them."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from forgestore.base.progress import Progress
from forgestore.errors import Problem
from forgestore.image.record import ImageRecord
from forgestore.operations.ingest import transaction
from forgestore.operations.ingest.batch import Added, IngestBatch, IngestOptions
from forgestore.operations.ingest.package_reader import (
    PackageReader,
    PackageReadResult,
)
from forgestore.operations.ingest.recovered_content import report_recovered_content
from forgestore.operations.ingest.stat_cache import StatCache, find_modified_packages
from forgestore.operations.ingest.transaction import IngestTransaction
from forgestore.operations.workspace import Workspace
from forgestore.task.discovery import discover_packages
from forgestore.task.record import Task

if TYPE_CHECKING:
    from forgestore.image.archive import ArchivedImage

type Paths = Sequence[str | os.PathLike[str]]

_INVALID_PACKAGE_HINT = (
    "fix these problems; --update-sums updates stale checksums, --skip-invalid skips these packages"
)


class Checked(msgspec.Struct, frozen=True):
    """The result of `check`. `tasks` counts the packages that were read."""

    ok: bool
    tasks: int
    problems: list[Problem]
    notes: list[Problem]


def check_packages(paths: Paths, progress: Progress) -> Checked:
    discovery_result = discover_packages(paths)
    read_results = PackageReader().read_packages(list(discovery_result.packages.items()), progress)
    package_problems = [problem for result in read_results for problem in result.problems]
    problems = discovery_result.bad_paths + discovery_result.problems + package_problems
    notes = discovery_result.notes + [
        note for read_result in read_results for note in read_result.notes
    ]
    return Checked(not problems, len(read_results), problems, notes)


def add_packages(workspace: Workspace, paths: Paths, options: IngestOptions) -> Added:
    stat_cache = StatCache(workspace.cache_directory / "stat", workspace.catalog, workspace.content)
    with transaction.open_transaction(workspace, dry_run=options.dry_run) as ingest:
        initial_index = workspace.content.index
        batch = IngestBatch(ingest, options, _INVALID_PACKAGE_HINT)
        discovery_result = discover_packages(paths, options.prefix)
        batch.problems = discovery_result.problems
        batch.notes = discovery_result.notes
        explicit_image = None
        if not discovery_result.bad_paths:
            explicit_image = _open_explicit_image(ingest, options.image)
        incoming_images = []
        if explicit_image is not None and not isinstance(explicit_image, ImageRecord):
            incoming_images.append(explicit_image)
        reader = _create_reader(
            ingest, options, explicit_image, has_incoming_image=bool(incoming_images)
        )
        sources = find_modified_packages(workspace, reader, stat_cache, discovery_result.packages)
        batch.cached_count = len(discovery_result.packages) - len(sources)
        reader = batch.bind_previous_images(reader, (task_id for task_id, _ in sources))
        read_results = batch.read_packages(reader, sources)
        batch.read_results = batch.seal_and_audit(
            reader, read_results, discovery_result.packages, incoming_images
        )
        result = batch.commit_tasks("add", discovery_result.bad_paths)
        notes = result.notes + report_recovered_content(ingest, initial_index, batch.tasks)
        if not options.dry_run:
            fingerprints = _collect_fingerprints(batch.read_results, set(result.still_retired))
            stat_cache.save_fingerprints(result.revision, discovery_result.packages, fingerprints)
    return replace(result, image=_get_stored_image_id(reader, batch.tasks), notes=notes)


def _open_explicit_image(
    ingest: IngestTransaction, reference: str | None
) -> ArchivedImage | ImageRecord | None:
    if reference is None:
        return None
    from forgestore.operations.ingest.images import open_explicit_image

    return open_explicit_image(ingest, reference)


def _create_reader(
    ingest: IngestTransaction,
    options: IngestOptions,
    explicit_image: ArchivedImage | ImageRecord | None,
    *,
    has_incoming_image: bool,
) -> PackageReader:
    workspace = ingest.workspace
    image_names = workspace.catalog.load_image_names(workspace.get_head())
    return PackageReader(
        ingest.staging,
        os.fsencode(workspace.path.resolve()),
        options.update_sums,
        options.labels,
        image_names if image_names.images or explicit_image else None,
        explicit_image.id if explicit_image else None,
        options.seal,
        options.allow_leaks,
        has_incoming_image=has_incoming_image,
    )


def _get_stored_image_id(reader: PackageReader, tasks: Sequence[Task]) -> str | None:
    """Return the id under which the `--image` image is stored for the first task that uses it."""
    if reader.agent_image is None or reader.image_names is None:
        return None
    return tasks[0].agent_image if tasks else reader.image_names.find_image_id(reader.agent_image)


def _collect_fingerprints(
    read_results: Sequence[PackageReadResult], retired_ids: set[str]
) -> dict[str, bytes]:
    return {
        read_result.task_id: read_result.fingerprint
        for read_result in read_results
        if read_result.fingerprint and read_result.task_id not in retired_ids
    }
