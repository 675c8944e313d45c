"""Seal and ingest images. Data that a seal removes never leaves the temporary directory."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec

from forgestore.base.concurrency import process_pool
from forgestore.base.seal_mode import Mode, get_mode_rank
from forgestore.errors import DamageError, ForgestoreError, NotFoundError, Problem
from forgestore.fs import atomic
from forgestore.image import archive_files
from forgestore.image.archive import ArchivedImage
from forgestore.image.compression import DecompressionBombError
from forgestore.image.names import get_image_tags
from forgestore.image.open_image import ImageOpener
from forgestore.image.record import ImageAlias, ImageRecord, LayerRecord
from forgestore.image.source import ENGINE_PREFIX, get_source_key, needs_temp_directory, open_source
from forgestore.leaks.image_check import ImageChecker
from forgestore.leaks.seal.plan import Handled, SealPlan
from forgestore.leaks.task_spec import TaskSpec
from forgestore.operations.ingest import transaction
from forgestore.operations.ingest.layers import LayerReader, StagedImage
from forgestore.operations.ingest.recovered_content import report_recovered_content
from forgestore.operations.ingest.transaction import IngestTransaction
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.staging import open_sink
from forgestore.storage.history.revision import CommitMetadata

_MAX_TEMP_BYTES = 8 << 30


class Arrival(msgspec.Struct, frozen=True):
    """An added image, with its tags and the seal's action on each of its repositories."""

    id: str
    source_id: str
    platform: str
    size: int
    tags: list[str]
    repositories: list[Handled]


class ImagesAdded(msgspec.Struct, frozen=True):
    """The result of `Store.image_add`. `revision` is the revision of `main` afterwards."""

    revision: str | None
    images: list[Arrival]
    notes: list[Problem]


@dataclass
class _SourceResult:
    """The sealed images of one source, or the error that opening it raised."""

    images: list[StagedImage] = field(default_factory=list)
    repositories_by_image: dict[str, list[Handled]] = field(default_factory=dict)
    notes: list[Problem] = field(default_factory=list)
    error: ForgestoreError | None = None


def add_images(
    workspace: Workspace,
    source_names: Sequence[str],
    platform: str | None,
    mode: Mode,
    note: str | None,
) -> ImagesAdded:
    with transaction.open_transaction(workspace) as ingest:
        initial_index = workspace.content.index
        source_results = _ingest_sources(ingest, source_names, platform, mode)
        ref_snapshot = ingest.prepare_commit()
        previous_aliases = workspace.catalog.aliases.find_rows(
            workspace.catalog.read_revision(ref_snapshot.main), ingest.aliases
        )
        revision = ingest.commit_revision(ref_snapshot, {}, CommitMetadata("image add", 0, note))
        notes = [problem for result in source_results for problem in result.notes]
        notes += report_recovered_content(ingest, initial_index)
    moved_aliases = [
        alias for name, alias in previous_aliases.items() if alias != ingest.aliases[name]
    ]
    notes += [
        Problem(alias.name, f"no longer refers to {alias.image}; existing tasks keep that image")
        for alias in moved_aliases
    ]
    repositories_by_image = {
        image_id: repositories
        for result in source_results
        for image_id, repositories in result.repositories_by_image.items()
    }
    aliases = ingest.aliases.values()
    added_images = [
        Arrival(
            image.id,
            image.source_id,
            image.platform,
            image.size,
            get_image_tags(image.id, aliases),
            repositories_by_image[image.id],
        )
        for image in ingest.images.values()
    ]
    return ImagesAdded(revision, added_images, notes)


def open_explicit_image(ingest: IngestTransaction, reference: str) -> ArchivedImage | ImageRecord:
    """Return the single image of a SOURCE without ingesting it, or else the stored IMAGE."""
    if not (reference.startswith(ENGINE_PREFIX) or os.path.exists(reference)):
        try:
            return ingest.workspace.resolve_image(reference)
        except NotFoundError as error:
            hint = "pass an archive, an OCI directory, docker:NAME, or a stored image"
            raise NotFoundError(f"{reference} is not a file, and {error.message}", hint) from None
    archive = open_source(get_source_key(reference), ingest.create_transaction_directory())
    if len(archive.primary_ids) > 1:
        hint = "store them with `forgestore image add`, and select one by its id or tag"
        raise ForgestoreError(f"{reference} has {len(archive.primary_ids)} images", hint)
    return archive.images[min(archive.primary_ids)]


def ingest_auxiliary_image(ingest: IngestTransaction, source: ArchivedImage, mode: Mode) -> str:
    """Ingest an image that no agent runs in, sealed in `history` mode unless `mode` is off."""
    return ingest_standalone_image(ingest, source, "off" if mode == "off" else "history")[0]


def ingest_standalone_image(
    ingest: IngestTransaction, source: ArchivedImage, mode: Mode
) -> tuple[str, list[Problem]]:
    """Seal and ingest an image without a task, and return its id and the seal's notes."""
    with ingest.create_temp_directory() as temp_directory:
        staged_image, plan = _seal_image(ImageOpener(temp_directory), source, mode, temp_directory)
        ingest_images(ingest, [staged_image])
    return staged_image.id, plan.notes


def _seal_image(
    image_opener: ImageOpener, source: ArchivedImage, mode: Mode, temp_directory: Path
) -> tuple[StagedImage, SealPlan]:
    if mode == "off":
        return StagedImage.from_source(source), SealPlan()
    open_image = image_opener.open_archived_image(source)
    checker = ImageChecker([(open_image, [TaskSpec()])], temp_directory)
    [(sealed_image, seal_choice)] = checker.seal_image(0, mode)
    staged_image = StagedImage.from_source(source).apply_seal(sealed_image, seal_choice.mode)
    return staged_image, seal_choice.plan or SealPlan()


