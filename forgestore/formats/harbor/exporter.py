"""`export harbor`: atomically write a directory of tasks and its dataset manifests."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from forgestore.base import checksums
from forgestore.base.digest import format_digest, sha256
from forgestore.base.encoding import to_bytes, to_text
from forgestore.base.formatting import abbreviate_id
from forgestore.catalog import commit
from forgestore.catalog.catalog import CatalogEdit
from forgestore.catalog.records import ExportRecord
from forgestore.catalog.refs import TaskSelection
from forgestore.errors import ForgestoreError, Problem, make_corruption_error
from forgestore.formats.harbor import image_names, manifests
from forgestore.formats.harbor.manifests import DATASET_FILENAME, REGISTRY_FILENAME, DatasetRow
from forgestore.formats.output import EMPTY_FROM_LABEL, Exported, stage_output_directory
from forgestore.fs import atomic
from forgestore.image.names import get_frozen_name
from forgestore.image.record import ImageRecord
from forgestore.operations.checkout import manifest
from forgestore.operations.checkout.run import write_tasks
from forgestore.operations.checkout.task_writer import MODE_BY_KIND
from forgestore.operations.workspace import Workspace
from forgestore.storage.history.revision import CommitMetadata
from forgestore.task import config, harbor, listing, loader
from forgestore.task.record import Task

_RESERVED_TASK_IDS = {
    DATASET_FILENAME,
    REGISTRY_FILENAME,
    manifest.CHECKSUMS_FILE,
    to_text(config.CONFIG_FILENAME),
    *manifest.IGNORED_NAMES,
}


class _ExportedTask(NamedTuple):
    row: DatasetRow
    checksum_lines: bytes
    notes: list[Problem]


def export_dataset(
    workspace: Workspace,
    selection: TaskSelection,
    output_directory: Path,
    registry: str | None,
    name: str | None,
) -> Exported:
    """Write `selection` to `output_directory`, and push its images to `registry` if it is set."""
    name = manifests.resolve_dataset_name(name, selection.ref)
    repository = None if registry is None else image_names.parse_repository(registry)
    tasks = selection.list_tasks()
    if selection.revision is None or not tasks:
        raise ForgestoreError(f"{selection.ref} has no task", "add tasks, or pull from a remote")
    reserved_ids = [task.task_id for task in tasks if task.task_id in _RESERVED_TASK_IDS]
    if reserved_ids:
        conflicts = [Problem(task_id, "is reserved") for task_id in reserved_ids]
        hint = "add these with a --prefix, or pin a bench without them"
        raise ForgestoreError("a dataset cannot contain a task with this id", hint, conflicts)
    images = selection.list_images(tasks, include_bases=False)
    if repository:
        workspace.history.load_signing_key()
    with stage_output_directory(output_directory, DATASET_FILENAME) as destination:
        write_tasks(workspace, tasks, destination.staging_directory)
        pushed_images = image_names.push_images(workspace, images, repository) if repository else {}
        exported_tasks = [
            _finalize_task(workspace, task, name, pushed_images, destination.staging_directory)
            for task in tasks
        ]
        rows = [exported_task.row for exported_task in exported_tasks]
        files = manifests.render_manifests(name, selection, rows)
        manifest_checksums = checksums.format_checksums(
            (to_bytes(path), sha256(data)) for path, data in files.items()
        )
        task_checksums = b"".join(exported_task.checksum_lines for exported_task in exported_tasks)
        files[manifest.CHECKSUMS_FILE] = manifest_checksums + task_checksums
        for path, data in files.items():
            atomic.write_new_file(destination.staging_directory / path, [data])
            (destination.staging_directory / path).chmod(MODE_BY_KIND["file"])
        if pushed_images:  # before the directory appears, so that any job's results can be matched
            _record_exports(workspace, tasks, rows, f"{selection.ref}, with images in {repository}")
    notes = [
        *_describe_required_images(selection.ref, tasks, [] if pushed_images else images),
        *manifests.find_manifest_problems(rows),
        *(note for exported_task in exported_tasks for note in exported_task.notes),
    ]
    revision_id = selection.revision.revision
    return Exported(revision_id, str(destination.directory), len(tasks), len(pushed_images), notes)


def _finalize_task(
    workspace: Workspace,
    task: Task,
    dataset: str,
    pushed_images: Mapping[str, str],
    temp_directory: Path,
) -> _ExportedTask:
    """Rewrite a task to use `pushed_images`, and return its manifest row, checksums and notes."""
    with workspace.translate_read_errors(task):
        tree = loader.read_tree(workspace.content, task)
        try:
            settings = config.read_config(tree)
            if pushed_images and task.images:
                directory = temp_directory / task.task_id
                tree = image_names.rewrite_image_names(tree, settings, pushed_images, directory)
        except ValueError as error:
            raise make_corruption_error(task.task_id, str(error)) from None
        digest = harbor.compute_harbor_digest(tree)
    name = manifests.resolve_task_name(task.task_id, settings, dataset)
    prefix = to_bytes(f"{task.task_id}/")
    missing_requirements = harbor.find_missing_requirements(tree, settings, has_image=False)
    row = DatasetRow(task.task_id, name, format_digest(digest) if digest else None)
    checksum_lines = checksums.format_checksums(
        (prefix + entry.path, entry.digest) for entry in listing.get_file_entries(tree.listing)
    )
    notes = [
        Problem(task.task_id, f"has no {requirement}, so Harbor will skip it")
        for requirement in missing_requirements
    ]
    return _ExportedTask(row, checksum_lines, notes)


def _record_exports(
    workspace: Workspace, tasks: Sequence[Task], rows: Sequence[DatasetRow], note: str
) -> None:
    """Commit the Harbor digests that the export changed, so that results can be matched."""
    catalog = workspace.catalog
    exports = {
        row.harbor_digest: ExportRecord(row.harbor_digest, task.digest, task.task_id)
        for task, row in zip(tasks, rows, strict=True)
        if row.harbor_digest and row.harbor_digest != task.harbor_digest
    }
    with workspace.history.lock_refs() as refs:
        existing_exports = catalog.exports.find_rows(catalog.read_revision(refs.main), exports)
        new_exports = {
            harbor_digest: export
            for harbor_digest, export in exports.items()
            if export != existing_exports.get(harbor_digest)
        }
        metadata = CommitMetadata("export", len(new_exports), note)
        commit.commit_edit(catalog, refs, CatalogEdit(exports=new_exports), metadata)


def _describe_required_images(
    ref: str, tasks: Sequence[Task], unpushed_images: Sequence[ImageRecord]
) -> Iterator[Problem]:
    """Yield a note for each image that the engine needs before Harbor can run `tasks`."""
    if unbuilt_count := sum(task.state == "unbuilt" for task in tasks):
        reason = f"Harbor will build or pull images, unsealed, for {unbuilt_count:,} of its tasks"
        yield Problem(ref, f"{reason}; `forgestore build` freezes them")
    for base, image in sorted({base_item for task in tasks for base_item in task.bases.items()}):
        reason = f"is a base that the engine must have; in the store it is {image[:19]}"
        yield Problem(base or EMPTY_FROM_LABEL, reason)
    for unpushed_image in unpushed_images:
        short_id = abbreviate_id(unpushed_image.id)
        remedy = f"run `forgestore image load {short_id}`, or export with --registry"
        yield Problem(get_frozen_name(unpushed_image.id), f"must be in the engine: {remedy}")
