"""Read and sample the task ids of a bench, and create or delete its tag."""

import hashlib
import heapq
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from forgestore.base.encoding import to_bytes
from forgestore.base.formatting import format_count
from forgestore.catalog import commit
from forgestore.catalog.bench import Bench, is_bench_name, merge_bench_tags, read_bench, stage_bench
from forgestore.catalog.evidence import Audit
from forgestore.catalog.refs import TaskSelection
from forgestore.errors import ForgestoreError, NotFoundError, UsageError, format_suggestion
from forgestore.operations.pin.requirements import PinRequirements
from forgestore.storage.history.repository import History, RefSnapshot
from forgestore.task.record import Task


def read_task_ids(file: str | os.PathLike[str]) -> list[str]:
    """Return the task ids in a file that has one per line."""
    text = Path(file).read_text("utf-8-sig", errors="surrogateescape")
    if "\0" in text:
        raise ForgestoreError(f"{file} is not plain text", "if it is UTF-16, save it as UTF-8")
    task_ids = [task_id for line in text.split("\n") if (task_id := line.strip())]
    if not task_ids:
        raise ForgestoreError(f"{file} has no ids", "list one task id on each line")
    return task_ids


def sample_tasks(tasks: Sequence[Task], sample_size: int, seed: int | str) -> list[Task]:
    """Sample by a hash of `seed` and the task id, so that results are reproducible.

    The sample is the same on every machine and Python version.
    """
    if not 0 < sample_size <= len(tasks):
        message = f"cannot sample {sample_size:,} of {format_count(len(tasks), 'task')}"
        raise ForgestoreError(message, "pass a sample size between 1 and the number of tasks")

    def compute_rank(task: Task) -> bytes:
        return hashlib.sha256(to_bytes(f"{seed}\0{task.task_id}")).digest()

    sampled_ids = {task.task_id for task in heapq.nsmallest(sample_size, tasks, key=compute_rank)}
    return [task for task in tasks if task.task_id in sampled_ids]


def validate_bench_name(name: str) -> None:
    if not is_bench_name(name):
        hint = "use a valid git tag name, such as train-v1, other than main"
        raise UsageError(f"{name!r} is not a valid bench name", hint)


def create_bench(
    name: str,
    selection: TaskSelection,
    tasks: Sequence[Task],
    audits: Mapping[str, Audit],
    requirements: PinRequirements,
    *,
    is_filtered: bool,
) -> Bench:
    """Pin `tasks` as the bench `name`.

    `is_filtered` means that they may be a subset of `selection`.

    New `audits` are committed atomically with the bench, or on their own if the bench is rejected.
    """
    catalog = selection.catalog
    history = selection.catalog.history
    head = catalog.read_revision(history.read_refs().main)
    digests = [task.digest for task in tasks]
    stored_audits = catalog.audits.find_rows(head, digests)
    gates = catalog.gates.find_rows(head, digests)
    try:
        if not (tasks and selection.revision):
            hint = "`forgestore ls` lists the tasks"
            raise ForgestoreError(f"{name} would have no tasks", hint)
        verdict_counts = requirements.check_tasks(tasks, stored_audits | dict(audits), gates)
    except ForgestoreError:
        commit.commit_audits(catalog, audits)
        raise
    with history.lock_refs() as ref_snapshot:
        is_entire_revision = selection.ids is None and not is_filtered
        tag_id = stage_bench(
            history, name, selection.revision, tasks, verdict_counts, selects_all=is_entire_revision
        )
        tags = merge_bench_tags(history, ref_snapshot.tags, {name: tag_id})
        main = commit.stage_audits(catalog, ref_snapshot.main, audits)
        history.update_refs(ref_snapshot, RefSnapshot(main, tags))
    return read_bench(history, name, tags[name])[0]


def delete_bench(history: History, name: str) -> Bench:
    with history.lock_refs() as ref_snapshot:
        if name not in ref_snapshot.tags:
            message = f"there is no bench {name}{format_suggestion(name, ref_snapshot.tags)}"
            raise NotFoundError(message, "`forgestore benches` lists them")
        bench, _ = read_bench(history, name, ref_snapshot.tags[name])
        pushed_tag_ids = (
            remote_refs.tags[name]
            for remote_refs in history.read_tracking_refs().values()
            if name in remote_refs.tags
        )
        pushed_benches = (read_bench(history, name, tag_id)[0] for tag_id in pushed_tag_ids)
        if any(pushed_bench.digest == bench.digest for pushed_bench in pushed_benches):
            hint = "other users may depend on it; pin the tasks under a new name"
            raise ForgestoreError(f"{name} was pushed, and cannot be unpinned", hint)
        remaining_tags = {
            tag_name: tag_id for tag_name, tag_id in ref_snapshot.tags.items() if tag_name != name
        }
        history.update_refs(ref_snapshot, RefSnapshot(ref_snapshot.main, remaining_tags))
    return bench
