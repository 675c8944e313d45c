"""Run `audit` on a Ray cluster, with one batch of tasks per worker."""

from collections.abc import Sequence

from forgestore.operations.audit import local
from forgestore.operations.jobs.job import JobOutcome
from forgestore.operations.jobs.runner import ExecutorOptions, run_job
from forgestore.operations.workspace import Workspace
from forgestore.results.verdicts import Audited
from forgestore.task.record import Task


def audit_tasks(
    workspace: Workspace, tasks: Sequence[Task], executor_options: ExecutorOptions
) -> Audited:
    batches = list(local.split_into_batches(tasks, max_images=1))
    revision, outcome = run_job(workspace, "audit", _AuditJob(), batches, executor_options)
    return Audited.from_tasks(
        [outcome.audit_results[task_id] for task_id in sorted(outcome.audit_results)], revision
    )


class _AuditJob:
    def __call__(self, workspace: Workspace, tasks: Sequence[Task]) -> JobOutcome:
        results, audits = local.run_audits(workspace, workspace.resolve_ref("main"), tasks)
        return JobOutcome(
            audits=audits, audit_results={result.task_id or "": result for result in results}
        )

    def close(self) -> None:
        pass
