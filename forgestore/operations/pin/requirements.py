"""Check the tasks of a bench against its requirements, and count their audit and gate verdicts."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from forgestore.catalog.evidence import Audit, Gate
from forgestore.catalog.task_summary import UNGATED
from forgestore.errors import (
    ForgestoreError,
    GateError,
    LeakError,
    Problem,
    UsageError,
    format_suggestion,
)
from forgestore.results.verdicts import LEAK_HINT
from forgestore.task.record import Task

_CONDITION_BY_REQUIREMENT = {
    "frozen": "state=frozen",
    "clean": "verdict=clean",
    "gated": "gate=pass",
}


@dataclass(frozen=True)
class PinRequirements:
    required: Collection[str]
    allow_leaks: bool
    allow_failed: bool

    def __post_init__(self) -> None:
        for requirement in sorted(set(self.required) - _CONDITION_BY_REQUIREMENT.keys()):
            suggestion = format_suggestion(requirement, _CONDITION_BY_REQUIREMENT)
            message = f"{requirement!r} is not a valid requirement{suggestion}"
            raise UsageError(message, f"require any of {', '.join(_CONDITION_BY_REQUIREMENT)}")

    def check_tasks(
        self, tasks: Sequence[Task], audits: Mapping[str, Audit], gates: Mapping[str, Gate]
    ) -> Counter[str]:
        """Return the task counts by audit and gate verdict. Raise if a task may not be pinned.

        A task without an audit counts as unproven.
        """
        verdict_counts = Counter[str]()
        leak_problems = list[Problem]()
        gate_problems = []
        requirement_problems = []
        for task in tasks:
            audit = audits.get(task.digest)
            gate = gates.get(task.digest)
            verdict_counts[audit.verdict if audit else "unproven"] += 1
            if audit and audit.verdict == "leak":
                finding_problems = [
                    finding.to_problem(task.task_id)
                    for finding in audit.findings
                    if finding.verdict == "leak"
                ]
                default_problem = Problem(task.task_id, audit.reason or "has a leak")
                leak_problems += finding_problems or [default_problem]
            if gate and gate.has_failed:
                gate_problems.append(Problem(task.task_id, f"failed its gate: {gate.verdict}"))
            elif not gate or gate.verdict != "pass":
                verdict_counts[UNGATED] += 1
            if self.required and (reason := self._find_unmet_requirement(task, audit, gate)):
                requirement_problems.append(Problem(task.task_id, reason))
        verdict_counts["failed"] = len(gate_problems)
        for problems in (leak_problems, gate_problems, requirement_problems):
            problems.sort(key=lambda problem: problem.tasks or (problem.path,))

        blocking_problems = [
            *([] if self.allow_leaks else leak_problems),
            *([] if self.allow_failed else gate_problems),
            *requirement_problems,
        ]
        if verdict_counts["leak"] and not self.allow_leaks:
            hint = "exclude them with --where verdict!=leak, or " + LEAK_HINT
            raise LeakError(
                "nothing was pinned, as some tasks leak their solution", hint, blocking_problems
            )
        if gate_problems and not self.allow_failed:
            hint = (
                "select with --where gate=pass, or fix them; --allow-failed is a recorded override"
            )
            raise GateError(
                "nothing was pinned, as some tasks failed their gate", hint, blocking_problems
            )
        if requirement_problems:
            conditions = " ".join(
                f"--where {_CONDITION_BY_REQUIREMENT[requirement]}" for requirement in self.required
            )
            hint = f"select the other tasks with {conditions}"
            error_class = ForgestoreError
            if verdict_counts["leak"] and "clean" in self.required:
                error_class = LeakError
            elif gate_problems and "gated" in self.required:
                error_class = GateError

            raise error_class(
                f"not every task is {' and '.join(self.required)}", hint, requirement_problems
            )
        return verdict_counts

    def _find_unmet_requirement(
        self, task: Task, audit: Audit | None, gate: Gate | None
    ) -> str | None:
        if "frozen" in self.required and task.state != "frozen":
            return f"is {task.state}"
        if "clean" in self.required and not (audit and audit.verdict == "clean"):
            reason = audit.reason if audit else "it is unbuilt"
            is_leak = audit and audit.verdict == "leak"
            return f"is unproven: {reason}" if reason and not is_leak else "has a leak"
        if "gated" in self.required and not (gate and gate.verdict == "pass"):
            return f"has the gate result {gate.verdict}" if gate else "is ungated"
        return None
