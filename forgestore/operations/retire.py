"""Retire tasks from the pool, and restore them."""

from collections.abc import Sequence

import msgspec

from forgestore.catalog import commit, refs
from forgestore.catalog.catalog import CatalogEdit, TaskEntry
from forgestore.errors import ForgestoreError, Problem, UsageError
from forgestore.operations.workspace import Workspace
from forgestore.storage.history.revision import CommitMetadata
from forgestore.task.record import Task


class Retired(msgspec.Struct, frozen=True):
    """The result of `Store.retire`.

    `benches` maps each bench to the ids of the retired tasks that it still contains.
    """

    revision: str | None
    retired: int
    task_ids: list[str]
    benches: dict[str, list[str]]


class Restored(msgspec.Struct, frozen=True):
    """The result of `Store.restore`.

    `restored` counts the tasks that the pool did not already have in that version.
    """

    revision: str | None
    restored: int


def retire_tasks(
    workspace: Workspace, task_ids: Sequence[str], where: Sequence[str], note: str
) -> Retired:
    if not task_ids and not where:
        raise UsageError("no task was specified", "pass task ids, or a condition with --where")
    if not note.strip():
        raise UsageError("the note is empty", "state why the tasks are retired")
    catalog = workspace.catalog
    with workspace.acquire_write_lock(), workspace.history.lock_refs() as ref_snapshot:
        tasks = workspace.select_tasks(
            refs.resolve_ref(catalog, ref_snapshot, "main"), task_ids, where
        )
        if not tasks:
            raise ForgestoreError("no task matches", "try the conditions with `forgestore ls`")
        changes = {task.task_id: TaskEntry(task, True) for task in tasks}
        ids_by_bench = {
            bench.ref: sorted(bench.find_tasks(changes))
            for bench in refs.list_benches(catalog, ref_snapshot)
        }
        revision = commit.commit_edit(
            catalog, ref_snapshot, CatalogEdit(changes), CommitMetadata("retire", len(tasks), note)
        )
    return Retired(
        revision,
        len(tasks),
        list(changes),
        {name: bench_task_ids for name, bench_task_ids in ids_by_bench.items() if bench_task_ids},
    )


def restore_tasks(
    workspace: Workspace, task_ids: Sequence[str], source_ref: str | None, note: str | None
) -> Restored:
    catalog = workspace.catalog
    with workspace.acquire_write_lock(), workspace.history.lock_refs() as ref_snapshot:
        head = catalog.read_revision(ref_snapshot.main)
        current_entries = catalog.find_entries(head, task_ids)
        if source_ref is not None:
            tasks = refs.resolve_ref(catalog, ref_snapshot, source_ref).get_tasks(task_ids)
        elif unknown_ids := set(task_ids) - current_entries.keys():
            commit.raise_unknown_tasks(catalog, head, unknown_ids, "the pool")
        else:
            tasks = _require_retired(current_entries)
        restored_entries = {task.task_id: TaskEntry(task, False) for task in tasks}
        changes = {
            task_id: entry
            for task_id, entry in restored_entries.items()
            if current_entries.get(task_id) != entry
        }
        metadata = CommitMetadata(
            "restore", len(changes), note or (source_ref and f"from {source_ref}")
        )
        return Restored(
            commit.commit_edit(catalog, ref_snapshot, CatalogEdit(changes), metadata), len(changes)
        )


def _require_retired(entries: dict[str, TaskEntry]) -> list[Task]:
    """Return the tasks of `entries`, or raise an error if any is not retired."""
    if problems := [
        Problem(task_id, "is not retired") for task_id in entries if not entries[task_id].is_retired
    ]:
        raise ForgestoreError(
            "nothing was restored", "select an earlier version with --from", problems
        )
    return [entry.task for entry in entries.values()]
