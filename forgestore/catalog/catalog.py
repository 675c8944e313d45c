"""A revision's catalog: its tasks, images, aliases, results, and audit, build and gate records."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from forgestore.catalog.evidence import Audit, BuildRecord, Gate
from forgestore.catalog.records import EnvelopeRecord, ExportRecord
from forgestore.catalog.results import AttemptRecord, assign_results_to_tasks, get_result_shard
from forgestore.catalog.table import CatalogTable, get_partition
from forgestore.catalog.task_summary import Assessed, build_summaries
from forgestore.errors import make_corruption_error
from forgestore.image.names import ImageNameIndex
from forgestore.image.record import ImageAlias, ImageRecord
from forgestore.storage.history.repository import History
from forgestore.storage.history.revision import CommitMetadata, Revision
from forgestore.task.listing import is_task_id
from forgestore.task.record import Task

get_task_id = attrgetter("task_id")


class TaskEntry(NamedTuple):
    """The latest version of a task id in a revision, and whether it is retired."""

    task: Task
    is_retired: bool


@dataclass(frozen=True)
class CatalogEdit:
    """The rows that a revision sets in each table, by key. Fields are named after their tables."""

    tasks: Mapping[str, TaskEntry] = field(default_factory=dict)
    images: Mapping[str, ImageRecord] = field(default_factory=dict)
    aliases: Mapping[str, ImageAlias] = field(default_factory=dict)
    audits: Mapping[str, Audit] = field(default_factory=dict)
    builds: Mapping[str, BuildRecord] = field(default_factory=dict)
    gates: Mapping[str, Gate] = field(default_factory=dict)
    results: Mapping[str, AttemptRecord] = field(default_factory=dict)
    envelopes: Mapping[str, EnvelopeRecord] = field(default_factory=dict)
    exports: Mapping[str, ExportRecord] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Catalog:
    """Reads and stages the catalogs of a history. A revision of None is the empty pool."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.live_tasks = CatalogTable(history, "tasks", list[Task], "task_id")
        self.retired_tasks = CatalogTable(history, "retired", list[Task], "task_id")
        self.images = CatalogTable(history, "images", list[ImageRecord], "id")
        self.aliases = CatalogTable(history, "aliases", list[ImageAlias], "name")
        self.audits = CatalogTable(history, "audits", list[Audit], "digest")
        self.builds = CatalogTable(history, "builds", list[BuildRecord], "digest")
        self.gates = CatalogTable(history, "gates", list[Gate], "digest")
        self.results = CatalogTable(
            history, "results", list[AttemptRecord], "key", get_result_shard
        )
        self.envelopes = CatalogTable(history, "envelopes", list[EnvelopeRecord], "task_id")
        self.exports = CatalogTable(history, "exports", list[ExportRecord], "harbor_digest")
        self._other_tables: Sequence[CatalogTable[Any]] = (
            *(self.images, self.aliases, self.audits, self.builds, self.gates),
            *(self.results, self.envelopes, self.exports),
        )

    def read_revision(self, revision_id: str | None) -> Revision | None:
        return self.history.read_revision(revision_id) if revision_id else None

    def find_entries(
        self, revision: Revision | None, task_ids: Iterable[str]
    ) -> dict[str, TaskEntry]:
        requested_ids = set(task_ids)
        live_tasks = self.live_tasks.find_rows(revision, requested_ids)
        retired_tasks = self.retired_tasks.find_rows(revision, requested_ids - live_tasks.keys())
        return _build_entries(live_tasks, retired_tasks)

    def find_changed_entries(
        self, old_revision: Revision | None, new_revision: Revision | None
    ) -> dict[str, TaskEntry]:
        """Return the entries of `new_revision` that are absent or different in `old_revision`."""
        return _build_entries(
            self.live_tasks.find_changed_rows(old_revision, new_revision),
            self.retired_tasks.find_changed_rows(old_revision, new_revision),
        )

    def find_differing_ids(
        self, old_revision: Revision | None, new_revision: Revision | None
    ) -> set[str]:
        """Return the task ids whose entries differ between two revisions, in either direction."""
        return {
            *self.find_changed_entries(old_revision, new_revision),
            *self.find_changed_entries(new_revision, old_revision),
        }

    def load_image_names(self, revision: Revision | None) -> ImageNameIndex:
        image_ids = (image.id for image in self.images.list_rows(revision))
        return ImageNameIndex(image_ids, self.aliases.list_rows(revision))

    def get_images(self, revision: Revision | None, image_ids: Iterable[str]) -> list[ImageRecord]:
        """Return the images with `image_ids`, which `revision` must contain, sorted by id."""
        requested_ids = set(image_ids)
        images = self.images.find_rows(revision, requested_ids)
        if missing_ids := requested_ids - images.keys():
            raise make_corruption_error(
                min(missing_ids), "is referenced by a revision that has no such image"
            )
        return [images[image_id] for image_id in sorted(images)]

    def list_run_results(
        self, revision: Revision | None, runs: Collection[str]
    ) -> list[AttemptRecord]:
        results = self.results.list_rows_unsorted(revision, set(map(get_partition, runs)))
        return [result for result in results if result.run in runs]

    def summarize_tasks(
        self,
        revision: Revision | None,
        tasks: Sequence[Task],
        unrecorded_audits: Iterable[Audit] = (),
    ) -> list[Assessed]:
        audits = [*self.audits.list_rows_unsorted(revision), *unrecorded_audits]
        results = self.results.list_rows_unsorted(revision)
        results_by_task = self.group_results_by_task(revision, tasks, results)
        gates = self.gates.list_rows_unsorted(revision)
        return build_summaries(tasks, audits, gates, results_by_task)

    def group_results_by_task(
        self, revision: Revision | None, tasks: Sequence[Task], results: Sequence[AttemptRecord]
    ) -> dict[str, list[AttemptRecord]]:
        if not results:
            return {}
        return assign_results_to_tasks(tasks, results, partial(self.live_tasks.find_rows, revision))

    def find_new_audits(
        self, revision: Revision | None, audits: Mapping[str, Audit]
    ) -> dict[str, Audit]:
        """Return the `audits` that change `revision`, each merged with its existing record."""
        existing_audits = self.audits.find_rows(revision, audits)
        rows = {
            digest: audit.supersede_record(existing_audits.get(digest))
            for digest, audit in audits.items()
        }
        return {digest: row for digest, row in rows.items() if row != existing_audits.get(digest)}

    def validate_revision(self, revision: Revision) -> None:
        """Raise `DamageError` unless every row that `revision` changed is well formed."""
        tables = (self.live_tasks, self.retired_tasks, *self._other_tables)
        stored_names = self.history.trees.get_children(revision.root_node).keys()
        if unknown_names := stored_names - {table.name for table in tables}:
            location = f"{revision.revision[:12]}:{min(unknown_names)}"
            raise make_corruption_error(location, "is not a catalog table")
        self.live_tasks.validate_changes(revision, is_task_id)
        self.retired_tasks.validate_changes(revision, is_task_id)
        for table in self._other_tables:
            allows_unicode = table in (self.results, self.envelopes)
            table.validate_changes(revision, bool if allows_unicode else str.isascii)
        parent = self.history.read_parent(revision)
        changed_aliases = self.aliases.find_changed_rows(parent, revision).values()
        aliased_image_ids = {alias.image for alias in changed_aliases}
        entries = self.find_changed_entries(parent, revision).values()
        for task, _ in entries:
            is_missing_images = task.state != "unbuilt" and not task.images
            if is_missing_images or task.env_id not in (None, *task.image_ids):
                raise make_corruption_error(
                    f"the task {task.task_id}", "does not have the image that it declares"
                )
        self.get_images(revision, aliased_image_ids.union(*(task.image_ids for task, _ in entries)))

    def stage_revision(
        self, parents: Sequence[Revision], edit: CatalogEdit, metadata: CommitMetadata
    ) -> str:
        """Create a pending revision by applying `edit` to the first parent, and return its id."""
        base = parents[0] if parents else None
        entries = edit.tasks.items()
        live_rows = {
            task_id: None if is_retired else task for task_id, (task, is_retired) in entries
        }
        retired_rows = {
            task_id: task if is_retired else None for task_id, (task, is_retired) in entries
        }
        files = self.live_tasks.encode_changes(base, live_rows)
        files |= self.retired_tasks.encode_changes(base, retired_rows)
        for table in self._other_tables:
            files |= table.encode_changes(base, getattr(edit, table.name))
        return self.history.stage_revision(parents, files, metadata)


def _build_entries(
    live_tasks: Mapping[str, Task], retired_tasks: Mapping[str, Task]
) -> dict[str, TaskEntry]:
    return {
        task_id: TaskEntry(task, task_id in retired_tasks)
        for task_id, task in {**live_tasks, **retired_tasks}.items()
    }
