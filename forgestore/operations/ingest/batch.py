"""Read the packages of one transaction, check them for leaks, and commit them together."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from forgestore.base.encoding import to_text
from forgestore.base.seal_mode import Mode, validate_seal_mode
from forgestore.catalog.catalog import TaskEntry
from forgestore.catalog.filter import validate_label_name
from forgestore.errors import ForgestoreError, LeakError, Problem
from forgestore.operations.ingest.package_reader import (
    PackageReader,
    PackageReadResult,
    PackageSource,
)
from forgestore.operations.ingest.pending_results import find_recorded_paths
from forgestore.operations.ingest.transaction import IngestTransaction
from forgestore.results.verdicts import LEAK_HINT
from forgestore.storage.history.revision import CommitMetadata
from forgestore.task.record import Task

if TYPE_CHECKING:
    from forgestore.image.archive import ArchivedImage


@dataclass(frozen=True)
class IngestOptions:
    """The options for ingesting tasks. Imports do not use the keyword-only fields."""

    note: str | None = None
    campaign: str | None = None
    pipeline: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""
    skip_invalid: bool = False
    seal: Mode = "auto"
    allow_leaks: bool = False
    _: KW_ONLY
    update_sums: bool = False
    dry_run: bool = False
    image: str | None = None

    def __post_init__(self) -> None:
        validate_seal_mode(self.seal)


class Added(msgspec.Struct, frozen=True):
    """The result of `Store.add` or of an import.

    `revision` is the revision of `main` afterwards. `revised` is true if the command created a
    revision, even if only envelopes or image names changed. `skipped` lists the problems of the
    packages that `skip_invalid` skipped. `verdicts` counts the tasks that were audited, by verdict.
    """

    revision: str | None
    revised: bool
    added: int
    replaced: int
    unchanged: int
    image: str | None
    still_retired: list[str]
    skipped: list[Problem]
    notes: list[Problem]
    verdicts: dict[str, int]


class IngestBatch:
    """The packages that one transaction commits.

    `problems` and `notes` are those that belong to no read result. `cached_count` counts unchanged
    packages that were not read. A problem makes the commit raise `error_type`, with `hint`.
    """

    def __init__(self, ingest: IngestTransaction, options: IngestOptions, hint: str) -> None:
        for key in options.labels:
            validate_label_name(key)
        self.transaction = ingest
        self.options = options
        self.error_type = ForgestoreError
        self.hint = hint
        self.read_results: list[PackageReadResult] = []
        self.problems: list[Problem] = []
        self.notes: list[Problem] = []
        self.cached_count = 0
        self._still_retired_ids: set[str] = set()

    @property
    def tasks(self) -> list[Task]:
        return [read_result.task for read_result in self.read_results if read_result.task]

    def bind_previous_images(self, reader: PackageReader, task_ids: Iterable[str]) -> PackageReader:
        """Return a copy of `reader` with the image bindings of the stored tasks `task_ids`."""
        if not reader.image_names:
            return reader
        entries = self._find_entries(task_ids)
        bindings = {task_id: task.images + task.lapsed for task_id, (task, _) in entries.items()}
        return dataclasses.replace(reader, previous_bindings=bindings)

    def read_packages(
        self, reader: PackageReader, sources: Sequence[PackageSource]
    ) -> list[PackageReadResult]:
        """Read packages, and return the results except those of tasks that remain retired."""
        read_results = reader.read_packages(sources, self.transaction.workspace.progress)
        results_with_image = [read_result for read_result in read_results if read_result.spec]
        entries = self._find_entries(read_result.task_id for read_result in results_with_image)
        self._still_retired_ids |= {
            read_result.task_id
            for read_result in results_with_image
            if _is_still_retired(read_result, entries, self.options)
        }
        return [
            read_result
            for read_result in read_results
            if read_result.task_id not in self._still_retired_ids
        ]

    def seal_and_audit(
        self,
        reader: PackageReader,
        read_results: list[PackageReadResult],
        directories: Mapping[str, bytes],
        incoming_images: Iterable[ArchivedImage],
    ) -> list[PackageReadResult]:
        """Seal and audit each task's agent image, and return the updated read results."""
        if not any(read_result.spec for read_result in read_results):
            return read_results
        from forgestore.operations.ingest.leak_check import LeakCheck

        leak_check = LeakCheck(self.transaction, reader)
        read_results = leak_check.seal_and_audit(read_results, directories, incoming_images)
        if leak_check.leaking_ids:
            self.set_error(LeakError, LEAK_HINT)
        elif leak_check.rejection_hint is not None:
            self.set_error(ForgestoreError, leak_check.rejection_hint)
        return read_results

    def set_error(self, error_type: type[ForgestoreError], hint: str) -> None:
        """Set the error type and hint that `commit_tasks` raises if the batch has problems.

        `LeakError` is never replaced.
        """
        if self.error_type is not LeakError:
            self.error_type = error_type
            self.hint = hint

    def commit_tasks(
        self,
        action: str,
        fatal_problems: Sequence[Problem] = (),
        get_task_options: Callable[[Task], IngestOptions] | None = None,
    ) -> Added:
        """Commit the batch as one revision.

        `fatal_problems` abort it even with `skip_invalid`. `get_task_options` returns the labels
        and campaign of each task.
        """
        ingest = self.transaction
        options = self.options
        tasks = self.tasks
        package_problems = [problem for result in self.read_results for problem in result.problems]
        problems = self.problems + package_problems
        may_skip = options.skip_invalid and (tasks or self.cached_count or self._still_retired_ids)
        if fatal_problems or (problems and not may_skip):
            raise self.error_type("nothing was added", self.hint, [*fatal_problems, *problems])
        catalog = ingest.workspace.catalog
        ref_snapshot = ingest.prepare_commit()
        previous_entries = catalog.find_entries(
            catalog.read_revision(ref_snapshot.main), (task.task_id for task in tasks)
        )
        outcomes = {
            task.task_id: _classify_change(
                task,
                previous_entries.get(task.task_id),
                get_task_options(task) if get_task_options else options,
            )
            for task in tasks
        }
        retired_ids = {
            task_id for task_id, (outcome, _) in outcomes.items() if outcome == "retired"
        }
        changes = {
            task_id: TaskEntry(task, False) for task_id, (_, task) in outcomes.items() if task
        }
        results_with_records = [
            read_result
            for read_result in self.read_results
            if read_result.embedded_results and read_result.task_id in changes
        ]
        _add_embedded_results(
            ingest, results_with_records, previous_entries, is_import=action == "import"
        )
        metadata = CommitMetadata(
            action, len(changes), options.note, options.campaign, options.pipeline
        )
        outcome_counts = Counter(outcome for outcome, _ in outcomes.values())
        revision = ingest.commit_revision(ref_snapshot, changes, metadata)
        package_notes = [note for result in self.read_results for note in result.notes]
        audits = [ingest.audits[task.digest] for task in tasks if task.digest in ingest.audits]
        return Added(
            revision=revision,
            revised=revision != ref_snapshot.main,
            added=outcome_counts["added"],
            replaced=outcome_counts["replaced"],
            unchanged=self.cached_count + outcome_counts["unchanged"],
            image=None,
            still_retired=sorted(retired_ids | self._still_retired_ids),
            skipped=problems,
            notes=self.notes + package_notes,
            verdicts=dict(Counter(audit.verdict for audit in audits)),
        )

    def _find_entries(self, task_ids: Iterable[str]) -> dict[str, TaskEntry]:
        workspace = self.transaction.workspace
        return workspace.catalog.find_entries(workspace.get_head(), task_ids)


