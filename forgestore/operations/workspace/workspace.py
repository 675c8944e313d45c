"""The state of a store that is open for the duration of one command."""

import copy
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forgestore.base.digest import parse_digest
from forgestore.base.progress import Progress
from forgestore.catalog import content_roots, refs
from forgestore.catalog.catalog import Catalog, get_task_id
from forgestore.catalog.content_roots import ContentRoot
from forgestore.catalog.evidence import Audit, Gate
from forgestore.catalog.filter import TaskFilter
from forgestore.catalog.records import LogReference
from forgestore.catalog.refs import TaskSelection
from forgestore.catalog.results import AttemptRecord
from forgestore.catalog.task_summary import Assessed
from forgestore.errors import (
    REPAIR_HINT,
    AbsentError,
    DamageError,
    ForgestoreError,
    NotFoundError,
    Problem,
    format_suggestion,
    group_problems,
    make_absent_problem,
)
from forgestore.fs import atomic
from forgestore.git.signing import allowed_signers
from forgestore.image.record import ImageRecord
from forgestore.operations.workspace.fetcher import ContentFetcher
from forgestore.storage import config, layout
from forgestore.storage.backend import LocalBackend
from forgestore.storage.content.index import PACKS_DIRECTORY
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.history.repository import History
from forgestore.storage.history.revision import Revision
from forgestore.task import loader
from forgestore.task.record import Task
from forgestore.task.tree import TaskTree

if TYPE_CHECKING:
    from forgestore.remote.remote import Remote


