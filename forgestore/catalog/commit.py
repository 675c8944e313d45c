"""Commit new revisions, and find the revisions that changed a task."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NoReturn

from forgestore.catalog.catalog import Catalog, CatalogEdit
from forgestore.catalog.evidence import Audit
from forgestore.catalog.results import OutcomeCounts
from forgestore.errors import NotFoundError, Problem, format_suggestion
from forgestore.storage.history.repository import RefSnapshot
from forgestore.storage.history.revision import CommitMetadata, Revision

_MAX_SHAPES = 20
_MAX_SUGGESTIONS = 10  # each suggestion scans every task id


def commit_edit(
    catalog: Catalog, refs: RefSnapshot, edit: CatalogEdit, metadata: CommitMetadata
) -> str | None:
    """Commit `edit` unless it is empty, and return the revision id of `main`.

    The caller must hold the history lock.
    """
    if not edit:
        return refs.main
    head = catalog.read_revision(refs.main)
    metadata = _add_statistics(catalog, head, edit, metadata)
    revision_id = catalog.stage_revision([head] if head else [], edit, metadata)
    catalog.history.update_refs(refs, RefSnapshot(revision_id, refs.tags))
    return revision_id


def _add_statistics(
    catalog: Catalog, head: Revision | None, edit: CatalogEdit, metadata: CommitMetadata
) -> CommitMetadata:
    """Return `metadata` with the shape counts and result counts of `edit`.

    For `retire` and `restore`, the counts cover the existing results of the edited tasks.
    """
    tasks = [task for task, _ in edit.tasks.values()]
    shape_counts = Counter(task.shape for task in tasks if task.shape)
    results = list(edit.results.values())
    if metadata.action in ("retire", "restore"):
        all_results = catalog.results.list_rows_unsorted(head)
        results_by_task = catalog.group_results_by_task(head, tasks, all_results)
        results = [result for task_results in results_by_task.values() for result in task_results]
    outcome_counts = OutcomeCounts.from_results(results)
    return metadata._replace(
        shapes=dict(shape_counts.most_common(_MAX_SHAPES)),
        solved=outcome_counts.solved,
        attempted=outcome_counts.attempted,
    )


def stage_audits(catalog: Catalog, main: str | None, audits: Mapping[str, Audit]) -> str | None:
    """Return the id of a pending revision that adds `audits`, or `main` if they change nothing."""
    head = catalog.read_revision(main)
    new_audits = catalog.find_new_audits(head, audits)
    if not (head and new_audits):
        return main
    metadata = CommitMetadata("audit", len(new_audits))
    return catalog.stage_revision([head], CatalogEdit(audits=new_audits), metadata)


def commit_audits(catalog: Catalog, audits: Mapping[str, Audit]) -> str | None:
    with catalog.history.lock_refs() as refs:
        main = stage_audits(catalog, refs.main, audits)
        catalog.history.update_refs(refs, RefSnapshot(main, refs.tags))
    return main


def list_task_revisions(catalog: Catalog, head: Revision | None, task_id: str) -> list[Revision]:
    """Return the revisions that changed `task_id`, newest first."""
    revisions = catalog.history.list_revisions([head.revision] if head else [])
    entries_by_revision = {
        revision.revision: catalog.find_entries(revision, [task_id]) for revision in revisions
    }
    if not any(entries_by_revision.values()):
        raise_unknown_tasks(catalog, head, [task_id], "the pool")

    def changes_task(revision: Revision) -> bool:
        parent_entries = [entries_by_revision[parent_id] for parent_id in revision.parents]
        return entries_by_revision[revision.revision] not in (parent_entries or [{}])

    return list(filter(changes_task, revisions))


def raise_unknown_tasks(
    catalog: Catalog, revision: Revision | None, task_ids: Iterable[str], scope: str
) -> NoReturn:
    """Raise `NotFoundError` for `task_ids` missing from `scope`, with a reason for each."""
    unknown_ids = sorted(set(task_ids))
    live_ids = {task.task_id for task in catalog.live_tasks.list_rows(revision)}
    retired_tasks = catalog.retired_tasks.find_rows(revision, unknown_ids)
    candidate_ids = live_ids | {task.task_id for task in catalog.retired_tasks.list_rows(revision)}
    problems = []
    for index, task_id in enumerate(unknown_ids):
        if task_id in live_ids:
            reason = "was not selected"
        elif task_id in retired_tasks:
            reason = "is retired"
        elif index < _MAX_SUGGESTIONS:
            reason = f"is unknown{format_suggestion(task_id, candidate_ids)}"
        else:
            reason = "is unknown"
        problems.append(Problem(task_id, reason))
    raise NotFoundError(f"{scope} has no such task", "`forgestore ls` lists the ids", problems)
