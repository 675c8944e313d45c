"""Compute the solve rates of a selection, overall and grouped by any field."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from forgestore.catalog.results import AttemptRecord
from forgestore.operations.workspace import Workspace
from forgestore.results import statistics
from forgestore.results.statistics import TaskScore
from forgestore.task.record import Task

_ATTEMPT_FIELDS = ("run", "model", "agent")
_get_outcome = attrgetter("outcome")
type _ResultsByTask = Mapping[str, Sequence[AttemptRecord]]


class Rates(msgspec.Struct, frozen=True):
    """The solve rates of a group of tasks.

    `rate` is `solved` divided by `attempted`, with a 95% confidence interval from `low` to `high`.
    `attempted` includes attempts that `failed` or were `stopped` by their budget, and excludes
    `errors`. `pass_at` maps k to pass@k, computed over the `pass_at_tasks` tasks that have at least
    k attempts. `unrecorded` counts the `tasks` with no result. `value` is the value of the grouping
    field.
    """

    value: str | None
    tasks: int
    unrecorded: int
    attempted: int
    solved: int
    failed: int
    stopped: int
    errors: int
    rate: float | None
    low: float | None
    high: float | None
    pass_at: dict[int, float]
    pass_at_tasks: dict[int, int]


class Stats(Rates, frozen=True):
    """The solve rates of a selection, with one entry in `groups` for each value of `by`.

    `stale` counts the results for other versions of these tasks, which are excluded from all rates.
    """

    stale: int
    unrecorded_ids: list[str]
    by: str | None
    groups: list[Rates]


def compute_stats(
    workspace: Workspace, ref: str, by: str | None, runs: Sequence[str], where: Sequence[str]
) -> Stats:
    """Return the solve rates of the tasks of `ref` that match `where`, optionally grouped `by`."""
    tasks = workspace.filter_tasks(workspace.resolve_ref(ref), (), where)
    results = workspace.read_results(runs)
    results_by_task = workspace.catalog.group_results_by_task(workspace.get_head(), tasks, results)
    task_ids = [task.task_id for task in tasks]
    stale_count = 0
    if sum(map(len, results_by_task.values())) < len(results):
        digests = {task.digest for task in tasks}
        selected_ids = set(task_ids)
        stale_count = sum(
            result.task_id in selected_ids and result.digest not in digests for result in results
        )
    return Stats(
        **msgspec.structs.asdict(compute_rates(None, task_ids, results_by_task)),
        stale=stale_count,
        unrecorded_ids=sorted([task_id for task_id in task_ids if task_id not in results_by_task]),
        by=by,
        groups=compute_group_rates(workspace, tasks, results_by_task, by) if by else [],
    )


def compute_group_rates(
    workspace: Workspace, tasks: Sequence[Task], results_by_task: _ResultsByTask, by: str
) -> list[Rates]:
    """Return the rates for each value of the field `by`.

    A task whose value is a list belongs to the group of each item.
    """
    if by in _ATTEMPT_FIELDS:
        results_by_value: dict[Any, dict[str, list[AttemptRecord]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for task_id, results in results_by_task.items():
            for result in results:
                results_by_value[getattr(result, by)][task_id].append(result)
        group_rates = [
            compute_rates(value, results_by_task, group_results, len(tasks))
            for value, group_results in results_by_value.items()
        ]
    else:
        task_ids_by_value = defaultdict(list)
        for task, value in zip(tasks, workspace.get_field_values(tasks, by), strict=True):
            field_values = value if isinstance(value, list) else [value]
            for text in set(map(_format_group_value, field_values or [None])):
                task_ids_by_value[text].append(task.task_id)
        group_rates = [
            compute_rates(value, task_ids, results_by_task)
            for value, task_ids in task_ids_by_value.items()
        ]
    return sorted(group_rates, key=lambda group: (group.value is None, group.value or ""))


def compute_rates(
    value: str | None,
    task_ids: Iterable[str],
    results_by_task: _ResultsByTask,
    task_count: int | None = None,
) -> Rates:
    """Aggregate the results of `task_ids`. `task_count` defaults to the number of ids."""
    selected_ids = list(task_ids)
    sequence_counts = Counter(
        tuple(map(_get_outcome, task_results))
        for task_results in map(results_by_task.get, selected_ids)
        if task_results
    )
    outcome_counts = Counter[str]()
    scores = Counter[TaskScore]()
    for outcome_sequence, matching_task_count in sequence_counts.items():
        for outcome in outcome_sequence:
            outcome_counts[outcome] += matching_task_count
        if attempt_count := len(outcome_sequence) - outcome_sequence.count("error"):
            score = TaskScore(outcome_sequence.count("solved"), attempt_count)
            scores[score] += matching_task_count
    attempt_count = outcome_counts.total() - outcome_counts["error"]
    pass_at_k = statistics.compute_pass_at_k(scores)
    low, high = statistics.compute_wilson_interval(scores) if scores else (None, None)
    task_count = len(selected_ids) if task_count is None else task_count
    return Rates(
        value=value,
        tasks=task_count,
        unrecorded=task_count - sequence_counts.total(),
        attempted=attempt_count,
        solved=outcome_counts["solved"],
        failed=outcome_counts["failed"],
        stopped=outcome_counts["stopped"],
        errors=outcome_counts["error"],
        rate=outcome_counts["solved"] / attempt_count if attempt_count else None,
        low=low,
        high=high,
        pass_at={k: rate for k, (rate, _) in pass_at_k.items()},
        pass_at_tasks={k: matching_task_count for k, (_, matching_task_count) in pass_at_k.items()},
    )


def compute_run_rates(workspace: Workspace) -> list[Rates]:
    """Return the rates of each run, over whichever task versions it ran."""
    results_by_run: dict[str, dict[str, list[AttemptRecord]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for result in workspace.read_results():
        results_by_run[result.run][result.task_id].append(result)
    return [
        compute_rates(run, results_by_run[run], results_by_run[run])
        for run in sorted(results_by_run)
    ]


def _format_group_value(value: object) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else str(value)
