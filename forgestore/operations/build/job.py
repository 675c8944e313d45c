"""The worker side of `build`: build the images of a group of tasks, and ingest them."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from forgestore.base.encoding import to_bytes
from forgestore.base.redaction import redact_url_credentials
from forgestore.base.seal_mode import Mode
from forgestore.catalog.evidence import Audit, BuildRecord, index_audits_by_digest
from forgestore.errors import AbsentError, DamageError, ForgestoreError, Problem
from forgestore.image.archive import ArchivedImage
from forgestore.operations.build.image_builder import ImageBuilder
from forgestore.operations.build.plan import BuildPlan, ImageRequest
from forgestore.operations.checkout.task_writer import TaskWriter
from forgestore.operations.ingest import transaction
from forgestore.operations.ingest.images import ingest_auxiliary_image
from forgestore.operations.ingest.leak_check import LeakCheck
from forgestore.operations.ingest.package_reader import PackageReader
from forgestore.operations.ingest.transaction import IngestTransaction
from forgestore.operations.jobs.job import JobOutcome, store_log
from forgestore.operations.workspace import Workspace
from forgestore.task.image_slots import ImageSlot
from forgestore.task.record import AGENT_SLOT, Task

_MAX_LOG_BYTES = 4 << 20
_MAX_URL_BYTES = 8 << 10
_MAX_LEAKS_IN_REASON = 3  # in an audit's `reason`


@dataclass
class BuildJob:
    """The job that builds a group of tasks.

    `built_images` contains the image ids from earlier waves, by request key and seal mode.
    """

    image_builder: ImageBuilder
    seal: Mode
    rebuild: bool
    allow_leaks: bool
    built_images: Mapping[tuple[bytes, Mode], str]

    def __call__(self, workspace: Workspace, build_plans: Sequence[BuildPlan]) -> JobOutcome:
        with transaction.open_transaction(workspace) as ingest:
            outcome = _GroupBuild(ingest, self).build_tasks(build_plans)
            ingest.publish_content()
        return outcome

    def close(self) -> None:
        self.image_builder.lease.close()


class _BuildAttempt(NamedTuple):
    result: ArchivedImage | ForgestoreError
    log: bytes


class _GroupBuild:
    """The build of tasks that share image requests, in one ingest transaction."""

    def __init__(self, ingest: IngestTransaction, job: BuildJob) -> None:
        self._transaction = ingest
        self._job = job
        self._outcome = JobOutcome()
        self._temp_directory = ingest.create_transaction_directory()
        self._packages_directory = self._temp_directory / "tasks"
        self._attempts: dict[bytes, _BuildAttempt] = {}
        self._logs: dict[str, list[bytes]] = {}
        self._agent_images: list[ArchivedImage] = []  # sealed per task when it is ingested

    def build_tasks(self, build_plans: Sequence[BuildPlan]) -> JobOutcome:
        ingest = self._transaction
        workspace = ingest.workspace
        outcome = self._outcome
        tasks = [build_plan.task for build_plan in build_plans]
        workspace.fetcher.fetch_tasks(tasks)
        self._packages_directory.mkdir()
        task_writer = TaskWriter(
            workspace.content, bytes(self._packages_directory), needs_chmod=True
        )
        _, problems = task_writer(tasks)
        if problems:
            raise workspace.build_read_error(problems)
        images_by_task = {}
        # Build the longest timeout first, so that a build that tasks share uses that timeout.
        for build_plan in sorted(build_plans, key=lambda build_plan: -build_plan.timeout):
            if (image_ids := self._build_task_images(build_plan)) is not None:
                images_by_task[build_plan.task.task_id] = image_ids
        self._ingest_tasks(
            [task for task in tasks if task.task_id in images_by_task], images_by_task
        )
        self._record_builds(tasks)
        leaking_tasks = (
            task for task in tasks if task.state == "unbuilt" and task.task_id in outcome.leaks
        )
        leak_audits = index_audits_by_digest(
            _build_leak_audit(task, outcome.leaks[task.task_id]) for task in leaking_tasks
        )
        outcome.images = ingest.images
        outcome.aliases = ingest.aliases
        outcome.audits = ingest.audits | leak_audits
        outcome.drop_unused_images()
        return outcome

    def _build_task_images(self, build_plan: BuildPlan) -> dict[str, str] | None:
        """Return an image id for each requested slot, or record a failure and return None."""
        task_id = build_plan.task.task_id
        image_ids = {}
        for request in build_plan.requests:
            slot_name = request.slot.name
            mode = _get_seal_mode(request.slot, self._job.seal)
            log = self._logs.setdefault(task_id, [])
            log.append(b"=== %s\n" % to_bytes(slot_name))
            stored_id = self._job.built_images.get((request.key, mode))
            if stored_id and slot_name != AGENT_SLOT:
                image_ids[slot_name] = stored_id
                log.append(b"%s was made for another task\n" % stored_id.encode())
                continue
            if request.key not in self._attempts:
                self._attempts[request.key] = self._attempt_build(request, build_plan)
            result, output = self._attempts[request.key]
            log.append(output)
            try:
                if isinstance(result, ForgestoreError):
                    raise result
                image_ids[slot_name] = self._add_image(request, result, mode)
            except AbsentError, DamageError:
                raise
            except ForgestoreError as error:
                failure = _describe_failure(
                    task_id, request, error, output, rebuild=self._job.rebuild
                )
                self._outcome.failures[task_id] = [failure]
                return None
        return image_ids

    def _attempt_build(self, request: ImageRequest, build_plan: BuildPlan) -> _BuildAttempt:
        workspace = self._transaction.workspace
        package_directory = self._get_package_directory(build_plan.task.task_id)
        [tree] = workspace.read_trees([build_plan.task])
        result: ArchivedImage | ForgestoreError
        with tempfile.TemporaryFile() as log:
            try:
                result = self._job.image_builder.build_image(
                    workspace, request, tree, package_directory, self._temp_directory, log
                )
            except ForgestoreError as error:
                result = error
            except ValueError as error:  # such as a NUL in an argument
                result = ForgestoreError(str(error), "fix the task's `build`")
            tail_offset = max(log.seek(0, os.SEEK_END) - _MAX_LOG_BYTES, 0)
            log.seek(tail_offset)
            if tail_offset:
                log.readline(_MAX_URL_BYTES)  # drop the partial line: it may split a password
            return _BuildAttempt(result, redact_url_credentials(log.read()))

    def _add_image(self, request: ImageRequest, image: ArchivedImage, mode: Mode) -> str:
        """Add `image` to the transaction, and return its id.

        An agent image is ingested later with its task. Any other image is ingested immediately.
        """
        if request.slot.name == AGENT_SLOT:
            self._agent_images.append(image)
            return image.id
        built_images = self._outcome.built_images
        if (request.key, mode) not in built_images:
            built_images[request.key, mode] = ingest_auxiliary_image(self._transaction, image, mode)
        return built_images[request.key, mode]

    def _ingest_tasks(self, tasks: list[Task], images_by_task: dict[str, dict[str, str]]) -> None:
        ingest = self._transaction
        workspace = ingest.workspace
        outcome = self._outcome
        reader = PackageReader(
            ingest.staging,
            image_names=workspace.catalog.load_image_names(workspace.get_head()),
            seal_mode=self._job.seal,
            allow_leaks=self._job.allow_leaks,
            previous_bindings={task.task_id: task.images + task.lapsed for task in tasks},
            explicit_images=images_by_task,
        )
        directories = {
            task_id: bytes(self._get_package_directory(task_id)) for task_id in images_by_task
        }
        leak_check = LeakCheck(ingest, reader)
        old_tasks = {task.task_id: task for task in tasks}
        read_results = reader.read_packages(list(directories.items()), workspace.progress)
        for read_result in leak_check.seal_and_audit(read_results, directories, self._agent_images):
            task_id = read_result.task_id
            if read_result.task and read_result.task.state == "frozen":
                outcome.tasks[task_id] = old_tasks[task_id], read_result.task
                outcome.notes[task_id] = leak_check.notes.get(task_id, [])
            else:
                is_leak = task_id in leak_check.leaking_ids
                rejections = outcome.leaks if is_leak else outcome.failures
                rejections[task_id] = read_result.problems or read_result.notes

    def _record_builds(self, tasks: Sequence[Task]) -> None:
        """Store the build log of each task, keyed by the task's digest.

        This is the digest of the frozen task, or of the input task if the build failed.
        """
        outcome = self._outcome
        for task in tasks:
            if (task_id := task.task_id) in self._logs:
                is_frozen = task_id in outcome.tasks
                digest = outcome.tasks[task_id][1].digest if is_frozen else task.digest
                log = store_log(self._transaction.staging, b"".join(self._logs[task_id]))
                outcome.builds[task_id] = BuildRecord(digest, task_id, is_frozen, log)

    def _get_package_directory(self, task_id: str) -> Path:
        return self._packages_directory / os.fsdecode(to_bytes(task_id))


def _get_seal_mode(slot: ImageSlot, mode: Mode) -> Mode:
    """Return the seal mode for `slot`.

    A separate verifier's image is not sealed: no agent can read it, and its tests may need later
    commits.
    """
    return "off" if slot.table_path and slot.name != AGENT_SLOT else mode


def _build_leak_audit(task: Task, leaks: list[Problem]) -> Audit:
    summary = "; ".join(f"{leak.path}: {leak.reason}" for leak in leaks[:_MAX_LEAKS_IN_REASON])
    return Audit(task.digest, (task.task_id,), "leak", f"`build` found {summary}", from_build=True)


def _describe_failure(
    task_id: str, request: ImageRequest, error: ForgestoreError, log: bytes, *, rebuild: bool
) -> Problem:
    last_line = b"".join(log.strip().splitlines()[-1:]).decode(errors="replace")[-300:]
    hint = error.hint or f"`forgestore logs {task_id}` has the full log"
    cause = f"{error.message}: {last_line}" if last_line and not error.hint else error.message
    cause = "; ".join([cause, *map(str, error.problems)])
    if request.moved_bases:
        remedy = "this build used the new image" if rebuild else "--rebuild uses the new image"
        moved_names = ", ".join(request.moved_bases)
        hint += f"; {moved_names} has moved since the task was added, and {remedy}"
    return Problem(task_id, f"{request.slot.name}: {cause}; {hint}")
