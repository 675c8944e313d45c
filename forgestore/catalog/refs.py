"""Resolve a REF (`main`, a bench name or a revision id) to a selection of tasks."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from forgestore.catalog import commit
from forgestore.catalog.bench import Bench, compute_bench_digest, read_bench
from forgestore.catalog.catalog import Catalog, get_task_id
from forgestore.errors import NotFoundError, format_suggestion, make_corruption_error
from forgestore.image.record import ImageRecord
from forgestore.storage.history.repository import RefSnapshot
from forgestore.storage.history.revision import Revision
from forgestore.task.record import Task

_REVISION_PREFIX = re.compile(r"[0-9a-f]{4,40}")


@dataclass(frozen=True)
class TaskSelection:
    """The tasks of one revision whose ids are in `ids`, or all of them if `ids` is None.

    The tasks are loaded on demand.
    """

    catalog: Catalog
    ref: str
    revision: Revision | None
    bench: Bench | None = None
    ids: frozenset[str] | None = None

    def list_tasks(self) -> list[Task]:
        return sorted(self.list_tasks_unsorted(), key=get_task_id)

    def list_tasks_unsorted(self) -> list[Task]:
        """Return the tasks in allocation order, which iterates twice as fast as sorted order."""
        if self.ids is None:
            tasks = self.catalog.live_tasks.list_rows_unsorted(self.revision)
        else:
            tasks = list(self.find_tasks(self.ids).values())
        bench = self.bench
        if bench and (bench.tasks != len(tasks) or bench.digest != compute_bench_digest(tasks)):
            raise make_corruption_error(
                f"the bench {self.ref}", "does not have the digest that was pinned"
            )
        return tasks

    def list_images(self, tasks: Iterable[Task], *, include_bases: bool) -> list[ImageRecord]:
        """Return the images that `tasks` run and, with `include_bases`, their base images."""
        id_lists = (
            task.image_ids if include_bases else [binding.image for binding in task.images]
            for task in tasks
        )
        image_ids = {image_id for id_list in id_lists for image_id in id_list}
        return self.catalog.get_images(self.revision, image_ids)

    def find_tasks(self, task_ids: Iterable[str]) -> dict[str, Task]:
        requested_ids = task_ids if self.ids is None else self.ids.intersection(task_ids)
        return self.catalog.live_tasks.find_rows(self.revision, requested_ids)

    def get_tasks(self, task_ids: Iterable[str]) -> list[Task]:
        """Return the tasks with `task_ids`, sorted by id.

        Raise `NotFoundError` if an id is not in this selection.
        """
        requested_ids = set(task_ids)
        tasks = self.find_tasks(requested_ids)
        if unknown_ids := requested_ids - tasks.keys():
            commit.raise_unknown_tasks(self.catalog, self.revision, unknown_ids, self.ref)
        return sorted(tasks.values(), key=get_task_id)


def resolve_ref(catalog: Catalog, refs: RefSnapshot, ref: str) -> TaskSelection:
    history = catalog.history
    if ref == "main":
        return TaskSelection(catalog, ref, catalog.read_revision(refs.main))
    if ref in refs.tags:
        return _load_bench(catalog, ref, refs.tags[ref])
    prefix = ref.lower()
    revisions = history.list_revisions([refs.main]) if _REVISION_PREFIX.fullmatch(prefix) else []
    matches = [revision for revision in revisions if revision.revision.startswith(prefix)]
    if len(matches) > 1:
        raise NotFoundError(f"{len(matches)} revisions start with {ref}", "give more digits")
    if not matches:
        message = f"{ref} is not a bench or revision{format_suggestion(ref, ['main', *refs.tags])}"
        hint = "`forgestore benches` and `log` list them, and `pull` fetches those of a remote"
        raise NotFoundError(message, hint)
    return TaskSelection(catalog, ref, matches[0])


def list_benches(catalog: Catalog, refs: RefSnapshot) -> list[TaskSelection]:
    return [_load_bench(catalog, name, refs.tags[name]) for name in sorted(refs.tags)]


def _load_bench(catalog: Catalog, name: str, tag_id: str) -> TaskSelection:
    bench, task_ids = read_bench(catalog.history, name, tag_id)
    return TaskSelection(catalog, name, catalog.read_revision(bench.revision), bench, task_ids)
