"""Task summaries: a task with its recorded audit verdict, gate verdict and result counts."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import astuple

from forgestore.catalog.evidence import Audit, Gate, get_severity
from forgestore.catalog.results import AttemptRecord, OutcomeCounts
from forgestore.results.verdicts import GateVerdict, Verdict
from forgestore.task.record import Task

UNAUDITED = "unaudited"
UNGATED = "ungated"


class Assessed(Task, frozen=True, gc=False):
    """A task with its audit `verdict` and its `gate` verdict, each None until it is recorded.

    If only earlier versions of the task have a verdict, `stale_verdict` or `stale_gate` is the most
    severe of those verdicts. `solve_rate` is `solved / attempted`, where `attempted` includes
    `stopped` and excludes `errors`.
    """

    verdict: Verdict | None
    stale_verdict: Verdict | None
    gate: GateVerdict | None
    stale_gate: GateVerdict | None
    attempted: int
    solved: int
    stopped: int
    errors: int
    solve_rate: float | None


def build_summaries(
    tasks: Sequence[Task],
    audits: Sequence[Audit],
    gates: Sequence[Gate],
    results: Mapping[str, Sequence[AttemptRecord]],
) -> list[Assessed]:
    verdicts = {record.digest: record.verdict for record in audits}
    gate_verdicts = {record.digest: record.verdict for record in gates}
    stale_verdicts = {
        task_id: record.verdict
        for record in sorted(audits, key=get_severity)
        for task_id in record.task_ids
    }
    stale_gates = {record.task_id: record.verdict for record in sorted(gates, key=Gate.get_rank)}
    zero_counts = OutcomeCounts()

    def get_summary_fields(task: Task) -> tuple[Any, ...]:
        verdict = verdicts.get(task.digest)
        gate = gate_verdicts.get(task.digest)
        task_results = results.get(task.task_id)
        outcome_counts = OutcomeCounts.from_results(task_results) if task_results else zero_counts
        return (
            verdict or get_default_verdict(task),
            None if verdict else stale_verdicts.get(task.task_id),
            gate,
            None if gate else stale_gates.get(task.task_id),
            *outcome_counts,
            outcome_counts.solved / outcome_counts.attempted if outcome_counts.attempted else None,
        )

    return [Assessed(*astuple(task), *get_summary_fields(task)) for task in tasks]


def get_default_verdict(task: Task) -> Verdict | None:
    """Return `unproven` if `task` has no image and no file that may leak, and otherwise None."""
    return None if task.may_leak or task.image_ids else "unproven"
