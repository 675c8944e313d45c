"""`export task-forge`: atomically write the three repositories from verified content."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from forgestore.base import checksums
from forgestore.base.digest import sha256
from forgestore.base.encoding import from_json, to_bytes, to_json
from forgestore.base.formatting import format_count
from forgestore.catalog import refs
from forgestore.catalog.refs import TaskSelection
from forgestore.errors import ForgestoreError, Problem, group_problems
from forgestore.formats.output import Exported, stage_output_directory
from forgestore.formats.taskforge import (
    image_names,
    manifest_store,
    readmes,
    split_archive,
    stale_results,
)
from forgestore.formats.taskforge.manifest import EnvelopeExtension, build_export_envelope
from forgestore.fs import atomic
from forgestore.operations.checkout import manifest
from forgestore.operations.checkout.manifest import ManifestRow
from forgestore.operations.checkout.run import write_tasks
from forgestore.operations.workspace import Workspace
from forgestore.storage.history.revision import Revision
from forgestore.task.record import Task

_README_FILENAME = "README.md"


def export_pool(workspace: Workspace, selection: TaskSelection, output_directory: Path) -> Exported:
    tasks = selection.list_tasks()
    revision = selection.revision
    if not (tasks and revision):
        raise ForgestoreError("there is no task to export", "`forgestore ls` lists the tasks")
    envelopes = manifest_store.read_envelopes(workspace, revision, (task.task_id for task in tasks))
    log = workspace.history.list_revisions([revision.revision])
    env_ids = image_names.assign_env_ids(tasks, envelopes)
    notes = list(group_problems(image_names.find_unresolvable_bases(tasks)))
    if imageless_count := sum(not task.image_ids for task in tasks):
        reason = f"has no stored image for {imageless_count} of its tasks"
        notes.append(Problem("the pool", f"{reason}, so theirs are not exported"))
    retired_count = len(workspace.catalog.retired_tasks.list_rows(revision))
    assessed_tasks = workspace.assess_tasks(tasks)
    readme = readmes.render_tasks_readme(log, assessed_tasks, envelopes, retired_count, notes)
    with stage_output_directory(output_directory, "tasks") as destination:
        root = destination.staging_directory
        root.mkdir()
        _write_tasks_repository(workspace, tasks, root / "tasks", envelopes, env_ids, readme)
        _write_environments_repository(workspace, selection, tasks, root / "environments", env_ids)
        notes += _write_benches_repository(workspace, selection, tasks, root / "benches", log)
    return Exported(revision.revision, str(destination.directory), len(tasks), len(env_ids), notes)


def _write_tasks_repository(
    workspace: Workspace,
    tasks: Sequence[Task],
    directory: Path,
    envelopes: Mapping[str, dict[str, Any]],
    env_ids: Mapping[str, str],
    readme: str,
) -> None:
    directory.mkdir()
    tasks_directory = directory / manifest.TASKS_DIRECTORY
    written_tasks = sorted(write_tasks(workspace, tasks, tasks_directory))
    stale_paths = stale_results.find_stale_files(workspace, tasks, tasks_directory)
    lines = []
    for row in (from_json(written_task.manifest, ManifestRow) for written_task in written_tasks):
        images = {env_ids[image]: image for image in row.image_ids}
        provided_images = {
            binding.slot: binding.image for binding in row.images if row.state == "unbuilt"
        }
        extension = EnvelopeExtension(
            digest=row.digest,
            images=images,
            bases=row.bases,
            given=provided_images,
            executable=row.executable,
            labels=row.labels,
            campaign=row.campaign,
            pipeline=row.pipeline,
            stale=stale_paths[row.task_id],
        )
        lines.append(build_export_envelope(envelopes.get(row.task_id, {}), row, extension) + b"\n")
    files = {manifest.MANIFEST_FILE: b"".join(lines), _README_FILENAME: to_bytes(readme)}
    task_checksums = b"".join(written_task.checksums for written_task in written_tasks)
    _write_root_files(directory, files, task_checksums)


def _write_environments_repository(
    workspace: Workspace,
    selection: TaskSelection,
    tasks: Sequence[Task],
    directory: Path,
    env_ids: Mapping[str, str],
) -> None:
    images = selection.list_images(tasks, include_bases=True)
    tags = image_names.collect_tags(tasks)
    file_digests = []
    directory.mkdir()
    for index, image in enumerate(images):
        workspace.progress("Writing images", index, len(images))
        env_id = env_ids[image.id]
        digests = split_archive.write_archive(workspace, image, tags[image.id], directory / env_id)
        file_digests += [(to_bytes(f"{env_id}/{name}"), digest) for name, digest in digests.items()]
    files = {_README_FILENAME: to_bytes(readmes.ENVIRONMENTS_README)}
    _write_root_files(directory, files, checksums.format_checksums(file_digests))


def _write_benches_repository(
    workspace: Workspace,
    selection: TaskSelection,
    tasks: Sequence[Task],
    directory: Path,
    log: Sequence[Revision],
) -> list[Problem]:
    """Write the selected bench, or every bench pinned at or before the selected revision."""
    ancestors = {revision.revision for revision in log}
    exported_versions = {(task.task_id, task.digest) for task in tasks}
    all_benches = refs.list_benches(workspace.catalog, workspace.history.read_refs())
    files = {}
    exported_benches = []
    notes = []
    for bench_selection in [selection] if selection.bench else all_benches:
        if (bench := bench_selection.bench) and bench.revision in ancestors:
            digests = {task.task_id: task.digest for task in bench_selection.list_tasks()}
            fields = {
                "name": bench.name,
                "pool_revision": bench.revision[:12],
                "digest": bench.digest,
                "task_ids": list(digests),
                "task_digests": digests,
            }
            name = quote(bench.name, safe="") + ".json"
            files[name] = msgspec.json.format(to_json(fields)) + b"\n"
            exported_benches.append(bench)
            if missing_count := len(digests.items() - exported_versions):
                count_text = format_count(missing_count, "task that was", "tasks that were")
                reason = f"has {count_text} retired or changed since; export it with --at"
                notes.append(Problem(f"the bench {bench.name}", reason))
    directory.mkdir()
    files[_README_FILENAME] = to_bytes(readmes.render_benches_readme(exported_benches))
    _write_root_files(directory, files)
    return notes


def _write_root_files(
    directory: Path, files: dict[str, bytes], existing_checksums: bytes = b""
) -> None:
    """Write `files`, and a SHA256SUMS with their digests followed by `existing_checksums`."""
    file_digests = [(to_bytes(name), sha256(data)) for name, data in files.items()]
    checksum_lines = checksums.format_checksums(file_digests) + existing_checksums
    for name, data in (files | {manifest.CHECKSUMS_FILE: checksum_lines}).items():
        atomic.write_new_file(directory / name, [data])
