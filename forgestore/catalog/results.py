"""The results of agents' attempts at tasks, keyed by task digest."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from forgestore.catalog.records import LogReference
from forgestore.catalog.table import get_partition
from forgestore.results.record import Outcome
from forgestore.task.record import Task


class AttemptRecord(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """The record of an agent's attempt at one version of a task.

    `reason` and `trace` refer to files in content storage.
    """

    run: str
    task_id: str
    digest: str
    attempt: str
    outcome: Outcome
    reward: float | None = None
    model: str | None = None
    agent: str | None = None
    steps: int | None = None
    reason: LogReference | None = None
    trace: LogReference | None = None

    @property
    def key(self) -> str:
        return f"{self.run}\0{self.task_id}\0{self.digest}\0{self.attempt}"

    def disambiguate_attempt(self, other: AttemptRecord | None) -> AttemptRecord:
        """Return this record, with its model appended to `attempt` if `other` has another model."""
        if other and self.model and other.model and self.model != other.model:
            return replace(self, attempt=f"{self.attempt} by {self.model}")
        return self


def get_result_shard(key: str) -> str:
    """Return the shard path of `key`.

    Each run uses one directory, so adding it rewrites few shards.
    """
    run, _, key_suffix = key.partition("\0")
    return f"{get_partition(run)}/{get_partition(key_suffix)}.jsonl"


def resolve_result_conflicts(
    conflicts: Mapping[str, tuple[AttemptRecord, AttemptRecord]],
) -> dict[str, AttemptRecord]:
    """Return the remote results to accept for attempts that both stores recorded differently."""
    rows = {}
    for ours, theirs in conflicts.values():
        renamed_result = theirs.disambiguate_attempt(ours)
        if renamed_result != theirs or ours.outcome == "error":
            rows[renamed_result.key] = renamed_result
    return rows


class OutcomeCounts(NamedTuple):
    """Attempt counts by outcome. `attempted` includes `stopped` and excludes `errors`."""

    attempted: int = 0
    solved: int = 0
    stopped: int = 0
    errors: int = 0

    @classmethod
    def from_results(cls, results: Iterable[AttemptRecord]) -> OutcomeCounts:
        outcomes = [result.outcome for result in results]
        error_count = outcomes.count("error")
        return cls(
            attempted=len(outcomes) - error_count,
            solved=outcomes.count("solved"),
            stopped=outcomes.count("stopped"),
            errors=error_count,
        )


def assign_results_to_tasks(
    tasks: Sequence[Task],
    results: Iterable[AttemptRecord],
    find_live_tasks: Callable[[Iterable[str]], Mapping[str, Task]],
) -> dict[str, list[AttemptRecord]]:
    """Group `results` by task id, assigning each to at most one task with the same digest.

    A result belongs to the task with its own id, even if that task is live but not in `tasks`. Only
    if that id has no task with the digest is the result assigned to a copy, such as a renamed task.
    """
    digests = {task.task_id: task.digest for task in tasks}
    task_digests = set(digests.values())
    results_by_task = defaultdict(list)
    unmatched_results = []
    for result in results:
        if digests.get(result.task_id) == result.digest:
            results_by_task[result.task_id].append(result)
        elif result.digest in task_digests:
            unmatched_results.append(result)
    if not unmatched_results:
        return dict(results_by_task)
    task_id_by_digest = {digests[task_id]: task_id for task_id in sorted(digests, reverse=True)}
    live_tasks = find_live_tasks(result.task_id for result in unmatched_results)
    live_digests = {task_id: task.digest for task_id, task in live_tasks.items()}
    for result in unmatched_results:
        if live_digests.get(result.task_id) != result.digest:
            results_by_task[task_id_by_digest[result.digest]].append(result)
    return dict(results_by_task)
