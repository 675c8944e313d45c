"""List the recorded attempts of a task, and compare two runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from forgestore.base.encoding import to_text
from forgestore.catalog.records import LogReference
from forgestore.catalog.results import AttemptRecord, OutcomeCounts
from forgestore.operations.workspace import Workspace
from forgestore.results.record import Outcome
from forgestore.task.record import Task

_OUTCOMES_BEST_FIRST: tuple[Outcome, ...] = ("solved", "failed", "stopped", "error")


class Attempt(msgspec.Struct, frozen=True):
    """One recorded attempt of an agent at a task.

    `stale` is true if it ran another version of the task. `trace` is the size of its trace in
    bytes, or None if it has no trace.
    """

    run: str
    attempt: str
    outcome: Outcome
    stale: bool
    reward: float | None
    model: str | None
    agent: str | None
    steps: int | None
    reason: str | None
    trace: int | None


class Standing(msgspec.Struct, frozen=True):
    """The result of one task in one run.

    `status` and `reason` are those of its best attempt. `status` is `missing` if the run has no
    record of the task.
    """

    status: str
    reason: str | None
    solved: int
    attempted: int


class Change(msgspec.Struct, frozen=True):
    """A task whose result differs between two runs.

    `regression` is true if it was solved in the first run and not in the second. `same_version` is
    false if the two runs used different versions of the task.
    """

    task_id: str
    before: Standing
    after: Standing
    regression: bool
    same_version: bool


class Compared(msgspec.Struct, frozen=True):
    """The differences between two runs.

    `changed` includes the tasks that either run has no record of, whose ids are also in `missing`.
    """

    changed: list[Change]
    regressions: list[str]
    missing: list[str]
    unchanged: int


def list_attempts(workspace: Workspace, task: Task) -> list[Attempt]:
    """Return the attempts at `task`, including stale attempts at its other versions."""
    all_results = workspace.read_results()
    results_by_task = workspace.catalog.group_results_by_task(
        workspace.get_head(), [task], all_results
    )
    stale_results = [
        result
        for result in all_results
        if result.task_id == task.task_id and result.digest != task.digest
    ]
    results = results_by_task.get(task.task_id, []) + stale_results
    reason_texts = _read_log_texts(workspace, (result.reason for result in results))
    return [
        Attempt(
            run=result.run,
            attempt=result.attempt,
            outcome=result.outcome,
            stale=result.digest != task.digest,
            reward=result.reward,
            model=result.model,
            agent=result.agent,
            steps=result.steps,
            reason=reason_texts[result.reason],
            trace=result.trace.size if result.trace else None,
        )
        for result in sorted(results, key=lambda result: result.key)
    ]


def compare_runs(workspace: Workspace, before: str, after: str) -> Compared:
    """Return the tasks whose outcomes or reasons differ between the runs `before` and `after`."""
    results_by_run = [_group_by_task_id(workspace.read_results([run])) for run in (before, after)]
    result_pairs = {
        task_id: (results_by_run[0][task_id], results_by_run[1][task_id])
        for task_id in sorted(results_by_run[0].keys() | results_by_run[1])
    }
    differing_pairs = {
        task_id: result_pair
        for task_id, result_pair in result_pairs.items()
        if _collect_outcomes(result_pair[0]) != _collect_outcomes(result_pair[1])
    }
    best_results = (
        results[0] for result_pair in differing_pairs.values() for results in result_pair if results
    )
    reason_texts = _read_log_texts(workspace, (result.reason for result in best_results))

    def summarize_results(results: Sequence[AttemptRecord]) -> Standing:
        if not results:
            return Standing("missing", None, 0, 0)
        best_result = results[0]
        outcome_counts = OutcomeCounts.from_results(results)
        return Standing(
            best_result.outcome,
            reason_texts[best_result.reason],
            outcome_counts.solved,
            outcome_counts.attempted,
        )

    changes = []
    for task_id, (old_results, new_results) in differing_pairs.items():
        old_summary = summarize_results(old_results)
        new_summary = summarize_results(new_results)
        old_digests = {result.digest for result in old_results}
        new_digests = {result.digest for result in new_results}
        is_same_version = not (old_digests and new_digests) or old_digests == new_digests
        is_regression = old_summary.status == "solved" and new_summary.status != "solved"
        changes.append(Change(task_id, old_summary, new_summary, is_regression, is_same_version))
    return Compared(
        changed=changes,
        regressions=[change.task_id for change in changes if change.regression],
        missing=[
            task_id for task_id, result_pair in differing_pairs.items() if not all(result_pair)
        ],
        unchanged=len(result_pairs) - len(changes),
    )


def _group_by_task_id(results: Iterable[AttemptRecord]) -> defaultdict[str, list[AttemptRecord]]:
    """Group `results` by task id, with the best outcome first in each group."""
    results_by_task = defaultdict(list)
    for result in sorted(
        results, key=lambda result: (_OUTCOMES_BEST_FIRST.index(result.outcome), result.attempt)
    ):
        results_by_task[result.task_id].append(result)
    return results_by_task


def _collect_outcomes(results: Sequence[AttemptRecord]) -> set[tuple[Outcome, LogReference | None]]:
    """Return the distinct (outcome, reason) pairs of `results`.

    Attempts are unordered, so two runs agree on a task if these sets are equal.
    """
    return {(result.outcome, result.reason) for result in results}


def _read_log_texts(
    workspace: Workspace, logs: Iterable[LogReference | None]
) -> dict[LogReference | None, str | None]:
    """Return the decoded text of each log. None maps to None."""
    data_by_log = workspace.read_logs(filter(None, logs))
    return {None: None, **{log: to_text(data) for log, data in data_by_log.items()}}
