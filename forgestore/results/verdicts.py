"""Audit findings, and the verdicts of audits and gates."""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec.structs import replace

from forgestore.errors import Problem

Verdict = Literal["clean", "unproven", "leak"]
GateVerdict = Literal[
    "pass", "no-solution", "partial", "error", "flaky", "oracle-fails", "empty-passes"
]
Strength = Literal["note", "unknown", "strong", "certain"]
FindingKind = Literal["copy", "lines", "strings", "bytecode", "future", "remains", "unopened"]

VERDICTS: tuple[Verdict, ...] = ("clean", "unproven", "leak")
STRENGTHS: tuple[Strength, ...] = ("note", "unknown", "strong", "certain")
LEAK_HINT = (
    "fix these leaks, or waive a false positive under [metadata.forgestore] with "
    'waive = [{path = "...", digest = "sha256:...", reason = "..."}]; '
    "--allow-leaks overrides the check, and is recorded"
)


class Finding(msgspec.Struct, frozen=True):
    """An audit finding: a location where a task's solution may be readable by its agent.

    A `strength` of `strong` or `certain` makes the verdict `leak`, `unknown` makes it `unproven`,
    and `note` does not affect it. If a waiver matches `path` and `digest`, `waived` is its reason.
    """

    path: str
    layer: int | None
    kind: FindingKind
    strength: Strength
    detail: str
    remedy: str
    digest: str
    waived: str | None = None
    task_id: str | None = None

    @property
    def verdict(self) -> Verdict:
        if self.waived is not None or self.strength == "note":
            return "clean"
        return "unproven" if self.strength == "unknown" else "leak"

    def to_problem(self, task_id: str) -> Problem:
        return Problem(self.path, f"{self.detail}; {self.remedy} [{self.digest}]", (task_id,))


class Judged(msgspec.Struct, frozen=True):
    """The audit result of one task, or one image of a TARGET. `reason` explains `unproven`."""

    task_id: str | None
    verdict: Verdict
    reason: str | None
    findings: list[Finding]


class Audited(msgspec.Struct, frozen=True):
    """An audit's result. `verdict` is the worst in `tasks`, and `findings` has every finding."""

    verdict: Verdict
    findings: list[Finding]
    tasks: list[Judged]
    revision: str | None

    @classmethod
    def from_tasks(cls, tasks: list[Judged], revision: str | None = None) -> Audited:
        findings = [
            replace(finding, task_id=task.task_id) for task in tasks for finding in task.findings
        ]
        return cls(get_worst_verdict(task.verdict for task in tasks), findings, tasks, revision)


def get_worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=VERDICTS.index, default="clean")


def is_passing_reward(reward: float) -> bool:
    return reward >= 1


def find_gate_failure(
    empty_rewards: Iterable[float], oracle_rewards: Iterable[float]
) -> GateVerdict | None:
    """Return the gate failure that these rewards prove regardless of further runs, or None."""
    empty_passes = set(map(is_passing_reward, empty_rewards))
    oracle_passes = set(map(is_passing_reward, oracle_rewards))
    if len(empty_passes) > 1 or len(oracle_passes) > 1:
        return "flaky"
    if True in empty_passes:
        return "empty-passes"
    return "oracle-fails" if False in oracle_passes else None