def ingest_images(ingest: IngestTransaction, images: Sequence[StagedImage]) -> None:
    """Stage images that passed the leak check. No image enters a store any other way."""
    layer_reader = LayerReader()
    layer_reader.read_layers(ingest, images)
    if layer_reader.failures:
        raise _combine_errors(layer_reader.failures)
    with open_sink(ingest.staging) as sink:
        for image in images:
            sink.put(image.config_file)
            layer_records = tuple(
                layer
                if isinstance(layer, LayerRecord)
                else LayerRecord(diff_id, layer_reader.sizes[diff_id])
                for diff_id, layer in zip(image.config.diff_ids, image.layers, strict=True)
            )
            config_size = len(image.config_file)
            platform = image.config.platform
            new_image = ImageRecord(
                image.id, image.source_id, platform, config_size, layer_records, image.seal
            )
            # The id may be an alias of a sealed variant.
            existing_image = ingest.find_image(image.id)
            if existing_image and existing_image.id == image.id:
                ingest.images[image.id] = existing_image
            else:
                ingest.images[image.id] = new_image
            alias_names = (
                alias
                for alias in image.aliases - {image.id}
                if not _keeps_alias(ingest.find_image(alias), new_image)
            )
            ingest.aliases |= {name: ImageAlias(name, image.id) for name in alias_names}


def _keeps_alias(current_image: ImageRecord | None, new_image: ImageRecord) -> bool:
    """Return whether an alias keeps referring to `current_image` instead of `new_image`.

    Among the sealed variants of one source, it refers to the variant that the most tasks can use.
    """
    has_same_source = current_image is not None and current_image.source_id == new_image.source_id
    threshold = max(
        get_mode_rank(current_image.seal if current_image else "off"), get_mode_rank("history")
    )
    return has_same_source and get_mode_rank(new_image.seal) > threshold


def _ingest_sources(
    ingest: IngestTransaction, source_names: Sequence[str], platform: str | None, mode: Mode
) -> list[_SourceResult]:
    all_results = []
    failures = list[ForgestoreError]()
    for group in _group_sources(source_names, failures):
        with ingest.create_temp_directory() as temp_directory:
            results = _open_sources(ingest, group, _SourceOpener(temp_directory, platform, mode))
            failures += [result.error for result in results if result.error]
            try:
                ingest_images(ingest, [image for result in results for image in result.images])
            except DecompressionBombError:
                raise
            except ForgestoreError as error:
                failures.append(error)
        all_results += results
    if failures:
        raise _combine_errors(failures)
    return all_results


def _combine_errors(errors: Sequence[ForgestoreError]) -> ForgestoreError:
    if len(errors) == 1:
        return errors[0]
    problems = [
        problem
        for error in errors
        for problem in error.problems or [Problem("source", error.message)]
    ]
    is_corrupt = any(isinstance(error, DamageError) for error in errors)
    error_class = DamageError if is_corrupt else ForgestoreError
    return error_class("nothing was added", errors[0].hint, problems)


def _group_sources(
    source_names: Sequence[str], failures: list[ForgestoreError]
) -> Iterator[dict[str, int]]:
    """Yield groups of sources with their sizes, each small enough for the temporary directory."""
    group = dict[str, int]()
    seen_sources = set[str]()
    for name in source_names:
        try:
            if (source := get_source_key(name)) not in seen_sources:
                seen_sources.add(source)
                group[source] = _estimate_size(source)
        except ForgestoreError as error:
            failures.append(error)
        if len(group) >= process_pool.get_core_count() and sum(group.values()) >= _MAX_TEMP_BYTES:
            yield group
            group = {}
    if group:
        yield group


def _estimate_size(source: str) -> int:
    """Return a source's size, or the maximum if it must first be exported or decompressed."""
    if needs_temp_directory(source):
        return _MAX_TEMP_BYTES
    if os.path.isdir(source):
        return atomic.compute_total_size(Path(source))
    return archive_files.locate_archive_parts(source).size


def _open_sources(
    ingest: IngestTransaction, group: dict[str, int], source_opener: _SourceOpener
) -> list[_SourceResult]:
    results = dict[str, _SourceResult]()
    report_progress = partial(ingest.workspace.progress, "Sealing")
    source_sizes = list(group.values())
    batches = process_pool.map_batches(source_opener, list(group), source_sizes, report_progress)
    for batch in batches:
        results |= batch
    return [results[name] for name in group]  # in order: a tag refers to its last source


class _SourceOpener:
    def __init__(self, temp_directory: Path, platform: str | None, mode: Mode) -> None:
        self._temp_directory = temp_directory
        self._platform = platform
        self._mode = mode
        self._image_opener = ImageOpener(temp_directory)

    def __call__(self, names: Sequence[str]) -> dict[str, _SourceResult]:
        return {name: self._open_source(name) for name in names}

    def _open_source(self, name: str) -> _SourceResult:
        try:
            archive = open_source(name, self._temp_directory, self._platform)
            result = _SourceResult(notes=archive.notes)
            for source in archive.images.values():
                staged_image, plan = _seal_image(
                    self._image_opener, source, self._mode, self._temp_directory
                )
                result.images.append(staged_image)
                result.repositories_by_image[staged_image.id] = plan.repositories
                result.notes += plan.notes
        except DecompressionBombError:
            raise
        except ForgestoreError as error:
            return _SourceResult(error=error)
        return result
