"""`import task-forge`: add a pool and its images as one revision."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from forgestore.base.encoding import to_text
from forgestore.base.formatting import format_names
from forgestore.errors import DamageError, ForgestoreError, Problem, group_problems
from forgestore.formats.taskforge import manifest_store
from forgestore.formats.taskforge.entries import PoolEntry, PoolIndex
from forgestore.formats.taskforge.image_import import ImageImporter
from forgestore.formats.taskforge.package import DownloadedPackage
from forgestore.formats.taskforge.repository import DownloadedRepository
from forgestore.image.archive import ArchivedImage
from forgestore.image.compression import DecompressionBombError
from forgestore.operations.ingest import transaction
from forgestore.operations.ingest.batch import Added, IngestBatch, IngestOptions
from forgestore.operations.ingest.import_constraints import ImportConstraints
from forgestore.operations.ingest.package_reader import PackageReader, PackageReadResult
from forgestore.operations.ingest.recovered_content import report_recovered_content
from forgestore.operations.workspace import Workspace
from forgestore.task.record import Task

_FAILURE_HINT = "fix these, or download them again; --skip-invalid imports the rest"
_MAX_REPORTED_TASKS = 5


def import_pool(
    workspace: Workspace, tasks: Path, environments: Path | None, options: IngestOptions
) -> Added:
    source = DownloadedRepository(tasks)
    entries = PoolIndex(
        source, DownloadedRepository(environments) if environments else None, options.prefix
    )
    groups = defaultdict[object, dict[str, PoolEntry]](dict)
    for task_id, entry in entries.by_id.items():
        groups[entry.tarballs[0][0] if entry.tarballs else None][task_id] = entry
    with transaction.open_transaction(workspace) as ingest:
        previous_index = workspace.content.index
        batch = IngestBatch(ingest, options, _FAILURE_HINT)
        importer = _PoolImporter(batch, source, entries)
        for index, group in enumerate(groups.values()):
            workspace.progress("Importing", index, len(groups))
            importer.import_group(group)
        result = importer.commit_revision()
        recovery_notes = report_recovered_content(ingest, previous_index, batch.tasks)
        return structs.replace(result, notes=result.notes + recovery_notes)


class _PoolImporter:
    def __init__(
        self, batch: IngestBatch, source: DownloadedRepository, entries: PoolIndex
    ) -> None:
        ingest = batch.transaction
        options = batch.options
        workspace = batch.transaction.workspace
        head = workspace.get_head()
        self._batch = batch
        self._source = source
        self._entries = entries.by_id
        self._image_importer = ImageImporter(
            ingest, workspace.catalog.load_image_names(head), options.seal
        )
        self._package_reader = PackageReader(
            ingest.staging,
            image_names=workspace.catalog.load_image_names(head),
            seal_mode=options.seal,
            allow_leaks=options.allow_leaks,
        )
        batch.notes += entries.notes
        for error in entries.failures:
            self._record_error(error)

    def import_group(self, group: Mapping[str, PoolEntry]) -> None:
        """Read a group of tasks that share an image, and ingest the images that they use."""
        batch = self._batch
        image_importer = self._image_importer
        constraints = dict[str, ImportConstraints]()
        packages = dict[str, DownloadedPackage]()
        with (
            image_importer.open_group(),
            batch.transaction.create_temp_directory() as temp_directory,
        ):
            for task_id, entry in group.items():
                with self._collect_errors(task_id):
                    constraints[task_id] = image_importer.resolve_constraints(entry)
                    packages[task_id] = DownloadedPackage.from_entry(
                        self._source, entry, temp_directory
                    )
            reader = replace(self._package_reader, constraints=dict(constraints))
            reader = batch.bind_previous_images(reader, packages)
            directories = {
                task_id: os.fsencode(package.directory) for task_id, package in packages.items()
            }
            results = list[PackageReadResult]()
            sources_to_reread = []
            images = list[ArchivedImage]()
            for result in batch.read_packages(reader, list(directories.items())):
                task_id = result.task_id
                with self._collect_errors(task_id):
                    initial_constraints = constraints[task_id]
                    if result.task and group[task_id].tarballs:
                        constraints[task_id] = image_importer.ingest_auxiliary_images(
                            result.task, initial_constraints
                        )
                        images += filter(None, [image_importer.find_agent_image(result.task)])
                    if constraints[task_id] is initial_constraints:
                        results.append(result)
                    else:  # sealing changed an image's id
                        sources_to_reread.append((task_id, directories[task_id]))
            reader = replace(reader, constraints=constraints)
            results += reader.read_packages(sources_to_reread, batch.transaction.workspace.progress)
            for result in batch.seal_and_audit(reader, results, directories, images):
                annotated_result = packages[result.task_id].annotate_result(result)
                batch.read_results.append(
                    _drop_stale_results(annotated_result, group[result.task_id])
                )

    def commit_revision(self) -> Added:
        batch = self._batch
        ingest = batch.transaction
        self._image_importer.drop_ambiguous_aliases()
        manifest_store.write_envelopes(ingest, batch.tasks, self._entries)
        problems = (problem for result in batch.read_results for problem in result.problems)
        if any(problem.code == "checksum" for problem in problems):
            self._batch.set_error(DamageError, _FAILURE_HINT)
        batch.problems = list(group_problems(batch.problems))
        batch.notes += [
            *dict.fromkeys(self._image_importer.notes),
            *self._describe_differences(batch.tasks),
        ]
        commit_result = batch.commit_tasks("import", get_task_options=self._get_task_options)
        if envelope_only_ids := ingest.edit.envelopes.keys() - ingest.edit.tasks.keys():
            notes = self._make_notes(
                "only the envelope has changed, and the new one is kept", envelope_only_ids
            )
            return structs.replace(commit_result, notes=[*commit_result.notes, *notes])
        return commit_result

    def _get_task_options(self, task: Task) -> IngestOptions:
        options = self._batch.options
        fields = self._entries[task.task_id].fields
        extension = fields.forgestore
        return replace(
            options,
            labels={**fields.derive_labels(task), **options.labels},
            campaign=options.campaign or (extension.campaign if extension else None),
            pipeline=options.pipeline or (extension.pipeline if extension else None),
        )

    def _describe_differences(self, tasks: list[Task]) -> Iterator[Problem]:
        imageless_ids = []
        changed_ids = []
        stale_ids = []
        for task in tasks:
            fields = self._entries[task.task_id].fields
            extension = fields.forgestore
            if not task.image_ids and (extension.images if extension else fields.env_id):
                imageless_ids.append(task.task_id)
            elif extension and extension.digest != task.digest:
                changed_ids.append(task.task_id)
            if extension and extension.stale:
                stale_ids.append(task.task_id)
        yield from self._make_notes(
            "the image is not stored; import again with --environments", imageless_ids
        )
        cause = "by an edit, a seal, or the loss of a link or an empty directory"
        yield from self._make_notes(
            f"the digest has changed since the export, {cause}", changed_ids
        )
        yield from self._make_notes(
            "runs or a gate of an earlier version are kept only as files", stale_ids
        )

    def _make_notes(self, reason: str, task_ids: Collection[str]) -> list[Problem]:
        if not task_ids:
            return []
        return [Problem(format_names(sorted(task_ids), _MAX_REPORTED_TASKS), reason)]

    @contextmanager
    def _collect_errors(self, task_id: str) -> Iterator[None]:
        try:
            yield
        except DecompressionBombError:
            raise
        except ForgestoreError as error:
            self._record_error(error, task_id)

    def _record_error(self, error: ForgestoreError, *task_ids: str) -> None:
        causes = error.problems or [Problem("the environment", f"{error.message}; {error.hint}")]
        self._batch.problems += [problem.with_affected(tasks=task_ids) for problem in causes]
        if isinstance(error, DamageError):
            self._batch.set_error(DamageError, _FAILURE_HINT)


def _drop_stale_results(result: PackageReadResult, entry: PoolEntry) -> PackageReadResult:
    stale_paths = entry.fields.forgestore.stale if entry.fields.forgestore else []
    embedded_results = [
        embedded_result
        for embedded_result in result.embedded_results
        if to_text(embedded_result.file.path) not in stale_paths
    ]
    return structs.replace(result, embedded_results=embedded_results)
