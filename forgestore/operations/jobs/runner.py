"""Run a job on groups of tasks, and commit the outcomes as they arrive."""

import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from forgestore.base.concurrency import process_pool
from forgestore.base.progress import ignore_progress
from forgestore.catalog.catalog import CatalogEdit, TaskEntry
from forgestore.errors import ForgestoreError, Problem, UsageError, translate_system_errors
from forgestore.image.engine import DockerEngine, cleanup
from forgestore.operations.ingest.commit import append_gate_runs, commit_changes
from forgestore.operations.jobs.job import Job, JobItem, JobOutcome, OutcomeStream
from forgestore.operations.workspace import Workspace
from forgestore.storage.history.revision import CommitMetadata
from forgestore.task.record import Task

_COMMIT_DELAY_SECONDS = 5  # how long an outcome may wait to share a revision with others


@dataclass(frozen=True)
class ExecutorOptions:
    """The options that select local processes or a Ray cluster for a job.

    The job runs in `worker_count` local processes, or on the cluster at `ray_address`. Every node
    of the cluster must be able to access `remote`.
    """

    worker_count: int | None = None
    ray_address: str | None = None
    remote: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.worker_count is not None and self.worker_count < 1:
            raise UsageError(
                f"--jobs must be at least 1, got {self.worker_count}",
                "omit it to use one process per core",
            )
        if self.ray_address is None and self.remote is not None:
            raise UsageError("--remote requires --ray", "pass a cluster address with --ray")


def run_job[Item: JobItem](
    workspace: Workspace,
    action: str,
    job: Job[Item],
    groups: Sequence[Sequence[Item]],
    executor_options: ExecutorOptions,
) -> tuple[str | None, JobOutcome]:
    """Run `job` on each of `groups`. Return the new revision of `main` and the merged outcome.

    Completed work is committed even if the job fails or is interrupted.
    """
    total_outcome = JobOutcome()
    pending_outcome = JobOutcome()
    pending_since = None
    done_count = 0
    total_count = sum(map(len, groups))
    if executor_options.ray_address is not None and groups:
        from forgestore.operations.jobs import ray_runner

        results = ray_runner.run_on_cluster(
            workspace,
            job,
            groups,
            executor_options.ray_address,
            executor_options.remote,
            executor_options.worker_count,
        )
    else:
        worker_count = executor_options.worker_count or process_pool.get_core_count()
        results = _run_locally(workspace, job, groups, worker_count)
    with workspace.acquire_write_lock():
        try:
            with closing(results):
                for result in results:
                    if result:
                        index, outcome = result
                        pending_outcome.merge_outcome(outcome)
                        done_count += len(groups[index])
                        pending_since = pending_since or time.monotonic()
                    workspace.progress(f"Running {action}s", done_count, total_count)
                    if pending_since and time.monotonic() - pending_since > _COMMIT_DELAY_SECONDS:
                        ready_outcome = pending_outcome
                        pending_outcome = JobOutcome()
                        pending_since = None
                        total_outcome.merge_outcome(
                            _commit_outcome(workspace, action, ready_outcome)
                        )
        finally:
            total_outcome.merge_outcome(_commit_outcome(workspace, action, pending_outcome))
    return workspace.history.read_refs().main, total_outcome


def clean_engine(*, needs_engine: bool = False) -> None:
    """Remove the orphaned resources of killed workers and earlier runs from the engine."""
    try:
        with closing(DockerEngine()) as engine:
            cleanup.remove_orphaned_resources(engine)
    except ForgestoreError:
        if needs_engine:  # otherwise every task would record the same failure
            raise


def _run_locally[Item: JobItem](
    workspace: Workspace, job: Job[Item], groups: Sequence[Sequence[Item]], worker_count: int
) -> OutcomeStream:
    if len(groups) < 2:
        with closing(job):
            yield from ((index, job(workspace, group)) for index, group in enumerate(groups))
        return
    try:
        yield from process_pool.map_in_processes(
            _WorkerJob(workspace.path, job),
            groups,
            worker_count,
            isolate=True,
            handle_call=workspace.fetcher.fetch_for_worker,
        )
    except BaseException:
        time.sleep(0.5)  # the engine may still be creating a worker's resources
        raise
    finally:
        job.close()
        clean_engine()


@dataclass
class _WorkerJob[Item: JobItem]:
    store_path: Path
    job: Job[Item]

    def __call__(self, items: Sequence[Item]) -> JobOutcome:
        with (
            translate_system_errors(),
            closing(Workspace(self.store_path, ignore_progress)) as workspace,
        ):
            return self.job(workspace, items)


def _commit_outcome(workspace: Workspace, action: str, outcome: JobOutcome) -> JobOutcome:
    """Commit `outcome` as a revision, and return it reconciled with the current `main`."""
    if outcome == JobOutcome():
        return outcome
    catalog = workspace.catalog
    with workspace.history.lock_refs() as ref_snapshot:
        head = catalog.read_revision(ref_snapshot.main)
        tasks = _drop_stale_tasks(outcome, catalog.live_tasks.find_rows(head, outcome.tasks))
        outcome.drop_unused_images()
        changes = CatalogEdit(
            tasks,
            outcome.images,
            outcome.aliases,
            outcome.audits,
            builds={build.digest: build for build in outcome.builds.values()},
            gates={gate.digest: gate for gate in outcome.gates.values()},
        )
        records = outcome.builds or outcome.gates or catalog.find_new_audits(head, outcome.audits)
        metadata = CommitMetadata(action, len(records))
        _, edit = commit_changes(catalog, ref_snapshot, changes, metadata, append_gate_runs)
    for task_id, gate in outcome.gates.items():
        if gate.verdict != "error":  # an error is reported even if an earlier result is kept
            outcome.gates[task_id] = edit.gates.get(gate.digest, gate)
    return outcome


def _drop_stale_tasks(outcome: JobOutcome, live_tasks: dict[str, Task]) -> dict[str, TaskEntry]:
    """Return the entries to commit, and fail tasks that changed during their build.

    A long build must not undo a concurrent `add` or `retire`.
    """
    entries = {}
    for task_id, (old_task, new_task) in list(outcome.tasks.items()):
        live_task = live_tasks.get(task_id)
        old_version = old_task.listing, old_task.digest
        if live_task and (live_task.listing, live_task.digest) == old_version:
            entries[task_id] = TaskEntry(new_task.inherit_provenance(live_task), is_retired=False)
        else:
            reason = "changed while it was built; build it again"
            outcome.failures[task_id] = [Problem(task_id, reason)]
            del outcome.tasks[task_id]
    return entries