class Workspace:
    """An open store: its config, history, catalog and content.

    Missing content is fetched from `remote`, or else from the remotes that the config names.
    """

    def __init__(self, path: Path, progress: Progress, remote: Remote | None = None) -> None:
        layout.check_store_format(path)
        self.path = path
        self.progress = progress
        self.cache_directory = path / layout.CACHE_DIRECTORY
        self.temp_directory = path / layout.TEMP_DIRECTORY
        self.config_file = path / layout.CONFIG_FILE
        self.config = config.load_config(self.config_file)
        self.signers_file = path / layout.SIGNERS_FILE
        signing_key = self.config.signing.get_signing_key(path)
        self.history = History(
            path / layout.GIT_DIRECTORY, self.config.user.format_identity(), signing_key
        )
        self.catalog = Catalog(self.history)
        self.content = ContentReader(LocalBackend(path), self.cache_directory / "index")
        self.fetcher = ContentFetcher(path, self.content, self.config, progress, remote)

    def with_remote(self, remote: Remote) -> Workspace:
        """Return a view of this workspace that fetches missing content from `remote` only."""
        view = copy.copy(self)
        view.fetcher = ContentFetcher(self.path, self.content, self.config, self.progress, remote)
        return view

    @cached_property
    def signers(self) -> allowed_signers.AllowedSigners | None:
        """The allowed signers of remote history, or None if the store requires no signatures."""
        if not os.path.lexists(self.signers_file):
            return None
        return allowed_signers.load_allowed_signers(self.signers_file)

    def is_cached(self) -> bool:
        """Return whether the store is in the user's cache directory."""
        return layout.is_cache_store(self.path)

    def close(self) -> None:
        self.history.objects.close()

    def acquire_write_lock(self) -> AbstractContextManager[object]:
        """Lock the store for a write. This blocks `gc`, but not other writers."""
        return layout.acquire_write_lock(self.path)

    def acquire_exclusive_lock(self) -> AbstractContextManager[object]:
        """Lock the store exclusively. This blocks all writers."""
        return atomic.acquire_lock(self.path / layout.LOCK_FILE)

    def find_pushed_roots(self) -> set[str]:
        """Return the root digests of all content that the remote-tracking refs reference.

        Any other content that is absent locally indicates corruption.
        """
        revisions = self.history.list_revisions(
            remote_refs.main for remote_refs in self.history.read_tracking_refs().values()
        )
        roots = content_roots.collect_revision_roots(self.catalog, revisions)
        return set(map(content_roots.get_root_digest, roots))

    def resolve_image(self, reference: str) -> ImageRecord:
        """Return the stored image whose id, id prefix or tag is `reference`."""
        head = self.get_head()
        image_id = self.catalog.load_image_names(head).resolve_reference(reference)
        return self.catalog.get_images(head, [image_id])[0]

    def get_head(self) -> Revision | None:
        """Return the revision that `main` currently points to."""
        return self.catalog.read_revision(self.history.read_refs().main)

    def resolve_ref(self, ref: str) -> TaskSelection:
        return refs.resolve_ref(self.catalog, self.history.read_refs(), ref)

    def select_tasks(
        self, selection: TaskSelection, task_ids: Sequence[str], conditions: Sequence[str]
    ) -> list[Task]:
        """Return the result of `filter_tasks`, sorted by id."""
        return sorted(self.filter_tasks(selection, task_ids, conditions), key=get_task_id)

    def filter_tasks(
        self,
        selection: TaskSelection,
        task_ids: Sequence[str],
        conditions: Sequence[str],
        pending_audits: Iterable[Audit] = (),
    ) -> list[Task]:
        """Return the tasks in `task_ids` (all, if it is empty) that meet `conditions`, unsorted."""
        if task_ids and not conditions:
            return selection.get_tasks(task_ids)
        assess_tasks = partial(self.assess_tasks, pending_audits=list(pending_audits))
        task_filter = TaskFilter(self.read_full_metadata, assess_tasks)
        matches = task_filter.filter_tasks(selection.list_tasks_unsorted(), conditions)
        requested_ids = {task.task_id for task in selection.get_tasks(task_ids)}
        return [task for task in matches if task.task_id in requested_ids] if task_ids else matches

    def list_tasks(self, selection: TaskSelection, conditions: Sequence[str]) -> list[Assessed]:
        """Return the tasks that meet `conditions` with their verdicts, sorted by id."""
        task_filter = TaskFilter(self.read_full_metadata, self.assess_tasks)
        matches = task_filter.filter_summaries(selection.list_tasks_unsorted(), conditions)
        return sorted(matches, key=get_task_id)

    def get_field_values(self, tasks: Sequence[Task], key: str) -> list[object]:
        return TaskFilter(self.read_full_metadata, self.assess_tasks).get_values(tasks, key)

    def read_results(self, runs: Collection[str] = ()) -> list[AttemptRecord]:
        """Return the results of `runs`, each of which must exist, or of all runs if it is empty."""
        table = self.catalog.results
        head = self.get_head()
        if not runs:
            return table.list_rows_unsorted(head)
        results = self.catalog.list_run_results(head, runs)
        if unknown_runs := set(runs).difference(result.run for result in results):
            run = min(unknown_runs)
            existing_runs = {result.run for result in table.list_rows_unsorted(head)}
            message = f"there is no run {run}{format_suggestion(run, existing_runs)}"
            raise NotFoundError(message, "`forgestore runs ls` lists them")
        return results

    def find_audits(self, tasks: Iterable[Task]) -> dict[str, Audit]:
        """Return the audits of `tasks` by digest.

        They are read from `main`, since a task may be audited after its bench is pinned.
        """
        return self.catalog.audits.find_rows(self.get_head(), (task.digest for task in tasks))

    def assess_tasks(
        self, tasks: Sequence[Task], pending_audits: Iterable[Audit] = ()
    ) -> list[Assessed]:
        return self.catalog.summarize_tasks(self.get_head(), tasks, pending_audits)

    def find_gates(self, tasks: Iterable[Task]) -> dict[str, Gate]:
        return self.catalog.gates.find_rows(self.get_head(), (task.digest for task in tasks))

    def read_trees(self, tasks: Sequence[Task]) -> list[TaskTree]:
        """Return the file tree of each task. This fetches the listings, but not the files."""
        self.fetcher.fetch_files(parse_digest(task.listing) for task in tasks)
        trees = []
        for task in tasks:
            with self.translate_read_errors(task):
                trees.append(loader.read_tree(self.content, task))
        return trees

    def read_full_metadata(self, tasks: Sequence[Task]) -> Iterator[dict[str, Any]]:
        trees = self.read_trees(tasks)
        self.fetcher.fetch_files(
            file.digest for tree in trees if (file := tree.find_file(b"task.toml"))
        )
        for task, tree in zip(tasks, trees, strict=True):
            with self.translate_read_errors(task):
                metadata = loader.read_metadata(tree, task)
            yield metadata

    def read_logs(self, logs: Iterable[LogReference]) -> dict[LogReference, bytes]:
        unique_logs = set(logs)
        contents = {}
        self.fetcher.fetch_files(parse_digest(log.digest) for log in unique_logs)
        for log in unique_logs:
            with self.translate_read_errors(content_roots.FileRoot(log.digest, log.size, ())):
                contents[log] = self.content.read_file(parse_digest(log.digest), log.size)
        return contents

    @contextmanager
    def translate_read_errors(self, root: ContentRoot | ImageRecord) -> Iterator[None]:
        """Re-raise an error for absent or corrupt content so that it names `root`."""
        try:
            yield
        except (AbsentError, DamageError) as error:
            raise self.build_read_error(content_roots.attribute_problems(root, error)) from None

    def build_read_error(self, problems: Sequence[Problem]) -> ForgestoreError:
        """Return the error for unreadable content, naming the files that caused `problems`."""
        causes = self.trace_problems(problems)
        is_absent = all(problem.code == "absent" for problem in causes)
        if is_absent and self.history.read_tracking_refs():
            hint = "run `forgestore pull REMOTE --all`; a checkout fetches from any named remote"
            return AbsentError("content has not been fetched", hint, causes)
        return DamageError("found corrupt data", REPAIR_HINT, causes)

    def trace_problems(self, problems: Iterable[Problem]) -> tuple[Problem, ...]:
        """Return `problems` with their root causes and affected tasks.

        Absent content is attributed to the corrupt files that contained it, and an image's problem
        to the tasks that use the image.
        """
        traced_problems = []
        for problem in problems:
            causes = [problem]
            if problem.code == "absent":
                causes = [
                    *self.fetcher.errors.get(problem.path, ()),
                    *self.content.index.corrupt_packs.values(),
                ]
            for cause in causes or [make_absent_problem(str(self.path / PACKS_DIRECTORY))]:
                traced_problems.append(cause.with_affected(problem.tasks, problem.images))
        image_problems = [problem for problem in group_problems(traced_problems) if problem.images]
        revisions = self.history.list_all_revisions() if image_problems else []
        for task in content_roots.collect_task_versions(self.catalog, revisions):
            task_problems = (
                image_problem
                for image_problem in image_problems
                if not set(image_problem.images).isdisjoint(task.image_ids)
            )
            traced_problems += content_roots.attribute_problems(task, task_problems)
        return group_problems(traced_problems)
