"""Audit stored tasks, and record their verdicts."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from forgestore.base.concurrency import process_pool
from forgestore.catalog import commit, content_roots
from forgestore.catalog.evidence import Audit, index_audits_by_digest
from forgestore.catalog.refs import TaskSelection
from forgestore.errors import (
    AbsentError,
    DamageError,
    ForgestoreError,
    Problem,
    make_corruption_error,
)
from forgestore.image.open_image import ImageOpener, OpenImage
from forgestore.image.record import ImageRecord
from forgestore.leaks import task_spec
from forgestore.leaks.audit.auditor import AuditReport
from forgestore.leaks.audit_batch import AuditBatch
from forgestore.leaks.task_spec import TaskSpec
from forgestore.operations.workspace import Workspace
from forgestore.results.verdicts import Audited, Judged
from forgestore.storage.content.reader import ContentReader
from forgestore.task import config, loader
from forgestore.task.record import Task

_MAX_BATCH_TASKS = 256
_MAX_BATCH_IMAGES = 32
_MAX_BATCH_BYTES = 2 << 30


class _FetchedBatch(NamedTuple):
    tasks: list[Task]
    images: list[ImageRecord]


def audit_tasks(workspace: Workspace, selection: TaskSelection, tasks: Sequence[Task]) -> Audited:
    if not tasks:  # an empty selection must not be reported as clean
        raise ForgestoreError("there is no task to audit", "`forgestore ls` lists the tasks")
    results, audits = run_audits(workspace, selection, tasks)
    with workspace.acquire_write_lock():
        return Audited.from_tasks(results, commit.commit_audits(workspace.catalog, audits))


def run_audits(
    workspace: Workspace, selection: TaskSelection, tasks: Sequence[Task]
) -> tuple[list[Judged], dict[str, Audit]]:
    """Audit `tasks` without committing. Return the full results, and the audits to record."""
    results = dict[str, Judged]()
    audits = []
    build_audits = {
        digest: audit for digest, audit in workspace.find_audits(tasks).items() if audit.from_build
    }
    batches_to_scan = [
        _fetch_batch(workspace, selection, batch) for batch in split_into_batches(tasks)
    ]
    workspace.progress("Auditing", 0, len(tasks))
    scans = process_pool.map_in_processes(
        partial(_scan_batch, workspace.content), batches_to_scan, process_pool.get_core_count()
    )
    with closing(scans):
        for batch_index, (reports, read_problems) in filter(None, scans):
            if read_problems:
                raise workspace.build_read_error(read_problems)
            for task, report in zip(batches_to_scan[batch_index].tasks, reports, strict=True):
                audit = Audit.from_findings(task, report.verdict, report.reason, report.findings)
                audit = audit.supersede_record(build_audits.get(task.digest))
                audits.append(audit)
                results[task.task_id] = Judged(
                    task.task_id, audit.verdict, audit.reason, report.findings
                )
            workspace.progress("Auditing", len(results), len(tasks))
    return [results[task_id] for task_id in sorted(results)], index_audits_by_digest(audits)


def split_into_batches(
    tasks: Sequence[Task], max_images: int = _MAX_BATCH_IMAGES
) -> Iterator[list[Task]]:
    """Yield batches of limited size, with tasks that share an image adjacent."""
    batch = list[Task]()
    image_ids = set[str | None]()
    batch_bytes = 0
    for task in sorted(tasks, key=lambda task: task.env_id or ""):
        is_full = task.env_id not in image_ids and len(image_ids) == max_images
        if is_full or len(batch) == _MAX_BATCH_TASKS or batch_bytes >= _MAX_BATCH_BYTES:
            yield batch
            batch = []
            image_ids = set()
            batch_bytes = 0
        batch.append(task)
        image_ids.add(task.env_id)
        batch_bytes += task.size
    if batch:
        yield batch


def _fetch_batch(
    workspace: Workspace, selection: TaskSelection, tasks: list[Task]
) -> _FetchedBatch:
    image_ids = {task.env_id for task in tasks if task.env_id}
    images = workspace.catalog.get_images(selection.revision, image_ids)
    workspace.fetcher.fetch_tasks(tasks)
    workspace.fetcher.fetch_images(images)
    return _FetchedBatch(tasks, images)


def _scan_batch(
    content: ContentReader, batch: _FetchedBatch
) -> tuple[list[AuditReport], list[Problem]]:
    """Return each task's report and any read problems, which make the reports incomplete."""
    with tempfile.TemporaryDirectory(prefix="forgestore-") as temp_directory:
        image_opener = ImageOpener(Path(temp_directory))
        audit_batch = AuditBatch(Path(temp_directory))
        open_images = dict[str | None, OpenImage]()
        registered_tasks = []
        reports = []
        read_problems = list[Problem]()
        for image in batch.images:
            with _collect_read_problems(read_problems, image):
                open_images[image.id] = image_opener.open_stored_image(content, image)
                audit_batch.get_view_builder(open_images[image.id])
        for task in batch.tasks:
            with _collect_read_problems(read_problems, task):
                view_builder = audit_batch.get_view_builder(open_images.get(task.env_id))
                spec = _load_task_spec(content, task)
                audit_batch.add_task(spec, view_builder, is_built=bool(task.agent_image))
                registered_tasks.append((task, spec, view_builder))
        for task, spec, view_builder in registered_tasks:
            if read_problems:
                break
            with _collect_read_problems(read_problems, task):
                reports.append(audit_batch.audit_task(spec, view_builder))
    return reports, read_problems


@contextmanager
def _collect_read_problems(problems: list[Problem], root: Task | ImageRecord) -> Iterator[None]:
    try:
        yield
    except (AbsentError, DamageError) as error:
        problems += content_roots.attribute_problems(root, error)


def _load_task_spec(content: ContentReader, task: Task) -> TaskSpec:
    tree = loader.read_tree(content, task)
    stream_entry = loader.make_entry_streamer(content)
    try:
        return task_spec.build_spec(
            task.task_id, tree, config.read_config(tree), stream_entry, for_sealing=False
        )
    except ValueError as error:
        raise make_corruption_error(f"{task.task_id}/task.toml", str(error)) from None