def _add_embedded_results(
    ingest: IngestTransaction,
    read_results: Sequence[PackageReadResult],
    previous_entries: Mapping[str, TaskEntry],
    *,
    is_import: bool,
) -> None:
    """Record the runs and gates embedded in packages as results of their tasks.

    A file that the previous version also had describes that version, and is skipped. The exception
    is an import that only adds the image that the previous version was missing.
    """
    previous_tasks = [
        previous_entries[read_result.task_id].task
        for read_result in read_results
        if read_result.task_id in previous_entries
    ]
    previous_trees = ingest.workspace.read_trees(previous_tasks)
    trees = {task.task_id: tree for task, tree in zip(previous_tasks, previous_trees, strict=True)}
    imageless_digests = {
        task.task_id: task.digest for task in previous_tasks if is_import and not task.image_ids
    }
    recorded_paths = find_recorded_paths(ingest.workspace, imageless_digests.values())
    for read_result in read_results:
        assert read_result.task is not None
        tree = trees.get(read_result.task_id)
        source_digest = read_result.task.source_digest
        is_image_added = (
            source_digest is not None
            and imageless_digests.get(read_result.task_id) == source_digest
        )
        for file, record, reason, trace in read_result.embedded_results:
            previous_entry = tree.entries.get(file.path) if tree else None
            is_new = previous_entry is None or previous_entry.digest != file.digest
            if is_new or (is_image_added and (source_digest, to_text(file.path)) in recorded_paths):
                ingest.pending_results.add_record(
                    record, read_result.task_id, read_result.task.digest, reason, trace
                )


def _is_still_retired(
    read_result: PackageReadResult,
    existing_entries: Mapping[str, TaskEntry],
    options: IngestOptions,
) -> bool:
    """Return whether a task remains retired, in which case it has no image to seal or reject."""
    task = read_result.task
    return (
        task is not None
        and _classify_change(task, existing_entries.get(task.task_id), options)[0] == "retired"
    )


def _classify_change(
    task: Task, previous_entry: TaskEntry | None, options: IngestOptions
) -> tuple[str, Task | None]:
    """Return the kind of change that adding `task` makes, and the task to record, if any."""
    old_task = previous_entry.task if previous_entry else task
    labels = dict(sorted({**old_task.labels, **options.labels}.items()))
    if previous_entry and previous_entry.is_retired:
        # New results under runs/, or a newly stored image, do not count as a fix of the task.
        old_source = old_task.source_digest or old_task.digest
        has_same_source = old_source == (task.source_digest or task.digest)
        if old_task.digest == task.digest or (has_same_source and options.image is None):
            return "retired", None
    elif previous_entry and _get_version_key(old_task) == _get_version_key(task):
        if labels == old_task.labels:
            return "unchanged", None
        return "replaced", replace(old_task, labels=labels)
    campaign = options.campaign or old_task.campaign
    pipeline = options.pipeline or old_task.pipeline
    new_task = replace(task, campaign=campaign, pipeline=pipeline, labels=labels)
    return "replaced" if previous_entry and not previous_entry.is_retired else "added", new_task


def _get_version_key(task: Task) -> tuple[object, ...]:
    return task.listing, task.digest, task.images
