"""Check out a selection, fetching missing content and replacing only an unmodified checkout."""

import os
import stat
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from forgestore.base.concurrency import process_pool
from forgestore.base.digest import parse_digest
from forgestore.catalog.bench import compute_bench_digest
from forgestore.catalog.refs import TaskSelection
from forgestore.errors import ForgestoreError, Problem
from forgestore.fs import atomic
from forgestore.image.names import get_frozen_name
from forgestore.operations.checkout import manifest, verify
from forgestore.operations.checkout.destination import CheckoutDestination
from forgestore.operations.checkout.manifest import TaskManifestLines
from forgestore.operations.checkout.task_writer import MODE_BY_KIND, TaskWriter
from forgestore.operations.images import export
from forgestore.operations.workspace import Workspace
from forgestore.task.record import Task


class CheckedOut(msgspec.Struct, frozen=True):
    """The result of a checkout.

    `digest` covers the tasks that were written. For a complete bench it equals the bench's digest.
    `loaded` and `unloaded` list the names of the tasks' images that were and were not loaded.
    """

    revision: str
    tasks: int
    digest: str
    path: str
    unbuilt: int
    loaded: list[str]
    unloaded: list[str]


def checkout_tasks(
    workspace: Workspace,
    selection: TaskSelection,
    output_directory: Path,
    task_ids: Sequence[str],
    *,
    load: bool,
) -> CheckedOut:
    if selection.revision is None:
        raise ForgestoreError("the store has no revision yet", "add tasks, or pull from a remote")
    tasks = workspace.select_tasks(selection, task_ids, ())
    digest = compute_bench_digest(tasks)
    bench_manifest = manifest.encode_bench_manifest(selection, tasks, digest)
    destination = CheckoutDestination(Path(os.path.realpath(output_directory)))
    images = selection.list_images(tasks, include_bases=False)
    with destination.acquire_lock():
        names = destination.list_entries()
        existing_manifest = destination.directory / manifest.BENCH_FILE
        if names and manifest.BENCH_FILE not in names:
            hint = "pass a new or empty directory, or an earlier checkout"
            raise ForgestoreError(f"{output_directory} is not empty, and is not a checkout", hint)
        is_current = (
            bool(names)
            and existing_manifest.is_file()
            and existing_manifest.read_bytes() == bench_manifest
        )
        if load and names:  # a rejected checkout must not modify the engine
            _require_unmodified(workspace, destination.directory)
        if not is_current and names <= set(manifest.ROOT_NAMES):
            _write_checkout(workspace, tasks, bench_manifest, destination.staging_directory)
        if load:  # before publishing, so that an existing checkout is always runnable
            export.load_images(workspace, images)
        # Check last, so that files added during the checkout are not deleted.
        if destination.list_entries():
            _require_unmodified(workspace, destination.directory)
        if not is_current:
            destination.publish_checkout()
    unbuilt_count = sum(task.state == "unbuilt" for task in tasks)
    tags = [get_frozen_name(image.id) for image in images]
    return CheckedOut(
        revision=selection.revision.revision,
        tasks=len(tasks),
        digest=digest,
        path=str(destination.directory),
        unbuilt=unbuilt_count,
        loaded=tags if load else [],
        unloaded=[] if load else tags,
    )


def _require_unmodified(workspace: Workspace, directory: Path) -> None:
    _, problems = verify.find_differences(directory, workspace.progress)
    if problems:
        hint = "save your changes and delete the directory, or pass another directory"
        raise ForgestoreError(f"the checkout in {directory} was modified", hint, problems)


def _write_checkout(
    workspace: Workspace, tasks: Sequence[Task], bench_manifest: bytes, staging_directory: Path
) -> None:
    staging_directory.mkdir(MODE_BY_KIND["folder"])
    staging_directory.chmod(MODE_BY_KIND["folder"])
    task_lines = write_tasks(workspace, tasks, staging_directory / manifest.TASKS_DIRECTORY)
    for name, data in manifest.render_root_files(bench_manifest, task_lines).items():
        atomic.write_new_file(staging_directory / name, [data])
        (staging_directory / name).chmod(MODE_BY_KIND["file"])


def write_tasks(
    workspace: Workspace, tasks: Sequence[Task], output_directory: Path
) -> list[TaskManifestLines]:
    """Create `output_directory` and write verified tasks into it, fetching missing content."""
    output_directory.mkdir(MODE_BY_KIND["folder"])
    needs_chmod = stat.S_IMODE(output_directory.stat().st_mode) & 0o777 != MODE_BY_KIND["folder"]
    output_directory.chmod(MODE_BY_KIND["folder"])
    task_writer = TaskWriter(workspace.content, os.fsencode(output_directory), needs_chmod)

    def write_batch(batch: Sequence[Task]) -> tuple[list[TaskManifestLines], list[Problem]]:
        task_costs = [task.size + task.files * process_pool.FILE_COST for task in batch]
        report_progress = partial(workspace.progress, "Writing")
        results = list(process_pool.map_batches(task_writer, batch, task_costs, report_progress))
        task_lines = [lines for batch_lines, _ in results for lines in batch_lines]
        return task_lines, [problem for _, batch_problems in results for problem in batch_problems]

    find_location = workspace.content.index.find_location
    workspace.fetcher.fetch_tasks(
        [task for task in tasks if not find_location(parse_digest(task.listing))]
    )
    task_lines, problems = write_batch(tasks)
    if problems and all(problem.code == "absent" for problem in problems):
        # An interrupted fetch leaves incomplete tasks, which only writing detects cheaply.
        partial_ids = {task_id for problem in problems for task_id in problem.tasks}
        incomplete_tasks = [task for task in tasks if task.task_id in partial_ids]
        workspace.content.reload_index()
        workspace.fetcher.fetch_tasks(incomplete_tasks)
        retried_lines, problems = write_batch(incomplete_tasks)
        task_lines += retried_lines
    if problems:
        raise workspace.build_read_error(problems)
    return task_lines
