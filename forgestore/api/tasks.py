"""The `Store` methods that modify and query the pool."""

import os
from collections.abc import Iterable, Mapping
from typing import IO, TYPE_CHECKING

from forgestore.api.base import StoreBase, Strings, StrPath, to_path_list, to_string_list
from forgestore.base.seal_mode import Mode
from forgestore.catalog import commit
from forgestore.catalog.task_summary import Assessed
from forgestore.storage.history.revision import Revision
from forgestore.task.record import Task

if TYPE_CHECKING:
    from forgestore.operations.ingest.batch import Added
    from forgestore.operations.query.diff import Diff
    from forgestore.operations.query.show import Shown
    from forgestore.operations.query.status import Status
    from forgestore.operations.retire import Restored, Retired


class PoolMethods(StoreBase):
    def add(
        self,
        paths: StrPath | Iterable[StrPath],
        *,
        note: str | None = None,
        campaign: str | None = None,
        pipeline: str | None = None,
        labels: Mapping[str, str] | None = None,
        prefix: str = "",
        skip_invalid: bool = False,
        update_sums: bool = False,
        dry_run: bool = False,
        image: StrPath | None = None,
        seal: Mode = "auto",
        allow_leaks: bool = False,
    ) -> Added:
        """Store every package at or below `paths` as one revision.

        A task with an existing id is replaced.

        `image` is the agent's final image: a SOURCE or a stored image. Each task's image is sealed
        in the mode `seal`, unless the task sets its own mode, and audited. A task that leaks is
        rejected.
        """
        from forgestore.operations.ingest.add import add_packages
        from forgestore.operations.ingest.batch import IngestOptions

        options = IngestOptions(
            note,
            campaign,
            pipeline,
            labels or {},
            prefix,
            skip_invalid,
            seal,
            allow_leaks,
            update_sums=update_sums,
            dry_run=dry_run,
            image=None if image is None else os.fspath(image),
        )
        with self._open_workspace(will_commit=not dry_run) as workspace:
            return add_packages(workspace, to_path_list(paths), options)

    def retire(self, ids: Strings = (), *, where: Strings = (), note: str) -> Retired:
        """Remove tasks from the pool in a new revision. Benches and earlier revisions keep them."""
        from forgestore.operations.retire import retire_tasks

        with self._open_workspace(will_commit=True) as workspace:
            return retire_tasks(workspace, to_string_list(ids), to_string_list(where), note)

    def restore(
        self, ids: Strings, *, source: str | None = None, note: str | None = None
    ) -> Restored:
        """Restore retired tasks, or with `source` the versions that this REF has."""
        from forgestore.operations.retire import restore_tasks

        with self._open_workspace(will_commit=True) as workspace:
            return restore_tasks(workspace, to_string_list(ids), source, note)

    def ls(self, ref: str = "main", *, where: Strings = ()) -> list[Assessed]:
        """Return a REF's tasks with their verdicts, sorted by id."""
        with self._open_workspace() as workspace:
            return workspace.list_tasks(workspace.resolve_ref(ref), to_string_list(where))

    def retired(self) -> list[Task]:
        """Return the tasks that are currently retired, sorted by id."""
        with self._open_workspace() as workspace:
            return workspace.catalog.retired_tasks.list_rows(workspace.get_head())

    def show(self, task_id: str, *, at: str = "main") -> Shown:
        """Return one task with its files and history."""
        from forgestore.operations.query.show import show_task

        with self._open_workspace() as workspace:
            return show_task(workspace, task_id, at)

    def open(self, task_id: str, path: str, *, at: str = "main") -> IO[bytes]:
        """Open a verified copy of one file of a task for reading. The file may be of any size."""
        from forgestore.operations.query.show import open_task_file

        with self._open_workspace() as workspace:
            return open_task_file(workspace, task_id, path, at)

    def cat(self, task_id: str, path: str, *, at: str = "main") -> bytes:
        """Return the verified contents of one file of a task."""
        with self.open(task_id, path, at=at) as file:
            return file.read()

    def log(self, task_id: str | None = None) -> list[Revision]:
        """Return the revisions, or only those that affect `task_id`, newest first."""
        with self._open_workspace() as workspace:
            main = workspace.history.read_refs().main
            if task_id is None:
                return workspace.history.list_revisions([main])
            return commit.list_task_revisions(
                workspace.catalog, workspace.catalog.read_revision(main), task_id
            )

    def diff(self, old: str, new: str, *, patch: bool = False) -> Diff:
        """Return the tasks that were added, removed and changed between two REFs."""
        from forgestore.operations.query.diff import diff_refs

        with self._open_workspace() as workspace:
            return diff_refs(workspace, old, new, patch=patch)

    def status(self) -> Status:
        """Return the store's task counts and states, and its size on disk and uncompressed."""
        from forgestore.operations.query.status import get_status

        with self._open_workspace() as workspace:
            return get_status(workspace)
